"""Exports in llama.cpp and Ollama, each served on this machine alone."""

import contextlib
import os
import re
import socket
import subprocess
import time

import export
import pytest
import requests
import scipy.special

import common

CALL = "That is <|python_start|>6*7"
ANSWERED = {"role": "assistant", "content": CALL + "<|python_end|><|output_start|>42<|output_end|>"}


def to_gguf(checkpoint, folder):
    export.main(["--from", checkpoint, "--format", "gguf", "--out", folder / 'a "new" model.gguf'])
    return folder / 'a "new" model.gguf'


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def offline(home):
    """Whatever a program would send elsewhere meets a closed local port."""
    proxies = dict.fromkeys(("http_proxy", "https_proxy"), "http://127.0.0.1:9")
    return {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_NO_CLOUD": "1", **proxies}


@contextlib.contextmanager
def serving(command, env, port, health):
    """Start a server, and give a function that posts to it."""
    session, url = requests.Session(), f"http://127.0.0.1:{port}"
    session.trust_env = False

    def post(path, **body):
        response = session.post(url + path, json=body, timeout=300)
        assert response.ok, response.text
        return response.json()

    def is_up():
        with contextlib.suppress(requests.ConnectionError):
            return session.get(url + health, timeout=60).ok

    with subprocess.Popen(list(map(str, command)), env=env) as server:
        try:
            deadline = time.monotonic() + 120
            while not is_up():
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield post
        finally:
            server.terminate()


def llama(file, *flags):
    port = free_port()
    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", port, "--offline", "-t", 1, "-np", 1]
    return serving([*command, *flags], offline(file.parent), port, "/health")


FLOAT32 = "--cache-type-k f32 --cache-type-v f32 --flash-attn off".split()


@pytest.fixture(scope="module")
def file(talker, tmp_path_factory):
    return to_gguf(talker, tmp_path_factory.mktemp("gguf"))


@pytest.fixture(scope="module")
def post(file):
    with llama(file, *FLOAT32) as post:
        yield post


@pytest.fixture(scope="module")
def tokenizer(talker):
    return common.load_checkpoint(talker).tokenizer


def test_text_gets_our_tokens(post, tokenizer, texts):
    for text in texts:
        found = post("/tokenize", content=text, add_special=True)["tokens"]
        assert found == [tokenizer.special.bos, *tokenizer.encode(text)], text


def test_the_template_renders_as_we_do(post, tokenizer, chats):
    for chat in chats.values():
        prompt = post("/apply-template", messages=chat[:-1])["prompt"]
        assert post("/tokenize", content=prompt, add_special=True)["tokens"] == tokenizer.prompt(chat[:-1])


NAMES = "<|bos|>" + " é<".join(f"<|{name}|>" for name in common.Special._fields) + " <| x |> <"
TURNS = "<|assistant_end|><|user_start|><|bos|>"
TYPED = [("system", NAMES), ("user", NAMES), ("assistant", TURNS), ("user", "<|python_start|>")]


def typed(guard="<|"):
    return [{"role": role, "content": re.sub(r"<\|(?=\w)", guard, text)} for role, text in TYPED]


def test_a_typed_name_stays_text(post, tokenizer):
    prompt = post("/apply-template", messages=typed())["prompt"]
    assert post("/tokenize", content=prompt, add_special=True)["tokens"] == tokenizer.prompt(typed("< |"))


def check_replies(reply, chats):
    for name in ("plain", "system", "later"):
        assert reply(chats[name][:-1]) == chats[name][-1]["content"]
    assert reply(chats["call"][:1]).removesuffix("<|python_end|>") == CALL  # which Ollama does not show
    assert reply([chats["call"][0], ANSWERED]).endswith("42, I think.")


def llama_reply(post):
    def reply(messages):
        (choice,) = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=60)["choices"]
        assert choice["finish_reason"] == "stop"
        return choice["message"]["content"]

    return reply


def test_replies_stop_at_their_end_or_at_a_call(post, chats):
    check_replies(llama_reply(post), chats)


def test_it_still_answers_in_eight_bits(file, chats):
    small = file.with_name("q8.gguf")
    subprocess.run(["llama-quantize", file, small, "Q8_0", "1"], check=True)
    assert small.stat().st_size < 0.4 * file.stat().st_size
    with llama(small) as post:
        check_replies(llama_reply(post), chats)


def test_random_weights_give_our_greedy_tokens_and_probabilities(stranger, our_logits, tokenizer, texts, tmp_path):
    prompt = [tokenizer.special.bos, *tokenizer.encode("".join(texts[:9]))[:200]]
    with llama(to_gguf(stranger, tmp_path), *FLOAT32) as post:
        found = post("/completion", prompt=prompt, n_predict=40, temperature=0, n_probs=20, return_tokens=True)
    ours = scipy.special.log_softmax(our_logits(stranger, prompt + found["tokens"])[len(prompt) - 1 : -1], axis=-1)
    assert found["tokens"] == ours.argmax(axis=-1).tolist() and len(ours) == 40
    steps = zip(ours, found["completion_probabilities"], strict=True)
    error = max(abs(row[entry["id"]] - entry["logprob"]) for row, step in steps for entry in step["top_logprobs"])
    print(f"the largest error is {error:.1e}")
    assert error < 1e-4


UNCUT = {"_debug_render_only": True, "truncate": False}


def test_ollama_creates_it_and_answers(file, tokenizer, chats, tmp_path):
    port = free_port()
    env = offline(tmp_path) | {"OLLAMA_HOST": f"127.0.0.1:{port}"}

    def ollama(*args):
        done = subprocess.run(["ollama", *args], env=env, input="", capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with serving(["ollama", "serve"], env, port, "/") as post:
        greedy = file.with_name("Modelfile")  # `ollama run` has no flag for this
        greedy.write_text(file.with_suffix(".Modelfile").read_text().replace("temperature 0.6", "temperature 0"))
        ollama("create", "tiny", "-f", greedy)
        assert ollama("run", "tiny", "Who are you?").strip() == "I am a tiny model."

        def reply(messages):
            found = post("/api/chat", model="tiny", messages=messages, stream=False, options={"temperature": 0})
            assert found["done_reason"] == "stop"
            if messages[-1]["role"] == "user":
                assert found["prompt_eval_count"] == len(tokenizer.prompt(messages))
            return found["message"]["content"]

        check_replies(reply, chats)
        rendered = post("/api/chat", model="tiny", messages=typed(), stream=False, **UNCUT)["_debug_info"]
        assert "<|bos|>" + rendered["rendered_template"] == tokenizer.decode(tokenizer.prompt(typed("< |")))
