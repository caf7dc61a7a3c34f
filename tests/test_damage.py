"""Whatever is done to a stopped run's files, it is found before anything is trained on it."""

import random
import shutil
import signal
from collections import Counter
from pathlib import Path

import killing
import numpy as np
import pytest
import support

import common
import pretrain
import tok


@pytest.fixture(autouse=True)
def _leave_jax_as_it_is(monkeypatch):
    monkeypatch.setattr(common, "start_jax", lambda *_: None)


def damaged(data, rng):
    """One flipped bit, most often near either end, where the headers are; or a zeroed stretch; or a cut."""
    at = rng.choice(
        [rng.randrange(len(data)), rng.randrange(min(200, len(data))), -1 - rng.randrange(min(200, len(data)))]
    )
    at, data = at % len(data), bytearray(data)
    match rng.randrange(6):
        case 0:
            data[at : at + 64] = bytes(len(data[at : at + 64]))
        case 1:
            del data[at:]
        case _:
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


@pytest.mark.parametrize("name", ["checkpoint.msgpack", "weights.npz", "moments.npz", "tokenizer.tiktoken"])
def test_random_damage_to_a_checkpoint_gives_it_whole_or_the_one_before(tmp_path, name):
    saved = {}
    for step in (1, 2):
        checkpoint = support.random_checkpoint(seed=step, depth=1)._replace(run={"step": step, "steps": 2})
        saved[step] = checkpoint._replace(moments={"mu.x": np.full(9, step, np.float32)})
        common.save_checkpoint(tmp_path / f"step_{step}", saved[step])
    path, rng, outcomes = tmp_path / "step_2" / name, random.Random(name), Counter()
    whole = path.read_bytes()
    for _ in range(150):
        path.write_bytes(data := damaged(whole, rng))
        found = common.load_checkpoint(tmp_path, moments=True)
        wanted = saved[found.run["step"]]
        assert (found.config, found.base, found.tokenizer.pieces) == (
            wanted.config,
            wanted.base,
            wanted.tokenizer.pieces,
        )
        np.testing.assert_equal(found.weights | found.moments, wanted.weights | wanted.moments)
        assert found.run["step"] == 1 or data == whole or name != "checkpoint.msgpack"
        outcomes[found.run["step"]] += 1
    assert outcomes[1] > 75


@pytest.mark.parametrize("name", ["train_00000.tokens", "train_00000.lengths", "tokens.json", "tokenizer.tiktoken"])
def test_random_damage_to_a_tokens_folder_gives_the_same_documents_or_an_error(tiny_tokens, tmp_path, name):
    def documents():
        corpus = common.Corpus(folder, "train")
        return corpus.tokenizer.pieces, [document.tokens.tobytes() for document in corpus]

    folder, rng, refused = shutil.copytree(tiny_tokens, tmp_path / "tokens"), random.Random(name), 0
    whole, wanted = (folder / name).read_bytes(), documents()
    for _ in range(150):
        (folder / name).write_bytes(damaged(whole, rng))
        try:
            assert documents() == wanted
        except common.UserError:
            refused += 1
    assert refused > 75


@pytest.mark.parametrize("read_at_once", [8, 0])
def test_a_half_zeroed_token_file_is_refused_by_name(tmp_path, monkeypatch, read_at_once):
    monkeypatch.setattr(common, "_CHECKED_ON_OPENING", read_at_once)
    flags = ["--data", support.write_jsonl(tmp_path / "a.jsonl", support.generated_text(30)), "--out", tmp_path / "t"]
    tok.main(flags)
    whole = (path := tmp_path / "t" / "train_00000.tokens").read_bytes()
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(common.UserError, match=r"train_00000\.tokens is damaged"):
        common.Corpus(tmp_path / "t", "train").window(0, 8)
    path.unlink()
    tok.main(flags)
    assert path.read_bytes() == whole


@pytest.fixture(scope="module")
def stopped(tiny_tokens, once):
    """The flags of a run of six steps, that run stopped after four with two checkpoints, and the run unbroken."""
    flags = ["--data", tiny_tokens, *support.TINY, "--num-iterations", 6, "--save-every", 2, "--out"]

    def make(folder):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(common, "start_jax", lambda *_: None)
            stop_in_step(patch, 4)
            pretrain.main([*flags, folder / "stopped"])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(common, "start_jax", lambda *_: None)
            pretrain.main([*flags, shutil.copytree(folder / "stopped", folder / "whole")])

    folder = once("stopped", make)
    return flags, folder / "stopped", folder / "whole"


def stop_in_step(patch, number):
    schedule = pretrain._schedule

    def stopping(args, plan, step):
        if step + 1 == number:
            signal.raise_signal(signal.SIGTERM)
        return schedule(args, plan, step)

    patch.setattr(pretrain, "_schedule", stopping)


