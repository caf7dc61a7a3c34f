import errno
import os
import shutil

import msgpack
import numpy as np
import pytest
import support

import common

VERSION_1 = support.ROOT / "tests" / "format_1"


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
    with pytest.raises(common.UserError, match="step_000002 is damaged"):
        common.load_checkpoint(folder / "step_000002")


def test_a_folder_without_its_marker_does_not_count(folder):
    (folder / "step_000002" / "checkpoint.msgpack").unlink()
    assert common.load_checkpoint(folder).run["step"] == 1


def test_a_full_disk_is_a_clear_error_that_costs_no_checkpoint(folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(common.UserError, match=r"weights\.npz\.new: No space left"):
        common.save_checkpoint(folder / "step_000003", at_step(3))
    assert sorted(path.name for path in folder.iterdir()) == ["step_000001", "step_000002"]
    assert common.load_checkpoint(folder).run["step"] == 2


def test_a_newer_format_is_refused_and_not_called_damaged(folder):
    marker = folder / "step_000002" / "checkpoint.msgpack"
    record = common._read_marker(marker) | {"format": common._CHECKPOINT_FORMAT + 1}
    marker.write_bytes(msgpack.packb(record | {"checksum": common._digest(msgpack.packb(record))}))
    with pytest.raises(common.UserError, match="needs a newer jaxchat"):
        common.load_checkpoint(folder)


def test_the_stored_file_of_format_2_opens_as_the_same_model(capsys):
    """Its probe was recorded by other source than today's, so it is run again."""
    model = common.load_model(support.ROOT / "tests" / "format_2")
    assert (model.config.mlp_ratio, model.config.soft_cap, model.config.value_embeddings) == (1.5, 0, False)
    recorded = common.read_json(support.ROOT / "tests" / "format_2.json")
    np.testing.assert_allclose(common.score(model, recorded["text"]), recorded["losses"], atol=1e-5)
    assert not capsys.readouterr().err


def test_the_stored_files_of_format_1_open_whole(capsys):
    """These files must never be written again: they stand for what users have stored."""
    checkpoint = common.load_checkpoint(VERSION_1 / "base", moments=True)
    state = common.make_state(checkpoint.config, support.cpu_devices(), checkpoint)
    assert not capsys.readouterr().err
    for name, tree in {"weights": state.params, "moments": state.moments}.items():
        (path,) = VERSION_1.glob(f"base/step_*/{name}.npz")
        np.testing.assert_equal({key: np.asarray(x) for key, x in common._named(tree).items()}, dict(np.load(path)))
    rows = common.Corpus(VERSION_1 / "tokens", "val").first_rows(512, 64, checkpoint.base.packing)
    measured = common.bits_per_byte(support.make_model(checkpoint), rows, common.Layout(8, 64, 1))
    assert measured == pytest.approx(support.read_metrics(VERSION_1 / "base")[-1]["val_bpb"], rel=1e-5)
