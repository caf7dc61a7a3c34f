"""The rule that grades a reply against an answer."""

import json

import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st

import common

ANSWERS = support.ROOT / "tests" / "cases" / "answers"


def answers_in(path):
    return [row.answer for row in common.load_conversations(common.Source(str(path)), support.byte_tokenizer())]


@pytest.mark.parametrize("path", sorted(ANSWERS.glob("*.jsonl")), ids=lambda path: path.name)
def test_each_case_is_graded_as_marked(path):
    for answer, row in zip(answers_in(path), map(json.loads, path.read_text().splitlines()), strict=True):
        assert [reply for reply in row["_right"] + row["_wrong"] if common.is_correct(reply, answer)] == row["_right"]


def test_a_spreadsheets_answers_are_graded_by_value_or_as_words():
    answers = answers_in(ANSWERS / "semicolon_decimal_comma.csv")
    assert list(map(common.is_correct, ["3,5", "1.2", "-3", "0.00001", "5"], answers)) == [True] * 5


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
def test_a_short_reply_is_graded(reply, answer, right):
    assert common.is_correct(reply, answer) == right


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
        (r"$\frac{3}{2}$", ["1.5"], ["2", "3", "3/0", "x/1.5"]),
        (r"So \boxed{-\frac{1}{4}}.", ["-0.25", "-1/4", "2^-2 gives -$.25"], ["1/4", "1 - 1/4"]),
        ("10000", ["10{,}000"], ["10^999999", "9" * 5000, "sqrt(10000)", r"\boxed{1, 10000}"]),
        (
            "-0.5",
            [r"The answer is -\frac{1}{2}", "negative 0.5", "\u20130.5"],
            [r"is \frac12"],
        ),
        (
            "$18",
            ["It's **18**", "18 dollars", r"\boxed{\mathbf{18}}"],
            ["18 cents", "€18", "3 x 18", "(2, 18)"],
        ),
        ("€5", ["5 euros", "So $5$."], ["$5"]),
        (
            "60",
            ["60 km/h", "60°C", "$60/h", "2*x + x = 60", r"\boxed{60\ \text{cm}}"],
            [r"\sqrt 60", r"3 \div 60", "60½"],
        ),
        ("5 km east", ["5", "5 km east of here"], ["5 m east", "5 km^2"]),
        ("So\n#### 72\nThe answer is: 72", ["#### 72"], ["#### 72,5", "#### 72.0.1"]),
        ("x = 3", ["3", "x = d/t = 3", "x = 1 m + 2 m = 3 m"], ["y = 3", "So y=3"]),
        ("y=3", ["$y = 3$"], [r"\boxed{x = 3}", "y < 3", "2y >= 3", "3 ≤ y", "y != 3", "age > 3", "≤ 3", "+/- 3"]),
        ("5", ["It is 5!", "5! well done", "Tom (5)"], ["It is $5!$.", "5!/n", r"\boxed{5!}"]),
        (
            "7",
            ["I log 7 hours"],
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
            ["**Answer**: B", "The answer is **B**!", "Final answer: B, because"],
            ["*b", "b'"],
        ),
        ("<br>", ["<br>"], ["<div>", "."]),
        ("not entailment", ["The answer is not entailment."], ["The answer is entailment."]),
        ("The answer is easy:\nreset", ["The answer is easy:\nreset"], ["The answer is easy:\nbanana"]),
        ("St. Louis", ["The answer is St. Louis."], ["The answer is St. Paul."]),
        ("15", ["Answer: 15 hens are in the coop, and I counted 2 times"], ["Answer: 2 hens, though 15 were seen"]),
        ("3", [r"\boxed{1 + 2 = 3}"], [r"\boxed{3 \text{ and } 4}", r"\boxed{x=3, y=4}", r"Not 3? \boxed{none} 3"]),
        ("2", ["2"], ["2 dozen", "2 thousand", "2 million", "1 1/2", "10^2", r"1\frac{4}{2}"]),
        ("2 dozen", ["2 dozen"], ["2"]),
        ("3,5", ["3,5"], ["35", "5", "3"]),
        (["6", "six"], ["6", "Six."], ["8", ""]),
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


def test_a_huge_number_is_never_worked_out():
    for huge in ("9" * 1000 + "^999", "9" * 5000, "9e999999999"):
        assert not common.is_correct(huge, "9") and common.is_correct(huge, huge)


@pytest.mark.parametrize("piece", ["$a ", "**a ", "1 ", r"\boxed{", r"\text{", "answer: \n", "<answer>", "x=", "\n"])
def test_a_reply_that_repeats_itself_at_length_is_graded(piece):
    reply = piece * 20_000
    assert not common.is_correct(reply, ["5", "five"]) and not common.is_correct("5", reply)
    assert common.is_correct(reply + r"\boxed{5}", "5")
