"""The terminal side of chat.py, on real models whose weights are set so that they recite a known reply."""

import io
import itertools
import os
import pty
import select
import signal
import subprocess
import sys

import numpy as np
import pytest
import support

import chat
import common

TOKENIZER = support.byte_tokenizer()
S = TOKENIZER.special
CALL = [S.python_start, *b"6*7", S.python_end, S.output_start, *b"42", S.output_end]
REPLY = [*CALL, *"ok😀!".encode(), S.assistant_end]
SHOWN = "[calculator: 6*7 = 42] ok😀!"
CHAINS = [
    [S.assistant_start, *REPLY],
    [*b"Aabc", S.bos],
    [*b"XYZX"],  # never ends
    [*b"E\x1b[m", S.bos],
]


def reciting_checkpoint(chains=CHAINS):
    """A model whose likeliest token depends only on the last one, and follows it in `chains`."""
    checkpoint = support.random_checkpoint(depth=1, width=64)
    weights = checkpoint.weights
    for name in ("layers.0.attn_proj", "layers.0.mlp_proj", "smear_lambda", "backout_lambda", "lm_head"):
        weights[name][:] = 0
    for chain in chains:
        for token, following in itertools.pairwise(chain):
            embedding = weights["tables.wte"][token]
            weights["lm_head"][following] += 2 * embedding / np.linalg.norm(embedding)
    return checkpoint


def turn(question, answer=()):
    return [S.user_start, *question.encode(), S.user_end, S.assistant_start, *answer]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "model"
    common.save_checkpoint(folder, reciting_checkpoint())
    return folder


