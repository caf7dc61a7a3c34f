"""Pretrain with nanochat and with jaxchat from the same fresh weights, and compare bits per byte.

    python tests/bench/quality.py --nanochat CHECKOUT --python PYTHON_WITH_TORCH --corpus FOLDER_OF_SHARDS --out DIR

Recorded numbers cannot check initial values, schedules or packing, and this does. Both sides get the same documents
(the last shard validates), tokenizer and flags. For each seed, jaxchat starts from the weights that nanochat drew,
and one scorer judges both on the same tokens. It exits with status 1 unless the gap's 95% interval lies within 0.01
either way, every row is the same, and our own fresh weights are distributed as nanochat's. It carries on in DIR.
"""

import argparse
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "tests"), str(ROOT / "tools")]

import numpy as np
import pyarrow.parquet as pq
import support
import verdicts
from scipy import stats

import common
import pretrain

STEPS, ROWS, CONTEXT, BOUND = 500, 8, 256, 0.01
RECIPE = f"""--depth 4 --aspect-ratio 16 --head-dim 32 --max-seq-len {CONTEXT} --total-batch-size {ROWS * CONTEXT}
--device-batch-size 4 --num-iterations {STEPS} --eval-every -1 --sample-every -1""".split()

# nanochat's seed is fixed, so it is replaced from outside. Its logging service is never used.
LAUNCHER = """
import numpy, os, runpy, sys, types, torch
from nanochat.gpt import GPT
work, seed, deviation = os.environ["NANOCHAT_BASE_DIR"], int(sys.argv.pop(1)), float(sys.argv.pop(1))
torch.save(torch.zeros(1), f"{work}/tokenizer/token_bytes.pt")  # read only to validate
set_seed, forward, batches = torch.manual_seed, GPT.forward, []
torch.manual_seed = lambda _: set_seed(seed)
sys.modules["wandb"] = types.ModuleType("wandb")

def recording(model, inputs, targets):
    if not batches:
        for name, weight in model.state_dict().items():
            if deviation and "c_proj" in name:
                weight.normal_(0, deviation)
        torch.save(dict(model.state_dict()), f"{work}/model_fresh_{seed}.pt")
    batches.append(torch.cat([inputs[:, :1], targets], 1).numpy())
    return forward(model, inputs, targets)

GPT.forward = recording
runpy.run_module("scripts.base_train", run_name="__main__")
numpy.save(f"{work}/rows_{seed}.npy", numpy.concatenate(batches))
"""


def prepare(args):
    work, (*train, val) = args.out, sorted(args.corpus.glob("*.parquet"))
    flags = ("--val-data", val, "--vocab-size", 2048, "--no-keep-marks")  # words are cut as nanochat cuts them
    support.run("tok", "--data", args.corpus, *flags, "--out", work / "tokens")
    # At the end of an uneven row group nanochat takes in fewer than 128 documents, and its later rows shift.
    (shards := work / "base_data_climbmix").mkdir(exist_ok=True)
    pq.write_table(pq.read_table(train), shards / "shard_00000.parquet", row_group_size=1024)
    shutil.copyfile(val, shards / "shard_00001.parquet")
    (work / "tokenizer").mkdir(exist_ok=True)
    encoding = common.load_tokenizer(work / "tokens" / "tokenizer.tiktoken").encoding
    (work / "tokenizer" / "tokenizer.pkl").write_bytes(pickle.dumps(encoding))


def train_pair(args, seed):
    work, tokenizer = args.out, args.out / "tokens" / "tokenizer.tiktoken"
    if not (work / f"rows_{seed}.npy").exists():
        flags = [*RECIPE, "--device-type", "cpu", "--core-metric-every", "-1", "--model-tag", str(seed)]
        env = os.environ | {"NANOCHAT_BASE_DIR": str(work), "TORCHDYNAMO_DISABLE": "1"}  # compiling changes only speed
        with (work / f"nanochat-{seed}.log").open("w") as log:
            command = [args.python, "-c", LAUNCHER, str(seed), str(args.projections), *flags]
            subprocess.run(command, cwd=args.nanochat, env=env, stdout=log, stderr=log, check=True)
    (model,) = (work / "base_checkpoints" / str(seed)).glob("model_*.pt")
    shutil.copy(model.with_name(f"meta_{STEPS:06d}.json"), work / f"meta_fresh_{seed}.json")
    fresh, theirs, ours = (work / f"{name}-{seed}" for name in ("fresh", "nanochat", "jaxchat"))
    for source, out in ((work / f"model_fresh_{seed}.pt", fresh), (model, theirs)):
        if not out.exists():
            pretrain.main(["--import-nanochat", source, "--tokenizer", tokenizer, "--out", out])
    flags = (*RECIPE, "--packing", "crop", "--eval-tokens", CONTEXT)
    support.run("pretrain", "--from", fresh, "--data", work / "tokens", "--out", ours, *flags)
    return [bits_per_byte(model, work / "tokens") for model in (theirs, ours)]


def bits_per_byte(model, tokens):
    scores = model / "eval.json"
    support.run(
        "core_eval", "--from", model, "--tasks", "bpb", "--data", tokens, "--eval-tokens", 2**20, "--json", scores
    )
    return json.loads(scores.read_text())["val_bpb"]


def equal_rows(work):
    """How many of the rows that nanochat trained on are ours, in the same place. No seed changes them."""
    batches = pretrain.batches(
        pretrain.open_sources([str(work / "tokens")]), "crop", common.Layout(ROWS, CONTEXT, 4), 0, 0
    )
    ours = [np.concatenate([piece.tokens for piece in row]) for _ in range(STEPS) for row in next(batches)]
    return (np.array(ours) == np.load(work / "rows_0.npy")).all(axis=1).sum()


def unlike_weights(work, seeds):
    """The parameters whose fresh values are not distributed as nanochat's, by Kolmogorov and Smirnov's test."""
    theirs = [common.load_checkpoint(work / f"fresh-{seed}") for seed in seeds]
    ours = [common.named(common.init_params(theirs[0].config, seed)) for seed in seeds]
    for name in ours[0]:
        one, other = (np.ravel([run[name] for run in runs]) for runs in (ours, [run.weights for run in theirs]))
        if not np.allclose(one, other) and stats.ks_2samp(one, other).pvalue < 0.01 / len(ours[0]):
            yield name


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--nanochat", "--python", "--corpus", "--out"):
        parser.add_argument(name, type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--seeds", type=common.at_least(2), default=4)
    about = "the deviation of the output projections' first values, which the recipe sets to 0; give each its own --out"
    parser.add_argument("--projections", type=common.at_least(0, float), default=0.0, help=about)
    args = parser.parse_args()
    prepare(args)
    pairs = []
    for seed in range(args.seeds):
        pairs.append(train_pair(args, seed))
        print(f"seed {seed}: nanochat {pairs[-1][0]:.4f}, jaxchat {pairs[-1][1]:.4f}", flush=True)
    gap, (low, high), *_ = verdicts.difference(*np.transpose(pairs))
    equal, unlike = equal_rows(args.out), list(unlike_weights(args.out, range(args.seeds)))
    unlike = [name for name in unlike if not (args.projections and name.endswith("_proj"))]
    print(f"jaxchat less nanochat: {gap:+.4f} bits per byte, with a 95% interval of {low:+.4f} to {high:+.4f}")
    print(f"{equal} of {STEPS * ROWS} rows are equal; fresh weights that differ: {', '.join(unlike) or 'none'}")
    return 0 if max(-low, high) < BOUND and equal == STEPS * ROWS and not unlike else 1


if __name__ == "__main__":
    sys.exit(main())
