"""Whole runs: stopping and resuming, replacing work, overfitting, and other devices and hosts."""

import errno
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import killing
import numpy as np
import pytest
import support
from test_manual import edited

import common
import midtrain
import pretrain


@pytest.fixture
def runs(once, tiny_tokens):
    return killing.unbroken_runs(once, tiny_tokens)


@pytest.fixture
def flags(tiny_tokens):
    """Of a pretraining of six steps, less --out."""
    return ("--data", tiny_tokens, *support.TINY, "--num-iterations", 6)


@pytest.fixture
def whole(flags, once):
    """That run, unbroken, and in the tests' own process, which rounds a little differently from a script's."""
    return once("whole", lambda out: killing.train("pretrain", *flags, "--out", out))


def start(stage, *flags, **env):
    return subprocess.Popen(support.command(stage, *flags), stderr=subprocess.PIPE, text=True, env=os.environ | env)


def wait_for_steps(process, out):
    while process.poll() is None and not ((out / "metrics.jsonl").exists() and (out / "metrics.jsonl").read_text()):
        time.sleep(0.001)


def assert_agrees(one, other, origin):
    """The same losses and weights, to rounding: a small fraction of how far training moved each array."""
    losses = [[line["loss"] for line in support.read_metrics(folder)] for folder in (one, other)]
    np.testing.assert_allclose(*losses, atol=1e-4)
    first, second = (common.load_checkpoint(folder).weights for folder in (one, other))
    # In a one-layer model, backout only rescales what the last norm undoes: its gradient is nothing but rounding.
    for name in first.keys() - {"backout_lambda"}:
        assert np.linalg.norm(first[name] - second[name]) <= 1e-2 * np.linalg.norm(first[name] - origin[name]), name


def fresh_weights(folder):
    config = common.load_checkpoint(folder).config
    return common.named(common.init_params(config))


def test_every_stage_learns(runs, tiny_tokens):
    """Each is judged on the same rows before and after, so that no lucky batch passes for learning."""
    models = {stage: support.make_model(common.load_checkpoint(runs / stage)) for stage in killing.STAGES}
    base = models["pretrain"]
    fresh = common.make_model(base.config, base.tokenizer, base.devices, common.init_params(base.config))
    text = common.Corpus(tiny_tokens, "val").sample_rows(512, 64, "keep")
    coins = common.load_conversations(common.Source(str(runs / "coins.jsonl")), base.tokenizer)
    chats = [[base.tokenizer.render(coin.messages)] for coin in coins]
    for before, after, rows in [
        (fresh, base, text),
        (base, models["midtrain"], chats),
        (models["midtrain"], models["sft"], chats),
    ]:
        was, now = (common.bits_per_byte(model, rows, common.Layout(8, 64, 8)) for model in (before, after))
        assert now < 0.999 * was


def test_every_stage_keeps_the_config(runs):
    checkpoints = [common.load_checkpoint(runs / stage, moments=True) for stage in killing.STAGES]
    assert len({checkpoint.fingerprint for checkpoint in checkpoints}) == 4
    assert {checkpoint.config for checkpoint in checkpoints} == {common.Config(1, 32, 2, 2, 64, 320, "SSSL")}
    assert [bool(checkpoint.moments) for checkpoint in checkpoints] == [True, False, False, False]
    lines = support.read_metrics(runs / "rl")
    assert "initial_pass@1" in lines[0] and "pass@2" in lines[-1]
    assert any(0 < line["reward"] < 1 for line in lines)
    assert [line["step"] for line in support.read_metrics(runs / "sft") if "val_bpb" in line] == [5, 10, 12]


# ---- Stopping and resuming


