"""Text as people have it: other scripts, separators, and folders that hold more than their data."""

import json
import shutil

import pyarrow as pa
import pyarrow.feather
import pytest
import regex
import support

import common
import pretrain
import tok

CASES = support.ROOT / "tests" / "cases" / "text"
SAVINGS = {"plain": ("utf-8", "\n"), "Windows": ("utf-8-sig", "\r\n"), "Notepad's Unicode": ("utf-16", "\r\n")}


@pytest.fixture(params=SAVINGS)
def cases(request, tmp_path):
    """The cases, as an editor saves them."""
    encoding, newline = SAVINGS[request.param]
    for path in shutil.copytree(CASES, tmp_path / "cases").rglob("*.*"):
        if path.suffix not in (".arrow", ".zst"):
            path.write_text(path.read_text("utf-8"), encoding, newline=newline)
    return tmp_path / "cases"


@pytest.fixture
def tokenize(tmp_path, capsys):
    """All the text that went into the token files, the count of training tokens, and the notices."""

    def tokenize(data, *flags):
        tok.main(["--data", data, "--vocab-size", 600, "--out", tmp_path / "out", "--overwrite", *flags])
        train, val = (common.Corpus(tmp_path / "out", split) for split in ("train", "val"))
        text = "".join(train.tokenizer.decode(document.tokens.tolist()) for document in [*train, *val])
        return text, train.size, capsys.readouterr().err

    return tokenize


def documents(source, *flags):
    return list(tok._read_documents(tok._locate(str(source), "text", flags), "text"))


def test_a_separator_is_text_until_it_is_named(cases, tokenize):
    text, _, notices = tokenize(cases / "endoftext.txt")
    assert "12 markers" in notices and "--separator '<|endoftext|>'" in notices and "<|endoftext|>" in text
    text, _, notices = tokenize(cases / "endoftext.txt", "--separator", "<|endoftext|>")
    assert "markers" not in notices and "endoftext" not in text and text.count("<|bos|>A ") == 12
    assert "24 markers" in tokenize(cases / "markers_in_rows.jsonl")[2]
    with pytest.raises(common.UserError, match="nowhere in the text"):
        tokenize(cases / "endoftext.txt", "--separator", r"\n\n")


def test_marks_stay_in_their_words_on_request(cases, tokenize, tmp_path):
    _, count, notices = tokenize(cases / "combining_marks.txt")
    assert count == 1923 and "--keep-marks" in notices
    _, count, notices = tokenize(cases / "combining_marks.txt", "--keep-marks")
    assert count == 592 and "--keep-marks" not in notices
    assert "does nothing" in tokenize(cases / "combining_marks.txt", "--keep-marks", "--portable")[2]
    assert common.load_tokenizer(tmp_path / "out").pattern == common.PORTABLE_PATTERN


def test_the_marks_pattern_changes_only_text_with_marks_and_is_counted_rightly():
    plain, marked = "It's 2024,  naïve (so)!\n\n 中文。", "हिन्दी में, 2\u20e3 \u0301a e\u0301! ❤\ufe0f?"
    assert regex.findall(tok._MARKS_PATTERN, plain) == regex.findall(common.SPLIT_PATTERN, plain)
    words = regex.findall(tok._MARKS_PATTERN, marked)
    assert "".join(words) == marked and words[:2] == ["हिन्दी", " में"]
    assert sorted(tok._count_words([marked], tok._MARKS_PATTERN).elements()) == sorted(words)


def test_samples_start_from_the_models_own_language():
    model = support.make_model(support.random_checkpoint())

    def first_sample(text):
        return pretrain._samples(model, [[common.Example(model.tokenizer.encode_to_array(text)[1:])]])[0]

    assert first_sample("बिल्ली घर में है").startswith("िल्ली घर में")  # the row starts within a character
    assert first_sample("A cat is in the house").startswith("The capital of France")


