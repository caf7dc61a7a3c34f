"""Serve a model through OpenAI's API and a chat page, chat.html. `python chat.py --serve` hands over to this file."""

import functools
import hmac
import itertools
import json
import os
import re
import socket
import string
import sys
import traceback
import uuid
from argparse import Namespace
from asyncio import Queue, create_task, to_thread, wrap_future
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from encodings.utf_8 import IncrementalDecoder
from pathlib import Path
from time import time
from typing import Any

from jax import lax, nn
from numpy import resize

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.concurrency import run_in_threadpool
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
    from uvicorn.protocols.http.h11_impl import H11Protocol
except ImportError:
    sys.exit("error: --serve needs Starlette and uvicorn; run: pip install starlette uvicorn")

import chat
import common
from chat import Prompt, Row
from common import Model, Tokenizer, Tokens, UserError, log

Decoder = common.load_tool("decoder", "--serve").Decoder

_PAGE = Path(__file__).with_name("chat.html")
_MAX_BODY = 2**20  # bytes
_MAX_REQUESTS = 32  # running or waiting; also the most replies that run together
_MAX_CHOICES = 128  # replies to one request
_MAX_REPLY = 1024  # tokens, unless --max-tokens is higher
_MAX_TOP = 20  # alternatives to a token, with logprobs
_PATIENCE = 30  # seconds for which a client may send or read nothing

# ---- Reading requests

# Options that would change the reply, and that we lack, with the values at which they change nothing.
_LACKING: dict = {
    "min_p top_a echo ignore_eos min_tokens use_beam_search mirostat no_repeat_ngram_size "
    "include_stop_str_in_output dry_multiplier": [0],
    "best_of typical_p repeat_penalty length_penalty": [1],
    "tool_choice function_call": ["auto", "none"],
    "logit_bias suffix stop_token_ids bad_words allowed_token_ids audio": ["", [], {}],
    "grammar json_schema structured_outputs web_search_options": [""],
    "guided_json guided_regex guided_choice guided_grammar "
    "max_new_tokens n_predict stop_sequences truncate_prompt_tokens": [],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
}


def _take(record: Any, name: str, kind: Any, default: Any = None, between: tuple = ()) -> Any:
    """Check and remove a field of a JSON object, where null is the same as absent. With no default it is required."""
    value = record.pop(name, None) if isinstance(record, dict) else None
    if value is None and default is not None:
        return default
    if not isinstance(value, kind) or (between and (isinstance(value, bool) or not between[0] <= value <= between[1])):
        limits = f", from {between[0]} to {between[1]}" if between else ""
        raise UserError(f"'{name}' must be given as {getattr(kind, '__name__', kind)}{limits}")
    return value


@functools.lru_cache(1000)
def _note_ignored(name: str) -> None:
    log(f"note: the option {name!a} is ignored")


def _read_messages(model: Model, messages: list, max_tokens: int) -> Prompt:
    """The model knows only strict turns, so one side's running messages are joined.

    A greeting by the assistant answers an empty question, and a later system message counts as the user's. A last
    message from the assistant is left open, for the model to continue.
    """
    system = []
    sides: list = [[]]  # the user's texts and the assistant's, in turn
    for index, message in enumerate(messages):
        role = _take(message, "role", str)
        has_call = message.get("tool_calls") or message.get("function_call")
        if role not in ("system", "developer", "user", "assistant") or has_call:
            raise UserError(f"messages[{index}] is a tool's call or result, or has an unknown role; leave it out")
        text = _take(message, "content", str | list)
        if isinstance(text, list):
            if any(_take(part, "type", str) != "text" for part in text):
                raise UserError(f"messages[{index}] holds something other than text, which is not supported")
            text = "".join(_take(part, "text", str) for part in text)
        if (role == "assistant") == len(sides) % 2:  # the other side has spoken last
            sides.append([])
        if role != "user" and sides == [[]]:
            system.append(text)
        else:
            sides[-1].append(text)
    if not sides[-1]:
        raise UserError("'messages' must hold a message from the user")
    texts = list(map("\n\n".join, sides))
    if role == "assistant" and re.search(r"\[calculator: [^\[\]]*$", texts[-1]):  # the model would make up its result
        raise UserError("the last message ends within a calculator call; cut it before the call")
    exchanges = itertools.zip_longest(texts[::2], texts[1::2], fillvalue="")
    turns = [(question, _answer_tokens(model.tokenizer, answer)) for question, answer in exchanges]
    turns[-1][1].pop()  # its end token
    return chat.chat_prompt(model, turns, max_tokens, "\n\n".join(filter(None, system)))


