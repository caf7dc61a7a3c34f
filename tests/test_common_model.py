"""common.py's model and optimizer against their recipe, and every fast twin against the plain code."""

import dataclasses
import functools
import math
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import support

import common
import pretrain

_loss_and_gradients = jax.jit(common.loss_and_gradients, static_argnums=(0, 1, 2))


def gradients_of(checkpoint, devices, tokens):
    """The mean loss of rows of tokens in one microbatch, and its gradients by name."""
    params = common.make_state(checkpoint.config, devices, checkpoint).params
    batch = common.make_batch(devices, [[common.Example(row)] for row in tokens], tokens[:, 1:].shape)
    measured, gradients = _loss_and_gradients(checkpoint.config, devices, len(tokens) // devices.count, params, batch)
    return float(measured["loss"]), common.named(jax.device_get(gradients))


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


FRESH = common.Config(3, 256, 16, 8, 64, 265, "SL")


def fresh(count, seed):
    return common.named(jax.device_get(common.make_state(FRESH, support.cpu_devices(count), seed=seed).params))


def test_fresh_weights_have_the_recipes_range_and_deviation():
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


def test_fresh_weights_depend_on_the_seed_and_not_on_the_devices():
    one, eight, reseeded = fresh(1, seed=0), fresh(8, seed=0), fresh(1, seed=1)
    for name in one:
        np.testing.assert_array_equal(one[name], eight[name], err_msg=name)
    np.testing.assert_equal(common.named(jax.device_get(common.init_params(FRESH, seed=0))), one)
    others = [one["layers.0.v"], one["layers.1.k"], reseeded["layers.0.k"]]
    assert all(abs(np.corrcoef(one["layers.0.k"].ravel(), other.ravel())[0, 1]) < 0.03 for other in others)


# ---- The architecture as data


def config_for(*flags):
    shape = "--depth 3 --aspect-ratio 10 --head-dim 16 --kv-heads 1 --max-seq-len 32 --window-pattern SL".split()
    return pretrain.make_config(pretrain.parse_args([*shape, *flags]), 265)


@jax.jit(static_argnums=0)
def logits_of(config, params):
    hidden, _ = common.forward(config, common.Plain(), params, jnp.arange(20)[None])
    return common.logits(config, params["lm_head"], hidden)


def random_params(config):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda spec: np.float32(0.3 * rng.standard_normal(spec.shape)), common.param_specs(config))


@pytest.mark.parametrize(
    ("part", "zeroed"),
    [("value-embeddings", "value_"), ("smear", "smear_"), ("backout", "backout_"), ("x0", "x0_"), ("soft-cap", "-")],
)
def test_a_dropped_part_is_the_whole_model_with_that_part_at_zero(part, zeroed):
    whole, config = config_for(), config_for("--without", part)
    params = random_params(whole)
    named = common.named(params)
    kept = jax.tree.map_with_path(lambda path, _: named[common.array_name(path)], common.param_specs(config))
    assert common.named(kept).keys() == {name for name in named if zeroed not in name}
    found, with_part = logits_of(config, kept), logits_of(whole, params)
    assert np.abs(found - with_part).max() > 0.01
    params = jax.tree.map_with_path(lambda path, w: w * (zeroed not in common.array_name(path)), params)
    found = 15 * np.tanh(found / 15) if part == "soft-cap" else found
    np.testing.assert_allclose(found, logits_of(whole, params), atol=1e-5)


@pytest.mark.parametrize("flag", ["rotary-base=50", "qk-gain=2", "soft-cap=3", "short-window=4", "value-gate-scale=1"])
def test_each_number_reaches_the_logits(flag):
    params = random_params(config_for())
    assert np.abs(logits_of(config_for(f"--{flag}"), params) - logits_of(config_for(), params)).max() > 0.01


def test_sizes_reach_the_parameters():
    specs = common.param_specs(config_for("--mlp-ratio=2.5", "--smear-channels=8", "--value-gate-channels=32"))
    shapes = specs["layers"][0]["fc"].shape, specs["smear_gate"].shape, specs["layers"][0]["value_gate"].shape
    assert shapes == ((80, 32), (1, 8), (1, 32))