@pytest.mark.parametrize("stage", killing.STAGES)
def test_a_killed_run_ends_with_the_same_bits(stage, runs, tiny_tokens, tmp_path):
    killing.run_with_kills(stage, killing.stage_flags(stage, tiny_tokens, runs), tmp_path, kills=1 + (stage == "sft"))
    killing.assert_same_run(runs / stage, tmp_path)
    assert [folder.name for folder in tmp_path.glob("step_*")] == ["step_000012"]


def test_sigterm_saves_and_a_run_begun_on_eight_devices_ends_on_two(runs, tiny_tokens, tmp_path):
    flags = (*killing.stage_flags("pretrain", tiny_tokens, runs), "--out", tmp_path)
    with start("pretrain", *flags, JAX_NUM_CPU_DEVICES="8") as process:
        wait_for_steps(process, tmp_path)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM, process.stderr.read()
    assert 0 < common.load_checkpoint(tmp_path).run["step"] == len(support.read_metrics(tmp_path)) < 12
    done = support.run("pretrain", *flags, "--device-batch-size", 2, env={"JAX_NUM_CPU_DEVICES": 2})
    assert "2 x cpu" in done.stderr and "resuming from step" in done.stderr
    assert_agrees(runs / "pretrain", tmp_path, fresh_weights(tmp_path))


