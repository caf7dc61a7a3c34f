"""Talk to a checkpoint.

python chat.py --from runs/demo/rl                        chat in the terminal
python chat.py --from runs/demo/rl -p "What is 6 * 7?"    print one reply
python chat.py --from runs/demo/base -p "We must"         a base model continues a text
python chat.py --from runs/demo/rl --serve                serve a chat page and OpenAI's API
"""

import argparse
import codecs
import contextlib
import os
import random
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import common
from common import Model, Sampling, UserError

# A question, and its answer's tokens with their end token. The turn that is being asked has none yet.
_Turn = tuple[str, list[int]]

# ---- From text to a prompt, and from a reply to text. The server uses these too.


def _room(model: Model, sampling: Sampling) -> int:
    """The longest prompt: the context, less up to a quarter of it for the reply.

    A longer reply runs past the context, and the model then sees only the latest tokens.
    """
    for_reply = min(max(0, sampling.max_tokens - 1), model.config.context // 4)  # the last token is never fed back
    return model.config.context - for_reply


def _check_length(model: Model, sampling: Sampling, prompt: list[int]) -> list[int]:
    if len(prompt) > (room := _room(model, sampling)):
        raise UserError(
            f"the message is too long: it makes a prompt of {len(prompt)} tokens, and a context of "
            f"{model.config.context} has room for {room} and a reply. Shorten it."
        )
    return prompt


def _raw_prompt(model: Model, sampling: Sampling, tokens: list[int]) -> list[int]:
    """The model has never seen a text that did not begin with BOS."""
    bos = [model.tokenizer.special.bos]
    return _check_length(model, sampling, tokens if tokens[:1] == bos else bos + tokens)


def _chat_prompt(model: Model, sampling: Sampling, turns: list[_Turn], system: str = "") -> tuple[list[int], int]:
    """The prompt with as many of the latest turns as fit, and the number of turns dropped."""

    def render(turn: _Turn, system: str = "") -> list[int]:
        """BOS, the system message if there is one, and the turn."""
        question, answer = turn
        preamble = [{"role": "system", "content": system}] if system else []
        return model.tokenizer.prompt([*preamble, {"role": "user", "content": question}]) + answer

    prompt = _check_length(model, sampling, render(turns[-1], system))
    # Try one older turn at a time. Only the oldest that is kept has BOS and the system message.
    later: list[int] = []  # the turns from `first` on, which are known to fit
    for first in range(len(turns) - 1, 0, -1):
        later = render(turns[first])[1:] + later
        longer = render(turns[first - 1], system) + later
        if len(longer) > _room(model, sampling):
            common.log(f"(dropped the oldest {first} of {len(turns)} turns to fit the context)")
            return prompt, first
        prompt = longer
    return prompt, 0


def _bytes(tokenizer: common.Tokenizer, token: int) -> bytes:
    """A token's bytes, or a special token's name. Special tokens have the highest ids, from BOS on."""
    return tokenizer.pieces[token] if token < tokenizer.special.bos else tokenizer.decode([token]).encode()


def _shown(tokenizer: common.Tokenizer, reply: common.Reply, at: int) -> bytes:
    """How a reply's token reads. A call comes out as `[calculator: 6*7 = 42] `."""
    special, token = tokenizer.special, reply.tokens[at]
    marks = dict.fromkeys(special.ends, b"")
    marks |= {special.python_start: b"[calculator: ", special.python_end: b" = "}
    if not reply.sampled[at]:  # a result that the model makes up must not pass for the calculator's
        marks |= {special.output_start: b"", special.output_end: b"] "}
    text = marks.get(token, _bytes(tokenizer, token))
    # After a call that worked, the calculator writes the next token. After one that failed, the model does.
    call_failed = at > 0 and reply.tokens[at - 1] == special.python_end and reply.sampled[at]
    return b"error] " + text if call_failed else text


# ---- The terminal


def _print(text: str) -> None:
    if sys.stdout.isatty():
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)  # a terminal would obey control characters
    print(text, end="", flush=True)


def _answer(model: Model, args: argparse.Namespace, history: list[_Turn], question: str) -> list[_Turn]:
    """Print the reply as it comes, and return the history with this turn in it."""
    tokenizer = model.tokenizer
    seed = random.getrandbits(64) if args.seed is None else args.seed
    sampling = Sampling(args.max_tokens, args.temperature, args.top_k, args.top_p, seed)
    penalties = common.Penalties(args.frequency_penalty, args.presence_penalty, args.repetition_penalty)
    if args.raw:
        prompt, dropped = _raw_prompt(model, sampling, tokenizer.encode(question)), len(history)
    else:
        prompt, dropped = _chat_prompt(model, sampling, [*history, (question, [])])

    utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # a character may span several tokens
    printed = 0
    try:
        # `stream` takes {id: prompt} and mixes the id into the seed. With the length as the id, each turn differs.
        for (reply,) in common.stream(model, {len(prompt): prompt}, sampling, penalties=penalties):
            for at in range(printed, len(reply.tokens)):
                _print(utf8.decode(_shown(tokenizer, reply, at)))
            printed = len(reply.tokens)
    finally:
        _print(utf8.decode(b"", final=True) + "\n")

    # The history keeps the model's own tokens, since its text, encoded again, would lose the calculator calls.
    answer = reply.tokens
    if answer[-1] in tokenizer.special.ends:
        answer.pop()  # it may be BOS, which would start a new document
    else:
        common.log(f"(cut at --max-tokens {args.max_tokens})")
    return [*history[dropped:], (question, [*answer, tokenizer.special.assistant_end])]


