"""Grading by value, users' own rewards, replay, and the signs of harm."""

import json
import re
import warnings
from decimal import Decimal
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st

import common
import core_eval
import rl

ANSWERS = support.ROOT / "tests" / "cases" / "answers"
TOKENIZER = support.byte_tokenizer()


def problems_in(path, fields=None):
    return common.load_conversations(common.Source(str(path)), TOKENIZER, fields=fields)


@pytest.mark.parametrize("path", sorted(ANSWERS.glob("*.jsonl")), ids=lambda path: path.name)
def test_each_case_gives_its_right_reward(path):
    for problem, row in zip(problems_in(path), map(json.loads, path.read_text().splitlines()), strict=True):
        rewards = {reply: rl.reward(problem, reply) for reply in row["_right"] + row["_wrong"]}
        assert rewards == dict.fromkeys(row["_right"], 1) | dict.fromkeys(row["_wrong"], 0)


def test_a_spreadsheets_answers_are_graded_by_value_or_named(capsys):
    problems = problems_in(ANSWERS / "semicolon_decimal_comma.csv")
    assert list(map(rl.reward, problems[2:], ["-3", "0.00001", "5"])) == [1, 1, 1]
    rl._describe_answers(problems)
    assert re.search(r"1 words, 4 number\n.*word-for-word.*'3,5'", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("50%", ["50", "0.5", "1/2", "It is 50 percent."], ["0.5%", "5000%"]),
        ("5 cm", ["5", "5cm", "It is 5 centimetres long."], ["5 m", "5x"]),
        (
            "12",
            ["12 cm^2", "**12**", "3*4 = 12!", r"$\boxed{12\text{ cm}}$, in 2 steps"],
            ["7+12", "12x", "3:12", "12π"],
        ),
        ("2.5 million", ["2,500,000", "2.5e6", r"2.5 \times 10^{6}"], ["2.5", "6"]),
        (r"$\frac{3}{2}$", ["1 1/2", "1.5", r"\boxed{\dfrac32}", r"1\frac{1}{2}"], ["2", "3", "3/0", "x/1.5"]),
        (r"So \boxed{-\frac{1}{4}}.", ["-0.25", "-1/4", "2^-2 gives -$.25"], ["1/4", "1 - 1/4"]),
        ("10000", ["10^4", "10{,}000"], ["10^999999", "9" * 5000, "sqrt(10000)", r"\boxed{1, 10000}"]),
        (
            "-0.5",
            [r"The answer is -\frac{1}{2}", r"\boxed{x = -\frac12}", "negative 0.5", "\u20130.5"],
            [r"is \frac12"],
        ),
        (
            "$18",
            ["It's **18**", "US$18", "18 dollars", r"\boxed{\mathbf{18}}"],
            ["18 cents", "€18", "3 x 18", "(2, 18)"],
        ),
        ("€5", ["5 euros", "So $5$."], ["$5"]),
        ("60", ["60 km/h", "60°C", "$60/h", r"\boxed{60\ \text{cm}}"], [r"\sqrt 60", r"3 \div 60", "60½"]),
        ("5 km east", ["5", "5 km east of here"], ["5 m east", "5 km^2"]),
        ("So\n#### 72\nThe answer is: 72", ["#### 72"], ["#### 72,5", "#### 72.0.1"]),
        ("x = 3", ["3", "As y = 2, X = 3.", "x = d/t = 3", "x = y = 3", "x = 1 m + 2 m = 3 m"], ["y = 3", "So y=3"]),
        ("y=3", ["$y = 3$"], [r"\boxed{x = 3}", "y < 3", "2y >= 3", "3 ≤ y", "y != 3", "age > 3", "≤ 3", "+/- 3"]),
        ("5", ["It is 5!", "5! well done", "2+3 -> 5", "> 5", "Tom (5)"], ["It is $5!$.", "5!/n", r"\boxed{5!}"]),
        (
            "7",
            ["<<3+4=7>>7", "|a|7|", "It is <b>7</b>", "I log 7 hours", "cost($7)"],
            ["f(7)", "ln 7", "|7|", "±7", "x ± 7"],
        ),
        ("4 July", ["4 july."], ["4 June", "4"]),
        ("So\n#### 3", ["#### 3 apples", "3", "#### Step 1\nIt is 3"], ["#### 3/4", "#### 3+4"]),
        ("12", ["The answer is 3 * 4 = 12.", "12. My answer is correct."], ["The answer is not 12", "11 or 12"]),
        ("7", ["Answer: first take 3, then add 4 to get 7.", "Answer:\n7"], ["It is 5, 6, 7", "The answer is 7 or 8"]),
        ("(B)", ["B", "So the answer is (B).", "Answer: b"], ["(A)", "B or C", "The answer is (A). Not (B)", ""]),
        (
            "8",
            ["The answer is $5 + $3 = $8", "The answer is 2 times 4, which is 8.", "The answer is:\n\\[\n8\n\\]"]
            + ["It is 8. I hope this answer is helpful!", "Answer: 8\nExplanation: 2 times 4"],
            ["The answer is 8% of 50 = 4.", "The answer is 8, 9, 10", "The answer is 8 figs or 9 figs"],
        ),
        ("Add. The answer is 14. Hope it helps", ["14"], ["15"]),
        ("2 cups", ["2 cups of tea"], ["2 gallons"]),
        (
            "b",
            ["**Answer**: B", "The answer is **B**!", "The answer is (B) rook.", "Final answer: B, because"],
            ["*b", "b'"],
        ),
        ("<br>", ["<br>"], ["<div>", "."]),
        ("not entailment", ["The answer is not entailment."], ["The answer is entailment."]),
        ("The answer is easy:\nreset", ["The answer is easy:\nreset"], ["The answer is easy:\nbanana"]),
        ("St. Louis", ["The answer is St. Louis."], ["The answer is St. Paul."]),
        ("] )", ["] )"], [") ]", ")", ""]),
    ],
)
def test_an_answer_is_graded_by_its_value(answer, right, wrong):
    assert [reply for reply in right + wrong if common.is_correct(reply, answer)] == right


