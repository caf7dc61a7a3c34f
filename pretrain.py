"""Pretrain a base model on token files. Depth alone sets the width, the batch, the steps, the rates and the decay.

python pretrain.py --data runs/gpu/tokens --out runs/gpu/base --depth 12
python pretrain.py --depth 24 --target-param-data-ratio 8 --dry-run --target v6e-8
python pretrain.py --import-nanochat downloads/nanochat-d32 --out runs/imported
"""

import argparse
import collections
import importlib.util
import itertools
import math
import os
import pickle
import re
import sys
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

import common
from common import Config, Row, UserError, log

_SHAPE = {
    "depth": 20,
    "aspect_ratio": 64,
    "head_dim": 128,
    "kv_heads": None,
    "max_seq_len": 2048,
    "window_pattern": "SSSL",
}
_PARTS = ("value-embeddings", "smear", "backout", "x0", "soft-cap")  # that --without can drop
# Every number in Config that has a default gets a flag, and so does one that you add.
_NUMBERS: dict[str, Any] = {
    field.name: field.default for field in fields(Config) if type(field.default) in (int, float)
}
_ABOUT = {
    "short_window": "the tokens that an S layer sees (default: a quarter of the context, rounded up to 128)",
    "rotary_base": "of the rotary embedding",
    "qk_gain": "the size of normalised queries and keys",
    "mlp_ratio": "the MLP's width over the model's",
    "soft_cap": "the largest logit",
    "smear_channels": "that the smear's gate reads",
    "value_gate_channels": "that the value embeddings' gates read",
    "value_gate_scale": "those gates' largest value",
}
_PROMPTS = ("The capital of France is", "If yesterday was Friday, then tomorrow will be", "The people of the")

# ---- The recipe


class _Plan(NamedTuple):
    total_batch_size: int
    steps: int
    lr_scale: float
    weight_decay: float


def _make_config(
    depth: int,
    aspect_ratio: int,
    head_dim: int,
    kv_heads: int | None,
    context: int,
    vocab_size: int,
    window_pattern: str,
) -> Config:
    heads = math.ceil(depth * aspect_ratio / head_dim)
    return Config(depth, heads * head_dim, heads, kv_heads or heads, context, vocab_size, window_pattern.upper())


def _with_architecture(args: argparse.Namespace, config: Config) -> Config:
    given: dict[str, Any] = {
        name: value for name in (*_NUMBERS, "optimizer") if (value := getattr(args, name)) is not None
    }
    dropped: dict[str, Any] = {part.replace("-", "_"): 0.0 if part == "soft-cap" else False for part in args.without}
    if both := given.keys() & dropped.keys():
        raise UserError(f"--without drops {both.pop()}, and another flag sets it; give one of the two")
    return replace(config, **given | dropped)


def _plan(args: argparse.Namespace, config: Config) -> _Plan:
    """Carry the settings that were tuned at depth 12 over to this model."""

    def tokens_for(config: Config) -> int:
        return int(args.target_param_data_ratio * common.count_params(config, "matrix", "lm_head"))

    heads = math.ceil(12 * args.aspect_ratio / config.head_dim)
    reference = replace(config, depth=12, width=heads * config.head_dim, heads=heads, kv_heads=heads)
    growth = tokens_for(config) / tokens_for(reference)
    # The best batch grows as tokens^0.383 (arXiv 2505.13738), and the rates as its square root.
    best = 2 ** round(math.log2(common.REFERENCE_BATCH * growth**0.383))
    batch = args.total_batch_size or common.round_up(best, config.context)
    if batch % config.context:
        raise UserError(f"--total-batch-size {batch} must be a multiple of the context length, {config.context}")
    steps = args.num_iterations or tokens_for(config) // batch
    if args.target_flops and not args.num_iterations:
        steps = round(args.target_flops / (common.flops_per_token(config) * batch))
    if steps < 1:
        raise UserError(f"the run is shorter than one batch of {batch} tokens; lower --total-batch-size")
    lr_scale = math.sqrt(batch / common.REFERENCE_BATCH)
    # Decay keeps the same time scale relative to the length of the run (arXiv 2405.13698).
    weight_decay = args.weight_decay * lr_scale * tokens_for(reference) / tokens_for(config)
    return _Plan(batch, steps, lr_scale, weight_decay)