@pytest.mark.parametrize(
    "flags", ["--without rotary", "--mlp-ratio 0", "--smear-channels 33", "--without soft-cap --soft-cap 9"]
)
def test_a_model_that_cannot_be_is_refused(flags):
    with pytest.raises(common.UserError):
        config_for(*flags.split())


def test_parameters_that_two_models_share_start_alike():
    whole, less = (
        common.named(common.init_params(config_for(*flags), seed=3))
        for flags in ([], ["--without", "value-embeddings"])
    )
    assert less.keys() < whole.keys()
    for name in less:
        np.testing.assert_array_equal(less[name], whole[name])


def test_a_plain_model_with_adamw_goes_on_through_the_stages(tiny_tokens, tmp_path):
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 2, "--optimizer", "adamw", "--without")
    flags += ("value-embeddings", "smear", "backout", "x0", "soft-cap")
    assert "warning" not in support.run("pretrain", *flags, "--out", tmp_path / "base").stderr
    base = common.load_checkpoint(tmp_path / "base", moments=True)
    assert "nu.layers.0.fc" in base.moments and base.base.rates.matrix_lr == 0.003
    done = support.run("midtrain", "--from", tmp_path / "base", "--data", "identity:50", "--out", tmp_path / "mid")
    assert "moments" not in done.stderr
    assert common.load_checkpoint(tmp_path / "mid").config == base.config
    more = ("--from", tmp_path / "base", "--data", tiny_tokens, "--out", tmp_path / "more")
    assert "cannot change" in support.run("pretrain", *more, "--qk-gain", 2, status=1).stderr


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


def test_cross_entropy_takes_logits_of_any_size():
    scores = np.float32([[1000, 999, -5000], [-1000, -1001, -1000]])
    expected = [math.log(1 + math.exp(-1)) + 1, math.log(2 + math.exp(-1))]
    np.testing.assert_allclose(common.cross_entropy(scores, np.array([1, 0])), expected, rtol=1e-5)


def test_score_gives_each_tokens_loss():
    model = common.make_model(
        config_for(), support.byte_tokenizer(), support.cpu_devices(2), random_params(config_for())
    )
    tokens = np.array([[model.tokenizer.special.bos, *b"Hello"]])
    params = jax.device_get(model.params)
    scores = common.logits(
        model.config, params["lm_head"], common.forward(model.config, model.devices, params, tokens)[0]
    )
    np.testing.assert_allclose(
        common.score(model, "Hello"), -jax.nn.log_softmax(scores)[0, np.arange(5), tokens[0, 1:]], atol=1e-5
    )


# ---- Attention


