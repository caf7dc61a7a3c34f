"""Serve a model through OpenAI's API and a chat page, chat.html. `python chat.py --serve` hands over to this file."""

import asyncio
import codecs
import functools
import hmac
import itertools
import json
import os
import re
import socket
import string
import sys
import time
import traceback
import uuid
from argparse import Namespace
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np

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

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import chat
import common
from common import Model, Tokenizer, UserError

Decoder = common.load_tool("decoder", "--serve").Decoder

_PAGE = Path(__file__).with_name("chat.html")
_MAX_BODY = 2**20  # bytes
_MAX_REQUESTS = 32  # running or waiting; also the most replies that run together
_MAX_CHOICES = 128  # replies to one request
_MAX_REPLY = 1024  # tokens, unless --max-tokens is higher
_MAX_TOP = 20  # alternatives to a token, with logprobs
_PATIENCE = 30  # seconds for which a client may send or read nothing
_Utf8 = codecs.getincrementaldecoder("utf-8")  # a character may span several tokens

# ---- Reading requests

# Options that would change the reply, and that we lack, with the values at which they change nothing.
_LACKING: dict[str, Any] = {
    "min_p top_a echo ignore_eos min_tokens use_beam_search mirostat no_repeat_ngram_size": [0],
    "include_stop_str_in_output dry_multiplier": [0],
    "best_of typical_p repeat_penalty length_penalty": [1],
    "tool_choice function_call": ["auto", "none"],
    "logit_bias suffix stop_token_ids bad_words allowed_token_ids audio": ["", [], {}],
    "grammar json_schema structured_outputs web_search_options": [""],
    "guided_json guided_regex guided_choice guided_grammar": [],
    "max_new_tokens n_predict stop_sequences truncate_prompt_tokens": [],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
}


def _take(record: Any, name: str, kind: Any, default: Any = None, between: Sequence[float] = ()) -> Any:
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
    common.log(f"note: the option {name!a} is ignored")


def _check_unread(body: dict) -> None:
    for names, harmless in _LACKING.items():
        for name in names.split():
            if body.pop(name, None) not in (None, *harmless):
                raise UserError(f"'{name}' is not supported with this value; leave it out")
    for name in sorted(body):
        _note_ignored(name[:60])


def _read_messages(tokenizer: Tokenizer, messages: list, room: int) -> chat.Prompt:
    """The model knows only strict turns, so one side's running messages are joined.

    A greeting by the assistant answers an empty question, and a later system message counts as the user's. A last
    message from the assistant is left open, for the model to continue.
    """
    preamble = ""
    sides: list[list[str]] = [[]]  # the user's and the assistant's, in turn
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
        if (role == "assistant") != (len(sides) % 2 == 0):
            sides.append([])
        if role != "user" and sides == [[]]:
            preamble += text and text + "\n\n"
        else:
            sides[-1].append(text)
    if not sides[-1]:
        raise UserError("'messages' must hold a message from the user")
    texts = ["\n\n".join(side) for side in sides]
    if len(texts) % 2 == 0 and re.search(r"\[calculator: [^\[\]]*$", texts[-1]):  # the model would make up its result
        raise UserError("the last message ends within a calculator call; cut it before the call")
    exchanges = itertools.zip_longest(texts[::2], texts[1::2], fillvalue="")
    turns = [(question, _answer_tokens(tokenizer, answer)) for question, answer in exchanges]
    turns[-1][1].pop()  # its end token
    return chat.chat_prompt(tokenizer, turns, room, preamble)


def _answer_tokens(tokenizer: Tokenizer, text: str) -> list[int]:
    """Undo `chat.shown`, so that the model sees its earlier calls as calls."""
    spans = re.split(r"\[calculator: ([^\[\]]{0,500}) = ([^\[\] ]+)\] ?", chat.composed(text))
    parts = zip(itertools.cycle(["text", "python", "python_output"]), spans)
    content = [{"type": kind, "text": span} for kind, span in parts if (kind, span) != ("python_output", "error")]
    return tokenizer.render([{"role": "assistant", "content": content}]).tokens[2:].tolist()


def _read_prompt(tokenizer: Tokenizer, prompt: Any, is_exact: bool) -> tuple[chat.Prompt, int]:
    """A string or token ids, and how many tokens the client gave. One that is scored must stay as it was given."""
    bos, size = tokenizer.special.bos, tokenizer.vocab_size
    if isinstance(prompt, str):
        if not is_exact:
            return chat.raw_prompt(tokenizer, prompt), 0
        prompt = tokenizer.encode(prompt)
    elif not (prompt and isinstance(prompt, list) and all(type(at) is int and 0 <= at < size for at in prompt)):
        raise UserError(f"a prompt must be a string, or a list of token ids from 0 to {size - 1}")
    # The model has never seen a text that did not begin with BOS.
    return chat.Prompt(prompt if prompt[:1] == [bos] else [bos, *prompt]), len(prompt)


