"""tools/serve.py, through the official client, against servers that these tests start on 127.0.0.1."""

import contextlib
import http.client
import json
import re
import runpy
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import openai
import pytest
import support
from serving_support import (
    DECODER,
    REPLY,
    SERVE,
    SHOWN,
    TOKENIZER,
    WAIT,
    S,
    reciting_checkpoint,
    serving,
    stepping,
    turn,
    wait_until,
    wordy_checkpoint,
)

import chat
import common
import core_eval

HI = [{"role": "user", "content": "Hi"}]
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions


@pytest.fixture(scope="module")
def model():
    return support.make_model(reciting_checkpoint())


@pytest.fixture
def serve(model):
    """Starts a server with the given flags, and returns a client of it. `serve.server` is the server."""
    with contextlib.ExitStack() as stack:

        def serve(*flags, model=model):
            serve.server = stack.enter_context(serving(model, *flags))
            return stack.enter_context(connect(serve.server.port))

        yield serve


@pytest.fixture(scope="module")
def random_model():
    """Its next token depends on all those before, so a wrong cache shows."""
    return support.make_model(support.random_checkpoint(depth=1))


@pytest.fixture
def client(serve):
    return serve("--temperature", 0)


@pytest.fixture
def joined(monkeypatch):
    """The rows that have reached the model."""
    rows, join = [], DECODER.Decoder.join
    monkeypatch.setattr(DECODER.Decoder, "join", lambda decoder, row: rows.append(row) or join(decoder, row))
    return rows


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


def complete(client, prompt, **options):
    return client.completions.create(model="jaxchat", prompt=prompt, **options)


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content for chunk in chunks)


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
    assert len(chunks) > 4 and [chunk.choices[0].finish_reason for chunk in chunks[:-1]] == [None] * (len(chunks) - 1)
    assert (last.choices, last.usage) == ([], ask(client).usage)
    with client.chat.completions.stream(model="any", messages=HI) as events:
        message = events.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", SHOWN)
    assert all(chunk.to_dict()["usage"] is None for chunk in chunks)
    assert fetch(client, {"messages": HI, "stream": True})[1].endswith('"stop"}]}\n\ndata: [DONE]\n\n')


@pytest.mark.parametrize(
    ("prompt", "options", "text", "finish", "tokens"),
    [
        ("A", {}, "abc", "stop", 4),
        ("A", {"max_tokens": 4}, "abc", "stop", 4),
        ("A", {"stop": "", "extra_body": {"top_k": -1}}, "abc", "stop", 4),
        ("X", {"max_tokens": 5}, "YZXYZ", "length", 5),
        ("X", {"max_tokens": 5, "extra_body": {"max_completion_tokens": 2}}, "YZ", "length", 2),
        ("X", {}, ("YZX" * 100)[:256], "length", 256),
        ("X", {"max_tokens": 10**6}, ("YZX" * 400)[:1024], "length", 1024),
        ("X", {"stop": "XYZ"}, "YZ", "stop", 5),
        ("X", {"stop": ["XY", "ZXY"]}, "Y", "stop", 4),
        ("X", {"stop": ["ZXQ"], "max_tokens": 6}, "YZXYZX", "length", 6),
        ("o", {"stop": "😀"}, "k", "stop", 5),
    ],
    ids=range(11),
)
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


def test_system_messages_parts_and_earlier_calculator_calls(client, joined):
    parts = [{"type": "text", "text": "<|bos|>"}, {"type": "text", "text": "!"}]
    history = [{"role": "system", "content": "Be"}, *HI, ask(client).choices[0].message]
    ask(client, [*history, {"role": "user", "content": parts}])
    assert joined[-1].prompt == [S.bos, *turn("Be\n\nHi", REPLY), *turn("<|bos|>!")]
    ask(client, [*HI, {"role": "assistant", "content": "[calculator: 1/0 = error] no"}, *HI])
    failed = [S.python_start, *b"1/0", S.python_end, *b"no", S.assistant_end]
    assert joined[-1].prompt == [S.bos, *turn("Hi", failed), *turn("Hi")]


