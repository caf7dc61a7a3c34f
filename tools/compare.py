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
import ast
import contextlib
import itertools
import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(_ROOT), str(_ROOT / "tools")]

import numpy as np
import verdicts

import common
from common import UserError, log
from core_eval import _markdown_table

_SCRIPTS = ("pretrain.py", "common.py")
_NOT_FOR_SIDES = (
    "--data --out --seed --from --overwrite --dry-run --json --import-nanochat --vocab-size --target".split()
)
_ONLY_FOR_BASE = ("--eval-tokens", "--packing", "--target-flops", "--target-param-data-ratio")
# Adding one of these retrains nothing.
_ONLY_RECORDS = ("--wandb", "--tensorboard", "--save-every", "--save-minutes", "--snapshot-every")
_SWEEP_SEEDS = 1000  # seed N trains with the setting that did best on seed N + this

# ---- Sides


class _Side(NamedTuple):
    name: str
    code: Path
    flags: list[str]  # a variant's own, which follow the base's


def _digest(*parts: object) -> str:
    return common._digest(repr(parts).encode())[:10]


def _take(flags: Sequence[str], *names: str, exact: bool = False) -> tuple[dict[str, str], list[str]]:
    """Those of `names` that are given, also if shortened as pretrain.py allows, and the remaining flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=not exact, argument_default=argparse.SUPPRESS)
    for name in names:
        parser.add_argument(name, dest=name, nargs="?", const="")
    given, rest = parser.parse_known_args(flags)
    return vars(given), rest


def _freeze(source: str, others: Path, out: Path) -> Path:
    """Copy a folder's or a revision's scripts, so that an edit made meanwhile cannot reach half of a side's runs."""

    def git(*words: str) -> bytes:
        done = subprocess.run(["git", "-C", _ROOT, *words], capture_output=True)
        if done.returncode:
            raise UserError(f"{source!r} is neither a folder nor a git revision of {_ROOT}; a flag begins with --")
        return done.stdout

    folder = Path(source).expanduser()
    names = os.listdir(folder) if folder.is_dir() else os.fsdecode(git("ls-tree", "--name-only", source)).splitlines()
    if not set(_SCRIPTS) & set(names):
        raise UserError(f"{source} holds neither pretrain.py nor common.py; give the folder of your edited copies")
    files, wanted = {}, list(_SCRIPTS)
    for name in wanted:  # which grows by the modules that they import from beside them
        if name not in names:  # a folder may hold only what was edited
            files[name] = (others / name).read_bytes()
        else:
            files[name] = (folder / name).read_bytes() if folder.is_dir() else git("show", f"{source}:./{name}")
        imports = re.findall(r"^ *(?:import|from) (\w+)", files[name].decode(errors="replace"), re.M)
        wanted += {f"{module}.py" for module in imports} & {*names, *os.listdir(others)} - set(wanted)
    frozen = out / "code" / _digest(sorted(files.items()))
    (frozen / "tools").mkdir(parents=True, exist_ok=True)
    files["tools/trackers.py"] = Path(__file__).with_name("trackers.py").read_bytes()  # for --wandb and --tensorboard
    for name, text in files.items():
        with common.write_atomically(frozen / name) as file:
            file.write(text)
    return frozen


def _refuse(who: str, flags: Sequence[str], names: Sequence[str], why: str) -> None:
    if given := _take(flags, *dict.fromkeys(names))[0]:
        raise UserError(f"{who} cannot set {min(given)}: {why}")


