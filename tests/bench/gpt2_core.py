"""Put the real GPT-2 (124M) through core_eval.py's CORE scorer, and compare with what nanochat's scorer gives for it.

    pip install huggingface_hub safetensors
    python tests/bench/gpt2_core.py [--bundle DIR] [--model DIR] [--tasks NAME...]

It exits with status 1 if a task is off by more than one row. It is also an example of a `Scorer` for another model.
"""

import functools
import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tiktoken
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import common
import core_eval

# Rows that nanochat's scorer finds right, in float32, with <|endoftext|> as BOS and a limit of 1,024 tokens.
EXPECTED = {"openbook_qa": 139, "bigbench_operators": 18, "bigbench_repeat_copy_logic": 1, "copa": 63, "winograd": 162}
LAYERS, HEADS, LIMIT, END_OF_TEXT = 12, 12, 1024, 50256
SPLIT_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def load_encoding(folder):
    """vocab.json writes a printable byte as itself, and the others as the characters from 256 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(printable))
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}
    vocabulary = json.loads((folder / "vocab.json").read_bytes())
    ranks = {bytes(map(byte_of.get, piece)): rank for piece, rank in vocabulary.items() if rank != END_OF_TEXT}
    return tiktoken.Encoding("gpt2", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={})


@jax.jit
def hidden_states(weights, tokens):
    """(T,) -> (T, D)"""

    def norm(x, name):
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for layer in (f"h.{index}" for index in range(LAYERS)):
        qkv = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn").reshape(len(x), 3, HEADS, -1)
        mixed = jax.nn.dot_product_attention(*qkv.swapaxes(0, 1), is_causal=True)
        x += linear(mixed.reshape(x.shape), f"{layer}.attn.c_proj")
        x += linear(jax.nn.gelu(linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")), f"{layer}.mlp.c_proj")
    return norm(x, "ln_f")


@jax.jit
def log_probabilities(weights, hidden):
    return jax.nn.log_softmax(jnp.einsum("td,vd->tv", hidden, weights["wte.weight"]))


def score_option(weights, option):
    tokens, start = option
    targets = tokens[start:]
    hidden = np.asarray(hidden_states(weights, np.pad(tokens, (0, -len(tokens) % 32))))[start - 1 : len(tokens) - 1]
    table = np.asarray(log_probabilities(weights, np.pad(hidden, ((0, -len(hidden) % 8), (0, 0)))))[: len(targets)]
    return core_eval.Score(-table[np.arange(len(targets)), targets].mean(), (table.argmax(axis=1) == targets).all())


def main():
    parser = common.Parser(__doc__)
    parser.flag("--bundle", Path, None, "CORE's data (default: as for core_eval.py)")
    parser.flag("--model", Path, None, "a folder with model.safetensors and vocab.json (default: download them)")
    parser.flag("--tasks", str, list(EXPECTED), "which to check", nargs="+", choices=EXPECTED, metavar="NAME")
    args = parser.parse_args()
    files = ["model.safetensors", "vocab.json"]
    folder = args.model or Path(snapshot_download("openai-community/gpt2", allow_patterns=files))
    jax.config.update("jax_default_matmul_precision", "highest")
    encoding = load_encoding(folder)
    score = functools.partial(score_option, jax.device_put(load_file(folder / "model.safetensors")))
    scorer = core_eval.Scorer(
        encode=lambda text: [END_OF_TEXT, *encoding.encode_ordinary(text)],
        score=lambda rows: [[score(option) for option in row] for row in common.progress(rows, leave=False)],
        limit=LIMIT,
    )
    worst = 0
    for name in args.tasks:
        began, expected = time.monotonic(), EXPECTED[name]
        verdicts = core_eval.core_verdicts(scorer, name, args.bundle)
        right, cropped = sum(v.correct for v in verdicts), sum(len(v.options[0].tokens) == LIMIT for v in verdicts)
        counts = f"{right} of {len(verdicts)} right, expected {expected}; {cropped} at the limit"
        print(f"{name}: {right / len(verdicts):.6f} ({counts}) in {time.monotonic() - began:.0f} s", flush=True)
        worst = max(worst, abs(right - expected))
    if worst > 1:
        sys.exit(f"a task is off by {worst} rows")


if __name__ == "__main__":
    common.run_script(main)
