"""What a researcher tries next: extra losses and logs, other optimizers, and the manual's examples of them."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import killing
import numpy as np
import optax
import pytest
import support
from test_manual import IDEAS, PATCHES, edited

import common

TOKENS = np.random.default_rng(0).integers(0, 265, (8, 25))


def close(found, expected, tolerance=1e-4):
    found, expected = (common.named(jax.device_get(tree)) for tree in (found, expected))
    assert found.keys() == expected.keys()
    for name in expected:
        assert np.linalg.norm(found[name] - expected[name]) <= tolerance * np.linalg.norm(expected[name]), name


def random_state(code, config, devices):
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda s: np.float32(0.2 * rng.standard_normal(s.shape) + (s.group == "resid")), code.param_specs(config)
    )
    return params, code.make_state(config, devices, code.Checkpoint(config, None, None, code.named(params), {}, {}))


# ---- Extras


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return edited("common", PATCHES["A mixture of experts"][0], tmp_path_factory.mktemp("experts"))


@pytest.mark.parametrize(("count", "microbatch", "remat", "lengths"), [(1, 8, False, ()), (4, 1, True, (8, 24))])
def test_experts_get_the_loss_gradients_and_loads_of_plain_jax(experts, count, microbatch, remat, lengths):
    config, sizes = experts.Config(3, 32, 2, 1, 24, 265, "L"), np.array([24, 3, 24, 7, 16, 5, 8, 20])
    devices = replace(experts.choose_devices(16, "float32", jax.devices()[:count]), remat=remat)
    params, state = random_state(experts, config, devices)
    trained = np.arange(24) < sizes[:, None]

    def plain(params):
        extras = {}
        hidden, _ = experts.forward(config, experts.Plain(), params, TOKENS[:, :-1], extras=extras)
        scores = experts.logits(config, params["lm_head"], hidden)
        losses = optax.softmax_cross_entropy_with_integer_labels(scores, TOKENS[:, 1:])
        means = {name: value[trained].mean(axis=0) for name, value in extras.items()}
        return losses[trained].mean() + sum(means[f"loss/balance/{layer}"] for layer in range(3)), means

    @jax.jit
    def ours(params, batch):
        measured, gradients = experts.loss_and_gradients(config, devices, microbatch, params, batch, lengths)
        measured.pop("tokens", None)
        return (measured.pop("loss"), measured), gradients

    rows = [[experts.Example(row[: size + 1])] for row, size in zip(TOKENS, sizes, strict=True)]
    with jax.set_mesh(devices.mesh):
        found = ours(state.params, experts.make_batch(devices, rows, (8, 24)))
    expected = jax.jit(jax.value_and_grad(plain, has_aux=True))(params)
    close(found, expected)
    extras = found[0][1]
    assert (
        np.sum(jax.device_get(extras["load/1"])) == pytest.approx(1, rel=1e-5)
        and float(extras["loss/balance/1"]) > 0.009
    )


def test_flops_count_only_the_experts_that_a_token_uses(experts):
    config, dense = experts.Config(2, 32, 2, 1, 24, 265, "L"), common.Config(2, 32, 2, 1, 24, 265, "L", mlp_ratio=8)
    routers = 2 * 4 * 32
    assert experts.flops_per_token(config) == common.flops_per_token(dense) + 6 * routers
    assert experts.count_params(config) == common.count_params(replace(dense, mlp_ratio=16)) + routers


def test_an_extra_that_is_not_for_each_token_is_refused(monkeypatch):
    forward = common.forward

    def with_a_mean(*args, extras=None):
        if extras is not None:
            extras["loss/mine/0"] = jnp.ones(())
        return forward(*args, extras=extras)

    monkeypatch.setattr(common, "forward", with_a_mean)
    with pytest.raises(common.UserError, match="a value for each token"):
        common.compile_train_step(CONFIG, support.cpu_devices(), common.Rates(), common.Layout(1, 8, 1))


# ---- Optimizers

CONFIG = common.Config(1, 32, 2, 1, 24, 265, "L", value_embeddings=False, smear=False, backout=False, x0=False)


def two_adams(rate):
    return optax.chain(optax.scale_by_adam(), optax.scale_by_adam(0.5, 0.5, mu_dtype=jnp.bfloat16), optax.scale(-rate))


OPTIMIZERS = {
    "adagrad": optax.adagrad,  # starts from 0.1
    "adafactor": functools.partial(optax.adafactor, min_dim_size_to_factor=8),  # has other shapes than the weights
    "noisy": functools.partial(optax.noisy_sgd, key=0),  # holds a random key
    "two adams": two_adams,  # has names twice, and bfloat16
    "plateau": lambda rate: optax.chain(optax.sgd(rate), optax.contrib.reduce_on_plateau(accumulation_size=3)),
    "muon": optax.contrib.muon,  # multiplies along the sharded axis
    "injected": optax.inject_hyperparams(optax.sgd),  # holds its rate
}


def assert_updates_are_optaxs(code, reference, tmp_path, rates=None):
    """Three steps on eight devices, through a checkpoint after each. Returns both sides' last states."""
    config, devices = code.Config(**vars(CONFIG)), code.choose_devices(16, "float32")
    params, _ = random_state(code, config, devices)
    base, run = code.Base(192, code.Rates(), "keep"), {"step": 0, "steps": 0}
    checkpoint = code.Checkpoint(config, support.byte_tokenizer(), base, code.named(params), {}, run)
    state = code.make_state(config, devices, checkpoint, rates=rates or code.Rates())
    step = code.compile_train_step(config, devices, rates or code.Rates(), code.Layout(8, 24, 1))
    batch = code.make_batch(devices, [[code.Example(row)] for row in TOKENS], (8, 24))

    @jax.jit
    def plain_step(params, moments):
        def loss(params):
            scores = code.logits(
                config, params["lm_head"], code.forward(config, code.Plain(), params, TOKENS[:, :-1])[0]
            )
            return optax.softmax_cross_entropy_with_integer_labels(scores, TOKENS[:, 1:]).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        updates, moments = optax.with_extra_args_support(reference).update(gradients, moments, params, value=value)
        return optax.apply_updates(params, updates), moments

    history, moments = [params], reference.init(params)
    for _ in range(3):
        state, _ = step(state, batch, code.Schedule(1.0))
        weights, held = code.host_arrays(state.params), code.host_arrays(state.moments)
        code.save_checkpoint(tmp_path / "saved", checkpoint._replace(weights=weights, moments=held))
        before, state = state, code.make_state(config, devices, code.load_checkpoint(tmp_path / "saved", moments=True))
        for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(state), strict=True):
            assert old.dtype == new.dtype and np.array_equal(*(code.host_arrays({"x": x})["x"] for x in (old, new)))
        params, moments = plain_step(params, moments)
        history.append(params)
    moved = (jax.tree.map(np.subtract, jax.device_get(last), history[0]) for last in (state.params, params))
    close(*moved, 1e-2)  # Adam's first steps magnify the rounding of a gradient that is nearly zero
    return state, history, moments


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_gives_optaxs_updates_and_resumes_whole(name, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "make_optimizer", lambda config, rates, *_: OPTIMIZERS[name](rates.matrix_lr))
    state, *_ = assert_updates_are_optaxs(common, OPTIMIZERS[name](0.05), tmp_path, common.Rates(matrix_lr=0.05))
    for array in jax.tree.leaves(state.moments):
        assert array.shape != (128, 32) or array.addressable_shards[0].data.shape == (16, 32)