def _sides(args: argparse.Namespace) -> list[_Side]:
    """The base, and then the variants."""
    swept = [f"--{name}" for name, _ in args.sweep]
    ours = [*_NOT_FOR_SIDES, *["--depth"] * bool(args.depths), *["--num-iterations"] * bool(args.flops)]
    shared = "all sides share it, so it belongs in --base"
    _refuse("--sweep", swept, ours, "compare.py decides that here")
    _refuse("--sweep", swept, [*_ONLY_FOR_BASE, "--num-iterations"], shared)
    sides: list[_Side] = []
    base_folder = _ROOT
    for name, text in [("base", args.base), *args.variant]:
        try:
            flags = shlex.split(text)
        except ValueError as error:
            raise UserError(f"cannot read the flags of {name}: {error}") from None
        source = flags.pop(0) if flags and not flags[0].startswith("-") else None
        flags = _take(flags, "--depth")[1] if args.depths and not sides else flags
        _refuse(name, flags, ours, "compare.py decides that here, so leave it out")
        if sides:
            _refuse(name, flags, _ONLY_FOR_BASE, shared)
            _refuse(name, flags, swept, "--sweep would replace it")
        others = sides[0].code if sides else _ROOT
        sides.append(_Side(name, _freeze(source or str(others), others, args.out), flags))
        if source and len(sides) == 1:
            base_folder = Path(source).expanduser()
        elif source:
            _refuse_unused_edits(sides[0], sides[-1], base_folder, Path(source).expanduser())
    return sides


def _refuse_unused_edits(base: _Side, side: _Side, base_folder: Path, folder: Path) -> None:
    """Only pretraining runs, on tokens that were made before. An edit to anything else would seem to have no effect."""
    why = "cannot be compared here: every side runs only pretrain.py, on the tokens of --data"

    def patterns(code: Path) -> list[str]:
        statements = map(ast.unparse, ast.parse((code / "common.py").read_bytes()).body)
        return [line for line in statements if re.match(r"(SPLIT|_NANOCHAT)_PATTERN =", line)]

    with contextlib.suppress(SyntaxError):  # the side's dry run reports it
        if side.code != base.code and patterns(side.code) != patterns(base.code):
            raise UserError(f"{side.name} has another split pattern, which {why}")
    if side.code == base.code and not side.flags:
        for path in sorted(folder.glob("*.py")):
            other = (base_folder if (base_folder / path.name).exists() else _ROOT) / path.name
            if other.exists() and other.read_bytes() != path.read_bytes() and path.name not in _SCRIPTS:
                raise UserError(f"{side.name} differs from the base only in {path.name}, which {why}")


# ---- Plans. Only a side's own pretrain.py knows what its flags mean, so we ask its dry run.


class _Plan(NamedTuple):
    """What `pretrain.py --dry-run --json` says."""

    depth: int
    width: int
    context: int
    params: int
    flops_per_token: int
    steps: int
    total_batch_size: int
    weight_decay: float

    @property
    def tokens(self) -> int:
        return self.steps * self.total_batch_size

    @property
    def flops(self) -> float:
        return float(self.tokens * self.flops_per_token)


class _Arm(NamedTuple):
    """A side at one size and one setting of the sweep. Its runs differ only in the seed."""

    side: _Side
    size: str  # a label, empty if there is only one
    budget: float | None
    setting: dict[str, str]
    flags: list[str]
    plan: _Plan
    validated: int  # tokens
    folder: Path
    notes: list[str]

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [self.side.name, self.size, " ".join(_words(self.setting))]))


def _words(flags: dict[str, str]) -> list[str]:
    return [word for pair in flags.items() for word in pair]


def _start(args: argparse.Namespace, command: Sequence[Any], **streams: Any) -> subprocess.Popen[str]:
    command = [sys.executable, *command, "--data", args.data]
    env = os.environ | {"PYTHONSAFEPATH": ""}  # the script must find the common.py beside it
    return subprocess.Popen(command, env=env, stderr=subprocess.STDOUT, text=True, errors="replace", **streams)


def _last_words(output: str) -> str:
    lines = output.strip().splitlines() or ["it printed nothing"]
    return next((line[7:] for line in lines if line.startswith("error: ")), lines[-1])


# Earlier releases: their pretrain.py has no --json, so this runs it and prints the same.
_EARLIER_JSON = """
import json, sys
sys.path[0] = sys.argv.pop(1)
import common, pretrain
def describe(config, plan):
    sizes = {"params": common.count_params(config), "flops_per_token": common.flops_per_token(config)}
    print(json.dumps(vars(config) | sizes | plan._asdict()))
    sys.exit()
pretrain._describe_plan = describe
common.run_script(pretrain.main)
"""


