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

import ast
import operator
import os
import re
import sys
import threading
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from base64 import b64decode, b64encode
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from fcntl import LOCK_EX, LOCK_NB, flock
from fractions import Fraction
from functools import cached_property, lru_cache, partial, wraps
from hashlib import file_digest, sha256
from importlib.util import module_from_spec, spec_from_file_location
from io import BytesIO
from itertools import accumulate, chain, compress, dropwhile, islice, pairwise
from json import dumps, loads
from math import ceil, comb, gcd, inf, isclose, isfinite, log2, prod, sqrt
from pathlib import Path
from re import fullmatch
from secrets import token_hex
from signal import SIG_IGN, SIGHUP, SIGINT, SIGTERM, getsignal, signal
from statistics import fmean, median
from time import monotonic
from traceback import format_exc
from typing import IO, Any, NamedTuple, NoReturn
from unicodedata import normalize
from zipfile import ZipFile
from zlib import crc32

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tiktoken
from jax import Array, ShapeDtypeStruct, distributed, jit, lax, named_scope, random, reshard, set_mesh
from jax.experimental.multihost_utils import process_allgather
from jax.lax import collapse, cond, optimization_barrier
from jax.numpy import arange, einsum, inner, maximum, where
from jax.sharding import AxisType, Mesh, NamedSharding, auto_axes
from jax.sharding import PartitionSpec as P
from jax.tree_util import GetAttrKey, KeyPath, keystr, tree_leaves, tree_leaves_with_path, tree_map, tree_map_with_path
from msgpack import packb, unpackb
from numpy import float32, int32
from numpy.random import RandomState, default_rng
from numpy.typing import NDArray
from optax import GradientTransformation
from tqdm import tqdm

# ======================================================================================================================
# 1. Model
# ======================================================================================================================

Ints = Sequence[int]
Shape = tuple[int, ...]
Tokens = list[int]
Words = Sequence[str]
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
    # With these four set otherwise, and without the parts above, the model is a Llama.
    gated_mlp: bool = False  # SwiGLU (arXiv 2002.05202), in place of squared ReLU
    qk_norm: bool = True
    embedding_norm: bool = True
    norm_eps: float = 2**-23  # float32's

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def bos(self) -> int:
        """The token that begins a document. Of our own tokenizers, it is the first of nine that end the vocabulary."""
        return self.vocab_size - 9

    @property
    def windows(self) -> list[int]:
        """How many earlier positions each layer sees. The last layer's window is always long."""
        short = self.short_window or round_up(ceil(self.context / 4), 128)
        letters = (self.window_pattern * self.depth)[: self.depth - 1] + "L"
        return [{"S": short, "L": self.context}[letter] for letter in letters]


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@dataclass(frozen=True)
class Spec:
    """One parameter. Its initial values, optimizer, sharding and place in checkpoints all follow from this."""

    shape: Shape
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
    s = sqrt(3 / D)  # uniform in +-s has a std of 1 / sqrt(D)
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
        if config.gated_mlp:
            layer["mlp_gate"] = Spec((mlp_width, D), "matrix", "uniform", (-s, s))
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


def array_name(path: KeyPath) -> str:
    """A leaf's name, such as layers.0.q. It starts at the last field, whatever optax has nested that in."""
    first = max((at for at, key in enumerate(path) if isinstance(key, GetAttrKey)), default=0)
    return keystr(path[first:], simple=True, separator=".")


def init_params(config: Config, seed: int = 0) -> Params:
    def draw_weight(path: KeyPath, spec: Spec) -> Array:
        # Its key comes from its name, so adding or dropping a parameter leaves the others' values as they were.
        key = random.fold_in(random.key(seed), crc32(array_name(path).encode()))
        shape, (a, b) = spec.shape, spec.values
        match spec.init:
            case "zeros" | "ones":
                return jnp.full(shape, spec.init == "ones", float32)
            case "normal":
                return a + b * random.normal(key, shape)
            case "uniform":
                return random.uniform(key, shape, float32, a, b)
            case "linspace":
                return jnp.full(shape, np.linspace(a, b, shape[-1]), float32)
        raise ValueError(f"a Spec's init is zeros, ones, normal, uniform or linspace, not {spec.init!r}")

    return tree_map_with_path(draw_weight, param_specs(config))


def count_params(config: Config, *groups: str, active: bool = False) -> int:
    """The number of weights in the given optimizer groups, or in all. With `active`, only those that a token uses."""
    specs = [spec for spec in tree_leaves(param_specs(config)) if spec.group in groups or not groups]
    return round(sum(prod(spec.shape) * (spec.share if active else 1) for spec in specs))


def flops_per_token(config: Config) -> int:
    """Forward and backward, counted as nanochat counts them."""
    in_matmuls = count_params(config, "matrix", "lm_head", active=True) + config.smear * config.smear_channels
    attended = sum(min(window, config.context) for window in config.windows)
    return 6 * in_matmuls + 12 * config.width * attended


Arrays = dict[str, Array]
Pair = tuple[Array, Array]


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
        return inner(x.astype(weight.dtype), weight)

    def to_heads(self, x: Array, weight: Array, head_dim: int) -> Array:
        """`linear`, from (B, T, D) to (B, heads, T, C)."""
        return self.linear(x, weight).reshape(*x.shape[:2], -1, head_dim).swapaxes(1, 2)

    def from_heads(self, y: Array, weight: Array) -> Array:
        """`linear`, from (B, H, T, C) to (B, T, D)."""
        return self.linear(collapse(y.swapaxes(1, 2), 2), weight)

    def look_up(self, table: Array, ids: Array, dtype: Any) -> Array:
        return jnp.asarray(table)[ids].astype(dtype)

    def elementwise(self, function: Callable, x: Array) -> Array:
        return function(x)

    def attend(self, config: Config, tokens: Array, q: Array, k: Array, v: Array, window: int) -> Array:
        """Attention over whole rows, with no cache."""
        positions = arange(tokens.shape[1])
        return plain_attention(q, k, v, visible(config, tokens, positions[None], positions, window))


row_max = partial(jnp.max, axis=-1, keepdims=True)
row_sum = partial(jnp.sum, axis=-1, keepdims=True)


def inverse_rms(x: Array, eps: float) -> Array:
    return lax.rsqrt(jnp.square(x.astype(float32)).mean(axis=-1, keepdims=True) + eps)


def norm(x: Array, eps: float = Config.norm_eps) -> Array:
    """RMS norm, with no gain."""
    return (x * inverse_rms(x, eps)).astype(x.dtype)


def gate(x: Array, weight: Array) -> Array:
    """Numbers between 0 and 1, read from the first few channels of x."""
    return jax.nn.sigmoid((x[..., : weight.shape[1]].astype(weight.dtype) @ weight.T).astype(float32))


