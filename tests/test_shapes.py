"""Conversations in the shapes that people publish, as the chat stages show and train them."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st

import common
import midtrain
import rl
import sft

CASES = support.ROOT / "tests" / "cases"
TOKENIZER = support.byte_tokenizer()


@pytest.fixture(scope="module")
def preview(once):
    """What `--preview` prints: each conversation, with | between turns and the trained spans in brackets."""
    model = once("bytes", lambda folder: common.save_checkpoint(folder, support.random_checkpoint(context=256)))

    def preview(capsys, data, *flags, stage=sft):
        stage.main(["--from", model, "--data", data, "--preview", 9, *flags])
        out, notices = capsys.readouterr()
        out = re.sub(r"<\|(user_start|assistant_start|user_end|assistant_end)\|>", lambda m: "|" * ("t_s" in m[0]), out)
        rows = out.replace("⟦", "[").replace("⟧", "]").split("<|bos|>")[1:]
        return [row.strip() for row in rows], notices

    return preview


# The first conversation of each file, how many it has, and what is said of it.
RIGHT = {
    "alpaca_history.json": (
        "Be short.\n\nI own a green kite.|[A fine toy.]And what colour is it?|[Your kite is green.]", 2, "",
    ),
    "body_question.json": (
        "A shelf holds 14 jars. 5 are taken down.\n\nHow many jars are left?|[9.0]", 2, "not used: 'id', 'equation'",
    ),
    "chosen.jsonl": ("Snow is|[ white.]", 2, "2 record.s. of preferences.*not used: 'rejected'"),
    "chosen_multi_turn.json": ("Name a tree.|[Oak.]What is its seed?|[An acorn.]", 2, "'chosen' alone"),
    "context_question.jsonl": (
        "The ferry leaves at noon from pier four.\n\nWhich pier does it use?|[Pier four.]", 2, "",
    ),
    "dolly.jsonl": ("The museum opens at ten.\n\nWhen does it open?|[At ten.]", 2, "not used: 'category'"),
    "gemini.jsonl": ("Be plain.\n\nName a flower.|[A tulip.]", 2, ""),
    "label_false.json": ("Is ice cold?|[Yes, it is.]", 2, "1 record.s. marked as not for training"),
    "label_false_completion.jsonl": ("A week has|[ seven days.]", 2, "1 record.s. marked as not for training"),
    "markdown_heading_cpp.jsonl": ('Show C++ input.|[#### 1. Ask for a number\ncout << "Age? "; cin >> age;]', 2, ""),
    "math.jsonl": ("Find $3^2+1$.|[It is $9+1=\\boxed{10}$.]", 2, "not used: 'level'"),
    "options.jsonl": ("Which is even?\nA) 3 B) 8 C) 5|[B]", 2, ""),
    "orca.jsonl": ("Explain simply.\n\nWhy does ice melt?|[It warms up.]", 2, "not used: 'id'"),
    "reasoning_field.jsonl": ("Is 21 prime?|[No.]", 2, "not used: 'reasoning_content' of a turn"),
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
    "loose_turns.jsonl": ("Is the shop open?|[Until six.]", 3, "1 turn.s. that run on.*1 opening greeting"),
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
    "images.json": "line 2: the record has images",
    "tools.jsonl": "line 1: message 2 has tool_calls",
    "title_above_header.csv": "line 1 is taken for the header",
    "tsv_swallow.tsv": "line 2: a quotation mark seems to join",
}


def case(name):
    (path,) = [*CASES.glob(f"conversations/{name}"), *CASES.glob(f"files/{name}")]
    return path


@pytest.mark.parametrize("name", RIGHT)
def test_a_published_shape_is_trained_as_its_authors_meant(preview, capsys, name):
    first, count, notice = RIGHT[name]
    rows, notices = preview(capsys, case(name))
    assert (rows[0], len(rows)) == (first, count)
    assert not any("BAD" in span or "<|python" in span for span in re.findall(r"\[.*?\]", "".join(rows), re.DOTALL))
    assert re.search(notice, notices, re.DOTALL) and ("not used" in notices) == (
        "not used" in notice or "chosen" in name
    )


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_learnt_or_is_ambiguous_is_refused(preview, capsys, name):
    with pytest.raises(common.UserError, match=REFUSED[name]):
        preview(capsys, case(name))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_each_case_reads_the_same_as_windows_saves_it(preview, capsys, tmp_path, encoding, newline):
    for path in map(case, RIGHT):
        if path.is_file() and path.suffix != ".parquet":
            (tmp_path / path.name).write_text(path.read_text("utf-8-sig"), encoding, newline=newline)
            assert preview(capsys, tmp_path / path.name)[0] == preview(capsys, path)[0]


def test_what_was_written_is_what_is_trained(preview, capsys, tmp_path):
    rows = preview(capsys, case("short_input.jsonl"))[0]
    assert rows[1:] == ["Add 1 to this number.\n\n1|[2]", "What does one roll cost?|[3.50]"]
    rows = preview(capsys, case("loose_turns.jsonl"))[0]
    assert rows[1].startswith("Hello.\n\nDo you sell rope?|") and rows[2].startswith("|[Welcome in.]Where")
    (tmp_path / "a.csv").write_text('question,answer\nq,a\n\ufeff"Answer","Question"\nb,r\n')
    assert preview(capsys, tmp_path / "a.csv")[0] == ["q|[a]", "r|[b]"]
    cells = [
        "\"('x', 'y')\",1.0",
        '"[1.50, 2.50]",1.50',
        ",\"{'role': 'assistant', 'content': 'a'}\"",
        ",\"['x', 'y']\"",
    ]
    (tmp_path / "a.csv").write_text("question,choices,answer\n" + "".join(f"q,{row}\n" for row in cells))
    rows, notices = preview(capsys, tmp_path / "a.csv")
    assert rows == [f"{ASK}|[B]", "q\nA. 1.50\nB. 2.50|[1.50]", "q|[a]", "q|[['x', 'y']]"] and "as text" in notices


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", json.dumps({"question": "q", "answer": "a"}, indent=1), "spans several lines.*name the file .json"),
        ("a.txt", "question\tanswer\nq\ta\n", "is named .tsv"),
        ("a.csv", "question,choices,answer\nq,['x' 'y'],1\n", "choices looks like a printed list"),
        ("a.csv", "question,choices,answer\nq,[1 2 3],1\n", "choices looks like a printed list"),
        ("a.csv", "prompt,completion\nq,\"[{'role': 'assistant', 'content': 'cut\"\n", "looks like a printed list"),
    ],
)
def test_a_file_in_another_form_than_it_seems_is_named_as_such(preview, capsys, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(common.UserError, match=message):
        preview(capsys, tmp_path / name)


def test_bad_records_are_counted_and_left_out_on_request(preview, capsys, tmp_path):
    notices = preview(capsys, case("one_empty_answer.json"), "--skip-bad")[1]
    assert "left out 1 bad record" in notices and "39 conversations" in notices
    (tmp_path / "a.jsonl").write_text('{"question": "q\n{"q": "q", "a": "a"}\n{"q": "\\ud800", "a": "a"}\n')
    (tmp_path / "a.csv").write_text("q,a,n\nq,a,b,c\nq,a,\nq,,\n")
    for name in ("a.jsonl", "a.csv"):
        flags = ("--fields", "prompt=q", "answer=a")
        with pytest.raises(common.UserError, match="2 record.s. are bad and 1 good"):
            preview(capsys, tmp_path / name, *flags)
        for words in ((*flags, "--skip-bad"), ("--skip-bad", *flags)):
            assert preview(capsys, tmp_path / name, *words)[0] == ["q|[a]"]
    with pytest.raises(common.UserError, match="line 1"):  # with nothing left
        preview(capsys, tmp_path / "a.jsonl", "--skip-bad")


def test_no_case_is_left_out():
    names = {path.name for kind in ("conversations", "files") for path in (CASES / kind).iterdir()}
    assert names == {*RIGHT, *REFUSED, "ns_timestamp.parquet"}


def test_a_parquet_column_that_is_not_used_is_not_read(preview, capsys, tmp_path):
    table = pq.read_table(case("ns_timestamp.parquet"))
    (tmp_path / "val.txt").write_text("Held out.")
    support.run("tok", "--data", case("ns_timestamp.parquet"), "--val-data", tmp_path / "val.txt", "--out", tmp_path)
    assert len(list(common.Corpus(tmp_path, "train"))) == len(table)
    chats = pa.table({"question": ["a"], "answer": ["b"], "at": pa.array([1], pa.timestamp("ns"))})
    pq.write_table(chats, tmp_path / "a.parquet")
    rows, notices = preview(capsys, tmp_path / "a.parquet")
    assert rows == ["a|[b]"] and "not used: 'at'" in notices


ASK = "Multiple Choice question: q\n- x=A\n- y=B\n\nRespond only with the letter of the correct answer."
CALL = "<|python_start|>{}<|python_end|>]<|output_start|>{}<|output_end|>["
TURNS = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


@pytest.mark.parametrize(
    ("record", "flags", "shown", "notice"),
    [
        ({"question": "q", "choices": ["x", "y"], "answer": 1}, "", f"{ASK}|[B]", "counted from 0"),
        ({"query": "q", "choices": {"label": ["A", "B"], "text": ["x", "y"]}, "answerKey": "A"}, "", f"{ASK}|[A]", ""),
        ({"question": "q", "options": {"A": "x", "B": "y"}, "answer": "y"}, "", "q\nA. x\nB. y|[y]", ""),
        ({"prompt": "q", "chosen": TURNS, "rejected": TURNS}, "", "q|[a]", "not used: 'prompt', 'rejected'"),
        ({"messages": [*TURNS, TURNS[0]]}, "", "q|[a]", "1 last user turn"),
        ({"messages": TURNS, "label": 0, "weight": 0.5}, "", "q|[a]", "not used: 'label', 'weight'"),
        ({"messages": [TURNS[0], {"role": "assistant", "content": [{"text": "a", "x": 1}]}]}, "", "q|[a]", "of a part"),
        ({"question": "q", "answer": "<<1/3=0.33>>."}, "", f"q|[{CALL.format('1/3', '0.33')}.]", ""),
        ({"question": "q", "answer": "<<6*7=41>> <<a=b>> <<2>> #### 2"}, "", "q|[<<6*7=41>> <<a=b>> <<2>> #### 2]", ""),
        ({"R": "s", "A": "q", "B": "r", "C": 0}, "system=R prompt=A,B answer=C", "s\n\nq\n\nr|[0]", ""),
        ({"question": "q", "answer": "a", "label": "b"}, "answer=label", "q|[b]", "not used: 'answer'"),
        ({"messages": TURNS, "image": "x", "label": False}, "ignore=image,label", "q|[a]", ""),
        ({"question": "q", "choices": ["x", "y"], "answer": "1"}, "", f"{ASK}|[B]", "counted from 0"),
        ({"context": "c" * 30, "prompt": "c" * 30 + " q", "completion": "a"}, "", "c" * 30 + " q|[a]", "already"),
        ({"input": "x", "context": "c", "prompt": "c q x", "completion": "a"}, "", "c\n\nc q x\n\nx|[a]", "joined"),
        ({"Doc": {"Q": "q", "a": {"b": "a"}}}, "prompt=doc.q answer=doc.a.b", "q|[a]", ""),
        ({"conversation": [["q", "a"], ["r", "b"]]}, "", "q|[a]r|[b]", ""),
        ({"messages": [*TURNS, TURNS[1] | {"weight": 0}, TURNS[1]]}, "", "q|[a]\n\na[\n\na]", "2 turn(s) that run on"),
        ({"messages": json.dumps(TURNS), "tools": "[]"}, "", "q|[a]", "read as lists"),
        ({"question": "q", "answer": "['x', 'y']"}, "", "q|[['x', 'y']]", ""),
        ({"question": "q", "answer": json.dumps(TURNS[1:])}, "", f"q|[{json.dumps(TURNS[1:])}]", ""),
        ({"messages": [["user", "q"], ["assistant", "a"]]}, "", "q|[a]", ""),
        ({"question": "q", "answer": '[{"role": "admin"}]'}, "", 'q|[[{"role": "admin"}]]', ""),
        ({"question": "q", "answer": "a", "body": "b"}, "prompt=question", "q|[a]", "not used: 'body'"),
        ({"history": [TURNS[0], TURNS[1] | {"masked": True}], "query": "r", "response": "b"}, "", "q|ar|[b]", ""),
        ({"question": "q", "answer": "a"}, "system=rules", "q|[a]", "'rules', which no record has"),
    ],
)  # fmt: skip
def test_a_record_is_shown_as_it_will_be_trained(preview, capsys, tmp_path, record, flags, shown, notice):
    path = support.write_jsonl(tmp_path / "a.jsonl", [record])
    rows, notices = preview(capsys, path, *["--fields"] * bool(flags), *flags.split(), stage=midtrain)
    assert rows == [shown] and notice in notices and ("not used" in notices) <= bool(notice)


@pytest.mark.parametrize(
    ("record", "flags", "cause"),
    [
        ({"question": "q", "answer": "BAD", "fixed": None}, ["--fields", "answer=fixed"], "'fixed' as the answer"),
        ({"question": "1+1?", "options": [1, 2, 3, 4], "answer": 2}, [], "could be option C"),
        ({"messages": TURNS, "loss_mask": [1, 0]}, [], "a list in loss_mask"),
        ({"prompt": "q", "completion": "BAD", "label": 0}, [], "holds no conversations"),
    ],
)
def test_a_doubtful_record_is_never_trained_on(preview, capsys, tmp_path, record, flags, cause):
    with pytest.raises(common.UserError, match=cause):
        preview(capsys, support.write_jsonl(tmp_path / "a.jsonl", [record]), *flags)


def test_a_preview_says_what_the_context_cuts_off_and_rl_shows_its_prompt(preview, capsys, tmp_path):
    path = support.write_jsonl(tmp_path / "a.jsonl", [{"question": "q", "answer": "a" * 503}])
    rows, notices = preview(capsys, path)
    assert rows == [f"q|[{'a' * 252}] [252 more tokens are cut off]"] and "loses 50.0% of the target tokens" in notices
    rows, _ = preview(capsys, case("hf_folder"), stage=rl)
    assert rows[0] == "a|[a sampled reply]\nthe answer to match: b"


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r<["), min_size=1).filter(str.strip)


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
    gemini = turns("role", lambda text: {"parts": [{"text": c} for c in text]}, "user", "model", lambda x: {"train": x})
    yield {"messages": [{"role": "system", "content": system}, *openai]}
    yield {"system": system, "conversations": sharegpt}
    yield {"systemInstruction": {"parts": [{"text": system}]}, "contents": gemini}
    yield {"system_prompt": system, "prompt": openai[:-1], "completion": openai[-1:]}
    yield {"system": system, "conversations": sharegpt[:-1], "chosen": sharegpt[-1], "rejected": sharegpt[-1]}
    if all(trained for *_, trained in exchanges):
        *history, (question, reply) = [list(exchange[:2]) for exchange in exchanges]
        yield {"system": system, "history": history, "instruction": question, "input": "", "output": reply}


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(TEXT, st.lists(st.tuples(TEXT, TEXT, st.booleans()), max_size=3), TEXT, TEXT)
def test_any_shape_in_any_format_gives_the_same_tokens_and_mask(tmp_path_factory, system, earlier, question, reply):
    exchanges, special = [*earlier, (question, reply, True)], TOKENIZER.special
    tokens, mask = [special.bos], [False]
    for index, (asked, said, trained) in enumerate(exchanges):
        asked = (f"{system}\n\n" * (index == 0) + asked).encode()
        tokens += [special.user_start, *asked, special.user_end, special.assistant_start]
        tokens += [*said.encode(), special.assistant_end]
        mask += [False] * (len(asked) + 3) + [trained] * (len(said.encode()) + 1)
    folder = tmp_path_factory.mktemp("shapes")
    for index, record in enumerate(records := list(in_shapes(system, exchanges))):
        support.write_jsonl(folder / f"{index}.jsonl", [record])
        (folder / f"{index}.json").write_text(json.dumps([record], ensure_ascii=False, indent=1), "utf-16")
        pq.write_table(pa.Table.from_pylist([record]), folder / f"{index}.parquet")
    rows = common.load_conversations(common.Source(str(folder)), TOKENIZER)
    assert len(rows) == 3 * len(records)
    for row in rows:
        np.testing.assert_equal(TOKENIZER.render(row.messages)[:2], (tokens, mask))


def test_a_link_that_loops_reads_no_file_twice(tmp_path):
    (tmp_path / "inner").mkdir()
    path = support.write_jsonl(tmp_path / "inner" / "a.jsonl", [{"question": "q", "answer": "a"}])
    (tmp_path / "inner" / "loop").symlink_to(tmp_path)
    (tmp_path / "other").symlink_to(tmp_path / "inner")
    (tmp_path / "a-link-with-no-format").symlink_to(path)
    (tmp_path / "z.jsonl").symlink_to(path)
    assert common.list_files(common.Source(str(tmp_path)), []) == [path]


def test_a_json_file_is_measured_before_anything_is_cut_from_it(tmp_path, monkeypatch):
    monkeypatch.setattr(common.load_tool("convert", "a test"), "_MAX_JSON", 20)
    (tmp_path / "a.json").write_text('{"text": "a"}' + " " * 20 + '{"text": "b"}')
    with pytest.raises(common.UserError, match="longer than the limit"):
        list(common.read_records(tmp_path / "a.json"))


def test_the_first_rows_of_a_data_set_are_found_without_parsing_the_rest(tmp_path, monkeypatch):
    files, parsed, tidy = [tmp_path / f"{index}.parquet" for index in range(2)], [], common._tidy
    for index, path in enumerate(files):
        numbers = [str(number) for number in range(1500 * index, 1500 * index + 1500)]
        pq.write_table(pa.table({"question": numbers, "answer": numbers}), path)
    monkeypatch.setattr(common, "_data_set_files", lambda *_: files)
    whole = common.load_conversations(common.Source("gsm8k"), TOKENIZER)
    monkeypatch.setattr(
        common, "_tidy", lambda value, where, depth=0, **_: parsed.append(depth) or tidy(value, where, depth)
    )
    assert common.load_conversations(common.Source("gsm8k", limit=50), TOKENIZER) == whole[:50]
    assert parsed.count(0) < 200
