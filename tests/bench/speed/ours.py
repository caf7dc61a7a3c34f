"""jaxchat's side of the speed benchmark. With --beside, the checkout may be an earlier release."""

import functools
import json
import os
import shutil
import sys
from pathlib import Path

sys.path.insert(0, json.loads(sys.argv[1])["checkout"])

import jax
import jax.numpy as jnp
import worker

import common
import core_eval
import pretrain
import tok


def find(module, name):
    """Earlier releases kept it private."""
    return getattr(module, name, None) or getattr(module, f"_{name}")


def fresh_model(job):
    config = common.Config(**job["config"])
    devices = common.choose_devices(config.head_dim, job["dtype"])
    tokenizer = common.load_tokenizer(Path(job["tokens"]) / "tokenizer.tiktoken")
    return common.make_model(config, tokenizer, devices, common.init_params(config, 0))


def matmuls(job):
    x = jnp.ones((2048, 2048))
    multiply = jax.jit(jnp.matmul)
    yield "", lambda: 2 * 2048**3 * len(jax.block_until_ready([multiply(x, x) for _ in range(4)]))


def batches_of(corpus, packing, layout):
    return find(pretrain, "batches")([find(pretrain, "Source")("", corpus, 1.0)], packing, layout, seed=0, first=0)


def train(job):
    config, corpus = common.Config(**job["config"]), common.Corpus(Path(job["tokens"]), "train")
    devices = common.choose_devices(config.head_dim, job["dtype"])
    state = common.make_state(config, devices, None)
    compile_step = functools.cache(common.compile_train_step)
    for microbatch in job["microbatches"]:
        layout = common.make_layout(devices, job["batch"] // config.context, config.context, microbatch, "the batch")
        batches = batches_of(corpus, "crop", layout)

        def run(layout=layout, batches=batches):
            nonlocal state
            step = compile_step(config, devices, common.Rates(), layout)
            for _ in range(job["steps"]):
                state, loss = step(state, common.make_batch(devices, next(batches), layout.shape), common.Schedule(0.1))
            assert jnp.isfinite(loss)
            return job["steps"] * job["batch"]

        yield f"microbatch {microbatch}", run


def rollouts(job):
    model, sampling = fresh_model(job), common.Sampling(job["new_tokens"], top_k=50)

    def run():
        groups = common.generate(model, job["prompts"], sampling, job["samples"])
        return sum(len(reply.tokens) for replies in groups for reply in replies)

    yield "", run


decode = rollouts  # of one prompt


def core(job):
    scorer = core_eval._scorer(fresh_model(job), None)
    yield "", lambda: len(core_eval.core_verdicts(scorer, "arc_easy", Path(job["bundle"]), job["rows"]))


def bpe(job):
    texts = json.loads(Path(job["texts"]).read_text())

    def run():
        words = find(tok, "count_words")(texts, common.SPLIT_PATTERN)
        pieces = find(tok, "learn_merges")(words, job["merges"])
        Path(job["out"]).write_bytes(b"\n".join(piece.hex().encode() for piece in pieces))
        return job["bytes"]

    yield "", run


def tokenize(job):
    def run():
        shutil.rmtree(job["tokens"], ignore_errors=True)  # or it would find its work done
        tok.main(["--data", *job["sources"], "--out", job["tokens"]])
        shards = json.loads((Path(job["tokens"]) / "tokens.json").read_text())
        return sum(shard["bytes"] for shard in shards["train"] + shards["val"]) / 1e6

    yield "", run


def feed(job):
    """One pass over the corpus, in batches of the speedrun's context."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    devices, corpus = common.choose_devices(128), common.Corpus(Path(job["tokens"]), "train")
    layout = common.Layout(256, 2048, 1)
    steps = corpus.size // (layout.rows * layout.length)

    def run():
        batches = batches_of(corpus, job["packing"], layout)
        for _ in range(steps):
            jax.block_until_ready(common.make_batch(devices, next(batches), layout.shape))
        return steps * layout.rows * layout.length

    yield "", run


if __name__ == "__main__":
    if Path(common.__file__).with_name("tools").joinpath("chips.py").exists():
        common.load_tool("chips").keep_freed_memory()  # as every stage does; `start_jax` would also cache the compiling
    worker.serve(globals())
