"""Pretrain a base model on token files. Depth alone sets the width, the batch, the steps, the rates and the decay.

python pretrain.py --data runs/gpu/tokens --out runs/gpu/base --depth 12
python pretrain.py --data runs/web/tokens:0.7 runs/code/tokens:0.3 --out runs/mix/base --depth 12
python pretrain.py --depth 24 --target-param-data-ratio 8 --dry-run --target v6e-8
python pretrain.py --import-nanochat downloads/nanochat-d32 --out runs/imported
"""

import argparse
import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import common
from common import Config, Row, UserError, log

_PROMPTS = ("The capital of France is", "If yesterday was Friday, then tomorrow will be", "The people of the")
_SHARD_TOKENS = 56e6  # in a shard of ClimbMix, roughly, with the default vocabulary

# ---- The recipe


class _Plan(NamedTuple):
    total_batch_size: int  # tokens in a step
    steps: int
    lr_scale: float  # multiplies the four learning rates
    weight_decay: float  # at the start


def _make_config(
    depth: int,
    aspect_ratio: int,
    head_dim: int,
    kv_heads: int | None,
    context: int,
    vocab_size: int,
    window_pattern: str,
) -> Config:
    """The width is depth x aspect_ratio, rounded up to whole heads."""
    heads = math.ceil(depth * aspect_ratio / head_dim)
    return Config(depth, heads * head_dim, heads, kv_heads or heads, context, vocab_size, window_pattern)


def _plan(args: argparse.Namespace, config: Config) -> _Plan:
    """Carry the settings that were tuned at depth 12, the reference, over to this model."""

    def tokens_for(config: Config) -> int:
        """The length of a compute-optimal run. As in nanochat, the embedding tables do not count as parameters."""
        return int(args.target_param_data_ratio * common.count_params(config, "matrix", "lm_head"))

    heads = math.ceil(12 * args.aspect_ratio / config.head_dim)
    reference = replace(config, depth=12, width=heads * config.head_dim, heads=heads, kv_heads=heads)
    growth = tokens_for(config) / tokens_for(reference)
    # The best batch grows as tokens^0.383 (arXiv 2505.13738), and the learning rates as the batch's square root.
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
    # A longer run gets less weight decay, so that the decay acts over the same share of it (arXiv 2405.13698).
    weight_decay = args.weight_decay * lr_scale * tokens_for(reference) / tokens_for(config)
    return _Plan(batch, steps, lr_scale, weight_decay)


def _schedule(args: argparse.Namespace, plan: _Plan, step: int) -> common.Schedule:
    """The learning rate warms up, holds and then warms down linearly. The weight decay falls to 0 along a cosine."""
    warmdown_steps = round(args.warmdown_ratio * plan.steps)
    warmdown = max(0, step - (plan.steps - warmdown_steps)) / max(1, warmdown_steps)  # 0 until it begins, 1 at the end
    is_warming_up = step < args.warmup_steps
    multiplier = (step + 1) / args.warmup_steps if is_warming_up else 1 - warmdown * (1 - args.final_lr_frac)
    momentum = 0.85 + 0.12 * step / 400 if step < 400 else 0.97 - 0.07 * warmdown  # up to 0.97, and later down to 0.90
    weight_decay = plan.weight_decay * (1 + math.cos(math.pi * step / plan.steps)) / 2
    return common.Schedule(multiplier, momentum, weight_decay)


class _Source(NamedTuple):
    """A tokens folder of --data."""

    name: str
    corpus: common.Corpus
    share: float  # of the rows
    start: int = 0  # how many tokens of it the run that --from names had read


def _rows(corpus: common.Corpus, packing: str, length: int, seed: int, first: int, refill: int | None) -> Iterator[Row]:
    """The endless rows of a corpus, from row `first` on. A row is a list of pieces of documents, laid end to end."""
    if packing == "keep":  # cut the corpus into stretches of one context, and take them in a shuffled order
        stretches = math.ceil(corpus.size / length)
        for row in itertools.count(first):
            [index] = common.draw(stretches, 1, row, seed)
            yield corpus.window(index, length)
    else:  # fill each row with whole documents, and crop the last one to fit, as nanochat does
        documents = itertools.chain.from_iterable(itertools.repeat(corpus))
        yield from itertools.islice(common.best_fit(documents, length + 1, crop=True, refill=refill), first, None)