def _dry_run(args: argparse.Namespace, side: _Side, flags: Sequence[str]) -> _Plan:
    saved, script = side.code / f"dry_run_{_digest(args.fingerprint, flags)}.json", side.code / "pretrain.py"
    if not saved.exists():
        program = [script, "--json"] if b'"--json"' in script.read_bytes() else ["-c", _EARLIER_JSON, side.code]
        output, _ = _start(args, [*program, *flags, "--dry-run"], stdout=subprocess.PIPE).communicate()
        if not (found := re.search(r'^\{"depth".*', output, re.M)):  # an edited script may print other lines too
            cure = ". Keep pretrain.py and common.py of one release together" if "AttributeError" in output else ""
            raise UserError(f"{side.name} cannot run, so nothing was trained: {_last_words(output)}{cure}")
        common.write_json(saved, json.loads(found[0]))
    return _Plan(*map(common.read_json(saved).get, _Plan._fields))


def _measure(args: argparse.Namespace, side: _Side, flags: Sequence[str]) -> _Plan:
    """The plan for one step, whose weight decay is the factor by which pretrain.py multiplies --weight-decay."""
    return _dry_run(args, side, [*flags, "--num-iterations", "1", "--weight-decay", "1"])


def _ladder(args: argparse.Namespace, base: _Side) -> list[list[str]]:
    """The base's flags at each depth. Widths are rounded up to whole heads, which can give two depths the same."""
    flags = [*"--eval-every 0 --sample-every 0 --packing keep --eval-tokens 4194304".split(), *base.flags]
    if not args.depths:
        return [flags]
    given = _take(flags, "--head-dim", "--aspect-ratio")[0]
    for heads in ([], ["--head-dim", str(math.gcd(128, int(given.get("--aspect-ratio", 64))))]):
        ladder = [[*heads, *flags, "--depth", str(depth)] for depth in args.depths]
        widths = [_measure(args, base, rung).width for rung in ladder]
        if len(set(widths)) == len(widths):
            if heads:
                log(f"using {' '.join(heads)}, so that every depth has a width of its own")
            return ladder
    raise UserError(f"these depths get the widths {widths}; give a --head-dim that divides --aspect-ratio")


def _whole_steps(name: str, exact: float, notes: list[str]) -> int:
    steps = max(1, round(exact))
    if abs(error := steps / exact - 1) > 0.05:
        cure = "lower --total-batch-size, or train for longer"
        raise UserError(f"{name}'s share is {exact:.2f} steps, and {steps} would be no fair comparison; {cure}")
    if abs(error) > 0.005:
        notes.append(f"whole steps make its run {abs(error):.1%} too {'long' if error > 0 else 'short'}")
    return steps


def _side_effects(base: _Plan, plan: _Plan) -> list[str]:
    """What else a variant's change brings with it, and so shares in its verdict."""
    sizes = {"depth": "depth", "width": "width", "context": "context", "flops_per_token": "FLOPs a token"}
    sizes |= {"total_batch_size": "batch", "steps": "steps"}
    pairs = {label: (getattr(plan, name), getattr(base, name)) for name, label in sizes.items()}
    differences = [f"{label} ({own:,} against {other:,})" for label, (own, other) in pairs.items() if own != other]
    notes = [f"it differs from the base in {', '.join(differences)}"] * bool(differences)
    if (ratio := plan.total_batch_size / base.total_batch_size) != 1:
        notes.append(
            f"with its batch, the rates and the weight decay are scaled by {math.sqrt(ratio):.2f}, and a schedule that "
            f"counts steps, as --warmup-steps does, takes {ratio:.3g} times the tokens unless the variant shortens it"
        )
    return notes


