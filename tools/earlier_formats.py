"""What a checkpoint of format 1 or 2 does not record: which model it holds, and which conversations it never saw.

A checkpoint of format 2 stores the signature below. One of format 1 holds the unedited model, which is nanochat's, and
so do imports and exports.
"""

import json
import math
import re
import zlib
from dataclasses import replace
from typing import Any

import jax
import msgpack
import numpy as np

import common

_UNEDITED = [256, 1024, 256, 1024, 256, 1024, -1.1425, 8.0929, -6.4156, -5.6942, 1.1926, 10.2385, 2.23, 0.4024]
_UNEDITED += [-1.4514, 0.072, -2.1947, 0.3666, 5.8002, -0.1088, 2.0037, -3.1602]


def _has_signature(config: common.Config, signature: list[float]) -> bool:
    """That is the windows, and 16 logits of made-up weights. Checkpoints hold it, so no detail here may change."""
    rng = np.random.RandomState(0)  # which, unlike the newer generators, NumPy promises never to change
    noise, tokens = rng.randn(10_007).astype(np.float32), rng.randint(config.vocab_size, size=(1, 24))
    tokens[0, 14] = config.bos
    narrow = replace(config, short_window=5, window_pattern="SL")  # so that a window's edge shows in so few tokens

    def weight(path: Any, spec: common.Spec) -> jax.Array:
        name = re.sub(r"(?<=[._])\d+", lambda index: str(int(index[0]) % 3), common.array_name(path))
        values = jax.numpy.resize(np.roll(noise, zlib.crc32(name.encode())), spec.shape)
        return values / math.sqrt(spec.shape[-1]) if len(spec.shape) > 1 else 0.7 + 0.1 * values

    @jax.jit
    def logits() -> jax.Array:
        params = jax.tree.map_with_path(weight, common.param_specs(narrow))
        hidden, _ = common.forward(narrow, common.Plain(), params, jax.numpy.array(tokens))
        return common.logits(narrow, params["lm_head"], 5 * hidden[0, -1])  # 5 reaches the soft cap

    with jax.default_device("cpu"):
        return np.allclose(np.append(config.windows, logits()[:16]), signature, rtol=0, atol=2e-3)


def is_unedited() -> bool:
    return _has_signature(common.Config(6, 32, 2, 1, 1024, 300, "SL"), _UNEDITED)


def is_same_model(checkpoint: Any) -> bool:
    """Whether this code computes the model that a loaded checkpoint of format 1 or 2 was trained as."""
    record = msgpack.unpackb((checkpoint.folder / common.MARKER).read_bytes()).get("model")
    return _has_signature(checkpoint.config, record["logits"]) if record else is_unedited()


def held_out(source: common.Source, reading: common.Reading) -> common.Conversations:
    """What the chat stages that wrote those formats held out of a file. They trained on some of today's share."""
    rows = common.load_conversations(source._replace(split=None), None, 0, reading)
    keys = [common.digest(json.dumps(row.messages[:-1]).encode()) for row in rows]
    distinct = sorted(set(keys))
    chosen = set(distinct[: min(500, len(distinct) - 1, len(distinct) // 25 or 1)])
    return [row for row, key in zip(rows, keys, strict=True) if key in chosen]
