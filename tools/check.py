"""Check that this machine's devices compute what they should, and then find their fastest settings. It needs no data.

    python tools/check.py [--depth 24] [--trace DIR]      # or: ./run.sh check ...

The checks compare the fast path with plain float32 code on the same devices, and exit with status 1 if one fails.
The sweep times the train step of a probe, which is as wide as the model of --depth but has only four layers.
All that it prints is one block, to paste into a bug report.
"""

import argparse
import functools
import math
import os
import platform
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

import common
from common import Config, Devices, Params, UserError

# Of the error's length to the reference's. Rounding stays well below these, and a wrong mask or sum goes well above.
TOLERANCE = {"float32": 1e-4, "bfloat16": 5e-2, "fp8": 0.25}  # fp8's gradients have two bits of mantissa
SLACK = 3  # for the gradients of gates and scalars, which are sums that nearly cancel
BYTES = common.Tokenizer([bytes([byte]) for byte in range(256)])  # nothing here reads text

# ---- Checks. Each yields comparisons of what the fast path gives with what it should give.


class Comparison(NamedTuple):
    name: str
    found: np.ndarray
    expected: np.ndarray
    slack: float = 1

    @property
    def error(self) -> float:
        error = np.linalg.norm(self.found.astype(np.float32) - self.expected) / np.linalg.norm(self.expected)
        return math.inf if np.isnan(error) else float(error)


Comparisons = Iterator[Comparison]
exactly = functools.partial(jax.default_matmul_precision, "highest")


def plain(devices: Devices) -> Devices:
    return replace(devices, dtype="float32", attention="blocked", remat=False, matmul=None)


def working_copy(config: Config, devices: Devices, params: Params) -> Params:
    return common.make_model(config, BYTES, devices, params).params


@common.row_program
def attend(config: Config, devices: Devices, _: Params, *arrays: Array, window: int = 0, kernel: bool = True) -> Any:
    q, k, v, d_y = (array.astype(devices.dtype) for array in arrays)
    distance = jnp.arange(q.shape[2])[:, None] - jnp.arange(q.shape[2])

    def attention(q: Array, k: Array, v: Array) -> Array:
        if kernel:
            return common.attend(devices, q, k, v, window)
        if common._is_attention_edited():
            return common._plain_attention(q, k, v, distance[None], window)
        return jax.nn.softmax(q @ k.mT, where=(distance >= 0) & (distance <= window)) @ v

    y, backward = jax.vjp(attention, q, k, v)
    return y, *backward(d_y)


def check_attention(config: Config, devices: Devices) -> Comparisons:
    C = config.head_dim
    q, k, v, d_y = np.random.default_rng(0).standard_normal((4, devices.count, 2, config.context, C), np.float32)
    arrays = common.split_rows(devices, q / math.sqrt(C), k, v, d_y)
    for window in sorted({3, *config.windows}):  # in a narrow window, one key too many is plain to see
        with exactly():
            expected = attend(config, plain(devices), {}, *arrays, window=window, kernel=False)
        found = attend(config, devices, {}, *arrays, window=window)
        for name, a, b in zip(("output", "dq", "dk", "dv"), found, expected, strict=True):
            yield Comparison(f"{name}, window {window}", common.to_host(a), common.to_host(b))


def random_params(config: Config, devices: Devices) -> Params:
    """Fresh weights, with noise in place of their zeros, so that every part of the model matters."""
    rng = np.random.default_rng(0)

    def draw(fresh: Array, spec: common.Spec) -> Array:
        if fresh.ndim == 1:
            values = np.full(spec.shape, 1.0 if spec.group == "resid" else 0.2, np.float32)
        else:
            values = rng.standard_normal(spec.shape, np.float32) * np.float32(0.5 / math.sqrt(spec.shape[-1]))
        return jax.make_array_from_callback(spec.shape, fresh.sharding, values.__getitem__)

    return jax.tree.map(draw, common.init_params(config, 0, devices), common.param_specs(config))


def random_batch(config: Config, devices: Devices, rows: int) -> common.Batch:
    """Half of the tokens are the same one, which shows up a sum that stalls in bfloat16."""
    rng, shape = np.random.default_rng(0), (rows, config.context + 1)
    tokens = rng.integers(config.vocab_size, size=shape) * rng.integers(2, size=shape)
    return common.make_batch(devices, [[common.Example(row)] for row in tokens], (rows, config.context))


