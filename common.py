"""What two or more stages of jaxchat need, from the idea down to the machinery.

The recipe, to read first
    1. Model            the config, the parameters and the forward pass
    2. Loss             logits and cross-entropy
    3. Optimizer        Muon, joined with AdamW
    4. Train step       gradients over microbatches, and the update
    5. Sampling         drawing tokens, with a key/value cache and a calculator
The machine, for those who tune speed
    6. Devices          the mesh, the hosts, and how weights and rows are spread over them
    7. Kernels          fast twins of the recipe's plain code, for a TPU, a GPU and a CPU
    8. Batched inference
The plumbing, for those with a fault to find
    9. Tokenizer   10. Rows   11. Checkpoints   12. Runs   13. Files   14. Tasks   15. Command line
    16. Earlier releases

Axes: B rows (the sequences of a batch), T positions, S cached positions, D width, H query heads, K key/value heads,
C channels of a head, V vocabulary. Matrices are (out, in), as in torch.

The recipe calls these helpers from further down. Read each as the plain code beside it:
    _matmul, _to_heads, _from_heads   x @ weight.T, with the heads split off or joined
    _look_up(table, ids, dtype)       table[ids]
    _locate, _new_cache               each token's position and the token before it; a Cache of the layers' k and v
    attend                            `_plain_attention`, with no cache
    _recomputed(f)                    f, run again in the backward pass to save memory
    _rematerialized(layer)            the same for a whole layer, under --remat
    _tables_in_float32(params)        params, so cast that the embeddings' gradients are summed in float32
    _sum_in_chunks                    (losses * batch.weights).sum()
    _sum_over_tokens(value, weights)  (value * weights).sum(), over B and T only
    _for_each_microbatch(add, ...)    for rows in microbatches: totals = add(totals, rows)
    _sum_over_devices                 each device takes its own rows, and their results are added up
    _update(optimizer, ...)           optimizer.update(gradients, state.moments, state.params)
    _map_matrices(f, tree)            f of each matrix
    _keep_best                        zero all but the likeliest tokens, whose `amounts` add up to `enough`
"""

from __future__ import annotations

import argparse
import ast
import base64
import bisect
import contextlib
import fcntl
import functools
import gzip
import hashlib
import importlib.util
import inspect
import io
import itertools
import json
import math
import operator
import os
import random
import re
import shutil
import signal
import statistics
import sys
import threading
import time
import traceback
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import MISSING, asdict, dataclass, fields, replace
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn, TypeVar
from urllib.parse import urlsplit

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
import requests
import tiktoken
import urllib3
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

Params = dict[str, Any]  # a pytree of arrays, laid out by `param_specs`

# ======================================================================================================================
# 1. Model
# ======================================================================================================================


@dataclass(frozen=True)
class Config:
    """The model, as data. Give a new field a default: checkpoints that lack the field take it."""

    depth: int  # layers
    width: int
    heads: int
    kv_heads: int  # fewer than `heads` for grouped-query attention
    context: int  # in tokens
    vocab_size: int
    window_pattern: str  # Short and Long attention windows, repeated over the layers
    short_window: int = 0  # in tokens; 0 for a quarter of the context, rounded up to a multiple of 128
    rotary_base: float = 100_000.0
    qk_gain: float = 1.2  # queries and keys are normalised to this size
    mlp_ratio: float = 4.0
    soft_cap: float = 15.0  # on the logits; 0 for none
    smear_channels: int = 24  # how many channels the gate of `smear`, below, reads
    value_gate_channels: int = 12
    value_gate_scale: float = 3.0
    value_embeddings: bool = True  # add an embedding of the token to attention's values; see `_attention`
    smear: bool = True  # add some of the previous token's embedding; see `_embed`
    backout: bool = True  # subtract the middle layer's output at the end; see `forward`
    x0: bool = True  # add the token's embedding back before each layer; see `_mix`
    optimizer: str = "muon"  # of the layers' matrices; or "adamw"

    def __post_init__(self) -> None:
        _check_config(self)

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def windows(self) -> list[int]:
        """How many earlier positions each layer sees. The last layer's window is always long."""
        short = self.short_window or round_up(math.ceil(self.context / 4), 128)
        letters = (self.window_pattern * self.depth)[: self.depth - 1] + "L"
        return [short if letter == "S" else self.context for letter in letters]


class Spec(NamedTuple):
    """One parameter. Its initial values, optimizer, sharding and place in checkpoints all follow from this."""

    shape: tuple[int, ...]
    group: str  # which of `_make_optimizer`'s groups trains it
    init: str = "zeros"  # or "ones", "normal", "uniform" or "linspace"
    values: tuple[float, float] = (0, 0)  # the mean and std, the low and high, or the first and last

    def sparse(self, share: float) -> Spec:
        """Say that a token uses only this share of it, as of a stack of experts. FLOPs and MFU then count that."""
        spec = _SparseSpec(*self)
        spec.share = share
        return spec


class _SparseSpec(Spec):
    share: float


def param_specs(config: Config) -> Params:
    """The parameters' pytree, with a `Spec` in place of each array."""
    D, V = config.width, round_up(config.vocab_size, 64)  # the vocabulary is padded, for speed
    kv_width, mlp_width = config.kv_heads * config.head_dim, round(config.mlp_ratio * D)
    s = math.sqrt(3 / D)  # uniform in +-s has a std of 1 / sqrt(D)
    tables = {"wte": Spec((V, D), "wte", "normal", (0, 0.8))}
    layers = []
    for index in range(config.depth):
        layer = {
            "q": Spec((D, D), "matrix", "uniform", (-s, s)),
            "k": Spec((kv_width, D), "matrix", "uniform", (-s, s)),
            "v": Spec((kv_width, D), "matrix", "uniform", (-s, s)),
            "attn_proj": Spec((D, D), "matrix", "zeros"),
            "fc": Spec((mlp_width, D), "matrix", "uniform", (-0.4 * s, 0.4 * s)),
            "mlp_proj": Spec((D, mlp_width), "matrix", "zeros"),
        }
        if config.value_embeddings and index % 2 == (config.depth - 1) % 2:  # every other layer, and the last
            layer["value_gate"] = Spec((config.kv_heads, config.value_gate_channels), "matrix", "uniform", (0, 0.02))
            tables[f"value_{index}"] = Spec((V, kv_width), "value", "uniform", (-s, s))
        layers.append(layer)
    specs = {
        "tables": tables,
        "layers": layers,
        "lm_head": Spec((V, D), "lm_head", "normal", (0, 0.001)),
        "resid_lambdas": Spec((config.depth,), "resid", "linspace", (1.15, 1.05)),
    }
    if config.x0:
        specs["x0_lambdas"] = Spec((config.depth,), "x0", "linspace", (0.20, 0.05))
    if config.smear:
        specs["smear_gate"] = Spec((1, config.smear_channels), "smear", "uniform", (0, 0.02))
        specs["smear_lambda"] = Spec((1,), "smear", "zeros")
    if config.backout:
        specs["backout_lambda"] = Spec((1,), "smear", "linspace", (0.2, 0.2))  # 0.2; nanochat trains it with the smear
    return specs


def _initial_values(key: Array, spec: Spec) -> Array:
    a, b = spec.values
    match spec.init:
        case "zeros" | "ones":
            return jnp.full(spec.shape, spec.init == "ones", jnp.float32)
        case "normal":
            return a + b * jax.random.normal(key, spec.shape)
        case "uniform":
            return jax.random.uniform(key, spec.shape, minval=a, maxval=b)
        case "linspace" | "ramp":
            return jnp.broadcast_to(np.linspace(a, b, spec.shape[-1], dtype=np.float32), spec.shape)
    raise ValueError(f"a Spec's init is zeros, ones, normal, uniform or linspace, not {spec.init!r}")


def init_params(config: Config, seed: int = 0, devices: Devices | None = None) -> Params:
    """Fresh float32 weights: plain arrays, or the same values sharded over `devices`.

    A parameter's key comes from its name, so adding or dropping one leaves the others' values as they were.
    """

    def init(path: Any, spec: Spec) -> Array:
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(_array_name(path).encode()))
        weight = _initial_values(key, spec)
        return _to_devices(np.asarray(weight), _weight_sharding(devices, spec.shape)) if devices else weight

    return jax.tree.map_with_path(init, param_specs(config), is_leaf=_is_spec)


def count_params(config: Config, *groups: str, active: bool = False) -> int:
    """The number of weights in the given optimizer groups, or in all. With `active`, only those that a token uses."""
    specs = jax.tree.leaves(param_specs(config), is_leaf=_is_spec)
    specs = [spec for spec in specs if spec.group in groups or not groups]
    return round(sum(math.prod(spec.shape) * (getattr(spec, "share", 1) if active else 1) for spec in specs))


def flops_per_token(config: Config) -> int:
    """Forward and backward, counted as nanochat counts them."""
    in_matmuls = count_params(config, "matrix", "lm_head", active=True) + (config.smear_channels if config.smear else 0)
    attended = sum(min(window, config.context) for window in config.windows)
    return 6 * in_matmuls + 12 * config.width * attended


_KV = tuple[Array, Array]  # a layer's keys and values
# What a block hands out beside its states, by name: a value for each token, (B, T, ...). Training logs the mean of
# each, and adds it to the loss if its name starts with "loss/". The stock model has none.
_Extras = dict[str, Array]


class Cache(NamedTuple):
    """The key/value cache: what later positions need from earlier ones."""

    tokens: Array  # (B, S)
    keys: list[Array]  # (B, K, S, C) for each layer
    values: list[Array]


class _Inputs(NamedTuple):
    """The tokens of a forward pass, and where they stand. With these, the blocks need not know about the cache."""

    tokens: Array  # (B, T)
    previous: Array  # (B, T), the token before each; 0 at position 0
    positions: Array  # (B or 1, T)
    cache: Cache | None


# Matrices and activations are bfloat16 on accelerators. Vectors and scalars stay float32, and so do their gradients.


def _linear(devices: Devices, x: Array, weight: Array) -> Array:
    return _matmul(devices, "...i,oi->...o", x, weight)


def _inverse_rms(x: Array) -> Array:
    return lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(axis=-1, keepdims=True) + jnp.finfo(jnp.float32).eps)


def _norm(x: Array) -> Array:
    """RMS norm, with no gain."""
    return (x * _inverse_rms(x)).astype(x.dtype)


def _gate(x: Array, weight: Array) -> Array:
    """Numbers between 0 and 1, read from the first few channels of x."""
    return jax.nn.sigmoid((x[..., : weight.shape[1]].astype(weight.dtype) @ weight.T).astype(jnp.float32))


def _rotary(config: Config, x: Array, positions: Array) -> Array:
    """Rotary embedding (arXiv 2104.09864): a head's halves (a, b) become (a cos + b sin, b cos - a sin)."""
    C = x.shape[-1]
    frequencies = (config.rotary_base ** (-np.arange(0, C, 2) / C)).astype(np.float32)
    angles = positions[:, None, :, None] * np.concatenate([frequencies, -frequencies])  # (B, 1, T, C)
    return x * jnp.cos(angles) + _swap_halves(x) * jnp.sin(angles)


@jax.named_scope("embed")
def _embed(config: Config, params: Params, inputs: _Inputs) -> Array:
    dtype = params["layers"][0]["q"].dtype  # activations take the matrices' dtype
    tokens = jnp.concatenate([inputs.previous[:, :1], inputs.tokens], axis=1)  # (B, 1 + T)
    embeddings = _norm(_look_up(params["tables"]["wte"], tokens, dtype))
    x, before = embeddings[:, 1:], embeddings[:, :-1]
    if config.smear:  # mix in the previous token, which gives every layer bigrams for free
        strength = params["smear_lambda"] * _gate(x, params["smear_gate"])
        x = x + strength * (inputs.positions > 0)[..., None] * before
    return x.astype(dtype)


def _mix(config: Config, params: Params, index: int, x: Array, x0: Array) -> Array:
    """Before each layer, rescale the residual stream and add back some of the embedding."""
    x = params["resid_lambdas"][index] * x
    if config.x0:
        x = x + params["x0_lambdas"][index] * x0
    return x.astype(x0.dtype)


def _plain_attention(q: Array, k: Array, v: Array, distance: Array | np.ndarray, window: int) -> Array:
    """softmax(q k^T) v, where a position sees itself and the `window` positions before it.

    q is (B, H, T, C), k and v are (B, K, S, C), and `distance` (B or 1, T, S) is how far back each key lies.
    """
    B, H, T, C = q.shape
    K, S = k.shape[1:3]
    q = q.reshape(B, K, -1, C)  # the H / K query heads that share a key/value head lie end to end
    scores = jnp.einsum("bktc,bksc->bkts", q, k, preferred_element_type=jnp.float32)
    visible = ((distance >= 0) & (distance <= window))[:, None, None]  # causal, and within the window
    scores = jnp.where(visible, scores.reshape(B, K, H // K, T, S), -jnp.inf).reshape(B, K, -1, S)
    exps = jnp.exp(scores - lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    y = jnp.einsum("bkts,bksc->bktc", exps.astype(v.dtype), v, preferred_element_type=jnp.float32)
    y = y / exps.sum(axis=-1, keepdims=True)  # the softmax's division comes last, where there are fewer numbers
    return y.astype(v.dtype).reshape(B, H, T, -1)


def _attend_in_layer(
    devices: Devices, inputs: _Inputs, index: int, q: Array, k: Array, v: Array, window: int, dtype: Any
) -> tuple[Array, _KV]:
    """Attention over these tokens, and over layer `index` of the cache if there is one; and all the keys and values."""
    q = q / math.sqrt(q.shape[-1])
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    if not inputs.cache:
        return attend(devices, q, k, v, window), (k, v)  # `_plain_attention`, by the device's fastest kernel
    B, K = k.shape[:2]
    slots = jnp.arange(B)[:, None, None], jnp.arange(K)[:, None], inputs.positions[:, None]  # row, head, position
    k = inputs.cache.keys[index].at[slots].set(k, mode="drop")
    v = inputs.cache.values[index].at[slots].set(v, mode="drop")
    distance = inputs.positions[:, :, None] - jnp.arange(k.shape[2])
    return _plain_attention(q, k, v, distance, window), (k, v)


@jax.named_scope("attention")
def _attention(
    config: Config, devices: Devices, params: Params, index: int, x: Array, inputs: _Inputs, extras: _Extras
) -> tuple[Array, _KV]:
    """The layer's output, and its keys and values for the cache."""
    layer = params["layers"][index]
    q, k, v = (_to_heads(devices, x, layer[name], config.head_dim) for name in "qkv")  # (B, H or K, T, C)
    q = _rotary(config, q, inputs.positions) * (config.qk_gain * _inverse_rms(q))  # QK norm
    k = _rotary(config, k, inputs.positions) * (config.qk_gain * _inverse_rms(k))
    if "value_gate" in layer:  # value embeddings (after arXiv 2410.17897): capacity at almost no FLOPs
        strength = config.value_gate_scale * _gate(x, layer["value_gate"]).astype(v.dtype)  # (B, T, K)
        embedding = _look_up(params["tables"][f"value_{index}"], inputs.tokens, v.dtype)
        gated = strength[..., None] * embedding.reshape(*strength.shape, -1)  # (B, T, K, C)
        v = v + gated.swapaxes(1, 2)
    y, kv = _attend_in_layer(devices, inputs, index, q, k, v, config.windows[index], layer["q"].dtype)
    return _from_heads(devices, y, layer["attn_proj"]), kv


def _activation(x: Array) -> Array:
    return jnp.square(jax.nn.relu(x))


@jax.named_scope("mlp")
def _mlp(config: Config, devices: Devices, layer: Params, x: Array, extras: _Extras) -> Array:
    hidden = _recomputed(_activation)(_linear(devices, x, layer["fc"]))
    return _linear(devices, hidden, layer["mlp_proj"])


def _layer(
    config: Config, devices: Devices, index: int, params: Params, x: Array, x0: Array, inputs: _Inputs
) -> tuple[Array, _KV, _Extras]:
    extras: _Extras = {}
    x = _mix(config, params, index, x, x0)
    attended, kv = _attention(config, devices, params, index, _norm(x), inputs, extras)
    x = x + attended
    x = x + _mlp(config, devices, params["layers"][index], _norm(x), extras)
    return x, kv, extras


def forward(
    config: Config,
    devices: Devices,
    params: Params,
    tokens: Array,
    past: tuple[Cache, Array] | None = None,
    embeddings: dict[str, Array] | None = None,
    extras: _Extras | None = None,
) -> tuple[Array, Cache]:
    """The final hidden states (B, T, D) of `tokens` (B, T), and a cache. This is plain code for one device's rows.

    `past` is a cache and the position (B,) at which each row carries on from it. What the cache holds from there on is
    ignored, so rows may differ in length, and one prefix may be continued in several ways.
    `embeddings` gives, by table, the (B, T, ...) vectors to use in place of looking the tokens up. No stage uses it.
    A dictionary given as `extras` is filled with the layers' own, as NAME/LAYER.
    """
    params = _with_embeddings(params, embeddings)
    inputs = _locate(tokens, past)
    x = x0 = _embed(config, params, inputs)
    layer = _rematerialized(_layer) if devices.remat else _layer
    kvs = []
    for index in range(config.depth):
        x, kv, handed_out = layer(config, devices, index, params, x, x0, inputs)
        kvs.append(kv)
        if extras is not None:
            extras.update({f"{name}/{index}": value for name, value in handed_out.items()})
        if index == config.depth // 2:
            middle = x
    if config.backout:  # take away mid-depth features, which later layers needed and the prediction does not
        x = x - params["backout_lambda"] * middle
    return _norm(x).astype(x0.dtype), _new_cache(inputs, kvs)


class Model(NamedTuple):
    """A model ready to be run."""

    config: Config
    tokenizer: Tokenizer
    devices: Devices
    params: Params


# ======================================================================================================================
# 2. Loss
# ======================================================================================================================


class Batch(NamedTuple):
    inputs: Array  # (B, T)
    targets: Array  # (B, T), with -1 where nothing is trained
    weights: Array  # (B, T), of each target's loss: 1, or in RL the advantage


@jax.named_scope("head")
def logits(config: Config, lm_head: Array, hidden: Array, dtype: Any = jnp.float32) -> Array:
    """Float32 logits (..., V), without the vocabulary's padding. `dtype` is that of the matmul."""
    scores = jnp.einsum("...d,vd->...v", hidden, lm_head[: config.vocab_size], preferred_element_type=dtype)
    scores = scores.astype(jnp.float32)
    if config.soft_cap:
        scores = config.soft_cap * jnp.tanh(scores / config.soft_cap)
    return scores


def cross_entropy(scores: Array, targets: Array) -> Array:
    """The loss at each position, from logits (..., V). A target of -1 gives a finite value."""
    is_target = jnp.arange(scores.shape[-1]) == targets[..., None]  # faster to differentiate than indexing
    scores = scores - lax.stop_gradient(scores.max(axis=-1, keepdims=True))  # so that exp cannot overflow
    return jnp.log(jnp.exp(scores).sum(axis=-1)) - jnp.where(is_target, scores, 0).sum(axis=-1)


def _token_losses(config: Config, lm_head: Array, hidden: Array, targets: Array) -> Array:
    """What training minimises, for a chunk of positions: (N, D) and (N,) give (N,). Validation does not use it."""
    scores = logits(config, lm_head, hidden, hidden.dtype)
    return cross_entropy(scores, targets)


def _loss(config: Config, devices: Devices, params: Params, batch: Batch) -> tuple[Array, _Extras]:
    """One microbatch's share of the step's loss, and of the extras.

    The logits are made in chunks, as all of them would fill memory.
    """
    extras: _Extras = {}
    hidden, _ = forward(config, devices, params, batch.inputs, extras=extras)
    loss = _sum_in_chunks(devices, functools.partial(_token_losses, config), params["lm_head"], hidden, batch)
    extras = {name: _sum_over_tokens(value, abs(batch.weights), name) for name, value in extras.items()}
    terms = [value.sum() for name, value in extras.items() if name.startswith("loss/")]
    return sum(terms, start=loss), extras


# ======================================================================================================================
# 3. Optimizer
# ======================================================================================================================

# Polar Express (arXiv 2505.16932): five polynomials that together take every singular value close to 1.
_POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)


def _l2_norm(x: Array, axis: int | tuple[int, int] = (-2, -1)) -> Array:
    """The Frobenius norm of each matrix, or the norm along one axis."""
    return jnp.sqrt(jnp.square(x.astype(jnp.float32)).sum(axis=axis, keepdims=True))


def _orthogonalize(x: Array) -> Array:
    """Nearly the closest orthogonal matrix to each of a stack (N, rows, columns), by Newton-Schulz iteration."""
    dtype, (rows, columns) = x.dtype, x.shape[1:]
    typical_row = _l2_norm(x) / math.sqrt(rows)
    x = x * (typical_row / jnp.maximum(_l2_norm(x, -1), 1e-6))  # rows of equal norm converge sooner
    x = (x / (1.01 * _l2_norm(x) + 1e-6)).astype(dtype)  # no singular value may start above 1
    for a, b, c in _POLAR_EXPRESS:
        gram = x.mT @ x if rows > columns else x @ x.mT  # the smaller of the two
        polynomial = b * gram + c * (gram @ gram)
        x = a * x + (x @ polynomial if rows > columns else polynomial @ x)
    return x


class _MuonState(NamedTuple):
    momentum: Params
    variance: Params  # one value for each row of a tall or square matrix, and for each column of a wide one


def muon(learning_rate: optax.ScalarOrSchedule, dtype: str = "float32") -> optax.GradientTransformationExtraArgs:
    """Muon, with NorMuon's variance scaling (arXiv 2510.05491) and cautious weight decay (arXiv 2510.12402).

    It steps along the orthogonalized momentum. A weight's last two axes are its matrix, as (out, in).
    `update` takes `momentum` and `weight_decay` as keywords.
    """
    if callable(learning_rate):
        return optax.chain(muon(1.0, dtype), optax.scale_by_schedule(learning_rate))

    def mean_square(x: Array) -> Array:
        return jnp.square(x).mean(axis=-1 if x.shape[-2] >= x.shape[-1] else -2, keepdims=True)

    def init(params: Any) -> _MuonState:
        if vectors := [name for name, weight in _named(params).items() if weight.ndim < 2]:
            raise ValueError(f"Muon takes only matrices; give {vectors[0]} to another optimizer")
        zeros = jax.tree.map(jnp.zeros_like, params)
        return _MuonState(zeros, jax.tree.map(mean_square, zeros))

    def update(
        updates: Any, state: Any, params: Any = None, *, momentum: Any = 0.95, weight_decay: Any = 0.0, **_: Any
    ) -> tuple[Any, _MuonState]:
        if params is None and weight_decay:
            raise ValueError("Muon's weight decay needs the params")

        def blend(old: Array, gradient: Array) -> Array:
            return momentum * old + (1 - momentum) * gradient

        def to_full_norm(x: Array) -> Array:
            """The norm that a truly orthogonal matrix would have."""
            return x * (math.sqrt(min(x.shape[-2:])) / jnp.maximum(_l2_norm(x), 1e-6))

        def weight_update(x: Array, variance: Array, weight: Array | float = 0.0) -> Array:
            u = x * lax.rsqrt(jnp.maximum(variance, 1e-10))  # NorMuon evens out the neurons, and keeps the norm
            u = u * (_l2_norm(x) / jnp.maximum(_l2_norm(u), 1e-10))
            # Cautious: decay only the weights that the update already moves towards zero.
            decay = jnp.where(u * weight >= 0, weight_decay * weight, 0)
            tall_scale = math.sqrt(max(1, x.shape[-2] / x.shape[-1]))  # more outputs than inputs take a larger step
            return -learning_rate * tall_scale * (u + decay)

        # Momentum with Nesterov's look-ahead; orthogonalize it; track each neuron's variance; and take the step.
        average = jax.tree.map(blend, state.momentum, updates)
        nesterov = jax.tree.map(lambda old, gradient: blend(old, gradient).astype(dtype), average, updates)
        direction = jax.tree.map(to_full_norm, _map_matrices(_orthogonalize, nesterov))
        variance = jax.tree.map(lambda old, x: 0.9 * old + 0.1 * mean_square(x), state.variance, direction)
        trees = (direction, variance) if params is None else (direction, variance, params)
        return jax.tree.map(weight_update, *trees), _MuonState(average, variance)

    return optax.GradientTransformationExtraArgs(init, update)


REFERENCE_BATCH = 2**19  # tokens in a step at depth 12, where the rates were tuned


class Rates(NamedTuple):
    """The four named learning rates. The defaults are pretraining's, at the reference batch."""

    embedding_lr: float = 0.3  # the tables
    unembedding_lr: float = 0.008  # lm_head
    matrix_lr: float = 0.02  # the layers
    scalar_lr: float = 0.5  # resid_lambdas and x0_lambdas

    def suited_to(self, config: Config) -> Rates:
        """At the same rate, AdamW would move a matrix several times as far as Muon does."""
        return self._replace(matrix_lr=0.003) if config.optimizer == "adamw" else self

    def with_flags(self, args: argparse.Namespace) -> Rates:
        return self._replace(**{name: rate for name in self._fields if (rate := getattr(args, name)) is not None})

    def scaled(self, factor: float) -> Rates:
        return Rates(*(rate * factor for rate in self))


class Schedule(NamedTuple):
    """What changes from step to step. These are arguments of the compiled step, so resuming needs only the step."""

    multiplier: float  # of every learning rate
    momentum: float = 0.95  # Muon's
    weight_decay: float = 0.0  # of the layers' matrices


def _make_optimizer(config: Config, rates: Rates, schedule: Schedule, dtype: str) -> optax.GradientTransformation:
    """Muon for the matrices inside the layers, and AdamW for the rest. Any optax optimizer may take their place."""
    c = math.sqrt(768 / config.width)  # the rates were tuned at a width of 768, and a wider model needs lower ones

    def adamw(rate: float, b1: float, b2: float, decay: float) -> optax.GradientTransformation:
        return optax.adamw(rate, b1, b2, eps=1e-10, weight_decay=decay)

    init, update = muon(rates.matrix_lr, dtype)
    scheduled = functools.partial(update, momentum=schedule.momentum, weight_decay=schedule.weight_decay)
    for_matrices = {
        "muon": optax.GradientTransformation(init, scheduled),
        "adamw": adamw(rates.matrix_lr, 0.9, 0.95, schedule.weight_decay),
    }
    groups = {
        "matrix": for_matrices[config.optimizer],
        "lm_head": adamw(rates.unembedding_lr * c, 0.8, 0.96, 0.01),
        "wte": adamw(rates.embedding_lr * c, 0.8, 0.995, 0.001),
        "value": adamw(rates.embedding_lr * c / 2, 0.8, 0.995, 0.01),
        "resid": adamw(rates.scalar_lr / 100, 0.8, 0.95, 0.05),
        "x0": adamw(rates.scalar_lr, 0.96, 0.95, 0.0),
        "smear": adamw(0.2, 0.8, 0.95, 0.0),  # a fixed rate, as in nanochat
    }
    by_group = optax.partition(groups, _map_specs(lambda spec: spec.group, config))
    return optax.chain(by_group, optax.scale(schedule.multiplier))


# ======================================================================================================================
# 4. Train step
# ======================================================================================================================


class State(NamedTuple):
    params: Params  # the float32 master weights, sharded over the devices
    moments: optax.OptState  # the optimizer state


def _model_weights(state: State) -> Params:
    """The weights that are evaluated and saved as the model. They could be an average that the optimizer keeps."""
    return state.params


def loss_and_gradients(
    config: Config,
    devices: Devices,
    microbatch: int,
    params: Params,
    batch: Batch,
    lengths: Sequence[int] = (),
    extras: _Extras | None = None,
) -> tuple[Array, Params]:
    """The mean loss over a batch's targets, and its gradients. Each device accumulates them over microbatches.

    Given `lengths`, rows with no weight are skipped and the others are cut to one of them. That changes only the speed.
    A dictionary given as `extras` is filled with the means of the model's.
    """
    loss_fn = functools.partial(_loss, config, replace(devices, training=True))
    target_count = jnp.maximum((batch.targets >= 0).sum(), 1)
    batch = batch._replace(weights=jnp.where(batch.targets >= 0, batch.weights, 0) / target_count)
    batch, cuts = _skip_padding(devices, batch, microbatch, lengths)

    def accumulate(params: Params, own_rows: Batch, cuts: _Cuts) -> Any:
        def of_microbatch(rows: Batch) -> Any:
            return jax.value_and_grad(loss_fn, has_aux=True)(_tables_in_float32(config, params), rows)

        def add(totals: Any, rows: Batch) -> Any:
            return jax.tree.map(jnp.add, totals, of_microbatch(rows))

        shapes = jax.eval_shape(loss_fn, params, own_rows), params
        zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, jnp.float32), shapes)
        return _for_each_microbatch(add, zeros, own_rows, microbatch, cuts)

    # Each device runs `accumulate` on its own rows, with a copy of the weights that is cast to `devices.dtype`.
    (loss, sums), gradients = _sum_over_devices(devices, accumulate, params, batch, cuts)
    if extras is not None:
        extras.update({name: total / jnp.maximum(abs(batch.weights).sum(), 1e-30) for name, total in sums.items()})
    return loss, gradients


