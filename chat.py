"""Talk to a checkpoint.

python chat.py --from runs/demo/rl                        chat in the terminal
python chat.py --from runs/demo/rl -p "What is 6 * 7?"    print one reply
python chat.py --from runs/demo/base --raw -p "We must"   continue a text
python chat.py --from runs/demo/rl --serve                serve a chat page and OpenAI's API
"""

import argparse
import codecs
import contextlib
import hmac
import itertools
import json
import os
import queue
import random
import re
import select
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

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
    marks = dict.fromkeys(special.ends, b"")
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
    ends = model.tokenizer.special.ends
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


def _seed(args: argparse.Namespace) -> int:
    return random.getrandbits(64) if args.seed is None else args.seed


# ======================================================================================================================
# The terminal
# ======================================================================================================================


def _answer(model: Model, args: argparse.Namespace, history: list[_Turn], question: str) -> list[_Turn]:
    """Print the reply as it comes, and return the history with this turn in it."""
    sampling = Sampling(args.max_tokens, args.temperature, args.top_k, args.top_p, _seed(args))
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


# ======================================================================================================================
# The server
# ======================================================================================================================

_MAX_BODY = 2**20  # bytes
_MAX_REQUESTS = 32  # running or waiting
_MAX_REPLY = 1024  # tokens, unless --max-tokens is higher
_PATIENCE = 30  # seconds for which a client may send or read nothing

_HONOURED = "stream stream_options stop seed temperature top_k top_p max_tokens max_completion_tokens"
_IGNORED = "model user metadata store"  # they have no bearing on the reply
# Many clients always send these. They are accepted at the value that changes nothing.
_NEUTRAL: dict[str, Any] = {"n": 1, "best_of": 1, "echo": False, "frequency_penalty": 0, "presence_penalty": 0}
_NEUTRAL |= {"logprobs": False, "logit_bias": {}, "tools": [], "response_format": {"type": "text"}}


class _Request(NamedTuple):
    prompt: list[int]
    dropped: int  # turns
    sampling: Sampling
    ceiling: int  # on max_tokens. Every cache has room for it, so that max_tokens causes no compilation.
    stops: list[str]
    stream: bool
    stream_usage: bool


def _field(record: Any, name: str, kind: Any, default: Any = None, between: tuple[int, int] | None = None) -> Any:
    """A checked field of a JSON object, where null is the same as absent. With no default it is required."""
    value = record.get(name) if isinstance(record, dict) else None
    if value is None and default is not None:
        return default
    if not isinstance(value, kind) or (between and (isinstance(value, bool) or not between[0] <= value <= between[1])):
        limits = f", from {between[0]} to {between[1]}" if between else ""
        raise UserError(f"'{name}' must be given as {getattr(kind, '__name__', kind)}{limits}")
    return value


def _read_messages(tokenizer: common.Tokenizer, messages: list[Any]) -> tuple[list[_Turn], str]:
    """The turns and the system message."""
    system: list[str] = []
    texts: list[str] = []
    for index, message in enumerate(messages):
        role, content = _field(message, "role", str), _field(message, "content", str | list)
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if message.get("tool_calls") or any(_field(part, "type", str) != "text" for part in parts):
            raise UserError(f"messages[{index}] holds something other than text, which is not supported")
        is_system = role in ("system", "developer") and not texts
        if not is_system and role != (expected := "assistant" if len(texts) % 2 else "user"):
            raise UserError(f"messages[{index}] has the role {role!r} where the {expected}'s turn should come")
        (system if is_system else texts).append("".join(_field(part, "text", str) for part in parts))
    if len(texts) % 2 == 0:
        raise UserError("'messages' must end with a message from the user")
    answers = [*(_answer_tokens(tokenizer, text) for text in texts[1::2]), []]
    return list(map(_Turn, texts[::2], answers)), "\n\n".join(system)


def _answer_tokens(tokenizer: common.Tokenizer, text: str) -> list[int]:
    """Undo `_shown`, so that the model sees its earlier calls as calls."""
    spans = re.split(r"\[calculator: ([^\[\]]{0,500}) = ([^\[\] ]+)\] ?", text)
    parts = zip(itertools.cycle(["text", "python", "python_output"]), spans)
    content = [{"type": kind, "text": span} for kind, span in parts if (kind, span) != ("python_output", "error")]
    return tokenizer.render([{"role": "assistant", "content": content}]).tokens[2:].tolist()


