"""Whole runs: stopping and resuming, other devices and hosts, and stages copied elsewhere."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time

import killing
import numpy as np
import pytest
import support

import common
import midtrain
import pretrain
import rl


@pytest.fixture(scope="session")
def runs(tiny_tokens, once):
    """An unbroken run of every stage, each from a folder that holds only its script and common.py."""

    def make(folder):
        for stage in killing.STAGES:
            alone = support.copy_alone(stage, folder / f"{stage}-alone")
            support.run(stage, *killing.stage_flags(stage, tiny_tokens, folder), "--out", folder / stage, root=alone)

    return once("runs", make)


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
    return common._named(common.init_params(config, 0, support.cpu_devices()))


@pytest.mark.parametrize("stage", killing.STAGES)
def test_a_killed_run_ends_with_the_same_bits(stage, runs, tiny_tokens, tmp_path):
    killing.run_with_kills(stage, killing.stage_flags(stage, tiny_tokens, runs), tmp_path, kills=1 + (stage == "sft"))
    killing.assert_same_run(runs / stage, tmp_path)
    assert [folder.name for folder in tmp_path.glob("step_*")] == ["step_000012"]


def test_every_stage_learns(runs, tiny_tokens):
    """Each is judged on the same rows before and after, so that no lucky batch passes for learning."""
    models = {stage: support.make_model(common.load_checkpoint(runs / stage)) for stage in killing.STAGES}
    base = models["pretrain"]
    fresh = common.make_model(base.config, base.tokenizer, base.devices, common.init_params(base.config))
    text = common.Corpus(tiny_tokens, "val").first_rows(512, 64, "keep")
    coins = common.load_conversations(common.Source(str(runs / "coins.jsonl")), base.tokenizer)
    chats = [[base.tokenizer.render(coin.messages)] for coin in coins]
    for before, after, rows in [
        (fresh, base, text),
        (base, models["midtrain"], chats),
        (models["midtrain"], models["sft"], chats),
    ]:
        was, now = (common.bits_per_byte(model, rows, common.Layout(8, 64, 8)) for model in (before, after))
        assert now < 0.999 * was


def test_rl_makes_a_rewarded_reply_likelier(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "start_jax", lambda args: None)
    monkeypatch.setattr(rl, "reward", lambda problem, reply: float(reply.startswith("1")))
    rl.main([*killing.stage_flags("rl", None, runs), "--init-lr-frac", 4, "--out", tmp_path])
    chances = []
    for folder in (runs / "sft", tmp_path):
        model = support.make_model(common.load_checkpoint(folder))
        prompt = model.tokenizer.prompt([{"role": "user", "content": "Coin 7?"}])
        [replies] = common.generate(model, [prompt], common.Sampling(1, top_k=3), samples=256)
        chances.append(np.mean([reply.tokens == [ord("1")] for reply in replies]))
    assert chances[1] > chances[0] + 0.15


def test_every_stage_keeps_the_config(runs):
    checkpoints = [common.load_checkpoint(runs / stage, moments=True) for stage in killing.STAGES]
    assert len({checkpoint.fingerprint for checkpoint in checkpoints}) == 4
    assert {checkpoint.config for checkpoint in checkpoints} == {common.Config(1, 32, 2, 2, 64, 320, "SSSL")}
    assert [bool(checkpoint.moments) for checkpoint in checkpoints] == [True, False, False, False]
    lines = support.read_metrics(runs / "rl")
    assert "initial_pass@1" in lines[0] and "pass@2" in lines[-1]
    assert any(0 < line["reward"] < 1 for line in lines)
    assert [line["step"] for line in support.read_metrics(runs / "sft") if "val_bpb" in line] == [5, 10, 12]


def test_the_other_stages_run_alone_too(runs, tmp_path):
    alone = {stage: support.copy_alone(stage, tmp_path / stage) for stage in ("tok", "core_eval", "chat")}
    text = support.write_jsonl(tmp_path / "a.jsonl", support.generated_text(20))
    assert "bytes per token" in support.run("tok", "--data", text, "--out", tmp_path / "out", root=alone["tok"]).stderr
    tasks = ("--tasks", runs / "coins.jsonl", "--max-new-tokens", 2)
    assert "coins" in support.run("core_eval", "--from", runs / "rl", *tasks, root=alone["core_eval"]).stdout
    hot = ("--seed", 0, "--temperature", 50, "--top-k", 0)  # so that the seed decides, and the reply is never empty
    assert support.run("chat", "--from", runs / "rl", "-p", "Coin 1?", *hot, root=alone["chat"]).stdout.strip()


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


@pytest.mark.parametrize("edited", [None, "common", "sft"])
def test_a_run_says_when_its_code_has_changed_and_only_then(edited, runs, tiny_tokens, tmp_path):
    root = support.copy_alone("sft", tmp_path / "source")
    if edited:
        (root / f"{edited}.py").write_text((root / f"{edited}.py").read_text() + "# a comment\n")
    out = shutil.copytree(runs / "sft", tmp_path / "out")
    notices = support.run("sft", *killing.stage_flags("sft", tiny_tokens, runs), "--out", out, root=root).stderr
    assert ("the code has changed" in notices) == bool(edited) and "warning" not in notices


def test_nothing_is_overwritten_by_surprise(runs, tiny_tokens, tmp_path, capsys, monkeypatch):
    out = shutil.copytree(runs / "midtrain", tmp_path / "out")
    flags = [*map(str, killing.stage_flags("midtrain", tiny_tokens, runs)), "--out", str(out)]
    monkeypatch.setattr(common, "start_jax", lambda args: None)
    midtrain.main(flags)
    assert "is finished" in capsys.readouterr().err

    other = support.write_jsonl(tmp_path / "other.jsonl", [{"question": "a", "answer": "b"}])
    (foreign := tmp_path / "foreign" / "step_1000").mkdir(parents=True)
    refusals = {
        "--seed was 0 and is now 1": ["--seed", "1"],
        "did not begin with .*other.jsonl": ["--data", str(other)],
        "did not begin with .*sft as it is now": ["--from", str(runs / "sft")],
        "would replace": ["--from", str(out), "--overwrite"],
        "not from a run that can resume": ["--out", str(foreign.parent)],
        "means its training split": ["--val-data", "arithmetic"],
        "is a file": ["--out", str(other)],
        "holds no checkpoint": ["--from", str(tmp_path)],
        "is not a file": ["--data", str(tmp_path / "missing.jsonl"), "--overwrite"],
        "only one prompt": ["--data", str(other), "--overwrite"],
        "does not divide among 8": ["--device-batch-size", "3"],
    }
    for message, extra in refusals.items():
        with pytest.raises(common.UserError, match=message):
            midtrain.main(flags + extra)
    with common.lock_folder(out), pytest.raises(common.UserError, match="another run is writing"):
        midtrain.main(flags)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 0))
    with pytest.raises(common.UserError, match="are free"):
        midtrain.main([*flags, "--overwrite"])
    killing.assert_same_run(runs / "midtrain", out)

    support.run("midtrain", *flags, "--num-iterations", 2, "--overwrite")
    assert (len(support.read_metrics(out)), common.load_checkpoint(out).run["step"]) == (2, 2)


def test_a_signal_during_the_last_save_stops_the_run_before_its_evaluation(tiny_tokens, tmp_path, monkeypatch):
    save = common.save_checkpoint
    monkeypatch.setattr(common, "save_checkpoint", lambda *args: (os.kill(os.getpid(), signal.SIGTERM), save(*args)))
    monkeypatch.setattr(common, "start_jax", lambda args: None)
    flags = ["--data", str(tiny_tokens), "--out", str(tmp_path), *support.TINY, "--num-iterations", "1"]
    with pytest.raises(SystemExit, match="143"):
        pretrain.main(flags)
    assert common.load_checkpoint(tmp_path).run["step"] == 1 and "val_bpb" not in support.read_metrics(tmp_path)[0]
    support.run("pretrain", *flags)
    assert ["val_bpb" in line for line in support.read_metrics(tmp_path)] == [True]


def test_pretraining_continues_a_model_only_with_its_own_tokenizer(runs, tiny_tokens, tmp_path):
    flags = ("--from", runs / "pretrain", "--data", tiny_tokens, "--out", tmp_path / "more", "--num-iterations", 1)
    support.run("pretrain", *flags, "--eval-tokens", 512)
    assert (
        support.read_metrics(tmp_path / "more")[0]["loss"] < support.read_metrics(runs / "pretrain")[0]["loss"] - 0.01
    )
    common.save_checkpoint(tmp_path / "foreign", support.random_checkpoint())
    assert "another tokenizer" in support.run("pretrain", *flags, "--from", tmp_path / "foreign", status=1).stderr


def test_a_dry_run_needs_no_data(capsys, monkeypatch):
    monkeypatch.setattr(common, "start_jax", lambda args: None)
    pretrain.main(["--dry-run", *support.TINY, "--vocab-size", "320"])
    plan = capsys.readouterr().out
    assert "43,060 parameters" in plan and "the head size from 16 to 256" in plan and "GiB per device" in plan
