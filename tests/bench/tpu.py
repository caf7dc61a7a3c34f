"""Compile the speedrun's programs for a TPU v6e-8, on a Linux machine with no TPU, and check what the compiler made.

    ./run.sh test-tpu [--depth 24] [--only pretrain decode ...]

Nothing runs, so this gives no time and no MFU. It exits with status 1 if a check fails.
"""

import argparse
import collections
import functools
import math
import re
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import jax
import jax.extend
import jax.numpy as jnp

import common
import core_eval
import pretrain

MAX_GIB = 28
MIN_SHARE = 0.65
COLLECTIVE = re.compile(r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)[a-z-]*\(")


class Program:
    """The compiler's text, as a list of instructions for each computation."""

    def __init__(self, text):
        self.computations = {}
        for line in text.splitlines():
            if opening := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                lines = self.computations["ENTRY" if opening[1] else opening[2]] = []
            elif line.startswith("  ") and self.computations:
                lines.append(line)

    def within(self, line):
        """An instruction, and all that it calls."""
        yield line
        for names in re.findall(r"(?:calls|body|to_apply|_computations?)=(\{[^}]*\}|%[\w.-]+)", line):
            for name in re.findall(r"%([\w.-]+)", names):
                for inner in self.computations[name]:
                    yield from self.within(inner)

    def all_of(self, name="ENTRY"):
        return [inner for line in self.computations[name] for inner in self.within(line)]

    def loop_with(self, text):
        """The instructions of the outermost loop that holds `text`."""
        loops = ([*self.within(line)] for line in self.computations["ENTRY"] if " while(" in line)
        return next((loop for loop in loops if any(text in line for line in loop)), [])

    def cycles(self, name="ENTRY"):
        """Estimated cycles by kind of instruction, with a counted loop's body as often as it runs."""
        total = collections.Counter()
        for line in self.computations[name]:
            if loop := re.search(r" while\(.*condition=%([\w.-]+), body=%([\w.-]+)", line):
                (trips,) = re.findall(r" constant\((\d+)\)", "\n".join(self.computations[loop[1]]))
                total.update({kind: int(trips) * cycles for kind, cycles in self.cycles(loop[2]).items()})
            elif estimate := re.search(r'"estimated_cycles":"(\d+)"', line):
                is_product = any(" convolution(" in inner for inner in self.within(line))
                total["products" if is_product else "copies" if " copy(" in line else "others"] += int(estimate[1])
        return total


def product_flops(jaxpr):
    """On one chip, outside the attention kernel."""
    total = 0
    for step in jaxpr.eqns:
        if step.primitive.name == "dot_general":
            (summed, _), _ = step.params["dimension_numbers"]
            total += 2 * step.outvars[0].aval.size * math.prod(step.invars[0].aval.shape[axis] for axis in summed)
        elif step.primitive.name != "pallas_call":
            inner = sum(map(product_flops, jax.extend.core.jaxprs_in_params(step.params)))
            total += inner * (step.params["length"] if step.primitive.name == "scan" else 1)
    return total


def count(lines, pattern):
    return sum(bool(re.search(pattern, line)) for line in lines)


def rows_of(devices, *shape, dtype=jnp.int32):
    """An array with `shape` on each chip."""
    return jax.ShapeDtypeStruct((devices.count * shape[0], *shape[1:]), dtype, sharding=devices.sharding(common._AXIS))


def batch_of(devices, rows, length):
    return common.Batch(*(rows_of(devices, rows, length, dtype=kind) for kind in (jnp.int32, jnp.int32, jnp.float32)))


def check_training(config, devices, layout, accumulates, program):
    """Yields (passed, fact). If a step should accumulate and has no loop, the kernels and lookups count as missing."""
    rows, tables = layout.rows // devices.count, len(common.param_specs(config)["tables"])
    everything = program.all_of()
    loop = program.loop_with("splash_mha") if accumulates else everything
    yield (
        layout.microbatch * layout.length >= 4 * 2048,
        f"{layout.microbatch} rows of {layout.length} at once on a chip",
    )
    kernels = [count(loop, rf"%splash_mha_{kind}\S* = .*tpu_custom_call") for kind in ("fwd", "dq", "dkv")]
    yield kernels == [config.depth] * 3, f"Splash kernels, forward and the two backward: {kernels}"
    if accumulates:
        inside, in_all = count(loop, COLLECTIVE), count(everything, COLLECTIVE)
        yield inside == 0 < in_all, f"{inside} of {in_all} collectives are in the accumulation loop"
    lookups = count(loop, r"bf16\[.* gather\("), count(loop, r"= f32\[.* scatter\(")
    yield min(lookups) >= tables, f"{lookups[0]} gathers and {lookups[1]} float32 scatters for {tables} tables"
    with jax.set_mesh(devices.mesh):
        gradients = jax.make_jaxpr(functools.partial(common.loss_and_gradients, config, devices, layout.microbatch))
        flops = product_flops(
            gradients(common._param_shapes(config, devices), batch_of(devices, rows, layout.length)).jaxpr
        )
    ratio = flops / (6 * common.count_params(config, "matrix", "lm_head") * rows * layout.length)
    yield abs(ratio - 1) < 0.01, f"the products before Muon come to {ratio:.4f} of the model's FLOPs"
    products = [line for line in everything if " convolution(" in line]
    added = len(products) - count(products, "dot_general") + count(products, r"^[^=]*remat")
    yield added == 0 < len(products), f"the compiler added or repeated {added} of {len(products)} products"


def check_cycles(program):
    cycles = program.cycles()
    shares = ", ".join(f"{kind} {part / cycles.total():.1%}" for kind, part in cycles.most_common())
    yield cycles["products"] >= MIN_SHARE * cycles.total(), f"{cycles.total() / 1e6:,.0f}M estimated cycles: {shares}"


def check_decoding(config, cache, program):
    loop = program.loop_with(" convolution(")
    rows = cache.tokens.sharding.shard_shape(cache.keys[0].shape)
    copies = count(loop, rf"= bf16\[{','.join(map(str, rows))}\]\S* copy\(")
    yield copies == 0 < len(loop), f"{copies} copies of a layer's cache in the decoding loop"
    yield not count(program.all_of(), COLLECTIVE), f"{count(program.all_of(), COLLECTIVE)} collectives"


def programs(args):
    """For each name: a function that compiles, the bytes that lie beside the program, and its own checks."""
    recipe = pretrain._parse_args("--dry-run --target-param-data-ratio 8 --total-batch-size 1048576".split())
    config = pretrain._make_config(args.depth, args.aspect_ratio, 128, None, 2048, 32768, "SSSL")
    devices, plan = common.choose_devices(128, None, pretrain._target_devices("v6e-8")), pretrain._plan(recipe, config)
    state = common._state_shapes(config, devices)
    state_bytes = sum(4 * math.prod(like.sharding.shard_shape(like.shape)) for like in jax.tree.leaves(state))
    params = jax.tree.map(
        lambda w: jax.ShapeDtypeStruct(w.shape, "bfloat16" if w.ndim == 2 else w.dtype, sharding=devices.sharding()),
        state.params,
    )

    def training(rows, length, rates, *more, accumulates=True, microbatch=None):
        layout = common.make_layout(devices, rows, length, microbatch, "the batch")
        checks = [functools.partial(check_training, config, devices, layout, accumulates), *more]
        return functools.partial(common.compile_train_step, config, devices, rates, layout), 0, checks

    def inference(program, *arrays, checks=(), **constants):
        """Validation and RL run these while the training state is on the chips."""
        return lambda: program.lower(config, devices, params, *arrays, **constants).compile(), state_bytes, checks

    def cache_of(rows, length):
        layers = [rows_of(devices, rows, config.kv_heads, length, 128, dtype="bfloat16")] * config.depth
        return common.Cache(rows_of(devices, rows, length), layers, layers)

    def check_prefill(program):
        kernels = count(program.all_of(), r"%splash_mha_fwd\S* = .*tpu_custom_call")
        yield kernels == config.depth - 1, f"{kernels} Splash kernels; the cache needs none in the last layer"

    rows, tuning = plan.total_batch_size // 2048, common.Rates(0.2, 0.004)
    cache = cache_of(64, 512)  # the largest that `generate` makes at depth 24
    floats = (rows_of(devices, 64, size, dtype="float32") for size in (16, 3))
    burst = common._Burst(*[rows_of(devices, 64)] * 3, rows_of(devices, 64, 16), *floats)
    return {
        "pretrain": training(
            rows, 2048, common.Rates().scaled(plan.lr_scale), check_cycles, microbatch=args.device_batch_size
        ),
        "decode": inference(common._decode, cache, burst, checks=[functools.partial(check_decoding, config, cache)]),
        "prefill": inference(common.prefill, rows_of(devices, 64, 256), checks=[check_prefill]),
        "widen": inference(common._widen, cache_of(64, 256), capacity=512),
        "validation": inference(common._row_losses, batch_of(devices, 4, 2048)),
        "scoring": inference(core_eval._score_chunk, cache_of(4, 2048), rows_of(devices, 4, core_eval._CHUNK + 2)),
        "rl": training(256, 512, tuning),
        "sft": training(32, 2048, tuning, accumulates=False),
        "midtrain": training(rows, 2048, common.Rates()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--depth", type=int, default=24)
    parser.add_argument("--aspect-ratio", type=int, default=64)
    parser.add_argument("--device-batch-size", type=int, help="for pretrain")
    parser.add_argument("--only", nargs="+", metavar="PROGRAM")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write each compiled program's text here")
    args = parser.parse_args()
    known, failures = programs(args), 0
    if unknown := set(args.only or ()) - known.keys():
        parser.error(f"there is no program called {unknown.pop()}; they are: {', '.join(known)}")
    for name in args.only or known:
        build, beside, checks = known[name]
        began, compiled = time.monotonic(), build()
        print(f"{name}: compiled in {time.monotonic() - began:.0f} s")
        if args.keep:
            args.keep.mkdir(parents=True, exist_ok=True)
            (args.keep / f"{name}.txt").write_text(compiled.as_text())
        gib, program = (compiled.memory_analysis().peak_memory_in_bytes + beside) / 2**30, Program(compiled.as_text())
        results = [(gib <= MAX_GIB, f"{gib:.2f} GiB on a chip"), *(fact for check in checks for fact in check(program))]
        for passed, fact in results:
            print(f"  {'ok' if passed else 'FAILED':6} {fact}", flush=True)
            failures += not passed
    sys.exit(bool(failures))


if __name__ == "__main__":
    common.run_script(main)
