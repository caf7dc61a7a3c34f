"""chat.py --serve, through the official client, against servers that these tests start on 127.0.0.1."""

import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import openai
import pytest
import support
from test_chat import REPLY, SHOWN, S, reciting_checkpoint, turn

import chat
import common

HI = [{"role": "user", "content": "Hi"}]
WAIT = 120  # seconds after which a test has hung


@pytest.fixture(scope="module")
def model():
    return support.make_model(reciting_checkpoint())


@pytest.fixture
def serve(model, monkeypatch):
    """Starts a server with the given flags, and returns a client of it. `serve.server` is the server."""
    monkeypatch.delenv("JAXCHAT_API_KEY", raising=False)
    with contextlib.ExitStack() as stack:

        def serve(*flags):
            monkeypatch.setattr(sys, "argv", ["chat.py", "--from", ".", "--serve", "--port", "0", *map(str, flags)])
            serve.server = server = stack.enter_context(chat._Server(model, chat._parse_args(None)))
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.worker.shutdown)
            stack.callback(server.shutdown)
            return stack.enter_context(connect(server.server_port))

        yield serve


@pytest.fixture
def client(serve):
    return serve("--temperature", 0)


@pytest.fixture
def stream(monkeypatch):
    """Records the calls of the generator."""
    monkeypatch.setattr(common, "stream", mock.Mock(wraps=common.stream))
    return common.stream


def connect(port, key="secret"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    url = f"http://127.0.0.1:{port}/v1"
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=WAIT, http_client=direct)


def ask(client, messages=HI, **options):
    return client.chat.completions.create(model="jaxchat", messages=messages, **options)


def said(client, messages=HI, **options):
    return ask(client, messages, **options).choices[0].message.content


def send(client, body=None, headers=None, method="POST", path="/v1/chat/completions"):
    """Send a request as the official client never would, and return the connection."""
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=WAIT)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, body, {"Content-Type": "application/json"} | (headers or {}))
    return connection


def fetch(*args, **options):
    with contextlib.closing(send(*args, **options)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def last_prompt(stream):
    (prompt,) = stream.call_args.args[1].values()
    return prompt


def test_a_whole_reply(client):
    reply = ask(client, n=1, frequency_penalty=0.0, logprobs=None, user="me")
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", SHOWN, "stop")
    assert reply.usage.to_dict() == {"prompt_tokens": 6, "completion_tokens": len(REPLY), "total_tokens": 23}


def test_a_streamed_reply(client):
    *chunks, last = ask(client, stream=True, stream_options={"include_usage": True})
    for chunk in [*chunks, last]:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == SHOWN
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(REPLY) - 1) + ["stop"]
    assert (last.choices, last.usage) == ([], ask(client).usage)
    with client.chat.completions.stream(model="any", messages=HI) as events:
        message = events.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", SHOWN)
    assert fetch(client, {"messages": HI, "stream": True})[1].endswith('"stop"}]}\n\ndata: [DONE]\n\n')


@pytest.mark.parametrize(
    ("prompt", "options", "text", "finish", "tokens"),
    [
        ("A", {}, "abc", "stop", 4),
        ("A", {"max_tokens": 4}, "abc", "stop", 4),
        ("X", {"max_tokens": 5}, "YZXYZ", "length", 5),
        ("X", {"max_tokens": 5, "extra_body": {"max_completion_tokens": 2}}, "YZ", "length", 2),
        ("X", {}, ("YZX" * 100)[:256], "length", 256),
        ("X", {"max_tokens": 10**6}, ("YZX" * 400)[:1024], "length", 1024),
        ("X", {"stop": "XYZ"}, "YZ", "stop", 5),
        ("X", {"stop": ["XY", "ZXY"]}, "Y", "stop", 4),
        ("X", {"stop": ["ZXQ"], "max_tokens": 6}, "YZXYZX", "length", 6),
        ("o", {"stop": "😀"}, "k", "stop", 5),
    ],
    ids=range(10),
)
@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of this route
def test_completions_with_limits_and_stops(client, prompt, options, text, finish, tokens):
    reply = client.completions.create(model="jaxchat", prompt=prompt, **options)
    openai.types.Completion.model_validate(reply.to_dict())
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text, finish)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, tokens)
    chunks = list(client.completions.create(model="jaxchat", prompt=prompt, stream=True, **options))
    assert ("".join(chunk.choices[0].text for chunk in chunks), chunks[-1].choices[0].finish_reason) == (text, finish)


def test_models_and_the_page(client):
    assert list(client.models.list()) == [client.models.retrieve("jaxchat")]
    status, page = fetch(client, method="GET", path="/")
    assert (status, page[:15]) == (200, "<!doctype html>")
    assert not re.search(r"https?:|src=|url\(|innerHTML", page)


