"""tok.py: its merges, what it holds out, and the folder that it writes."""

import contextlib
import itertools
import json
import random
import shutil
import subprocess
import sys
import textwrap
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import regex
import rustbpe
import support
from hypothesis import given, settings
from hypothesis import strategies as st

import common
import tok

CASES = support.ROOT / "tests" / "cases" / "text"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def run(data, out, *flags):
    tok.main(["--data", *(data if isinstance(data, list) else [data]), "--out", out, "--vocab-size", 280, *flags])
    return out


def documents(folder, split):
    corpus = common.Corpus(folder, split)
    return [corpus.tokenizer.decode(document.tokens[1:].tolist()) for document in corpus]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != ".lock"}


def count(*texts, pattern=common.SPLIT_PATTERN):
    return tok.count_words(texts, pattern)


def count_slowly(*texts, pattern=common.SPLIT_PATTERN):
    return Counter(found[0] for text in texts for found in regex.finditer(pattern, text))


@pytest.fixture
def data(tmp_path):
    return support.write_jsonl(tmp_path / "a.jsonl", support.generated_text(100))


@pytest.fixture
def val(tmp_path):
    return "--val-data", support.write_jsonl(tmp_path / "val.jsonl", ["Held out."])


@pytest.fixture
def cuts(monkeypatch):
    """The groups of texts that were cut at spaces: a sample, and then all of them if that went well."""
    groups, cut = [], tok._count_pieces
    monkeypatch.setattr(tok, "_count_pieces", lambda texts: groups.append(texts) or cut(texts))
    return groups


# ---- Merges


@seeded
@given(st.lists(st.text(st.sampled_from("ab's  1.\0\n\r\t\x1c\xa0\u2003é\u0301🙂"), max_size=60), max_size=3))
def test_cutting_at_spaces_changes_no_word_of_our_patterns(texts):
    pieces = [f" {piece}".removeprefix(tok._START) for piece in tok._count_pieces(texts).elements()]
    for pattern in (common.SPLIT_PATTERN, common.PORTABLE_PATTERN, tok.MARKS_PATTERN):
        assert count_slowly(*pieces, pattern=pattern) == count_slowly(*texts, pattern=pattern)


def test_the_fast_word_count_knows_all_white_space_and_keeps_texts_apart(cuts):
    spaces = regex.findall(r"\s", "".join(map(chr, range(0x110000))))
    texts = ["", " ", " a", "b ", " c", *(f"a{space}  b{space} {space} c" for space in spaces), ""]
    assert count(*texts) == count_slowly(*texts)
    assert cuts == [texts, texts]


@pytest.mark.parametrize(
    ("pattern", "is_fast"),
    [(r"\w+(?: \w+)?|\W", False), (r"(a|b) (c)|.", False), (r"( ?)\w+|.", False), (tok.MARKS_PATTERN, True)],
)
def test_any_pattern_is_counted_rightly_and_the_fast_way_if_it_can_be(cuts, pattern, is_fast):
    texts = ["one two three four", "a c b c 1234"]
    assert count(*texts, pattern=pattern) == count_slowly(*texts, pattern=pattern)
    assert len(cuts) == 1 + is_fast


def test_rare_words_are_sampled_to_bound_memory_and_frequent_ones_are_exact(monkeypatch):
    rng = random.Random(0)
    texts = ["".join(rng.choices("天地玄黄宇宙洪荒", k=9)) + " the end" for _ in range(4000)]
    exact = count(*texts)
    monkeypatch.setattr(tok, "_MAX_WORD_BYTES", 30_000)
    sampled = count(*texts)
    assert len(" ".join(sampled).encode()) <= 30_000 and sampled[" the"] == exact[" the"] == 4000
    assert sampled.total() == pytest.approx(exact.total(), rel=0.05)