@pytest.mark.parametrize("streamed", [False, True])
def test_old_turns_are_dropped_with_a_header_and_the_system_message_stays(client, joined, streamed):
    messages = [{"role": "developer", "content": "Be"}]
    for digit in "0123456789":
        messages += [{"role": "user", "content": digit}, {"role": "assistant", "content": SHOWN}]
    raw = client.chat.completions.with_raw_response.create(model="jaxchat", messages=messages + HI, stream=streamed)
    list(raw.parse())
    assert raw.headers["X-Dropped-Turns"] == "9"
    assert joined[-1].prompt == [S.bos, *turn("Be\n\n9", REPLY), *turn("Hi")]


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


# ---- What clients send


def test_open_webuis_default_request(client):
    """It offers its own tools with every message, and then asks for a title in a prompt of some 300 tokens."""
    clock = {"name": "get_current_timestamp", "description": "The time", "parameters": {"type": "object"}}
    body = {"model": "jaxchat", "messages": HI, "stream": True, "tools": [{"type": "function", "function": clock}]}
    status, text = fetch(client, body, {"Authorization": "Bearer ", "X-OpenWebUI-User-Role": "admin"})
    events = [json.loads(line.removeprefix("data: ")) for line in text.split("\n\n")[:-2]]
    assert (status, "".join(event["choices"][0]["delta"]["content"] for event in events)) == (200, SHOWN)
    assert said(client, stream=False, max_completion_tokens=1000) == SHOWN
    with pytest.raises(openai.BadRequestError, match="too long"):  # for this context; cutting it would change it
        ask(client, [{"role": "user", "content": "Give this chat a title. " * 13}], max_completion_tokens=1000)


def test_options_that_change_nothing(client, capsys):
    SERVE._note_ignored.cache_clear()
    neutral = {"n": 1, "best_of": 1, "presence_penalty": 0, "logit_bias": {}, "logprobs": False, "echo": False}
    neutral |= {
        "repetition_penalty": 1.0,
        "min_p": 0,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "suffix": None,
    }
    for choice in (ask(client, extra_body=neutral).choices[0], complete(client, "A", extra_body=neutral).choices[0]):
        assert (choice.finish_reason, choice.logprobs) == ("stop", None)
    assert re.findall("'(.*)' is ignored", capsys.readouterr().err) == ["parallel_tool_calls"]


@pytest.mark.parametrize(
    ("roles", "turns"),
    [
        ("assistant user", [("", "0"), ("1", None)]),
        ("system assistant user", [("0\n\n", "1"), ("2", None)]),
        ("user user", [("0\n\n1", None)]),
        ("user assistant assistant system user", [("0", "1\n\n2"), ("3\n\n4", None)]),
    ],
)
def test_messages_out_of_turn(client, joined, roles, turns):
    assert said(client, [{"role": role, "content": str(at)} for at, role in enumerate(roles.split())]) == SHOWN
    rendered = [turn(question, [*answer.encode(), S.assistant_end] if answer else []) for question, answer in turns]
    assert joined[-1].prompt == sum(rendered, [S.bos])


@pytest.mark.parametrize("prompts", [["A", "ob"], [[*b"A"], [S.bos, *b"ob"]]])
def test_lists_of_prompts_and_token_ids(client, joined, prompts):
    reply = complete(client, prompts, n=2)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(["abc", "abc", "c", "c"]))
    assert [row.prompt for row in joined] == [[S.bos, *b"A"]] * 2 + [[S.bos, *b"ob"]] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 12)
    assert [choice.text for choice in complete(client, prompts[0], echo=True).choices] == ["Aabc"]


