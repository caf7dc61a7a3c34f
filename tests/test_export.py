"""tools/export.py, as far as it can be checked without the programs that it writes for. Those are in tests/interop."""

import dataclasses
import functools
import json
import os
import pickle
import resource
import sys

import export
import gguf
import jax
import numpy as np
import pytest
import safetensors.numpy
import support
import tokenizers

import common
import pretrain
import tok

NO_PARTS = dict.fromkeys(("value_embeddings", "smear", "backout", "x0"), False)
PLAIN = NO_PARTS | {"soft_cap": 0}
BYTES = support.byte_tokenizer().pieces


def saved(folder, pieces=(b"th", b"the"), pattern=common.PORTABLE_PATTERN, weights=(), **shape):
    checkpoint = support.random_checkpoint(common.Tokenizer([*BYTES, *pieces], pattern), scale=0.3, **shape)
    checkpoint.weights.update(weights)
    common.save_checkpoint(folder, checkpoint)
    return folder


def run(parent, kind, out):
    export.main(["--from", parent, "--format", kind, "--out", out])
    return out


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def there_and_back(parent, folder):
    pretrain.main(["--import-nanochat", run(parent, "nanochat", folder / "theirs"), "--out", folder / "back"])
    return common.load_checkpoint(folder / "back")


def logits_of(checkpoint):
    config, _, devices, params = support.make_model(checkpoint)

    def logits(params):
        hidden, _ = common.forward(config, devices, params, jax.numpy.arange(config.context)[None])
        return common.logits(config, params["lm_head"], hidden)

    return jax.jit(logits)(params)


@pytest.fixture(scope="module")
def portable(once):
    return once("portable", lambda folder: saved(folder, **PLAIN))


# ---- nanochat


def test_export_then_import_gives_the_same_model(golden_checkpoint, tmp_path):
    before, after = common.load_checkpoint(golden_checkpoint), there_and_back(golden_checkpoint, tmp_path)
    assert (after.config, after.tokenizer.fingerprint) == (before.config, before.tokenizer.fingerprint)
    np.testing.assert_equal(after.weights, before.weights)


def test_the_arrays_have_nanochats_own_names(shared, golden_checkpoint):
    checkpoint = common.load_checkpoint(golden_checkpoint)
    found = dict(export._nanochat_arrays(checkpoint, checkpoint.config))
    np.testing.assert_equal(found, dict(np.load(shared / "golden" / "model_000700.npz")))


SMALLER = {"mlp_ratio": 2.5, "smear_channels": 8, "value_gate_channels": 4, "value_gate_scale": 2.0}


@pytest.mark.parametrize("shape", [NO_PARTS, SMALLER])
def test_nanochat_holds_a_model_with_fewer_or_smaller_parts(shape, tmp_path):
    before = common.load_checkpoint(saved(tmp_path / "ours", **shape))
    after = there_and_back(tmp_path / "ours", tmp_path)
    assert after.config == common.Config(2, 32, 2, 1, 64, 267, "SL")
    assert after.tokenizer.pattern == common.PORTABLE_PATTERN
    np.testing.assert_allclose(logits_of(after), logits_of(before), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [("rotary_base", 10_000), ("qk_gain", 1), ("soft_cap", 0), ("soft_cap", 20), ("mlp_ratio", 5)]
    + [("smear_channels", 25), ("value_gate_channels", 32), ("gated_mlp", True), ("qk_norm", False)],
)
def test_nanochat_refuses_what_its_code_fixes(name, value):
    with pytest.raises(common.UserError, match=f"it has {name} {value} "):
        export._nanochat_config(common.Config(2, 32, 2, 1, 64, 265, "SL", **{name: value}))


def test_nanochat_refuses_a_model_too_narrow_for_its_gates():
    with pytest.raises(common.UserError, match="a width of 16"):
        export._nanochat_config(common.Config(2, 16, 2, 1, 64, 265, "SL", **NO_PARTS))


def test_nanochat_refuses_another_short_window():
    with pytest.raises(common.UserError, match=r"windows \[9, 64\] \(not \[128, 64\]"):
        export._nanochat_config(common.Config(2, 32, 2, 1, 64, 265, "SL", 9))


# ---- transformers and llama.cpp


def test_the_tokenizer_file_gives_our_tokens(shared, golden_checkpoint, tmp_path):
    out = run(golden_checkpoint, "hf", tmp_path)
    assert "modeling_jaxchat.py" in files_in(out)
    theirs = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    ours = common.load_checkpoint(golden_checkpoint).tokenizer
    text = (support.ROOT / "chat.py").read_text().replace("<|", "") + " 東京 🙂 1234567 \u00ad\r\n"
    assert theirs.encode(text).ids == [ours.special.bos, *ours.encode(text)]
    assert [theirs.token_to_id(f"<|{name}|>") for name in ours.special._fields] == list(ours.special)