@pytest.mark.parametrize("alphabet", ["ab ", "aaab  \n", "abcdefgh12 '.,\t\r\n", "aé한🙂\u0661 \u00a0\u2003\x1c\x85\n"])
def test_merges_equal_rustbpes_on_text_full_of_ties_and_runs(alphabet):
    rng = random.Random(alphabet)
    texts = ["".join(rng.choices(alphabet, k=rng.randrange(80))) for _ in range(150)]
    words = count(*texts)
    assert words == count_slowly(*texts)
    reference = rustbpe.Tokenizer()
    reference.train_from_iterator(iter(texts), 500, pattern=common.SPLIT_PATTERN)
    expected = [bytes(piece) for piece, _ in sorted(reference.get_mergeable_ranks(), key=lambda pair: pair[1])]
    assert len(expected) > 400
    assert tok.learn_merges(words, 500) == expected


def test_golden_merges(shared, tmp_path, val):
    shard = shared / "data" / "corpus" / "shard_00000.parquet"
    out = run(shard, tmp_path / "out", *val, "--vocab-size", 2048, "--no-keep-marks")
    assert (out / "tokenizer.tiktoken").read_bytes() == (shared / "golden" / "tokenizer.tiktoken").read_bytes()


@seeded
@given(st.text(), st.text())
def test_any_text_survives_the_tokenizer(training, text):
    words = count(training, text, pattern=tok.MARKS_PATTERN)
    tokenizer = common.Tokenizer(tok.learn_merges(words, 300), tok.MARKS_PATTERN)
    tokens = tokenizer.encode(text + "<|bos|>")
    assert tokenizer.decode(tokens) == text + "<|bos|>"
    assert max(tokens) < tokenizer.special.bos


