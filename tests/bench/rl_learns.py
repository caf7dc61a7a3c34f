"""Show that RL learns from its rewards, and not from sampling alone.

    python tests/bench/rl_learns.py runs/demo/sft

It exits with status 1 unless held-out pass@1 rises by 10 points in each of three seeds, and in none of them when each
question's rewards are shuffled among its replies.
"""

import contextlib
import io
import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path[:0] = [str(folder) for folder in Path(__file__).resolve().parents[1:3]]

import support

import rl

RECIPE = """--data long-stories --num-iterations 24 --examples-per-step 8 --num-samples 8 --max-new-tokens 32
--init-lr-frac 1 --eval-examples 128 --eval-samples 4""".split()


def before_and_after(parent, seed, shuffled):
    rng, rollout_rows = random.Random(seed), rl._rollout_rows

    def rows(prompt, replies, rewards):
        return rollout_rows(prompt, replies, rng.sample(rewards, len(rewards)) if shuffled else rewards)

    with tempfile.TemporaryDirectory() as out, mock.patch.object(rl, "_rollout_rows", rows):
        with contextlib.redirect_stderr(io.StringIO()):
            rl.main(["--from", parent, "--out", out, "--seed", str(seed), *RECIPE])
        lines = support.read_metrics(Path(out))
    return lines[0]["initial_pass@1"], lines[-1]["pass@1"]


def main(parent):
    as_expected = True
    for shuffled in (False, True):
        for seed in range(3):
            before, after = before_and_after(parent, seed, shuffled)
            print(f"{'shuffled' if shuffled else 'true'} rewards, seed {seed}: {before:.3f} -> {after:.3f}", flush=True)
            as_expected &= (after - before >= 0.1) != shuffled
    return 0 if as_expected else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