def test_several_choices_differ_and_stream_as_they_read_whole(serve):
    client = serve("--temperature", 50, "--max-tokens", 9, "--seed", 0)
    whole = [choice.message.content for choice in ask(client, n=20).choices]
    assert len(set(whole)) == 20 and whole[0] == said(client)
    with client.chat.completions.stream(model="jaxchat", messages=HI, n=20) as events:
        list(events)
        assert [choice.message.content for choice in events.current_completion_snapshot.choices] == whole
    assert len({choice.text for choice in complete(client, ["A", "A"]).choices}) == 2


def test_echoed_logprobs_are_core_evals(serve, random_model):
    client, tokens = serve(model=random_model), [*"naïve text, ".encode() * 4, *b"the whole 0"]
    assert len(tokens) + 1 == random_model.config.context
    found = complete(client, tokens, echo=True, logprobs=2, max_tokens=1, temperature=0).choices[0].logprobs
    options = [core_eval.Option(np.array([S.bos, *tokens]), start) for start in (1, 40)]
    for option, score in zip(options, core_eval._scorer(random_model, 1).score([options])[0], strict=True):
        assert np.mean(found.token_logprobs[option.start - 1 : -1]) == pytest.approx(-score.loss, abs=1e-5)
    assert found.tokens[:5] == ["n", "a", "\\xc3", "\\xaf", "v"]
    assert found.text_offset[:6] == [0, 1, 2, 2, 3, 4]
    assert [top[name] for name, top in zip(found.tokens, found.top_logprobs, strict=True)] == found.token_logprobs
    assert {len(top) for top in found.top_logprobs} == {2, 3}
    # The harness calls a token greedy if this holds exactly.
    assert found.token_logprobs[-1] == max(found.top_logprobs[-1].values())
    assert found.token_logprobs[0] < max(found.top_logprobs[0].values())

    (only,) = complete(client, [S.bos, *tokens], echo=True, logprobs=0, max_tokens=0).choices
    assert (only.text, only.finish_reason) == (TOKENIZER.decode([S.bos, *tokens]), "length")
    assert only.logprobs.token_logprobs == pytest.approx([None, *found.token_logprobs[:-1]], abs=1e-5)


def test_a_replys_logprobs(client, model):
    (choice,) = ask(client, logprobs=True, top_logprobs=3).choices
    openai.types.chat.chat_completion.Choice.model_validate(choice.to_dict())
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == TOKENIZER.decode(REPLY)
    losses = common.score_tokens(model, [S.bos, *turn("Hi", REPLY)])[-len(REPLY) :]
    assert [entry.logprob for entry in entries] == pytest.approx(-losses, abs=1e-5)
    assert [entry.top_logprobs[0].token for entry in entries] == [entry.token for entry in entries]
    assert [entry.top_logprobs[0].logprob for entry in entries] == pytest.approx(-losses, abs=1e-5)
    assert {len(entry.top_logprobs) for entry in entries} == {3}
    assert list(ask(client, logprobs=True, top_logprobs=3, stream=True))[-1].choices[0].logprobs.to_dict() == (
        choice.logprobs.to_dict()
    )
    cut = complete(client, "X", stop="X", logprobs=1).choices[0]
    assert (cut.text, cut.logprobs.tokens, cut.logprobs.text_offset) == ("YZ", ["Y", "Z", "X"], [1, 2, 3])


def test_the_tokenizer_keeps_a_special_token_in_a_text_as_text(client):
    name = json.loads(fetch(client, method="GET", path="/tokenizer_info")[1])["bos_token"]
    for text, tokens in [(name, [S.bos]), (f"a{name}", [*b"a<|bos|>"])]:
        assert json.loads(fetch(client, {"prompt": text}, path="/tokenize")[1]) == {"tokens": tokens}


# ---- Batching

SETTINGS = [(0, 50, 1), (1, 50, 1), (1, 0, 1), (2, 100, 0.9), (0.6, 5, 0.8)]