def _schedule(args: argparse.Namespace, plan: _Plan, step: int) -> common.Schedule:
    descent = round(args.warmdown_ratio * plan.steps)
    fallen = max(0, step - (plan.steps - descent)) / max(1, descent)  # from 0 to 1 along the descent
    return common.Schedule(
        multiplier=(step + 1) / args.warmup_steps
        if step < args.warmup_steps
        else 1 - fallen * (1 - args.final_lr_frac),
        momentum=0.85 + 0.12 * step / 400 if step < 400 else 0.97 - 0.07 * fallen,
        weight_decay=plan.weight_decay * (1 + math.cos(math.pi * step / plan.steps)) / 2,
    )


def _batches(
    corpus: common.Corpus, packing: str, layout: common.Layout, seed: int, first: int, refill: int | None = None
) -> Iterator[list[Row]]:
    """The rows of each step from `first` on. They depend on nothing but the step, and hold views of the files."""
    if packing == "keep":
        windows = math.ceil(corpus.size / layout.length)
        for step in itertools.count(first):
            yield [corpus.window(index, layout.length) for index in common.draw(windows, layout.rows, step, seed)]
    documents = itertools.chain.from_iterable(itertools.repeat(corpus))
    packed = common.best_fit(documents, layout.length + 1, crop=True, refill=refill)
    rows = itertools.islice(packed, first * layout.rows, None)
    while True:
        yield list(itertools.islice(rows, layout.rows))


def _describe_data(corpus: common.Corpus, packing: str, length: int, tokens: int, refill: int | None = None) -> str:
    kept = 1.0
    if packing == "crop":  # judged by the first 20,000 documents
        sample = list(itertools.islice(corpus, 20_000))
        rows = common.best_fit(sample, length + 1, crop=True, refill=refill)
        packed = sum(len(piece.tokens) for row in rows for piece in row)
        kept = packed / sum(len(document.tokens) for document in sample)
    epochs = tokens / (kept * corpus.size)
    return f"data: {corpus.size:,} tokens, of which --packing {packing} keeps {kept:.0%}; {epochs:.2f} epochs"


def _samples(model: common.Model) -> list[str]:
    prompts = [[model.tokenizer.special.bos, *model.tokenizer.encode(text)] for text in _PROMPTS]
    replies = common.generate(model, prompts, common.Sampling(24, temperature=0))
    return [text + model.tokenizer.decode(reply.tokens) for text, (reply,) in zip(_PROMPTS, replies, strict=True)]


def _describe_plan(config: Config, plan: _Plan) -> str:
    tokens = plan.steps * plan.total_batch_size
    flops = tokens * common.flops_per_token(config)
    changed = [f.name for f in fields(Config) if f.default not in (MISSING, getattr(config, f.name))]
    changes = "".join(f", {name}={getattr(config, name)}" for name in changed)
    return (
        f"model: depth {config.depth}, width {config.width}, {config.heads} heads of {config.head_dim} "
        f"({config.kv_heads} key/value), context {config.context}, vocabulary {config.vocab_size:,}, "
        f"windows {config.window_pattern}{changes}; {common.count_params(config):,} parameters\n"
        f"plan: {plan.steps:,} steps of {plan.total_batch_size:,} tokens = {tokens:,} tokens, "
        f"{flops:.3g} FLOPs; rates x {plan.lr_scale:.3f}, decay {plan.weight_decay:.3f}"
    )


# ---- The run


