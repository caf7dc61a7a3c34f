"""Pretrain a base model on token files. Depth alone sets the width, the batch, the steps, the rates and the decay.

python pretrain.py --data runs/gpu/tokens --out runs/gpu/base --depth 12
python pretrain.py --data runs/web/tokens:0.7 runs/code/tokens:0.3 --out runs/mix/base --depth 12
python pretrain.py --depth 24 --target-param-data-ratio 8 --dry-run --target v6e-8      # by tools/plan.py
python pretrain.py --import-nanochat downloads/nanochat-d32 --out runs/imported         # by tools/import_nanochat.py
"""

import itertools
import math
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import common
from common import Checkpoint, Config, Corpus, Layout, Row, UserError, at_least, log

_MAX_EPOCHS = 4  # by default. Past that, repeated text teaches little (arXiv 2305.16264)
_STRETCH = 16  # tokens, or about twelve words. Shorter stretches recur by chance

# ---- The recipe


class Source(NamedTuple):
    """A tokens folder of --data."""

    name: str
    corpus: Corpus
    share: float  # of the rows
    start: int = 0  # how many tokens of it the run that --from names had read


Sources = list[Source]


class Plan(NamedTuple):
    total_batch_size: int  # tokens in a step
    steps: int
    lr_scale: float  # multiplies the four learning rates
    weight_decay: float  # at the start

    @property
    def tokens(self) -> int:
        return self.steps * self.total_batch_size