def test_a_closed_terminal_saves(flags, whole, tmp_path):
    before = signal.signal(signal.SIGHUP, lambda *_: pytest.fail("the run did not take the signal"))
    try:
        killing.stop_at(3, "pretrain", *flags, "--out", tmp_path, number=signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert killing.saved_steps(tmp_path) == [3]
    killing.train("pretrain", *flags, "--out", tmp_path)
    killing.assert_same_run(whole, tmp_path)


def test_under_nohup_a_closed_terminal_stops_nothing(flags, tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with killing.signal_in_step(3, signal.SIGHUP):
            killing.train("pretrain", *flags, "--out", tmp_path)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert common.read_json(tmp_path / "summary.json")["model_step"] == 6


def test_a_signal_during_the_last_save_stops_the_run_before_its_evaluation(flags, tmp_path, monkeypatch):
    save, flags = common.save_checkpoint, (*flags, "--num-iterations", 1, "--out", tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(common, "save_checkpoint", lambda *args: (os.kill(os.getpid(), signal.SIGTERM), save(*args)))
        killing.train("pretrain", *flags)
    assert common.load_checkpoint(tmp_path).run["step"] == 1 and "val_bpb" not in support.read_metrics(tmp_path)[0]
    killing.train("pretrain", *flags)
    assert ["val_bpb" in line for line in support.read_metrics(tmp_path)] == [True]


@pytest.fixture
def stopped(flags, once, tmp_path):
    """That run, stopped after four steps with two checkpoints."""
    folder = once("stopped", lambda out: killing.stop_at(4, "pretrain", *flags, "--save-every", 2, "--out", out))
    return shutil.copytree(folder, tmp_path / "out")


def test_weights_without_their_marker_are_kept_until_a_save_replaces_them(stopped, flags, whole, capsys):
    (stopped / "step_000004" / common.MARKER).unlink()
    before = killing.contents(stopped / "step_000004")
    killing.stop_at(3, "pretrain", *flags, "--out", stopped)
    assert "resuming from step 2" in capsys.readouterr().err and killing.contents(stopped / "step_000004") == before
    killing.train("pretrain", *flags, "--out", stopped)
    killing.assert_same_run(whole, stopped)
    assert [folder.name for folder in stopped.glob("step_*")] == ["step_000006"]


def test_a_copy_with_no_marker_and_no_lock_is_refused_and_left_alone(stopped, flags, tmp_path):
    out = shutil.copytree(stopped, tmp_path / "copy", ignore=shutil.ignore_patterns("*.msgpack", ".lock"))
    before = killing.contents(out)
    with pytest.raises(common.UserError, match=r"no checkpoint\.msgpack"):
        killing.train("pretrain", *flags, "--out", out)
    assert killing.contents(out) == before


def test_the_metrics_are_synced_before_each_checkpoint_as_a_bucket_needs(stopped, flags, monkeypatch):
    uploads, at_saves, sync, save = [], [], os.fsync, common.save_checkpoint

    def upload(descriptor):
        if os.path.samestat(os.fstat(descriptor), (stopped / "metrics.jsonl").stat()):
            uploads.append(len(support.read_metrics(stopped)))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", upload)
    monkeypatch.setattr(common, "save_checkpoint", lambda *args: (at_saves.append(uploads[-1]), save(*args)))
    killing.train("pretrain", *flags, "--out", stopped, "--save-every", 1)
    # The checkpoints of steps 5 and 6 carry their own lines.
    assert len(at_saves) == 2 and at_saves[0] >= 4 and at_saves[1] >= 5


def test_a_run_keeps_a_length_that_its_data_no_longer_give(tmp_path):
    checkpoint = support.random_checkpoint(depth=1)._replace(run={"step": 1, "steps": 7, "recipe": {}, "code": ""})
    common.save_checkpoint(tmp_path / "step_000001", checkpoint)
    args = common.training_parser("", eval_every=0).parse_args(["--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="7"), common.Run(args, "sft", None, {}) as run:
        run.start(checkpoint, support.cpu_devices(), common.Layout(1, 8, 1), 5, common.Rates())
        raise SystemExit(run.length)


# ---- Other work in the folder


@pytest.mark.parametrize("edited", [None, "common", "sft"])
def test_a_run_says_when_its_code_has_changed_and_only_then(edited, runs, tiny_tokens, tmp_path):
    root = shutil.copytree(runs / "sft-alone", tmp_path / "source")
    if edited:
        (root / f"{edited}.py").write_text((root / f"{edited}.py").read_text() + "# a comment\n")
    out = shutil.copytree(runs / "sft", tmp_path / "out")
    notices = support.run("sft", *killing.stage_flags("sft", tiny_tokens, runs), "--out", out, root=root).stderr
    assert ("the code changed" in notices) == bool(edited) and "warning" not in notices


def test_nothing_is_overwritten_by_surprise_or_by_a_command_that_is_refused(runs, tmp_path, capsys, monkeypatch):
    out = shutil.copytree(runs / "midtrain", tmp_path / "out")
    flags, before = [*killing.stage_flags("midtrain", None, runs), "--out", out], killing.contents(out)
    midtrain.main(flags)
    assert "is finished" in capsys.readouterr().err

    other = support.write_jsonl(tmp_path / "other.jsonl", [{"question": "a", "answer": "b"}])
    (broken := tmp_path / "broken.jsonl").write_text("{")
    (foreign := tmp_path / "foreign" / "step_1000").mkdir(parents=True)
    (foreign / "weights.npz").touch()
    replacing = ["--overwrite", "--seed", 1]
    refusals = {
        "--seed was 0 and is now 1.*--overwrite.*REDO=midtrain": ["--seed", 1],
        "the data was": ["--data", other],
        "the parent checkpoint was": ["--from", runs / "sft"],
        "--val-data was": ["--val-data", other],
        "no checkpoint.msgpack to resume from": ["--out", foreign.parent],
        "would replace": [*replacing, "--from", out],
        "holds no checkpoint": [*replacing, "--from", tmp_path],
        "unrecognized arguments: --typo": [*replacing, "--typo"],
        "is not a file": [*replacing, "--data", tmp_path / "missing.jsonl"],
        "broken.jsonl, line 1": [*replacing, "--data", broken],
        "questions of their own": [*replacing, "--data", other],
        "does not divide among 8": [*replacing, "--device-batch-size", 3],
    }
    for message, extra in refusals.items():
        with pytest.raises(common.UserError, match=message):
            midtrain.main(flags + extra)
    with pytest.raises((common.UserError, OSError), match="other.jsonl"):
        midtrain.main([*flags, "--out", other])
    for extra in ([], replacing):
        with common.lock_folder(out), pytest.raises(common.UserError, match="another run is writing"):
            midtrain.main(flags + extra)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 0))
    with pytest.raises(common.UserError, match="are free"):
        midtrain.main(flags + replacing)
    assert killing.contents(out) == before


def test_a_missing_tool_is_named_before_anything_is_replaced(runs, tmp_path, monkeypatch):
    out = shutil.copytree(runs / "sft", tmp_path / "out")
    before = killing.contents(out)
    monkeypatch.setattr(common, "has_tool", lambda name: False)
    with pytest.raises(common.UserError, match="trackers.py"):
        killing.train(
            "sft", *killing.stage_flags("sft", None, runs, steps=2), "--out", out, "--overwrite", "--tensorboard"
        )
    assert killing.contents(out) == before


def test_a_live_runs_folder_is_untouched(flags, whole, tmp_path, monkeypatch):
    record, refused = common.Run.record, []

    def intrude(run, *args):
        record(run, *args)
        with pytest.raises(common.UserError, match="another run is writing"):
            killing.train("pretrain", *flags, "--seed", 1, "--overwrite", "--out", tmp_path)
        refused.append(run.step)

    monkeypatch.setattr(common.Run, "record", intrude)
    killing.train("pretrain", *flags, "--save-every", 1, "--out", tmp_path)
    assert refused == [1, 2, 3, 4, 5, 6]
    killing.assert_same_run(whole, tmp_path)


def test_overwrite_repeated_after_a_stop_carries_on_to_the_same_bits(runs, tmp_path, capsys):
    out = shutil.copytree(runs / "midtrain", tmp_path / "out")  # other work, and of as many steps
    flags = (*killing.stage_flags("sft", None, runs), "--out", out, "--overwrite")
    killing.train("sft", *flags, "--out", tmp_path / "whole")
    killing.stop_at(7, "sft", *flags)
    assert "resuming" not in capsys.readouterr().err and not (out / "summary.json").exists()
    killing.train("sft", *flags)
    assert "resuming from step 7" in capsys.readouterr().err
    killing.assert_same_run(tmp_path / "whole", out)
    killing.train("sft", *flags)
    assert "is finished" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["flags", "data", "parent", "code"])
def test_overwrite_replaces_work_that_differs(change, runs, tmp_path, monkeypatch):
    data, parent = shutil.copy(runs / "coins.jsonl", tmp_path), shutil.copytree(runs / "midtrain", tmp_path / "parent")
    flags = [*killing.stage_flags("sft", None, runs), "--data", data, "--from", parent, "--overwrite"]
    flags += ["--out", (out := tmp_path / "out"), "--snapshot-every", 2]
    killing.stop_at(3, "sft", *flags)
    if change == "flags":
        flags += ["--seed", 1]
    elif change == "data":
        support.write_jsonl(tmp_path / "coins.jsonl", [{"question": f"Coin {n}?", "answer": 7} for n in range(50)])
    elif change == "parent":
        shutil.copytree(runs / "sft", parent, dirs_exist_ok=True)
    else:
        monkeypatch.setattr(common, "code_fingerprint", lambda: "edited")
    killing.stop_at(1, "sft", *flags)
    assert killing.saved_steps(out) == [1] and len(support.read_metrics(out)) == 1


def test_a_users_files_in_a_step_folder_outlive_it(flags, tiny_base, tmp_path):
    out = shutil.copytree(tiny_base, tmp_path / "out")
    (mine := out / "step_000006" / "export" / "weights.npz").parent.mkdir()
    mine.write_text("mine")
    killing.train("pretrain", *flags, "--num-iterations", 9, "--out", out, "--overwrite", "--save-every", 1)
    assert mine.read_text() == "mine" and killing.saved_steps(out) == [9]


@pytest.mark.parametrize("stage", killing.STAGES)
def test_each_flag_says_for_itself_whether_it_is_in_the_recipe(stage, runs):
    recipe = common.load_checkpoint(runs / stage).run["recipe"]
    assert {"--seed", "--num-iterations", "--matrix-lr"} <= recipe.keys()
    assert not recipe.keys() & {"--data", "--out", "--overwrite", "--save-every", "--device-batch-size", "--remat"}


def test_a_flag_of_ones_own_may_hold_a_path_or_a_tuple(flags, tmp_path, monkeypatch, capsys):
    parser, flags = pretrain.make_parser(), (*flags, "--num-iterations", 1, "--out", tmp_path)
    parser.flag("--mine", Path, Path("a"), "")
    parser.flag("--free", int, 0, "", recipe=False)
    parser.set_defaults(betas=(0.9, 0.95))
    monkeypatch.setattr(pretrain, "make_parser", lambda: parser)
    killing.train("pretrain", *flags)
    killing.train("pretrain", *flags, "--free", 1)
    assert "nothing to do" in capsys.readouterr().err
    with pytest.raises(common.UserError, match="--mine was a and is now b"):
        killing.train("pretrain", *flags, "--mine", "b")


# ---- Ending early, and snapshots


def edit_the_loop(folder, patch, monkeypatch):
    monkeypatch.setitem(sys.modules, "pretrain", edited("pretrain", patch, folder))


RECORD = "             run.record(state, metrics)  # logs the step, and saves when it is time\n"


def test_a_run_that_breaks_is_finished_at_that_step(flags, tiny_tokens, tmp_path, monkeypatch, capsys):
    edit_the_loop(tmp_path, RECORD + "+            if step == 2:\n+                break\n", monkeypatch)
    flags += ("--out", (out := tmp_path / "out"))
    killing.train("pretrain", *flags)
    assert "ended early, at step 3 of 6" in capsys.readouterr().err
    for _ in range(2):  # the second time, as if it had died before its summary
        summary, lines = common.read_json(out / "summary.json"), support.read_metrics(out)
        assert (summary["steps"], summary["tokens"], killing.saved_steps(out)) == (3, 3 * 512, [3])
        assert [(line["step"], "val_bpb" in line) for line in lines] == [(1, False), (2, False), (3, True)]
        (out / "summary.json").unlink()
        killing.train("pretrain", *flags)
    rows = common.Corpus(tiny_tokens, "val").sample_rows(512, 64, "keep")
    found = common.bits_per_byte(common.load_model(out), rows, common.Layout(8, 64, 1))
    assert found == pytest.approx(summary["last"]["val_bpb"], rel=1e-5)
    killing.train("pretrain", *flags)
    assert "nothing to do" in capsys.readouterr().err


def test_a_break_before_the_step_is_recorded_is_refused(flags, tmp_path, monkeypatch):
    edit_the_loop(tmp_path, "+            if step == 1:\n+                break\n" + RECORD, monkeypatch)
    with pytest.raises(common.UserError, match=r"after `run\.record`"):
        killing.train("pretrain", *flags, "--out", tmp_path / "out")
    assert not (tmp_path / "out" / "summary.json").exists()


def test_snapshots_stay_even_if_the_run_resumes_without_the_flag(runs, tmp_path, capsys):
    flags = (*killing.stage_flags("sft", None, runs, steps=9), "--out", tmp_path, "--save-every", 1)
    killing.train("sft", *flags, "--snapshot-every", 2)
    assert killing.saved_steps(tmp_path) == [2, 4, 6, 8, 9]
    for step in (6, 8, 9):  # as if it had stopped
        shutil.rmtree(tmp_path / f"step_{step:06d}")
    killing.train("sft", *flags)
    assert "resuming from step 4" in capsys.readouterr().err and killing.saved_steps(tmp_path) == [2, 4, 9]


def test_the_disk_check_counts_snapshots(tiny_base, tiny_tokens, tmp_path, monkeypatch):
    room = 5 * common.load_tool("chips").state_bytes(common.load_checkpoint(tiny_base).config)  # with two snapshots
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, room))
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 4, "--out", tmp_path)
    with pytest.raises(common.UserError, match="are free"):
        killing.train("pretrain", *flags, "--snapshot-every", 1)
    killing.train("pretrain", *flags, "--snapshot-every", 2)
    assert killing.saved_steps(tmp_path) == [2, 4]