def _converse(model: Model, args: argparse.Namespace) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` line editing and history)

    commands = "/clear starts again, /quit or Ctrl-D leaves, and Ctrl-C stops a reply."
    common.log(f"jaxchat, depth {model.config.depth}, context {model.config.context}.\n{commands}")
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
            common.log(" (stopped)")
        except UserError as error:
            common.log(f"error: {error}")


def _piped_prompt() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError:
        raise UserError("standard input is not UTF-8 text; convert it, or use -p") from None


@common.stage
def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_args(argv)
    if args.serve:
        serve = common.load_tool("serve", "--serve, with its page tools/chat.html,")
        serve.check_setup(args)
    checkpoint = common.load_checkpoint(args.parent)
    args.stage = checkpoint.run.get("stage", "import")
    if args.stage == "pretrain" and not (args.raw or args.chat):
        common.log(
            "This is a base model, which has not learned to chat, so it continues your text. --chat tries anyway."
        )
        args.raw = True
    elif args.stage not in ("midtrain", "sft", "rl") and not (args.raw or args.chat):
        common.log(
            "No stage here trained this model, and it is taken for a chat model. If it is a base model, give --raw."
        )
    questions = args.prompt or ([] if args.serve or sys.stdin.isatty() else [_piped_prompt()])
    if not args.raw and not all(question.strip() for question in questions):
        raise UserError("the prompt is empty; give text with -p or on standard input, or chat in a terminal")
    common.start_jax()
    model = common.load_model(checkpoint, args.dtype)
    if args.serve:
        return serve.serve(model, args, serve.Terminal(_raw_prompt, _chat_prompt, _shown, _bytes))
    if not questions:
        return _converse(model, args)
    history: list[_Turn] = []
    for question in questions:
        if len(questions) > 1:
            print(f"> {question}", flush=True)
        history = _answer(model, args, history, question)


def _parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = common.Parser(__doc__)
    parser.flag("--from", Path, None, "a checkpoint, or a stage's folder", dest="parent", metavar="DIR", required=True)
    parser.add_argument("-p", "--prompt", action="append", help="reply and exit; repeat it for several turns")
    parser.switch("--raw", "continue the text, with no chat format; the default for a base model")
    parser.switch("--chat", "use the chat format, even with a base model")
    parser.flag("--temperature", common.at_least(0, float), 0.6, "0 always takes the likeliest token")
    parser.flag("--top-k", common.at_least(0), 50, "sample among this many tokens; 0 for all")
    parser.flag("--top-p", common.at_least(0, float), 1.0, "sample among the likeliest tokens, up to this probability")
    parser.flag("--frequency-penalty", common.at_least(-2, float), 0.0, "against a token, for each use in the reply")
    parser.flag("--presence-penalty", common.at_least(-2, float), 0.0, "against a token that the reply has used")
    parser.flag(
        "--repetition-penalty", common.at_least(0.01, float), 1.0, "above 1, against any token that has occurred"
    )
    parser.flag("--max-tokens", common.at_least(1), 256, "the longest reply")
    parser.flag("--seed", common.at_least(0), None, "makes replies repeatable (default: a new one each time)")
    common.add_device_flags(parser, hosts=False)
    parser.switch("--serve", "serve a chat page and OpenAI's API")
    parser.flag("--host", str, "127.0.0.1", "the address to serve on")
    parser.flag("--port", common.at_least(0), 8000, "the port to serve on; 0 for any free one")
    parser.add_argument(
        "--api-key", default=os.environ.get("JAXCHAT_API_KEY"), help="default: $JAXCHAT_API_KEY, if set"
    )
    args = parser.parse_args(argv)
    if (args.serve and args.prompt) or (args.raw and args.chat):
        parser.error("--serve does not go with -p, nor --raw with --chat")
    if max(args.frequency_penalty, args.presence_penalty) > 2 or args.repetition_penalty > 100:
        parser.error("--frequency-penalty and --presence-penalty are at most 2, and --repetition-penalty 100")
    if args.top_p > 1:
        parser.error("--top-p is a probability, from 0 to 1")
    return args


if __name__ == "__main__":
    common.run_script(main)