def _answer_tokens(tokenizer: Tokenizer, text: str) -> Tokens:
    """Undo `chat.shown`, so that the model sees its earlier calls as calls."""
    spans = re.split(r"\[calculator: ([^\[\]]{0,500}) = ([^\[\] ]+)\] ?", chat.composed(text))
    parts = zip(itertools.cycle(["text", "python", "python_output"]), spans)
    content = [{"type": kind, "text": span} for kind, span in parts if (kind, span) != ("python_output", "error")]
    tokens = tokenizer.render([{"role": "assistant", "content": content}]).tokens
    return tokens[1 + len(tokenizer.chat["reply"]) :].tolist()


def _read_prompt(tokenizer: Tokenizer, prompt: Any, echo: bool, is_scored: bool) -> Prompt:
    """A string or token ids. One that is echoed or scored must stay as it was given."""
    bos = tokenizer.special.bos
    size = tokenizer.vocab_size
    if isinstance(prompt, str):
        if not (echo or is_scored):
            return chat.raw_prompt(tokenizer, prompt)
        prompt = tokenizer.encode(prompt)
    elif not (prompt and isinstance(prompt, list) and all(type(at) is int and 0 <= at < size for at in prompt)):
        raise UserError(f"a prompt must be a string, or a list of token ids from 0 to {size - 1}")
    # The model has never seen a text that did not begin with BOS.
    return Prompt(prompt if prompt[:1] == [bos] else [bos, *prompt], echoed=len(prompt) * echo)


class _Request:
    """What a client asks for, checked, and the records of its replies as they come."""

    error: Any = None  # what ended it

    def __init__(self, model: Model, args: Namespace, body: dict, is_chat: bool):
        take = functools.partial(_take, body)
        self.model = model
        self.is_chat = is_chat

        given = Namespace(**vars(args))  # the flags, with what the request gives in their place
        for name, between in (chat.RANGES | {"temperature": (0, 2)}).items():
            setattr(given, name, take(name, float | int, getattr(args, name), between))
        for name in ("max_tokens", "max_completion_tokens"):  # 0 is for a completion that only scores its prompt
            given.max_tokens = min(take(name, int, given.max_tokens, (int(is_chat), 2**31)), args.longest)
        given.top_k = max(0, take("top_k", int, args.top_k, (-1, 2**31)))  # vLLM's clients send -1 for all
        if body.get("seed") is not None:
            given.seed = take("seed", int) % 2**64
        self.settings = chat.settings(given)

        if is_chat:
            self.top = take("top_logprobs", int, 0, (0, _MAX_TOP))  # alternatives to each token
            self.has_logprobs = take("logprobs", bool, False) or self.top
            prompts = [_read_messages(model, take("messages", list), given.max_tokens)]
        else:
            if body.get("logprobs") is False:  # but 0 asks for them
                del body["logprobs"]
            self.top = take("logprobs", int, -1, (0, _MAX_TOP))
            self.has_logprobs = self.top >= 0
            echo = take("echo", bool, False)
            source = take("prompt", str | list)
            is_several = isinstance(source, list) and source and isinstance(source[0], str | list)
            sources = source[: _MAX_CHOICES + 1] if is_several else [source]
            prompts = [_read_prompt(model.tokenizer, one, echo, self.has_logprobs) for one in sources]

        stop = take("stop", str | list, []) or []  # some clients send "" for none
        self.stops = [stop] if isinstance(stop, str) else stop
        if len(self.stops) > 16 or not all(isinstance(stop, str) and stop for stop in self.stops):
            raise UserError("'stop' takes up to 16 strings, none of them empty")
        samples = take("n", int, 1, (1, _MAX_CHOICES))
        if samples * len(prompts) > _MAX_CHOICES:
            raise UserError(f"a request may ask for {_MAX_CHOICES} replies, counting 'n' for each prompt; split it")
        self.stream = take("stream", bool, False)
        self.stream_usage = _take(take("stream_options", dict, {}), "include_usage", bool, False)
        body.pop("model", None)  # there is only one
        for names, harmless in _LACKING.items():
            for name in names.split():
                if body.pop(name, None) not in (None, *harmless):
                    raise UserError(f"'{name}' is not supported with this value; leave it out")
        for name in sorted(body):
            _note_ignored(name[:60])

        self.dropped = prompts[0].dropped
        self.read = sum(len(prompt.tokens) for prompt in prompts)
        self.choices = []
        for prompt in prompts:
            for _ in range(samples):
                self.choices.append(_Choice(self, prompt))
        self.news: Queue = Queue()

    def end(self, error: Exception) -> None:
        self.error = error
        self.news.put_nowait(None)

    def usage(self) -> dict:
        written = sum(choice.count for choice in self.choices)
        return {"prompt_tokens": self.read, "completion_tokens": written, "total_tokens": self.read + written}