def test_weights_without_their_marker_are_kept_until_a_save_replaces_them(stopped, tmp_path, monkeypatch, capsys):
    flags, before, whole = stopped
    out = shutil.copytree(before, tmp_path / "out")
    (out / "step_000004" / "checkpoint.msgpack").unlink()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_in_step(patch, 3)
        pretrain.main([*flags, out])
    assert "step_000004 lacks checkpoint.msgpack, so training starts from step 2" in capsys.readouterr().err
    assert (out / "step_000004/weights.npz").read_bytes() == (before / "step_000004/weights.npz").read_bytes()
    assert support.read_metrics(out / "step_000004") == support.read_metrics(before)
    pretrain.main([*flags, out])
    killing.assert_same_run(whole, out)
    assert [folder.name for folder in out.glob("step_*")] == ["step_000006"]


def test_a_copy_with_no_marker_and_no_lock_is_refused_and_left_alone(stopped, tmp_path):
    flags, before, _ = stopped
    out = shutil.copytree(before, tmp_path / "out", ignore=shutil.ignore_patterns("*.msgpack", ".lock"))
    files = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with pytest.raises(common.UserError, match=r"step_000004 .* lacks checkpoint\.msgpack"):
        pretrain.main([*flags, out])
    assert files == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_the_metrics_are_closed_before_each_checkpoint_as_a_bucket_needs(stopped, tmp_path, monkeypatch):
    flags, before, _ = stopped
    out, uploads, at_saves = shutil.copytree(before, tmp_path / "out"), [], []
    open_path, save = Path.open, common.save_checkpoint

    def open_in_bucket(path, mode="r", *args, **options):
        file = open_path(path, mode, *args, **options)
        if mode == "a":
            close = file.close
            file.close = lambda: (close(), uploads.append(len(support.read_metrics(out))))
        return file

    monkeypatch.setattr(Path, "open", open_in_bucket)
    monkeypatch.setattr(common, "save_checkpoint", lambda *args: (at_saves.append(uploads[-1]), save(*args)))
    pretrain.main([*flags, out, "--save-every", 1])
    assert at_saves == [4, 5]  # the checkpoints of steps 5 and 6 carry their own lines


def test_validation_ignores_the_batch_size_and_other_validation_data_is_refused(tiny_base, tmp_path):
    sums = [{"question": f"{n}?", "answer": n * n} for n in range(150)]
    data, val, other = (support.write_jsonl(tmp_path / f"{n}.jsonl", sums[n:]) for n in (0, 50, 60))
    flags = ["--from", tiny_base, "--data", data, "--num-iterations", 1, "--init-lr-frac", 0, "--val-data", val]
    scores = []
    for rows in (1, 2):
        support.run("sft", *flags, "--examples-per-step", rows, "--out", tmp_path / str(rows))
        scores.append(support.read_metrics(tmp_path / str(rows))[-1]["val_bpb"])
    assert scores[0] == pytest.approx(scores[1], rel=1e-6)
    refusal = support.run("sft", *flags, other, "--examples-per-step", 1, "--out", tmp_path / "1", status=1)
    assert f"did not begin with {other} as it is now" in refusal.stderr


@pytest.mark.parametrize(("rules", "steps"), [({}, 7), ({"rules": {"reader": 2}}, 7), ({"rules": {"reader": 3}}, 5)])
def test_only_a_run_from_the_earlier_reader_keeps_a_length_that_its_data_no_longer_gives(tmp_path, rules, steps):
    stopped = {"step": 1, "steps": 7, "recipe": {}, "code": ""} | rules
    common.save_checkpoint(tmp_path / "step_000001", support.random_checkpoint(depth=1)._replace(run=stopped))
    args = common.training_parser("", eval_every=0).parse_args(["--out", str(tmp_path)])
    with pytest.raises(SystemExit, match=str(steps)), common.Run(args, "sft", None, "") as run:
        raise SystemExit(run.length(5))


def test_rare_words_are_sampled_to_bound_memory_and_frequent_ones_are_exact(monkeypatch):
    rng = random.Random(0)
    texts = ["".join(rng.choices("天地玄黄宇宙洪荒", k=9)) + " the end" for _ in range(4000)]
    exact = tok._count_words(texts)
    monkeypatch.setattr(tok, "_MAX_WORD_BYTES", 30_000)
    sampled = tok._count_words(texts)
    assert sum(len(word.encode()) + 1 for word in sampled) <= 30_000 and sampled[" the"] == exact[" the"] == 4000
    assert sampled.total() == pytest.approx(exact.total(), rel=0.05)