def test_words_keep_their_marks_in_transformers_and_nanochat(tmp_path):
    text = "தமிழ் नमस्ते cafe\u0301 1234 \u0301x ❤\ufe0f! " + "a" * 7
    pieces = [word[:end] for word in text.encode().split() for end in range(2, len(word) + 1)]
    ours = common.load_tokenizer(saved(tmp_path / "ours", pieces, tok.MARKS_PATTERN))
    assert len(ours.encode("தமிழ்")) == 1
    theirs = tokenizers.Tokenizer.from_file(str(run(tmp_path / "ours", "hf", tmp_path / "hf") / "tokenizer.json"))
    assert theirs.encode(text).ids[1:] == ours.encode(text)
    pickled = run(tmp_path / "ours", "nanochat", tmp_path / "nanochat") / "tokenizer" / "tokenizer.pkl"
    assert pickle.loads(pickled.read_bytes()).encode(text) == ours.encode(text)


def test_both_formats_hold_the_same_arrays_without_the_padding(portable, tmp_path):
    out = run(portable, "hf", tmp_path / "hf")
    assert not list(out.glob("*.py")) and "auto_map" not in json.loads((out / "config.json").read_text())
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    arrays = safetensors.numpy.load_file(out / "model.safetensors")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(run(portable, "gguf", out / "m.gguf")).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    np.testing.assert_equal(tensors, {names.get_name(k, [".weight"]): v for k, v in arrays.items()})
    assert tensors["output.weight"].shape == tensors["token_embd.weight"].shape == (267, 32)


def test_the_order_of_a_weight_in_memory_does_not_matter(portable, tmp_path):
    weights = {name: np.asfortranarray(weight) for name, weight in common.load_checkpoint(portable).weights.items()}
    outs = (
        run(portable, "hf", tmp_path / "a"),
        run(saved(tmp_path / "f", weights=weights, **PLAIN), "hf", tmp_path / "b"),
    )
    np.testing.assert_equal(*(safetensors.numpy.load_file(out / "model.safetensors") for out in outs))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"value_embeddings": True, "smear": True}, "value_embeddings, smear"),
        ({"backout": True, "x0": True, "soft_cap": 15}, "backout, x0, soft_cap"),
        ({"short_window": 62}, "short windows"),
        ({"short_window": 63}, None),
    ],
)
def test_what_a_llama_lacks_is_named(change, reason):
    checkpoint = support.random_checkpoint(**PLAIN | change)
    assert (", ".join(export._beyond_llama(checkpoint.config, checkpoint.weights)) or None) == reason


@pytest.mark.parametrize("lambdas", [(-1.1, 0.7), (1.0, 0.1), (1e-3, 1.0), (1.0, 1e-4), (0.0, 1.0)])
def test_lambdas_are_refused_just_when_folding_them_moves_the_logits(lambdas):
    checkpoint = support.random_checkpoint(scale=0.3, **PLAIN)
    checkpoint.weights["resid_lambdas"][:] = lambdas
    is_exact = False
    if min(map(abs, lambdas)):
        folded = checkpoint.weights | {"resid_lambdas": np.sign(np.float32(lambdas))}
        for index, scale in enumerate(np.abs(np.cumprod(np.float32(lambdas)))):
            folded |= {name: folded[name] / scale for name in (f"layers.{index}.attn_proj", f"layers.{index}.mlp_proj")}
        is_exact = np.abs(logits_of(checkpoint._replace(weights=folded)) - logits_of(checkpoint)).max() < 1e-4
    assert is_exact == (min(map(abs, lambdas)) > 0.01)
    assert is_exact == (not export._beyond_llama(checkpoint.config, checkpoint.weights))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"pattern": common.SPLIT_PATTERN}, "made without --portable"),
        ({"pattern": tok.MARKS_PATTERN}, "made without --portable"),
        ({"pieces": [b"th", b"abc"]}, "no merge makes"),
        ({"pieces": [b"bc", b"ab", b"cd", b"abcd"]}, "no merge makes"),
    ],
)
def test_gguf_refuses_a_tokenizer_that_llama_cpp_would_read_otherwise(options, reason, tmp_path):
    with pytest.raises(common.UserError, match=reason) as refusal:
        run(saved(tmp_path / "ours", **options, **PLAIN), "gguf", tmp_path / "out" / "model.gguf")
    assert "PORTABLE=1" in str(refusal.value)
    assert len(str(refusal.value).splitlines()) == 2 and not files_in(tmp_path / "out")