def test_clients_at_once_each_get_what_they_would_alone(serve, random_model):
    client = serve("--max-tokens", 30, model=random_model)

    def reply(seed):
        temperature, top_k, top_p = SETTINGS[seed % len(SETTINGS)]
        options = {"temperature": temperature, "top_p": top_p, "extra_body": {"top_k": top_k}}
        return ask(client, [{"role": "user", "content": "x" * seed}], seed=seed, stream=True, **options)

    alone = [text_of(reply(seed)) for seed in range(20)]
    with stepping():
        together = [reply(seed) for seed in range(20)]
    assert list(map(text_of, together)) == alone
    assert len(set(alone)) > 15


def test_no_first_token_waits_for_another_reply_to_end(client, joined):
    with stepping() as steps, contextlib.ExitStack() as stack:
        for count in (128, 1, 1, 1, 1, 1, 1, 1):
            before = len(joined)
            chunks = stack.enter_context(complete(client, "X", n=count, max_tokens=1000, stream=True))
            steps.release(3)
            assert next(chunks).choices[0].text == "YZXY"
            assert len(joined) > before
        assert len(joined) == 8 + 7 and not any(row.done for row in joined)


def test_a_request_for_several_choices_is_not_starved_by_others(client, joined):
    with stepping() as steps, contextlib.ExitStack() as stack:
        for count, limit in [*[(1, 1000)] * 8, (2, 1)]:
            chunks = stack.enter_context(complete(client, "X", n=count, max_tokens=limit, stream=True))
            steps.release(6)
            next(chunks)
        wait_until(lambda: len(joined) == 8 + 2)
        assert not any(row.done for row in joined[:8])


def test_a_seeded_reply_does_not_depend_on_its_place_in_a_list(serve, random_model):
    client = serve(model=random_model)
    alone, listed = (client.completions.create(model="x", prompt=p, seed=1, max_tokens=8) for p in (["a"], ["b", "a"]))
    assert alone.choices[0].text == listed.choices[1].text


def test_rows_wait_when_their_cache_would_not_fit(client, joined, monkeypatch):
    monkeypatch.setattr(common, "cache_room", lambda *_: 2 * 32 * 2 * 32 * 4)  # two rows of 32 positions
    step, most = DECODER.Decoder.step, []
    monkeypatch.setattr(DECODER.Decoder, "step", lambda decoder: most.append(len(decoder.running)) or step(decoder))
    assert [choice.text for choice in complete(client, "X", n=5, max_tokens=6).choices] == ["YZXYZX"] * 5
    assert max(most) == 2


