"""midtrain.py: its packed rows, its schedule and its length."""

import math
import re

import killing
import numpy as np
import pytest
import support
from test_common_training import assert_close
from test_pretrain import watch, watched_base

import common
import midtrain


@pytest.fixture
def base(once):
    """With a context of 32, a token for each byte, and 64 rows in a step."""
    return watched_base(once)


def test_a_packed_conversation_trains_only_what_the_assistant_writes():
    parts = [("text", "So "), ("python", "6*7"), ("python_output", "42"), ("text", "it is.")]
    reply = {"role": "assistant", "content": [{"type": kind, "text": text} for kind, text in parts]}
    conversation = common.Conversation([{"role": "user", "content": "6x7?"}, reply])
    tokenizer = support.byte_tokenizer()
    rows = midtrain.pack(common.render_all([conversation] * 3, tokenizer, 100, "training"), 100, seed=0)
    inputs, targets, weights = map(np.asarray, common.make_batch(support.cpu_devices(), rows, (1, 100))[:3])
    trained = "So <|python_start|>6*7<|python_end|>it is.<|assistant_end|>"
    assert tokenizer.decode(targets[targets >= 0].tolist()) == trained * 3
    assert ((targets[:, :-1] == inputs[:, 1:]) | (targets[:, :-1] == -1)).all()
    assert (weights == (targets >= 0)).all()


def long_conversations(path, *questions):
    """Conversations of 100 tokens, whose questions have these lengths."""
    records = [{"prompt": f"{at:0{size}d}", "completion": "a" * (95 - size)} for at, size in enumerate(questions)]
    return support.write_jsonl(path, records)


def test_conversations_longer_than_the_context_are_cut_or_dropped_and_counted(base, tmp_path, capsys):
    data = long_conversations(tmp_path / "train.jsonl", *[5] * 149, 28, 29, *[60] * 49)  # 28 leaves one target
    val = long_conversations(tmp_path / "val.jsonl", 6)
    seen = watch(
        midtrain, ["--from", base, "--out", tmp_path / "mid", "--data", data, "--val-data", val, "--no-fit-data"]
    )
    assert re.search("training: 200 conversations pass 32 tokens", capsys.readouterr().err)
    inputs, targets, _ = (np.concatenate(arrays) for arrays in zip(*seen.copies, strict=True))
    assert len(seen.batches) == math.ceil(2 * 150 / 64)  # a row for the start of each, and one for its end
    assert len(np.unique(inputs, axis=0)) == 150 + 1  # the ends are all alike
    assert (targets >= 0).any(axis=1).all()


def test_midtraining_takes_the_moments_but_starts_its_own_schedule(base, tmp_path):
    data = long_conversations(tmp_path / "train.jsonl", *[5] * 50)
    seen = watch(midtrain, ["--from", base, "--out", tmp_path / "mid", "--data", data, "--num-iterations", 4])
    peak = 0.8 * (64 * 32 / 2**19) ** 0.5  # shrunk for a batch below the reference
    expected = [(peak * share, 0.85 + 0.1 * step / 300, 0) for step, share in enumerate([1, 1, 1, 0.5])]
    np.testing.assert_allclose(seen.schedules, expected)
    assert_close(seen.moments[0], common.load_checkpoint(base, moments=True).moments, 0)
    assert all(moment.any() for name, moment in seen.moments[0].items() if "backout" not in name)


def test_the_length_fits_a_users_file_but_a_named_task_gets_one_epoch(tiny_base, tmp_path):
    def steps(data, *flags):
        return killing.planned("midtrain", "--from", tiny_base, "--data", data, "--out", tmp_path / "out", *flags)[0]

    chats = [{"question": f"Is it {n}?", "answer": "Yes."} for n in range(6000)]
    few, many = (
        support.write_jsonl(tmp_path / "few.jsonl", chats[:100]),
        support.write_jsonl(tmp_path / "many.jsonl", chats),
    )
    assert steps(few) == 100 and steps(few, "--no-fit-data") < 10
    assert steps(many) == pytest.approx(3 * steps(many, "--no-fit-data"), abs=2)
    assert steps(few, "--num-iterations", 7) == 7
    assert steps("identity:100") == steps("identity:100", "--no-fit-data") < steps("identity:100", "--fit-data") == 100
    assert not midtrain.parse_args([]).fit_data and midtrain.parse_args(["--data", str(few), "identity"]).fit_data
