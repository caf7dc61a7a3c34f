"""The trackers' own readers see the curve of metrics.jsonl, once, across a kill."""

import json
import os
import subprocess
import time

import pytest
import support
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.internal.datastore import DataStore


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


def test_wandb_gets_every_step_under_one_id(resumed):
    names, losses, files = set(), {}, sorted(resumed.glob("wandb/offline-run-*/*.wandb"))
    for path in files:
        store = DataStore()
        store.open_for_scan(str(path))
        for record in map(Record.FromString, iter(store.scan_data, None)):
            if record.HasField("run"):
                names.add((record.run.project, record.run.run_id))
            if row := {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}:
                losses[row["_step"]] = row["loss"]
    assert len(files) == 2 and [project for project, _ in names] == ["trial"]
    assert losses == {line["step"]: line["loss"] for line in support.read_metrics(resumed)}
