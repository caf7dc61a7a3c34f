"""The terminal side of chat.py, on real models whose weights are set so that they recite a known reply."""

import io
import os
import pty
import select
import signal
import subprocess
import sys

import jax
import pytest
import support
from serving_support import REPLY, SHOWN, S, reciting_checkpoint, turn, wordy_checkpoint

import chat
import common


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "model"
    common.save_checkpoint(folder, reciting_checkpoint())
    return folder


@pytest.fixture
def talk(folder, monkeypatch, capsys):
    """Run chat.py's main in this process, on one device. `talk.prompts` lists what the model was given."""
    write = chat._write

    def talk(*args, stdin=b"", checkpoint=None):
        monkeypatch.setattr(common, "load_model", lambda loaded, *_: support.make_model(checkpoint or loaded))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        chat.main(["--from", folder, "--max-tokens", 24, *args])
        return capsys.readouterr()

    talk.prompts = []
    monkeypatch.setattr(chat, "_write", lambda model, row: talk.prompts.append(row.prompt) or write(model, row))
    monkeypatch.setattr(common, "start_jax", lambda: None)
    return talk


def test_one_prompt_prints_the_reply_alone(talk):
    assert talk("-p", "Hi", "--chat") == (SHOWN + "\n", "")
    assert talk.prompts == [[S.bos, *turn("Hi")]]


def test_several_prompts_are_one_conversation_in_the_models_own_tokens(talk):
    assert talk("-p", "Hi", "-p", "More").out == f"> Hi\n{SHOWN}\n> More\n{SHOWN}\n"
    assert talk.prompts[1] == [S.bos, *turn("Hi", REPLY), *turn("More")]


def test_a_cut_reply_is_reported_and_forgotten(talk):
    out, err = talk("-p", "a", "-p", "b", "--max-tokens", 10)
    assert out.splitlines()[1] == "[calculator: 6*7 = 42] o"
    assert "cut at --max-tokens 10" in err
    assert talk.prompts[1] == [S.bos, *turn("b")]


def test_an_empty_reply_is_reported_and_forgotten(talk):
    silent = reciting_checkpoint([[S.assistant_start, S.assistant_end]])
    assert "the reply is empty" in talk("-p", "a", "-p", "b", checkpoint=silent).err
    assert talk.prompts[1] == [S.bos, *turn("b")]


def test_a_system_message_goes_with_the_oldest_turn_that_fits(talk):
    talk("--system", "Rules", *["-p", "Hi"] * 4)
    assert talk.prompts[1] == [S.bos, *turn("Rules\n\nHi", REPLY), *turn("Hi")] == talk.prompts[3]
    with pytest.raises(common.UserError, match="no system message"):
        talk("--system", "Rules", "--raw", "-p", "Hi")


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
def test_what_is_printed_equals_the_whole_decode_wherever_a_character_is_cut(talk, limit):
    out, notices = talk("--raw", "--temperature", 0, "--max-tokens", limit, "-p", "o")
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
        (["--top-p", 2], b"", "--top-p takes a number from 0 to 1"),
        (["--presence-penalty", "nan"], b"", "from -2 to 2"),
        (["--temperature", "nan"], b"", "expected a number"),
        (["--from", "nowhere"], b"", "nowhere holds no checkpoint"),
    ],
)
def test_mistakes(talk, args, stdin, message):
    with pytest.raises(common.UserError, match=message):
        talk(*args, stdin=stdin)


def test_a_replys_programs_are_compiled_while_the_user_types(caplog):
    model = support.make_model(support.random_checkpoint(depth=1, context=200))
    args = chat.make_parser().parse_args(["--from", "nowhere", "--max-tokens", "8"])
    args.system, history = "", []
    for question in ("Hello", "x" * 20, "And then?"):
        chat._rehearse(model, args, history)
        with jax.log_compiles():
            chat._answer(model, args, history[:], question)
        history.append((question, [*b"A reply", S.assistant_end]))
    assert "Finished XLA compilation" not in caplog.text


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
    monkeypatch.setattr(chat, "_rehearse", lambda *_: None)
    talk()
    assert talk.prompts == [[S.bos, *turn("a")], [S.bos, *turn("a", REPLY), *turn("b")], [S.bos, *turn("c")]]


def test_a_base_model_says_so_and_continues_the_text(talk, tmp_path):
    for stage, flags, shown, notice in [
        ("pretrain", (), "abc", "base model"),
        ("pretrain", ("--chat",), SHOWN, ""),
        ("import", ("--chat", "--raw"), "abc", ""),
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


@pytest.mark.parametrize("mode", ["--raw", "--chat"])
def test_decomposed_accents_are_read_as_composed(talk, mode):
    talk(mode, "-p", "cafe\u0301")
    talk(mode, stdin="cafe\u0301".encode())
    talk(mode, "-p", "caf\xe9")
    assert talk.prompts[0] == talk.prompts[1] == talk.prompts[2]


@pytest.mark.parametrize(("prompt", "shown"), [("A", " by"), ("A ", "by"), ("C", ","), ("C ", "by")])
def test_a_last_space_is_continued_with_a_word_and_not_shown_twice(talk, prompt, shown):
    assert talk("--raw", "--temperature", 0, "-p", prompt, checkpoint=wordy_checkpoint()).out == shown + "\n"


def test_a_seed_gives_the_tokens_of_generate_on_any_number_of_devices():
    checkpoint, sampling = support.random_checkpoint(depth=1), common.Sampling(24, 1, 50, seed=3)
    # `generate` mixes a prompt's place into the seed, where chat mixes in its length.
    (expected,) = common.generate(support.make_model(checkpoint), [[S.bos, 1, 2]] * 4, sampling)[3]
    for devices, penalties in [(1, chat.Penalties()), (2, chat.Penalties(presence=1e-9))]:
        model = support.make_model(checkpoint, devices)
        row = chat.Row(model, chat.Prompt([S.bos, 1, 2]), sampling, penalties)
        assert len(list(chat._write(model, row))) > 4 and row.reply == expected


def test_other_code_reaches_the_check_of_the_model(folder, monkeypatch):
    given = []
    monkeypatch.setattr(common, "start_jax", lambda: None)
    monkeypatch.setattr(common, "load_model", lambda checkpoint, dtype, other_code: given.append(other_code))
    for flags in ([], ["--other-code"]):
        chat.load(chat.make_parser().parse_args(["--from", str(folder), *flags]))
    assert given == [False, True]
