"""The peer's side of the speed benchmark: calls into the nanochat checkout that is the working directory."""

import json
import os
import pickle
import random
import sys
from pathlib import Path

sys.path.insert(0, os.getcwd())

import rustbpe
import torch
import worker
from nanochat.core_eval import evaluate_example
from nanochat.engine import Engine
from nanochat.gpt import GPT, GPTConfig
from nanochat.tokenizer import SPLIT_PATTERN, RustBPETokenizer


def fresh_model(job):
    names = {"depth": "n_layer", "width": "n_embd", "heads": "n_head", "kv_heads": "n_kv_head"}
    names["context"] = "sequence_len"
    model = GPT(GPTConfig(**{names.get(name, name): value for name, value in job["config"].items()}))
    model.init_weights()
    return model


def tokenizer(job):
    return RustBPETokenizer(pickle.loads((Path(job["tokens"]) / "encoding.pkl").read_bytes()), "<|bos|>")


def matmuls(job):
    x = torch.ones(2048, 2048)
    yield "", lambda: 2 * 2048**3 * len([x @ x for _ in range(4)])


def train(job):
    """Its batches are ready in memory, so its loader costs it nothing."""
    model, context = fresh_model(job), job["config"]["context"]
    optimizer, compiled = model.setup_optimizer(), torch.compile(model, dynamic=False)
    for group in optimizer.param_groups:
        group["lr"] *= 0.1
    text = torch.from_file(str(Path(job["tokens"]) / "train_00000.tokens"), size=2**20, dtype=torch.uint16).long()
    for microbatch in job["microbatches"]:

        def run(microbatch=microbatch):
            for _ in range(job["steps"]):
                at = random.randrange(len(text) - job["batch"])
                inputs, targets = (text[at + shift :][: job["batch"]].view(-1, microbatch, context) for shift in (0, 1))
                for pair in zip(inputs, targets, strict=True):
                    loss = compiled(*pair) / len(inputs)
                    loss.backward()
                optimizer.step()
                model.zero_grad()
            assert loss.isfinite()
            return job["steps"] * job["batch"]

        yield f"microbatch {microbatch}", run


def decode(job):
    """It goes on computing a row that has ended, and those tokens count in its favour."""
    engine = Engine(fresh_model(job).eval(), tokenizer(job))

    def run():
        streams = (engine.generate(prompt, job["samples"], job["new_tokens"], top_k=50) for prompt in job["prompts"])
        return sum(len(column) for stream in streams for column, _ in stream)

    yield "", run


rollouts = decode  # its RL takes one question at a time


def core(job):
    model, encoder = fresh_model(job).eval(), tokenizer(job)
    with (Path(job["bundle"]) / "eval_data/world_knowledge/arc_easy.jsonl").open() as file:
        rows = [json.loads(line) for line in file]
    random.Random(1337).shuffle(rows)
    task = {"task_type": "multiple_choice", "num_fewshot": 10, "continuation_delimiter": "\nAnswer: "}
    yield "", lambda: len([evaluate_example(at, model, encoder, rows, "cpu", task) for at in range(job["rows"])])


def bpe(job):
    texts = json.loads(Path(job["texts"]).read_text())

    def run():
        trainer = rustbpe.Tokenizer()
        trainer.train_from_iterator(iter(texts), job["merges"], pattern=SPLIT_PATTERN)
        ranked = sorted(trainer.get_mergeable_ranks(), key=lambda entry: entry[1])
        Path(job["out"]).write_bytes(b"\n".join(bytes(piece).hex().encode() for piece, _ in ranked))
        return job["bytes"]

    yield "", run


if __name__ == "__main__":
    worker.serve(globals())