@pytest.mark.parametrize(("stage", "steps", "states"), [("sft", 1, 0), ("sft", 3, 2), ("sft", 12, 3), ("rl", 12, 2)])
def test_a_stage_asks_for_the_disk_that_it_may_write_and_no_more(
    stage, steps, states, runs, tiny_tokens, tmp_path, monkeypatch
):
    asked, held, save, scores = [], [], common.save_checkpoint, iter([3.0, 1.0, 2.0, 1.0])

    def watched(folder, checkpoint):
        save(folder, checkpoint)
        held.append([len(list(tmp_path.glob(f"step_*/{name}.npz"))) for name in ("weights", "moments")])

    chips, config = common.load_tool("chips"), common.load_checkpoint(runs / "sft").config
    monkeypatch.setattr(chips, "check_disk", lambda _, needs: asked.append(needs[0][1]))
    monkeypatch.setattr(common, "save_checkpoint", watched)
    monkeypatch.setattr(common, "bits_per_byte", lambda *_: next(scores))  # an early best is kept beside the others
    killing.train(stage, *killing.stage_flags(stage, tiny_tokens, runs, steps), "--save-every", 1, "--out", tmp_path)
    weights, whole = 4 * common.count_params(config), chips.state_bytes(config)
    assert asked == [states * whole + weights * (steps <= 3)]
    assert max(models * weights + moments * (whole - weights) for models, moments in held) <= asked[0]
    assert steps < 12 or [states, states] in held


