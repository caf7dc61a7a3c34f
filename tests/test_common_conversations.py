"""Conversations: reading them with the converter and without, holding some out, and fitting them to the context."""

import itertools
import random
import re

import numpy as np
import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st

import common

CASES = support.ROOT / "tests" / "cases"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
TOKENIZER = support.byte_tokenizer()
USER, REPLY = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
SYSTEM = {"role": "system", "content": "Be brief."}


def load(path, **reading):
    return common.load_conversations(common.parse_source(str(path)), TOKENIZER, reading=common.Reading(**reading))


def mixture(*sources, val=(), seed=0):
    return common.load_mixture([*map(str, sources)], [*map(str, val)], TOKENIZER, seed)


def test_a_source_takes_a_split_a_count_and_repeats():
    assert common.parse_source("mmlu:test:50:x3") == ("mmlu", "test", 50, 3)
    assert common.parse_source("a:b.txt:x2") == ("a:b.txt", None, None, 2)


@pytest.mark.parametrize(
    ("reply", "rendered"),
    [
        ("<<6*7=42>>#### 42", "<|python_start|>6*7<|python_end|><|output_start|>42<|output_end|>#### 42"),
        ("<<1/3=0.33>>.", "<|python_start|>1/3<|python_end|><|output_start|>0.33<|output_end|>."),
        ("<<6*7=41>> <<a=b>> <<2>> #### 2", "<<6*7=41>> <<a=b>> <<2>> #### 2"),
        ('cout << "a=1"; cin >> a;', 'cout << "a=1"; cin >> a;'),
    ],
)
def test_only_right_arithmetic_becomes_a_calculator_call(reply, rendered, tmp_path):
    [row] = load(support.write_jsonl(tmp_path / "a.jsonl", [{"question": "q", "answer": reply}]))
    assert TOKENIZER.decode(TOKENIZER.render(row.messages[1:]).tokens[2:-1].tolist()) == rendered