# ---- Writing replies


@common.row_program
def _rank(config: Any, devices: Any, params: Any, tokens: Any) -> tuple:
    """After each token of one row (1, T): the next one's log-probability, and those and the ids of the likeliest."""

    def of_position(pair: tuple) -> tuple:
        hidden, following = pair
        logprobs = nn.log_softmax(common.logits(config, params["lm_head"], hidden))
        return logprobs[following], *lax.top_k(logprobs, _MAX_TOP)

    hidden, _ = common.forward(config, devices, params, tokens[:, :-1])
    return lax.map(of_position, (hidden[0], tokens[0, 1:]), batch_size=128)  # all the logits would be large


class _Choice(Row):
    """One of a request's replies, which follows what is echoed of its prompt."""

    count = 0  # of the reply's tokens that have been turned into text
    unsent = ""
    finish: Any = None  # at last, "stop" or "length"

    def __init__(self, request: _Request, prompt: Prompt):
        sample = sum(other.prompt == prompt.tokens for other in request.choices)  # so equal prompts get new replies
        super().__init__(request.model, prompt, *request.settings, sample)
        self.request = request
        self.index = len(request.choices)
        self.first = len(self.prompt) - prompt.echoed
        self.utf8 = IncrementalDecoder("replace")  # a character may span several tokens

    def report(self) -> None:
        """Pass on what the latest step has added: all of it at the end, and in a stream whatever is certain."""
        request = self.request
        tokens = self.reply.tokens
        is_first = not self.count
        if self.done:
            self.finish = "stop" if tokens and tokens[-1] in self.tokenizer.special.ends else "length"
        for at in range(self.count, len(tokens)):  # into text, up to any stop string
            self.count += 1
            self.unsent += self.utf8.decode(self.shown(at), final=self.done and self.count == len(tokens))
            if found := [self.unsent.index(stop) for stop in request.stops if stop in self.unsent]:
                self.unsent = self.unsent[: min(found)]
                self.finish = "stop"
                self.done = True
                break

        if not (self.finish or (request.stream and self.count)):
            return
        held = 0 if self.finish else max(map(len, request.stops), default=0)  # these characters may begin a stop string
        text = self.unsent[: -held or None]
        self.unsent = self.unsent.removeprefix(text)
        message = {"content": text}
        if is_first or not request.stream:
            message["role"] = "assistant"
            text = self.tokenizer.decode(self.prompt[self.first :]) + text
        said = {"delta" if request.stream else "message": message} if request.is_chat else {"text": text}
        request.news.put_nowait({"index": self.index, **said, "logprobs": None, "finish_reason": self.finish})

    def score(self) -> dict:
        """OpenAI's record of how likely the model finds each token that was echoed or written, at temperature 1."""
        request = self.request
        bytes_of = self.tokenizer.encoding.decode_single_token_bytes
        if request.error:  # it ended while this waited for its turn
            raise request.error
        tokens = self.prompt + self.reply.tokens[: self.count]
        config, _, devices, params = request.model
        padded = resize(tokens, (devices.count, devices.bucket(len(tokens) - 1) + 1))
        own, best, ids = (
            array.tolist() for array in _rank(config, devices, params, *common.split_rows(devices, padded))
        )

        def entry(token: int, logprob: float | None) -> dict:
            data = bytes_of(token)
            return {"token": data.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(data)}

        entries = list(map(entry, tokens, [None, *own]))  # nothing predicts BOS
        for one, others, logprobs in zip(entries[1:], ids, best, strict=False):
            one["top_logprobs"] = list(map(entry, others[: request.top], logprobs))
        del entries[: self.first]
        if request.is_chat:
            return {"content": entries}
        shown = [*map(bytes_of, self.prompt[min(self.first, 1) :]), *map(self.shown, range(self.count))]
        lengths = map(len, map(IncrementalDecoder("replace").decode, shown))
        return {
            "tokens": [one["token"] for one in entries],
            "token_logprobs": [one["logprob"] for one in entries],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in [*one["top_logprobs"], one]}
                if "top_logprobs" in one
                else None
                for one in entries
            ],
            "text_offset": [0, *itertools.accumulate(lengths)][-1 - len(entries) : -1],
        }


