"""Saving and loading: damage is found, no interruption loses a checkpoint, and those of every release open."""

import errno
import itertools
import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import killing
import msgpack
import numpy as np
import pytest
import support

import common

TESTS = support.ROOT / "tests"


def at_step(step):
    return support.random_checkpoint(seed=step)._replace(run={"step": step, "steps": 9})


@pytest.fixture
def folder(tmp_path):
    for step in (1, 2):
        common.save_checkpoint(tmp_path / f"step_{step:06d}", at_step(step))
    return tmp_path


def test_a_checkpoint_stands_alone_and_opens_with_numpy(tmp_path):
    shape = {"depth": 3, "width": 48, "heads": 6, "kv_heads": 2, "context": 200, "window_pattern": "LS"}
    saved = support.random_checkpoint(**shape)
    common.save_checkpoint(tmp_path / "here", saved)
    loaded = common.load_checkpoint((tmp_path / "here").rename(tmp_path / "there"))
    assert (loaded.config, loaded.base, loaded.tokenizer.pieces) == (saved.config, saved.base, saved.tokenizer.pieces)
    np.testing.assert_equal(loaded.weights, saved.weights)
    assert np.load(tmp_path / "there" / "weights.npz")["layers.2.k"].shape == (16, 48)


# ---- Damage


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def drop_a_config_field(path):
    record = msgpack.unpackb(path.read_bytes())
    del record["config"]["window_pattern"], record["checksum"]
    path.write_bytes(msgpack.packb(record))


