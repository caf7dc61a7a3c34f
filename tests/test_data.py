"""Reading users' files, generated tasks, packing, and tok.py."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import regex
import support
from hypothesis import given, settings
from hypothesis import strategies as st

import common
import pretrain
import tok

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
TOKENIZER = support.byte_tokenizer()
PAIRS = [("What is a café?", 'A place, "small";\nwarm 🙂'), ("Two and two?", "4")]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
EXPECTED = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in PAIRS]


def load(path):
    return [row.messages for row in common.load_conversations(common.parse_source(str(path)), TOKENIZER)]


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(delimiter, rows=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([("Question", "ANSWER"), *rows])
    return text.getvalue()


def documents(folder, split):
    corpus = common.Corpus(folder, split)
    return [corpus.tokenizer.decode(document.tokens[1:].tolist()) for document in corpus]


def run_tok(*args):
    tok.main([*map(str, args)])


SAVED = {
    "plain.jsonl": jsonl(RECORDS).encode(),
    "bom.jsonl": jsonl(RECORDS).encode("utf-8-sig"),
    "utf16.jsonl": jsonl(RECORDS).encode("utf-16"),
    "utf16be.jsonl": jsonl(RECORDS).encode("utf-16-be"),
    "crlf and blanks é.JSONL": ("\r\n" + jsonl(RECORDS).replace("\n", "\r\n\r\n").strip()).encode(),
    "zipped.jsonl.GZ": gzip.compress(jsonl(RECORDS).encode()),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "lines.json": jsonl(RECORDS).encode(),
    "case.jsonl": jsonl([{"Question": q, "ANSWER": 4 if a == "4" else a, "id": 1} for q, a in PAIRS]).encode(),
    "comma.csv": table(",").encode(),
    "excel.csv": (table(";") + ";\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "spaced.csv": 'question, answer\nWhat is a café?, "A place, ""small"";\nwarm 🙂"\nTwo and two?, 4'.encode(),
    "tabs.tsv": table("\t").encode("utf-16"),
    "messages.jsonl": jsonl({"messages": turns} for turns in EXPECTED).encode(),
    "bare.jsonl": jsonl(EXPECTED).encode(),
    "bare.json": json.dumps(EXPECTED).encode(),
    "sharegpt.jsonl": jsonl(
        {"conversations": [{"from": "Human", "value": q}, {"from": "GPT", "value": a}]} for q, a in PAIRS
    ).encode(),
    "alpaca.jsonl": jsonl({"instruction": q, "input": "", "output": a} for q, a in PAIRS).encode(),
    "completion.jsonl": jsonl({"prompt": q, "completion": a} for q, a in PAIRS).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert load(tmp_path / name) == EXPECTED


def test_parquet_alpaca_input_and_a_single_conversation(tmp_path):
    pq.write_table(pa.Table.from_pylist([{"messages": turns} for turns in EXPECTED]), tmp_path / "a.parquet")
    (tmp_path / "b.json").write_text(json.dumps(EXPECTED[0], indent=1))
    support.write_jsonl(tmp_path / "c.jsonl", [{"instruction": "Add.", "input": "1 2", "output": 3}])
    added = [{"role": "user", "content": "Add.\n\n1 2"}, {"role": "assistant", "content": "3"}]
    assert load(tmp_path) == [*EXPECTED, EXPECTED[0], added]


def test_gaps_small_numbers_and_calculator_calls(tmp_path):
    records = [{"instruction": "a", "input": float("nan"), "output": 0.00001, "meta": {"ID": 1, "id": 2}}]
    records.append({"prompt": "b", "completion": "<<6*7=42>>#### 42"})
    small, call = load(support.write_jsonl(tmp_path / "a.jsonl", records))
    assert [message["content"] for message in small] == ["a", "0.00001"]
    assert [part["text"] for part in call[1]["content"]] == ["6*7", "42", "#### 42"]


def test_a_public_data_set_may_lose_a_few_bad_records_but_not_many(tmp_path, capsys, monkeypatch):
    path, good = tmp_path / "a.jsonl", {"question": "Six sevens?", "answer": "#### 42"}
    monkeypatch.setattr(common, "_data_set_files", lambda *_: [path])
    support.write_jsonl(path, [*[good] * 20, {}])
    assert len(common._read_data_set(common.Source("gsm8k"))) == 20
    assert "left out 1 of 21" in capsys.readouterr().err
    with pytest.raises(common.UserError, match="line 21"):
        common._read_data_set(common.Source("gsm8k", "test"))
    support.write_jsonl(path, [good, good, {}])
    with pytest.raises(common.UserError, match="line 3"):
        common._read_data_set(common.Source("gsm8k"))


USER, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}
GOOD = jsonl(RECORDS[1:]).encode()
BROKEN = {
    "lone-system.jsonl": (GOOD + jsonl([[SYSTEM]]).encode(), "line 2: the user never speaks"),
    "two-users.jsonl": (GOOD + jsonl([[USER, USER]]).encode(), "line 2: the assistant never speaks"),
    "cut.jsonl": (GOOD + b'\n{"question": "a', "line 3: not valid JSON"),
    "array.jsonl": (json.dumps(RECORDS, indent=1).encode(), "line 1: .*name the file .json"),
    "joined.jsonl": (GOOD.strip() + GOOD, "line 1: text follows"),
    "latin.jsonl": (GOOD + jsonl(RECORDS).encode("latin-1", "ignore"), "line 2: this is not UTF-8"),
    "half.jsonl": (b'{"question": "\\ud83d", "answer": "a"}', "line 1: .* half of a character"),
    "keys.jsonl": (b'{"q": "a"}', r"line 1: .*found the keys \['q'\]"),
    "null.jsonl": (jsonl([[USER, {"role": "assistant", "content": None}]]).encode(), "line 1: the content"),
    "nan.jsonl": (b'{"question": "a", "answer": NaN}', r"line 1: .*\['question'\], leaving out any null"),
    "silent.jsonl": (jsonl([[USER, {"role": "assistant", "content": ""}]]).encode(), "line 1: the content"),
    "tool.jsonl": (jsonl([[USER, {"role": "assistant", "tool_calls": [1]}]]).encode(), "line 1: .*tool_calls"),
    "joined.tsv": (b'question\tanswer\na\t"b\nc\t6"\n', "line 2: a quotation mark seems to join"),
    "deep.jsonl": (b"[" * 100 + b"]" * 100, "line 1: nested deeper"),
    "deeper.jsonl": (b"[" * 1_000_000, "line 1: nested deeper"),
    "element.json": (json.dumps([RECORDS[1], {"a": 1}], indent=1).encode(), "line 6: a conversation needs"),
    "unquoted.csv": (b"question,answer\na,b\nc,d,e\n", "line 3: 3 fields under 2"),
    "open-quote.csv": (b'question,answer\na,"b\nc,d\n', "line 2: "),
    "cut.jsonl.gz": (gzip.compress(GOOD * 99)[:-9], "cannot read"),
    "page.parquet": (b"<html>", "cannot read"),
    "empty.jsonl": (b"", "holds no conversations"),
    "sheet.xlsx": (b"PK", "nothing to read"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line_and_cause(tmp_path, name):
    (tmp_path / name).write_bytes(BROKEN[name][0])
    with pytest.raises(common.UserError, match=BROKEN[name][1]) as error:
        load(tmp_path / name)
    assert name in str(error.value)


def test_an_overlong_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(common, "_MAX_RECORD", 20)
    with pytest.raises(common.UserError, match="line 1: longer than the limit"):
        load(support.write_jsonl(tmp_path / "a.jsonl", RECORDS))


WORDS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1).filter(str.strip)


@seeded
@given(st.lists(st.tuples(WORDS, WORDS), min_size=1), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_text_survives_the_reader(tmp_path_factory, pairs, encoding):
    records = [{"question": question, "answer": answer} for question, answer in pairs]
    for name, text in {"a.jsonl": jsonl(records), "a.json": json.dumps(records), "a.csv": table(";", pairs)}.items():
        path = tmp_path_factory.getbasetemp() / name
        path.write_bytes(text.encode(encoding))
        assert [record for _, record in common.read_records(path)] == records


def test_a_source_takes_a_split_a_count_and_repeats():
    assert common.parse_source("mmlu:test:50:x3") == ("mmlu", "test", 50, 3)
    assert common.parse_source("a:b.txt:x2") == ("a:b.txt", None, None, 2)


def test_a_held_out_prompt_is_never_trained_on(tmp_path):
    path = support.write_jsonl(tmp_path / "a.jsonl", [{"question": f"q{n % 100}", "answer": n} for n in range(300)])
    train, val = common.load_mixture([f"{path}:x2"], None, TOKENIZER, seed=0)
    assert (len(train), len(val)) == (2 * 288, 12)
    assert not {row.messages[0]["content"] for row in train} & {row.messages[0]["content"] for row in val}
    (tmp_path / "val.jsonl").write_text(path.read_text().splitlines()[0])  # inside the training folder
    train, val = common.load_mixture([str(tmp_path)], [str(tmp_path / "val.jsonl")], TOKENIZER, seed=0)
    assert (len(train), len(val)) == (297, 1)


# ---- Generated tasks


@pytest.mark.parametrize("name", common._GENERATORS)
def test_no_generated_problem_is_in_both_splits(name):
    def problems(split, count):
        rows = common.load_conversations(common.Source(name, split, count), TOKENIZER)
        for row in rows[:50]:
            assert common.is_correct(TOKENIZER.spoken(TOKENIZER.render(row.messages[1:]).tokens.tolist()), row.answer)
        calls = {part["text"] for row in rows for part in row.messages[1]["content"] if part["type"] == "python"}
        return {row.messages[0]["content"] for row in rows} | calls

    assert not problems("train", 3000) & problems("test", 300)


def test_arithmetic_answers_are_what_the_words_ask_for():
    for row in common.load_conversations(common.Source("arithmetic", None, 2000), TOKENIZER):
        question = row.messages[0]["content"].lower()
        a, b = map(int, re.findall(r"\d+", question))
        if re.search(r"from|less than", question):
            expected = b - a
        elif re.search(r"/|divide|over|÷|quotient", question):
            expected = a / b
        elif re.search(r"-|minus|take away|less|difference|decrease|reduce|subtract", question):
            expected = a - b
        else:
            expected = a * b if re.search(r"\*|\dx| x |×|times|multipl|product|groups|lots", question) else a + b
        assert int(row.answer) == expected, question


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("So #### 1,000", "x\n#### 1000", True),
        ("It is 1000", "x\n#### 1000", True),
        ("3 and 4 make 7.", "7", True),
        ("It is 7, not 8", "7", False),
        ("The answer is -7.", "7", False),
        ("The answer is 1,200.0", "1200", True),
        ("It is .5", "5", False),
        ("It is 0.5", ".5", True),
        ("It is \u22125", "5", False),
        ("It is -$5", "-5", True),
        ("", "0", False),
        ("paris.", " Paris", True),
        ("Not Paris", "Paris", False),
    ],
)
def test_grading(reply, answer, right):
    assert common.is_correct(reply, answer) == right


SUMS = st.recursive(
    st.integers(-999, 999).map(lambda number: (str(number), number)),
    lambda inner: st.tuples(inner, st.sampled_from("+-*"), inner).map(
        lambda t: (
            f"({t[0][0]}{t[1]}{t[2][0]})",
            {"+": t[0][1] + t[2][1], "-": t[0][1] - t[2][1], "*": t[0][1] * t[2][1]}[t[1]],
        )
    ),
    max_leaves=12,
)


@seeded
@given(SUMS, st.text("0123456789+-*/()., 'countx_[]e"))
def test_the_calculator_is_exact_and_never_raises(known, noise):
    assert common.calculate(known[0]) == str(known[1])
    result = common.calculate(noise)
    assert result is None or np.isfinite(float(result))


# ---- Packing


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


@pytest.mark.parametrize("packing", ["keep", "crop"])
def test_ten_steps_draw_the_same_batches_as_five_and_five(tiny_tokens, packing):
    corpus, layout = common.Corpus(tiny_tokens, "train"), common.Layout(64, 64, 1)

    def take(first, count):
        steps = itertools.islice(pretrain._batches([pretrain._Source("", corpus, 1)], packing, layout, 0, first), count)
        return [np.concatenate([piece.tokens for piece in row]).tolist() for rows in steps for row in rows]

    whole = take(0, 10)
    assert corpus.size < 10 * 64 * 64  # so it wraps
    assert whole == take(0, 5) + take(5, 5)
    assert {row[0] for row in whole} == {corpus.tokenizer.special.bos}


# ---- tok.py


@seeded
@given(st.text(st.sampled_from("ab's 1.\n\r\t\x1c\xa0\u2003é🙂"), max_size=60))
def test_the_fast_word_count_equals_the_split_pattern(text):
    assert tok._count_words([text]) == Counter(regex.findall(common.SPLIT_PATTERN, text))


def test_the_fast_word_count_knows_all_white_space_and_keeps_texts_apart():
    spaces = regex.findall(r"\s", "".join(map(chr, range(0x110000))))
    texts = ["", " ", " a", "b ", " c", *(f"a{space}  b{space} {space} c" for space in spaces), ""]
    assert tok._count_words(texts) == Counter(
        word for text in texts for word in regex.findall(common.SPLIT_PATTERN, text)
    )


@seeded
@given(st.text(), st.text())
def test_any_text_survives_the_tokenizer(training, text):
    tokenizer = common.Tokenizer(tok._learn_merges(tok._count_words([training, text]), 300))
    tokens = tokenizer.encode(text + "<|bos|>")
    assert tokenizer.decode(tokens) == text + "<|bos|>"
    assert max(tokens) < tokenizer.special.bos


@pytest.mark.parametrize("unit", ["a", " ", "\n", "ab1.", "한"])
def test_a_megabyte_with_no_word_break_is_encoded_whole(unit):
    tokenizer = common.Tokenizer(tok._learn_merges(tok._count_words([unit * 999]), 262))
    text = unit * (1_100_000 // len(unit)) + "x"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_one_book_is_split_the_same_way_each_time_and_nothing_is_lost(tmp_path, capsys):
    book = "\n".join(support.generated_text(500)) + " zyzzyva" * 3000
    (tmp_path / "book.txt").write_text(book)
    for name in "ab":
        run_tok("--data", tmp_path / "book.txt", "--out", tmp_path / name)
    run_tok("--data", tmp_path / "book.txt", "--out", tmp_path)  # beside the text
    assert documents(tmp_path, "train") == documents(tmp_path / "a", "train")
    train, val = documents(tmp_path / "a", "train"), documents(tmp_path / "a", "val")
    assert val == documents(tmp_path / "b", "val")
    assert "".join(itertools.chain(*itertools.zip_longest(val, train, fillvalue=""))) == book
    assert 0.95 < sum(map(len, train)) / len(book) < 0.99
    assert re.search("too small for 32,768 tokens.*bytes per token", capsys.readouterr().err, re.DOTALL)

    corpus = common.Corpus(tmp_path / "a", "train")
    assert b" zyzzyva" in corpus.tokenizer.pieces  # merges come from the tail too
    rows = next(
        pretrain._batches([pretrain._Source("", corpus, 1)], "keep", common.Layout(-(-corpus.size // 64), 64, 1), 0, 0)
    )
    trained = np.concatenate([piece.tokens for row in rows for piece in row[1:]])
    assert np.array_equal(np.sort(trained), np.sort(np.concatenate([document.tokens for document in corpus])))
    assert re.search(
        r"keeps 100%; 3.00 epochs",
        pretrain._describe_data(pretrain._Source("", corpus, 1), "keep", 64, 3 * corpus.size),
    )
    assert re.search(r"keeps \d%", pretrain._describe_data(pretrain._Source("", corpus, 1), "crop", 64, corpus.size))


def test_every_text_format_gives_the_same_tokens(tmp_path):
    texts = support.generated_text(20)
    (tmp_path / "folder").mkdir()
    for index, text in enumerate(texts):
        (tmp_path / "folder" / f"{index:02d}.{'MD' if index % 2 else 'txt'}").write_bytes(
            f"{text}\r\n".encode("utf-16")
        )
    support.write_jsonl(tmp_path / "a.jsonl", [{"Text": text, "id": 1} for text in texts])
    (tmp_path / "a.json").write_text(json.dumps(texts))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress("".join(f"1;{text}\n" for text in ["text", *texts]).encode()))
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    (tmp_path / "val.txt").write_text("Held out.")
    for name in ("folder", "a.jsonl", "a.json", "a.csv.gz", "a.parquet"):
        run_tok("--data", tmp_path / name, "--val-data", tmp_path / "val.txt", "--out", tmp_path / f"{name}.out")
        assert documents(tmp_path / f"{name}.out", "train") == texts
    with pytest.raises(common.UserError, match=r"a.jsonl, line 1: no 'body' among"):
        run_tok("--data", tmp_path / "a.jsonl", "--text-column", "body", "--out", tmp_path / "none")


def test_tok_resumes_by_shard_repairs_and_refuses(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tok, "_SHARD_CHARS", 5000)
    data = support.write_jsonl(tmp_path / "a.jsonl", support.generated_text(100))
    flags = ("--data", data, "--vocab-size", 300, "--out")
    run_tok(*flags, tmp_path / "whole")
    written, write_shard = [], tok._write_shard

    def fail_once_at_the_third(stem, *rest):
        written.append(stem.name)
        if len(written) == 3:
            raise KeyboardInterrupt
        return write_shard(stem, *rest)

    monkeypatch.setattr(tok, "_write_shard", fail_once_at_the_third)
    out = tmp_path / "broken"
    with pytest.raises(KeyboardInterrupt):
        run_tok(*flags, out)
    with pytest.raises(common.UserError, match="not a finished tokens folder"):
        common.Corpus(out, "train")
    run_tok(*flags, out)
    assert written[:4] == ["train_00000", "train_00001", "train_00002", "train_00002"]

    (out / "train_00001.tokens").write_bytes(b"")
    with pytest.raises(common.UserError, match="missing or cut"):
        common.Corpus(out, "train")
    run_tok(*flags, out)
    assert documents(out, "train") == documents(tmp_path / "whole", "train")
    corpus = common.Corpus(out, "train")
    joined = np.concatenate([piece.tokens for row in corpus.first_rows(10**9, 50, "keep") for piece in row[1:]])
    assert np.array_equal(joined, np.concatenate([document.tokens for document in corpus]))  # across shards

    run_tok(*flags, out)
    assert "nothing to do" in capsys.readouterr().err
    with pytest.raises(common.UserError, match="--vocab-size was 300 and is now 290"):
        run_tok(*flags, out, "--vocab-size", 290)
    run_tok(*flags, out, "--vocab-size", 290, "--overwrite")
    (out / "tokenizer.tiktoken").write_bytes(corpus.tokenizer.serialize())
    with pytest.raises(common.UserError, match="not the tokenizer that made"):
        common.Corpus(out, "train")


def test_validation_depends_on_neither_training_shards_nor_batch_nor_devices(tmp_path):
    (tmp_path / "bytes.tiktoken").write_bytes(TOKENIZER.serialize())
    val = support.write_jsonl(tmp_path / "val.jsonl", support.generated_text(9, seed=1))
    results = []
    for size, count, at_once in ((10, 1, 3), (90, 4, 1)):
        data, out = support.write_jsonl(tmp_path / "a.jsonl", support.generated_text(size)), tmp_path / str(size)
        run_tok("--data", data, "--val-data", val, "--tokenizer", tmp_path / "bytes.tiktoken", "--out", out)
        rows = common.Corpus(out, "val").first_rows(640, 64, "keep")
        model = support.make_model(support.random_checkpoint(depth=1), count)
        results.append(common.bits_per_byte(model, rows, common.Layout(8, 64, at_once)))
    assert results[0] == pytest.approx(results[1], rel=1e-6)


@pytest.mark.parametrize("pattern", [r"\w+(?: \w+)?|\W", r"(a|b) (c)|.", common.PORTABLE_PATTERN])
def test_words_are_counted_by_any_pattern(pattern):
    texts = ["one two three four", "a c b c 1234"]
    expected = Counter(match[0] for text in texts for match in regex.finditer(pattern, text))
    assert tok._count_words(texts, pattern) == expected


def test_the_stock_patterns_are_counted_the_fast_way():
    patterns = common.SPLIT_PATTERN, common.PORTABLE_PATTERN, tok._MARKS_PATTERN
    assert tuple(zlib.crc32(pattern.encode()) for pattern in patterns) == tok._SPLITS_AT_SPACES


def test_no_validation_prompt_is_trained_on_in_any_order(tmp_path):
    rows = [{"question": f"Number {n}?", "answer": n} for n in range(1000)]
    whole, best = support.write_jsonl(tmp_path / "all.jsonl", rows), tmp_path / "best.jsonl"
    support.write_jsonl(best, rows[::7])
    for sources in itertools.permutations([str(whole), f"{best}:x3"]):
        train, val = (
            {row.messages[0]["content"] for row in part}
            for part in common.load_mixture(sources, None, support.byte_tokenizer(), 0)
        )
        assert len(val) >= 30 and not train & val


def test_a_tokenizer_is_found_in_its_folder(tiny_tokens, tiny_base):
    expected = common.Corpus(tiny_tokens, "val").tokenizer.fingerprint
    assert (
        common.load_tokenizer(str(tiny_tokens)).fingerprint == common.load_tokenizer(tiny_base).fingerprint == expected
    )