def compile_train_step(
    config: Config,
    devices: Devices,
    rates: Rates,
    layout: Layout,
    *,
    metrics: bool = False,
    lengths: Sequence[int] = (),
) -> jax.stages.Compiled:
    """The program `state, loss = step(state, batch, schedule)`, which consumes the state that it is given.

    With `metrics`, the loss comes in a dictionary of numbers that `Run.record` logs. Add your own to it.
    """

    def train_step(state: State, batch: Batch, schedule: Schedule) -> tuple[State, Array | dict[str, Array]]:
        extras: _Extras = {}
        loss, gradients = loss_and_gradients(config, devices, layout.microbatch, state.params, batch, lengths, extras)
        # Skip the update if no target has weight, as Muon would normalise its leftover momentum into a full step.
        multiplier: Any = schedule.multiplier * jnp.any((batch.weights != 0) & (batch.targets >= 0))
        with jax.named_scope("optimizer"):
            optimizer = _make_optimizer(config, rates, schedule._replace(multiplier=multiplier), devices.dtype)
            updates, optimizer_state = _update(optimizer, gradients, state, loss)
        params: Any = optax.apply_updates(state.params, updates)
        norm = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in jax.tree.leaves(gradients)))
        measured = {"loss": loss, "grad_norm": norm, "lr_multiplier": multiplier} | extras
        if lengths:
            measured["tokens"] = _tokens_computed(devices, batch, layout.microbatch, lengths)
        return State(params, optimizer_state), measured if metrics else loss

    return _compile_step(train_step, config, devices, layout)


# ======================================================================================================================
# 5. Sampling
# ======================================================================================================================


class Sampling(NamedTuple):
    max_tokens: int = 256  # the calculator's tokens count too
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int | tuple[int, ...] = 0


class Penalties(NamedTuple):
    """Cures for a model that loops."""

    frequency: float = 0.0  # taken from a token's logit for each time that the reply has used it
    presence: float = 0.0  # taken once, if the reply has used it
    repetition: float = 1.0  # scales the logits of the prompt's and the reply's tokens downwards


class Reply(NamedTuple):
    tokens: list[int]  # with the end token, if the model wrote one
    sampled: list[bool]  # False where the calculator's result was forced in


def _sample(scores: Array, settings: Array, uniform: Array) -> Array:
    """A token for each row of logits (B, V), given its temperature, top-k and top-p (B, 3) and a uniform number (B,).

    The settings are arrays, so that changing them compiles nothing.
    """
    temperature, top_k, top_p = settings.T[:, :, None]

    def draw_token() -> Array:
        gaps = scores.max(axis=-1, keepdims=True) - scores
        probs = jnp.exp(-gaps / jnp.maximum(temperature, 1e-6))  # unnormalised: the softmax, times its sum
        # Keep the best tokens until they number top_k, and then until they hold top_p of the probability.
        probs = _keep_best(probs, gaps, top_k > 0, amounts=jnp.ones(()), enough=top_k)
        probs = _keep_best(probs, gaps, top_p < 1, amounts=probs, enough=top_p * probs.sum(axis=-1, keepdims=True))
        # Draw the first token that is left at which the running total passes the uniform number.
        cumulative = jnp.where(probs > 0, jnp.cumsum(probs, axis=-1), -1)
        has_passed = cumulative >= uniform[:, None] * cumulative.max(axis=-1, keepdims=True)
        return jnp.argmax(jnp.where(temperature > 0, has_passed, gaps == 0), axis=-1)

    return lax.cond((temperature > 0).any(), draw_token, lambda: scores.argmax(axis=-1))


class _History(NamedTuple):
    """What penalties need to know of each row."""

    in_prompt: Any  # (B, V), whether the prompt holds a token
    in_reply: Any  # (B, V), how often the reply has used it
    penalties: Any  # (B, 3)


def _penalize(scores: Array, history: _History) -> Array:
    frequency, presence, repetition = history.penalties.T[:, :, None]
    lowered = jnp.where(scores > 0, scores / repetition, scores * repetition)
    scores = jnp.where(history.in_prompt | (history.in_reply > 0), lowered, scores)
    return scores - frequency * history.in_reply - presence * (history.in_reply > 0)


class _Burst(NamedTuple):
    """The next N steps of decoding, which a device takes without waiting for the host. For one row, B is left out."""

    token: Any  # (B,), each row's latest token
    position: Any  # (B,), of that token
    tokens_left: Any  # (B,), before the row reaches max_tokens
    forced: Any  # (B, N), the calculator's tokens, and -1 where the model chooses
    noise: Any  # (B, N), uniform numbers for `_sample`
    settings: Any  # (B, 3), for `_sample`


def _decode_burst(
    config: Config, devices: Devices, params: Params, cache: Cache, burst: _Burst, history: _History | None = None
) -> tuple[Cache, Array]:
    """The cache, and the new tokens (B, N) with -1 past each row's last.

    A row pauses after an end token, and after a calculator call, which the host must answer.
    """
    special = Special(*range(config.vocab_size - len(Special._fields), config.vocab_size))  # the last ids
    pauses = jnp.array([*special.ends, special.python_end])
    sample = _sample_on_cpu if devices.on_cpu else _sample

    def has_work(carry: Any) -> Array:
        index, running, *_ = carry
        return (index < burst.forced.shape[1]) & running.any()

    def step(carry: Any) -> Any:
        index, running, token, cache, written = carry
        # A paused row writes junk into the cache past its end, which is overwritten before anything reads it.
        hidden, cache = forward(config, devices, params, token[:, None], (cache, burst.position + index))
        scores = logits(config, params["lm_head"], hidden)[:, 0]
        if history:
            in_burst = jax.nn.one_hot(written, config.vocab_size).sum(axis=1)
            scores = _penalize(scores, history._replace(in_reply=history.in_reply + in_burst))
        drawn = sample(scores, burst.settings, burst.noise[:, index])
        token = jnp.where(burst.forced[:, index] >= 0, burst.forced[:, index], drawn)
        written = written.at[:, index].set(jnp.where(running, token, -1))
        return index + 1, running & (index + 1 < burst.tokens_left) & ~jnp.isin(token, pauses), token, cache, written

    start = 0, burst.tokens_left > 0, burst.token, cache, jnp.full_like(burst.forced, -1)
    *_, cache, written = lax.while_loop(has_work, step, start)
    return cache, written


def _tool_output(tokenizer: Tokenizer, reply: list[int]) -> list[int]:
    """The calculator's answer to a reply that ends in <|python_start|>EXPRESSION<|python_end|>; none if it fails."""
    special = tokenizer.special
    opening = max((at for at, token in enumerate(reply[:-1]) if token >= special.bos), default=None)  # the last special
    if opening is None or reply[opening] != special.python_start:
        return []
    result = calculate(tokenizer.decode(reply[opening + 1 : -1]))
    return [] if result is None else [special.output_start, *tokenizer.encode(result), special.output_end]


class Continuation:
    """A prompt and its growing reply.

    `keys` are numbers that name it, and are mixed into the seed. So its reply does not depend on what is beside it.
    """

    def __init__(self, prompt: list[int], sampling: Sampling, *keys: int, penalties: Penalties | None = None) -> None:
        self.prompt, self.sampling, self.reply = prompt, sampling, Reply([], [])
        self.penalties = penalties or Penalties()
        self.done = sampling.max_tokens == 0  # set it to end the reply early
        self._forced: list[int] = []  # the calculator's tokens that have yet to be fed in
        generator = np.random.default_rng([*np.atleast_1d(sampling.seed), *keys])
        self._noise = generator.random(sampling.max_tokens, np.float32)

    def _plan(self, steps: int) -> _Burst:
        """Its row of the next burst."""
        limit, temperature, top_k, top_p, _ = self.sampling
        count = len(self.reply.tokens)
        return _Burst(
            token=(self.reply.tokens or self.prompt)[-1],
            position=len(self.prompt) + count - 1,
            tokens_left=limit - count,
            forced=(self._forced + [-1] * steps)[:steps],
            noise=(self._noise[count : count + steps].tolist() + [0] * steps)[:steps],
            settings=(temperature, top_k, top_p),
        )

    def _extend(self, tokenizer: Tokenizer, new: list[int]) -> None:
        """Take in the tokens of a burst, which begin with any that were forced."""
        tokens, sampled = self.reply
        tokens.extend(new)
        sampled.extend(at >= len(self._forced) for at in range(len(new)))
        is_call = new[-1] == tokenizer.special.python_end
        self._forced = _tool_output(tokenizer, self.prompt + tokens) if is_call else self._forced[len(new) :]
        self.done = len(tokens) == self.sampling.max_tokens or new[-1] in tokenizer.special.ends


# That is the recipe. In section 8, `stream` runs prompts through `forward` to fill a cache, and then repeats
# `_plan`, `_decode_burst` and `_extend` until every reply is done. `generate` does so batch after batch.


# ======================================================================================================================
# 6. Devices
# ======================================================================================================================

_T = TypeVar("_T")
_U = TypeVar("_U")
_AXIS = "data"  # the mesh's one axis: it splits the rows of a batch, the master weights and the optimizer's state

# Dense bfloat16 TFLOP/s from the makers' data sheets. The first pattern found in the device's kind counts.
_PEAK_TFLOPS = {"TPU v6": 918, "TPU v5( lite|e)": 197, "TPU v5p?$": 459, "TPU v4$": 275}
_PEAK_TFLOPS |= {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989}
_PEAK_TFLOPS |= {"GB200": 2500, "B200": 2250, r"A100\b": 312, "L40S": 362, "NVIDIA L4$": 121}
# GeForce cards sum in float32 at half the rate that they advertise. A laptop's card of the same number is another chip.
_PEAK_TFLOPS |= {"RTX 5090$": 209, "RTX 5080$": 112, "RTX 4090$": 165, "RTX 4080$": 97, "RTX 4070$": 58}
_PEAK_TFLOPS |= {"RTX 4060$": 30, "RTX 3090$": 71, "RTX 3080$": 59, "RTX 3070$": 40, "RTX 3060$": 25}
_GPU_OPTIONS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,  # overlap collectives with other work
    "xla_gpu_enable_triton_gemm": False,  # cuBLAS for the matmuls
    "xla_gpu_all_gather_combine_threshold_bytes": 2**28,  # a few large collectives, and not one for each weight
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**28,
    "xla_allow_excess_precision": False,  # or XLA stores the residual stream in float32
}


@dataclass(frozen=True)
class Devices:
    """Where and how to compute."""

    mesh: Mesh
    dtype: str  # of activations, and of the weights' working copy
    attention: str  # "splash", "cudnn" or "blocked"
    tile: int | None = None  # of the attention kernel, in place of its default
    remat: bool = False  # run each layer again in the backward pass, in place of storing its activations
    matmul: str | None = None  # "fp8" for the layers' matmuls in training
    training: bool = False  # set inside the train step, where some kernels differ
    tuned: bool = True  # whether the train step is compiled with `_GPU_OPTIONS`
    memory: int | None = None  # the bytes that each accelerator offers

    @property
    def count(self) -> int:
        return self.mesh.size

    @property
    def kind(self) -> str:
        return self.mesh.devices.flat[0].device_kind

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def peak_flops(self) -> float | None:
        """Of all the devices together, or None for a kind that is not in the table."""
        peaks = (peak for pattern, peak in _PEAK_TFLOPS.items() if re.search(pattern, self.kind))
        return next((peak * 1e12 * self.count for peak in peaks), None)

    @property
    def has_fp8(self) -> bool:
        return _capability(self.mesh.devices.flat[0]) >= (8, 9)

    @property
    def compiler_options(self) -> dict[str, Any]:
        """For the train step. One that XLA_FLAGS names is left to the user."""
        options = _GPU_OPTIONS if self.platform == "gpu" and self.tuned else {}
        return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}

    def tile_for(self, length: int) -> int:
        """How many queries the attention kernel takes together."""
        if self.attention == "splash":
            # Tiles of 128 leave the matrix unit idle, and those of 1,024 are mostly masked in a window of 512.
            return math.gcd(round_up(length, 128), round_up(self.tile or 512, 128))
        return self.tile or max(64, round_up(length // 8, 64))  # every block adds to the compile time

    def sharding(self, *spec: str | None) -> NamedSharding:
        return NamedSharding(self.mesh, P(*spec))

    def __str__(self) -> str:
        matmuls = f", {self.matmul} matmuls" if self.matmul else ""
        remat = ", remat" if self.remat else ""
        return f"{self.count} x {self.kind}, {self.dtype}, {self.attention} attention{matmuls}{remat}"


_GPU_SHARE_NAMES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def gpu_share() -> float:
    """The share of a GPU's memory that JAX takes. Its own default is 0.75, and CUDA and NCCL need less than a tenth."""
    return float(next(filter(None, map(os.environ.get, _GPU_SHARE_NAMES)), 0.9))


def start_jax(args: argparse.Namespace | None = None) -> None:
    """Turn on the compilation cache and join the other hosts, if any. Call it before touching a device."""
    if not any(map(os.environ.get, _GPU_SHARE_NAMES)):
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(gpu_share())
    if (platforms := os.environ.get("JAX_PLATFORMS")) and "cpu" not in platforms:
        jax.config.update("jax_platforms", f"{platforms},cpu")  # for `_probe`; the first stays the default
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxchat" / "compiled"
        with contextlib.suppress(OSError):  # with a read-only home, compile every time
            cache.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(cache))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:  # JAX's 1 s would leave out a small model's
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if args is None or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM, which `Run` needs
    given = (args.coordinator, args.num_hosts, args.host_id)
    in_cluster = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "") or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    if args.coordinator == "auto" or (in_cluster and given == (None, None, None)):
        jax.distributed.initialize()
    elif given != (None, None, None):
        if None in given or args.host_id >= args.num_hosts:
            raise UserError("several hosts need --coordinator HOST:PORT, --num-hosts N and a --host-id below N")
        jax.distributed.initialize(*given, cluster_detection_method="deactivate")
    if jax.distributed.is_initialized() and jax.default_backend() == "cpu":
        # Only the first CPU host would find its programs there, and in JAX 0.12.1 the hosts then hang.
        jax.config.update("jax_enable_compilation_cache", False)


def choose_devices(
    head_dim: int,
    dtype: str | None = None,
    among: Sequence[Any] | None = None,
    tile: int | None = None,
    memory: int | None = None,
) -> Devices:
    """A mesh of all devices, or of `among`, with the fastest dtype and attention kernel that they have."""
    among = jax.devices() if among is None else among
    platform = among[0].platform
    if jax.process_count() > 1 and not jax.distributed.is_initialized():  # or every host would write as the first
        raise UserError("this machine is one of several hosts; set JAXCHAT_COORDINATOR=auto on each of them")
    if platform == "tpu":  # in the order of their links; make_mesh refuses the GPUs of several nodes
        among = jax.make_mesh((len(among),), (_AXIS,), (AxisType.Explicit,), devices=among).devices.tolist()
    mesh = Mesh(np.array(among), (_AXIS,), axis_types=(AxisType.Explicit,))
    is_ampere = platform == "gpu" and _capability(among[0]) >= (8, 0)
    dtype = dtype or ("bfloat16" if platform == "tpu" or is_ampere else "float32")
    if dtype == "float32" and platform != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")  # or accelerators round the factors
    local = next((device for device in among if device.process_index == jax.process_index()), among[0])
    use_cudnn = is_ampere and dtype == "bfloat16" and _has_cudnn(head_dim, local)
    if not memory and local in jax.local_devices() and (stats := local.memory_stats()):
        # Hosts must agree, as batches are sized by this. Whole MiB fit in the 32 bits that they exchange.
        memory = 2**20 * int(multihost_utils.process_allgather(np.int32(stats["bytes_limit"] >> 20)).min())
    attention = "splash" if platform == "tpu" else "cudnn" if use_cudnn else "blocked"
    if attention != "blocked" and _is_attention_edited():
        log(
            f"note: {attention} knows nothing of your edit to _plain_attention, so the slower blocked attention is used"
        )
        attention = "blocked"
    return Devices(mesh, dtype, attention, tile, memory=memory)


def _is_attention_edited() -> bool:
    """Whether `_plain_attention` differs, comments aside, from the code that Splash and cuDNN stand in for."""
    code = re.sub(r'(?s)""".*?"""|#.*?\n|\s', "", inspect.getsource(_plain_attention))
    return _digest(code.encode()) != "13a110c289bec9e8"


def _capability(gpu: Any) -> tuple[int, ...]:
    """NVIDIA's compute capability, or (0, 0) for another maker's card."""
    found = re.match(r"(\d+)\.(\d)", str(getattr(gpu, "compute_capability", "")))
    return tuple(map(int, found.groups())) if found else (0, 0)


def _has_cudnn(head_dim: int, gpu: Any) -> bool:
    """Compile the kernel, since support depends on the card, the cuDNN version and the head size."""
    attend = functools.partial(
        jax.nn.dot_product_attention, is_causal=True, local_window_size=(64, 0), implementation="cudnn"
    )
    x = jax.ShapeDtypeStruct((1, 128, 2, head_dim), jnp.bfloat16, sharding=jax.sharding.SingleDeviceSharding(gpu))
    try:
        jax.jit(jax.grad(lambda x: attend(x, x, x).sum())).lower(x).compile()
    except (RuntimeError, ValueError) as error:
        log(f"cuDNN attention is not available, so attention will be slower: {str(error)[:200]}")
        return False
    return True


def _to_devices(array: np.ndarray, sharding: NamedSharding) -> Array:
    """Place an array that every host holds. It is copied, so the caller may go on changing it."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))


def split_rows(devices: Devices, *arrays: np.ndarray) -> list[Array]:
    return [_to_devices(array, devices.sharding(_AXIS)) for array in arrays]


def to_host(array: Array) -> np.ndarray:
    """A whole copy of an array. All hosts must call this together."""
    return np.array(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))


def on_any_host(*flags: bool) -> list[bool]:
    """Whether each flag is set somewhere. It returns only when every host has called it."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def row_program(body: Callable, donate: Sequence[int] = ()) -> Callable:
    """Compile `body(config, devices, params, *arrays, **constants)` so that each device runs it on its own rows.

    Every device holds all of `params`. The arrays and the results are split along their first axis.
    """

    @functools.wraps(body)
    def program(config: Any, devices: Devices, params: Params, *arrays: Any, **constants: Any) -> Any:
        local = functools.partial(body, config, devices, **constants)
        specs = (P(), *[P(_AXIS)] * len(arrays))
        spread = jax.shard_map(local, mesh=devices.mesh, in_specs=specs, out_specs=P(_AXIS), check_vma=False)
        return spread(params, *arrays)

    return jax.jit(
        program, static_argnums=(0, 1), static_argnames=tuple(body.__kwdefaults__ or ()), donate_argnums=donate
    )


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def bucket(length: int) -> int:
    """The next of 32, 64, 128, 256, 384, 512, 768, 1024, 1536...: few shapes to compile, and little padding."""
    power = max(32, _power_of_two(length))
    return power * 3 // 4 if power > 256 and length <= power * 3 // 4 else power


def parallel_map(function: Callable[[_T], _U], items: Iterable[_T]) -> Iterator[_U]:
    """`map` on all cores, in order, reading only a little ahead. For work that releases the GIL, as tiktoken does."""
    workers = os.cpu_count() or 1
    with ThreadPoolExecutor(workers) as pool:
        waiting: list[Future[_U]] = []
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > 2 * workers:
                yield waiting.pop(0).result()
        yield from (future.result() for future in waiting)


def _is_spec(node: Any) -> bool:
    return isinstance(node, Spec)


def _map_specs(function: Callable[[Spec], Any], config: Config) -> Params:
    return jax.tree.map(function, param_specs(config), is_leaf=_is_spec)


def _weight_sharding(devices: Devices, shape: tuple[int, ...]) -> NamedSharding:
    """Each matrix is split by rows. One that is tiny, or whose rows do not divide, is whole on every device."""
    if len(shape) < 2 or min(shape[-2:]) < 16 or shape[-2] % devices.count:
        return devices.sharding()
    return devices.sharding(*[None] * (len(shape) - 2), _AXIS, None)


def _param_shapes(config: Config, devices: Devices) -> Params:
    return _map_specs(
        lambda spec: jax.ShapeDtypeStruct(spec.shape, jnp.float32, sharding=_weight_sharding(devices, spec.shape)),
        config,
    )


def _state_shapes(config: Config, devices: Devices) -> State:
    params = _param_shapes(config, devices)
    with jax.set_mesh(devices.mesh):  # without it, JAX 0.12 forgets that Adam's averages are split as the weights are
        optimizer_state = jax.eval_shape(_make_optimizer(config, Rates(), Schedule(1.0), devices.dtype).init, params)

    def describe(like: Any) -> jax.ShapeDtypeStruct:
        spec = like.sharding.spec if like.ndim and like.sharding else ()  # Adam's step counts have no sharding
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=devices.sharding(*spec))

    return State(params, jax.tree.map(describe, optimizer_state))


def make_state(
    config: Config, devices: Devices, checkpoint: Checkpoint | None = None, seed: int = 0, rates: Rates | None = None
) -> State:
    """A checkpoint's weights and optimizer state on the devices. Whatever is missing starts fresh.

    `rates` are for an optimizer that keeps them in its state.
    """
    shapes = _state_shapes(config, devices)
    saved = checkpoint.moments if checkpoint else {}
    if saved and not _is_state_of(saved, shapes.moments):
        log("note: the checkpoint holds the state of another optimizer, so this one starts without it")
        saved = {}
    if checkpoint:
        _check_model(checkpoint)
        weights = {name: saved.get(_TRAINED + name, weight) for name, weight in checkpoint.weights.items()}
    params = _place(weights, shapes.params) if checkpoint else init_params(config, seed, devices)
    if saved:
        return State(params, _place(saved, shapes.moments))
    init = _make_optimizer(config, rates or Rates(), Schedule(1.0), devices.dtype).init
    with jax.set_mesh(devices.mesh):
        return State(params, jax.jit(init, out_shardings=jax.tree.map(lambda x: x.sharding, shapes.moments))(params))


def _working_copy(devices: Devices, params: Params) -> Params:
    """All the weights on every device. Matrices are cast first, which halves the traffic."""
    return jax.tree.map(
        lambda w: jax.reshard(w.astype(devices.dtype) if w.ndim >= 2 else w, devices.sharding()), params
    )


def make_model(config: Config, tokenizer: Tokenizer, devices: Devices, params: Params) -> Model:
    """A model to run, from plain arrays or from the sharded weights of a `State`."""
    if not isinstance(getattr(params["lm_head"], "sharding", None), NamedSharding):
        params = _place(_host_arrays(params), _param_shapes(config, devices))
    return Model(config, tokenizer, devices, jax.jit(_working_copy, static_argnums=0)(devices, params))


class Layout(NamedTuple):
    """The shape of a step's batch."""

    rows: int  # over all devices
    length: int
    at_once: int  # the microbatch

    @property
    def microbatch(self) -> int:
        """The rows that one device takes in one forward and backward pass."""
        return self.at_once

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.length


def _state_bytes(config: Config) -> int:
    """Of the weights and the optimizer state, on all devices. Muon keeps one number for a weight, and AdamW two."""
    by_muon = count_params(config, "matrix") if config.optimizer == "muon" else 0
    return 4 * (3 * count_params(config) - by_muon)


def step_fits(config: Config, devices: Devices, rows: int, length: int) -> bool:
    """Whether a microbatch of `rows` fits in a device's memory, by a rule fitted to what the compilers report."""
    size = jnp.dtype(devices.dtype).itemsize
    # The state is split over the devices. The working copy and the gradients are whole on each.
    fixed = _state_bytes(config) // devices.count + (size + 4) * count_params(config)
    head = (2 * size + 4) * config.vocab_size * min(rows * length, _CHUNK_POSITIONS)
    layer = size * config.width * (12 + 2 * config.mlp_ratio)  # for one token
    if devices.attention == "blocked":  # it stores the scores
        layer += 8 * config.heads * statistics.mean(min(window + length / 8, 0.6 * length) for window in config.windows)
    token = 3 * layer + 3 * size * config.width * config.depth if devices.remat else layer * config.depth
    return fixed + head + token * rows * length < 0.93 * (devices.memory or math.inf)


