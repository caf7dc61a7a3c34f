"""What two or more stages of jaxchat need, from the idea down to the machinery.

The recipe, to read first. Sections 1 and 2 call nothing below them, so they can be lifted out whole.
    1. Model            the config, the parameters, the forward pass and the logits
    2. Optimizer        Muon, joined with AdamW
    3. Train step       the loss, its gradients over microbatches, and the update
    4. Sampling         drawing tokens, with a key/value cache and a calculator
The machine, for those who tune speed
    5. Devices          the mesh, the hosts, and how weights and rows are spread over them
    6. Kernels          fast twins of the recipe's plain code, for a TPU, a GPU and a CPU
    7. Batched inference
    8. Checks           that an edited model is one that the machine can run
The plumbing, for those with a fault to find
    9. Tokenizer   10. Rows   11. Checkpoints   12. Runs   13. Conversations   14. Grading   15. Files and flags

Axes: B rows (the sequences of a batch), T positions, S cached positions, D width, H query heads, K key/value heads,
C channels of a head, V vocabulary. Matrices are (out, in), as in torch.
"""

from __future__ import annotations

import argparse
import ast
import base64
import bisect
import fcntl
import functools
import hashlib
import importlib.util
import io
import itertools
import json
import math
import operator
import os
import re
import shutil
import signal
import sys
import threading
import traceback
import unicodedata
import warnings
import zipfile
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, suppress
from dataclasses import asdict, dataclass, fields, replace
from fractions import Fraction
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from time import monotonic
from typing import IO, Any, NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import optax
import tiktoken
from jax import Array, ShapeDtypeStruct, lax, tree
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.tree_util import GetAttrKey, keystr
from tqdm import tqdm

# ======================================================================================================================
# 1. Model
# ======================================================================================================================

Fields = dict[str, Any]
Params = Fields  # a pytree of arrays, laid out by `param_specs`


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
    value_embeddings: bool = True  # add an embedding of the token to attention's values; see `attention`
    smear: bool = True  # add some of the previous token's embedding; see `embed`
    backout: bool = True  # subtract the middle layer's output at the end; see `forward`
    x0: bool = True  # add the token's embedding back before each layer; see `mix`
    optimizer: str = "muon"  # of the layers' matrices; or "adamw"

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def bos(self) -> int:
        """The token that begins a document. It is the first of nine special ones, which end the vocabulary."""
        return self.vocab_size - 9

    @property
    def windows(self) -> list[int]:
        """How many earlier positions each layer sees. The last layer's window is always long."""
        short = self.short_window or round_up(math.ceil(self.context / 4), 128)
        letters = (self.window_pattern * self.depth)[: self.depth - 1] + "L"
        return [{"S": short, "L": self.context}[letter] for letter in letters]


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@dataclass(frozen=True)
class Spec:
    """One parameter. Its initial values, optimizer, sharding and place in checkpoints all follow from this."""

    shape: tuple[int, ...]
    group: str  # which of `make_optimizer`'s groups trains it
    init: str = "zeros"  # or "ones", "normal", "uniform" or "linspace"
    values: tuple[float, float] = (0, 0)  # the mean and std, the low and high, or the first and last
    share: float = 1.0  # that a token uses

    def sparse(self, share: float) -> Spec:
        """Say that a token uses only this share of it, as of a stack of experts. FLOPs and MFU then count that."""
        return replace(self, share=share)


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


def array_name(path: tuple[Any, ...]) -> str:
    """A leaf's name, such as layers.0.q. It starts at the last field, whatever optax has nested that in."""
    first = max((at for at, key in enumerate(path) if isinstance(key, GetAttrKey)), default=0)
    return keystr(path[first:], simple=True, separator=".")


def init_weight(seed: int, path: Any, spec: Spec) -> Array:
    """Its key comes from its name, so adding or dropping a parameter leaves the others' values as they were."""
    key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(array_name(path).encode()))
    a, b = spec.values
    match spec.init:
        case "zeros" | "ones":
            return jnp.full(spec.shape, spec.init == "ones", jnp.float32)
        case "normal":
            return a + b * jax.random.normal(key, spec.shape)
        case "uniform":
            return jax.random.uniform(key, spec.shape, minval=a, maxval=b)
        case "linspace":
            return jnp.broadcast_to(np.linspace(a, b, spec.shape[-1], dtype=np.float32), spec.shape)
    raise ValueError(f"a Spec's init is zeros, ones, normal, uniform or linspace, not {spec.init!r}")


def init_params(config: Config, seed: int = 0) -> Params:
    return tree.map_with_path(partial(init_weight, seed), param_specs(config))


def count_params(config: Config, *groups: str, active: bool = False) -> int:
    """The number of weights in the given optimizer groups, or in all. With `active`, only those that a token uses."""
    specs = [spec for spec in tree.leaves(param_specs(config)) if spec.group in groups or not groups]
    return round(sum(math.prod(spec.shape) * (spec.share if active else 1) for spec in specs))


def flops_per_token(config: Config) -> int:
    """Forward and backward, counted as nanochat counts them."""
    in_matmuls = count_params(config, "matrix", "lm_head", active=True) + config.smear * config.smear_channels
    attended = sum(min(window, config.context) for window in config.windows)
    return 6 * in_matmuls + 12 * config.width * attended


Arrays = dict[str, Array]


class Cache(NamedTuple):
    """What later positions need from earlier ones."""

    tokens: Array  # (B, S)
    layers: list[Arrays]  # what each layer has asked to `remember`, by name: its keys and values, each (B, K, S, C)


class Inputs(NamedTuple):
    """The tokens of a forward pass, and where they stand."""

    tokens: Array  # (B, T)
    previous: Array  # (B, T), the token before each; 0 at position 0
    positions: Array  # (B or 1, T)
    history: Array  # (B, S), each row's tokens from its start, these included


class Plain:
    """The operations that each chip likes done in its own way, as plain code. `Devices` has a fast twin of each.

    Matrices and activations are bfloat16 on accelerators. Vectors and scalars stay float32, as do their gradients.
    """

    remat = False  # whether the backward pass runs each layer again, in place of storing its activations

    def linear(self, x: Array, weight: Array) -> Array:
        return jnp.inner(x.astype(weight.dtype), weight)

    def to_heads(self, x: Array, weight: Array, head_dim: int) -> Array:
        """`linear`, from (B, T, D) to (B, heads, T, C)."""
        return self.linear(x, weight).reshape(*x.shape[:2], -1, head_dim).swapaxes(1, 2)

    def from_heads(self, y: Array, weight: Array) -> Array:
        """`linear`, from (B, H, T, C) to (B, T, D)."""
        return self.linear(lax.collapse(y.swapaxes(1, 2), 2), weight)

    def look_up(self, table: Array, ids: Array, dtype: Any) -> Array:
        return jnp.asarray(table)[ids].astype(dtype)

    def elementwise(self, function: Callable[[Array], Array], x: Array) -> Array:
        return function(x)

    def attend(self, config: Config, tokens: Array, q: Array, k: Array, v: Array, window: int) -> Array:
        """Attention over whole rows, with no cache."""
        positions = jnp.arange(tokens.shape[1])
        return plain_attention(q, k, v, visible(config, tokens, positions[None], positions, window))


def inverse_rms(x: Array) -> Array:
    return lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(axis=-1, keepdims=True) + jnp.finfo(jnp.float32).eps)


def norm(x: Array) -> Array:
    """RMS norm, with no gain."""
    return (x * inverse_rms(x)).astype(x.dtype)


def gate(x: Array, weight: Array) -> Array:
    """Numbers between 0 and 1, read from the first few channels of x."""
    return jax.nn.sigmoid((x[..., : weight.shape[1]].astype(weight.dtype) @ weight.T).astype(jnp.float32))


def rotary(config: Config, x: Array, positions: Array) -> Array:
    """Rotary embedding (arXiv 2104.09864): a head's halves (a, b) become (a cos + b sin, b cos - a sin)."""
    C = config.head_dim
    frequencies = (config.rotary_base ** (-np.arange(0, C, 2) / C)).astype(np.float32)
    angles = positions[:, None, :, None] * np.concatenate([frequencies, -frequencies])  # (B, 1, T, C)
    # Two shifts swap the halves. They fuse with their neighbours on a TPU, where a split or a roll goes through memory.
    up, down = (lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * 3 + [(by, -by, 0)]) for by in (C // 2, -C // 2))
    return x * jnp.cos(angles) + (up + down) * jnp.sin(angles)


@jax.named_scope("embed")
def embed(config: Config, ops: Plain, params: Params, inputs: Inputs) -> Array:
    dtype = params["layers"][0]["q"].dtype  # activations take the matrices' dtype
    tokens = jnp.concatenate([inputs.previous[:, :1], inputs.tokens], axis=1)  # (B, 1 + T)
    embeddings = norm(ops.look_up(params["tables"]["wte"], tokens, dtype))
    x, before = embeddings[:, 1:], embeddings[:, :-1]
    if config.smear:  # mix in the previous token, which gives every layer bigrams for free
        strength = params["smear_lambda"] * gate(x, params["smear_gate"])
        x = x + strength * (inputs.positions > 0)[..., None] * before
    return x.astype(dtype)


def mix(config: Config, params: Params, index: int, x: Array, x0: Array) -> Array:
    """Before each layer, rescale the residual stream and add back some of the embedding."""
    x = params["resid_lambdas"][index] * x
    if config.x0:
        x = x + params["x0_lambdas"][index] * x0
    return x.astype(x0.dtype)


def visible(config: Config, tokens: Array, queries: Array, keys: Array, window: int) -> Array:
    """Whether each position of `queries` (B or 1, T) may see each of `keys` (S,), in rows that hold these tokens."""
    distance = queries[:, :, None] - keys
    return (distance >= 0) & (distance <= window)


def plain_attention(q: Array, k: Array, v: Array, seen: Array) -> Array:
    """softmax(q k^T) v, over the keys that are `seen` (B or 1, T, S). q is (B, H, T, C); k and v are (B, K, S, C)."""
    B, H, T, C = q.shape
    K, S = k.shape[1:3]
    q = q.reshape(B, K, -1, C)  # the H / K query heads that share a key/value head lie end to end
    scores = jnp.einsum("bktc,bksc->bkts", q, k, preferred_element_type=jnp.float32)
    scores = jnp.where(seen[:, None, None], scores.reshape(B, K, H // K, T, S), -jnp.inf).reshape(B, K, -1, S)
    exps = jnp.exp(scores - lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    y = jnp.einsum("bkts,bksc->bktc", exps.astype(v.dtype), v, preferred_element_type=jnp.float32)
    y = y / exps.sum(axis=-1, keepdims=True)  # the softmax's division comes last, where there are fewer numbers
    return y.astype(v.dtype).reshape(B, H, T, -1)


def remember(cache: Arrays, name: str, x: Array, positions: Array) -> Array:
    """Write x (B, K, T, C) into a layer's cache, and return it with those of all earlier positions, (B, K, S, C)."""
    if name in cache:
        rows, heads, _ = jnp.indices(x.shape[:3], sparse=True)
        x = cache[name].at[rows, heads, positions[:, None]].set(x, mode="drop")
    cache[name] = x
    return x


@jax.named_scope("attention")
def attention(config: Config, ops: Plain, params: Params, index: int, x: Array, inputs: Inputs, cache: Arrays) -> Array:
    layer, window = params["layers"][index], config.windows[index]
    q, k, v = (ops.to_heads(x, layer[name], config.head_dim) for name in "qkv")  # (B, H or K, T, C)
    q = rotary(config, q, inputs.positions) * (config.qk_gain * inverse_rms(q))  # QK norm
    k = rotary(config, k, inputs.positions) * (config.qk_gain * inverse_rms(k))
    if "value_gate" in layer:  # value embeddings (after arXiv 2410.17897): capacity at almost no FLOPs
        strength = config.value_gate_scale * gate(x, layer["value_gate"]).astype(v.dtype)  # (B, T, K)
        embedding = ops.look_up(params["tables"][f"value_{index}"], inputs.tokens, v.dtype)
        gated = strength[..., None] * embedding.reshape(*strength.shape, -1)  # (B, T, K, C)
        v = v + gated.swapaxes(1, 2)
    q, k, v = (array.astype(layer["q"].dtype) for array in (q / math.sqrt(config.head_dim), k, v))
    is_decoding = "k" in cache
    k, v = remember(cache, "k", k, inputs.positions), remember(cache, "v", v, inputs.positions)
    if is_decoding:
        y = plain_attention(q, k, v, visible(config, inputs.history, inputs.positions, jnp.arange(k.shape[2]), window))
    else:
        y = ops.attend(config, inputs.tokens, q, k, v, window)
    return ops.from_heads(y, layer["attn_proj"])


def activation(x: Array) -> Array:
    return jnp.square(jax.nn.relu(x))


@jax.named_scope("mlp")
def mlp(config: Config, ops: Plain, layer: Params, x: Array, extras: Arrays) -> Array:
    hidden = ops.elementwise(activation, ops.linear(x, layer["fc"]))
    return ops.linear(hidden, layer["mlp_proj"])


def block(
    config: Config, ops: Plain, index: int, params: Params, x: Array, x0: Array, inputs: Inputs, cache: Arrays
) -> tuple[Array, Arrays, Arrays]:
    """One layer: the residual stream after it, its cache, and its extras.

    An extra is a value for each token, (B, T, ...). Training logs the mean of each, and adds it to the loss if its
    name starts with "loss/". The stock model has none.
    """
    extras: Arrays = {}
    x = mix(config, params, index, x, x0)
    x = x + attention(config, ops, params, index, norm(x), inputs, cache)
    x = x + mlp(config, ops, params["layers"][index], norm(x), extras)
    return x, cache, extras


def locate(tokens: Array, past: tuple[Cache, Array] | None) -> Inputs:
    """Place `tokens` at the start of their rows, or after what a cache holds."""
    rows, positions = jnp.indices(tokens.shape, sparse=True)
    history = jnp.asarray(tokens)
    if past:
        cache, start = past
        positions += start[:, None]
        history = cache.tokens.at[rows, positions].set(tokens, mode="drop")
    return Inputs(tokens, jnp.where(positions > 0, history[rows, positions - 1], 0), positions, history)


def forward(
    config: Config,
    ops: Plain,
    params: Params,
    tokens: Array,
    past: tuple[Cache, Array] | None = None,
    extras: Arrays | None = None,
) -> tuple[Array, Cache]:
    """The final hidden states (B, T, D) of `tokens` (B, T), and a cache. `ops` is `Plain()`, or the `Devices`.

    `past` is a cache and the position (B,) at which each row carries on from it. What the cache holds from there on is
    ignored, so rows may differ in length, and one prefix may be continued in several ways.
    A dictionary given as `extras` is filled with the layers' own, as NAME/LAYER.
    """
    inputs = locate(tokens, past)
    caches = [dict(cache) for cache in past[0].layers] if past else [{} for _ in range(config.depth)]
    x = x0 = embed(config, ops, params, inputs)
    run: Callable = block
    if ops.remat:  # store only each layer's input, and the rows that it looked up
        run = jax.checkpoint(block, static_argnums=(0, 1, 2), policy=lambda step, *_, **__: step is lax.gather_p)
    for index in range(config.depth):
        x, caches[index], own_extras = run(config, ops, index, params, x, x0, inputs, caches[index])
        if extras is not None:
            extras.update({f"{name}/{index}": value for name, value in own_extras.items()})
        if index == config.depth // 2:
            middle = x
    if config.backout:  # take away mid-depth features, which later layers needed and the prediction does not
        x = x - params["backout_lambda"] * middle
    return norm(x).astype(x0.dtype), Cache(inputs.history, caches)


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


# ======================================================================================================================
# 2. Optimizer
# ======================================================================================================================

# Polar Express (arXiv 2505.16932): five polynomials that together take every singular value close to 1.
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)


def l2_norm(x: Array, axis: int | tuple[int, int] = (-2, -1)) -> Array:
    """The Frobenius norm of each matrix, or the norm along one axis."""
    return jnp.sqrt(jnp.square(x.astype(jnp.float32)).sum(axis=axis, keepdims=True))


def orthogonalize(x: Array) -> Array:
    """Nearly the closest orthogonal matrix to each of a stack (N, rows, columns), by Newton-Schulz iteration."""
    dtype, (rows, columns) = x.dtype, x.shape[1:]
    typical_row = l2_norm(x) / math.sqrt(rows)
    x = x * (typical_row / jnp.maximum(l2_norm(x, -1), 1e-6))  # rows of equal norm converge sooner
    x = (x / (1.01 * l2_norm(x) + 1e-6)).astype(dtype)  # no singular value may start above 1
    for a, b, c in POLAR_EXPRESS:
        gram = x.mT @ x if rows > columns else x @ x.mT  # the smaller of the two
        polynomial = b * gram + c * (gram @ gram)
        x = a * x + (x @ polynomial if rows > columns else polynomial @ x)
    return x


def map_matrices(function: Callable[[Array], Array], pytree: Any) -> Any:
    """Apply a function of a stack (N, rows, columns) to every matrix in a pytree, stacking those of one shape."""
    arrays, structure = tree.flatten(pytree)
    results: dict[int, Array] = {}
    for shape in dict.fromkeys(array.shape for array in arrays):
        members = [index for index, array in enumerate(arrays) if array.shape == shape]
        stacked = jnp.stack([arrays[index] for index in members])
        stack = stacked.reshape(-1, *shape[-2:])
        home, count = jax.typeof(stack).sharding, len(stack)
        if home.mesh.empty:
            stack = function(stack)
        else:  # sharded matrices are dealt out whole, so that each is worked on by one device
            stack = jnp.pad(stack, ((0, -count % home.mesh.size), (0, 0), (0, 0)))
            dealt = jax.reshard(stack, home.update(spec=P(home.mesh.axis_names)))
            stack = jax.reshard(function(dealt), home)[:count]
        results.update(zip(members, jnp.unstack(stack.reshape(stacked.shape)), strict=True))
    return tree.unflatten(structure, [results[index] for index in range(len(arrays))])


class MuonState(NamedTuple):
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
        if x.ndim < 2:
            raise ValueError(f"Muon takes only matrices; give the weight of shape {x.shape} to another optimizer")
        return jnp.square(x).mean(axis=-1 if x.shape[-2] >= x.shape[-1] else -2, keepdims=True)

    def init(params: Any) -> MuonState:
        zeros = tree.map(jnp.zeros_like, params)
        return MuonState(zeros, tree.map(mean_square, zeros))

    def update(
        updates: Any, state: Any, params: Any = None, *, momentum: Any = 0.95, weight_decay: Any = 0.0, **_: Any
    ) -> tuple[Any, MuonState]:
        if params is None and weight_decay:
            raise ValueError("Muon's weight decay needs the params")

        def blend(old: Array, gradient: Array) -> Array:
            return momentum * old + (1 - momentum) * gradient

        def to_full_norm(x: Array) -> Array:
            """The norm that a truly orthogonal matrix would have."""
            return x * (math.sqrt(min(x.shape[-2:])) / jnp.maximum(l2_norm(x), 1e-6))

        def weight_update(x: Array, variance: Array, weight: Array) -> Array:
            u = x * lax.rsqrt(jnp.maximum(variance, 1e-10))  # NorMuon evens out the neurons, and keeps the norm
            u = u * (l2_norm(x) / jnp.maximum(l2_norm(u), 1e-10))
            # Cautious: decay only the weights that the update already moves towards zero.
            decay = jnp.where(u * weight >= 0, weight_decay * weight, 0)
            tall_scale = math.sqrt(max(1, x.shape[-2] / x.shape[-1]))  # more outputs than inputs take a larger step
            return -learning_rate * tall_scale * (u + decay)

        # Momentum with Nesterov's look-ahead; orthogonalize it; track each neuron's variance; and take the step.
        average = tree.map(blend, state.momentum, updates)
        nesterov = tree.map(lambda old, gradient: blend(old, gradient).astype(dtype), average, updates)
        direction = tree.map(to_full_norm, map_matrices(orthogonalize, nesterov))
        variance = tree.map(lambda old, x: 0.9 * old + 0.1 * mean_square(x), state.variance, direction)
        weights = updates if params is None else params  # with no decay, any will do
        return tree.map(weight_update, direction, variance, weights), MuonState(average, variance)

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


class Schedule(NamedTuple):
    """What changes from step to step. These are arguments of the compiled step, so resuming needs only the step."""

    multiplier: float  # of every learning rate
    momentum: float = 0.95  # Muon's
    weight_decay: float = 0.0  # of the layers' matrices


def make_optimizer(config: Config, rates: Rates, schedule: Schedule, dtype: str) -> optax.GradientTransformation:
    """Muon for the matrices inside the layers, and AdamW for the rest. Any optax optimizer may take their place."""
    c = math.sqrt(768 / config.width)  # the rates were tuned at a width of 768, and a wider model needs lower ones

    def adamw(rate: float, b1: float, b2: float, decay: float) -> optax.GradientTransformation:
        return optax.adamw(rate, b1, b2, eps=1e-10, weight_decay=decay)

    init, update = muon(rates.matrix_lr, dtype)
    scheduled = partial(update, momentum=schedule.momentum, weight_decay=schedule.weight_decay)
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
        "adamw": adamw(rates.scalar_lr / 100, 0.9, 0.95, 0.0),  # for a small weight that you add, such as a gain
    }
    by_group = optax.partition(groups, tree.map(lambda spec: spec.group, param_specs(config)))
    return optax.chain(by_group, optax.scale(schedule.multiplier))


# ======================================================================================================================
# 3. Train step
# ======================================================================================================================


class Batch(NamedTuple):
    inputs: Array  # (B, T)
    targets: Array  # (B, T), with -1 where nothing is trained
    weights: Array  # (B, T), of each target's loss: 1, or in RL the advantage
    extra: Any = None  # for a loss of your own: any pytree of arrays, each (B,) or (B, T, ...)


class State(NamedTuple):
    params: Params  # the float32 master weights, sharded over the devices
    moments: optax.OptState  # the optimizer state


def model_weights(state: State) -> Params:
    """The weights that are evaluated and saved as the model. They could be an average that the optimizer keeps."""
    return state.params


def token_losses(config: Config, lm_head: Array, hidden: Array, targets: Array) -> Array:
    """What training minimises, for a chunk of positions: (N, D) and (N,) give (N,). Validation does not use it."""
    scores = logits(config, lm_head, hidden, hidden.dtype)
    return cross_entropy(scores, targets)


def weighted_loss(config: Config, devices: Devices, params: Params, batch: Batch) -> tuple[Array, Arrays]:
    """One microbatch's share of the step's loss, and of the values to log. Any loss takes this form.

    Shares are added up. So that this gives a mean, the weights have been divided by the step's count of targets.
    """
    extras: Arrays = {}
    hidden, _ = forward(config, devices, params, batch.inputs, extras=extras)
    # This is (token_losses * weights).sum(), in chunks, as all of the logits at once would fill memory.
    loss = _sum_in_chunks(devices, partial(token_losses, config), params["lm_head"], hidden, batch)
    for name, value in extras.items():
        if jnp.shape(value)[:2] != batch.weights.shape:  # a mean over the microbatch would change with its size
            raise UserError(f"the extra {name} has the shape {jnp.shape(value)}; give a value for each token")
        extras[name] = jnp.einsum("bt...,bt->...", value, abs(batch.weights), precision="highest")
    return loss + sum(value.sum() for name, value in extras.items() if name.startswith("loss/")), extras


def loss_and_gradients(
    config: Config,
    devices: Devices,
    microbatch: int,
    params: Params,
    batch: Batch,
    lengths: Sequence[int] = (),
    loss: Callable = weighted_loss,
) -> tuple[Arrays, Params]:
    """A batch's "loss" and its other values to log, and the gradients. Each device adds them up over microbatches.

    Given `lengths`, rows with no weight are skipped and the others are cut to one of them. That changes only the speed.
    """
    of_rows = partial(loss, config, replace(devices, training=True))
    target_count = jnp.maximum((batch.targets >= 0).sum(), 1)
    batch = batch._replace(weights=jnp.where(batch.targets >= 0, batch.weights, 0) / target_count)
    batch, cuts = _skip_padding(devices, batch, microbatch, lengths)

    def accumulate(params: Params, own_rows: Batch, cuts: _Cuts) -> Any:
        def add(totals: Any, rows: Batch) -> Any:
            shares = jax.value_and_grad(of_rows, has_aux=True)(_tables_in_float32(config, params), rows)
            return tree.map(jnp.add, totals, shares)

        shapes = jax.eval_shape(of_rows, params, own_rows), params
        zeros = tree.map(lambda like: jnp.zeros(like.shape, jnp.float32), shapes)
        return _for_each_microbatch(add, zeros, own_rows, microbatch, cuts)

    # Each device runs `accumulate` on its own rows, with a copy of the weights that is cast to `devices.dtype`.
    (total, sums), gradients = _sum_over_devices(devices, accumulate, params, batch, cuts)
    measured = {name: value / jnp.maximum(abs(batch.weights).sum(), 1e-30) for name, value in sums.items()}
    if cuts:
        measured["tokens"] = devices.count * sum(math.prod(shape) * count for shape, (_, count) in cuts.items())
    return measured | {"loss": total}, gradients


def compile_train_step(
    config: Config,
    devices: Devices,
    rates: Rates,
    layout: Layout,
    *,
    metrics: bool = False,
    lengths: Sequence[int] = (),
    loss: Callable = weighted_loss,
    extra: Any = None,
) -> jax.stages.Compiled:
    """The program `state, loss = step(state, batch, schedule)`, which consumes the state that it is given.

    With `metrics`, the loss comes in a dictionary of numbers that `Run.record` logs. `extra` is that of any one batch.
    """

    def train_step(state: State, batch: Batch, schedule: Schedule) -> tuple[State, Array | Arrays]:
        measured, gradients = loss_and_gradients(config, devices, layout.microbatch, state.params, batch, lengths, loss)
        # Skip the update if no target has weight, as Muon would normalise its leftover momentum into a full step.
        multiplier: Any = schedule.multiplier * _counted(batch).any()
        with jax.named_scope("optimizer"):
            optimizer = make_optimizer(config, rates, schedule._replace(multiplier=multiplier), devices.dtype)
            updates, moments = _sharded_update(optimizer, gradients, state, measured["loss"])
        params: Any = optax.apply_updates(state.params, updates)
        measured["grad_norm"] = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in tree.leaves(gradients)))
        measured["lr_multiplier"] = multiplier
        return State(params, moments), measured if metrics else measured["loss"]

    return _compile_step(train_step, config, devices, layout, extra)


