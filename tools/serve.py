"""Serve a model through OpenAI's API and a chat page, chat.html. `python chat.py --serve` loads this file."""

import argparse
import codecs
import contextlib
import functools
import hmac
import itertools
import json
import queue
import random
import re
import select
import signal
import socket
import string
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

import common
from common import Model, Sampling, UserError

_PAGE = Path(__file__).with_name("chat.html")


class Terminal(NamedTuple):
    """chat.py's rules for prompts and replies, which the server shares. Importing them would make a cycle."""

    raw_prompt: Callable
    chat_prompt: Callable
    shown: Callable
    token_bytes: Callable


# ---- Reading requests

_MAX_BODY = 2**20  # bytes
_MAX_REQUESTS = 32  # running or waiting; also the most replies that run together
_MAX_CHOICES = 128  # replies to one request
_MAX_REPLY = 1024  # tokens, unless --max-tokens is higher
_MAX_TOP = 20  # alternatives to a token, with logprobs
_PATIENCE = 30  # seconds for which a client may send or read nothing

_HONOURED = """model stream stream_options stop seed temperature top_k top_p max_tokens max_completion_tokens n logprobs
frequency_penalty presence_penalty repetition_penalty"""
# Options that would change the reply, and that we lack, with the values at which they change nothing.
_LACKING: dict[str, list[Any]] = {
    **dict.fromkeys(
        "min_p top_a echo ignore_eos min_tokens use_beam_search mirostat no_repeat_ngram_size".split(), [0]
    ),
    **dict.fromkeys("best_of typical_p repeat_penalty length_penalty".split(), [1]),
    **dict.fromkeys("tool_choice function_call".split(), ["auto", "none"]),
    **dict.fromkeys("logit_bias suffix stop_token_ids bad_words allowed_token_ids audio".split(), ["", [], {}]),
    **dict.fromkeys("grammar json_schema structured_outputs web_search_options".split(), [""]),
    **dict.fromkeys("guided_json guided_regex guided_choice guided_grammar".split(), []),
    **dict.fromkeys("max_new_tokens n_predict stop_sequences truncate_prompt_tokens".split(), []),
    **dict.fromkeys("include_stop_str_in_output dry_multiplier".split(), [0]),
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
}


class _Prompt(NamedTuple):
    tokens: list[int]
    echoed: int = 0  # how many of the last of them go before the reply


class _Request(NamedTuple):
    is_chat: bool
    prompts: list[_Prompt]
    samples: int  # replies to each
    dropped: int  # turns
    sampling: Sampling
    penalties: common.Penalties
    stops: list[str]
    has_logprobs: bool
    top: int  # alternatives to each token
    stream: bool
    stream_usage: bool


def _field(record: Any, name: str, kind: Any, default: Any = None, between: tuple[float, float] | None = None) -> Any:
    """A checked field of a JSON object, where null is the same as absent. With no default it is required."""
    value = record.get(name) if isinstance(record, dict) else None
    if value is None and default is not None:
        return default
    if not isinstance(value, kind) or (between and (isinstance(value, bool) or not between[0] <= value <= between[1])):
        limits = f", from {between[0]} to {between[1]}" if between else ""
        raise UserError(f"'{name}' must be given as {getattr(kind, '__name__', kind)}{limits}")
    return value


