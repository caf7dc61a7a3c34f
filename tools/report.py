"""Write a run's report card, with its plots: `python core_eval.py --report RUN_DIR`."""

import json
import math
import os
import re
from collections import defaultdict
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

import common
from common import UserError, log, read_json
from core_eval import BASELINES, CORE_TASKS, Result, core_score, means, read_scores, remarks

_MEANINGS = """\
Bits per byte: how many bits the model needs for a byte of text, or in a chat stage of a reply. Lower is better
pass@k: the chance that one of k sampled replies is right. So pass@1 is not the score of the likeliest replies
bpb: bits per byte, on the text that tok.py held out
CORE: the mean of 22 tasks for a base model, on a scale from 0 for guessing to 1
ChatCORE: the same, of five tasks for a chat model
heldout: the turns of your conversations that were held out; a reply must match yours
arithmetic: sums, in many wordings, for the calculator
stories: word problems of one step
long-stories: word problems of two steps
spelling: spell a word, letter by letter
counting: count one letter in a word, with the calculator
identity: say who it is and what it can do, word for word
small-talk: answer the last of several turns
arc-easy: school science questions, answered by a letter
arc-challenge: harder ones
mmlu: exam questions in 57 subjects, answered by a letter
gsm8k: school word problems of several steps
humaneval: write a Python function that passes its tests
hellaswag_zeroshot: choose how an everyday scene goes on
hellaswag: the same, after ten examples
jeopardy: answer quiz clues
bigbench_qa_wikidata: complete facts from Wikidata
arc_easy: choose the answer to a school science question
arc_challenge: the same, for harder ones
copa: choose the likelier cause or effect
commonsense_qa: choose an answer by common sense
piqa: choose the way that works, in a physical task
openbook_qa: apply a fact of elementary science
lambada_openai: predict a passage's last word
winograd: say what a pronoun refers to
winogrande: the same, in harder sentences
bigbench_dyck_languages: close nested brackets
agi_eval_lsat_ar: logic puzzles from a law-school exam
bigbench_cs_algorithms: check brackets, and find common subsequences
bigbench_operators: apply an operator that was just defined
bigbench_repeat_copy_logic: repeat words as instructed
squad: answer from a passage
coqa: answer from a passage, in a conversation
boolq: answer yes or no, from a passage
bigbench_language_identification: name a sentence's language"""