@pytest.mark.parametrize(
    "optimizer",
    [
        OPTIMIZERS["injected"](0.1),
        optax.adamw(optax.cosine_decay_schedule(0.01, 200)),
        optax.contrib.schedule_free_adamw(),
    ],
    ids=["rate", "schedule", "weights"],
)
def test_a_parents_own_rates_schedule_and_training_weights_are_not_passed_on(optimizer, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "make_optimizer", lambda *_: optimizer)
    parent, devices = support.random_checkpoint(depth=1), support.cpu_devices()
    fresh = common.make_state(parent.config, devices, parent)
    moments = {name: array + 1 for name, array in common.host_arrays(fresh.moments).items()}
    parent = parent._replace(moments=moments | {"trained.lm_head": 0 * parent.weights["lm_head"]})
    args = common.training_parser("", eval_every=0).parse_args(["--out", str(tmp_path)])
    with pytest.raises(SystemExit), common.Run(args, "midtrain", parent, {}) as run:
        state = run.start(parent, devices, common.Layout(1, 8, 1), 1, common.Rates())
        raise SystemExit
    np.testing.assert_equal(*map(common.host_arrays, (state, fresh)))


def test_the_schedule_free_example_is_optaxs(tmp_path):
    code = edited("common", PATCHES["Schedule-free AdamW"][0], tmp_path)
    reference = optax.contrib.schedule_free_adamw(0.01, warmup_steps=40)
    state, history, moments = assert_updates_are_optaxs(code, reference, tmp_path)
    close(code.model_weights(state), optax.contrib.schedule_free_eval_params(moments, history[-1]), 1e-5)