@common.row_program
def summed_gradients(config: Config, devices: Devices, params: Params, batch: common.Batch) -> Params:
    def loss(params: Params) -> Array:
        hidden, _ = common.forward(config, devices, params, batch.inputs)
        return common.cross_entropy(common.logits(config, params["lm_head"], hidden), batch.targets).sum()

    return jax.tree.map(lambda gradient: gradient[None], jax.grad(loss)(params))


by_name = common._host_arrays


def check_gradients(config: Config, devices: Devices) -> Comparisons:
    params, batch = random_params(config, devices), random_batch(config, devices, 4 * devices.count)
    program = jax.jit(common.loss_and_gradients, static_argnums=(0, 1, 2), compiler_options=devices.compiler_options)
    with jax.set_mesh(devices.mesh):
        _, found = program(config, devices, 2, params, batch)
    with exactly():
        whole = summed_gradients(config, plain(devices), working_copy(config, plain(devices), params), batch)
    found = by_name(found)
    expected = {name: array.sum(0) / batch.inputs.size for name, array in by_name(whole).items()}
    scalars = [name for name, array in found.items() if array.ndim == 1]
    a, b = (np.concatenate([side.pop(name) for name in scalars]) for side in (found, expected))
    yield Comparison("scalars", a, b, SLACK)
    yield from (Comparison(name, found[name], expected[name], SLACK if "gate" in name else 1) for name in found)


@common.row_program
def last_logits(config: Config, devices: Devices, params: Params, tokens: Array, *, cached: bool = False) -> Array:
    """Of the last eight positions: from one pass, or a token at a time from a cache of those before them."""
    if not cached:
        return common.logits(config, params["lm_head"], common.forward(config, devices, params, tokens)[0][:, -8:])

    def step(cache: common.Cache, at: Array) -> tuple[common.Cache, Array]:
        hidden, cache = common.forward(config, devices, params, tokens[:, at, None], (cache, jnp.full(len(tokens), at)))
        return cache, common.logits(config, params["lm_head"], hidden[:, 0])

    cache = common.forward(config, devices, params, tokens.at[:, -8:].set(0))[1]
    return jax.lax.scan(step, cache, jnp.arange(config.context - 8, config.context))[1].swapaxes(0, 1)


def check_cache(config: Config, devices: Devices) -> Comparisons:
    params, tokens = random_params(config, devices), random_batch(config, devices, devices.count).inputs
    found = last_logits(config, devices, working_copy(config, devices, params), tokens, cached=True)
    with exactly():
        expected = last_logits(config, plain(devices), working_copy(config, plain(devices), params), tokens)
    yield Comparison("logits", common.to_host(found), common.to_host(expected))


def judge(checks: dict[str, Comparisons], dtype: str) -> None:
    failed = []
    for title, comparisons in checks.items():
        worst = max(comparisons, key=lambda comparison: comparison.error / comparison.slack)
        limit = TOLERANCE[dtype] * worst.slack
        verdict = "ok" if worst.error <= limit else "FAILED"
        show(f"{verdict:6} {title}: error {worst.error:.1e} of {limit:.1e} allowed ({worst.name})")
        failed += [] if verdict == "ok" else [title]
    if failed:
        cure = "try another JAX version or --dtype; with SKIP_CHECK=1, ./run.sh trains all the same"
        raise UserError(f"these devices give wrong results ({'; '.join(failed)}): {cure}")


# ---- The sweep

compile_step = functools.cache(common.compile_train_step)


def time_step(config: Config, devices: Devices, layout: common.Layout, trace: Path | None) -> float:
    """Tokens a second, over about two seconds."""
    step = compile_step(config, devices, common.Rates(), layout)
    state, batch = common.make_state(config, devices, None), random_batch(config, devices, layout.rows)

    def seconds_for(steps: int) -> float:
        nonlocal state
        began = time.perf_counter()
        for _ in range(steps):
            state, _ = step(state, batch, common.Schedule(0.01))
        jax.block_until_ready(state)
        return time.perf_counter() - began

    seconds_for(1)
    if trace:
        with jax.profiler.trace(trace):
            return 3 * batch.inputs.size / seconds_for(3)
    times = [seconds_for(2)]
    while common.on_any_host(sum(times) < 2)[0]:
        times.append(seconds_for(2))
    # The first host's clock counts, or hosts could go on with different settings.
    return 2 * batch.inputs.size / float(multihost_utils.broadcast_one_to_all(np.float32(np.median(times))))