# ---- Refusals and limits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 129}, "'n' must be"),
        ({"tools": [{"type": "function"}], "tool_choice": "required"}, "'tool_choice' is not supported"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "'tool_choice' is not supported"),
        ({"presence_penalty": 2.5}, "from -2 to 2"),
        ({"repetition_penalty": 0}, "'repetition_penalty' must be"),
        ({"ignore_eos": True}, "'ignore_eos' is not supported"),
        ({"logit_bias": {"1": 5}}, "'logit_bias' is not supported"),
        ({"echo": True}, "'echo' is not supported"),
        ({"logprobs": True, "top_logprobs": 21}, "from 0 to 20"),
        ({"response_format": {"type": "json_object"}}, "'response_format' is not supported"),
        ({"temperature": "1"}, "'temperature' must be"),
        ({"temperature": 3}, "from 0 to 2"),
        ({"top_p": -0.1}, "from 0 to 1"),
        ({"max_tokens": 0}, "'max_tokens' must be"),
        ({"max_tokens": True}, "'max_tokens' must be"),
        ({"seed": 1.5}, "'seed' must be"),
        ({"stop": [""]}, "none of them empty"),
        ({"messages": None}, "'messages' must be given"),
        ({"messages": []}, "must hold a message from the user"),
        ({"messages": ["Hi"]}, "'role' must be given"),
        ({"messages": [{"role": "system", "content": "x"}]}, "must hold a message from the user"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "a tool's call or result"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}, *HI]}, "a tool's call or result"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "other than text"),
        ({"messages": [{"role": "user", "content": "x" * 45}]}, "too long"),
    ],
)
def test_what_is_unsupported_or_wrong_is_refused(client, options, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        ask(client, extra_body=options)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize("prompt", [[], [[]], [265], [-1], [1.0], [True], [1, "a"], ["a", 1], ["a"] * 129, [1] * 64])
def test_a_wrong_prompt_is_refused(client, joined, prompt):
    with pytest.raises(openai.BadRequestError, match="token ids|128 replies|too long"):
        complete(client, prompt, max_tokens=1)
    assert not joined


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
        ({"method": "GET"}, 404),
        ({"headers": {"Content-Type": "text/plain"}}, 415),
    ],
)
def test_bad_requests_and_other_sites_never_reach_the_model(client, joined, options, status):
    found, text = fetch(client, **{"body": {"messages": HI}} | options)
    assert found == status
    assert json.loads(text)["error"]["message"]
    assert not joined


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"headers": {"Content-Length": "-1"}}, 400),
        ({"body": b"zz\r\n", "headers": {"Transfer-Encoding": "chunked"}}, 400),
        ({"method": "OPTIONS"}, 405),
    ],
)
def test_broken_http_and_a_browsers_preflight_are_refused(client, joined, options, status):
    assert fetch(client, **{"body": {"messages": HI}} | options)[0] == status
    assert not joined


def test_the_body_limit(client):
    body = json.dumps({"messages": HI}).ljust(2**20)
    assert [fetch(client, text)[0] for text in (body, body + " ", body * 20)] == [200, 413, 413]
    assert fetch(client, body * 20, {"Connection": "close"})[0] == 413
    for text, status in ((body, 200), (body + " ", 413)):
        assert fetch(client, (text[at : at + 9999].encode() for at in range(0, len(text), 9999)))[0] == status


def test_it_listens_on_loopback_and_serves_its_own_page(serve):
    client = serve()
    assert serve.server.args.host == "127.0.0.1"
    assert fetch(client, {"messages": HI}, {"Host": "localhost:1", "Origin": "http://localhost:1"})[0] == 200


def test_the_api_key(serve):
    client = serve("--api-key", "secret", "--temperature", 0)
    assert said(client) == SHOWN
    with pytest.raises(openai.AuthenticationError):
        ask(client.with_options(api_key="wrong"))
    assert [fetch(client, method="GET", path=path)[0] for path in ("/", "/v1/models", "/tokenizer_info")] == [
        200,
        401,
        401,
    ]
    assert fetch(client, {"messages": HI}, {"Host": "mine.example", "Authorization": "Bearer secret"})[0] == 200


def test_mistakes_in_starting(serve):
    taken = ["--port", serve().base_url.port]
    for flags, message in [(taken, "cannot listen"), (["--api-key", ""], "API key"), (["-p", "Hi"], "-p Hi")]:
        with pytest.raises(common.UserError, match=message):
            chat.main(["--from", ".", "--serve", *flags])


def test_a_missing_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(SERVE, "_PAGE", tmp_path / "chat.html")
    with pytest.raises(common.UserError, match="tools/chat.html; copy it into"):
        SERVE.main(["--from", ".", "--port", 0])
    monkeypatch.setattr(common, "_TOOLS", tmp_path)
    with pytest.raises(common.UserError, match="tools/decoder.py; copy it into"):
        runpy.run_path(SERVE.__file__)


@pytest.mark.parametrize("package", ["uvicorn", "starlette.applications"])
def test_a_missing_package_gets_one_line(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit, match="^[^\n]*pip install starlette uvicorn$"):
        runpy.run_path(SERVE.__file__)


