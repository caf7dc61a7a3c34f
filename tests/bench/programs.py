"""Compile every stage's programs for chips that are not here. tpu.py and gpu.py add each platform's own checks.

Nothing runs, so this gives no time and no MFU. It exits with status 1 if a check fails.
"""

import argparse
import dataclasses
import functools
import math
import re
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import jax
import jax.extend
import jax.numpy as jnp

import common
import core_eval
import pretrain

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

    def executed(self, name="ENTRY", times=1):
        """Each kernel or other outermost instruction, and how often it runs, with the computation that holds it."""
        for line in self.computations[name]:
            if loop := re.search(r" while\(.*condition=%([\w.-]+), body=%([\w.-]+)", line):
                counted = re.findall(r'"known_trip_count":\{"n":"(\d+)"', line)
                (trips,) = counted or re.findall(r" constant\((\d+)\)", "\n".join(self.computations[loop[1]]))
                yield from self.executed(loop[2], times * int(trips))
            elif call := re.search(r" call\(.*to_apply=%([\w.-]+)", line):
                yield from self.executed(call[1], times)
            else:
                yield line, times, name


def size_of(shapes):
    """The bytes of all the arrays in a piece of text."""
    found = re.findall(r"\b(?:pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]", shapes)
    return sum(int(bits or 8) / 8 * math.prod(map(int, filter(None, sides.split(",")))) for bits, sides in found)


def matmul_flops(jaxpr):
    """On one chip, leaving out attention's, which are in a kernel or have batch axes."""
    total = 0
    for step in jaxpr.eqns:
        if step.primitive.name == "dot_general":
            (summed, _), (batch, _) = step.params["dimension_numbers"]
            total += (
                (not batch)
                * 2
                * step.outvars[0].aval.size
                * math.prod(step.invars[0].aval.shape[axis] for axis in summed)
            )
        elif step.primitive.name != "pallas_call":
            inner = sum(map(matmul_flops, jax.extend.core.jaxprs_in_params(step.params)))
            total += inner * (step.params["length"] if step.primitive.name == "scan" else 1)
    return total


def count(lines, pattern):
    return sum(bool(re.search(pattern, line)) for line in lines)


def rows_of(devices, *shape, dtype=jnp.int32):
    """An array with `shape` on each chip."""
    return jax.ShapeDtypeStruct((devices.count * shape[0], *shape[1:]), dtype, sharding=devices.sharding(common.AXIS))


def batch_of(devices, rows, length):
    return common.Batch(*(rows_of(devices, rows, length, dtype=kind) for kind in (jnp.int32, jnp.int32, jnp.float32)))


class Step(NamedTuple):
    """A stage's train step."""

    config: common.Config
    devices: common.Devices
    layout: common.Layout

    @property
    def tokens(self):
        """On one chip."""
        return self.layout.rows // self.devices.count * self.layout.length

    @property
    def flops(self):
        """Of the model's matmuls, on one chip."""
        return 6 * common.count_params(self.config, "matrix", "lm_head") * self.tokens