def _read_request(model: Model, args: argparse.Namespace, data: bytes, is_chat: bool) -> _Request:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UserError(f"the body is not valid JSON: {error}") from None
    subject, kind = ("messages", list) if is_chat else ("prompt", str)
    source = _field(body, subject, kind)
    for name, value in body.items():
        if name not in f"{subject} {_HONOURED} {_IGNORED}".split() and value not in (None, _NEUTRAL.get(name)):
            raise UserError(f"'{name}' is not supported; leave it out")
    limit = _field(body, "max_tokens", int, args.max_tokens, (1, 2**31))
    ceiling = max(args.max_tokens, _MAX_REPLY)
    sampling = Sampling(
        min(_field(body, "max_completion_tokens", int, limit, (1, 2**31)), ceiling),
        _field(body, "temperature", float | int, args.temperature, (0, 2)),
        _field(body, "top_k", int, args.top_k, (0, 2**31)),
        _field(body, "top_p", float | int, args.top_p, (0, 1)),
        _field(body, "seed", int, _seed(args), (-(2**63), 2**64)) % 2**64,
    )
    stop = _field(body, "stop", str | list, [])
    stops = [stop] if isinstance(stop, str) else stop
    if len(stops) > 16 or not all(isinstance(stop, str) and stop for stop in stops):
        raise UserError("'stop' takes up to 16 strings, none of them empty")
    if is_chat:
        prompt, dropped = _chat_prompt(model, sampling, *_read_messages(model.tokenizer, source))
    else:
        prompt, dropped = _raw_prompt(model, sampling, source), 0
    stream_usage = _field(_field(body, "stream_options", dict, {}), "include_usage", bool, False)
    return _Request(prompt, dropped, sampling, ceiling, stops, _field(body, "stream", bool, False), stream_usage)


