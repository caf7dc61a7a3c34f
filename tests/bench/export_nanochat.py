"""Export small random models, open them with nanochat's own loader, and compare logits and tokens.

    python tests/bench/export_nanochat.py --nanochat CHECKOUT --python PYTHON_WITH_TORCH

The checkout should be at 92d63d4. It exits with status 1 if a logit differs by more than 1e-4.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / folder) for folder in ("", "tests", "tools")]

import export
import jax.numpy as jnp
import numpy as np
import support

import common

TEXT = "The 1,234 engines of the river <|bos|> don't follow 東京 🙂.\n" * 5  # longer than the short window
MODELS = {
    "the whole recipe": {},
    "without four parts": {"value_embeddings": False, "smear": False, "backout": False, "x0": False},
    "smaller parts": {"mlp_ratio": 2.5, "smear_channels": 8, "value_gate_channels": 4, "value_gate_scale": 2.0},
}
LOADER = """
import sys, numpy, torch
from nanochat.checkpoint_manager import load_model
from nanochat.tokenizer import get_token_bytes
model, tokenizer, _ = load_model("base", torch.device("cpu"), phase="eval")
tokens = tokenizer.encode(sys.argv[1], prepend="<|bos|>")
with torch.no_grad():
    numpy.savez(sys.argv[2], tokens=tokens, logits=model(torch.tensor([tokens]))[0], sizes=get_token_bytes())
"""


def compare(args, work, shape):
    tokenizer = common.Tokenizer([*support.byte_tokenizer().pieces, b"th", b"the", b"23"])
    checkpoint = support.random_checkpoint(
        tokenizer, scale=0.3, depth=4, width=64, heads=4, kv_heads=2, context=512, **shape
    )
    common.save_checkpoint(work / "ours", checkpoint)
    export.main(["--from", work / "ours", "--format", "nanochat", "--out", work / "theirs"])
    env = os.environ | {"NANOCHAT_BASE_DIR": str(work / "theirs")}
    subprocess.run([args.python, "-c", LOADER, TEXT, work / "found.npz"], cwd=args.nanochat, env=env, check=True)
    found, tokens = np.load(work / "found.npz"), [tokenizer.special.bos, *tokenizer.encode(TEXT)]
    assert found["tokens"].tolist() == tokens
    assert found["sizes"].tolist() == [1] * 256 + [2, 3, 2] + [0] * 9
    config, _, devices, params = support.make_model(checkpoint)
    hidden, _ = common.forward(config, devices, params, jnp.array([tokens]))
    return np.abs(common.logits(config, params["lm_head"], hidden[0]) - found["logits"]).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--nanochat", "--python"):
        parser.add_argument(name, type=lambda text: Path(text).absolute(), required=True)
    args, errors = parser.parse_args(), []
    for name, shape in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            errors.append(compare(args, Path(folder), shape))
        print(f"{name}: the same tokens, and logits within {errors[-1]:.1e}", flush=True)
    return 0 if all(error <= 1e-4 for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