def _parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = common.training_parser(__doc__, eval_every=250)
    count, amount = common.at_least(1), common.at_least(0, float)
    parser.flag("--data", Path, None, "a tokens folder from tok.py")
    parser.flag("--depth", count, None, "layers (default: 20)")
    parser.flag("--aspect-ratio", count, None, "width for each layer of depth (default: 64)")
    parser.flag("--head-dim", count, None, "channels in a head (default: 128)")
    parser.flag("--kv-heads", count, None, "key/value heads (default: one for each query head)")
    parser.flag("--max-seq-len", count, None, "the context, in tokens (default: 2048)")
    parser.flag(
        "--window-pattern", str.upper, None, "Short and Long attention, repeated over the layers (default: SSSL)"
    )
    parser.flag("--without", str, [], "parts of the model to leave out", nargs="+", choices=_PARTS, action="extend")
    about = "leave out all of those, and short windows, so that transformers and llama.cpp can run the model"
    parser.add_argument("--portable", action="store_true", help=about)
    for name, default in _NUMBERS.items():
        about = _ABOUT.get(name, "see Config in common.py") + (f" (default: {default:g})" if default else "")
        parser.flag(
            f"--{name.replace('_', '-')}", common.at_least(min(0, default), type(default)), None, about, metavar="N"
        )
    about = "of the layers' matrices (default: muon); adamw's --matrix-lr is 0.003 by default"
    parser.flag("--optimizer", str, None, about, choices=["muon", "adamw"])
    parser.flag("--total-batch-size", count, None, "tokens in a step (default: from the model's size)")
    parser.flag("--target-param-data-ratio", common.at_least(0.001, float), 12.0, "tokens to train on, per parameter")
    parser.flag("--target-flops", amount, None, "train for this many FLOPs instead")
    parser.flag("--weight-decay", amount, 0.28, "of the layers' matrices, before scaling")
    parser.flag("--warmup-steps", common.at_least(0), 40, "steps over which the rates rise")
    parser.flag("--warmdown-ratio", amount, 0.65, "the share of steps over which they fall")
    parser.flag("--final-lr-frac", amount, 0.05, "what they fall to")
    parser.flag(
        "--packing", str, "keep", "keep every token, or crop documents as nanochat does", choices=["keep", "crop"]
    )
    parser.flag("--eval-tokens", count, None, "tokens to validate on (default: 5 x the context squared)")
    parser.flag("--sample-every", common.at_least(-1), 2000, "steps between samples; 0 for the end only")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and the memory needed; needs no data")
    parser.flag("--target", str, None, f"with --dry-run: compile for absent chips: {_TARGETS}")
    parser.flag("--vocab-size", common.at_least(265), 32768, "for a --dry-run without --data")
    parser.flag("--import-nanochat", Path, None, "a model_N.pt or .npz, or the folder that holds it", metavar="MODEL")
    parser.flag("--tokenizer", Path, None, "of an import: a .tiktoken or .pkl file (default: tokenizer.pkl beside it)")
    parser.flag("--era", str, None, "of an import: nanochat's commit (default: told from the arrays)", choices=_ERAS)
    args = parser.parse_args(argv)
    if not args.dry_run and not (args.out and (args.data or args.import_nanochat)):
        parser.error("--data and --out are required")
    if (args.target and not args.dry_run) or ((args.tokenizer or args.era) and not args.import_nanochat):
        parser.error("--target goes with --dry-run, and --tokenizer and --era with --import-nanochat")
    if args.portable:
        if "S" in (args.window_pattern or ""):
            parser.error("a --portable model has no short windows; leave out --window-pattern")
        args.without, args.window_pattern = _PARTS, "L"
    if args.import_nanochat and (args.without or any(getattr(args, name) is not None for name in _NUMBERS)):
        parser.error("an import takes its architecture from its own files")
    if max(args.warmdown_ratio, args.final_lr_frac) > 1:
        parser.error("--warmdown-ratio and --final-lr-frac are at most 1")
    if not args.parent:
        vars(args).update({name: default for name, default in _SHAPE.items() if getattr(args, name) is None})
    return args