@pytest.mark.parametrize("stage", [*killing.STAGES, "core_eval"])
def test_finished_work_reads_no_array(stage, runs, tiny_tokens, tmp_path, monkeypatch, capsys):
    flags = ["--from", runs / "rl", "--tasks", "bpb", "--data", tiny_tokens, "--json", tmp_path / "eval.json"]
    if stage == "core_eval":
        killing.train(stage, *flags)
    else:
        flags = [*killing.stage_flags(stage, tiny_tokens, runs), "--out", shutil.copytree(runs / stage, tmp_path / "a")]
    monkeypatch.setattr(np, "load", None)
    killing.train(stage, *flags)
    assert ("kept from" if stage == "core_eval" else "nothing to do") in capsys.readouterr().err


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_a_saves_copy_is_whole_and_outlives_the_next_step(platform, monkeypatch):
    devices, values = support.cpu_devices(8), np.arange(16 * 24, dtype="float32").reshape(16, 24)
    if platform == "tpu":  # which hands the host a copy of each shard
        monkeypatch.setattr(type(jax.devices()[0]), "platform", platform)
        monkeypatch.setattr(jax, "device_get", lambda shards: list(map(np.array, shards)))
    for spec in [(), (common.AXIS,), (None, common.AXIS)]:
        array = jax.device_put(values.copy(), devices.sharding(*spec))
        copied = common.load_tool("chips").copy_out(array)
        with monkeypatch.context() as patch:
            patch.setattr(type(jax.devices()[0]), "platform", "cpu")
            jax.block_until_ready(jax.jit(lambda x: -x, donate_argnums=0)(array))
        assert array.is_deleted() and np.array_equal(copied, values)