# ======================================================================================================================
# 4. Sampling
# ======================================================================================================================


class Model(NamedTuple):
    """A model ready to be run."""

    config: Config
    tokenizer: Tokenizer
    devices: Devices
    params: Params


class Sampling(NamedTuple):
    max_tokens: int = 256  # the calculator's tokens count too
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int | tuple[int, ...] = 0


class Reply(NamedTuple):
    tokens: list[int]  # with the end token, if the model wrote one
    sampled: list[bool]  # False where the calculator's result was forced in


def sample(scores: Array, settings: Array, uniform: Array) -> Array:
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


class Burst(NamedTuple):
    """The next N steps of decoding, which a device takes without waiting for the host. For one row, B is left out."""

    token: Any  # (B,), each row's latest token
    position: Any  # (B,), of that token
    tokens_left: Any  # (B,), before the row reaches max_tokens
    forced: Any  # (B, N), the calculator's tokens, and -1 where the model chooses
    noise: Any  # (B, N), uniform numbers for `sample`
    settings: Any  # (B, 3), for `sample`


def decode_burst(
    config: Config, devices: Devices, params: Params, cache: Cache, burst: Burst, adjust: Callable | None = None
) -> tuple[Cache, Array]:
    """The cache, and the new tokens (B, N) with -1 past each row's last. `adjust` may change the logits, given those.

    A row pauses after an end token, and after a calculator call, which the host must answer.
    """
    special = Special(*range(config.bos, config.vocab_size))
    pauses = jnp.array([*special.ends, special.python_end])
    choose = _sample_on_cpu if devices.on_cpu else sample

    def has_work(carry: Any) -> Array:
        index, running, *_ = carry
        return (index < burst.forced.shape[1]) & running.any()

    def step(carry: Any) -> Any:
        index, running, token, cache, written = carry
        # A paused row writes junk into the cache past its end, which is overwritten before anything reads it.
        hidden, cache = forward(config, devices, params, token[:, None], (cache, burst.position + index))
        scores = logits(config, params["lm_head"], hidden)[:, 0]
        drawn = choose(adjust(scores, written) if adjust else scores, burst.settings, burst.noise[:, index])
        token = jnp.where(burst.forced[:, index] >= 0, burst.forced[:, index], drawn)
        written = written.at[:, index].set(jnp.where(running, token, -1))
        return index + 1, running & (index + 1 < burst.tokens_left) & ~jnp.isin(token, pauses), token, cache, written

    start = 0, burst.tokens_left > 0, burst.token, cache, jnp.full_like(burst.forced, -1)
    *_, cache, written = lax.while_loop(has_work, step, start)
    return cache, written


def tool_output(tokenizer: Tokenizer, reply: list[int]) -> list[int]:
    """The calculator's answer to a reply that ends in <|python_start|>EXPRESSION<|python_end|>; none if it fails."""
    special = tokenizer.special
    opening = max((at for at, token in enumerate(reply[:-1]) if token >= special.bos), default=None)  # the last special
    if opening is None or reply[opening] != special.python_start:
        return []
    result = calculate(tokenizer.decode(reply[opening + 1 : -1]))
    return [] if result is None else [special.output_start, *tokenizer.encode(result), special.output_end]


class Continuation:
    """A prompt and its growing reply. `generate` repeats `plan`, `decode_burst` and `extend` until each is done.

    `keys` are numbers that name it, and are mixed into the seed. So its reply does not depend on what is beside it.
    """

    def __init__(self, prompt: list[int], sampling: Sampling, *keys: int) -> None:
        self.prompt, self.sampling, self.reply = prompt, sampling, Reply([], [])
        self.done = sampling.max_tokens == 0  # set it to end the reply early
        self._forced: list[int] = []  # the calculator's tokens that have yet to be fed in
        generator = np.random.default_rng([*np.atleast_1d(sampling.seed), *keys])
        self._noise = generator.random(sampling.max_tokens, np.float32)

    def plan(self, steps: int) -> Burst:
        """Its row of the next burst."""
        limit, temperature, top_k, top_p, _ = self.sampling
        count = len(self.reply.tokens)
        return Burst(
            token=(self.reply.tokens or self.prompt)[-1],
            position=len(self.prompt) + count - 1,
            tokens_left=limit - count,
            forced=(self._forced + [-1] * steps)[:steps],
            noise=(self._noise[count : count + steps].tolist() + [0] * steps)[:steps],
            settings=(temperature, top_k, top_p),
        )

    def extend(self, tokenizer: Tokenizer, new: list[int]) -> None:
        """Take in the tokens of a burst, which begin with any that were forced."""
        tokens, sampled = self.reply
        tokens.extend(new)
        sampled.extend(at >= len(self._forced) for at in range(len(new)))
        is_call = new[-1] == tokenizer.special.python_end
        self._forced = tool_output(tokenizer, self.prompt + tokens) if is_call else self._forced[len(new) :]
        self.done = len(tokens) == self.sampling.max_tokens or new[-1] in tokenizer.special.ends


# ======================================================================================================================
# 5. Devices
# ======================================================================================================================

_T = TypeVar("_T")
AXIS = "data"  # the mesh's one axis: it splits the rows of a batch, the master weights and the optimizer's state

_GPU_OPTIONS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,  # overlap collectives with other work
    "xla_gpu_enable_triton_gemm": False,  # cuBLAS for the matmuls
    "xla_gpu_all_gather_combine_threshold_bytes": 2**28,  # a few large collectives, and not one for each weight
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**28,
    "xla_allow_excess_precision": False,  # or XLA stores the residual stream in float32
}


@dataclass(frozen=True)
class Devices(Plain):
    """Where and how to compute. It has a fast twin of each of `Plain`'s operations, from section 6."""

    mesh: Mesh
    dtype: str  # of activations, and of the weights' working copy
    attention: str  # "splash", "cudnn" or "blocked"
    tile: int | None = None  # of the attention kernel, in place of its default
    remat: bool = False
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
    def compiler_options(self) -> Fields:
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
        options = (f", {self.matmul} matmuls" if self.matmul else "") + ", remat" * self.remat
        return f"{self.count} x {self.kind}, {self.dtype}, {self.attention} attention{options}"

    def linear(self, x: Array, weight: Array) -> Array:
        return _matmul(self, "...i,oi->...o", x, weight)

    def to_heads(self, x: Array, weight: Array, head_dim: int) -> Array:
        # With the heads in the weight's shape, a TPU writes them where Splash reads them. A CPU would copy the weight,
        # and decoding one token gains nothing by it.
        if self.attention == "splash" and x.shape[1] > 1:
            return _matmul(self, "btd,hcd->bhtc", x, weight.reshape(-1, head_dim, x.shape[-1]))
        return super().to_heads(x, weight, head_dim)

    def from_heads(self, y: Array, weight: Array) -> Array:
        _, H, T, C = y.shape
        if self.attention == "splash" and T > 1:
            return _matmul(self, "bhtc,dhc->btd", y, weight.reshape(-1, H, C))
        return super().from_heads(y, weight)

    def look_up(self, table: Array, ids: Array, dtype: Any) -> Array:
        return _cast_and_gather(table, ids, dtype)

    def elementwise(self, function: Callable[[Array], Array], x: Array) -> Array:
        """Keep only the input for the backward pass, and let JAX differentiate the function there.

        Without the barrier a TPU stores ReLU's mask instead, and packing that into bits costs as much as four matmuls.
        """
        wrapped = jax.custom_jvp(function)
        wrapped.defjvps(lambda change, _, x: jax.jvp(function, (lax.optimization_barrier(x),), (change,))[1])
        return wrapped(x)

    def attend(self, config: Config, tokens: Array, q: Array, k: Array, v: Array, window: int) -> Array:
        if not _is_banded(config):
            return super().attend(config, tokens, q, k, v, window)
        tile = self.tile_for(q.shape[2])
        if self.attention == "splash":
            return _splash_attention(q, k, v, window, tile, interpret=self.on_cpu)
        if self.attention == "cudnn":
            return _library_attention(q, k, v, window, "cudnn")
        return _blocked_attention(config, tokens, q, k, v, window, tile)


