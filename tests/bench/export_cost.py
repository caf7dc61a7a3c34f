"""Pretrain a toy model with and without --portable, tokenizer included, and compare bits per byte.

    python tests/bench/export_cost.py --corpus FOLDER_OF_SHARDS

It trains on the first shard, and scores the last one's first 100 documents. Each of three seeds trains both models.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

sys.path[:0] = [str(folder) for folder in Path(__file__).resolve().parents[1:3]]

import support

import pretrain
import tok

RECIPE = """--depth 4 --aspect-ratio 16 --head-dim 32 --max-seq-len 256 --total-batch-size 2048 --num-iterations 300
--matrix-lr 0.08 --embedding-lr 0.6 --unembedding-lr 0.016 --weight-decay 0.02
--eval-every 0 --sample-every 0 --eval-tokens 100000000""".split()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", type=Path, required=True)
    train, *_, val = sorted(parser.parse_args().corpus.glob("*.parquet"))
    results = {"full": [], "portable": []}
    with tempfile.TemporaryDirectory() as folder:
        for name, scores in results.items():
            tokens, flags = Path(folder, name), ["--portable"] * (name == "portable")
            tok.main(["--data", train, "--val-data", f"{val}:100", "--vocab-size", 2048, "--out", tokens, *flags])
            for seed in range(3):
                out = Path(folder, f"{name}-{seed}")
                pretrain.main(["--data", tokens, "--out", out, *RECIPE, *flags, "--seed", seed])
                scores.append(support.read_metrics(out)[-1]["val_bpb"])
            print(name, *(f"{x:.4f}" for x in scores), f"mean {statistics.mean(scores):.4f}", flush=True)
    costs = [portable - full for full, portable in zip(*results.values(), strict=True)]
    share = sum(costs) / sum(results["full"])
    print("cost", *(f"{x:+.4f}" for x in costs), f"mean {statistics.mean(costs):+.4f}, or {share:+.1%}")


if __name__ == "__main__":
    main()
