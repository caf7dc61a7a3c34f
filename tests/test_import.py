"""Every era of nanochat's model, as nanochat itself saved it."""

import shutil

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
    return {
        name: array.astype(np.float32) for name, array in support.NANOCHAT._read_pt(folder / "model_000001.pt").items()
    }


def logit_error(checkpoint, folder):
    recorded, model = np.load(folder / "logits.npz"), support.make_model(checkpoint)

    @common.row_program
    def last_four(config, devices, params, tokens):
        return common.logits(config, params["lm_head"], common.forward(config, devices, params, tokens)[0][:, -4:])

    tokens = common.split_rows(model.devices, recorded["inputs"].reshape(1, -1).astype(np.int32))
    found = last_four(model.config, model.devices, model.params, *tokens)
    return np.abs(np.asarray(found) - recorded["last_four"]).max()


@pytest.mark.parametrize("era", ["3a5e0bc", "aa530cd", "85b3e95", "6ed7d1d"])
def test_each_era_is_told_from_its_arrays_and_gives_nanochats_logits(hub_folder, era, capsys):
    folder = hub_folder(era)
    assert logit_error(imported(folder), folder) < 1e-4
    notices = capsys.readouterr().err
    assert f"commit {era}" in notices and ("--era 324e69c" in notices) == (era == "85b3e95")


def test_the_era_that_looks_like_another_can_be_chosen(hub_folder):
    folder = hub_folder("324e69c")
    assert logit_error(imported(folder, "--era", "324e69c"), folder) < 1e-4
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


def test_a_portable_tokenizer_keeps_its_pattern_and_a_portable_model_needs_it(tiny_tokens, tmp_path):
    text = support.write_jsonl(tmp_path / "a.jsonl", support.generated_text(100))
    support.run("tok", "--data", text, "--vocab-size", 320, "--portable", "--out", tmp_path / "tokens")
    portable, usual = (common.Corpus(folder, "val").tokenizer for folder in (tmp_path / "tokens", tiny_tokens))
    assert (portable.pattern, usual.pattern) == (common.PORTABLE_PATTERN, common.SPLIT_PATTERN)
    assert not any(piece.isdigit() and len(piece) > 1 for piece in portable.pieces)
    pieces = [*support.byte_tokenizer().pieces, b"12"]
    common.save_checkpoint(tmp_path / "a", support.random_checkpoint(common.Tokenizer(pieces, portable.pattern)))
    assert common.load_checkpoint(tmp_path / "a").tokenizer.encode("12") == [49, 50]
    assert common.Tokenizer(pieces).encode("12") == [256]
    with pytest.raises(common.UserError, match="needs tokens from tok.py --portable"):
        pretrain.main(["--data", tiny_tokens, "--portable", "--out", tmp_path / "base"])