def _arms(args: argparse.Namespace, sides: list[_Side], shared: list[str], budget: float | None) -> Iterator[_Arm]:
    """Every side and setting at one size. They take the batch, the length and the decay from the base's plan."""
    base = _dry_run(args, sides[0], [*shared, "--target-flops", str(budget)] if budget else shared)
    shared = [*_take(shared, "--num-iterations")[1], "--total-batch-size", str(base.total_batch_size)]
    base_step = _measure(args, sides[0], shared)
    size = ", ".join([f"depth {base.depth}"] * bool(args.depths) + [f"{budget or 0:g} FLOPs"] * bool(budget))
    validation = _take(shared, "--packing", "--eval-tokens")[0]
    packing, eval_tokens = validation["--packing"], int(validation["--eval-tokens"])
    validated = base.context * len(args.val.first_rows(eval_tokens, base.context, packing))
    for side, *values in itertools.product(sides, *(values for _, values in args.sweep)):
        setting = {f"--{name}": value for (name, _), value in zip(args.sweep, values, strict=True)}
        own = [*(side.flags if side is not sides[0] else []), *_words(setting)]
        given, notes = _take(own, "--num-iterations", "--weight-decay")[0], []
        step = _measure(args, side, [*shared, *own])
        if "--num-iterations" in given:
            steps = _dry_run(args, side, [*shared, *own]).steps
            notes.append("it sets its own length, so look at its tokens and FLOPs")
        elif budget or args.same == "flops":
            steps = _whole_steps(side.name, (budget or base.flops) / step.flops, notes)
        else:
            steps = _whole_steps(side.name, base.tokens / step.tokens, notes)
        flags, plan = [*shared, *own, "--num-iterations", str(steps)], step._replace(steps=steps)
        # pretrain.py gives a larger model less weight decay, as it expects it to train for longer. Here every side
        # trains as long as the base, so undo that, and keep only the scaling for the batch size.
        scale = math.sqrt(step.tokens / base_step.tokens)
        is_rescaled = not math.isclose(step.weight_decay, base_step.weight_decay * scale, rel_tol=0.01)
        if plan.params != base.params and is_rescaled and step.weight_decay and "--weight-decay" not in given:
            flags += ["--weight-decay", f"{round(base.weight_decay, 3) * scale / step.weight_decay:.4g}"]
            notes.append(f"it gets --weight-decay {flags[-1]}, which at its size equals the base's decay")
        notes += _side_effects(base, plan) if side is not sides[0] else []
        whole = math.lcm(plan.context, base.context)
        if plan.context != base.context and (packing == "crop" or eval_tokens % whole):
            cure = f"give --base --packing keep, and --eval-tokens that are a multiple of {whole}"
            raise UserError(f"with another context, {side.name} would validate on other tokens than the base; {cure}")
        if packing == "crop" and side.code != sides[0].code:
            notes.append("if its code crops otherwise than the base's, it is validated on other tokens")
        key = _digest(side.code.name, args.fingerprint, _take(flags, *_ONLY_RECORDS, exact=True)[1])
        yield _Arm(side, size, budget, setting, flags, plan, validated, args.out / "runs" / side.name / key, notes)


# ---- Runs


def _is_done(arm: _Arm, seed: int) -> bool:
    return any((arm.folder / f"seed_{seed}" / name).exists() for name in ("summary.json", "diverged.json"))


class _Outcome(NamedTuple):
    bpb: float = math.nan  # if it diverged
    tokens_per_s: float = math.nan
    machine: str = ""


def _outcome(arm: _Arm, seed: int) -> _Outcome:
    if not (path := arm.folder / f"seed_{seed}" / "summary.json").exists():
        return _Outcome()
    run = common.read_json(path)
    bpb, machine = run["last"]["val_bpb"], f"{run['devices']}, JAX {run['jax']}"
    return _Outcome(bpb, run["tokens"] / run["seconds"], machine) if math.isfinite(bpb) else _Outcome()