def test_a_mistake_in_the_data_does_not_wait_for_the_compiler():
    program = "import common, time; common.run_script(lambda: (common.in_background(time.sleep, 9999), open('')))"
    done = subprocess.run([sys.executable, "-c", program], cwd=support.ROOT, capture_output=True, timeout=300)
    assert done.returncode == 1 and done.stderr.startswith(b"error: ")


# ---- Overfitting


def validating(scores, monkeypatch):
    """Validation gives these scores, by the step that the run has reached."""
    note = common.Run.note

    def rigged(run, **metrics):
        note(run, **metrics | ({"val_bpb": scores[run.step]} if "val_bpb" in metrics and run.step else {}))

    monkeypatch.setattr(common.Run, "note", rigged)


def test_a_run_that_overfits_keeps_both_models_and_hands_on_the_best(flags, tmp_path, monkeypatch, capsys):
    validating({2: 3.35, 4: 3.5, 6: 3.61}, monkeypatch)
    flags += ("--eval-every", 2, "--save-every", 1, "--out")
    killing.train("pretrain", *flags, (out := tmp_path / "base"))
    assert "best at step 2, with 3.3500" in capsys.readouterr().err
    assert killing.saved_steps(out) == [2, 6] and common.read_json(out / "summary.json")["model_step"] == 2

    def heir(parent):
        more = ("--data", flags[1], "--num-iterations", 1, "--out", tmp_path / f"from-{parent.name}")
        killing.stop_at(1, "pretrain", "--from", parent, *more)
        return common.load_checkpoint(more[-1]).fingerprint

    def reply(parent):
        killing.train("chat", "--from", parent, "-p", "The", "--temperature", 0, "--max-tokens", 8)
        return capsys.readouterr().out

    for use in (heir, reply):
        assert use(out) == use(out / "step_000002") != use(out / "step_000006")
    before = killing.contents(out)
    killing.train("pretrain", *flags, out)
    assert "is finished" in capsys.readouterr().err and killing.contents(out) == before


