"""Find out whether a change helps: pretrain it and a base on the same seeds, and compare validation bits per byte.

    python tools/compare.py --data TOKENS --out DIR --base="--depth 4" --variant no-smear="--without smear"
    python tools/compare.py ... --base="HEAD --depth 4" --variant mine=.   # your edits against the last commit
    python tools/compare.py ... --sweep matrix-lr=0.01,0.02,0.04          # each side at its own best rate
    python tools/compare.py ... --depths 2 4 6                            # does the gain last as the model grows?
    python tools/compare.py ... --depths 2 3 4 5 --flops 1e12 3e12        # the best size for each budget

A side is a folder of scripts or a git revision, then flags of pretrain.py; either part may be left out. A variant adds
to the base. The same command carries on after a stop, and trains only what is new. See docs/experiments.md.
"""

import contextlib
import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import zipfile
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from itertools import product
from math import gcd, inf, isclose, isnan, nan, sqrt
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), f"{ROOT}/tools"]

import verdicts
from numpy import mean, nan_to_num

import common
from common import Corpus, UserError, Words, at_least, log

SCRIPTS = ["pretrain.py", "common.py"]
TOOLS = "tools/plan.py tools/chips.py tools/stand_ins.py tools/trackers.py".split()  # that pretraining may load
DEFAULTS = "--eval-every 0 --sample-every 0 --packing keep --eval-tokens 4194304".split()
NOT_FOR_SIDES = "--data --out --seed --from --overwrite --dry-run --json --import-nanochat --vocab-size --target"
ONLY_FOR_BASE = "--eval-tokens --packing --target-flops --target-param-data-ratio"
DIVERGED = "error: .*(the loss is -?(nan|inf)|no longer finite)"
SWEEP_SEEDS = 1000  # seed N trains with the setting that did best on seed N + this


class Arm(NamedTuple):
    """A side at one size and one setting of the sweep. Its runs differ only in the seed."""

    side: str
    code: Path  # the folder of its scripts
    flags: list
    size: str = ""  # a label, if there are several
    budget: float = 0  # of --flops
    setting: Words = ()
    notes: Words = ()  # what else shares in its verdict
    folder: Path = Path()
    # What `pretrain.py --dry-run --json` says of these flags:
    depth: int = 0
    width: int = 0
    context: int = 0
    params: int = 0
    flops_per_token: int = 0
    total_batch_size: int = 0
    steps: int = 0
    weight_decay: float = 0
    # And what follows from that:
    tokens: int = 0
    flops: float = 0


Sweep = list[Arm]  # a side at one size, in each setting


@common.stage
def main(argv: Words) -> None:
    args = parse_args(argv)
    if not (args.out / "code").is_dir() and (found := [*args.out.glob("report.*"), *args.out.glob("results.json")]):
        raise UserError(f"{found[0]} is not from a comparison, and would be replaced; choose another --out")
    with common.lock_folder(args.out):
        base = read_side(args, "base", args.base, ROOT)
        variants = [read_side(args, name, words, base.code) for name, words in args.variant]
        log("checking every side's flags")
        sweeps = []
        for budget, depth in product(args.flops or [0], args.depths or [0]):
            sized = plan_base(args, base, budget, depth)
            for side in base._replace(flags=[]), *variants:
                settings = product(*args.sweep.values())
                sweeps.append([plan_arm(args, sized, side, setting) for setting in settings])

        left = [run.arm for run in all_runs(args, sweeps) if not run.is_done]
        flops = sum(arm.flops for arm in left)
        disk = sum(12 * arm.params for arm in left)  # with optimizer state
        log(f"{len(left)} runs to train, with {flops:.3g} FLOPs and up to {disk / 1e9:.2f} GB of checkpoints")
        if args.dry_run:
            return
        for number, run in enumerate((run for run in all_runs(args, sweeps) if not run.is_done), 1):
            arm = run.arm
            log(f"run {number}/{len(left)}: {' '.join([arm.side, *arm.setting])}, in {run.log}")
            cause = pretrain(args, arm, run.log, f"--seed={run.seed}", f"--out={run.log.parent}")
            run = Run(arm, run.seed)
            if not run.is_done:
                cure = f"Its output is in {run.log}. The finished runs are kept, and the same command carries on."
                raise UserError(f"{arm.side}, seed {run.seed}, failed: {cause}\n{cure}")
            log(f"  {run.bpb:.4f} bits per byte")
        verdicts.report(args, [make_row(args, sweep) for sweep in sweeps], shlex.join(argv))


