"""Every era of nanochat's model, as nanochat itself saved it."""

import collections
import os
import pickle
import shutil
import sys
import types
import zipfile

import import_nanochat
import jax.numpy as jnp
import numpy as np
import pytest
import support

import common
import pretrain


@pytest.fixture
def hub_folder(shared, tmp_path):
    def make(era):
        folder = shutil.copytree(shared / "golden" / "eras" / era, tmp_path / era, copy_function=shutil.copyfile)
        folder.chmod(0o755)
        shutil.copyfile(shared / "golden" / "tokenizer.pkl", folder / "tokenizer.pkl")
        return folder

    return make


def imported(folder, *flags):
    pretrain.main(["--import-nanochat", folder, "--out", folder / "out", "--overwrite", *flags])
    return common.load_checkpoint(folder / "out")


def arrays_in(folder):
    return import_nanochat.read_pt(folder / "model_000001.pt")


def logit_error(checkpoint, folder):
    recorded, model = np.load(folder / "logits.npz"), support.make_model(checkpoint)

    @common.row_program
    def last_four(config, devices, params, tokens):
        return common.logits(config, params["lm_head"], common.forward(config, devices, params, tokens)[0][:, -4:])

    tokens = common.split_rows(model.devices, recorded["inputs"].reshape(1, -1).astype(np.int32))
    found = last_four(model.config, model.devices, model.params, *tokens)
    return np.abs(np.asarray(found) - recorded["last_four"]).max()


@pytest.mark.parametrize("era", ["3a5e0bc", "aa530cd", "6ed7d1d"])
def test_each_era_is_told_from_its_arrays_and_gives_nanochats_logits(hub_folder, era, capsys):
    folder = hub_folder(era)
    assert logit_error(imported(folder), folder) < 1e-4
    assert f"commit {era}" in capsys.readouterr().err


@pytest.mark.parametrize("era", ["85b3e95", "324e69c"])
def test_where_the_arrays_fit_two_eras_it_asks(hub_folder, era):
    folder = hub_folder(era)
    with pytest.raises(common.UserError, match="two eras.*\n.*--era 85b3e95.*--era 324e69c"):
        imported(folder)
    assert not (folder / "out").exists()
    assert logit_error(imported(folder, "--era", era), folder) < 1e-4
    with pytest.raises(common.UserError, match="no model of the era a825e63"):
        imported(folder, "--era", "a825e63")


def test_a_folder_gives_its_newest_model_and_an_early_vocabulary_is_padded(hub_folder):
    folder = hub_folder("3a5e0bc")
    arrays = arrays_in(folder)
    np.savez(folder / "model_000020.npz", **{name: a[:265] if len(a) == 2048 else a for name, a in arrays.items()})
    meta = common.read_json(folder / "meta_000001.json")
    common.write_json(folder / "meta_000020.json", {"model_config": meta["model_config"] | {"vocab_size": 265}})
    (folder / "bytes.tiktoken").write_bytes(support.byte_tokenizer().serialize())
    head = imported(folder, "--tokenizer", folder / "bytes.tiktoken").weights["lm_head"]
    assert head.shape == (320, 48) and np.array_equal(head[:265], arrays["lm_head.weight"][:265])


@pytest.mark.parametrize(("name", "cause"), [("bigram_lambdas", "a bigram table"), ("v0_lambdas", "without gates")])
def test_a_short_lived_model_is_refused_by_name(hub_folder, name, cause):
    folder = hub_folder("aa530cd")
    np.savez(folder / "model_000002.npz", **arrays_in(folder), **{name: np.zeros(4)})
    shutil.copy(folder / "meta_000001.json", folder / "meta_000002.json")
    with pytest.raises(common.UserError, match=cause):
        imported(folder)


def test_the_earliest_model_chats_is_scored_and_is_tuned(hub_folder, tmp_path):
    folder = hub_folder("3a5e0bc")
    before = imported(folder)
    flags = ("--data", "identity:40", "--examples-per-step", 2, "--num-iterations", 2, "--out", tmp_path / "sft")
    support.run("sft", "--from", folder / "out", *flags)
    after = common.load_checkpoint(tmp_path / "sft")
    assert after.config == before.config and not np.array_equal(after.weights["lm_head"], before.weights["lm_head"])
    assert support.run("chat", "--from", folder / "out", "-p", "Hi", "--max-tokens", 4, "--seed", 0).stdout.strip()
    tasks = ("--tasks", "identity", "--max-per-task", 1, "--max-new-tokens", 4)
    assert "identity" in support.run("core_eval", "--from", folder / "out", *tasks).stdout