def _inherit_shape(args: argparse.Namespace, parent: Config) -> Config:
    """With --from, the weights fix the shape. Only the context and the windows may change."""
    for name in ("depth", "head_dim", "kv_heads"):
        if getattr(args, name) not in (None, getattr(parent, name)):
            raise UserError(f"--{name.replace('_', '-')} must be {getattr(parent, name)}, as in --from, or be left out")
    args.aspect_ratio = args.aspect_ratio or parent.width // parent.depth
    if common.round_up(parent.depth * args.aspect_ratio, parent.head_dim) != parent.width:
        raise UserError(f"--aspect-ratio must give a width of {parent.width}, as in --from, or be left out")
    context, pattern = args.max_seq_len or parent.context, args.window_pattern or parent.window_pattern
    config = _with_architecture(args, replace(parent, context=context, window_pattern=pattern))
    for name in {field.name for field in fields(Config)} - {"context", "window_pattern", "short_window"}:
        if getattr(config, name) != getattr(parent, name):
            raise UserError(f"{name} is {getattr(parent, name)} in --from, and cannot change; leave its flag out")
    return config


@common.stage
def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_args(argv)
    if args.import_nanochat:
        return _import_nanochat(args)
    common.start_jax(None if args.target else args)
    corpus = common.Corpus(args.data, "train") if args.data else None
    if args.portable and corpus and corpus.tokenizer.pattern != common.PORTABLE_PATTERN:
        raise UserError(f"--portable needs tokens from tok.py --portable, and those in {args.data} are not")
    parent = common.load_checkpoint(args.parent, moments=True) if args.parent else None
    if parent:
        if corpus and corpus.tokenizer.fingerprint != parent.tokenizer.fingerprint:
            cure = f"run tok.py with --tokenizer {args.parent}/step_*/tokenizer.tiktoken"
            raise UserError(f"{args.data} was made with another tokenizer than the model's; {cure}")
        config = _inherit_shape(args, parent.config)
        args.total_batch_size = args.total_batch_size or common.round_up(parent.base.total_batch_size, config.context)
    else:
        vocab_size = corpus.tokenizer.vocab_size if corpus else args.vocab_size
        shape = args.depth, args.aspect_ratio, args.head_dim, args.kv_heads, args.max_seq_len
        config = _with_architecture(args, _make_config(*shape, vocab_size, args.window_pattern))
    plan = _plan(args, config)
    defaults = parent.base.rates if parent else common.Rates().suited_to(config)
    base = common.Base(plan.total_batch_size, defaults.with_flags(args), args.packing)
    rates = base.rates.scaled(plan.lr_scale)
    devices = common.training_devices(args, config.head_dim, *(_target_devices(args.target) if args.target else ()))
    rows = plan.total_batch_size // config.context
    layout = common.make_layout(devices, rows, config.context, args.device_batch_size, "--total-batch-size", config)
    if args.dry_run or not corpus:
        return _dry_run(config, devices, rates, layout, plan)

    val, val_tokens = common.Corpus(args.data, "val"), args.eval_tokens or common.default_eval_tokens(config.context)
    with common.Run(args, "pretrain", parent, corpus.fingerprint, config) as run:
        refill = run.rule("refill", 128, formerly=1)  # documents that cropping's buffer takes at a time
        val_rows = val.first_rows(val_tokens, config.context, args.packing, refill)
        log(_describe_plan(config, plan))
        log(_describe_data(corpus, args.packing, config.context, plan.steps * plan.total_batch_size, refill))
        state = run.start(config, corpus.tokenizer, base, devices, layout, plan.steps)
        train_step = common.compile_train_step(config, devices, rates, layout, metrics=True)
        batches = _batches(corpus, args.packing, layout, args.seed, run.step, refill)
        for step in run.steps():
            if run.due(args.eval_every):
                run.note(val_bpb=common.bits_per_byte(run.model(state), val_rows, layout))
            if run.due(args.sample_every):
                run.note(samples=_samples(run.model(state)))
            batch = common.make_batch(devices, next(batches), layout.shape)
            state, metrics = train_step(state, batch, _schedule(args, plan, step))
            run.record(state, metrics)
        model = run.model(state)
        run.note(val_bpb=common.bits_per_byte(model, val_rows, layout), samples=_samples(model))