# ---- Sides


def digest(*parts: object) -> str:
    return common.digest(repr(parts).encode())[:10]


def take(flags: Words, names: str) -> dict:
    """Those of `names` that are given, also if shortened as pretrain.py allows."""
    parser = ArgumentParser(add_help=False, argument_default=SUPPRESS)
    for name in names.split():
        parser.add_argument(name, dest=name, nargs="?", const="")
    return vars(parser.parse_known_args(flags)[0])


def refuse(who: str, flags: Words, names: str, why: str) -> None:
    if given := take(flags, names):
        raise UserError(f"{who} cannot set {min(given)}: {why}")


def read_side(args: Namespace, name: str, words: list, others: Path) -> Arm:
    """A side, with a copy of its scripts, so that an edit made meanwhile cannot reach half of a side's runs.

    A folder may hold only what was edited, and `others` has the rest.
    """
    source = words.pop(0) if words and not words[0].startswith("-") else str(others)
    refuse(name, words, NOT_FOR_SIDES + " --num-iterations" * bool(args.flops), "compare.py decides that here")
    own: Any = Path(source).expanduser()
    if not own.is_dir():
        git = subprocess.run(["git", "-C", ROOT, "archive", "--format=zip", source], capture_output=True)
        if git.returncode:
            raise UserError(f"{source!r} is neither a folder nor a git revision of {ROOT}; a flag begins with --")
        own = zipfile.Path(io.BytesIO(git.stdout))
    if not any((own / file).exists() for file in SCRIPTS):
        raise UserError(f"{source} holds neither pretrain.py nor common.py; give the folder of your edited copies")
    files = {}
    wanted = SCRIPTS + TOOLS
    for file in wanted:  # which grows by the modules that they import from beside them
        path = own / file if (own / file).exists() else others / file
        if path.exists() and file not in files:
            files[file] = path.read_bytes()
            modules = re.findall(rb"(?m)^ *(?:import|from) (\w+)", files[file]) if file not in TOOLS else []
            wanted += [f"{module.decode()}.py" for module in modules]
    code = args.out / "code" / digest(files)
    (code / "tools").mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        (code / file).write_bytes(text)
    if code == others and not words:
        raise UserError(
            f"{name} has no flag of its own and no edit that pretrain.py uses, which is all that a side runs"
        )
    return Arm(name, code, words)


def pretrain(args: Namespace, arm: Arm, path: Path, *flags: str) -> str:
    """Run an arm's pretrain.py, with its output in the file `path`. Returns its error, or else its last line."""
    command = [sys.executable, f"{arm.code}/pretrain.py", "--data", args.data, *arm.flags, *flags]
    env = os.environ | {"PYTHONSAFEPATH": ""}  # the script must find the common.py beside it
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file, subprocess.Popen(command, env=env, stdout=file, stderr=file) as process:
        try:
            process.wait()
        finally:
            process.terminate()  # if we are being stopped, the run saves first
            process.wait()
    return "".join(find(path, "error: (.+)") or find(path, ".+")[-1:])


def find(path: Path, start: str) -> Words:
    """The lines of a file that start with this pattern, or their part in its brackets."""
    return re.findall(f"(?m)^{start}", path.read_text(errors="replace")) if path.exists() else []


# ---- Plans


def ask(args: Namespace, arm: Arm, *flags: str) -> Arm:
    """The arm with these flags too. Only its own pretrain.py knows what they mean, so we ask its dry run."""
    arm = arm._replace(flags=[*arm.flags, *flags])
    path = arm.code / f"dry_run_{digest(args.fingerprint, arm.flags)}.txt"
    pattern = r'\{"depth".*\}'  # an edited script may print other lines too
    cause = find(path, pattern) or pretrain(args, arm, path, "--dry-run", "--json")  # unless it was asked before
    found = find(path, pattern)
    if not found:
        raise UserError(f"{arm.side} cannot run, so nothing was trained: {cause}")
    arm = arm._replace(**{name: value for name, value in json.loads(found[0]).items() if name in Arm._fields})
    tokens = arm.steps * arm.total_batch_size
    return arm._replace(tokens=tokens, flops=float(tokens * arm.flops_per_token))


