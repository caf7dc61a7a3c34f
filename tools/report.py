"""Write a run's report card, with its plots. `python core_eval.py --report RUN_DIR` loads this file."""

import itertools
import json
import math
import os
import platform
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import common

_Result = Any  # core_eval.py's, with a task's `value` and its `rows`
_Columns = dict[str, dict[str, _Result]]  # by stage and task


class Scores(NamedTuple):
    """core_eval.py's functions that read and show scores. Importing them would make a cycle."""

    read_stored: Callable
    results: Callable
    means: Callable
    score_table: Callable
    markdown_table: Callable


# ---- Scores


def _interval(result: _Result, z: float = 1.96) -> tuple[float, float]:
    """Wilson's, for an accuracy: 95% by default."""
    share, pull = result.value, z * z / result.rows
    middle, reach = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull * pull / 4)
    return max(0, (middle - reach) / (1 + pull)), min(1, (middle + reach) / (1 + pull))


def _falls(columns: _Columns) -> dict[tuple[str, str], str]:
    """By column and task: the scores that fell by more than their noise, allowing for how many are compared."""
    falls = {}
    for (earlier, before), (later, after) in itertools.pairwise(columns.items()):
        names = [name for name in after if name != "bpb" and name in before and before[name].rows == after[name].rows]
        for name in names:
            was, now, z = before[name], after[name], statistics.NormalDist().inv_cdf(1 - 0.025 / len(names))
            noise = math.hypot(was.value - _interval(was, z)[0], _interval(now, z)[1] - now.value)  # Newcombe's
            if was.value - now.value > noise:
                change = f"from {was.value:.3f} after {earlier} to {now.value:.3f} after {later}"
                falls[later, name] = f"{name} fell {change}, by more than its noise of {noise:.3f}"
    return falls


def _score_card(columns: _Columns, scores: Scores) -> str:
    """The table of scores, with their intervals and their falls."""
    notes = {}
    for column, results in columns.items():
        for name in results.keys() - {"bpb"}:
            notes[column, name] = " ({:.3f} to {:.3f})".format(*_interval(results[name]))
        for mean in scores.means(results):
            widths = [np.ptp(_interval(results[name])) / (1 - guess) for name, guess in mean.baselines.items()]
            notes[column, mean.label] = f" (± {math.hypot(*widths) / 2 / len(widths):.3f})"
    remarks = ""
    for place, fall in _falls(columns).items():
        notes[place] += " **fell**"
        remarks += f"\n\n**{fall}**"
        common.log(f"warning: {fall}")
    return scores.score_table(columns, notes) + remarks


# ---- Training

_STAGE_COLORS = {"base": "#0072b2", "mid": "#e69f00", "sft": "#009e73", "rl": "#cc79a7"}  # in the order of training


class _Stage(NamedTuple):
    """What a stage's folder holds so far."""

    lines: list[dict[str, Any]]
    summary: dict[str, Any]  # empty until it has finished
    results: dict[str, _Result]
    config: common.Config | None  # of its newest checkpoint
    fingerprint: str | None  # likewise
    parent: str | None  # the fingerprint of the checkpoint that it began from

    def series(self, key: str) -> dict[int, Any]:
        """A metric by step. Step 0 is before training."""
        initial = self.lines[0].get(f"initial_{key}") if self.lines else None
        logged = {line["step"]: line[key] for line in self.lines if key in line}
        return logged if initial is None else {0: initial} | logged

    @property
    def pass_keys(self) -> list[str]:
        return list(
            dict.fromkeys(key.removeprefix("initial_") for line in self.lines for key in line if "pass@" in key)
        )


def _read_stage(folder: Path, scores: Scores) -> _Stage:
    metrics, summary = folder / "metrics.jsonl", folder / "summary.json"
    whole_lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []  # the last may be half written
    try:
        checkpoint = common.load_checkpoint(folder)
        fingerprint, config = checkpoint.fingerprint, checkpoint.config
        parent = checkpoint.run.get("recipe", {}).get("the parent checkpoint")
    except common.UserError:  # none has been saved yet, or the weights have been cleared away
        fingerprint, config, parent = None, None, None
    # With neither a checkpoint nor a summary, any scores are those of a run that was overwritten.
    stored = scores.read_stored(folder / "eval.json", fingerprint) if fingerprint or summary.exists() else {}
    finished = common.read_json(summary) if summary.exists() else {}
    return _Stage([*map(json.loads, whole_lines)], finished, scores.results(stored), config, fingerprint, parent)


def _lineage(stages: dict[str, _Stage]) -> dict[str, _Stage]:
    """The stages that were trained from one before them. Where weights were cleared away, they are taken to be."""
    kept: dict[str, _Stage] = {}
    for name, stage in stages.items():
        is_cleared = any(earlier.summary and not earlier.fingerprint for earlier in kept.values())
        if not kept or not stage.parent or is_cleared or stage.parent in (one.fingerprint for one in kept.values()):
            kept[name] = stage
    return kept