def start_jax(args: Namespace | None = None) -> None:
    """Turn on the compilation cache and join the other hosts, if any. Call it before touching a device."""
    env = os.environ
    if "XLA_CLIENT_MEM_FRACTION" not in env:  # a GPU's share is 0.75 by default, but CUDA and NCCL need under a tenth
        env.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    if "cpu" not in (platforms := env.get("JAX_PLATFORMS") or "cpu"):
        jax.config.update("jax_platforms", f"{platforms},cpu")  # for section 8; the first stays the default
    folder = Path(env.get("XDG_CACHE_HOME") or "~/.cache", "jaxchat/compiled").expanduser()
    with suppress(OSError):  # with a read-only home, compile every time
        if "JAX_COMPILATION_CACHE_DIR" not in env:
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
        for entry in Path(env.get("JAX_COMPILATION_CACHE_DIR", folder)).glob("jit_*-cache"):
            if not entry.stat().st_size:  # a full disk left it, and JAX would never write it again
                entry.unlink()
    seconds = float(env.get("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", 0.1))  # JAX's 1 leaves out a small model's
    jax.config.update("jax_persistent_cache_min_compile_time_secs", seconds)
    in_cluster = "," in env.get("TPU_WORKER_HOSTNAMES", "") or int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    if args and (in_cluster or args.coordinator or args.num_hosts or args.host_id is not None):
        with feeder("chips", "a run on several hosts") as chips:
            chips.join_hosts(args.coordinator, args.num_hosts, args.host_id)


def choose_devices(
    head_dim: int,
    dtype: str | None = None,
    among: Sequence[Any] | None = None,
    tile: int | None = None,
    memory: int | None = None,
) -> Devices:
    """A mesh of all devices, or of `among`, with the fastest dtype and attention kernel that they have."""
    among = among or jax.devices()
    platform = among[0].platform
    if jax.process_count() > 1 and not jax.distributed.is_initialized():  # or every host would write as the first
        raise UserError("this machine is one of several hosts; set JAXCHAT_COORDINATOR=auto on each of them")
    if platform == "tpu":  # in the order of their links; make_mesh refuses the GPUs of several nodes
        among = jax.make_mesh((len(among),), (AXIS,), (AxisType.Explicit,), devices=among).devices.tolist()
    mesh = Mesh(np.array(among), (AXIS,), axis_types=(AxisType.Explicit,))
    is_ampere = platform == "gpu" and capability(among[0]) >= 8
    dtype = dtype or ("bfloat16" if platform == "tpu" or is_ampere else "float32")
    if dtype == "float32" and platform != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")  # or accelerators round the factors
    local = next((device for device in among if device.process_index == jax.process_index()), among[0])
    use_cudnn = is_ampere and dtype == "bfloat16" and _has_cudnn(head_dim, local)
    if not memory and local in jax.local_devices() and (stats := local.memory_stats()):
        # Hosts must agree, as batches are sized by this. Whole MiB fit in the 32 bits that they exchange.
        memory = 2**20 * int(multihost_utils.process_allgather(np.int32(stats["bytes_limit"] >> 20)).min())
    kernel = "splash" if platform == "tpu" else "cudnn" if use_cudnn else "blocked"
    return Devices(mesh, dtype, kernel, tile, memory=memory)


def capability(gpu: Any) -> float:
    """NVIDIA's compute capability, or 0 for another maker's card."""
    found = re.match(r"\d+\.\d", str(getattr(gpu, "compute_capability", "")))
    return float(found[0]) if found else 0


def _has_cudnn(head_dim: int, gpu: Any) -> bool:
    """Compile the kernel, since support depends on the card, the cuDNN version and the head size."""
    x = ShapeDtypeStruct((1, 2, 128, head_dim), jnp.bfloat16, sharding=jax.sharding.SingleDeviceSharding(gpu))
    try:
        jax.jit(jax.grad(lambda x: _library_attention(x, x, x, 64, "cudnn").sum())).lower(x).compile()
    except (RuntimeError, ValueError) as error:
        log(f"cuDNN attention is not available, so attention will be slower: {str(error)[:200]}")
        return False
    return True


def _to_devices(array: np.ndarray, sharding: NamedSharding) -> Array:
    """Place an array that every host holds. It is copied, so the caller may go on changing it."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))


def split_rows(devices: Devices, *arrays: np.ndarray) -> list[Array]:
    return [_to_devices(array, devices.sharding(AXIS)) for array in arrays]


def to_host(array: Array) -> np.ndarray:
    """A whole copy of an array. All hosts must call this together."""
    return np.array(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))


def on_any_host(*flags: bool) -> list[bool]:
    """Whether each flag is set somewhere. It returns only when every host has called it."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def is_first_host() -> bool:
    # Asking for the process index starts a backend, which tok.py must not do.
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def row_program(body: Callable, donate: Sequence[int] = ()) -> Any:
    """Compile `body(config, devices, params, *arrays, **constants)` so that each device runs it on its own rows.

    Every device holds all of `params`. The arrays and the results are split along their first axis.
    """

    @functools.wraps(body)
    def program(config: Any, devices: Devices, params: Params, *arrays: Any, **constants: Any) -> Any:
        local = partial(body, config, devices, **constants)
        specs = (P(), *[P(AXIS)] * len(arrays))
        spread = jax.shard_map(local, mesh=devices.mesh, in_specs=specs, out_specs=P(AXIS), check_vma=False)
        return spread(params, *arrays)

    return jax.jit(program, static_argnums=(0, 1), static_argnames=body.__kwdefaults__ or (), donate_argnums=donate)


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def bucket(length: int) -> int:
    """The next of 32, 64, 128, 256, 384, 512, 768, 1024, 1536...: few shapes to compile, and little padding."""
    power = max(32, _power_of_two(length))
    return power * 3 // 4 if power > 256 and length <= power * 3 // 4 else power


def parallel_map(function: Callable[[Any], _T], items: Iterable[Any]) -> Iterator[_T]:
    """`map` on all cores, in order, reading only a little ahead. For work that releases the GIL, as tiktoken does."""
    workers = os.cpu_count() or 1
    with ThreadPoolExecutor(workers) as pool:
        waiting: list[Future[_T]] = []
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > 2 * workers:
                yield waiting.pop(0).result()
        yield from (future.result() for future in waiting)


# ---- The weights and the optimizer state


def _weight_sharding(devices: Devices, shape: tuple[int, ...]) -> NamedSharding:
    """Each matrix is split by rows. One that is tiny, or whose rows do not divide, is whole on every device."""
    if len(shape) < 2 or min(shape[-2:]) < 16 or shape[-2] % devices.count:
        return devices.sharding()
    return devices.sharding(*[None] * (len(shape) - 2), AXIS, None)


def param_shapes(config: Config, devices: Devices) -> Params:
    return tree.map(
        lambda spec: ShapeDtypeStruct(spec.shape, jnp.float32, sharding=_weight_sharding(devices, spec.shape)),
        param_specs(config),
    )


def state_shapes(config: Config, devices: Devices) -> State:
    params = param_shapes(config, devices)
    with jax.set_mesh(devices.mesh):  # without it, JAX 0.12 forgets that Adam's averages are split as the weights are
        moments = jax.eval_shape(make_optimizer(config, Rates(), Schedule(1.0), devices.dtype).init, params)

    def describe(like: Any) -> ShapeDtypeStruct:
        spec = like.sharding.spec if like.ndim and like.sharding else ()  # Adam's step counts have no sharding
        return ShapeDtypeStruct(like.shape, like.dtype, sharding=devices.sharding(*spec))

    return State(params, tree.map(describe, moments))


def make_state(
    config: Config, devices: Devices, checkpoint: Checkpoint | None = None, seed: int = 0, rates: Rates | None = None
) -> State:
    """A checkpoint's weights and optimizer state on the devices. Whatever is missing starts fresh.

    `rates` are for an optimizer that keeps them in its state.
    """
    shapes = state_shapes(config, devices)
    saved = checkpoint.moments if checkpoint else {}
    if saved and not _is_state_of(saved, shapes.moments):
        log("note: the checkpoint holds the state of another optimizer, so this one starts without it")
        saved = {}

    def fresh(path: Any, spec: Spec) -> Array:
        return _to_devices(np.asarray(init_weight(seed, path, spec)), _weight_sharding(devices, spec.shape))

    if checkpoint:
        check_model(checkpoint)
        weights = {name: saved.get(_TRAINED + name, weight) for name, weight in checkpoint.weights.items()}
    params = _place(weights, shapes.params) if checkpoint else tree.map_with_path(fresh, param_specs(config))
    if saved:
        return State(params, _place(saved, shapes.moments))
    init = make_optimizer(config, rates or Rates(), Schedule(1.0), devices.dtype).init
    with jax.set_mesh(devices.mesh):
        return State(params, jax.jit(init, out_shardings=tree.map(lambda x: x.sharding, shapes.moments))(params))


def _working_copy(devices: Devices, params: Params) -> Params:
    """All the weights on every device. Matrices are cast first, which halves the traffic."""
    return tree.map(lambda w: jax.reshard(w.astype(devices.dtype) if w.ndim >= 2 else w, devices.sharding()), params)


def make_model(config: Config, tokenizer: Tokenizer, devices: Devices, params: Params) -> Model:
    """A model to run, from plain arrays or from the sharded weights of a `State`."""
    if not isinstance(getattr(params["lm_head"], "sharding", None), NamedSharding):
        params = _place(named(params), param_shapes(config, devices))
    return Model(config, tokenizer, devices, jax.jit(_working_copy, static_argnums=0)(devices, params))


# ---- The step's rows


class Layout(NamedTuple):
    """The shape of a step's batch."""

    rows: int  # over all devices
    length: int
    microbatch: int  # the rows that one device takes in one forward and backward pass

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
    if not _is_banded(config):  # plain and blocked attention store their scores
        layer += 8 * config.heads * length
    elif devices.attention == "blocked":
        layer += 8 * config.heads * np.minimum(np.add(config.windows, length / 8), 0.6 * length).mean()
    token = 3 * layer + 3 * size * config.width * config.depth if devices.remat else layer * config.depth
    return fixed + head + token * rows * length < 0.93 * (devices.memory or math.inf)


