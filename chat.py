"""Talk to a checkpoint.

python chat.py --from runs/demo/rl                        chat in the terminal
python chat.py --from runs/demo/rl -p "What is 6 * 7?"    print one reply
python chat.py --from runs/demo/base -p "We must"         a base model continues a text
python chat.py --from runs/demo/rl --serve                serve a chat page and OpenAI's API; add --help for its flags
"""

import codecs
import contextlib
import functools
import random
import re
import sys
import unicodedata
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jax import Array, nn
from jax.numpy import where
from jax.tree_util import Partial

import common
from common import Model, Sampling, Tokenizer, Tokens, UserError, at_least, log

# ---- From text to a prompt. tools/serve.py shares what has no underscore.

# Each is a question, and its answer's tokens with their end token. The turn that is being asked has none yet.
Turns = list[tuple[str, Tokens]]


class Prompt(NamedTuple):
    tokens: Tokens
    dropped: int = 0  # old turns that did not fit
    owes_space: bool = False  # its last space is left for the reply to write
    echoed: int = 0  # how many of its last tokens the server says back


# Some keyboards type a letter and its accent apart, where the text that models learn from has one character.
composed = functools.partial(unicodedata.normalize, "NFC")


def prompt_room(model: Model, max_tokens: int) -> int:
    """The longest prompt: the context, less up to a quarter of it for the reply, whose last token is never fed back.

    A longer reply runs past the context, and the model then sees only the latest tokens.
    """
    context = model.config.context
    return context - min(max(0, max_tokens - 1), context // 4)


def raw_prompt(tokenizer: Tokenizer, text: str) -> Prompt:
    """A word's token begins with its space, so a model that is given that space alone expects anything but a word.

    A last space is therefore left off, and the reply is made to begin with it. This is called token healing.
    """
    tokens = tokenizer.encode(composed(text).removesuffix(" "))
    return Prompt([tokenizer.special.bos, *tokens], owes_space=text.endswith(" "))


def chat_prompt(model: Model, turns: Turns, max_tokens: int, system: str = "") -> Prompt:
    """As many of the latest turns as fit, and at least one. The system's message goes with the oldest of them."""
    ask, chat = model.tokenizer.ask, model.tokenizer.chat
    tokens: Tokens = []
    later: Tokens = []
    for dropped, (question, answer) in reversed(list(enumerate(turns, 1))):
        question, later = composed(question), chat["reply"] + answer + later
        longer = chat["start"] + ask(question, composed(system)) + later
        if tokens and len(longer) > prompt_room(model, max_tokens):
            log(f"(dropped the oldest {dropped} of {len(turns)} turns to fit the context)")
            return Prompt(tokens, dropped)
        tokens = longer
        later = ask(question, is_first=False) + later
    return Prompt(tokens)


# ---- Steering a reply, and reading it


class Penalties(NamedTuple):
    """Cures for a model that loops."""

    frequency: float = 0.0  # taken from a token's logit for each time that the reply has used it
    presence: float = 0.0  # taken once, if the reply has used it
    repetition: float = 1.0  # scales the logits of the prompt's and the reply's tokens downwards


class Row(common.Continuation):
    """A reply in the making. The prompt's length is mixed into the seed, so that each turn differs."""

    def __init__(self, model: Model, prompt: Prompt, sampling: Sampling, penalties: Penalties, sample: int = 0):
        tokens, _, self.owes_space, _ = prompt
        if len(tokens) > (room := prompt_room(model, sampling.max_tokens)):
            raise UserError(
                f"the message is too long: it makes a prompt of {len(tokens)} tokens, and the context has room for "
                f"{room} and a reply. Shorten it."
            )
        super().__init__(tokens, sampling, len(tokens), sample)
        self.tokenizer = model.tokenizer
        self.penalties = penalties
        self.is_steered = self.owes_space or penalties != Penalties()

    def shown(self, at: int) -> bytes:
        """How a reply's token reads. A call comes out as `[calculator: 6*7 = 42] `."""
        special = self.tokenizer.special
        tokens, sampled = self.reply
        marks = {special.python_start: b"[calculator: ", special.python_end: b" = "} | dict.fromkeys(special.ends, b"")
        if not sampled[at]:  # a result that the model makes up must not pass for the calculator's
            marks |= {special.output_start: b"", special.output_end: b"] "}
        text = marks.get(tokens[at], self.tokenizer.encoding.decode_bytes([tokens[at]]))
        if at == 0:
            return text[1:] if self.owes_space else text
        # After a call that worked, the calculator writes the next token. After one that failed, the model does.
        return b"error] " + text if tokens[at - 1] == special.python_end and sampled[at] else text

    def history(self) -> tuple:
        """Its part of what `_steer` takes."""
        barred = []
        if self.owes_space and not self.reply.tokens:
            barred = [token for token, piece in enumerate(self.tokenizer.pieces) if piece[:1] != b" "]
            barred += self.tokenizer.names
        groups = self.prompt, self.reply.tokens, barred
        return self.penalties, [np.bincount(tokens, minlength=self.tokenizer.vocab_size) for tokens in groups]


def _steer(penalties: Array, counts: Array, scores: Array, written: Array) -> Array:
    """Change logits (B, V) by the rows' counts of tokens (B, 3, V), and what they have `written` since (B, N)."""
    frequency, presence, repetition = penalties.T[:, :, None]
    in_prompt, in_reply, barred = counts.swapaxes(0, 1)
    in_reply += nn.one_hot(written, scores.shape[1]).sum(1)
    lowered = where(scores > 0, scores / repetition, scores * repetition)
    scores = where(in_prompt + in_reply, lowered, scores) - frequency * in_reply - presence * (in_reply > 0)
    return where(barred * (written[:, :1] < 0), -np.inf, scores)  # only the first token is held to a space


def steering(devices: common.Devices, rows: list) -> Partial:
    """What `common.advance` takes as `adjust`, for the next burst of these rows, where None is a free slot."""
    stand_in = next(filter(None, rows))
    histories = [(row or stand_in).history() for row in rows]
    arrays = [np.array(part, np.float32) for part in zip(*histories, strict=True)]
    return Partial(_steer, *common.split_rows(devices, *arrays))


# ---- The terminal


def _write(model: Model, row: Row) -> Iterator[bytes]:
    """Generate a reply, and yield its tokens as they read."""
    config, _, devices, _ = model
    cache = common.fill_cache(model, [row.prompt], devices.count)
    capacity = devices.bucket(max(cache.tokens.shape[1], len(row.prompt) + row.sampling.max_tokens))
    cache = common.widen(config, devices, {}, cache, capacity=capacity)
    rows = [row] + [None] * (devices.count - 1)
    while not row.done:
        known = len(row.reply.tokens)
        adjust = steering(devices, rows) if row.is_steered else None
        cache = common.advance(model, cache, rows, 4, adjust)
        yield from map(row.shown, range(known, len(row.reply.tokens)))


def _answer(model: Model, args: Namespace, history: Turns, question: str) -> None:
    """Print the reply as it comes, and add this turn to the history."""
    if args.raw:
        prompt = raw_prompt(model.tokenizer, question)
    else:
        prompt = chat_prompt(model, [*history, (question, [])], args.max_tokens, args.system)
    row = Row(model, prompt, *settings(args))
    try:
        for text in codecs.iterdecode(_write(model, row), "utf-8", "replace"):  # a character may span several tokens
            if sys.stdout.isatty():  # a terminal would obey control characters
                text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)
            print(text, end="", flush=True)
    finally:
        print(flush=True)

    # The history keeps the model's own tokens, since its text, encoded again, would lose the calculator calls.
    *answer, last = row.reply.tokens  # the last may be BOS, which would start a new document
    special = model.tokenizer.special
    if last not in special.ends:  # the model would imitate half a reply
        log(f"(cut at --max-tokens {args.max_tokens}, so this turn is forgotten)")
    elif not answer:
        log("(the reply is empty, so this turn is forgotten)")
    else:
        history[:] = *history[prompt.dropped :], (question, [*answer, special.assistant_end])


