"""A server in a thread of the test's own process, on 127.0.0.1, and models that recite a known reply."""

import contextlib
import itertools
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import support

import common

SERVE, DECODER = (common.load_tool(name, "a test") for name in ("serve", "decoder"))
WAIT = 120  # seconds after which a test has hung

TOKENIZER = support.byte_tokenizer()
S = TOKENIZER.special
CALL = [S.python_start, *b"6*7", S.python_end, S.output_start, *b"42", S.output_end]
REPLY = [*CALL, *"ok😀!".encode(), S.assistant_end]
SHOWN = "[calculator: 6*7 = 42] ok😀!"
CHAINS = [
    [S.assistant_start, *REPLY],
    [*b"Aabc", S.bos],
    [*b"XYZX"],  # never ends
    [*b"E\x1b[m", S.bos],
]


def reciting_checkpoint(chains=CHAINS, tokenizer=TOKENIZER):
    """A model whose likeliest token depends only on the last one, and follows it in `chains`."""
    checkpoint = support.random_checkpoint(tokenizer, depth=1, width=64)
    weights = checkpoint.weights
    for name in ("layers.0.attn_proj", "layers.0.mlp_proj", "smear_lambda", "backout_lambda", "lm_head"):
        weights[name][:] = 0
    for chain in chains:
        for token, following in itertools.pairwise(chain):
            embedding = weights["tables.wte"][token]
            weights["lm_head"][following] += 2 * embedding / np.linalg.norm(embedding)
    return checkpoint


def wordy_checkpoint():
    """It has a token for " b". That follows "A", and is only second to a comma after "C". A lone space leads to 1."""
    tokenizer = common.Tokenizer([*TOKENIZER.pieces, b" b"])
    end = tokenizer.special.bos
    chains = [[*b"A", 256, *b"y", end], [*b"C", 256], *[[*b"C,"]] * 2, [*b",", end], [*b" 1", end]]
    return reciting_checkpoint(chains, tokenizer)


def turn(question, answer=()):
    return [S.user_start, *question.encode(), S.user_end, S.assistant_start, *answer]


def wait_until(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def impatient(decoder):
    """It takes every shape for compiled, so the step at which a row joins does not depend on timing."""
    decoder._is_ready = lambda *_: True
    return decoder


@contextlib.contextmanager
def serving(model, *flags, stage="import"):
    """What `chat.py --serve` runs, on the free port `server.port`."""
    with mock.patch.dict(os.environ):
        os.environ.pop("JAXCHAT_API_KEY", None)
        args = SERVE.parse_args(["--from", ".", "--port", "0", *map(str, flags)])
    args.stage = stage
    server = SERVE.Server(model, args)
    impatient(server.decoder)
    with socket.create_server((args.host, args.port)) as listener, ThreadPoolExecutor(1) as pool:
        server.port = listener.getsockname()[1]
        running = pool.submit(server.run, [listener])
        try:
            yield server
        finally:
            server.should_exit = True
            running.result()


@contextlib.contextmanager
def stepping():
    """The model takes a step, of up to four tokens, only for each release of the semaphore that this yields."""
    steps, step = threading.Semaphore(0), DECODER.Decoder.step
    with mock.patch.object(DECODER.Decoder, "step", lambda decoder: steps.acquire(timeout=WAIT) and step(decoder)):
        try:
            yield steps
        finally:
            steps.release(10_000)
