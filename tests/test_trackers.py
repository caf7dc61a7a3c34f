"""tools/trackers.py, with stand-ins for the trackers. The real ones are in tests/interop."""

import sys
from unittest import mock

import support
import trackers

import common
import pretrain


def test_a_tracker_that_fails_never_stops_training(tiny_tokens, tmp_path, monkeypatch, capsys):
    steps = []

    def failing(flags, run):
        while line := (yield):
            steps.append(line["step"])
            if line["step"] == 2:
                raise OSError("no room")

    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(common.load_tool("trackers", "a test"), "_tensorboard", failing)
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 3, "--out", tmp_path)
    pretrain.main([*flags, "--wandb", "trial", "--tensorboard"])
    notices = capsys.readouterr().err
    assert notices.count("pip install wandb") == notices.count("--tensorboard failed (no room)") == 1
    assert steps == [1, 2] and len(support.read_metrics(tmp_path)) == 3


def test_wandb_gets_the_numbers_that_it_lacks_and_ends_cleanly(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock())
    monkeypatch.setitem(sys.modules, "tensorboardX", None)  # which is not asked for
    remote = wandb.init().__enter__()
    remote.step = 3
    with trackers.mirror({"wandb": "trial", "tensorboard": False, "out": "run"}, {"id": "a", "step": 1}) as send:
        for step in (2, 3):
            send({"step": step, "loss": 0.5, "mfu": None, "sample": "text"})
    remote.log.assert_called_once_with({"loss": 0.5}, step=3)
    wandb.init().__exit__.assert_called_once_with(None, None, None)
    assert not capsys.readouterr().err
