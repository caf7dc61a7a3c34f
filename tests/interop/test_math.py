"""Symbolic answers, through the real math-verify."""

import pytest

import common


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            r"So it is $\boxed{\frac{\sqrt{2}}{2}}$.",
            [r"\boxed{\frac{1}{\sqrt2}}", r"It is $\sqrt{2}/2$."],
            ["2", "0.7"],
        ),
        ("x^2+2x+1", [r"\boxed{(x+1)^2}", "The answer is 1 + 2x + x^2."], ["1", "x^2+1", ""]),
        (r"$2\pi$", [r"\boxed{\pi \cdot 2}"], ["2"]),
    ],
)
def test_a_formula_is_graded_by_its_value(answer, right, wrong):
    assert [reply for reply in right + wrong if common.is_correct(reply, answer)] == right