def _train(args: argparse.Namespace, arm: _Arm, seed: int, title: str) -> None:
    folder = arm.folder / f"seed_{seed}"
    common.lock_folder(folder, wait=True).close()  # a run may have outlived the compare.py that started it
    flags, path = [*arm.flags, "--seed", str(seed), "--out", str(folder)], folder / "log.txt"
    bar = common.progress(desc=title, bar_format="{desc}{postfix}", leave=False)
    with bar, path.open("w") as file, _start(args, [arm.side.code / "pretrain.py", *flags], stdout=file) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                bar.set_postfix_str("".join(re.findall("^step .*left$", path.read_text(errors="replace"), re.M)[-1:]))
        finally:
            process.terminate()  # if we are being stopped, the run saves first
            process.wait()
    if process.returncode:
        cause = _last_words(path.read_text(errors="replace"))
        if not re.search("the loss is (nan|-?inf)|no longer finite", cause):
            raise UserError(
                f"{arm.label}, seed {seed}, ended with status {process.returncode}: {cause}\n"
                f"Its output is in {path}. The finished runs are kept, and the same command carries on."
            )
        common.write_json(folder / "diverged.json", cause)
    bpb = _outcome(arm, seed).bpb
    log(f"{title}: {'diverged' if math.isnan(bpb) else f'{bpb:.4f} bits per byte'}")


def _choose(sweep: list[_Arm], seed: int) -> _Arm:
    """The setting for one seed, found on another seed, as a run that chose itself would look too good.

    Each seed makes a choice of its own, so that the interval takes in the luck of choosing.
    """
    return min(sweep, key=lambda arm: np.nan_to_num(_outcome(arm, _SWEEP_SEEDS + seed).bpb, nan=math.inf))


def _runs(args: argparse.Namespace, sweeps: list[list[_Arm]]) -> Iterator[tuple[_Arm, int]]:
    """Seed by seed, so that a broken side shows early. A choice is made only when its turn comes."""
    for seed, sweep in itertools.product(range(args.seeds), sweeps):
        yield from ((arm, _SWEEP_SEEDS + seed) for arm in sweep if args.sweep)
        yield _choose(sweep, seed), seed


def _train_all(args: argparse.Namespace, sweeps: list[list[_Arm]]) -> None:
    runs = list(_runs(args, sweeps))
    left = [arm for arm, seed in runs if not _is_done(arm, seed)]
    flops, disk = sum(arm.plan.flops for arm in left), sum(12 * arm.plan.params for arm in left)  # with optimizer state
    done = f"{len(runs) - len(left)} of the {len(runs)} are done"
    log(f"{len(left)} runs to train, with {flops:.3g} FLOPs and up to {disk / 1e9:.2f} GB of checkpoints; {done}")
    for number, (arm, seed) in enumerate(() if args.dry_run else _runs(args, sweeps), 1):
        if not _is_done(arm, seed):
            _train(args, arm, seed, f"run {number}/{len(runs)}: {arm.label}, seed {seed}")


# ---- Results. A row is a side at one size.

_Row = dict[str, Any]


def _row(args: argparse.Namespace, sweep: list[_Arm]) -> _Row:
    chosen = [_choose(sweep, seed) for seed in range(args.seeds)]
    arm = max(sweep, key=chosen.count)
    outcomes = [_outcome(one, seed) for seed, one in enumerate(chosen)]
    finished, notes = [outcome for outcome in outcomes if outcome.machine], list(arm.notes)
    for one, seed in _runs(args, [sweep]):
        if math.isnan(_outcome(one, seed).bpb):
            notes.append(" ".join([f"it diverged on seed {seed}", *_words(one.setting)]))
    for name, values in args.sweep:
        with contextlib.suppress(ValueError):  # words have no order, and so no edge
            if float(best := arm.setting[f"--{name}"]) in (min(map(float, values)), max(map(float, values))):
                notes.append(f"its best --{name}, {best}, is at the edge of the sweep, so a wider one may do better")
    tokens = arm.plan.tokens
    if tokens > args.train.size:
        notes.append(f"it goes through the training tokens at least {tokens / args.train.size:.1f} times")
    tried = {
        " ".join(one.setting.values()): np.mean([_outcome(one, _SWEEP_SEEDS + seed).bpb for seed in range(args.seeds)])
        for one in sweep
        if args.sweep
    }
    return {
        "side": arm.side.name,
        "size": arm.size,
        "depth": arm.plan.depth,
        "budget": arm.budget,
        "setting": " ".join(_words(arm.setting)),
        "chosen_by": chosen.count(arm),
        "sweep": tried,
        "bpb": [outcome.bpb for outcome in outcomes],
        "params": arm.plan.params,
        "tokens": tokens,
        "flops": arm.plan.flops,
        "tokens_per_s": np.median([outcome.tokens_per_s for outcome in finished]) if finished else None,
        "machines": sorted({outcome.machine for outcome in finished}),
        "validated": arm.validated,
        "notes": notes,
        "flags": arm.flags,
        "folder": str(arm.folder),
    }