def _read_messages(tokenizer: common.Tokenizer, messages: list[Any]) -> tuple[list[Any], str]:
    """The turns and the system message. The model knows only strict turns, so one side's running messages are joined.

    A greeting by the assistant answers an empty question, and a later system message counts as the user's. A last
    message from the assistant is left open, for the model to continue.
    """
    system: list[str] = []
    sides: list[list[str]] = [[]]  # the user's and the assistant's, in turn
    for index, message in enumerate(messages):
        role = _field(message, "role", str)
        has_call = message.get("tool_calls") or message.get("function_call")
        if role not in ("system", "developer", "user", "assistant") or has_call:
            raise UserError(f"messages[{index}] is a tool's call or result, or has an unknown role; leave it out")
        content = _field(message, "content", str | list)
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if any(_field(part, "type", str) != "text" for part in parts):
            raise UserError(f"messages[{index}] holds something other than text, which is not supported")
        was_assistant = len(sides) % 2 == 0
        if (role == "assistant") != was_assistant:
            sides.append([])
        is_system = role in ("system", "developer") and sides == [[]]
        (system if is_system else sides[-1]).append("".join(_field(part, "text", str) for part in parts))
    if not sides[-1]:
        raise UserError("'messages' must hold a message from the user")
    texts = ["\n\n".join(side) for side in sides]
    answers = [_answer_tokens(tokenizer, text) for text in texts[1::2]]
    if len(sides) % 2:
        answers.append([])
    else:
        answers[-1] = _open_answer_tokens(tokenizer, texts[-1])
    return list(zip(texts[::2], answers, strict=True)), "\n\n".join(system)


def _answer_tokens(tokenizer: common.Tokenizer, text: str) -> list[int]:
    """Undo chat.py's `_shown`, so that the model sees its earlier calls as calls."""
    spans = re.split(r"\[calculator: ([^\[\]]{0,500}) = ([^\[\] ]+)\] ?", text)
    parts = zip(itertools.cycle(["text", "python", "python_output"]), spans)
    content = [{"type": kind, "text": span} for kind, span in parts if (kind, span) != ("python_output", "error")]
    return tokenizer.render([{"role": "assistant", "content": content}]).tokens[2:].tolist()


def _open_answer_tokens(tokenizer: common.Tokenizer, text: str) -> list[int]:
    """A reply that is to be continued has no end token, and may have been cut within a call."""
    call = re.search(r"\[calculator: ([^\[\]]*)$", text)
    if not call:
        return _answer_tokens(tokenizer, text)[:-1]
    if "=" in call[1]:  # the model would make up the rest of the result
        raise UserError("the last message ends within the calculator's result; cut it before the =")
    before = _answer_tokens(tokenizer, text[: call.start()])[:-1]
    return [*before, tokenizer.special.python_start, *tokenizer.encode(call[1])]


def _read_prompts(server: "_Server", sampling: Sampling, body: Any) -> list[_Prompt]:
    """A prompt is a string or token ids, and a request has one prompt or a list of them."""
    model, source = server.model, _field(body, "prompt", str | list)
    size = model.tokenizer.vocab_size
    is_several = isinstance(source, list) and source and isinstance(source[0], str | list)
    prompts = []
    for prompt in source[: _MAX_CHOICES + 1] if is_several else [source]:
        if isinstance(prompt, str):
            prompt = model.tokenizer.encode(prompt)
        elif not (prompt and isinstance(prompt, list) and all(type(at) is int and 0 <= at < size for at in prompt)):
            raise UserError(f"a prompt must be a string, or a list of token ids from 0 to {size - 1}")
        echoed = len(prompt) if _field(body, "echo", bool, False) else 0
        prompts.append(_Prompt(server.terminal.raw_prompt(model, sampling, prompt), echoed))
    return prompts


def _longest_reply(args: argparse.Namespace) -> int:
    return max(args.max_tokens, _MAX_REPLY)


def _read_penalties(args: argparse.Namespace, body: Any) -> common.Penalties:
    return common.Penalties(
        _field(body, "frequency_penalty", float | int, args.frequency_penalty, (-2, 2)),
        _field(body, "presence_penalty", float | int, args.presence_penalty, (-2, 2)),
        _field(body, "repetition_penalty", float | int, args.repetition_penalty, (0.01, 100)),
    )


@functools.lru_cache(1000)
def _note_ignored(name: str) -> None:
    common.log(f"note: the option {name!a} is ignored")