# ---- HTTP


def _error(error: Exception) -> tuple[dict, int]:
    """OpenAI's record of an error, and its status."""
    status = 400 if isinstance(error, UserError | ClientDisconnect) else getattr(error, "status_code", 500)
    if status == 500:
        traceback.print_exception(error)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    message = getattr(error, "detail", str(error))
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}, status


def _event(record: dict) -> str:
    return f"data: {json.dumps(record)}\n\n"


async def _read_body(http: Request) -> dict:
    if not re.match(r"(?i)application/json\s*(;|$)", http.headers.get("Content-Type", "")):
        raise HTTPException(415, "send the body with Content-Type: application/json")
    body = b""
    async for chunk in http.stream():  # to its end, or a client that is still sending would miss the refusal
        if len(body) <= _MAX_BODY:
            body += chunk
    if len(body) > _MAX_BODY:
        raise HTTPException(413, f"the body is larger than {_MAX_BODY} bytes")
    try:
        return {**json.loads(body)}
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"the body is not a valid JSON object: {error}") from None


def _restarting_timer(method: Any) -> Any:
    """A connection's method, after which the client has its full time again."""

    def wrapped(self: Any, *args: Any) -> None:
        method(self, *args)
        if self.timer:
            self.timer.cancel()
        self.timer = self.loop.call_later(_PATIENCE, self.give_up)

    return wrapped


class _Connection(H11Protocol):
    """Close on a client that sends or reads nothing. uvicorn does so only between requests."""

    timer = None
    connection_made = _restarting_timer(H11Protocol.connection_made)
    data_received = _restarting_timer(H11Protocol.data_received)
    pause_writing = _restarting_timer(H11Protocol.pause_writing)

    def give_up(self) -> None:
        if not self.cycle or self.cycle.more_body or self.cycle.response_complete or self.flow.write_paused:
            self.transport.abort()