WRAPPINGS = ["{}", "So the answer is {}.", r"\boxed{{{}}}, in 2 steps", "<answer>{}</answer> 5", "Sum 1.\n#### {}"]


@settings(derandomize=True, deadline=None)
@given(st.integers(-(10**7), 10**7), st.integers(1, 99), *[st.sampled_from(WRAPPINGS)] * 3, st.sampled_from(", _"))
def test_only_the_given_number_counts_however_it_is_given(number, error, way, reference_way, thought_way, thousands):
    def reply(value, thought):
        written = f"{value:,}".replace(",", thousands).replace("_", "")
        return f"<think>{thought_way.format(thought)}</think>{way.format(written)}"

    answer = reference_way.format(number)
    assert common.is_correct(reply(number, number + error), answer)
    assert not common.is_correct(reply(number + error, number), answer)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"0129 .,^/-e$%{}()\n", r"\boxed{", "####", "answer is ", "</think>", "or"])))
def test_any_text_is_graded_and_no_thought_counts(pieces):
    text = "".join(pieces)
    assert common.is_correct(text, "no such words") is False
    assert common.is_correct(f"{text}</think>7", "7") and not common.is_correct(f"{text}</think>8", "7")
    assert common.is_correct("no such words", text) is False


def test_a_huge_number_is_never_worked_out(monkeypatch):
    monkeypatch.setattr(common, "_value", None)
    for huge in ("9" * 1000 + "^999", "9" * 4000):
        assert not common.is_correct(huge, "9") and common.is_correct(huge, huge)


def test_rl_on_gsm8k_pays_only_for_the_mark_that_its_benchmark_needs():
    problem = common._exchange("q", "#### 18")
    for needs_mark, rewards in [(True, [1, 0]), (False, [1, 1])]:
        judge = rl._make_judge(None, TOKENIZER, needs_mark)
        assert [judge(problem, [*text]) for text in (b"#### 18", b"18")] == rewards