@pytest.mark.parametrize("step", [2, 3, 5, 6])
def test_the_best_model_outlives_a_kill(step, flags, tmp_path, monkeypatch):
    """The folder is copied as it stands once that step is first on disk, before any older one is removed."""
    validating({2: 3.35, 4: 3.5, 6: 3.61}, monkeypatch)
    save, whole, killed = common.save_checkpoint, tmp_path / "whole", tmp_path / "killed"

    def save_and_copy(folder, checkpoint):
        save(folder, checkpoint)
        if checkpoint.run["step"] == step and not killed.exists():
            shutil.copytree(whole, killed)

    monkeypatch.setattr(common, "save_checkpoint", save_and_copy)
    for out in (whole, killed):
        killing.train("pretrain", *flags, "--eval-every", 2, "--save-every", 1, "--out", out)
    assert killing.saved_steps(killed) == [2, 6] and common.load_checkpoint(killed).run["step"] == 2
    killing.assert_same_run(whole, killed)


@pytest.mark.parametrize("scores", [(3.5, 3.35, 3.4), (3.5, 3.4, 3.3), (0.003, 0.001, 0.002)])
def test_a_run_that_ends_near_its_best_keeps_only_its_last_model(scores, flags, tmp_path, monkeypatch, capsys):
    validating(dict(zip((2, 4, 6), scores, strict=True)), monkeypatch)
    killing.train("pretrain", *flags, "--eval-every", 2, "--out", tmp_path)
    assert killing.saved_steps(tmp_path) == [6] and "warning" not in capsys.readouterr().err


def test_a_chat_stage_that_overfits_before_it_has_learned_hands_on_its_best(runs, tmp_path, monkeypatch):
    validating({5: 1.5, 10: 1.55, 12: 1.6}, monkeypatch)
    killing.train("midtrain", *killing.stage_flags("midtrain", None, runs), "--init-lr-frac", 0.1, "--out", tmp_path)
    assert killing.saved_steps(tmp_path) == [5, 12] and common.load_checkpoint(tmp_path).run["step"] == 5


# ---- Several hosts


