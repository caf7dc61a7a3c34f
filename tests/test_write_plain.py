"""./run.sh convert writes what the stages would read."""

import pytest
import test_convert
import write_plain

import common

SHAPES = {
    "choices.jsonl": {"system": "s", "question": "q", "choices": ["x", "y"], "answer": 1},
    "solution.jsonl": {"problem": "q", "solution": "So <<6*7=42>>42 it is", "answer": 42},
    "several.jsonl": {"question": "q", "answer": ["a", "b"]},
}


def load(path):
    return [
        (row.messages, row.answer, list(row.letters))
        for row in common.load_conversations(common.Source(str(path)), None)
    ]


@pytest.mark.parametrize("name", [*test_convert.RIGHT, *SHAPES])
def test_what_is_written_reads_the_same_with_the_converter_or_without(name, tmp_path, monkeypatch):
    source = test_convert.write(tmp_path / name, [SHAPES[name]]) if name in SHAPES else test_convert.case(name)
    write_plain.main([source, "--out", tmp_path / "plain.jsonl"])
    expected = load(source)
    assert load(tmp_path / "plain.jsonl") == expected
    monkeypatch.setattr(common, "_TOOLS", tmp_path / "tools")
    assert load(tmp_path / "plain.jsonl") == expected


def test_documents_are_written_and_nothing_is_replaced(tmp_path):
    (tmp_path / "a.csv").write_text("id;Body\n1;Ça va\n2;Oui\n", "utf-16")
    flags = [f"{tmp_path}/a.csv:1", "--text-column", "body", "--out", tmp_path / "new" / "a.jsonl"]
    write_plain.main(flags)
    with pytest.raises(common.UserError, match="does not exist yet"):
        write_plain.main(flags)
    assert flags[-1].read_text("utf-8") == '{"text": "Ça va"}\n'


def test_a_split_and_fields_are_chosen_as_for_a_stage(tmp_path):
    flags = ["--fields", "prompt=answer", "answer=question", "--out", tmp_path / "a.jsonl"]
    write_plain.main([f"{test_convert.case('splits')}:test", *flags])
    rows = load(tmp_path / "a.jsonl")
    assert len(rows) == 25 and rows[0][1] == "Which shelf holds barrel 0?"


@pytest.mark.parametrize("name", ["gsm8k", "chats.jsonl:heldout", "demo"])
def test_what_is_no_file_gets_a_clear_message(tmp_path, name):
    with pytest.raises(common.UserError, match="only your own files are converted"):
        write_plain.main([name, "--out", tmp_path / "a.jsonl"])


def test_reading_ends_with_the_first_documents_that_are_asked_for(tmp_path):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a.txt").write_text("First")
    (tmp_path / "texts" / "b.parquet").write_text("damaged")
    write_plain.main([f"{tmp_path}/texts:1", "--text-column", "text", "--out", tmp_path / "a.jsonl"])
    assert (tmp_path / "a.jsonl").read_text() == '{"text": "First"}\n'