def _read_sampling(args: argparse.Namespace, body: Any, shortest: int) -> Sampling:
    limit = _field(body, "max_tokens", int, args.max_tokens, (shortest, 2**31))
    limit = _field(body, "max_completion_tokens", int, limit, (shortest, 2**31))
    return Sampling(
        min(limit, _longest_reply(args)),
        _field(body, "temperature", float | int, args.temperature, (0, 2)),
        max(0, _field(body, "top_k", int, args.top_k, (-1, 2**31))),  # vLLM's clients send -1 for all
        _field(body, "top_p", float | int, args.top_p, (0, 1)),
        _field(body, "seed", int, random.getrandbits(64) if args.seed is None else args.seed, (-(2**63), 2**64))
        % 2**64,
    )


def _read_request(server: "_Server", body: Any, is_chat: bool) -> _Request:
    sampling = _read_sampling(server.args, body, shortest=1 if is_chat else 0)  # a completion may only score its prompt
    if is_chat:
        messages = _read_messages(server.model.tokenizer, _field(body, "messages", list))
        tokens, dropped = server.terminal.chat_prompt(server.model, sampling, *messages)
        prompts, top = [_Prompt(tokens)], _field(body, "top_logprobs", int, 0, (0, _MAX_TOP))
        has_logprobs = _field(body, "logprobs", bool, False) or top > 0
    else:
        prompts, dropped = _read_prompts(server, sampling, body), 0
        has_logprobs = body.get("logprobs") is not None and body["logprobs"] is not False  # but 0 asks for them
        top = _field(body, "logprobs", int, between=(0, _MAX_TOP)) if has_logprobs else 0
    known = f"{'messages top_logprobs' if is_chat else 'prompt echo'} {_HONOURED}".split()
    for name in sorted(body.keys() - known):
        if name not in _LACKING:
            _note_ignored(name[:60])
        elif body[name] not in (None, *_LACKING[name]):
            raise UserError(f"'{name}' is not supported with this value; leave it out")
    penalties = _read_penalties(server.args, body)
    stop = _field(body, "stop", str | list, []) or []  # some clients send "" for none
    stops = [stop] if isinstance(stop, str) else stop
    if len(stops) > 16 or not all(isinstance(stop, str) and stop for stop in stops):
        raise UserError("'stop' takes up to 16 strings, none of them empty")
    samples = _field(body, "n", int, 1, (1, _MAX_CHOICES))
    if samples * len(prompts) > _MAX_CHOICES:
        raise UserError(f"a request may ask for {_MAX_CHOICES} replies, counting 'n' for each prompt; split it")
    stream = _field(body, "stream", bool, False)
    stream_usage = _field(_field(body, "stream_options", dict, {}), "include_usage", bool, False)
    return _Request(
        is_chat, prompts, samples, dropped, sampling, penalties, stops, has_logprobs, top, stream, stream_usage
    )


# ---- Running the model


class _Piece(NamedTuple):
    """The text that can be shown now that another token of a reply has come."""

    text: str
    finish: str | None  # on the last piece, "stop" or "length"


class _Choice:
    """One of a request's replies. The model's thread tells the request's thread of it through `news`."""

    def __init__(self, server: "_Server", request: _Request, index: int, news: queue.SimpleQueue) -> None:
        place, sample = divmod(index, request.samples)
        tokens, self.echoed = prompt = request.prompts[place]
        sample += request.samples * request.prompts[:place].count(prompt)  # a repeated prompt gets new replies
        self.model, self.terminal = server.model, server.terminal
        self.request, self.index, self.news = request, index, news
        self.row = common.Continuation(tokens, request.sampling, len(tokens), sample, penalties=request.penalties)
        self.count = 0  # of the reply's tokens that have been turned into text
        self.held = ""  # an ending that may yet become a stop string
        self.utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # a character may span several tokens
        self.echo = self.model.tokenizer.decode(tokens[len(tokens) - self.echoed :])
        self.unwanted = False

    def new_pieces(self) -> Iterator[_Piece]:
        tokenizer, reply, stops = self.model.tokenizer, self.row.reply, self.request.stops
        for at in range(self.count, len(reply.tokens)):
            self.count = at + 1
            is_end = reply.tokens[at] in tokenizer.special.ends
            finish = "stop" if is_end else "length" if self.count == self.request.sampling.max_tokens else None
            text = self.held + self.utf8.decode(self.terminal.shown(tokenizer, reply, at), final=bool(finish))
            if found := [text.index(stop) for stop in stops if stop in text]:
                text, finish = text[: min(found)], "stop"
            if finish:
                yield _Piece(text, finish)
                return
            doubtful = (cut for stop in stops for cut in range(len(text)) if stop.startswith(text[cut:]))
            safe = min(doubtful, default=len(text))
            self.held = text[safe:]
            yield _Piece(text[:safe], None)

    def report(self) -> None:
        """Pass on what the latest step has added."""
        pieces = list(self.new_pieces()) or [_Piece("", "length")]  # if max_tokens is 0
        pieces[0], self.echo = pieces[0]._replace(text=self.echo + pieces[0].text), ""
        if pieces[-1].finish:
            self.row.done = True  # perhaps at a stop string
        self.news.put((self, pieces))


