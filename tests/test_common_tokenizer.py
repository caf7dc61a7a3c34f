"""The tokenizer's files, the chat format and the calculator."""

import warnings

import numpy as np
import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st

import common

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
TOKENIZER = support.byte_tokenizer()


def test_a_tokenizer_is_found_in_its_folder(tiny_tokens, tiny_base):
    expected = common.Corpus(tiny_tokens, "val").tokenizer.fingerprint
    assert (
        common.load_tokenizer(str(tiny_tokens)).fingerprint == common.load_tokenizer(tiny_base).fingerprint == expected
    )


@pytest.mark.parametrize("pattern", [common.SPLIT_PATTERN, common.PORTABLE_PATTERN, r'"\w+"|.'])
def test_a_stored_tokenizer_keeps_its_pattern(pattern, tmp_path):
    (path := tmp_path / "a.tiktoken").write_bytes(common.Tokenizer([*TOKENIZER.pieces, b"12"], pattern).serialize())
    loaded = common.load_tokenizer(path)
    assert (loaded.pattern, loaded.pieces) == (pattern, [*TOKENIZER.pieces, b"12"])


@pytest.mark.parametrize(("text", "cause"), [("two words too many", "not a .tiktoken"), ("YQ== 0", "all 256 bytes")])
def test_a_file_that_is_no_tokenizer_is_refused(text, cause, tmp_path):
    (tmp_path / "a.tiktoken").write_text(text)
    with pytest.raises(common.UserError, match=cause):
        common.load_tokenizer(tmp_path / "a.tiktoken")


def test_a_reply_that_is_not_for_training_trains_not_even_its_end():
    question, greeting = {"role": "user", "content": "q"}, [{"type": "text", "text": "Hi", "train": False}]
    turns = [question, {"role": "assistant", "content": greeting}, question, {"role": "assistant", "content": "a"}]
    tokens, trained, _ = TOKENIZER.render(turns)
    assert TOKENIZER.decode(tokens[trained].tolist()) == "a<|assistant_end|>"


# ---- The calculator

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


@pytest.mark.parametrize("expression", ["2,5*4", "1,23+1", "1,2345+1", "1234,567+1", "0,500*2", "1.5,000*2", "1,000,0"])
def test_a_comma_that_does_not_group_three_digits_is_an_error(expression):
    assert common.calculate(expression) is None


def test_commas_that_group_three_digits_are_read():
    assert [common.calculate(text) for text in ("2,500*4", "12,345,678+1", "1,000.5*2")] == [
        "10000",
        "12345679",
        "2001",
    ]


def test_a_malformed_call_prints_no_warning():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert common.calculate("1if 2else 3") is None
    assert not seen
