"""Export depth-24 models with random weights in every format, and compare the peak memory with the weights' size.

    python tests/bench/export_memory.py

It needs Linux, 8 GB of memory and 12 GB of temporary disk. It exits with status 1 if a peak is over twice the size.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PORTABLE = {"value_embeddings": False, "smear": False, "backout": False, "x0": False, "soft_cap": 0}

# In a process of its own, since Linux counts a parent's peak in its children's.
MAKE = """
import sys; sys.path[:0] = sys.argv[2:]
import jax, numpy as np, common
pairs = [bytes(divmod(index, 256)) for index in range(32768 - 265)]
tokenizer = common.Tokenizer([bytes([byte]) for byte in range(256)] + pairs, common.PORTABLE_PATTERN)
config = common.Config(24, 1536, 12, 12, 2048, 32768, **{shape})
rng = np.random.default_rng(0)
specs = common.param_specs(config)
params = jax.tree.map(lambda s: (rng.random(s.shape, np.float32) - 0.5) / 16 + (s.group == "resid"), specs)
base, run = common.Base(2**20, common.Rates(), "keep"), dict(stage="import", step=0, steps=0)
common.save_checkpoint(sys.argv[1], common.Checkpoint(config, tokenizer, base, common.named(params), dict(), run))
"""
MODELS = {
    "full": ({"window_pattern": "SSSL"}, ["nanochat", "hf"]),
    "portable": ({"window_pattern": "L", **PORTABLE}, ["hf", "gguf"]),
}


def peak_bytes(*command):
    _, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, [sys.executable, *map(str, command)]), 0)
    assert status == 0
    return 1024 * usage.ru_maxrss


def main():
    ratios, tool = [], HERE.parents[1] / "tools" / "export.py"
    for name, (shape, formats) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            model, out = Path(folder, "model"), Path(folder, "out")
            subprocess.run([sys.executable, "-c", MAKE.format(shape=shape), model, HERE.parents[1]], check=True)
            size = (model / "weights.npz").stat().st_size
            for kind in formats:
                peak = peak_bytes(tool, "--from", model, "--format", kind, "--out", out / f"model.{kind}")
                ratios.append(peak / size)
                print(f"{name}, {kind}: {peak / 1e9:.2f} GB for {size / 1e9:.2f} GB of weights, {ratios[-1]:.2f}x")
                shutil.rmtree(out)
    return 0 if max(ratios) <= 2 else 1


if __name__ == "__main__":
    sys.exit(main())