@pytest.mark.parametrize("unit", ["a", " ", "\n", "ab1.", "한"])
def test_a_megabyte_with_no_word_break_is_encoded_whole(unit):
    tokenizer = common.Tokenizer(tok.learn_merges(count(unit * 999), 262), tok.MARKS_PATTERN)
    text = unit * (1_100_000 // len(unit)) + "x"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_marks_pattern_changes_only_text_with_marks():
    plain, marked = "It's 2024,  naïve (so)!\n\n 中文。", "हिन्दी में, 2\u20e3 \u0301a e\u0301! ❤\ufe0f?"
    assert regex.findall(tok.MARKS_PATTERN, plain) == regex.findall(common.SPLIT_PATTERN, plain)
    words = regex.findall(tok.MARKS_PATTERN, marked)
    assert "".join(words) == marked and words[:2] == ["हिन्दी", " में"]


def test_words_keep_their_marks_unless_another_pattern_is_asked_for_or_stored(tmp_path, val):
    def tokenize(name, *flags):
        return common.Corpus(
            run(CASES / "combining_marks.txt", tmp_path / name, "--vocab-size", 600, *val, *flags), "train"
        )

    kept, cut = tokenize("kept"), tokenize("cut", "--no-keep-marks")
    assert kept.size < cut.size / 3
    assert (kept.tokenizer.pattern, cut.tokenizer.pattern) == (tok.MARKS_PATTERN, common.SPLIT_PATTERN)
    assert tokenize("kept", "--keep-marks").fingerprint == kept.fingerprint
    assert tokenize("given", "--tokenizer", tmp_path / "cut").fingerprint == cut.fingerprint
    assert tokenize("portable", "--keep-marks", "--portable").tokenizer.pattern == common.PORTABLE_PATTERN
    with pytest.raises(common.UserError, match="--no-keep-marks was True"):
        tokenize("cut")
    with pytest.raises(common.UserError, match="is not portable"):
        tokenize("other", "--tokenizer", tmp_path / "cut", "--portable")


# ---- Documents


def test_one_book_is_split_the_same_way_each_time_and_nothing_is_lost(tmp_path):
    book = "\n".join(support.generated_text(500)) + " zyzzyva" * 30
    (tmp_path / "book.txt").write_text(book)
    out = run(tmp_path / "book.txt", tmp_path / "a", "--vocab-size", 32768)
    train, val = documents(out, "train"), documents(out, "val")
    beside = run(tmp_path / "book.txt", tmp_path)
    assert (documents(beside, "train"), documents(beside, "val")) == (train, val)
    assert "".join(itertools.chain(*itertools.zip_longest(val, train, fillvalue=""))) == book
    assert 0.95 < sum(map(len, train)) / len(book) < 0.99
    assert b" zyzzyva" in common.load_tokenizer(out).pieces  # merges come from the tail too


def test_a_source_takes_a_count_and_repeats(data, tmp_path, val):
    assert documents(run(f"{data}:3:x2", tmp_path / "out", *val), "train") == support.generated_text(3) * 2


def test_a_folder_is_read_for_its_extensions_and_column_but_not_its_validation_file(tmp_path):
    (folder := tmp_path / "text").mkdir()
    support.write_jsonl(folder / "a.jsonl", [{"body": "Trained."}])
    support.write_jsonl(folder / "b.jsonl", [{"body": "Held out."}, {"body": "In its file."}])
    (folder / "c.txt").write_text("Not asked for.")
    flags = "--val-data", f"{folder}/b.jsonl:1", "--extensions", ".jsonl"
    with pytest.raises(common.UserError, match="line 1: no 'text' among"):
        run(folder, tmp_path / "out", *flags)
    assert documents(run(folder, tmp_path / "out", *flags, "--text-column", "Body"), "train") == ["Trained."]


def test_climbmix_is_known_by_its_shards_numbers_and_has_its_own_validation(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCHAT_DATA", str(tmp_path))
    (folder := tmp_path / "base_data_climbmix").mkdir()
    for number, texts in {0: ["a", "b", "c"], 1: ["held", "d"], 6542: ["held"]}.items():
        pq.write_table(pa.table({"text": texts}), folder / f"shard_{number:05d}.parquet")
    out = run("climbmix:2", tmp_path / "out")
    assert (documents(out, "train"), documents(out, "val")) == (["a", "b", "c", "d"], ["held"])
    recipe = common.read_json(out / "tokens.json")["recipe"]
    assert recipe["--data"] + recipe["--val-data"] == ["climbmix-0-1:all:x1", "climbmix-6542-6542:all:x1"]


@pytest.mark.parametrize("has_converter", [True, False])
def test_endoftext_parts_documents(tmp_path, val, monkeypatch, has_converter):
    monkeypatch.setattr(common, "has_tool", lambda name: has_converter)
    (tmp_path / "a.txt").write_text("Un.\n<|endoftext|>\nDeux é.<|endoftext|> \n", "utf-8-sig", newline="\r\n")
    rows = support.write_jsonl(tmp_path / "b.jsonl", [{"text": "Three.<|endoftext|>Four.", "id": 1}, "Five."])
    out = run([tmp_path / "a.txt", rows], tmp_path / "out", *val)
    assert documents(out, "train") == ["Un.", "Deux é.", "Three.", "Four.", "Five."]


def test_a_separator_must_be_in_the_text(tmp_path, val):
    (path := tmp_path / "a.txt").write_text("One.\n\nTwo.<|endoftext|>Three.")
    with pytest.raises(common.UserError, match="nowhere in the text"):
        run(path, tmp_path / "a", *val, "--separator", r"\n\n")
    assert documents(run(path, tmp_path / "a", *val, "--separator", "\n\n"), "train") == ["One.", "Two.", "Three."]
    assert len(documents(run(path, tmp_path / "b", *val, "--separator", "<|endoftext|>"), "train")) == 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"caf\xe9", "a.txt is not UTF-8"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "a.jsonl is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2: no text under 'text'"),
        ("a.txt", b" \n", "a.txt holds no text"),
    ],
)
def test_without_the_converter_a_bad_file_is_named(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(common, "has_tool", lambda name: False)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(common.UserError, match=cause):
        run(tmp_path / name, tmp_path / "out")


def test_it_runs_with_common_alone_and_no_pyarrow(data, tmp_path):
    root = support.copy_alone("tok", tmp_path / "alone")
    program = "import sys; sys.modules['pyarrow'] = None; import tok; tok.main(sys.argv[1:])"
    flags = ["--data", data, "--vocab-size", "280", "--out", tmp_path / "a"]
    subprocess.run([sys.executable, "-c", program, *flags], cwd=root, check=True)
    assert contents(tmp_path / "a")["train_00000.tokens"] == contents(run(data, tmp_path / "b"))["train_00000.tokens"]


# ---- Holding out


@pytest.mark.parametrize("flags", [(), ("--val-data", CASES / "part_of_twice.jsonl")])
def test_a_document_that_occurs_twice_is_held_out_or_trained_on_but_never_both(tmp_path, flags):
    out = run(CASES / "twice.jsonl", tmp_path, *flags)
    texts = [json.loads(line)["text"] for line in (CASES / "twice.jsonl").read_text().splitlines()]
    val = documents(out, "val")
    assert len(val) >= 6 and set(val) < set(texts)
    assert documents(out, "train") == [text for text in texts if text not in val]


@pytest.mark.parametrize("seed", range(12))
def test_nothing_held_out_is_trained_on_wherever_it_recurs(tmp_path, seed):
    """Every word is written once, in one text, and those texts recur in several sources and forms."""
    rng, words = random.Random(seed), map("w{}.".format, itertools.count())

    def text(lines, least, most):
        return "\n".join(" ".join(itertools.islice(words, rng.randint(least, most))) for _ in range(lines))

    # Alone, a document may have any form. Within another it is known by its lines, twelve words at a time.
    alone = [text(1, 1, 5) for _ in range(30)] + [text(1, 500, 900), text(200, 1, 4)]
    within = [text(rng.randint(1, 6), 12, 16) for _ in range(200)] + [text(2, 300, 600) for _ in range(9)]
    book = "\n\n".join(rng.choices(within, k=300))
    (tmp_path / "book.txt").write_text(book)
    first, second = (
        support.write_jsonl(tmp_path / name, rng.choices(alone * 3 + within, k=200)) for name in ("a.jsonl", "b.jsonl")
    )
    sources = rng.sample([f"{first}:x2", second, tmp_path / "book.txt"], 3)
    given = support.write_jsonl(tmp_path / "val.jsonl", [f"{text}\n" for text in rng.sample(alone + within, 20)])
    out = run(sources, tmp_path / "out", "--vocab-size", 265, *("--val-data", given) * (seed % 2))

    train, val = ({word for text in documents(out, split) for word in text.split()} for split in ("train", "val"))
    assert len(val) > 50 and not train & val
    written = set(regex.findall(r"w\d+\.", book + first.read_text() + second.read_text()))
    assert written <= train | val  # and nothing else is lost


def test_short_documents_stay_whole_in_a_small_corpus(tmp_path):
    out = run(CASES / "entries.jsonl.zstd", tmp_path)
    assert (len(documents(out, "train")), len(documents(out, "val"))) == (29, 1)


def test_a_passage_of_short_lines_is_cut_out_but_a_common_line_is_not(tmp_path):
    poem = "\n".join(f"line {number} of it" for number in range(9))
    texts = [f"Before.\n{poem}\nAfter.", "A note.\nline 3 of it\nline 5 of it"]
    val = support.write_jsonl(tmp_path / "val.jsonl", [poem])
    out = run(support.write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "out", "--val-data", val)
    assert documents(out, "train") == ["Before.\n", "After.", texts[1]]


# ---- The folder


@contextlib.contextmanager
def stopped_at_shard(number):
    """Gives the names of the shards that are begun. The run is stopped at that one, if it gets so far."""
    begun, write_shard = [], tok._write_shard

    def write(stem, *rest):
        begun.append(stem.name)
        if len(begun) == number:
            raise KeyboardInterrupt
        return write_shard(stem, *rest)

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(tok, "_write_shard", write)
        yield begun


def tokens(folder):
    return {name: content for name, content in contents(folder).items() if not name.endswith(".json")}


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_the_same_command_resumes_by_shard_repairs_and_then_does_nothing(data, tmp_path, monkeypatch, flags):
    monkeypatch.setattr(tok, "_SHARD_CHARS", 8000)
    whole, out = run(data, tmp_path / "whole"), tmp_path / "out"

    def shards_written(stop=0):
        with stopped_at_shard(stop) as begun:
            run(data, out, *flags)
        return begun

    assert shards_written(3) == ["train_00000", "train_00001", "train_00002"]
    with pytest.raises(common.UserError, match="not a finished tokens folder"):
        common.Corpus(out, "train")
    assert shards_written() == ["train_00002", "val_00000"]
    damaged = out / "train_00001.tokens"
    damaged.write_bytes(damaged.read_bytes()[:2000].ljust(damaged.stat().st_size, b"\0"))
    (out / "val_00000.lengths").unlink()
    assert shards_written() == ["train_00001", "val_00000"]
    with common.lock_folder(out):
        assert shards_written() == []
    assert tokens(out) == tokens(whole) and contents(out).keys() == contents(whole).keys()


def test_processes_write_the_files_that_one_would_and_end_with_their_parent(data, tmp_path):
    program = "import sys, tok; tok._TASK_CHARS, tok._SHARD_CHARS = 300, 8000; {}; tok.main(sys.argv[1:])"
    changes = {
        "one": "tok._on_all_cores = map",
        "many": "import os; os.cpu_count = lambda: 3",
        "killed": "import os; tok._write_shard = lambda *_: os.kill(os.getpid(), 9)",
    }
    for name, change in changes.items():
        flags = "--data", data, "--vocab-size", "280", "--out", tmp_path / name
        # The pipes close only when every process has ended.
        done = subprocess.run(
            [sys.executable, "-c", program.format(change), *flags], cwd=support.ROOT, capture_output=True, timeout=120
        )
        assert done.returncode == (-9 if name == "killed" else 0), done.stderr
    assert len(tokens(tmp_path / "one")) > 6 and tokens(tmp_path / "one") == tokens(tmp_path / "many")


def test_finished_tokens_need_neither_their_shards_nor_to_be_read(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCHAT_DATA", str(tmp_path))
    (shards := tmp_path / "base_data_climbmix").mkdir()
    for number in (0, 6542):
        pq.write_table(pa.table({"text": support.generated_text(30, number)}), shards / f"shard_{number:05d}.parquet")
    before = contents(out := run("climbmix:1", tmp_path / "out"))
    shutil.rmtree(shards)
    monkeypatch.setattr(common, "read_shard", None)
    assert contents(run("climbmix:1", out)) == before and not shards.exists()


def test_a_document_that_was_wrapped_anew_is_still_held_out(tmp_path):
    held, other = " ".join(support.generated_text(5)), "Nothing like it."
    val = support.write_jsonl(tmp_path / "val.jsonl", [held])
    data = support.write_jsonl(tmp_path / "a.jsonl", [textwrap.fill(held, 40), other])
    assert documents(run(data, tmp_path / "out", "--val-data", val), "train") == [other]


def test_other_work_is_replaced_only_on_request_and_leaves_nothing_behind(data, tmp_path, monkeypatch):
    monkeypatch.setattr(tok, "_SHARD_CHARS", 8000)
    out = run(data, tmp_path / "out")
    with pytest.raises(common.UserError, match="--vocab-size was 280 and is now 270"):
        run(data, out, "--vocab-size", 270)
    support.write_jsonl(data, support.generated_text(20))
    with pytest.raises(common.UserError, match="--data was"):
        run(data, out)
    assert tokens(run(data, out, "--overwrite")) == tokens(run(data, tmp_path / "fresh"))


@pytest.mark.parametrize("name", ["tokens.json", "tokenizer.tiktoken"])
def test_a_damaged_manifest_or_a_foreign_tokenizer_is_refused_until_it_is_overwritten(data, tmp_path, name):
    whole = tokens(out := run(data, tmp_path / "out"))
    (out / name).write_bytes(support.byte_tokenizer().serialize())
    with pytest.raises(common.UserError, match="not valid JSON|not the tokenizer that made"):
        run(data, out)
    assert tokens(run(data, out, "--overwrite")) == whole


def test_nothing_is_deleted_until_its_replacement_has_passed_its_checks_and_holds_the_lock(data, tmp_path, val):
    before = contents(out := run(data, tmp_path / "out"))
    (broken := tmp_path / "broken.jsonl").write_text(data.read_text() + "{")
    (empty := tmp_path / "empty.txt").write_text("\n")
    for source, flags, cause in [
        (broken, val, "line 101"),
        (data, ("--val-data", empty), "empty.txt holds no text"),
        (data, ("--val-data", data), "not also held out"),
        (data, ("--val-data", shutil.copy(data, tmp_path / "copy.jsonl")), "not also held out"),
    ]:
        with pytest.raises(common.UserError, match=cause):
            run(source, out, "--overwrite", "--tokenizer", out, *flags)
    with common.lock_folder(out), pytest.raises(common.UserError, match="another run is writing"):
        run(data, out, "--overwrite", *val)
    assert contents(out) == before


@pytest.mark.parametrize("inside", ["", "step_000030"])
def test_a_checkpoint_keeps_its_tokenizer(data, tmp_path, inside):
    out = shutil.copytree(support.ROOT / "tests" / "format_1" / "base", tmp_path / "base") / inside
    before = contents(out)
    with pytest.raises(common.UserError, match="holds a checkpoint"):
        run(data, out, "--overwrite")
    assert contents(out) == before


def as_written_earlier(out, recipe, *, files=None, finished=True):
    """Give a folder that was made with nanochat's pattern the manifest of an earlier release."""
    manifest = common.read_json(out / "tokens.json") | {"code": "earlier"}
    for key in ("--no-keep-marks", "--separator", "--portable"):
        del manifest["recipe"][key]
    manifest["recipe"] |= recipe
    if files:
        manifest["recipe"]["--data"] = [f"{common.fingerprint_files(files)}:all:x1"]
    if not finished:
        (out / "tokens.json").unlink()
        manifest |= {"train": manifest["train"][:1], "val": []}
    common.write_json(out / ("tokens.json" if finished else "progress.json"), manifest)
    return out


LAST_RECIPE = {"--portable": False, "--keep-marks": False, "--separator": None}


@pytest.mark.parametrize(
    ("recipe", "accepted", "refused"),
    [
        ({}, ["", "--no-keep-marks"], ["--keep-marks", "--portable", "--separator=."]),
        (LAST_RECIPE, ["", "--no-keep-marks"], ["--keep-marks"]),
        (LAST_RECIPE | {"--keep-marks": True}, ["", "--keep-marks"], ["--no-keep-marks"]),
    ],
)
def test_a_finished_folder_of_an_earlier_release_stands(data, tmp_path, recipe, accepted, refused):
    before = contents(out := as_written_earlier(run(data, tmp_path / "out", "--no-keep-marks"), recipe))
    for flag in accepted:
        assert contents(run(data, out, *flag.split())) == before
    for flag in refused:
        with pytest.raises(common.UserError, match="holds another run"):
            run(data, out, flag)
    assert common.load_tokenizer(run(data, out, "--overwrite")).pattern == tok.MARKS_PATTERN


def test_a_folder_of_an_earlier_release_that_trained_on_a_test_split_still_opens_but_is_other_work(data, tmp_path):
    (folder := tmp_path / "set").mkdir()
    shutil.copy(data, folder / "train.jsonl")
    (folder / "test.jsonl").write_text('"For testing."')
    out = as_written_earlier(run(folder, tmp_path / "out"), {}, files=sorted(folder.iterdir()))
    before = contents(out)
    with pytest.raises(common.UserError, match="--data was"):
        run(folder, out)
    assert contents(out) == before and documents(out, "train")


def test_an_unfinished_folder_of_an_earlier_release_keeps_its_tokenizer_and_no_shard(data, tmp_path, monkeypatch):
    monkeypatch.setattr(tok, "_SHARD_CHARS", 8000)
    whole = run(data, tmp_path / "whole", "--no-keep-marks")
    with monkeypatch.context() as patch:
        patch.setattr(tok, "_VAL_SHARE", 0.3)  # so that it began with other documents
        out = run(data, tmp_path / "out", "--tokenizer", whole)
    as_written_earlier(out, LAST_RECIPE | {"--tokenizer": None}, finished=False)
    with stopped_at_shard(2):
        run(data, out)
    assert tokens(run(data, out)) == tokens(whole)
    assert tokens(run(data, out)) == tokens(whole)  # and that command still accepts it