def _logprobs(choice: _Choice) -> dict[str, Any]:
    """OpenAI's record of how likely the model finds each token that was echoed or written, at temperature 1."""
    tokenizer, prompt, reply, top = choice.model.tokenizer, choice.row.prompt, choice.row.reply, choice.request.top
    tokens, first = prompt + reply.tokens[: choice.count], len(prompt) - choice.echoed
    losses, best, ids = common.score_tokens(choice.model, tokens, _MAX_TOP)

    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        data = choice.terminal.token_bytes(tokenizer, token)
        is_text = data.decode(errors="ignore").encode() == data
        name = data.decode() if is_text else "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return {"token": name, "logprob": logprob, "bytes": list(data)}

    own = list(map(entry, tokens, [None, *(-losses).tolist()]))[first:]  # nothing predicts BOS
    others = [[], *(list(map(entry, *pair)) for pair in zip(ids[:, :top].tolist(), best.tolist(), strict=True))][first:]
    if choice.request.is_chat:
        return {"content": [one | {"top_logprobs": rest} for one, rest in zip(own, others, strict=True)]}
    shown = [choice.terminal.token_bytes(tokenizer, token) for token in prompt[min(first, 1) :]]
    shown += [choice.terminal.shown(tokenizer, reply, at) for at in range(choice.count)]
    lengths = map(len, map(codecs.getincrementaldecoder("utf-8")("replace").decode, shown))
    return {
        "tokens": [one["token"] for one in own],
        "token_logprobs": [one["logprob"] for one in own],
        "top_logprobs": [
            None if one["logprob"] is None else {each["token"]: each["logprob"] for each in [*rest, one]}
            for one, rest in zip(own, others, strict=True)
        ],
        "text_offset": [0, *itertools.accumulate(lengths)][-1 - len(own) : -1],
    }


@contextlib.contextmanager
def _failure_ends(choices: list[_Choice]) -> Iterator[None]:
    """The model's thread must outlive any failure, and tell those that it hit."""
    try:
        yield
    except Exception as error:
        common.log(traceback.format_exc())
        for choice in choices:
            choice.row.done = True
            choice.news.put(RuntimeError(f"generation failed: {error}"))


