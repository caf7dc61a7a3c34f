"""Set an imported SmolLM2-135M beside transformers, on the same cores, in float32.

    .venv-interop/bin/python tests/bench/smollm.py speed
    .venv-interop/bin/python tests/bench/smollm.py core BUNDLE

`speed` takes turns at training and at decoding one row, and times chat's first reply from a cold start. Run nothing
else meanwhile. `core` puts the base model through the first rows of each CORE task, by our scorer and by one that
transformers drives. Each takes 15 minutes at most on two cores, and exits with status 1 if it misses its target.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import common
import core_eval

ROWS, LENGTH, NEW_TOKENS = 8, 128, 96
TASK_TOKENS = 8000  # in the options of a task's rows, of which there are at least two


def both(name, folder):
    subprocess.run([sys.executable, ROOT / "tools/import_llama.py", name, "--out", folder], check=True)
    common.start_jax()
    return common.load_checkpoint(folder), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def race(title, tokens, ours, theirs):
    """The ratio of the median speeds, after a turn each to warm up."""
    rates = [], []
    for _ in range(4):
        for work, own in zip((ours, theirs), rates, strict=True):
            began = time.monotonic()
            work()
            own.append(tokens / (time.monotonic() - began))
    ratio = statistics.median(rates[0][1:]) / statistics.median(rates[1][1:])
    ours, theirs = (f"{min(own[1:]):.1f} to {max(own[1:]):.1f}" for own in rates)
    print(f"{title}: {ours} tokens/s, against {theirs}: {ratio:.2f} times", flush=True)
    return ratio


def speed(folder):
    checkpoint, other = both("HuggingFaceTB/SmolLM2-135M-Instruct", folder)
    command = [sys.executable, ROOT / "chat.py", "--from", folder, "-p", "What is the capital of France?"]
    began = time.monotonic()
    subprocess.run([*command, "--temperature", "0"], env=os.environ | {"XDG_CACHE_HOME": str(folder)}, check=True)
    print(f"chat's first reply, whole, with nothing compiled: {(wait := time.monotonic() - began):.0f} s", flush=True)

    config, _, devices, _ = model = common.load_model(checkpoint)
    prompt = model.tokenizer.prompt([{"role": "user", "content": "Write a long story about a dragon."}])

    def decode():
        [[reply]] = common.generate(model, [prompt], common.Sampling(NEW_TOKENS, temperature=0))
        assert len(reply.tokens) == NEW_TOKENS

    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    decoding = race("decoding", NEW_TOKENS, decode, lambda: other.generate(torch.tensor([prompt]), **options))

    tokens = np.random.default_rng(0).integers(20, config.vocab_size, (ROWS, LENGTH + 1))
    layout = common.make_layout(devices, ROWS, LENGTH, None, "ROWS", config)
    batch = common.make_batch(devices, [[common.Example(row)] for row in tokens], layout.shape)
    step, states = common.compile_train_step(config, devices, checkpoint.base.rates, layout), []
    states.append(common.make_state(config, devices, checkpoint))
    optimizer, inputs = torch.optim.AdamW(other.parameters(), 1e-5, fused=True), torch.tensor(tokens[:, :-1])

    def train():
        state, loss = step(states.pop(), batch, common.Schedule(0.01))
        states.append(state)
        float(loss)

    def train_theirs():
        other.train()(inputs, labels=inputs, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return min(decoding, race("training", ROWS * LENGTH, train, train_theirs)) >= 1 and wait <= 30


def core(folder, bundle):
    checkpoint, other = both(name := "HuggingFaceTB/SmolLM2-135M", folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)

    @torch.no_grad()
    def score(option):
        tokens = torch.tensor(option.tokens.tolist())
        logits = other(tokens[None, :-1], logits_to_keep=len(tokens) - option.start).logits[0]
        targets = tokens[option.start :]
        loss = torch.nn.functional.cross_entropy(logits, targets)
        return core_eval.Score(float(loss), bool((logits.argmax(-1) == targets).all()))

    ours = core_eval._scorer(common.load_model(checkpoint), None)
    theirs = core_eval.Scorer(
        lambda text: [tokenizer.bos_token_id, *tokenizer.encode(text)], lambda rows: [[*map(score, x)] for x in rows]
    )
    idle = ours._replace(score=lambda rows: [[core_eval.Score(0, False)] * len(row) for row in rows])
    accuracies, rows, differing, worst = ({}, {}), 0, 0, 0
    for task in core_eval.CORE_TASKS:
        sizes = [sum(len(x.tokens) for x in row.options) for row in core_eval.core_verdicts(idle, task, bundle, 200)]
        count = max(2, np.searchsorted(np.cumsum(sizes), TASK_TOKENS))
        sides = [core_eval.core_verdicts(scorer, task, bundle, count) for scorer in (ours, theirs)]
        for own, verdicts in zip(accuracies, sides, strict=True):
            own[task] = statistics.fmean(verdict.correct for verdict in verdicts)
        losses = [[loss for verdict in verdicts for loss, _ in verdict.scores] for verdicts in sides]
        worst = max(worst, np.nanmax(np.abs(np.subtract(*losses))))
        rows, differing = rows + count, differing + sum(a.correct != b.correct for a, b in zip(*sides, strict=True))
        print(f"{task}: {count} rows, {accuracies[0][task]:.3f} against {accuracies[1][task]:.3f}", flush=True)
    means = " against ".join(f"{core_eval.core_score(own):.4f}" for own in accuracies)
    print(f"{rows} rows, {differing} verdicts differ, losses within {worst:.1e}; partial CORE {means}")
    return not differing and worst < 1e-3


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        sys.exit(
            not {"speed": speed, "core": core}[sys.argv[1]](Path(work), *sys.argv[2:]) if sys.argv[1:] else __doc__
        )