def test_system_messages_parts_and_earlier_calculator_calls(client, stream):
    parts = [{"type": "text", "text": "<|bos|>"}, {"type": "text", "text": "!"}]
    history = [{"role": "system", "content": "Be"}, *HI, ask(client).choices[0].message]
    ask(client, [*history, {"role": "user", "content": parts}])
    assert last_prompt(stream) == [S.bos, *turn("Be\n\nHi", REPLY), *turn("<|bos|>!")]
    ask(client, [*HI, {"role": "assistant", "content": "[calculator: 1/0 = error] no"}, *HI])
    failed = [S.python_start, *b"1/0", S.python_end, *b"no", S.assistant_end]
    assert last_prompt(stream) == [S.bos, *turn("Hi", failed), *turn("Hi")]


@pytest.mark.parametrize("streamed", [False, True])
def test_old_turns_are_dropped_with_a_header_and_the_system_message_stays(client, stream, streamed):
    messages = [{"role": "developer", "content": "Be"}]
    for digit in "0123456789":
        messages += [{"role": "user", "content": digit}, {"role": "assistant", "content": SHOWN}]
    raw = client.chat.completions.with_raw_response.create(model="jaxchat", messages=messages + HI, stream=streamed)
    list(raw.parse())
    assert raw.headers["X-Dropped-Turns"] == "9"
    assert last_prompt(stream) == [S.bos, *turn("Be\n\n9", REPLY), *turn("Hi")]


def test_sampling_settings_are_honoured_and_compile_nothing(serve, caplog):
    client = serve("--temperature", 50)
    greedy = said(client, temperature=0)
    with jax.log_compiles():  # holds in this thread only, which shows that the check can see a compilation
        jax.jit(lambda: 1)()
    assert "Compiling" in caplog.text
    caplog.clear()
    jax.config.update("jax_log_compiles", True)
    try:
        assert greedy == said(client, top_p=0.001) == said(client, extra_body={"top_k": 1}) == SHOWN
        assert said(client, seed=-1) == said(client, seed=-1) != said(client, seed=2)
        assert said(client) != said(client)
        for limit in (1, 40, 100, 700, 5000):
            assert ask(client, max_completion_tokens=limit, temperature=0).usage.completion_tokens == min(limit, 17)
    finally:
        jax.config.update("jax_log_compiles", False)
    assert "Compiling" not in caplog.text


def test_twenty_clients_at_once_each_get_what_they_would_alone(serve):
    client = serve("--temperature", 50, "--max-tokens", 30)
    alone = [said(client, seed=seed) for seed in range(20)]
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(lambda seed: said(client, seed=seed), range(20))) == alone
    assert len(set(alone)) > 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 2}, "'n' is not supported"),
        ({"tools": [{"type": "function"}]}, "'tools' is not supported"),
        ({"response_format": {"type": "json_object"}}, "'response_format' is not supported"),
        ({"prompt": "x"}, "'prompt' is not supported"),
        ({"temprature": 1}, "'temprature' is not supported"),
        ({"temperature": "1"}, "'temperature' must be"),
        ({"temperature": 3}, "from 0 to 2"),
        ({"top_p": -0.1}, "from 0 to 1"),
        ({"max_tokens": 0}, "'max_tokens' must be"),
        ({"max_tokens": True}, "'max_tokens' must be"),
        ({"seed": 1.5}, "'seed' must be"),
        ({"stop": [""]}, "none of them empty"),
        ({"messages": None}, "'messages' must be given"),
        ({"messages": []}, "must end with a message from the user"),
        ({"messages": ["Hi"]}, "'role' must be given"),
        ({"messages": HI + HI}, "assistant's turn should come"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "user's turn should come"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "other than text"),
        ({"messages": [{"role": "user", "content": "x" * 45}]}, "too long"),
    ],
)
def test_what_is_unsupported_or_wrong_is_refused(client, options, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        ask(client, extra_body=options)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"body": "{"}, 400),
        ({"body": b"\xff"}, 400),
        ({"body": "[]"}, 400),
        ({"body": "[" * 100_000}, 400),
        ({"body": {"messages": HI, "temperature": float("nan")}}, 400),
        ({"headers": {"Origin": "http://other.example"}}, 403),
        ({"headers": {"Origin": "http://127.0.0.1"}}, 403),  # another port is another site
        ({"headers": {"Origin": "null"}}, 403),
        ({"headers": {"Host": "other.example", "Origin": "http://other.example"}}, 403),
        ({"path": "/v1/embeddings"}, 404),
        ({"headers": {"Content-Length": "-1"}}, 411),
        ({"body": iter([b"{}"])}, 411),
        ({"headers": {"Content-Type": "text/plain"}}, 415),
        ({"method": "OPTIONS"}, 501),
    ],
)
def test_bad_requests_and_other_sites_never_reach_the_model(client, stream, options, status):
    found, text = fetch(client, **{"body": {"messages": HI}} | options)
    assert found == status
    assert json.loads(text)["error"]["message"]
    stream.assert_not_called()