def _run_model(decoder: common.Decoder, is_ready: Callable, arrivals: queue.SimpleQueue[list[_Choice] | None]) -> None:
    """Decode all the choices that arrive, until None does. Between steps, those that wait join those that run.

    The batch changes its shape only once `is_ready` says that doing so will keep no running reply waiting.
    """
    waiting: list[_Choice] = []
    running: list[_Choice] = []
    while True:
        while not (waiting or running) or not arrivals.empty():
            if (choices := arrivals.get()) is None:
                return
            waiting += choices
        with _failure_ends(running):
            for choice in waiting[:]:
                # Every request may run one choice. Further ones leave most of the batch to other requests.
                has_one = any(other.request is choice.request for other in running)
                if len(running) >= (_MAX_REQUESTS // 4 if has_one else _MAX_REQUESTS):
                    continue
                if not decoder.has_room(choice.row):
                    break
                if decoder.running and not is_ready(decoder, choice.row):
                    continue
                waiting.remove(choice)
                running.append(choice)
                if not choice.row.done:
                    decoder.join(choice.row)
            if decoder.running:
                if is_ready(decoder):
                    decoder.shrink()
                decoder.step()
            for choice in running:
                choice.report()
                choice.row.done |= choice.unwanted
        waiting = [choice for choice in waiting if not choice.unwanted]
        running = [choice for choice in running if not choice.row.done]


# ---- HTTP

_STOPPED = "the server was stopped before the reply ended"


class _Server(ThreadingHTTPServer):
    """A thread for each connection, and one that runs the model. That one never waits on a client."""

    request_queue_size = 128

    def __init__(self, model: Model, args: argparse.Namespace, terminal: Terminal) -> None:
        self.model, self.args, self.terminal, self.started = model, args, terminal, int(time.time())
        self.places = threading.Semaphore(_MAX_REQUESTS)
        self.scoring, self.is_stopping = threading.Lock(), False
        self.is_ready: Callable[..., bool] = lambda *_: True
        self.arrivals: queue.SimpleQueue[list[_Choice] | None] = queue.SimpleQueue()
        try:
            super().__init__((args.host, args.port), _Handler)
        except (OSError, OverflowError) as error:
            raise UserError(f"cannot listen on {args.host}:{args.port}: {error}. Change --host or --port.") from None

    def serve_forever(self, poll_interval: float = 0.5) -> None:
        with ThreadPoolExecutor(1) as worker:
            decoder = common.Decoder(self.model, reserve=_longest_reply(self.args))
            worker.submit(_run_model, decoder, self.is_ready, self.arrivals)
            try:
                super().serve_forever(poll_interval)
            finally:
                self.is_stopping = True
                self.arrivals.put(None)

    def describe(self) -> dict[str, Any]:
        """OpenAI's record of a model, and what else the page shows of it."""
        card = {"id": "jaxchat", "object": "model", "created": self.started, "owned_by": "jaxchat"}
        card["checkpoint"] = "/".join(self.args.parent.resolve().parts[1:][-2:])  # and no more of the machine's paths
        card |= {"stage": vars(self.args).get("stage"), "parameters": common.count_params(self.model.config)}
        return card | {"context": self.model.config.context, "max_tokens": _longest_reply(self.args)}


class _TooLarge(UserError):
    def __init__(self) -> None:
        super().__init__(f"the body is larger than {_MAX_BODY} bytes")


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _PATIENCE

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # the client has left or stalled
            super().handle()
            # Closing with a refused body unread would reset the connection, and the client would miss the refusal.
            self.connection.shutdown(socket.SHUT_WR)
            for _ in range(64):
                self.rfile.read(_MAX_BODY)

    def send(self, status: int, kind: str, body: str = "", dropped: int = 0) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("X-Frame-Options", "DENY")
        if dropped:
            self.send_header("X-Dropped-Turns", str(dropped))
        if body:
            self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())

    def send_json(self, record: dict[str, Any], status: int = 200, dropped: int = 0) -> None:
        self.send(status, "application/json", json.dumps(record), dropped)

    def send_events(self, *records: dict[str, Any]) -> None:
        self.wfile.write("".join(f"data: {json.dumps(record)}\n\n" for record in records).encode())

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        self.send_json(_error(code, message), code)

    def refusal(self) -> tuple[int, str] | None:
        """What can be held against a request before its body is read."""
        args, host, length = self.server.args, self.headers.get("Host", ""), self.headers.get("Content-Length", "")
        if self.headers.get("Origin") not in (None, f"http://{host}", f"https://{host}"):
            return 403, "requests from another site's pages are refused"
        # Another site can point its own name at this address, and then pass for the same origin. It lacks the key.
        if not args.api_key and not re.fullmatch(r"(localhost|[\d.]+|\[[\da-f:]+\])(:\d+)?", host.lower()):
            return 403, "reach this server as localhost or by its IP address, or start it with --api-key"
        given, wanted = self.headers.get("Authorization", ""), f"Bearer {args.api_key}"
        is_page = self.path.partition("?")[0] == "/"
        if args.api_key and not is_page and not hmac.compare_digest(given.encode(), wanted.encode()):
            return 401, "the API key is missing or wrong"
        if self.command == "GET":
            return None
        if self.headers.get_content_type() != "application/json":
            return 415, "send the body with Content-Type: application/json"
        if not self.is_chunked() and not re.fullmatch("[0-9]{1,18}", length):
            return 411, "send the body with a Content-Length, or in chunks"
        return None

    def is_chunked(self) -> bool:
        return self.headers.get("Transfer-Encoding", "").strip().lower() == "chunked"

    def read_chunks(self) -> bytearray:
        body = bytearray()
        while header := re.fullmatch(rb"([0-9a-fA-F]{1,16})[ \t]*(;.*)?\r?\n", self.rfile.readline(256)):
            if not (size := int(header[1], 16)):
                return body
            if len(body) + size > _MAX_BODY:
                raise _TooLarge
            body += self.rfile.read(size)
            if self.rfile.readline(2).strip():
                break
        raise UserError("the body's chunks are broken")

    def read_body(self) -> Any:
        length = None if self.is_chunked() else int(self.headers["Content-Length"])
        if length and length > _MAX_BODY:
            raise _TooLarge
        try:
            return json.loads(self.read_chunks() if length is None else self.rfile.read(length))
        except (ValueError, RecursionError) as error:
            raise UserError(f"the body is not valid JSON: {error}") from None

    def do_GET(self) -> None:
        if refusal := self.refusal():
            return self.send_error(*refusal)
        try:
            self.route(self.server.model, self.server.args)
        except UserError as error:
            self.send_error(413 if isinstance(error, _TooLarge) else 400, str(error))

    do_POST = do_GET

    def route(self, model: Model, args: argparse.Namespace) -> None:
        match self.command, self.path.partition("?")[0]:
            case "GET", "/":
                page = string.Template(_PAGE.read_text("utf-8"))
                self.send(200, "text/html", page.safe_substitute(vars(args), longest=_longest_reply(args)))
            case "GET", "/v1/models":
                self.send_json({"object": "list", "data": [self.server.describe()]})
            case "GET", "/v1/models/jaxchat":
                self.send_json(self.server.describe())
            case "POST", "/v1/chat/completions" | "/v1/completions" as path:
                self.complete(_read_request(self.server, self.read_body(), is_chat="chat" in path))
            case "GET", "/tokenizer_info":  # this and the next are where lm-evaluation-harness finds its tokenizer
                self.send_json({"bos_token": "<|bos|>", "eos_token": "<|bos|>"})
            case "POST", "/tokenize":
                text, tokenizer = _field(self.read_body(), "prompt", str), model.tokenizer
                self.send_json({"tokens": [tokenizer.special.bos] if text == "<|bos|>" else tokenizer.encode(text)})
            case _:
                self.send_error(404, "the routes are POST /v1/chat/completions, POST /v1/completions, GET /v1/models")

    def complete(self, request: _Request) -> None:
        """Hand a request to the model, and relay its replies."""
        server, news = self.server, queue.SimpleQueue[Any]()
        count = len(request.prompts) * request.samples
        choices = [_Choice(server, request, index, news) for index in range(count)]
        if not server.places.acquire(blocking=False):
            return self.send_error(429, f"{_MAX_REQUESTS} requests are already in the queue; try again soon")
        try:
            server.arrivals.put(choices)
            whole = self.relay(request, choices, news)
        except RuntimeError as error:
            status = 503 if server.is_stopping else 500
            return (
                self.send_events(_error(status, str(error))) if request.stream else self.send_error(status, str(error))
            )
        finally:
            for choice in choices:
                choice.unwanted = True
            server.places.release()  # before the reply ends, so that the client's next request finds the place free
        if not request.stream:
            return self.send_json(whole, dropped=request.dropped)
        if request.stream_usage:
            self.send_events(whole | {"choices": []})
        self.wfile.write(b"data: [DONE]\n\n")

    def receive(self, news: queue.SimpleQueue) -> tuple[_Choice, list[_Piece]]:
        """The next pieces of any choice, for as long as the client is there."""
        readable = select.poll()
        readable.register(self.connection, select.POLLIN)
        while not readable.poll(0) or self.connection.recv(4096):
            if self.server.is_stopping and news.empty():
                raise RuntimeError(_STOPPED)
            with contextlib.suppress(queue.Empty):
                if isinstance(item := news.get(timeout=0.1), Exception):
                    raise item
                return item
        raise ConnectionAbortedError

    def score(self, choice: _Choice) -> dict[str, Any]:
        """On the request's thread, so that compiling it stops no reply. One at a time, as it takes much memory."""
        with self.server.scoring:
            if self.server.is_stopping:
                raise RuntimeError(_STOPPED)
            try:
                return _logprobs(choice)
            except Exception as error:
                common.log(traceback.format_exc())
                raise RuntimeError(f"scoring failed: {error}") from None

    def relay(self, request: _Request, choices: list[_Choice], news: queue.SimpleQueue) -> dict[str, Any]:
        """Wait for all the choices, streaming them if that was asked for, and return the whole response."""
        chat_kind = "chat.completion.chunk" if request.stream else "chat.completion"
        kind = chat_kind if request.is_chat else "text_completion"
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": "jaxchat"}
        if request.stream_usage:
            head["usage"] = None

        def record(choice: _Choice, text: str, finish: str | None, has_role: bool) -> dict[str, Any]:
            message = {"role": "assistant", "content": text} if has_role else {"content": text}
            said = {"delta" if request.stream else "message": message} if request.is_chat else {"text": text}
            return {"index": choice.index, **said, "logprobs": finish and logprobs, "finish_reason": finish}

        if request.stream:
            self.send(200, "text/event-stream", dropped=request.dropped)
        texts: list[list[str]] = [[] for _ in choices]
        finished: dict[int, dict[str, Any]] = {}
        while len(finished) < len(choices):
            choice, pieces = self.receive(news)
            logprobs = self.score(choice) if request.has_logprobs and pieces[-1].finish else None
            events, so_far = [], texts[choice.index]
            for text, finish in pieces:
                events.append(head | {"choices": [record(choice, text, finish, has_role=not so_far)]})
                so_far.append(text)
            if request.stream:
                self.send_events(*events)
            if finish:
                finished[choice.index] = record(choice, "".join(so_far), finish, has_role=True)
        read = sum(len(prompt.tokens) for prompt in request.prompts)
        written = sum(choice.count for choice in choices)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return head | {"choices": [finished[index] for index in sorted(finished)], "usage": usage}