def two_hosts(stage, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return [start(stage, *flags, "--coordinator", address, "--num-hosts", 2, "--host-id", host) for host in (0, 1)]


def finish(processes, status=0):
    try:
        errors = [process.communicate(timeout=300)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [status] * len(processes), errors
    return errors


@pytest.mark.parametrize("stage", killing.STAGES)
def test_two_hosts_agree_with_one(stage, runs, tiny_tokens, tmp_path):
    flags = (*killing.stage_flags(stage, tiny_tokens, runs), "--out", tmp_path)
    if stage == "pretrain":  # a notice to one host stops both
        hosts = two_hosts(stage, *flags)
        wait_for_steps(hosts[0], tmp_path)
        hosts[1].terminate()
        finish(hosts, status=128 + signal.SIGTERM)
    first, second = finish(two_hosts(stage, *flags))
    assert "2 x cpu" in first and stage not in second
    origin = fresh_weights(tmp_path) if stage == "pretrain" else common.load_checkpoint(flags[1]).weights
    assert_agrees(runs / stage, tmp_path, origin)


def test_two_hosts_score_as_one_does_with_uneven_work(runs, tiny_tokens, tmp_path):
    tasks = ("--tasks", "bpb", runs / "coins.jsonl", "--max-per-task", 7, "--max-new-tokens", 2, "--num-samples", 2)
    flags = ("--from", runs / "rl", "--data", tiny_tokens, *tasks, "--top-k", 2, "--json")
    support.run("core_eval", *flags, tmp_path / "one.json")
    finish(two_hosts("core_eval", *flags, tmp_path / "two.json"))
    one, two = (json.loads((tmp_path / name).read_text()) for name in ("one.json", "two.json"))
    assert one["tasks"] == two["tasks"] and one["val_bpb"] == pytest.approx(two["val_bpb"], rel=1e-5)


def test_a_host_that_dies_ends_the_other(runs, tiny_tokens, tmp_path):
    hosts = two_hosts("pretrain", *killing.stage_flags("pretrain", tiny_tokens, runs, steps=10**6), "--out", tmp_path)
    wait_for_steps(hosts[0], tmp_path)
    hosts[1].kill()
    finish(hosts[1:], status=-9)
    finish(hosts[:1], status=1)


def test_overwrite_keeps_a_run_that_cannot_be_read_for_now(tiny_tokens, tiny_base, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    shutil.copytree(tiny_base, tmp_path / "run")
    before = common.load_checkpoint(tmp_path / "run").fingerprint
    flags = ["--data", tiny_tokens, *support.TINY, "--num-iterations", 7, "--out", tmp_path / "run", "--overwrite"]
    with monkeypatch.context() as patch, pytest.raises(common.UserError, match="try again"):
        patch.setattr(common, "ZipFile", fail)
        pretrain.main(flags)
    assert common.load_checkpoint(tmp_path / "run").fingerprint == before


def test_the_time_left_leaves_out_compiling_and_the_end_says_what_was_achieved(flags, tmp_path, monkeypatch, capsys):
    """On this clock each step takes two seconds, but for the first two, which take a minute more."""
    now, record = [0], common.Run.record

    def timed(run, *arguments):
        now[0] += 2 + 60 * (run.step < 2)
        record(run, *arguments)
        run._settle()

    monkeypatch.setattr(common, "monotonic", lambda: now[0])
    monkeypatch.setattr(common.Run, "record", timed)
    killing.train("pretrain", *flags, "--num-iterations", 12, "--eval-every", 5, "--out", tmp_path)
    said, (first, *_, last) = capsys.readouterr().err, support.read_metrics(tmp_path)
    assert re.findall(r"step (\d+)/12: .* (\S+) left", said) == [("5", "00:14"), ("10", "00:04")]
    assert f"finished; val_bpb went from {first['initial_val_bpb']:.3f} to {last['val_bpb']:.3f}" in said
