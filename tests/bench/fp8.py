"""Pretrain a small model in bfloat16 with and without eight-bit matmuls, three seeds each, and compare bits per byte.

    python tests/bench/fp8.py --corpus FOLDER_OF_TEXT

A CPU imitates the matmuls, with the same rounding of their factors. It exits with status 1 if the means are 1% apart.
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

RECIPE = """--depth 2 --aspect-ratio 32 --head-dim 32 --max-seq-len 64 --total-batch-size 1024 --num-iterations 600
--matrix-lr 0.08 --embedding-lr 0.6 --unembedding-lr 0.016 --weight-decay 0.02
--dtype bfloat16 --eval-every 0 --eval-tokens 65536""".split()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", required=True)
    args, means = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        tok.main(["--data", args.corpus, "--vocab-size", 512, "--out", work / "tokens"])
        for name, flags in {"bfloat16": [], "fp8": ["--matmul", "fp8"]}.items():
            results = []
            for seed in range(3):
                out = work / f"{name}-{seed}"
                pretrain.main(["--data", work / "tokens", "--out", out, *RECIPE, *flags, "--seed", seed])
                results.append(support.read_metrics(out)[-1]["val_bpb"])
            means[name] = statistics.mean(results)
            print(name, *(f"{x:.4f}" for x in results), f"mean {means[name]:.4f}", flush=True)
    gap = means["fp8"] / means["bfloat16"] - 1
    print(f"fp8's mean is {gap:+.2%} from bfloat16's")
    return 0 if abs(gap) < 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
