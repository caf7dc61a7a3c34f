"""Time `chat.py --serve` under 1, 8 and 32 clients, beside another checkout's if one is given.

    python tests/bench/serving.py [--beside CHECKOUT] [--clients 1 8 32] [--turns 3]

The model is the speed benchmark's medium one, with random weights. In a turn, the clients start together, and each
streams a reply of 128 tokens to a prompt of about 60, with the default sampling. Run nothing else meanwhile.

First each server starts with an empty compilation cache. One client asks for long replies throughout, and notes the
longest gap between two of their tokens while the others' number rises. Then the servers, now warm, take turns.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import random
import re
import statistics
import string
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Each checkout writes the model in its own format.
WRITE_MODEL = """
import itertools, pathlib, sys
sys.path[:0] = [".", "tests"]
import common, support
pairs = itertools.islice(itertools.product(range(32, 127), repeat=2), 8192 - 256 - 9)
tokenizer = common.Tokenizer([*(bytes([byte]) for byte in range(256)), *map(bytes, pairs)])
shape = dict(depth=6, width=384, heads=6, kv_heads=6, context=512, window_pattern="L")
common.save_checkpoint(pathlib.Path(sys.argv[1]), support.random_checkpoint(tokenizer, scale=0.02, **shape))
"""


@contextlib.contextmanager
def serving(checkout):
    """The port of a checkout's server."""
    with tempfile.TemporaryDirectory() as folder:
        model, log = Path(folder, "model"), Path(folder, "log")
        subprocess.run([sys.executable, "-c", WRITE_MODEL, model], cwd=checkout, check=True)
        command = [sys.executable, "chat.py", "--from", model, "--serve", "--port", "0"]
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path(folder, "cache"))}
        with log.open("w") as errors, subprocess.Popen(command, cwd=checkout, stderr=errors, env=env) as server:
            try:
                while not (found := re.search(r"127\.0\.0\.1:(\d+)/", log.read_text())):
                    if server.poll() is not None:
                        sys.exit(log.read_text())
                    time.sleep(0.1)
                yield int(found[1])
            finally:
                server.terminate()


def ask(port, seed, limit, times=None):
    """The seconds to a reply's first token, and the number of its tokens. `times` is given the time of each."""
    question = "".join(random.Random(seed).choices(string.ascii_lowercase, k=96))
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": limit, "seed": seed}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    start = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        response.readline()
        wait = time.perf_counter() - start
        while times is not None and (line := response.readline()):
            times.append(time.perf_counter())
            if b'"completion_tokens"' in line:
                return wait, None
        *_, usage, _, _ = response.read().split(b"\n\n")
    return wait, json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"]


def take_turn(port, clients, limit=128):
    """Tokens a second over all clients, and the longest wait for a first token."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        waits, counts = zip(*pool.map(lambda seed: ask(port, seed, limit), range(clients)), strict=True)
    return sum(counts) / (time.perf_counter() - start), max(waits)


def cold_gap(port, counts):
    """The wait for the very first token, and the longest gap within a running reply as other clients come."""
    replies, is_over = [], threading.Event()

    def listen():
        waits = []
        while not is_over.is_set():
            replies.append([])
            waits.append(ask(port, 1000 + len(replies), 400, replies[-1])[0])
        return waits[0]

    with ThreadPoolExecutor(1) as pool:
        first_wait = pool.submit(listen)
        while not (replies and replies[0]) and not first_wait.done():
            time.sleep(0.01)
        try:
            for clients in sorted({2, *counts} - {1}):
                take_turn(port, clients - 1)
        finally:
            is_over.set()
    return first_wait.result(), max(
        later - earlier for times in replies for earlier, later in itertools.pairwise(times)
    )


def spread(values, digits):
    return "{1:,.{0}f} ({2:,.{0}f} to {3:,.{0}f})".format(digits, statistics.median(values), min(values), max(values))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--beside", type=Path, help="another checkout")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    os.environ.pop("JAXCHAT_API_KEY", None)
    checkouts = {"ours": Path(__file__).resolve().parents[2]} | ({"beside": args.beside} if args.beside else {})
    with contextlib.ExitStack() as stack:
        ports = {}
        for name, checkout in checkouts.items():
            start = time.perf_counter()
            ports[name] = stack.enter_context(serving(checkout))
            started = time.perf_counter() - start
            wait, gap = cold_gap(ports[name], args.clients)
            print(f"{name}: started in {started:.1f} s; first token after {wait:.2f} s; longest gap {gap:.2f} s")
        print("| Clients | Server | Tokens a second, in all | Longest wait for a first token, s |\n|---|---|---|---|")
        for clients in args.clients:
            results = {name: [] for name in ports}
            for turn in range(-1, args.turns):
                for name, port in ports.items():
                    result = take_turn(port, clients)
                    results[name] += [result] if turn >= 0 else []
            for name, turns in results.items():
                rates, waits = zip(*turns, strict=True)
                print(f"| {clients} | {name} | {spread(rates, 0)} | {spread(waits, 2)} |", flush=True)


if __name__ == "__main__":
    main()
