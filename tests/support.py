"""Helpers for the tests."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.extend
import numpy as np

import common

ROOT = Path(__file__).resolve().parent.parent
TINY = "--depth 1 --aspect-ratio 32 --head-dim 16 --max-seq-len 64 --total-batch-size 512 --eval-tokens 512".split()


def command(stage, *args, root=ROOT):
    return [sys.executable, str(root / f"{stage}.py"), *map(str, args)]


def run(stage, *args, status=0, env=None, stdin="", root=ROOT):
    """Run a stage as a user would, and check its exit status."""
    env = os.environ | {name: str(value) for name, value in (env or {}).items()}
    done = subprocess.run(
        command(stage, *args, root=root), input=stdin, capture_output=True, text=True, env=env, timeout=600
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def copy_alone(stage, folder):
    """A folder with nothing but a stage and common.py."""
    folder.mkdir()
    for name in (stage, "common"):
        shutil.copy(ROOT / f"{name}.py", folder)
    return folder


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def generated_text(documents, seed=0):
    rng = random.Random(seed)
    nouns = "river engine garden letter winter market teacher window number story bridge forest".split()
    verbs = "follows carries watches builds remembers crosses answers paints".split()

    def sentence():
        return f"The {rng.choice(nouns)} {rng.choice(verbs)} {rng.randrange(100)} of the {rng.choice(nouns)}s."

    return [" ".join(sentence() for _ in range(rng.randint(1, 12))) for _ in range(documents)]


def byte_tokenizer():
    return common.Tokenizer([bytes([byte]) for byte in range(256)])


def cpu_devices(count=1, dtype="float32"):
    return common.choose_devices(16, dtype, jax.devices()[:count])


def random_checkpoint(tokenizer=None, seed=0, scale=0.1, **shape):
    """Weights that are all far from zero, unlike fresh ones, so that every part of the model matters."""
    tokenizer = tokenizer or byte_tokenizer()
    sizes = {"depth": 2, "width": 32, "heads": 2, "kv_heads": 1, "context": 64, "window_pattern": "SL"} | shape
    config = common.Config(vocab_size=tokenizer.vocab_size, **sizes)
    rng = np.random.default_rng(seed)
    params = jax.tree.map(
        lambda spec: np.float32(scale * rng.standard_normal(spec.shape) + (spec.group == "resid")),
        common.param_specs(config),
    )
    base = common.Base(8 * config.context, common.Rates(), "keep")
    run = {"stage": "import", "step": 0, "steps": 0}
    return common.Checkpoint(config, tokenizer, base, common.named(params), {}, run)


def make_model(checkpoint, count=1, dtype="float32"):
    """A model on the first `count` CPU devices."""
    devices = cpu_devices(count, dtype)
    params = common.make_state(checkpoint.config, devices, checkpoint).params
    return common.make_model(checkpoint.config, checkpoint.tokenizer, devices, params)


def copy_edited(folder, name, patch):
    """Copy the stages, with one file patched. Hunks are parted by @@, and each must fit in exactly one place."""
    folder.mkdir(exist_ok=True)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)
    shutil.copytree(ROOT / "tools", folder / "tools", dirs_exist_ok=True)
    text = (ROOT / f"{name}.py").read_text()
    for hunk in patch.split("@@\n"):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (folder / f"{name}.py").write_text(text)
    return folder


def weight_product_types(jaxpr):
    """The dtypes that go into a program's matmuls, apart from attention's, which have batch axes."""
    types = set()
    for step in jaxpr.eqns:
        if step.primitive.name == "dot_general" and not step.params["dimension_numbers"][1][0]:
            types |= {operand.aval.dtype.name for operand in step.invars}
        types = types.union(*map(weight_product_types, jax.extend.core.jaxprs_in_params(step.params)))
    return types
