"""Check that this machine's devices compute what they should, and then find their fastest settings. It needs no data.

    python tools/check.py [--depth 24] [--trace DIR] [--like="--remat --matmul fp8"]      # or: ./run.sh check ...

The checks compare the fast path with the plain code in float32, and exit with status 1 if one fails.
The sweep times the train step of a probe, which is as wide as the model of --depth but has only four layers.
All that it prints is one block, to paste into a bug report.
"""

import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import ceil, hypot
from pathlib import Path
from time import monotonic
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import chips
import jax
from jax import Array, tree
from jax.experimental.multihost_utils import broadcast_one_to_all
from numpy import full
from numpy.linalg import norm
from numpy.random import default_rng

import common
from common import Config, Devices, Layout, Params, Plain, UserError, at_least, is_first_host, row_program

# Of the error's length to the reference's. Rounding stays well below these, and a wrong mask or sum goes well above.
TOLERANCE = {"float32": 1e-4, "bfloat16": 5e-2, "fp8": 0.25}  # fp8's gradients have two bits of mantissa
SLACK = 3  # for the gradients of gates and scalars, which are sums that nearly cancel

# ---- Checks. Each holds what the fast path computes to what the plain code does.


def random_params(config: Config) -> Params:
    """Weights with no zeros, unlike fresh ones, so that every part of the model matters."""
    normal = default_rng(0).normal
    specs = common.param_specs(config)
    return tree.map(lambda spec: normal(spec.group == "resid", 0.5 / spec.shape[-1] ** 0.5, spec.shape), specs)


def random_batch(config: Config, devices: Devices, rows: int) -> common.Batch:
    """`rows` for each device. Half of the tokens are the same one, which shows up a sum that stalls in bfloat16."""
    rows *= devices.count
    tokens = default_rng(0).integers(-config.vocab_size, config.vocab_size, (rows, config.context + 1))
    return common.make_batch(devices, [[common.Example(row)] for row in tokens.clip(0)], (rows, config.context))


def plainly(function: Callable, config: Config, devices: Devices, *inputs: Any) -> Any:
    """Each device runs `function` on its rows, by the plain code and in full precision."""
    with jax.default_matmul_precision("highest"):
        return row_program(lambda _, __, *own: function(config, Plain(), *own))(config, devices, *inputs)


def check_attention(config: Config, devices: Devices) -> None:
    def attend(config: Config, ops: Plain, arrays: Array, tokens: Array) -> dict:
        *qkv, d_y = arrays
        results = {}
        for window in {3, *config.windows}:  # in a narrow window, one key too many is plain to see
            y, backward = jax.vjp(partial(ops.attend, config, tokens, window=window), *qkv)
            results[f"window {window}"] = {"output": y, "gradient": backward(d_y)}
        return results

    arrays = default_rng(0).normal(0, config.head_dim**-0.25, (4, 1, 2, config.context, config.head_dim))
    tokens = random_batch(config, devices, 1).inputs
    found = row_program(attend)(config, devices, arrays.astype(devices.dtype), tokens)
    expected = plainly(attend, config, devices, arrays, tokens)
    judge(f"{devices.attention} against plain attention", found, expected, devices.dtype)


def logits(config: Config, ops: Plain, params: Params, *tokens_and_past: Any) -> Array:
    return common.logits(config, params["lm_head"], common.forward(config, ops, params, *tokens_and_past)[0])


def check_gradients(config: Config, devices: Devices) -> None:
    def loss(params: Params) -> Array:
        return common.cross_entropy(plainly(logits, config, devices, params, batch.inputs), batch.targets).mean()

    params = random_params(config)
    batch = random_batch(config, devices, 4)
    program = jax.jit(common.loss_and_gradients, static_argnums=(0, 1, 2), compiler_options=devices.compiler_options)
    with jax.set_mesh(devices.mesh):
        _, found = program(config, devices, 2, params, batch)
        expected = jax.grad(loss)(params)
    dtype = devices.matmul or devices.dtype
    judge(f"accumulated {dtype} against whole-batch gradients", found, expected, dtype)


