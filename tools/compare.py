"""Find out whether a change helps: pretrain it and a base on the same seeds, and compare validation bits per byte.

    python tools/compare.py --data TOKENS --out DIR --base="--depth 4" --variant no-smear="--without smear"
    python tools/compare.py ... --base="HEAD --depth 4" --variant mine=.   # your edits against the last commit
    python tools/compare.py ... --sweep matrix-lr=0.01,0.02,0.04          # each side at its own best rate
    python tools/compare.py ... --depths 2 4 6                            # does the gain last as the model grows?
    python tools/compare.py ... --depths 2 3 4 5 --flops 1e12 3e12        # the best size for each budget

A side is a folder of scripts or a git revision, then flags of pretrain.py; either part may be left out. A variant adds
to the base. The same command carries on after a stop, and trains only what is new. See docs/experiments.md.
"""

import argparse
import contextlib
import io
import itertools
import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import zipfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tools")]

import numpy as np
import verdicts

import common
from common import UserError, log

SCRIPTS = ("pretrain.py", "common.py")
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
    flags: list[str]
    size: str = ""  # a label, if there are several
    budget: float = 0  # of --flops
    setting: Sequence[str] = ()
    notes: Sequence[str] = ()  # what else shares in its verdict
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

    @property
    def tokens(self) -> int:
        return self.steps * self.total_batch_size

    @property
    def flops(self) -> float:
        return float(self.tokens * self.flops_per_token)


Sweep = list[Arm]  # a side at one size, in each setting


@common.stage
def main(argv: Sequence[str]) -> None:
    args = parse_args(argv)
    if not (args.out / "code").is_dir() and (found := [*args.out.glob("report.*"), *args.out.glob("results.json")]):
        raise UserError(f"{found[0]} is not from a comparison, and would be replaced; choose another --out")
    with common.lock_folder(args.out):
        base = read_side(args, "base", args.base, ROOT)
        variants = [read_side(args, name, words, base.code) for name, words in args.variant]
        log("checking every side's flags")
        sweeps = []
        for budget, depth in itertools.product(args.flops or [0], args.depths or [0]):
            sized = plan_base(args, base, budget, depth)
            for side in [base._replace(flags=[]), *variants]:
                settings = itertools.product(*args.sweep.values())
                sweeps.append([plan_arm(args, sized, side, setting) for setting in settings])
        train(args, sweeps)
        if not args.dry_run:
            rows = [make_row(args, sweep) for sweep in sweeps]
            verdicts.report(args, rows, shlex.join(argv))


# ---- Sides


def digest(*parts: object) -> str:
    return common.digest(repr(parts).encode())[:10]


def take(flags: Sequence[str], names: str) -> dict[str, str]:
    """Those of `names` that are given, also if shortened as pretrain.py allows."""
    parser = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    for name in set(names.split()):
        parser.add_argument(name, dest=name, nargs="?", const="")
    return vars(parser.parse_known_args(flags)[0])


def refuse(who: str, flags: Sequence[str], names: str, why: str) -> None:
    if given := take(flags, names):
        raise UserError(f"{who} cannot set {min(given)}: {why}")


def freeze(source: str, others: Path, out: Path) -> Path:
    """Copy a folder's or a revision's scripts, so that an edit made meanwhile cannot reach half of a side's runs.

    A folder may hold only what was edited, and `others` has the rest.
    """
    own: Any = Path(source).expanduser()
    if not own.is_dir():
        git = subprocess.run(["git", "-C", ROOT, "archive", "--format=zip", source], capture_output=True)
        if git.returncode:
            raise UserError(f"{source!r} is neither a folder nor a git revision of {ROOT}; a flag begins with --")
        own = zipfile.Path(io.BytesIO(git.stdout))
    if not any((own / name).exists() for name in SCRIPTS):
        raise UserError(f"{source} holds neither pretrain.py nor common.py; give the folder of your edited copies")
    files, wanted = {}, [*SCRIPTS, *TOOLS]
    for name in wanted:  # which grows by the modules that they import from beside them
        path = own / name if (own / name).exists() else others / name
        if path.exists() and name not in files:
            files[name] = path.read_bytes()
            wanted += [module.decode() + ".py" for module in re.findall(rb"(?m)^ *(?:import|from) (\w+)", files[name])]
    frozen = out / "code" / digest(files)
    (frozen / "tools").mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (frozen / name).write_bytes(text)
    return frozen


def read_side(args: Namespace, name: str, words: list[str], others: Path) -> Arm:
    source = words.pop(0) if words and not words[0].startswith("-") else str(others)
    refuse(name, words, NOT_FOR_SIDES + " --num-iterations" * bool(args.flops), "compare.py decides that here")
    code = freeze(source, others, args.out)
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


def find(path: Path, start: str) -> list[str]:
    """The lines of a file that start with this pattern, or their part in its brackets."""
    return re.findall(f"(?m)^{start}", path.read_text(errors="replace")) if path.exists() else []


# ---- Plans