DAMAGE = {
    "empty weights": ("weights.npz", lambda path: path.write_bytes(b"")),
    "cut weights": ("weights.npz", lambda path: path.write_bytes(path.read_bytes()[:-99])),
    "one bit": ("weights.npz", flip_a_bit),
    "other weights": ("weights.npz", lambda path: shutil.copy(path.parents[1] / "step_000001" / path.name, path)),
    "no weights": ("weights.npz", os.remove),
    "empty marker": ("checkpoint.msgpack", lambda path: path.write_bytes(b"")),
    "missing field": ("checkpoint.msgpack", drop_a_config_field),
    "foreign tokenizer": (
        "tokenizer.tiktoken",
        lambda path: path.write_bytes(common.Tokenizer(support.byte_tokenizer().pieces[::-1]).serialize()),
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_reported_and_the_checkpoint_before_is_used(folder, kind, capsys):
    name, damage = DAMAGE[kind]
    damage(folder / "step_000002" / name)
    np.testing.assert_equal(common.load_checkpoint(folder).weights, at_step(1).weights)
    assert "step_000002 is damaged" in capsys.readouterr().err
    with pytest.raises(common.UserError, match="step_000002 holds no checkpoint that can be read"):
        common.load_checkpoint(folder / "step_000002")


def test_a_folder_without_its_marker_does_not_count(folder):
    (folder / "step_000002" / "checkpoint.msgpack").unlink()
    assert common.load_checkpoint(folder).run["step"] == 1


def test_a_newer_format_is_refused_and_not_called_damaged(folder):
    marker = folder / "step_000002" / "checkpoint.msgpack"
    record = msgpack.unpackb(marker.read_bytes())
    record["format"] += 1
    del record["checksum"]
    marker.write_bytes(msgpack.packb(record | {"checksum": common.digest(msgpack.packb(record))}))
    with pytest.raises(common.UserError, match="needs a newer jaxchat"):
        common.load_checkpoint(folder)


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


# ---- Nothing is lost


def test_a_full_disk_is_a_clear_error_that_costs_no_checkpoint(folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(common.UserError, match=r"weights\.npz\.new: No space left"):
        common.save_checkpoint(folder / "step_000003", at_step(3))
    assert sorted(path.name for path in folder.iterdir()) == ["step_000001", "step_000002"]
    assert common.load_checkpoint(folder).run["step"] == 2


def test_a_failed_save_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    old, new = support.random_checkpoint(seed=0), support.random_checkpoint(seed=1)
    common.save_checkpoint(tmp_path, old)
    before, syncs = sorted(tmp_path.iterdir()), itertools.count()

    def sync(_):
        if next(syncs) == 2:  # the marker's
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(common.os, "fsync", sync)
    with pytest.raises(common.UserError, match="No space"):
        common.save_checkpoint(tmp_path, new)
    assert sorted(tmp_path.iterdir()) == before
    np.testing.assert_equal(common.load_checkpoint(tmp_path).weights, old.weights)
    common.save_checkpoint(tmp_path, new)
    np.testing.assert_equal(common.load_checkpoint(tmp_path).weights, new.weights)


def states_of(folder, save, monkeypatch):
    """A copy of the folder as a kill would leave it, just before and just after each file operation of `save()`."""
    copies = []

    def copy():
        copies.append({path.name: path.read_bytes() for path in folder.glob("*")})

    def watch(patch, name):
        operation = getattr(os, name)

        def watched(*args, **options):
            copy()
            operation(*args, **options)
            copy()

        patch.setattr(os, name, watched)

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "remove", "rmdir", "mkdir", "fsync"):
            watch(patch, name)
        save()
    return [files for files, _ in itertools.groupby(copies)]


@pytest.mark.parametrize("has_moments", [(True, True, False), (True, False, True), (False, True, True)])
def test_a_save_that_is_killed_at_any_operation_leaves_the_old_or_the_new(has_moments, tmp_path, monkeypatch):
    """And so does the next save, over whatever that one left."""
    versions = []
    for step, kept in enumerate(has_moments):
        tokenizer = common.Tokenizer(common.shuffled(support.byte_tokenizer().pieces, step))
        moments = {"mu.x": np.full(9, step, np.float32)} if kept else {}
        versions.append(
            support.random_checkpoint(tokenizer, step, depth=1)._replace(moments=moments, run={"step": step})
        )

    def opened(files):
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        for name, data in files.items():
            (out / name).write_bytes(data)
        found = common.load_checkpoint(out, moments=True)
        wanted = versions[found.run["step"]]
        np.testing.assert_equal(found.weights | found.moments, wanted.weights | wanted.moments)
        assert found.tokenizer.pieces == wanted.tokenizer.pieces
        return found.run["step"]

    def killed_saves(step):
        return states_of(out, lambda: common.save_checkpoint(out, versions[step]), monkeypatch)

    common.save_checkpoint(out := tmp_path / "out", versions[0])
    states = killed_saves(1)
    assert len(states) > 8 and [step for step, _ in itertools.groupby(map(opened, states))] == [0, 1]
    for files in states:
        before = opened(files)
        assert [step for step, _ in itertools.groupby(map(opened, killed_saves(2)))] == [before, 2]


# ---- What users have stored. These files must never be written again.


@pytest.mark.parametrize("name", ["format_2", "format_3"])
def test_a_stored_file_opens_as_the_same_model(name, capsys):
    model = common.load_model(TESTS / name)
    assert (model.config.mlp_ratio, model.config.soft_cap, model.config.value_embeddings) == (1.5, 0, False)
    recorded = common.read_json(TESTS / "format_2.json")
    np.testing.assert_allclose(common.score(model, recorded["text"]), recorded["losses"], atol=1e-5)
    assert not capsys.readouterr().err


def test_the_stored_file_of_format_3_knows_other_weights_from_its_own():
    checkpoint = common.load_checkpoint(TESTS / "format_3")
    with pytest.raises(common.UserError, match="--other-code"):
        common.check_model(checkpoint._replace(saved=checkpoint.weights | {"lm_head": -checkpoint.weights["lm_head"]}))


@pytest.mark.parametrize(
    ("base", "tokens"), [("format_1/base", "format_1/tokens"), ("format_2/stages/base", "format_1/stopped/tokens")]
)
def test_a_stored_base_model_opens_whole(base, tokens, capsys):
    checkpoint = common.load_checkpoint(TESTS / base, moments=True)
    state = common.make_state(checkpoint.config, support.cpu_devices(), checkpoint)
    assert not capsys.readouterr().err
    for name, tree in {"weights": state.params, "moments": state.moments}.items():
        np.testing.assert_equal(common.host_arrays(tree), dict(np.load(checkpoint.folder / f"{name}.npz")))
    context = checkpoint.config.context
    rows = common.Corpus(TESTS / tokens, "val").sample_rows(4096, context, checkpoint.base.packing)
    measured = common.bits_per_byte(support.make_model(checkpoint), rows, common.Layout(8, context, 1))
    assert measured == pytest.approx(support.read_metrics(TESTS / base)[-1]["val_bpb"], rel=1e-5)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Work in a copy of the runs of format 2. The release that wrote them was given the commands below."""
    for name in ("format_1", "format_2"):
        shutil.copytree(TESTS / name, tmp_path / name)
    monkeypatch.chdir(tmp_path / "format_2" / "stages")


PRETRAIN = (
    "pretrain --data ../../format_1/stopped/tokens --depth 1 --aspect-ratio 24 --head-dim 8 --without value-embeddings "
    "smear backout --max-seq-len 32 --total-batch-size 256 --eval-tokens 4096 --num-iterations 12 --warmup-steps 2"
)
ROLLOUTS = "--num-iterations 1 --examples-per-step 2 --num-samples 2 --max-new-tokens 2 --eval-samples 1"
FINISHED = {
    "base": PRETRAIN,
    "mid": "midtrain --from base --data coins.jsonl:x3 identity:40 --fit-data --num-iterations 2",
    "sft": "sft --from mid --data coins.jsonl --fit-data --num-iterations 2",
    "rl": f"rl --from sft --data coins.jsonl --keep identity:40 {ROLLOUTS}",
}


@pytest.mark.parametrize("out", FINISHED)
def test_a_finished_stage_of_format_2_says_so_under_its_own_command(out, stored, capsys):
    before = killing.contents(Path(out))
    killing.train(*FINISHED[out].split(), "--out", out)
    assert "is finished" in capsys.readouterr().err and killing.contents(Path(out)) == before


def test_a_chat_model_of_format_2_starts_rl_though_it_has_no_record_of_what_it_was_taught(stored):
    assert killing.planned(*f"rl --from sft --data coins.jsonl --keep taught {ROLLOUTS} --out new".split())[0] == 1


def test_a_pretraining_stopped_under_format_2_ends_as_it_would_have(stored, capsys):
    killing.train(*PRETRAIN.split(), "--out", "stopped")
    assert "resuming from step 6" in capsys.readouterr().err
    found, expected = (support.read_metrics(Path(name)) for name in ("stopped", "base"))
    assert [line["loss"] for line in found] == pytest.approx([line["loss"] for line in expected], abs=1e-4)
    assert found[-1]["val_bpb"] == pytest.approx(expected[-1]["val_bpb"], abs=1e-4)


def test_a_pretraining_stopped_under_format_1_carries_on_by_todays_packing(tmp_path, capsys):
    """`unbroken.jsonl` is the same run, taken to its end by the release that stopped it, which drew other rows."""
    stopped = TESTS / "format_1" / "stopped"
    out = shutil.copytree(stopped / "run", tmp_path / "run")
    flags = ("--data", stopped / "tokens", *support.TINY, "--max-seq-len", 16, "--packing", "crop", "--out", out)
    flags += ("--num-iterations", 40, "--warmup-steps", 2)
    for change in (("--without", "soft-cap"), ("--optimizer", "adamw")):
        with pytest.raises(common.UserError, match="holds another run"):
            killing.train("pretrain", *flags, *change)
    killing.train("pretrain", *flags)
    notices = capsys.readouterr().err
    assert "resuming from step 20" in notices and "warning" not in notices
    expected = [json.loads(line)["loss"] for line in (stopped / "unbroken.jsonl").read_text().splitlines()]
    found = [line["loss"] for line in support.read_metrics(out)]
    assert len(found) == 40 and found[:20] == expected[:20] and max(found[20:]) < min(found[:15])
    assert common.load_checkpoint(out, moments=True).moments["count"] == 40  # so Adam's state was taken up
