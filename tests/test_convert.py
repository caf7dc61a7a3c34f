"""Users' files, in the formats, folders and shapes that people have them in, and the plain records made of them."""

import csv
import gzip
import io
import json
import re
import shutil
from pathlib import Path

import convert
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

CASES = Path(__file__).parent / "cases"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
USER, REPLY = TURNS = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
SYSTEM = {"role": "system", "content": "s"}
ASK = "Multiple Choice question: q\n- x=A\n- y=B\n\nRespond only with the letter of the correct answer."


@pytest.fixture(autouse=True)
def _forget_the_converters_notices():
    convert._notice.cache_clear()


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write(path, content):
    """Bytes, text, or records as JSONL."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = jsonl(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, fields="", split=None, **options):
    return convert.conversations(convert.find_files(path, split), fields.split(), **options)


def documents(path, split=None, extensions=(), separator=None):
    files = convert.find_files(path, split, "text", extensions)
    return [text for file in files for text in convert.documents(file, "text", separator)]


def show(record):
    """A conversation on one line: | before each reply, and what is trained in brackets."""
    messages = record["messages"]
    assert re.fullmatch("s?(ua)+", "".join(turn["role"][0] for turn in messages))
    shown = ""
    for turn in messages:
        if turn["role"] == "assistant":
            parts = [{"text": turn["content"]}] if isinstance(turn["content"], str) else turn["content"]
            shown += "|" + "".join(f"[{part['text']}]" if part.get("train", True) else part["text"] for part in parts)
        else:
            shown += turn["content"] + "\n\n" * (turn["role"] == "system")
    return shown


def shown(path, fields="", **options):
    return list(map(show, read(path, fields, **options)))


def case(name):
    (path,) = [*CASES.glob(f"conversations/{name}"), *CASES.glob(f"files/{name}")]
    return path


# ---- Published shapes

# The first conversation of each file, how many it has, and what is said of it.
RIGHT = {
    "alpaca_history.json": (
        "Be short.\n\nI own a green kite.|[A fine toy.]And what colour is it?|[Your kite is green.]", 2, "",
    ),
    "body_question.json": (
        "A shelf holds 14 jars. 5 are taken down.\n\nHow many jars are left?|[9.0]", 2, "not used: 'id'.*'equation'",
    ),
    "chosen.jsonl": ("Snow is|[ white.]", 2, "not used: 'rejected'"),
    "chosen_multi_turn.json": ("Name a tree.|[Oak.]What is its seed?|[An acorn.]", 2, "not used: 'rejected'"),
    "context_question.jsonl": (
        "The ferry leaves at noon from pier four.\n\nWhich pier does it use?|[Pier four.]", 2, "'context' is joined",
    ),
    "dolly.jsonl": ("The museum opens at ten.\n\nWhen does it open?|[At ten.]", 2, "not used: 'category'"),
    "from_one.jsonl": (
        "Multiple Choice question: What is 4 + 1?\n- 5=A\n- 6=B\n- 7=C\n- 8=D\n\n"
        "Respond only with the letter of the correct answer.|[A]", 12, "an option's place",
    ),
    "gemini.jsonl": ("Be plain.\n\nName a flower.|[A tulip.]", 2, ""),
    "label_false.json": ("Is ice cold?|[Yes, it is.]", 2, "1 record.s. marked as not for training"),
    "label_false_completion.jsonl": ("A week has|[ seven days.]", 2, "1 record.s. marked as not for training"),
    "list_as_text.jsonl": ("Is pier 0 open?|[It is.]", 6, "read as lists"),
    "markdown_heading_cpp.jsonl": ('Show C++ input.|[#### 1. Ask for a number\ncout << "Age? "; cin >> age;]', 2, ""),
    "math.jsonl": ("Find $3^2+1$.|[It is $9+1=\\boxed{10}$.]", 2, "not used: 'level'"),
    "options.jsonl": ("Which is even?\nA) 3 B) 8 C) 5|[B]", 2, ""),
    "orca.jsonl": ("Explain simply.\n\nWhy does ice melt?|[It warms up.]", 2, "not used: 'id'"),
    "reasoning_field.jsonl": ("Is 21 prime?|[No.]", 2, "not used: 'reasoning_content' of a turn"),
    "splits": ("Which shelf holds crate 0?|[Shelf 0.]", 50, "the split train, and not test"),
    "system_prompt_key.jsonl": ("Reply in capitals.\n\nName a fish.|[COD]", 2, ""),
    "train_false.jsonl": ("Half of ten?|BAD Four.Try again.|[Five.]", 3, ""),
    "trl_lists.jsonl": ("Name a herb.|[Basil.]", 2, ""),
    "weight_zero.jsonl": ("Legs on a spider?|BAD Six.Count again.|[Eight.]", 2, ""),
    "arrow_folder": ("What is 0 plus 4?|[4]", 5, ""),
    "choices_in_cell.csv": (
        "Multiple Choice question: Which one flies?\n- trout=A\n- swift=B\n- mole=C\n- crab=D\n\n"
        "Respond only with the letter of the correct answer.|[B]", 2, "read as lists",
    ),
    "joined.csv": ("What colour is grass?|[Green.]", 4, "header comes again"),
    "lists_in_cells.csv": ("Name a metal.|[Tin.]", 3, "read as lists"),
    "loose_turns.jsonl": ("Is the shop open?|[Until six.]", 3, "turns that run on.*opening greeting"),
    "pairs_as_turns.json": ("Answer in a word.\n\nColour of coal?|[Black.]And of snow?|[White.]", 2, ""),
    "short_input.jsonl": ("How long is this list?\n\n[]|[0]", 3, ""),
    "verl.parquet": ("What is 2 times 3?|[6]", 6, "not used: 'data_source'"),
    "wrapped.json": ("0 + 2 =|[2]", 4, "the list 'examples'"),
    "excel_sep_line.csv": ("Name a tree.|[Oak.]", 1, ""),
    "hf_folder": ("a|[b]", 2, "left out 1 file.*README.md"),
    "tsv_leading_quote.tsv": ('Quote someone|["Be brief," she said.]', 2, "read as text"),
}  # fmt: skip
REFUSED = {
    "array_on_one_line.jsonl": "line 1: this is an array of records.*named .json",
    "one_empty_answer.json": "1 record.s. are bad and 39 good; --skip-bad",
    "images.json": "record 1: the record has images",
    "tools.jsonl": "line 1: message 2 has tool_calls",
    "title_above_header.csv": "the first line is taken for the header",
    "true_false.csv": "line 3: a label of False.*ignore=label",
    "tsv_swallow.tsv": "line 2: a quotation mark seems to join",
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_published_shape_is_read_as_its_authors_meant(capsys, name):
    first, count, notice = RIGHT[name]
    rows, notices = shown(case(name)), capsys.readouterr().err
    assert (rows[0], len(rows)) == (first, count)
    assert not any("BAD" in span for span in re.findall(r"\[.*?\]", "".join(rows), re.DOTALL))
    assert re.search(notice, notices, re.DOTALL) and ("not used" in notices) == ("not used" in notice)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_learnt_or_is_ambiguous_is_refused(name):
    with pytest.raises(ValueError, match=REFUSED[name]):
        read(case(name))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_each_case_reads_the_same_as_windows_saves_it(tmp_path, encoding):
    for path in map(case, RIGHT):
        if path.is_file() and path.suffix != ".parquet":
            (tmp_path / path.name).write_text(path.read_text("utf-8-sig"), encoding, newline="\r\n")
            assert read(tmp_path / path.name) == read(path)


def test_what_was_written_is_what_is_read(tmp_path):
    assert shown(case("short_input.jsonl"))[1:] == ["Add 1 to this number.\n\n1|[2]", "What does one roll cost?|[3.50]"]
    rows = shown(case("loose_turns.jsonl"))
    assert rows[1].startswith("Hello.\n\nDo you sell rope?|") and rows[2].startswith("|[Welcome in.]Where")
    assert shown(write(tmp_path / "a.csv", 'question,answer\nq,a\n\ufeff"Answer","Question"\nb,r\n')) == [
        "q|[a]",
        "r|[b]",
    ]
    cells = [
        "\"('x', 'y')\",1.0",
        '"[1.50, 2.50]",1.50',
        ",\"{'role': 'assistant', 'content': 'a'}\"",
        ",\"['x', 'y']\"",
    ]
    path = write(tmp_path / "a.csv", "question,choices,answer\n" + "".join(f"q,{row}\n" for row in cells))
    assert shown(path) == [f"{ASK}|[B]", "q\nA. 1.50\nB. 2.50|[1.50]", "q|[a]", "q|[['x', 'y']]"]
    assert shown(write(tmp_path / "a.csv", f'prompt,chosen\nq,"{TURNS}"\n')) == ["q|[a]"]


@pytest.mark.parametrize(
    ("record", "fields", "expected", "notice"),
    [
        ({"question": "q", "choices": ["x", "y"], "answer": 1}, "", f"{ASK}|[B]", "an option's place"),
        ({"question": "q", "choices": ["x", "y"], "answer": "1"}, "", f"{ASK}|[B]", "an option's place"),
        ({"question": "q", "choices": ["x", "y"], "answer": "1.00E+00"}, "", f"{ASK}|[B]", "an option's place"),
        ({"query": "q", "choices": {"label": ["A", "B"], "text": ["x", "y"]}, "answerKey": "A"}, "", f"{ASK}|[A]", ""),
        ({"question": "q", "options": {"A": "x", "B": "y"}, "answer": "y"}, "", "q\nA. x\nB. y|[y]", ""),
        ({"prompt": "q", "chosen": TURNS, "rejected": TURNS}, "", "q|[a]", "not used: 'prompt'"),
        ({"messages": [*TURNS, USER]}, "", "q|[a]", "after the last reply"),
        ({"messages": [SYSTEM | {"content": ""}, *TURNS]}, "", "q|[a]", ""),
        ({"messages": [USER | {"content": ""}, REPLY, *TURNS]}, "", "|[a]q|[a]", "greeting"),
        ({"messages": [SYSTEM, *TURNS], "system": "t"}, "", "s\n\nq|[a]", "not used: 'system'"),
        ({"messages": [SYSTEM, REPLY, *TURNS, SYSTEM, REPLY]}, "", "s\n\n|[a]q|[a]s|[a]", "greeting"),
        ({"messages": [USER | {"content": ["p", {"text": "q"}]}, REPLY | {"content": ["a", "b"]}]}, "", "pq|[ab]", ""),
        ({"messages": TURNS, "label": 0, "weight": 0.5}, "", "q|[a]", "not used: 'label'"),
        ({"messages": [USER, {"role": "assistant", "content": [{"text": "a", "x": 1}]}]}, "", "q|[a]", "of a part"),
        ({"": 7, "question": "q", "answer": "a"}, "", "q|[a]", "not used: ''"),
        ({"R": "s", "A": "q", "B": "r", "C": 0}, "system=R prompt=A,B answer=C", "s\n\nq\n\nr|[0]", ""),
        ({"question": "q", "answer": "a", "label": "b"}, "answer=label", "q|[b]", "not used: 'answer'"),
        ({"question": "a", "answer": "q"}, "prompt=answer answer=question", "q|[a]", ""),
        ({"statement": "q", "label": False}, "prompt=statement answer=label", "q|[False]", ""),
        ({"messages": TURNS, "image": "x", "label": False}, "ignore=image,label", "q|[a]", ""),
        ({"context": "c" * 30, "prompt": "c" * 30 + " q", "completion": "a"}, "", "c" * 30 + " q|[a]", ""),
        ({"input": "x", "context": "c", "prompt": "c q x", "completion": "a"}, "", "c\n\nc q x\n\nx|[a]", "joined"),
        ({"context": ["c", "d"], "question": "q", "answer": "a"}, "", "c\n\nd\n\nq|[a]", "joined"),
        ({"Doc": {"Q": "q", "a": {"b": "a"}}}, "prompt=doc.q answer=doc.a.b", "q|[a]", ""),
        ({"conversation": [["q", "a"], ["r", "b"]]}, "", "q|[a]r|[b]", ""),
        ({"conversation": [{"human": "q", "assistant": "a"}]}, "", "q|[a]", ""),
        ({"messages": [["user", "q"], ["assistant", "a"]]}, "", "q|[a]", ""),
        ({"messages": [*TURNS, REPLY | {"weight": 0}, REPLY]}, "", "q|[a]\n\na[\n\n][a]", "turns that run on"),
        ({"messages": json.dumps(TURNS), "tools": "[]"}, "", "q|[a]", "read as lists"),
        ({"prompt": json.dumps([USER]), "completion": "a"}, "", "q|[a]", "read as lists"),
        ({"prompt": json.dumps(USER), "completion": "a"}, "", f"{json.dumps(USER)}|[a]", ""),
        ({"instruction": "q", "input": json.dumps(TURNS), "output": "a"}, "", f"q\n\n{json.dumps(TURNS)}|[a]", ""),
        ({"question": "q", "answer": "['x', 'y']"}, "", "q|[['x', 'y']]", ""),
        ({"question": "q", "answer": json.dumps([REPLY])}, "", f"q|[{json.dumps([REPLY])}]", ""),
        ({"question": '[{"role": "admin"}]', "answer": "a"}, "", '[{"role": "admin"}]|[a]', ""),
        ({"question": "q", "answer": "a", "body": "b"}, "prompt=question", "q|[a]", "not used: 'body'"),
        ({"history": [USER, REPLY | {"masked": True}], "query": "r", "response": "b"}, "", "q|ar|[b]", ""),
        ({"question": "q", "answer": "a"}, "ignore=lable", "q|[a]", "has no 'lable'"),
        ({"instruction": "q", "input": float("nan"), "output": 0.00001, "meta": {"ID": 1, "id": 2}}, "", "q|[0.00001]",
         "not used: 'meta'"),
    ],
)  # fmt: skip
def test_a_record_is_read_as_it_was_meant(capsys, tmp_path, record, fields, expected, notice):
    assert shown(write(tmp_path / "a.jsonl", [record]), fields) == [expected]
    notices = capsys.readouterr().err
    assert notice in notices and ("not used" in notices) <= bool(notice)


@pytest.mark.parametrize(
    ("record", "beside"),
    [
        ({"question": "q", "answer": "a"}, {}),
        ({"messages": [USER], "answer": "a"}, {}),
        ({"messages": TURNS, "answer": 7}, {"answer": "7"}),
        ({"messages": TURNS, "answer": {"span": 3}}, {}),
        ({"messages": TURNS, "answer": "a", "letters": ["a", "b"]}, {"answer": "a", "letters": ["a", "b"]}),
        ({"question": "q", "answer": ["a", 6]}, {"answer": ["a", "6"]}),
        ({"problem": "q", "solution": "a", "answer": 42}, {"answer": "42"}),
        ({"question": "q", "solution": "a", "answer": 42}, {"answer": "42"}),
        ({"question": "q", "solution": "", "answer": "a"}, {}),
    ],
)
def test_an_answer_beside_the_reply_is_the_reference(tmp_path, record, beside):
    assert read(write(tmp_path / "a.jsonl", [record])) == [{"messages": TURNS} | beside]


def test_fields_may_name_the_reference_beside_whole_turns(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"messages": TURNS, "gold": 7}])
    assert read(path, "answer=gold") == [{"messages": TURNS, "answer": "7"}]


def test_options_beside_a_worked_solution_give_a_letter_as_the_reference(tmp_path):
    (record,) = read(
        write(tmp_path / "a.jsonl", [{"problem": "q", "options": ["x", "y"], "solution": "a", "answer": 1}])
    )
    assert (show(record), record["answer"]) == ("q\nA. x\nB. y|[a]", "B")


@pytest.mark.parametrize(
    ("record", "fields", "cause"),
    [
        ({"question": "q", "answer": "BAD", "fixed": None}, "answer=fixed", "'fixed' as the answer"),
        ({"question": "q", "answer": "a", "rule": "s"}, "system=rules", "names 'rules', but no record"),
        ({"title": "q", "text": "r", "answer": "a"}, "prompt=title,txet", "names 'txet', but no record"),
        ({"question": "q", "answer": "a"}, "reply=answer", "--fields takes system="),
        ({"question": "1+1?", "options": [1, 2, 3, 4], "answer": 2}, "", "could be option C"),
        ({"question": "q", "options": ["x", "y"], "answer": 7}, "", "7 is no option"),
        ({"messages": TURNS, "loss_mask": [1, 0]}, "", "a list in loss_mask"),
        ({"prompt": "q", "completion": "BAD", "label": 0}, "", "holds no conversations"),
        ({"question": "q", "answer": "a", "Answer": "b"}, "", "differ only in letter case"),
        ({"question": "q", "answer": "a", "history": 3}, "", "history must be a list"),
    ],
)
def test_a_doubtful_record_is_never_trained_on(tmp_path, record, fields, cause):
    with pytest.raises(ValueError, match=cause):
        read(write(tmp_path / "a.jsonl", [record]), fields)


def test_a_column_of_fields_may_first_come_after_the_limit(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"messages": TURNS}, {"messages": TURNS, "rules": "s"}])
    assert shown(path, "system=rules", limit=1) == ["q|[a]"]


def test_a_true_or_false_label_is_used_as_its_owner_says():
    assert len(read(case("true_false.csv"), "ignore=label")) == 20
    assert shown(case("true_false.csv"), "answer=label")[:2] == ["Is 0 even?|[True]", "Is 1 even?|[False]"]
    assert len(read(case("true_false.csv"), prompts_only=True)) == 20


def test_places_count_from_1_throughout_if_any_shows_it(tmp_path):
    for options in ({}, {"skip_bad": True}, {"limit": 2}):
        replies = "".join(row["messages"][-1]["content"] for row in read(case("from_one.jsonl"), **options))
        assert replies == ("ABCD" * 3)[: options.get("limit")]
    mixed = [{"question": "q", "choices": ["x", "y"], "answer": place} for place in (1, 0, 2)]
    with pytest.raises(ValueError, match="line 2: some answers count the options from 0, and some from 1"):
        read(write(tmp_path / "a.jsonl", mixed), skip_bad=True)


def test_bad_records_are_counted_and_left_out_on_request(capsys, tmp_path):
    assert len(read(case("one_empty_answer.json"), skip_bad=True)) == 39
    assert "left out 1 bad record" in capsys.readouterr().err
    write(tmp_path / "a.jsonl", '{"question": "q\n{"q": "q", "a": "a"}\n{"q": "\\ud800", "a": "a"}\n')
    write(tmp_path / "a.csv", "q,a,n\nq,a,b,c\nq,a,\nq,,\n")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="2 record.s. are bad and 1 good"):
            read(path, "prompt=q answer=a")
        assert shown(path, "prompt=q answer=a", skip_bad=True) == ["q|[a]"]
    with pytest.raises(ValueError, match="line 1"):  # with nothing left
        read(tmp_path / "a.jsonl", skip_bad=True)


def test_reading_stops_at_the_limit(tmp_path):
    assert shown(write(tmp_path / "a.jsonl", jsonl([TURNS] * 2) + "broken"), limit=2) == ["q|[a]"] * 2


def test_prompts_come_with_their_rows_as_written(tmp_path):
    rows = [{"Prompt": "q", "answer": [4.5], "Level": {"A": 3, "a": 4}}, {"messages": [USER]}, {"messages": TURNS}]
    path, asked = write(tmp_path / "a.jsonl", rows), [USER, REPLY | {"content": "(none)"}]
    expected = [{"messages": asked, "row": row, "where": f"{path}, line {at}"} for at, row in enumerate(rows, 1)]
    assert [{key: record[key] for key in expected[0]} for record in read(path, prompts_only=True)] == expected
    (record,) = read(write(tmp_path / "a.csv", "Question ,Level \nWhy?,3\n"), prompts_only=True)
    assert record["row"] == {"Question": "Why?", "Level": "3"}


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r[{\ufeff"), min_size=1).filter(str.strip)


def in_shapes(system, exchanges):
    """One conversation, in each shape that holds it. An exchange is a question, a reply, and whether it is trained."""

    def turns(role, content, user, assistant, mark):
        pairs = [
            ({role: user} | content(question), {role: assistant} | content(reply) | mark(trained))
            for question, reply, trained in exchanges
        ]
        return [turn for pair in pairs for turn in pair]

    openai = turns("role", lambda text: {"content": text}, "user", "assistant", lambda keep: {"weight": int(keep)})
    sharegpt = turns("from", lambda text: {"value": text}, "Human", "GPT", lambda keep: {"train": keep})
    gemini = turns("role", lambda text: {"parts": [{"text": text}]}, "user", "model", lambda x: {"train": x})
    yield {"messages": [{"role": "system", "content": system}, *openai]}
    yield {"system": system, "conversations": sharegpt}
    yield {"systemInstruction": {"parts": [{"text": system}]}, "contents": gemini}
    yield {"system_prompt": system, "prompt": openai[:-1], "completion": openai[-1:]}
    yield {"system": system, "conversations": sharegpt[:-1], "chosen": sharegpt[-1], "rejected": sharegpt[-1]}
    if all(trained for *_, trained in exchanges):
        *history, (question, reply) = [list(exchange[:2]) for exchange in exchanges]
        yield {"system": system, "history": history, "instruction": question, "input": "", "output": reply}


@seeded
@given(TEXT, st.lists(st.tuples(TEXT, TEXT, st.booleans()), max_size=3), TEXT, TEXT)
def test_any_shape_in_any_format_gives_the_same_record(tmp_path_factory, system, earlier, question, reply):
    exchanges, messages = [*earlier, (question, reply, True)], [{"role": "system", "content": system}]
    for asked, said, trained in exchanges:
        content = said if trained else [{"type": "text", "text": said, "train": False}]
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": content}]
    folder = tmp_path_factory.mktemp("shapes")
    for index, record in enumerate(records := list(in_shapes(system, exchanges))):
        write(folder / f"{index}.jsonl", [record])
        (folder / f"{index}.json").write_text(json.dumps([record], ensure_ascii=False, indent=1), "utf-16")
        pq.write_table(pa.Table.from_pylist([record]), folder / f"{index}.parquet")
    assert read(folder) == [{"messages": messages}] * 3 * len(records)


KEYS = st.sampled_from(sorted({*convert._NAMES, "role", "from", "content", "value", "parts", "text", "type", "user"}))
ANY_JSON = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 2.5, "", "q", "A", "user", "gpt", "system", "[]", "[1]", USER, REPLY]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(seeded, max_examples=150)
@given(
    st.sampled_from([{}, {"messages": TURNS}, {"question": "q", "answer": 1}]),
    st.dictionaries(KEYS, ANY_JSON, max_size=2),
)
def test_any_record_gives_strict_turns_or_an_error_that_names_its_file(tmp_path_factory, start, changes):
    path = write(tmp_path_factory.getbasetemp() / "any.jsonl", [start | changes])
    try:
        assert "|" in shown(path)[0]
    except ValueError as error:
        assert str(error).startswith(str(path))


# ---- Formats

PAIRS = [("What is a café?", 'A place, "small";\nwarm 🙂'), ("Two and two?", "4")]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CHATS = [[USER | {"content": question}, REPLY | {"content": answer}] for question, answer in PAIRS]


def table(delimiter, rows=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([("Question", "ANSWER"), *rows])
    return text.getvalue()


SAVED = {
    "plain.jsonl": jsonl(RECORDS),
    "bom.jsonl": jsonl(RECORDS).encode("utf-8-sig"),
    "utf16.jsonl": jsonl(RECORDS).encode("utf-16"),
    "utf16be.jsonl": jsonl(RECORDS).encode("utf-16-be"),
    "crlf and blanks é.JSONL": "\r\n" + jsonl(RECORDS).replace("\n", "\r\n\r\n").strip(),
    "zipped.jsonl.GZ": gzip.compress(jsonl(RECORDS).encode(), mtime=0),
    "joined.jsonl.gz": b"".join(gzip.compress(jsonl([record]).encode(), mtime=0) for record in RECORDS),
    "array.json": json.dumps(RECORDS, indent=2),
    "lines.json": jsonl(RECORDS),
    "case.jsonl": [{"Question": q, "ANSWER": 4 if a == "4" else a, "id": 1} for q, a in PAIRS],
    "comma.csv": table(","),
    "excel.csv": (table(";") + ";\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "named.csv": "sep=|\n" + table("|"),
    "spaced.csv": 'question, answer\nWhat is a café?, "A place, ""small"";\nwarm 🙂"\nTwo and two?, 4',
    "tabs.tsv": table("\t").encode("utf-16"),
    "messages.jsonl": [{"messages": turns} for turns in CHATS],
    "bare.jsonl": CHATS,
    "bare.json": json.dumps(CHATS),
    "sharegpt.jsonl": [
        {"conversations": [{"from": "Human", "value": q}, {"from": "GPT", "value": a}]} for q, a in PAIRS
    ],
    "alpaca.jsonl": [{"instruction": q, "input": "", "output": a} for q, a in PAIRS],
    "completion.jsonl": [{"prompt": q, "completion": a} for q, a in PAIRS],
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    assert read(write(tmp_path / name, SAVED[name])) == [{"messages": turns} for turns in CHATS]


@pytest.mark.parametrize("whole", [TURNS, {"messages": TURNS}, {"conversation": [{"input": "q", "output": "a"}]}])
def test_a_json_file_may_be_one_conversation(tmp_path, whole):
    assert shown(write(tmp_path / "a.json", json.dumps(whole, indent=1))) == ["q|[a]"]


@pytest.mark.parametrize(("outer", "inner"), [("conversations", "messages"), ("Messages", "conversations")])
def test_a_json_object_may_wrap_its_records_under_any_name(tmp_path, outer, inner):
    whole = {"version": 1, outer: [{inner: turns} for turns in CHATS]}
    assert read(write(tmp_path / "a.json", json.dumps(whole))) == [{"messages": turns} for turns in CHATS]


GOOD = jsonl(RECORDS[1:]).encode()
BROKEN = {
    "lone-system.jsonl": (GOOD + jsonl([[SYSTEM]]).encode(), "line 2: the user never speaks"),
    "two-users.jsonl": (GOOD + jsonl([[USER, USER]]).encode(), "line 2: the assistant never speaks"),
    "cut.jsonl": (GOOD + b'\n{"question": "a', "line 3: not valid JSON"),
    "array.jsonl": (json.dumps(RECORDS, indent=1), "line 1: .*name the file .json"),
    "joined.jsonl": (GOOD.strip() + GOOD, "line 1: .*one value on each line"),
    "latin.jsonl": (GOOD + jsonl(RECORDS).encode("latin-1", "ignore"), "line 2: this is not UTF-8"),
    "half.jsonl": (b'{"question": "\\ud83d", "answer": "a"}', "line 1: .* half of a character"),
    "keys.jsonl": (b'{"q": "a"}', r"line 1: .*found the keys \['q'\]"),
    "null.jsonl": ([[USER, REPLY | {"content": None}]], "line 1: the content"),
    "nan.jsonl": (b'{"question": "a", "answer": NaN}', r"line 1: .*\['question'\], leaving out any null"),
    "silent.jsonl": ([[USER, REPLY | {"content": ""}]], "line 1: the content"),
    "blank.jsonl": ([[USER | {"content": " "}, REPLY]], "line 1: the user never speaks"),
    "gap.jsonl": ([[*TURNS, USER | {"content": ""}, REPLY]], "line 1: the content of message 3"),
    "role.jsonl": ([[USER, REPLY | {"role": "tool"}]], "line 1: message 2 needs the role"),
    "joined.tsv": (b'question\tanswer\na\t"b\nc\t6"\n', "line 2: a quotation mark seems to join"),
    "deep.jsonl": (b"[" * 100 + b"]" * 100, "line 1: nested deeper"),
    "deeper.jsonl": (b"[" * 1_000_000, "line 1: not valid JSON"),
    "deeper.json": (b"[" * 1_000_000, "cannot read"),
    "element.json": (json.dumps([RECORDS[1], {"a": 1}], indent=1), "record 2: a conversation needs"),
    "cut.json": (json.dumps(CHATS, indent=1)[:-2], "Expecting .* line 21"),
    "unquoted.csv": (b"question,answer\na,b\nc,d,e\n", "line 3: 3 fields under 2"),
    "open-quote.csv": (b'question,answer\na,"b\nc,d\n', "line 2: "),
    "twice.csv": (b"question,answer,answer\nq,a,b\n", "line 1: two columns have the same name"),
    "numpy.csv": ("question,choices,answer\nq,['x' 'y'],1\n", "choices looks like a printed list"),
    "numbers.csv": ("question,choices,answer\nq,[1 2 3],1\n", "choices looks like a printed list"),
    "cut.csv": ("prompt,completion\nq,\"[{'role': 'assistant', 'content': 'cut\"\n", "looks like a printed list"),
    "table.txt": ("question\tanswer\nq\ta\n", "is named .tsv"),
    "cut.jsonl.gz": (gzip.compress(GOOD * 99, mtime=0)[:-9], "cannot read"),
    "page.parquet": (b"<html>", "cannot read"),
    "page.arrow": (b"<html>", "cannot read"),
    "empty.jsonl": (b"", "holds no conversations"),
    "sheet.xlsx": (b"PK", "nothing to read"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_place_and_cause(tmp_path, name):
    content, cause = BROKEN[name]
    with pytest.raises(ValueError, match=cause) as error:
        read(write(tmp_path / name, content))
    assert name in str(error.value)


@pytest.mark.parametrize(("name", "limit"), [("a.jsonl", "_MAX_LINE"), ("a.json", "_MAX_JSON")])
def test_an_overlong_line_or_json_file_is_refused_and_not_cut(tmp_path, monkeypatch, name, limit):
    monkeypatch.setattr(convert, limit, 20)
    with pytest.raises(ValueError, match="line 1: longer than the limit"):
        documents(write(tmp_path / name, '{"text": "a"}' + " " * 20 + '{"text": "b"}'))


@seeded
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_text_survives_the_reader(tmp_path_factory, pairs, encoding):
    records = [{"question": question, "answer": answer} for question, answer in pairs]
    for name, text in {"a.jsonl": jsonl(records), "a.json": json.dumps(records), "a.csv": table(";", pairs)}.items():
        path = write(tmp_path_factory.getbasetemp() / name, text.encode(encoding))
        assert shown(path) == [f"{question}|[{answer}]" for question, answer in pairs]


def test_a_parquet_column_that_is_not_used_is_not_read(capsys, tmp_path):
    assert len(documents(case("ns_timestamp.parquet"))) == len(pq.read_table(case("ns_timestamp.parquet")))
    chats = pa.table({"question": ["a"], "answer": ["b"], "at": pa.array([1], pa.timestamp("ns"))})
    pq.write_table(chats, tmp_path / "a.parquet")
    assert shown(tmp_path / "a.parquet") == ["a|[b]"] and "not used: 'at'" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"row 1: no 'text' among the fields \['question', 'answer', 'at'\]"):
        documents(tmp_path / "a.parquet")


@pytest.mark.parametrize("save", [pq.write_table, pyarrow.feather.write_feather])
def test_arrows_json_is_parsed_wherever_it_stands(tmp_path, save):
    def as_json(*values):
        return pa.array(map(json.dumps, values), pa.json_())

    turns = pa.StructArray.from_arrays([["user", "assistant"], as_json("q", [{"text": "a"}])], ["role", "content"])
    columns = [
        as_json(TURNS),
        pa.ListArray.from_arrays([0, 2], as_json(*TURNS)),
        pa.ListArray.from_arrays([0, 2], turns),
    ]
    for index, column in enumerate(columns):
        save(pa.table({"messages": column}), tmp_path / f"{index}.{'parquet' if save is pq.write_table else 'arrow'}")
    assert shown(tmp_path) == ["q|[a]"] * 3


@pytest.mark.parametrize("name", ["a.txt.zst", "a.jsonl.zstd", "a.csv.zst", "a.tsv.gz", "a.arrow.zst", "a.parquet.gz"])
def test_any_format_may_be_packed_and_a_cut_one_is_refused(name, tmp_path):
    pyarrow.feather.write_feather(pa.table({"text": ["né"]}), tmp_path / "a.arrow")
    pq.write_table(pa.table({"text": ["né"]}), tmp_path / "a.parquet")
    for plain, text in {"a.txt": "né", "a.jsonl": '{"text": "né"}', "a.csv": "text\nné", "a.tsv": "text\nné"}.items():
        write(tmp_path / plain, text)
    data = (tmp_path / name).with_suffix("").read_bytes()
    packed = pa.compress(data, "gzip" if name.endswith(".gz") else "zstd", asbytes=True)
    assert documents(write(tmp_path / name, packed)) == ["né"]
    with pytest.raises(ValueError, match="cannot read"):
        documents(write(tmp_path / name, packed[:-2]))


# ---- Documents


def test_every_format_gives_the_same_documents(tmp_path):
    texts = ["One, two.", "Three\nfour."]
    for index, text in enumerate(texts):
        write(tmp_path / "folder" / f"{index}.{'MD' if index else 'txt'}", f"{text}\r\n".encode("utf-16"))
    write(tmp_path / "a.jsonl", [{"Text": text, "id": 1} for text in [None, " ", *texts]])
    write(tmp_path / "a.json", json.dumps(texts))
    write(tmp_path / "b.json", json.dumps({"rows": [{"text": text} for text in texts]}))
    write(tmp_path / "a.csv", "id;text\n" + "".join(f'1;"{text}"\n' for text in texts))
    pq.write_table(pa.table({"text": [*texts, None]}), tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        assert documents(path) == texts
    with pytest.raises(ValueError, match="line 1: a document must be some text"):
        documents(write(tmp_path / "a.jsonl", [{"text": texts}]))


def test_a_records_text_keeps_its_ends_unless_it_is_split(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": "\na\n"}, {"text": "b\n<|endoftext|>\nc\n--\nd<|endoftext|>"}])
    assert documents(path, separator="--") == ["\na\n", "b", "c", "d"]


@pytest.fixture(params=[("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")], ids=lambda saving: saving[0])
def texts(request, tmp_path):
    """The cases, as an editor saves them."""
    encoding, newline = request.param
    for path in shutil.copytree(CASES / "text", tmp_path / "text").rglob("*.*"):
        if path.suffix not in (".arrow", ".zst", ".zstd"):
            path.write_text(path.read_text("utf-8"), encoding, newline=newline)
    return tmp_path / "text"


def test_endoftext_always_ends_a_document(texts):
    assert [text[:2] for text in documents(texts / "endoftext.txt")] == ["A "] * 12
    assert not any("endoftext" in text for text in documents(texts / "markers_in_rows.jsonl"))
    assert len(documents(texts / "entries.jsonl.zstd")) == 30


@pytest.mark.parametrize("separator", [None, "\n\n", "\n==\n", "§§§"])
def test_no_separator_is_missed_between_pieces(tmp_path, monkeypatch, separator):
    monkeypatch.setattr(convert, "_PIECE", 32)
    for size in range(1, 100):
        texts, marks = ["a" * size, "b c\nd", "e" * 7, "f"], [separator or "<|endoftext|>", "<|endoftext|>"] * 2
        found = documents(write(tmp_path / "a.txt", "".join(map(str.__add__, texts, marks))), separator=separator)
        assert "".join(found[:-3]) == texts[0] and found[-3:] == texts[1:]
        assert len(found) == 4 or size >= 32


def test_a_long_text_is_read_in_bounded_pieces_that_end_with_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "_PIECE", 32)
    text = "\n".join(f"line {number} <" for number in range(100))
    found = documents(write(tmp_path / "a.txt", text))
    assert "\n".join(found) == text and max(map(len, found)) <= 64
    with pytest.raises(ValueError, match="line 100: this is not UTF-8"):
        documents(write(tmp_path / "a.txt", text.encode() + b"\xff"))


# ---- Folders


def test_a_folder_is_read_for_its_data(texts, capsys):
    assert documents(texts / "zst_folder") == documents(texts / "arrow_folder")
    assert len(documents(texts / "arrow_folder")) == 12 and len(documents(texts / "docs_site")) == 3
    assert re.search("README.md.*package.json", capsys.readouterr().err, re.DOTALL)
    with pytest.raises(ValueError, match="--extensions .py"):
        documents(texts / "code_folder")
    for extension in (".py", "*.py", "py"):
        assert [text[:4] for text in documents(texts / "code_folder", extensions=[extension])] == ["def "] * 3


def test_a_folder_whose_data_would_be_left_out_is_refused(tmp_path):
    write(tmp_path / "README.md", "About the data. " * 100)
    write(tmp_path / "rows.xz", b"small")
    with pytest.raises(ValueError, match="README.md.*rows.xz"):
        documents(tmp_path)
    write(tmp_path / "notes.txt", "Notes.")
    assert len(documents(tmp_path)) == 2
    write(tmp_path / "rows.xz", b"large" * 1000)
    with pytest.raises(ValueError, match="5,000 left out"):
        documents(tmp_path)
    assert documents(tmp_path, extensions=[".txt"]) == ["Notes."]


def test_a_link_that_loops_reads_no_file_twice(tmp_path):
    path = write(tmp_path / "inner" / "a.jsonl", [TURNS])
    (tmp_path / "inner" / "loop").symlink_to(tmp_path)
    (tmp_path / "other").symlink_to(tmp_path / "inner")
    (tmp_path / "a-link-with-no-format").symlink_to(path)
    (tmp_path / "z.jsonl").symlink_to(path)
    assert convert.find_files(tmp_path) == [path]


@pytest.mark.parametrize(
    ("train", "test", "validation"),
    [
        (["train.jsonl", "extra.jsonl"], ["test.jsonl", "test_hard.jsonl"], ["val.jsonl.gz"]),
        (["Train.csv"], ["TEST.csv"], ["eval.csv"]),
        (
            ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"],
            ["data/test-00000-of-00001-0a1b.parquet"],
            ["data/validation-00000-of-00001.parquet"],
        ),
        (["train_sft-0.parquet"], ["test_sft-0.parquet"], ["valid_sft-0.parquet"]),
        (["training_data/qa_train.json"], ["training_data/qa_test.json"], ["training_data/qa_val.json"]),
        (["wiki.train.txt", "README.md"], ["wiki.test.txt"], ["wiki.valid.txt.zst"]),
        (["train-01-of-02.txt", "train-02-of-02.txt"], ["test.txt"], ["valid_1.txt"]),
        (["training/a.txt", "training/blood-test.txt"], ["testing/train_times.txt"], ["validation/deep/a.txt"]),
        (["train/train-0.arrow"], ["test/test-0.arrow"], ["val/0.arrow"]),
    ],
)
def test_a_folders_splits_are_read_by_their_names(tmp_path, train, test, validation):
    for name in (*train, *test, *validation):
        write(tmp_path / name, "[]")
    for split, names in {None: train, "test": test, "validation": validation}.items():
        assert set(convert.find_files(tmp_path, split, "text")) == {tmp_path / name for name in names}
    with pytest.raises(ValueError, match="no split called dev; it has .*'test', 'train', 'validation'"):
        convert.find_files(tmp_path, "dev", "text")
    assert convert.find_files(tmp_path / test[0], None, "text") == [tmp_path / test[0]]


@pytest.mark.parametrize(
    "names",
    [
        ["train.txt", "test results.txt", "test_results.txt", "contest.txt", "testament.txt"],
        ["night-train.txt", "blood-test.txt"],
        ["train.jsonl", "test results.jsonl", "driving_test.jsonl", "values.jsonl", "devices.jsonl"],
        ["chats.jsonl", "test.jsonl"],
        ["train.py", "test.py", "train/a.py", "test/a.py"],
        ["train.md", "eval.md", "dev/a.md"],
    ],
)
def test_ordinary_files_are_not_taken_for_splits(tmp_path, names):
    files = sorted(write(tmp_path / "test" / name, "x") for name in names)
    assert convert.find_files(tmp_path / "test", None, "text", [".txt", ".jsonl", ".py", ".md"]) == files


def test_a_saved_data_sets_splits_stay_apart_whatever_their_names(tmp_path):
    for split in ("train", "test", "unseen"):
        state = {"_data_files": [{"filename": "data-0.arrow"}]}
        folder = write(tmp_path / "set" / split / "state.json", json.dumps(state)).parent
        write(folder / "dataset_info.json", '{"features": {"text": {}}}')
        for name, text in {"data-0.arrow": f"for {split}", "cache-1.arrow": "cached"}.items():
            rows = pa.table({"Text": [text], "picture": [b"\xff"]})
            with pa.ipc.new_stream(str(folder / name), rows.schema) as writer:
                writer.write_table(rows)
    write(tmp_path / "set" / "dataset_dict.json", '{"splits": ["train", "test", "unseen"]}')
    assert documents(tmp_path / "set") == documents(tmp_path) == ["for train"]
    assert documents(tmp_path / "set", "test") == documents(tmp_path / "set" / "test") == ["for test"]
    (tmp_path / "set" / "train" / "data-0.arrow").unlink()
    with pytest.raises(ValueError, match="cannot read .*data-0.arrow"):
        documents(tmp_path / "set")