def test_data_are_known_by_their_contents_and_not_by_their_names(tmp_path):
    one, same, other = (support.write_jsonl(tmp_path / f"{n}.jsonl", [[USER, REPLY]] * (1 + n // 2)) for n in range(3))
    prints = [common.fetch_sources([text]) for text in (f"{one}", f"{same}", f"{other}", f"{one}:1", f"{one}:x2")]
    assert prints[0] == prints[1] and len(set(prints)) == 4


# ---- Without the converter


@pytest.fixture
def no_tools(monkeypatch):
    monkeypatch.setattr(common, "has_tool", lambda name: False)


@pytest.mark.parametrize(
    ("record", "messages", "answer"),
    [
        ({"messages": [USER, REPLY]}, [USER, REPLY], "a"),
        ({"messages": [SYSTEM, USER, REPLY, USER, REPLY]}, [SYSTEM, USER, REPLY, USER, REPLY], "a"),
        ({"question": "q", "answer": "a"}, [USER, REPLY], "a"),
        ({"prompt": "q", "answer": "a"}, [USER, REPLY], "a"),
        ({"question": "q", "answer": 0}, [USER, REPLY | {"content": "0"}], "0"),
        ({"question": "q", "answer": 2.5}, [USER, REPLY | {"content": "2.5"}], "2.5"),
        ({"messages": [USER], "answer": "a"}, [USER, REPLY], "a"),
        ({"messages": [USER, REPLY], "answer": "7"}, [USER, REPLY], "7"),
        ({"messages": [USER, REPLY], "answer": ["7", "a"]}, [USER, REPLY], ["7", "a"]),
        ({"messages": [USER, REPLY], "answer": "a", "letters": ["a", "b"]}, [USER, REPLY], "a"),
    ],
)
def test_a_plain_record_needs_no_tool_and_reads_as_it_would_with_one(record, messages, answer, tmp_path, request):
    def read():
        [row] = load(path)
        return row.messages, row.answer, list(row.letters), load(path, prompts_only=True)[0].row

    path = support.write_jsonl(tmp_path / "a.jsonl", [record])
    converted = read()
    request.getfixturevalue("no_tools")
    assert read() == converted == (messages, answer, record.get("letters", []), record)


def test_another_key_is_named_and_ignored(no_tools, tmp_path, capsys):
    [row] = load(support.write_jsonl(tmp_path / "a.jsonl", [{"id": 7, "question": "q", "answer": "a"}]))
    assert row.messages == [USER, REPLY] and "ignoring id" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        {"messages": [USER, REPLY | {"weight": 0}]},
        {"messages": [USER, USER, REPLY]},
        {"messages": [USER, REPLY | {"content": None}]},
        {"messages": []},
        {"question": "q"},
        {"question": "q", "answer": " "},
        {"q": "q", "a": "a"},
        "a question",
        7,
    ],
    ids=str,
)
def test_what_is_not_plain_is_refused_with_its_line_and_the_tool_to_copy(line, no_tools, tmp_path):
    with pytest.raises(common.UserError, match=r"a\.jsonl, line 2.*tools/convert\.py"):
        load(support.write_jsonl(tmp_path / "a.jsonl", [{"messages": [USER, REPLY]}, line]))


# ---- Holding out


def asked(rows):
    return {turn["content"] for row in rows for turn in row.messages if turn["role"] == "user"}


def test_a_held_out_prompt_is_never_trained_on(tmp_path):
    path = support.write_jsonl(tmp_path / "a.jsonl", [{"question": f"q{n % 100}", "answer": n} for n in range(300)])
    train, val = common.load_mixture([f"{path}:x2"], [], TOKENIZER, seed=0)
    assert (len(train), len(val)) == (2 * 288, 12)
    assert not {row.messages[0]["content"] for row in train} & {row.messages[0]["content"] for row in val}
    (tmp_path / "val.jsonl").write_text(path.read_text().splitlines()[0])  # inside the training folder
    train, val = common.load_mixture([str(tmp_path)], [str(tmp_path / "val.jsonl")], TOKENIZER, seed=0)
    assert (len(train), len(val)) == (297, 1)


def test_no_validation_prompt_is_trained_on_in_any_order(tmp_path):
    rows = [{"question": f"Number {n}?", "answer": n} for n in range(1000)]
    whole, best = support.write_jsonl(tmp_path / "all.jsonl", rows), tmp_path / "best.jsonl"
    support.write_jsonl(best, rows[::7])
    for sources in itertools.permutations([str(whole), f"{best}:x3"]):
        train, val = (
            {row.messages[0]["content"] for row in part}
            for part in common.load_mixture(sources, [], support.byte_tokenizer(), 0)
        )
        assert len(val) >= 30 and not train & val


def write_chats(path, count, answer="Yes."):
    return support.write_jsonl(path, [{"question": f"Is it {n}?", "answer": answer} for n in range(count)])


def test_the_heldout_split_is_what_training_leaves_out(tmp_path):
    chats, tokenizer = write_chats(tmp_path / "chats.jsonl", 100), support.byte_tokenizer()
    held_out = common.load_conversations(common.parse_source(f"{chats}:heldout"), tokenizer)
    for seed in range(2):
        train, val = common.load_mixture([f"{chats}:x2"], [], tokenizer, seed)
        assert val == held_out and len(val) == 3 and not any(row in train for row in val)


def test_a_files_first_rows_hold_out_what_the_whole_file_does(tmp_path):
    """Midtraining may read all of a file, and SFT only its start."""
    chats = write_chats(tmp_path / "chats.jsonl", 20_000)
    (train, val), (_, few) = mixture(chats), mixture(f"{chats}:500")
    assert len(val) == pytest.approx(800, abs=90) and few == val[: len(few)] and not asked(few) & asked(train)


def test_a_file_of_one_question_is_trained_on(tmp_path):
    for number in range(100):  # a few of these have a hash that is held out of a larger file
        one = support.write_jsonl(tmp_path / "one.jsonl", [{"question": f"Who is {number}?", "answer": "I"}])
        assert f"Who is {number}?" in asked(mixture(write_chats(tmp_path / "a.jsonl", 5), f"{one}:x5")[0])


def test_a_named_task_validates_on_its_test_split(shared, monkeypatch):
    monkeypatch.setenv("JAXCHAT_DATA", str(shared / "data"))
    train, val = mixture("gsm8k:100")
    assert len(train) == 100 and val == load("gsm8k:test:5")


def test_a_folders_test_split_is_not_trained_on():
    splits = CASES / "conversations" / "splits"
    train, val = mixture(splits)
    test = load(f"{splits}:test")
    assert (len(train + val), len(test)) == (50, 25) and not asked(train + val) & asked(test)


def test_a_conversations_rows_are_held_out_together():
    train, val = mixture(CASES / "training" / "row_per_turn.jsonl")
    assert [len(row.messages) for row in val] == [2, 4, 6] * 2 and len(train) == 69
    assert val[0].messages[0]["content"] not in asked(train)


def test_a_questions_forms_are_held_out_together():
    train, val = mixture(CASES / "training" / "retyped.jsonl")
    assert (len(train), len(asked(val))) == (87, 3)
    buses = [{re.search(r"\d+", question)[0] for question in asked(part)} for part in (train, val)]
    assert len(buses[1]) == 1 and not buses[0] & buses[1]


@pytest.mark.parametrize(
    "opening", [[SYSTEM], [{"role": "user", "content": "Hello"}, REPLY]], ids=["system", "greeting"]
)
def test_an_opening_that_all_share_holds_out_neither_all_nor_none(opening, tmp_path):
    rows = [[*opening, USER | {"content": f"Is it {n}?"}, REPLY] for n in range(100)]
    train, val = mixture(support.write_jsonl(tmp_path / "a.jsonl", rows))
    assert (len(train), len(val)) == (97, 3)


RETYPINGS = (str, str.upper, str.lower, lambda text: text[:-1], lambda text: f" {text[:-1]} !".replace(" ", "  "))


@settings(seeded, max_examples=40)
@given(st.integers(0, 2**32), st.integers(5, 80), st.booleans(), st.booleans())
def test_no_held_out_content_is_in_the_training_rows(tmp_path_factory, seed, count, has_system, has_val_data):
    """Conversations are stored whole or a row for each turn, retyped, repeated, joined, and spread over files."""
    rng, folder = random.Random(seed), tmp_path_factory.mktemp("mixture")

    def turns(topic):
        questions = [f"Where is crate {topic}?", "And then?", f"Who packed {topic}?"][: 1 + topic % 3]
        pairs = [(rng.choice(RETYPINGS)(text), f"[fact {topic}.{at}]") for at, text in enumerate(questions)]
        return [turn for q, a in pairs for turn in (USER | {"content": q}, REPLY | {"content": a})]

    def rows(topics):
        for topic in topics:
            whole = turns(topic)
            for end in range(2, len(whole) + 1, 2) if rng.random() < 0.5 else [len(whole)]:
                yield [SYSTEM] * has_system + whole[:end]

    first = support.write_jsonl(folder / "a.jsonl", rows(range(count)))
    joined = [turns(count + topic) + turns(topic) for topic in rng.sample(range(count), count // 3)]
    second = support.write_jsonl(folder / "b.jsonl", [*rows(rng.choices(range(count), k=count)), *joined])
    val_data = [support.write_jsonl(folder / "c.jsonl", rows(rng.sample(range(count), 2)))] * has_val_data
    train, val = mixture(*rng.sample([first, f"{second}:x2"], 2), val=val_data)
    trained = "".join(TOKENIZER.decode(x.tokens.tolist()) for x in common.render_all(train, TOKENIZER, 999, "training"))
    facts = {turn["content"] for row in val for turn in row.messages if turn["role"] == "assistant"}
    assert facts and not [fact for fact in facts if fact in trained]


# ---- The context

END = TOKENIZER.special.assistant_end


@pytest.mark.parametrize("context", [64, 128])
def test_every_long_reply_teaches_its_ending(context):
    for row in load(CASES / "training" / "long_replies.jsonl"):
        examples = common.render_all([row], TOKENIZER, context, "training")
        start, *_, end = (TOKENIZER.decode(tokens[trained].tolist()) for tokens, trained, _ in examples)
        assert row.answer.startswith(start) and len(end) > 20 and f"{row.answer}<|assistant_end|>".endswith(end)


@seeded
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 90)), min_size=1, max_size=4), st.integers(16, 100))
def test_whatever_the_lengths_a_reply_that_is_trained_has_its_end_and_no_target_comes_twice(lengths, context):
    pairs = [(USER | {"content": "q" * q}, REPLY | {"content": "abcd"[at] * a}) for at, (q, a) in enumerate(lengths)]
    whole = TOKENIZER.render([*itertools.chain(*pairs)])
    examples = common.fit_to(context, whole, END)
    assert bool(examples) == (lengths[0][0] + 4 <= context)
    assert all(len(tokens) <= context + 1 and tokens[0] == TOKENIZER.special.bos for tokens, *_ in examples)
    targets = [token for tokens, trained, _ in examples for token in tokens[trained].tolist()]
    assert len(set(targets) - {END}) == targets.count(END) and ord("q") not in targets
    assert all(targets.count(token) <= np.sum(whole.tokens == token) for token in set(targets))


def test_conversations_that_reach_no_reply_are_refused():
    with pytest.raises(common.UserError, match="within the context of 16"):
        common.render_all([common.Conversation([USER | {"content": "q" * 99}, REPLY])], TOKENIZER, 16, "training")