def _plots(run: Path, stages: dict[str, _Stage]) -> str:
    """A panel for each stage and metric, since the stages' data and step counts differ."""
    panels = []
    titles = {"loss": "training loss", "val_bpb": "validation bits per byte", "reward": "mean reward"}
    for key, title in (titles | {"keep_bpb": "bits per byte on what it keeps"}).items():
        # RL's loss is weighted by advantages, so it says nothing about progress.
        panels += [
            (name, title, [key]) for name in stages if stages[name].series(key) and (name, key) != ("rl", "loss")
        ]
    panels += [(name, "held-out pass@k", stage.pass_keys) for name, stage in stages.items() if stage.pass_keys]
    if not panels:
        return "No step has been logged yet."
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return f"For plots, run `pip install matplotlib` and then `python core_eval.py --report {run}`."
    rows = math.ceil(len(panels) / 3)
    figure = Figure(figsize=(11, 2.8 * rows), layout="constrained")
    for place, (name, title, keys) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, 3, place, title=f"{name}: {title}", xlabel="step")
        for key in keys:
            steps, values = zip(*stages[name].series(key).items(), strict=True)
            color = _STAGE_COLORS[name] if len(keys) == 1 else None
            axes.plot(steps, values, "o-" if len(steps) < 30 else "-", color=color, label=key, lw=1.2, markersize=4)
        if keys[0].startswith("pass@"):
            axes.legend(frameon=False, fontsize="small")
        axes.locator_params(axis="x", integer=True, nbins=6, min_n_ticks=1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.savefig(run / "report.png", dpi=110)
    return "![Loss, bits per byte and reward by step](report.png)"


def _as_text_block(text: str) -> str:
    """Markdown that shows any text as it is: no run of backticks in it can close the fence."""
    text = "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
    fence = "```" + "`" * max(map(len, re.findall("`+", text)), default=0)
    return f"{fence}text\n{text}\n{fence}"


def _training_row(name: str, stage: _Stage) -> dict[str, str]:
    summary, speeds, bpb = stage.summary, stage.series("tokens_per_s"), stage.series("val_bpb")
    unfinished = f"{len(stage.lines):,} (unfinished)" if stage.lines or not stage.config else ""
    return {
        "Stage": name,
        "Steps": f"{summary['steps']:,}" if summary else unfinished,
        "Tokens": f"{summary['tokens']:,}" if summary else "",
        "Training time": f"{summary['seconds'] / 60:,.1f} min" if summary else "",
        "Tokens/s (median)": f"{statistics.median(speeds.values()):,.0f}" if speeds else "",
        "Validation bpb": f"{bpb[max(bpb)]:.4f}" if bpb else "",
        "Hardware": summary.get("devices", ""),
        "JAX": summary.get("jax", ""),
    }


def _before_and_after(key: str, series: dict[int, float]) -> dict[str, str]:
    before = f"{series[0]:.4f}" if 0 in series else ""
    after = f"{series[max(series)]:.4f}" if max(series) else ""
    return {"Held out": key, "Before": before, "After": after}


def write(run: Path, scores: Scores) -> None:
    found = {name: _read_stage(run / name, scores) for name in _STAGE_COLORS if (run / name).is_dir()}
    stages = _lineage(found)
    manifest = run / "tokens" / "tokens.json"
    if not stages and not manifest.parent.is_dir():
        raise common.UserError(f"{run} holds no run; give the folder that holds tokens/ and base/, such as runs/demo")
    machine = f"{platform.system()} {platform.machine()} with {os.cpu_count()} cores"
    facts = [f"- Report written on {machine}, Python {platform.python_version()}, JAX {jax.__version__}"]
    if manifest.exists():
        line = "- Tokenizer: {vocab_size:,} tokens, {bytes_per_token:.2f} bytes per token, {seconds:,.0f} s in tok.py"
        facts.append(line.format_map(common.read_json(manifest)))
    for config in dict.fromkeys(stage.config for stage in stages.values() if stage.config):
        shape = f"depth {config.depth}, width {config.width}, {config.heads} heads, context {config.context:,}"
        facts.append(f"- Model: {common.count_params(config):,} parameters; {shape}, windows {config.window_pattern}")
    if strangers := [name for name in found if name not in stages]:
        facts.append(f"- **Left out, as not trained from the models here: {', '.join(strangers)}**")
        common.log(f"note: the report leaves out {', '.join(strangers)}, as not trained from the models in {run}")
    parts = ["# Report card", "\n".join(facts), "## Training"]
    training = [_training_row(name, stage) for name, stage in stages.items()]
    parts += [scores.markdown_table(training), _plots(run, stages)] if stages else ["Training has not begun."]
    warnings = {name: stage.summary["warning"] for name, stage in stages.items() if "warning" in stage.summary}
    parts += [f"**In {name}, {warning}.**" for name, warning in warnings.items()]

    for name, stage in stages.items():
        if rates := [_before_and_after(key, stage.series(key)) for key in stage.pass_keys]:
            parts += [f"## Before and after {name}", scores.markdown_table(rates)]

    scored = {name: stage.results for name, stage in stages.items() if stage.results}
    parts.append("## Scores")
    if scored:
        parts += ["With 95% intervals.", _score_card(scored, scores)]
    if not any(mean.key.startswith("core") for results in scored.values() for mean in scores.means(results)):
        command = f"python core_eval.py --from {run / 'base'} --tasks core --json {run / 'base' / 'eval.json'}"
        parts.append("CORE was not run. This downloads its tasks, runs them and adds them here:")
        parts.append(_as_text_block(f"{command}\npython core_eval.py --report {run}"))

    for name, stage in stages.items():
        if samples := stage.series("samples"):
            parts += [f"## Samples from {name}, step {max(samples):,}", *map(_as_text_block, samples[max(samples)])]
    with common.write_atomically(run / "report.md") as file:
        file.write("\n\n".join(parts).encode() + b"\n")
    common.log(f"the report card is {run / 'report.md'}")