def test_a_portable_tokenizer_keeps_its_pattern_and_a_portable_model_needs_it(tiny_tokens, tmp_path):
    text = support.write_jsonl(tmp_path / "a.jsonl", support.generated_text(100))
    support.run("tok", "--data", text, "--vocab-size", 320, "--portable", "--out", tmp_path / "tokens")
    portable, usual = (common.Corpus(folder, "val").tokenizer for folder in (tmp_path / "tokens", tiny_tokens))
    assert (portable.pattern, usual.pattern) == (common.PORTABLE_PATTERN, tok.MARKS_PATTERN)
    assert not any(piece.isdigit() and len(piece) > 1 for piece in portable.pieces)
    pieces = [*support.byte_tokenizer().pieces, b"12"]
    common.save_checkpoint(tmp_path / "a", support.random_checkpoint(common.Tokenizer(pieces, portable.pattern)))
    assert common.load_checkpoint(tmp_path / "a").tokenizer.encode("12") == [49, 50]
    assert common.Tokenizer(pieces).encode("12") == [256]
    with pytest.raises(common.UserError, match="needs tokens from tok.py --portable"):
        pretrain.main(["--data", tiny_tokens, "--portable", "--out", tmp_path / "base"])


# ---- Edited code


def test_a_checkpoint_of_other_model_code_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as edit:
        edit.setattr(common, "activation", abs)
        edit.setattr(common, "_probe", functools.partial(common._probe))  # so that JAX traces it again
        saved(tmp_path / "edited", depth=1, **PLAIN)
        with pytest.raises(common.UserError, match="was edited"):  # by the code that trained it
            run(tmp_path / "edited", "hf", tmp_path / "out")
    with pytest.raises(common.UserError, match="other model code"):  # and by the unedited code
        run(tmp_path / "edited", "hf", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_unknown_setting_is_refused(portable):
    checkpoint = common.load_checkpoint(portable)
    wider = dataclasses.make_dataclass("Config", [("sinks", int, 0)], bases=(common.Config,), frozen=True)
    with pytest.raises(common.UserError, match="the setting sinks"):
        export._check_known(checkpoint._replace(config=wider(**dataclasses.asdict(checkpoint.config))))


def test_a_new_weight_is_refused(portable, monkeypatch):
    def param_specs(config):
        specs = unedited(config)
        return specs | {"head_gain": specs["resid_lambdas"]}

    checkpoint, unedited, embed = common.load_checkpoint(portable), common.param_specs, common.embed
    monkeypatch.setattr(common, "param_specs", param_specs)
    monkeypatch.setattr(common, "embed", lambda *args: embed(*args) * args[2]["head_gain"][0])
    with pytest.raises(common.UserError, match="was edited"):
        export._check_known(checkpoint)


def test_an_edited_chat_format_is_refused(portable, tmp_path, monkeypatch):
    monkeypatch.setattr(common.Tokenizer, "prompt", lambda self, messages: self.render(messages).tokens.tolist())
    with pytest.raises(common.UserError, match="chat format"):
        run(portable, "hf", tmp_path)


# ---- The command


@pytest.mark.parametrize(
    ("kind", "out", "theirs"),
    [
        ("hf", ".", "notes.txt"),
        ("gguf", "m.gguf", "m.gguf"),
        ("gguf", "m.gguf", "m.Modelfile"),
    ],
)
def test_nothing_is_replaced(portable, kind, out, theirs, tmp_path):
    (tmp_path / theirs).write_text("mine")
    with pytest.raises(common.UserError, match=f"{theirs} is in the way"):
        run(portable, kind, tmp_path / out)
    assert files_in(tmp_path) == [theirs] and (tmp_path / theirs).read_text() == "mine"


def test_a_file_is_not_taken_for_a_folder(portable, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(common.UserError, match="file is in the way"):
        run(portable, "hf", tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"


def test_a_missing_package_is_named(portable, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(common.UserError, match="needs gguf; use ./run.sh export"):
        run(portable, "gguf", tmp_path / "m.gguf")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("kind", ["nanochat", "hf", "gguf"])
def test_a_full_disk_leaves_no_file(kind, portable, golden_checkpoint, tmp_path):
    parent, limits = golden_checkpoint if kind == "nanochat" else portable, resource.getrlimit(resource.RLIMIT_FSIZE)
    run(parent, kind, tmp_path / "whole" / f"model.{kind}")
    with pytest.raises(OSError):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            run(parent, kind, tmp_path / "out" / f"model.{kind}")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not files_in(tmp_path / "out")


def test_what_a_killed_export_left_is_not_taken_for_part_of_the_next(portable, tmp_path):
    (left := tmp_path / f".{tmp_path.name}.jaxchat-partial" / "files").mkdir(parents=True)
    (left / "modeling_jaxchat.py").write_text("half")
    with common.lock_folder(left.parent), pytest.raises(common.UserError, match="another run"):  # it is still alive
        run(portable, "hf", tmp_path)
    names = "chat_template.jinja config.json generation_config.json model.safetensors"
    names += " tokenizer.json tokenizer_config.json"
    assert files_in(run(portable, "hf", tmp_path)) == names.split()


def test_the_command_refuses_in_two_lines(golden_checkpoint, tmp_path):
    done = support.run(
        "tools/export", "--from", golden_checkpoint, "--format", "gguf", "--out", tmp_path / "m.gguf", status=1
    )
    cause, cure = done.stderr.splitlines()
    assert "value_embeddings" in cause and "PORTABLE=1" in cure and not os.listdir(tmp_path)
