"""A tiny run of every training stage, and ways to watch one, to stop it, and to kill it again and again."""

import importlib
import random
import signal
import subprocess
import time
from unittest import mock

import jax
import numpy as np
import pytest
import support

import common

STAGES = ("pretrain", "midtrain", "sft", "rl")
NOT_NEEDED = ("pyarrow", "requests", "huggingface_hub", "scipy", "starlette")  # by a stage with common.py alone


def stage_flags(stage, tokens, runs, steps=12):
    """Flags for `stage`, less --out, starting from the stage before it in `runs`."""
    # Either answer may be the right one, so that RL's rewards differ within a group.
    coins = [{"question": f"Coin {n}?", "answer": n % 2} for n in range(50)]
    chat = ("--data", support.write_jsonl(runs / "coins.jsonl", coins), "--eval-every", 5)
    rollouts = "--examples-per-step 2 --num-samples 8 --max-new-tokens 2 --eval-samples 2 --top-k 3".split()
    flags = {
        # In a fresh model the lambdas' first gradient is only rounding, and Adam would make a real step of it.
        "pretrain": ("--data", tokens, *support.TINY, "--eval-every", 5, "--scalar-lr", 0),
        "midtrain": ("--from", runs / "pretrain", *chat, "--init-lr-frac", 4),
        "sft": ("--from", runs / "midtrain", *chat, "--examples-per-step", 8),
        "rl": ("--from", runs / "sft", *chat, *rollouts),
    }
    return (*flags[stage], "--num-iterations", steps)


def run_alone(stage, folder, *flags):
    """Run a stage from a new folder that holds only its script and common.py, without the tools' packages."""
    support.copy_alone(stage, folder)
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({NOT_NEEDED}))\n")
    return support.run(stage, *flags, root=folder, env={"PYTHONPATH": folder})


def unbroken_runs(once, tokens):
    """A folder with a whole run of every stage, each of which ran alone."""

    def make(runs):
        for stage in STAGES:
            run_alone(stage, runs / f"{stage}-alone", *stage_flags(stage, tokens, runs), "--out", runs / stage)

    return once("runs", make)


def train(stage, *flags):
    """Run a stage in this process, on one device as a script would."""
    with mock.patch.object(jax, "devices", return_value=jax.devices()[:1]):
        importlib.import_module(stage).main(flags)


def signal_in_step(step, number):
    """Meanwhile, a run gets this signal as it takes that step."""
    record = common.Run.record

    def signalled(run, *args, **metrics):
        if run.step + 1 == step:
            signal.raise_signal(number)
        record(run, *args, **metrics)

    return mock.patch.object(common.Run, "record", signalled)


def stop_at(step, stage, *flags, number=signal.SIGTERM):
    with signal_in_step(step, number), pytest.raises(SystemExit, match=str(128 + number)):
        train(stage, *flags)


def planned(stage, *flags):
    """The steps and the rates of a run, which is stopped before it trains."""

    def start(run, model, devices, layout, steps, rates, **_):
        raise SystemExit((steps, rates))

    with mock.patch.object(common.Run, "start", start), pytest.raises(SystemExit) as stopped:
        train(stage, *flags)
    return stopped.value.code


def saved_steps(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob(f"step_*/{common.MARKER}"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def _kill_once(command, out, during_save, rng):
    """Start the run and kill it once it has made progress. Returns whether a half-written checkpoint was left."""

    def unmarked():
        return {folder for folder in out.glob("step_*") if not (folder / common.MARKER).exists()}

    before = set(out.glob("step_*"))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (unmarked() if during_save else set(out.glob("step_*"))) - before:
            time.sleep(0.0005)
        time.sleep(0 if during_save else rng.uniform(0, 0.05))
        process.kill()
        assert process.wait() == -9, process.stderr.read()
    return bool(unmarked())


def run_with_kills(stage, flags, out, kills, seed=0, root=support.ROOT):
    """Every other kill is aimed at a save. Returns how many did cut one short."""
    rng, flags = random.Random(seed), (*flags, "--out", out, "--save-every", 1)
    command = support.command(stage, *flags, root=root)
    cut_short = sum(_kill_once(command, out, kill % 2 == 0, rng) for kill in range(kills))
    support.run(stage, *flags, root=root)
    return cut_short


def assert_same_run(one, other):
    """The same bits in every array, and the same line for every step."""
    first, second = (common.load_checkpoint(folder, moments=True) for folder in (one, other))
    np.testing.assert_equal(first.weights | first.moments, second.weights | second.moments)
    blank = {"tokens_per_s": 0, "samples": [], "replies": []}  # a stage that is copied without its tools has no samples
    first, second = ([line | blank for line in support.read_metrics(folder)] for folder in (one, other))
    assert first == second
    assert [line["step"] for line in first] == list(range(1, len(first) + 1))
