"""Compile the speedrun's programs for NVIDIA GPUs, on a Linux machine with none, and check what the compiler made.

./run.sh test-gpu [--target h100-8] [--depth 24] [--matmul fp8] [--only pretrain decode ...]
"""

import collections
import re
import sys

import programs
from programs import common, count, size_of

TARGET = "h100-8"
MAX_TRAFFIC = {24: 775, 2: 135}  # GiB, by depth, at width 1,536 on eight H100s: a little above what is reached
_FREE = "parameter constant tuple get-tuple-element bitcast opt-barrier partition-id after-all".split()


def parse(line):
    """An instruction's name, result shapes, operation and operands."""
    name, shapes, operation, operands = re.match(r" *(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(?:,|$)", line).groups()
    return name, shapes, operation, re.findall(r"%([\w.-]+)", operands)


def shapes_in(lines):
    return {name: shapes for name, shapes, _, _ in map(parse, lines)}


def untouched_bytes(lines):
    """In a kernel that reads or updates only a part of an array: the rest of that array."""
    shapes, total, read = shapes_in(lines), 0, collections.defaultdict(list)
    for _, result, operation, operands in map(parse, lines):
        if operation in ("scatter", "dynamic-update-slice"):
            update = shapes[operands[2 if operation == "scatter" else 1]]
            total += 2 * max(0, size_of(result) - size_of(update))
        for at, operand in enumerate(operands):
            is_part = at == 0 and operation in ("gather", "slice", "dynamic-slice")
            read[operand].append(result if is_part else shapes[operand])
    inputs = [name for name, _, operation, _ in map(parse, lines) if operation == "parameter" and read[name]]
    return total + sum(max(0, size_of(shapes[name]) - size_of(" ".join(read[name]))) for name in inputs)


def kernels(program):
    """Each kernel's kind, the shapes that it reads, the bytes that it moves in a whole step, and its text."""
    shapes = {}
    for line, times, computation in program.executed():
        _, result, operation, operands = parse(line)
        if operation in _FREE or re.search("all-|reduce-scatter|collective|async-", operation):
            continue
        known = shapes.get(computation) or shapes.setdefault(computation, shapes_in(program.computations[computation]))
        inputs = [known[operand] for operand in dict.fromkeys(operands)]
        fused = program.computations[called[1]] if (called := re.search(r"calls=%([\w.-]+)", line)) else []
        is_matmul = "__cublas" in line or any(" dot(" in inner for inner in program.within(line))
        kind = "attention" if "__cudnn$fmha" in line else "matmul" if is_matmul else "other"
        yield kind, inputs, times * (size_of(result + " ".join(inputs)) - untouched_bytes(fused)), line


def check_step(step, program):
    config, devices, layout = step
    loop = yield from programs.check_training(step, program, " scatter(")
    if devices.attention == "cudnn":
        calls = [count(loop, rf'"__cudnn\$fmhaSoftmax{kind}"') for kind in ("", "Backward")]
        yield (
            calls == [config.depth * (1 + devices.remat), config.depth],
            f"cuDNN attention, forward and backward: {calls}",
        )
    # A large matmul has two factors of at least a quarter of the width's square, in bytes of the narrowest format.
    large = [inputs[:2] for kind, inputs, _, _ in kernels(program) if kind == "matmul" and len(inputs) > 1]
    large = [factors for factors in large if min(map(size_of, factors)) >= config.width**2 / 4]
    formats = collections.Counter(" x ".join(shape.partition("[")[0] for shape in factors) for factors in large)
    yield devices.dtype == "float32" or (large and "f32" not in "".join(formats)), f"large matmuls: {dict(formats)}"
    if devices.matmul:
        eight = sum(number for name, number in formats.items() if name.count("f8") == 2)
        wanted = (3 * 6 + 5 * devices.remat) * config.depth
        yield eight >= wanted, f"{eight} matmuls have two eight-bit factors; the layers have {wanted}"


def check_efficiency(step, program):
    moved = sum(size for kind, _, size, _ in kernels(program) if kind == "other") / 2**30
    is_usual = (step.config.width, step.devices.count, step.devices.remat, step.devices.matmul) == (
        1536,
        8,
        False,
        None,
    )
    most = MAX_TRAFFIC.get(step.config.depth) if is_usual else None
    yield moved <= (most or moved), f"{moved:,.1f} GiB moved by kernels other than matmuls and attention"


def check_prefill(config, devices, program):
    if devices.attention == "cudnn":
        calls = count(program.all_of(), r'"__cudnn\$fmhaSoftmax"')
        yield calls == config.depth - 1, f"{calls} cuDNN kernels; the cache needs none in the last layer"


if __name__ == "__main__":
    common.run_script(lambda: programs.main(sys.modules[__name__]))