def _divide(rows: int, shares: Sequence[float]) -> list[int]:
    """How many of a run's first `rows` rows each source gives. No count falls as `rows` grows."""
    counts: list[int] = []
    for at, share in enumerate(shares):
        counts.append(int((rows - sum(counts)) * (share / sum(shares[at:]))))
    return counts


def _batches(
    sources: list[_Source], packing: str, layout: common.Layout, seed: int, first: int, refill: int | None = None
) -> Iterator[list[Row]]:
    """The rows of each step from `first` on. They depend on nothing but the step, so a resumed run gets the same."""
    shares = [source.share for source in sources]
    streams = [
        _rows(source.corpus, packing, layout.length, seed, source.start // layout.length + count, refill)
        for source, count in zip(sources, _divide(first * layout.rows, shares), strict=True)
    ]
    for step in itertools.count(first):
        counts = np.subtract(_divide((step + 1) * layout.rows, shares), _divide(step * layout.rows, shares))
        yield [next(stream) for stream, count in zip(streams, counts, strict=True) for _ in range(count)]


def _validate(model: common.Model, sources: list[_Source], val: list[list[Row]], layout: common.Layout) -> dict:
    """Bits per byte. That of a mixture is the mean of its sources', by their shares."""
    scores = [common.bits_per_byte(model, rows, layout) for rows in val]
    mean = sum(source.share * score for source, score in zip(sources, scores, strict=True))
    by_source = {f"val_bpb/{source.name}": score for source, score in zip(sources, scores, strict=True)}
    return {"val_bpb": mean} | (by_source if len(sources) > 1 else {})


def _samples(model: common.Model, val: list[Row]) -> list[str]:
    """How the model carries on from a few prompts. Unless the validation text is English, they come from that."""
    tokenizer = model.tokenizer
    texts = [tokenizer.spoken(np.concatenate([piece.tokens for piece in row]).tolist()) for row in val[:30]]
    is_english = sum(text.count(" the ") for text in texts) > sum(map(len, texts)) / 1000
    openings = _PROMPTS if is_english else [text.strip("\ufffd")[:30].rsplit(" ", 1)[0] for text in texts[:3]]
    prompts = [[tokenizer.special.bos, *tokenizer.encode(text)] for text in openings]
    replies = common.generate(model, prompts, common.Sampling(24, temperature=0))
    return [text + tokenizer.decode(reply.tokens) for text, (reply,) in zip(openings, replies, strict=True)]


@common.stage
def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_args(argv)
    if args.import_nanochat:
        return common.load_tool("import_nanochat", "--import-nanochat").run(args)
    common.start_jax(None if args.target else args)  # a dry run for absent chips joins no other hosts
    sources = _open_sources(args.data or [])  # a dry run needs none
    tokenizer = sources[0].corpus.tokenizer if sources else None
    parent = common.load_checkpoint(args.parent, moments=True) if args.parent else None
    if tokenizer:
        _check_tokenizer(args, tokenizer, parent)

    if parent:
        config, default_rates = _inherit_shape(args, parent.config), parent.base.rates
        _inherit_flags(args, parent, sources)
        args.total_batch_size = args.total_batch_size or common.round_up(parent.base.total_batch_size, config.context)
    else:
        config = _new_shape(args, tokenizer.vocab_size if tokenizer else args.vocab_size)
        default_rates = common.Rates().suited_to(config)
    plan = _plan(args, config)
    # The checkpoint keeps these settings, for the chat stages to inherit.
    settings = common.Base(plan.total_batch_size, default_rates.with_flags(args), args.packing)
    rates = settings.rates.scaled(plan.lr_scale)
    absent_chips = common.load_tool("stand_ins", "--target").target_devices(args.target) if args.target else ()
    devices = common.training_devices(args, config.head_dim, *absent_chips)
    rows = plan.total_batch_size // config.context
    # The batch's shape, and the microbatch that fits in memory.
    layout = common.make_layout(devices, rows, config.context, args.device_batch_size, "--total-batch-size", config)
    if args.json:
        return _print_json(args, config, plan)
    if args.dry_run or not tokenizer:
        for source in sources:
            print(_describe_data(source, args.packing, config.context, plan.steps * plan.total_batch_size))
        return _dry_run(args, config, devices, rates, layout, plan)

    val_corpora = [common.Corpus(source.name, "val") for source in sources]
    val_tokens = args.eval_tokens or common.default_eval_tokens(config.context)
    with common.Run(args, "pretrain", parent, _fingerprint(sources), config) as run:
        # Cropping reads 128 documents at a time. A run from an earlier release keeps its 1, and so its order of data.
        refill = run.rule("refill", 128, formerly=1)
        sources = _carry_on(run, sources, parent)
        val = [corpus.first_rows(val_tokens, config.context, args.packing, refill) for corpus in val_corpora]
        log(_describe_plan(config, plan))
        for source in sources:
            log(_describe_data(source, args.packing, config.context, plan.steps * plan.total_batch_size))
        state = run.start(config, tokenizer, settings, devices, layout, plan.steps, rates)  # fresh, or resumed
        train_step = common.compile_train_step(config, devices, rates, layout, metrics=True)
        batches = _batches(sources, args.packing, layout, args.seed, run.step, refill)
        for step in run.steps():
            if run.due(args.eval_every):
                run.note(**_validate(run.model(state), sources, val, layout))
            if run.due(args.sample_every):
                run.note(samples=_samples(run.model(state), val[0]))
            batch = common.make_batch(devices, next(batches), layout.shape)
            state, metrics = train_step(state, batch, _schedule(args, plan, step))
            run.record(state, metrics)  # logs the step, and saves when it is time
        model = run.model(state)
        run.note(**_validate(model, sources, val, layout), samples=_samples(model, val[0]))


# ---- The data, and where a parent left it


def _open_sources(texts: Sequence[str]) -> list[_Source]:
    """Each text is FOLDER or FOLDER:WEIGHT. With no weights, the folders are mixed by their sizes."""
    sources = []
    for text in texts:
        found = None if Path(text).exists() else re.fullmatch(r"(.+):(\d*\.?\d+)", text)
        name, weight = found.groups() if found else (text, "nan")
        sources.append(_Source(name, common.Corpus(name, "train"), float(weight)))
    if all(math.isnan(source.share) for source in sources):
        sources = [source._replace(share=source.corpus.size) for source in sources]
    if not all(source.share > 0 for source in sources):
        raise UserError("give every folder of --data a weight above 0, as in web:0.7 code:0.3, or give none")
    for one, other in itertools.combinations(sources, 2):
        if one.corpus.fingerprint == other.corpus.fingerprint:
            raise UserError(f"{one.name} and {other.name} hold the same tokens; give them once")
        if one.corpus.tokenizer.fingerprint != other.corpus.tokenizer.fingerprint:
            raise UserError(f"{other.name} has another tokenizer; make it with tok.py --tokenizer {one.name}")
    total = sum(source.share for source in sources)
    return [source._replace(share=source.share / total) for source in sources]


def _fingerprint(sources: list[_Source]) -> str:
    return " ".join(source.corpus.fingerprint + f":{source.share:g}" * (len(sources) > 1) for source in sources)


def _tokens_read(parent: common.Checkpoint | None) -> Counter[str]:
    """How far a pretraining run and its own parents had got in each corpus, by its fingerprint."""
    if not parent or parent.run.get("stage") != "pretrain":
        return Counter()
    rules, context = parent.run.get("rules", {}), parent.config.context
    shares = rules.get("shares") or {parent.run["recipe"]["the data"]: 1.0}
    rows = _divide(parent.run["step"] * parent.base.total_batch_size // context, list(shares.values()))
    return Counter(rules.get("starts")) + Counter({key: n * context for key, n in zip(shares, rows, strict=True)})


def _carry_on(run: common.Run, sources: list[_Source], parent: common.Checkpoint | None) -> list[_Source]:
    """Start each source where the parent left it, and record what a branch of this run will need to do the same."""
    shares = {source.corpus.fingerprint: source.share for source in sources}
    run.rule("shares", shares, formerly=shares)
    starts = run.rule("starts", _tokens_read(parent), formerly={})
    return [source._replace(start=starts.get(source.corpus.fingerprint, 0)) for source in sources]


# ---- What a run says of itself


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


def _describe_data(source: _Source, packing: str, length: int, tokens: int) -> str:
    name, corpus, share, start = source
    kept = 1.0
    if packing == "crop":  # judged by the first 20,000 documents
        sample = list(itertools.islice(corpus, 20_000))
        rows = common.best_fit(sample, length + 1, crop=True)
        packed = sum(len(piece.tokens) for row in rows for piece in row)
        kept = packed / sum(len(document.tokens) for document in sample)
    epoch = kept * corpus.size
    return (
        f"data: {name} has {corpus.size:,} tokens, of which --packing {packing} keeps {kept:.0%}; "
        f"{share * tokens / epoch:.2f} epochs, or {share * tokens:,.0f} tokens"
        + (f", after the {start / epoch:.2f} epochs that --from had read" if start else "")
    )


def _shards(args: argparse.Namespace, plan: _Plan) -> int:
    """The shards of ClimbMix that give one epoch. Cropping keeps about 65% of their tokens."""
    return math.ceil(plan.steps * plan.total_batch_size / (0.65 if args.packing == "crop" else 1) / _SHARD_TOKENS)


def _describe_cost(args: argparse.Namespace, config: Config, devices: common.Devices, plan: _Plan) -> str:
    shards, snapshots = _shards(args, plan), (plan.steps - 1) // (args.snapshot_every or plan.steps)
    peak, chips = (
        (devices.peak_flops, f"{devices.count} x {devices.kind}") if devices.peak_flops else (989e12, "one H100")
    )
    speed = args.tokens_per_s or args.mfu * peak / common.flops_per_token(config)
    basis = "as given" if args.tokens_per_s else f"on {chips} at an assumed MFU of {args.mfu:.0%}"
    return (
        f"time: {plan.steps * plan.total_batch_size / speed / 3600:.2f} hours at {speed:,.0f} tokens/s, {basis}\n"
        f"ClimbMix: one epoch takes about {shards} shard(s), {shards / 10:.1f} GB to download and "
        f"{2 * shards * _SHARD_TOKENS / 1e9:.1f} GB of token files\n"
        f"disk: {common.checkpoint_space(config, snapshots) / 1e9:.2f} GB for checkpoints while training"
    )


def _print_json(args: argparse.Namespace, config: Config, plan: _Plan) -> None:
    sizes = {"params": common.count_params(config), "flops_per_token": common.flops_per_token(config)}
    print(json.dumps(vars(config) | sizes | plan._asdict() | {"shards": _shards(args, plan)}))


def _dry_run(
    args: argparse.Namespace,
    config: Config,
    devices: common.Devices,
    rates: common.Rates,
    layout: common.Layout,
    plan: _Plan,
) -> None:
    sizes = {"the width": config.width, "the head size": config.head_dim, "the context": config.context}
    sizes |= {"the key/value width": config.kv_heads * config.head_dim, "the vocabulary": config.vocab_size}
    unit = 128 if "v5" in devices.kind else 256
    padded = [f"{name} from {size} to {common.round_up(size, unit)}" for name, size in sizes.items() if size % unit]
    print(_describe_plan(config, plan))
    print(_describe_cost(args, config, devices, plan))
    if devices.platform != "gpu":
        print(f"padding: a TPU's matrix unit of {unit} x {unit} pads {', '.join(padded) or 'nothing'}")
    print(f"step: {layout.rows} rows, in microbatches of {layout.microbatch} on each of {devices}", flush=True)
    log("compiling the step; for a large model that takes minutes")
    peak = common.peak_memory(devices, common.compile_train_step(config, devices, rates, layout))
    print(f"memory: {peak / 2**30:.2f} GiB per device, by the compiler's count")
    if devices.memory:
        verdict = f"the {devices.memory / 2**30:.2f} GiB that JAX can use"
        if peak > devices.memory:
            raise UserError(f"the step does not fit in {verdict}; {common.MEMORY_CURE}")
        print(f"it fits in {verdict}")


# ---- Flags

# The defaults of a new model. With --from, the parent's shape takes their place.
_SHAPE = {"depth": 20, "aspect_ratio": 64, "head_dim": 128, "max_seq_len": 2048, "window_pattern": "SSSL"}
_INHERITED = {"weight_decay": 0.28, "packing": "keep", "seed": 0}  # with --from, the parent's are the defaults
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


def _check_tokenizer(args: argparse.Namespace, tokenizer: common.Tokenizer, parent: common.Checkpoint | None) -> None:
    if args.portable and tokenizer.pattern != common.PORTABLE_PATTERN:
        raise UserError(f"--portable needs tokens from tok.py --portable, and those in {args.data[0]} are not")
    if parent and tokenizer.fingerprint != parent.tokenizer.fingerprint:
        cure = f"run tok.py with --tokenizer {args.parent}"
        raise UserError(f"{args.data[0]} was made with another tokenizer than the model's; {cure}")


def _with_architecture(args: argparse.Namespace, config: Config) -> Config:
    """`config`, with the numbers that flags give, and without the parts that --without names."""
    changes = {name: value for name in (*_NUMBERS, "optimizer") if (value := getattr(args, name)) is not None}
    for part in {part.replace("-", "_") for part in args.without}:
        if part in changes:
            raise UserError(f"--without drops {part}, and another flag sets it; give one of the two")
        changes[part] = 0.0 if part == "soft_cap" else False
    return replace(config, **changes)


def _new_shape(args: argparse.Namespace, vocab_size: int) -> Config:
    shape = args.depth, args.aspect_ratio, args.head_dim, args.kv_heads, args.max_seq_len
    return _with_architecture(args, _make_config(*shape, vocab_size, args.window_pattern))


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


def _inherit_flags(args: argparse.Namespace, parent: common.Checkpoint, sources: list[_Source]) -> None:
    """Flags left out take the parent's values, or those with which this run began."""
    theirs = parent.run["recipe"] if parent.run.get("stage") == "pretrain" else {}
    begun = common.read_run(args.out).get("recipe") if args.out and not args.overwrite else None
    flags = {f"--{name.replace('_', '-')}": name for name in _INHERITED}
    for flag, name in flags.items():
        if getattr(args, name) is None:
            setattr(args, name, (begun or theirs).get(flag, _INHERITED[name]))
    same = [f"{flag} {getattr(args, name)}" for flag, name in flags.items() if getattr(args, name) == theirs.get(flag)]
    inherited = ["the weights", *["the optimizer state"] * bool(parent.moments), *same]
    log(
        f"from {args.parent}: {', '.join(inherited)}, and the batch and rates that no flag sets. "
        "Warm-up and the other schedules start again"
    )
    order = theirs.get("--seed"), theirs.get("--packing"), parent.config.context
    is_reordered = order != (args.seed, args.packing, args.max_seq_len or parent.config.context)
    if is_reordered and any(source.corpus.fingerprint in _tokens_read(parent) for source in sources):
        log("note: with another --seed, --packing or context than --from's, tokens that it has read will come again")


def _parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = common.training_parser(__doc__, eval_every=250)
    count, amount = common.at_least(1), common.at_least(0, float)
    parser.flag("--depth", count, None, "layers (default: 20)")
    parser.flag("--aspect-ratio", count, None, "width for each layer of depth (default: 64)")
    parser.flag("--head-dim", count, None, "channels in a head (default: 128)")
    parser.flag("--kv-heads", count, None, "key/value heads (default: one for each query head)")
    parser.flag("--max-seq-len", count, None, "the context, in tokens (default: 2048)")
    parser.flag("--window-pattern", str.upper, None, "each layer's attention, Short or Long, repeated (default: SSSL)")
    parser.flag("--total-batch-size", count, None, "tokens in a step (default: from the model's size)")
    parser.flag("--target-param-data-ratio", common.at_least(0.001, float), 12.0, "tokens to train on, per parameter")
    parser.flag("--target-flops", amount, None, "train for this many FLOPs instead")
    parser.flag("--weight-decay", amount, None, "of the layers' matrices, before scaling (default: 0.28)")
    parser.flag("--warmup-steps", common.at_least(0), 40, "steps over which the rates rise")
    parser.flag("--warmdown-ratio", amount, 0.65, "the share of steps over which they fall")
    parser.flag("--final-lr-frac", amount, 0.05, "what they fall to")
    about = "keep every token, or crop documents as nanochat does (default: keep)"
    parser.flag("--packing", str, None, about, choices=["keep", "crop"])
    parser.set_defaults(seed=None)

    # recipe=False: a run that resumes does not compare these flags. It compares the tokens and the Config themselves.
    flag, switch = functools.partial(parser.flag, recipe=False), functools.partial(parser.switch, recipe=False)
    flag("--data", str, None, "a tokens folder from tok.py, or several as FOLDER:WEIGHT", nargs="+", metavar="FOLDER")
    flag("--without", str, [], "parts of the model to leave out", nargs="+", choices=_PARTS, action="extend")
    switch("--portable", "leave out all of those, and short windows, so that transformers and llama.cpp can run it")
    for name, default in _NUMBERS.items():
        about = _ABOUT.get(name, "see Config in common.py") + (f" (default: {default:g})" if default else "")
        flag(f"--{name.replace('_', '-')}", common.at_least(min(0, default), type(default)), None, about, metavar="N")
    about = "of the layers' matrices (default: muon); adamw's --matrix-lr is 0.003 by default"
    flag("--optimizer", str, None, about, choices=["muon", "adamw"])

    flag("--eval-tokens", count, None, "tokens to validate on (default: 5 x the context squared)")
    flag("--sample-every", common.at_least(-1), 2000, "steps between samples; 0 or -1 for the end only")
    switch("--dry-run", "print the plan, and the hours, data and memory that it needs")
    flag("--mfu", common.at_least(0.001, float), 0.4, "with --dry-run: the share of the chips' peak to assume")
    flag(
        "--tokens-per-s",
        common.at_least(0.001, float),
        None,
        "with --dry-run: a measured speed, as ./run.sh check gives",
    )
    switch("--json", "with --dry-run: print only the plan, as JSON")
    flag("--target", str, None, "with --dry-run: compile for absent chips, such as v6e-8, v5e-1, h100-8 or rtx4090")
    flag("--vocab-size", common.at_least(265), 32768, "for a --dry-run without --data")
    flag("--import-nanochat", Path, None, "a model_N.pt or .npz, or the folder that holds it", metavar="MODEL")
    flag("--tokenizer", Path, None, "of an import: a .tiktoken or .pkl file (default: tokenizer.pkl beside it)")
    eras = "3a5e0bc aa530cd 85b3e95 324e69c 6ed7d1d a825e63".split()
    flag("--era", str, None, "of an import: nanochat's commit (default: told from the arrays)", choices=eras)

    args = parser.parse_args(argv)
    if not args.dry_run and not (args.out and (args.data or args.import_nanochat)):
        parser.error("--data and --out are required")
    if (args.target or args.json) and not args.dry_run:
        parser.error("--target and --json go with --dry-run")
    if (args.tokenizer or args.era) and not args.import_nanochat:
        parser.error("--tokenizer and --era go with --import-nanochat")
    if args.portable:
        if "S" in (args.window_pattern or ""):
            parser.error("a --portable model has no short windows; leave out --window-pattern")
        args.without, args.window_pattern = _PARTS, "L"
    if args.import_nanochat and (
        args.dry_run or args.without or any(vars(args)[name] is not None for name in _NUMBERS)
    ):
        parser.error("an import takes its architecture from its own files, and has no --dry-run")
    if max(args.warmdown_ratio, args.final_lr_frac, args.mfu) > 1:
        parser.error("--warmdown-ratio, --final-lr-frac and --mfu are at most 1")
    if not args.parent:
        vars(args).update({name: value for name, value in (_SHAPE | _INHERITED).items() if getattr(args, name) is None})
    return args


if __name__ == "__main__":
    common.run_script(main)