def rotary(config: Config, x: Array, positions: Array) -> Array:
    """Rotary embedding (arXiv 2104.09864): a head's halves (a, b) become (a cos + b sin, b cos - a sin)."""
    C = config.head_dim
    frequencies = (config.rotary_base ** (-np.arange(0, C, 2) / C)).astype(float32)
    angles = positions[:, None, :, None] * np.r_[frequencies, -frequencies]  # (B, 1, T, C)
    # Two shifts swap the halves. They fuse with their neighbours on a TPU, where a split or a roll goes through memory.
    up, down = (lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * 3 + [(by, -by, 0)]) for by in (C // 2, -C // 2))
    return x * jnp.cos(angles) + (up + down) * jnp.sin(angles)


@named_scope("embed")
def embed(config: Config, ops: Plain, params: Params, inputs: Inputs) -> Array:
    dtype = params["layers"][0]["q"].dtype  # activations take the matrices' dtype
    tokens = jnp.hstack([inputs.previous[:, :1], inputs.tokens])  # (B, 1 + T)
    embeddings = ops.look_up(params["tables"]["wte"], tokens, dtype)
    if config.embedding_norm:
        embeddings = norm(embeddings, config.norm_eps)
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
    scores = einsum("bktc,bksc->bkts", q, k, preferred_element_type=float32)
    scores = where(seen[:, None, None], scores.reshape(B, K, H // K, T, S), -jnp.inf).reshape(B, K, -1, S)
    exps = jnp.exp(scores - lax.stop_gradient(row_max(scores)))
    y = einsum("bkts,bksc->bktc", exps.astype(v.dtype), v, preferred_element_type=float32)
    y = y / row_sum(exps)  # the softmax's division comes last, where there are fewer numbers
    return y.astype(v.dtype).reshape(B, H, T, -1)


def remember(cache: Arrays, name: str, x: Array, positions: Array) -> Array:
    """Write x (B, K, T, C) into a layer's cache, and return it with those of all earlier positions, (B, K, S, C)."""
    if name in cache:
        rows, heads, _ = jnp.indices(x.shape[:3], sparse=True)
        x = cache[name].at[rows, heads, positions[:, None]].set(x, mode="drop")
    cache[name] = x
    return x


@named_scope("attention")
def attention(config: Config, ops: Plain, params: Params, index: int, x: Array, inputs: Inputs, cache: Arrays) -> Array:
    layer, window = params["layers"][index], config.windows[index]
    q, k, v = (ops.to_heads(x, layer[name], config.head_dim) for name in "qkv")  # (B, H or K, T, C)
    q_scale, k_scale = (config.qk_gain * inverse_rms(part, config.norm_eps) if config.qk_norm else 1 for part in (q, k))
    q, k = rotary(config, q, inputs.positions) * q_scale, rotary(config, k, inputs.positions) * k_scale
    if "value_gate" in layer:  # value embeddings (after arXiv 2410.17897): capacity at almost no FLOPs
        strength = config.value_gate_scale * gate(x, layer["value_gate"]).astype(v.dtype)  # (B, T, K)
        embedding = ops.look_up(params["tables"][f"value_{index}"], inputs.tokens, v.dtype)
        gated = strength[..., None] * embedding.reshape(*strength.shape, -1)  # (B, T, K, C)
        v = v + gated.swapaxes(1, 2)
    q, k, v = (array.astype(layer["q"].dtype) for array in (q / sqrt(config.head_dim), k, v))
    is_decoding = "k" in cache
    k, v = remember(cache, "k", k, inputs.positions), remember(cache, "v", v, inputs.positions)
    if is_decoding:
        y = plain_attention(q, k, v, visible(config, inputs.history, inputs.positions, arange(k.shape[2]), window))
    else:
        y = ops.attend(config, inputs.tokens, q, k, v, window)
    return ops.from_heads(y, layer["attn_proj"])


def activation(x: Array) -> Array:
    return jnp.square(jax.nn.relu(x))


@named_scope("mlp")
def mlp(config: Config, ops: Plain, layer: Params, x: Array, extras: Arrays) -> Array:
    hidden = ops.linear(x, layer["fc"])
    if config.gated_mlp:
        hidden = hidden * jax.nn.silu(ops.linear(x, layer["mlp_gate"]))
    else:
        hidden = ops.elementwise(activation, hidden)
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
    x = x + attention(config, ops, params, index, norm(x, config.norm_eps), inputs, cache)
    x = x + mlp(config, ops, params["layers"][index], norm(x, config.norm_eps), extras)
    return x, cache, extras


def locate(tokens: Array, past: tuple[Cache, Array] | None) -> Inputs:
    """Place `tokens` at the start of their rows, or after what a cache holds."""
    rows, positions = jnp.indices(tokens.shape, sparse=True)
    history = jnp.asarray(tokens)
    if past:
        cache, start = past
        positions += start[:, None]
        history = cache.tokens.at[rows, positions].set(tokens, mode="drop")
    return Inputs(tokens, where(positions > 0, history[rows, positions - 1], 0), positions, history)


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
    return norm(x, config.norm_eps).astype(x0.dtype), Cache(inputs.history, caches)


@named_scope("head")
def logits(config: Config, lm_head: Array, hidden: Array, dtype: Any = float32) -> Array:
    """Float32 logits (..., V), without the vocabulary's padding. `dtype` is that of the matmul."""
    scores = einsum("...d,vd->...v", hidden, lm_head[: config.vocab_size], preferred_element_type=dtype)
    scores = scores.astype(float32)
    if config.soft_cap:
        scores = config.soft_cap * jnp.tanh(scores / config.soft_cap)
    return scores


def cross_entropy(scores: Array, targets: Array) -> Array:
    """The loss at each position, from logits (..., V). A target of -1 gives a finite value."""
    is_target = arange(scores.shape[-1]) == targets[..., None]  # faster to differentiate than indexing
    scores = scores - lax.stop_gradient(row_max(scores))  # so that exp cannot overflow
    return jnp.log(jnp.exp(scores).sum(axis=-1)) - where(is_target, scores, 0).sum(axis=-1)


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


def l2_norm(x: Array, axis: int | Ints = (-2, -1)) -> Array:
    """The Frobenius norm of each matrix, or the norm along one axis."""
    return jnp.sqrt(jnp.square(x.astype(float32)).sum(axis, keepdims=True))


def orthogonalize(x: Array) -> Array:
    """Nearly the closest orthogonal matrix to each of a stack (N, rows, columns), by Newton-Schulz iteration."""
    dtype, (rows, columns) = x.dtype, x.shape[1:]
    typical_row = l2_norm(x) / sqrt(rows)
    x = x * (typical_row / maximum(l2_norm(x, -1), 1e-6))  # rows of equal norm converge sooner
    x = (x / (1.01 * l2_norm(x) + 1e-6)).astype(dtype)  # no singular value may start above 1
    for a, b, c in POLAR_EXPRESS:
        gram = x.mT @ x if rows > columns else x @ x.mT  # the smaller of the two
        polynomial = b * gram + c * (gram @ gram)
        x = a * x + (x @ polynomial if rows > columns else polynomial @ x)
    return x


def map_matrices(function: Callable, pytree: Any) -> Any:
    """Apply a function of a stack (N, rows, columns) to every matrix in a pytree, stacking those of one shape."""
    by_shape = defaultdict(list)
    for array in tree_leaves(pytree):
        by_shape[array.shape].append(array)
    for shape, arrays in by_shape.items():
        stack = jnp.stack(arrays).reshape(-1, *shape[-2:])
        home, count = jax.typeof(stack).sharding, len(stack)
        if home.mesh.empty:
            stack = function(stack)
        else:  # sharded matrices are dealt out whole, so that each is worked on by one device
            stack = jnp.pad(stack, ((0, -count % home.mesh.size), (0, 0), (0, 0)))
            dealt = reshard(stack, home.update(spec=P(home.mesh.axis_names)))
            stack = reshard(function(dealt), home)[:count]
        arrays[:] = jnp.unstack(stack.reshape(-1, *shape))
    return tree_map(lambda array: by_shape[array.shape].pop(0), pytree)  # in the order in which they went in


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
        zeros = tree_map(jnp.zeros_like, params)
        return MuonState(zeros, tree_map(mean_square, zeros))

    def update(
        updates: Any, state: Any, params: Any = None, *, momentum: Any = 0.95, weight_decay: Any = 0.0, **_: Any
    ) -> Any:
        if params is None and weight_decay:
            raise ValueError("Muon's weight decay needs the params")

        def blend(old: Array, gradient: Array) -> Array:
            return momentum * old + (1 - momentum) * gradient

        def to_full_norm(x: Array) -> Array:
            """The norm that a truly orthogonal matrix would have."""
            return x * (sqrt(min(x.shape[-2:])) / maximum(l2_norm(x), 1e-6))

        def weight_update(x: Array, variance: Array, weight: Array) -> Array:
            u = x * lax.rsqrt(maximum(variance, 1e-10))  # NorMuon evens out the neurons, and keeps the norm
            u = u * (l2_norm(x) / maximum(l2_norm(u), 1e-10))
            # Cautious: decay only the weights that the update already moves towards zero.
            decay = where(u * weight >= 0, weight_decay * weight, 0)
            tall_scale = sqrt(max(1, x.shape[-2] / x.shape[-1]))  # more outputs than inputs take a larger step
            return -learning_rate * tall_scale * (u + decay)

        # Momentum with Nesterov's look-ahead; orthogonalize it; track each neuron's variance; and take the step.
        average = tree_map(blend, state.momentum, updates)
        nesterov = optax.tree.cast(tree_map(blend, average, updates), dtype)
        direction = tree_map(to_full_norm, map_matrices(orthogonalize, nesterov))
        variance = tree_map(lambda old, x: 0.9 * old + 0.1 * mean_square(x), state.variance, direction)
        weights = updates if params is None else params  # with no decay, any will do
        return tree_map(weight_update, direction, variance, weights), MuonState(average, variance)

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


def make_optimizer(config: Config, rates: Rates, schedule: Schedule, dtype: str) -> GradientTransformation:
    """Muon for the matrices inside the layers, and AdamW for the rest. Any optax optimizer may take their place."""
    c = sqrt(768 / config.width)  # the rates were tuned at a width of 768, and a wider model needs lower ones
    adamw = partial(optax.adamw, eps=1e-10)  # of a rate and two betas
    init, update = muon(rates.matrix_lr, dtype)
    scheduled = partial(update, momentum=schedule.momentum, weight_decay=schedule.weight_decay)
    for_matrices = {
        "muon": GradientTransformation(init, scheduled),
        "adamw": adamw(rates.matrix_lr, 0.9, 0.95, weight_decay=schedule.weight_decay),
    }
    groups = {
        "matrix": for_matrices[config.optimizer],
        "lm_head": adamw(rates.unembedding_lr * c, 0.8, 0.96, weight_decay=0.01),
        "wte": adamw(rates.embedding_lr * c, 0.8, 0.995, weight_decay=0.001),
        "value": adamw(rates.embedding_lr * c / 2, 0.8, 0.995, weight_decay=0.01),
        "resid": adamw(rates.scalar_lr / 100, 0.8, 0.95, weight_decay=0.05),
        "x0": adamw(rates.scalar_lr, 0.96, 0.95, weight_decay=0.0),
        "smear": adamw(0.2, 0.8, 0.95, weight_decay=0.0),  # a fixed rate, as in nanochat
        "adamw": adamw(rates.scalar_lr / 100, 0.9, 0.95, weight_decay=0.0),  # for a gain or the like that you add
    }
    by_group = optax.partition(groups, tree_map(lambda spec: spec.group, param_specs(config)))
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
    moments: Any  # the optimizer state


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
        extras[name] = einsum("bt...,bt->...", value, abs(batch.weights), precision="highest")
    return loss + sum(value.sum() for name, value in extras.items() if name.startswith("loss/")), extras


def loss_and_gradients(
    config: Config,
    devices: Devices,
    microbatch: int,
    params: Params,
    batch: Batch,
    lengths: Ints = (),
    loss: Callable = weighted_loss,
) -> tuple[Arrays, Params]:
    """A batch's "loss" and its other values to log, and the gradients. Each device adds them up over microbatches.

    Given `lengths`, rows with no weight are skipped and the others are cut to one of them. That changes only the speed.
    """
    of_rows = partial(loss, config, replace(devices, training=True))
    target_count = maximum((batch.targets >= 0).sum(), 1)
    batch = batch._replace(weights=where(batch.targets >= 0, batch.weights, 0) / target_count)
    batch, cuts = _skip_padding(devices, batch, microbatch, lengths)

    def accumulate(params: Params, own_rows: Batch, cuts: _Cuts) -> Any:
        def add(totals: Any, rows: Batch) -> Any:
            shares = jax.value_and_grad(of_rows, has_aux=True)(_tables_in_float32(config, params), rows)
            return tree_map(jnp.add, totals, shares)

        zeros = optax.tree.zeros_like((jax.eval_shape(of_rows, params, own_rows), params), float32)
        return _for_each_microbatch(add, zeros, own_rows, microbatch, cuts)

    # Each device runs `accumulate` on its own rows, with a copy of the weights that is cast to `devices.dtype`.
    (total, sums), gradients = _sum_over_devices(devices, accumulate, params, batch, cuts)
    measured = {name: value / maximum(abs(batch.weights).sum(), 1e-30) for name, value in sums.items()}
    if cuts:
        measured["tokens"] = devices.count * sum(prod(shape) * count for shape, (_, count) in cuts.items())
    return measured | {"loss": total}, gradients


def compile_train_step(
    config: Config,
    devices: Devices,
    rates: Rates,
    layout: Layout,
    *,
    metrics: bool = False,
    lengths: Ints = (),
    loss: Callable = weighted_loss,
    extra: Any = None,
) -> Any:
    """The program `state, loss = step(state, batch, schedule)`, which consumes the state that it is given.

    With `metrics`, the loss comes in a dictionary of numbers that `Run.record` logs. `extra` is that of any one batch.
    """

    @named_scope("optimizer")
    def update(state: State, gradients: Params, loss: Array, schedule: Schedule, rates: Rates) -> Any:
        optimizer = optax.with_extra_args_support(make_optimizer(config, rates, schedule, devices.dtype))
        return optimizer.update(gradients, state.moments, state.params, value=loss)  # some ask for the loss

    def train_step(state: State, batch: Batch, schedule: Schedule, rates: Rates) -> tuple[State, Any]:
        measured, gradients = loss_and_gradients(config, devices, layout.microbatch, state.params, batch, lengths, loss)
        # Skip the update if no target has weight, as Muon would normalise its leftover momentum into a full step.
        multiplier: Any = schedule.multiplier * _counted(batch).any()
        schedule = schedule._replace(multiplier=multiplier)
        updates, moments = _on_shards(update, state, gradients, measured["loss"], schedule, rates)
        params: Any = optax.apply_updates(state.params, updates)
        measured["grad_norm"] = optax.tree.norm(gradients)
        measured["lr_multiplier"] = multiplier
        return State(params, moments), measured if metrics else measured["loss"]

    # The rates are an argument, so that runs which differ only in them share one compiled program.
    return partial(_compile_step(train_step, config, devices, layout, extra), rates=Rates(*map(float, rates)))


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
    seed: int | Ints = 0


class Reply(NamedTuple):
    tokens: Tokens  # with the end token, if the model wrote one
    sampled: list[bool]  # False where the calculator's result was forced in


def sample(scores: Array, settings: Array, uniform: Array) -> Array:
    """A token for each row of logits (B, V), given its temperature, top-k and top-p (B, 3) and a uniform number (B,).

    The settings are arrays, so that changing them compiles nothing.
    """
    temperature, top_k, top_p = settings.T[:, :, None]

    def draw_token() -> Array:
        gaps = row_max(scores) - scores
        probs = jnp.exp(-gaps / maximum(temperature, 1e-6))  # unnormalised: the softmax, times its sum
        # Keep the best tokens until they number top_k, and then until they hold top_p of the probability.
        probs = _keep_best(probs, gaps, top_k > 0, amounts=1, enough=top_k)
        probs = _keep_best(probs, gaps, top_p < 1, amounts=probs, enough=top_p * row_sum(probs))
        # Draw the first token that is left at which the running total passes the uniform number.
        cumulative = where(probs > 0, jnp.cumsum(probs, axis=-1), -1)
        has_passed = cumulative >= uniform[:, None] * row_max(cumulative)
        return jnp.argmax(where(temperature > 0, has_passed, gaps == 0), axis=-1)

    return cond((temperature > 0).any(), draw_token, lambda: scores.argmax(axis=-1))


class Burst(NamedTuple):
    """The next N steps of decoding, which a device takes without waiting for the host. For one row, B is left out."""

    token: Any  # (B,), each row's latest token
    position: Any  # (B,), of that token
    tokens_left: Any  # (B,), before the row reaches max_tokens
    forced: Any  # (B, N), the calculator's tokens, and -1 where the model chooses
    noise: Any  # (B, N), uniform numbers for `sample`
    settings: Any  # (B, 3), for `sample`


def decode_burst(
    config: Config,
    devices: Devices,
    params: Params,
    cache: Cache,
    burst: Burst,
    adjust: Any = None,
    *,
    pauses: Ints = (),
) -> tuple[Cache, Array]:
    """The cache, and the new tokens (B, N) with -1 past each row's last. `adjust` may change the logits, given those.

    A row stops after any of `pauses`: an end token, or that of a calculator call, which the host must answer.
    """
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
        token = where(burst.forced[:, index] >= 0, burst.forced[:, index], drawn)
        written = written.at[:, index].set(where(running, token, -1))
        running &= (index + 1 < burst.tokens_left) & ~jnp.isin(token, jnp.array(pauses))
        return index + 1, running, token, cache, written

    start = 0, burst.tokens_left > 0, burst.token, cache, jnp.full_like(burst.forced, -1)
    *_, cache, written = lax.while_loop(has_work, step, start)
    return cache, written


def tool_output(tokenizer: Tokenizer, reply: Tokens) -> Tokens:
    """The calculator's answer to a reply that ends in <|python_start|>EXPRESSION<|python_end|>; none if it fails."""
    special = tokenizer.special
    opening = max((at for at, token in enumerate(reply[:-1]) if token in tokenizer.names), default=0)
    if reply[opening] != special.python_start:
        return []
    result = calculate(tokenizer.decode(reply[opening + 1 : -1]))
    return [] if result is None else [special.output_start, *tokenizer.encode(result), special.output_end]


class Continuation:
    """A prompt and its growing reply. `generate` repeats `plan`, `decode_burst` and `extend` until each is done.

    `keys` are numbers that name it, and are mixed into the seed. So its reply does not depend on what is beside it.
    """

    def __init__(self, prompt: Tokens, sampling: Sampling, *keys: int):
        self.prompt, self.sampling, self.reply = prompt, sampling, Reply([], [])
        self.done = sampling.max_tokens == 0  # set it to end the reply early
        self._forced: Tokens = []  # the calculator's tokens that have yet to be fed in
        self._noise = default_rng([*np.ravel(sampling.seed), *keys]).random(sampling.max_tokens, float32)

    def plan(self, steps: int) -> Burst:
        """Its row of the next burst."""
        limit, *settings, _ = self.sampling
        count = len(self.reply.tokens)
        return Burst(
            token=(self.reply.tokens or self.prompt)[-1],
            position=len(self.prompt) + count - 1,
            tokens_left=limit - count,
            forced=(self._forced + [-1] * steps)[:steps],
            noise=self._noise.take(range(count, count + steps), mode="clip"),
            settings=settings,
        )

    def extend(self, tokenizer: Tokenizer, new: Tokens) -> None:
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

AXIS = "data"  # the mesh's one axis: it splits the rows of a batch, the master weights and the optimizer's state


@dataclass(frozen=True)
class Devices(Plain):
    """Where and how to compute. It has a fast twin of each of `Plain`'s operations, from section 6."""

    mesh: Mesh
    dtype: str  # of activations, and of the weights' working copy
    attention: str  # "splash", "cudnn" or "blocked"
    tile: int | None = None  # of the attention kernel, in place of its default
    remat: bool = False
    matmul: str | None = None  # "fp8" for the layers' matmuls in training
    one_hot: bool = False  # whether the tables' gradient is a matmul, in place of a scatter
    training: bool = False  # set inside the train step, where some kernels differ
    tuned: bool = True  # whether the train step is compiled with tools/chips.py's options for XLA
    memory: int = 0  # the bytes that each accelerator offers; 0 on a CPU, or without tools/chips.py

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
        """For the train step."""
        return load_tool("chips").xla_options(self) if has_tool("chips") else {}

    def tile_for(self, length: int) -> int:
        """How many queries the attention kernel takes together."""
        if self.attention == "splash":
            # Tiles of 128 leave the matrix unit idle, and those of 1,024 are mostly masked in a window of 512.
            return gcd(round_up(length, 128), round_up(self.tile or 512, 128))
        return self.tile or max(64, round_up(length // 8, 64))  # every block adds to the compile time

    def bucket(self, length: int) -> int:
        """What inference pads to. A chip takes 512, 2048, 8192...: it computes padding sooner than it compiles."""
        return bucket(length) if self.on_cpu else 512 * 4 ** ceil(log2(max(1, length / 512)) / 2)

    def sharding(self, *spec: Any) -> NamedSharding:
        return NamedSharding(self.mesh, P(*spec))

    def __str__(self) -> str:
        matmul, remat = ", fp8 matmuls" if self.matmul else "", ", remat" if self.remat else ""
        return f"{self.count} x {self.kind}, {self.dtype}, {self.attention} attention{matmul}{remat}"

    def _einsum(self, axes: str, x: Array, weight: Array) -> Array:
        """Of activations and a layer's matrix, in the matrix's dtype."""
        multiply = load_tool("chips", "--matmul").fp8_matmul if self.training and self.matmul else einsum
        return multiply(axes, x.astype(weight.dtype), weight)

    def linear(self, x: Array, weight: Array) -> Array:
        if self.on_cpu and not (self.training and self.matmul):
            return _cpu_linear(x.astype(weight.dtype), weight)
        return self._einsum("...i,oi->...o", x, weight)

    def to_heads(self, x: Array, weight: Array, head_dim: int) -> Array:
        # With the heads in the weight's shape, a TPU writes them where Splash reads them. A CPU would copy the weight,
        # and decoding one token gains nothing by it.
        if self.attention == "splash" and x.shape[1] > 1:
            return self._einsum("btd,hcd->bhtc", x, weight.reshape(-1, head_dim, x.shape[-1]))
        return super().to_heads(x, weight, head_dim)

    def from_heads(self, y: Array, weight: Array) -> Array:
        _, H, T, C = y.shape
        if self.attention == "splash" and T > 1:
            return self._einsum("bhtc,dhc->btd", y, weight.reshape(-1, H, C))
        return super().from_heads(y, weight)

    def look_up(self, table: Array, ids: Array, dtype: Any) -> Array:
        gather = load_tool("chips", "--one-hot").one_hot_look_up if self.one_hot else _cast_and_gather
        return gather(table, ids, dtype)

    def elementwise(self, function: Callable, x: Array) -> Array:
        """Keep only the input for the backward pass, and let JAX differentiate the function there.

        Without the barrier a TPU stores ReLU's mask instead, and packing that into bits costs as much as four matmuls.
        """
        wrapped = jax.custom_jvp(lambda x: function(x))  # or it would trace any default arguments
        wrapped.defjvps(lambda change, _, x: jax.jvp(function, (optimization_barrier(x),), (change,))[1])
        return wrapped(x)

    def attend(self, config: Config, tokens: Array, q: Array, k: Array, v: Array, window: int) -> Array:
        if not is_banded(config):
            return super().attend(config, tokens, q, k, v, window)
        T = q.shape[2]
        tile = self.tile_for(T)
        if self.attention == "splash":
            return _splash_attention(q, k, v, window, tile, self.on_cpu)
        if self.attention == "cudnn":
            return library_attention(q, k, v, window, "cudnn")
        # Plain attention on a tile of queries at a time, each against only the keys that they could see.
        positions, blocks = arange(T), []
        for first in range(0, T, tile):
            own, keys = slice(first, first + tile), slice(max(0, first - window), first + tile)
            seen = visible(config, tokens, positions[None, own], positions[keys], window)
            blocks.append(plain_attention(q[:, :, own], k[:, :, keys], v[:, :, keys], seen))
        return jnp.concatenate(blocks, axis=2)


def start_jax(args: Namespace | None = None) -> None:
    """Call it before touching a device. tools/chips.py turns on the compilation cache, and joins any other hosts."""
    if "cpu" not in (platforms := os.getenv("JAX_PLATFORMS") or "cpu"):
        jax.config.update("jax_platforms", f"{platforms},cpu")  # for section 8; the first stays the default
    if has_tool("chips"):
        load_tool("chips").set_up(args)
    elif args:
        log(f"note: for several hosts, and for the most speed, copy jaxchat's tools/chips.py into {_TOOLS}")


def choose_devices(head_dim: int, dtype: str | None = None, among: Any = None) -> Devices:
    """A mesh of all devices, or of `among`, with the fastest dtype and attention kernel that they have."""
    among = among or jax.devices()
    if jax.process_count() > 1 and not distributed.is_initialized():  # or every host would write as the first
        raise UserError("this machine is one of several hosts; set JAXCHAT_COORDINATOR=auto on each of them")
    platform, is_ampere = among[0].platform, capability(among[0]) >= 8  # or later
    dtype = dtype or ("bfloat16" if platform == "tpu" or is_ampere else "float32")
    if dtype == "float32" and platform != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")  # or accelerators round the factors
    kernel = "splash" if platform == "tpu" else "cudnn" if is_ampere and dtype == "bfloat16" else "blocked"
    devices = Devices(Mesh(among, [AXIS], (AxisType.Explicit,)), dtype, kernel)
    return load_tool("chips").examine(devices, head_dim) if has_tool("chips") else devices


def capability(gpu: Any) -> float:
    """NVIDIA's compute capability, or 0 for any other chip."""
    found = re.match(r"\d+\.\d", str(getattr(gpu, "compute_capability", "")))
    return float(found[0]) if found else 0


def _to_devices(array: Any, sharding: NamedSharding) -> Array:
    """Place an array that every host holds. It is copied, so the caller may go on changing it."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))


def split_rows(devices: Devices, *arrays: NDArray) -> list[Array]:
    return [_to_devices(array, devices.sharding(AXIS)) for array in arrays]


def to_host(array: Array) -> NDArray:
    """A whole copy of an array. All hosts must call this together."""
    return np.array(array if array.is_fully_addressable else process_allgather(array, tiled=True))


def on_any_host(*flags: int) -> list[bool]:
    """Whether each flag is set somewhere. It returns only when every host has called it."""
    return process_allgather(np.array(flags, bool)).any(axis=0).tolist()


def is_first_host() -> bool:
    # Asking for the process index starts a backend, which tok.py must not do.
    return not distributed.is_initialized() or jax.process_index() == 0


def row_program(body: Callable, donate: Ints = ()) -> Any:
    """Compile `body(config, devices, params, *arrays, **constants)` so that each device runs it on its own rows.

    Every device holds all of `params`. The arrays and the results are split along their first axis.
    """

    @wraps(body)
    def program(config: Any, devices: Devices, params: Params, *arrays: Any, **constants: Any) -> Any:
        local = partial(body, config, devices, **constants)
        specs = P(), *[P(AXIS)] * len(arrays)
        spread = jax.shard_map(local, mesh=devices.mesh, in_specs=specs, out_specs=P(AXIS), check_vma=False)
        return spread(params, *arrays)

    return jit(program, static_argnums=(0, 1), static_argnames=body.__kwdefaults__ or (), donate_argnums=donate)


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def bucket(length: int) -> int:
    """The next of 32, 64, 128, 256, 384, 512, 768, 1024, 1536...: few shapes to compile, and little padding."""
    power = max(32, _power_of_two(length))
    return power * 3 // 4 if power > 256 and length <= power * 3 // 4 else power


def parallel_map(function: Callable, items: Iterable) -> Iterator:
    """`map` on all cores, in order, reading only a little ahead. For work that releases the GIL, as tiktoken does."""
    workers = os.cpu_count() or 1
    with ThreadPoolExecutor(workers) as pool:
        futures = (pool.submit(function, item) for item in items)
        waiting = list(islice(futures, 2 * workers))
        while waiting:
            waiting += islice(futures, 1)
            yield waiting.pop(0).result()


def in_background(function: Callable, *arguments: Any, **options: Any) -> Callable:
    """Start a call in another thread. The function that is returned waits for its result.

    Several hosts must do all things in one order, so there it is that function that makes the call.
    """
    call = partial(function, *arguments, **options)
    return call if jax.process_count() > 1 else ThreadPoolExecutor(1, "background").submit(call).result


# ---- The weights and the optimizer state


def _weight_sharding(devices: Devices, shape: Shape) -> NamedSharding:
    """Each matrix is split by rows. One that is tiny, or whose rows do not divide, is whole on every device."""
    if len(shape) < 2 or min(shape[-2:]) < 16 or shape[-2] % devices.count:
        return devices.sharding()
    return devices.sharding(*[None] * (len(shape) - 2), AXIS, None)


def param_shapes(config: Config, devices: Devices) -> Params:
    return tree_map(
        lambda spec: ShapeDtypeStruct(spec.shape, float32, sharding=_weight_sharding(devices, spec.shape)),
        param_specs(config),
    )


def state_shapes(config: Config, devices: Devices) -> State:
    params = param_shapes(config, devices)
    with set_mesh(devices.mesh):  # without it, JAX 0.12 forgets that Adam's averages are split as the weights are
        moments = jax.eval_shape(make_optimizer(config, Rates(), Schedule(1.0), devices.dtype).init, params)

    def describe(like: Any) -> ShapeDtypeStruct:
        spec = like.sharding.spec if like.ndim and like.sharding else ()  # Adam's step counts have no sharding
        return ShapeDtypeStruct(like.shape, like.dtype, sharding=devices.sharding(*spec))

    return State(params, tree_map(describe, moments))


def make_state(
    config: Config, devices: Devices, checkpoint: Checkpoint | None = None, seed: int = 0, rates: Rates = Rates()
) -> State:
    """A checkpoint's weights and optimizer state on the devices. Whatever is missing starts fresh.

    `rates` are for an optimizer that keeps them in its state.
    """
    shapes = state_shapes(config, devices)
    if checkpoint:
        check_model(checkpoint)
        weights, saved = checkpoint.weights, checkpoint.moments
    else:
        weights, saved = named(init_params(config, seed)), {}
    # Apart from the training weights, and from whole paths, the names say whether it is this optimizer's state.
    if {name for name in saved if not name.startswith((_TRAINED, "[", "."))} == named(shapes.moments).keys():
        trained = {name: saved.get(f"{_TRAINED}.{name}", weights[name]) for name in weights}
        return State(_place(trained, shapes.params), _place(saved, shapes.moments))
    if saved:
        log("note: the checkpoint holds the state of another optimizer, so this one starts without it")
    params = _place(weights, shapes.params)
    init = make_optimizer(config, rates, Schedule(1.0), devices.dtype).init
    with set_mesh(devices.mesh):
        return State(params, jit(init, out_shardings=tree_map(lambda x: x.sharding, shapes.moments))(params))


def working_copy(devices: Devices, params: Params) -> Params:
    """All the weights on every device. Matrices are cast first, which halves the traffic."""
    return tree_map(lambda w: reshard(w.astype(devices.dtype) if w.ndim >= 2 else w, devices.sharding()), params)


def make_model(config: Config, tokenizer: Tokenizer, devices: Devices, params: Params) -> Model:
    """A model to run, from plain arrays or from the sharded weights of a `State`."""
    if not isinstance(getattr(params["lm_head"], "sharding", None), NamedSharding):
        params = _place(named(params), param_shapes(config, devices))
    return Model(config, tokenizer, devices, jit(working_copy, static_argnums=0)(devices, params))


# ---- The step's rows


class Layout(NamedTuple):
    """The shape of a step's batch."""

    rows: int  # over all devices
    length: int
    microbatch: int  # the rows that one device takes in one forward and backward pass

    @property
    def shape(self) -> Shape:
        return self[:2]


def rows_at_once(devices: Devices, length: int, config: Config | None = None) -> int:
    """The default microbatch. For training the model of `config`, tools/chips.py fits it to an accelerator's memory."""
    if config and devices.memory:
        return load_tool("chips").rows_that_fit(config, devices, length)
    return max(1, (1024 if devices.on_cpu else 8192) // length)  # a CPU wants it in its cache


def _largest_divisor(number: int, limit: int) -> int:
    return max(size for size in range(1, limit + 1) if number % size == 0)


def make_layout(
    devices: Devices, rows: int, length: int, microbatch: int | None, flag: str, config: Config | None = None
) -> Layout:
    """Spread `rows` over the devices, in the microbatch that is given or that fits. `flag` set the rows, for errors."""
    if rows % (unit := devices.count * (microbatch or 1)):
        raise UserError(
            f"{flag} gives {rows} rows a step, which does not divide among {devices.count} device(s) x "
            f"--device-batch-size {microbatch or 1}. A stopped run must keep its batch, and resumes on any count of "
            f"devices that divides {rows}. A new run can take "
            f"{round_up(rows, unit)} rows, which is {round_up(rows, unit) * length} tokens"
        )
    most = rows_at_once(devices, length, config)
    return Layout(rows, length, microbatch or _largest_divisor(rows // devices.count, most))


def _sum_over_devices(devices: Devices, local: Callable, params: Params, batch: Batch, cuts: _Cuts) -> Any:
    """Run `local` on each device's rows, with a working copy of `params`, and sum its loss and gradients.

    So weights cross between devices once before the microbatches, and gradients once after them.
    """
    specs = tree_map(lambda weight: _weight_sharding(devices, weight.shape).spec, params)

    def total(gradient: Array, spec: P) -> Array:
        if AXIS not in spec:
            return lax.psum(gradient, AXIS)
        return lax.psum_scatter(gradient, AXIS, scatter_dimension=gradient.ndim - 2, tiled=True)

    # With check_vma on, JAX would sum each microbatch's gradients over the devices by itself.
    @jax.shard_map(mesh=devices.mesh, in_specs=(P(), P(AXIS), P()), out_specs=(P(), specs), check_vma=False)
    def on_each_device(*arguments: Any) -> Any:
        loss, gradients = local(*arguments)
        return lax.psum(loss, AXIS), tree_map(total, gradients, specs)

    return on_each_device(working_copy(devices, params), batch, cuts)


# For each shape of microbatch, as (rows, length): a device's first row in that shape, and how many microbatches follow.
_Cuts = dict[Any, Pair]


def _counted(batch: Batch) -> Array:
    """The positions (B, T) whose target has weight, in this batch or in one that its `extra` holds."""
    counted = (batch.weights != 0) & (batch.targets >= 0)
    for part in tree_leaves(batch.extra, lambda node: isinstance(node, Batch)):
        if isinstance(part, Batch):
            counted |= _counted(part)
    return counted


def _skip_padding(devices: Devices, batch: Batch, microbatch: int, lengths: Ints) -> tuple[Batch, _Cuts]:
    """Deal the rows out to the devices, longest first, and plan microbatches that reach each row's last weight.

    The model looks only backwards, so what follows that position changes nothing. All devices get the same plan.
    """
    if not lengths:
        return batch, {}
    rows, full = batch.inputs.shape
    whole = reshard(batch, devices.sharding())
    needs = where(_counted(whole), arange(1, full + 1), 0).max(axis=1)
    order = jnp.argsort(-needs).reshape(-1, devices.count).T.ravel()
    cuts, first = {}, jnp.int32(0)
    for length, shorter in pairwise(sorted({full, *lengths, 0}, reverse=True)):
        size = min(microbatch * full // length, rows // devices.count)  # as many tokens as a full microbatch
        left = maximum((needs > shorter).sum() - first * devices.count, 0)
        count = -(-left // (size * devices.count))
        cuts[size, length] = first, count
        first += size * count
    return reshard(tree_map(lambda array: array[order], whole), devices.sharding(AXIS)), cuts


def _for_each_microbatch(add: Callable, totals: Any, rows: Batch, microbatch: int, cuts: _Cuts) -> Any:
    """`totals = add(totals, microbatch)`, for each microbatch of a device's rows."""
    if not cuts:
        microbatches = tree_map(lambda array: array.reshape(-1, microbatch, *array.shape[1:]), rows)
        return lax.scan(lambda totals, rows: (add(totals, rows), None), totals, microbatches)[0]

    def add_one(size: int, length: int, first: Array, index: Array, totals: Any) -> Any:
        own = first + index * size + arange(size)  # past the last row they hold zeros, and so no weight
        return add(totals, tree_map(lambda x: (x[:, :length] if x.ndim > 1 else x).take(own, 0, fill_value=0), rows))

    for (size, length), (first, count) in cuts.items():
        totals = lax.fori_loop(0, count, partial(add_one, size, length, first), totals)
    return totals


def choose_lengths(config: Config, devices: Devices, full: int, typical: Ints, rows: float) -> Ints:
    """The `lengths` that are worth compiling, for a run of about `rows` rows with lengths like those in `typical`."""
    return load_tool("chips").choose_lengths(config, devices, full, typical, rows) if has_tool("chips") else [full]


def _on_shards(update: Callable, state: State, *others: Any) -> Any:
    """`update(state, *others)`, for any optax optimizer."""
    try:
        return update(state, *others)
    except Exception:  # it was not written for sharded arrays, so the compiler must choose; another error comes again
        shardings = tree_map(lambda array: jax.typeof(array).sharding, (state.params, state.moments))
        return auto_axes(update, out_sharding=shardings)(state, *others)


def _compile_step(step: Callable, config: Config, devices: Devices, layout: Layout, extra: Any) -> Any:
    """Compile for these shapes and shardings. The new state is written over the old one."""
    check_causal(config)
    state = state_shapes(config, devices)
    rows: Callable = partial(ShapeDtypeStruct, layout.shape, sharding=devices.sharding(AXIS))
    batch = Batch(rows(int32), rows(int32), rows(float32), extra)
    outputs = tree_map(lambda like: like.sharding, state), devices.sharding()
    with set_mesh(devices.mesh):
        lowered = jit(step, donate_argnums=0, out_shardings=outputs).lower(state, batch, Schedule(1.0), rates=Rates())
        compiled = lowered.compile(devices.compiler_options)
    if compiled.input_shardings[0][2].weight_decay is None:  # JAX drops an argument that nothing reads
        log("warning: the optimizer does not read schedule.weight_decay, so --weight-decay does nothing")
    if type(state.moments) is tuple and any(hasattr(link, "z") for link in state.moments[:-1]):
        raise UserError("a schedule-free optimizer's updates must not be scaled; return it in place of the whole chain")
    return compiled


# ======================================================================================================================
# 6. Kernels
# ======================================================================================================================

# Each function here computes what plain code would, for any model. It only does so in the way that a device likes.


@jax.custom_vjp
def _cpu_linear(x: Array, weight: Array) -> Array:
    """A CPU repacks a matmul's second operand, which takes longer than multiplying a few rows. So they go second."""
    if not 1 < prod(x.shape[:-1]) <= 64:
        return inner(x, weight)
    columns = optimization_barrier(inner(weight, collapse(x, 0, -1)))  # or XLA would swap them back
    return columns.T.reshape(*x.shape[:-1], -1)


def _cpu_gradients(factors: Pair, gradient: Array) -> Pair:
    """A CPU transposes a matmul's first factor, slowly, so the narrower one goes first. The barrier keeps it there."""
    x, weight = factors
    if gradient.shape[-1] <= x.shape[-1]:
        return gradient @ weight, einsum("...o,...i->oi", gradient, x)
    transposed = collapse(x, 0, -1).T @ collapse(gradient, 0, -1)
    return gradient @ weight, optimization_barrier(transposed).T


_cpu_linear.defvjp(lambda *factors: (inner(*factors), factors), _cpu_gradients)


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


def library_attention(q: Array, k: Array, v: Array, window: int, implementation: Any) -> Array:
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

    def widen(path: KeyPath, weight: Array, spec: Spec) -> Array:
        is_table = array_name(path).startswith("tables.") or spec.group in ("wte", "value", "lm_head")
        return weight.astype(float32) if is_table else weight

    return tree_map_with_path(widen, weights, param_specs(config))


# Casting comes first, so that a float32 copy of the table never has to exist.
_cast_and_gather: Any = jax.custom_jvp(lambda table, ids, dtype: table.astype(dtype)[ids], nondiff_argnums=(2,))


@_cast_and_gather.defjvp
def _gather_and_cast(dtype: Any, inputs: Pair, changes: Pair) -> Pair:
    # The barrier keeps a TPU from merging the cast with the caller's reshapes, which makes for a slower copy.
    return inputs[0].astype(dtype)[inputs[1]], optimization_barrier(changes[0][inputs[1]].astype(dtype))


CHUNK_POSITIONS = 8192


def _in_chunks(devices: Devices, *arrays: Array) -> list[Array]:
    """Regroup (B, T, ...) as (chunks, positions, ...)."""
    # A CPU wants a chunk's logits in its cache. A TPU wants few chunks, as each adds to the head's whole gradient.
    size = _largest_divisor(prod(arrays[0].shape[:2]), 256 if devices.on_cpu else CHUNK_POSITIONS)
    return [array.reshape(-1, size, *array.shape[2:]) for array in arrays]


def _sum_in_chunks(devices: Devices, losses: Callable, lm_head: Array, hidden: Array, batch: Batch) -> Array:
    """`(losses(lm_head, hidden, batch.targets) * batch.weights).sum()`, a chunk of positions at a time.

    JAX takes each chunk's gradient while its logits exist, so they are neither stored nor computed twice.
    """

    def with_gradients(lm_head: Array, hidden: Array, batch: Batch) -> Any:
        def add(totals: Any, chunk: list) -> Any:
            hidden, targets, weights = chunk
            chunk_loss = jax.value_and_grad(lambda *inputs: (losses(*inputs, targets) * weights).sum(), (0, 1))
            loss, (d_head, d_hidden) = chunk_loss(narrow, hidden)
            return (totals[0] + loss, totals[1] + d_head), d_hidden

        narrow, zeros = lm_head.astype(hidden.dtype), (float32(0), jnp.zeros(lm_head.shape))
        (loss, d_head), d_hidden = lax.scan(add, zeros, _in_chunks(devices, hidden, batch.targets, batch.weights))
        return loss, (d_head, d_hidden.reshape(hidden.shape))

    total = jax.custom_vjp(lambda *arguments: with_gradients(*arguments)[0])
    total.defvjp(with_gradients, lambda gradients, scale: (*((scale * d).astype(d.dtype) for d in gradients), None))
    return total(lm_head, hidden, batch)


def _keep_best(probs: Array, gaps: Array, wanted: Array, amounts: Any, enough: Array) -> Array:
    """Zero all but the fewest best tokens whose `amounts` add up to `enough`, in the rows where that is `wanted`.

    `gaps` is how far each logit lies below the best. Bisecting on them is far faster than a sort, and it is exact
    for any range of logits, because floats that are not negative have the same order as their bits.
    """
    bits = lax.bitcast_convert_type(gaps, int32)

    def refine(place: Array, cut: Array) -> Array:
        """Set the cut's next bit, from the top down, if the tokens before that are not yet enough."""
        trial = cut | (2**30 >> place)
        return where(row_sum(where(bits < trial, amounts, 0)) < enough, trial, cut)

    def filtered() -> Array:
        cut = lax.fori_loop(0, 31, refine, jnp.zeros_like(wanted, int32))
        return where((bits <= cut) | ~wanted, probs, 0)

    return cond(wanted.any(), filtered, lambda: probs)


def _sample_on_cpu(scores: Array, settings: Array, noise: Array) -> Array:
    """A CPU finds the best few tokens much faster than it bisects, so with a small top-k only those go on.

    The two ways turn the same noise into different tokens, so a row's way depends on its own settings alone.
    """
    temperature, top_k, _ = settings.T
    is_small = (temperature > 0) & (top_k > 0) & (top_k <= 64)

    def among_best() -> Array:
        best, tokens = lax.top_k(scores, 64)
        best = where(arange(64) < top_k[:, None], best, -jnp.inf)
        return tokens[arange(len(tokens)), sample(best, settings.at[:, 1].set(0), noise)]

    def among_all() -> Array:
        return sample(scores, where(is_small[:, None], jnp.array([0, 0, 1]), settings), noise)

    skip = partial(jnp.zeros, len(scores), int32)
    return where(is_small, cond(is_small.any(), among_best, skip), cond(is_small.all(), skip, among_all))


# ======================================================================================================================
# 7. Batched inference
# ======================================================================================================================


def target_log_probs(config: Config, devices: Devices, params: Params, batch: Batch) -> Array:
    """The log-probability (B, T) of each target, and 0 where there is none. This one is for use inside a loss."""

    @jax.checkpoint  # so that a gradient stores no logits
    def of_chunk(chunk: list) -> Array:
        hidden, targets = chunk
        return where(targets >= 0, -cross_entropy(logits(config, params["lm_head"], hidden), targets), 0)

    hidden, _ = forward(config, devices, params, batch.inputs)
    return lax.map(of_chunk, _in_chunks(devices, hidden, batch.targets)).reshape(batch.targets.shape)


row_log_probs = row_program(target_log_probs)


def log_probs(model: Model, batch: Batch) -> Array:
    """`target_log_probs` under a model, compiled, with the rows spread over its devices."""
    return row_log_probs(model.config, model.devices, model.params, batch)


def bits_per_byte(model: Model, rows: list[Row], layout: Layout, lengths: Ints = ()) -> float:
    """Loss per byte of text, which compares across tokenizers. Special and untrained tokens do not count.

    Each batch is padded to the shortest of `lengths` that holds it, or else to the layout's.
    """
    sizes = np.array([*model.tokenizer.sizes, 0])  # the last is for a target of -1
    count = layout.microbatch * model.devices.count
    rows = sorted(rows, key=_row_length, reverse=True)
    nats = total_bytes = 0.0
    for first in range(0, len(rows), count):
        length = min((fit for fit in lengths if fit >= _row_length(rows[first])), default=layout.length)
        batch = make_batch(model.devices, rows[first : first + count], (count, length))
        own_bytes = sizes[to_host(batch.targets)]
        nats -= to_host(log_probs(model, batch))[own_bytes > 0].sum(dtype=float)
        total_bytes += own_bytes.sum()
    return float(nats / np.log(2) / max(total_bytes, 1))


def score_tokens(model: Model, tokens: Ints) -> NDArray:
    """The loss, in nats, of each token after the first."""
    batch = make_batch(model.devices, [[Example(np.array(tokens))]], (model.devices.count, bucket(len(tokens) - 1)))
    return -to_host(log_probs(model, batch))[0, : len(tokens) - 1]


def score(model: Model, text: str) -> NDArray:
    """The loss, in nats, of each token of a text, given BOS and the tokens before it."""
    return score_tokens(model, [model.tokenizer.special.bos, *model.tokenizer.encode(text)])


@row_program
def prefill(config: Config, devices: Devices, params: Params, tokens: Array) -> Cache:
    return forward(config, devices, params, tokens)[1]


def fill_cache(model: Model, prompts: Sequence[Ints], rows: int, length: int = 0) -> Cache:
    """The cache of these prompts, padded to `rows` rows, and to `length` or else a bucket."""
    config, _, devices, params = model
    if not can_decode(config):
        raise UserError(
            "this model gives other logits from its cache than from a full pass, so it cannot sample, chat or take "
            "CORE. A layer that reads earlier positions must keep them with `remember`, in common.py"
        )
    least = 128 // rows  # so few tokens take no time worth a program of their own
    tokens = np.zeros((rows, length or devices.bucket(max(least, *map(len, prompts)))), int32)
    for row, prompt in enumerate(prompts):
        tokens[row, : len(prompt)] = prompt
    return prefill(config, devices, params, *split_rows(devices, tokens))


@row_program
def widen(config: Config, devices: Devices, _: Params, cache: Cache, *, copies: int = 1, capacity: int = 0) -> Cache:
    """Repeat each row of a cache, and pad or crop it to `capacity` positions."""

    def resize(array: Array) -> Array:
        room = [(0, 0, 0)] * array.ndim
        room[1 if array is cache.tokens else 2] = (0, capacity - cache.tokens.shape[1], 0)  # the axis of positions
        return lax.pad(array.repeat(copies, axis=0), array.dtype.type(0), room)

    return tree_map(resize, cache)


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
    arrays = map(np.array, zip(*plans, strict=True), [int32] * 4 + [float32] * 2)
    burst = Burst(*split_rows(devices, *arrays))
    cache, written = decode(config, devices, params, cache, burst, adjust, pauses=tokenizer.special.pauses)
    new = to_host(written).tolist()
    for slot, row in running.items():
        row.extend(tokenizer, [token for token in new[slot] if token >= 0])
    return cache


def cache_room(config: Config, devices: Devices) -> int:
    """Bytes for a cache on each device."""
    return load_tool("chips").cache_room(config, devices) if devices.memory else 2**29


def prompts_that_fit(config: Config, devices: Devices, room: int, length: int, samples: int = 1) -> int:
    """How many prompts fit in `room` bytes of cache on each device, when each gets `samples` rows of `length`."""
    token_bytes = 2 * config.depth * config.kv_heads * config.head_dim * jnp.dtype(devices.dtype).itemsize
    fitting = room // (samples * token_bytes * devices.bucket(length))
    most = max(1, min(fitting, 64 // samples if devices.on_cpu else 64))
    return devices.count * 2 ** int(log2(most))


BURST = 16  # steps


def _complete(model: Model, groups: list, count: int) -> None:
    """Decode a batch of `count` groups to its end. A group's `Continuation`s share a prompt, which runs once."""
    config, _, devices, _ = model
    copies = len(groups[0])
    slots = [*chain(*groups)] + [None] * copies * (count - len(groups))
    cache = fill_cache(model, [group[0].prompt for group in groups], count)
    # A CPU spends much of a batch's step on reading the cache, so there it starts small, and grows.
    grows = devices.on_cpu and len(slots) > devices.count
    while running := [row for row in chain(*groups) if not row.done]:
        soon = max(32, *(len(row.reply.tokens) + BURST for row in running)) if grows else sys.maxsize
        capacity = devices.bucket(max(len(row.prompt) + min(soon, row.sampling.max_tokens) for row in running))
        if copies > 1 or capacity > cache.tokens.shape[1]:
            cache, copies = widen(config, devices, {}, cache, copies=copies, capacity=capacity), 1
        cache = advance(model, cache, slots, BURST)


def generate(model: Model, prompts: Sequence[Tokens], sampling: Sampling, samples: int = 1) -> list[list[Reply]]:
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
    batches, sizes = [], []  # the last is padded to its size, so that it needs no programs of its own
    for_all = devices.count * _power_of_two(ceil(len(groups) / devices.count))
    while waiting:
        size = prompts_that_fit(config, devices, room, len(waiting[0][0].prompt) + sampling.max_tokens, samples)
        sizes.append(min(size, for_all))
        batches.append(waiting[:size])
        del waiting[:size]
    # Most of a step on a CPU uses one core, so two batches run at a time.
    with ThreadPoolExecutor(2) as pool, ExitStack() as on_exit:
        for batch in batches:
            on_exit.callback(batch.clear)  # which ends it, or Ctrl-C would wait for whole batches
        each = pool.map if devices.on_cpu and devices.count == 1 else map
        done = each(partial(_complete, model), batches, sizes)
        list(progress(done, total=len(batches), desc="generating", leave=False, delay=2))
    return [[row.reply for row in group] for group in groups]


def samples(model: Model, val: Conversations | list[Row]) -> Fields:
    """A few greedy texts for a person to read, for `Run.note`. A model that cannot decode still trains."""
    return load_tool("preview").samples(model, val) if has_tool("preview") and can_decode(model.config) else {}


# ======================================================================================================================
# 8. Checks
# ======================================================================================================================

# The machine's tricks rest on facts about the model, which an edit may change. So each is checked by value, once.


def _to_cpu(arrays: Any) -> Any:
    return jax.device_put(arrays, jax.local_devices(backend="cpu")[0])


def _on_host(function: Callable, config: Config, *arrays: Any) -> Any:
    """Run in float32 on the CPU, which gives the same numbers on any machine. A thread keeps it out of any trace."""
    # It runs once, so only compiling takes time.
    program = jit(function, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})
    with ThreadPoolExecutor(1) as thread:
        return jax.device_get(thread.submit(lambda: program(config, *_to_cpu(arrays))).result())


def _agree(one: Any, other: Any) -> bool:
    """Rounding in float32 moves them by under a tenth of this."""
    return np.allclose(one, other, rtol=0, atol=3e-4 * np.abs(one).max())


@lru_cache
def is_banded(config: Config) -> bool:
    """Whether plain attention is what the kernels compute: a softmax over the window, and no other mask or term."""

    def both(config: Config, tokens: Array, qkv: Array) -> Any:
        q, k, v = qkv
        ours = [Plain().attend(config, tokens, q, k, v, window) for window in windows]
        return ours, [library_attention(q, k, v, window, "xla") for window in windows]

    windows, length = {*config.windows}, min(config.context, 4096)
    qkv = default_rng(0).normal(size=(3, 1, 2, length, 16))
    tokens = config.vocab_size - 1 - np.arange(length)[None] % 13  # every special token, and a few others
    if _agree(*_on_host(both, config, tokens, qkv)):
        return True
    log("note: the attention kernels cannot follow your edit, so attention runs your own code, more slowly")
    return False


def _probe(config: Config, params: Params) -> Array:
    """Sixteen logits at each position of two rows that part at 13. Then each cache takes the other's next five."""
    config = replace(config, short_window=5, window_pattern="SL")  # so that a window's edge shows in so few tokens
    tokens = jnp.array([[*b"The people in our world"], [*b"The people inside a car"]]).at[:, ::16].set(config.bos)
    hidden, cache = forward(config, Plain(), params, tokens)
    again, _ = forward(config, Plain(), params, tokens[::-1, 13:18], (cache, jnp.array([13, 13])))
    return logits(config, params["lm_head"], jnp.hstack([hidden, again]))[..., 97:113]  # the letters a to p


@lru_cache
def _probe_layers(config: Config) -> NDArray:
    """With random weights, since a part whose weights start at zero would not show."""
    rng = RandomState(0)  # which NumPy promises never to change

    @lru_cache  # the layers share their arrays, which keeps a large model's check small
    def noise(kind: str, shape: Shape) -> Array:
        values = np.resize(rng.randn(10_007).astype(float32), shape)
        return _to_cpu(values / sqrt(shape[-1]) if len(shape) > 1 else 0.7 + 0.1 * values)

    params = tree_map_with_path(lambda path, x: noise(re.sub(r"\d", "", keystr(path)), x.shape), param_specs(config))
    return _on_host(_probe, config, params)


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


def own_logits(config: Config, weights: Fields) -> list[float]:
    """What this code makes of these weights."""
    params = tree_map_with_path(lambda path, _: weights[array_name(path)], param_specs(config))
    return _on_host(_probe, config, params)[0, :23].ravel().tolist()


def _signature(config: Config, weights: Fields) -> list:
    """Stored with weights, so that other code shows. While some are still near zero, only random ones show it."""
    return [config.windows, own_logits(config, weights), _probe_layers(config)[0, :23].tolist()]


def check_model(checkpoint: Checkpoint, other_code: bool = False) -> None:
    """Refuse weights that were trained as another model. It starts JAX, so loading leaves it until hosts have met."""
    check_causal(checkpoint.config)
    if other_code or not checkpoint.folder:
        return
    if checkpoint.probe:
        is_same = all(map(_agree, checkpoint.probe, _signature(checkpoint.config, checkpoint.saved)))
    else:
        is_same = load_tool("earlier_formats", "an older checkpoint").is_same_model(checkpoint)
    if not is_same:
        raise UserError(
            f"{checkpoint.folder} was trained by other model code: {__file__} turns its weights into other logits. "
            "Open it with the code that trained it or, if you mean this, add --other-code"
        )


# ======================================================================================================================
# 9. Tokenizer
# ======================================================================================================================

# Each is {"role": ..., "content": a string, or a list of parts}. A part has a type, a text, and perhaps "train".
Messages = list[Fields]
# nanochat's. It is what a tokenizer file means if it names no pattern, so for another, edit tok.py.
SPLIT_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
PORTABLE_PATTERN = SPLIT_PATTERN.replace("{1,2}", "")  # llama.cpp has no rule for pairs of digits


class Special(NamedTuple):
    """The ids of <|bos|>, <|user_start|> and so on, which in our own tokenizers follow the merges in this order."""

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
    def ends(self) -> Ints:
        """The tokens at which a reply stops."""
        return self.assistant_end, self.bos

    @property
    def pauses(self) -> Ints:
        return *self.ends, self.python_end


class Example(NamedTuple):
    """A stretch of tokens to train on."""

    tokens: NDArray
    trained: Any = True  # which tokens are targets: an array, or True for all
    weight: float = 1.0  # of each target's loss; in RL, the advantage


def _parts(content: Any) -> list[Fields]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def said(content: Any) -> str:
    """The trained text of a reply, without its calculator calls."""
    return "".join(part["text"] for part in _parts(content) if part["type"] == "text" and part.get("train", True))


class Tokenizer:
    """Byte-level BPE. `pieces` holds each token's bytes: the 256 single bytes, then the merges.

    An imported model's is `foreign`: it has its own special tokens' "names" among the pieces, the nine of them that
    are "special" to us, and perhaps its own "chat" format.
    """

    def __init__(self, pieces: Sequence[bytes], pattern: str = SPLIT_PATTERN, foreign: Any = None):
        self.pieces, self.pattern, self.foreign = list(pieces), pattern, foreign or {}
        own = {f"<|{name}|>": token for token, name in enumerate(Special._fields, len(pieces))}
        ids = self.foreign.get("names", own)
        self.names = {token: name for name, token in ids.items()}
        self.vocab_size = max(len(pieces), max(self.names) + 1)
        self.sizes = [0 if token in self.names else len(pieces[token]) for token in range(self.vocab_size)]
        self.special = special = Special(*self.foreign.get("special", own.values()))
        # The chat format, as tokens and texts. A user's turn may be the first, and may follow a system message.
        asks = [[special.user_start, text, special.user_end] for text in ("{user}", "{system}\n\n{user}")]
        chat = {"start": [special.bos], "first": asks, "later": asks, "reply": [special.assistant_start]}
        self.chat: Fields = self.foreign.get("chat", chat)
        # A foreign one may lack a few bytes. They get ranks past its end, and are dropped, as by transformers.
        ranks = {bytes([byte]): self.vocab_size + byte for byte in range(256)}
        ranks |= {piece: rank for rank, piece in enumerate(pieces) if rank not in self.names}
        self.encoding = tiktoken.Encoding("jaxchat", pat_str=pattern, mergeable_ranks=ranks, special_tokens=ids)
        self.decode = self.encoding.decode  # of tokens, into text
        self.fingerprint = digest(self.serialize())

    def serialize(self) -> bytes:
        """tiktoken's rank format. Another pattern goes first, so that a reader that would ignore it fails instead."""
        about = dumps(self.pattern) + f" {dumps(self.foreign)}" * bool(self.foreign)
        header = b"" if about == dumps(SPLIT_PATTERN) else f"# pattern {about}\n".encode()
        return header + b"".join(b"%s %d\n" % (b64encode(piece), rank) for rank, piece in enumerate(self.pieces))

    def encode_to_array(self, text: str) -> NDArray:
        """The tokens of ordinary text: a special token's name gets no special treatment."""
        try:
            tokens = self.encoding.encode_to_numpy(text, disallowed_special=())
            return tokens[tokens < self.vocab_size]
        except UnicodeEncodeError:
            raise UserError("the text holds bytes that are not valid Unicode; pass it as UTF-8") from None
        except ValueError:  # tiktoken's matcher gives up on runs of about a million spaces
            half = len(text) // 2
            return np.append(self.encode_to_array(text[:half]), self.encode_to_array(text[half:]))

    def encode(self, text: str) -> Tokens:
        return self.encode_to_array(text).tolist()

    def ask(self, user: str, system: str = "", is_first: bool = True) -> Tokens:
        """A user's turn. Only the format's own tokens are special, so what people type stays text."""
        tokens: Tokens = []
        for part in self.chat["first" if is_first else "later"][bool(system)]:
            tokens += self.encode(part.format(user=user, system=system)) if isinstance(part, str) else [part]
        return tokens

    def render(self, messages: Messages) -> Example:
        """A conversation's tokens. Only what the assistant itself writes is trained."""
        special, system = self.special, ""
        tokens, trained = self.chat["start"][:], [False]

        def add(span: Tokens, is_target: bool) -> None:
            tokens.extend(span)
            trained.extend([is_target] * len(span))

        for message in messages:
            role, content = message["role"], message["content"]
            if role == "system":
                system = content
            elif role == "user":
                add(self.ask(content, system, is_first=len(tokens) == 1), False)
                system = ""
            else:
                add(self.chat["reply"], False)
                for part in _parts(content):
                    kind, span = part["type"], self.encode(part["text"])
                    if kind == "python":
                        span = [special.python_start, *span, special.python_end]
                    elif kind == "python_output":
                        span = [special.output_start, *span, special.output_end]
                    add(span, kind != "python_output" and part.get("train", True))
                add([special.assistant_end], any(part.get("train", True) for part in _parts(content)))
        return Example(np.array(tokens, int32), np.array(trained))

    def prompt(self, messages: Messages) -> Tokens:
        """The tokens that ask for the assistant's next turn."""
        return self.render(messages).tokens.tolist() + self.chat["reply"]

    def spoken(self, reply: Ints) -> str:
        """What a reply says, leaving out calculator calls, their results and special tokens."""
        kept, in_tool = [], False
        for token in reply:
            if token in self.names:
                in_tool = token in (self.special.python_start, self.special.output_start)
            elif not in_tool:
                kept.append(token)
        return self.decode(kept)


def load_tokenizer(path: Path | str) -> Tokenizer:
    """Read a .tiktoken file, or the one in a tokens folder, a checkpoint or a stage's folder."""
    path = Path(path)
    if path.is_dir():
        path = _file([*_checkpoint_folders(path), path][0], _TOKENIZER)
    try:
        text = path.read_text("utf-8-sig").strip()
        _, header, foreign, lines = re.split(r'^(?:# pattern ("(?:\\.|[^"\\])*")(.*))?', text)
        pairs = filter(None, map(str.split, lines.splitlines()))
        ranks = {b64decode(piece, validate=True): int(rank) for piece, rank in pairs}
        if foreign:  # it is an import's, and its checkpoint has its checksum
            return Tokenizer(list(ranks), loads(header), loads(foreign))
        return tokenizer_from_ranks(ranks, path, loads(header) if header else SPLIT_PATTERN)
    except ValueError:
        raise UserError(f"{path} is not a .tiktoken file: each line must be base64 bytes, a space and a rank") from None


def tokenizer_from_ranks(ranks: dict, origin: Path, pattern: str = SPLIT_PATTERN) -> Tokenizer:
    if set(ranks.values()) != set(range(len(ranks))) or Counter(map(len, ranks))[1] < 256:
        raise UserError(f"{origin} is not a whole tokenizer: it needs all 256 bytes, and ranks from 0 with no gaps")
    return Tokenizer(sorted(ranks, key=ranks.__getitem__), pattern)


_OPERATORS: dict = {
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

    def evaluate(node: Any) -> Any:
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
    with suppress(Exception):  # a model writes anything: bad syntax, deep nesting, a division by zero
        result = evaluate(ast.parse(expression.strip(), "<calculator>", "eval").body)
        if isfinite(result):
            return str(result + 0).removesuffix(".0")  # adding 0 turns -0.0 into 0.0
    return None


# ======================================================================================================================
# 10. Rows
# ======================================================================================================================

Row = list[Example]  # laid end to end, in one row of a batch


def _row_length(row: Row) -> int:
    """The positions that it takes in a batch. Its last token is only a target."""
    return sum(len(example.tokens) for example in row) - 1


def make_batch(devices: Devices, rows: list[Row], shape: Shape) -> Batch:
    """Rows of up to T + 1 tokens, padded to `shape`."""
    tokens, trained, weights = (np.zeros((shape[0], shape[1] + 1), kind) for kind in ("int32", "bool", "float32"))
    for index, row in enumerate(rows):
        end = 0
        for example in row:
            at = index, slice(end, end := end + len(example.tokens))
            tokens[at], trained[at], weights[at] = example
    targets = np.where(trained, tokens, -1)
    return Batch(*split_rows(devices, tokens[:, :-1], targets[:, 1:], (weights * trained)[:, 1:]))


def shuffled(items: Sequence, seed: int) -> list:
    return draw(items, len(items), 0, seed)


@lru_cache(32)  # one or two epochs of each source of a mixture
def _permutation(size: int, seed: int, epoch: int) -> NDArray:
    return default_rng([seed, epoch]).permutation(size)


def draw(items: Sequence, count: int, step: int, seed: int) -> list:
    """The `count` items that a step takes. Each epoch goes through all of them, in an order of its own."""
    size, first = len(items), step * count
    return [items[_permutation(size, seed, at // size)[at % size]] for at in range(first, first + count)]


def best_fit(examples: Iterable[Example], capacity: int, crop: bool) -> Iterator[Row]:
    """Fill each row with the longest example in a buffer that fits, again and again. Only lengths are read.

    When none fits, `crop` fills the rest with the start of the shortest and drops its tail. The buffer takes more
    examples while it holds under 1,000: nanochat's 128 at a time when cropping.
    """
    incoming = iter(examples)
    buffer: Row = []  # sorted by length, and the oldest first among equals
    lengths: list[int] = []
    row, room = [], capacity
    while True:
        for example in islice(incoming, round_up(max(0, 1000 - len(buffer)), 128 if crop else 1)):
            at = bisect_right(lengths, length := len(example.tokens))
            buffer.insert(at, example)
            lengths.insert(at, length)
        if fitting := bisect_right(lengths, room):
            at = bisect_left(lengths, lengths[fitting - 1])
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
        case {"format": 1, "dtype": "<u2" | "<u4", "train": list(), "val": list(), "recipe": dict(), "tokenizer": _}:
            return manifest
    raise UserError(f"{path} is damaged, or is not in token format 1; choose another folder, or tok.py --overwrite")


def read_shard(stem: Path | str, shard: Fields, dtype: str) -> NDArray:
    """A shard's tokens, if its two files are as tok.py wrote them."""
    with suppress(OSError, ValueError, LookupError):
        tokens = np.asarray(np.memmap(f"{stem}.tokens", dtype, "r"))
        ends = np.fromfile(f"{stem}.lengths", "<u4").cumsum(dtype=int)
        # The lengths have no checksum, but each document must start at a BOS of its own.
        is_parted = (tokens[ends[:-1]] == tokens[0]).all() and len(np.unique(ends)) == shard["documents"]
        if is_parted and ends[-1] == len(tokens) == shard["tokens"] and crc32(tokens.data) == shard["crc32"]:
            return tokens
    raise UserError(f"{stem}.tokens or its .lengths is damaged or missing; remove them, and run tok.py again")


class Corpus:
    """One split of a tokens folder: documents that each start with BOS, laid end to end in memory-mapped files."""

    def __init__(self, folder: Path | str, split: str):
        path = Path(folder, "tokens.json")
        if not path.is_file():
            raise UserError(f"{folder} is not a finished tokens folder; tok.py --data TEXT --out DIR makes one")
        manifest, self.tokenizer = read_manifest(path), load_tokenizer(folder)
        if self.tokenizer.fingerprint != manifest["tokenizer"]:
            raise UserError(f"{folder}/tokenizer.tiktoken is not the tokenizer that made these token files")
        shards, self._stem = manifest[split], f"{folder}/{split}_"
        self.fingerprint = digest(dumps([manifest["tokenizer"], shards]).encode())
        self._read = lambda index: read_shard(f"{self._stem}{index:05d}", shards[index], manifest["dtype"])
        *self._starts, self.size = 0, *accumulate(shard["tokens"] for shard in shards)

    @cached_property
    def files(self) -> list[NDArray]:
        """All are checked together, and not when a paid-for run reaches each."""
        return list(parallel_map(self._read, range(len(self._starts))))

    def windows(self, length: int, seed: int, first: int = 0) -> Iterator[Row]:
        """For `--packing keep`: endless rows of BOS and a stretch of `length` tokens, shuffled, from the `first` on."""
        for index in range(first, sys.maxsize):
            [at] = draw(range(0, self.size, length), 1, index, seed)
            row, end = [Example(np.array([self.tokenizer.special.bos]))], min(at + length, self.size)
            while at < end:
                shard = bisect_right(self._starts, at) - 1
                row.append(Example(self.files[shard][at - self._starts[shard] : end - self._starts[shard]]))
                at += len(row[-1].tokens)
            yield row

    def __iter__(self) -> Iterator[Example]:
        for index, tokens in enumerate(self.files):
            end = 0
            for length in np.fromfile(f"{self._stem}{index:05d}.lengths", "<u4").tolist():
                yield Example(tokens[end : (end := end + length)])

    def sample_rows(self, tokens: int, length: int, packing: str) -> list[Row]:
        """About `tokens` tokens to validate on, and one pass at most. Cropping keeps nanochat's order, to compare."""
        rows = best_fit(self, length + 1, crop=True) if packing == "crop" else self.windows(length, seed=0)
        return list(islice(rows, min(max(1, tokens // length), ceil(self.size / length))))


# ======================================================================================================================
# 11. Checkpoints
# ======================================================================================================================

_CHECKPOINT_FORMAT = 3
MARKER = "checkpoint.msgpack"  # written last: a folder without it is not a checkpoint
_TOKENIZER = "tokenizer.tiktoken"
_FILES = ("weights.npz", "moments.npz", _TOKENIZER, MARKER)
_OWN_FILES = [name + end for name in reversed(_FILES) for end in ("", ".partial", ".new", ".new.partial")]
_TRAINED = "trained"  # names the weights that training carries on from, where `model_weights` gives others


class Base(NamedTuple):
    """What later stages inherit from pretraining."""

    total_batch_size: int
    rates: Rates
    packing: str


class Checkpoint(NamedTuple):
    config: Config
    tokenizer: Tokenizer
    base: Base
    weights: Fields  # NumPy arrays by name, such as layers.0.q
    moments: Fields  # the optimizer state, as mu.lm_head and so on; empty if not kept or asked for
    run: Fields  # the stage, its recipe, the step, and so on
    # These come with loading.
    fingerprint: str = ""  # of the weights and the tokenizer
    folder: Path | None = None
    probe: Any = None  # its `_signature` by the code that saved it; formats 1 and 2 have none
    saved: Any = None  # the weights that this was of, since a script may put others in their place
    read: Any = None  # if it was loaded without its arrays, this loads it with them

    @property
    def like(self) -> str:
        """The stage that trained it or, for an import that is known to be a base or a chat model, the like of it."""
        return self.run.get("like") or self.run["stage"]


def named(pytree: Any) -> Fields:
    return {array_name(path): leaf for path, leaf in tree_leaves_with_path(pytree)}


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def host_arrays(pytree: Any, copy: Callable = to_host) -> Fields:
    """One array at a time, so that no device ever holds the whole state. All hosts must call this together.

    Leaves may share a name, as Adam's step counts do. One that differs from the first of its name gets its whole path.
    """
    arrays: Fields = {}
    for path, leaf in tree_leaves_with_path(pytree):
        array = copy(random.key_data(leaf) if _is_key(leaf) else jnp.asarray(leaf))
        array = array.astype(float32) if array.dtype == jnp.bfloat16 else array  # which NumPy cannot store
        first: Any = arrays.setdefault(array_name(path), array)
        if first is not array and not np.array_equal(first, array):
            arrays[keystr(path)] = array
    return arrays


def _place(arrays: Fields, like: Any) -> Any:
    """Named arrays as a pytree on the devices, with the structure, dtypes and shardings of `like`."""

    def place(path: KeyPath, leaf: Any) -> Array:
        array = arrays.get(keystr(path), arrays[array_name(path)])
        if _is_key(leaf):
            return random.wrap_key_data(_to_devices(array, leaf.sharding))
        return _to_devices(np.asarray(array, leaf.dtype), leaf.sharding)

    return tree_map_with_path(place, like)


def check_weights(config: Config, weights: Fields, name: object = "the weights") -> None:
    """Refuse them unless they are exactly the arrays that the model has."""
    expected = named(param_specs(config))
    for key in expected | weights:
        wanted, found = (arrays[key].shape if key in arrays else "absent" for arrays in (expected, weights))
        if wanted != found:
            raise _OtherShapes(f"{name} came from other model code or config: {key} is {found}, and not {wanted}")


# A save writes NAME.new for each file, the marker last, and then renames them. Once the new marker is there, the new
# files are the checkpoint. So a kill leaves the old one or the new one, with no atomic rename of a folder.


def _file(folder: Path, name: str) -> Path:
    new = folder / f"{name}.new"
    return new if new.exists() and (folder / f"{MARKER}.new").exists() else folder / name


def _tidy(folder: Path, keep: Words = _FILES) -> None:
    """Finish any renames, and remove our files but for those to `keep`. The folder goes too, if that empties it."""
    for name in _FILES:
        with suppress(FileNotFoundError):
            _file(folder, name).replace(folder / name)
    for name in _OWN_FILES:
        if name not in keep:
            (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def save_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    """Save into a folder, over any checkpoint that it holds. Other files in it are left alone."""
    config, tokenizer, base, weights, moments, run, *_ = checkpoint
    for name, array in (weights | moments).items():
        if array.ndim and not np.isfinite(array).all():  # a lone number may be infinite, such as a best loss so far
            raise UserError(f"{name} is no longer finite, so {folder} was not written. Lower the learning rates.")
    files: Fields = {}
    record = {
        "format": _CHECKPOINT_FORMAT,
        "config": vars(config),
        "run": run,
        "files": files,
        "base": base._asdict() | {"rates": base.rates._asdict()},
        "tokenizer": tokenizer.fingerprint,
        "probe": _signature(config, weights),
    }
    _tidy(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for name, arrays in ("weights.npz", weights), ("moments.npz", moments):
            if arrays:
                with write_atomically(folder / f"{name}.new") as file:
                    np.savez(file, allow_pickle=False, **arrays)
                files[name] = _npz_fingerprint(folder / f"{name}.new")
        with write_atomically(folder / f"{_TOKENIZER}.new") as file:
            file.write(tokenizer.serialize())
        with write_atomically(folder / f"{MARKER}.new") as file:
            file.write(packb(record | {"checksum": digest(packb(record))}))
    finally:
        _tidy(folder)  # which gives a full disk its space back
    _tidy(folder, keep=[*files, _TOKENIZER, MARKER])


def save_model(folder: Path | str, config: Config, tokenizer: Tokenizer, params: Params) -> None:
    """Save weights that were trained outside the stages, as a checkpoint that every stage accepts."""
    folder, weights = Path(folder), tree_map(float32, host_arrays(params))
    check_weights(config, weights)
    for path in folder.glob("*"):
        if path.name not in _OWN_FILES and not (folder / MARKER).exists():
            raise UserError(f"{folder} holds {path.name}, and is no checkpoint; choose another folder")
    if config.vocab_size != tokenizer.vocab_size:
        raise UserError(f"vocab_size must be the tokenizer's, {tokenizer.vocab_size}; the model pads it by itself")
    base = Base(32 * config.context, Rates().suited_to(config), "keep")
    run = {"stage": "script", "step": 0, "steps": 0}
    if is_first_host():
        save_checkpoint(folder, Checkpoint(config, tokenizer, base, weights, {}, run))


def _npz_fingerprint(path: Path) -> str:
    """From the archive's table of checksums, against which reading an array checks it."""
    with ZipFile(path) as archive:
        return digest(repr(sorted((entry.filename, entry.CRC) for entry in archive.infolist())).encode())


def _step_folders(folder: Path) -> dict[Path, int]:
    """Whole or not, with their steps."""
    return {path: int(path.name[5:]) for path in folder.glob("step_*/") if path.name[5:].isdigit()}


def _checkpoint_folders(folder: Path) -> list[Path]:
    """The folder itself, or else those of its steps: first the one that the stage hands on, and then the newest."""
    steps, final = _step_folders(folder), _model_step(folder)
    in_order = sorted(steps, key=lambda path: (steps[path] != final, -steps[path]))
    return [path for path in (folder, *in_order) if _file(path, MARKER).exists()]


def is_checkpoint(folder: Path) -> bool:
    """Whether it is one, or a stage's folder that holds one."""
    return any(_checkpoint_folders(folder))


def _fields_of(kind: type, stored: Fields) -> Fields:
    """Those that a dataclass has."""
    return {name: stored[name] for name in stored if name in kind.__annotations__}


def _read_checkpoint(folder: Path, moments: bool, arrays: bool) -> Checkpoint:
    record = unpackb(_file(folder, MARKER).read_bytes())
    version, files, checksum = record["format"], record["files"], record.pop("checksum", "")  # format 1 has none
    if (checksum or version != 1) and checksum != digest(packb(record)):
        raise ValueError(f"{MARKER} fails its checksum")
    if version > _CHECKPOINT_FORMAT:
        raise UserError(f"{folder} has checkpoint format {version}, which needs a newer jaxchat")

    def read_arrays(name: str) -> Fields:
        """Each array is read to its end before NumPy parses it, as only then is its CRC checked."""
        if _npz_fingerprint(path := _file(folder, name)) != files[name]:
            raise ValueError(f"{name} is not the file that was saved here")
        with ZipFile(path) as archive:
            names = archive.namelist() if arrays else []
            return {name.removesuffix(".npy"): np.load(BytesIO(archive.read(name))) for name in names}

    # A field that the checkpoint lacks takes its default. One that this code lacks is left to `check_model`.
    config = Config(**_fields_of(Config, unpackb(packb(record["config"]), use_list=False)))  # with tuples, to be hashed
    if digest(_file(folder, _TOKENIZER).read_text("utf-8-sig").encode()) != record["tokenizer"]:
        raise ValueError("tokenizer.tiktoken is not the tokenizer that these weights were trained with")
    weights = read_arrays("weights.npz")
    if arrays:
        check_weights(config, weights, folder)
    kept = read_arrays("moments.npz") if moments and "moments.npz" in files else {}
    base = Base(**record["base"] | {"rates": Rates(**record["base"]["rates"])})
    return Checkpoint(
        config,
        load_tokenizer(folder),
        base,
        weights,
        kept,
        record["run"],
        digest((files["weights.npz"] + record["tokenizer"]).encode()),
        folder.resolve(),
        record.get("probe"),
        {**weights},
        None if arrays else partial(load_checkpoint, folder, moments),
    )


def _model_step(folder: Path) -> int | None:
    """The step that a finished stage hands on."""
    path = folder / "summary.json"
    summary = read_json(path) if path.exists() else {}
    return summary.get("model_step", summary.get("steps"))


def load_checkpoint(folder: Path | str, moments: bool = False, arrays: bool = True) -> Checkpoint:
    """The checkpoint in `folder`. Of a stage's folder, the one that it hands on, or else its newest sound one.

    Work that is probably finished asks for no `arrays`. `load_model` and `Run.start` then read them, if it is not.
    """
    folder = Path(folder)
    problem = f"{folder} holds no {MARKER}; give the folder that a training stage wrote, such as runs/demo/sft"
    for candidate in _checkpoint_folders(folder):
        try:
            checkpoint = _read_checkpoint(candidate, moments, arrays)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # zipfile and msgpack raise many kinds
            log(f"{candidate} is damaged: {error!r}")
            problem = f"{folder} holds no checkpoint that can be read; try again, copy it again, or remove it"
        else:
            run = checkpoint.run
            if candidate != folder and run["step"] not in (run["steps"], _model_step(folder)):
                log(f"{candidate} is from an unfinished run: step {run['step']} of {run['steps']}")
            return checkpoint
    raise UserError(problem)


def load_model(checkpoint: Checkpoint | Path | str, dtype: str | None = None, other_code: bool = False) -> Model:
    """A checkpoint, or the folder of one, on all the devices."""
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = load_checkpoint(checkpoint)
    checkpoint = checkpoint.read() if checkpoint.read else checkpoint
    check_model(checkpoint, other_code)
    config, tokenizer, _, weights, *_ = checkpoint
    return make_model(config, tokenizer, choose_devices(config.head_dim, dtype), weights)


# ======================================================================================================================
# 12. Runs
# ======================================================================================================================


def is_same_work(folder: Path, stage: str, before: Fields, now: Fields, overwrite: bool) -> bool:
    """Whether to carry on with the work in `folder`, or else replace it. Each side is its "recipe", "code" and so on.

    The same recipe and code give the same bits, so `overwrite` replaces only what differs: a command can be repeated.
    """
    old, new = before["recipe"], now["recipe"]  # a setting that only one side has came with a change of code
    changes = [f"{key} was {old[key]} and is now {new[key]}" for key in old if key in new and old[key] != new[key]]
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
    return loads(dumps(value, default=str))


@dataclass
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

    # How far it has got. Each checkpoint keeps these, and `_about`, which holds the facts that do not change.
    line: Fields  # the newest step's metrics, which are written out once no evaluation can add to them
    step: int = 0
    length: int = 0  # in steps. A run that resumes keeps the length that it began with
    seconds: float = 0.0  # spent on steps
    best: float = 0.0  # the lowest val_bpb, if there has been one, and its step
    best_step: int = 0
    snapshots: Ints = ()  # the steps whose checkpoints are kept for good
    initial: Any = None  # what was noted before the first step

    # These are not kept.
    _clock = 0.0  # when the step that is being timed began
    _signal = 0  # the latest that told it to stop
    _mirror = None  # sends a line to the trackers

    def __init__(self, args: Namespace, stage: str, parent: Checkpoint | None, recipe: Fields, code: str = ""):
        """`recipe` is what decides the result besides the flags and the parent. `code` is the digest of a user's."""
        super().__init__()
        self._args, self._stage, self._origin, self.line = args, stage, parent, {}
        out, flags = args.out, _as_json(vars(args))
        free = flags.pop("_free")
        recipe = _as_json(recipe) | {f"--{name.replace('_', '-')}": flags[name] for name in flags if name not in free}
        recipe |= {"the stage": stage, "the parent checkpoint": parent and parent.fingerprint}
        self._about = {"recipe": recipe, "code": code_fingerprint() + code, "dtype": args.dtype, "matmul": args.matmul}
        # Refuse a folder in which it would destroy something that it did not make.
        if (out / MARKER).exists() or (parent and parent.folder in _step_folders(out.resolve())):
            raise UserError(f"--out {out} holds a checkpoint that this run would replace; choose another folder")
        results = [*out.glob("step_*/weights.npz"), *out.glob("summary.json")]
        if not (out / ".lock").exists():  # a run of ours that died before its first save leaves a lock and metrics
            results += out.glob("metrics.jsonl")
        if results and not (args.overwrite or is_checkpoint(out)):
            raise UserError(f"{out} holds results, but no {MARKER} to resume from; copy that again, or add --overwrite")
        with ExitStack() as lock:  # which is let go if the run ends here
            if is_first_host():
                lock.enter_context(lock_folder(out))
            # Weights of other shapes are other work. A failure to read is not, as it may pass.
            with suppress(_OtherShapes) if args.overwrite else nullcontext():
                if is_checkpoint(out):
                    self._take_up(load_checkpoint(out, moments=True, arrays=not _model_step(out)))
            self.push(lock.pop_all())
        self._about |= {"stage": stage, "flags": flags}

    def _take_up(self, saved: Checkpoint) -> None:
        """Carry on from a checkpoint in the folder, if it is of this same work. If that is finished, the stage ends."""
        out, run = self._args.out, saved.run
        before = run | {"recipe": _as_json(vars(saved.config)) | run["recipe"]}  # which in format 1 lacks the config
        if is_same_work(out, self._stage, before, self._about, self._args.overwrite):
            self._origin, self._about, self.length = saved, run, run["steps"]
            vars(self).update(_fields_of(Run, run))
            if self.step == _model_step(out):
                log(f"{self._stage}: {out} is finished; nothing to do")
                raise _Done
            log(f"resuming from step {self.step}")

    def start(self, model: Any, devices: Devices, layout: Layout, steps: int, rates: Rates, **facts: Any) -> State:
        """The state to train from: this run's newest checkpoint, or else the parent's, or else fresh weights.

        `model` is the config, the tokenizer and the `Base`, as a checkpoint begins. `facts` are for later stages.
        """
        args, origin, config = self._args, self._origin, model[0]
        self._model, self._tokens, self._devices = model[:3], prod(layout.shape), devices
        if has_tool("chips"):  # it checks the disk, and readies the devices and the programs for evaluating
            self._devices = load_tool("chips").prepare(args, self._stage, self._model, devices, layout, steps)
        if origin and origin.read:
            origin = origin.read()
        self._about = {"id": token_hex(8)} | facts | self._about  # the id is for the trackers
        self.length = self.length or steps
        log(f"{self._stage}: {self.length:,} steps of {layout.rows} x {layout.length} tokens on {devices}")
        # Only AdamW's and Muon's state suits another stage. Any other may hold its own rates, schedule or weights.
        stock = {optax.ScaleByAdamState, MuonState}
        parts = tree_leaves(state_shapes(config, devices).moments, lambda node: type(node) in stock)
        if origin and not (self.step or stock.issuperset(map(type, parts))):
            origin = origin._replace(moments={})
        if origin and args.other_code:
            origin = origin._replace(folder=None)  # only what was loaded is checked
        self._state, self._origin = make_state(config, devices, origin, args.seed, rates), None  # free its arrays
        self._pending: Fields = {}  # the metrics of a step that has not been waited for
        self._durations: list[float] = []  # of the steps
        return self._state

    def steps(self) -> Iterator[int]:
        """The steps left to take. Only now, with every check passed, is earlier work in the folder replaced."""
        args = self._args
        on_any_host(False)  # every host has read the folder before the first one changes it
        if is_first_host():
            if args.wandb or args.tensorboard:
                mirror = load_tool("trackers", "a tracker").mirror(self._about["flags"], self._kept())
                self._mirror = self.enter_context(mirror)
            (args.out / "summary.json").unlink(missing_ok=True)
            if not self.step:
                self._remove_before(inf)
            # The metrics are cut back to the checkpoint, which holds its own step's line.
            self._metrics = file = self.enter_context((args.out / "metrics.jsonl").open("a+", buffering=1))
            file.seek(0)
            file.truncate(sum(map(len, islice(file, max(0, self.step - 1)))))
        self._saver = self.enter_context(ThreadPoolExecutor(1))
        self._last_save = self.step, self.best_step
        self._wait_for_save: Callable = list  # there is none yet, and this returns at once
        self.push(self._finish)  # for when the `with` block ends
        self._clock = self._saved_at = self._shown_at = monotonic()
        with ExitStack() as handlers:
            for number in SIGTERM, SIGHUP, SIGINT:
                with suppress(ValueError):  # only the main thread gets signals
                    if getsignal(number) != SIG_IGN:  # as under nohup
                        handlers.callback(signal, number, signal(number, self._on_signal))
            yield from range(self.step, self.length)
            self._wait_for_save()
        self._stop_if(*on_any_host(self._signal))  # one may have come during the last save

    def record(self, state: State, loss: Array | Arrays, **metrics: float) -> None:
        """Log the step just taken, save if it is time, and stop if told to. `loss` is what the train step gave."""
        args = self._args
        self._settle()  # the step before: reading this one's loss now would leave the devices idle
        self.step += 1
        self._state, self._pending = state, (loss if isinstance(loss, dict) else {"loss": loss}) | metrics
        if self.due(args.snapshot_every):
            self.snapshots = [*self.snapshots, self.step]
        stop, is_late = on_any_host(self._signal, monotonic() - self._saved_at >= 60 * args.save_minutes)
        if stop or is_late or self.due(args.save_every) or self.step in (self.length, *self.snapshots):
            self._save()
        self._stop_if(stop)

    def due(self, every: int) -> bool:
        """Whether something done every `every` steps is due now. Follow it with `note`, so that it is not timed."""
        return min(every, self.step) > 0 and self.step % every == 0

    def model(self, state: State, on_policy: bool = False) -> Model:
        """The model to evaluate. With `on_policy` it has the weights being trained, whatever `model_weights` says."""
        self._settle()
        config, tokenizer, _ = self._model
        return make_model(config, tokenizer, self._devices, state.params if on_policy else model_weights(state))

    def note(self, **metrics: Any) -> None:
        """Add the results of an evaluation to the newest step's line. The model with the best `val_bpb` is kept."""
        self._settle()
        self.line |= {"initial_" * (self.step == 0) + name: value for name, value in metrics.items()}
        if self.step == 0:
            self.initial = metrics
        self._show(metrics)
        if 0 < self.step < self.length and metrics.get("val_bpb", inf) < (self.best or inf):
            self.best, self.best_step = metrics["val_bpb"], self.step
            self._save()
        self._clock = monotonic()

    def _settle(self) -> None:
        """Wait for the newest step. Write the line of the one before, and begin its own."""
        if not self._pending:
            return
        line = {
            "/".join([name, *map(str, index)]): float(number)  # an array is logged as NAME/0, NAME/1...
            for name, value in self._pending.items()
            for index, number in np.ndenumerate(value)
        }
        self._pending, seconds = {}, monotonic() - self._clock
        self._clock += seconds
        self.seconds += seconds
        self._durations = [*self._durations[-99:], seconds]
        tokens = int(line.get("tokens", self._tokens))  # less any padding that was skipped
        total, speed, flops = self.line.get("tokens", 0) + tokens, tokens / seconds, flops_per_token(self._model[0])
        line |= {"tokens": total, "flops": total * float(flops), "tokens_per_s": speed}
        if has_tool("chips"):
            line |= load_tool("chips").utilization(speed * flops, self._devices)
        if self.step > 1:  # the first line also takes what was noted before it
            self._end_line()
        if not isfinite(line["loss"]):
            raise UserError(f"the loss is {line['loss']} at step {self.step}; checkpoints are kept. Lower the rates.")
        self.line |= {"step": self.step} | line
        if self._clock - self._shown_at > 30:
            self._show({})

    def _show(self, noted: Fields) -> None:
        """Print a line of progress, with any numbers that were noted, and the first sample."""
        numbers = {name: self.line[name] for name in ("loss", "reward", "mfu") if name in self.line} | noted
        shown = [f"{name} {value:.4f}" for name, value in numbers.items() if isinstance(value, float)]
        if len(self._durations) > 4 and self.step < self.length:  # the median leaves out the steps that compiled
            left = tqdm.format_interval((self.length - self.step) * median(self._durations))
            shown.append(f"{self.line['tokens_per_s']:,.0f} tokens/s, {left} left")
        log(f"step {self.step}/{self.length}: {', '.join(shown)}")
        for sample in noted.get("samples", [])[:1]:
            log(f"sample: {sample!r}")
        self._shown_at = monotonic()

    def _end_line(self) -> None:
        if is_first_host():
            print(dumps(self.line), file=self._metrics)
            if self._mirror:
                self._mirror(self.line)
        self.line = {}

    def _kept(self) -> Fields:
        """A copy of what a checkpoint keeps of the run."""
        return _as_json(self._about | asdict(self) | {"steps": self.length})

    def _save(self) -> None:
        """Copy the state to the host. Another thread writes it."""
        if not self.step or self._state.params["lm_head"].is_deleted():  # the train step consumes its state
            raise UserError("the loop ended on a step that it had not recorded; `break` after `run.record`")
        self._settle()
        self._wait_for_save()  # the one before, which raises its error if it had one
        state, step, out = self._state, self.step, self._args.out
        copy = partial(host_arrays, copy=load_tool("chips").copy_out if has_tool("chips") else to_host)
        # Nothing resumes from the last step, and only a base model's optimizer state passes on to another stage.
        moments = copy(state.moments) if step < self.length or self._stage == "pretrain" else {}
        if moments and model_weights(state) is not state.params:
            moments |= copy({_TRAINED: state.params})
        weights = copy(model_weights(state))
        earlier = [at for at in _step_folders(out).values() if at < step]
        newest, kept, (before, best_before) = max(earlier, default=0), self._kept(), self._last_save

        def write() -> None:
            os.fsync(self._metrics.fileno())  # which also makes a mounted bucket upload it
            self._remove_before(min(before, newest), best_before)  # all that resuming does not need, to save disk
            arrays = tree_map(np.asarray, (weights, moments))
            save_checkpoint(out / f"step_{step:06d}", Checkpoint(*self._model + (*arrays, kept)))
            self._remove_before(step, kept["best_step"] if kept["best_step"] in earlier else newest)

        if is_first_host():
            self._wait_for_save = self._saver.submit(write).result
        self._last_save = step, self.best_step
        self._clock = self._saved_at = monotonic()

    def _remove_before(self, limit: float, spare: int = 0) -> None:
        for folder, step in _step_folders(self._args.out).items():
            if step < limit and step not in (spare, *self.snapshots):
                _tidy(folder, keep=())

    def _on_signal(self, number: int, _: object) -> None:
        """It is only noted, so that the step can end and be saved. A second Ctrl-C acts at once."""
        if self._signal == number == SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def _stop_if(self, is_told: bool) -> None:
        if is_told:
            self._wait_for_save()
            self._end_line()
            log(f"stopped at step {self.step} and saved; run the same command again to carry on")
            raise SystemExit(128 + (self._signal or SIGTERM))  # another host may have got it

    def _finish(self, error: Any, *_: Any) -> None:
        """Choose the model to hand on, and write the summary, which marks the stage as finished."""
        if error:
            return
        if self.step < self.length:
            log(f"{self._stage}: ended early, at step {self.step:,} of {self.length:,}")
            self.length = self.step
            self._save()
        self._wait_for_save()
        last, spare, summary = self.line, 0, self._kept()
        summary |= {
            "last": last,
            "tokens": last["tokens"],
            "model_step": self.step,
            "source": summary["code"],
            "seed": self._args.seed,
            "params": count_params(self._model[0]),
            "devices": str(self._devices),
            "jax": jax.__version__,
        }
        if self.best and last.get("val_bpb", 0) > 1.02 * self.best + 0.005:  # near 0, a share alone is noise
            spare = self.best_step
            # Held-out facts cannot be guessed, so their loss rises while a chat stage learns the others by heart.
            if self._stage == "pretrain" or last["loss"] >= 0.5:
                summary["model_step"] = spare
            summary["warning"] = (
                f"validation was best at step {spare}, with {self.best:.4f} bits per byte, and ended at "
                f"{last['val_bpb']:.4f}. Both models are kept; the stage hands on that of step {summary['model_step']}"
            )
            log(f"warning: {summary['warning']}")
        self._end_line()
        if is_first_host():
            write_json(self._args.out / "summary.json", summary)
            self._remove_before(self.step, spare)
        changes = "".join(
            f"{name} went from {value:.3f} to {last[name]:.3f}; "
            for name, value in (self.initial or {}).items()
            if name in last and name in ("val_bpb", "pass@1")
        )
        log(f"{self._stage}: finished; {changes}the model is in {self._args.out}")


# ======================================================================================================================
# 13. Conversations
# ======================================================================================================================

# tools/tasks.py turns a name into plain records, and tools/convert.py a user's file. Without that tool,
# `_plain_records` reads plain JSONL.


class Source(NamedTuple):
    """A SRC of the command line: NAME[:SPLIT][:N][:xR] takes the first N records, R times over."""

    name: str
    split: str | None = None
    limit: int | None = None
    repeat: int = 1


class Reading(NamedTuple):
    """How to read a user's files."""

    fields: Words = ()  # the words of --fields
    skip_bad: bool = False
    prompts_only: bool = False  # a reward of the user's needs no answers


class Conversation(NamedTuple):
    """Messages that end with the assistant's. As a problem, that last one is what the model must come up with."""

    messages: Messages
    answer: str | list[str] = ""  # what `is_correct` compares a reply with; of several, any is right
    letters: Words = ()  # the options, in multiple choice
    task: str = ""  # its source, unless that is a file
    row: Any = None  # for a user's reward: the record as it was written, and its file and line
    where: str = ""


Conversations = list[Conversation]


def parse_source(text: str) -> Source:
    splits = "train|test|validation|dev|auxiliary_train|heldout"
    match = fullmatch(rf"(?s)(.+?)(?::({splits}))?(?::([1-9]\d*))?(?::x([1-9]\d*))?", text)
    if not match or Path(text).exists():
        return Source(text)
    return Source(match[1], match[2], int(match[3]) if match[3] else None, int(match[4] or 1))


def task_names() -> Words:
    return load_tool("tasks").NAMES if has_tool("tasks") else ()


def is_named(source: Source) -> bool:
    return source.name in task_names()


def source_files(source: Source, text_column: str = "", extensions: Words = ()) -> list[Path]:
    """The data files of a user's file or folder. `text_column` asks for documents, and not conversations."""
    path, split = Path(source.name).expanduser(), None if source.split == "heldout" else source.split
    if not source.name or not path.exists():
        names = "demo, climbmix" if text_column else ", ".join(task_names())
        raise UserError(f"{source.name!r} is not a file, a folder, or one of the names in tools/tasks.py: {names}")
    if path.suffix in (".txt", ".md", ".jsonl") and not (split or has_tool("convert")):
        return [path]
    with feeder("convert", f"reading {path}, which is not one .txt or .jsonl file,") as convert:
        return convert.find_files(path, split, text_column, extensions)


def read_jsonl(path: Path, **options: Any) -> Iterator[tuple[str, Any]]:
    """Each line's place and value."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield f"{path}, line {number}", loads(line, **options)
            except ValueError as error:
                raise UserError(f"{path}, line {number}: not valid JSON in UTF-8 ({error})") from None


# Each turn's role, the type of its content, and its count of keys: another key might say not to train on it.
_PLAIN_TURNS = "(system:str:2 )?(user:str:2 assistant:(str|list):2 ?)+"


def _plain_records(path: Path, prompts_only: bool) -> list[Fields]:
    """Without the converter: `messages`, or a `question` or `prompt`; and perhaps an `answer` and `letters`."""
    records, ignored = [], set()
    for place, row in read_jsonl(path, parse_float=float if prompts_only else str):  # 3.50 is not trained as 3.5
        try:
            key = next(key for key in ("messages", "question", "prompt") if key in row)
            messages = row[key] if key == "messages" else [{"role": "user", "content": row[key]}]
            answer = "(none)" if prompts_only else row.get("answer")
            answer = str(answer) if type(answer) is int else answer
            if messages[-1]["role"] == "user":
                messages, answer = [*messages, {"role": "assistant", "content": answer}], None
            shape = " ".join(f"{turn['role']}:{type(turn['content']).__name__}:{len(turn)}" for turn in messages)
            is_plain = fullmatch(_PLAIN_TURNS, shape) and said(messages[-1]["content"]).strip()
        except Exception:  # a row of another shape fails in many ways
            is_plain = None
        if not is_plain:
            raise UserError(f"{place} is no plain conversation; for other shapes, copy tools/convert.py into {_TOOLS}")
        ignored |= row.keys() - {key, "answer", "letters"}
        records.append(
            {"messages": messages, "answer": answer, "letters": row.get("letters", ()), "row": row, "where": place}
        )
    if ignored and not prompts_only:
        log(f"{path}: ignoring {', '.join(sorted(ignored))}; tools/convert.py knows more keys")
    return records


def _with_calls(reply: str) -> list[Fields]:
    """A reply's parts, in which <<6*7=42>> is a calculator call if that is its result, to as many decimals."""
    parts, done = [], 0
    for found in re.finditer(r"<<([^<>]+)=([^<>=.]*\.?(\d*)\s*)>>", reply):
        expression, result, decimals = found.groups()
        exact, given, rounding = calculate(expression), calculate(result), 0.5 * 0.1 ** len(decimals) if decimals else 0
        if exact and given and isclose(float(exact), float(given), abs_tol=rounding):
            parts += [("text", reply[done : found.start()]), ("python", expression), ("python_output", result)]
            done = found.end()
    return [{"type": kind, "text": text} for kind, text in [*parts, ("text", reply[done:])] if text]


def load_conversations(
    source: Source, tokenizer: Tokenizer | None, seed: int = 0, reading: Reading = Reading()
) -> Conversations:
    """The conversations of one source, without its repeats. A generated task takes words from the tokenizer."""
    task = source.name if is_named(source) else ""
    if task:
        with feeder("tasks") as tasks:
            records = tasks.load(task, source.split, source.limit, seed, tokenizer.pieces if tokenizer else ())
    elif has_tool("convert") or reading.fields or reading.skip_bad:
        with feeder("convert", "--fields or --skip-bad") as convert:
            records = convert.conversations(source_files(source), limit=source.limit, **reading._asdict())
    else:
        records = _plain_records(source_files(source)[0], reading.prompts_only)[: source.limit]
    rows = []
    for record in records:
        for turn in record["messages"]:
            if turn["role"] == "assistant" and "<<" in turn["content"]:
                turn["content"] = _with_calls(turn["content"])
        record["answer"] = record.get("answer") or said(turn["content"])  # by default, the last reply
        rows.append(Conversation(**record, task=task))
    if source.split == "heldout" and not task:
        rows = _held_out(rows)
    if not rows:
        raise UserError(f"{source.name} holds no conversations")
    return rows


def fetch_sources(texts: Words, reading: Reading | None = None) -> str:
    """Make sure that every source is here, downloading as needed, and return their fingerprint.

    Given a `reading`, a user's files are also read, so that a mistake in one shows before any training.
    """
    described = []
    for source in map(parse_source, texts):
        name, split, limit, repeat = source
        if is_named(source):
            with feeder("tasks") as tasks:
                tasks.fetch(name, split)
        else:
            name = f"files-{fingerprint_files(source_files(source))}"
            if reading:
                load_conversations(source, None, 0, reading)
        described.append(":".join(str(part) for part in (name, split, limit, repeat > 1 and f"x{repeat}") if part))
    return " ".join(described)


# ---- Holding out


def _questions(rows: Conversations) -> list[Words]:
    """What the user and the system say in each conversation, whatever its case, spaces and final punctuation.

    A conversation goes by the first of these, its opening, which all its forms share: retyped, repeated, or a row for
    each turn. So a greeting or a system message, after which conversations go many ways, is left out. None may remain.
    """

    def gist(text: str) -> str:
        return digest("".join(normalize("NFKC", text).casefold().split()).rstrip(".?!。।؟").encode())

    asked = [[gist(turn["content"]) for turn in row.messages if turn["role"] != "assistant"] for row in rows]
    ways = Counter(first for first, _ in {pair for own in asked for pair in pairwise(own)})
    return [list(dropwhile(lambda question: ways[question] > 3, own)) for own in asked]


def _held_out(rows: Conversations) -> Conversations:
    """Those whose opening's hash is in the lowest 4% of its range, or else the lowest. One opening is always left.

    So a question is held out of every file that has it, and of a file's first rows as of the whole.
    """
    questions = _questions(rows)
    openings = sorted({own[0] for own in questions if own})[:-1]
    chosen = {opening for opening in openings if int(opening, 16) < 2**64 // 25} or openings[:1]
    return list(compress(rows, (own and own[0] in chosen for own in questions)))


def keep_apart(train: Conversations, val: Conversations) -> tuple[Conversations, Conversations]:
    """Train on no conversation that asks a held-out one's opening at any turn, or opens with any of its questions.

    One with no opening cannot be told from the others, so it is not validated on.
    """
    questions = _questions(val + train)
    held, others = questions[: len(val)], questions[len(val) :]
    openings, asked = {own[0] for own in held if own}, set(chain(*held))
    kept = list(compress(train, (openings.isdisjoint(own) and asked.isdisjoint(own[:1]) for own in others)))
    if not (kept and openings):
        raise UserError("training and validation each need questions of their own; add more, or give other --val-data")
    return kept, list(compress(val, held))


def load_mixture(
    sources: Words, val_sources: Words, tokenizer: Tokenizer | None, seed: int, reading: Reading = Reading()
) -> tuple[Conversations, Conversations]:
    """Training conversations, with their repeats, and validation ones.

    Without `val_sources`, a named task gives some of its test split, and a file gives up a few of its own.
    """
    train, counts = [], []
    val = [row for text in val_sources for row in load_conversations(parse_source(text), tokenizer, 0, reading)]
    for source in map(parse_source, sources):
        rows = load_conversations(source, tokenizer, seed, reading)
        counts.append(f"{source.name} {len(rows):,}" + f" x {source.repeat}" * (source.repeat > 1))
        train += rows * source.repeat
        if val_sources:
            continue
        if is_named(source):  # an earlier stage may have trained on any of its training split
            val += load_conversations(Source(source.name, "test", min(500, len(rows) // 25 + 1)), tokenizer)
        else:
            val += _held_out(rows)
    kept, val = keep_apart(train, val)
    log(f"conversations: {', '.join(counts)}; {len(kept):,} to train on, and {len(val):,} held out")
    return kept, val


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


def render_all(conversations: Conversations, tokenizer: Tokenizer, context: int, name: str) -> list[Example]:
    """The tokens of conversations, fitted to the context."""
    groups = (conversations[first : first + 256] for first in range(0, len(conversations), 256))
    wholes = list(chain(*parallel_map(lambda rows: [tokenizer.render(row.messages) for row in rows], groups)))
    examples = [example for whole in wholes for example in fit_to(context, whole, tokenizer.special.assistant_end)]
    if not examples:
        raise UserError(f"no {name} conversation reaches a reply within the context of {context} tokens")
    if cut := sum(len(whole.tokens) > context + 1 for whole in wholes):
        log(f"{name}: {cut:,} conversations pass {context} tokens, and are cut; --preview says what that loses")
    return examples


# ======================================================================================================================
# 14. Grading
# ======================================================================================================================

# Find the answer that a text gives, and compare it with the reference's. Where that is unsure, a reply earns nothing.

_BOXED = r"\\boxed\{(" + r"(?:[^{}]|\{" * 9 + r"\})*" * 9 + r")\}"  # with braces inside it, up to eight deep
_MARK = r"""(?imx) (?: \banswer\ is\b | \bfinal\ answer:
    | \banswer: (?= \W*\d | \s*.{1,20}(?:\.\ |$) )  # but not before a whole solution
    | (?:\#{4}|^A:) (?= [-$\d.,\ ]+$ | .{1,200}\Z )  # but not as a heading
    ) [:\s]*"""
_TO_CONCLUSION = {
    r"(?s)\A.*</think>|<think>.*": "",  # what follows its thinking
    r"(?s)\A.*<answer>|</answer>.*": "",  # or only what it tags as its answer
    r"\B\*\*([^*]+)\*\*|!(?!\S)": r"\1",  # without bold or exclamation marks
}
_TO_PLAIN = {
    r"\\(?:text|math)[a-z]*\{([^{}]*)\}|\$([^$]*[^$\s])\$(?!\d)|\\([$% ])|\{(,)\}|\\[!,()\[\]]": r"\1\2\3\4",  # LaTeX
    r"(?<!\d)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}": r"\1/\2",
    r"[^\S\n]+": " ",
    r"(?:[-−–]|\b[Nn]egative )(\$?)": r"\1-",
    r"(?<=\d)(?<!\d{4})[, ](?=\d{3}\b)": "",  # between thousands
    r" ?(?:×|\\times) ?10\^\{?(-?\d+)\}?": r"e\1",
    r" million\b": "e6",
    r" billion\b": "e9",
    r"(?<![.。])[.。]+\s*\Z": "",  # a final full stop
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


def _rewrite(text: str, rules: Fields = _TO_PLAIN) -> str:
    for pattern, replacement in rules.items():
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _stated(text: str) -> str:
    """What the last \\boxed{} holds, or else all that follows the last mark. Nothing if there is neither."""
    *_, last = re.findall(_BOXED, text) or re.split(_MARK, text)[1:] or [""]
    return last


def _stated_clause(text: str) -> str:
    return re.split(r"\n|\. |,? (?:because|since)\b|, not ", _rewrite(_stated(text)))[0]


def _words(text: str) -> Words:
    return re.sub(r"""^[("'](.+)[)"']$""", r"\1", _rewrite(text)).casefold().split()


def _gives_number(reply: str, expected: re.Match) -> bool:
    """It gives the first number that it states (of a sum, the result), or else its last, if that stands by itself.

    The two must have one value, and name at most one measure and one variable. 50% is both 50 and 0.5.
    """
    result = re.split(r"(?<=[\d)%]) ?= ?| is ", _stated_clause(reply))[-1]
    if "\\boxed{" in reply:
        found = fullmatch(_LONE_NUMBER, result)
    else:
        found = re.search(_NUMBER, result) or [None, *re.finditer(_NUMBER, _rewrite(reply))][-1]
    if not found or re.search(_PIECE, f"{found.string[: found.start()][-12:]}@{found.string[found.end() :][:30]}"):
        return False
    numbers = found, expected
    values = {Fraction(number["value"]) for number in numbers}
    shares = {Fraction(number["value"]) / (100 if number["percent"] else 1) for number in numbers}
    variables = {number["variable"] for number in numbers} - {None}
    measures = {
        (kind, number["per"])
        for number in numbers
        for kind in _MEASURES
        if fullmatch(f"(?i){kind}", number["measure"] or number["currency"])
    }
    return 1 in (len(values), len(shares)) and len(measures) < 2 and len(variables) < 2


def is_correct(reply: str, answer: str | Words) -> bool:
    """Whether a reply gives the answer, or one of several: a number by its value, or else the same words or formula."""
    if not isinstance(answer, str):
        return any(is_correct(reply, one) for one in answer)
    reply, answer = _rewrite(reply, _TO_CONCLUSION), _rewrite(answer, _TO_CONCLUSION)
    if expected := fullmatch(_LONE_NUMBER, _stated_clause(answer) or _rewrite(answer)):
        return _gives_number(reply, expected)
    given, wanted = _stated(reply) or reply, _stated(answer) or answer
    if (words := _words(wanted)) and words in (_words(given), _words(_stated_clause(reply))):
        return True
    return has_tool("tasks") and load_tool("tasks").is_same_formula(given, wanted)


def pass_rates(verdicts: Sequence[Ints]) -> Fields:
    """The chance that at least one of k samples is right, for k = 1, 2, 4..., by the estimator of arXiv 2107.03374."""
    n = len(verdicts[0])
    sizes = sorted({n, *(2**power for power in range(n.bit_length()))})
    return {f"pass@{k}": 1 - fmean(comb(n - sum(group), k) for group in verdicts) / comb(n, k) for k in sizes}


# ======================================================================================================================
# 15. Files and flags
# ======================================================================================================================


class UserError(Exception):
    """Something the user can put right. Its message names the cause and the cure."""


class _OtherShapes(UserError):
    """A checkpoint's weights are not those of this code's model."""


def log(message: str) -> None:
    """Print a notice, once however many hosts there are. Standard output is kept for results."""
    if is_first_host():
        with suppress(OSError):  # a closed terminal must not keep a run from saving
            tqdm.write(message, sys.stderr)


def progress(items: Iterable, **options: Any) -> tqdm:
    """A progress bar that shows only on a terminal."""
    return tqdm(items, disable=not (sys.stderr.isatty() and is_first_host()), **options)


def digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:16]


def fingerprint_files(files: Iterable) -> str:
    """Changes with the files' contents, and not with their names or dates."""

    def of_file(path: Path) -> bytes:
        with path.open("rb") as file:
            return file_digest(file, "sha256").digest()

    return digest(b"".join(parallel_map(of_file, files)))


@lru_cache
def code_fingerprint() -> str:
    """Of the code that decides what is learned, as it was when this was first called."""
    paths = Path(__file__), Path(sys.argv[0]), _TOOLS / "convert.py", _TOOLS / "tasks.py"
    return fingerprint_files(filter(Path.is_file, paths))


@contextmanager
def write_atomically(path: Path) -> Iterator[IO]:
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
        file.write(dumps(value, indent=1).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def lock_folder(folder: Path) -> IO:
    """Keep other writers out until the result is closed. The system lifts the lock when a process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = (folder / ".lock").open("w")
    try:
        flock(lock, LOCK_EX | LOCK_NB)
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
        spec: Any = spec_from_file_location(key, _TOOLS / f"{name}.py")
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[key] = module
    return sys.modules[key]


@contextmanager
def feeder(name: str, purpose: str = "this") -> Iterator:
    """A tool that feeds the road. It imports nothing of ours, so a user's mistake comes from it as a ValueError."""
    try:
        yield load_tool(name, purpose)
    except ValueError as error:
        raise UserError(error) from None


def hand_over(argv: Words, flag: str, tool: str) -> None:
    """If `flag` is given, a tool does the work in the stage's place."""
    if any(word.partition("=")[0] == flag for word in argv):
        load_tool(tool, flag).main(argv)
        raise _Done


# ---- The command line

MEMORY_CURE = "lower --device-batch-size or train with --remat; failing that, take a smaller model or context"


class _Done(SystemExit):
    """A stage has nothing left to do. Unless its `main` is marked with `stage`, this ends the program."""


def stage(main: Callable) -> Callable:
    """Mark a stage's `main`, so that it takes any values as flags, and returns when there is nothing to do."""

    @wraps(main)
    def run(argv: Sequence | None = None) -> None:
        with suppress(_Done):
            main(sys.argv[1:] if argv is None else list(map(str, argv)))

    return run


def run_script(main: Callable) -> None:
    """Run a stage, turning the failures that are not bugs into one line and an exit status."""
    code_fingerprint()  # now, since the files may be edited during the run
    status = 1
    try:
        return main()
    except KeyboardInterrupt:
        message, status = "interrupted", 130
    except (UserError, OSError) as error:
        message = f"error: {error}"
    except Exception as error:
        message = format_exc()
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in message:
            cure = "lower --attention-tile" if "vmem" in message.lower() else MEMORY_CURE  # a TPU's vector memory
            message = f"error: out of memory; {cure}\n{error!r:.300}"
    print(message, file=sys.stderr, flush=True)
    # A normal exit waits for the compiler, and for the other hosts, which are waiting for this one.
    if distributed.is_initialized() or "background" in str(threading.enumerate()):
        os._exit(status)
    sys.exit(status)


class Parser(ArgumentParser):
    """An argument parser whose errors take one line, and whose help shows the defaults."""

    def __init__(self, description: Any):
        super().__init__(description=description, formatter_class=RawDescriptionHelpFormatter)
        self.set_defaults(_free=[])

    def add_argument(self, *names: Any, recipe: bool = True, **options: Any) -> Any:
        """A run resumes only if its flags are as they were, except for those declared with `recipe=False`.

        That is for a flag that leaves what is learned alone, and for one that `Run` knows by other means, as it knows
        a file by its contents.
        """
        action = super().add_argument(*names, **options)
        if not recipe:
            self.get_default("_free").append(action.dest)
        return action

    def flag(self, name: str, kind: Callable, default: Any, help: str, **options: Any) -> None:
        shown = "" if default in (None, []) else " (default: %(default)s)"
        self.add_argument(name, type=kind, default=default, help=help + shown, **options)

    def switch(self, name: str, help: str, **options: Any) -> None:
        self.add_argument(name, action="store_true", help=help, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def at_least(least: float, kind: type = int) -> Callable:
    """The type of a flag that takes a finite number, no lower than `least`."""

    def parse(text: str) -> Any:
        with suppress(ValueError):
            if least <= (value := kind(text)) < inf:
                return value
        raise ArgumentTypeError(f"expected {'an integer' if kind is int else 'a number'} >= {least}: {text!r}")

    return parse


def add_device_flags(parser: Parser, hosts: bool = True) -> None:
    parser.flag("--dtype", str, None, "default: bfloat16 if it is fast", choices=["bfloat16", "float32"], recipe=False)
    parser.switch("--other-code", "open weights that other model code trained", recipe=False)
    if hosts and has_tool("chips"):
        load_tool("chips").add_host_flags(parser)


def add_fields_flag(parser: Parser) -> None:
    about = "the columns of your files, as in: system=rules prompt=title,text answer=reply ignore=label"
    parser.flag("--fields", str, [], about, nargs="+", action="extend", metavar="ROLE=COLUMNS", recipe=False)
    parser.switch("--skip-bad", "leave out bad records, and count them")


def training_parser(description: Any, eval_every: int) -> Parser:
    """The flags of every stage that trains."""
    parser, count = Parser(description), at_least(1)
    parser.flag("--num-iterations", count, None, "optimizer steps (default: the stage's recipe)")
    for name in Rates._fields:
        parser.flag(f"--{name.replace('_', '-')}", at_least(0, float), None, "before scaling (default: the stage's)")
    parser.flag("--seed", at_least(0), 0, "for weights, data order and sampling")
    # In the recipe, since the best model is chosen by comparing validations.
    parser.flag("--eval-tokens", count, None, "tokens for bits per byte (default: 5 x the context squared)")

    # The rest may change when a run resumes.
    flag, switch = partial(parser.flag, recipe=False), partial(parser.switch, recipe=False)
    flag("--from", Path, None, "the checkpoint to start from", dest="parent", metavar="DIR")
    flag("--out", Path, None, "the folder to write, or to resume in", metavar="DIR")
    switch("--overwrite", "replace what --out holds, unless the same flags, data and code made it")
    switch("--download-only", "check the flags, fetch and check the data, and stop")
    flag("--device-batch-size", count, None, "rows in a device's microbatch; changes only speed and memory")
    about = "changes only speed; ./run.sh check finds the best. Splash takes 128 or more, and cuDNN picks its own"
    flag("--attention-tile", int, None, about, choices=[64, 128, 256, 512, 1024])
    switch("--remat", "compute activations twice, to need far less memory")
    flag("--matmul", str, None, "eight-bit matmuls in the layers, for Ada, Hopper and later", choices=["fp8"])
    switch("--one-hot", "sum the embeddings' gradient by a matmul; changes only speed, which ./run.sh check times")
    switch("--plain-xla", "on a GPU, compile with XLA's own defaults")
    flag("--eval-every", at_least(-1), eval_every, "steps between validations; 0 for the end only")
    flag("--save-every", at_least(-1), 0, "steps between checkpoints; 0 to go by time only")
    flag("--snapshot-every", at_least(0), 0, "steps between checkpoints that are kept for good; 0 for none")
    flag("--save-minutes", at_least(0, float), 10.0, "minutes between checkpoints")
    flag("--wandb", str, None, "also send the metrics to this Weights & Biases project", metavar="PROJECT")
    switch("--tensorboard", "also write the metrics to OUT/tensorboard")
    add_device_flags(parser)
    return parser


def training_devices(args: Namespace, head_dim: int, among: Any = None) -> Devices:
    """`choose_devices`, as those flags ask."""
    devices = choose_devices(head_dim, args.dtype, among)
    if args.matmul:
        load_tool("chips", "--matmul").check_fp8(devices)
    devices = replace(devices, tile=args.attention_tile, remat=args.remat, matmul=args.matmul)
    return replace(devices, one_hot=args.one_hot, tuned=not args.plain_xla)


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


def tuning_parser(description: Any, mixture: str, eval_every: int) -> Parser:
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
    if getattr(args, "fit_data", False) is None:
        args.fit_data = not all(map(is_named, map(parse_source, args.data)))
    return args


def gentle_rates(parent: Checkpoint) -> Rates:
    """For SFT and RL. Another project's weights have other sizes than ours, so an import brings its own."""
    if parent.tokenizer.foreign:  # RL ruined SmolLM2 at 2e-5, and taught it at 4e-6, which this gives
        return Rates(*(0.4 * rate for rate in parent.base.rates))
    return Rates(0.2, 0.004).suited_to(parent.config)


def tuning_peak(init_lr_frac: float, total_batch_size: int) -> float:
    """A chat stage's highest multiplier. The rates were tuned at the reference batch, so a smaller one lowers them."""
    return init_lr_frac * min(1, sqrt(total_batch_size / REFERENCE_BATCH))


def open_inputs(args: Namespace, reading: Reading, moments: bool = False) -> tuple[Checkpoint, Fields]:
    """For the chat stages: join the hosts, and return the parent checkpoint and the data's part of the recipe."""
    if args.download_only:
        tests = [f"{source.name}:test" for source in map(parse_source, args.data) if is_named(source)]
        fetch_sources(args.data + (args.val_data or tests), reading)
        raise _Done
    if not (args.parent and (args.out or args.preview)):
        raise UserError("--from and --out are required")
    data, val_data = fetch_sources(args.data), fetch_sources(args.val_data)
    start_jax(args)
    parent = load_checkpoint(args.parent, moments, arrays=False)  # or they would be held all through the run
    if args.preview:
        load_tool("preview", "--preview").show(args, parent, reading)
        raise _Done
    data = data if val_data else f"{data} less a held-out part"
    return parent, {"the data": data, "--val-data": val_data, "the --fields": args.fields}