def test_a_reward_may_be_any_kind_of_number_and_cannot_edit_its_row(tmp_path):
    path = support.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "seen": [0.5]}])
    (problem,) = problems_in(path, {"answer": []})
    judge = rl._make_judge(lambda row, _: row["seen"].append(0) or sum(row["seen"]) * len(row["seen"]), TOKENIZER)
    assert [judge(problem, [1]), judge(problem, [1])] == [1, 1]
    for value in (jnp.ones((), jnp.bfloat16), np.ones(()), np.True_, Decimal(1), Fraction(1)):
        assert rl._make_judge(lambda *_, value=value: value, TOKENIZER)(problem, [1]) == 1
    for value in (10**400, 10**5000, "1", None, [1], np.ones(2), Decimal("sNaN")):
        with pytest.raises(common.UserError, match="not a finite number"):
            rl._make_judge(lambda *_, value=value: value, TOKENIZER)(problem, [1])


def test_chatcore_keeps_nanochats_rule_for_gsm8k():
    problem = common.Conversation([], "#### 1,018")
    assert [core_eval._matches_as_text(reply, problem) for reply in ("#### 1018", "#### 1018.")] == [True, False]


def test_a_malformed_call_prints_no_warning():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert common.calculate("1if 2else 3") is None
    assert not seen


def test_a_users_reward_sees_the_row_and_the_reply_and_its_faults_name_the_row(tmp_path):
    rows = [
        {"Prompt": "Six sevens?", "answer": [42], "Level": {"A": 3, "a": 4}},
        {"messages": [{"role": "user", "content": "Hi"}]},
    ]
    first, second = problems_in(support.write_jsonl(tmp_path / "a.jsonl", rows), {"answer": []})
    assert second.messages[:-1] == rows[1]["messages"]
    reply = TOKENIZER.render(common._exchange("", "So <<6*7=42>>42<<1/0=>>").messages[1:]).tokens.tolist()[2:]
    seen = []
    judge = rl._make_judge(lambda *given: seen.append(given) or -2.5, TOKENIZER)
    assert [judge(first, reply), judge(first, reply[:2])] == [-2.5, -2.5]
    assert seen[0] == (
        rows[0],
        ("So 42", [("6*7", "42"), ("1/0", None)], True),
    )
    assert seen[1][1] == ("So", [], False)
    for function, message in [(lambda row, _: row["level"], "KeyError: 'level'"), (lambda *_: np.nan, "is nan")]:
        with pytest.raises(common.UserError, match=f"a.jsonl, line 2: .*{message}"):
            rl._make_judge(function, TOKENIZER)(second, reply)


def test_a_rewards_row_has_a_spreadsheets_headings_without_their_spaces(tmp_path):
    (path := tmp_path / "a.csv").write_text("Question ,Level \nWhy?,3\n")
    assert problems_in(path, {"answer": []})[0].row == {"Question": "Why?", "Level": "3"}


def test_only_a_fall_beyond_the_noise_is_marked():
    def scores(*values):
        return {name: core_eval._Result(value, 500, 500) for name, value in zip("abc", values, strict=True)}

    report = common.load_tool("report", "a test")
    shown = report.Scores(None, None, core_eval._means, core_eval._score_table, None)
    table = report._score_card({"sft": scores(0.826, 0.8, 0.3), "rl": scores(0.0, 0.77, 0.8)}, shown)
    assert "0.0000 (0.000 to 0.008) **fell**" in table and table.count("fell") == 2
    assert "0.8000 (0.763 to 0.833)" in table