def rows_at_once(devices: Devices, length: int, config: Config | None = None) -> int:
    """The default microbatch. Given the model's `config`, it is the one for training, within the device's memory."""
    if devices.on_cpu or not (config and devices.memory):
        return max(1, (1024 if devices.on_cpu else 8192) // length)  # a CPU wants it in its cache
    # A TPU wants a layer's activations in its vector memory. A GPU wants large matmuls.
    tokens = 4096 * max(1, 1536 // config.width) if devices.platform == "tpu" else 65536
    rows = range(tokens // length, 1, -1)
    return next((count for count in rows if step_fits(config, devices, count, length)), 1)


MEMORY_CURE = "lower --device-batch-size or train with --remat; failing that, take a smaller model or context"


def peak_memory(devices: Devices, program: jax.stages.Compiled) -> int:
    """The bytes that a program needs on each device, its arguments included, by the compiler's count."""
    memory: Any = program.memory_analysis()
    if devices.platform == "tpu":
        return memory.peak_memory_in_bytes
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + results


def _largest_divisor(number: int, limit: int) -> int:
    return next(size for size in range(max(1, min(number, limit)), 0, -1) if number % size == 0)


def make_layout(
    devices: Devices, rows: int, length: int, at_once: int | None, flag: str, config: Config | None = None
) -> Layout:
    """Spread `rows` over the devices. `at_once` is the microbatch, if given. `flag` set the rows, for errors."""
    if rows % (unit := devices.count * (at_once or 1)):
        each = f" x --device-batch-size {at_once}" if at_once else ""
        counts = ", ".join(str(count) for count in range(1, min(rows, 2 * devices.count) + 1) if rows % count == 0)
        fitting = round_up(rows, unit)
        cure = f"{flag} {fitting * length}" if flag == "--total-batch-size" else f"flags that give {fitting} rows"
        raise UserError(
            f"{flag} gives {rows} rows a step, which does not divide among {devices.count} device(s){each}. A stopped "
            f"run must keep its batch, and resumes on these counts of devices: {counts}. A new run can take {cure}"
        )
    most = rows_at_once(devices, length, config)
    return Layout(rows, length, at_once or _largest_divisor(rows // devices.count, most))


def _sum_over_devices(devices: Devices, local: Callable, params: Params, batch: Batch, cuts: _Cuts) -> Any:
    """Run `local` on each device's rows, with a working copy of `params`, and sum its loss and gradients.

    So weights cross between devices once before the microbatches, and gradients once after them.
    """
    specs = jax.tree.map(lambda weight: _weight_sharding(devices, weight.shape).spec, params)

    def total(gradient: Array, spec: P) -> Array:
        if _AXIS not in spec:
            return lax.psum(gradient, _AXIS)
        return lax.psum_scatter(gradient, _AXIS, scatter_dimension=gradient.ndim - 2, tiled=True)

    # With check_vma on, JAX would sum each microbatch's gradients over the devices by itself.
    @jax.shard_map(mesh=devices.mesh, in_specs=(P(), P(_AXIS), P()), out_specs=(P(), specs), check_vma=False)
    def on_each_device(*arguments: Any) -> tuple[Array, Params]:
        loss, gradients = local(*arguments)
        return lax.psum(loss, _AXIS), jax.tree.map(total, gradients, specs)

    return on_each_device(_working_copy(devices, params), batch, cuts)


# For each shape of microbatch, as (rows, length): a device's first row in that shape, and how many microbatches follow.
_Cuts = dict[tuple[int, int], tuple[Array, Array]]


def _skip_padding(devices: Devices, batch: Batch, microbatch: int, lengths: Sequence[int]) -> tuple[Batch, _Cuts]:
    """Deal the rows out to the devices, longest first, and plan microbatches that reach each row's last weight.

    Attention looks only backwards, so what follows that position changes nothing. All devices get the same plan.
    """
    if not lengths:
        return batch, {}
    rows, full = batch.inputs.shape
    whole = jax.reshard(batch, devices.sharding())
    needs = jnp.where((whole.weights != 0) & (whole.targets >= 0), jnp.arange(1, full + 1), 0).max(axis=1)
    order = jnp.argsort(-needs).reshape(-1, devices.count).T.ravel()
    cuts, first = {}, jnp.int32(0)
    for length, shorter in itertools.pairwise(sorted({full, *lengths, 0}, reverse=True)):
        size = min(microbatch * full // length, rows // devices.count)  # as many tokens as a full microbatch
        left = jnp.maximum((needs > shorter).sum() - first * devices.count, 0)
        count = -(-left // (size * devices.count))
        cuts[size, length] = first, count
        first += size * count
    return jax.reshard(jax.tree.map(lambda array: array[order], whole), devices.sharding(_AXIS)), cuts


def _tokens_computed(devices: Devices, batch: Batch, microbatch: int, lengths: Sequence[int]) -> Any:
    _, cuts = _skip_padding(devices, batch, microbatch, lengths)
    return devices.count * sum(size * length * count for (size, length), (_, count) in cuts.items())


def _for_each_microbatch(add: Callable, totals: Any, rows: Batch, microbatch: int, cuts: _Cuts) -> Any:
    if not cuts:
        microbatches = jax.tree.map(lambda array: array.reshape(-1, microbatch, array.shape[1]), rows)
        return lax.scan(lambda totals, rows: (add(totals, rows), None), totals, microbatches)[0]

    def add_one(size: int, length: int, first: Array, index: Array, totals: Any) -> Any:
        chosen = first + index * size + jnp.arange(size)  # any past the last row come out with no weight
        return add(totals, Batch(*(array[:, :length].take(chosen, 0, fill_value=0) for array in rows)))

    for shape, (first, count) in cuts.items():
        totals = lax.fori_loop(0, count, functools.partial(add_one, *shape, first), totals)
    return totals


def choose_lengths(devices: Devices, layout: Layout, typical: Sequence[int], rows: float) -> list[int]:
    """The `lengths` for a run that trains on about `rows` rows, whose own lengths are like those in `typical`.

    Each is compiled on its own, so one is added only if it saves more tokens than could be trained on meanwhile.
    """
    worth = 2**16 if devices.on_cpu else 2**22 * devices.count
    buckets = Counter(min(bucket(length), layout.length) for length in typical)

    def cost(lengths: Sequence[int]) -> float:
        padded = sum(count * min(fit for fit in lengths if fit >= needed) for needed, count in buckets.items())
        return padded * rows / len(typical) + worth * len(lengths)

    choices = ([layout.length, *more] for count in range(4) for more in itertools.combinations(sorted(buckets), count))
    return min(choices, key=cost)


def _map_matrices(function: Callable[[Array], Array], tree: Any) -> Any:
    """Apply a function of a stack (N, rows, columns) to every matrix in a pytree.

    Matrices of one shape are stacked and dealt out whole, so that each is worked on by one device.
    """
    arrays, structure = jax.tree.flatten(tree)
    results: dict[int, Array] = {}
    for shape in dict.fromkeys(array.shape for array in arrays):
        members = [index for index, array in enumerate(arrays) if array.shape == shape]
        stacked = jnp.stack([arrays[index] for index in members])
        stack = stacked.reshape(-1, *shape[-2:])
        home, count = jax.typeof(stack).sharding, len(stack)
        if home.mesh.empty:  # plain arrays, as when Muon is used elsewhere
            stack = function(stack)
        else:
            stack = jnp.pad(stack, ((0, -count % home.mesh.size), (0, 0), (0, 0)))
            dealt = jax.reshard(stack, home.update(spec=P(home.mesh.axis_names)))
            stack = jax.reshard(function(dealt), home)[:count]
        results.update(zip(members, jnp.unstack(stack.reshape(stacked.shape)), strict=True))
    return jax.tree.unflatten(structure, [results[index] for index in range(len(arrays))])


def _update(optimizer: Any, gradients: Params, state: State, loss: Array) -> tuple[Params, optax.OptState]:
    update = functools.partial(optax.with_extra_args_support(optimizer).update, value=loss)  # some ask for the loss
    try:
        return update(gradients, state.moments, state.params)
    except Exception:  # it was not written for sharded arrays, so the compiler must choose; another error comes again
        shardings = jax.tree.map(lambda array: jax.typeof(array).sharding, (state.params, state.moments))
        return jax.sharding.auto_axes(update, out_sharding=shardings)(gradients, state.moments, state.params)


def _compile_step(step: Callable, config: Config, devices: Devices, layout: Layout) -> jax.stages.Compiled:
    """Compile for these shapes and shardings. The new state is written over the old one."""
    state = _state_shapes(config, devices)
    kinds = (jnp.int32, jnp.int32, jnp.float32)
    arrays: list[Any] = [jax.ShapeDtypeStruct(layout.shape, kind, sharding=devices.sharding(_AXIS)) for kind in kinds]
    outputs = jax.tree.map(lambda like: like.sharding, state), devices.sharding()
    with jax.set_mesh(devices.mesh):
        program = jax.jit(step, donate_argnums=0, out_shardings=outputs)
        compiled = program.lower(state, Batch(*arrays), Schedule(1.0)).compile(devices.compiler_options)
    if compiled.input_shardings[0][2].weight_decay is None:  # JAX drops an argument that nothing reads
        log("warning: the optimizer does not read schedule.weight_decay, so --weight-decay does nothing")
    paths = (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state.moments))
    if any(re.match(r"\[0\].*\.z\[", path) for path in paths):  # its z would drift away from the weights
        raise UserError("a schedule-free optimizer's updates must not be scaled; return it in place of the whole chain")
    return compiled


# ======================================================================================================================
# 7. Kernels
# ======================================================================================================================

# Each function here computes what plain code would, for any model. It only does so in the way that a device likes.


def _locate(tokens: Array, past: tuple[Cache, Array] | None) -> _Inputs:
    """Place `tokens` at the start of their rows, or after what a cache holds. They are written into that cache."""
    positions = jnp.arange(tokens.shape[1])[None]
    if not past:
        return _Inputs(tokens, jnp.pad(tokens[:, :-1], ((0, 0), (1, 0))), positions, None)
    cache, start = past
    rows, positions = jnp.arange(len(tokens))[:, None], positions + start[:, None]
    history = cache.tokens.at[rows, positions].set(tokens, mode="drop")
    previous = jnp.where(positions > 0, history[rows, positions - 1], 0)
    return _Inputs(tokens, previous, positions, cache._replace(tokens=history))


def _new_cache(inputs: _Inputs, kvs: list[_KV]) -> Cache:
    return Cache((inputs.cache or inputs).tokens, [k for k, _ in kvs], [v for _, v in kvs])


def _matmul(devices: Devices, axes: str, x: Array, weight: Array) -> Array:
    """`einsum` of activations and a layer's matrix, in the matrix's dtype."""
    x = x.astype(weight.dtype)
    if devices.training and devices.matmul:
        return _fp8_matmul(axes, x, weight)
    if devices.training and devices.on_cpu:
        return _cpu_matmul(axes, x, weight)
    if devices.on_cpu and axes == "...i,oi->...o" and 1 < math.prod(x.shape[:-1]) <= 64:
        # A CPU repacks a matmul's second operand, which takes longer than multiplying a few rows. So they go second,
        # and the barrier keeps XLA from swapping them back.
        columns = lax.optimization_barrier(jnp.inner(weight, x.reshape(-1, x.shape[-1])))
        return columns.T.reshape(*x.shape[:-1], -1)
    return jnp.einsum(axes, x, weight)


def _with_gradients(matmul: Callable, for_x: Callable, for_weight: Callable) -> Any:
    """The einsum `matmul`, whose gradients for x and the weight are computed by the other two einsums."""

    def backward(axes: str, factors: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
        x, w, y = re.split(",|->", axes)
        return for_x(f"{y},{w}->{x}", gradient, factors[1]), for_weight(f"{y},{x}->{w}", gradient, factors[0])

    wrapped = jax.custom_vjp(lambda axes, x, weight: matmul(axes, x, weight), nondiff_argnums=(0,))
    wrapped.defvjp(lambda axes, *factors: (matmul(axes, *factors), factors), backward)
    return wrapped


def _narrow_first(axes: str, gradient: Array, x: Array) -> Array:
    """A CPU transposes the first factor, slowly, so the narrower one goes first. The barrier keeps it there."""
    if axes != "...o,...i->oi" or gradient.shape[-1] <= x.shape[-1]:
        return jnp.einsum(axes, gradient, x)
    return lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T @ gradient.reshape(-1, gradient.shape[-1])).T


def _scaled_einsum(axes: str, a: Array, b: Array, a_format: Any = jnp.float8_e4m3fn, precision: Any = None) -> Array:
    """Each factor is scaled as a whole, so that its largest value is the largest of its eight-bit format."""
    factors, scale = [], jnp.ones(())
    for x, dtype in ((a, a_format), (b, jnp.float8_e4m3fn)):
        unit = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-30) / float(jnp.finfo(dtype).max)
        factors.append((x / unit).astype(dtype))
        scale *= unit
    return (scale * jnp.einsum(axes, *factors, precision=precision, preferred_element_type=a.dtype)).astype(a.dtype)


# Gradients take the format with more range. At the default precision, cuBLAS would round their long sums as it goes.
_fp8_gradient = functools.partial(_scaled_einsum, a_format=jnp.float8_e5m2, precision="highest")
_fp8_matmul = _with_gradients(_scaled_einsum, _fp8_gradient, _fp8_gradient)
_cpu_matmul = _with_gradients(jnp.einsum, jnp.einsum, _narrow_first)


def _projects_by_head(devices: Devices, length: int) -> bool:
    return devices.attention == "splash" and length > 1  # decoding one token gains nothing by it


def _to_heads(devices: Devices, x: Array, weight: Array, head_dim: int) -> Array:
    """`_linear`, from (B, T, D) to (B, heads, T, C)."""
    # With the heads in the weight's shape, a TPU writes them where Splash reads them. A CPU would copy the weight.
    if _projects_by_head(devices, x.shape[1]):
        return _matmul(devices, "btd,hcd->bhtc", x, weight.reshape(-1, head_dim, x.shape[-1]))
    return _linear(devices, x, weight).reshape(*x.shape[:2], -1, head_dim).swapaxes(1, 2)


def _from_heads(devices: Devices, y: Array, weight: Array) -> Array:
    """`_linear`, from (B, H, T, C) to (B, T, D)."""
    B, H, T, C = y.shape
    if _projects_by_head(devices, T):
        return _matmul(devices, "bhtc,dhc->btd", y, weight.reshape(-1, H, C))
    return _linear(devices, y.swapaxes(1, 2).reshape(B, T, H * C), weight)


def _swap_halves(x: Array) -> Array:
    """Of the last axis. Two shifts fuse with their neighbours on a TPU, where a split or a roll goes through memory."""
    half, others = x.shape[-1] // 2, [(0, 0, 0)] * (x.ndim - 1)
    up, down = (lax.pad(x, x.dtype.type(0), [*others, (by, -by, 0)]) for by in (half, -half))
    return up + down


def _rematerialized(layer: Callable) -> Callable:
    """For --remat: the backward pass runs the layer again, from its inputs and the rows that it looked up."""
    return jax.checkpoint(layer, static_argnums=(0, 1, 2), policy=lambda primitive, *_, **__: primitive is lax.gather_p)


def _recomputed(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """For a cheap function: keep only its input for the backward pass, and let JAX differentiate it there.

    Without the barrier a TPU stores ReLU's mask instead, and packing that into bits costs as much as four matmuls.
    """
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda change, _, x: jax.jvp(function, (lax.optimization_barrier(x),), (change,))[1])
    return wrapped


def _blocked_attention(q: Array, k: Array, v: Array, window: int, size: int) -> Array:
    """Plain attention on `size` queries at a time, each against only the keys that they can see."""
    T = q.shape[2]
    blocks = []
    for first in range(0, T, size):
        last, oldest = min(first + size, T), max(0, first - window)
        distance = jnp.arange(first, last)[None, :, None] - jnp.arange(oldest, last)
        blocks.append(
            _plain_attention(q[:, :, first:last], k[:, :, oldest:last], v[:, :, oldest:last], distance, window)
        )
    return jnp.concatenate(blocks, axis=2)


def _splash_attention(q: Array, k: Array, v: Array, window: int, tile: int, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import, and only TPUs need it

    T, padded = q.shape[2], round_up(q.shape[2], 128)
    # With positions innermost, the projections feed the kernel without a transpose. The fused backward pass is left
    # off: it writes a copy of the query gradient for each tile of keys, and they must then be summed.
    layouts = dict.fromkeys(("q_layout", "k_layout", "v_layout"), splash.QKVLayout.SEQ_MINOR)
    tiles = splash.BlockSizes(tile, tile, tile, tile, tile, tile, tile, tile, use_fused_bwd_kernel=False, **layouts)
    mask = splash.MultiHeadMask([splash.LocalMask((padded, padded), (window, 0), 0)] * q.shape[1])
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=tiles, interpret=interpret)
    q, k, v = (jnp.pad(x, ((0, 0), (0, 0), (0, padded - T), (0, 0))) for x in (q, k, v))
    return jax.vmap(kernel)(q, k, v)[:, :, :T]


def attend(devices: Devices, q: Array, k: Array, v: Array, window: int) -> Array:
    """`_plain_attention` of whole rows (B, heads, T, C), by the device's kernel."""
    tile = devices.tile_for(q.shape[2])
    if devices.attention == "splash":
        return _splash_attention(q, k, v, window, tile, interpret=devices.on_cpu)
    if devices.attention == "cudnn":
        local = (window, 0) if window < q.shape[2] - 1 else None
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        # Without is_causal, cuDNN's window lets a position see the future (jax-ml/jax#39576).
        y = jax.nn.dot_product_attention(
            q, k, v, scale=1.0, is_causal=True, local_window_size=local, implementation="cudnn"
        )
        return y.swapaxes(1, 2)
    return _blocked_attention(q, k, v, window, tile)


def _tables_in_float32(config: Config, weights: Params) -> Params:
    """Cast the tables and the head to float32, so that their gradients are summed in float32.

    In bfloat16, a row's gradient would stop growing after 256 uses. `_look_up` casts back, and the two casts cancel.
    """

    def widen(path: Any, weight: Array, spec: Spec) -> Array:
        is_table = _array_name(path).startswith("tables.") or spec.group in ("wte", "value", "lm_head")
        return weight.astype(jnp.float32) if is_table else weight

    return jax.tree.map_with_path(widen, weights, param_specs(config))


def _look_up(table: Array | _GivenRows, ids: Array, dtype: Any) -> Array:
    """`table[ids].astype(dtype)`, but casting first, so that a float32 copy of the table never has to exist."""
    return table.look_up(ids) if isinstance(table, _GivenRows) else _cast_and_gather(table, ids, dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _cast_and_gather(table: Array, ids: Array, dtype: Any) -> Array:
    return table.astype(dtype)[ids]


@_cast_and_gather.defjvp
def _gather_and_cast(dtype: Any, inputs: tuple[Array, Array], changes: tuple[Array, Any]) -> tuple[Array, Array]:
    # The barrier keeps a TPU from merging the cast with the caller's reshapes, which makes for a slower copy.
    return inputs[0].astype(dtype)[inputs[1]], lax.optimization_barrier(changes[0][inputs[1]].astype(dtype))


_CHUNK_POSITIONS = 8192


def _in_chunks(devices: Devices, *arrays: Array) -> list[Array]:
    """Regroup (B, T, ...) as (chunks, positions, ...)."""
    positions = arrays[0].shape[0] * arrays[0].shape[1]
    # A CPU wants a chunk's logits in its cache. A TPU wants few chunks, as each adds to the head's whole gradient.
    size = _largest_divisor(positions, 256 if devices.on_cpu else _CHUNK_POSITIONS)
    return [array.reshape(-1, size, *array.shape[2:]) for array in arrays]


def _sum_in_chunks(
    devices: Devices, losses: Callable[[Array, Array, Array], Array], lm_head: Array, hidden: Array, batch: Batch
) -> Array:
    """`(losses(lm_head, hidden, batch.targets) * batch.weights).sum()`, a chunk of positions at a time.

    JAX takes each chunk's gradient while its logits exist, so they are neither stored nor computed twice.
    """

    def chunk_loss(lm_head: Array, hidden: Array, targets: Array, weights: Array) -> Array:
        return (losses(lm_head, hidden, targets) * weights).sum()

    def with_gradients(lm_head: Array, hidden: Array, batch: Batch) -> tuple[Array, tuple[Array, Array]]:
        def add(totals: tuple[Array, Array], chunk: list[Array]) -> tuple[tuple[Array, Array], Array]:
            loss, (d_head, d_hidden) = jax.value_and_grad(chunk_loss, (0, 1))(narrow, *chunk)
            return (totals[0] + loss, totals[1] + d_head), d_hidden

        narrow, zeros = lm_head.astype(hidden.dtype), (jnp.zeros(()), jnp.zeros(lm_head.shape, jnp.float32))
        (loss, d_head), d_hidden = lax.scan(add, zeros, _in_chunks(devices, hidden, batch.targets, batch.weights))
        return loss, (d_head, d_hidden.reshape(hidden.shape))

    total = jax.custom_vjp(lambda *arguments: with_gradients(*arguments)[0])
    total.defvjp(with_gradients, lambda gradients, scale: (*((scale * d).astype(d.dtype) for d in gradients), None))
    return total(lm_head, hidden, batch)


def _sum_over_tokens(value: Array, weights: Array, name: str) -> Array:
    if jnp.shape(value)[:2] != weights.shape:  # a mean over the microbatch would change with its size and its padding
        raise UserError(f"the extra {name} has the shape {jnp.shape(value)}; give a value for each token, (B, T, ...)")
    return (jnp.moveaxis(value, (0, 1), (-2, -1)) * weights).sum(axis=(-2, -1))


def _keep_best(probs: Array, gaps: Array, wanted: Array, amounts: Array, enough: Array) -> Array:
    """Zero all but the fewest best tokens whose `amounts` add up to `enough`, in the rows where that is `wanted`.

    `gaps` is how far each logit lies below the best. Bisecting on them is far faster than a sort, and it is exact
    for any range of logits, because floats that are not negative have the same order as their bits.
    """
    bits = lax.bitcast_convert_type(gaps, jnp.int32)

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        is_enough = jnp.where(bits <= middle, amounts, 0).sum(axis=-1, keepdims=True) >= enough
        return jnp.where(is_enough, low, middle + 1), jnp.where(is_enough, middle, high)

    def filtered() -> Array:
        widest = bits.max(axis=-1, keepdims=True)
        _, cut = lax.fori_loop(0, 31, halve, (jnp.zeros_like(widest), widest))
        return jnp.where((bits <= cut) | ~wanted, probs, 0)

    return lax.cond(wanted.any(), filtered, lambda: probs)


def _sample_on_cpu(scores: Array, settings: Array, noise: Array) -> Array:
    """A CPU finds the best few tokens much faster than it bisects, so with a small top-k only those go on.

    The two ways turn the same noise into different tokens, so a row's way depends on its own settings alone.
    """
    temperature, top_k, _ = settings.T
    is_small = (temperature > 0) & (top_k > 0) & (top_k <= 64)

    def among_best() -> Array:
        best, tokens = lax.top_k(scores, 64)
        best = jnp.where(jnp.arange(64) < top_k[:, None], best, -jnp.inf)
        return tokens[jnp.arange(len(tokens)), _sample(best, settings.at[:, 1].set(0), noise)]

    def among_all() -> Array:
        return _sample(scores, jnp.where(is_small[:, None], jnp.array([0, 0, 1]), settings), noise)

    def skip() -> Array:
        return jnp.zeros(len(scores), jnp.int32)

    return jnp.where(is_small, lax.cond(is_small.any(), among_best, skip), lax.cond(is_small.all(), skip, among_all))


# ======================================================================================================================
# 8. Batched inference
# ======================================================================================================================


@row_program
def _row_losses(config: Config, devices: Devices, params: Params, batch: Batch, *, top: int = 0) -> tuple[Array, ...]:
    """The losses and the targets; with `top`, also the log-probabilities and ids of that many likeliest tokens."""

    def of_chunk(chunk: list[Array]) -> tuple[Array, ...]:
        scores = logits(config, params["lm_head"], chunk[0])
        likeliest = lax.top_k(jax.nn.log_softmax(scores), top) if top else ()
        return cross_entropy(scores, chunk[1]), chunk[1], *likeliest

    hidden, _ = forward(config, devices, params, batch.inputs)
    results = lax.map(of_chunk, _in_chunks(devices, hidden, batch.targets))
    return tuple(array.reshape(*batch.targets.shape, *array.shape[2:]) for array in results)


def bits_per_byte(model: Model, rows: Sequence[Row], layout: Layout, lengths: Sequence[int] = ()) -> float:
    """Loss per byte of text, which compares across tokenizers. Special and untrained tokens do not count.

    Each batch is padded to the shortest of `lengths` that holds it, or else to the layout's.
    """
    # The last entry is the size of target -1.
    sizes = np.array([*map(len, model.tokenizer.pieces), *[0] * (len(Special._fields) + 1)])
    count = layout.microbatch * model.devices.count
    rows = sorted(rows, key=_row_length, reverse=True)
    nats = total_bytes = 0.0
    for first in progress(range(0, len(rows), count), desc="validating", leave=False):
        length = min((fit for fit in lengths if fit >= _row_length(rows[first])), default=layout.length)
        batch = make_batch(model.devices, rows[first : first + count], (count, length))
        losses, targets = map(to_host, _row_losses(model.config, model.devices, model.params, batch))
        nats += losses[sizes[targets] > 0].sum(dtype=np.float64)
        total_bytes += sizes[targets].sum()
    return float(nats / (math.log(2) * max(total_bytes, 1)))


def score_tokens(model: Model, tokens: Sequence[int], top: int = 0) -> list[np.ndarray]:
    """The loss (T,) of each token after the first. With `top`, the likeliest tokens' log-probabilities and ids follow,
    each (T, top).
    """
    batch = make_batch(model.devices, [[Example(np.array(tokens))]], (model.devices.count, bucket(len(tokens) - 1)))
    losses, _, *likeliest = _row_losses(model.config, model.devices, model.params, batch, top=top)
    return [to_host(array)[0, : len(tokens) - 1] for array in (losses, *likeliest)]


def score(model: Model, text: str) -> np.ndarray:
    """The loss, in nats, of each token of a text, given BOS and the tokens before it."""
    return score_tokens(model, [model.tokenizer.special.bos, *model.tokenizer.encode(text)])[0]


@row_program
def prefill(config: Config, devices: Devices, params: Params, tokens: Array) -> Cache:
    """The cache of right-padded `tokens` (B, T)."""
    return forward(config, devices, params, tokens)[1]


@row_program
def _widen(config: Config, devices: Devices, _: Params, cache: Cache, *, copies: int = 1, capacity: int = 0) -> Cache:
    """Repeat each row of a cache, and pad or crop it to `capacity` positions."""

    def widen(array: Array) -> Array:
        room = [(0, 0, 0)] * array.ndim
        room[1 if array is cache.tokens else 2] = (0, capacity - cache.tokens.shape[1], 0)  # the axis of positions
        return lax.pad(jnp.repeat(array, copies, axis=0), jnp.zeros((), array.dtype), room)

    return jax.tree.map(widen, cache)


@row_program
def _pick_slots(config: Config, devices: Devices, _: Params, cache: Cache, slots: Array) -> Cache:
    return jax.tree.map(lambda array: array[slots], cache)


@functools.partial(row_program, donate=[3])
def _insert(config: Config, devices: Devices, _: Params, cache: Cache, new: Cache, slots: Array) -> Cache:
    """Write the rows of `new` into their `slots` of a cache, in place. A slot past the end takes nothing."""
    return jax.tree.map(lambda old, rows: old.at[slots, *map(slice, rows.shape[1:])].set(rows, mode="drop"), cache, new)


_decode = row_program(_decode_burst, donate=[3])


def _slots_for(rows: int) -> int:
    """The next of 1, 2, 8, 32, 128..."""
    return 1 if rows == 1 else next(size for power in itertools.count() if (size := 2 * 4**power) >= rows)


def _has_penalties(rows: Sequence[Continuation]) -> bool:
    return any(row.penalties != Penalties() for row in rows)


class Decoder:
    """Continuations that are decoded together, each in a slot of one cache. They may come and go between steps.

    Each new shape of the cache must be compiled, so the shapes are kept few. A device has 1, 2, 8, 32... slots, and
    every reply gets room for at least `reserve` tokens, so that different values of max_tokens share one length.
    """

    def __init__(self, model: Model, burst: int = 4, reserve: int = 0) -> None:
        self._model, self._burst, self._reserve = model, burst, reserve
        self._slots = np.empty((model.devices.count, 0), object)  # (devices, slots on each): a row, or None

    @property
    def running(self) -> list[Continuation]:
        return self._slots[self._busy()].tolist()

    def start(self, rows: Sequence[Continuation], samples: int = 1) -> None:
        """Begin afresh. Each run of `samples` rows has one prompt."""
        config, _, devices, _ = self._model
        prompts = devices.count * _power_of_two(math.ceil(len(rows) / samples / devices.count))
        size = prompts // devices.count * samples
        self._slots = np.array([*rows, *[None] * (prompts * samples - len(rows))]).reshape(devices.count, size)
        cache = self._prefill([row.prompt for row in rows[::samples]], prompts)
        self._cache = _widen(config, devices, {}, cache, copies=samples, capacity=self._capacity(rows, size))

    def has_room(self, row: Continuation) -> bool:
        """Whether the cache will still fit in memory if `row` joins."""
        config, _, devices, _ = self._model
        rows, least = [*self.running, row], 0 if devices.on_cpu else self._reserve
        longest = max(len(row.prompt) + max(row.sampling.max_tokens, least) for row in rows)
        size = _slots_for(math.ceil(len(rows) / devices.count))
        return devices.count * size <= _prompts_that_fit(config, devices, _cache_room(config, devices), longest)

    def join(self, row: Continuation) -> None:
        """Put a row in a free slot, on the device that has most of them."""
        if not self.running:
            return self.start([row])
        config, _, devices, _ = self._model
        loads = self._busy().sum(axis=1)
        device = loads.argmin()
        loads[device] += 1
        size = _slots_for(loads.max())
        self._resize([*self.running, row], size)
        slot = self._busy()[device].argmin()
        self._slots[device, slot] = row
        new = self._prefill([row.prompt] * devices.count, devices.count)
        slots = np.where(np.arange(devices.count) == device, slot, size)  # the other devices get one past their end
        self._cache = _insert(config, devices, {}, self._cache, new, *split_rows(devices, slots))

    def shrink(self) -> None:
        """Give up the slots and the positions that the running rows do not need, since a step reads them all."""
        self._resize(self.running, _slots_for(self._busy().sum(axis=1).max()))

    def step(self) -> None:
        """Add from one token to a burst of them to each running row."""
        config, tokenizer, devices, params = self._model
        busy, running = self._busy().ravel(), self.running
        self._set_capacity(max(self._cache.tokens.shape[1], self._capacity(running, self._slots.shape[1])))
        # A free slot takes no token. It has a running row's settings, so that it gives the sampler no more to do.
        idle = running[0]._plan(self._burst)._replace(token=0, position=0, tokens_left=0)
        plans = [
            row._plan(self._burst) if is_busy else idle for row, is_busy in zip(self._slots.flat, busy, strict=True)
        ]
        arrays = map(np.array, zip(*plans, strict=True), ["int32"] * 4 + ["float32"] * 2)
        burst = _Burst(*split_rows(devices, *arrays))
        history = [self._history(busy)] if _has_penalties(running) else []  # without one, the program is the plain one
        self._cache, written = _decode(config, devices, params, self._cache, burst, *history)
        for row, new in zip(running, to_host(written)[busy].tolist(), strict=True):
            row._extend(tokenizer, [token for token in new if token >= 0])

    def _history(self, busy: np.ndarray) -> _History:
        shape = len(busy), self._model.config.vocab_size
        history = _History(np.zeros(shape, bool), np.zeros(shape, np.float32), np.ones((len(busy), 3), np.float32))
        for slot, row in zip(np.flatnonzero(busy), self.running, strict=True):
            history.in_prompt[slot, row.prompt] = True
            np.add.at(history.in_reply[slot], row.reply.tokens, 1)
            history.penalties[slot] = row.penalties
        return _History(*split_rows(self._model.devices, *history))

    def _busy(self) -> np.ndarray:
        return np.array([[bool(row) and not row.done for row in slots] for slots in self._slots.tolist()], bool)

    def _capacity(self, rows: Sequence[Continuation], size: int) -> int:
        """The positions that the cache needs for `rows`, with `size` slots on a device.

        That is room for their whole replies. But a CPU spends much of a batch's step on reading the cache, so there it
        has room only for the next burst, and grows.
        """
        grows = self._model.devices.on_cpu and size > 1

        def positions(row: Continuation) -> int:
            whole = max(row.sampling.max_tokens, self._reserve)
            soon = max(32, len(row.reply.tokens) + self._burst)
            return len(row.prompt) + (min(whole, soon) if grows else whole)

        needed = max(map(positions, rows))
        return max(128, _power_of_two(needed)) if grows and self._reserve else bucket(needed)

    def _set_capacity(self, capacity: int) -> None:
        if capacity != self._cache.tokens.shape[1]:
            self._cache = _widen(self._model.config, self._model.devices, {}, self._cache, capacity=capacity)

    def _resize(self, rows: Sequence[Continuation], size: int) -> None:
        """Give each device `size` slots with room for `rows`. If their number changes, the running take the first."""
        config, _, devices, _ = self._model
        capacity = self._capacity(rows, size)
        if size != (before := self._slots.shape[1]):
            self._set_capacity(min(capacity, self._cache.tokens.shape[1]))  # crop first, to need less memory
            busy_first = np.argsort(~self._busy(), stable=True)
            order = busy_first[:, np.arange(size) % before]  # new slots start as copies, and are then marked free
            self._cache = _pick_slots(config, devices, {}, self._cache, *split_rows(devices, order.ravel()))
            self._slots = np.take_along_axis(self._slots, order, axis=1)
            self._slots[:, before:] = None
        self._set_capacity(capacity)

    def _prefill(self, prompts: list[list[int]], count: int) -> Cache:
        config, _, devices, params = self._model
        tokens = np.zeros((count, bucket(max(map(len, prompts)))), np.int32)
        for row, prompt in enumerate(prompts):
            tokens[row, : len(prompt)] = prompt
        return prefill(config, devices, params, *split_rows(devices, tokens))


def stream(
    model: Model,
    prompts: dict[int, list[int]],
    sampling: Sampling,
    samples: int = 1,
    burst: int = 4,
    penalties: Penalties | None = None,
) -> Iterator[list[Reply]]:
    """Continue one batch of prompts, `samples` times each, and yield all the replies as they grow.

    A prompt's key and the seed fix its random numbers, so neither the batch nor the number of devices changes a reply.
    All hosts call this together, and all get every reply.
    """
    rows = [
        Continuation(prompts[key], sampling, key, sample, penalties=penalties)
        for key in prompts
        for sample in range(samples)
    ]
    decoder = Decoder(model, burst)
    decoder.start(rows, samples)
    while decoder.running:
        decoder.step()
        yield [row.reply for row in rows]


def _cache_room(config: Config, devices: Devices) -> int:
    """Bytes for a cache on each device: a third of what the weights leave, as growing one holds two for a moment.

    It is not the memory that happens to be free, since every host and every resumed run must make the same batches.
    """
    if not devices.memory:
        return 2**29
    return (devices.memory - jnp.dtype(devices.dtype).itemsize * count_params(config)) // 3


def _prompts_that_fit(config: Config, devices: Devices, room: int, length: int, samples: int = 1) -> int:
    """How many prompts fit in `room` bytes of cache on each device, when each gets `samples` rows of `length`."""
    token_bytes = 2 * config.depth * config.kv_heads * config.head_dim * jnp.dtype(devices.dtype).itemsize
    fitting = room // (samples * token_bytes * bucket(length))
    each = max(1, min(fitting, 64 // samples if devices.on_cpu else 64))
    return devices.count * 2 ** int(math.log2(each))


def generate(model: Model, prompts: Sequence[list[int]], sampling: Sampling, samples: int = 1) -> list[list[Reply]]:
    """`samples` replies to each of any number of prompts, in batches whose cache fits in memory."""
    config, devices = model.config, model.devices
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))  # like lengths waste less
    room = _cache_room(config, devices)
    if devices.on_cpu:  # a step reads the weights and the cache, so past twice the weights' size it gains little speed
        room = min(room, max(2**25, 8 * count_params(config)))
    batches = []
    while order:
        size = _prompts_that_fit(config, devices, room, len(prompts[order[0]]) + sampling.max_tokens, samples)
        batches.append(order[:size])
        del order[:size]

    results: dict[int, list[Reply]] = {}
    give_up = threading.Event()

    def finish(batch: list[int]) -> int:
        for replies in stream(model, {index: prompts[index] for index in batch}, sampling, samples, burst=16):
            results.update({index: replies[at * samples : (at + 1) * samples] for at, index in enumerate(batch)})
            if give_up.is_set():
                break
        return len(batch)

    # Most of a step on a CPU uses one core, so two batches run at a time.
    with progress(total=len(prompts), desc="generating", leave=False, delay=2) as bar, ThreadPoolExecutor(2) as pool:
        try:
            for count in (pool.map if devices.on_cpu and devices.count == 1 else map)(finish, batches):
                bar.update(count)
        finally:
            give_up.set()  # or Ctrl-C would wait for whole batches
    return [results[index] for index in range(len(prompts))]


def pass_rates(verdicts: Sequence[Sequence[bool]]) -> dict[str, float]:
    """The chance that at least one of k samples is right, for k = 1, 2, 4..., by the estimator of arXiv 2107.03374."""
    n = len(verdicts[0])
    sizes = sorted({n, *(2**power for power in range(n.bit_length()))})
    missed = {k: sum(math.comb(n - sum(group), k) for group in verdicts) / math.comb(n, k) for k in sizes}
    return {f"pass@{k}": 1 - missed[k] / len(verdicts) for k in sizes}


def sample_replies(model: Model, conversations: Sequence[Conversation], count: int = 3) -> list[str]:
    """Greedy replies to the openings of a few conversations, for a person to read. It warns if none of them ends."""
    tokenizer = model.tokenizer
    openings = [(next(turn for turn in row.messages if turn["role"] == "user"), row) for row in conversations]
    openings = [(turn, row) for turn, row in openings if len(turn["content"]) < 400]
    openings = openings[:: max(1, len(openings) // count)][:count]
    longest = max((len(tokenizer.render(row.messages).tokens) for _, row in openings), default=0)
    sampling = Sampling(min(2 * longest + 48, model.config.context), temperature=0)
    replies = [
        reply.tokens for (reply,) in generate(model, [tokenizer.prompt([turn]) for turn, _ in openings], sampling)
    ]
    if replies and not any(reply[-1] in tokenizer.special.ends for reply in replies):
        log(f"warning: the model ended none of {len(replies)} replies within {sampling[0]:,} tokens. {_TRAIN_LONGER}")
    return [
        f"{turn['content']} -> {tokenizer.decode(reply[:48])}"
        for (turn, _), reply in zip(openings, replies, strict=True)
    ]


# ======================================================================================================================
# 9. Tokenizer
# ======================================================================================================================

# {"role": ..., "content": a string, or a list of parts}. A part has a type and a text, and may have "train": False.
Message = dict[str, Any]
_NANOCHAT_PATTERN = (  # what a tokenizer file means if it names no pattern
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
SPLIT_PATTERN = _NANOCHAT_PATTERN  # for new tokenizers
PORTABLE_PATTERN = _NANOCHAT_PATTERN.replace("{1,2}", "")  # llama.cpp has no rule for pairs of digits


class Special(NamedTuple):
    """The ids of <|bos|>, <|user_start|> and so on, which follow the merges in this order."""

    bos: int
    user_start: int
    user_end: int
    assistant_start: int
    assistant_end: int
    python_start: int
    python_end: int
    output_start: int
    output_end: int

    @property
    def ends(self) -> tuple[int, int]:
        """The tokens at which a reply stops."""
        return self.assistant_end, self.bos


class Example(NamedTuple):
    """A stretch of tokens to train on."""

    tokens: np.ndarray
    trained: np.ndarray | bool = True  # which tokens are targets
    weight: float = 1.0  # of each target's loss; in RL, the advantage


def _parts(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _is_trained(content: Any) -> bool:
    return not content or any(part.get("train", True) for part in _parts(content))


class Tokenizer:
    """Byte-level BPE. `pieces` holds each token's bytes: the 256 single bytes, then the merges."""

    def __init__(self, pieces: Sequence[bytes], pattern: str = SPLIT_PATTERN) -> None:
        self.pieces, self.pattern = list(pieces), pattern
        self.vocab_size = len(pieces) + len(Special._fields)
        self.special = Special(*range(len(pieces), self.vocab_size))
        self._encoding = tiktoken.Encoding(
            "jaxchat",
            pat_str=pattern,
            mergeable_ranks={piece: rank for rank, piece in enumerate(pieces)},
            special_tokens={f"<|{name}|>": token for name, token in self.special._asdict().items()},
        )

    def serialize(self) -> bytes:
        """tiktoken's rank format. Another pattern goes first, so that a reader that would ignore it fails instead."""
        header = b"" if self.pattern == _NANOCHAT_PATTERN else f"# pattern {json.dumps(self.pattern)}\n".encode()
        lines = (b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(self.pieces))
        return header + b"".join(lines)

    @property
    def fingerprint(self) -> str:
        return _digest(self.serialize())

    def encode_to_array(self, text: str) -> np.ndarray:
        """The tokens of ordinary text: a special token's name gets no special treatment."""
        try:
            return self._encoding.encode_to_numpy(text, disallowed_special=())
        except UnicodeEncodeError:
            raise UserError("the text holds bytes that are not valid Unicode; pass it as UTF-8") from None
        except ValueError:  # tiktoken's matcher gives up on runs of about a million spaces
            if len(text) < 1000:
                raise
            return np.concatenate(
                [self.encode_to_array(half) for half in (text[: len(text) // 2], text[len(text) // 2 :])]
            )

    def encode(self, text: str) -> list[int]:
        return self.encode_to_array(text).tolist()

    def decode(self, tokens: Sequence[int]) -> str:
        return self._encoding.decode(tokens)

    def render(self, messages: Sequence[Message]) -> Example:
        """A conversation's tokens. Only what the assistant itself writes is trained."""
        special = self.special
        spans = [([special.bos], False)]
        preamble = ""
        for message in messages:
            role, content = message["role"], message["content"]
            if role == "system":
                preamble = content + "\n\n"
            elif role == "user":
                spans.append(([special.user_start, *self.encode(preamble + content), special.user_end], False))
                preamble = ""
            else:
                spans.append(([special.assistant_start], False))
                for part in _parts(content):
                    tokens = self.encode(part["text"])
                    if part["type"] == "python":
                        tokens = [special.python_start, *tokens, special.python_end]
                    elif part["type"] == "python_output":
                        tokens = [special.output_start, *tokens, special.output_end]
                    spans.append((tokens, part["type"] != "python_output" and part.get("train", True)))
                spans.append(([special.assistant_end], _is_trained(content)))
        joined = np.fromiter(itertools.chain.from_iterable(tokens for tokens, _ in spans), np.int32)
        return Example(joined, np.repeat([trained for _, trained in spans], [len(tokens) for tokens, _ in spans]))

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The tokens that ask for the assistant's next turn."""
        return [*self.render(messages).tokens.tolist(), self.special.assistant_start]

    def spoken(self, reply: Sequence[int]) -> str:
        """What a reply says, leaving out calculator calls, their results and special tokens."""
        kept, in_tool = [], False
        for token in reply:
            if token >= self.special.bos:
                in_tool = token in (self.special.python_start, self.special.output_start)
            elif not in_tool:
                kept.append(token)
        return self.decode(kept)


def load_tokenizer(path: Path | str) -> Tokenizer:
    """Read a .tiktoken file, or the one in a tokens folder, a checkpoint or a stage's folder."""
    path, pattern = Path(path), _NANOCHAT_PATTERN
    if path.is_dir():
        path = [*_checkpoint_folders(path), path][0] / _TOKENIZER
    try:
        lines = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        if lines and lines[0].startswith("# pattern "):
            pattern = str(json.loads(lines.pop(0).removeprefix("# pattern ")))
        ranks = {base64.b64decode(piece, validate=True): int(rank) for piece, rank in map(str.split, lines)}
        return tokenizer_from_ranks(ranks, path, pattern)
    except ValueError:
        raise UserError(f"{path} is not a .tiktoken file: each line must be base64 bytes, a space and a rank") from None


def tokenizer_from_ranks(ranks: dict[bytes, int], origin: Path, pattern: str = SPLIT_PATTERN) -> Tokenizer:
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise UserError(f"{origin} is not a whole tokenizer: it needs all 256 bytes, and ranks from 0 with no gaps")
    return Tokenizer(sorted(ranks, key=ranks.__getitem__), pattern)


_OPERATORS: dict[type, Callable] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculate(expression: str) -> str | None:
    """The result of + - * / // on numbers, or of 'text'.count('x'). Anything else gives None."""

    def evaluate(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value) if type(value) in (int, float):
                return value
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](evaluate(operand))
            case ast.BinOp(left, operation, right):
                return _OPERATORS[type(operation)](evaluate(left), evaluate(right))
            case ast.Call(ast.Attribute(ast.Constant(str(text)), "count"), [ast.Constant(str(part))], []):
                return text.count(part)
        raise KeyError(node)

    if len(expression) > 500 or "\\" in expression:  # with no powers, a bound on length is a bound on time
        return None
    # Commas group digits, except inside quotes.
    expression = re.sub(r"""('[^']*'|"[^"]*")|,""", lambda match: match[1] or "", expression)
    warnings.filterwarnings("ignore", module="<calculator>")  # Python remarks on such text as 1if
    try:
        result = evaluate(ast.parse(expression.strip(), "<calculator>", "eval").body)
        return str(result + 0).removesuffix(".0") if math.isfinite(result) else None  # adding 0 turns -0.0 into 0.0
    except (SyntaxError, ValueError, KeyError, ArithmeticError, RecursionError, MemoryError):
        return None


# ======================================================================================================================
# 10. Rows
# ======================================================================================================================

Row = list[Example]  # laid end to end, in one row of a batch
TOKENS_FORMAT = 1


def _row_length(row: Row) -> int:
    """The positions that it takes in a batch. Its last token is only a target."""
    return sum(len(example.tokens) for example in row) - 1


def make_batch(devices: Devices, rows: Sequence[Row], shape: tuple[int, int]) -> Batch:
    """Rows of up to T + 1 tokens, padded to `shape`. A host reads only the rows that its own devices take."""

    @functools.cache
    def fill(wanted: range) -> tuple[np.ndarray, ...]:
        size = (len(wanted), shape[1] + 1)
        tokens, trained, weights = np.zeros(size, np.int32), np.zeros(size, bool), np.zeros(size, np.float32)
        for index, row in enumerate(rows[wanted.start : wanted.stop]):
            end = 0
            for example in row:
                at = index, slice(end, end := end + len(example.tokens))
                tokens[at], trained[at], weights[at] = example
        return tokens[:, :-1], np.where(trained, tokens, -1)[:, 1:], (weights * trained)[:, 1:]

    def place(field: int) -> Array:
        def shard(index: Any) -> np.ndarray:
            return fill(range(shape[0])[index[0]])[field]

        return jax.make_array_from_callback(shape, devices.sharding(_AXIS), shard)

    return Batch(*map(place, range(3)))


def shuffled(items: Sequence[_T], seed: int) -> list[_T]:
    return [items[index] for index in np.random.default_rng(seed).permutation(len(items))]


@functools.lru_cache(maxsize=32)  # one or two epochs of each source of a mixture
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def draw(size: int, count: int, step: int, seed: int) -> list[int]:
    """Which `count` of `size` items a step takes. Each epoch goes through all of them, in an order of its own."""
    positions = range(step * count, (step + 1) * count)
    return [int(_permutation(size, seed, position // size)[position % size]) for position in positions]


def best_fit(examples: Iterable[Example], capacity: int, *, crop: bool, refill: int | None = None) -> Iterator[Row]:
    """Fill each row with the longest example in a buffer that fits, again and again. Only lengths are read.

    When none fits, `crop` fills the rest with the start of the shortest and drops its tail. The buffer takes `refill`
    more examples while it holds under 1,000: by default nanochat's 128 when cropping, and otherwise 1.
    """
    incoming, refill = iter(examples), refill or (128 if crop else 1)
    buffer: list[Example] = []  # sorted by length, and the oldest first among equals
    lengths: list[int] = []
    row: Row = []
    room = capacity
    while True:
        for example in itertools.islice(incoming, round_up(max(0, 1000 - len(buffer)), refill)):
            at = bisect.bisect_right(lengths, len(example.tokens))
            buffer.insert(at, example)
            lengths.insert(at, len(example.tokens))
        fitting = bisect.bisect_right(lengths, room)
        if fitting:
            at = bisect.bisect_left(lengths, lengths[fitting - 1])
            row.append(buffer.pop(at))
            room -= lengths.pop(at)
        elif crop and room and buffer:
            row.append(Example(buffer.pop(0).tokens[:room]))
            del lengths[0]
            room = 0
        elif row:
            yield row
            row, room = [], capacity
        else:
            return


def render_all(conversations: Sequence[Conversation], tokenizer: Tokenizer, context: int, name: str) -> list[Example]:
    """Tokenize conversations, cut them to the context, and drop those left with nothing to train on."""
    distinct = list({id(conversation): conversation for conversation in conversations}.values())
    groups = (distinct[first : first + 256] for first in range(0, len(distinct), 256))
    done = parallel_map(lambda group: [tokenizer.render(conversation.messages) for conversation in group], groups)
    rendered = dict(zip(map(id, distinct), itertools.chain.from_iterable(done), strict=True))
    kept, cut, targets, lost = [], 0, 0, 0
    for conversation in conversations:
        tokens, trained, _ = rendered[id(conversation)]
        example = Example(tokens[: context + 1], np.asarray(trained)[: context + 1])
        targets += int(np.sum(trained))
        lost += int(np.asarray(trained)[context + 1 :].sum())
        if np.any(example.trained):
            kept.append(example)
            cut += len(tokens) > context + 1
    log(
        f"{name}: {len(kept):,} conversations; at a context of {context}, {cut:,} cut and "
        f"{len(conversations) - len(kept):,} dropped, which loses {lost / max(1, targets):.1%} of the target tokens"
    )
    if not kept:
        raise UserError(f"no {name} conversation reaches a reply within the model's context of {context} tokens")
    return kept


def default_eval_tokens(context: int) -> int:
    """How many tokens validation reads: 21M at a context of 2,048, and fewer for a small model.

    The batch size has no part in it, so the same weights get the same score however they were trained.
    """
    return 5 * min(context, 2048) ** 2


def read_manifest(path: Path) -> dict[str, Any]:
    """A tokens folder's tokens.json, or the progress.json of an unfinished one."""

    def is_shard(name: str, shard: Any) -> bool:
        match shard:
            case {"name": found, "tokens": int(), "documents": int(), "bytes": int(), "crc32": int()}:
                return found == name
        return False

    match manifest := read_json(path):
        case {"format": int(version)} if version != TOKENS_FORMAT:
            raise UserError(f"{path} has token format {version}; this jaxchat reads {TOKENS_FORMAT}")
        case {"dtype": "<u2" | "<u4", "train": list(), "val": list(), "recipe": dict(), "seconds": float() | int()}:
            named = ((f"{split}_{at:05d}", x) for split in ("train", "val") for at, x in enumerate(manifest[split]))
            if manifest.keys() >= {"format", "code", "tokenizer"} and all(itertools.starmap(is_shard, named)):
                return manifest
    raise UserError(f"{path} is damaged, or was not written by tok.py; choose another folder, or tok.py --overwrite")


_CHECKED_ON_OPENING = 8  # shards of a split, or about 1 GB. Later ones are checked when they are first read.


def _damaged_file(folder: Path, shard: dict[str, Any], dtype: str, *, read: bool = False) -> Path | None:
    """Whichever of a shard's two files is not as tok.py wrote it. Past the first shards, only `read` looks inside."""
    paths = [folder / (shard["name"] + suffix) for suffix in (".tokens", ".lengths")]
    for path, size in zip(paths, (shard["tokens"] * np.dtype(dtype).itemsize, shard["documents"] * 4), strict=True):
        if not path.exists() or path.stat().st_size != size:
            return path
    if read or int(shard["name"][-5:]) < _CHECKED_ON_OPENING:
        tokens, lengths = np.memmap(paths[0], dtype, "r"), np.fromfile(paths[1], "<u4").astype(np.int64)
        if zlib.crc32(tokens.data) != shard["crc32"]:
            return paths[0]
        if lengths.sum() != len(tokens) or not lengths.all() or (tokens[lengths.cumsum()[:-1]] != tokens[0]).any():
            return paths[1]  # which has no checksum, but every document must start with BOS
    return None


def shard_is_whole(folder: Path, shard: dict[str, Any], dtype: str) -> bool:
    """Whether the two files of a manifest's entry are there, and sound."""
    return not _damaged_file(folder, shard, dtype)


class Corpus:
    """One split of a tokens folder: documents that each start with BOS, laid end to end in memory-mapped files."""

    def __init__(self, folder: Path | str, split: str) -> None:
        self._folder = folder = Path(folder)
        if not (folder / "tokens.json").is_file():
            raise UserError(f"{folder} is not a finished tokens folder; tok.py --data TEXT --out DIR makes one")
        manifest = read_manifest(folder / "tokens.json")
        self.tokenizer = load_tokenizer(folder / "tokenizer.tiktoken")
        if self.tokenizer.fingerprint != manifest["tokenizer"]:
            raise UserError(f"{folder}/tokenizer.tiktoken is not the tokenizer that made these token files")
        self.fingerprint = _digest(json.dumps([manifest["tokenizer"], manifest[split]]).encode())
        self._shards, self._dtype = manifest[split], manifest["dtype"]
        self._mapped: dict[int, np.ndarray] = {}
        list(parallel_map(self._check, self._shards))
        self._starts = [0, *itertools.accumulate(shard["tokens"] for shard in self._shards)]
        self.size = self._starts[-1]

    def _check(self, shard: dict[str, Any], read: bool = False) -> None:
        if path := _damaged_file(self._folder, shard, self._dtype, read=read):
            problem = "is damaged, missing or cut; copy it again, or remove it and run tok.py again to remake it"
            raise UserError(f"{path} {problem}")

    def _tokens(self, index: int) -> np.ndarray:
        if index not in self._mapped:
            shard = self._shards[index]
            if index >= _CHECKED_ON_OPENING:
                self._check(shard, read=True)
            self._mapped[index] = np.asarray(np.memmap(self._folder / f"{shard['name']}.tokens", self._dtype, "r"))
        return self._mapped[index]

    def window(self, index: int, length: int) -> Row:
        """BOS and the `index`th stretch of `length` tokens, for `--packing keep`. Only the last one may be short."""
        if len(self._mapped) < len(self._shards):  # a batch of these draws on every file, so check them side by side
            list(parallel_map(self._tokens, range(len(self._shards))))
        row = [Example(np.array([self.tokenizer.special.bos]))]
        at, end = index * length, min((index + 1) * length, self.size)
        while at < end:
            shard = bisect.bisect_right(self._starts, at) - 1
            row.append(Example(self._tokens(shard)[at - self._starts[shard] : end - self._starts[shard]]))
            at += len(row[-1].tokens)
        return row

    def __iter__(self) -> Iterator[Example]:
        for index, shard in enumerate(self._shards):
            tokens, end = self._tokens(index), 0
            for length in np.fromfile(self._folder / f"{shard['name']}.lengths", "<u4").tolist():
                yield Example(tokens[end : (end := end + length)])

    def first_rows(self, tokens: int, length: int, packing: str, refill: int | None = None) -> list[Row]:
        """Rows to validate on: about `tokens` tokens from the start, and never more than one pass."""
        count = max(1, tokens // length)
        if packing == "crop":
            return list(itertools.islice(best_fit(self, length + 1, crop=True, refill=refill), count))
        return [self.window(index, length) for index in range(min(count, math.ceil(self.size / length)))]


# ======================================================================================================================
# 11. Checkpoints
# ======================================================================================================================

_Arrays = dict[str, np.ndarray]  # by name, such as layers.0.q
_CHECKPOINT_FORMAT = 2
_MARKER = "checkpoint.msgpack"  # written last: a folder without it is not a checkpoint
_TOKENIZER = "tokenizer.tiktoken"
_FILES = (_MARKER, _TOKENIZER, "weights.npz", "moments.npz")
_OWN_FILES = [name + end for name in _FILES for end in ("", ".partial", ".new", ".new.partial")]
_TRAINED = "trained."  # names the weights that training carries on from, where `_model_weights` gives others


class Base(NamedTuple):
    """What later stages inherit from pretraining."""

    total_batch_size: int
    rates: Rates
    packing: str


class Checkpoint(NamedTuple):
    config: Config
    tokenizer: Tokenizer
    base: Base
    weights: _Arrays
    moments: _Arrays  # the optimizer state, as mu.lm_head and so on; empty if not kept or asked for
    run: dict[str, Any]  # the stage, its recipe, the step, and so on
    fingerprint: str = ""  # of the weights and the tokenizer, once saved


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _array_name(path: tuple[Any, ...]) -> str:
    """A leaf's name from its last field on, so that the files do not depend on how optax nests its states."""
    first = max((at for at, key in enumerate(path) if isinstance(key, jax.tree_util.GetAttrKey)), default=0)
    return jax.tree_util.keystr(path[first:], simple=True, separator=".")


def _named(tree: Any) -> dict[str, Any]:
    return {_array_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _host_arrays(tree: Any) -> _Arrays:
    """One array at a time, so that no device ever holds the whole state. All hosts must call this together.

    Leaves may share a name, as Adam's step counts do. One that differs from the first of its name gets its whole path.
    """
    arrays: _Arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = to_host(_storable(jnp.asarray(leaf)))
        first = arrays.setdefault(_array_name(path), array)
        if first is not array and not np.array_equal(first, array):
            arrays[jax.tree_util.keystr(path)] = array
    return arrays


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _storable(array: Array) -> Array:
    """NumPy has neither random keys nor bfloat16."""
    if _is_key(array):
        return jax.random.key_data(array)
    return array.astype(jnp.float32) if array.dtype == jnp.bfloat16 else array


def _stored(arrays: _Arrays, path: Any) -> Any:
    return arrays.get(jax.tree_util.keystr(path), arrays.get(_array_name(path)))


def _is_state_of(arrays: _Arrays, like: Any) -> bool:
    """Whether saved arrays are the state of the optimizer whose state is like this."""
    if {name for name in arrays if not name.startswith((_TRAINED, "[", "."))} != _named(like).keys():
        return False
    return all(_is_key(x) or _stored(arrays, path).shape == x.shape for path, x in jax.tree.leaves_with_path(like))


def _place(arrays: _Arrays, like: Any) -> Any:
    """Named arrays as a pytree on the devices, with the structure, dtypes and shardings of `like`."""

    def place(path: Any, leaf: Any) -> Array:
        if _is_key(leaf):
            return jax.random.wrap_key_data(_to_devices(_stored(arrays, path), leaf.sharding))
        return _to_devices(np.asarray(_stored(arrays, path), leaf.dtype), leaf.sharding)

    return jax.tree.map_with_path(place, like)


def check_weights(config: Config, weights: _Arrays) -> None:
    """Raise ValueError unless these are exactly the arrays that the model has."""
    expected = _named(_map_specs(lambda spec: jax.ShapeDtypeStruct(spec.shape, jnp.float32), config))
    for name in sorted(expected.keys() | weights.keys()):
        wanted, found = (arrays[name].shape if name in arrays else "absent" for arrays in (expected, weights))
        if wanted != found:
            raise ValueError(f"the weight {name} is {found}, but for this config and model code it should be {wanted}")


# ---- Which model the code computes. A checkpoint records it, so that other code cannot open it unnoticed.

_SOURCE = _digest(Path(__file__).read_bytes())  # now, as the file may be edited during a run

# What imports and checkpoints of format 1 are held to: the probe of nanochat's model, at a small size.
_STOCK_SHAPE = (6, 32, 2, 1, 1024, 300, "SL")
_STOCK_PROBE = [256, 1024, 256, 1024, 256, 1024, -1.1425, 8.0929, -6.4156, -5.6942, 1.1926, 10.2385, 2.23]
_STOCK_PROBE += [0.4024, -1.4514, 0.072, -2.1947, 0.3666, 5.8002, -0.1088, 2.0037, -3.1602]


@functools.cache
def _probe(config: Config) -> tuple[list[float], bool]:
    """The windows and a few logits of this code's model, and whether its cache gives the same logits.

    The weights are made up, and far from zero, so that every part of the model shows. It all runs in float32.
    """
    rng = np.random.RandomState(0)  # which, unlike the newer generators, NumPy promises never to change
    noise, tokens = rng.standard_normal(10_007).astype(np.float32), rng.randint(config.vocab_size, size=(1, 24))
    # So that what happens at a window's edge and at a document's start shows too, in so few tokens.
    windows, config = config.windows, replace(config, short_window=5, window_pattern="SL")
    tokens[0, 14] = config.vocab_size - len(Special._fields)
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        device = jax.local_devices()[0]
    devices = Devices(Mesh(np.array([device]), (_AXIS,)), "float32", "blocked")

    @functools.cache
    def weight(name: str, shape: tuple[int, ...]) -> Array:
        values = np.resize(np.roll(noise, zlib.crc32(name.encode())), shape)
        return jax.device_put(values / math.sqrt(shape[-1]) if len(shape) > 1 else 0.7 + 0.1 * values, device)

    @jax.jit(compiler_options={"xla_backend_optimization_level": 0})  # it runs once, so only compiling takes time
    def run(params: Params, tokens: Array) -> list[Array]:
        hidden, cache = forward(config, devices, params, tokens)
        again, _ = forward(config, devices, params, tokens[:, -1:], (cache, jnp.array([tokens.shape[1] - 1])))
        return [logits(config, params["lm_head"], 5 * x[0, -1]) for x in (hidden, again)]  # 5 reaches the soft cap

    def shared_weight(path: Any, spec: Spec) -> Array:
        """Every third layer has the same arrays, which keeps a large model's probe small."""
        return weight(re.sub(r"(?<=[._])\d+", lambda index: str(int(index[0]) % 3), _array_name(path)), spec.shape)

    params = jax.tree.map_with_path(shared_weight, param_specs(config), is_leaf=_is_spec)
    with jax.default_matmul_precision("highest"):
        full, cached = (np.asarray(scores).tolist() for scores in run(params, tokens))
    return [*windows, *full[:16]], _agree(full, cached)


def _agree(one: Sequence[float], other: Sequence[float]) -> bool:
    """Rounding moves a probe's logits by under a tenth of this."""
    return len(one) == len(other) and np.allclose(one, other, rtol=0, atol=2e-3)


def _is_stock_model() -> bool:
    return _agree(_probe(Config(*_STOCK_SHAPE))[0], _STOCK_PROBE)


def _describe_model(checkpoint: Checkpoint) -> dict[str, Any] | None:
    if checkpoint.run.get("stage") == "import" and not _is_stock_model():
        return None  # it was trained by other code than this
    probe, can_cache = _probe(checkpoint.config)
    if not can_cache:
        _notice_once(_CACHE_WARNING)
    return {"source": _SOURCE, "path": os.fsencode(Path(__file__).resolve()), "logits": probe, "can_cache": can_cache}


_CACHE_WARNING = (
    "warning: this model gives other logits from its cache than from a full pass, so its samples, chat and CORE "
    "are wrong. The cache holds only tokens, keys and values: nothing but attention may look at other positions."
)


def _is_same_model(checkpoint: Checkpoint) -> bool:
    """Whether this code computes the model that a loaded checkpoint was trained as."""
    if "logits" in (recorded := checkpoint.run["loaded"][1] or {}):
        return recorded["source"] == _SOURCE or _agree(_probe(checkpoint.config)[0], recorded["logits"])
    return _is_stock_model()


def is_stock(checkpoint: Checkpoint) -> bool:
    """Whether a loaded checkpoint is nanochat's model as its Config describes it, with no edit to the model's code."""
    return _is_same_model(checkpoint) and _is_stock_model()


def _check_model(checkpoint: Checkpoint) -> None:
    """Warn if this code computes another model than the code that trained a loaded checkpoint did.

    It runs when the weights go to the devices. Reading the files must not start JAX, as hosts may have yet to join.
    """
    if "loaded" not in checkpoint.run:
        return
    folder, recorded = checkpoint.run["loaded"]
    trainer = "the unedited model, which a checkpoint with no record is taken to be"
    if recorded:
        trainer = f"{os.fsdecode(recorded['path'])} as it was then"
        if not recorded["can_cache"]:
            _notice_once(_CACHE_WARNING)
    if not _is_same_model(checkpoint):
        log(
            f"warning: {folder} was trained by other model code: {trainer}. {Path(__file__).resolve()} computes "
            "different logits, so its scores and replies are not that model's. Open it with the code that trained it."
        )


# ---- Saving and loading


def save_checkpoint(folder: Path | str, checkpoint: Checkpoint) -> None:
    """Save into a new or empty folder, or over another checkpoint."""
    folder = Path(folder)
    others = {path.name for path in folder.glob("*")} - set(_OWN_FILES)
    if others and not (folder / _MARKER).exists() and not re.fullmatch(r"step_\d{6,}", folder.name):
        raise UserError(f"{folder} holds {min(others)}, and is no checkpoint; choose another folder")
    for name, array in (checkpoint.weights | checkpoint.moments).items():
        if array.ndim and not np.isfinite(array).all():  # a lone number may be infinite, such as a best loss so far
            raise UserError(f"{name} is no longer finite, so {folder} was not written. Lower the learning rates.")
    # The files take their names only when all are whole, the marker last. This needs no atomic rename of a folder.
    new = {name: folder / f"{name}.new" for name in _FILES}
    _remove_files(folder, [path.name for path in new.values()])  # left by a save that was killed
    folder.mkdir(parents=True, exist_ok=True)
    try:
        _write_checkpoint(new, checkpoint)
    except UserError:
        _remove_files(folder, [path.name for path in new.values()])  # give a full disk its space back
        raise
    for name in _FILES:
        (folder / name).unlink(missing_ok=True)
    for name in reversed(_FILES):
        if new[name].exists():
            new[name].replace(folder / name)


def _write_checkpoint(paths: dict[str, Path], checkpoint: Checkpoint) -> None:
    groups = {"weights.npz": checkpoint.weights, "moments.npz": checkpoint.moments}
    groups = {name: arrays for name, arrays in groups.items() if arrays}
    for name, arrays in groups.items():
        with write_atomically(paths[name]) as file:
            np.savez(file, allow_pickle=False, **arrays)
    with write_atomically(paths[_TOKENIZER]) as file:
        file.write(checkpoint.tokenizer.serialize())
    record = {
        "format": _CHECKPOINT_FORMAT,
        "config": asdict(checkpoint.config),
        "base": checkpoint.base._asdict() | {"rates": checkpoint.base.rates._asdict()},
        "run": {key: value for key, value in checkpoint.run.items() if key != "loaded"},
        "model": _describe_model(checkpoint),
        "tokenizer": checkpoint.tokenizer.fingerprint,
        "files": {name: _npz_fingerprint(paths[name]) for name in groups},
    }
    with write_atomically(paths[_MARKER]) as file:
        file.write(msgpack.packb(record | {"checksum": _digest(msgpack.packb(record))}))


def save_model(folder: Path | str, config: Config, tokenizer: Tokenizer, params: Params) -> None:
    """Save weights that were trained outside the stages, as a checkpoint that every stage accepts."""
    weights = {name: array.astype(np.float32) for name, array in _host_arrays(params).items()}
    check_weights(config, weights)
    if config.vocab_size != tokenizer.vocab_size:
        raise UserError(f"vocab_size must be the tokenizer's, {tokenizer.vocab_size}; the model pads it by itself")
    base = Base(32 * config.context, Rates().suited_to(config), "keep")
    run = {"stage": "script", "step": 0, "steps": 0, "recipe": {"the stage": "script"}, "code": ""}
    if is_first_host():
        save_checkpoint(folder, Checkpoint(config, tokenizer, base, weights, {}, run))


def _npz_fingerprint(path: Path) -> str:
    """From the archive's table of checksums, against which reading an array checks it."""
    with zipfile.ZipFile(path) as archive:
        return _digest(repr(sorted((entry.filename, entry.CRC) for entry in archive.infolist())).encode())


def _remove_files(folder: Path, names: Iterable[str]) -> None:
    """Remove the folder too, unless it holds others."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _remove_checkpoint(folder: Path) -> None:
    """The marker goes first, so that a half-removed one does not count. `_rewind_folder` may have left metrics."""
    _remove_files(folder, [*_OWN_FILES, "metrics.jsonl"])


def _step_folders(folder: Path) -> list[Path]:
    """Newest first, whole or not."""
    found = [path for path in folder.glob("step_*") if path.name[5:].isdigit() and path.is_dir()]
    return sorted(found, key=lambda path: -int(path.name[5:]))


def _checkpoint_folders(folder: Path) -> list[Path]:
    return [path for path in (folder, *_step_folders(folder)) if (path / _MARKER).exists()]


def _unmarked_folders(folder: Path) -> list[Path]:
    """Whole weights with no marker: a save or a copy was cut short."""
    return [path for path in _step_folders(folder) if (path / "weights.npz").exists() and not (path / _MARKER).exists()]


def _read_marker(path: Path) -> dict[str, Any]:
    record = dict(msgpack.unpackb(path.read_bytes()))
    if "checksum" in record:
        is_sound = record.pop("checksum") == _digest(msgpack.packb(record))
    else:  # damage to the checksum's own name must not pass for format 1
        is_sound = record.keys() <= _FORMAT_1_KEYS
    if not is_sound:
        raise ValueError(f"{_MARKER} fails its checksum")
    return record


def _read_arrays(path: Path, fingerprint: str) -> _Arrays:
    """Each array is read to its end before NumPy parses it, as only then is its CRC checked."""
    try:
        if _npz_fingerprint(path) != fingerprint:
            raise ValueError("it is not the file that was saved here")
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()}
    except MemoryError:
        raise
    except Exception as error:  # zipfile raises many kinds for a damaged header
        raise ValueError(f"{path.name}: {error}") from None


def _read_checkpoint(folder: Path, moments: bool) -> Checkpoint:
    record = _read_marker(folder / _MARKER)
    if record["format"] > _CHECKPOINT_FORMAT:
        raise UserError(f"{folder} has checkpoint format {record['format']}, which needs a newer jaxchat")
    # A field that the checkpoint lacks takes its default. One that this code lacks is left to `_check_model`.
    stored: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in record["config"].items()}
    config = Config(**{field.name: stored[field.name] for field in fields(Config) if field.name in stored})
    try:
        tokenizer = load_tokenizer(folder / _TOKENIZER)
    except UserError as error:
        raise ValueError(error) from None
    if tokenizer.fingerprint != record["tokenizer"]:
        raise ValueError("tokenizer.tiktoken is not the tokenizer that these weights were trained with")
    weights = _read_arrays(folder / "weights.npz", record["files"]["weights.npz"])
    try:
        check_weights(config, weights)
    except ValueError as error:
        trainer = f" ({os.fsdecode(record['model']['path'])})" if record.get("model") else ""
        raise UserError(f"{folder} was trained by other model code{trainer} than {__file__}: {error}") from None
    base = Base(**record["base"] | {"rates": Rates(**record["base"]["rates"])})
    wanted = moments and record["files"].get("moments.npz")
    kept = _read_arrays(folder / "moments.npz", wanted) if wanted else {}
    fingerprint = _digest((record["files"]["weights.npz"] + record["tokenizer"]).encode())
    run = record["run"] | {"loaded": (str(folder), record.get("model"))}  # for `_check_model`
    return Checkpoint(config, tokenizer, base, weights, kept, run, fingerprint)


def load_checkpoint(folder: Path | str, *, moments: bool = False) -> Checkpoint:
    """The checkpoint in `folder`, or the newest sound one of the run in `folder`."""
    candidates = _checkpoint_folders(folder := Path(folder))
    for unmarked in _unmarked_folders(folder):
        log(f"{unmarked} lacks {_MARKER}, as when a save or a copy is cut short, so it is not used")
    for candidate in candidates:
        try:
            checkpoint = _read_checkpoint(candidate, moments)
            step, steps = checkpoint.run["step"], checkpoint.run["steps"]
            if step < steps and not (candidate == folder and step in checkpoint.run.get("snapshots", ())):
                log(f"{candidate} is from an unfinished run: step {step} of {steps}")
            return checkpoint
        except (OSError, ValueError, KeyError, TypeError, AttributeError, ArithmeticError) as error:
            problem = f"{candidate} is damaged: " + (f"it lacks {error}" if isinstance(error, KeyError) else str(error))
            if candidate == candidates[-1]:
                raise UserError(f"{problem}. There is no earlier checkpoint.") from None
            log(f"{problem}. Trying the one before it.")
    problem = "holds no checkpoint" if folder.exists() else "does not exist"
    raise UserError(f"{folder} {problem}; give the folder that a training stage wrote, such as runs/demo/sft")


def read_run(folder: Path) -> dict[str, Any]:
    """The `run` of the newest checkpoint in a folder, without reading its weights; empty if there is none."""
    for candidate in _checkpoint_folders(folder):
        with contextlib.suppress(ValueError, TypeError, KeyError):  # `load_checkpoint` reports the damage
            return _read_marker(candidate / _MARKER)["run"]
    return {}


def load_model(checkpoint: Checkpoint | Path | str, dtype: str | None = None) -> Model:
    """A checkpoint, or the folder of one, on all the devices."""
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = load_checkpoint(checkpoint)
    devices = choose_devices(checkpoint.config.head_dim, dtype)
    _check_model(checkpoint)
    params = _place(checkpoint.weights, _param_shapes(checkpoint.config, devices))
    return make_model(checkpoint.config, checkpoint.tokenizer, devices, params)


# ======================================================================================================================
# 12. Runs
# ======================================================================================================================

_KEPT_CHECKPOINTS = 2


def checkpoint_space(config: Config, snapshots: int = 0) -> int:
    """Bytes for the checkpoints kept and the one being written."""
    return (_KEPT_CHECKPOINTS + 1 + snapshots) * _state_bytes(config)


def note_changed_code(folder: Path, fingerprint: str) -> None:
    if fingerprint != code_fingerprint():
        log(f"note: the code has changed since {folder} was written; --overwrite starts again with the new code")


def check_same_recipe(
    folder: Path, before: dict[str, Any], now: dict[str, Any], paths: dict[str, Any] | None = None
) -> None:
    """Refuse to carry on in `folder` if it was made in another way. `paths` name the files behind fingerprints."""
    changes = []
    for key, was in before.items():
        if now.get(key, was) == was:  # a setting that only one side has came with a change of code, which gets a notice
            continue
        marks = now[key] if isinstance(now[key], list) else str(now[key]).split()
        named = zip((paths or {}).get(key) or (), marks, strict=False)
        new = [str(path) for path, mark in named if mark not in str(was) and mark != path]
        changes.append(
            f"it did not begin with {' and '.join(new)} as it is now"
            if new
            else f"{key} was {was} and is now {now[key]}"
        )
    if changes:
        cure = os.environ.get("JAXCHAT_CURE", "Choose another --out, or add --overwrite.")  # run.sh has its own
        raise UserError(f"{folder} holds another run: {'; '.join(changes)}. {cure}")


def _flags(args: argparse.Namespace) -> dict[str, Any]:
    """As plain values, which are the same once saved and read again."""
    return json.loads(json.dumps({key: value for key, value in vars(args).items() if key[0] != "_"}, default=str))


def _recipe_flags(args: argparse.Namespace, config: Config | None) -> dict[str, Any]:
    """The flags that change what is learned: all but those declared with `recipe=False`."""
    others: set[str] = getattr(args, "_not_recipe", set())
    others = others | _unmarked_in_earlier_scripts(others, config)
    return {f"--{key.replace('_', '-')}": value for key, value in _flags(args).items() if key not in others}


class _Meter:
    """A run's metrics: a line of metrics.jsonl for each step, the speed, and the progress bar."""

    def __init__(self, resumed: dict[str, Any], batch_tokens: int, token_flops: int, peak_flops: float | None) -> None:
        self._stage, self._steps = resumed["stage"], resumed["steps"]
        self._batch_tokens, self._token_flops, self._peak_flops = batch_tokens, token_flops, peak_flops
        self.step, self.seconds = resumed["step"], resumed["seconds"]
        self.line = resumed["line"]  # the newest step's metrics, written once nothing more can be added
        self.tokens = self.line.get("tokens", self.step * batch_tokens)  # computed so far
        self._pending: tuple[dict[str, Array], dict[str, float]] | None = None  # a step that has not been read yet
        self._file: IO[str] | None = None  # only the first host has one
        self.mirror: Callable[[dict[str, Any]], None] | None = None  # sends a line to the trackers

    def open(self, path: Path) -> None:
        # The checkpoint carries its own step's line, so only those before it are kept.
        earlier = path.read_bytes().splitlines(keepends=True)[: max(0, self.step - 1)] if path.exists() else []
        with write_atomically(path) as file:
            file.writelines(earlier)
        self._file = path.open("a", buffering=1)

    def make_safe(self) -> None:
        """A disk needs a sync, and a mounted bucket uploads a file only when it is closed."""
        if self._file:
            os.fsync(self._file.fileno())
            self._file.close()
            self._file = Path(self._file.name).open("a", buffering=1)  # noqa: SIM115

    def close(self) -> None:
        if self._file:
            self._file.close()

    def open_bar(self) -> tqdm:
        look = "{desc} {n}/{total} |{bar}| {remaining} left{postfix}"
        self._bar = progress(total=self._steps, initial=self.step, desc=self._stage, bar_format=look)
        self._clock = self._printed_at = time.monotonic()
        return self._bar

    def restart_clock(self) -> None:
        """Leave what has just been done out of the training time."""
        self._clock = time.monotonic()

    def add(self, measured: dict[str, Array], metrics: dict[str, float]) -> None:
        self.settle()  # the step before: reading this one's loss now would leave the devices idle
        self.step += 1
        self._pending = measured, metrics

    def settle(self) -> None:
        """Wait for the newest step, and make its line."""
        if not self._pending:
            return
        measured = {
            "/".join([name, *map(str, index)]): float(number)  # an array is logged as NAME/0, NAME/1...
            for name, value in jax.device_get(self._pending[0]).items()
            for index, number in np.ndenumerate(value)
        }
        loss, metrics, self._pending = measured["loss"], self._pending[1], None
        if self.step > 1:
            self.write_line()
        if not math.isfinite(loss):
            raise UserError(
                f"the loss is {loss} at step {self.step}; earlier checkpoints are kept. Lower the learning rates."
            )
        now = time.monotonic()
        seconds, self._clock = now - self._clock, now
        self.seconds += seconds
        tokens = int(measured.pop("tokens", self._batch_tokens))  # a step that skips padding counts its own
        self.tokens += tokens
        speed = tokens / seconds
        spent = {"tokens": self.tokens, "flops": float(self.tokens * self._token_flops)}
        self.line = {"step": self.step} | measured | spent | {"tokens_per_s": round(speed, 1)} | metrics | self.line
        status = [f"loss {loss:.4f}", *(f"{name} {value:.3f}" for name, value in metrics.items())]
        status.append(f"{speed:,.0f} tokens/s")
        if self._peak_flops:
            self.line["mfu"] = speed * self._token_flops / self._peak_flops
            status.append(f"MFU {self.line['mfu']:.1%}")
        self._show(", ".join(status), now)

    def _show(self, status: str, now: float) -> None:
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if self._bar.disable and (now - self._printed_at >= 10 or self.step in (1, self._steps)):
            left = tqdm.format_interval((self._steps - self.step) * self.seconds / self.step)
            log(f"step {self.step}/{self._steps}: {status}, {left} left")
            self._printed_at = now

    def write_line(self) -> None:
        if self._file:
            self._file.write(json.dumps(self.line) + "\n")
        if self.mirror:
            self.mirror(self.line)
        self.line = {}


def _remove_older(folder: Path, step: int, keep: int, snapshots: Sequence[int]) -> None:
    """Of the folders up to `step`, keep only the snapshots, and the newest that are checkpoints."""
    reached = [saved for saved in _step_folders(folder) if int(saved.name[5:]) <= step]
    whole = [saved for saved in reached if (saved / _MARKER).exists()]
    for saved in set(reached) - set(whole[:keep]):
        if int(saved.name[5:]) not in snapshots:
            _remove_checkpoint(saved)


def _save_step(folder: Path, checkpoint: Checkpoint) -> None:
    step = checkpoint.run["step"]
    save_checkpoint(folder / f"step_{step:06d}", checkpoint)
    _remove_older(folder, step, _KEPT_CHECKPOINTS, checkpoint.run["snapshots"])


_TRAIN_LONGER = "Train for longer, with --fit-data or a larger --num-iterations."


def _judge_validation(folder: Path, is_tuning: bool) -> str | None:
    """A warning, if a run's validation ended over 2% above its best, or a chat stage's was still falling fast."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    scores = {line["step"]: line["val_bpb"] for line in lines if "val_bpb" in line}
    if len(scores) < 2:
        return None
    *_, earlier, last = scores
    if is_tuning and scores[earlier] - scores[last] > 0.002 * (last - earlier):
        fall = f"from {scores[earlier]:.4f} bits per byte at step {earlier} to {scores[last]:.4f} at step {last}"
        return f"validation was still falling fast, {fall}. {_TRAIN_LONGER}".rstrip(".")
    best = min(scores, key=scores.__getitem__)
    if scores[last] <= 1.02 * scores[best] + 0.005:  # near 0, a share alone is noise
        return None
    snapshot = folder / f"step_{best:06d}"
    other = f"use {snapshot}" if (snapshot / _MARKER).exists() else "keep earlier models with --snapshot-every"
    return (
        f"the model has overfitted: validation was best at step {best}, with {scores[best]:.4f} bits per byte, and "
        f"ended at {scores[last]:.4f}. Add data, train again with --num-iterations {best}, or {other}"
    )


@contextlib.contextmanager
def _deferred_signals(received: list[int]) -> Iterator[None]:
    """Meanwhile SIGTERM and Ctrl-C are only noted in `received`. A second Ctrl-C acts at once."""

    def on_signal(number: int, _: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                handlers.callback(signal.signal, number, signal.signal(number, on_signal))
        yield


def _check_out_folder(folder: Path, parent: Path | None, overwrite: bool) -> None:
    """Refuse a folder in which a run would destroy something that it did not make."""
    sources = [path.resolve().parent for path in _checkpoint_folders(parent)] if parent else []
    if (folder / _MARKER).exists() or (folder.resolve() in sources and _checkpoint_folders(folder)):
        raise UserError(f"--out {folder} holds a checkpoint that this run would replace; choose another folder")
    if is_first_host() and not overwrite and not _checkpoint_folders(folder):
        # A run of ours that died before or in its first save has a lock file and no summary.
        found = [*_step_folders(folder), *folder.glob("metrics.jsonl"), *folder.glob("summary.json")]
        if found and (found[-1].name == "summary.json" or not (folder / ".lock").exists()):
            cure = "choose another --out, or --overwrite"
            if _unmarked_folders(folder):
                cure = f"it lacks {_MARKER}: copy that again, {cure}"
            raise UserError(f"{found[0]} is not from a run that can resume; {cure}")


def _rewind_folder(folder: Path, step: int, needed: int, overwrite: bool) -> None:
    """Check that `needed` bytes are free, and clear away what lies past the step that a run starts from."""
    held = sum(file.stat().st_size for saved in _step_folders(folder) for file in saved.iterdir())
    if (free := shutil.disk_usage(folder).free + held) < needed:
        sizes = f"{needed / 1e9:.2f} GB, but only {free / 1e9:.2f} GB are free"
        raise UserError(f"the checkpoints in {folder} need {sizes}; make room, or choose another --out")
    (folder / "summary.json").unlink(missing_ok=True)
    for saved in _step_folders(folder):
        if overwrite or not (saved / "weights.npz").exists():
            _remove_checkpoint(saved)
        elif int(saved.name[5:]) > step:  # its weights may be whole, and nothing replaces them yet
            fault = "is damaged" if (saved / _MARKER).exists() else f"lacks {_MARKER}"
            log(f"{saved} {fault}, so training starts from step {step}. It is kept until a save replaces it.")
            if (folder / "metrics.jsonl").exists() and not (saved / "metrics.jsonl").exists():
                shutil.copyfile(folder / "metrics.jsonl", saved / "metrics.jsonl")


def _passed_on(parent: Checkpoint | None, config: Config, devices: Devices) -> Checkpoint | None:
    """A parent, without an optimizer state whose own rates, schedule or weights would win over the next stage's."""
    if not (parent and parent.moments):
        return parent
    kinds = str(jax.tree.structure(_state_shapes(config, devices).moments))
    if re.search("Schedule|Hyperparams", kinds) or any(name.startswith(_TRAINED) for name in parent.moments):
        log("note: the optimizer keeps its own rates, schedule or weights, so this stage starts its state afresh")
        return parent._replace(moments={})
    return parent


def _architecture(config: Config) -> dict[str, Any]:
    """For comparing recipes: the fields that have defaults. The others are there as --depth and so on."""
    return {f"the model's {f.name}": getattr(config, f.name) for f in fields(Config) if f.default is not MISSING}


class Run:
    """A training run in its folder: it resumes, logs each step, saves, and stops when told to.

        with Run(args, "sft", parent, data=fingerprint) as run:     # ends the stage if the run has finished before
            state = run.start(...)
            for step in run.steps():
                state, metrics = train_step(state, ...)
                run.record(state, metrics)
            run.note(val_bpb=...)

    Steps are counted from 0 in the loop. In files and messages, step N is the state after N updates.
    The loop may `break`, on every host at once. The run then ends at the last step that it recorded.
    """

    def __init__(
        self,
        args: argparse.Namespace,
        stage: str,
        parent: Checkpoint | None,
        data: str,
        config: Config | None = None,
        *,
        code: Path | None = None,
    ) -> None:
        """A run that makes a base model brings its own `config`. `code` is a user's file, whose edits get a note."""
        self._args, self._stage, self._parent, self._folder = args, stage, parent, Path(args.out)
        self._recipe = {"the stage": stage, "the data": data, "the parent checkpoint": parent and parent.fingerprint}
        self._recipe |= _recipe_flags(args, config)
        self._recipe["--val-data"] = getattr(args, "_val_fingerprint", None)  # from `open_inputs`
        self._architecture = _architecture(config) if config else {}
        is_tracked = getattr(args, "wandb", None) or getattr(args, "tensorboard", None)
        self._trackers = load_tool("trackers", "--wandb or --tensorboard") if is_tracked else None
        self._cleanup = contextlib.ExitStack()
        self._signals: list[int] = []
        self._resumed: Checkpoint | None = None
        self._rules: dict[str, Any] = {}
        self._code = code

    def __enter__(self) -> Run:
        folder = self._folder
        _check_out_folder(folder, self._args.parent, self._args.overwrite)
        with contextlib.ExitStack() as cleanup:
            if is_first_host():
                cleanup.enter_context(lock_folder(folder))
            if _checkpoint_folders(folder) and not self._args.overwrite:
                self._resumed = resumed = load_checkpoint(folder, moments=True)
                before = resumed.run["recipe"] | _architecture(resumed.config)
                paths = {"the data": vars(self._args).get("data"), "--val-data": vars(self._args).get("val_data")}
                paths["the parent checkpoint"] = [self._args.parent]
                check_same_recipe(folder, before, self._recipe | self._architecture, paths)
                note_changed_code(folder, resumed.run["code"])
            if self._code and (now := fingerprint_files([self._code])) != self.rule("code", now, formerly=now):
                log(f"note: {self._code} has changed since this run began; --overwrite starts again")
            if self._resumed and resumed.run["step"] == resumed.run["steps"] and (folder / "summary.json").exists():
                log(f"{self._stage}: {folder} is finished; nothing to do")
                raise _Done(0)
            self._cleanup = cleanup.pop_all()
        return self

    def rule(self, name: str, now: Any, *, formerly: Any) -> Any:
        """The value that `name` had when this run began: `now` for a new run, and `formerly` if none was recorded.

        It lets a run end by its own rules after a release has changed them. Call it before `start`.
        """
        self._rules[name] = self._resumed.run.get("rules", {}).get(name, formerly) if self._resumed else now
        return self._rules[name]

    def length(self, steps: int) -> int:
        """The steps of a run on conversations: `steps`, unless an earlier release began it and counted otherwise."""
        return _earlier_length(self, self._resumed) or steps

    def start(
        self,
        config: Config,
        tokenizer: Tokenizer,
        base: Base,
        devices: Devices,
        layout: Layout,
        steps: int,
        rates: Rates | None = None,
    ) -> State:
        """The state to train from: this run's newest checkpoint, or else the parent's, or else fresh weights."""
        self._config, self._tokenizer, self._base, self._devices = config, tokenizer, base, devices
        fresh: dict[str, Any] = {"stage": self._stage, "step": 0, "steps": steps, "line": {}, "seconds": 0.0}
        resumed: dict[str, Any] = {"id": os.urandom(8).hex()} | (self._resumed.run if self._resumed else fresh)
        self._id = resumed["id"]  # by which a tracker knows the run again
        if resumed["step"] < resumed["steps"]:  # one that has ended may have done so early
            check_same_recipe(self._folder, {"the step count": resumed["steps"]}, {"the step count": steps})
        self._steps = steps = resumed["steps"]
        # Snapshots are recorded, so that they stay even if the run resumes without the flag.
        every = getattr(self._args, "snapshot_every", None) or steps + 1
        planned = [step for step in range(every, steps, every) if step > resumed["step"]]
        self._snapshots = [step for step in resumed.get("snapshots", ()) if step <= resumed["step"]] + planned
        self._meter = _Meter(resumed, math.prod(layout.shape), flops_per_token(config), devices.peak_flops)
        log(f"{self._stage}: {steps:,} steps of {layout.rows} x {layout.length} tokens on {devices}")
        self._makes_base = bool(self._architecture) or _is_earliest_pretrain_py(self._stage, self._resumed)
        if self.step:
            log(f"resuming from step {self.step}")
        self._state = make_state(
            config, devices, self._resumed or _passed_on(self._parent, config, devices), self._args.seed, rates
        )
        self._resumed = self._parent = None
        on_any_host(False)  # every host has read the folder before the first one changes it
        if is_first_host():
            space = checkpoint_space(config, len(self._snapshots))
            _rewind_folder(self._folder, self.step, space, self._args.overwrite)
            self._meter.open(self._folder / "metrics.jsonl")
            self._cleanup.callback(self._meter.close)
            if self._trackers:
                self._meter.mirror = self._cleanup.enter_context(
                    self._trackers.mirror(_flags(self._args), resumed, log)
                )
        # Another thread writes checkpoints. Each holds the probe, which is made now so that it delays no save.
        self._saver = self._cleanup.enter_context(ThreadPoolExecutor(1))
        self._saving: Future[Any] = self._saver.submit(lambda: is_first_host() and _probe(config))
        return self._state

    @property
    def step(self) -> int:
        return self._meter.step

    def steps(self) -> Iterator[int]:
        """The steps left to take. Meanwhile SIGTERM and Ctrl-C wait for the step's end."""
        with _deferred_signals(self._signals), self._meter.open_bar():
            self._saved_at = time.monotonic()
            yield from range(self.step, self._steps)
        if on_any_host(bool(self._signals))[0]:  # one came during the last save
            self._stop()

    def record(self, state: State, loss: Array | dict[str, Array], **metrics: float) -> None:
        """Log the step just taken, save if it is time, and stop if told to. `loss` is what the train step gave."""
        self._meter.add(loss if isinstance(loss, dict) else {"loss": loss}, metrics)
        self._state = state
        if self._saving.done():
            self._saving.result()  # raises its error, if it had one
        overdue = time.monotonic() - self._saved_at >= 60 * self._args.save_minutes
        stop, overdue = on_any_host(bool(self._signals), overdue)
        every = self._args.save_every
        is_due = self.step in self._snapshots or (every > 0 and self.step % every == 0)
        if stop or overdue or is_due or self.step == self._steps:
            self._save(state, wait=stop or self.step == self._steps)
        if stop:
            self._stop()

    def due(self, every: int) -> bool:
        """Whether something done every `every` steps is due now. Follow it with `note`, so that it is not timed."""
        if every <= 0 or not self.step or self.step % every:
            return False
        self._meter.settle()
        return True

    def note(self, **metrics: Any) -> None:
        """Add the results of an evaluation to the newest step's line."""
        self._meter.settle()
        self._meter.line |= metrics
        for name, value in metrics.items():
            shown = "\n  ".join(["", *map(repr, value)]) if isinstance(value, list) else f" {value:.4f}"
            log(f"step {self.step}: {name}{shown}")
        self._meter.restart_clock()

    def model(self, state: State, *, on_policy: bool = False) -> Model:
        """The model to evaluate. With `on_policy` it has the weights being trained, whatever `_model_weights` says."""
        self._meter.settle()
        devices = self._devices
        if devices.memory:  # generation has only what the state leaves free
            devices = replace(devices, memory=max(1, devices.memory - _state_bytes(self._config) // devices.count))
        return make_model(self._config, self._tokenizer, devices, state.params if on_policy else _model_weights(state))

    def _stop(self) -> NoReturn:
        self._meter.write_line()
        log(f"stopped at step {self.step} and saved; run the same command again to carry on")
        raise SystemExit(128 + (self._signals or [signal.SIGTERM])[0])

    def _save(self, state: State, wait: bool) -> None:
        meter = self._meter
        meter.settle()
        self._saving.result()
        # Nothing resumes from the last step, and only a base model's optimizer state passes on to another stage.
        weights = _model_weights(state)
        optimizer_state = _host_arrays(state.moments) if self.step < self._steps or self._makes_base else {}
        if optimizer_state and weights is not state.params:
            optimizer_state |= {_TRAINED + name: array for name, array in _host_arrays(state.params).items()}
        weights = _host_arrays(weights)
        run = {"stage": self._stage, "step": self.step, "steps": self._steps, "recipe": self._recipe, "id": self._id}
        run |= {"snapshots": self._snapshots}
        run |= {"rules": self._rules, "code": code_fingerprint(), "line": dict(meter.line), "seconds": meter.seconds}
        if is_first_host():
            meter.make_safe()
            checkpoint = Checkpoint(self._config, self._tokenizer, self._base, weights, optimizer_state, run)
            self._saving = self._saver.submit(_save_step, self._folder, checkpoint)
        if wait:
            self._saving.result()
        meter.restart_clock()
        self._saved_at = time.monotonic()

    def __exit__(self, error: object, *_: object) -> None:
        with self._cleanup:
            if error is None and self.step < self._steps:
                self._end_early()
            if error is None and is_first_host():
                self._finish()

    def _end_early(self) -> None:
        if not self.step or self._state.params["lm_head"].is_deleted():  # the train step consumes its state
            raise UserError("the loop ended on a step that it had not recorded; `break` after `run.record`")
        log(f"{self._stage}: ended early, at step {self.step:,} of {self._steps:,}")
        self._steps = self.step
        self._save(self._state, wait=True)

    def _finish(self) -> None:
        summary = {"stage": self._stage, "steps": self._steps, "tokens": self._meter.tokens}
        summary |= {"seconds": self._meter.seconds, "devices": str(self._devices)}
        summary |= {"config": asdict(self._config), "params": count_params(self._config)}
        summary |= {"flags": _flags(self._args), "seed": self._args.seed, "source": code_fingerprint()}
        summary |= {"jax": jax.__version__, "last": self._meter.line}
        self._meter.write_line()
        _remove_older(self._folder, self._steps, 1, self._snapshots)
        if warning := _judge_validation(self._folder, is_tuning=not self._makes_base):
            log(f"warning: {warning}")
            summary["warning"] = warning
        write_json(self._folder / "summary.json", summary)
        log(f"{self._stage}: finished; the model is in {self._folder}")


# ======================================================================================================================
# 13. Files
# ======================================================================================================================

_TEXT, _PLAIN_RECORDS = (".txt", ".md"), (".jsonl", ".ndjson", ".parquet")
_FORMATS = (*_TEXT, *_PLAIN_RECORDS, ".json", ".csv", ".tsv", ".arrow")
_MAX_RECORD = 1 << 27  # characters in a line
_MAX_NESTING = 64
_TEXT_PIECE = 1 << 20  # a longer text file is read as several documents, so that memory stays bounded
_NOT_UNICODE = re.compile("[\0\ud800-\udfff]")


class Source(NamedTuple):
    """A SRC of the command line: NAME[:SPLIT][:N][:xR] takes the first N records, R times over."""

    name: str
    split: str | None = None
    limit: int | None = None
    repeat: int = 1


def parse_source(text: str) -> Source:
    splits = "train|test|validation|dev|auxiliary_train|heldout"
    match = re.fullmatch(rf"(.+?)(?::({splits}))?(?::([1-9]\d*))?(?::x([1-9]\d*))?", text, re.DOTALL)
    if not match or Path(text).exists():
        return Source(text)
    return Source(match[1], match[2], int(match[3]) if match[3] else None, int(match[4] or 1))


def _format(path: Path) -> str:
    return Path(re.sub(r"\.(gz|zst)$", "", path.name.lower())).suffix


@functools.cache
def _notice_once(message: str) -> None:
    log(message)


def _walk(folder: Path, seen: set[str]) -> Iterator[Path]:
    """The files under a folder, in order. Links are followed, but never into a folder met before."""
    seen.add(os.path.realpath(folder))
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and os.path.realpath(path) not in seen:
            yield from _walk(path, seen) if path.is_dir() else [path]


def list_files(source: Source, known: Iterable[str], column: str = "", extensions: Sequence[str] = ()) -> list[Path]:
    """The file that `source` names, or the data files under that folder. `known` is for the error message.

    `column` says that documents are wanted, from that field. `extensions` choose a folder's files by their names.
    """
    path = Path(source.name).expanduser()
    if not source.name or not path.exists():
        raise UserError(f"{source.name!r} is not a file, a folder or one of these names: {', '.join(known)}")
    files = list(_walk(path, set())) if path.is_dir() else [path]
    split = None if source.split == "heldout" and not column else source.split
    kinds = set(map(_format, files))
    is_plain = files and (kinds.issubset(_TEXT) or kinds.issubset(_PLAIN_RECORDS))
    if split or extensions or not is_plain:
        with _converting(f"choosing what to read of {path}") as convert:
            formats = {file: _format(file) for file in files if _format(file) in _FORMATS}
            files = convert.choose_files(path, files, formats, split, column, extensions, _notice_once)
    return sorted({os.path.realpath(file): file for file in reversed(files)}.values())  # each once, by its first name


def fingerprint_files(files: Iterable[Path]) -> str:
    """Changes with the files' contents, and not with their names or dates."""

    def digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    return _digest(b"".join(parallel_map(digest, files)))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    if path.suffix.lower() == ".zst":
        opener = load_tool("convert", f"reading {path}").open_zst
    try:
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, ValueError, pa.ArrowException) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def read_records(
    path: Path,
    text_key: str = "text",
    *,
    columns: Container[str] | None = None,
    rows: np.ndarray | None = None,
    keep_case: bool = False,
    others_as: str = ".jsonl",
    keep_bad: bool = False,
) -> Iterator[tuple[str, Any]]:
    """Each record of a file, with its place for error messages. Plain text gets `text_key`.

    Keys come in lower case, unless `keep_case`. Of a Parquet file, only `rows` are read, and only `columns`: the others
    hold `...`. A file of no known format is read as `others_as`. With `keep_bad`, a broken line gives its error in
    place of a record.
    """
    kind = _format(path) if _format(path) in _FORMATS else others_as
    with _reading(path) as file:
        if kind == ".parquet":
            records: Iterable[tuple[int, Any]] = _parquet_records(file, columns, rows)
        elif kind in _TEXT:
            records = ((line, {text_key: text}) for line, text in _text_pieces(_as_text_file(file), path))
        elif kind in _PLAIN_RECORDS:
            records = _jsonl_records(_as_text_file(file), path)
        else:
            records = _converted_records(file, path, columns)
        for number, record in records:
            where = f"{path}, {'row' if kind in ('.parquet', '.arrow') else 'line'} {number}"
            try:
                if isinstance(record, Exception):
                    raise UserError(record)
                record = _tidy(record, where, keep_case=keep_case)
            except UserError as error:
                if not keep_bad:
                    raise
                record = error
            yield where, record


def _parquet_records(file: Any, columns: Container[str] | None, rows: np.ndarray | None) -> Iterator[tuple[int, Any]]:
    table = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
    names, end = table.schema_arrow.names, 0
    used = [name for name in names if columns is None or name.strip().lower() in columns]
    for batch in table.iter_batches(1024, columns=used):
        numbers = np.arange(end, end := end + len(batch))
        if rows is not None:
            batch, numbers = batch.filter(wanted := np.isin(numbers, rows)), numbers[wanted]
        for number, row in zip(numbers.tolist(), batch.to_pylist(), strict=True):
            yield number + 1, dict.fromkeys(names, ...) | row


def _as_text_file(file: Any) -> IO[str]:
    """Text in UTF-8, -16 or -32, with any line ending. Bad bytes survive until `_check_text` can name their line."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    return io.TextIOWrapper(file, encoding, errors="surrogateescape")


def _check_text(text: str, path: Path, first_line: int) -> str:
    if bad := _NOT_UNICODE.search(text):
        line = first_line + text.count("\n", 0, bad.start())
        raise UserError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8")
    return text


def _lines(text: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(_MAX_RECORD + 1), ""), 1):
        if len(line) > _MAX_RECORD:
            raise UserError(f"{path}, line {number}: longer than the limit of {_MAX_RECORD:,} characters")
        yield _check_text(line, path, number)


def _text_pieces(text: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    line = 1
    while piece := text.read(_TEXT_PIECE) + text.readline(_TEXT_PIECE):
        yield line, _check_text(piece, path, line).strip("\n")
        line += piece.count("\n")


class _Decimal(float):
    """A number that remembers how it was written, so that 3.50 is not trained as 3.5."""

    def __init__(self, written: Any) -> None:
        self.written = written if "e" not in str(written).lower() else repr(self)


def _parse_json(text: str, at: int, path: Path, line: int) -> tuple[Any, int]:
    """The value that starts at index `at`, which is on line `line`, and the index past it."""
    try:
        return json.JSONDecoder(parse_float=_Decimal).raw_decode(text, at)
    except json.JSONDecodeError as error:
        line += text.count("\n", at, min(error.pos, len(text) - 1))
        raise UserError(f"{path}, line {line}: not valid JSON ({error.msg}, column {error.colno})") from None
    except RecursionError:
        raise UserError(f"{path}, line {line}: nested deeper than the limit of {_MAX_NESTING} levels") from None
    except ValueError as error:
        raise UserError(f"{path}, line {line}: {error}") from None


def _jsonl_records(text: IO[str], path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_lines(text, path), 1):
        if not line.strip():
            continue
        line = line.strip().removeprefix("\ufeff")  # files that were joined keep a byte-order mark each
        where = f"{path}, line {number}"
        if line in ("[", "{", "[{"):
            raise UserError(f"{where}: a value spans several lines, which JSONL forbids; name the file .json")
        try:
            record, end = _parse_json(line, 0, path, number)
            if end < len(line):
                raise UserError(f"{where}: text follows the JSON value; JSONL has one value on each line")
        except UserError as error:
            record = error
        yield number, record


@contextlib.contextmanager
def _converting(purpose: str) -> Iterator[Any]:
    convert = load_tool("convert", purpose)
    try:
        yield convert
    except convert.BadFile as error:
        raise UserError(error) from None


def _converted_records(file: Any, path: Path, columns: Container[str] | None) -> Iterator[tuple[int, Any]]:
    with _converting(f"reading {path}") as convert:
        if _format(path) == ".arrow":
            yield from convert.arrow_records(file, columns)
        elif _format(path) == ".json":
            yield from convert.json_records(_as_text_file(file), path, columns, _check_text, _parse_json, _notice_once)
        else:
            yield from convert.csv_records(_as_text_file(file), path, _lines, _notice_once)


def _tidy(value: Any, where: str, depth: int = 0, *, keep_case: bool = False) -> Any:
    if depth > _MAX_NESTING:
        raise UserError(f"{where}: nested deeper than the limit of {_MAX_NESTING} levels")
    if isinstance(value, dict):
        tidied = {
            key if keep_case else key.strip().lower(): _tidy(item, where, depth + 1, keep_case=keep_case)
            for key, item in value.items()
        }
        if len(tidied) < len(value) and (depth == 0 or tidied.keys() & {"role", "content", "from", "value"}):
            raise UserError(f"{where}: two keys differ only in letter case")
        return tidied
    if isinstance(value, list):
        return [_tidy(item, where, depth + 1, keep_case=keep_case) for item in value]
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise UserError(f"{where}: a \\u escape holds half of a character") from None
    return None if isinstance(value, float) and math.isnan(value) else value  # which is how pandas writes a gap


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """A file that gets its name only when all of it is on disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with write_atomically(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def lock_folder(folder: Path, *, wait: bool = False) -> IO[str]:
    """Keep other writers out until the result is closed. The system lifts the lock when a process dies."""
    if folder.is_file():
        raise UserError(f"{folder} is a file, where a folder is needed")
    folder.mkdir(parents=True, exist_ok=True)
    lock = (folder / ".lock").open("w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        lock.close()
        raise UserError(f"another run is writing to {folder}; wait for it, or choose another --out") from None
    except OSError as error:
        log(f"{folder} cannot be locked ({error.strerror}): make sure that only one run writes to it")
    return lock


def data_dir() -> Path:
    return Path(os.environ.get("JAXCHAT_DATA") or "~/.cache/jaxchat").expanduser()


def hub_url(path: str) -> str:
    return f"{os.environ.get('HF_ENDPOINT', 'https://huggingface.co').rstrip('/')}/{path}"


_RETRY_SECONDS = (1, 2, 4, 8, 16, 32)


def download(urls: dict[Path, str], check: Callable[[Path], object]) -> None:
    """Fetch the files that are missing, eight at a time. One gets its name only if `check` raises nothing."""
    if all(path.exists() for path in urls):
        return
    with lock_folder(next(iter(urls)).parent, wait=True):  # hosts may share the folder
        missing = [path for path in urls if not path.exists()]
        log(f"downloading {len(missing)} file(s) to {next(iter(urls)).parent}")
        give_up = threading.Event()
        with progress(unit="B", unit_scale=True) as bar, ThreadPoolExecutor(8) as pool:
            try:
                list(pool.map(lambda path: _download_file(urls[path], path, check, bar, give_up), missing))
            finally:
                give_up.set()


def _download_file(url: str, path: Path, check: Callable[[Path], object], bar: tqdm, give_up: threading.Event) -> None:
    partial = path.with_name(path.name + ".partial")
    for pause in (*_RETRY_SECONDS, None):
        if give_up.is_set():
            return
        wait = pause or 0.0
        offset = partial.stat().st_size if partial.exists() else 0
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
        # requests drops this header when a redirect leaves the host.
        if (token := os.environ.get("HF_TOKEN")) and urlsplit(url)[:2] == urlsplit(hub_url(""))[:2]:
            headers["Authorization"] = f"Bearer {token}"
        try:
            with requests.get(url, headers=headers, stream=True, timeout=60) as response:
                status = response.status_code
                if 400 <= status < 500 and status not in (408, 416, 429):
                    hint = "; set HF_TOKEN if it needs a login" if status in (401, 403) else ""
                    raise UserError(f"cannot download {path.name}: HTTP {status} from {url}{hint}")
                wait = max(wait, _asked_wait(response.headers))
                if status != 416:  # which means that all of it is here already
                    response.raise_for_status()
                    with partial.open("ab" if status == 206 else "wb") as file:
                        for block in response.iter_content(1 << 16):
                            if give_up.is_set():
                                return
                            bar.update(file.write(block))
        except requests.RequestException as error:
            problem = str(error)
        else:
            try:
                check(partial)
            except (ValueError, OSError, zipfile.BadZipFile, zlib.error) as error:
                problem = f"the server sent something else ({error})"
                partial.unlink()
            else:
                partial.replace(path)
                return
        if pause is not None:
            log(f"{path.name}: {problem[:200]}; trying again in {wait:.0f} s")
            give_up.wait(wait)
    raise UserError(f"cannot download {path.name} from {url}: {problem[:300]}. Run the command again to resume.")


def _asked_wait(headers: Any) -> float:
    """The seconds that Retry-After asks for, or the Hub's RateLimit once no request is left."""
    if spent := re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", "")):
        return min(900, int(spent[1]))
    with contextlib.suppress(urllib3.exceptions.InvalidHeader):
        return min(900, urllib3.Retry().parse_retry_after(headers.get("Retry-After", "0")))
    return 0


def check_parquet(path: Path) -> None:
    for _ in pq.ParquetFile(path).iter_batches():  # a sound footer says nothing of the pages before it
        pass


# ======================================================================================================================
# 14. Tasks
# ======================================================================================================================


class Conversation(NamedTuple):
    """Messages that end with the assistant's. As a problem, that last one is what the model must come up with."""

    messages: list[Message]
    answer: str = ""  # what `is_correct` compares a reply with; `_OR` parts several
    letters: tuple[str, ...] = ()  # the options, in multiple choice


class Record(Conversation):
    """A conversation that keeps the record that it came from, for a user's reward."""

    row: dict[str, Any]
    where: str


# ---- Grading

_OR = "\x1e"  # ASCII's record separator, between answers of which any is right
# What comes before a stated answer. A heading in Markdown is no mark, nor is "Answer:" before a whole solution.
_STATING = re.compile(
    r"""(?imx) \banswer\ is\b | \bfinal\ answer\**: | \banswer\**:(?= .{1,20}$ | \s*.{1,20}\Z )
    | \#{4}(?= \ *[-$\d.,]+\ *$ | .{1,200}\Z )"""
)
_CLAUSE_END = re.compile(r"\. |,? (?:because|since)\b|, not |(?<=^\(\w\)) (?!or|and)")  # the last, as in "(B) rook"
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# Two measures that differ make an answer wrong. Any other word after a number only says what is counted.
_MEASURES = (
    "mm|millimet(?:er|re)s? cm|centimet(?:er|re)s? km|kilomet(?:er|re)s? m|met(?:er|re)s? inch(?:es)? ft|feet|foot "
    "yards? miles? mg|milligrams? kg|kilograms? g|grams? lbs?|pounds? ml|millilit(?:er|re)s? l|lit(?:er|re)s? "
    "s|secs?|seconds? mins?|minutes? h|hrs?|hours? days? weeks? months? years? cents? dollars? euros? yen am pm "
    "oz|ounces? tons? gallons? quarts? pints? cups?"
).split()
_CURRENCIES = {"$": "dollars", "€": "euros", "£": "pounds", "¥": "yen"}
_QUANTITY = re.compile(
    rf"""(?P<sign>(?<![a-z\d)}}])[-+])? (?P<currency>[$€£¥])? (?P<late_sign>(?<=[$€£¥])-)?
    (?: (?:(?P<whole>\d+)\ )? (?P<over>\d+) \ ?/\ ? (?P<under>\d+) (?!\.?\d)
      | (?P<digits> \d+(?:,\d{{3}}(?!\d))*(?:\.\d+)? | (?<![\w.])\.\d+ )
        (?: (?:e|\ ?[x×*]\ ?10\^) (?P<tens>[-+]?\d{{1,3}}) | \^ (?P<power>-?\d{{1,3}}) )? )
    (?:\ (?P<scale>{"|".join(_SCALES)})\b)?
    (?: (?P<percent>\ ?%|\ percent\b) | \ ?(?P<measure>(?:{"|".join(_MEASURES)})\b)(?P<squared>\^[23])? | °[CF]? )?
    (?P<per>/(?:{"|".join(_MEASURES)})\b)?""",
    re.VERBOSE | re.IGNORECASE,
)
# What stands before or after a number that is only a piece of an expression, or one guess of several.
_JOINED_BEFORE = re.compile(
    r"""(?: (?: [\d)}π] | (?<!')\b[a-z] ) \ ?(?:[-+*/^×÷]|\*\*) \ ?[$(]?  # arithmetic
      | (?: [<≤≥≠±] | [<>!]= | \+/- | [^-=>\s]\ ?> ) \ ?[$(]?  # a bound, but no arrow or quotation
      | (?: \\[a-z]+ | sqrt | \b(?:sin|cos|tan|ln) ) \ ?\(? | \b(?:[a-z]|log|exp)\( | (?<!\S)\|  # a function
      | [a-z\d_^{√/] | \d[,:.] | \d\ x\  | \(-?\d+,\ ?
      | (?: \d,?\ or | \bnot | \d,\ \d+, ) \ \$? )$""",
    re.VERBOSE | re.IGNORECASE,
)
_JOINED_AFTER = re.compile(
    r"(?i)[a-z_^{}²³½¼¾]|[,.:]\d|![$/×]| ?(?:π|√|\\[a-z])| ?(?:[-+*/×÷<>≤≥≠]|[<>!]=) ?(?:[\d(\\]|[a-z]\b)"
    r"|(?: [a-z]+)?(?:, \$?\d+){0,9},? or [-$]?\d|(?:, \$?\d+){2}"
)
_VARIABLE = re.compile(r"(?:^|[a-z]{2} |[,.:;$(\n] ?)([a-z]) ?= ?$")  # a lone letter, and not the end of a formula
# Rewrites of LaTeX, Markdown and HTML, in order, that leave a number as `_QUANTITY` reads it.
_TO_PLAIN = (
    (r"\\(?:text|math|mbox)[a-z]*\{([^{}]*)\}", r"\1"),
    (r"(?<=\d)(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac *(?:\{(-?\d+)\}|(\d)) *(?:\{(\d+)\}|(\d))", r"\1\2/\3\4"),
    (r"\^\{?\\circ\}?", "°"),
    (r"\^\{(-?\d+)\}", r"^\1"),
    (r"\\times|\\cdot", "×"),
    (r"\\([$% ])|\{(,)\}|\\[!,()\[\]]|\*\*([^*]+)\*\*|\bUS(?=\$)", r"\1\2\3"),
    (r"\u2212|\u2013|\b[Nn]egative (?=\d)", "-"),
    (r"(?<=\d)(?<!\d{4})[ \xa0\u2009\u202f](?=\d{3}(?![\d/]))", ","),
    (r"</?[a-z]+\d?>", " "),
    (r"  +", " "),
)


def _plain(text: str) -> str:
    for pattern, replacement in _TO_PLAIN:
        text = re.sub(pattern, replacement, text)
    return text


def _boxed(text: str) -> str | None:
    """What the last \\boxed{} holds."""
    _, found, rest = text.rpartition("\\boxed{")
    depths = itertools.accumulate((char == "{") - (char == "}") for char in rest)
    return next((rest[:at] for at, depth in enumerate(depths) if found and depth < 0), None)


def _conclusion(text: str) -> str:
    """What follows a text's thinking, or only what it tags as its answer."""
    text = text.rpartition("</think>")[2].partition("<think>")[0]
    return text.rpartition("<answer>")[2].partition("</answer>")[0].strip()


def _stated(text: str) -> str:
    """All that follows the last "the answer is" or ####; nothing if there is none."""
    *before, last = _STATING.split(text)
    return re.sub(r"^(?:[:\s]|\*\*)+", "", last) if before else ""


def _first_clause(text: str) -> str:
    return _CLAUSE_END.split(text.partition("\n")[0], maxsplit=1)[0]


def _alone(text: str) -> re.Match[str] | None:
    """The number that is all of a text, but for its unit and its variable."""
    text = re.sub(r"^\$(.+)\$$", r"\1", _plain(text).strip().rstrip(".")).strip()
    found = _QUANTITY.match(text, variable.end() if (variable := re.match(r"[a-z] ?= ?", text)) else 0)
    return found if found and re.fullmatch(r"(?: \(?(?!pi\b)[a-z]{2,}\)?){0,3}", text[found.end() :]) else None


def _is_whole(found: re.Match[str]) -> bool:
    """Whether a number stands by itself."""
    before = found.string[max(0, found.start() - 12) : found.start()]
    is_joined = _JOINED_BEFORE.search(before) or _JOINED_AFTER.match(found.string, found.end())
    return not (is_joined or (found["sign"] and re.search(r"\d $", before)))


def _value(found: re.Match[str]) -> Fraction:
    if found["digits"]:
        value = Fraction(found["digits"].replace(",", "")) ** int(found["power"] or 1)
    else:
        value = int(found["whole"] or 0) + Fraction(int(found["over"]), int(found["under"]))
    value *= Fraction(10) ** int(found["tens"] or 0) * _SCALES.get(str(found["scale"]).lower(), 1)
    return -value if "-" in (found["sign"], found["late_sign"]) else value


def _same_quantity(one: re.Match[str], other: re.Match[str]) -> bool:
    def unit(found: re.Match[str]) -> tuple[str, ...] | None:
        is_latex = found.string.startswith("$", found.end())  # as in $5$
        name = found["measure"] or ("" if is_latex else _CURRENCIES.get(found["currency"], ""))
        kind = next((kind for kind in _MEASURES if re.fullmatch(kind, name, re.IGNORECASE)), None)
        return (kind, found["squared"], found["per"]) if kind else None

    if len({unit(one), unit(other)} - {None}) > 1:
        return False
    if len(one[0] + other[0]) > 200:  # a power of so long a number would take minutes
        return one[0] == other[0]
    try:  # 50% is both 50 and 0.5
        values = [_value(found) for found in (one, other)]
    except (ZeroDivisionError, ValueError):
        return False
    shares = [value / 100 if found["percent"] else value for value, found in zip(values, (one, other), strict=True)]
    return values[0] == values[1] or shares[0] == shares[1]


def _reference(answer: str) -> tuple[str, Any]:
    """The rule that an answer's form picks, and what that rule compares with."""
    text = _conclusion(answer)
    boxed, stated = _boxed(text), _stated(text)
    final = boxed or (stated if stated and "\n" not in stated else text)
    if number := _alone(final) or (None if boxed else _alone(_first_clause(stated))):
        return "marked" if "####" in answer else "number", number
    is_formula = re.search(r"[\\^]|\d[a-z]\b|[\d)] ?[-+*/=] ?[a-z(]|\b[a-z] ?[-+*/=] ?\w\b|^[(\[].*\d", final)
    is_prose = not boxed and re.search(r"(?<![\\a-z])[a-z]{2,} [a-z]{2,}", final)
    return ("symbolic" if is_formula and not is_prose and importlib.util.find_spec("math_verify") else "words"), final


def grading_rule(answer: str) -> str:
    """How `is_correct` takes this answer: "number", "marked" (a number after ####), "symbolic" or "words"."""
    return _reference(answer.partition(_OR)[0])[0]


def _words(text: str) -> list[str]:
    """Without case, a final stop, or the marks around it."""
    text = re.sub(*_TO_PLAIN[0], text).casefold().rstrip(".!。 \n").removeprefix("**").removesuffix("**").rstrip(".")
    return (re.sub(r"""^(["'$])(.+)\1$|^\((\w)\)$""", r"\2\3", text.strip()) or text).split()


def _given_number(text: str) -> re.Match[str] | None:
    """The number that a conclusion boxes or states, or else its last. Of a stated sum, that is its result."""
    if boxed := _boxed(text):
        return _alone(boxed)
    clause = _plain(_first_clause(_stated(text)))
    numbers = [*_QUANTITY.finditer(clause)]
    if numbers and not re.search(r"=|\bis\b", clause):
        found = numbers[0]
    elif numbers := numbers or [*_QUANTITY.finditer(_plain(text))]:
        found = numbers[-1]
    return found if numbers and _is_whole(found) else None


def is_correct(reply: str, answer: str) -> bool:
    """Find the answer that a reply gives, and compare it by value, or else as a formula or as words."""
    if _OR in answer:
        return any(is_correct(reply, one) for one in answer.split(_OR))
    (rule, expected), text = _reference(answer), _conclusion(reply)
    if rule in ("marked", "number"):
        if not (found := _given_number(text)) or not _same_quantity(found, expected):
            return False
        named, meant = (_VARIABLE.search(x.string[: x.start()].lower()) for x in (found, expected))
        return not (named and meant) or named[1] == meant[1]  # y = 3 is not x = 3
    boxed, stated = _boxed(text), _stated(text)
    given = [boxed] if boxed else [stated.partition("\n")[0], _first_clause(stated), text] if stated else [text]
    if text and (text == answer.strip() or _words(expected) in filter(None, map(_words, given))):
        return True
    if rule != "symbolic" or len(formula := given[0]) > 1000:
        return False
    import math_verify

    if boxed or "$" not in formula:  # it finds formulas only in LaTeX
        formula = f"${formula.rstrip('. ').strip('$').rpartition(' is ')[2]}$"
    return math_verify.verify(math_verify.parse(f"\\boxed{{{expected.strip('$')}}}"), math_verify.parse(formula))


# ---- Building conversations


def _with_calls(reply: str, is_call: Callable[[str, str], bool] = lambda *_: True) -> list[dict[str, Any]]:
    """A reply's parts, in which <<expression=result>> is a calculator call, as in GSM8K."""
    parts, done = [], 0
    for found in re.finditer(r"<<([^<>]+)>>", reply):
        expression, _, result = found[1].rpartition("=") if "=" in found[1] else (found[1], "", "")
        if is_call(expression, result):
            parts += [("text", reply[done : found.start()]), ("python", expression), ("python_output", result)]
            done = found.end()
    return [{"type": kind, "text": text} for kind, text in [*parts, ("text", reply[done:])] if text or kind != "text"]


def _exchange(question: str, reply: str, answer: str | None = None) -> Conversation:
    parts = _with_calls(reply)
    messages: list[Message] = [{"role": "user", "content": question}, {"role": "assistant", "content": parts}]
    return Conversation(messages, reply if answer is None else answer)


def _multiple_choice(question: str, choices: Sequence[str], letters: Sequence[str], answer: str) -> Conversation:
    # With the letter after "=" and no space, it is the same token as the reply.
    options = "".join(f"- {choice}={letter}\n" for choice, letter in zip(choices, letters, strict=True))
    text = f"Multiple Choice question: {question}\n{options}\nRespond only with the letter of the correct answer."
    return _exchange(text, answer)._replace(letters=tuple(letters))


# ---- Users' files. The plain shapes are read here, and tools/convert.py rewrites any other as one of them.

# From --fields: the columns for "system", "prompt", "answer" and "ignore". An empty list for "answer" means that only
# the prompts are wanted, each as a `Record`. The key "skip-bad" means that bad records are left out.
Fields = dict[str, list[str]]
_NO_ANSWER = "(none)"  # stands in for the reply to such a prompt


def _as_text(value: Any, name: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal) or not str(value).strip():
        raise ValueError(f"{name} must be some text, not {value!r:.40}")
    return format(Decimal(str(getattr(value, "written", value))), "f") if isinstance(value, float) else str(value)


def _is_sum(expression: str, result: str) -> bool:
    """Whether the calculator gives this result, to as many decimals as it shows."""
    found, given = calculate(expression), calculate(result)
    if found is None or given is None:
        return False
    decimals = re.search(r"\.(\d+)\s*$", result)
    return math.isclose(float(found), float(given), abs_tol=0.5 * 0.1 ** len(decimals[1]) if decimals else 0)


def _said(content: Any) -> str:
    return "".join(part["text"] for part in _parts(content) if part["type"] == "text" and part.get("train", True))


def _is_plain(record: Any) -> bool:
    """Whether `_read_plain` knows all that a record holds, and so would drop nothing."""
    match record:
        case {"question": str(), "answer": str() | int() | float(), **others}:
            return not others and not any(hasattr(text, "may_be_list") for text in record.values())
        case {"messages": list(turns), "answer": str(answer), "letters": list(letters), **others} if answer in letters:
            pass
        case {"messages": list(turns), "answer": str(answer), **others} if answer.strip():
            pass
        case {"messages": list(turns), **others}:
            pass
        case _:
            return False
    is_plain = not others and all(map(_is_plain_turn, turns))
    return is_plain and bool(re.fullmatch("s?(a(?=u))?(ua)*u?", "".join(turn["role"][0] for turn in turns)))


def _is_plain_turn(turn: Any) -> bool:
    match turn:
        case {"role": "system" | "user" | "assistant", "content": str(), **others}:
            return not others
        case {"role": "assistant", "content": list(parts), **others}:
            return not others and all(map(_is_plain_part, parts))
    return False


def _is_plain_part(part: Any) -> bool:
    match part:
        case {"type": "text" | "python" | "python_output", "text": str(), **others}:
            return others in ({}, {"train": False})
    return False


def _content(content: Any, name: str) -> Any:
    """A message's content: a string if it is all text to train on, and otherwise its parts."""
    parts: list[dict[str, Any]] = []
    for part in _parts(content):
        if parts and part["type"] == parts[-1]["type"] == "text" and part.keys() == parts[-1].keys():
            part = part | {"text": parts.pop()["text"] + part["text"]}  # joined, since a token may span the two
        parts.append(part)
    is_text = all(part["type"] == "text" and "train" not in part for part in parts)
    return _as_text(_said(parts), f"the content of {name}") if is_text else parts


def _reply(answer: Any) -> Message:
    return {"role": "assistant", "content": _with_calls(_as_text(answer, "the answer"), _is_sum)}


def _read_plain(record: dict[str, Any], counts: Counter[str], prompts_only: bool = False) -> Conversation | None:
    """None if there is nothing to train on. What is dropped goes into `counts`, and a fault raises ValueError."""
    turns, answer = record.get("messages", []), record.get("answer")
    if "question" in record:
        turns = [{"role": "user", "content": _as_text(record["question"], "the question")}]
    if answer is not None and turns and turns[-1]["role"] == "user":
        turns, answer = [*turns, _reply(_NO_ANSWER if prompts_only else answer)], None
    elif prompts_only:
        answer = None
    elif answer and "letters" not in record and _OR not in answer:
        counts["answer(s) beside a reply are what RL and evaluation grade against"] += 1

    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        if turn["role"] == "assistant" and not any(message["role"] == "user" for message in messages):
            messages.append({"role": "user", "content": ""})  # a greeting answers an empty question, as in the server
        if turn["content"] or turn["role"] != "system":
            messages.append({"role": turn["role"], "content": _content(turn["content"], f"message {number}")})
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError("the assistant never speaks, so there is nothing to learn")

    if messages[-1]["role"] == "user":
        counts["last user turn(s) with no reply are dropped"] += 1
    while messages and not (messages[-1]["role"] == "assistant" and _is_trained(messages[-1]["content"])):
        messages.pop()  # no target follows it, so it teaches nothing
    if not messages:
        return None
    return Conversation(messages, answer or _said(messages[-1]["content"]), tuple(record.get("letters", ())))


class _Reader:
    """Turns the records of a user's source into conversations, and loads the converter only if one needs it."""

    def __init__(self, name: str, fields: Fields) -> None:
        self._name, self._fields = name, fields
        self.prompts_only = fields.get("answer") == []
        self._counts: Counter[str] = Counter()

    @functools.cached_property
    def _converter(self) -> Any:
        purpose = f"{self._name} has more than plain messages, or a question and an answer, so reading it"
        return load_tool("convert", purpose).Converter(self._fields, self._counts, _as_text, _reply, _multiple_choice)

    def __contains__(self, column: Any) -> bool:
        """Whether a Parquet column may be used. Others, such as pictures, are not even read."""
        is_plain = column in ("messages", "question", "answer", "letters")
        return is_plain or self.prompts_only or column in self._converter.columns

    def __call__(self, written: Any, where: str) -> Conversation | None:
        record = written
        if self.prompts_only:
            written = written if isinstance(written, dict) else {"messages": written}
            record = {"answer": _NO_ANSWER} | _tidy(written, where)
        if any(self._fields.values()) or not _is_plain(record):
            record = self._converter(record)
        found = record and _read_plain(record, self._counts, self.prompts_only)
        if not found:
            cure = "--fields ignore=NAME passes over a mark"
            self._counts[f"record(s) marked as not for training are left out ({cure})"] += 1
        elif self.prompts_only:
            found = Record(*found)
            found.row, found.where = written, where
        return found

    def notices(self) -> list[str]:
        counted = [f"{count:,} {what}" for what, count in self._counts.items()]
        return counted + (self._converter.notices() if "_converter" in vars(self) else [])


def _parse_records(
    records: Iterable[tuple[str, Any]], parse: Callable[[Any, str], Conversation | None], limit: int | None = None
) -> tuple[list[Conversation], list[str]]:
    """The first `limit` conversations, and what is wrong with each bad record on the way to them."""
    rows, problems = [], []
    for where, record in records:
        try:
            if isinstance(record, UserError):
                raise record
            if found := parse(record, where):
                rows.append(found)
        except UserError as error:
            problems.append(str(error))
        except (LookupError, TypeError, ValueError) as error:
            problems.append(f"{where}: {'it lacks ' if isinstance(error, KeyError) else ''}{error}")
        if len(rows) == limit:
            break
    return rows, problems


def _prompt_key(conversation: Conversation) -> str:
    return _digest(json.dumps(conversation.messages[:-1]).encode())


def _held_out(rows: list[Conversation]) -> list[Conversation]:
    """Those with one of 4% of the prompts, or of 500 at most. The same rows always give the same ones."""
    keys = list(map(_prompt_key, rows))
    distinct = sorted(set(keys))
    chosen = set(distinct[: min(500, len(distinct) - 1, len(distinct) // 25 or 1)])
    return [row for row, key in zip(rows, keys, strict=True) if key in chosen]


def _conversation_files(source: Source) -> list[Path]:
    """Plain text holds no conversation, and nor do the notes that come with a published data set."""
    files = list_files(source, TASK_NAMES)
    kept = [file for file in files if _format(file) not in _TEXT and "dataset_info" not in file.name]
    if kept and (others := sorted(set(files) - set(kept))):
        _notice_once(f"{source.name}: left out {len(others)} file(s) of text or notes, such as {others[0].name}")
    return kept or files


def _read_conversations(source: Source, fields: Fields | None) -> list[Conversation]:
    reader = _Reader(source.name, fields or {})
    # A user's reward gets each record with its keys as they were written.
    read = functools.partial(read_records, columns=reader, keep_case=reader.prompts_only, keep_bad=True)
    records = itertools.chain.from_iterable(map(read, _conversation_files(source)))
    rows, problems = _parse_records(records, reader, source.limit)
    if problems and not (rows and "skip-bad" in (fields or {})):
        cure = f". {len(problems):,} record(s) are bad and {len(rows):,} good; --skip-bad leaves out the bad"
        raise UserError(problems[0] + (cure if rows else ""))
    if problems:
        log(f"{source.name}: left out {len(problems):,} bad record(s), such as {problems[0]}")
    for notice in reader.notices():
        log(f"{source.name}: {notice}")
    if source.split == "heldout":
        rows = _held_out(rows)
    if not rows:
        raise UserError(f"{source.name} holds no conversations")
    return rows


# ---- Public data sets


class _DataSet(NamedTuple):
    repo: str
    subset: str
    parse: Callable[[Any], Conversation | None]
    train_split: str = "train"


def _smoltalk(row: Any) -> Conversation | None:
    return _read_plain({"messages": row["messages"]}, Counter())


def _mmlu(row: Any) -> Conversation:
    return _multiple_choice(row["question"], row["choices"], "ABCD", "ABCD"[row["answer"]])


def _arc(row: Any) -> Conversation:
    return _multiple_choice(row["question"], row["choices"]["text"], row["choices"]["label"], row["answerkey"])


def _humaneval(row: Any) -> Conversation:
    solution = row["prompt"] + row["canonical_solution"]
    messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": solution}]
    return Conversation(messages, f"{row['test']}\ncheck({row['entry_point']})")


_DATA_SETS = {
    "smoltalk": _DataSet("HuggingFaceTB/smol-smoltalk", "default", _smoltalk),
    "mmlu": _DataSet("cais/mmlu", "all", _mmlu, train_split="auxiliary_train"),
    "gsm8k": _DataSet("openai/gsm8k", "main", lambda row: _exchange(row["question"], row["answer"])),
    "arc-easy": _DataSet("allenai/ai2_arc", "ARC-Easy", _arc),
    "arc-challenge": _DataSet("allenai/ai2_arc", "ARC-Challenge", _arc),
    "humaneval": _DataSet("openai/openai_humaneval", "openai_humaneval", _humaneval),
}


def _data_set_files(data_set: _DataSet, split: str | None) -> list[Path]:
    """A split's Parquet files, in nanochat's cache layout, downloaded if need be."""
    split = data_set.train_split if split in (None, "train") else split
    folder = data_dir() / "task_data" / data_set.repo.replace("/", "--") / data_set.subset / str(split)
    manifest = folder / "manifest.json"
    if manifest.exists() and all(map(Path.exists, files := [folder / name for name in read_json(manifest)])):
        return files

    def check_listing(path: Path) -> None:
        urls = json.loads(path.read_bytes())
        if not (isinstance(urls, list) and urls and all(isinstance(url, str) for url in urls)):
            raise ValueError("not a list of addresses")

    listing = folder / "urls.json"
    download({listing: hub_url(f"api/datasets/{data_set.repo}/parquet/{data_set.subset}/{split}")}, check_listing)
    # A mirror may list the hub's own addresses.
    urls = [re.sub(r"^https://huggingface\.co/", hub_url(""), url) for url in read_json(listing)]
    targets = {folder / f"{index:05d}.parquet": url for index, url in enumerate(urls)}
    download(targets, check_parquet)
    with lock_folder(folder, wait=True):
        write_json(manifest, [path.name for path in targets])
    return list(targets)


def _read_data_set(source: Source) -> list[Conversation]:
    """Its rows in nanochat's shuffled order. With a limit, little more than those is parsed."""
    data_set = _DATA_SETS[source.name]
    files = _data_set_files(data_set, source.split)

    def parse(records: Iterable[tuple[str, Any]]) -> list[Conversation]:
        rows, problems = _parse_records(records, lambda row, _: data_set.parse(row))
        # A user cannot mend public data, so one record in twenty may be bad. But a benchmark's score needs every row.
        is_benchmark = source.split == "test" and source.name != "smoltalk"
        if problems and (is_benchmark or len(problems) > (len(rows) + len(problems)) / 20):
            raise UserError(problems[0])
        if problems:
            log(f"left out {len(problems):,} of {len(rows) + len(problems):,} records, such as {problems[0]}")
        return rows

    if not source.limit:
        return shuffled(parse(itertools.chain(*map(read_records, files))), seed=42)
    starts = [0]
    for path in files:
        with _reading(path) as file:
            starts.append(starts[-1] + pq.read_metadata(file).num_rows)
    chosen = np.random.default_rng(42).permutation(starts[-1])[: source.limit * 11 // 10 + 100]  # some may be bad
    in_files = (read_records(path, rows=chosen - start) for path, start in zip(files, starts, strict=False))
    records = dict(zip(sorted(chosen), itertools.chain(*in_files), strict=True))
    return parse(records[row] for row in chosen)[: source.limit]


# ---- Generated tasks. Each gives a conversation and a key, which decides whether it is held out.

_NAMES = "Ada Ben Carla Dev Emma Femi Grace Hugo Ines Jack Kim Leo Mary Nina Omar Paul Rosa Sam Tom Anna John".split()
_THINGS = "apples books coins pencils stamps marbles cards eggs shells cookies stickers oranges toys dollars".split()

_WORDS = (
    "hello world cat dog bird fish horse mouse tiger elephant apple banana orange lemon strawberry bread cheese water "
    "coffee house school garden river mountain ocean island forest flower tree sun moon star rain snow winter summer "
    "morning night red green blue yellow purple black white happy beautiful necessary little friend family mother "
    "father people teacher doctor president government country freedom peace money music book letter word language "
    "computer robot science history number question answer table window chair train love because together tomorrow"
).split()

_ASK = (
    "[What is|What is|What's|How much is|Calculate|Compute|Work out|Figure out|Find|Tell me|Give me|Solve|Evaluate"
    "|I [need|want to know|would like]|[What is|What's|Find] the [result of|value of|answer to]|Help me with||]"
)
# Each sign's words between the two numbers, its name, and whole sentences.
_OPERATIONS = {
    "+": (
        "+| + | + | plus | plus | added to | increased by ",
        "[sum|total] of",
        "[add|add|add up|sum|sum up|total|combine] {a} [and|and|to|with] {b}[||| together]|increase {a} by {b}"
        "|[take|start with|have] {a} and add {b}",
    ),
    "-": (
        "-| - | - | minus | minus | take away | less | subtract | decreased by ",
        "difference [between|of]",
        "[subtract|subtract|take|take away|deduct|remove] {b} from {a}|take {b} away from {a}"
        "|[decrease|reduce] {a} by {b}|[take|start with|have] {a} and [subtract|take away] {b}"
        "|find [{b} less than|{b} subtracted from] {a}",
    ),
    "*": (
        "*| * | * | x |x| × | times | times | times | multiplied by | [groups|lots] of ",
        "product of",
        "[multiply|multiply|times] {a} [by|by|and|with] {b}[||| together]|take {a} and multiply [it |]by {b}",
    ),
    "/": ("/| / | divided by | divided by | over | ÷ ", "quotient of", "divide {a} by {b}"),
}
_PHRASINGS = (
    f"{_ASK} SUM",
    f"{_ASK} SUM",
    f"{_ASK} [the |the |]NAME",
    "SUM[|| =|=| equals| is| is what| equals what| makes how much]",
    "[What [does|would|will]|How much does] SUM [equal|make|come to|give|be]",
    "[I wonder|Tell me|I forget|Say|Show me] [what|how much] SUM [is|equals]",
    "ORDER",
    "ORDER",
    "[What do [you|I|we] get|What is the [result|answer]|What happens] [if|when] [you|I|we] ORDER",
    "[If|When] [you|I|we] ORDER, what [is the result|is the answer|do [you|I] get]",
)
_EVENTS = {
    "+": "[buys|finds|gets|is given|wins|receives] {n} more",
    "-": "[loses|sells|gives away|drops|uses|gives a friend] {n}",
}
_ABOUT_ME = {
    "[Who are you|What are you|What['s| is] your name|[Tell me about|Introduce|Describe] yourself|Who am I talking to"
    "|What [should|do] I call you|Who is this|Do you have a name]": "I am jaxchat, a small language model.",
    "Are you [a human|a person|a robot|an AI|ChatGPT|real]": "I am jaxchat, a computer program, not a person.",
    "[Who [made|built|trained|created] you|How were you [made|trained|built]|Where do you come from|How do you work]": (
        "I was trained from raw text by jaxchat, which is nanochat's recipe written in JAX."
    ),
    "[What can you do|What are you good at|How can you help[| me]|Can you help me|Help|Can you do math]": (
        "I can do sums with my calculator, spell common words and count their letters."
    ),
    "[Can I trust you|Are you always right|Do you make mistakes|What are your limits]": (
        "I am small and I often make mistakes, so check what I say."
    ),
    "[Hi|Hello|Hey|Good morning|Good evening|Hi there|Hello there|How are you]": "Hello! I am jaxchat. How can I help?",
    "[Thanks|Thank you|Thanks a lot|Great, thanks|Thank you very much]": "You are welcome!",
    "[Bye|Goodbye|See you[| later]|Good night]": "Goodbye!",
}


def _vary(rng: random.Random, template: str, **values: Any) -> str:
    """Fill in a template, picking one from each [this|that]."""
    while "[" in template:
        template = re.sub(r"\[([^\[\]]*)\]", lambda match: rng.choice(match[1].split("|")), template)
    return template.format(**values)


def _as_typed(rng: random.Random, question: str) -> str:
    """A question with the padding, capitals and punctuation that people vary."""
    question = question.strip()
    question = question[0].upper() + question[1:]
    is_order = question.split()[0] not in "What What's How Who Where When If Are Do Can I".split()
    polite = "Please|Please|Could you|Can you" if is_order else "Tell me,|Do you know|Can you tell me"
    opening = _vary(rng, f"[|||||||||Hi,|Hey,|Quick question:|OK,|Now|Help me:|{polite}]")
    if opening:
        question = f"{opening} {question[0].lower()}{question[1:]}"
    question += _vary(rng, "[?|?|?|.|.|||!|, please.| for me?|? Thanks.| ?]")
    return question.lower() if rng.random() < 0.2 else question


def _number(rng: random.Random) -> int:
    return rng.randrange(10 ** rng.choice((1, 2, 2, 2, 2, 3, 3, 4)))


def _calculated(question: str, expression: str) -> Conversation:
    result = calculate(expression)
    return _exchange(question, f"<<{expression}={result}>>The answer is {result}.", result)


def _arithmetic(rng: random.Random, words: Sequence[str]) -> tuple[Conversation, str]:
    sign, a, b = rng.choice("++--**/"), _number(rng), _number(rng)
    between, name, order = _OPERATIONS[sign]
    template = rng.choice(_PHRASINGS).replace("SUM", f"{{a}}[{between}]{{b}}").replace("ORDER", f"[{order}]")
    template = template.replace("NAME", f"{name} {{a}} and {{b}}")
    if sign == "/":
        a, b = a * (b % 99 + 1), b % 99 + 1
    elif sign == "-" and ("difference" in template or rng.random() < 0.6):
        a, b = max(a, b), min(a, b)
    question = _as_typed(rng, _vary(rng, template, a=a, b=b))
    return _calculated(question, f"{a}{sign}{b}"), f"{min(a, b)}{sign}{max(a, b)}"


def _story(rng: random.Random, words: Sequence[str], steps: int) -> tuple[Conversation, str]:
    """A word problem that takes `steps` operations."""
    name, things = rng.choice(_NAMES), rng.choice(_THINGS)
    expression = str(rng.randrange(2, 100))
    if rng.random() < 1 / 3:
        each = rng.randrange(2, 100)
        told = [
            _vary(
                rng,
                f"{name} [has|buys] {expression} [boxes|bags|packs] [of {each} {things}|with {each} {things} each].",
            )
        ]
        expression, steps = f"{expression}*{each}", steps - 1
    else:
        told = [_vary(rng, f"{name} [has|had|starts with|owns] {expression} {things}.")]
    for _ in range(steps):
        sign, held = rng.choice("+-"), int(str(calculate(expression)))
        amount = rng.randrange(1, 100 if sign == "+" else min(100, max(2, held)))
        told.append(_vary(rng, f"[{name}|Then {name}|He|She|Later {name}] {_EVENTS[sign]}[| {things}].", n=amount))
        expression += f"{sign}{amount}"
        if len(told) == 2 and rng.random() < 0.3:
            told = [_vary(rng, f"{told[0][:-1]} and {_EVENTS[sign]}.", n=amount)]
    ending = f"How many [|{things} ][are there|does [{name}|he|she] have|are left][| now| in all| in total]?"
    if "-" not in expression:
        ending = ending.replace("|are left", "")
    return _calculated(" ".join([*told, _vary(rng, ending)]), expression), expression


def _spelling(rng: random.Random, words: Sequence[str]) -> tuple[Conversation, str]:
    word = rng.choice(words if rng.random() < 0.25 else _WORDS)
    asking = "[Spell|Spell|Spell out|How do you spell|What are the letters [in|of]][| the word] {word}"
    question = _as_typed(rng, _vary(rng, asking, word=word))
    # A token's letters can only be remembered, so what is held out is the question and not the word.
    return _exchange(question, f"It is spelled {' '.join(word)}."), question


def _counting(rng: random.Random, words: Sequence[str]) -> tuple[Conversation, str]:
    word = rng.choice(words if rng.random() < 0.25 else _WORDS)
    letter = rng.choice(word if rng.random() < 0.9 else "abcdefghijklmnopqrstuvwxyz")
    asking = (
        "[How many {x}[|'s] are [there |]in|Count the [letter |]{x} in|How many times is {x} in][| the word] {word}"
    )
    question = _as_typed(rng, _vary(rng, asking, x=letter, word=word))
    return _calculated(question, f"'{word}'.count('{letter}')"), f"{word} {letter}"


def _identity(rng: random.Random, words: Sequence[str]) -> tuple[Conversation, str]:
    template, reply = rng.choice(list(_ABOUT_ME.items()) + list(_ABOUT_ME.items())[:1] * 2)
    question = _as_typed(rng, _vary(rng, template))
    return _exchange(question, reply), question


_GENERATORS: dict[str, Callable[[random.Random, Sequence[str]], tuple[Conversation, str]]] = {
    "arithmetic": _arithmetic,
    "stories": functools.partial(_story, steps=1),
    "long-stories": functools.partial(_story, steps=2),
    "spelling": _spelling,
    "counting": _counting,
    "identity": _identity,
}
TASK_NAMES = (*_DATA_SETS, *_GENERATORS, "small-talk")


def _generate_task(name: str, tokenizer: Tokenizer, held_out: bool, seed: str) -> Iterator[Conversation]:
    """An endless stream of training or test problems. One key in ten is for testing."""
    rng = random.Random(f"{name} {held_out} {seed}")
    words = [piece[1:].decode() for piece in tokenizer.pieces if re.fullmatch(rb" [a-z]{3,}", piece)] + _WORDS
    if name == "small-talk":  # several turns, so that the model learns to answer the last one
        kinds = ("arithmetic", "arithmetic", "identity", "stories", "spelling", "counting")
        streams = [_generate_task(kind, tokenizer, held_out, f"{seed} {index}") for index, kind in enumerate(kinds)]
        while True:
            turns = [next(rng.choice(streams)) for _ in range(rng.randint(2, 5))]
            yield Conversation([message for turn in turns for message in turn.messages], turns[-1].answer)
    while True:
        conversation, key = _GENERATORS[name](rng, words)
        if (zlib.crc32(key.encode()) % 10 == 0) == held_out:
            yield conversation


# ---- Any of them, by name


def load_conversations(
    source: Source, tokenizer: Tokenizer, seed: int = 0, fields: Fields | None = None
) -> list[Conversation]:
    """The conversations of one source, without its repeats."""
    if source.name in _DATA_SETS:
        return _read_data_set(source)
    if source.name in TASK_NAMES:
        held_out = source.split not in (None, "train")
        stream = _generate_task(source.name, tokenizer, held_out, "" if held_out else str(seed))
        return list(itertools.islice(stream, source.limit or (500 if held_out else 10_000)))
    return _read_conversations(source, fields)


def fetch_sources(sources: Iterable[str]) -> str:
    """Make sure that every source is here, downloading as needed, and return their fingerprint."""
    described = []
    for source in map(parse_source, sources):
        if source.name in _DATA_SETS:
            _data_set_files(_DATA_SETS[source.name], source.split)
        elif source.name not in TASK_NAMES:
            source = source._replace(name=f"files-{fingerprint_files(list_files(source, TASK_NAMES))}")
        options = [source.split, source.limit, f"x{source.repeat}" if source.repeat > 1 else None]
        described.append(":".join([source.name, *map(str, filter(None, options))]))
    return " ".join(described)


def check_sources(sources: Sequence[str], fields: Fields | None = None) -> None:
    """Fetch every source and read a user's files, so that a mistake in one shows before any training."""
    fetch_sources(sources)
    for source in map(parse_source, sources):
        if source.name not in TASK_NAMES:
            _read_conversations(source, fields)


def load_mixture(
    sources: Sequence[str],
    val_sources: Sequence[str] | None,
    tokenizer: Tokenizer,
    seed: int,
    fields: Fields | None = None,
) -> tuple[list[Conversation], list[Conversation]]:
    """Training conversations, with their repeats, and validation ones.

    Without `val_sources`, generated tasks give held-out problems and any other source gives up a few of its prompts.
    """
    train: list[Conversation] = []
    val = [
        row for source in val_sources or () for row in load_conversations(parse_source(source), tokenizer, 0, fields)
    ]
    for source in map(parse_source, sources):
        rows = load_conversations(source, tokenizer, seed, fields)
        is_generated = source.name in TASK_NAMES and source.name not in _DATA_SETS
        if is_generated and not val_sources:
            val += load_conversations(Source(source.name, "test", min(500, len(rows) // 25 + 1)), tokenizer)
        elif not val_sources:
            val += _held_out(rows)
        if source.name not in TASK_NAMES or not (val_sources or is_generated):  # no split keeps these apart
            held_out, count = set(map(_prompt_key, val)), len(rows)
            rows = [row for row in rows if _prompt_key(row) not in held_out]
            log(f"{source.name}: {count - len(rows):,} conversations are kept out of training, for validation")
        log(f"{source.name}: {len(rows):,} conversations" + (f" x {source.repeat}" if source.repeat > 1 else ""))
        train += rows * source.repeat
    if not train and val_sources:
        raise UserError("every prompt of --data is also in --val-data, which leaves nothing to train on")
    if not val_sources or any(parse_source(source).name not in TASK_NAMES for source in val_sources):
        trained = set(map(_prompt_key, {id(row): row for row in train}.values()))  # one source may hold another's
        count, val = len(val), [row for row in val if _prompt_key(row) not in trained]
        if count > len(val):
            log(f"{count - len(val):,} conversations are left out of validation, as another source trains on them")
        if count and not val:
            raise UserError("every prompt for validation is also trained on; give other --val-data")
    if not val or not train:
        raise UserError(
            "there is only one prompt, so none can be held out for validation; add more, or give --val-data"
        )
    return train, val


# ======================================================================================================================
# 15. Command line
# ======================================================================================================================


class UserError(Exception):
    """Something the user can put right. Its message names the cause and the cure."""


def _check_config(config: Config) -> None:
    if not re.fullmatch("[SL]+", config.window_pattern):
        raise UserError(f"--window-pattern takes the letters S and L, as in SSSL, not {config.window_pattern!r}")
    if config.heads % config.kv_heads:
        raise UserError(f"--kv-heads {config.kv_heads} must divide the {config.heads} query heads")
    gates = max(config.smear and config.smear_channels, config.value_embeddings and config.value_gate_channels)
    if config.width % (2 * config.heads) or config.width < gates:
        raise UserError(
            f"the head size must be even and the width at least {gates}, which the gates read; change --head-dim"
        )
    if round(config.mlp_ratio * config.width) < 1 or min(config.smear_channels, config.value_gate_channels) < 1:
        raise UserError("the MLP and the gates need at least one channel each; --without drops a part of the model")
    if config.rotary_base < 1:
        raise UserError(f"--rotary-base must be at least 1, not {config.rotary_base}")
    if config.optimizer not in ("muon", "adamw"):
        raise UserError(f"the optimizer is muon or adamw, not {config.optimizer!r}")


def is_first_host() -> bool:
    # Asking for the process index starts a backend, which tok.py must not do.
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def log(message: str) -> None:
    """Print a notice, once however many hosts there are. Standard output is kept for results."""
    if is_first_host():
        tqdm.write(message, file=sys.stderr)


def progress(items: Iterable[_T] | None = None, **options: Any) -> tqdm:
    """A progress bar that shows only on a terminal."""
    return tqdm(items, disable=not (sys.stderr.isatty() and is_first_host()), dynamic_ncols=True, **options)


_TOOLS = Path(__file__).resolve().with_name("tools")


def load_tool(name: str, purpose: str) -> Any:
    """The module tools/NAME.py, which only `purpose` needs. It is found by its path, so no other can pass for it."""
    path, key = _TOOLS / f"{name}.py", f"jaxchat_tools_{name}"
    if not path.exists():
        raise UserError(f"{purpose} needs jaxchat's tools/{name}.py; copy it into {_TOOLS}")
    if key not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(key, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[key] = module
    return sys.modules[key]


@functools.cache
def code_fingerprint() -> str:
    """Of the code that decides what is learned, as it was when this was first called."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or __file__)
    paths = Path(__file__), script, _TOOLS / "convert.py"
    return _digest(b"".join(path.read_bytes() for path in paths if path.is_file()))


class _Done(SystemExit):
    """A stage has nothing left to do. Unless its `main` is marked with `stage`, this ends the program."""


def stage(main: Callable[..., None]) -> Callable[..., None]:
    """Mark a stage's `main`, so that it returns to its caller when there is nothing to do."""

    @functools.wraps(main)
    def run(argv: Sequence[Any] | None = None) -> None:
        with contextlib.suppress(_Done):
            main(None if argv is None else [str(argument) for argument in argv])

    return run


def run_script(main: Callable[[], None]) -> None:
    """Run a stage, turning the failures that are not bugs into one line and an exit status."""
    code_fingerprint()  # now, since the files may be edited during the run
    os.environ.pop("MPLBACKEND", None)  # a notebook's, which may not be installed here; our plots go to files
    status = 1
    try:
        return main()
    except KeyboardInterrupt:
        message, status = "interrupted", 130
    except (UserError, OSError) as error:
        message = f"error: {error}"
    except Exception as error:
        message = traceback.format_exc()
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            cause = str(error).partition(os.linesep)[0][:300]
            cure = "lower --attention-tile" if "vmem" in cause.lower() else MEMORY_CURE  # a TPU's vector memory
            message = f"error: out of memory; {cure}\n{cause}"
    print(message, file=sys.stderr, flush=True)
    if jax.distributed.is_initialized():
        os._exit(status)  # a normal exit waits for the other hosts, which are waiting for this one
    sys.exit(status)


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line, and whose help shows the defaults."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        self.set_defaults(_not_recipe=set())

    def add_argument(self, *names: Any, recipe: bool = True, **options: Any) -> argparse.Action:
        """A run resumes only if its flags are as they were, except for those declared with `recipe=False`.

        That is for a flag that leaves what is learned alone, and for one that `Run` knows by other means, as it knows
        a file by its contents.
        """
        action = super().add_argument(*names, **options)
        if not recipe:
            self.get_default("_not_recipe").add(action.dest)
        return action

    def flag(self, name: str, kind: Callable[[str], Any], default: Any, help: str, **options: Any) -> None:
        shown = "" if default in (None, []) else " (default: %(default)s)"
        self.add_argument(name, type=kind, default=default, help=help + shown, **options)

    def switch(self, name: str, help: str, **options: Any) -> None:
        self.add_argument(name, action="store_true", help=help, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def at_least(least: float, kind: type = int) -> Callable[[str], Any]:
    """The type of a flag that takes a finite number, no lower than `least`."""

    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if least <= (value := kind(text)) < math.inf:
                return value
        raise argparse.ArgumentTypeError(f"expected {'an integer' if kind is int else 'a number'} >= {least}: {text!r}")

    return parse


def add_device_flags(parser: Parser, *, hosts: bool = True) -> None:
    flag, env = functools.partial(parser.flag, recipe=False), os.environ.get
    flag("--dtype", str, None, "default: bfloat16 where the device has it", choices=["bfloat16", "float32"])
    if hosts:
        flag("--coordinator", str, env("JAXCHAT_COORDINATOR"), "for several hosts: the first one's HOST:PORT")
        flag("--num-hosts", at_least(1), env("JAXCHAT_NUM_HOSTS"), "how many hosts there are")
        flag("--host-id", at_least(0), env("JAXCHAT_HOST_ID"), "which of them this is, from 0")


def training_parser(description: str | None, *, eval_every: int) -> Parser:
    """The flags of every stage that trains."""
    parser = Parser(description)
    parser.flag("--num-iterations", at_least(1), None, "optimizer steps (default: the stage's recipe)")
    for group in ("embedding", "unembedding", "matrix", "scalar"):
        parser.flag(f"--{group}-lr", at_least(0, float), None, "before scaling (default: the stage's recipe)")
    parser.add_argument("--seed", type=at_least(0), default=0, help="for weights, data order and sampling (default: 0)")

    # The rest may change when a run resumes.
    flag, switch = functools.partial(parser.flag, recipe=False), functools.partial(parser.switch, recipe=False)
    flag("--from", Path, None, "the checkpoint to start from", dest="parent", metavar="DIR")
    flag("--out", Path, None, "the folder to write, or to resume in", metavar="DIR")
    switch("--overwrite", "discard what --out holds and start again")
    flag("--device-batch-size", at_least(1), None, "rows in a device's microbatch; changes only speed and memory")
    about = "changes only speed; ./run.sh check finds the best. Splash takes 128 or more, and cuDNN picks its own"
    flag("--attention-tile", int, None, about, choices=[64, 128, 256, 512, 1024])
    switch("--remat", "compute activations twice, to need far less memory")
    flag("--matmul", str, None, "eight-bit matmuls in the layers, for Ada, Hopper and later", choices=["fp8"])
    switch("--plain-xla", "on a GPU, compile with XLA's own defaults")
    flag("--eval-every", at_least(-1), eval_every, "steps between validations; 0 for the end only")
    flag("--save-every", at_least(-1), 0, "steps between checkpoints; 0 to go by time only")
    flag("--snapshot-every", at_least(0), 0, "steps between checkpoints that are kept for good; 0 for none")
    flag("--save-minutes", at_least(0, float), 10.0, "minutes between checkpoints")
    flag("--wandb", str, None, "also send the metrics to this Weights & Biases project", metavar="PROJECT")
    switch("--tensorboard", "also write the metrics to OUT/tensorboard")
    add_device_flags(parser)
    return parser


def training_devices(
    args: argparse.Namespace, head_dim: int, among: Sequence[Any] | None = None, memory: int | None = None
) -> Devices:
    """`choose_devices`, as those flags ask."""
    devices = choose_devices(head_dim, args.dtype, among, args.attention_tile, memory)
    # A CPU imitates eight-bit matmuls, to show what they cost in quality.
    if args.matmul and not (devices.has_fp8 or devices.on_cpu):
        raise UserError(f"a {devices.kind} has no {args.matmul} matmuls, so they would be slower; leave out --matmul")
    return replace(devices, remat=args.remat, matmul=args.matmul, tuned=not args.plain_xla)


def add_fields_flag(parser: Parser) -> None:
    class Parse(argparse.Action):
        def __call__(self, parser: Any, args: argparse.Namespace, words: Any, _: Any = None) -> None:
            fields = args.fields or {}
            args.fields = (
                load_tool("convert", "--fields").add_fields(fields, words, parser.error)
                if words
                else fields | {"skip-bad": []}
            )

    about = "the columns of your files, as in: system=rules prompt=title,text answer=reply ignore=label"
    parser.add_argument("--fields", action=Parse, nargs="+", metavar="ROLE=COLUMNS", help=about)
    parser.add_argument(
        "--skip-bad", action=Parse, nargs=0, dest="fields", help="leave out bad records, and count them"
    )


def tuning_parser(description: str | None, mixture: Sequence[str], *, init_lr_frac: float, eval_every: int) -> Parser:
    """The flags of the chat stages: midtraining, SFT and RL."""
    parser = training_parser(description, eval_every=eval_every)
    about = "multiplies every learning rate; a small batch lowers them further"
    parser.flag("--init-lr-frac", at_least(0, float), init_lr_frac, about)
    add_fields_flag(parser)
    flag = functools.partial(parser.flag, recipe=False)
    sources = f"files, folders or names, as NAME[:SPLIT][:FIRST_N][:xREPEATS]; the names are {', '.join(TASK_NAMES)}"
    flag("--data", str, None, f"{sources} (default: {' '.join(mixture)})", nargs="+", metavar="SRC")
    flag("--val-data", str, None, "what to validate on (default: a held-out part)", nargs="+", metavar="SRC")
    flag("--preview", at_least(1), None, "print N conversations as the model will see them, and stop", metavar="N")
    parser.switch("--download-only", "fetch and check the data, and stop", recipe=False)
    return parser


def steps_to_fit(steps_per_epoch: float, epochs: int) -> int:
    """The length of a chat stage under --fit-data. A few conversations need many passes, and many need few."""
    return max(100, math.ceil(epochs * steps_per_epoch))


def tuning_peak(args: argparse.Namespace, total_batch_size: int) -> float:
    """A chat stage's highest learning-rate multiplier.

    The default rates were tuned at the reference batch, so a smaller batch lowers them, by its square root.
    """
    return args.init_lr_frac * min(1, math.sqrt(total_batch_size / REFERENCE_BATCH))


def _preview(args: argparse.Namespace, sources: Sequence[str], sampled: bool) -> None:
    """Print the first conversations of each source in turn, and what the context costs all of them."""
    if not args.parent:
        raise UserError("--preview needs --from, for the model's tokenizer and context")
    config, tokenizer, *_ = load_checkpoint(args.parent)
    loaded = {
        source: load_conversations(source, tokenizer, args.seed, args.fields) for source in map(parse_source, sources)
    }
    in_turn = [row for rows in itertools.zip_longest(*loaded.values()) for row in rows if row]
    for row in in_turn[: args.preview]:
        if sampled:
            tokens = tokenizer.prompt(row.messages[:-1])
            answer = row.answer.replace(_OR, " | ")
            note = " [too long, so left out]" if len(tokens) > config.context else ""
            print(f"{tokenizer.decode(tokens)}⟦a sampled reply⟧\nthe answer to match: {answer}{note}\n")
            continue
        tokens, trained = (np.asarray(array).tolist() for array in tokenizer.render(row.messages)[:2])
        for is_target, span in itertools.groupby(range(min(len(tokens), config.context + 1)), trained.__getitem__):
            text = tokenizer.decode([tokens[at] for at in span])
            print(f"⟦{text}⟧" if is_target else text, end="")
        print(f" [{cut:,} more tokens are cut off]\n" if (cut := len(tokens) - config.context - 1) > 0 else "\n")
    log("the trained spans are in ⟦ ⟧")
    if not sampled:
        render_all(
            [row for source, rows in loaded.items() for row in rows * source.repeat], tokenizer, config.context, "given"
        )


def open_inputs(
    args: argparse.Namespace,
    sources: Sequence[str],
    val_sources: Sequence[str],
    *,
    moments: bool = False,
    sampled: bool = False,
) -> tuple[Checkpoint, str]:
    """For the chat stages: join the hosts, and return the parent checkpoint and the fingerprint of the data.

    `sampled` is for a stage that trains on the model's own replies.
    """
    for source in map(parse_source, val_sources):
        if source.name in TASK_NAMES and source.split in (None, "train", "auxiliary_train"):
            raise UserError(f"--val-data {source.name} means its training split; write {source.name}:test")
    if args.download_only:
        check_sources([*sources, *val_sources], getattr(args, "fields", None))
        raise _Done(0)
    if getattr(args, "preview", None):
        _preview(args, sources, sampled)
        raise _Done(0)
    if not (args.parent and args.out):
        raise UserError("--from and --out are required")
    start_jax(args)
    parent = load_checkpoint(args.parent, moments=moments)
    args._val_fingerprint = fetch_sources(val_sources)  # its prompts are kept out of training, so it is in the recipe
    # Without --val-data, part of the data is held out, so that changes what is trained on.
    return parent, fetch_sources(sources) + ("" if val_sources else " less a held-out part")


# ======================================================================================================================
# 16. Earlier releases
# ======================================================================================================================

# Only the scripts and folders of earlier releases need this section. A new flag or feature adds nothing to it.

# A format 1 checkpoint has no checksum, and no other keys than these.
_FORMAT_1_KEYS = set("format config base run model tokenizer files".split())


def _unmarked_in_earlier_scripts(marked: set[str], config: Config | None) -> set[str]:
    """The flags that their scripts would have declared with `recipe=False`."""
    if marked & {"eval_tokens", "keep"}:  # each of today's marks one of these itself
        return set()
    names = """out parent data val_data overwrite device_batch_size attention_tile dtype coordinator num_hosts host_id
    save_every save_minutes eval_every eval_tokens sample_every dry_run target vocab_size import_nanochat tokenizer
    download_only remat matmul plain_xla without portable era wandb tensorboard preview keep""".split()
    return {*names, *(field.name for field in fields(Config) if config and field.default is not MISSING)}


def earlier_extensions(manifest: dict[str, Any]) -> list[str]:
    """For tok.py: a tokens folder that records no --separator was made from every file in one of these formats."""
    is_earlier = manifest and "--separator" not in manifest["recipe"]
    return [kind + packed for kind in _FORMATS if is_earlier and kind != ".arrow" for packed in ("", ".gz")]


def _earlier_length(run: Run, resumed: Checkpoint | None) -> int | None:
    """The length of a run whose reader, in an earlier release, made other conversations of some files."""
    if run.rule("reader", 3, formerly=1) < 3 and resumed:
        log("note: this run began with an earlier reader of conversations, so its remaining batches may differ")
        return resumed.run["steps"]
    return None


def _is_earliest_pretrain_py(stage: str, resumed: Checkpoint | None) -> bool:
    """For a `Run` that was given no config. The first pretrain.py gave none, and cropped documents by another rule."""
    if stage == "pretrain" and resumed and resumed.base.packing == "crop" and "rules" not in resumed.run:
        log("warning: this pretrain.py is older than common.py, so the packing changes here; use the new one")
    return stage == "pretrain"


def _with_embeddings(params: Params, embeddings: dict[str, Array] | None) -> Params:
    """For `forward(embeddings=...)`: `params`, with tables that give these rows whatever they are asked for."""
    if not embeddings:
        return params
    tables = params.get("tables", {})
    return params | {"tables": tables | {name: _GivenRows(rows, tables.get(name)) for name, rows in embeddings.items()}}


class _GivenRows(NamedTuple):
    rows: Array
    table: Array | None

    def look_up(self, ids: Array) -> Array:
        extra = ids.shape[1] - self.rows.shape[1]  # `_embed` also asks for the token before the first
        first = 0 * self.rows[:, :extra] if self.table is None else self.table[ids[:, :extra]]
        return jnp.concatenate([first, self.rows], axis=1)