def test_a_full_queue_gives_429_and_those_who_leave_it_make_room(serve, client):
    with stepping():
        waiting = [ask(client, stream=True) for _ in range(32)]
        with pytest.raises(openai.RateLimitError):
            ask(client)
        for response in waiting[1:]:
            response.close()
        wait_until(lambda: len(serve.server.requests) == 1)
    assert text_of(waiting[0]) == SHOWN


def test_32_clients_that_ask_again_at_once_are_never_refused(client):
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(lambda _: said(client), range(96))) == [SHOWN] * 96


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_ends_its_replies(serve, client, joined, streamed):
    with stepping() as steps:
        with contextlib.closing(send(client, {"prompt": "X", "n": 20, "stream": streamed}, path="/v1/completions")):
            wait_until(lambda: len(joined) == 8)
        wait_until(lambda: not serve.server.requests)
        steps.release()
        wait_until(serve.server.engine.done)
    assert said(client) == SHOWN
    assert [len(row.reply.tokens) for row in joined] == [4] * 8 + [len(REPLY)]


@contextlib.contextmanager
def stalling(client):
    """Clients that send nothing, half a request's head or half its body, and one that reads nothing."""
    with contextlib.ExitStack() as stack:
        for sent in (b"", b"POST / HT"):
            stack.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port))).sendall(sent)
        stack.enter_context(contextlib.closing(send(client, "{", {"Content-Length": "100"})))
        with mock.patch.object(SERVE, "_event", lambda record: "x" * 2**23):  # more than a socket holds
            unread = stack.enter_context(contextlib.closing(send(client, {"messages": HI, "stream": True})))
            assert stack.enter_context(unread.getresponse()).read(1) == b"x"
        yield


def test_clients_that_stall_hold_up_no_one(serve, client, monkeypatch):
    monkeypatch.setattr(SERVE, "_PATIENCE", 10 * WAIT)
    with stalling(client):
        assert said(client) == SHOWN
        assert len(serve.server.server_state.connections) == 5