def ask(args: Namespace, arm: Arm, *flags: str) -> Arm:
    """The arm with these flags too. Only its own pretrain.py knows what they mean, so we ask its dry run."""
    arm = arm._replace(flags=[*arm.flags, *flags])
    path = arm.code / f"dry_run_{digest(args.fingerprint, arm.flags)}.txt"
    pattern = r'\{"depth".*\}'  # an edited script may print other lines too
    if not find(path, pattern):
        cause = pretrain(args, arm, path, "--dry-run", "--json")
    if not (found := find(path, pattern)):
        raise UserError(f"{arm.side} cannot run, so nothing was trained: {cause}")
    return arm._replace(**{name: value for name, value in json.loads(found[0]).items() if name in Arm._fields})


def plan_base(args: Namespace, base: Arm, budget: float, depth: int) -> Arm:
    """The base at one size, with its batch and its length spelled out, for every side to inherit."""
    flags, labels = [*DEFAULTS, *base.flags], []
    if depth:
        # Widths are rounded up to whole heads, so choose heads that leave each depth a width of its own.
        aspect_ratio = int(take(flags, "--aspect-ratio").get("--aspect-ratio", 64))
        head_dim = math.gcd(128, aspect_ratio * math.gcd(*args.depths))
        flags = [f"--head-dim={head_dim}", *flags, f"--depth={depth}"]
        labels.append(f"depth {depth}")
    if budget:
        flags.append(f"--target-flops={budget}")
        labels.append(f"{budget:g} FLOPs")
    base = ask(args, base._replace(flags=flags, size=", ".join(labels), budget=budget))
    return ask(args, base, f"--total-batch-size={base.total_batch_size}", f"--num-iterations={base.steps}")


def plan_arm(args: Namespace, base: Arm, side: Arm, setting: Sequence[str]) -> Arm:
    """A side in one setting, with the base's length, weight decay and validation tokens."""
    name, own, notes = side.side, [*side.flags, *setting], []
    refuse(name, side.flags, " ".join(args.sweep), "--sweep would replace it")
    refuse(name, own, ONLY_FOR_BASE + " --depth" * bool(args.depths), "all sides share it, so it belongs in --base")
    arm = ask(args, base._replace(side=name, code=side.code, setting=setting), *own)
    check_validation(args, base, arm)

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
    decay = base.weight_decay * math.sqrt(batch_ratio)
    is_rescaled = arm.params != base.params and not math.isclose(arm.weight_decay, decay, rel_tol=0.01)
    if is_rescaled and arm.weight_decay and not take(own, "--weight-decay"):
        factor = ask(args, arm, "--weight-decay=1").weight_decay
        arm = ask(args, arm, f"--weight-decay={decay / factor:.4g}")
        notes.append(f"it gets {arm.flags[-1]}, which at its size equals the base's decay")

    for key in "depth width context flops_per_token total_batch_size steps".split():
        if getattr(arm, key) != getattr(base, key):
            notes.append(f"it has {key} {getattr(arm, key):,}, against the base's {getattr(base, key):,}")
    if batch_ratio != 1:
        notes.append(
            f"with its batch, the rates and the weight decay are scaled by {math.sqrt(batch_ratio):.2f}, and a "
            f"schedule that counts steps, as --warmup-steps does, takes {batch_ratio:.3g} times the tokens"
        )
    key = digest(arm.code.name, args.fingerprint, arm.flags)
    return arm._replace(notes=notes, folder=args.out / "runs" / name / key)


def check_validation(args: Namespace, base: Arm, arm: Arm) -> None:
    """Which validation tokens a run draws depends on its context, and on whether its code calls `sample_rows`."""
    samples = {(one.context, any(find(one.code / "pretrain.py", ".*sample_rows"))) for one in (base, arm)}
    given = take(base.flags, ONLY_FOR_BASE)
    whole = args.val.size + max(arm.context, base.context)
    if len(samples) > 1 and (given["--packing"] == "crop" or int(given["--eval-tokens"]) < whole):
        cure = f"to validate on all of them, give --base --packing keep --eval-tokens {whole}"
        raise UserError(f"{arm.side} would validate on other tokens than the base; {cure}")


# ---- Runs


class Run:
    """One seed of an arm, as its folder shows it now. It is judged by its last step."""

    def __init__(self, arm: Arm, seed: int) -> None:
        self.arm, self.seed, self.log = arm, seed, arm.folder / f"seed_{seed}/log.txt"
        path = self.log.with_name("summary.json")
        self.summary = common.read_json(path) if path.exists() else {}
        self.bpb = self.summary["last"]["val_bpb"] if self.summary else math.nan
        self.is_done = self.summary or find(self.log, DIVERGED)


def choose(sweep: Sweep, seed: int) -> Run:
    """A seed's run, in the setting that did best on another seed, as a run that chose itself would look too good.

    Each seed makes a choice of its own, so that the interval takes in the luck of choosing.
    """
    return Run(min(sweep, key=lambda arm: np.nan_to_num(Run(arm, SWEEP_SEEDS + seed).bpb, nan=math.inf)), seed)