def test_the_body_limit(client):
    body = json.dumps({"messages": HI}).ljust(2**20)
    assert [fetch(client, text)[0] for text in (body, body + " ", body * 20)] == [200, 413, 413]


def test_it_listens_on_loopback_and_serves_its_own_page(serve):
    client = serve()
    assert serve.server.server_address[0] == "127.0.0.1"
    assert fetch(client, {"messages": HI}, {"Host": "localhost:1", "Origin": "http://localhost:1"})[0] == 200


def test_the_api_key(serve):
    client = serve("--api-key", "secret", "--temperature", 0)
    assert said(client) == SHOWN
    with pytest.raises(openai.AuthenticationError):
        ask(client.with_options(api_key="wrong"))
    assert [fetch(client, method="GET", path=path)[0] for path in ("/", "/v1/models")] == [200, 401]
    assert fetch(client, {"messages": HI}, {"Host": "mine.example", "Authorization": "Bearer secret"})[0] == 200


def test_mistakes_in_starting(serve):
    port = serve().base_url.port
    for flags, message in [(["--port", port], "cannot listen"), (["--api-key", ""], "API key"), (["--raw"], "neither")]:
        with pytest.raises(common.UserError, match=message):
            serve(*flags)


def test_a_full_queue_gives_429_and_those_who_leave_it_make_room(serve, client, stream):
    busy = threading.Event()
    serve.server.worker.submit(busy.wait, WAIT)
    try:
        waiting = [ask(client, stream=True) for _ in range(32)]
        with pytest.raises(openai.RateLimitError):
            ask(client)
        for response in waiting[1:]:
            response.close()
        assert all(serve.server.places.acquire(timeout=WAIT) for _ in range(31))
    finally:
        busy.set()
    assert "".join(chunk.choices[0].delta.content for chunk in waiting[0]) == SHOWN
    assert stream.call_count == 1


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_ends_its_reply(client, monkeypatch, streamed):
    started, ended = threading.Event(), threading.Event()

    def endless(*_):
        started.set()
        try:
            while not ended.wait(0.001):
                yield chat._Piece(0, "x", None)
        finally:
            ended.set()

    monkeypatch.setattr(chat, "_reply", endless)
    with contextlib.closing(send(client, {"messages": HI, "stream": streamed})):
        assert started.wait(WAIT)
    in_time = ended.wait(WAIT)
    ended.set()
    assert in_time


def test_clients_that_stall_hold_up_no_one(client, monkeypatch):
    monkeypatch.setattr(chat._Handler, "timeout", None)
    flood = [chat._Piece(0, "x" * 2**20, None)] * 32 + [chat._Piece(0, "", "stop")]  # more than a socket holds
    with contextlib.ExitStack() as stack:
        stack.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port)))
        stack.enter_context(contextlib.closing(send(client, "{", {"Content-Length": "100"})))
        with mock.patch.object(chat, "_reply", return_value=flood):
            unread = stack.enter_context(ask(client, stream=True))
            next(unread)
        assert said(client) == SHOWN


def test_a_silent_client_is_cut_off(client, monkeypatch):
    monkeypatch.setattr(chat._Handler, "timeout", 0.05)
    with socket.create_connection(("127.0.0.1", client.base_url.port), WAIT) as silent:
        assert silent.recv(1) == b""


def test_a_failure_of_the_model_is_reported_and_the_server_goes_on(client):
    with mock.patch.object(common, "stream", side_effect=RuntimeError("no memory")):
        with pytest.raises(openai.InternalServerError, match="no memory"):
            ask(client)
        with pytest.raises(openai.APIError, match="no memory"):
            list(ask(client, stream=True))
    assert said(client) == SHOWN


def test_the_script_serves_until_it_is_interrupted(tmp_path, monkeypatch):
    common.save_checkpoint(tmp_path / "model", reciting_checkpoint())
    monkeypatch.setenv("JAXCHAT_API_KEY", "secret")
    command = support.command("chat", "--from", tmp_path / "model", "--serve", "--port", 0)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(found[1] for line in process.stderr if (found := re.search(r"127\.0\.0\.1:(\d+)", line)))
            with connect(port) as client:
                assert said(client, temperature=0) == SHOWN
                assert fetch(client, {"messages": HI})[0] == 401
            process.send_signal(signal.SIGINT)
            assert process.wait(WAIT) == 130
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
