"""Pretrain from fresh weights with jaxchat and with nanochat, three seeds each, and compare bits per byte.

    python tests/bench/quality.py --nanochat CHECKOUT --python PYTHON_WITH_TORCH --corpus FOLDER_OF_SHARDS

Recorded numbers cannot check initial values, schedules or packing, and this does. Both sides get the same shards (the
last is for validation), tokenizer and flags. nanochat's models are then imported, so that one scorer judges all six on
the same tokens. It exits with status 1 if the means differ by more than the range of nanochat's seeds.
"""

import argparse
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path[:0] = [str(folder) for folder in Path(__file__).resolve().parents[1:3]]

import support

import common

RECIPE = """--depth 4 --aspect-ratio 16 --head-dim 32 --max-seq-len 256 --total-batch-size 2048 --device-batch-size 4
--num-iterations 500 --eval-every -1 --sample-every -1""".split()

# nanochat's seed is fixed, so it is replaced from outside. Its logging service is never used.
LAUNCHER = """
import os, runpy, sys, types, torch
torch.save(torch.zeros(1), os.environ["NANOCHAT_BASE_DIR"] + "/tokenizer/token_bytes.pt")  # read only to validate
seed, set_seed = int(sys.argv.pop(1)), torch.manual_seed
torch.manual_seed = lambda _: set_seed(seed)
sys.modules["wandb"] = types.ModuleType("wandb")
runpy.run_module("scripts.base_train", run_name="__main__")
"""


def train_nanochat(args, work, seed):
    flags = [*RECIPE, "--device-type", "cpu", "--core-metric-every", "-1", "--model-tag", str(seed)]
    env = os.environ | {"NANOCHAT_BASE_DIR": str(work), "TORCHDYNAMO_DISABLE": "1"}  # compiling changes only speed
    command = [args.python, "-c", LAUNCHER, str(seed), *flags]
    done = subprocess.run(command, cwd=args.nanochat, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (model,) = (work / "base_checkpoints" / str(seed)).glob("model_*.pt")
    out, tokenizer = work / f"nanochat-{seed}", work / "tokens" / "tokenizer.tiktoken"
    support.run("pretrain", "--import-nanochat", model, "--tokenizer", tokenizer, "--out", out)
    return out


def train_jaxchat(args, work, seed):
    out = work / f"jaxchat-{seed}"
    support.run("pretrain", "--data", work / "tokens", "--out", out, *RECIPE, "--packing", "crop", "--seed", seed)
    return out


def bits_per_byte(model, tokens):
    scores = model / "eval.json"
    support.run(
        "core_eval", "--from", model, "--tasks", "bpb", "--data", tokens, "--eval-tokens", 2**20, "--json", scores
    )
    return json.loads(scores.read_text())["val_bpb"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--nanochat", "--python", "--corpus"):
        parser.add_argument(name, type=lambda text: Path(text).absolute(), required=True)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work, val = Path(folder), max(args.corpus.glob("*.parquet"))
        support.run("tok", "--data", args.corpus, "--val-data", val, "--vocab-size", 2048, "--out", work / "tokens")
        (work / "base_data_climbmix").symlink_to(args.corpus)
        (work / "tokenizer").mkdir()
        encoding = common.load_tokenizer(work / "tokens" / "tokenizer.tiktoken")._encoding
        (work / "tokenizer" / "tokenizer.pkl").write_bytes(pickle.dumps(encoding))
        results = {}
        for name, train in {"nanochat": train_nanochat, "jaxchat": train_jaxchat}.items():
            results[name] = [bits_per_byte(train(args, work, seed), work / "tokens") for seed in range(3)]
            print(name, *(f"{x:.4f}" for x in results[name]), f"mean {statistics.mean(results[name]):.4f}", flush=True)
    gap = statistics.mean(results["jaxchat"]) - statistics.mean(results["nanochat"])
    spread = max(results["nanochat"]) - min(results["nanochat"])
    print(f"the means differ by {gap:+.4f}, and nanochat's seeds by {spread:.4f}")
    return 0 if abs(gap) <= spread else 1


if __name__ == "__main__":
    sys.exit(main())