def check_cache(config: Config, devices: Devices) -> None:
    @row_program
    def cached(config: Config, devices: Devices, params: Params, tokens: Array) -> Array:
        params = tree.map(lambda weight: weight.astype(devices.dtype) if weight.ndim > 1 else weight, params)
        _, cache = common.forward(config, devices, params, tokens.at[:, -1].set(0))
        return logits(config, devices, params, tokens[:, -1:], (cache, full(4, config.context - 1)))

    inputs = config, devices, random_params(config), random_batch(config, devices, 4).inputs
    judge("cached against full logits", cached(*inputs), plainly(logits, *inputs)[:, -1:], devices.dtype)


def judge(title: str, found: Any, expected: Any, dtype: str) -> None:
    """Hold each array to the tolerance. A scalar may be next to nothing, so it is measured against all of them."""
    found, expected = map(common.host_arrays, (found, expected))
    scalars = hypot(*(norm(array) for array in expected.values() if array.ndim == 1))
    worst = 0.0
    for name, array in expected.items():
        size = SLACK * scalars if array.ndim == 1 else norm(array) * (SLACK if "gate" in name else 1)
        error = norm(found[name] - array) / size
        if not error <= TOLERANCE[dtype]:  # nan fails too
            raise UserError(
                f"these devices give wrong results ({title}): error {error:.1e} in {name or 'the output'}.\n"
                "Try another JAX version or --dtype; with SKIP_CHECK=1, ./run.sh trains all the same"
            )
        worst = max(worst, error)
    show(f"ok     {title}: error {worst:.1e} of {TOLERANCE[dtype]:.1e} allowed")


def check(model: Config, devices: Devices) -> None:
    small = Config(3, 256, 2, 2, min(model.context, 512), 1024, "SL")
    check_attention(model, devices)
    check_cache(small, devices)
    check_gradients(small, replace(devices, matmul=None))
    if devices.matmul:
        check_gradients(small, devices)


# ---- The sweep