def make_plan(args: Namespace, config: Config, epoch: float = math.inf) -> Plan:
    """Carry the settings that were tuned at depth 12, the reference, over to this model. `epoch` is in tokens."""

    def tokens_for(config: Config) -> int:
        """The length of a compute-optimal run. As in nanochat, the embedding tables do not count as parameters."""
        return int(args.target_param_data_ratio * common.count_params(config, "matrix", "lm_head"))

    heads = math.ceil(12 * args.aspect_ratio / config.head_dim)
    reference = replace(config, depth=12, width=heads * config.head_dim, heads=heads, kv_heads=heads)
    growth = tokens_for(config) / tokens_for(reference)
    # The best batch grows as tokens^0.383 (arXiv 2505.13738), and the learning rates as the batch's square root.
    best = 2 ** round(math.log2(common.REFERENCE_BATCH * growth**0.383))
    batch = args.total_batch_size or common.round_up(best, config.context)
    steps = int(min(tokens_for(config), _MAX_EPOCHS * epoch) // batch)
    if args.target_flops:
        steps = round(args.target_flops / (common.flops_per_token(config) * batch))
    if not (steps := args.num_iterations or steps):
        raise UserError(f"the run is shorter than one batch of {batch} tokens; lower --total-batch-size")
    lr_scale = math.sqrt(batch / common.REFERENCE_BATCH)
    # A longer run gets less weight decay, so that the decay acts over the same share of it (arXiv 2405.13698).
    return Plan(batch, steps, lr_scale, args.weight_decay * lr_scale * tokens_for(reference) / tokens_for(config))


def schedule(args: Namespace, plan: Plan, step: int) -> common.Schedule:
    """The learning rate warms up, holds and then warms down linearly. The weight decay falls to 0 along a cosine."""
    warmdown_steps = round(args.warmdown_ratio * plan.steps)
    warmdown = max(0, step - (plan.steps - warmdown_steps)) / max(1, warmdown_steps)  # 0 until it begins, 1 at the end
    is_warming_up = step < args.warmup_steps
    multiplier = (step + 1) / args.warmup_steps if is_warming_up else 1 - warmdown * (1 - args.final_lr_frac)
    momentum = 0.85 + 0.12 * step / 400 if step < 400 else 0.97 - 0.07 * warmdown  # up to 0.97, and later down to 0.90
    weight_decay = plan.weight_decay * (1 + math.cos(math.pi * step / plan.steps)) / 2
    return common.Schedule(multiplier, momentum, weight_decay)


def _rows(corpus: Corpus, packing: str, length: int, seed: int, first: int) -> Iterator[Row]:
    """The endless rows of a corpus, from row `first` on. A row is a list of pieces of documents, laid end to end."""
    if packing == "keep":  # cut the corpus into stretches of one context, and take them in a shuffled order
        return corpus.windows(length, seed, first)
    # Fill each row with whole documents, and crop the last one to fit, as nanochat does.
    documents = chain.from_iterable(itertools.repeat(corpus))
    return islice(common.best_fit(documents, length + 1, crop=True), first, None)


def _hashes(tokens: np.ndarray, mode: Any) -> np.ndarray:
    """One for each stretch of tokens."""
    factors = np.random.default_rng(0).integers(2**63, size=_STRETCH, dtype="uint64")
    return np.convolve(tokens.astype("uint64"), factors, mode)


def _unseen(rows: Iterator[Row], held: np.ndarray) -> Iterator[Row]:
    """The same rows, with no target in a stretch whose hash is one of those `held`, which are sorted."""
    for row in rows:
        tokens = np.concatenate([piece.tokens for piece in row])
        hashes = _hashes(tokens, "full")
        is_held = held.take(held.searchsorted(hashes), mode="clip") == hashes
        yield [common.Example(tokens, ~np.convolve(is_held, [True] * _STRETCH, "valid"))]


def _divide(rows: int, shares: Sequence[float]) -> list[int]:
    """How many of a run's first `rows` rows each source gives. No count falls as `rows` grows."""
    counts: list[int] = []
    for at, share in enumerate(shares):
        counts.append(int((rows - sum(counts)) * (share / sum(shares[at:]))))
    return counts


def batches(sources: Sources, packing: str, layout: Layout, seed: int, first: int) -> Iterator[list[Row]]:
    """The rows of each step from `first` on. They depend on nothing but the step, so a resumed run gets the same."""
    shares = [source.share for source in sources]
    streams = [
        _rows(source.corpus, packing, layout.length, seed, source.start // layout.length + count)
        for source, count in zip(sources, _divide(first * layout.rows, shares), strict=True)
    ]
    if len(sources) > 1:  # tok.py cut out only a folder's own validation text, and it may hold another's
        held = np.sort(np.hstack([_hashes(file, "valid") for x in sources for file in Corpus(x.name, "val").files]))
        streams = [_unseen(rows, held) for rows in streams]
    for step in itertools.count(first):
        counts = np.subtract(_divide((step + 1) * layout.rows, shares), _divide(step * layout.rows, shares))
        yield [next(stream) for stream, count in zip(streams, counts, strict=True) for _ in range(count)]


def _validate(model: common.Model, sources: Sources, val: dict, layout: Layout) -> dict:
    """Bits per byte. That of a mixture is the mean of its sources', by their shares."""
    scores = {f"val_bpb/{name}": common.bits_per_byte(model, rows, layout) for name, rows in val.items()}
    mean = sum(source.share * scores[f"val_bpb/{source.name}"] for source in sources)
    return {"val_bpb": mean} | (scores if len(sources) > 1 else {})


@common.stage
def main(argv: Sequence[str]) -> None:
    common.hand_over(argv, "--import-nanochat", "import_nanochat")
    common.hand_over(argv, "--dry-run", "plan")
    args = parse_args(argv)
    if args.download_only:
        return
    if not (args.data and args.out):
        raise UserError("--data and --out are required")
    common.start_jax(args)
    sources, parent, config, base, plan = set_up(args)
    rates = common.Rates(*(rate * plan.lr_scale for rate in base.rates))
    devices = common.training_devices(args, config.head_dim)
    layout = common.packed_layout(args, config, devices, plan.total_batch_size)
    data = " ".join(f"{x.corpus.fingerprint}:{x.share:g}" for x in sources).removesuffix(":1")  # as stored for one

    with common.Run(args, "pretrain", parent, {"the data": data, "the step count": plan.steps} | vars(config)) as run:
        compiled = common.in_background(common.compile_train_step, config, devices, rates, layout, metrics=True)
        val_tokens = args.eval_tokens or common.default_eval_tokens(config.context)
        val = {x.name: Corpus(x.name, "val").sample_rows(val_tokens, config.context, args.packing) for x in sources}
        if common.has_tool("preview"):
            log(common.load_tool("preview").describe(config, plan, sources, args.packing))
        # A branch of this run needs these, to carry on where it left off.
        rules = {"shares": {x.corpus.fingerprint: x.share for x in sources}, "starts": _tokens_read(parent)}
        state = run.start((config, sources[0].corpus.tokenizer, base), devices, layout, plan.steps, rates, rules=rules)
        plan = plan._replace(steps=run.length)
        eval_every = common.eval_interval(args, plan.steps, may_overfit=plan.tokens > 2 * _epoch(sources))
        if run.step == 0 < eval_every:
            run.note(**_validate(run.model(state), sources, val, layout))
        train_step = compiled()
        rows = batches(sources, args.packing, layout, args.seed, run.step)
        for step in run.steps():
            if run.due(eval_every):
                run.note(**_validate(run.model(state), sources, val, layout))
            if run.due(args.sample_every):
                run.note(**common.samples(run.model(state), val[sources[0].name]))
            batch = common.make_batch(devices, next(rows), layout.shape)
            state, metrics = train_step(state, batch, schedule(args, plan, step))
            run.record(state, metrics)  # logs the step, and saves when it is time
        model = run.model(state)
        run.note(**_validate(model, sources, val, layout), **common.samples(model, val[sources[0].name]))


# ---- The data, and where a parent left it


def open_sources(texts: Sequence[str], parent: Checkpoint | None = None) -> Sources:
    """Each text is FOLDER or FOLDER:WEIGHT. With no weights, the folders are mixed by their sizes."""
    sources, starts = [], _tokens_read(parent)
    for text in texts:
        found = None if Path(text).exists() else re.fullmatch(r"(.+):(\d*\.?\d+)", text)
        name, weight = found.groups() if found else (text, "nan")
        corpus = Corpus(name, "train")
        sources.append(Source(name, corpus, float(weight), starts[corpus.fingerprint]))
        if corpus.tokenizer.fingerprint != (parent or sources[0].corpus).tokenizer.fingerprint:
            origin = parent.folder if parent else sources[0].name
            raise UserError(f"{name} has another tokenizer; make it with tok.py --tokenizer {origin}")
    if len({source.corpus.fingerprint for source in sources}) < len(sources):
        raise UserError("two folders of --data hold the same tokens; give them once")
    if all(math.isnan(source.share) for source in sources):
        sources = [source._replace(share=source.corpus.size) for source in sources]
    if not all(source.share > 0 for source in sources):
        raise UserError("give every folder of --data a weight above 0, as in web:0.7 code:0.3, or give none")
    total = sum(source.share for source in sources)
    return [source._replace(share=source.share / total) for source in sources]


def _epoch(sources: Sources) -> float:
    """The tokens in which the mixture goes once through the source that it repeats most."""
    return min((source.corpus.size / source.share for source in sources), default=math.inf)


def _tokens_read(parent: Checkpoint | None) -> Counter[str]:
    """How far a pretraining run and its own parents had got in each corpus, by its fingerprint."""
    if not parent or parent.run["stage"] != "pretrain":
        return Counter()
    rules, context = parent.run.get("rules", {}), parent.config.context
    shares = rules.get("shares") or {parent.run["recipe"]["the data"]: 1.0}
    rows = _divide(parent.run["step"] * parent.base.total_batch_size // context, list(shares.values()))
    return Counter(rules.get("starts")) + Counter({key: n * context for key, n in zip(shares, rows, strict=True)})


# ---- Flags

_PARTS = ("value-embeddings", "smear", "backout", "x0", "soft-cap")  # that --portable drops
# Every number in Config that has a default gets a flag, and so does one that you add.
_NUMBERS: dict[str, Any] = {x.name: x.default for x in fields(Config) if type(x.default) in (int, float)}


def set_up(args: Namespace, vocab_size: int = 0) -> tuple[Sources, Checkpoint | None, Config, common.Base, Plan]:
    """What the flags ask for. The `Base` goes into the checkpoints, for the chat stages to inherit."""
    parent = common.load_checkpoint(args.parent, moments=True) if args.parent else None
    sources = open_sources(args.data or [], parent)
    epoch = math.inf if args.target_param_data_ratio else _epoch(sources)  # a length that is given stands
    args.target_param_data_ratio = args.target_param_data_ratio or 12.0
    for name, value in _defaults(parent).items():
        if vars(args)[name] is None:
            setattr(args, name, value)
    if sources:
        tokenizer = sources[0].corpus.tokenizer
        vocab_size = tokenizer.vocab_size
        if args.portable and tokenizer.pattern != common.PORTABLE_PATTERN:
            raise UserError(f"--portable needs tokens from tok.py --portable, and those in {args.data[0]} are not")
    config = make_config(args, vocab_size, parent and parent.config)
    if parent:
        args.total_batch_size = args.total_batch_size or common.round_up(parent.base.total_batch_size, config.context)
        log(f"from {parent.folder}: the weights, any optimizer state, and whatever no flag sets. Schedules start again")
    plan = make_plan(args, config, epoch)
    rates = common.given_rates(args, parent.base.rates if parent else common.Rates().suited_to(config))
    return sources, parent, config, common.Base(plan.total_batch_size, rates, args.packing), plan


def _defaults(parent: Checkpoint | None) -> dict[str, Any]:
    """For the flags that a new model and one from --from take differently."""
    settings = {"weight_decay": 0.28, "packing": "keep", "seed": 0}
    if not parent:
        return settings | {
            "depth": 20,
            "aspect_ratio": 64,
            "head_dim": 128,
            "max_seq_len": 2048,
            "window_pattern": "SSSL",
        }
    config, theirs = parent.config, parent.run["recipe"] if parent.run["stage"] == "pretrain" else {}
    settings = {name: theirs.get(f"--{name.replace('_', '-')}", value) for name, value in settings.items()}
    settings |= {name: getattr(config, name) for name in ("depth", "head_dim", "kv_heads", "window_pattern")}
    return settings | {"aspect_ratio": config.width // config.depth, "max_seq_len": config.context}


def make_config(args: Namespace, vocab_size: int, parent: Any = None) -> Config:
    """The width is depth x aspect_ratio, rounded up to whole heads. A parent's weights fix all but what is seen."""
    heads = math.ceil(args.depth * args.aspect_ratio / args.head_dim)
    given = {name: vars(args)[name] for name in (*_NUMBERS, "optimizer", "gated_mlp") if vars(args)[name] is not None}
    for part in {part.replace("-", "_") for part in args.without}:
        if part in given:
            raise UserError(f"--without drops {part}, and another flag sets it; give one of the two")
        given[part] = 0.0 if part == "soft_cap" else False
    given |= {"depth": args.depth, "width": heads * args.head_dim, "heads": heads, "kv_heads": args.kv_heads or heads}
    given |= {"context": args.max_seq_len, "window_pattern": args.window_pattern}
    config = replace(parent, **given) if parent else Config(vocab_size=vocab_size, **given)
    for name in given.keys() - {"context", "window_pattern", "short_window"} if parent else ():
        if given[name] != vars(parent)[name]:
            raise UserError(f"{name} is {vars(parent)[name]} in --from, and cannot change; leave its flags out")

    gates = max(config.smear * config.smear_channels, config.value_embeddings * config.value_gate_channels)
    narrowest = min(config.mlp_ratio * config.width, config.smear_channels, config.value_gate_channels)
    rules = {
        "--window-pattern takes the letters S and L, as in SSSL": re.fullmatch("[SL]+", config.window_pattern),
        f"--kv-heads must divide the {heads} query heads": heads % config.kv_heads == 0,
        "--head-dim must be even": config.head_dim % 2 == 0,
        f"the width must be at least {gates}, which the gates read; change --head-dim": config.width >= gates,
        "the MLP and the gates need at least one channel each; --without drops a part of the model": narrowest >= 1,
        "--rotary-base must be at least 1": config.rotary_base >= 1,
    }
    for rule, holds in rules.items():
        if not holds:
            raise UserError(rule)
    return config


def make_parser() -> common.Parser:
    parser = common.training_parser(__doc__, eval_every=250)
    count, amount = at_least(1), at_least(0, float)
    parser.flag("--aspect-ratio", count, None, "width for each layer of depth (default: 64)")
    parser.flag("--total-batch-size", count, None, "tokens in a step (default: from the model's size)")
    about = "tokens to train on, per parameter (default: 12, but at most four epochs)"
    parser.flag("--target-param-data-ratio", at_least(0.001, float), None, about)
    parser.flag("--target-flops", amount, None, "train for this many FLOPs instead")
    parser.flag("--weight-decay", amount, None, "of the layers' matrices, before scaling (default: 0.28)")
    parser.flag("--warmup-steps", at_least(0), 40, "steps over which the rates rise")
    parser.flag("--warmdown-ratio", amount, 0.65, "the share of steps over which they fall")
    parser.flag("--final-lr-frac", amount, 0.05, "what they fall to")
    about = "keep every token, or crop documents as nanochat does (default: keep)"
    parser.flag("--packing", str, None, about, choices=["keep", "crop"])
    parser.set_defaults(seed=None)

    # recipe=False: a run that resumes does not compare these flags. It compares the tokens and the Config themselves.
    flag, switch = partial(parser.flag, recipe=False), partial(parser.switch, recipe=False)
    flag("--data", str, None, "a tokens folder from tok.py, or several as FOLDER:WEIGHT", nargs="+", metavar="FOLDER")
    flag("--depth", count, None, "layers (default: 20)")
    flag("--head-dim", count, None, "channels in a head (default: 128)")
    flag("--kv-heads", count, None, "key/value heads (default: one for each query head)")
    flag("--max-seq-len", count, None, "the context, in tokens (default: 2048)")
    flag("--window-pattern", str.upper, None, "each layer's attention, Short or Long, repeated (default: SSSL)")
    parts = *_PARTS, "qk-norm", "embedding-norm"
    flag("--without", str, [], "parts of the model to leave out", nargs="+", choices=parts, action="extend")
    switch("--portable", "leave out the first five, and short windows, so that transformers and llama.cpp can run it")
    switch("--gated-mlp", "SwiGLU in place of squared ReLU; --mlp-ratio 2.67 keeps the size", default=None)
    for name, default in _NUMBERS.items():
        about = f"see Config in common.py (default: {default:g})"
        flag(f"--{name.replace('_', '-')}", at_least(min(0, default), type(default)), None, about, metavar="N")
    about = "of the layers' matrices (default: muon); adamw's --matrix-lr is 0.003 by default"
    flag("--optimizer", str, None, about, choices=["muon", "adamw"])
    flag("--sample-every", at_least(-1), 2000, "steps between samples; 0 or -1 for the end only")
    switch("--dry-run", "print the plan, and the hours, data and memory that it needs; with --help, its own flags")
    return parser


def parse_args(argv: Sequence[str], parser: common.Parser | None = None) -> Namespace:
    parser = parser or make_parser()
    args = parser.parse_args(argv)
    if args.portable:
        if "S" in (args.window_pattern or ""):
            parser.error("a --portable model has no short windows; leave out --window-pattern")
        args.without, args.window_pattern = [*args.without, *_PARTS], "L"
    if max(args.warmdown_ratio, args.final_lr_frac) > 1:
        parser.error("--warmdown-ratio and --final-lr-frac are at most 1")
    return args


if __name__ == "__main__":
    common.run_script(main)