def plan_base(args: Namespace, base: Arm, budget: float, depth: int) -> Arm:
    """The base at one size, with its batch and its length spelled out, for every side to inherit."""
    flags = DEFAULTS + base.flags
    labels = []
    if depth:
        # Widths are rounded up to whole heads, so choose heads that leave each depth a width of its own.
        aspect_ratio = int(take(flags, "--aspect-ratio").get("--aspect-ratio", 64))
        head_dim = gcd(128, aspect_ratio * gcd(*args.depths))
        flags = [f"--head-dim={head_dim}", *flags, f"--depth={depth}"]
        labels.append(f"depth {depth}")
    if budget:
        flags.append(f"--target-flops={budget}")
        labels.append(f"{budget:g} FLOPs")
    base = ask(args, base._replace(flags=flags, size=", ".join(labels), budget=budget))
    return ask(args, base, f"--total-batch-size={base.total_batch_size}", f"--num-iterations={base.steps}")


def plan_arm(args: Namespace, base: Arm, side: Arm, setting: Words) -> Arm:
    """A side in one setting, with the base's length, weight decay and validation tokens."""
    name = side.side
    own = [*side.flags, *setting]
    notes = []
    refuse(name, side.flags, " ".join(args.sweep), "--sweep would replace it")
    refuse(name, own, ONLY_FOR_BASE + " --depth" * bool(args.depths), "all sides share it, so it belongs in --base")
    arm = ask(args, base._replace(side=name, code=side.code, setting=setting), *own)

    # Which validation tokens a run draws depends on its context, and on whether its code calls `sample_rows`.
    samples = {(one.context, any(find(one.code / "pretrain.py", ".*sample_rows"))) for one in (base, arm)}
    given = take(base.flags, ONLY_FOR_BASE)
    whole = args.val.size + max(arm.context, base.context)
    if len(samples) > 1 and (given["--packing"] == "crop" or int(given["--eval-tokens"]) < whole):
        cure = f"to validate on all of them, give --base --packing keep --eval-tokens {whole}"
        raise UserError(f"{arm.side} would validate on other tokens than the base; {cure}")

    if not take(own, "--num-iterations"):
        by_flops = base.budget or args.same == "flops"
        share = arm.steps * ((base.budget or base.flops) / arm.flops if by_flops else base.tokens / arm.tokens)
        if abs(round(share) / share - 1) > 0.05:
            cure = "lower --total-batch-size, or train for longer"
            raise UserError(f"{name}'s share is {share:.2f} steps, and whole steps would not be fair; {cure}")
        if round(share) != arm.steps:
            arm = ask(args, arm, f"--num-iterations={round(share)}")

    # pretrain.py gives a larger model less weight decay, as it expects it to train for longer. Here every side
    # trains as long as the base, so undo that, and keep only the scaling for the batch size.
    batch_ratio = arm.total_batch_size / base.total_batch_size
    decay = base.weight_decay * sqrt(batch_ratio)
    is_rescaled = arm.params != base.params and not isclose(arm.weight_decay, decay, rel_tol=0.01)
    if is_rescaled and arm.weight_decay and not take(own, "--weight-decay"):
        factor = ask(args, arm, "--weight-decay=1").weight_decay
        arm = ask(args, arm, f"--weight-decay={decay / factor:.4g}")
        notes.append(f"it gets {arm.flags[-1]}, which at its size equals the base's decay")

    for key in "depth width context flops_per_token total_batch_size steps".split():
        if getattr(arm, key) != getattr(base, key):
            notes.append(f"it has {key} {getattr(arm, key):,}, against the base's {getattr(base, key):,}")
    if batch_ratio != 1:
        notes.append(
            f"with its batch, the rates and the weight decay are scaled by {sqrt(batch_ratio):.2f}, and a "
            f"schedule that counts steps, as --warmup-steps does, takes {batch_ratio:.3g} times the tokens"
        )
    key = digest(arm.code.name, args.fingerprint, arm.flags)
    return arm._replace(notes=notes, folder=args.out / f"runs/{name}/{key}")


# ---- Runs


class Run:
    """One seed of an arm, as its folder shows it now. It is judged by its last step."""

    def __init__(self, arm: Arm, seed: int):
        self.arm = arm
        self.seed = seed
        self.log = arm.folder / f"seed_{seed}/log.txt"
        path = self.log.with_name("summary.json")
        self.summary = common.read_json(path) if path.exists() else {}
        self.bpb = self.summary["last"]["val_bpb"] if self.summary else nan
        self.is_done = self.summary or find(self.log, DIVERGED)