def all_runs(args: Namespace, sweeps: list[Sweep]) -> Iterator[Run]:
    """Seed by seed, so that a broken side shows early. A choice is made only when its turn comes."""
    for seed, sweep in itertools.product(range(args.seeds), sweeps):
        yield from (Run(arm, SWEEP_SEEDS + seed) for arm in sweep if args.sweep)
        yield choose(sweep, seed)


def train(args: Namespace, sweeps: list[Sweep]) -> None:
    left = [run.arm for run in all_runs(args, sweeps) if not run.is_done]
    flops, disk = sum(arm.flops for arm in left), sum(12 * arm.params for arm in left)  # with optimizer state
    log(f"{len(left)} runs to train, with {flops:.3g} FLOPs and up to {disk / 1e9:.2f} GB of checkpoints")
    if args.dry_run:
        return
    for number, run in enumerate((run for run in all_runs(args, sweeps) if not run.is_done), 1):
        arm, seed = run.arm, run.seed
        log(f"run {number}/{len(left)}: {' '.join([arm.side, *arm.setting])}, in {run.log}")
        cause = pretrain(args, arm, run.log, f"--seed={seed}", f"--out={run.log.parent}")
        if not (run := Run(arm, seed)).is_done:
            cure = f"Its output is in {run.log}. The finished runs are kept, and the same command carries on."
            raise UserError(f"{arm.side}, seed {seed}, failed: {cause}\n{cure}")
        log(f"  {run.bpb:.4f} bits per byte")


def make_row(args: Namespace, sweep: Sweep) -> verdicts.Row:
    """What the runs of a side at one size gave."""
    runs = [choose(sweep, seed) for seed in range(args.seeds)]
    arm = max(sweep, key=[run.arm for run in runs].count)
    notes = list(arm.notes)
    for run in all_runs(args, [sweep]):
        notes += find(run.log, "warning: .*")
        if math.isnan(run.bpb):
            notes.append(" ".join([f"it diverged on seed {run.seed}", *run.arm.setting]))
    for best, tried in zip(arm.setting, args.sweep.values(), strict=True):
        with contextlib.suppress(ValueError):  # words have no order, and so no edge
            if best not in sorted(tried, key=lambda flag: float(flag.split("=")[1]))[1:-1]:
                notes.append(f"its best {best} is at the edge of the sweep, so a wider one may do better")
    return arm._asdict() | {
        "bpb": [run.bpb for run in runs],
        "mean": np.mean([run.bpb for run in runs if not math.isnan(run.bpb)] or math.nan),
        "tokens": arm.tokens,
        "flops": arm.flops,
        "machines": ["{devices}, JAX {jax}".format_map(run.summary) for run in runs if run.summary],
        "notes": list(dict.fromkeys(notes)),
    }


# ---- Flags


def named(text: str) -> tuple[str, list[str]]:
    if not (found := re.fullmatch(r"(\w[\w.+-]{0,99})=(.+)", text, re.S)):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, with letters, digits and . + - _ in the name: {text!r}")
    return found[1], shlex.split(found[2])


def parse_args(argv: Sequence[str]) -> Namespace:
    parser, count = common.Parser(__doc__), common.at_least(1)
    parser.flag("--data", Path, None, "a tokens folder from tok.py", required=True)
    parser.flag("--out", Path, None, "the folder to write, or to carry on in", required=True)
    parser.flag("--base", shlex.split, None, "the side that the others add to, and are compared with", required=True)
    parser.flag("--variant", named, [], "a side to judge; repeat it for more", action="append", metavar="NAME=SIDE")
    parser.flag("--seeds", count, 4, "runs of each side; a verdict takes at least 2")
    parser.flag("--same", str, "tokens", "what every side gets as much of as the base", choices=["tokens", "flops"])
    about = "give each side its best value of a flag; repeat it for a grid"
    parser.flag("--sweep", named, [], about, action="append", metavar="FLAG=A,B,C")
    parser.flag("--depths", count, [], "compare at each depth, and find the compute multiplier", nargs="+")
    parser.flag("--flops", common.at_least(1, float), [], "train every depth for each of these budgets", nargs="+")
    parser.flag("--margin", common.at_least(0, float), verdicts.MARGIN, "the bits per byte that a verdict must clear")
    parser.switch("--dry-run", "check the sides and print the cost, but train nothing")
    args = parser.parse_args(argv)
    names = ["base", *(name for name, _ in args.variant), *(f"--{name}" for name, _ in args.sweep)]
    if repeated := [name for name in names if names.count(name) > 1]:
        parser.error(f"the name {repeated[0]} is taken; use each once")
    args.sweep = {
        f"--{name}": [f"--{name}={value}" for value in "".join(words).split(",")] for name, words in args.sweep
    }
    refuse("--sweep", list(args.sweep), NOT_FOR_SIDES + " --num-iterations", "compare.py decides that here")
    args.depths, args.flops = sorted(set(args.depths)), sorted(set(args.flops))
    args.val = common.Corpus(args.data, "val")
    args.fingerprint = [common.Corpus(args.data, "train").fingerprint, args.val.fingerprint]
    return args


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as Ctrl-C does
    common.run_script(main)