def check_training(step, program, kernel):
    """Yields (passed, fact), and returns the accumulation loop, which is found by the name of a `kernel` in it."""
    config, devices, layout = step
    everything = loop = program.all_of()
    yield True, f"{layout.rows // devices.count} rows of {layout.length} on a chip, microbatch {layout.microbatch}"
    if layout.microbatch * layout.length < step.tokens:
        loop = program.loop_with(kernel)
        inside, in_all = count(loop, COLLECTIVE), count(everything, COLLECTIVE)
        yield inside == 0 < len(loop), f"{inside} of {in_all} collectives are in the accumulation loop"
    tables, scatters = len(common.param_specs(config)["tables"]), count(loop, r"= f32\[.* scatter\(")
    yield scatters >= tables, f"{scatters} float32 scatters for {tables} tables"
    with jax.set_mesh(devices.mesh):
        gradients = jax.make_jaxpr(functools.partial(common.loss_and_gradients, config, devices, layout.microbatch))
        batch = batch_of(devices, layout.rows // devices.count, layout.length)
        ratio = matmul_flops(gradients(common.param_shapes(config, devices), batch).jaxpr) / step.flops
    most = 4 / 3 if devices.remat else 1.01
    yield 0.99 < ratio < most, f"the weights' matmuls before Muon come to {ratio:.4f} of the model's FLOPs"
    return loop


def programs(args, platform):
    """For each name: a function that compiles, the bytes that lie beside the program, and the platform's checks."""
    shape = [f"--depth={args.depth}", f"--aspect-ratio={args.aspect_ratio}"]
    recipe = pretrain.parse_args([*shape, *["--remat"] * args.remat, *[f"--matmul={args.matmul}"] * bool(args.matmul)])
    _, _, config, _, _ = pretrain.set_up(recipe, 32768)
    among, memory = common.load_tool("stand_ins", "this check").target_devices(args.target)
    devices = dataclasses.replace(common.training_devices(recipe, config.head_dim, among), memory=memory)
    state = common.state_shapes(config, devices)
    state_bytes = sum(4 * math.prod(like.sharding.shard_shape(like.shape)) for like in jax.tree.leaves(state))
    params = jax.tree.map(
        lambda w: jax.ShapeDtypeStruct(w.shape, devices.dtype if w.ndim > 1 else w.dtype, sharding=devices.sharding()),
        state.params,
    )

    def training(rows, length, *more, microbatch=None):
        step = Step(config, devices, common.make_layout(devices, rows, length, microbatch, "the batch", config))
        checks = [functools.partial(check, step) for check in (platform.check_step, *more)]
        return (
            lambda: common.compile_train_step(config, devices, common.Rates(), step.layout, metrics=True).func,
            0,
            checks,
        )

    def inference(program, *arrays, checks=(), **constants):
        """Validation and RL run these while the training state is on the chips."""
        return lambda: program.lower(config, devices, params, *arrays, **constants).compile(), state_bytes, checks

    def cache_of(rows, length):
        keys = rows_of(devices, rows, config.kv_heads, length, 128, dtype=devices.dtype)
        return common.Cache(rows_of(devices, rows, length), [{"k": keys, "v": keys}] * config.depth)

    def check_decoding(program):
        loop, shape = program.loop_with(" while("), f"{replies},{config.kv_heads},512,128"
        copies = count(loop, rf"= \w+\[{shape}\]\S* copy\(")
        yield copies == 0 < len(loop), f"{copies} copies of a layer's cache of {replies} rows in the decoding loop"
        yield not count(program.all_of(), COLLECTIVE), f"{count(program.all_of(), COLLECTIVE)} collectives"

    # The largest cache of 512 positions that `generate` makes beside the state. RL's has 16 rows at the least.
    room = common.cache_room(config, replace(devices, memory=devices.memory - state_bytes))
    row_bytes = 2 * config.depth * config.width * 512 * jnp.dtype(devices.dtype).itemsize
    replies = 1 << int(math.log2(max(16, min(room // row_bytes, 256 // devices.count if devices.count < 4 else 64))))
    floats = (rows_of(devices, replies, size, dtype="float32") for size in (16, 3))
    burst = common.Burst(*[rows_of(devices, replies)] * 3, rows_of(devices, replies, 16), *floats)
    prompts = min(replies, 64 if devices.count >= 4 else replies // 16)
    scored = common.rows_at_once(devices, 2048)
    validated = common.rows_at_once(devices, 2048, config)
    return devices, {
        "pretrain": training(512, 2048, platform.check_efficiency, microbatch=args.device_batch_size),
        "decode": inference(common.decode, cache_of(replies, 512), burst, checks=[check_decoding]),
        "prefill": inference(
            common.prefill,
            rows_of(devices, prompts, 256),
            checks=[functools.partial(platform.check_prefill, config, devices)],
        ),
        "widen": inference(common.widen, cache_of(replies, 256), capacity=512),
        "validation": inference(
            common.row_program(common.target_log_probs), batch_of(devices, min(validated, 512 // devices.count), 2048)
        ),
        "scoring": inference(
            core_eval._score_chunk, cache_of(scored, 2048), rows_of(devices, scored, core_eval._CHUNK + 2)
        ),
        "rl": training(256, 512),
        "sft": training(32, 2048),
    }


def main(platform):
    parser = argparse.ArgumentParser(description=platform.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default=platform.TARGET)
    parser.add_argument("--depth", type=int, default=24)
    parser.add_argument("--aspect-ratio", type=int, default=64)
    parser.add_argument("--device-batch-size", type=int, help="for pretrain")
    parser.add_argument("--remat", action="store_true")
    parser.add_argument("--matmul", choices=["fp8"])
    parser.add_argument("--only", nargs="+", metavar="PROGRAM", help="midtrain's is pretrain's")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write each compiled program's text here")
    args = parser.parse_args()
    (devices, known), failures = programs(args, platform), 0
    names = list(dict.fromkeys("pretrain" if name == "midtrain" else name for name in args.only or known))
    if unknown := set(names) - known.keys():
        parser.error(f"there is no program called {unknown.pop()}; they are: {', '.join(known)}")
    print(f"depth {args.depth} on {devices}")
    for name in names:
        build, beside, checks = known[name]
        began, compiled = time.monotonic(), build()
        print(f"{name}: compiled in {time.monotonic() - began:.0f} s")
        if args.keep:
            args.keep.mkdir(parents=True, exist_ok=True)
            (args.keep / f"{name}.txt").write_text(compiled.as_text())
        peak, program = common.load_tool("plan").peak_memory(devices, compiled) + beside, Program(compiled.as_text())
        fits = peak <= devices.memory, f"{peak / 2**30:.2f} GiB on a chip, of {devices.memory / 2**30:.2f}"
        for passed, fact in [fits, *(fact for check in checks for fact in check(program))]:
            print(f"  {'ok' if passed else 'FAILED':6} {fact}", flush=True)
            failures += not passed
    sys.exit(bool(failures))