def test_a_folder_is_read_for_its_data(cases, tokenize):
    text, _, notices = tokenize(cases / "zst_folder")
    assert "NOT-DATA" not in text and "README.md" in notices
    assert documents(cases / "zst_folder") == documents(cases / "arrow_folder")
    assert len(documents(cases / "arrow_folder")) == 12
    assert "package.json" in tokenize(cases / "docs_site")[2] and len(documents(cases / "docs_site")) == 3
    with pytest.raises(common.UserError, match="--extensions .py"):
        tokenize(cases / "code_folder")
    for given in (".py", "*.PY", "py,c"):
        text = tokenize(cases / "code_folder", "--extensions", given)[0]
        assert "def " in text and "NOT-DATA" not in text


def test_a_folder_whose_data_would_be_left_out_is_refused(tmp_path):
    (tmp_path / "README.md").write_text("About the data. " * 100)
    (tmp_path / "rows.xz").write_bytes(b"small")
    with pytest.raises(common.UserError, match="README.md.*rows.xz"):
        documents(tmp_path)
    (tmp_path / "notes.txt").write_text("Notes.")
    assert len(documents(tmp_path)) == 2
    (tmp_path / "rows.xz").write_bytes(b"large" * 1000)
    with pytest.raises(common.UserError, match="5,000 left out"):
        documents(tmp_path)
    assert documents(tmp_path, ".txt") == ["Notes."]


def save_to_disk(folder, text):
    folder.mkdir(parents=True)
    for name, rows in {"data-0.arrow": [text], "cache-1.arrow": ["cached"]}.items():
        table = pa.table({"Text": rows, "picture": [b"\xff"]})
        with pa.ipc.new_stream(str(folder / name), table.schema) as writer:
            writer.write_table(table)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}))
    (folder / "dataset_info.json").write_text("{}")


def test_a_saved_data_sets_splits_stay_apart(tmp_path):
    for split in ("train", "test"):
        save_to_disk(tmp_path / "set" / split, f"for {split}")
    (tmp_path / "set" / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    assert documents(tmp_path / "set") == documents(tmp_path) == ["for train"]
    assert documents(f"{tmp_path}/set:test") == documents(tmp_path / "set" / "test") == ["for test"]
    with pytest.raises(common.UserError, match="no split called dev.*train, test"):
        documents(f"{tmp_path}/set:dev")
    (tmp_path / "set" / "train" / "data-0.arrow").unlink()
    with pytest.raises(common.UserError, match="data-0.arrow is missing"):
        documents(tmp_path / "set")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.tsv", "a.arrow"])
def test_any_format_may_be_zst_and_a_cut_one_is_refused(name, tmp_path):
    pyarrow.feather.write_feather(pa.table({"text": ["né"]}), tmp_path / "a.arrow")
    written = {"a.txt": "né", "a.jsonl": '{"text": "né"}', "a.csv": "text\nné", "a.tsv": "text\nné"}
    data = written[name].encode() if name in written else (tmp_path / name).read_bytes()
    (packed := tmp_path / f"{name}.zst").write_bytes(pa.compress(data, "zstd", asbytes=True))
    assert documents(packed) == ["né"]
    packed.write_bytes(packed.read_bytes()[:-2])
    with pytest.raises(common.UserError, match="cannot read"):
        documents(packed)


def test_a_tokens_folder_of_an_earlier_release_keeps_its_files(tmp_path, capsys):
    flags = ["--data", CASES / "zst_folder", "--vocab-size", 300, "--out", tmp_path]
    tok.main([*flags, "--extensions", ".md"])  # what that release read
    manifest = common.read_json(tmp_path / "tokens.json")
    with pytest.raises(common.UserError, match="did not begin with .*zst_folder as it is now"):
        tok.main(flags)
    del manifest["recipe"]["--separator"], manifest["recipe"]["--keep-marks"]
    common.write_json(tmp_path / "tokens.json", manifest)
    tok.main(flags)
    assert "nothing to do" in capsys.readouterr().err
    with pytest.raises(common.UserError, match="--keep-marks was False"):
        tok.main([*flags, "--keep-marks"])
