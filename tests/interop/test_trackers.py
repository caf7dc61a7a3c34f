"""The trackers' own readers see the curve of metrics.jsonl, once, across a kill."""

import json
import os
import struct
import subprocess
import time

import pytest
import support
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import common


@pytest.fixture(scope="module")
def resumed(tiny_tokens, tmp_path_factory):
    """A run that was stopped, lost its newest checkpoint, and so took some steps twice."""
    home, out = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("run")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(home)}
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 300, "--save-every", 10, "--out", out)
    flags += ("--wandb", "trial", "--tensorboard")
    with subprocess.Popen(support.command("pretrain", *flags), env=os.environ | env) as process:
        while process.poll() is None and not (out / "step_000020").exists():
            time.sleep(0.001)
        process.terminate()
    assert process.returncode == 143
    (max(out.glob("step_*")) / "checkpoint.msgpack").unlink()
    assert "failed" not in support.run("pretrain", *flags, env=env).stderr
    return out


def test_tensorboard_reads_one_curve(resumed):
    events, lines = EventAccumulator(str(resumed / "tensorboard")).Reload(), support.read_metrics(resumed)
    for name in ("loss", "grad_norm", "val_bpb"):
        found = {line["step"]: line[name] for line in lines if name in line}
        assert [event.step for event in events.Scalars(name)] == list(found)
        assert [event.value for event in events.Scalars(name)] == pytest.approx(list(found.values()))


def records_in(log):
    """wandb's offline file is a LevelDB log: blocks of 32 KiB, in which a fragment has a CRC, a length and a kind."""
    at, held = 7, b""
    while (at := at if -at % 32768 >= 7 else common.round_up(at, 32768)) < len(log):
        length, kind = struct.unpack_from("<HB", log, at + 4)
        held, at = held + log[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the last of its fragments
            yield Record.FromString(held)
            held = b""


def test_wandb_gets_every_step_under_one_id(resumed):
    names, losses, files = set(), {}, sorted(resumed.glob("wandb/offline-run-*/*.wandb"))
    for path in files:
        for record in records_in(path.read_bytes()):
            if record.HasField("run"):
                names.add((record.run.project, record.run.run_id))
            if row := {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}:
                losses[row["_step"]] = row["loss"]
    assert len(files) == 2 and [project for project, _ in names] == ["trial"]
    assert losses == {line["step"]: line["loss"] for line in support.read_metrics(resumed)}