def time_step(config: Config, devices: Devices, layout: Layout, trace: Path | None = None) -> float:
    """Tokens a second, over about two seconds."""
    step = common.compile_train_step(config, devices, common.Rates(), layout)
    state = common.make_state(config, devices)
    batch = random_batch(config, devices, layout.rows // devices.count)

    def seconds_for(steps: int) -> float:
        nonlocal state
        began = monotonic()
        for _ in range(steps):
            state, _ = step(state, batch, common.Schedule(0.01))
        jax.block_until_ready(state)
        # The first host's clock counts, or hosts could go on with different settings.
        return float(broadcast_one_to_all(monotonic() - began))

    seconds_for(1)
    if trace:
        with jax.profiler.trace(trace):
            seconds_for(3)
    steps = ceil(2 / seconds_for(1))
    return steps * batch.inputs.size / seconds_for(steps)


def flags_for(devices: Devices, layout: Layout) -> str:
    flags = {
        f"--device-batch-size {layout.microbatch}": True,
        f"--attention-tile {devices.tile}": devices.tile,
        f"--matmul {devices.matmul}": devices.matmul,
        "--one-hot": devices.one_hot,
        "--plain-xla": not devices.tuned,
        "--remat": devices.remat,
    }
    return " ".join(filter(flags.get, flags))


def sweep(model: Config, devices: Devices, deadline: float, trace: Path | None) -> float:
    """Vary one thing at a time from the best setting so far, while the time lasts. Returns the best one's FLOP/s."""
    probe = replace(model, depth=min(4, model.depth))
    context = model.context
    # Rounded down to a power of two, as in a run.
    usual = 2 ** common.rows_at_once(devices, context, model).bit_length() // 2
    rows = devices.count * max(4 * usual, 1 if devices.on_cpu else 64)
    show(f"probe: {probe.depth} layers of width {probe.width}, {rows} rows of {context} tokens a step")
    # A trial is a microbatch, or else a change to the devices.
    sizes = dict.fromkeys((usual, 2 * usual, usual // 2 or 1))
    trials: list = [(size, {}) for size in sizes if size <= usual or chips.step_fits(model, devices, size, context)]
    trials.append((0, {"one_hot": not devices.one_hot}))
    tiles = {"splash": (256, 512, 1024), "blocked": (64, 128, 256), "cudnn": ()}[devices.attention]
    trials += [(0, {"tile": tile}) for tile in tiles if devices.tile_for(context) != tile <= context]
    if devices.compiler_options:
        trials.append((0, {"tuned": False}))

    best = devices
    layout = Layout(rows, context, usual)
    fastest = 0.0
    for size, change in trials:
        if fastest and common.on_any_host(monotonic() > deadline)[0]:
            show("  the rest is not tried, for lack of time; raise --minutes")
            break
        setting = replace(best, **change), Layout(rows, context, size or layout.microbatch)
        try:
            speed = time_step(probe, *setting)
        except Exception as error:  # JAX reports a lack of memory by several kinds
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            show(f"  {flags_for(*setting):60} out of memory")
            continue
        flops = speed * common.flops_per_token(probe)
        peak = devices.count * chips.peak_flops(devices.kind)
        use = f"MFU {flops / peak:.1%}" if peak else f"{flops / 1e9:,.0f} GFLOP/s (no peak is known, so no MFU)"
        show(f"  {flags_for(*setting):60} {speed:12,.0f} tokens/s, {use}")
        if flops > fastest:
            (best, layout), fastest = setting, flops
    if not fastest:
        raise UserError("no setting fits in memory; lower --depth or --max-seq-len")

    if best != devices:
        check(model, best)
    advice = f"{flags_for(best, layout)} --dtype {devices.dtype}"
    show(
        f'best: PRETRAIN_FLAGS="{advice}"\n'
        f"That is for depth {model.depth}; sweep another with --depth. To see that the whole model fits,\n"
        "and its hours if it computes as fast as the probe:\n"
        f"  python pretrain.py --dry-run --depth {model.depth} --max-seq-len {context} {advice} "
        f"--tokens-per-s {fastest / common.flops_per_token(model):.0f}"
    )
    if trace:
        time_step(probe, best, layout, trace)
        show(f"three steps are traced in {trace}, for XProf or TensorBoard")
    return fastest


def show(line: str) -> None:
    if is_first_host():
        print(line, flush=True)


@common.stage
def main(argv: common.Words) -> None:
    parser = common.Parser(__doc__)
    flag = parser.flag
    flag("--depth", at_least(1), None, "of the model to tune for (default: 24, or 4 on a CPU)")
    flag("--max-seq-len", at_least(64), None, "its context (default: 2048, or 256 on a CPU)")
    about = "flags of pretrain.py; check and start from those that concern the devices, such as --remat and --matmul"
    flag("--like", shlex.split, [], about)
    flag("--minutes", at_least(0, float), 5.0, "no trial starts later than this")
    flag("--trace", Path, None, "write a profiler trace of the best setting in this folder")
    flag("--json", Path, None, "write the platform and the sweep's best FLOP/s in this file")
    parser.switch("--no-sweep", "run only the checks")
    parser.switch("--devices-only", "only describe the devices, and obey --no-cpu")
    parser.switch("--no-cpu", "fail if JAX finds only a CPU, unless JAX_PLATFORMS=cpu")
    common.add_device_flags(parser)
    args = parser.parse_args(argv)
    deadline = monotonic() + 60 * args.minutes
    common.start_jax(args)
    common.training_parser(None, eval_every=0).parse_known_args(args.like, args)
    devices = common.training_devices(args, 128)
    if args.no_cpu and devices.on_cpu and os.getenv("JAX_PLATFORMS") != "cpu":
        raise UserError(
            "JAX finds no TPU or GPU here; JAX_PLATFORMS=cuda or tpu shows why, and =cpu goes on without one"
        )
    show(
        f"jaxchat {common.code_fingerprint()} on {devices}, bytes on each: {devices.memory}\n"
        f"{jax.print_environment_info(return_string=True)}\nLIBTPU_INIT_ARGS={os.getenv('LIBTPU_INIT_ARGS', '')}"
    )
    if args.devices_only:
        return
    depth, context, vocab_size = (4, 256, 4096) if devices.on_cpu else (24, 2048, 32768)
    depth = args.depth or depth
    context = args.max_seq_len or context
    heads = ceil(depth / 2)
    model = Config(depth, 128 * heads, heads, heads, context, vocab_size, "SSSL")
    check(model, devices)
    if not args.no_sweep:
        flops = sweep(model, devices, deadline, args.trace)
        if args.json and is_first_host():
            common.write_json(args.json, {"platform": devices.platform, "flops_per_s": flops})


if __name__ == "__main__":
    common.run_script(main)
