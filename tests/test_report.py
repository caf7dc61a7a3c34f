"""tools/report.py: the report card."""

import csv
import json
import re
import shutil
import sys

import jax
import preview
import pytest
import report
import support

import common
import core_eval


@pytest.fixture
def run_dir(tiny_base, tiny_tokens, tmp_path):
    """A finished pretraining, and RL that was killed while it wrote a line."""
    shutil.copytree(tiny_tokens, tmp_path / "tokens")
    shutil.copytree(tiny_base, tmp_path / "base", ignore=shutil.ignore_patterns("eval.json"))
    (tmp_path / "rl").mkdir()
    line = {"loss": 0.0, "tokens_per_s": 10.0, "reward": 0.5}
    lines = [line | {"step": 1, "initial_pass@1": 0.125}, line | {"step": 2, "pass@1": 0.75}]
    lines[1]["samples"] = ["```\n# Title <script>\x1b[2J\n````"]
    with support.write_jsonl(tmp_path / "rl/metrics.jsonl", lines).open("a") as file:
        file.write('{"step": 3, "lo')
    return tmp_path


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


def card(run_dir):
    core_eval.main(["--report", run_dir])
    return re.sub(" +", " ", (run_dir / "report.md").read_text())


def result(value, rows=500):
    return {"value": value, "rows": rows, "total": rows, "standard": True}


def store_scores(folder, results, checkpoint=None):
    core_eval._write_scores(folder / "eval.json", common.load_checkpoint(checkpoint or folder).fingerprint, results)


def save_model(folder, seed, step, **run):
    checkpoint = support.random_checkpoint(seed=seed, depth=1)
    common.save_checkpoint(folder / f"step_{step:06d}", checkpoint._replace(run=checkpoint.run | run))


def test_the_report_of_an_unfinished_run(run_dir, no_plots, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: pytest.fail("a device was touched"))
    text = card(run_dir)
    assert "Tokenizer: 320 tokens" in text and "depth 1, width 32" in text and "1 x cpu" in text
    bpb = support.read_metrics(run_dir / "base")[-1]["val_bpb"]
    assert "| base | 6 | 6 | 3,072 |" in text and "| rl | 2 (unfinished) |" in text
    assert f" {bpb:.4f} | Held-out text |" in text and "| rl | pass@1 | 0.1250 | 0.7500 |" in text
    assert "CORE was not run" in text and f"--from {run_dir}/base --tasks core" in text
    assert "pip install matplotlib" in text
    assert "- rl: `'''\\n# Title <script>\\x1b[2J\\n''''`\n" in text


def test_the_same_questions_stand_side_by_side_and_a_sentence_is_cut_into_tokens(run_dir, no_plots):
    replies = ["It is 5842.", "a | b", "", "35", "Paris"]
    support.write_jsonl(run_dir / "rl/metrics.jsonl", [{"step": 1, "replies": replies}])
    text = card(run_dir)
    rows = [line for line in text.splitlines() if line.startswith(tuple(f"| {asked}" for asked in preview.QUESTIONS))]
    assert "| Question | Right | base | rl |" in text and all("| **wrong:** `" in row for row in rows)  # by `base`
    shown = "`It is 5842.`", r"**wrong:** `a \| b`", "**wrong:** `(nothing)`", "**wrong:** `35`", "`Paris`"
    assert all(row.endswith(f"` | {reply} |") for row, reply in zip(rows, shown, strict=True))
    pieces = re.findall("`([^`]+)`", next(line for line in text.splitlines() if "Tokenizer" in line))
    assert len(pieces) > 8 and "".join(pieces) == "The people of the world want 42 strawberries."


def test_every_task_has_its_meaning_and_its_chance():
    names = {*core_eval.BASELINES, *common.task_names(), "heldout", "bpb"} - {"smoltalk"}
    table, _, _, meanings = report._score_card({"sft": dict.fromkeys(names, result(0.5))})
    assert {line[2:].split(":")[0] for line in meanings.splitlines()} > names | {"CORE", "Bits per byte", "pass@k"}
    assert re.search(r"\| boolq .*\| 0.62 ", table)


def test_a_folder_with_only_tokens_has_a_report_and_an_empty_one_has_none(tiny_tokens, tmp_path):
    with pytest.raises(common.UserError, match="holds no run"):
        card(tmp_path)
    shutil.copytree(tiny_tokens, tmp_path / "tokens")
    assert "No step has been logged yet." in card(tmp_path)


