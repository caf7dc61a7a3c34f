"""tools/decoder.py: rows that come and go, their penalties, and compiling ahead."""

import itertools
import threading
from dataclasses import replace

import jax
import numpy as np
import pytest
import support
from serving_support import DECODER, WAIT, S, impatient, reciting_checkpoint, wait_until

import chat
import common
from chat import Penalties, Prompt, Row
from common import Sampling

SETTINGS = [(0, 50, 1), (1, 50, 1), (1, 0, 1), (2, 100, 0.9), (0.6, 5, 0.8)]
CHECKPOINT = support.random_checkpoint(depth=1)  # its next token depends on all those before, so a wrong cache shows


@pytest.fixture(scope="module")
def model():
    return support.make_model(CHECKPOINT)


def join(decoder, row):
    wait_until(lambda: decoder.join(row))
    return row


@pytest.mark.parametrize("devices", [1, 2])
def test_rows_that_come_and_go_get_the_replies_of_the_terminal(model, devices):
    """The slots grow and shrink, and so does the cache's length, with a long row in it throughout."""
    decoder = impatient(DECODER.Decoder(support.make_model(CHECKPOINT, devices), reserve=1024))
    rng, rows, shapes = np.random.default_rng(0), [], set()
    for limits in [[110], [], [3], [9, 30, 5], [], [], [2, 17], [], [], [], [], [], [], [6], *[[]] * 20]:
        for limit in limits:
            sampling = Sampling(limit, *SETTINGS[len(rows) % len(SETTINGS)], seed=len(rows))
            prompt = Prompt(rng.integers(0, 256, 30 - len(rows)).tolist())
            rows.append(join(decoder, Row(model, prompt, sampling, Penalties())))
        if decoder.running:
            decoder.step()
            shapes.add(decoder._batch.cache.tokens.shape)
    assert len(shapes) > 1 and (devices, 1536) in shapes and max(len(row.reply.tokens) for row in rows) == 110
    for row in rows:
        alone = Row(model, Prompt(row.prompt), row.sampling._replace(max_tokens=1024), Penalties())
        list(itertools.islice(chat._write(model, alone), row.sampling.max_tokens))
        assert row.done and row.reply.tokens == alone.reply.tokens[: row.sampling.max_tokens]


def test_penalties_follow_their_definitions_whatever_runs_beside(model):
    prompt = [S.bos, *b"one two one"]

    @jax.jit
    def forward(tokens):
        config, params = model.config, jax.device_put(jax.device_get(model.params))
        return common.logits(config, params["lm_head"], common.forward(config, common.Plain(), params, tokens)[0])

    def by_definition(frequency, presence, repetition):
        reply = []
        while len(reply) < 14 and not set(reply) & set(S.ends):
            padded = np.array([[*prompt, *reply, *[0] * (20 - len(reply))]])
            scores = np.array(forward(padded))[0, len(prompt) + len(reply) - 1]
            for token in {*prompt, *reply}:
                scores[token] *= 1 / repetition if scores[token] > 0 else repetition
                scores[token] -= frequency * reply.count(token) + presence * (token in reply)
            reply.append(int(scores.argmax()))
        return reply

    settings = [(0, 0, 1), (0.4, -1, 1), (0, -0.6, 1), (0, 0, 0.5), (0.9, -2, 1.2)]
    decoder = impatient(DECODER.Decoder(model, reserve=1024))
    rows = [join(decoder, Row(model, Prompt(prompt), Sampling(14, 0), Penalties(*one))) for one in settings]
    while decoder.running:
        decoder.step()
    found = [row.reply.tokens for row in rows]
    assert found == [by_definition(*one) for one in settings] and len(set(map(tuple, found))) == 5


def test_a_running_reply_goes_on_while_a_new_shape_compiles(caplog):
    checkpoint = reciting_checkpoint()
    model = support.make_model(checkpoint._replace(config=replace(checkpoint.config, context=63)))  # no other test's
    decoder, allowed = DECODER.Decoder(model, reserve=1024), threading.Event()
    looping = Row(model, Prompt([S.bos, *b"X"]), Sampling(90, 0), Penalties())
    penalized = Row(model, Prompt([S.bos, *b"A" * 40]), Sampling(9, 0), Penalties(0.1))
    decoder.warm_up(looping, most=1)
    decoder._compiler.submit(allowed.wait, WAIT)
    jax.config.update("jax_log_compiles", True)
    try:
        assert decoder.join(looping)
        for _ in range(10):
            assert not decoder.join(penalized)
            decoder.step()
        assert len(looping.reply.tokens) == 40
        allowed.set()
        join(decoder, penalized)
        while decoder.running:
            decoder.step()
            decoder._compiler.submit(int).result()  # until the shape that it asked for is ready
    finally:
        allowed.set()
        jax.config.update("jax_log_compiles", False)
    assert (penalized.reply.tokens, bytes(looping.reply.tokens)) == ([*b"abc", S.bos], b"YZX" * 30)
    threads = {record.threadName for record in caplog.records if "XLA compilation" in record.message}
    assert threads == {"compiler_0"}


def test_warming_up_leaves_out_the_batches_that_would_not_fit(model, monkeypatch):
    monkeypatch.setattr(common, "cache_room", lambda *_: 2 * 32 * 2 * 16 * 4)  # two rows of 32 positions
    decoder, slots = DECODER.Decoder(model), set()
    monkeypatch.setattr(decoder, "_rehearse", lambda old, new, length: slots.add(new.slots))
    decoder.warm_up(Row(model, Prompt([0]), Sampling(8), Penalties()), most=32)
    assert slots == {1, 2}