# ---- A dry run

# For each generation: the compiler's name, the cores that a chip counts as in names such as v5p-16, and its GiB.
_TPUS = {"v6e": ("v6e", 1, 31.24), "v5e": ("v5litepod", 1, 15.75), "v5p": ("v5p", 2, 95.0)}


class _Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    gib: float  # that CUDA can allocate
    cores: int
    shared_kib: int  # on each core
    threads: int  # on each core
    gb_per_s: int


_CARDS = {
    "h100": _Card("NVIDIA H100 80GB HBM3", (9, 0), 79.1, 132, 228, 2048, 3352),
    "a100": _Card("NVIDIA A100-SXM4-40GB", (8, 0), 39.4, 108, 164, 2048, 1555),
    "rtx4090": _Card("NVIDIA GeForce RTX 4090", (8, 9), 23.5, 128, 100, 1536, 1008),
    "t4": _Card("Tesla T4", (7, 5), 14.5, 40, 64, 1024, 320),
    "rtx3060": _Card("NVIDIA GeForce RTX 3060", (8, 6), 11.6, 28, 100, 1536, 360),
    "rtx4060": _Card("NVIDIA GeForce RTX 4060", (8, 9), 7.6, 24, 100, 1536, 272),
}
_TARGETS = f"v6e-N, v5e-N (N = 1, 4, 8 ... 256), v5p-N (8 ... 512), {', '.join(_CARDS)}, or 2, 4 or 8 cards as h100-8"


def _target_devices(target: str) -> tuple[Sequence[Any], int]:
    """Stand-ins for chips, which programs can be compiled for but not run on, and the bytes that each offers."""
    kind, _, count = target.lower().replace("v5litepod", "v5e").partition("-")
    sizes = {name: [str(cores * 2**power) for power in range(2, 9)] for name, (_, cores, _) in _TPUS.items()}
    is_tpu = count in sizes.get(kind, ()) or (kind in ("v6e", "v5e") and count == "1")
    if not is_tpu and not (kind in _CARDS and count in ("", "1", "2", "4", "8")):
        raise UserError(f"--target takes {_TARGETS}; not {target!r}")
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # it cannot load a program for chips that are not here
    return _tpu_stand_ins(kind, int(count)) if is_tpu else _gpu_stand_ins(_CARDS[kind], int(count or 1))


def _tpu_stand_ins(generation: str, cores: int) -> tuple[Sequence[Any], int]:
    if not importlib.util.find_spec("libtpu"):
        raise UserError("--target needs the TPU compiler, which runs on any Linux machine: pip install 'jax[tpu]'")
    name, cores_per_chip, gib = _TPUS[generation]
    sides = [2, 2, 1] if generation == "v5p" else [1, 1] if cores == 1 else [2, 2]
    while math.prod(sides) < cores // cores_per_chip:
        sides[max(at for at, side in enumerate(sides) if side == min(sides))] *= 2
    # Told nothing, libtpu would ask a cloud metadata server what machine this is.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")
    os.environ["TPU_ACCELERATOR_TYPE"] = f"{name}-{cores}"
    per_host = (*sides, 1) if sides in ([1, 1], [2, 4]) else (2, 2, 1)
    shape = f"{generation}:{'x'.join(map(str, sides))}"
    chips = topologies.get_topology_desc(platform="tpu", topology_name=shape, chips_per_host_bounds=per_host).devices
    return chips, int(gib * 2**30)