class Server(uvicorn.Server):
    """All but the model runs in one event loop. The model takes its steps on a thread, and never waits on a client."""

    engine: Any = None  # the latest task of `run_model`

    def __init__(self, model: Model, args: Namespace):
        self.model = model
        self.args = args
        self.decoder = Decoder(model, args.longest)
        self.scorer = ThreadPoolExecutor(1)  # one at a time, as scoring takes much memory
        self.requests: dict = {}  # each request, with the task that waits for its end
        self.card = {
            "id": "jaxchat",
            "object": "model",
            "created": int(time()),
            "owned_by": "jaxchat",
            "checkpoint": "/".join(args.parent.resolve().parts[1:][-2:]),  # and no more of the machine's paths
            "stage": args.stage,
            "raw": bool(args.raw),  # whether the page begins by continuing text
            "parameters": common.count_params(model.config),
            "context": model.config.context,
            "max_tokens": args.longest,
        }
        app = Starlette()
        app.add_route("/{path:path}", self.respond, ["GET", "POST"])
        headers = [("X-Frame-Options", "DENY")]
        super().__init__(
            uvicorn.Config(app, http=_Connection, headers=headers, log_config=None, timeout_graceful_shutdown=5)
        )

    async def respond(self, http: Request) -> Response:
        header = http.headers.get
        host = header("Host", "")
        path = http.scope["path"]
        key = self.args.api_key
        try:
            # What can be held against a request before its body is read.
            if header("Origin") not in (None, f"http://{host}", f"https://{host}"):
                raise HTTPException(403, "requests from another site's pages are refused")
            # Another site can point its own name at this address, and then pass for the same origin. It lacks the key.
            if not key and not re.fullmatch(r"(localhost|[\d.]+|\[[\da-f:]+\])(:\d+)?", host.lower()):
                raise HTTPException(
                    403, "reach this server as localhost or by its IP address, or start it with --api-key"
                )
            has_key = hmac.compare_digest(header("Authorization", "").encode(), f"Bearer {key}".encode())
            if key and not has_key and path != "/":
                raise HTTPException(401, "the API key is missing or wrong")

            match http.method, path:
                case "GET", "/":
                    return HTMLResponse(string.Template(_PAGE.read_text("utf-8")).safe_substitute(vars(self.args)))
                case "GET", "/v1/models":
                    return JSONResponse({"object": "list", "data": [self.card]})
                case "GET", "/v1/models/jaxchat":
                    return JSONResponse(self.card)
                case "POST", "/v1/chat/completions" | "/v1/completions":
                    return await self.complete(http, is_chat="chat" in path)
                case "GET", "/tokenizer_info":  # this and the next are where lm-evaluation-harness finds its tokenizer
                    return JSONResponse({"bos_token": "<|bos|>", "eos_token": "<|bos|>"})
                case "POST", "/tokenize":
                    text = _take(await _read_body(http), "prompt", str)
                    tokenizer = self.model.tokenizer
                    tokens = [tokenizer.special.bos] if text == "<|bos|>" else tokenizer.encode(text)
                    return JSONResponse({"tokens": tokens})
            raise HTTPException(404, "the routes are POST /v1/chat/completions, POST /v1/completions, GET /v1/models")
        except Exception as error:
            return JSONResponse(*_error(error))

    async def complete(self, http: Request, is_chat: bool) -> Response:
        """Hand a request to the model, and answer with its replies."""
        request = await run_in_threadpool(_Request, self.model, self.args, await _read_body(http), is_chat)
        if len(self.requests) == _MAX_REQUESTS:
            raise HTTPException(429, f"{_MAX_REQUESTS} requests are already in the queue; try again soon")

        async def watch() -> None:
            """Once the body is read, all that is left to hear is that the response is sent or the client has left."""
            await http.receive()
            request.end(ClientDisconnect())
            del self.requests[request]

        self.requests[request] = create_task(watch())
        if not self.engine or self.engine.done():
            self.engine = create_task(self.run_model())

        kind = ("chat.completion.chunk" if request.stream else "chat.completion") if is_chat else "text_completion"
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time()), "model": "jaxchat"}
        headers = {"X-Dropped-Turns": f"{request.dropped}"} if request.dropped else {}
        records = self.records(request)

        async def events() -> AsyncIterator:
            if request.stream_usage:
                head["usage"] = None
            try:
                async for record in records:
                    yield _event(head | {"choices": [record]})
                if request.stream_usage:
                    yield _event(head | {"choices": [], "usage": request.usage()})
                yield "data: [DONE]\n\n"
            except Exception as error:
                yield _event(_error(error)[0])

        if request.stream:
            return StreamingResponse(events(), 200, headers, "text/event-stream")
        choices = sorted([record async for record in records], key=lambda record: record["index"])
        return JSONResponse(head | {"choices": choices, "usage": request.usage()}, 200, headers)

    async def records(self, request: _Request) -> AsyncIterator:
        """What the request's choices report, until each has finished."""
        unfinished = len(request.choices)
        while unfinished:
            record = await request.news.get()
            if request.error:
                raise request.error
            if record["finish_reason"]:
                unfinished -= 1
                if request.has_logprobs:
                    record["logprobs"] = await wrap_future(self.scorer.submit(request.choices[record["index"]].score))
            yield record

    async def run_model(self) -> None:
        """Take steps while any reply is wanted. A failure ends the requests that it hit, and the server goes on."""
        while choices := [one for each in self.requests if not each.error for one in each.choices if not one.finish]:
            try:
                await to_thread(self.step, choices)
                for choice in choices:
                    choice.report()
            except Exception as error:
                for choice in choices:
                    choice.request.end(error)

    def step(self, choices: list[_Choice]) -> None:
        """Let those that wait join those that run, and add a few tokens to each."""
        decoder = self.decoder
        for row in decoder.running:
            row.done = row not in choices
        running = decoder.running
        for choice in choices:
            # Every request may run one choice. Further ones leave most of the batch to other requests.
            has_one = any(other.request is choice.request for other in running)
            if choice.done or choice in running or (has_one and len(running) >= _MAX_REQUESTS // 4):
                continue
            if len(running) == _MAX_REQUESTS or not decoder.has_room([*running, choice]):
                break
            if decoder.join(choice):
                running.append(choice)
        if running:
            decoder.step()

    async def shutdown(self, sockets: Any = None) -> None:
        for request in self.requests:
            request.end(HTTPException(503, "the server was stopped before the reply ended"))
        await super().shutdown(sockets)


def parse_args(argv: Sequence[str]) -> Namespace:
    parser = chat.make_parser()
    parser.switch("--serve", "serve a chat page and OpenAI's API")
    parser.flag("--host", str, "127.0.0.1", "the address to serve on")
    parser.flag("--port", int, 8000, "the port to serve on; 0 for any free one")
    parser.add_argument("--api-key", default=os.environ.get("JAXCHAT_API_KEY"), help="default: $JAXCHAT_API_KEY")
    args = parser.parse_args(argv)
    if args.api_key is not None and not re.fullmatch("[!-~]+", args.api_key):
        raise UserError("the API key must be one or more ASCII characters, with no spaces")
    args.longest = max(args.max_tokens, _MAX_REPLY)
    return args


def main(argv: Sequence[str]) -> None:
    args = parse_args(argv)
    if not _PAGE.exists():
        raise UserError(f"--serve needs jaxchat's tools/chat.html; copy it into {_PAGE.parent}")
    try:  # before the model is loaded, which takes a while
        listener = socket.create_server((args.host, args.port))
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {args.host}:{args.port}: {error}. Change --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a body waits for its header's receipt
    with listener:
        server = Server(chat.load(args), args)
        server.decoder.warm_up(Row(server.model, Prompt([0]), *chat.settings(args)), _MAX_REQUESTS)
        url = f"http://{args.host}:{listener.getsockname()[1]}"
        log(f"Chat at {url}, or point an OpenAI client at {url}/v1. Ctrl-C stops the server.")
        server.run([listener])