def _judge(args: argparse.Namespace, sides: dict[str, list[_Row]]) -> None:
    """Add to each variant's rows how they compare with the base's."""
    base, *variants = sides.values()
    claims = len(variants) * len(base)
    flops, curve = (np.array([row[key] for row in base]) for key in ("flops", "bpb"))
    for rows in variants:
        for at, row in enumerate(rows):
            bpb, note = np.array(row["bpb"]), row["notes"].append
            row |= verdicts.difference(curve[at], bpb, claims, args.margin)._asdict()
            if (bpb == curve[at]).all():
                note("it equals the base on every seed, so pretraining does not use the change")
            elif row["interval"] and max(map(abs, row["interval"])) <= args.margin:
                note(f"it is within the margin, {args.margin:g}, of the base")
            if len(machines := sorted({*row["machines"], *base[at]["machines"]})) > 1:
                note(f"its runs and the base's were not all made alike: {'; '.join(machines)}")
            if len(args.depths) > 1 and not args.flops:
                gain = verdicts.multiplier(flops, curve, at, row["flops"], bpb, claims)
                row["multiplier"], row["multiplier_interval"] = gain or (None, None)
                if not gain:
                    note("no multiplier, which needs finished runs, and a base that falls steadily to near its score")


def _best_sizes(rows: list[_Row], claims: int) -> dict[str, Any]:
    """One side's iso-FLOP fits."""
    fits = []
    for budget in sorted({row["budget"] for row in rows}):
        curve = [row for row in rows if row["budget"] == budget and not np.isnan(row["bpb"]).all()]
        sizes, bpb = (np.array([row[key] for row in curve]) for key in ("params", "bpb"))
        params, interval = verdicts.best_size(sizes, bpb, claims) or (None, None)
        depth = min(curve, key=lambda row: np.nanmean(row["bpb"]))["depth"] if curve else None
        fits.append({"flops": budget, "params": params, "interval": interval, "best_depth_tried": depth})
    found = {fit["flops"]: fit["params"] for fit in fits if fit["params"]}
    return {"budgets": fits, "exponent": verdicts.growth([*found], [*found.values()]) if len(found) > 1 else None}


# ---- The report


def _show(value: float | None, form: str, interval: Sequence[float] | None) -> str:
    shown = "" if value is None else format(value, form)
    return f"{shown} ({interval[0]:{form}} to {interval[1]:{form}})" if interval else shown and f"{shown} (no interval)"


def _cells(row: _Row) -> dict[str, str]:
    verdict = row.get("verdict", "")
    if seeds := row.get("seeds_needed"):
        verdict += f"; {'about' if seeds < verdicts.MOST_SEEDS else 'at least'} {seeds} seeds"
    return {
        "Size": row["size"],
        "Side": row["side"],
        "Best setting": row["setting"] and f"{row['setting']}, for {row['chosen_by']} of {len(row['bpb'])} seeds",
        "Bits per byte": "diverged" if np.isnan(row["bpb"]).all() else f"{np.nanmean(row['bpb']):.4f}",
        "Difference (95%)": _show(row.get("difference"), "+.4f", row.get("interval")),
        "Verdict": verdict,
        "Compute multiplier": _show(row.get("multiplier"), ".2f", row.get("multiplier_interval")),
        "Parameters": f"{row['params']:,}",
        "Tokens": f"{row['tokens']:,}",
        "FLOPs": f"{row['flops']:.3g}",
        "Tokens/s": f"{row['tokens_per_s']:,.0f}" if row["tokens_per_s"] else "",
    }