class Setting(NamedTuple):
    microbatch: int
    devices: Devices

    @property
    def flags(self) -> str:
        devices, flags = self.devices, f"--device-batch-size {self.microbatch}"
        flags += f" --attention-tile {devices.tile}" if devices.tile else ""
        flags += f" --matmul {devices.matmul}" if devices.matmul else ""
        flags += "" if devices.tuned else " --plain-xla"
        return flags + (" --remat" if devices.remat else "")


def sweep(model: Config, devices: Devices, deadline: float, trace: Path | None) -> float:
    """Vary one thing at a time from the best setting so far, while the time lasts. Returns the best one's FLOP/s."""
    probe, usual = replace(model, depth=min(4, model.depth)), common.rows_at_once(devices, model.context, model)
    usual = 1 << (usual.bit_length() - 1)  # as in a run, whose batch is a power of two
    rows = devices.count * max(4 * usual, 1 if devices.on_cpu else 64)
    speeds: dict[Setting, float] = {}
    longest = 0.0
    show(f"probe: {probe.depth} layers of width {probe.width}, {rows} rows of {probe.context} tokens a step")

    def measure(setting: Setting, trace: Path | None = None) -> float:
        return time_step(probe, setting.devices, common.Layout(rows, probe.context, setting.microbatch), trace)

    def attempt(setting: Setting) -> None:
        nonlocal longest
        began = time.monotonic()
        if speeds and common.on_any_host(began + 1.2 * longest > deadline)[0]:
            return show(f"  {setting.flags:60} not tried, for lack of time; raise --minutes")
        try:
            speed = speeds[setting] = measure(setting)
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # the second, after a program's first call
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return show(f"  {setting.flags:60} out of memory")
        longest, peak = max(longest, time.monotonic() - began), devices.peak_flops
        flops = speed * common.flops_per_token(probe)
        use = f"MFU {flops / peak:.1%}" if peak else f"{flops / 1e9:,.0f} GFLOP/s (no peak is known, so no MFU)"
        show(f"  {setting.flags:60} {speed:12,.0f} tokens/s, {use}")

    def best() -> Setting:
        return max(speeds, key=speeds.__getitem__)

    for microbatch in dict.fromkeys((usual, 2 * usual, max(1, usual // 2))):
        if microbatch <= usual or common.step_fits(model, devices, microbatch, model.context):
            attempt(Setting(microbatch, devices))
    if not speeds:
        raise UserError("no setting fits in memory; lower --depth or --max-seq-len")
    tiles = {"splash": (256, 512, 1024), "blocked": (64, 128, 256), "cudnn": ()}[devices.attention]
    changes: list[dict[str, Any]] = [{"tuned": False}] if devices.compiler_options else []
    changes += [{"tile": tile} for tile in tiles if devices.tile_for(probe.context) != tile <= probe.context]
    changes += [{"matmul": "fp8"}] if devices.has_fp8 and not devices.matmul else []
    for change in changes:
        attempt(Setting(best().microbatch, replace(best().devices, **change)))
    if (chosen := best().devices).tile != devices.tile:
        judge({f"tiles of {chosen.tile} against plain attention": check_attention(model, chosen)}, devices.dtype)
    if chosen.matmul != devices.matmul:
        judge({"fp8 against float32 gradients": check_gradients(small_model(model.context), chosen)}, "fp8")
        show("--matmul fp8 changes the rounding, and so the model: see docs/performance.md for what it costs")
    advice = f"{best().flags} --dtype {devices.dtype}"
    show(f'best: PRETRAIN_FLAGS="{advice}"')
    show(f"That is for depth {model.depth}; sweep another with --depth. To see that the whole model fits,")
    show("and its hours if it computes as fast as the probe:")
    flops = speeds[best()] * common.flops_per_token(probe)
    speed = f"--tokens-per-s {flops / common.flops_per_token(model):.0f}"
    show(f"  python pretrain.py --dry-run --depth {model.depth} --max-seq-len {model.context} {advice} {speed}")
    if trace:
        measure(best(), trace)
        show(f"three steps are traced in {trace}, for XProf or TensorBoard")
    return flops


def small_model(context: int) -> Config:
    return Config(3, 256, 2, 2, min(context, 512), 1024, "SL")


def describe_machine(devices: Devices) -> None:
    """What a bug report needs. Of the environment, only the settings that bear on speed are shown."""
    memory = f", {devices.memory / 2**30:.1f} GiB each" if devices.memory else ""
    runtime = " ".join(jax.devices()[0].client.platform_version.split())
    settings = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "JAX_PLATFORMS", "XLA_PYTHON_CLIENT_MEM_FRACTION")
    show(f"jaxchat {common.code_fingerprint()}, JAX {jax.__version__} ({runtime}), Python {platform.python_version()}")
    show(f"machine: {platform.platform()}, {os.cpu_count()} cores, {jax.process_count()} host(s)")
    show(f"devices: {devices}{memory}")
    show("settings: " + " ".join(f"{name}={os.environ[name]!r}" for name in settings if name in os.environ))


def show(line: str) -> None:
    if common.is_first_host():
        print(line, flush=True)


def _parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = common.Parser(__doc__)
    parser.flag("--depth", common.at_least(1), None, "of the model to tune for (default: 24, or 4 on a CPU)")
    sizes = [2**power for power in range(6, 14)]
    parser.flag("--max-seq-len", int, None, "its context (default: 2048, or 256 on a CPU)", choices=sizes)
    about = "flags of pretrain.py; check and start from its --attention-tile, --dtype, --matmul, --remat, --plain-xla"
    parser.flag("--like", shlex.split, [], about, metavar="FLAGS")
    parser.flag("--minutes", common.at_least(0, float), 5.0, "no trial starts that would end later than this")
    parser.flag("--trace", Path, None, "write a profiler trace of the best setting here", metavar="DIR")
    parser.flag("--json", Path, None, "write the platform and the sweep's best FLOP/s here", metavar="FILE")
    parser.switch("--no-sweep", "run only the checks")
    parser.switch("--devices-only", "only describe the devices, and obey --no-cpu")
    parser.switch("--no-cpu", "fail if JAX finds only a CPU, unless JAX_PLATFORMS=cpu")
    common.add_device_flags(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_args(argv)
    deadline = time.monotonic() + 60 * args.minutes
    common.start_jax(args)
    like, _ = common.training_parser(None, eval_every=0).parse_known_args(args.like)
    like.dtype = args.dtype or like.dtype
    devices = common.training_devices(like, 128)
    if args.no_cpu and devices.on_cpu and os.environ.get("JAX_PLATFORMS") != "cpu":
        raise UserError(
            "JAX finds no TPU or GPU here; JAX_PLATFORMS=cuda or tpu shows why, and =cpu goes on without one"
        )
    depth, context = args.depth or (4 if devices.on_cpu else 24), args.max_seq_len or (256 if devices.on_cpu else 2048)
    heads = math.ceil(depth / 2)
    model = Config(depth, 128 * heads, heads, heads, context, 4096 if devices.on_cpu else 32768, "SSSL")
    describe_machine(devices)
    if args.devices_only:
        return
    small = small_model(context)
    checks = {
        f"{devices.attention} against plain attention": check_attention(model, devices),
        "accumulated against whole-batch gradients": check_gradients(small, replace(devices, matmul=None)),
        "cached against full logits": check_cache(small, devices),
    }
    judge(checks, devices.dtype)
    if devices.matmul:
        judge({"fp8 against float32 gradients": check_gradients(small, devices)}, "fp8")
    if not args.no_sweep:
        flops = sweep(model, devices, deadline, args.trace)
        if args.json and common.is_first_host():
            common.write_json(args.json, {"platform": devices.platform, "flops_per_s": flops})


if __name__ == "__main__":
    common.run_script(main)