def choose(sweep: Sweep, seed: int) -> Run:
    """A seed's run, in the setting that did best on another seed, as a run that chose itself would look too good.

    Each seed makes a choice of its own, so that the interval takes in the luck of choosing.
    """
    return Run(min(sweep, key=lambda arm: nan_to_num(Run(arm, SWEEP_SEEDS + seed).bpb, nan=inf)), seed)


def all_runs(args: Namespace, sweeps: list[Sweep]) -> Iterator[Run]:
    """Seed by seed, so that a broken side shows early. A choice is made only when its turn comes."""
    for seed, sweep in product(range(args.seeds), sweeps):
        yield from (Run(arm, SWEEP_SEEDS + seed) for arm in sweep if args.sweep)
        yield choose(sweep, seed)


def make_row(args: Namespace, sweep: Sweep) -> dict:
    """What the runs of a side at one size gave."""
    runs = [choose(sweep, seed) for seed in range(args.seeds)]
    arm = max(sweep, key=[run.arm for run in runs].count)
    notes = list(arm.notes)
    for run in all_runs(args, [sweep]):
        notes += find(run.log, "warning: .*")
        if isnan(run.bpb):
            notes.append(" ".join([f"it diverged on seed {run.seed}", *run.arm.setting]))
    for best, tried in zip(arm.setting, args.sweep.values(), strict=True):
        with contextlib.suppress(ValueError):  # words have no order, and so no edge
            if best not in sorted(tried, key=lambda flag: float(flag.split("=")[1]))[1:-1]:
                notes.append(f"its best {best} is at the edge of the sweep, so a wider one may do better")
    return arm._asdict() | {
        "bpb": [run.bpb for run in runs],
        "mean": mean([run.bpb for run in runs if not isnan(run.bpb)] or nan),
        "machines": [f"{run.summary['devices']}, JAX {run.summary['jax']}" for run in runs if run.summary],
        "notes": list(dict.fromkeys(notes)),
    }


# ---- Flags


def named(text: str) -> tuple:
    found = re.fullmatch(r"(\w[\w.+-]{0,99})=(.+)", text, re.S)
    if not found:
        raise ArgumentTypeError(f"expected NAME=VALUE, with letters, digits and . + - _ in the name: {text!r}")
    return found[1], shlex.split(found[2])


def parse_args(argv: Words) -> Namespace:
    parser = common.Parser(__doc__)
    flag = parser.flag
    flag("--data", Path, None, "a tokens folder from tok.py", required=True)
    flag("--out", Path, None, "the folder to write, or to carry on in", required=True)
    flag("--base", shlex.split, None, "the side that the others add to, and are compared with", required=True)
    flag("--variant", named, [], "a side to judge; repeat it for more", action="append", metavar="NAME=SIDE")
    flag("--seeds", at_least(1), 4, "runs of each side; a verdict takes at least 2")
    flag("--same", str, "tokens", "what every side gets as much of as the base", choices=["tokens", "flops"])
    about = "give each side its best value of a flag; repeat it for a grid"
    flag("--sweep", named, [], about, action="append", metavar="FLAG=A,B,C")
    flag("--depths", at_least(1), [], "compare at each depth, and find the compute multiplier", nargs="+")
    flag("--flops", at_least(1, float), [], "train every depth for each of these budgets", nargs="+")
    flag("--margin", at_least(0, float), verdicts.MARGIN, "the bits per byte that a verdict must clear")
    parser.switch("--dry-run", "check the sides and print the cost, but train nothing")
    args = parser.parse_args(argv)
    names = ["base"] + [name for name, _ in args.variant] + [f"--{name}" for name, _ in args.sweep]
    if repeated := [name for name in names if names.count(name) > 1]:
        parser.error(f"the name {repeated[0]} is taken; use each once")
    args.sweep = {
        f"--{name}": [f"--{name}={value}" for value in "".join(words).split(",")] for name, words in args.sweep
    }
    refuse("--sweep", args.sweep, NOT_FOR_SIDES + " --num-iterations", "compare.py decides that here")
    args.depths = sorted(set(args.depths))
    args.flops = sorted(set(args.flops))
    args.val = Corpus(args.data, "val")
    args.fingerprint = [Corpus(args.data, "train").fingerprint, args.val.fingerprint]
    return args


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as Ctrl-C does
    common.run_script(main)
