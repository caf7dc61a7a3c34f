"""Tokens folders, and packing their documents into rows."""

import random
import shutil

import numpy as np
import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st
from test_common_checkpoints import damaged

import common
import tok

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
TOKENIZER = support.byte_tokenizer()


@seeded
@given(st.lists(st.integers(1, 40), min_size=1, max_size=60), st.booleans())
def test_best_fit_places_every_example_once(lengths, crop):
    examples = [common.Example(np.full(length, index)) for index, length in enumerate(lengths)]
    capacity = 16 if crop else 40
    rows = list(common.best_fit(examples, capacity, crop=crop))
    sizes = [sum(len(piece.tokens) for piece in row) for row in rows]
    assert sorted(piece.tokens[0] for row in rows for piece in row) == list(range(len(lengths)))
    assert max(sizes) <= capacity
    assert set(sizes[:-1]) <= {capacity} if crop else sum(sizes) == sum(lengths)


def test_cropping_takes_the_longest_that_fits_and_then_cuts_the_shortest():
    rows = common.best_fit([common.Example(np.full(length, length)) for length in (3, 9, 6, 20)], 10, crop=True)
    assert [[piece.tokens.tolist() for piece in row] for row in rows] == [[[9] * 9, [3]], [[6] * 6, [20] * 4]]


def test_each_epoch_draws_every_item_once_in_an_order_of_its_own():
    drawn = [item for step in range(10) for item in common.draw(range(15), 3, step, seed=0)]
    assert sorted(drawn[:15]) == sorted(drawn[15:]) == list(range(15)) and drawn[:15] != drawn[15:]


def make_tokens(folder, train, val):
    """A tokens folder with a token for each byte."""
    folder.mkdir()
    (folder / "bytes.tiktoken").write_bytes(TOKENIZER.serialize())
    data, val_data = support.write_jsonl(folder / "a.jsonl", train), support.write_jsonl(folder / "b.jsonl", val)
    tok.main(
        ["--data", data, "--val-data", val_data, "--tokenizer", folder / "bytes.tiktoken", "--out", folder / "out"]
    )
    return folder / "out"


def test_one_pass_of_rows_holds_every_token_once_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(tok, "_SHARD_CHARS", 5000)
    folder = make_tokens(tmp_path / "a", support.generated_text(100), ["Held out."])
    corpus = common.Corpus(folder, "train")
    rows = corpus.sample_rows(10**9, 50, "keep")
    whole = np.concatenate([document.tokens for document in corpus]).tolist()
    stretches = [np.concatenate([piece.tokens for piece in row[1:]]).tolist() for row in rows]
    assert len(list(folder.glob("train_*.tokens"))) > 2
    assert sorted(stretches) == sorted(whole[at : at + 50] for at in range(0, len(whole), 50))


# ---- Validation


def test_a_part_of_a_sorted_file_is_a_fair_and_fixed_sample_but_cropping_keeps_nanochats_order(tmp_path):
    subjects = [f"{n:04d} " + letter * 58 for letter in "az" for n in range(2000)]
    folder = make_tokens(tmp_path / "a", support.generated_text(5), subjects)

    def sample(packing):
        rows = common.Corpus(folder, "val").sample_rows(6400, 64, packing)
        return TOKENIZER.spoken([token for row in rows for piece in row for token in piece.tokens.tolist()])

    kept = sample("keep")
    assert kept == sample("keep") and 0.35 < kept.count("z") / (kept.count("a") + kept.count("z")) < 0.65
    assert sample("crop").startswith("0000 a") and "z" not in sample("crop")


def test_validation_depends_on_neither_training_shards_nor_batch_nor_devices(tmp_path):
    results = []
    for size, count, microbatch in ((10, 1, 3), (90, 4, 1)):
        folder = make_tokens(tmp_path / str(size), support.generated_text(size), support.generated_text(9, seed=1))
        rows = common.Corpus(folder, "val").sample_rows(640, 64, "keep")
        model = support.make_model(support.random_checkpoint(depth=1), count)
        results.append(common.bits_per_byte(model, rows, common.Layout(8, 64, microbatch)))
    assert results[0] == pytest.approx(results[1], rel=1e-6)


# ---- Damage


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


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("train_00000.tokens", lambda data: data[: len(data) // 2].ljust(len(data), b"\0"), "train_00000.* damaged"),
        ("train_00000.tokens", lambda _: b"", "train_00000.* damaged"),
        ("tokenizer.tiktoken", lambda _: b'# pattern "' + rb"\\s" * 200, "not a .tiktoken file"),
        ("tokenizer.tiktoken", lambda _: TOKENIZER.serialize(), "not the tokenizer that made"),
    ],
)
def test_a_damaged_file_is_refused_by_name(name, damage, cause, tiny_tokens, tmp_path):
    path = shutil.copytree(tiny_tokens, tmp_path / "tokens") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(common.UserError, match=cause):
        common.Corpus(path.parent, "train").sample_rows(8, 8, "keep")


def test_an_unfinished_folder_is_refused(tiny_tokens, tmp_path):
    folder = shutil.copytree(tiny_tokens, tmp_path / "tokens")
    (folder / "tokens.json").rename(folder / "progress.json")
    with pytest.raises(common.UserError, match="not a finished tokens folder"):
        common.Corpus(folder, "train")
