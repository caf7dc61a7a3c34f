"""common.py's train step: what it gives a loss, and that skipping padding and rows with no weight changes nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import support

import common

CHECKPOINT = support.random_checkpoint(depth=1)
LENGTHS = [64, 32, 8]


def rows_with(lengths, weights):
    """Each is trained from its second token to its last but two, after which nothing counts."""
    rng = np.random.default_rng(0)
    return [
        [common.Example(rng.integers(256, size=length + 1), np.arange(length + 1) < max(2, length - 1), weight)]
        for length, weight in zip(lengths, weights, strict=True)
    ]


BATCHES = {
    "as in SFT": rows_with([3, 64, 9, 10, 11, 34, 35, 5, 20, 8, 1, 33, 7, 64, 6, 4, 12, 2, 9, 9, 30], [1] * 21),
    "as in RL": rows_with([40, 64, 9, 12] * 6, [0] * 8 + [0.75, -0.25, -0.25, -0.25] + [0] * 11 + [1]),
    "all long": rows_with([64] * 24, [1] * 24),
    "all short": rows_with([4] * 24, [1] * 24),
    "nothing to learn": rows_with([20] * 24, [0] * 24),
}


@functools.cache
def program(count, lengths):
    devices = support.cpu_devices(count)
    return jax.jit(functools.partial(common.loss_and_gradients, CHECKPOINT.config, devices, 1, lengths=lengths))


@pytest.mark.parametrize("count", [1, 8])
def test_the_loss_and_gradients_are_the_padded_ones(count):
    devices = support.cpu_devices(count)
    params = common.make_state(CHECKPOINT.config, devices, CHECKPOINT).params
    for title, rows in BATCHES.items():
        batch = common.make_batch(devices, rows, (24, 64))
        with jax.set_mesh(devices.mesh):
            padded, trimmed = (jax.device_get(program(count, cut)(params, batch)) for cut in ((), tuple(LENGTHS)))
        assert trimmed[0]["loss"] == pytest.approx(padded[0]["loss"], rel=1e-5), title
        scale = np.linalg.norm(padded[1]["lm_head"])
        for name, expected in common.named(padded[1]).items():
            error = np.linalg.norm(common.named(trimmed[1])[name] - expected)
            assert error <= 1e-5 * np.linalg.norm(expected) + 1e-7 * scale, (title, name)


@pytest.mark.parametrize(
    ("count", "title", "tokens"),
    [
        (1, "as in SFT", 3 * 64 + 3 * 64 + 2 * 64),  # three rows past 32, five more past 8 in pairs, twelve in eights
        (1, "as in RL", 2 * 64 + 64 + 64),
        (1, "all long", 24 * 64),
        (8, "all short", 24 * 8),
        (8, "as in RL", 8 * 64),  # five rows teach, and each device takes one
        (8, "nothing to learn", 0),
    ],
)
def test_only_what_is_computed_is_counted(count, title, tokens):
    devices = support.cpu_devices(count)
    batch = common.make_batch(devices, BATCHES[title], (24, 64))
    params = common.make_state(CHECKPOINT.config, devices, CHECKPOINT).params
    with jax.set_mesh(devices.mesh):
        assert program(count, tuple(LENGTHS))(params, batch)[0]["tokens"] == tokens


def test_a_length_is_compiled_only_if_it_pays(monkeypatch):
    def lengths(config, rows):
        return common.choose_lengths(config, support.cpu_devices(), 2048, [100] * 60 + [500] * 39 + [2048], rows)

    narrow, wide = (common.Config(4, width, 2, 2, 2048, 4096, "L") for width in (128, 1024))
    assert [lengths(narrow, rows) for rows in (32, 200, 1000)] == [[2048], [2048, 512], [2048, 128, 512]]
    assert lengths(wide, 16) == [2048, 512]
    monkeypatch.setattr(common.Devices, "on_cpu", False)
    assert lengths(narrow, 1000) == [2048]


def test_validation_is_the_same_with_less_padding():
    model, rows, layout = support.make_model(CHECKPOINT), BATCHES["as in SFT"], common.Layout(24, 64, 2)
    assert common.bits_per_byte(model, rows, layout, LENGTHS) == pytest.approx(
        common.bits_per_byte(model, rows, layout)
    )


# ---- A loss or an optimizer of the user's


def gradients_under(loss, devices, batch):
    """The weights, and their gradients."""
    params = common.make_state(CHECKPOINT.config, devices).params
    step = jax.jit(functools.partial(common.loss_and_gradients, CHECKPOINT.config, devices, 1, loss=loss))
    return jax.device_get((params, step(params, batch)[1]))


@pytest.mark.parametrize("way", ["indexing", "plain", "twin"])
def test_a_table_gets_its_whole_gradient_for_any_ids_in_bfloat16(way):
    def loss(config, devices, params, batch):
        table, ids = params["tables"]["wte"], 3 * batch.inputs
        ops = devices if way == "twin" else common.Plain()
        return (table[ids] if way == "indexing" else ops.look_up(table, ids, jnp.bfloat16)).astype(
            jnp.float32
        ).sum(), {}

    devices = support.cpu_devices(dtype="bfloat16")
    batch = common.make_batch(devices, [[common.Example(np.full(2001, 7))]], (1, 2000))
    gradient = gradients_under(loss, devices, batch)[1]["tables"]["wte"]
    assert gradient[21].tolist() == [2000] * 32 and gradient.sum() == 2000 * 32


def test_the_train_step_gives_the_model_plain_arrays():
    def loss(config, devices, params, batch):
        return sum((weight**2).sum() for weight in jax.tree.leaves(params)), {}

    devices = support.cpu_devices()
    params, found = gradients_under(loss, devices, common.make_batch(devices, [], (1, 8)))
    jax.tree.map(lambda gradient, weight: np.testing.assert_allclose(gradient, 2 * weight), found, params)


def test_an_optimizer_that_drops_the_weight_decay_is_noticed(monkeypatch, capsys):
    monkeypatch.setattr(common, "muon", lambda rate, dtype: optax.with_extra_args_support(optax.adam(rate)))
    config = common.Config(1, 32, 2, 1, 8, 265, "L")
    common.compile_train_step(config, support.cpu_devices(), common.Rates(), common.Layout(1, 8, 1))
    assert "--weight-decay does nothing" in capsys.readouterr().err
