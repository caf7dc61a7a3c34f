"""Write a run's report card, with its plots: `python core_eval.py --report RUN_DIR`."""

import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import common
from core_eval import BASELINES, CORE_TASKS, Result, core_score, means, read_scores, remarks

_Columns = dict[str, dict[str, Result]]  # by stage and task

# ---- Markdown


def markdown_table(rows: list[dict[str, str]]) -> str:
    """Aligned, so that it reads in a terminal too. Empty columns are left out."""
    columns = []
    for heading in dict.fromkeys(chain(*rows)):
        cells = [row.get(heading, "").replace("|", r"\|") for row in rows]
        if any(cells):
            width = max(map(len, [heading, *cells]))
            columns.append([cell.ljust(width) for cell in (heading, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _text_block(text: str) -> str:
    """Markdown that shows any text as it is: no run of backticks in it can close the fence."""
    text = "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
    fence = "```" + max(re.findall("`*", text))
    return f"{fence}text\n{text}\n{fence}"


# ---- Scores

_CORE_ROWS = 91_037  # in the published bundle
# The published scores of GPT-2 at 124M and 1.6B parameters: each of `CORE_TASKS` in turn, and then CORE.
_GPT2 = (
    0.3085, 0.0019, 0.2827, 0.4125, 0.2218, 0.6000, 0.2244, 0.6230, 0.2780, 0.3229, 0.3079,
    0.5788, 0.4862, 0.1550, 0.2261, 0.4197, 0.0857, 0.0312, 0.0583, 0.1337, 0.5523, 0.2566, 0.1139,
)  # fmt: skip
_GPT2_XL = (
    0.5020, 0.0920, 0.5310, 0.5950, 0.2990, 0.6700, 0.2270, 0.7250, 0.3460, 0.5230, 0.5120,
    0.7143, 0.5690, 0.2470, 0.2739, 0.4170, 0.1571, 0.0938, 0.3090, 0.2800, 0.6190, 0.2500, 0.2565,
)  # fmt: skip


def _interval(result: Result, confidence: float = 0.95) -> tuple[float, float]:
    """Wilson's, for an accuracy."""
    return binomtest(round(result["value"] * result["rows"]), result["rows"]).proportion_ci(confidence, "wilson")


def _falls(columns: _Columns) -> Iterator[tuple]:
    """The stage, task and story of each score that fell by more than its noise, given how many are compared."""
    for (earlier, before), (later, after) in pairwise(columns.items()):
        pairs = [(name, before[name], now) for name, now in after.items() if name in before and name != "bpb"]
        for name, was, now in pairs:
            level = 1 - 0.05 / len(pairs)
            # Newcombe's interval for a difference.
            noise = math.hypot(was["value"] - _interval(was, level)[0], _interval(now, level)[1] - now["value"])
            if was["rows"] == now["rows"] and was["value"] - now["value"] > noise:
                change = f"from {was['value']:.3f} after {earlier} to {now['value']:.3f} after {later}"
                yield later, name, f"{name} fell {change}, by more than its noise of {noise:.3f}"


def _mean(key: str, accuracies: dict[str, float], results: dict[str, Result]) -> tuple[str, str]:
    """The label and the cell of CORE or ChatCORE. Only the published measurement has the bare name."""
    rows = sum(results[name]["rows"] for name in accuracies)
    label = "CORE" if key.startswith("core") else "ChatCORE"
    if key.endswith("partial"):
        label += f" (partial: {len(accuracies)} task(s), {rows:,} rows)"
    elif key == "core" and rows != _CORE_ROWS:
        label += f" (on a bundle of {rows:,} rows, not the published one)"
    widths = [np.ptp(_interval(results[name])) / (1 - BASELINES[name]) for name in accuracies]
    return label, f"{core_score(accuracies):.4f} (± {math.hypot(*widths) / 2 / len(widths):.3f})"


def _score_card(columns: _Columns) -> list[str]:
    """Tasks down and stages across, beside GPT-2's published scores; and then what a reader should know of them."""
    lines: dict[str, dict] = defaultdict(lambda: dict.fromkeys(columns, ""))
    notes = []
    for stage, results in columns.items():
        for name, result in results.items():
            lines[name][stage] = f"{result['value']:.4f}"
            if name != "bpb":
                lines[name][stage] += " ({:.3f} to {:.3f})".format(*_interval(result))
            if said := remarks(result):
                notes.append(f"- {stage}, {name}: {'; '.join(said)}")
        for key, accuracies in means(results):
            label, cell = _mean(key, accuracies, results)
            lines[label][stage] = cell
    for name, small, large in zip([*CORE_TASKS, "CORE"], _GPT2, _GPT2_XL, strict=True):
        if name in lines:
            lines[name] |= {"GPT-2": f"{small:.4f}", "GPT-2 XL": f"{large:.4f}"}
    for stage, name, fall in _falls(columns):
        lines[name][stage] += " **fell**"
        notes.append(f"- **{fall}**")
        common.log(f"warning: {fall}")
    table = markdown_table([{"Task": name} | cells for name, cells in lines.items()])
    return [table and "With 95% intervals.", table, "\n".join(notes)]


# ---- Training

_PLOTTED = {
    "loss": "training loss",
    "val_bpb": "validation bits per byte",
    "reward": "mean reward",
    "keep_bpb": "bits per byte on what it keeps",
    "pass": "held-out pass@k",
}


class _Stage(NamedTuple):
    """What a stage's folder holds so far."""

    metrics: dict[str, dict]  # by name and step. Step 0 is before training
    summary: dict  # empty until it has finished
    results: dict[str, Result]
    config: common.Config | None  # of the model that it hands on
    fingerprint: str | None  # likewise
    parent: str | None  # the fingerprint of the checkpoint that it began from

    def step_of(self, key: str) -> int:
        """The last step that logged a metric, up to that of the model that the stage hands on; -1 if none did."""
        return max((step for step in self.metrics[key] if 0 < step <= self.summary.get("model_step", step)), default=-1)

    def shown(self, key: str, step: int) -> str:
        return f"{self.metrics[key][step]:.4f}" if step in self.metrics[key] else ""

    def keys(self, kind: str) -> list[str]:
        """The logged metrics of one kind: "loss" is alone, and "pass" has pass@1, pass@2..."""
        return [key for key, series in self.metrics.items() if series and key.split("@")[0] == kind]


def _read_stage(folder: Path) -> _Stage:
    metrics: dict[str, dict] = defaultdict(dict)
    if (path := folder / "metrics.jsonl").exists():
        for line in map(json.loads, path.read_text().split("\n")[:-1]):  # the last may be half written
            for key, value in line.items():
                metrics[key.removeprefix("initial_")][0 if key.startswith("initial_") else line["step"]] = value
    summary = common.read_json(path) if (path := folder / "summary.json").exists() else {}
    scores = read_scores(folder / "eval.json")
    try:
        model = common.load_checkpoint(folder)
    except common.UserError:
        # If it finished, its weights were cleared away. If not, any scores are those of a run that it replaces.
        return _Stage(metrics, summary, scores.popitem()[1] if scores and summary else {}, None, None, None)
    parent = model.run.get("recipe", {}).get("the parent checkpoint")
    return _Stage(metrics, summary, scores.get(model.fingerprint, {}), model.config, model.fingerprint, parent)


def _lineage(stages: dict[str, _Stage]) -> dict[str, _Stage]:
    """The stages that were trained from one before them. Where weights were cleared away, they are taken to be."""
    kept: dict[str, _Stage] = {}
    for name, stage in stages.items():
        follows = (one.fingerprint == stage.parent or (one.summary and not one.fingerprint) for one in kept.values())
        if not kept or not stage.parent or any(follows):
            kept[name] = stage
    return kept


def _training_row(name: str, stage: _Stage) -> dict[str, str]:
    summary, steps, speeds = stage.summary, stage.metrics["step"], stage.metrics["tokens_per_s"].values()
    row = {
        "Stage": name,
        "Steps": f"{len(steps):,} (unfinished)" if steps else "",
        "Validation bpb": stage.shown("val_bpb", stage.step_of("val_bpb")),
        "Tokens/s (median)": f"{median(speeds):,.0f}" if speeds else "",
    }
    if summary:
        row |= {
            "Steps": f"{summary['steps']:,}",
            "Step handed on": f"{summary.get('model_step', summary['steps']):,}",
            "Tokens": f"{summary['tokens']:,}",
            "Training time": f"{summary['seconds'] / 60:,.1f} min",
            "Hardware": summary["devices"],
            "JAX": summary["jax"],
        }
    return row


def _plots(run: Path, stages: dict[str, _Stage]) -> str:
    """A panel for each stage and metric, since the stages' data and step counts differ."""
    panels = [
        (f"{name}: {title}", stage, keys)
        for kind, title in _PLOTTED.items()
        for name, stage in stages.items()
        # RL's loss is weighted by advantages, so it says nothing about progress.
        if (keys := stage.keys(kind)) and (name, kind) != ("rl", "loss")
    ]
    if not panels:
        return "No step has been logged yet."
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return f"For plots, run `pip install matplotlib` and then `python core_eval.py --report {run}`."
    rows = math.ceil(len(panels) / 3)
    figure = Figure(figsize=(11, 2.8 * rows), layout="constrained")
    for place, (title, stage, keys) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, 3, place, title=title, xlabel="step")
        for key in keys:
            axes.plot(*np.transpose([*stage.metrics[key].items()]), ".-", markersize=3, label=key)
        axes.legend()
    figure.savefig(run / "report.png")
    return "![Loss, bits per byte and reward by step](report.png)"


# ---- The card


@common.stage
def main(argv: Sequence[str]) -> None:
    parser = common.Parser(__doc__)
    parser.flag("--report", Path, None, "the run's folder, which gets report.md")
    run = parser.parse_args(argv).report
    found = {name: _read_stage(run / name) for name in ("base", "mid", "sft", "rl") if (run / name).is_dir()}
    stages = _lineage(found)
    if not stages and not (run / "tokens").is_dir():
        raise common.UserError(f"{run} holds no run; give the folder that holds tokens/ and base/, such as runs/demo")

    facts = []
    if (manifest := run / "tokens/tokens.json").exists():
        line = "- Tokenizer: {vocab_size:,} tokens, {bytes_per_token:.2f} bytes per token, {seconds:,.0f} s in tok.py"
        facts.append(line.format_map(common.read_json(manifest)))
    for config in dict.fromkeys(stage.config for stage in stages.values() if stage.config):
        shape = f"depth {config.depth}, width {config.width}, {config.heads} heads, context {config.context:,}"
        facts.append(f"- Model: {common.count_params(config):,} parameters; {shape}, windows {config.window_pattern}")
    if strangers := ", ".join(name for name in found if name not in stages):
        facts.append(f"- **Left out, as not trained from the models here: {strangers}**")
        common.log(f"note: the report leaves out {strangers}, as not trained from the models in {run}")

    training = markdown_table([_training_row(*item) for item in stages.items()])
    parts = ["# Report card", "\n".join(facts), "## Training", training, _plots(run, stages)]
    parts += ["## Scores", *_score_card({name: stage.results for name, stage in stages.items() if stage.results})]
    if all(stage.results.keys().isdisjoint(CORE_TASKS) for stage in stages.values()):
        command = f"python core_eval.py --from {run / 'base'} --tasks core --json {run / 'base/eval.json'}"
        commands = _text_block(f"{command}\npython core_eval.py --report {run}")
        parts += ["CORE was not run. This downloads its tasks, runs them and adds them here:", commands]

    for name, stage in stages.items():
        if warning := stage.summary.get("warning"):
            parts.append(f"**In {name}, {warning}.**")
        if keys := stage.keys("pass"):
            rates = [
                {"Held out": key, "Before": stage.shown(key, 0), "After": stage.shown(key, stage.step_of(key))}
                for key in keys
            ]
            parts += [f"## Before and after {name}", markdown_table(rates)]
        if (step := stage.step_of("samples")) > 0:
            parts += [f"## Samples from {name}, step {step:,}", *map(_text_block, stage.metrics["samples"][step])]
    with common.write_atomically(run / "report.md") as file:
        file.write("\n\n".join(filter(None, parts)).encode() + b"\n")
    common.log(f"the report card is {run / 'report.md'}")
