"""Show that RL learns from its rewards, and not from sampling alone.

    python tests/bench/rl_learns.py runs/demo/sft

There are two lessons: right answers to long stories, and the manual's reward for using the calculator. It exits with
status 1 unless held-out pass@1 rises by 10 points in each of three seeds, and in none of them when each question's
rewards are shuffled among its replies.
"""

import contextlib
import io
import itertools
import random
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path[:0] = [str(folder) for folder in Path(__file__).resolve().parents[1:3]]

import support

import rl

RECIPE = """--num-iterations 24 --examples-per-step 8 --num-samples 8 --max-new-tokens 32
--init-lr-frac 1 --eval-examples 128 --eval-samples 4""".split()


def calculator_flags(folder):
    """The manual's reward, on prompts that have no answer and no number, where a call is the rarer choice.

    RL on any rewards, even shuffled ones, strengthens what a model does most, and on none what it never does.
    """
    blocks = re.findall(r"```python\n(.*?)```", (support.ROOT / "docs" / "code.md").read_text(), re.DOTALL)
    (folder / "rewards.py").write_text(next(block for block in blocks if "def uses_calculator" in block))
    forms = "Count the {} {}s", "What is a {} and a {}?"
    things = "river engine garden letter winter market teacher window story bridge forest house".split()
    rows = [{"prompt": form.format(*pair)} for form in forms for pair in itertools.permutations(things, 2)]
    prompts = support.write_jsonl(folder / "prompts.jsonl", rows)
    held = support.write_jsonl(folder / "held.jsonl", rows[::4])
    return ["--data", str(prompts), "--val-data", str(held), "--reward", f"{folder}/rewards.py:uses_calculator"]


def before_and_after(parent, lesson, seed, shuffled):
    rng, training_rows = random.Random(seed), rl.training_rows

    def rows(groups, replayed):
        mixed = [group._replace(rewards=rng.sample(group.rewards, len(group.rewards))) for group in groups]
        return training_rows(mixed if shuffled else groups, replayed)

    with tempfile.TemporaryDirectory() as out, mock.patch.object(rl, "training_rows", rows):
        flags = calculator_flags(Path(out)) if lesson == "calculator" else ["--data", lesson]
        with contextlib.redirect_stderr(io.StringIO()):
            rl.main(["--from", parent, "--out", out, "--seed", str(seed), *RECIPE, *flags])
        lines = support.read_metrics(Path(out))
    return lines[0]["initial_pass@1"], lines[-1]["pass@1"]


def main(parent):
    as_expected = True
    for lesson, shuffled, seed in itertools.product(("calculator", "long-stories"), (False, True), range(3)):
        before, after = before_and_after(parent, lesson, seed, shuffled)
        rewards = "shuffled" if shuffled else "true"
        print(f"{lesson}, {rewards} rewards, seed {seed}: {before:.3f} -> {after:.3f}", flush=True)
        as_expected &= (after - before >= 0.1) != shuffled
    return 0 if as_expected else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
