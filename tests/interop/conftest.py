"""Tiny models for the tests of exports against the real programs. `./run.sh test-interop` installs those."""

import os

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
import support

import common

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

AWKWARD = [
    "I'm sure they'LL say 1234567.89 isn't ½ of ٣٤ or Ⅻ",
    "👩‍👩‍👧‍👦 🇯🇵🙂🙂 👍🏽, café and cafe\u0301, Straße, ﬁn",
    "東京は日本の首都です。你好，世界！ 안녕하세요 Привет مرحبا नमस्ते",
    "def f(x):\r\n\tif x <= 10:  # ok\n\n\n        return {'a': [x**2]} <| y |> z  \n \n",
    "  two spaces, no\u00a0break\u3000wide \u00ad\x7f\x01 end   ",
]
CALL = [
    {"type": "text", "text": "That is "},
    {"type": "python", "text": "6*7"},
    {"type": "python_output", "text": "42"},
    {"type": "text", "text": "42, I think."},
]


def _turns(*contents, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


@pytest.fixture(scope="session")
def chats():
    """What `talker` knows by heart. The same question has other answers after a system message or an earlier turn."""
    return {
        "plain": _turns("Who are you?", "I am a tiny model."),
        "system": _turns("Who are you?", "Je suis un modèle 🙂", system="Speak French."),
        "later": _turns("Hello", "Hi there.", "Who are you?", "Still the same one."),
        "call": _turns("What is 6 times 7?", CALL),
    }


@pytest.fixture(scope="session")
def texts(shared):
    """Awkward strings, and then a megabyte of documents that the tokenizer was not trained on."""
    documents = pq.read_table(shared / "data" / "corpus" / "shard_00000.parquet")["text"].to_pylist()
    return AWKWARD + documents[: np.searchsorted(np.cumsum([len(text) for text in documents]), 2**20) + 1]


@pytest.fixture(scope="session")
def talker(once, shared, chats):
    """A portable checkpoint from the real stages."""

    def make(folder):
        awkward = support.write_jsonl(folder / "awkward.jsonl", AWKWARD * 50)  # so that merges cross characters
        text = shared / "data" / "corpus" / "shard_00003.parquet"
        support.run("tok", "--data", text, awkward, "--vocab-size", 2000, "--portable", "--out", folder / "tokens")
        shape = "--depth 2 --head-dim 32 --kv-heads 1 --max-seq-len 128 --num-iterations 2 --portable".split()
        support.run("pretrain", "--data", folder / "tokens", *support.TINY, *shape, "--out", folder / "base")
        data = support.write_jsonl(folder / "chats.jsonl", [{"messages": chat} for chat in chats.values()])
        flags = "--num-iterations 150 --examples-per-step 8 --init-lr-frac 20 --unembedding-lr 0.01 --eval-every 0"
        sources = ("--data", f"{data}:x8", "--val-data", "identity:test:4")
        support.run("sft", "--from", folder / "base", *sources, *flags.split(), "--out", folder / "sft")
        assert support.read_metrics(folder / "sft")[-1]["loss"] < 0.01  # or rounding might change a reply

    return once("talker", make) / "sft"


@pytest.fixture(scope="session")
def stranger(once, talker):
    """A portable checkpoint with random weights, unusual numbers, and lambdas of both signs."""

    def make(folder):
        parts = dict.fromkeys(("value_embeddings", "smear", "backout", "x0"), False)
        shape = {"depth": 4, "width": 64, "heads": 4, "kv_heads": 2, "context": 256, "window_pattern": "L"}
        numbers = {"soft_cap": 0, "rotary_base": 5000.0, "qk_gain": 1.1, "mlp_ratio": 2.5}
        tokenizer = common.load_checkpoint(talker).tokenizer
        checkpoint = support.random_checkpoint(tokenizer, scale=0.2, **shape, **parts, **numbers)
        checkpoint.weights["resid_lambdas"][:] = 1.3, -0.6, 0.05, 2.0
        # So that no reply ends early, or in the middle of a character, which llama-server takes for an error.
        broken = [token for token, piece in enumerate(tokenizer.pieces) if not piece.isascii()]
        checkpoint.weights["lm_head"][[*broken, *tokenizer.special]] = 0
        common.save_checkpoint(folder, checkpoint)

    return once("stranger", make)


@jax.jit(static_argnums=(0, 1))
def _logits(config, devices, params, tokens):
    return common.logits(config, params["lm_head"], common.forward(config, devices, params, tokens[None])[0][0])


@pytest.fixture(scope="session")
def our_logits():
    def our_logits(folder, tokens):
        config, _, devices, params = support.make_model(common.load_checkpoint(folder))
        padded = np.pad(tokens, (0, config.context - len(tokens)))  # so that one program serves every length
        return np.asarray(_logits(config, devices, params, padded))[: len(tokens)]

    return our_logits