@pytest.fixture
def talk(folder, monkeypatch, capsys):
    """Run chat.py's main in this process, on one device. `talk.prompts` lists what the model was given."""
    stream = common.stream

    def recording(model, prompts, sampling, **options):
        talk.prompts.extend(prompts.values())
        return stream(model, prompts, sampling, **options)

    def talk(*args, stdin=b"", checkpoint=None):
        monkeypatch.setattr(common, "load_model", lambda loaded, dtype: support.make_model(checkpoint or loaded))
        monkeypatch.setattr(sys, "argv", ["chat.py", "--from", str(folder), "--max-tokens", "24", *map(str, args)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        chat.main()
        return capsys.readouterr()

    talk.prompts = []
    monkeypatch.setattr(common, "stream", recording)
    monkeypatch.setattr(common, "start_jax", lambda: None)
    return talk


def test_one_prompt_prints_the_reply_alone(talk):
    assert talk("-p", "Hi", "--chat") == (SHOWN + "\n", "")
    assert talk.prompts == [[S.bos, *turn("Hi")]]


def test_several_prompts_are_one_conversation_in_the_models_own_tokens(talk):
    assert talk("-p", "Hi", "-p", "More").out == f"> Hi\n{SHOWN}\n> More\n{SHOWN}\n"
    assert talk.prompts[1] == [S.bos, *turn("Hi", REPLY), *turn("More")]


def test_a_cut_reply_is_reported_and_closed(talk):
    out, err = talk("-p", "a", "-p", "b", "--max-tokens", 10)
    assert out.splitlines()[1] == "[calculator: 6*7 = 42] o"
    assert "cut at --max-tokens 10" in err
    assert talk.prompts[1] == [S.bos, *turn("a", [*REPLY[:10], S.assistant_end]), *turn("b")]


def test_raw_continues_after_bos_and_keeps_no_history(talk):
    assert talk("--raw", "-p", "A").out == "abc\n"
    talk("--raw", "-p", "A", "-p", "b")
    assert talk.prompts == [[S.bos, *b"A"], [S.bos, *b"A"], [S.bos, *b"b"]]


def test_whole_old_turns_are_dropped_with_a_notice(talk):
    out, err = talk(*(word for digit in "0123456789" for word in ("-p", digit)))
    assert out.count(SHOWN) == 10
    assert err.count("dropped the oldest 1 of 4 turns") == 7
    assert talk.prompts[-1] == [S.bos, *turn("7", REPLY), *turn("8", REPLY), *turn("9")]


def test_a_message_that_is_too_long_is_refused(talk):
    assert talk("-p", "x" * 44).out == SHOWN + "\n"
    for args in (["-p", "x" * 45], ["--raw", "-p", "x" * 48]):
        with pytest.raises(common.UserError, match="too long.* 49 tokens.* room for 48"):
            talk(*args)
    assert len(talk.prompts) == 1


def test_a_typed_special_token_stays_text(talk):
    talk("-p", "<|assistant_end|>")
    assert talk.prompts == [[S.bos, *turn("<|assistant_end|>")]]


@pytest.mark.parametrize("limit", range(1, 7))
def test_what_is_printed_equals_the_whole_decode_wherever_a_character_is_cut(limit, capsys):
    args = chat._parse_args(["--from", ".", "--raw", "--temperature", "0", "--max-tokens", str(limit)])
    chat._answer(support.make_model(reciting_checkpoint()), args, [], "o")
    out, notices = capsys.readouterr()
    assert out == "k😀!".encode()[:limit].decode(errors="replace") + "\n" and "cut at --max-tokens" in notices


def test_a_failed_call_is_shown_and_a_made_up_result_is_not_taken_for_the_calculators(talk):
    call = [S.assistant_start, S.python_start, *b"1/0", S.python_end]
    checkpoint = reciting_checkpoint([[*call, S.output_start, *b"5", S.output_end, S.assistant_end]])
    assert talk("-p", "?", checkpoint=checkpoint).out == "[calculator: 1/0 = error] <|output_start|>5<|output_end|>\n"


def test_sampling_flags(talk):
    def said(*args):
        return talk("-p", "Hi", "--temperature", 50, *args).out

    assert said("--seed", 1) == said("--seed", 1) != said("--seed", 2)
    assert said() != said()
    assert said("--top-k", 1) == said("--top-p", 0.001) == SHOWN + "\n"


def test_a_piped_prompt_is_one_message(talk):
    assert talk(stdin="\ufeffone\r\ntwo é\r\n".encode()).out == SHOWN + "\n"
    assert talk.prompts == [[S.bos, *turn("one\ntwo é")]]


@pytest.mark.parametrize(
    ("args", "stdin", "message"),
    [
        ([], b"\n", "prompt is empty"),
        (["-p", " "], b"", "prompt is empty"),
        ([], b"\xff", "not UTF-8"),
        (["--top-p", 2], b"", "from 0 to 1"),
        (["--temperature", "nan"], b"", "expected a number"),
        (["--from", "nowhere"], b"", "does not exist"),
    ],
)
def test_mistakes(talk, args, stdin, message):
    with pytest.raises(common.UserError, match=message):
        talk(*args, stdin=stdin)


def test_in_a_terminal(folder):
    """Editing, history, commands, a refusal, control characters and Ctrl-C, through a pseudo-terminal."""
    ours, theirs = pty.openpty()
    command = support.command("chat", "--from", folder, "--raw", "--temperature", 0, "--max-tokens", 20_000)
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "dumb"})

    def type_keys(keys, until="\n> "):
        os.write(ours, keys.encode())
        screen = b""
        while until.encode() not in screen:
            assert select.select([ours], [], [], 120)[0], screen
            screen += os.read(ours, 4096)
        return screen.decode()

    try:
        assert "/quit" in type_keys("")
        assert "\nabc\r\n" in type_keys("A\x01X\n")  # Ctrl-A moves to the start, so the line ends in A
        assert "\nabc\r\n" in type_keys("\x10\n")  # Ctrl-P brings that line back
        assert "\n\ufffd[m\r\n" in type_keys("E\n")
        assert "too long" in type_keys("x" * 60 + "\n")
        assert "/quit" in type_keys("/help\n")
        type_keys("X\n", until="YZXYZX")
        process.send_signal(signal.SIGINT)
        assert "stopped" in type_keys("")
        assert "\nbc\r\n" in type_keys("a\n")
        os.write(ours, b"/quit\n")
        assert process.wait(120) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_clear_forgets_the_conversation_and_a_refusal_does_not(talk, monkeypatch):
    lines = ["a", "x" * 60, "", "b", "/clear", "c"]

    def type_line(prompt):
        if not lines:
            raise EOFError
        return lines.pop(0)

    monkeypatch.setattr("builtins.input", type_line)
    monkeypatch.setattr(io, "TextIOWrapper", type("Terminal", (io.TextIOWrapper,), {"isatty": lambda self: True}))
    talk()
    assert talk.prompts == [[S.bos, *turn("a")], [S.bos, *turn("a", REPLY), *turn("b")], [S.bos, *turn("c")]]


def test_a_base_model_says_so_and_continues_the_text(talk, tmp_path):
    for stage, flags, shown, notice in [
        ("pretrain", (), "abc", "base model"),
        ("pretrain", ("--chat",), SHOWN, ""),
        ("import", (), SHOWN, "give --raw"),
        ("sft", (), SHOWN, ""),
    ]:
        common.save_checkpoint(tmp_path, reciting_checkpoint()._replace(run={"stage": stage, "step": 0, "steps": 0}))
        out, notices = talk("--from", tmp_path, "-p", "A", "--temperature", 0, *flags)
        assert out == shown + "\n" and (notice in notices if notice else not notices)


@pytest.mark.parametrize("flag", ["--frequency-penalty 2", "--presence-penalty 2", "--repetition-penalty 100"])
def test_a_penalty_ends_a_loop(talk, flag):
    weak = reciting_checkpoint()
    weak.weights["lm_head"][:] *= 0.1
    flags = ("--raw", "-p", "X", "--temperature", 0, "--max-tokens", 6)
    assert talk(*flags, checkpoint=weak).out == "YZXYZX\n"
    out = talk(*flags, *flag.split(), checkpoint=weak).out
    assert out.startswith("YZ") and "YZXYZX" not in out