def _gpu_stand_ins(card: _Card, count: int) -> tuple[Sequence[Any], int]:
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise UserError("--target needs the GPU compiler, which runs on any Linux machine: pip install 'jax[cuda12]'")
    # JAX asks a live card for its versions before it compiles cuDNN's attention, and has no public way round that.
    cudnn = sys.modules.get("jax._src.cudnn.fused_attention_stablehlo")
    answers = {
        "check_cudnn_version": lambda: 91000,
        "check_compute_capability": lambda wanted: card.capability >= tuple(map(int, wanted.split("."))),
        "is_cuda_compute_capability_equal": lambda wanted: card.capability == tuple(map(int, wanted.split("."))),
    }
    if not all(hasattr(cudnn, name) for name in answers):
        raise UserError(f"JAX {jax.__version__} has moved what a GPU --target needs; use the JAX of requirements.txt")
    vars(cudnn).update(answers)
    (major, minor), shared = card.capability, 1024 * card.shared_kib
    description = f"""
        platform_name: "CUDA" device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 12 minor: 9 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }} device_memory_size: {int(card.gib * 2**30)}
            core_count: {card.cores} threads_per_core_limit: {card.threads} memory_bandwidth: {card.gb_per_s * 10**9}
            shared_memory_per_core: {shared} shared_memory_per_block_optin: {shared - 1024 * (major > 7)}
            shared_memory_per_block: 49152 threads_per_block_limit: 1024 threads_per_warp: 32 fpus_per_core: 128
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535 clock_rate_ghz: 1.98
            registers_per_core_limit: 65536 registers_per_block_limit: 65536 l2_cache_size: 52428800
        }}"""
    cards = topologies.get_topology_desc(platform="cuda", target_config=description, topology=f"1x1x{count}").devices
    return cards, int(common.gpu_share() * card.gib * 2**30)


def _dry_run(config: Config, devices: common.Devices, rates: common.Rates, layout: common.Layout, plan: _Plan) -> None:
    sizes = {"the width": config.width, "the head size": config.head_dim, "the context": config.context}
    sizes |= {"the key/value width": config.kv_heads * config.head_dim, "the vocabulary": config.vocab_size}
    unit = 128 if "v5" in devices.kind else 256
    padded = [f"{name} from {size} to {common.round_up(size, unit)}" for name, size in sizes.items() if size % unit]
    print(_describe_plan(config, plan))
    disk, tokens = common.checkpoint_space(config) / 1e9, plan.steps * plan.total_batch_size
    print(f"disk: {disk:.2f} GB for checkpoints while training, and {2 * tokens / 1e9:.2f} GB for one epoch of tokens")
    if devices.platform != "gpu":
        print(f"padding: a TPU's matrix unit of {unit} x {unit} pads {', '.join(padded) or 'nothing'}")
    print(f"step: {layout.rows} rows, {layout.microbatch} at once on each of {devices}", flush=True)
    log("compiling the step; for a large model that takes minutes")
    peak = common.peak_memory(devices, common.compile_train_step(config, devices, rates, layout))
    print(f"memory: {peak / 2**30:.2f} GiB per device, by the compiler's count")
    if devices.memory:
        verdict = f"the {devices.memory / 2**30:.2f} GiB that JAX can use"
        if peak > devices.memory:
            raise UserError(f"the step does not fit in {verdict}; {common.MEMORY_CURE}")
        print(f"it fits in {verdict}")


# ---- Importing from nanochat

# How nanochat's model differed from today's Config, from each commit on. The short window is a share of the context.
_EARLY = {"smear": False, "backout": False, "qk_gain": 1.0, "rotary_base": 10_000.0, "short_window": 1 / 2}
_ERAS: dict[str, dict[str, Any]] = {
    "3a5e0bc": _EARLY | {"value_embeddings": False, "x0": False},
    "aa530cd": _EARLY | {"value_embeddings": False},
    "85b3e95": _EARLY | {"value_gate_channels": 32, "value_gate_scale": 2.0},
    "324e69c": _EARLY | {"value_gate_channels": 32, "value_gate_scale": 2.0, "soft_cap": 20.0},
    "6ed7d1d": {"smear": False, "backout": False, "qk_gain": 1.15, "short_window": 1 / 3},
    "a825e63": {},
}
_TRIALS = {"bigram": "a bigram table", "v0_lambdas": "value tables without gates"}  # each lasted a day or two
_RENAMED = (
    (r"^_orig_mod\.|\.weight$", ""),
    (r"^transformer\.wte", "tables.wte"),
    (r"^value_embeds\.", "tables.value_"),
    (r"^transformer\.h\.", "layers."),
    (r"(attn|mlp)\.c_proj", r"\1_proj"),
    (r"(attn|mlp)\.c_", ""),
    (r"attn\.ve_gate", "value_gate"),
)