@pytest.mark.parametrize("limit", range(1, 7))
def test_the_joined_stream_equals_the_whole_decode_wherever_a_character_is_cut(client, limit):
    chunks = client.completions.create(model="jaxchat", prompt="o", max_tokens=limit, stream=True)
    pieces = [chunk.choices[0] for chunk in chunks]
    assert "".join(piece.text for piece in pieces) == "k😀!".encode()[:limit].decode(errors="replace")
    assert [piece.finish_reason for piece in pieces] == [None] * ((limit - 1) // 4) + ["length"]


def test_a_silent_client_is_cut_off_but_not_one_that_waits_for_the_model(serve, client, monkeypatch):
    monkeypatch.setattr(SERVE, "_PATIENCE", 0.5)
    connections = serve.server.server_state.connections
    with stalling(client):
        wait_until(lambda: not connections and not serve.server.requests)
    with stepping():
        waiting = ask(client, stream=True)
        with socket.create_connection(("127.0.0.1", client.base_url.port), WAIT) as later:
            assert later.recv(1) == b""
    assert text_of(waiting) == SHOWN


def test_a_failure_of_the_model_is_reported_and_the_server_goes_on(client):
    with mock.patch.object(common, "advance", side_effect=RuntimeError("no memory")):
        with pytest.raises(openai.InternalServerError, match="no memory"):
            ask(client)
        with pytest.raises(openai.APIError, match="no memory"):
            list(ask(client, stream=True))
    assert said(client) == SHOWN


def test_a_failure_to_score_one_reply_ends_no_other(client):
    with stepping() as steps, mock.patch.object(SERVE, "_rank", side_effect=RuntimeError("no memory")):
        failed, spared = ask(client, max_tokens=1, logprobs=True, stream=True), ask(client, stream=True)
        steps.release(2)
        with pytest.raises(openai.APIError, match="no memory"):
            list(failed)
    assert text_of(spared) == SHOWN


def test_an_unknown_option_is_ignored_and_named_once(client, capsys):
    SERVE._note_ignored.cache_clear()
    extras = {"reasoning_effort": "none", "ignore_eos": False, "prompt_cache_retention": "24h", "temprature": 2}
    assert said(client, extra_body=extras) == said(client, extra_body=extras) == SHOWN
    assert re.findall("'(.*)' is ignored", capsys.readouterr().err) == sorted(extras.keys() - {"ignore_eos"})


def test_a_last_message_from_the_assistant_is_continued(client, joined):
    assert said(client, [*HI, {"role": "assistant", "content": "So o"}]) == "k😀!"
    assert joined[-1].prompt == [S.bos, *turn("Hi", b"So o")]
    for cut in ("[calculator: 6*", "[calculator: 6*7 = 4"):
        with pytest.raises(openai.BadRequestError, match="within a calculator call"):
            ask(client, [*HI, {"role": "assistant", "content": cut}])


def test_a_reply_that_waits_to_be_scored_when_the_server_stops_ends_in_an_error(serve, client, joined):
    stopped = threading.Event()
    serve.server.scorer.submit(stopped.wait, WAIT)
    chunks = complete(client, "A", echo=True, logprobs=1, max_tokens=1, stream=True)
    wait_until(lambda: joined and joined[0].finish)
    serve.server.should_exit = True
    wait_until(lambda: joined[0].request.error)
    stopped.set()
    with pytest.raises(openai.APIError, match="stopped before the reply ended"):
        list(chunks)


def test_penalties_come_from_the_request_or_else_the_flags(serve, joined):
    client = serve("--presence-penalty", 0.5)
    ask(client, max_tokens=1, frequency_penalty=-1, extra_body={"repetition_penalty": 2})
    assert joined[0].penalties == chat.Penalties(frequency=-1, presence=0.5, repetition=2)


def test_decomposed_accents_are_read_as_composed(client, joined):
    for text in ("e\u0301", "\xe9"):
        ask(client, [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")])
        complete(client, text, max_tokens=1)
    assert [row.prompt for row in joined[:2]] == [row.prompt for row in joined[2:]]


def test_a_last_space_is_continued_with_a_word_and_not_sent_twice(serve):
    client = serve("--temperature", 0, model=support.make_model(wordy_checkpoint()))
    assert [choice.text for choice in complete(client, ["A", "A ", "C", "C "]).choices] == [" by", "by", ",", "by"]
    assert complete(client, [*b"A "]).choices[0].text == "1"


@pytest.mark.parametrize("options", [{"echo": True}, {"logprobs": 0}])
def test_a_prompt_that_is_scored_or_tokenized_stays_as_it_was_given(client, joined, options):
    text = "e\u0301 "
    (choice,) = complete(client, text, max_tokens=0, **options).choices
    assert choice.text == (text if "echo" in options else "")
    complete(client, text, max_tokens=1, **options)
    assert joined[0].prompt == [S.bos, *text.encode()]
    assert json.loads(fetch(client, {"prompt": text}, path="/tokenize")[1]) == {"tokens": [*text.encode()]}


def test_a_stream_that_sigterm_cuts_ends_in_an_error(tmp_path):
    common.save_checkpoint(tmp_path / "mine" / "model", reciting_checkpoint())
    flags = ("--from", tmp_path / "mine" / "model", "--serve", "--port", 0, "--max-tokens", 20_000, "--temperature", 0)
    with subprocess.Popen(support.command("chat", *flags), stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(found[1] for line in process.stderr if (found := re.search(r"127\.0\.0\.1:(\d+)", line)))
            with connect(port) as client:
                card = client.models.retrieve("jaxchat")
                assert (card.checkpoint, card.stage) == ("mine/model", "import")
                assert card.parameters == common.count_params(reciting_checkpoint().config)
                next(chunks := complete(client, "X", stream=True))
                process.terminate()
                with pytest.raises(openai.APIError, match="stopped before the reply ended"):
                    list(chunks)
            assert process.wait(WAIT) == -signal.SIGTERM
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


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
