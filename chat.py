"""Talk to a checkpoint.

python chat.py --from runs/demo/rl                        chat in the terminal
python chat.py --from runs/demo/rl -p "What is 6 * 7?"    print one reply
python chat.py --from runs/demo/base --raw -p "We must"   continue a text
"""

import argparse
import codecs
import contextlib
import random
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import common
from common import Model, Sampling, UserError

# ======================================================================================================================
# Prompts and replies
# ======================================================================================================================


class _Turn(NamedTuple):
    question: str
    answer: Sequence[int] = ()  # with its end token; empty in the turn that is being asked


class _Piece(NamedTuple):
    """One token of a reply, and the text that can be shown now that it has come."""

    token: int
    text: str
    finish: str | None  # on the last piece, "stop" or "length"


def _room(model: Model, sampling: Sampling) -> int:
    """The longest prompt. A long reply may still pass the context, and attention's window then slides along."""
    return model.config.context - min(sampling.max_tokens, model.config.context // 4)


def _check_length(model: Model, sampling: Sampling, prompt: list[int]) -> list[int]:
    if len(prompt) > (room := _room(model, sampling)):
        raise UserError(
            f"the message is too long: it makes a prompt of {len(prompt)} tokens, and a context of "
            f"{model.config.context} has room for {room} and a reply. Shorten it."
        )
    return prompt


def _raw_prompt(model: Model, sampling: Sampling, text: str) -> list[int]:
    return _check_length(model, sampling, [model.tokenizer.special.bos, *model.tokenizer.encode(text)])


def _chat_prompt(model: Model, sampling: Sampling, turns: list[_Turn], system: str = "") -> tuple[list[int], int]:
    """The prompt with as many of the latest turns as fit, and the number of turns dropped."""

    def render(turn: _Turn, system: str = "") -> list[int]:
        preamble = [{"role": "system", "content": system}] if system else []
        return [*model.tokenizer.prompt([*preamble, {"role": "user", "content": turn.question}]), *turn.answer]

    prompt = _check_length(model, sampling, render(turns[-1], system))
    later: list[int] = []
    for first in range(len(turns) - 1, 0, -1):
        later = render(turns[first])[1:] + later  # only the first turn has BOS and the system message
        longer = render(turns[first - 1], system) + later
        if len(longer) > _room(model, sampling):
            common.log(f"(dropped the oldest {first} of {len(turns)} turns to fit the context)")
            return prompt, first
        prompt = longer
    return prompt, 0


def _shown(tokenizer: common.Tokenizer, reply: common.Reply, at: int) -> bytes:
    """How a reply's token reads. A call comes out as `[calculator: 6*7 = 42] `."""
    special, token = tokenizer.special, reply.tokens[at]
    marks = {special.bos: b"", special.assistant_end: b""}
    marks |= {special.python_start: b"[calculator: ", special.python_end: b" = "}
    if not reply.sampled[at]:  # a result that the model makes up must not pass for the calculator's
        marks |= {special.output_start: b"", special.output_end: b"] "}
    text = tokenizer.pieces[token] if token < special.bos else marks.get(token, tokenizer.decode([token]).encode())
    call_failed = at > 0 and reply.tokens[at - 1] == special.python_end and reply.sampled[at]
    return b"error] " + text if call_failed else text


def _reply(
    model: Model, prompt: list[int], sampling: Sampling, stops: Sequence[str] = (), reserve: int = 0
) -> Iterator[_Piece]:
    """Stream a reply. The cache is sized for at least `reserve` new tokens, so lower limits share one program."""
    ends = model.tokenizer.special.bos, model.tokenizer.special.assistant_end
    decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a character may span several tokens
    reserved = sampling._replace(max_tokens=max(sampling.max_tokens, reserve))
    held, count = "", 0
    for (reply,) in common.stream(model, {len(prompt): prompt}, reserved):  # the key gives each turn its own noise
        for token in reply.tokens[count:]:
            finish = "stop" if token in ends else "length" if count + 1 == sampling.max_tokens else None
            held += decoder.decode(_shown(model.tokenizer, reply, count), final=bool(finish))
            if found := [held.index(stop) for stop in stops if stop in held]:
                held, finish = held[: min(found)], "stop"
            if finish:
                yield _Piece(token, held, finish)
                return
            # Hold back an ending that may yet become a stop string.
            doubtful = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in stops))
            safe = next(doubtful, len(held))
            yield _Piece(token, held[:safe], None)
            held, count = held[safe:], count + 1