def _describe(rows: list[_Row], fits: dict[str, Any], seeds: int) -> str:
    notes = [f"- {row['side']}{row['size'] and ' at '}{row['size']}: {note}." for row in rows for note in row["notes"]]
    parts = [_markdown_table([_cells(row) for row in rows])]
    if fits:
        best = [
            {
                "Side": name,
                "FLOPs": f"{fit['flops']:g}",
                "Best depth tried": str(fit["best_depth_tried"] or ""),
                "Best parameters (95%)": _show(fit["params"], ",.0f", fit["interval"]) or "not between these depths",
            }
            for name, side in fits.items()
            for fit in side["budgets"]
        ]
        parts.append(_markdown_table(best))
        exponents = {name: side["exponent"] for name, side in fits.items() if side["exponent"] is not None}
        notes += [f"- {name}: the best size grows as FLOPs^{x:.2f} (no interval)." for name, x in exponents.items()]
    legend = f"Seeds: {seeds}. Validated on {rows[0]['validated']:,} tokens. A negative difference is better, "
    legend += "and the differences' intervals hold together at 95%."
    return "\n\n".join(filter(None, [*parts, "\n".join(notes), legend]))


def _plot(sides: dict[str, list[_Row]], path: Path) -> str:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return "For plots, run `pip install matplotlib` and then the same command."
    base = sides["base"]
    judged = [row for rows in sides.values() for row in rows if row.get("difference") is not None]
    titles = ["Difference from the base"] * bool(judged) + ["Sweep"] * bool(base[0]["sweep"])
    titles += ["Scaling"] * (len(base) > 1)
    if not titles:
        return ""
    figure = Figure(figsize=(5.5 * len(titles), max(3.2, 0.3 * len(judged))), layout="constrained")
    panels = {title: figure.add_subplot(1, len(titles), at, title=title) for at, title in enumerate(titles, 1)}
    for number, (name, rows) in enumerate(sides.items()):
        color = f"C{number % 10}"
        for row in rows:
            label = f"{name} {row['size']}"
            if row in judged:
                axes, gaps = panels["Difference from the base"], np.subtract(row["bpb"], base[rows.index(row)]["bpb"])
                axes.plot(gaps, [label] * len(gaps), "|", color=color)
                half = row["interval"] and row["interval"][1] - row["difference"]
                axes.errorbar(row["difference"], label, xerr=half, fmt="o", color=color)
                axes.axvline(0, color="black", lw=0.8)
                axes.set(xlabel="bits per byte: each seed, the mean and its interval", ylim=(len(judged) - 0.5, -0.5))
            if row["sweep"]:
                panels["Sweep"].plot([*row["sweep"]], [*row["sweep"].values()], "o-", color=color, label=label)
                panels["Sweep"].set(xlabel=" ".join(row["setting"].split()[::2]), ylabel="bits per byte")
        for budget in dict.fromkeys(row["budget"] for row in rows if len(rows) > 1):
            key, label = ("params", f"{name}, {budget:g} FLOPs") if budget else ("flops", name)
            points = [(row[key], np.mean(row["bpb"])) for row in rows if row["budget"] == budget]
            panels["Scaling"].plot(*zip(*points, strict=True), "o-", color=None if budget else color, label=label)
            panels["Scaling"].set(xscale="log", xlabel="parameters" if budget else "FLOPs", ylabel="bits per byte")
    for axes in panels.values():
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=100)
    return f"![{', '.join(titles)}]({path.name})"