def test_the_plots_start_at_step_0_and_show_chance_and_the_rate(run_dir, monkeypatch):
    tool = common.load_tool("report")
    figure = tool.new_figure()
    monkeypatch.setattr(tool, "new_figure", lambda **_: figure)
    assert "](report.png)" in card(run_dir)
    loss, _, rate, _, passes, _ = ([line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes)
    assert passes == [[[0, 0.125], [2, 0.75]]] and [step for step, _ in rate[0]] == [*range(6)]
    assert loss[0][0] == pytest.approx([0, loss[1][0][1]], abs=0.01)  # a fresh model guesses
    assert (run_dir / "report.png").read_bytes().startswith(b"\x89PNG")


def test_the_report_shows_only_the_scores_of_the_present_checkpoint(run_dir, no_plots):
    base = run_dir / "base"
    store_scores(base, {"coqa": result(1.0, 2)})
    core_eval._write_scores(base / "eval.json", "another checkpoint", {"squad": result(1.0)})
    text = card(run_dir)
    assert "| coqa | 1.0000 (0.342 to 1.000) | 0.1337 | 0.2800 |" in text and "squad" not in text
    assert re.search(r"CORE \(partial.*: 1 task\(s\), 2 rows\)", text) and "CORE was not run" not in text

    store_scores(base, {"coqa": result(1.0, 2)})
    for folder in base.glob("step_*"):
        shutil.rmtree(folder)
    assert "coqa" in card(run_dir)  # the weights were cleared away to save room
    (base / "summary.json").unlink()
    assert "coqa" not in card(run_dir)  # the stage is being done again, and has not saved yet
    save_model(base, seed=0, step=99)
    assert "coqa" not in card(run_dir)


def test_the_report_is_of_the_model_that_the_stage_hands_on(run_dir, no_plots):
    base = run_dir / "base"
    save_model(base, seed=0, step=4)
    lines = [
        {"step": step, "val_bpb": bpb, "samples": [f"at {step}"]} for step, bpb in ((2, 3.5), (4, 3.35), (6, 3.61))
    ]
    support.write_jsonl(base / "metrics.jsonl", lines)
    summary = json.loads((base / "summary.json").read_text())
    common.write_json(base / "summary.json", summary | {"model_step": 4, "warning": "validation was best at step 4"})
    store_scores(base, {"identity": result(0.25)}, base / "step_000004")
    store_scores(base, {"identity": result(0.75)}, base / "step_000006")
    text = card(run_dir)
    assert "| Step handed on |" in text and "| base | 6 | 4 |" in text and "| 3.3500 |" in text
    assert "**In base, validation was best at step 4.**" in text and "- base: `at 4`" in text
    assert "| identity | 0.2500" in text


def test_a_stage_of_another_parent_is_left_out(run_dir, no_plots):
    parents = {"mid": common.load_checkpoint(run_dir / "base").fingerprint, "sft": "a model that has been replaced"}
    for seed, (name, parent) in enumerate(parents.items()):
        save_model(run_dir / name, seed, 1, recipe={"the parent checkpoint": parent})
    text = card(run_dir)
    assert "not trained from the models here: sft" in text and "| mid" in text and "| sft" not in text


def test_the_files_of_earlier_releases_open(tmp_path, no_plots):
    base = shutil.copytree(support.ROOT / "tests/format_1/base", tmp_path / "base")
    entry = result(0.5) | {"too_long": 0, "cut": 3, "pass_at": None, "settings": {}, "code": "0", "seconds": 1.5}
    stored = {"tasks": {"identity": 0.5}, "checkpoint": common.load_checkpoint(base).fingerprint}
    common.write_json(base / "eval.json", stored | {"details": {"identity": entry}})
    text = card(tmp_path)
    assert "| identity | 0.5000 (0.456 to 0.544) |" in text and "base, identity: 3 replies cut" in text


def test_only_a_fall_beyond_the_noise_is_marked():
    def scores(*values):
        return dict(zip("abc", map(result, values), strict=True))

    text = "\n".join(report._score_card({"sft": scores(0.826, 0.8, 0.3), "rl": scores(0.0, 0.77, 0.8)}))
    assert "**a fell from 0.826 after sft to 0.000 after rl" in text and text.count("fell") == 1
    assert "0.8000 (0.763 to 0.833)" in text
    assert "fell" not in str(report._score_card({"sft": scores(1, 1, 1), "rl": scores(1, 0.982, 0.96)}))


def test_gpt2s_columns_are_the_published_ones_and_stand_only_beside_the_published_bundle(shared):
    bundle = shared / "data/eval_bundle"
    for scores, suffix in ((report._GPT2, ""), (report._GPT2_XL, "-xl")):
        scores = list(map(float, scores))
        *rows, last = csv.reader((bundle / f"openai-community-gpt2{suffix}.csv").read_text().splitlines()[1:])
        published = {name.strip(): float(accuracy) for name, accuracy, _ in rows}
        assert dict(zip(core_eval.CORE_TASKS, scores[:-1], strict=True)) == pytest.approx(published, abs=6e-5)
        assert core_eval.core_score(published) == pytest.approx(float(last[2]), abs=1e-6)
        assert scores[-1] == round(float(last[2]), 4)

    def last_line(results):
        return re.sub(" +", " ", report._score_card({"base": results})[0].splitlines()[-1])

    files = {name: next(bundle.glob(f"*/*/{core_eval._FILES.get(name, name)}.jsonl")) for name in core_eval.CORE_TASKS}
    whole = {name: result(1.0, file.read_bytes().count(b"\n")) for name, file in files.items()}
    assert re.fullmatch(r"\| CORE \| 1.0000 \| \| 0.1139 \| 0.2565 \|", last_line(whole))
    assert re.search(r"not the published one.*\| \| \|$", last_line(whole | {"copa": result(1.0, 5)}))


def test_a_table_is_aligned_and_leaves_out_empty_columns():
    rows = [{"Name": "a|b", "Empty": "", "N": "1"}, {"Name": "c", "Empty": "", "N": "22"}]
    assert report.markdown_table(rows) == "| Name | N  |\n| ---- | -- |\n| a\\|b | 1  |\n| c    | 22 |"