def markdown_table(rows: list[dict]) -> str:
    """Aligned, so that it reads in a terminal too. Empty columns are left out."""
    columns = []
    for heading in dict.fromkeys(chain(*rows)):
        cells = [row.get(heading, "").replace("|", r"\|") for row in rows]
        if any(cells):
            width = max(map(len, [heading, *cells]))
            columns.append([cell.ljust(width) for cell in (heading, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def new_figure(**options: Any) -> Any:
    """None without matplotlib."""
    os.environ.pop("MPLBACKEND", None)  # a notebook's, which may not be installed here
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return None
    return Figure(layout="constrained", **options)


def _code(text: str) -> str:
    """On one line, and so that none of it is read as Markdown."""
    return "`{}`".format(repr(text)[1:-1].replace("`", "'") or "(nothing)")


# ---- Scores

_CORE_ROWS = 91_037  # in the published bundle
_LEAST_FALL = 0.05  # that is worth a warning
# The published scores of GPT-2 at 124M and 1.6B parameters: each of `CORE_TASKS` in turn, and then CORE.
_GPT2 = """0.3085 0.0019 0.2827 0.4125 0.2218 0.6000 0.2244 0.6230 0.2780 0.3229 0.3079 0.5788 0.4862 0.1550 0.2261
0.4197 0.0857 0.0312 0.0583 0.1337 0.5523 0.2566 0.1139""".split()
_GPT2_XL = """0.5020 0.0920 0.5310 0.5950 0.2990 0.6700 0.2270 0.7250 0.3460 0.5230 0.5120 0.7143 0.5690 0.2470 0.2739
0.4170 0.1571 0.0938 0.3090 0.2800 0.6190 0.2500 0.2565""".split()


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
            if BASELINES.get(name):
                lines[name]["Chance"] = f"{BASELINES[name]}"
        for key, accuracies in means(results):
            rows = sum(results[name]["rows"] for name in accuracies)
            label = "ChatCORE" if "chat" in key else "CORE"
            if "partial" in key or (key == "core" and rows != _CORE_ROWS):
                label += f" (partial, or not the published one: {len(accuracies)} task(s), {rows:,} rows)"
            lines[label][stage] = f"{core_score(accuracies):.4f}"
    for name, small, large in zip([*CORE_TASKS, "CORE"], _GPT2, _GPT2_XL, strict=True):
        if name in lines:
            lines[name] |= {"GPT-2": small, "GPT-2 XL": large}

    # Each score that fell by more than its noise, given how many are compared.
    for (earlier, before), (later, after) in pairwise(columns.items()):
        names = sorted(before.keys() & after.keys() - {"bpb"})
        for name in names:
            was, now, level = before[name], after[name], 1 - 0.05 / len(names)
            # Newcombe's interval for a difference.
            noise = math.hypot(was["value"] - _interval(was, level)[0], _interval(now, level)[1] - now["value"])
            if was["rows"] == now["rows"] and was["value"] - now["value"] > max(noise, _LEAST_FALL):
                scores = f"from {was['value']:.3f} after {earlier} to {now['value']:.3f} after {later}"
                fall = f"{name} fell {scores}, by more than its noise of {noise:.3f}"
                notes.append(f"- **{fall}**")
                log(f"warning: {fall}")
    shown = {"Bits per byte", "pass@k", *(name.split()[0] for name in lines)}
    meanings = [f"- {line}." for line in _MEANINGS.splitlines() if line.split(":")[0] in shown]
    table = markdown_table([{"Task": name} | cells for name, cells in lines.items()])
    return [table, "\n".join(notes), "## What the figures mean", "\n".join(meanings)]


# ---- Training


class _Stage:
    """What a stage's folder holds so far."""

    config: Any = None  # these are of the model that it hands on
    fingerprint = None

    def __init__(self, folder: Path):
        self.name = folder.name
        self.metrics: dict = defaultdict(dict)  # by name and step
        path = folder / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []  # the last may be half written
        for line in map(json.loads, lines):
            for key, value in line.items():
                self.metrics[key.removeprefix("initial_")][0 if "initial_" in key else line["step"]] = value
        path = folder / "summary.json"
        self.run = self.summary = read_json(path) if path.exists() else {}
        scores = read_scores(folder / "eval.json")
        try:
            model = common.load_checkpoint(folder, arrays=False)
            self.config, self.fingerprint, self.run = model.config, model.fingerprint, model.run
            self.results = scores.get(self.fingerprint, {})
        except UserError:
            # If it finished, its weights were cleared away. If not, any scores are those of a run that it replaces.
            self.results = scores.popitem()[1] if scores and self.summary else {}

    def latest(self, key: str) -> Any:
        """A metric's last value, up to the step of the model that the stage hands on."""
        steps = [step for step in self.metrics[key] if 0 < step <= self.summary.get("model_step", step)]
        return self.metrics[key].get(max(steps, default=None))

    def progress(self) -> list[dict]:
        """Each figure that it validates by, before and after, and what that was measured on."""
        flags = defaultdict(list, self.run.get("flags", {}))
        sources = ", ".join(Path(name).name for name in flags["val_data"] or flags["data"])
        sampled = f"up to {flags['eval_examples']} questions, sampled at temperature {flags['temperature']}"
        figures = {
            "val_bpb": ("Bits per byte", "Held-out text" if self.name == "base" else f"Held-out replies of {sources}"),
            "pass@1": ("pass@1", f"Held-out {sources}: {sampled}"),
            "keep_bpb": ("Bits per byte", "Held-out replies of what is replayed, so that it is not forgotten"),
        }
        rows = []
        for key, (figure, data) in figures.items():
            if (after := self.latest(key)) is not None:
                before = f"{self.metrics[key][0]:.4f}" if 0 in self.metrics[key] else ""
                row = {"Stage": self.name, "Figure": figure, "Before": before, "After": f"{after:.4f}"}
                rows.append(row | {"Measured on": data})
        return rows

    def cost(self) -> dict:
        if not (summary := self.summary):
            return {"Stage": self.name, "Steps": f"{len(self.metrics['step']):,} (unfinished)"}
        return {
            "Stage": self.name,
            "Steps": f"{summary['steps']:,}",
            "Step handed on": f"{summary.get('model_step', summary['steps']):,}",
            "Tokens": f"{summary['tokens']:,}",
            "Training time": f"{summary['seconds'] / 60:,.1f} min",
            "Tokens/s": f"{summary['tokens'] / summary['seconds']:,.0f}",
            "Hardware": f"{summary['devices']}, JAX {summary['jax']}",
        }


def _replies(stages: list[_Stage]) -> str:
    rows = []
    for at, (question, right) in enumerate(common.load_tool("preview", "--report").QUESTIONS.items()):
        row = {"Question": question, "Right": right}
        for stage in stages:
            for reply in (stage.latest("replies") or [])[at : at + 1]:
                row[stage.name] = "**wrong:** " * (not re.search(rf"\b{right}\b", reply)) + _code(reply[:60])
        rows.append(row)
    return markdown_table(rows) if len(row) > 2 else "No stage has answered yet."


_AXES = {
    "loss": "training loss, nats a token",
    "val_bpb": "held-out bits per byte",
    "reward": "mean reward, on all training questions",
    "pass@1": "held-out pass@1",
    "lr_multiplier": "learning rate, x the set rates",
}


def _plots(run: Path, stages: list[_Stage]) -> str:
    """A row for each stage, since their data and lengths differ."""
    if not (stages := [stage for stage in stages if stage.metrics["step"]]):
        return "No step has been logged yet."
    if not (figure := new_figure(figsize=(11, 2.4 * len(stages)))):
        return f"For plots, run `pip install matplotlib` and then `python core_eval.py --report {run}`."
    for stage, row in zip(stages, figure.subplots(len(stages), 3, squeeze=False), strict=True):
        # RL's loss is weighted by advantages, so it says nothing about progress.
        keys = ["reward", "pass@1"] if stage.metrics["reward"] else ["loss", "val_bpb"]
        for axes, key in zip(row, [*keys, "lr_multiplier"], strict=True):
            series, is_held_out = stage.metrics[key], key == keys[1]
            steps = [step - (not is_held_out) for step in series]  # a step's loss is of the model before its update
            axes.plot(steps, list(series.values()), "o-" if is_held_out else "-", linewidth=1, markersize=3)
            axes.set(title=f"{stage.name}: {_AXES[key]}", xlabel="step", xlim=(0, None))
            if key in ("loss", "val_bpb") and stage.name != "base":  # a chat stage's span decades
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")
            else:
                axes.set_ylim(min([0, *series.values()]))
            if key == "loss" and stage.config:
                axes.axhline(math.log(stage.config.vocab_size), color="grey", linestyle=":", label="chance")
                axes.legend(loc="lower left")
    figure.savefig(run / "report.png")
    return "![Each stage's loss or reward, held-out figure and learning rate, by step](report.png)"


# ---- The card


def _tokens(folder: Path) -> str:
    made, tokenizer = read_json(folder / "tokens.json"), common.load_tokenizer(folder)
    pieces = [tokenizer.decode([token]) for token in tokenizer.encode("The people of the world want 42 strawberries.")]
    return (
        f"- Tokenizer: {made['vocab_size']:,} tokens, {made['bytes_per_token']:.2f} bytes per token, learned in "
        f"{made['seconds']:,.0f} s. A word that was common in its text is one token, and any other several: "
        f"{' '.join(map(_code, pieces))}"
    )


def main(argv: common.Words) -> None:
    parser = common.Parser(__doc__)
    parser.flag("--report", Path, None, "the run's folder, which gets report.md")
    run = parser.parse_args(argv).report
    stages: list = []
    facts = [_tokens(path.parent) for path in run.glob("tokens/tokens.json")]
    for stage in (_Stage(run / name) for name in "base mid sft rl".split() if (run / name).is_dir()):
        # A finished stage whose weights were cleared away is taken to be the parent.
        parent = stage.run.get("recipe", {}).get("the parent checkpoint")
        fits = (parent in (None, one.fingerprint) or (one.summary and not one.fingerprint) for one in stages)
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
        "## The same questions after each stage",
        "`base` is the model after pretraining. Each reply is the likeliest one, without its calculator calls, and is "
        "marked if it lacks the right words. The demo teaches the first four kinds of question.",
        _replies(stages),
        "## What each stage changed",
        "Each row has data of its own, so compare a figure only with the one beside it.",
        markdown_table([row for stage in stages for row in stage.progress()]),
        *(f"**In {one.name}, {one.summary['warning']}.**" for one in stages if "warning" in one.summary),
        _plots(run, stages),
        "## Scores after each stage",
        "The share of held-out questions that the likeliest reply gets right, with its 95% interval.",
        *_score_card({one.name: one.results for one in stages if one.results}),
    ]
    if "base" in [stage.name for stage in stages if stage.results.keys().isdisjoint(CORE_TASKS)]:
        parts.append(
            "CORE was not run. It is the usual test of a base model. This downloads it, runs it and adds it here:\n\n"
            f"    python core_eval.py --from {run}/base --tasks core --json {run}/base/eval.json\n"
            f"    python core_eval.py --report {run}"
        )
    parts += ["## Cost", markdown_table([stage.cost() for stage in stages]), "## Samples"]
    parts.append("\n".join(f"- {one.name}: {_code(text)}" for one in stages for text in one.latest("samples") or []))
    (run / "report.md").write_text("\n\n".join(filter(None, parts)) + "\n", "utf-8")
    log(f"the report card is {run / 'report.md'}")