def _from_nanochat(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    def rename(name: str) -> str:
        for pattern, replacement in _RENAMED:
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): np.asarray(array, np.float32) for name, array in arrays.items()}


def _unpickle(file: IO[bytes], stand_ins: dict[str, Any], load_storage: Any = None) -> Any:
    """Read a pickle that can reach nothing but `stand_ins`, and so cannot run code."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in stand_ins:
                raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is refused since it could run code")
            return stand_ins[f"{module}.{name}"]

        def persistent_load(self, reference: Any) -> Any:
            return load_storage(*reference)

    return Unpickler(file).load()


def _read_pt(path: Path) -> dict[str, np.ndarray]:
    """A state dict saved by torch: a zip with a pickle, and a file for each tensor's storage."""

    def tensor(storage: np.ndarray, offset: int, shape: Any, strides: Any, *_: Any) -> np.ndarray:
        steps = [stride * storage.itemsize for stride in strides]
        return np.ndarray(
            shape, storage.dtype, storage.view(np.uint8), offset * storage.itemsize, steps
        )  # checks bounds

    stand_ins = {"collections.OrderedDict": collections.OrderedDict, "torch._utils._rebuild_tensor_v2": tensor}
    stand_ins |= {"torch.FloatStorage": "float32", "torch.BFloat16Storage": "bfloat16", "torch.HalfStorage": "float16"}
    with zipfile.ZipFile(path) as archive:
        top = archive.namelist()[0].split("/")[0]

        def load_storage(_: str, dtype: str, key: str, *__: Any) -> np.ndarray:
            return np.frombuffer(archive.read(f"{top}/data/{key}"), jnp.dtype(dtype))

        with archive.open(f"{top}/data.pkl") as file:
            return _unpickle(file, stand_ins, load_storage)


def _read_pickled_tokenizer(path: Path) -> common.Tokenizer:
    with path.open("rb") as file:
        saved = vars(_unpickle(file, {"tiktoken.core.Encoding": type("Fields", (), {})}))
    tokenizer = common.tokenizer_from_ranks(saved["mergeable_ranks"], path, saved["pat_str"])
    special = {f"<|{name}|>": token for name, token in tokenizer.special._asdict().items()}
    if saved["special_tokens"] != special:
        raise ValueError("its special tokens are not nanochat's")
    return tokenizer


def _era_config(shape: Config, era: str) -> Config:
    changes = dict(_ERAS[era])
    if share := changes.get("short_window"):
        tokens = share * shape.context
        changes["short_window"] = common.round_up(math.ceil(tokens), 128) if era == "6ed7d1d" else int(tokens)
    return replace(shape, **changes)


def _identify(shape: Config, weights: dict[str, np.ndarray], era: str | None) -> Config:
    """The config of the era that has these arrays. Its meta file names no commit."""
    for mark, part in _TRIALS.items():
        if any(mark in name for name in weights):
            raise ValueError(f"it has {part}, which nanochat tried briefly in January 2026 and jaxchat lacks")
    fitting, problem = [], None
    for name in [era] if era else _ERAS:
        try:
            common.check_weights(_era_config(shape, name), weights)
            fitting.append(name)
        except (ValueError, UserError) as error:
            problem = f"it is no model of {f'the era {era}' if era else 'any era; taken for the latest'}: {error}"
    if not fitting:
        raise ValueError(problem)
    log(f"taking it for nanochat's model from commit {fitting[0]} on")
    for other in fitting[1:]:
        log(f"note: models from {other} (2 March 2026) on look alike but compute otherwise; --era {other} takes that")
    return _era_config(shape, fitting[0])


