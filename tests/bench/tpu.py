"""Compile the speedrun's programs for a TPU, on a Linux machine with none, and check what the compiler made.

./run.sh test-tpu [--target v6e-8] [--depth 24] [--only pretrain decode ...]
"""

import collections
import re
import sys

import programs
from programs import common, count

TARGET = "v6e-8"
FLOPS_PER_CYCLE = 524_288  # of a v6e's matrix units
# By depth, at width 1,536: a little below what is reached. The aim at depth 24 is 0.58.
MIN_RATIO = {24: 0.55, 2: 0.45}


def cycles(program):
    """The compiler's estimates, by kind of instruction."""
    total = collections.Counter()
    for line, times, _ in program.executed():
        if estimate := re.search(r'"estimated_cycles":"(\d+)"', line):
            is_matmul = any(" convolution(" in inner for inner in program.within(line))
            total["matmuls" if is_matmul else "copies" if " copy(" in line else "others"] += times * int(estimate[1])
    return total


def background_bytes(program):
    """Of the copies to and from vector memory that run beside other work, and get no estimate."""
    done = ((re.search(r" = (\S+) (?:copy|slice)-done\(", line), times) for line, times, _ in program.executed())
    return sum(times * programs.size_of(found[1]) for found, times in done if found)


def check_step(step, program):
    loop = yield from programs.check_training(step, program, "splash_mha")
    kernels = [count(loop, rf"%splash_mha_{kind}\S* = .*tpu_custom_call") for kind in ("fwd", "dq", "dkv")]
    depth = step.config.depth
    yield (
        kernels == [depth * (1 + step.devices.remat), depth, depth],
        f"Splash, forward and the two backward: {kernels}",
    )
    matmuls = [line for line in program.all_of() if " convolution(" in line]
    added = len(matmuls) - count(matmuls, "dot_general") + count(matmuls, r"^[^=]*remat") * (not step.devices.remat)
    yield added == 0 < len(matmuls), f"the compiler added or repeated {added} of {len(matmuls)} matmuls"


def check_efficiency(step, program):
    if "v6" not in step.devices.kind:
        return
    found, least = cycles(program), step.flops / FLOPS_PER_CYCLE
    wanted = MIN_RATIO.get(step.config.depth, 0) * (step.config.width == 1536 and not step.devices.remat)
    shares = ", ".join(f"{kind} {part / 1e6:,.0f}M" for kind, part in found.most_common())
    ratio = least / found.total()
    yield (
        ratio >= wanted,
        f"the model's matmuls at peak are {ratio:.1%} of {found.total() / 1e6:,.0f}M estimated cycles: {shares}",
    )
    yield True, f"{background_bytes(program) / 2**30:,.0f} GiB are copied in the background, with no estimate"


def check_prefill(config, devices, program):
    kernels = count(program.all_of(), r"%splash_mha_fwd\S* = .*tpu_custom_call")
    yield kernels == config.depth - 1, f"{kernels} Splash kernels; the cache needs none in the last layer"


if __name__ == "__main__":
    common.run_script(lambda: programs.main(sys.modules[__name__]))
