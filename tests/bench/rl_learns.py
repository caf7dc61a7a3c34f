"""Show that RL learns from its rewards, and not from sampling alone.

    python tests/bench/rl_learns.py runs/demo/sft
    python tests/bench/rl_learns.py runs/tune/sft sums [SEED ...]

The demo has two lessons: right answers to long stories, and the manual's reward for using the calculator. A pretrained
model has one: small sums in its head, in a short reply. It exits with status 1 unless held-out pass@1 rises by 10
points in each of three seeds, and in none of them when each question's rewards are shuffled among its replies.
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


def sums_flags(folder):
    rows = [{"question": f"What is {a} plus {b}?", "answer": a + b} for a in range(2, 20) for b in range(2, 20)]
    sums, held = (support.write_jsonl(folder / name, rows[::by]) for name, by in (("sums.jsonl", 1), ("held.jsonl", 7)))
    brief = "--num-iterations 12 --examples-per-step 8 --num-samples 4 --max-new-tokens 16 --init-lr-frac 0.05"
    return ["--data", str(sums), "--val-data", str(held), *brief.split()]


def before_and_after(parent, lesson, seed, shuffled):
    rng, training_rows = random.Random(seed), rl.training_rows

    def rows(groups, replayed):
        mixed = [group._replace(rewards=rng.sample(group.rewards, len(group.rewards))) for group in groups]
        return training_rows(mixed if shuffled else groups, replayed)

    with tempfile.TemporaryDirectory() as out, mock.patch.object(rl, "training_rows", rows):
        makers = {"calculator": calculator_flags, "sums": sums_flags}
        flags = makers[lesson](Path(out)) if lesson in makers else ["--data", lesson]
        with contextlib.redirect_stderr(io.StringIO()):
            rl.main(["--from", parent, "--out", out, "--seed", str(seed), *RECIPE, *flags])
        lines = support.read_metrics(Path(out))
    return lines[0]["initial_pass@1"], lines[-1]["pass@1"]


def main(parent, lesson=None, *seeds):
    as_expected = True
    lessons = [lesson] if lesson else ["calculator", "long-stories"]
    for lesson, seed, shuffled in itertools.product(lessons, map(int, seeds or "012"), (False, True)):
        before, after = before_and_after(parent, lesson, seed, shuffled)
        rewards = "shuffled" if shuffled else "true"
        print(f"{lesson}, {rewards} rewards, seed {seed}: {before:.3f} -> {after:.3f}", flush=True)
        as_expected &= (after - before >= 0.1) != shuffled
    return 0 if as_expected else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
