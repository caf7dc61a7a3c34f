"""Write a run's report card, with its plots: `python core_eval.py --report RUN_DIR`."""

import json
import math
import os
from collections import defaultdict
from itertools import chain, pairwise
from pathlib import Path

from scipy.stats import binomtest

import common
from common import UserError, log, read_json
from core_eval import CORE_TASKS, Result, core_score, means, read_scores, remarks


def markdown_table(rows: list[dict]) -> str:
    """Aligned, so that it reads in a terminal too. Empty columns are left out."""
    columns = []
    for heading in dict.fromkeys(chain(*rows)):
        cells = [row.get(heading, "").replace("|", r"\|") for row in rows]
        if any(cells):
            width = max(map(len, [heading, *cells]))
            columns.append([cell.ljust(width) for cell in (heading, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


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


def _interval(result: Result, confidence: float = 0.95) -> tuple:
    """Wilson's, for an accuracy."""
    return binomtest(round(result["value"] * result["rows"]), result["rows"]).proportion_ci(confidence, "wilson")


def _score_card(columns: dict) -> list[str]:
    """Results by stage and task, beside GPT-2's published scores; and then what a reader should know of them."""
    lines: dict = defaultdict(lambda: dict.fromkeys(columns, ""))
    notes = []
    for stage, results in columns.items():
        for name, result in results.items():
            interval = "" if name == "bpb" else " ({:.3f} to {:.3f})".format(*_interval(result))
            lines[name][stage] = f"{result['value']:.4f}{interval}"
            notes += [f"- {stage}, {name}: {remark}" for remark in remarks(result)]
        for key, accuracies in means(results):
            rows = sum(results[name]["rows"] for name in accuracies)
            label = "ChatCORE" if "chat" in key else "CORE"
            if "partial" in key or (key == "core" and rows != _CORE_ROWS):
                label += f" (partial, or not the published one: {len(accuracies)} task(s), {rows:,} rows)"
            lines[label][stage] = f"{core_score(accuracies):.4f}"
    for name, small, large in zip([*CORE_TASKS, "CORE"], _GPT2, _GPT2_XL, strict=True):
        if name in lines:
            lines[name] |= {"GPT-2": f"{small:.4f}", "GPT-2 XL": f"{large:.4f}"}

    # Each score that fell by more than its noise, given how many are compared.
    for (earlier, before), (later, after) in pairwise(columns.items()):
        names = sorted(before.keys() & after.keys() - {"bpb"})
        for name in names:
            was = before[name]
            now = after[name]
            level = 1 - 0.05 / len(names)
            # Newcombe's interval for a difference.
            noise = math.hypot(was["value"] - _interval(was, level)[0], _interval(now, level)[1] - now["value"])
            if was["rows"] == now["rows"] and was["value"] - now["value"] > noise:
                scores = f"from {was['value']:.3f} after {earlier} to {now['value']:.3f} after {later}"
                fall = f"{name} fell {scores}, by more than its noise of {noise:.3f}"
                notes.append(f"- **{fall}**")
                log(f"warning: {fall}")
    return [markdown_table([{"Task": name} | cells for name, cells in lines.items()]), "\n".join(notes)]


# ---- Training

_PLOTTED = "loss val_bpb reward keep_bpb pass@1".split()
_HELD_OUT = {"Validation bpb": "val_bpb", "pass@1 before": "initial_pass@1", "pass@1 after": "pass@1"}


class _Stage:
    """What a stage's folder holds so far."""

    config = fingerprint = parent = None  # of the model that it hands on, and the fingerprint that it began from

    def __init__(self, folder: Path):
        self.name = folder.name
        self.metrics: dict = defaultdict(dict)  # by name and step
        path = folder / "metrics.jsonl"
        if path.exists():
            for line in map(json.loads, path.read_text().split("\n")[:-1]):  # the last may be half written
                for key, value in line.items():
                    self.metrics[key][line["step"]] = value
        path = folder / "summary.json"
        self.summary = read_json(path) if path.exists() else {}
        scores = read_scores(folder / "eval.json")
        try:
            model = common.load_checkpoint(folder, arrays=False)
            self.config = model.config
            self.fingerprint = model.fingerprint
            self.parent = model.run.get("recipe", {}).get("the parent checkpoint")
            self.results = scores.get(self.fingerprint, {})
        except UserError:
            # If it finished, its weights were cleared away. If not, any scores are those of a run that it replaces.
            self.results = scores.popitem()[1] if scores and self.summary else {}

    def step_of(self, key: str) -> int:
        """The last step that logged a metric, up to that of the model that the stage hands on; 0 if none did."""
        return max((step for step in self.metrics[key] if step <= self.summary.get("model_step", step)), default=0)

    def row(self) -> dict:
        row = {"Stage": self.name, "Steps": f"{len(self.metrics['step']):,} (unfinished)"}
        for heading, key in _HELD_OUT.items():
            if step := self.step_of(key):
                row[heading] = f"{self.metrics[key][step]:.4f}"
        if summary := self.summary:
            row |= {
                "Steps": f"{summary['steps']:,}",
                "Step handed on": f"{summary.get('model_step', summary['steps']):,}",
                "Tokens": f"{summary['tokens']:,}",
                "Training time": f"{summary['seconds'] / 60:,.1f} min",
                "Tokens/s": f"{summary['tokens'] / summary['seconds']:,.0f}",
                "Hardware": f"{summary['devices']}, JAX {summary['jax']}",
            }
        return row


def _plots(run: Path, stages: list[_Stage]) -> str:
    """A panel for each stage and metric, since the stages' data and step counts differ."""
    panels = {f"{one.name}: {key}": one.metrics[key] for key in _PLOTTED for one in stages if one.metrics[key]}
    panels.pop("rl: loss", None)  # it is weighted by advantages, so it says nothing about progress
    if not panels:
        return "No step has been logged yet."
    os.environ.pop("MPLBACKEND", None)  # a notebook's, which may not be installed here
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return f"For plots, run `pip install matplotlib` and then `python core_eval.py --report {run}`."
    rows = math.ceil(len(panels) / 3)
    figure = Figure(figsize=(11, 2.8 * rows), layout="constrained")
    for place, (title, series) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 3, place, title=title, xlabel="step")
        axes.plot(list(series), list(series.values()), ".-", markersize=3)
    figure.savefig(run / "report.png")
    return "![Loss, bits per byte and reward by step](report.png)"


# ---- The card


def main(argv: common.Words) -> None:
    parser = common.Parser(__doc__)
    parser.flag("--report", Path, None, "the run's folder, which gets report.md")
    run = parser.parse_args(argv).report
    stages: list = []
    facts = []
    manifest = run / "tokens/tokens.json"
    if manifest.exists():
        made = read_json(manifest)
        facts.append(
            f"- Tokenizer: {made['vocab_size']:,} tokens, {made['bytes_per_token']:.2f} bytes per token, "
            f"{made['seconds']:,.0f} s in tok.py"
        )
    for stage in (_Stage(run / name) for name in "base mid sft rl".split() if (run / name).is_dir()):
        # A finished stage whose weights were cleared away is taken to be the parent.
        fits = (stage.parent in (None, one.fingerprint) or (one.summary and not one.fingerprint) for one in stages)
        if not stages or any(fits):
            stages.append(stage)
        else:
            facts.append(f"- **Left out, as not trained from the models here: {stage.name}**")
    if not (stages or (run / "tokens").is_dir()):
        raise UserError(f"{run} holds no run; give the folder that holds tokens/ and base/, such as runs/demo")
    for config in dict.fromkeys(stage.config for stage in stages if stage.config):
        facts.append(
            f"- Model: {common.count_params(config):,} parameters; depth {config.depth}, width {config.width}, "
            f"{config.heads} heads, context {config.context:,}, windows {config.window_pattern}"
        )

    parts = [
        "# Report card",
        "\n".join(facts),
        "## Training",
        markdown_table([stage.row() for stage in stages]),
        _plots(run, stages),
        "## Scores, with 95% intervals",
        *_score_card({one.name: one.results for one in stages if one.results}),
    ]
    if all(stage.results.keys().isdisjoint(CORE_TASKS) for stage in stages):
        parts.append(
            "CORE was not run. This downloads its tasks, runs them and adds them here:\n\n"
            f"    python core_eval.py --from {run}/base --tasks core --json {run}/base/eval.json\n"
            f"    python core_eval.py --report {run}"
        )
    for stage in stages:
        if warning := stage.summary.get("warning"):
            parts.append(f"**In {stage.name}, {warning}.**")
        if step := stage.step_of("samples"):  # indented, and on one line each, so that no text is read as Markdown
            parts.append(f"## Samples from {stage.name}, step {step:,}")
            parts += [f"    {sample!r}" for sample in stage.metrics["samples"][step]]
    (run / "report.md").write_text("\n\n".join(filter(None, parts)) + "\n", "utf-8")
    log(f"the report card is {run / 'report.md'}")