class _Server(ThreadingHTTPServer):
    """A thread for each connection, and one that runs the model. That one never waits on a client."""

    request_queue_size = 128

    def __init__(self, model: Model, args: argparse.Namespace) -> None:
        self.model, self.args, self.started = model, args, int(time.time())
        self.worker, self.places = ThreadPoolExecutor(1), threading.Semaphore(_MAX_REQUESTS)
        try:
            super().__init__((args.host, args.port), _Handler)
        except (OSError, OverflowError) as error:
            raise UserError(f"cannot listen on {args.host}:{args.port}: {error}. Change --host or --port.") from None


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

    def send_event(self, record: dict[str, Any]) -> None:
        self.wfile.write(f"data: {json.dumps(record)}\n\n".encode())

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        self.send(code, "application/json", json.dumps(_error(code, message)))

    def refusal(self) -> tuple[int, str] | None:
        """What can be held against a request before its body is read."""
        args, host, length = self.server.args, self.headers.get("Host", ""), self.headers.get("Content-Length", "")
        if self.headers.get("Origin") not in (None, f"http://{host}", f"https://{host}"):
            return 403, "requests from another site's pages are refused"
        # Another site can point its own name at this address, and then pass for the same origin. It lacks the key.
        if not args.api_key and not re.fullmatch(r"(localhost|[\d.]+|\[[\da-f:]+\])(:\d+)?", host.lower()):
            return 403, "reach this server as localhost or by its IP address, or start it with --api-key"
        given, wanted = self.headers.get("Authorization", ""), f"Bearer {args.api_key}"
        if args.api_key and self.path.startswith("/v1/") and not hmac.compare_digest(given.encode(), wanted.encode()):
            return 401, "the API key is missing or wrong"
        if self.command == "GET":
            return None
        if self.headers.get_content_type() != "application/json":
            return 415, "send the body with Content-Type: application/json"
        if not re.fullmatch("[0-9]{1,18}", length):
            return 411, "send the body with a Content-Length"
        return (413, f"the body is larger than {_MAX_BODY} bytes") if int(length) > _MAX_BODY else None

    def do_GET(self) -> None:
        if refusal := self.refusal():
            return self.send_error(*refusal)
        card = {"id": "jaxchat", "object": "model", "created": self.server.started, "owned_by": "jaxchat"}
        match self.command, self.path.partition("?")[0]:
            case "GET", "/":
                self.send(200, "text/html", _PAGE)
            case "GET", "/v1/models":
                self.send(200, "application/json", json.dumps({"object": "list", "data": [card]}))
            case "GET", "/v1/models/jaxchat":
                self.send(200, "application/json", json.dumps(card))
            case "POST", "/v1/chat/completions" | "/v1/completions" as path:
                self.complete(is_chat="chat" in path)
            case _:
                self.send_error(404, "the routes are POST /v1/chat/completions, POST /v1/completions, GET /v1/models")

    do_POST = do_GET

    def complete(self, is_chat: bool) -> None:
        """Check a request, queue it for the model, and relay the reply."""
        server, data = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        try:
            request = _read_request(server.model, server.args, data, is_chat)
        except UserError as error:
            return self.send_error(400, str(error))
        if not server.places.acquire(blocking=False):
            return self.send_error(429, f"{_MAX_REQUESTS} requests are already in the queue; try again soon")
        ready: queue.SimpleQueue[_Piece] = queue.SimpleQueue()
        unwanted = threading.Event()

        def generate() -> None:
            for piece in _reply(server.model, request.prompt, request.sampling, request.stops, request.ceiling):
                ready.put(piece)
                if unwanted.is_set():
                    return

        job = server.worker.submit(generate)
        job.add_done_callback(lambda _: server.places.release())
        try:
            self.respond(request, is_chat, self.receive(job, ready))
        except (OSError, CancelledError):
            return  # the client has gone, or the server is stopping
        except Exception as error:
            common.log(traceback.format_exc())
            message = f"generation failed: {error}"
            if request.stream:
                self.send_event(_error(500, message))
            else:
                self.send_error(500, message)
        finally:
            unwanted.set()
            job.cancel()

    def receive(self, job: Future[None], ready: queue.SimpleQueue[_Piece]) -> Iterator[_Piece]:
        """A job's pieces, for as long as the client is there."""
        readable = select.poll()
        readable.register(self.connection, select.POLLIN)
        while not job.done() or not ready.empty():
            if readable.poll(0) and not self.connection.recv(4096):
                raise ConnectionAbortedError
            with contextlib.suppress(queue.Empty):
                yield (piece := ready.get(timeout=0.1))
                if piece.finish:
                    return
        job.result()  # it ended with no last piece, so this raises its error

    def respond(self, request: _Request, is_chat: bool, pieces: Iterator[_Piece]) -> None:
        kind = "text_completion" if not is_chat else "chat.completion.chunk" if request.stream else "chat.completion"
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": "jaxchat"}

        def record(text: str, finish: str | None, has_role: bool) -> dict[str, Any]:
            message = {"role": "assistant", "content": text} if has_role else {"content": text}
            said = {"delta" if request.stream else "message": message} if is_chat else {"text": text}
            return head | {"choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish}]}

        if request.stream:
            self.send(200, "text/event-stream", dropped=request.dropped)
        texts: list[str] = []
        for piece in pieces:
            if request.stream:
                self.send_event(record(piece.text, piece.finish, has_role=not texts))
            texts.append(piece.text)
        read, written = len(request.prompt), len(texts)
        usage = {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}
        if not request.stream:
            whole = record("".join(texts), piece.finish, has_role=True) | usage
            return self.send(200, "application/json", json.dumps(whole), request.dropped)
        if request.stream_usage:
            self.send_event(head | {"choices": []} | usage)
        self.wfile.write(b"data: [DONE]\n\n")


def _error(status: int, message: str | None) -> dict[str, Any]:
    kind = "server_error" if status == 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": HTTPStatus(status).name.lower()}}


def _serve(model: Model, args: argparse.Namespace) -> None:
    with _Server(model, args) as server:
        url = f"http://{args.host}:{server.server_port}"
        common.log(f"Chat at {url}, or point an OpenAI client at {url}/v1. Ctrl-C stops the server.")
        try:
            server.serve_forever()
        finally:
            server.worker.shutdown(wait=False, cancel_futures=True)


_PAGE = r"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>jaxchat</title><link rel="icon" href="data:,">
<meta name="viewport" content="width=device-width, initial-scale=1, interactive-widget=resizes-content">
<style>
  :root { color-scheme: light dark; --accent: #2f6f62; --soft: #8882 }
  body { margin: 0 auto; max-width: 46rem; height: 100dvh; display: flex; flex-direction: column;
    font: 1rem/1.55 system-ui, sans-serif; background: light-dark(#fbfaf7, #191b1a) }
  header, form { display: flex; gap: .5rem; padding: 1rem; align-items: center }
  h1 { flex: 1; margin: 0; font-size: 1.2rem }
  main { flex: 1; overflow-y: auto; padding: 0 1rem; display: flex; flex-direction: column; gap: .9rem }
  main:empty::before { content: "Ask something. A small model is often wrong."; margin: auto; opacity: .6 }
  p { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere }
  p:empty::before { content: "…" }
  .user { align-self: end; max-width: 80%; padding: .5rem .9rem; border-radius: 1rem; background: var(--soft) }
  .notice { font-size: .85rem; color: light-dark(#94530c, #e0aa66) }
  .notice::first-letter { text-transform: uppercase }
  textarea, input, button { font: inherit; padding: .55rem .9rem; border: 1px solid #8886; border-radius: .8rem }
  textarea, input { flex: 1; min-width: 0; resize: none; field-sizing: content; max-height: 30dvh }
  button { background: none; cursor: pointer }
  #send { width: 5rem; border-color: var(--accent); background: var(--accent); color: white; align-self: end }
</style>
<header><h1>jaxchat</h1><input id="key" type="password" placeholder="API key" aria-label="API key" hidden>
  <button id="fresh">New chat</button></header>
<main id="log" aria-live="polite"></main>
<form id="form"><textarea id="box" rows="1" placeholder="Message" aria-label="Message" autofocus></textarea>
  <button id="send">Send</button></form>
<script>
const messages = [];
let running = null;
function show(kind, text, line = log.appendChild(document.createElement("p"))) {
  Object.assign(line, {className: kind, textContent: text}).scrollIntoView({block: "end"});
  return line;
}
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done;) {
    const lines = (rest + chunk.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) { if (line == "data: [DONE]") return; yield JSON.parse(line.slice(6)); }
  }
  throw Error("the connection was lost");
}
async function ask(question, line) {
  const response = await fetch("v1/chat/completions", {method: "POST", signal: running.signal,
    headers: {"Content-Type": "application/json", Authorization: "Bearer " + key.value},
    body: JSON.stringify({messages: [...messages, question], stream: true})});
  if (response.status == 401) key.hidden = false;
  if (!response.ok) throw (await response.json()).error;
  const dropped = messages.splice(0, 2 * response.headers.get("X-Dropped-Turns"));
  if (dropped.length) line.before(show("notice", "Older turns were dropped to fit the context."));
  for await (const {choices, error} of events(response)) {
    if (error) throw error;
    show("assistant", line.textContent + choices[0].delta.content, line);
    if (choices[0].finish_reason == "length") show("notice", "The reply was cut at the token limit.");
  }
}
form.onsubmit = async event => {
  event.preventDefault();
  if (running || !box.value.trim()) return running?.abort();
  const question = {role: "user", content: box.value.trim()};
  const asked = show("user", question.content), line = show("assistant", "");
  [running, box.value, send.textContent] = [new AbortController(), "", "Stop"];
  await ask(question, line).catch(error => show("notice", running.signal.aborted ? "Stopped." : error.message));
  if (line.textContent) messages.push(question, {role: "assistant", content: line.textContent});
  else { asked.remove(); line.remove(); box.value ||= question.content; }
  [running, send.textContent] = [null, "Send"];
};
fresh.onclick = () => { if (running) location.reload(); messages.length = 0; log.replaceChildren(); box.focus(); };
box.onkeydown = event => {
  if (event.key != "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) form.requestSubmit();
};
</script></html>
"""

# ======================================================================================================================
# Command line
# ======================================================================================================================


def _parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = common.Parser(__doc__)
    parser.flag("--from", Path, None, "a checkpoint, or a stage's folder", dest="parent", metavar="DIR", required=True)
    parser.add_argument("-p", "--prompt", action="append", help="reply and exit; repeat it for several turns")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no chat format")
    parser.flag("--temperature", common.at_least(0, float), 0.6, "0 always takes the likeliest token")
    parser.flag("--top-k", common.at_least(0), 50, "sample among this many tokens; 0 for all")
    parser.flag("--top-p", common.at_least(0, float), 1.0, "sample among the likeliest tokens, up to this probability")
    parser.flag("--max-tokens", common.at_least(1), 256, "the longest reply")
    parser.flag("--seed", common.at_least(0), None, "makes replies repeatable (default: a new one each time)")
    common.add_device_flags(parser, hosts=False)
    parser.add_argument("--serve", action="store_true", help="serve a chat page and OpenAI's API")
    parser.flag("--host", str, "127.0.0.1", "the address to serve on")
    parser.flag("--port", common.at_least(0), 8000, "the port to serve on; 0 for any free one")
    parser.add_argument(
        "--api-key", default=os.environ.get("JAXCHAT_API_KEY"), help="default: $JAXCHAT_API_KEY, if set"
    )
    args = parser.parse_args(argv)
    if args.serve and (args.prompt or args.raw):
        parser.error("--serve goes with neither -p nor --raw")
    if args.serve and args.api_key is not None and not re.fullmatch("[!-~]+", args.api_key):
        parser.error("the API key must be one or more ASCII characters, with no spaces")
    if args.top_p > 1:
        parser.error("--top-p is a probability, from 0 to 1")
    return args


@common.stage
def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_args(argv)
    checkpoint = common.load_checkpoint(args.parent)
    questions = args.prompt or ([] if args.serve or sys.stdin.isatty() else [_piped_prompt()])
    if not args.raw and not all(question.strip() for question in questions):
        raise UserError("the prompt is empty; give text with -p or on standard input, or chat in a terminal")
    common.start_jax()
    model = common.load_model(checkpoint, args.dtype)
    if args.serve:
        return _serve(model, args)
    if not questions:
        return _converse(model, args)
    history: list[_Turn] = []
    for question in questions:
        if len(questions) > 1:
            print(f"> {question}", flush=True)
        history = _answer(model, args, history, question)


if __name__ == "__main__":
    common.run_script(main)