def attend(ops, q, k, v, window):
    config, tokens = support.random_checkpoint().config, np.zeros((len(q), q.shape[2]), np.int32)
    return jax.jit(lambda *qkv: ops.attend(config, tokens, *qkv, window))(q, k, v)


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
def test_plain_and_blocked_attention_are_a_windowed_softmax(length, window, heads, kv_heads):
    rng = np.random.default_rng(length)
    q, k, v = (rng.standard_normal((2, count, length, 8), np.float32) for count in (heads, kv_heads, kv_heads))
    for ops in (common.Plain(), support.cpu_devices()):
        np.testing.assert_allclose(attend(ops, q, k, v, window), naive_attention(q, k, v, window), atol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_attention_survives_scores_far_past_what_qk_norm_allows(sign):
    k = np.full((1, 1, 64, 256), 16, np.float32)
    q, v = sign * k / 16, np.random.default_rng(0).standard_normal(k.shape, np.float32)
    found = attend(support.cpu_devices(), q, k, v, 64)
    np.testing.assert_allclose(found, naive_attention(q, k, v, 64), atol=1e-5)


# ---- The fast twins


@pytest.fixture(scope="module")
def same_as_plain():
    """Checks a kernel inside the model: windows of 128 and 256, two groups of heads, and 200 positions."""
    checkpoint = support.random_checkpoint(depth=3, heads=4, kv_heads=2, context=256)
    config, tokens = checkpoint.config, np.random.default_rng(0).integers(0, 265, (2, 201))

    def plain_loss(params):
        hidden, _ = common.forward(config, common.Plain(), params, tokens[:, :-1])
        scores = common.logits(config, params["lm_head"], hidden)
        return optax.softmax_cross_entropy_with_integer_labels(scores, tokens[:, 1:]).mean()

    params = jax.device_get(support.make_model(checkpoint).params)
    expected_loss, expected = jax.jit(jax.value_and_grad(plain_loss))(params)

    def check(attention):
        loss, gradients = gradients_of(
            checkpoint, dataclasses.replace(support.cpu_devices(2), attention=attention), tokens
        )
        assert loss == pytest.approx(float(expected_loss), abs=1e-5)
        for name, gradient in common.named(expected).items():
            assert relative_error(gradients[name], gradient) < 1e-4, name

    return check


def test_a_cpus_kernels_give_the_plain_loss_and_gradients(same_as_plain):
    assert support.cpu_devices().attention == "blocked"
    same_as_plain("blocked")


def test_splash_gives_the_plain_loss_and_gradients(same_as_plain, monkeypatch):
    calls, splash = [], common._splash_attention
    monkeypatch.setattr(common, "_splash_attention", lambda *args: calls.append(1) or splash(*args))
    same_as_plain("splash")
    assert calls  # so it did not fall back on another kernel


def test_cudnn_is_asked_for_the_same_attention(same_as_plain, monkeypatch):
    """cuDNN needs a GPU, so XLA's implementation runs on the arguments that were meant for it."""
    calls, attend = [], jax.nn.dot_product_attention

    def spy(q, k, v, *, implementation, **options):
        if implementation == "cudnn":
            calls.append((options["is_causal"], options["local_window_size"]))
        return attend(q, k, v, implementation="xla", **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", spy)
    same_as_plain("cudnn")
    layers = [(True, (128, 0)), (True, None), (True, None)]
    assert calls == 2 * layers  # the loss is traced once more, for the shapes of what it hands out


TWINS = {
    "linear": (lambda ops, x, weight: ops.linear(x, weight), (2, 40, 24), (16, 24)),
    "linear, widening": (lambda ops, x, weight: ops.linear(x, weight), (2, 40, 24), (48, 24)),
    "linear, of few rows": (lambda ops, x, weight: ops.linear(x, weight), (3, 1, 24), (48, 24)),
    "to_heads": (lambda ops, x, weight: ops.to_heads(x, weight, 8), (2, 5, 24), (32, 24)),
    "from_heads": (lambda ops, y, weight: ops.from_heads(y, weight), (2, 4, 5, 8), (24, 32)),
    "look_up": (lambda ops, table: ops.look_up(table, np.array([[3, 0, 3], [9, 3, 1]]), jnp.float32), (10, 8)),
    "elementwise": (lambda ops, x: ops.elementwise(jax.nn.gelu, x), (2, 5, 24)),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_twin_gives_the_plain_values_and_gradients(name):
    (operation, *shapes), rng = TWINS[name], np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]

    @jax.jit(static_argnums=0)
    def both_ways(ops, *arrays):
        value, backward = jax.vjp(functools.partial(operation, ops), *arrays)
        return value, *backward(jnp.sin(value))

    expected = both_ways(common.Plain(), *arrays)
    for change in ({}, {"training": True}, {"attention": "splash"}, {"attention": "splash", "training": True}):
        found = both_ways(dataclasses.replace(support.cpu_devices(), **change), *arrays)
        for one, other in zip(found, expected, strict=True):
            assert one.shape == other.shape and relative_error(one, other) < 1e-5, change


def test_every_plain_operation_has_its_twin_tested():
    operations = {name for name, value in vars(common.Plain).items() if callable(value) and name[0] != "_"}
    assert operations == {name.partition(",")[0] for name in TWINS} | {"attend"}


# ---- bfloat16


def test_a_token_seen_2000_times_gets_its_whole_gradient_in_bfloat16():
    """Summed in bfloat16, it would stop growing at about an eighth of its size."""
    checkpoint, tokens = support.random_checkpoint(depth=1), np.full((40, 51), 7)
    _, wide = gradients_of(checkpoint, support.cpu_devices(), tokens)
    _, narrow = gradients_of(checkpoint, support.cpu_devices(dtype="bfloat16"), tokens)
    for name in ("tables.wte", "tables.value_0"):
        assert narrow[name].dtype == np.float32
        assert 0 < relative_error(narrow[name], wide[name]) < 0.03, name


# ---- The optimizer


def test_adamw_obeys_the_scheduled_weight_decay():
    config = config_for("--optimizer", "adamw")
    params = random_params(config)
    optimizer = common.make_optimizer(config, common.Rates(matrix_lr=0.5), common.Schedule(1, 0.9, 0.2), "float32")
    updates, _ = jax.jit(optimizer.update)(jax.tree.map(np.zeros_like, params), optimizer.init(params), params)
    np.testing.assert_allclose(updates["layers"][1]["fc"], -0.1 * params["layers"][1]["fc"], rtol=1e-6)


def muon_updates(optimizer, gradients, params):
    state, found = optimizer.init(gradients), []
    for _ in range(2):
        updates, state = jax.jit(optimizer.update)(gradients, state, params)
        found.append(updates)
    return np.array(found)


def test_muon_takes_a_schedule_no_params_and_stacks_of_matrices():
    stack = np.random.default_rng(0).standard_normal((3, 8, 20), np.float32) * np.float32([1, 10, 100])[:, None, None]
    one_by_one = np.stack([muon_updates(common.muon(0.1), matrix, matrix) for matrix in stack], axis=1)
    np.testing.assert_allclose(muon_updates(common.muon(0.1), stack, None), one_by_one, atol=1e-5)
    scheduled = muon_updates(common.muon(optax.linear_schedule(0.1, 0, 2)), stack, stack)
    np.testing.assert_allclose(scheduled, [one_by_one[0], one_by_one[1] / 2], atol=1e-5)
    with pytest.raises(ValueError, match=r"shape \(3,\) to another optimizer"):
        common.muon(0.1).init({"bias": np.zeros(3)})


# ---- Lifted out

ALONE = """
config = Config(2, 32, 2, 1, 16, 64, "SL")
tokens = np.random.default_rng(0).integers(0, 64, (4, 17))
optimizer = make_optimizer(config, Rates(), Schedule(0.2), "float32")

def loss(params):
    hidden, _ = forward(config, Plain(), params, tokens[:, :-1])
    return cross_entropy(logits(config, params["lm_head"], hidden), tokens[:, 1:]).mean()

@jax.jit
def step(params, moments):
    value, gradients = jax.value_and_grad(loss)(params)
    updates, moments = optimizer.update(gradients, moments, params)
    return value, optax.apply_updates(params, updates), moments

params = init_params(config)
moments = optimizer.init(params)
for _ in range(30):
    value, params, moments = step(params, moments)
    print(value)
assert params["layers"][0]["mlp_proj"].any()  # which starts at zero, and only Muon moves
"""


def test_the_model_and_the_optimizer_train_when_cut_out_of_the_file(tmp_path):
    text = (support.ROOT / "common.py").read_text()
    (script := tmp_path / "alone.py").write_text(text[: re.search(r"(?m)^# 3\. ", text).start()] + ALONE)
    for command in (["-m", "ruff", "check", "--isolated", "--select=F821"], []):  # F821: a name that is not defined
        done = subprocess.run([sys.executable, *command, script], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    first, *_, last = map(float, done.stdout.split())
    assert first == pytest.approx(math.log(64), abs=0.01) and last < first / 2