def _read_settings(args: Namespace, body: Any, shortest: int) -> tuple[common.Sampling, chat.Penalties]:
    """The flags, with what a request gives in their place."""
    given = Namespace(**vars(args))
    for name, between in (chat.RANGES | {"temperature": (0, 2)}).items():
        setattr(given, name, _take(body, name, float | int, getattr(args, name), between))
    for name in ("max_tokens", "max_completion_tokens"):
        given.max_tokens = min(_take(body, name, int, given.max_tokens, (shortest, 2**31)), args.longest)
    given.top_k = max(0, _take(body, "top_k", int, args.top_k, (-1, 2**31)))  # vLLM's clients send -1 for all
    if body.get("seed") is not None:
        given.seed = _take(body, "seed", int, between=(-(2**63), 2**64)) % 2**64
    return chat.settings(given)


class _Request:
    """What a client asks for, checked, and the records of its replies as they come."""

    def __init__(self, model: Model, args: Namespace, body: dict, is_chat: bool) -> None:
        take = functools.partial(_take, body)
        self.model, self.is_chat = model, is_chat
        self.settings = _read_settings(args, body, int(is_chat))  # a completion may only score its prompt
        self.echo = not is_chat and take("echo", bool, False)
        if is_chat:
            self.top = take("top_logprobs", int, 0, (0, _MAX_TOP))  # alternatives to each token
            self.has_logprobs = take("logprobs", bool, False) or self.top > 0
            room = chat.prompt_room(model, self.settings[0].max_tokens)
            prompts = [(_read_messages(model.tokenizer, take("messages", list), room), 0)]
        else:
            if body.get("logprobs") is False:  # but 0 asks for them
                del body["logprobs"]
            self.top = take("logprobs", int, -1, (0, _MAX_TOP))
            self.has_logprobs = self.top >= 0
            source = take("prompt", str | list)
            is_several = isinstance(source, list) and source and isinstance(source[0], str | list)
            sources = source[: _MAX_CHOICES + 1] if is_several else [source]
            prompts = [_read_prompt(model.tokenizer, one, self.echo or self.has_logprobs) for one in sources]
        stop = take("stop", str | list, []) or []  # some clients send "" for none
        self.stops = [stop] if isinstance(stop, str) else stop
        if len(self.stops) > 16 or not all(isinstance(stop, str) and stop for stop in self.stops):
            raise UserError("'stop' takes up to 16 strings, none of them empty")
        self.samples = take("n", int, 1, (1, _MAX_CHOICES))
        if self.samples * len(prompts) > _MAX_CHOICES:
            raise UserError(f"a request may ask for {_MAX_CHOICES} replies, counting 'n' for each prompt; split it")
        self.stream = take("stream", bool, False)
        self.stream_usage = _take(take("stream_options", dict, {}), "include_usage", bool, False)
        body.pop("model", None)  # there is only one
        _check_unread(body)

        self.dropped = prompts[0][0].dropped
        self.choices: list[_Choice] = []
        for prompt, given in prompts:
            for _ in range(self.samples):
                self.choices.append(_Choice(self, prompt, given * self.echo))
        self.news: asyncio.Queue = asyncio.Queue()
        self.error: Exception | None = None

    def end(self, error: Exception) -> None:
        self.error = error
        self.news.put_nowait(None)

    async def records(self, scorer: Executor) -> AsyncIterator[dict]:
        unfinished = len(self.choices)
        while unfinished:
            record = await self.news.get()
            if self.error:
                raise self.error
            if record["finish_reason"]:
                unfinished -= 1
                if self.has_logprobs:
                    record["logprobs"] = await asyncio.wrap_future(scorer.submit(self.choices[record["index"]].score))
            yield record

    def usage(self) -> dict:
        read = sum(len(choice.prompt) for choice in self.choices) // self.samples
        written = sum(choice.count for choice in self.choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


# ---- Writing replies


@common.row_program
def _rank(config: Any, devices: Any, params: Any, tokens: Any) -> tuple:
    """After each token of one row (1, T): the next one's log-probability, and those and the ids of the likeliest."""

    def of_position(pair: tuple) -> tuple:
        hidden, following = pair
        logprobs = jax.nn.log_softmax(common.logits(config, params["lm_head"], hidden))
        return logprobs[following], *jax.lax.top_k(logprobs, _MAX_TOP)

    hidden, _ = common.forward(config, devices, params, tokens[:, :-1])
    return jax.lax.map(of_position, (hidden[0], tokens[0, 1:]), batch_size=128)  # all the logits would be large


class _Choice(chat.Row):
    """One of a request's replies, which follows the last `echoed` tokens of its prompt."""

    def __init__(self, request: _Request, prompt: chat.Prompt, echoed: int) -> None:
        sample = sum(other.prompt == prompt.tokens for other in request.choices)  # so equal prompts get new replies
        super().__init__(request.model, prompt, *request.settings, sample)
        self.request, self.index = request, len(request.choices)
        self.first = len(self.prompt) - echoed
        self.utf8 = _Utf8("replace")
        self.count = 0  # of the reply's tokens that have been turned into text
        self.unsent = ""
        self.finish: str | None = None  # at last, "stop" or "length"

    def read(self) -> None:
        """Turn the new tokens into text, up to any stop string."""
        tokens = self.reply.tokens
        for at in range(self.count, len(tokens)):
            self.count += 1
            self.unsent += self.utf8.decode(self.shown(at), final=self.done and self.count == len(tokens))
            if found := [self.unsent.index(stop) for stop in self.request.stops if stop in self.unsent]:
                self.unsent, self.finish, self.done = self.unsent[: min(found)], "stop", True
                return
        if self.done:
            self.finish = "stop" if tokens and tokens[-1] in self.tokenizer.special.ends else "length"

    def report(self) -> None:
        """Pass on what the latest step has added: all of it at the end, and in a stream whatever is certain."""
        request, is_first = self.request, not self.count
        self.read()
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
        request, bytes_of = self.request, self.tokenizer.encoding.decode_single_token_bytes
        if request.error:  # it ended while this waited for its turn
            raise request.error
        tokens = self.prompt + self.reply.tokens[: self.count]
        config, _, devices, params = request.model
        padded = np.resize(tokens, (devices.count, common.bucket(len(tokens) - 1) + 1))
        own, best, ids = map(common.to_host, _rank(config, devices, params, *common.split_rows(devices, padded)))

        def entry(token: int, logprob: float | None) -> dict:
            data = bytes_of(token)
            return {"token": data.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(data)}

        entries = list(map(entry, tokens, [None, *own.tolist()]))  # nothing predicts BOS
        for one, others, logprobs in zip(entries[1:], ids[:, : request.top].tolist(), best.tolist(), strict=False):
            one["top_logprobs"] = list(map(entry, others, logprobs))
        del entries[: self.first]
        if request.is_chat:
            return {"content": entries}
        shown = [*map(bytes_of, self.prompt[min(self.first, 1) :]), *map(self.shown, range(self.count))]
        lengths = map(len, map(_Utf8("replace").decode, shown))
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


def _check_access(http: Request, api_key: str | None) -> None:
    """What can be held against a request before its body is read."""
    header, host = http.headers.get, http.headers.get("Host", "")
    if header("Origin") not in (None, f"http://{host}", f"https://{host}"):
        raise HTTPException(403, "requests from another site's pages are refused")
    # Another site can point its own name at this address, and then pass for the same origin. It lacks the key.
    if not api_key and not re.fullmatch(r"(localhost|[\d.]+|\[[\da-f:]+\])(:\d+)?", host.lower()):
        raise HTTPException(403, "reach this server as localhost or by its IP address, or start it with --api-key")
    has_key = hmac.compare_digest(header("Authorization", "").encode(), f"Bearer {api_key}".encode())
    if api_key and not has_key and http.scope["path"] != "/":
        raise HTTPException(401, "the API key is missing or wrong")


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


class _Connection(H11Protocol):
    """Close on a client that sends or reads nothing. uvicorn does so only between requests."""

    timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.wait()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self.wait()

    def pause_writing(self) -> None:
        super().pause_writing()
        self.wait()

    def wait(self) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = self.loop.call_later(_PATIENCE, self.give_up)

    def give_up(self) -> None:
        if not self.cycle or self.cycle.more_body or self.cycle.response_complete or self.flow.write_paused:
            self.transport.abort()


class Server(uvicorn.Server):
    """All but the model runs in one event loop. The model takes its steps on a thread, and never waits on a client."""

    def __init__(self, model: Model, args: Namespace) -> None:
        self.model, self.args = model, args
        self.decoder = Decoder(model, args.longest)
        self.scorer = ThreadPoolExecutor(1)  # one at a time, as scoring takes much memory
        self.requests: dict[_Request, asyncio.Task] = {}  # each with the task that waits for its end
        self.engine: asyncio.Task | None = None
        self.card = {
            "id": "jaxchat",
            "object": "model",
            "created": int(time.time()),
            "owned_by": "jaxchat",
            "checkpoint": "/".join(args.parent.resolve().parts[1:][-2:]),  # and no more of the machine's paths
            "stage": args.stage,
            "parameters": common.count_params(model.config),
            "context": model.config.context,
            "max_tokens": args.longest,
        }
        app = Starlette()
        app.add_route("/{path:path}", self.respond, ["GET", "POST"])
        headers = [("X-Frame-Options", "DENY")]
        super().__init__(
            uvicorn.Config(app, http=_Connection, headers=headers, log_level="warning", timeout_graceful_shutdown=5)
        )

    async def respond(self, http: Request) -> Response:
        try:
            _check_access(http, self.args.api_key)
            answer = await self.route(http)
            return JSONResponse(answer) if isinstance(answer, dict) else answer
        except Exception as error:
            return JSONResponse(*_error(error))

    async def route(self, http: Request) -> Response | dict:
        match http.method, http.scope["path"]:
            case "GET", "/":
                return HTMLResponse(string.Template(_PAGE.read_text("utf-8")).safe_substitute(vars(self.args)))
            case "GET", "/v1/models":
                return {"object": "list", "data": [self.card]}
            case "GET", "/v1/models/jaxchat":
                return self.card
            case "POST", "/v1/chat/completions" | "/v1/completions" as path:
                body = await _read_body(http)
                request = await run_in_threadpool(_Request, self.model, self.args, body, "chat" in path)
                return await self.complete(http, request)
            case "GET", "/tokenizer_info":  # this and the next are where lm-evaluation-harness finds its tokenizer
                return {"bos_token": "<|bos|>", "eos_token": "<|bos|>"}
            case "POST", "/tokenize":
                text, tokenizer = _take(await _read_body(http), "prompt", str), self.model.tokenizer
                return {"tokens": [tokenizer.special.bos] if text == "<|bos|>" else tokenizer.encode(text)}
        raise HTTPException(404, "the routes are POST /v1/chat/completions, POST /v1/completions, GET /v1/models")

    async def complete(self, http: Request, request: _Request) -> Response:
        """Hand a request to the model, and answer with its replies."""
        if len(self.requests) == _MAX_REQUESTS:
            raise HTTPException(429, f"{_MAX_REQUESTS} requests are already in the queue; try again soon")
        self.requests[request] = asyncio.create_task(self.watch(http, request))
        if not self.engine or self.engine.done():
            self.engine = asyncio.create_task(self.run_model())

        chat_kind = "chat.completion.chunk" if request.stream else "chat.completion"
        kind = chat_kind if request.is_chat else "text_completion"
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": "jaxchat"}
        headers = {"X-Dropped-Turns": str(request.dropped)} if request.dropped else {}
        if request.stream:
            return StreamingResponse(self.stream(request, head), 200, headers, "text/event-stream")
        choices = sorted([record async for record in request.records(self.scorer)], key=itemgetter("index"))
        return JSONResponse(head | {"choices": choices, "usage": request.usage()}, 200, headers)

    async def stream(self, request: _Request, head: dict) -> AsyncIterator[str]:
        if request.stream_usage:
            head["usage"] = None
        try:
            async for record in request.records(self.scorer):
                yield _event(head | {"choices": [record]})
            if request.stream_usage:
                yield _event(head | {"choices": [], "usage": request.usage()})
            yield "data: [DONE]\n\n"
        except Exception as error:
            yield _event(_error(error)[0])

    async def watch(self, http: Request, request: _Request) -> None:
        """Once the body is read, all that is left to hear is that the response is sent or that the client has left."""
        await http.receive()
        request.end(ClientDisconnect())
        del self.requests[request]

    async def run_model(self) -> None:
        """Take steps while any reply is wanted. A failure ends the requests that it hit, and the server goes on."""
        while choices := [one for each in self.requests if not each.error for one in each.choices if not one.finish]:
            try:
                await asyncio.to_thread(self.step, choices)
                for choice in choices:
                    choice.report()
            except Exception as error:
                for request in {choice.request for choice in choices}:
                    request.end(error)

    def step(self, choices: list[_Choice]) -> None:
        """Let those that wait join those that run, and add a few tokens to each."""
        for row in self.decoder.running:
            row.done = row not in choices
        running = self.decoder.running
        for choice in choices:
            # Every request may run one choice. Further ones leave most of the batch to other requests.
            has_one = any(other.request is choice.request for other in running)
            if choice.done or choice in running or (has_one and len(running) >= _MAX_REQUESTS // 4):
                continue
            if len(running) == _MAX_REQUESTS or not self.decoder.has_room([*running, choice]):
                break
            if self.decoder.join(choice):
                running.append(choice)
        if running:
            self.decoder.step()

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


@common.stage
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
        server.decoder.warm_up(chat.Row(server.model, chat.Prompt([0]), *chat.settings(args)), _MAX_REQUESTS)
        url = f"http://{args.host}:{listener.getsockname()[1]}"
        common.log(f"Chat at {url}, or point an OpenAI client at {url}/v1. Ctrl-C stops the server.")
        server.run([listener])


if __name__ == "__main__":
    common.run_script(main)