def _report(args: argparse.Namespace, rows: list[_Row]) -> None:
    sides = {row["side"]: [other for other in rows if other["side"] == row["side"]] for row in rows}
    _judge(args, sides)
    claims = len(sides) * len(args.flops)
    fits = {name: _best_sizes(rows, claims) for name, rows in sides.items() if args.flops and args.depths}
    text = _describe(rows, fits, args.seeds)
    print(text)
    variants = {name: rows[-1] | {"sizes": rows} for name, rows in sides.items()}  # the largest size speaks for a side
    results = {"seeds": args.seeds, "base": variants.pop("base"), "variants": variants, "iso_flops": fits}
    common.write_json(args.out / "results.json", json.loads(json.dumps(results), parse_constant=lambda nan: None))
    page = f"# Comparison\n\n```sh\n{args.command}\n```\n\n{text}\n\n{_plot(sides, args.out / 'report.png')}\n"
    with common.write_atomically(args.out / "report.md") as file:
        file.write(page.encode(errors="replace"))
    log(f"report.md and results.json are in {args.out}")


# ---- The command


def _named(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"(\w[\w.+-]{0,99})=(.+)", text, re.S)):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, with letters, digits and . + - _ in the name: {text!r}")
    return found[1], found[2]


def _parse_args(argv: Sequence[str]) -> argparse.Namespace:
    parser, count = common.Parser(__doc__), common.at_least(1)
    parser.flag("--data", Path, None, "a tokens folder from tok.py", required=True)
    parser.flag("--out", Path, None, "the folder to write, or to carry on in", required=True)
    parser.flag("--base", str, None, "the side that the others add to, and are compared with", required=True)
    parser.flag("--variant", _named, [], "a side to judge; repeat it for more", action="append", metavar="NAME=SIDE")
    parser.flag("--seeds", count, 4, "runs of each side; a verdict takes at least 2")
    parser.flag("--same", str, "tokens", "what every side gets as much of as the base", choices=["tokens", "flops"])
    about = "give each side its best value of a flag; repeat it for a grid"
    parser.flag("--sweep", _named, [], about, action="append", metavar="FLAG=A,B,C")
    parser.flag("--depths", count, [], "compare at each depth, and find the compute multiplier", nargs="+")
    parser.flag("--flops", common.at_least(1, float), [], "train every depth for each of these budgets", nargs="+")
    parser.flag("--margin", common.at_least(0, float), verdicts.MARGIN, "the bits per byte that a verdict must clear")
    parser.switch("--dry-run", "check the sides and print the cost, but train nothing")
    args = parser.parse_args(argv)
    if not (args.variant or args.sweep or args.depths or args.flops):
        parser.error("there is nothing to compare; add --variant, --sweep, --depths or --flops")
    for names in (["base", *(name for name, _ in args.variant)], [name for name, _ in args.sweep]):
        if repeated := [name for name in names if names.count(name) > 1]:
            parser.error(f"the name {repeated[0]} is taken; use each once")
    args.sweep = [(name, [*dict.fromkeys(values.split(","))]) for name, values in args.sweep]
    args.depths, args.flops = sorted(set(args.depths)), sorted(set(args.flops))
    args.command = shlex.join(["python", "tools/compare.py", *argv])
    args.train, args.val = (common.Corpus(args.data, split) for split in ("train", "val"))
    args.fingerprint = [args.train.fingerprint, args.val.fingerprint]
    if not (args.out / "code").is_dir() and (found := [*args.out.glob("report.*"), *args.out.glob("results.json")]):
        raise UserError(f"{found[0]} is not from a comparison, and would be replaced; choose another --out")
    return args


def main(argv: Sequence[Any] | None = None) -> None:
    args = _parse_args([str(word) for word in (sys.argv[1:] if argv is None else argv)])
    with common.lock_folder(args.out):
        sides = _sides(args)
        log("checking every side's flags")
        sizes = itertools.product(args.flops or [None], _ladder(args, sides[0]))
        arms = [arm for budget, flags in sizes for arm in _arms(args, sides, flags, budget)]
        sweeps = [list(sweep) for _, sweep in itertools.groupby(arms, lambda arm: (arm.size, arm.side.name))]
        _train_all(args, sweeps)
        if not args.dry_run:
            _report(args, [_row(args, sweep) for sweep in sweeps])


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as Ctrl-C does
    common.run_script(main)
