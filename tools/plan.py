"""Print what a pretraining run would be, and the hours, data and memory that it needs. It takes pretrain.py's flags.

python pretrain.py --depth 24 --target-param-data-ratio 8 --dry-run --target v6e-8
"""

import argparse
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import common
import pretrain

chips, stand_ins = common.load_tool("chips", "--dry-run"), common.load_tool("stand_ins", "--dry-run")
_SHARD_TOKENS = 56e6  # in a shard of ClimbMix, roughly, with the default vocabulary
_SHARD_BYTES = 10**8
_FOLDERS = "base", "mid", "sft", "rl"


def peak_memory(devices: common.Devices, program: Any) -> int:
    """The bytes that a compiled program needs on each device, its arguments included, by the compiler's count."""
    memory = program.memory_analysis()
    if devices.platform == "tpu":
        return memory.peak_memory_in_bytes
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + results


def _shards(args: argparse.Namespace, plan: pretrain.Plan) -> int:
    """The shards of ClimbMix that give one epoch. Cropping keeps about 65% of their tokens."""
    return math.ceil(plan.tokens / (0.65 if args.packing == "crop" else 1) / _SHARD_TOKENS)


def describe_cost(args: argparse.Namespace, config: common.Config, devices: common.Devices, plan: pretrain.Plan) -> str:
    shards, disk = _shards(args, plan), chips.checkpoint_space(args, "pretrain", config, plan.steps)
    peak = devices.count * chips.peak_flops(devices.kind)
    speed = args.tokens_per_s or args.mfu * (peak or chips.peak_flops("H100")) / common.flops_per_token(config)
    machine = f"{devices.count} x {devices.kind}" if peak else "one H100"
    basis = "as given" if args.tokens_per_s else f"on {machine} at an assumed MFU of {args.mfu:.1%}"
    return (
        f"time: {plan.tokens / speed / 3600:.2f} hours at {speed:,.0f} tokens/s, {basis}\n"
        f"ClimbMix: one epoch takes about {shards} shard(s), {shards / 10:.1f} GB to download and "
        f"{2 * shards * _SHARD_TOKENS / 1e9:.1f} GB of token files\n"
        f"disk: {disk / 1e9:.2f} GB for checkpoints while training"
    )


def check_disk(args: argparse.Namespace) -> None:
    """Refuse a preset if what its stages have yet to write would fill the disk. Each leaves its last checkpoint."""
    import tok  # which nothing else here needs

    run, text = args.preset_in, tok.parse_args([*args.tok, "--out", ""])
    vocab_size = common.load_tokenizer(text.tokenizer).vocab_size if text.tokenizer else text.vocab_size
    args.data = None  # the tokens may not exist yet
    _, _, config, _, plan = pretrain.set_up(args, vocab_size)
    shards = [
        path
        for name, split, limit, _ in map(common.parse_source, text.data + text.val_data)
        if name == "climbmix" and not (run / "tokens/tokens.json").exists()
        for path in common.load_tool("tasks").text_files(name, split, limit, download=False)
    ]
    peak = left = int(2 * _SHARD_TOKENS * len(shards)) - bool(shards) * chips.bytes_in(run / "tokens")
    for stage, folder in zip(("pretrain", "midtrain", "sft", "rl")[: args.stages], _FOLDERS, strict=False):
        if not (run / folder / "summary.json").exists():
            own = args if stage == "pretrain" else argparse.Namespace(eval_every=1, snapshot_every=0)
            left -= chips.bytes_in(run / folder)
            peak = max(peak, left + chips.checkpoint_space(own, stage, config, plan.steps))
            left += chips.checkpoint_space(own, stage, config, 1)
    downloads = [(path, _SHARD_BYTES) for path in shards if not path.exists()]
    chips.check_disk("the whole run", [(run, peak), *downloads], "; SKIP_CHECK=1 starts anyway")


def _describe_padding(config: common.Config, unit: int) -> str:
    sizes = {"the width": config.width, "the head size": config.head_dim, "the context": config.context}
    sizes |= {"the key/value width": config.kv_heads * config.head_dim, "the vocabulary": config.vocab_size}
    padded = [f"{name} from {size} to {common.round_up(size, unit)}" for name, size in sizes.items() if size % unit]
    return f"padding: a TPU's matrix unit of {unit} x {unit} pads {', '.join(padded) or 'nothing'}"


def parse_args(argv: Sequence[str]) -> argparse.Namespace:
    parser, amount = pretrain.make_parser(), common.at_least(0.001, float)
    parser.flag("--mfu", amount, 0.245, "the share of the chips' peak to assume; nanochat-jax measured this on a v6e-8")
    parser.flag("--tokens-per-s", amount, None, "a measured speed, as ./run.sh check gives")
    parser.flag("--target", str, None, "compile for absent chips, such as v6e-8, v5e-1, h100-8 or rtx4090")
    parser.flag("--vocab-size", common.at_least(265), 32768, "without --data")
    parser.switch("--json", "print only the plan, as JSON")
    parser.flag("--preset-in", Path, None, "for run.sh: only check that this folder's disk holds a whole run")
    parser.flag("--tok", str.split, [], "that run's flags for tok.py")
    parser.flag("--stages", int, 4, "and how many stages it trains")
    args = pretrain.parse_args(argv, parser)
    if args.mfu > 1:
        parser.error("--mfu is at most 1")
    return args


def main(argv: Sequence[str]) -> None:
    args = parse_args(argv)
    if args.preset_in:
        return check_disk(args)
    common.start_jax(None if args.target else args)  # absent chips join no other hosts
    sources, _, config, base, plan = pretrain.set_up(args, args.vocab_size)
    among, memory = stand_ins.target_devices(args.target) if args.target else (None, 0)
    devices = common.training_devices(args, config.head_dim, among)
    devices = replace(devices, memory=memory or devices.memory)
    layout = common.packed_layout(args, config, devices, plan.total_batch_size)
    if args.json:
        sizes = {"params": common.count_params(config), "flops_per_token": common.flops_per_token(config)}
        return print(json.dumps(vars(config) | sizes | plan._asdict() | {"shards": _shards(args, plan)}))
    print(common.load_tool("preview", "--dry-run").describe(config, plan, sources, args.packing))
    print(describe_cost(args, config, devices, plan))
    if devices.platform != "gpu":
        print(_describe_padding(config, 128 if "v5" in devices.kind else 256))
    print(f"step: {layout.rows} rows, in microbatches of {layout.microbatch} on each of {devices}", flush=True)
    common.log("compiling the step; for a large model that takes minutes")
    peak = peak_memory(devices, common.compile_train_step(config, devices, base.rates, layout).func)
    print(f"memory: {peak / 2**30:.2f} GiB per device, by the compiler's count")
    if devices.memory:
        verdict = f"the {devices.memory / 2**30:.2f} GiB that JAX can use"
        if peak > devices.memory:
            raise common.UserError(f"the step does not fit in {verdict}; {common.MEMORY_CURE}")
        print(f"it fits in {verdict}")
