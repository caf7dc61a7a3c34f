"""The model against its recipe, and every attention kernel against the plain formula."""

import dataclasses
import functools
import math

import jax
import numpy as np
import pytest
import support

import common

_loss_and_gradients = jax.jit(common.loss_and_gradients, static_argnums=(0, 1, 2))


def gradients_of(checkpoint, devices, tokens):
    """The mean loss of rows of tokens in one microbatch, and its gradients by name."""
    params = common.make_state(checkpoint.config, devices, checkpoint).params
    batch = common.make_batch(devices, [[common.Example(row)] for row in tokens], tokens[:, 1:].shape)
    loss, gradients = _loss_and_gradients(checkpoint.config, devices, len(tokens) // devices.count, params, batch)
    return float(loss), common._named(jax.device_get(gradients))


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


# ---- Shape and initial values


@pytest.mark.parametrize(
    ("depth", "context", "pattern", "windows"),
    [
        (6, 2048, "SSSL", [512, 512, 512, 2048, 512, 2048]),
        (3, 513, "S", [256, 256, 513]),
        (4, 512, "LS", [512, 128, 512, 512]),
        (1, 1024, "SSSL", [1024]),
    ],
)
def test_windows_repeat_the_pattern_and_end_long(depth, context, pattern, windows):
    assert common.Config(depth, 32, 2, 2, context, 265, pattern).windows == windows


@pytest.fixture(scope="module")
def fresh():
    config = common.Config(3, 256, 16, 8, 64, 265, "SL")
    return lambda count, seed: common._named(
        jax.device_get(common.init_params(config, seed, support.cpu_devices(count)))
    )


def test_fresh_weights_have_the_recipes_range_and_deviation(fresh):
    weights, s = fresh(1, seed=0), math.sqrt(3 / 256)

    def check(name, mean, deviation):
        values = weights.pop(name)
        assert values.dtype == np.float32
        error = 4 * deviation / math.sqrt(values.size)  # four standard errors
        assert values.mean() == pytest.approx(mean, abs=error), name
        assert values.std() == pytest.approx(deviation, abs=error), name
        return values

    for name, deviation in (("tables.wte", 0.8), ("lm_head", 0.001)):
        beyond_two_deviations = np.mean(np.abs(check(name, 0, deviation)) > 2 * deviation)
        assert beyond_two_deviations == pytest.approx(0.0455, abs=0.004), name

    uniform = {f"layers.{layer}.{name}": (-s, s) for layer in range(3) for name in "qkv"}
    uniform |= {f"layers.{layer}.fc": (-0.4 * s, 0.4 * s) for layer in range(3)}
    uniform |= dict.fromkeys(["tables.value_0", "tables.value_2"], (-s, s))
    uniform |= dict.fromkeys(["layers.0.value_gate", "layers.2.value_gate", "smear_gate"], (0, 0.02))
    for name, (low, high) in uniform.items():
        values = check(name, (low + high) / 2, (high - low) / math.sqrt(12))
        assert np.float32(low) <= values.min() < values.max() <= np.float32(high), name

    fixed = {f"layers.{layer}.{name}": 0 for layer in range(3) for name in ("attn_proj", "mlp_proj")}
    fixed |= {"smear_lambda": 0, "backout_lambda": 0.2}
    fixed |= {"resid_lambdas": [1.15, 1.10, 1.05], "x0_lambdas": [0.20, 0.125, 0.05]}
    assert weights.keys() == fixed.keys()
    for name, value in fixed.items():
        np.testing.assert_allclose(weights[name], value, rtol=1e-6, err_msg=name)


def test_fresh_weights_depend_on_the_seed_and_not_on_the_devices(fresh):
    one, eight, reseeded = fresh(1, seed=0), fresh(8, seed=0), fresh(1, seed=1)
    for name in one:
        np.testing.assert_array_equal(one[name], eight[name], err_msg=name)
    others = [one["layers.0.v"], one["layers.1.k"], reseeded["layers.0.k"]]
    assert all(abs(np.corrcoef(one["layers.0.k"].ravel(), other.ravel())[0, 1]) < 0.03 for other in others)


# ---- The forward pass


def test_a_token_reaches_exactly_its_window_even_past_the_context():
    model = support.make_model(support.random_checkpoint(depth=1, context=32))
    tokens = np.tile(np.random.default_rng(0).integers(1, 256, 100, np.int32), (2, 1))
    tokens[1, 40] = 0
    hidden, _ = jax.jit(functools.partial(common.forward, model.config, model.devices))(
        jax.device_get(model.params), tokens
    )
    changed = np.flatnonzero(np.abs(hidden[0] - hidden[1]).max(axis=-1) > 1e-6)
    assert changed.tolist() == list(range(40, 40 + 1 + 32 + 1))  # the smear carries it one position further


def test_logits_are_capped_and_leave_out_the_padding():
    config, rng = support.random_checkpoint().config, np.random.default_rng(0)
    lm_head, hidden = 3 * rng.standard_normal((320, 32), np.float32), rng.standard_normal((5, 32), np.float32)
    expected = 15 * np.tanh(hidden.astype(np.float64) @ lm_head[:265].T / 15)
    scores = common.logits(config, lm_head, hidden)
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    targets = np.array([0, 7, 100, 255, 264])
    losses = np.log(np.exp(expected).sum(axis=-1)) - expected[range(5), targets]
    np.testing.assert_allclose(common.cross_entropy(scores, targets), losses, atol=1e-4)


# ---- Attention


def naive_attention(q, k, v, window):
    """One softmax for each query head and position, in float64."""
    result = np.zeros(q.shape)
    for row, head, position in np.ndindex(q.shape[:3]):
        seen = row, head // (q.shape[1] // k.shape[1]), slice(max(0, position - window), position + 1)
        scores = k[seen].astype(np.float64) @ q[row, head, position]
        odds = np.exp(scores - scores.max())
        result[row, head, position] = odds / odds.sum() @ v[seen]
    return result


@pytest.mark.parametrize(
    ("length", "window", "heads", "kv_heads"),
    [(1, 128, 2, 2), (64, 64, 2, 1), (150, 5, 6, 2), (200, 128, 4, 2), (257, 64, 2, 2)],
)
def test_blocked_attention_is_a_windowed_softmax(length, window, heads, kv_heads):
    rng = np.random.default_rng(length)
    q, k, v = (rng.standard_normal((2, count, length, 8), np.float32) for count in (heads, kv_heads, kv_heads))
    found = jax.jit(common._blocked_attention, static_argnums=(3, 4))(q, k, v, window, 64)
    np.testing.assert_allclose(found, naive_attention(q, k, v, window), atol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_attention_survives_scores_far_past_what_qk_norm_allows(sign):
    k = np.full((1, 1, 64, 256), 16, np.float32)
    q, v = sign * k / 16, np.random.default_rng(0).standard_normal(k.shape, np.float32)
    found = jax.jit(common._blocked_attention, static_argnums=(3, 4))(q, k, v, 64, 64)
    np.testing.assert_allclose(found, naive_attention(q, k, v, 64), atol=1e-5)


@pytest.fixture(scope="module")
def same_as_blocked():
    """Checks a kernel inside the model: windows of 128 and 256, two groups of heads, and 200 positions."""
    checkpoint = support.random_checkpoint(depth=3, heads=4, kv_heads=2, context=256)
    tokens = np.random.default_rng(0).integers(0, 265, (2, 201))
    devices = support.cpu_devices(2)
    assert devices.attention == "blocked"
    expected_loss, expected = gradients_of(checkpoint, devices, tokens)

    def check(attention):
        loss, gradients = gradients_of(checkpoint, dataclasses.replace(devices, attention=attention), tokens)
        assert loss == pytest.approx(expected_loss, abs=1e-5)
        for name in expected:
            assert relative_error(gradients[name], expected[name]) < 1e-4, name

    return check


def test_splash_matches_blocked_attention_with_gradients(same_as_blocked, monkeypatch):
    monkeypatch.delattr(common, "_plain_attention")  # so that there is nothing to fall back on
    same_as_blocked("splash")


def test_cudnn_is_asked_for_the_same_attention(same_as_blocked, monkeypatch):
    """cuDNN needs a GPU, so XLA's implementation runs on the arguments that were meant for it."""
    calls, attend = [], jax.nn.dot_product_attention

    def spy(q, k, v, *, implementation, **options):
        calls.append((implementation, options["is_causal"], options["local_window_size"]))
        return attend(q, k, v, implementation="xla", **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", spy)
    same_as_blocked("cudnn")
    layers = [("cudnn", True, (128, 0)), ("cudnn", True, None), ("cudnn", True, None)]
    assert calls == 2 * layers  # the loss is traced once more, for the shapes of what it hands out


# ---- bfloat16


def test_a_token_seen_2000_times_gets_its_whole_gradient_in_bfloat16():
    """Summed in bfloat16, it would stop growing at about an eighth of its size."""
    checkpoint, tokens = support.random_checkpoint(depth=1), np.full((40, 51), 7)
    _, wide = gradients_of(checkpoint, support.cpu_devices(), tokens)
    _, narrow = gradients_of(checkpoint, support.cpu_devices(dtype="bfloat16"), tokens)
    for name in ("tables.wte", "tables.value_0"):
        assert narrow[name].dtype == np.float32
        assert 0 < relative_error(narrow[name], wide[name]) < 0.03, name