def _rehearse(model: Model, args: Namespace, history: Turns) -> None:
    """Write a few tokens after a prompt about as long as the next, so that its programs are compiled."""
    length = sum(len(question) // 3 + len(answer) for question, answer in history if not args.raw)
    length += len(model.tokenizer.ask("A question of a few words?", args.system))
    prompt = Prompt([0] * min(length, prompt_room(model, args.max_tokens)))
    next(_write(model, Row(model, prompt, *settings(args))))


def _converse(model: Model, args: Namespace) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` line editing and history)

    log("/clear starts again, /quit or Ctrl-D leaves, and Ctrl-C stops a reply.")
    history: Turns = []
    while True:
        try:
            rehearsed = common.in_background(_rehearse, model, args, history[:])  # while the user types
            print()
            question = input("> ").strip()
            if question == "/quit":
                return
            if question == "/clear":
                history = []
                log("(cleared)")
            elif question:
                rehearsed()
                _answer(model, args, history, question)
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            log(" (stopped)")
        except UserError as error:
            log(f"error: {error}")


@common.stage
def main(argv: Sequence[str]) -> None:
    common.hand_over(argv, "--serve", "serve")
    parser = make_parser()
    parser.add_argument("-p", "--prompt", action="append", help="reply and exit; repeat it for several turns")
    parser.add_argument("--system", default="", help="a system message, which stays when old turns are dropped")
    args = parser.parse_args(argv)
    model = load(args)
    if args.raw and args.system:
        parser.error("a text that is only continued has no system message; add --chat, or leave out --system")
    if not args.prompt and sys.stdin.isatty():
        return _converse(model, args)
    try:
        questions = args.prompt or [sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")]
    except UnicodeDecodeError:
        raise UserError("standard input is not UTF-8 text; convert it, or use -p") from None
    if not args.raw and not all(map(str.strip, questions)):
        raise UserError("the prompt is empty; give text with -p or on standard input, or chat in a terminal")
    history: Turns = []
    for question in questions:
        if len(questions) > 1:
            print(f"> {question}", flush=True)
        _answer(model, args, history, question)


# ---- Flags

RANGES = {"top_p": (0, 1), "frequency_penalty": (-2, 2), "presence_penalty": (-2, 2), "repetition_penalty": (0.01, 100)}


def settings(args: Namespace) -> tuple[Sampling, Penalties]:
    seed = random.getrandbits(64) if args.seed is None else args.seed
    sampling = Sampling(args.max_tokens, args.temperature, args.top_k, args.top_p, seed)
    return sampling, Penalties(args.frequency_penalty, args.presence_penalty, args.repetition_penalty)


def load(args: Namespace) -> Model:
    """Check the flags and load --from, whose stage decides on --raw if the user did not."""
    for name, (least, most) in RANGES.items():
        if not least <= getattr(args, name) <= most:
            raise UserError(f"--{name.replace('_', '-')} takes a number from {least} to {most}")
    checkpoint = common.load_checkpoint(args.parent)
    args.stage = checkpoint.like
    if args.raw is None and args.stage == "pretrain":
        log("This is a base model, which has not learned to chat, so it continues your text. --chat tries anyway.")
        args.raw = True
    elif args.raw is None and args.stage not in ("midtrain", "sft", "rl"):
        log("No stage here trained this model, and it is taken for a chat model. If it is a base model, give --raw.")
    common.start_jax()
    return common.load_model(checkpoint, args.dtype, args.other_code)


def make_parser() -> common.Parser:
    """The flags of both the terminal and the server."""
    parser = common.Parser(__doc__)
    flag = parser.flag
    flag("--from", Path, None, "a checkpoint, or a stage's folder", dest="parent", metavar="DIR", required=True)
    parser.switch("--raw", "continue the text, with no chat format; the default for a base model", default=None)
    parser.add_argument("--chat", action="store_false", dest="raw", help="use the chat format, even with a base model")
    flag("--temperature", at_least(0, float), 0.6, "0 always takes the likeliest token")
    flag("--top-k", at_least(0), 50, "sample among this many tokens; 0 for all")
    flag("--top-p", float, 1.0, "sample among the likeliest tokens, up to this probability")
    flag("--frequency-penalty", float, 0.0, "against a token, for each use in the reply")
    flag("--presence-penalty", float, 0.0, "against a token that the reply has used")
    flag("--repetition-penalty", float, 1.0, "above 1, against any token that has occurred")
    flag("--max-tokens", at_least(1), 256, "the longest reply")
    flag("--seed", at_least(0), None, "makes replies repeatable (default: a new one each time)")
    common.add_device_flags(parser, hosts=False)
    return parser


if __name__ == "__main__":
    common.run_script(main)