def test_rl_replays_what_it_keeps_warns_of_no_signal_and_survives_a_failing_reward(tiny_base, tmp_path):
    manual = (support.ROOT / "docs" / "code.md").read_text()
    (example,) = [block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "reply.calls" in block]
    failing = "\ncalls = []\ndef failing(row, reply):\n    calls.append(1 / (len(calls) < 32))\n    return 0\n"
    (rewards := tmp_path / "rewards.py").write_text(example + failing)
    prompts = support.write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"Coin {n}?"} for n in range(9)])
    keep = support.write_jsonl(tmp_path / "b.jsonl", [{"question": f"{n}?", "answer": "yes"} for n in range(30)])
    flags = ["--from", tiny_base, "--data", prompts, "--keep", keep, "--num-iterations", 6, "--save-every", 1]
    flags += "--examples-per-step 2 --num-samples 4 --eval-samples 4 --max-new-tokens 1 --init-lr-frac 4".split()

    notices = support.run("rl", *flags, "--reward", f"{rewards}:uses_calculator", "--out", tmp_path / "a").stderr
    lines = support.read_metrics(tmp_path / "a")
    assert "no signal for 5 steps" in notices and lines[0]["all_alike"] == 1 and lines[0]["cut_off"] > 0.5
    assert "--keep is weighed for rewards from 0 to 1" in notices
    assert lines[-1]["keep_bpb"] < 0.99 * lines[0]["initial_keep_bpb"]

    error = support.run("rl", *flags, "--reward", f"{rewards}:failing", "--out", tmp_path / "b", status=1).stderr
    assert re.search(r"a.jsonl, line \d: --reward raised ZeroDivisionError.*rewards.py, line", error)
    assert common.load_checkpoint(tmp_path / "b").run["step"] == 3

    rewards.write_text("def failing(row, reply):\n    return 0\n")
    notices = support.run("rl", *flags, "--reward", f"{rewards}:failing", "--out", tmp_path / "b").stderr
    assert "rewards.py has changed since" in notices and "resuming from step 3" in notices
    notices = support.run("rl", *flags, "--reward", f"{rewards}:failing", "--out", tmp_path / "b").stderr
    assert "rewards.py has changed since" in notices and "nothing to do" in notices


def test_replay_fits_long_prompts_and_does_not_depend_on_the_microbatch(tiny_base, tmp_path):
    rows = [{"question": f"{n:0>36}", "answer": "yes " * 40} for n in range(30)]
    keep = support.write_jsonl(tmp_path / "keep.jsonl", rows)
    prompts = support.write_jsonl(tmp_path / "a.jsonl", [{"question": f"{n}?", "answer": "7"} for n in range(9)])
    flags = ["--from", tiny_base, "--data", prompts, "--keep", keep, "--num-iterations", 2, "--max-new-tokens", 1]
    flags += "--examples-per-step 2 --num-samples 4 --eval-samples 2".split()
    losses = []
    for at_once, shape in ((2, "10 x 64"), (8, "16 x 64")):
        out = tmp_path / str(at_once)
        assert shape in support.run("rl", *flags, "--device-batch-size", at_once, "--out", out).stderr
        losses.append([line["loss"] for line in support.read_metrics(out)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and min(losses[0]) > 0


def test_a_long_conversation_is_cut_and_one_with_no_reply_left_is_dropped():
    examples = [common.Example(np.arange(9), np.arange(9) >= start) for start in (4, 5)]
    (((tokens, trained, _),),) = rl._cut(examples, 4)
    assert (tokens.tolist(), trained.tolist()) == ([0, 1, 2, 3, 4], [False] * 4 + [True])


def test_a_fault_in_what_is_kept_shows_before_any_training(tmp_path):
    (keep := tmp_path / "keep.jsonl").write_text('{"question": "1?", "answer": "yes"}\n{"question": \n')
    with pytest.raises(common.UserError, match=r"keep\.jsonl, line 2"):
        rl.main(["--download-only", "--data", "arithmetic", "--keep", str(keep)])
    keep.write_text('{"question": "1?"}\n')
    (rewards := tmp_path / "rewards.py").write_text("def short(row, reply):\n    return -len(reply.text)\n")
    with pytest.raises(common.UserError, match=r"keep\.jsonl, line 1"):
        rl.main(["--download-only", "--data", str(keep), "--keep", str(keep), "--reward", f"{rewards}:short"])


def test_no_question_of_validation_is_replayed(tmp_path):
    path = support.write_jsonl(tmp_path / "a.jsonl", [{"question": f"{n}?", "answer": "7"} for n in range(50)])
    args, asked = rl._parse_args(["--keep", str(path)]), problems_in(path)[:40]
    (replayed, _), _ = rl._load_kept(args, support.random_checkpoint(), asked)
    assert 8 <= len(replayed) <= 10
    assert all(re.search(r">4\d\?", TOKENIZER.decode(example.tokens.tolist())) for example in replayed)