def test_a_schedule_free_optimizer_under_the_schedule_is_refused(monkeypatch):
    scaled = optax.chain(optax.contrib.schedule_free_adamw(0.01), optax.scale(0.5))
    monkeypatch.setattr(common, "make_optimizer", lambda *_: scaled)
    with pytest.raises(common.UserError, match="must not be scaled"):
        common.compile_train_step(CONFIG, support.cpu_devices(), common.Rates(), common.Layout(1, 8, 1))


def test_the_averaged_weights_are_the_average(tmp_path):
    code = edited("common", PATCHES["Averaged weights"][0], tmp_path)
    reference = common.make_optimizer(CONFIG, common.Rates(), common.Schedule(1.0), "float32")
    state, history, _ = assert_updates_are_optaxs(code, reference, tmp_path)
    average = functools.reduce(lambda old, new: jax.tree.map(lambda a, b: 0.95 * a + 0.05 * b, old, new), history)
    close(code.model_weights(state), average)


# ---- The examples, as whole runs


@pytest.mark.parametrize("title", IDEAS)
def test_an_example_that_is_killed_ends_with_the_same_bits(title, tiny_tokens, tmp_path):
    root = support.copy_edited(tmp_path / "source", "common", PATCHES[title][0])
    flags = killing.stage_flags("pretrain", tiny_tokens, tmp_path)
    assert "warning" not in support.run("pretrain", *flags, "--out", tmp_path / "whole", root=root).stderr
    killing.run_with_kills("pretrain", flags, tmp_path / "killed", kills=2, root=root)
    for name in ("weights.npz", "moments.npz"):
        whole, killed = (dict(np.load(tmp_path / run / "step_000012" / name)) for run in ("whole", "killed"))
        np.testing.assert_equal(whole, killed)
    lines = support.read_metrics(tmp_path / "whole")
    assert lines[-1]["val_bpb"] == support.read_metrics(tmp_path / "killed")[-1]["val_bpb"]
    if title == "A mixture of experts":
        assert sum(lines[-1][f"load/0/{expert}"] for expert in range(4)) == pytest.approx(1, rel=1e-5)
    else:  # the checkpoint's model is the one that was validated, and not the weights that were trained
        checkpoint = common.load_checkpoint(tmp_path / "whole", moments=True)
        assert not np.array_equal(checkpoint.weights["lm_head"], checkpoint.moments["trained.lm_head"])
        rows = common.Corpus(tiny_tokens, "val").sample_rows(512, 64, "keep")
        found = common.bits_per_byte(common.load_model(tmp_path / "whole"), rows, common.Layout(8, 64, 1))
        assert found == pytest.approx(lines[-1]["val_bpb"], rel=1e-5)