def test_mistakes_are_named_and_nothing_but_an_import_is_replaced(hub_folder, tmp_path):
    folder, other = hub_folder("3a5e0bc"), hub_folder("aa530cd")
    with pytest.raises(common.UserError, match="holds models in .*3a5e0bc and .*aa530cd"):
        imported(tmp_path)
    with pytest.raises(common.UserError, match="--depth"):
        imported(folder, "--depth", 4)
    (folder / "bytes.tiktoken").write_bytes(support.byte_tokenizer().serialize())
    with pytest.raises(common.UserError, match="2048 tokens, but its tokenizer has 265"):
        imported(folder, "--tokenizer", folder / "bytes.tiktoken")
    imported(folder)
    with pytest.raises(common.UserError, match="--overwrite"):
        pretrain.main(["--import-nanochat", other, "--out", folder / "out"])
    pretrain.main(["--import-nanochat", other, "--out", folder / "out", "--overwrite"])
    assert common.load_checkpoint(folder / "out").config.x0
    (folder / "out" / "notes.txt").touch()
    with pytest.raises(common.UserError, match="notes.txt is in the way"):
        imported(folder)
    (other / "model_000001.pt").write_bytes((folder / "model_000001.pt").read_bytes()[:999])
    with pytest.raises(common.UserError, match="cannot import .*model_000001.pt"):
        imported(other)
    (other / "tokenizer.pkl").unlink()
    with pytest.raises(common.UserError, match="--tokenizer"):
        imported(other)


# ---- Edited code


def test_an_edited_model_imports_nothing(hub_folder, monkeypatch):
    folder = hub_folder("3a5e0bc")
    monkeypatch.setattr(common, "activation", abs)
    with pytest.raises(common.UserError, match="was edited"):
        imported(folder)
    assert not (folder / "out").exists()


# ---- torch's files


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def save_like_torch(path, tensors, monkeypatch):
    """The zip that torch.save writes for a state dict, made without torch. Other values are pickled as they are."""

    def stand_in(module, name):
        """Pickle writes only the name, but checks that it leads somewhere."""
        if module not in modules:
            monkeypatch.setitem(sys.modules, module, modules.setdefault(module, types.ModuleType(module)))
        setattr(modules[module], name, type(name, (), {"__module__": module}))
        return getattr(modules[module], name)

    modules, state = {}, collections.OrderedDict()
    kinds = {"float32": stand_in("torch", "FloatStorage"), "bfloat16": stand_in("torch", "BFloat16Storage")}
    rebuild = stand_in("torch._utils", "_rebuild_tensor_v2")

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return value if isinstance(value, tuple) and value[:1] == ("storage",) else None

    with zipfile.ZipFile(path, "w") as archive:
        for key, (name, array) in enumerate(tensors.items()):
            state[name] = array
            if isinstance(array, np.ndarray):  # as a view: transposed, and three elements into its storage
                archive.writestr(f"model/data/{key}", bytes(3 * array.itemsize) + array.T.tobytes())
                storage = "storage", kinds[array.dtype.name], str(key), "cuda:0", 3 + array.size
                strides = (1, len(array))[: array.ndim]
                state[name] = Call(rebuild, storage, 3, array.shape, strides, False, collections.OrderedDict())
        state._metadata = {"": {"version": 1}}
        with archive.open("model/data.pkl", "w") as file:
            Pickler(file, protocol=2).dump(state)


def import_model(model, tokenizer, out):
    pretrain.main(["--import-nanochat", str(model), "--tokenizer", str(tokenizer), "--out", str(out)])
    return common.load_checkpoint(out)


@pytest.mark.parametrize("form", ["npz", "float32", "bfloat16"])
def test_a_compiled_model_and_a_pickled_tokenizer_import(shared, golden_checkpoint, tmp_path, monkeypatch, form):
    golden, trained = shared / "golden", common.load_checkpoint(golden_checkpoint)
    dtype = jnp.dtype("float32" if form == "npz" else form)
    arrays = {f"_orig_mod.{name}": a.astype(dtype) for name, a in np.load(golden / "model_000700.npz").items()}
    shutil.copy(golden / "meta_000700.json", tmp_path)
    if form == "npz":
        np.savez(model := tmp_path / "model_000700.npz", **arrays)
    else:
        save_like_torch(model := tmp_path / "model_000700.pt", arrays, monkeypatch)
    imported = import_model(model, golden / "tokenizer.pkl", tmp_path / "out")
    assert imported.config == common.Config(4, 64, 2, 2, 256, 2048, "SSSL")
    assert imported.tokenizer.serialize() == (golden / "tokenizer.tiktoken").read_bytes()
    for name, weight in trained.weights.items():
        np.testing.assert_array_equal(imported.weights[name], weight.astype(dtype).astype(np.float32), strict=True)


@pytest.mark.parametrize("carrier", ["tokenizer.pkl", "model_1.pt", "model_1.npz"])
def test_no_imported_file_can_run_code(tmp_path, monkeypatch, carrier):
    marker = tmp_path / "marker"
    payload = Call(os.mkdir, str(marker))
    pickle.loads(pickle.dumps(payload))
    marker.rmdir()  # so it does work on a reader that trusts it

    (tmp_path / "tokenizer.pkl").write_bytes(pickle.dumps(payload))
    (tmp_path / "tokenizer.tiktoken").write_bytes(support.byte_tokenizer().serialize())
    save_like_torch(tmp_path / "model_1.pt", {"lm_head.weight": payload}, monkeypatch)
    np.savez(tmp_path / "model_1.npz", weight=np.array([payload]))
    model, tokenizer = ("model_1.pt", carrier) if carrier.endswith(".pkl") else (carrier, "tokenizer.tiktoken")
    with pytest.raises(common.UserError, match=f"cannot import .*{carrier}.*(refused|allow_pickle)"):
        import_model(tmp_path / model, tmp_path / tokenizer, tmp_path / "out")
    assert not marker.exists()