def _fill_in(weights: dict[str, np.ndarray], shape: Config) -> None:
    """Early models lack the vocabulary's padding and the residual scales. These values leave the logits as they are."""
    for name in ("tables.wte", "lm_head"):
        if len(weights[name]) == shape.vocab_size and shape.vocab_size % 64:
            weights[name] = np.pad(weights[name], ((0, -shape.vocab_size % 64), (0, 0)))
    if "x0_lambdas" not in weights:
        weights.setdefault("resid_lambdas", np.ones(shape.depth, np.float32))


def _locate_import(given: Path) -> tuple[Path, Path]:
    """A folder's newest model, and its tokenizer, as the Hub or nanochat's own cache lays them out."""
    if not given.is_dir():
        return given, given.with_name("tokenizer.pkl")
    found = [path for path in given.rglob("model_*") if re.fullmatch(r"model_\d+\.(pt|npz)", path.name)]
    if len(folders := sorted({str(path.parent) for path in found})) != 1:
        several = f"models in {' and '.join(folders)}; name one"
        raise UserError(f"{given} holds {several if folders else 'no model_N.pt'}")
    tokenizers = sorted(given.rglob("tokenizer.pkl"))
    newest = max(found, key=lambda path: (int(path.stem[6:]), path.suffix))
    return newest, tokenizers[0] if len(tokenizers) == 1 else newest.with_name("tokenizer.pkl")


def _import_nanochat(args: argparse.Namespace) -> None:
    model, beside = _locate_import(args.import_nanochat)
    meta_path = model.with_name(model.stem.replace("model_", "meta_", 1) + ".json")
    path = args.tokenizer = args.tokenizer or beside
    if not path.exists():
        raise UserError(f"{path} does not exist; give the model's tokenizer.pkl or .tiktoken file as --tokenizer")
    try:
        tokenizer = _read_pickled_tokenizer(path) if path.suffix.lower() == ".pkl" else common.load_tokenizer(path)
        path = model
        weights = _from_nanochat(dict(np.load(path)) if path.suffix.lower() == ".npz" else _read_pt(path))
        path = meta_path
        meta = common.read_json(path)
        sizes = {"window_pattern": "L"} | meta["model_config"]
        names = ("n_layer", "n_embd", "n_head", "n_kv_head", "sequence_len", "vocab_size", "window_pattern")
        shape = Config(*(sizes[name] for name in names))
        path = model
        _fill_in(weights, shape)
        config = _identify(shape, weights, args.era)
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        EOFError,
        pickle.PickleError,
        zipfile.BadZipFile,
    ) as error:
        raise UserError(f"cannot import {path}: {'it lacks ' if isinstance(error, KeyError) else ''}{error}") from None
    if tokenizer.vocab_size != config.vocab_size:
        raise UserError(f"{args.tokenizer} has {tokenizer.vocab_size} tokens, but the model has {config.vocab_size}")
    base = common.Base(meta.get("total_batch_size") or 256 * config.context, common.Rates(), "crop")
    run = {"stage": "import", "step": 0, "steps": 0, "recipe": {"the stage": "import"}, "code": ""}
    with common.lock_folder(args.out):
        others = sorted({path.name for path in args.out.iterdir()} - {".lock", *["step_000000"] * args.overwrite})
        if others:
            raise UserError(
                f"{args.out} already holds {others[0]}; import into a new folder (--overwrite replaces an import)"
            )
        common.save_checkpoint(args.out / "step_000000", common.Checkpoint(config, tokenizer, base, weights, {}, run))
    log(f"imported {common.count_params(config):,} parameters from {model} into {args.out}")


if __name__ == "__main__":
    common.run_script(main)