def _error(status: int, message: str | None) -> dict[str, Any]:
    kind = "server_error" if status in (500, 503) else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": HTTPStatus(status).name.lower()}}


def check_setup(args: argparse.Namespace) -> None:
    """Before the model is loaded, which takes a while."""
    if not _PAGE.exists():
        raise UserError(f"--serve needs jaxchat's tools/chat.html; copy it into {_PAGE.parent}")
    common.load_tool("precompile", "--serve")
    if args.api_key is not None and not re.fullmatch("[!-~]+", args.api_key):
        raise UserError("the API key must be one or more ASCII characters, with no spaces")


def serve(model: Model, args: argparse.Namespace, terminal: Terminal) -> None:
    compiler = common.load_tool("precompile", "--serve").Compiler(model, _longest_reply(args))
    with _Server(model, args, terminal) as server, contextlib.closing(compiler):
        compiler.warm_up(_read_sampling(args, {}, 1), _read_penalties(args, {}))
        server.is_ready = compiler.is_ready
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        url = f"http://{args.host}:{server.server_port}"
        common.log(f"Chat at {url}, or point an OpenAI client at {url}/v1. Ctrl-C stops the server.")
        try:
            server.serve_forever()
        finally:  # the requests' threads end with the program, so let them tell their clients first
            with server.scoring:
                deadline = time.monotonic() + 5
            for _ in range(_MAX_REQUESTS):
                server.places.acquire(timeout=max(0, deadline - time.monotonic()))