def _seed(given: int | None) -> int:
    return random.getrandbits(64) if given is None else given % 2**64


# ======================================================================================================================
# The terminal
# ======================================================================================================================


def _answer(model: Model, args: argparse.Namespace, history: list[_Turn], question: str) -> list[_Turn]:
    """Print the reply as it comes, and return the history with this turn in it."""
    sampling = Sampling(args.max_tokens, args.temperature, args.top_k, args.top_p, _seed(args.seed))
    if args.raw:
        prompt, dropped = _raw_prompt(model, sampling, question), len(history)
    else:
        prompt, dropped = _chat_prompt(model, sampling, [*history, _Turn(question)])
    tokens = []
    try:
        for piece in _reply(model, prompt, sampling):
            tokens.append(piece.token)
            harmless = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", piece.text)  # a terminal would obey these
            print(harmless if sys.stdout.isatty() else piece.text, end="", flush=True)
    finally:
        print(flush=True)
    if piece.finish == "length":
        common.log(f"(cut at --max-tokens {args.max_tokens})")
    else:
        tokens.pop()  # the end token, which may be BOS
    # The model's own tokens are kept, since its text, encoded again, would lose the calculator calls.
    return [*history[dropped:], _Turn(question, [*tokens, model.tokenizer.special.assistant_end])]


def _converse(model: Model, args: argparse.Namespace) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` line editing and history)

    commands = "/clear starts again, /quit or Ctrl-D leaves, and Ctrl-C stops a reply."
    common.log(f"jaxchat, depth {model.config.depth}, context {model.config.context}. {commands}")
    history: list[_Turn] = []
    while True:
        try:
            print()
            question = input("> ").strip()
            if question in ("/quit", "/exit"):
                return
            if question == "/clear":
                history = []
                common.log("(cleared)")
            elif re.fullmatch(r"/\w+", question):
                common.log(commands)
            elif question:
                history = _answer(model, args, history, question)
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            common.log(" (stopped, and left out of the conversation)")
        except UserError as error:
            common.log(f"error: {error}")


def _piped_prompt() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError:
        raise UserError("standard input is not UTF-8 text; convert it, or use -p") from None


def _parse_args() -> argparse.Namespace:
    parser = common.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.flag("--from", Path, None, "a checkpoint, or a stage's folder", dest="parent", metavar="DIR", required=True)
    parser.add_argument("-p", "--prompt", action="append", help="reply and exit; repeat it for several turns")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no chat format")
    parser.flag("--temperature", common.at_least(0, float), 0.6, "0 always takes the likeliest token")
    parser.flag("--top-k", common.at_least(0), 50, "sample among this many tokens; 0 for all")
    parser.flag("--top-p", common.at_least(0, float), 1.0, "sample among the likeliest tokens that add up to this")
    parser.flag("--max-tokens", common.at_least(1), 256, "the longest reply")
    parser.flag("--seed", common.at_least(0), None, "makes replies repeatable (default: a new one each time)")
    parser.flag("--dtype", str, None, "default: bfloat16 where the device has it", choices=["bfloat16", "float32"])
    args = parser.parse_args()
    if args.top_p > 1:
        parser.error("--top-p is a probability, from 0 to 1")
    return args


def main() -> None:
    args = _parse_args()
    checkpoint = common.load_checkpoint(args.parent)
    questions = args.prompt or ([] if sys.stdin.isatty() else [_piped_prompt()])
    if not args.raw and not all(question.strip() for question in questions):
        raise UserError("the prompt is empty; give text with -p or on standard input, or chat in a terminal")
    common.start_jax()
    model = common.load_model(checkpoint, args.dtype)
    if not questions:
        return _converse(model, args)
    history: list[_Turn] = []
    for question in questions:
        if len(questions) > 1:
            print(f"> {question}", flush=True)
        history = _answer(model, args, history, question)


if __name__ == "__main__":
    common.run_script(main)