def rows_at_once(devices: Devices, length: int, config: Config | None = None) -> int:
    """The default microbatch. Given the model's `config`, it is the one for training, within the device's memory."""
    if devices.on_cpu or not (config and devices.memory):
        return max(1, (1024 if devices.on_cpu else 8192) // length)  # a CPU wants it in its cache
    # A TPU wants a layer's activations in its vector memory. A GPU wants large matmuls.
    tokens = 4096 * max(1, 1536 // config.width) if devices.platform == "tpu" else 65536
    return next((rows for rows in range(tokens // length, 1, -1) if step_fits(config, devices, rows, length)), 1)


def _largest_divisor(number: int, limit: int) -> int:
    return next(size for size in range(max(1, min(number, limit)), 0, -1) if number % size == 0)


def make_layout(
    devices: Devices, rows: int, length: int, microbatch: int | None, flag: str, config: Config | None = None
) -> Layout:
    """Spread `rows` over the devices, in the microbatch that is given or that fits. `flag` set the rows, for errors."""
    if rows % (unit := devices.count * (microbatch or 1)):
        each = f" x --device-batch-size {microbatch}" if microbatch else ""
        raise UserError(
            f"{flag} gives {rows} rows a step, which does not divide among {devices.count} device(s){each}. A stopped "
            f"run must keep its batch, and resumes on any count of devices that divides {rows}. A new run can take "
            f"{round_up(rows, unit)} rows, which is {round_up(rows, unit) * length} tokens"
        )
    most = rows_at_once(devices, length, config)
    return Layout(rows, length, microbatch or _largest_divisor(rows // devices.count, most))


def _sum_over_devices(devices: Devices, local: Callable, params: Params, batch: Batch, cuts: _Cuts) -> Any:
    """Run `local` on each device's rows, with a working copy of `params`, and sum its loss and gradients.

    So weights cross between devices once before the microbatches, and gradients once after them.
    """
    specs = tree.map(lambda weight: _weight_sharding(devices, weight.shape).spec, params)

    def total(gradient: Array, spec: P) -> Array:
        if AXIS not in spec:
            return lax.psum(gradient, AXIS)
        return lax.psum_scatter(gradient, AXIS, scatter_dimension=gradient.ndim - 2, tiled=True)

    # With check_vma on, JAX would sum each microbatch's gradients over the devices by itself.
    @jax.shard_map(mesh=devices.mesh, in_specs=(P(), P(AXIS), P()), out_specs=(P(), specs), check_vma=False)
    def on_each_device(*arguments: Any) -> tuple[Array, Params]:
        loss, gradients = local(*arguments)
        return lax.psum(loss, AXIS), tree.map(total, gradients, specs)

    return on_each_device(_working_copy(devices, params), batch, cuts)


# For each shape of microbatch, as (rows, length): a device's first row in that shape, and how many microbatches follow.
_Cuts = dict[tuple[int, int], tuple[Array, Array]]


def _counted(batch: Batch) -> Array:
    """The positions (B, T) whose target has weight, in this batch or in one that its `extra` holds."""
    counted = (batch.weights != 0) & (batch.targets >= 0)
    for part in tree.leaves(batch.extra, is_leaf=lambda node: isinstance(node, Batch)):
        if isinstance(part, Batch):
            counted |= _counted(part)
    return counted


def _skip_padding(devices: Devices, batch: Batch, microbatch: int, lengths: Sequence[int]) -> tuple[Batch, _Cuts]:
    """Deal the rows out to the devices, longest first, and plan microbatches that reach each row's last weight.

    The model looks only backwards, so what follows that position changes nothing. All devices get the same plan.
    """
    if not lengths:
        return batch, {}
    rows, full = batch.inputs.shape
    whole = jax.reshard(batch, devices.sharding())
    needs = jnp.where(_counted(whole), jnp.arange(1, full + 1), 0).max(axis=1)
    order = jnp.argsort(-needs).reshape(-1, devices.count).T.ravel()
    cuts, first = {}, jnp.int32(0)
    for length, shorter in pairwise(sorted({full, *lengths, 0}, reverse=True)):
        size = min(microbatch * full // length, rows // devices.count)  # as many tokens as a full microbatch
        left = jnp.maximum((needs > shorter).sum() - first * devices.count, 0)
        count = -(-left // (size * devices.count))
        cuts[size, length] = first, count
        first += size * count
    return jax.reshard(tree.map(lambda array: array[order], whole), devices.sharding(AXIS)), cuts


def _for_each_microbatch(add: Callable, totals: Any, rows: Batch, microbatch: int, cuts: _Cuts) -> Any:
    """`totals = add(totals, microbatch)`, for each microbatch of a device's rows."""
    if not cuts:
        microbatches = tree.map(lambda array: array.reshape(-1, microbatch, *array.shape[1:]), rows)
        return lax.scan(lambda totals, rows: (add(totals, rows), None), totals, microbatches)[0]

    def add_one(size: int, length: int, first: Array, index: Array, totals: Any) -> Any:
        def take(array: Array) -> Array:
            array = array[:, :length] if array.ndim > 1 else array
            return array.take(first + index * size + jnp.arange(size), 0, fill_value=0)  # so past the last, no weight

        return add(totals, tree.map(take, rows))

    for shape, (first, count) in cuts.items():
        totals = lax.fori_loop(0, count, partial(add_one, *shape, first), totals)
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


def _sharded_update(optimizer: Any, gradients: Params, state: State, loss: Array) -> tuple[Params, optax.OptState]:
    """`optimizer.update(gradients, state.moments, state.params)`, for any optax optimizer."""
    update = partial(optax.with_extra_args_support(optimizer).update, value=loss)  # some ask for the loss
    try:
        return update(gradients, state.moments, state.params)
    except Exception:  # it was not written for sharded arrays, so the compiler must choose; another error comes again
        shardings = tree.map(lambda array: jax.typeof(array).sharding, (state.params, state.moments))
        return jax.sharding.auto_axes(update, out_sharding=shardings)(gradients, state.moments, state.params)


def _compile_step(step: Callable, config: Config, devices: Devices, layout: Layout, extra: Any) -> jax.stages.Compiled:
    """Compile for these shapes and shardings. The new state is written over the old one."""
    check_causal(config)
    state = state_shapes(config, devices)
    kinds = (jnp.int32, jnp.int32, jnp.float32)
    batch = Batch._make([*(ShapeDtypeStruct(layout.shape, x, sharding=devices.sharding(AXIS)) for x in kinds), extra])
    outputs = tree.map(lambda like: like.sharding, state), devices.sharding()
    with jax.set_mesh(devices.mesh):
        program = jax.jit(step, donate_argnums=0, out_shardings=outputs)
        compiled = program.lower(state, batch, Schedule(1.0)).compile(devices.compiler_options)
    if compiled.input_shardings[0][2].weight_decay is None:  # JAX drops an argument that nothing reads
        log("warning: the optimizer does not read schedule.weight_decay, so --weight-decay does nothing")
    if type(state.moments) is tuple and any(hasattr(link, "z") for link in state.moments[:-1]):
        raise UserError("a schedule-free optimizer's updates must not be scaled; return it in place of the whole chain")
    return compiled


# ======================================================================================================================
# 6. Kernels
# ======================================================================================================================

# Each function here computes what plain code would, for any model. It only does so in the way that a device likes.


def _matmul(devices: Devices, axes: str, x: Array, weight: Array) -> Array:
    """`einsum` of activations and a layer's matrix, in the matrix's dtype."""
    x, is_cpu_linear = x.astype(weight.dtype), devices.on_cpu and axes == "...i,oi->...o"
    if devices.training and devices.matmul:
        return load_tool("chips", "--matmul").fp8_matmul(axes, x, weight)
    if is_cpu_linear and devices.training:
        return _cpu_linear(x, weight)
    if is_cpu_linear and 1 < math.prod(x.shape[:-1]) <= 64:
        # A CPU repacks a matmul's second operand, which takes longer than multiplying a few rows. So they go second,
        # and the barrier keeps XLA from swapping them back.
        columns = lax.optimization_barrier(jnp.inner(weight, lax.collapse(x, 0, -1)))
        return columns.T.reshape(*x.shape[:-1], -1)
    return jnp.einsum(axes, x, weight)


@jax.custom_vjp
def _cpu_linear(x: Array, weight: Array) -> Array:
    return jnp.inner(x, weight)


def _cpu_gradients(factors: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """A CPU transposes a matmul's first factor, slowly, so the narrower one goes first. The barrier keeps it there."""
    x, weight = factors
    if gradient.shape[-1] <= x.shape[-1]:
        return gradient @ weight, jnp.einsum("...o,...i->oi", gradient, x)
    transposed = lax.collapse(x, 0, -1).T @ lax.collapse(gradient, 0, -1)
    return gradient @ weight, lax.optimization_barrier(transposed).T


_cpu_linear.defvjp(lambda *factors: (jnp.inner(*factors), factors), _cpu_gradients)


def _blocked_attention(config: Config, tokens: Array, q: Array, k: Array, v: Array, window: int, size: int) -> Array:
    """Plain attention on `size` queries at a time, each against only the keys that they could see."""
    T = q.shape[2]
    blocks = []
    for first in range(0, T, size):
        last, oldest = min(first + size, T), max(0, first - window)
        seen = visible(config, tokens, jnp.arange(first, last)[None], jnp.arange(oldest, last), window)
        blocks.append(plain_attention(q[:, :, first:last], k[:, :, oldest:last], v[:, :, oldest:last], seen))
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


def _library_attention(q: Array, k: Array, v: Array, window: int, implementation: Any) -> Array:
    local = (window, 0) if window < q.shape[2] - 1 else None
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    # Without is_causal, cuDNN's window lets a position see the future (jax-ml/jax#39576).
    y = jax.nn.dot_product_attention(
        q, k, v, scale=1.0, is_causal=True, local_window_size=local, implementation=implementation
    )
    return y.swapaxes(1, 2)


def _tables_in_float32(config: Config, weights: Params) -> Params:
    """Cast the tables and the head to float32, so that their gradients are summed in float32.

    In bfloat16, a row's gradient would stop growing after 256 uses. `look_up` casts back, and the two casts cancel.
    """

    def widen(path: Any, weight: Array, spec: Spec) -> Array:
        is_table = array_name(path).startswith("tables.") or spec.group in ("wte", "value", "lm_head")
        return weight.astype(jnp.float32) if is_table else weight

    return tree.map_with_path(widen, weights, param_specs(config))


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _cast_and_gather(table: Array, ids: Array, dtype: Any) -> Array:
    """Casting comes first, so that a float32 copy of the table never has to exist."""
    return table.astype(dtype)[ids]


@_cast_and_gather.defjvp
def _gather_and_cast(dtype: Any, inputs: tuple[Array, Array], changes: tuple[Array, Any]) -> tuple[Array, Array]:
    # The barrier keeps a TPU from merging the cast with the caller's reshapes, which makes for a slower copy.
    return inputs[0].astype(dtype)[inputs[1]], lax.optimization_barrier(changes[0][inputs[1]].astype(dtype))


_CHUNK_POSITIONS = 8192


def _in_chunks(devices: Devices, *arrays: Array) -> list[Array]:
    """Regroup (B, T, ...) as (chunks, positions, ...)."""
    # A CPU wants a chunk's logits in its cache. A TPU wants few chunks, as each adds to the head's whole gradient.
    size = _largest_divisor(math.prod(arrays[0].shape[:2]), 256 if devices.on_cpu else _CHUNK_POSITIONS)
    return [array.reshape(-1, size, *array.shape[2:]) for array in arrays]


def _sum_in_chunks(devices: Devices, losses: Callable, lm_head: Array, hidden: Array, batch: Batch) -> Array:
    """`(losses(lm_head, hidden, batch.targets) * batch.weights).sum()`, a chunk of positions at a time.

    JAX takes each chunk's gradient while its logits exist, so they are neither stored nor computed twice.
    """

    def chunk_loss(lm_head: Array, hidden: Array, targets: Array, weights: Array) -> Array:
        return (losses(lm_head, hidden, targets) * weights).sum()

    def with_gradients(lm_head: Array, hidden: Array, batch: Batch) -> tuple[Array, tuple[Array, Array]]:
        def add(totals: Any, chunk: list[Array]) -> Any:
            loss, (d_head, d_hidden) = jax.value_and_grad(chunk_loss, (0, 1))(narrow, *chunk)
            return (totals[0] + loss, totals[1] + d_head), d_hidden

        narrow, zeros = lm_head.astype(hidden.dtype), (jnp.zeros(()), jnp.zeros(lm_head.shape, jnp.float32))
        (loss, d_head), d_hidden = lax.scan(add, zeros, _in_chunks(devices, hidden, batch.targets, batch.weights))
        return loss, (d_head, d_hidden.reshape(hidden.shape))

    total = jax.custom_vjp(lambda *arguments: with_gradients(*arguments)[0])
    total.defvjp(with_gradients, lambda gradients, scale: (*((scale * d).astype(d.dtype) for d in gradients), None))
    return total(lm_head, hidden, batch)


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
        return tokens[jnp.arange(len(tokens)), sample(best, settings.at[:, 1].set(0), noise)]

    def among_all() -> Array:
        return sample(scores, jnp.where(is_small[:, None], jnp.array([0, 0, 1]), settings), noise)

    def skip() -> Array:
        return jnp.zeros(len(scores), jnp.int32)

    return jnp.where(is_small, lax.cond(is_small.any(), among_best, skip), lax.cond(is_small.all(), skip, among_all))


# ======================================================================================================================
# 7. Batched inference
# ======================================================================================================================


def target_log_probs(config: Config, devices: Devices, params: Params, batch: Batch) -> Array:
    """The log-probability (B, T) of each target, and 0 where there is none. This one is for use inside a loss."""

    @jax.checkpoint  # so that a gradient stores no logits
    def of_chunk(chunk: list[Array]) -> Array:
        hidden, targets = chunk
        return jnp.where(targets >= 0, -cross_entropy(logits(config, params["lm_head"], hidden), targets), 0)

    hidden, _ = forward(config, devices, params, batch.inputs)
    return lax.map(of_chunk, _in_chunks(devices, hidden, batch.targets)).reshape(batch.targets.shape)


_log_probs = row_program(target_log_probs)


def log_probs(model: Model, batch: Batch) -> Array:
    """`target_log_probs` under a model, compiled, with the rows spread over its devices."""
    return _log_probs(model.config, model.devices, model.params, batch)


def bits_per_byte(model: Model, rows: Sequence[Row], layout: Layout, lengths: Sequence[int] = ()) -> float:
    """Loss per byte of text, which compares across tokenizers. Special and untrained tokens do not count.

    Each batch is padded to the shortest of `lengths` that holds it, or else to the layout's.
    """
    sizes = np.array([*map(len, model.tokenizer.pieces), *[0] * len(Special._fields)])  # so target -1 has none either
    count = layout.microbatch * model.devices.count
    rows = sorted(rows, key=_row_length, reverse=True)
    nats = total_bytes = 0.0
    for first in progress(range(0, len(rows), count), desc="validating", leave=False):
        length = min((fit for fit in lengths if fit >= _row_length(rows[first])), default=layout.length)
        batch = make_batch(model.devices, rows[first : first + count], (count, length))
        own_bytes = sizes[to_host(batch.targets)]
        nats -= to_host(log_probs(model, batch))[own_bytes > 0].sum(dtype=np.float64)
        total_bytes += own_bytes.sum()
    return float(nats / (math.log(2) * max(total_bytes, 1)))


def score_tokens(model: Model, tokens: Sequence[int]) -> np.ndarray:
    """The loss, in nats, of each token after the first."""
    batch = make_batch(model.devices, [[Example(np.array(tokens))]], (model.devices.count, bucket(len(tokens) - 1)))
    return -to_host(log_probs(model, batch))[0, : len(tokens) - 1]


def score(model: Model, text: str) -> np.ndarray:
    """The loss, in nats, of each token of a text, given BOS and the tokens before it."""
    return score_tokens(model, [model.config.bos, *model.tokenizer.encode(text)])


@row_program
def prefill(config: Config, devices: Devices, params: Params, tokens: Array) -> Cache:
    return forward(config, devices, params, tokens)[1]


def fill_cache(model: Model, prompts: Sequence[Sequence[int]], rows: int, length: int = 0) -> Cache:
    """The cache of these prompts, padded to `rows` rows, and to `length` or else a bucket."""
    config, _, devices, params = model
    if not can_decode(config):
        raise UserError(
            "this model gives other logits from its cache than from a full pass, so it cannot sample, chat or take "
            "CORE. A layer that reads earlier positions must keep them with `remember`, in common.py"
        )
    tokens = np.zeros((rows, length or bucket(max(map(len, prompts)))), np.int32)
    for row, prompt in enumerate(prompts):
        tokens[row, : len(prompt)] = prompt
    return prefill(config, devices, params, *split_rows(devices, tokens))


@row_program
def widen(config: Config, devices: Devices, _: Params, cache: Cache, *, copies: int = 1, capacity: int = 0) -> Cache:
    """Repeat each row of a cache, and pad or crop it to `capacity` positions."""

    def resize(array: Array) -> Array:
        room = [(0, 0, 0)] * array.ndim
        room[1 if array is cache.tokens else 2] = (0, capacity - cache.tokens.shape[1], 0)  # the axis of positions
        return lax.pad(jnp.repeat(array, copies, axis=0), jnp.zeros((), array.dtype), room)

    return tree.map(resize, cache)


decode = row_program(decode_burst, donate=[3])


def advance(model: Model, cache: Cache, rows: Sequence[Continuation | None], steps: int, adjust: Any = None) -> Cache:
    """Add from one to `steps` tokens to each row that is not done. The cache has a slot for each, with room for them.

    `adjust` is `decode_burst`'s, as a `jax.tree_util.Partial` whose arrays are split by rows.
    """
    config, tokenizer, devices, params = model
    running = {slot: row for slot, row in enumerate(rows) if row and not row.done}
    # A free slot takes no token. It has a running row's settings, so that it gives the sampler no more to do.
    idle = running[min(running)].plan(steps)._replace(token=0, position=0, tokens_left=0)
    plans = [running[slot].plan(steps) if slot in running else idle for slot in range(len(rows))]
    arrays = map(np.array, zip(*plans, strict=True), ["int32"] * 4 + ["float32"] * 2)
    cache, written = decode(config, devices, params, cache, Burst(*split_rows(devices, *arrays)), adjust)
    new = to_host(written).tolist()
    for slot, row in running.items():
        row.extend(tokenizer, [token for token in new[slot] if token >= 0])
    return cache


def cache_room(config: Config, devices: Devices) -> int:
    """Bytes for a cache on each device: a third of what the weights leave, as growing one holds two for a moment.

    It is not the memory that happens to be free, since every host and every resumed run must make the same batches.
    """
    if not devices.memory:
        return 2**29
    return (devices.memory - jnp.dtype(devices.dtype).itemsize * count_params(config)) // 3


def prompts_that_fit(config: Config, devices: Devices, room: int, length: int, samples: int = 1) -> int:
    """How many prompts fit in `room` bytes of cache on each device, when each gets `samples` rows of `length`."""
    token_bytes = 2 * config.depth * config.kv_heads * config.head_dim * jnp.dtype(devices.dtype).itemsize
    fitting = room // (samples * token_bytes * bucket(length))
    each = max(1, min(fitting, 64 // samples if devices.on_cpu else 64))
    return devices.count * 2 ** int(math.log2(each))


_BURST = 16  # steps


def _complete(model: Model, groups: list[list[Continuation]], give_up: threading.Event) -> int:
    """Decode one batch to its end. The rows of a group share a prompt, which is run once."""
    config, _, devices, _ = model
    rows, copies = [*chain(*groups)], len(groups[0])
    count = devices.count * _power_of_two(math.ceil(len(groups) / devices.count))
    slots = rows + [None] * (count * copies - len(rows))
    cache = fill_cache(model, [group[0].prompt for group in groups], count)
    # A CPU spends much of a batch's step on reading the cache, so there it starts small, and grows.
    grows = devices.on_cpu and len(slots) > devices.count
    while (running := [row for row in rows if not row.done]) and not give_up.is_set():
        soon = max(32, *(len(row.reply.tokens) + _BURST for row in running)) if grows else sys.maxsize
        capacity = bucket(max(len(row.prompt) + min(soon, row.sampling.max_tokens) for row in running))
        if copies > 1 or capacity > cache.tokens.shape[1]:
            cache, copies = widen(config, devices, {}, cache, copies=copies, capacity=capacity), 1
        cache = advance(model, cache, slots, _BURST)
    return len(groups)


def generate(model: Model, prompts: Sequence[list[int]], sampling: Sampling, samples: int = 1) -> list[list[Reply]]:
    """`samples` replies to each of any number of prompts, in batches whose cache fits in memory.

    A prompt's place and the seed fix its random numbers, so neither the batch nor the devices change a reply.
    All hosts call this together, and all get every reply.
    """
    config, _, devices, _ = model
    groups = [
        [Continuation(prompt, sampling, at, copy) for copy in range(samples)] for at, prompt in enumerate(prompts)
    ]
    waiting = sorted(groups, key=lambda group: -len(group[0].prompt))  # like lengths waste less
    room = cache_room(config, devices)
    if devices.on_cpu:  # a step reads the weights and the cache, so past twice the weights' size it gains little speed
        room = min(room, max(2**25, 8 * count_params(config)))
    batches, give_up = [], threading.Event()
    while waiting:
        size = prompts_that_fit(config, devices, room, len(waiting[0][0].prompt) + sampling.max_tokens, samples)
        batches.append(waiting[:size])
        del waiting[:size]
    # Most of a step on a CPU uses one core, so two batches run at a time.
    with ThreadPoolExecutor(2) as pool, ExitStack() as on_exit:
        on_exit.callback(give_up.set)  # or Ctrl-C would wait for whole batches
        each = pool.map if devices.on_cpu and devices.count == 1 else map
        done = each(partial(_complete, model, give_up=give_up), batches)
        list(progress(done, total=len(batches), desc="generating", leave=False, delay=2))
    return [[row.reply for row in group] for group in groups]


def samples(model: Model, prompts: Sequence[list[int]]) -> list[str]:
    """Three of the prompts, spread evenly, with greedy continuations. A model that cannot decode still trains."""
    prompts = prompts[:: len(prompts) // 3 or 1][:3] if can_decode(model.config) else []
    groups = zip(prompts, generate(model, prompts, Sampling(48, temperature=0)), strict=True)
    return [model.tokenizer.decode(prompt[1:] + reply.tokens) for prompt, (reply,) in groups]


# ======================================================================================================================
# 8. Checks
# ======================================================================================================================

# The machine's tricks rest on facts about the model, which an edit may change. So each is checked by value, once.


def _cpu() -> Any:
    return jax.local_devices(backend="cpu")[0]


def _on_host(function: Callable, config: Config, *arrays: Any) -> Any:
    """Run in float32 on the CPU, which gives the same numbers on any machine. A thread keeps it out of any trace."""
    # It runs once, so only compiling takes time.
    program = jax.jit(function, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})

    def run() -> Any:
        return jax.device_get(program(config, *jax.device_put(arrays, _cpu())))

    return next(parallel_map(operator.call, [run]))


def _agree(one: Any, other: Any) -> bool:
    """Rounding in float32 moves them by under a tenth of this."""
    return np.shape(one) == np.shape(other) and np.allclose(one, other, rtol=0, atol=3e-4 * np.abs(one).max())


@functools.cache
def _is_banded(config: Config) -> bool:
    """Whether plain attention is what the kernels compute: a softmax over the window, and no other mask or term."""

    def both(config: Config, tokens: Array, q: Array, k: Array, v: Array) -> Any:
        ours = [Plain().attend(config, tokens, q, k, v, window) for window in {*config.windows}]
        return ours, [_library_attention(q, k, v, window, "xla") for window in {*config.windows}]

    length = min(config.context, 4096)
    qkv = np.random.default_rng(0).normal(size=(3, 1, 2, length, 16))
    tokens = config.vocab_size - 1 - np.arange(length)[None] % 13  # every special token, and a few others
    if not (is_banded := _agree(*_on_host(both, config, tokens, *qkv))):
        log("note: the attention kernels cannot follow your edit, so attention runs your own code, more slowly")
    return is_banded


def _probe(config: Config, params: Params) -> Array:
    """Sixteen logits at each position of two rows that part at 13. Then each cache takes the other's next five."""
    config = replace(config, short_window=5, window_pattern="SL")  # so that a window's edge shows in so few tokens
    tokens = jnp.array([[*b"The people in our world"], [*b"The people inside a car"]]).at[:, ::16].set(config.bos)
    hidden, cache = forward(config, Plain(), params, tokens)
    again, _ = forward(config, Plain(), params, tokens[::-1, 13:18], (cache, jnp.array([13, 13])))
    return logits(config, params["lm_head"], jnp.hstack([hidden, again]))[..., 97:113]  # the letters a to p


@functools.cache
def _probe_layers(config: Config) -> np.ndarray:
    """With random weights, since a part whose weights start at zero would not show."""
    rng = np.random.RandomState(0)  # which NumPy promises never to change

    @functools.cache  # the layers share their arrays, which keeps a large model's check small
    def noise(last_key: Any, shape: tuple[int, ...]) -> Array:
        values = np.resize(rng.randn(10_007).astype(np.float32), shape)
        return jax.device_put(values / math.sqrt(shape[-1]) if len(shape) > 1 else 0.7 + 0.1 * values, _cpu())

    return _on_host(_probe, config, tree.map_with_path(lambda path, x: noise(path[-1], x.shape), param_specs(config)))


def check_causal(config: Config) -> None:
    if not _agree(*_probe_layers(config)[:, :13]):
        raise UserError(
            "this model sees the future: changing a later token changed earlier logits, so its loss would mean "
            "nothing. Let each position read only itself and those before it"
        )


def can_decode(config: Config) -> bool:
    """Whether the cache gives the logits that a full pass does."""
    scores = _probe_layers(config)
    return _agree(scores[1, 13:18], scores[0, 23:])


def own_logits(config: Config, weights: dict[str, np.ndarray]) -> list[float]:
    """What this code makes of these weights."""
    params = tree.map_with_path(lambda path, _: weights[array_name(path)], param_specs(config))
    return _on_host(_probe, config, params)[0, :23].ravel().tolist()


def _signature(checkpoint: Checkpoint) -> list[Any]:
    """Stored with weights, so that other code shows. While some are still near zero, only random ones show it."""
    config = checkpoint.config
    return [config.windows, own_logits(config, checkpoint.weights), _probe_layers(config)[0, :23].tolist()]


def check_model(checkpoint: Checkpoint, other_code: bool = False) -> None:
    """Refuse weights that were trained as another model. It starts JAX, so loading leaves it until hosts have met."""
    check_causal(checkpoint.config)
    if checkpoint.probe and not (other_code or all(map(_agree, checkpoint.probe, _signature(checkpoint)))):
        raise UserError(
            f"{checkpoint.folder} was trained by other model code: {__file__} turns its weights into other logits. "
            "Open it with the code that trained it or, if you mean this, add --other-code"
        )


# ======================================================================================================================
# 9. Tokenizer
# ======================================================================================================================

# {"role": ..., "content": a string, or a list of parts}. A part has a type and a text, and may have "train": False.
Message = Fields
# nanochat's. It is what a tokenizer file means if it names no pattern, so for another, edit tok.py.
SPLIT_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
PORTABLE_PATTERN = SPLIT_PATTERN.replace("{1,2}", "")  # llama.cpp has no rule for pairs of digits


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
    trained: Any = True  # which tokens are targets: an array, or True for all
    weight: float = 1.0  # of each target's loss; in RL, the advantage


def _parts(content: Any) -> list[Fields]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def is_trained(content: Any) -> bool:
    return not content or any(part.get("train", True) for part in _parts(content))


def said(content: Any) -> str:
    """The trained text of a reply, without its calculator calls."""
    return "".join(part["text"] for part in _parts(content) if part["type"] == "text" and part.get("train", True))


class Tokenizer:
    """Byte-level BPE. `pieces` holds each token's bytes: the 256 single bytes, then the merges."""

    def __init__(self, pieces: Sequence[bytes], pattern: str = SPLIT_PATTERN) -> None:
        self.pieces, self.pattern = list(pieces), pattern
        self.vocab_size = len(pieces) + len(Special._fields)
        self.special = Special(*range(len(pieces), self.vocab_size))
        self.encoding = tiktoken.Encoding(
            "jaxchat",
            pat_str=pattern,
            mergeable_ranks={piece: rank for rank, piece in enumerate(pieces)},
            special_tokens={f"<|{name}|>": token for name, token in self.special._asdict().items()},
        )

    def serialize(self) -> bytes:
        """tiktoken's rank format. Another pattern goes first, so that a reader that would ignore it fails instead."""
        header = b"" if self.pattern == SPLIT_PATTERN else f"# pattern {json.dumps(self.pattern)}\n".encode()
        return header + b"".join(b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(self.pieces))

    @property
    def fingerprint(self) -> str:
        return digest(self.serialize())

    def encode_to_array(self, text: str) -> np.ndarray:
        """The tokens of ordinary text: a special token's name gets no special treatment."""
        try:
            return self.encoding.encode_to_numpy(text, disallowed_special=())
        except UnicodeEncodeError:
            raise UserError("the text holds bytes that are not valid Unicode; pass it as UTF-8") from None
        except ValueError:  # tiktoken's matcher gives up on runs of about a million spaces
            if (half := len(text) // 2) < 500:
                raise
            return np.append(self.encode_to_array(text[:half]), self.encode_to_array(text[half:]))

    def encode(self, text: str) -> list[int]:
        return self.encode_to_array(text).tolist()

    def decode(self, tokens: Sequence[int]) -> str:
        return self.encoding.decode(tokens)

    def render(self, messages: Sequence[Message]) -> Example:
        """A conversation's tokens. Only what the assistant itself writes is trained."""
        special = self.special
        tokens, trained, preamble = [special.bos], [False], ""

        def add(span: list[int], is_target: bool) -> None:
            tokens.extend(span)
            trained.extend([is_target] * len(span))

        for message in messages:
            role, content = message["role"], message["content"]
            if role == "system":
                preamble = content + "\n\n"
            elif role == "user":
                add([special.user_start, *self.encode(preamble + content), special.user_end], False)
                preamble = ""
            else:
                add([special.assistant_start], False)
                for part in _parts(content):
                    span = self.encode(part["text"])
                    if part["type"] == "python":
                        span = [special.python_start, *span, special.python_end]
                    elif part["type"] == "python_output":
                        span = [special.output_start, *span, special.output_end]
                    add(span, part["type"] != "python_output" and part.get("train", True))
                add([special.assistant_end], is_trained(content))
        return Example(np.array(tokens, np.int32), np.array(trained))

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
    path, pattern = Path(path), SPLIT_PATTERN
    if path.is_dir():
        path = _file([*_checkpoint_folders(path), path][0], _TOKENIZER)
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
    # Outside quotes, commas that group digits in threes are dropped. Any other comma is an error.
    quoted_or_grouped = r"""('[^']*'|"[^"]*")|(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!\d)"""
    expression = re.sub(quoted_or_grouped, lambda match: match[1] or match[0].replace(",", ""), expression)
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
    """Rows of up to T + 1 tokens, padded to `shape`."""
    tokens, trained, weights = (np.zeros((shape[0], shape[1] + 1), kind) for kind in ("int32", "bool", "float32"))
    for index, row in enumerate(rows):
        end = 0
        for example in row:
            at = index, slice(end, end := end + len(example.tokens))
            tokens[at], trained[at], weights[at] = example
    targets = np.where(trained, tokens, -1)
    return Batch(*split_rows(devices, tokens[:, :-1], targets[:, 1:], (weights * trained)[:, 1:]))


def shuffled(items: Sequence[_T], seed: int) -> list[_T]:
    return [items[index] for index in np.random.default_rng(seed).permutation(len(items))]


@functools.lru_cache(maxsize=32)  # one or two epochs of each source of a mixture
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def draw(items: Sequence[_T], count: int, step: int, seed: int) -> list[_T]:
    """The `count` items that a step takes. Each epoch goes through all of them, in an order of its own."""
    size, positions = len(items), range(step * count, (step + 1) * count)
    return [items[_permutation(size, seed, position // size)[position % size]] for position in positions]


def best_fit(examples: Iterable[Example], capacity: int, *, crop: bool) -> Iterator[Row]:
    """Fill each row with the longest example in a buffer that fits, again and again. Only lengths are read.

    When none fits, `crop` fills the rest with the start of the shortest and drops its tail. The buffer takes more
    examples while it holds under 1,000: nanochat's 128 at a time when cropping.
    """
    incoming = iter(examples)
    buffer: list[Example] = []  # sorted by length, and the oldest first among equals
    lengths: list[int] = []
    row: Row = []
    room = capacity
    while True:
        for example in islice(incoming, round_up(max(0, 1000 - len(buffer)), 128 if crop else 1)):
            at = bisect.bisect_right(lengths, len(example.tokens))
            buffer.insert(at, example)
            lengths.insert(at, len(example.tokens))
        if fitting := bisect.bisect_right(lengths, room):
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


def default_eval_tokens(context: int) -> int:
    """How many tokens validation reads: 21M at a context of 2,048, and fewer for a small model.

    The batch size has no part in it, so the same weights get the same score however they were trained.
    """
    return 5 * min(context, 2048) ** 2


def read_manifest(path: Path) -> Fields:
    """A tokens folder's tokens.json, or the progress.json of an unfinished one."""
    match manifest := read_json(path):
        case {"format": int(version)} if version != TOKENS_FORMAT:
            raise UserError(f"{path} has token format {version}; this jaxchat reads {TOKENS_FORMAT}")
        case {"format": _, "dtype": "<u2" | "<u4", "train": list(), "val": list(), "recipe": dict(), "tokenizer": _}:
            return manifest
    raise UserError(f"{path} is damaged, or was not written by tok.py; choose another folder, or tok.py --overwrite")


def read_shard(stem: Path, shard: Fields, dtype: str) -> np.ndarray:
    """A shard's tokens, if its two files are as tok.py wrote them."""
    with suppress(OSError, ValueError, LookupError):
        tokens = np.asarray(np.memmap(f"{stem}.tokens", dtype, "r"))
        ends = np.fromfile(f"{stem}.lengths", "<u4").cumsum(dtype=int)
        # The lengths have no checksum, but each document must start at a BOS of its own.
        is_parted = (tokens[ends[:-1]] == tokens[0]).all() and len(np.unique(ends)) == shard["documents"]
        if is_parted and ends[-1] == len(tokens) == shard["tokens"] and zlib.crc32(tokens.data) == shard["crc32"]:
            return tokens
    raise UserError(f"{stem}.tokens or its .lengths is damaged, missing or cut; copy them again, or run tok.py again")


class Corpus:
    """One split of a tokens folder: documents that each start with BOS, laid end to end in memory-mapped files."""

    def __init__(self, folder: Path | str, split: str) -> None:
        folder = Path(folder)
        if not (folder / "tokens.json").is_file():
            raise UserError(f"{folder} is not a finished tokens folder; tok.py --data TEXT --out DIR makes one")
        manifest = read_manifest(folder / "tokens.json")
        self.tokenizer = load_tokenizer(folder / _TOKENIZER)
        if self.tokenizer.fingerprint != manifest["tokenizer"]:
            raise UserError(f"{folder}/tokenizer.tiktoken is not the tokenizer that made these token files")
        shards = manifest[split]
        self.fingerprint = digest(json.dumps([manifest["tokenizer"], shards]).encode())
        self._stems = [folder / f"{split}_{index:05d}" for index in range(len(shards))]
        self._read = lambda index: read_shard(self._stems[index], shards[index], manifest["dtype"])
        self._starts = [0, *itertools.accumulate(shard["tokens"] for shard in shards)]
        self.size = self._starts[-1]

    @functools.cached_property
    def files(self) -> list[np.ndarray]:
        """All are checked together, and not when a paid-for run reaches each."""
        return list(parallel_map(self._read, range(len(self._stems))))

    def windows(self, length: int, seed: int, first: int = 0) -> Iterator[Row]:
        """For `--packing keep`: endless rows of BOS and a stretch of `length` tokens, shuffled, from the `first` on."""
        for index in itertools.count(first):
            [at] = draw(range(0, self.size, length), 1, index, seed)
            row, end = [Example(np.array([self.tokenizer.special.bos]))], min(at + length, self.size)
            while at < end:
                shard = bisect.bisect_right(self._starts, at) - 1
                row.append(Example(self.files[shard][at - self._starts[shard] : end - self._starts[shard]]))
                at += len(row[-1].tokens)
            yield row

    def __iter__(self) -> Iterator[Example]:
        for stem, tokens in zip(self._stems, self.files, strict=True):
            end = 0
            for length in np.fromfile(f"{stem}.lengths", "<u4").tolist():
                yield Example(tokens[end : (end := end + length)])

    def sample_rows(self, tokens: int, length: int, packing: str) -> list[Row]:
        """About `tokens` tokens to validate on, and one pass at most. Cropping keeps nanochat's order, to compare."""
        rows = best_fit(self, length + 1, crop=True) if packing == "crop" else self.windows(length, seed=0)
        return list(islice(rows, min(max(1, tokens // length), math.ceil(self.size / length))))


# ======================================================================================================================
# 11. Checkpoints
# ======================================================================================================================

_HostArrays = dict[str, np.ndarray]  # by name, such as layers.0.q
_CHECKPOINT_FORMAT = 3
MARKER = "checkpoint.msgpack"  # written last: a folder without it is not a checkpoint
_TOKENIZER = "tokenizer.tiktoken"
_FILES = ("weights.npz", "moments.npz", _TOKENIZER, MARKER)
_OWN_FILES = [name + end for name in _FILES[::-1] for end in ("", ".partial", ".new", ".new.partial")]
_TRAINED = "trained."  # names the weights that training carries on from, where `model_weights` gives others


class Base(NamedTuple):
    """What later stages inherit from pretraining."""

    total_batch_size: int
    rates: Rates
    packing: str


class Checkpoint(NamedTuple):
    config: Config
    tokenizer: Tokenizer
    base: Base
    weights: _HostArrays
    moments: _HostArrays  # the optimizer state, as mu.lm_head and so on; empty if not kept or asked for
    run: Fields  # the stage, its recipe, the step, and so on
    # These three come with loading.
    fingerprint: str = ""  # of the weights and the tokenizer
    folder: Path | None = None
    probe: Sequence[Any] = ()  # its `_signature` by the code that saved it; formats 1 and 2 have none


def named(pytree: Any) -> Fields:
    return {array_name(path): leaf for path, leaf in tree.leaves_with_path(pytree)}


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def host_arrays(pytree: Any) -> _HostArrays:
    """One array at a time, so that no device ever holds the whole state. All hosts must call this together.

    Leaves may share a name, as Adam's step counts do. One that differs from the first of its name gets its whole path.
    """
    arrays: _HostArrays = {}
    for path, leaf in tree.leaves_with_path(pytree):
        array = to_host(jax.random.key_data(leaf) if _is_key(leaf) else jnp.asarray(leaf))
        array = array.astype(np.float32) if array.dtype == jnp.bfloat16 else array  # which NumPy cannot store
        first = arrays.setdefault(array_name(path), array)
        if first is not array and not np.array_equal(first, array):
            arrays[keystr(path)] = array
    return arrays


def _is_state_of(arrays: _HostArrays, like: Any) -> bool:
    """Whether saved arrays are the state of the optimizer whose state is like this."""
    return {name for name in arrays if not name.startswith((_TRAINED, "[", "."))} == named(like).keys()


def _place(arrays: _HostArrays, like: Any) -> Any:
    """Named arrays as a pytree on the devices, with the structure, dtypes and shardings of `like`."""

    def place(path: Any, leaf: Any) -> Array:
        array = arrays.get(keystr(path), arrays[array_name(path)])
        if _is_key(leaf):
            return jax.random.wrap_key_data(_to_devices(array, leaf.sharding))
        return _to_devices(np.asarray(array, leaf.dtype), leaf.sharding)

    return tree.map_with_path(place, like)


def check_weights(config: Config, weights: _HostArrays) -> None:
    """Raise ValueError unless these are exactly the arrays that the model has."""
    expected = named(param_specs(config))
    for name in sorted(expected.keys() | weights.keys()):
        wanted, found = (arrays[name].shape if name in arrays else "absent" for arrays in (expected, weights))
        if wanted != found:
            raise ValueError(f"the weight {name} is {found}, but for this config and model code it should be {wanted}")


# A save writes NAME.new for each file, the marker last, and then renames them. Once the new marker is there, the new
# files are the checkpoint. So a kill leaves the old one or the new one, with no atomic rename of a folder.


def _file(folder: Path, name: str) -> Path:
    new = folder / f"{name}.new"
    return new if new.exists() and (folder / f"{MARKER}.new").exists() else folder / name


def _finish_renames(folder: Path) -> None:
    for name in _FILES:
        if (path := _file(folder, name)).name != name:
            path.replace(folder / name)
    _remove_files(folder, set(_OWN_FILES) - set(_FILES))  # which gives a full disk its space back


def _remove_files(folder: Path, names: Iterable[str]) -> None:
    """Remove the folder too, unless it holds others."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def save_checkpoint(folder: Path | str, checkpoint: Checkpoint) -> None:
    """Save into a new or empty folder, or over another checkpoint."""
    folder = Path(folder)
    config, tokenizer, base, weights, moments, run, *_ = checkpoint
    others = {path.name for path in folder.glob("*")} - set(_OWN_FILES)
    if others and not (folder / MARKER).exists() and folder not in _step_folders(folder.parent):
        raise UserError(f"{folder} holds {min(others)}, and is no checkpoint; choose another folder")
    for name, array in (weights | moments).items():
        if array.ndim and not np.isfinite(array).all():  # a lone number may be infinite, such as a best loss so far
            raise UserError(f"{name} is no longer finite, so {folder} was not written. Lower the learning rates.")
    record: Fields = {"format": _CHECKPOINT_FORMAT, "config": asdict(config), "run": run, "files": {}}
    record |= {"base": base._asdict() | {"rates": base.rates._asdict()}, "tokenizer": tokenizer.fingerprint}
    record["probe"] = _signature(checkpoint)
    _finish_renames(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for name, arrays in zip(_FILES, filter(None, (weights, moments)), strict=False):
            with write_atomically(folder / f"{name}.new") as file:
                np.savez(file, allow_pickle=False, **arrays)
            record["files"][name] = _npz_fingerprint(folder / f"{name}.new")
        with write_atomically(folder / f"{_TOKENIZER}.new") as file:
            file.write(tokenizer.serialize())
        with write_atomically(folder / f"{MARKER}.new") as file:
            file.write(msgpack.packb(record | {"checksum": digest(msgpack.packb(record))}))
    finally:
        _finish_renames(folder)
    _remove_files(folder, {"moments.npz"} - record["files"].keys())


def save_model(folder: Path | str, config: Config, tokenizer: Tokenizer, params: Params) -> None:
    """Save weights that were trained outside the stages, as a checkpoint that every stage accepts."""
    weights = {name: array.astype(np.float32) for name, array in host_arrays(params).items()}
    check_weights(config, weights)
    if config.vocab_size != tokenizer.vocab_size:
        raise UserError(f"vocab_size must be the tokenizer's, {tokenizer.vocab_size}; the model pads it by itself")
    base = Base(32 * config.context, Rates().suited_to(config), "keep")
    run = {"stage": "script", "step": 0, "steps": 0, "recipe": {"the stage": "script"}}
    if is_first_host():
        save_checkpoint(folder, Checkpoint(config, tokenizer, base, weights, {}, run))


def _npz_fingerprint(path: Path) -> str:
    """From the archive's table of checksums, against which reading an array checks it."""
    with zipfile.ZipFile(path) as archive:
        return digest(repr(sorted((entry.filename, entry.CRC) for entry in archive.infolist())).encode())


def _step_folders(folder: Path) -> dict[Path, int]:
    """Newest first, whole or not, with their steps."""
    steps = {path: int(path.name[5:]) for path in folder.glob("step_*/") if path.name[5:].isdigit()}
    return dict(sorted(steps.items(), key=lambda item: -item[1]))


def _checkpoint_folders(folder: Path) -> list[Path]:
    return [path for path in (folder, *_step_folders(folder)) if _file(path, MARKER).exists()]


def is_checkpoint(folder: Path) -> bool:
    """Whether it is one, or a stage's folder that holds one."""
    return bool(_checkpoint_folders(folder))


def _read_checkpoint(folder: Path, moments: bool) -> Checkpoint:
    record = msgpack.unpackb(_file(folder, MARKER).read_bytes())
    checksum = record.pop("checksum", None)  # which format 1 lacks
    if (checksum or record["format"] != 1) and checksum != digest(msgpack.packb(record)):
        raise ValueError(f"{MARKER} fails its checksum")
    if record["format"] > _CHECKPOINT_FORMAT:
        raise UserError(f"{folder} has checkpoint format {record['format']}, which needs a newer jaxchat")

    def read_arrays(name: str) -> _HostArrays:
        """Each array is read to its end before NumPy parses it, as only then is its CRC checked."""
        if _npz_fingerprint(_file(folder, name)) != record["files"][name]:
            raise ValueError(f"{name} is not the file that was saved here")
        with zipfile.ZipFile(_file(folder, name)) as archive:
            return {name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()}

    # A field that the checkpoint lacks takes its default. One that this code lacks is left to `check_model`.
    stored: Fields = {key: tuple(x) if isinstance(x, list) else x for key, x in record["config"].items()}
    config = Config(**{field.name: stored[field.name] for field in fields(Config) if field.name in stored})
    if digest(_file(folder, _TOKENIZER).read_text("utf-8-sig").encode()) != record["tokenizer"]:
        raise ValueError("tokenizer.tiktoken is not the tokenizer that these weights were trained with")
    weights = read_arrays("weights.npz")
    try:
        check_weights(config, weights)
    except ValueError as error:
        raise UserError(f"{folder} was trained by other model code than {__file__}: {error}") from None
    kept = read_arrays("moments.npz") if moments and "moments.npz" in record["files"] else {}
    base = Base(**record["base"] | {"rates": Rates(**record["base"]["rates"])})
    fingerprint = digest((record["files"]["weights.npz"] + record["tokenizer"]).encode())
    tokenizer, probe = load_tokenizer(folder), record.get("probe", ())
    return Checkpoint(config, tokenizer, base, weights, kept, record["run"], fingerprint, folder.resolve(), probe)


def _model_step(folder: Path) -> int | None:
    """The step that a finished stage hands on."""
    summary = read_json(folder / "summary.json") if (folder / "summary.json").exists() else {}
    return summary.get("model_step", summary.get("steps"))


def load_checkpoint(folder: Path | str, *, moments: bool = False) -> Checkpoint:
    """The checkpoint in `folder`. Of a stage's folder, the one that it hands on, or else its newest sound one."""
    folder = Path(folder)
    final, steps = _model_step(folder), _step_folders(folder)
    problem = f"{folder} holds no {MARKER}; give the folder that a training stage wrote, such as runs/demo/sft"
    for candidate in sorted(_checkpoint_folders(folder), key=lambda path: steps.get(path, final) != final):
        try:
            checkpoint = _read_checkpoint(candidate, moments)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # zipfile and msgpack raise many kinds
            log(f"{candidate} is damaged: {error!r}")
            problem = f"{folder} holds no sound checkpoint; copy it again"
            continue
        if candidate in steps and steps[candidate] not in (final, checkpoint.run["steps"]):
            log(f"{candidate} is from an unfinished run: step {steps[candidate]} of {checkpoint.run['steps']}")
        return checkpoint
    raise UserError(problem)


def load_model(checkpoint: Checkpoint | Path | str, dtype: str | None = None, other_code: bool = False) -> Model:
    """A checkpoint, or the folder of one, on all the devices."""
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = load_checkpoint(checkpoint)
    check_model(checkpoint, other_code)
    config, tokenizer = checkpoint[:2]
    devices = choose_devices(config.head_dim, dtype)
    return make_model(config, tokenizer, devices, _place(checkpoint.weights, param_shapes(config, devices)))


# ======================================================================================================================
# 12. Runs
# ======================================================================================================================


def checkpoint_space(config: Config, snapshots: int = 0) -> int:
    """Bytes for the two checkpoints that are kept, the one being written, and the snapshots."""
    return (3 + snapshots) * _state_bytes(config)


def is_same_work(folder: Path, stage: str, before: Fields, now: Fields, overwrite: bool) -> bool:
    """Whether to carry on with the work in `folder`, or else replace it. Each side is its "recipe", "code" and so on.

    The same recipe and code give the same bits, so `overwrite` replaces only what differs: a command can be repeated.
    """
    recipe = now["recipe"]  # a setting that only one side has came with a change of code
    changes = [
        f"{k} was {was} and is now {recipe[k]}" for k, was in before["recipe"].items() if recipe.get(k, was) != was
    ]
    edits = [key for key in now if key != "recipe" and before.get(key) != now[key]]
    if overwrite:
        return not (changes or edits)
    cure = f"to replace it, add --overwrite (with run.sh, REDO={stage})"
    if changes:
        raise UserError(f"{folder} holds another run: {'; '.join(changes)}. Choose another folder or, {cure}")
    if edits:
        log(f"note: the {' and '.join(edits)} changed since {folder} began; {cure}")
    return True


def _as_json(value: Any) -> Any:
    """As plain values, which are the same once saved and read again."""
    return json.loads(json.dumps(value, default=str))


class Run(ExitStack):
    """A training run in its folder: it resumes, logs each step, and saves.

        with Run(args, "sft", parent, {"the data": fingerprint}) as run:    # ends the stage if it has finished before
            state = run.start(...)
            for step in run.steps():
                state, metrics = train_step(state, ...)
                run.record(state, metrics)
            run.note(val_bpb=...)

    Steps are counted from 0 in the loop. In files and messages, step N is the state after N updates.
    The loop may `break`, on every host at once. The run then ends at the last step that it recorded.
    """

    def __init__(self, args: Namespace, stage: str, parent: Checkpoint | None, recipe: Fields, code: str = "") -> None:
        """`recipe` is what decides the result besides the flags and the parent. `code` is the digest of a user's."""
        super().__init__()
        folder, flags = args.out, _as_json(vars(args))
        _check_folder(folder, parent, args.overwrite)
        free = flags.pop("_free")
        recipe = recipe | {f"--{key.replace('_', '-')}": value for key, value in flags.items() if key not in free}
        recipe |= {"the stage": stage, "the parent checkpoint": parent and parent.fingerprint}
        work = {
            "recipe": _as_json(recipe),
            "code": code_fingerprint() + code,
            "dtype": args.dtype,
            "matmul": args.matmul,
        }
        # What a checkpoint keeps of the run. `line` is the newest step's metrics, and `id` is for the trackers.
        self._run: Fields = work | {"stage": stage, "step": 0, "seconds": 0.0, "line": {}, "snapshots": []}
        self._run |= {"flags": flags, "id": os.urandom(8).hex(), "best_step": 0}
        self._args, self._origin, saved = args, parent, None
        with ExitStack() as lock:
            if is_first_host():
                lock.enter_context(lock_folder(folder))
            with suppress(*[UserError] * args.overwrite):  # what cannot be read is replaced
                saved = load_checkpoint(folder, moments=True) if is_checkpoint(folder) else None
            before: Any = saved and saved.run | {"recipe": _as_json(vars(saved.config)) | saved.run["recipe"]}
            if saved and is_same_work(folder, stage, before, work, args.overwrite):
                self._run, self._origin = self._run | saved.run, saved
                if self.step == _model_step(folder):
                    log(f"{stage}: {folder} is finished; nothing to do")
                    raise _Done(0)
                log(f"resuming from step {self.step}")
            self.push(lock.pop_all())

    @property
    def step(self) -> int:
        return self._run["step"]

    @property
    def length(self) -> int:
        """In steps. A run that resumes keeps the length that it began with."""
        return self._run["steps"]

    def start(self, model: Any, devices: Devices, layout: Layout, steps: int, rates: Rates, **facts: Any) -> State:
        """The state to train from: this run's newest checkpoint, or else the parent's, or else fresh weights.

        `model` is the config, the tokenizer and the `Base`, as a checkpoint begins. `facts` are for later stages.
        """
        args, config, origin = self._args, model[0], self._origin
        self._model: Any = Checkpoint(config, model[1], model[2], {}, {}, {})
        self._devices, self._tokens = devices, math.prod(layout.shape)
        self._run = {"steps": steps} | facts | self._run
        needed = checkpoint_space(config, (steps - 1) // (args.snapshot_every or steps))
        free = shutil.disk_usage(args.out).free + sum(file.stat().st_size for file in args.out.glob("step_*/*"))
        if free < needed:
            raise UserError(
                f"{args.out} needs {needed / 1e9:.2f} GB for checkpoints, but only {free / 1e9:.2f} GB are free"
            )
        log(
            f"{self._run['stage']}: {self._run['steps']:,} steps of {layout.rows} x {layout.length} tokens on {devices}"
        )
        if origin and not self.step and not _passes_on(state_shapes(config, devices).moments):
            origin = origin._replace(moments={})
        if origin and args.other_code:
            origin = origin._replace(probe=())
        self._state, self._origin = make_state(config, devices, origin, args.seed, rates), None
        self._pending: Fields = {}  # the metrics of a step that has not been waited for
        self._saver = self.enter_context(ThreadPoolExecutor(1))
        self._saving: Future = self._saver.submit(int)
        return self._state

    def steps(self) -> Iterator[int]:
        """The steps left to take. Only now, with every check passed, is earlier work in the folder replaced."""
        args, run = self._args, self._run
        self._metrics: IO[Any] = io.BytesIO()  # only the first host writes
        self._mirror: Callable = len
        on_any_host(False)  # every host has read the folder before the first one changes it
        if is_first_host():
            if args.wandb or args.tensorboard:
                self._mirror = self.enter_context(load_tool("trackers", "a tracker").mirror(run["flags"], dict(run)))
            (args.out / "summary.json").unlink(missing_ok=True)
            self._remove_before(0 if self.step else math.inf)
            self._metrics = file = self.enter_context((args.out / "metrics.jsonl").open("ab+", buffering=0))
            file.seek(0)
            file.truncate(sum(map(len, file.read().splitlines(True)[: max(0, self.step - 1)])))
        self._clock = self._shown_at = self._saved_at = monotonic()
        look = "{desc} {n}/{total} |{bar}| {remaining} left{postfix}"
        self._bar = progress(total=run["steps"], initial=self.step, desc=run["stage"], bar_format=look)
        with _deferred_signals() as self._signals, self._bar:
            yield from range(self.step, run["steps"])
            self._saving.result()
        self._stop_if(on_any_host(bool(self._signals))[0])  # one may have come during the last save

    def record(self, state: State, loss: Array | Arrays, **metrics: float) -> None:
        """Log the step just taken, save if it is time, and stop if told to. `loss` is what the train step gave."""
        args, run = self._args, self._run
        self._settle()  # the step before: reading this one's loss now would leave the devices idle
        run["step"] += 1
        self._state, self._pending = state, (loss if isinstance(loss, dict) else {"loss": loss}) | metrics
        if self._saving.done():
            self._saving.result()  # raises its error, if it had one
        if self.due(args.snapshot_every):
            run["snapshots"].append(self.step)
        stop, is_late = on_any_host(bool(self._signals), monotonic() - self._saved_at >= 60 * args.save_minutes)
        if stop or is_late or self.due(args.save_every) or self.step in (run["steps"], *run["snapshots"]):
            self._save()
        self._stop_if(stop)

    def due(self, every: int) -> bool:
        """Whether something done every `every` steps is due now. Follow it with `note`, so that it is not timed."""
        return min(every, self.step) > 0 and self.step % every == 0

    def model(self, state: State, *, on_policy: bool = False) -> Model:
        """The model to evaluate. With `on_policy` it has the weights being trained, whatever `model_weights` says."""
        self._settle()
        (config, tokenizer, *_), devices = self._model, self._devices
        if devices.memory:  # generation has only what the state leaves free
            devices = replace(devices, memory=max(1, devices.memory - _state_bytes(config) // devices.count))
        return make_model(config, tokenizer, devices, state.params if on_policy else model_weights(state))

    def note(self, **metrics: Any) -> None:
        """Add the results of an evaluation to the newest step's line. The model with the best `val_bpb` is kept."""
        run = self._run
        self._settle()
        run["line"] |= metrics
        for name, value in metrics.items():
            shown = "\n  ".join(["", *map(repr, value)]) if isinstance(value, list) else f" {value:.4f}"
            log(f"step {self.step}: {name}{shown}")
        if 0 < self.step < run["steps"] and metrics.get("val_bpb", math.inf) < run.get("best", math.inf):
            run |= {"best": metrics["val_bpb"], "best_step": self.step}
            self._save()
        self._clock = monotonic()

    def _settle(self) -> None:
        """Wait for the newest step, and make its line."""
        if not self._pending:
            return
        run, devices = self._run, self._devices
        line = {"step": self.step} | {
            "/".join([name, *map(str, index)]): float(number)  # an array is logged as NAME/0, NAME/1...
            for name, value in jax.device_get(self._pending).items()
            for index, number in np.ndenumerate(value)
        }
        seconds, self._clock, self._pending = monotonic() - self._clock, monotonic(), {}
        tokens, flops = int(line.get("tokens", self._tokens)), flops_per_token(self._model[0])  # less skipped padding
        total = run["line"].get("tokens", 0) + tokens
        line |= {"tokens": total, "flops": float(total * flops), "tokens_per_s": tokens / seconds}
        if has_tool("chips") and (peak := load_tool("chips").peak_flops(devices.kind)):
            line["mfu"] = tokens / seconds * flops / (peak * devices.count)
        if self.step > 1:
            self._end_line()
        if not math.isfinite(line["loss"]):
            raise UserError(f"the loss is {line['loss']} at step {self.step}; checkpoints are kept. Lower the rates.")
        run["line"] |= line
        run["seconds"] += seconds
        shown = [f"{name} {line[name]:.4f}" for name in ("loss", "reward", "mfu") if name in line]
        status = f"{', '.join(shown)}, {tokens / seconds:,.0f} tokens/s"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if self._bar.disable and (self._clock - self._shown_at >= 10 or self.step in (1, run["steps"])):
            left = tqdm.format_interval((run["steps"] - self.step) * run["seconds"] / self.step)
            log(f"step {self.step}/{run['steps']}: {status}, {left} left")
            self._shown_at = self._clock

    def _end_line(self) -> None:
        self._mirror(self._run["line"])
        self._metrics.write(json.dumps(self._run["line"]).encode() + b"\n")
        self._run["line"] = {}

    def _save(self) -> None:
        """Copy the state to the host. Another thread writes it."""
        self._settle()
        self._saving.result()
        state, run, step = self._state, _as_json(self._run), self.step
        # Nothing resumes from the last step, and only a base model's optimizer state passes on to another stage.
        moments = host_arrays(state.moments) if step < run["steps"] or run["stage"] == "pretrain" else {}
        if moments and model_weights(state) is not state.params:
            moments |= {_TRAINED + name: array for name, array in host_arrays(state.params).items()}
        checkpoint = self._model._replace(weights=host_arrays(model_weights(state)), moments=moments, run=run)

        def write() -> None:
            os.fsync(self._metrics.fileno())  # which also makes a mounted bucket upload it
            save_checkpoint(self._args.out / f"step_{step:06d}", checkpoint)
            earlier = [at for at in _step_folders(self._args.out).values() if at < step]
            self._remove_before(step, keep=[run["best_step"]] if run["best_step"] in earlier else earlier[:1])

        if is_first_host():
            self._saving = self._saver.submit(write)
        self._clock = self._saved_at = monotonic()

    def _remove_before(self, limit: float, keep: Sequence[int] = ()) -> None:
        for folder, step in _step_folders(self._args.out).items():
            if step < limit and step not in (*keep, *self._run["snapshots"]):
                _remove_files(folder, _OWN_FILES)

    def _stop_if(self, is_told: bool) -> None:
        if is_told:
            self._saving.result()
            self._end_line()
            log(f"stopped at step {self.step} and saved; run the same command again to carry on")
            raise SystemExit(128 + (self._signals or [signal.SIGTERM])[0])

    def __exit__(self, *error: Any) -> None:
        try:
            if error[0] is None:
                self._finish()
        finally:
            super().__exit__(*error)

    def _finish(self) -> None:
        run, config = self._run, self._model[0]
        if self.step < run["steps"]:
            if not self.step or self._state.params["lm_head"].is_deleted():  # the train step consumes its state
                raise UserError("the loop ended on a step that it had not recorded; `break` after `run.record`")
            log(f"{run['stage']}: ended early, at step {self.step:,} of {run['steps']:,}")
            run["steps"] = self.step
            self._save()
        self._saving.result()
        summary = run | {"model_step": self.step, "last": run["line"], "tokens": run["line"].get("tokens")}
        summary |= {"config": vars(config), "params": count_params(config), "devices": str(self._devices)}
        summary |= {"seed": self._args.seed, "source": run["code"], "jax": jax.__version__} | _overfitting(run)
        self._end_line()
        if is_first_host():
            write_json(self._args.out / "summary.json", summary)
            self._remove_before(self.step, keep=[run["best_step"]] * ("warning" in summary))
        log(f"{run['stage']}: finished; the model is in {self._args.out}")


def _check_folder(folder: Path, parent: Checkpoint | None, overwrite: bool) -> None:
    """Refuse a folder in which a run would destroy something that it did not make."""
    if (folder / MARKER).exists() or (parent and parent.folder in _step_folders(folder.resolve())):
        raise UserError(f"--out {folder} holds a checkpoint that this run would replace; choose another folder")
    # A run of ours that died before its first save leaves only its lock and its metrics.
    patterns = ["step_*/weights.npz", "summary.json"] + ["metrics.jsonl"] * (not (folder / ".lock").exists())
    if not (overwrite or is_checkpoint(folder)) and any(any(folder.glob(pattern)) for pattern in patterns):
        raise UserError(f"{folder} holds results, but no {MARKER} to resume from; copy that again, or add --overwrite")


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Meanwhile SIGTERM, SIGHUP and Ctrl-C are only noted in a list. A second Ctrl-C acts at once."""
    received: list[int] = []

    def on_signal(number: int, _: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt

    with ExitStack() as handlers:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            with suppress(ValueError):  # only the main thread gets signals
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    handlers.callback(signal.signal, number, signal.signal(number, on_signal))
        yield received


def _passes_on(moments: optax.OptState) -> bool:
    """Only AdamW's and Muon's state suits another stage. Any other may hold its own rates, schedule or weights."""

    def is_known(node: Any) -> bool:
        return isinstance(node, optax.ScaleByAdamState | MuonState)

    return all(map(is_known, tree.leaves(moments, is_leaf=is_known)))


def _overfitting(run: Fields) -> Fields:
    """If validation ended clearly above its best: a warning, and the step to hand on."""
    last, best = run["line"], run.get("best", math.inf)
    if last.get("val_bpb", 0) <= 1.02 * best + 0.005:  # near 0, a share alone is noise
        return {}
    # Held-out facts cannot be guessed, so their loss rises while a chat stage learns the others by heart.
    step = run["step"] if run["stage"] != "pretrain" and last["loss"] < 0.5 else run["best_step"]
    warning = (
        f"validation was best at step {run['best_step']}, with {best:.4f} bits per byte, and ended at "
        f"{last['val_bpb']:.4f}. Both models are kept, and the stage hands on that of step {step}"
    )
    log(f"warning: {warning}")
    return {"warning": warning, "model_step": step}


# ======================================================================================================================
# 13. Conversations
# ======================================================================================================================

# tools/tasks.py turns a name into plain records, and tools/convert.py a user's file. Plain JSONL needs neither.


class Source(NamedTuple):
    """A SRC of the command line: NAME[:SPLIT][:N][:xR] takes the first N records, R times over."""

    name: str
    split: str | None = None
    limit: int | None = None
    repeat: int = 1


class Reading(NamedTuple):
    """How to read a user's files."""

    fields: Sequence[str] = ()  # the words of --fields
    skip_bad: bool = False
    prompts_only: bool = False  # a reward of the user's needs no answers


_AS_GIVEN = Reading()


class Conversation(NamedTuple):
    """Messages that end with the assistant's. As a problem, that last one is what the model must come up with."""

    messages: list[Message]
    answer: str | list[str] = ""  # what `is_correct` compares a reply with; of several, any is right
    letters: Sequence[str] = ()  # the options, in multiple choice
    task: str = ""  # its source, unless that is a file
    row: Any = None  # for a user's reward: the record as it was written, and its file and line
    where: str = ""


def parse_source(text: str) -> Source:
    splits = "train|test|validation|dev|auxiliary_train|heldout"
    match = re.fullmatch(rf"(.+?)(?::({splits}))?(?::([1-9]\d*))?(?::x([1-9]\d*))?", text, re.DOTALL)
    if not match or Path(text).exists():
        return Source(text)
    return Source(match[1], match[2], int(match[3]) if match[3] else None, int(match[4] or 1))


def task_names() -> Sequence[str]:
    return load_tool("tasks", "").NAMES if has_tool("tasks") else ()


def is_named(source: Source) -> bool:
    return source.name in task_names()


def source_files(source: Source, text_column: str = "", extensions: Sequence[str] = ()) -> list[Path]:
    """The data files of a user's file or folder. `text_column` asks for documents, and not conversations."""
    path, split = Path(source.name).expanduser(), None if source.split == "heldout" else source.split
    if not source.name or not path.exists():
        names = ", ".join(("demo", "climbmix") if text_column else task_names())
        raise UserError(f"{source.name!r} is not a file, a folder, or one of the names in tools/tasks.py: {names}")
    if path.suffix in (".txt", ".md", ".jsonl") and path.is_file() and not (split or has_tool("convert")):
        return [path]
    with feeder("convert", f"reading {path}, which is not one .txt or .jsonl file,") as convert:
        return convert.find_files(path, split, text_column, extensions)


def read_jsonl(path: Path, **options: Any) -> Iterator[tuple[str, Any]]:
    """Each line's place and value."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield f"{path}, line {number}", json.loads(line, **options)
            except ValueError as error:
                raise UserError(f"{path}, line {number}: not valid JSON in UTF-8 ({error})") from None


# Each turn's role, the type of its content, and its count of keys: another key might say not to train on it.
_PLAIN_TURNS = "(system:str:2 )?(user:str:2 assistant:(str|list):2 ?)+"


def _plain_records(path: Path, prompts_only: bool) -> list[Fields]:
    """Without the converter: `messages`, or a `question` or `prompt`; and perhaps an `answer` and `letters`."""
    records, ignored = [], set[str]()
    for where, row in read_jsonl(path, parse_float=float if prompts_only else str):  # 3.50 is not trained as 3.5
        try:
            key = next(key for key in ("messages", "question", "prompt") if key in row)
            messages = row[key] if key == "messages" else [{"role": "user", "content": row[key]}]
            answer = "(none)" if prompts_only else row.get("answer")
            answer = str(answer) if type(answer) is int else answer
            if messages[-1]["role"] == "user":
                messages, answer = [*messages, {"role": "assistant", "content": answer}], None
            shape = " ".join(f"{turn['role']}:{type(turn['content']).__name__}:{len(turn)}" for turn in messages)
            is_plain = re.fullmatch(_PLAIN_TURNS, shape) and said(messages[-1]["content"]).strip()
        except (StopIteration, AttributeError, LookupError, TypeError):
            is_plain = None
        if not is_plain:
            raise UserError(f"{where} is no plain conversation; for other shapes, copy tools/convert.py into {_TOOLS}")
        ignored |= row.keys() - {key, "answer", "letters"}
        records.append(
            {"messages": messages, "answer": answer, "letters": row.get("letters", ()), "row": row, "where": where}
        )
    if ignored and not prompts_only:
        log(f"{path}: ignoring {', '.join(sorted(ignored))}; tools/convert.py knows more keys")
    return records


def _with_calls(reply: str) -> list[Fields]:
    """A reply's parts, in which <<6*7=42>> is a calculator call if that is its result, to as many decimals."""
    parts, done = [], 0
    for found in re.finditer(r"<<([^<>]+)=([^<>=.]*\.?(\d*)\s*)>>", reply):
        exact, given, rounding = calculate(found[1]), calculate(found[2]), 0.5 * 0.1 ** len(found[3])
        if exact and given and math.isclose(float(exact), float(given), abs_tol=rounding * bool(found[3])):
            parts += [("text", reply[done : found.start()]), ("python", found[1]), ("python_output", found[2])]
            done = found.end()
    return [{"type": kind, "text": text} for kind, text in [*parts, ("text", reply[done:])] if text]


def load_conversations(
    source: Source, tokenizer: Tokenizer | None, seed: int = 0, reading: Reading = _AS_GIVEN
) -> list[Conversation]:
    """The conversations of one source, without its repeats. A generated task takes words from the tokenizer."""
    if task := source.name * is_named(source):
        with feeder("tasks") as tasks:
            records = tasks.load(task, source.split, source.limit, seed, tokenizer.pieces if tokenizer else ())
    elif has_tool("convert") or reading.fields or reading.skip_bad:
        with feeder("convert", "--fields or --skip-bad") as convert:
            records = convert.conversations(source_files(source), limit=source.limit, **reading._asdict())
    else:
        records = _plain_records(source_files(source)[0], reading.prompts_only)[: source.limit]
    for record in records:
        for turn in record["messages"]:
            if turn["role"] == "assistant" and "<<" in turn["content"]:
                turn["content"] = _with_calls(turn["content"])
        record["answer"] = record.get("answer") or said(record["messages"][-1]["content"])
    rows = [Conversation(**record, task=task) for record in records]
    if not (rows := _held_out(rows) if source.split == "heldout" and not task else rows):
        raise UserError(f"{source.name} holds no conversations")
    return rows


def fetch_sources(texts: Iterable[str]) -> str:
    """Make sure that every source is here, downloading as needed, and return their fingerprint."""
    described = []
    for source in map(parse_source, texts):
        name = source.name if is_named(source) else f"files-{fingerprint_files(source_files(source))}"
        if is_named(source):
            with feeder("tasks") as tasks:
                tasks.fetch(name, source.split)
        options = [name, source.split, source.limit, source.repeat > 1 and f"x{source.repeat}"]
        described.append(":".join(map(str, filter(None, options))))
    return " ".join(described)


def check_sources(texts: Sequence[str], reading: Reading) -> None:
    """Fetch every source and read a user's files, so that a mistake in one shows before any training."""
    fetch_sources(texts)
    for source in itertools.filterfalse(is_named, map(parse_source, texts)):
        load_conversations(source, None, 0, reading)


# ---- Holding out


def _questions(row: Conversation) -> list[str]:
    """What the user and the system say, whatever its case, spaces and final punctuation."""
    texts = (unicodedata.normalize("NFKC", turn["content"]) for turn in row.messages if turn["role"] != "assistant")
    return [digest("".join(text.casefold().split()).rstrip(".?!。।؟").encode()) for text in texts]


def _topics(questions: list[list[str]]) -> list[str]:
    """Each conversation goes by its opening, which all its forms share: retyped, repeated, or a row for each turn.

    A greeting or a system message, after which conversations go many ways, is passed over. That may leave none.
    """
    ways = Counter(first for first, _ in {pair for own in questions for pair in pairwise(own)})
    return [next((question for question in own if ways[question] <= 3), "") for own in questions]


def _held_out(rows: list[Conversation]) -> list[Conversation]:
    """Those on 4% of the topics, or on 500 at most. The same rows always give the same ones."""
    topics = _topics(list(map(_questions, rows)))
    distinct = sorted(set(topics) - {""})
    chosen = set(distinct[: min(500, len(distinct) - 1, len(distinct) // 25 or 1)])
    return [row for row, topic in zip(rows, topics, strict=True) if topic in chosen]


def keep_apart(train: list[Conversation], val: list[Conversation]) -> tuple[list[Conversation], list[Conversation]]:
    """Drop from training whatever asks a held-out topic at any turn, and from validation whatever has no topic."""
    questions = list(map(_questions, val + train))
    topics = _topics(questions)[: len(val)]
    unseen = set(topics)
    kept = [row for row, own in zip(train, questions[len(val) :], strict=True) if unseen.isdisjoint(own)]
    if len(kept) < len(train):
        log(f"{len(train) - len(kept):,} conversations are kept out of training, for validation")
    if not (kept and any(topics)):
        raise UserError("training and validation each need questions of their own; add more, or give other --val-data")
    return kept, list(itertools.compress(val, topics))


def load_mixture(
    sources: Sequence[str], val_sources: Sequence[str], tokenizer: Tokenizer, seed: int, reading: Reading = _AS_GIVEN
) -> tuple[list[Conversation], list[Conversation]]:
    """Training conversations, with their repeats, and validation ones.

    Without `val_sources`, generated tasks give test problems, and any other source gives up a few of its own.
    """
    train = []
    val = [row for text in val_sources for row in load_conversations(parse_source(text), tokenizer, 0, reading)]
    for source in map(parse_source, sources):
        rows = load_conversations(source, tokenizer, seed, reading)
        log(f"{source.name}: {len(rows):,} conversations" + f" x {source.repeat}" * (source.repeat > 1))
        train += rows * source.repeat
        if not val_sources and is_named(source) and source.name in load_tool("tasks").GENERATED:
            val += load_conversations(Source(source.name, "test", min(500, len(rows) // 25 + 1)), tokenizer)
        elif not val_sources:
            val += _held_out(rows)
    return keep_apart(train, val)


def fit_to(context: int, conversation: Example, end_token: int) -> list[Example]:
    """Cut a conversation to the context, so that every reply that is trained teaches its end."""
    tokens, trained, _ = conversation
    ends = 1 + np.flatnonzero(trained & (tokens == end_token))
    if end := ends[ends <= context + 1].max(initial=0):  # stop after the last reply that fits
        return [Example(tokens[:end], trained[:end])]
    if not trained[: context + 1].any():
        return []
    # The first reply is too long, so its end goes after BOS in a row of its own, whose first half is only read.
    tail = np.r_[0, ends[0] - context : ends[0]]
    is_new = trained[tail] & (tail > max(context, ends[0] - context // 2))
    return [Example(tokens[: context + 1], trained[: context + 1]), Example(tokens[tail], is_new)]


def render_all(conversations: Sequence[Conversation], tokenizer: Tokenizer, context: int, name: str) -> list[Example]:
    """The tokens of conversations, fitted to the context."""
    groups = (conversations[first : first + 256] for first in range(0, len(conversations), 256))
    wholes = list(chain(*parallel_map(lambda rows: [tokenizer.render(row.messages) for row in rows], groups)))
    examples = [example for whole in wholes for example in fit_to(context, whole, tokenizer.special.assistant_end)]
    if not examples:
        raise UserError(f"no {name} conversation reaches a reply within the context of {context} tokens")
    if cut := sum(len(whole.tokens) > context + 1 for whole in wholes):
        kept, targets = (sum(example.trained.sum() for example in part) for part in (examples, wholes))
        log(f"{name}: {cut:,} conversations pass {context} tokens, which loses {1 - kept / targets:.1%} of the targets")
    return examples


def taught(checkpoint: Checkpoint) -> Fields:
    """The flags of the last midtraining or SFT that a model had, with the "fingerprint" of its data; or nothing."""
    run = checkpoint.run
    if run["stage"] in ("midtrain", "sft") and "flags" in run:
        return run["flags"] | {"fingerprint": run["recipe"]["the data"]}
    return run.get("taught", {})


def heldout_of(checkpoint: Checkpoint) -> list[Conversation]:
    flags = taught(checkpoint)
    if not flags or not flags["fingerprint"].startswith(fetch_sources(flags["data"])):
        raise UserError(f"{checkpoint.folder} has no record of its conversations as they are now; give FILE:heldout")
    reading = Reading(flags["fields"], flags["skip_bad"])
    return load_mixture(flags["data"], flags["val_data"], checkpoint.tokenizer, 0, reading)[1]


def sample_replies(model: Model, conversations: Sequence[Conversation]) -> list[str]:
    """Greedy replies to three short prompts, for a person to read."""
    prompts = (model.tokenizer.prompt(row.messages[:-1]) for row in conversations[:5000])
    return samples(model, [prompt for prompt in prompts if len(prompt) < 200])


# ======================================================================================================================
# 14. Grading
# ======================================================================================================================

# Find the answer that a text gives, and compare it with the reference's. Where that is unsure, a reply earns nothing.

_BOXED = r"\\boxed\{(" + r"(?:[^{}]|\{" * 9 + r"\})*" * 9 + r")\}"  # with braces inside it, up to eight deep
_MARK = r"""(?imx) (?: \banswer\ is\b | \bfinal\ answer:
    | \banswer: (?= \W*\d | \s*.{1,20}(?:\.\ |$) )  # but not before a whole solution
    | (?:\#{4}|^A:) (?= [-$\d.,\ ]+$ | .{1,200}\Z )  # but not as a heading
    ) [:\s]*"""
_TO_PLAIN = {
    r"\\(?:text|math)[a-z]*\{([^{}]*)\}|\$([^$]*[^$\s])\$(?!\d)|\\([$% ])|\{(,)\}|\\[!,()\[\]]": r"\1\2\3\4",  # LaTeX
    r"(?<!\d)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}": r"\1/\2",
    r"[^\S\n]+": " ",
    r"(?:[-−–]|\b[Nn]egative )(\$?)": r"\1-",
    r"(?<=\d)(?<!\d{4})[, ](?=\d{3}\b)": "",  # between thousands
    r" ?(?:×|\\times) ?10\^\{?(-?\d+)\}?": r"e\1",
    r" million\b": "e6",
    r" billion\b": "e9",
}
# Two measures that differ make an answer wrong. Any other word after a number only says what is counted.
_MEASURES = (
    "%|percent [$]|dollars? cents? €|euros? £|lbs?|pounds? ¥|yen mm|millimet[er]+s? cm|centimet[er]+s? m|met[er]+s? "
    "km|kilomet[er]+s? inch|inches ft|feet|foot yards? miles? mg|milligrams? g|grams? kg|kilograms? oz|ounces? tons? "
    "ml|millilit[er]+s? l|lit[er]+s? gallons? quarts? pints? cups? s|secs?|seconds? mins?|minutes? h|hrs?|hours? "
    "days? weeks? months? years? am pm"
).split()
_NUMBER = rf"""(?aix) (?: (?<![-+*/\w]) (?<![-+*/]\ ) (?P<variable>[a-z]) \ ?=\ ? )? (?P<currency>[$€£¥]?)
    (?P<value> -? (?: \d{{1,40}}/[1-9]\d{{0,40}} | (?:\d{{0,40}}\.)?\d{{1,40}} (?:e[-+]?\d{{1,3}})? ) )
    (?: \ ? (?P<measure> (?P<percent>%|percent) | {"|".join(_MEASURES)} ) (?!\w) )?
    (?P<per> (?<=[a-z])\^[23] | /(?:{"|".join(_MEASURES)})\b )?"""
# A number with nothing after it but what it counts.
_LONE_NUMBER = _NUMBER + r"(?-i: \ \(? (?!pi\b|dozen|hundred|thousand|trillion) [a-z]{2,} \)? ){0,3}"
# A number, here written @, that is only a piece of something else.
_PIECE = r"""(?ix) [a-z\d_{})|√]\(?@ | @[a-z\d_{|!π²³½¼¾] | (?:\\[a-z]+|\bln|\d\ x)\ @ | @\ ?\\  # of a formula
    | (?:[-+*/^×÷<>≤≥≠±]|[<>!]=) \ ?\(?@ | @\ ?[-+*/^×÷<>≤≥≠±]  # of a sum or a bound
    | \d(?:[,.:]|,?\ )@ | @(?:[,.:]|,?\ )\d | @\ (?:dozen|hundred|thousand|trillion)  # of a list or a larger number
    | \b(?:or|not)\ @ | @(?:\ \w+)?,?\ or\b  # of several guesses"""
_FORMULA = r"(?!.*\b(?<!\\)[a-z]{2,} [a-z]{2}).*(?:[\\^=+]|\d[a-z]\b|[-*/] ?\w\b|^[(\[]-?\d)"  # signs, and no prose


def _conclusion(text: str) -> str:
    """What follows a text's thinking, or only what it tags as its answer, without bold or exclamation marks."""
    text = re.sub(r"(?s)\A.*</think>|<think>.*", "", text)
    text = re.sub(r"(?s)\A.*<answer>|</answer>.*", "", text)
    return re.sub(r"\B\*\*([^*]+)\*\*|!(?!\S)", r"\1", text).strip()


def _stated(text: str) -> str:
    """What the last \\boxed{} holds, or else all that follows the last mark. Nothing if there is neither."""
    found = re.findall(_BOXED, text) or re.split(_MARK, text)[1:] or [""]
    return found[-1]


def _stated_clause(text: str) -> str:
    return re.split(r"\n|\. |,? (?:because|since)\b|, not ", _plain(_stated(text)))[0]


def _plain(text: str) -> str:
    for pattern, replacement in _TO_PLAIN.items():
        text = re.sub(pattern, replacement, text)
    return text.strip().rstrip(".。")


def _words(text: str) -> list[str]:
    return re.sub(r"""^[("'](.+)[)"']$""", r"\1", _plain(text)).casefold().split()


def _given_number(reply: str) -> re.Match | None:
    """The first number that a reply states (of a sum, the result), or else its last, if that stands by itself."""
    result = re.split(r"(?<=[\d)%]) ?= ?| is ", _stated_clause(reply))[-1]
    if "\\boxed{" in reply:
        return re.fullmatch(_LONE_NUMBER, result)
    found = re.search(_NUMBER, result) or max(re.finditer(_NUMBER, _plain(reply)), key=re.Match.start, default=None)
    is_piece = found and re.search(_PIECE, f"{found.string[: found.start()][-12:]}@{found.string[found.end() :][:30]}")
    return None if is_piece else found


def _same_quantity(*numbers: re.Match) -> bool:
    """Whether numbers have one value, and name at most one measure and one variable. 50% is both 50 and 0.5."""
    values = {Fraction(number["value"]) for number in numbers}
    shares = {Fraction(number["value"]) / (100 if number["percent"] else 1) for number in numbers}
    variables = {number["variable"] for number in numbers} - {None}
    measures = {
        (kind, number["per"])
        for number in numbers
        for kind in _MEASURES
        if re.fullmatch(f"(?i){kind}", number["measure"] or number["currency"])
    }
    return 1 in (len(values), len(shares)) and len(measures) < 2 and len(variables) < 2


def is_correct(reply: str, answer: str | Sequence[str]) -> bool:
    """Whether a reply gives the answer, or one of several: a number by its value, or else the same words or formula."""
    if not isinstance(answer, str):
        return any(is_correct(reply, one) for one in answer)
    reply, answer = _conclusion(reply), _conclusion(answer)
    if expected := re.fullmatch(_LONE_NUMBER, _stated_clause(answer) or _plain(answer)):
        found = _given_number(reply)
        return found is not None and _same_quantity(found, expected)
    given, wanted = _stated(reply) or reply, _stated(answer) or answer
    if _words(wanted) in filter(None, map(_words, (given, _stated_clause(reply)))):
        return True
    if len(given + wanted) > 1000 or not re.match(_FORMULA, wanted) or not importlib.util.find_spec("math_verify"):
        return False
    from math_verify import parse, verify

    return verify(parse(f"${wanted.strip('$. ')}$"), parse(f"${given.rpartition(' is ')[2].strip('$. ')}$"))


def pass_rates(verdicts: Sequence[Sequence[bool]]) -> dict[str, float]:
    """The chance that at least one of k samples is right, for k = 1, 2, 4..., by the estimator of arXiv 2107.03374."""
    n = len(verdicts[0])
    sizes = sorted({n, *(2**power for power in range(n.bit_length()))})
    missed = {k: sum(math.comb(n - sum(group), k) for group in verdicts) / math.comb(n, k) for k in sizes}
    return {f"pass@{k}": 1 - missed[k] / len(verdicts) for k in sizes}


# ======================================================================================================================
# 15. Files and flags
# ======================================================================================================================


class UserError(Exception):
    """Something the user can put right. Its message names the cause and the cure."""


def log(message: str) -> None:
    """Print a notice, once however many hosts there are. Standard output is kept for results."""
    if is_first_host():
        with suppress(OSError):  # a closed terminal must not keep a run from saving
            tqdm.write(message, file=sys.stderr)


def progress(items: Iterable[_T] | None = None, **options: Any) -> tqdm:
    """A progress bar that shows only on a terminal."""
    return tqdm(items, disable=not (sys.stderr.isatty() and is_first_host()), dynamic_ncols=True, **options)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def fingerprint_files(files: Iterable[Path]) -> str:
    """Changes with the files' contents, and not with their names or dates."""

    def of_file(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    return digest(b"".join(parallel_map(of_file, files)))


@functools.cache
def code_fingerprint() -> str:
    """Of the code that decides what is learned, as it was when this was first called."""
    paths = Path(__file__), Path(sys.argv[0]), _TOOLS / "convert.py", _TOOLS / "tasks.py"
    return fingerprint_files(filter(Path.is_file, paths))


@contextmanager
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


# ---- Tools

_TOOLS = Path(__file__).resolve().with_name("tools")


def has_tool(name: str) -> bool:
    return (_TOOLS / f"{name}.py").exists()


def load_tool(name: str, purpose: str = "this") -> Any:
    """The module tools/NAME.py, which only `purpose` needs. It is found by its path, so no other can pass for it."""
    if not has_tool(name):
        raise UserError(f"{purpose} needs jaxchat's tools/{name}.py; copy it into {_TOOLS}")
    if (key := f"jaxchat_tools_{name}") not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(key, _TOOLS / f"{name}.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[key] = module
    return sys.modules[key]


@contextmanager
def feeder(name: str, purpose: str = "this") -> Iterator[Any]:
    """A tool that feeds the road. It imports nothing of ours, so a user's mistake comes from it as a ValueError."""
    try:
        with nullcontext() if is_first_host() else redirect_stderr(io.StringIO()):
            yield load_tool(name, purpose)
    except ValueError as error:
        raise UserError(error) from None


def hand_over(argv: Sequence[str], flag: str, tool: str) -> None:
    """If `flag` is given, a tool does the work in the stage's place."""
    if any(word.partition("=")[0] == flag for word in argv):
        load_tool(tool, flag).main(argv)
        raise _Done(0)


# ---- The command line

MEMORY_CURE = "lower --device-batch-size or train with --remat; failing that, take a smaller model or context"


class _Done(SystemExit):
    """A stage has nothing left to do. Unless its `main` is marked with `stage`, this ends the program."""


def stage(main: Callable[[Sequence[str]], None]) -> Callable[..., None]:
    """Mark a stage's `main`, so that it takes any values as flags, and returns when there is nothing to do."""

    @functools.wraps(main)
    def run(argv: Sequence[Any] | None = None) -> None:
        with suppress(_Done):
            main(sys.argv[1:] if argv is None else list(map(str, argv)))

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
        message, cause = traceback.format_exc(), str(error).partition("\n")[0][:300]
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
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
        self.set_defaults(_free=[])

    def add_argument(self, *names: Any, recipe: bool = True, **options: Any) -> argparse.Action:
        """A run resumes only if its flags are as they were, except for those declared with `recipe=False`.

        That is for a flag that leaves what is learned alone, and for one that `Run` knows by other means, as it knows
        a file by its contents.
        """
        action = super().add_argument(*names, **options)
        if not recipe:
            self.get_default("_free").append(action.dest)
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
        with suppress(ValueError):
            if least <= (value := kind(text)) < math.inf:
                return value
        raise argparse.ArgumentTypeError(f"expected {'an integer' if kind is int else 'a number'} >= {least}: {text!r}")

    return parse


def add_device_flags(parser: Parser, *, hosts: bool = True) -> None:
    flag, env = partial(parser.flag, recipe=False), os.environ.get
    flag("--dtype", str, None, "default: bfloat16 where the device has it", choices=["bfloat16", "float32"])
    parser.switch("--other-code", "open weights that other model code trained", recipe=False)
    if hosts:
        flag("--coordinator", str, env("JAXCHAT_COORDINATOR"), "for several hosts: the first one's HOST:PORT")
        flag("--num-hosts", at_least(1), env("JAXCHAT_NUM_HOSTS"), "how many hosts there are")
        flag("--host-id", at_least(0), env("JAXCHAT_HOST_ID"), "which of them this is, from 0")


def add_fields_flag(parser: Parser) -> None:
    about = "the columns of your files, as in: system=rules prompt=title,text answer=reply ignore=label"
    parser.flag("--fields", str, [], about, nargs="+", action="extend", metavar="ROLE=COLUMNS", recipe=False)
    parser.switch("--skip-bad", "leave out bad records, and count them")


def training_parser(description: str | None, *, eval_every: int) -> Parser:
    """The flags of every stage that trains."""
    parser = Parser(description)
    parser.flag("--num-iterations", at_least(1), None, "optimizer steps (default: the stage's recipe)")
    for name in Rates._fields:
        parser.flag(f"--{name.replace('_', '-')}", at_least(0, float), None, "before scaling (default: the stage's)")
    parser.flag("--seed", at_least(0), 0, "for weights, data order and sampling")

    # The rest may change when a run resumes.
    flag, switch = partial(parser.flag, recipe=False), partial(parser.switch, recipe=False)
    flag("--from", Path, None, "the checkpoint to start from", dest="parent", metavar="DIR")
    flag("--out", Path, None, "the folder to write, or to resume in", metavar="DIR")
    switch("--overwrite", "replace what --out holds, unless the same flags, data and code made it")
    switch("--download-only", "check the flags, fetch and check the data, and stop")
    flag("--device-batch-size", at_least(1), None, "rows in a device's microbatch; changes only speed and memory")
    about = "changes only speed; ./run.sh check finds the best. Splash takes 128 or more, and cuDNN picks its own"
    flag("--attention-tile", int, None, about, choices=[64, 128, 256, 512, 1024])
    switch("--remat", "compute activations twice, to need far less memory")
    flag("--matmul", str, None, "eight-bit matmuls in the layers, for Ada, Hopper and later", choices=["fp8"])
    switch("--plain-xla", "on a GPU, compile with XLA's own defaults")
    flag("--eval-every", at_least(-1), eval_every, "steps between validations; 0 for the end only")
    flag("--eval-tokens", at_least(1), None, "tokens for bits per byte (default: 5 x the context squared)")
    flag("--save-every", at_least(-1), 0, "steps between checkpoints; 0 to go by time only")
    flag("--snapshot-every", at_least(0), 0, "steps between checkpoints that are kept for good; 0 for none")
    flag("--save-minutes", at_least(0, float), 10.0, "minutes between checkpoints")
    flag("--wandb", str, None, "also send the metrics to this Weights & Biases project", metavar="PROJECT")
    switch("--tensorboard", "also write the metrics to OUT/tensorboard")
    add_device_flags(parser)
    return parser


def training_devices(
    args: Namespace, head_dim: int, among: Sequence[Any] | None = None, memory: int | None = None
) -> Devices:
    """`choose_devices`, as those flags ask."""
    devices = choose_devices(head_dim, args.dtype, among, args.attention_tile, memory)
    # A CPU imitates eight-bit matmuls, to show what they cost in quality.
    if args.matmul and not (capability(devices.mesh.devices.flat[0]) >= 8.9 or devices.on_cpu):
        raise UserError(f"a {devices.kind} has no {args.matmul} matmuls, so they would be slower; leave out --matmul")
    return replace(devices, remat=args.remat, matmul=args.matmul, tuned=not args.plain_xla)


def given_rates(args: Namespace, defaults: Rates) -> Rates:
    return defaults._replace(**{name: rate for name in Rates._fields if (rate := getattr(args, name)) is not None})


def packed_layout(args: Namespace, config: Config, devices: Devices, tokens: int) -> Layout:
    """A step of this many tokens, in full rows."""
    rows, rest = divmod(tokens, config.context)
    if rest:
        raise UserError(f"--total-batch-size {tokens} must be a multiple of the context length, {config.context}")
    return make_layout(devices, rows, config.context, args.device_batch_size, "--total-batch-size", config)


def eval_interval(args: Namespace, steps: int, may_overfit: bool) -> int:
    """A run that repeats its data is validated often enough to find its best step."""
    return min(args.eval_every, max(10, steps // 10)) if may_overfit else args.eval_every


def tuning_parser(description: str | None, mixture: str, *, eval_every: int) -> Parser:
    """The flags of the chat stages: midtraining, SFT and RL."""
    parser = training_parser(description, eval_every=eval_every)
    add_fields_flag(parser)
    flag = partial(parser.flag, recipe=False)
    about = f"files, folders or the names in tools/tasks.py, as NAME[:SPLIT][:FIRST_N][:xREPEATS] (default: {mixture})"
    flag("--data", str, None, about, nargs="+", metavar="SRC")
    flag("--val-data", str, [], "what to validate on (default: a held-out part)", nargs="+", metavar="SRC")
    flag("--preview", at_least(1), None, "print N conversations as the model will see them, and stop", metavar="N")
    return parser


def with_data(args: Namespace, mixture: str, validation: str) -> Namespace:
    """Fill in a stage's own data. On a user's, a stage fits its length and rate to them."""
    if not args.data:
        args.data, args.val_data = mixture.split(), args.val_data or validation.split()
    if vars(args).get("fit_data", False) is None:
        args.fit_data = not any(is_named(parse_source(text)) for text in args.data)
    return args


def tuning_peak(init_lr_frac: float, total_batch_size: int) -> float:
    """A chat stage's highest multiplier. The rates were tuned at the reference batch, so a smaller one lowers them."""
    return init_lr_frac * min(1, math.sqrt(total_batch_size / REFERENCE_BATCH))


def open_inputs(
    args: Namespace, reading: Reading, *, moments: bool = False, sampled: bool = False
) -> tuple[Checkpoint, Fields]:
    """For the chat stages: join the hosts, and return the parent checkpoint and the data's part of the recipe.

    `sampled` is for a stage that trains on the model's own replies.
    """
    # Without --val-data, part of the data is held out. With it, its questions are kept out of training.
    recipe = {"the data": fetch_sources(args.data) + " less a held-out part" * (not args.val_data)}
    recipe |= {"--val-data": fetch_sources(args.val_data), "the --fields": args.fields}
    if args.download_only:
        check_sources([*args.data, *args.val_data], reading)
        raise _Done(0)
    if not (args.parent and (args.out or args.preview)):
        raise UserError("--from and --out are required")
    start_jax(args)
    parent = load_checkpoint(args.parent, moments=moments)
    if args.preview:
        load_tool("preview", "--preview").show(args, parent, reading, sampled)
        raise _Done(0)
    return parent, recipe
