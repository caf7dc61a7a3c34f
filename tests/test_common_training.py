"""The train step on one device and on eight, with less memory or fewer bits, and the sizes that memory allows."""

import dataclasses
import functools
import math
import os
import re
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support

import common
from common import Example, Layout, Schedule

CHECKPOINT = support.random_checkpoint(depth=3, context=100)  # eight does not divide three
CONFIG = CHECKPOINT.config
SHAPE = (16, 100)
compile_once = functools.cache(common.compile_train_step)
_loss_and_gradients = jax.jit(common.loss_and_gradients, static_argnums=(0, 1, 2))


def uneven_rows(seed=0):
    """Rows with 1 and 100 targets, and with none: the first two leave a whole device idle."""
    tokens = np.random.default_rng(seed).integers(0, 265, (16, 101))
    targets = [0, 0, 1, 100, 100, 1, 0, 100, 1, 1, 100, 100, 37, 0, 5, 64]
    return [[Example(row, np.arange(101) > 100 - count)] for row, count in zip(tokens, targets, strict=True)]


def by_name(tree):
    return {name: np.array(array) for name, array in common.named(tree).items()}


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name in expected:
        assert np.linalg.norm(found[name] - expected[name]) <= tolerance * np.linalg.norm(expected[name]), name


def gradients_of(rows, count, microbatch):
    devices = support.cpu_devices(count)
    params = common.make_state(CONFIG, devices, CHECKPOINT).params
    loss, gradients = _loss_and_gradients(CONFIG, devices, microbatch, params, common.make_batch(devices, rows, SHAPE))
    return float(loss["loss"]), by_name(gradients)


def compiled_step(count, dtype="float32"):
    """One device takes the batch whole; eight take two microbatches each."""
    return compile_once(
        CONFIG, support.cpu_devices(count, dtype), common.Rates(), Layout(*SHAPE, 16 if count == 1 else 1)
    )


def train(count, steps, checkpoint=CHECKPOINT, dtype="float32"):
    """The state and the losses after `steps`, each of which is some rows and a schedule."""
    devices, losses = support.cpu_devices(count, dtype), []
    state = common.make_state(CONFIG, devices, checkpoint)
    for rows, schedule in steps:
        state, loss = compiled_step(count, dtype)(state, common.make_batch(devices, rows, SHAPE), schedule)
        losses.append(float(loss))
    return state, losses


# ---- Gradients


@pytest.fixture(scope="module")
def plain_gradients():
    """The mean over all targets, differentiated in one piece: no mesh, microbatches or chunks."""
    model = support.make_model(CHECKPOINT)
    tokens = np.array([row[0].tokens for row in uneven_rows()])
    rows, positions = np.nonzero([row[0].trained for row in uneven_rows()])

    def loss(params):
        hidden, _ = common.forward(CONFIG, common.Plain(), params, tokens[:, :-1])
        log_probabilities = jax.nn.log_softmax(common.logits(CONFIG, params["lm_head"], hidden))
        return -log_probabilities[rows, positions - 1, tokens[rows, positions]].mean()

    value, gradients = jax.jit(jax.value_and_grad(loss))(jax.device_get(model.params))
    return float(value), by_name(gradients)


@pytest.mark.parametrize(("count", "microbatches"), [(1, 1), (1, 2), (4, 2), (8, 1), (8, 2)])
def test_devices_and_accumulation_change_neither_loss_nor_gradients(plain_gradients, count, microbatches):
    loss, gradients = gradients_of(uneven_rows(), count, microbatch=16 // count // microbatches)
    assert loss == pytest.approx(plain_gradients[0], abs=1e-5)
    assert_close(gradients, plain_gradients[1], 1e-4)


def test_microbatches_without_targets_add_nothing():
    row = uneven_rows()[3]
    loss, gradients = gradients_of([row], 8, microbatch=1)  # the other fifteen are padding
    full_loss, full_gradients = gradients_of([row] * 16, 8, microbatch=1)
    assert loss == pytest.approx(full_loss, abs=1e-5)
    assert_close(gradients, full_gradients, 1e-5)


def test_a_step_without_targets_is_finite_and_moves_no_weight():
    empty = [[Example(row[0].tokens, trained=False)] for row in uneven_rows()]
    loss, gradients = gradients_of(empty, 8, microbatch=1)
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients.values())

    schedule = Schedule(1.0, weight_decay=0.2)
    before, _ = train(8, [(uneven_rows(), schedule)])
    after, _ = train(8, [(uneven_rows(), schedule), (empty, schedule)])
    assert_close(by_name(after.params), by_name(before.params), 0)
    assert all(np.isfinite(moment).all() for moment in by_name(after.moments).values())


# ---- The compiled step


def changes(state):
    return {name: weight - CHECKPOINT.weights[name] for name, weight in by_name(state.params).items()}


def test_muon_makes_the_same_update_when_its_matrices_are_dealt_out():
    one, eight = (train(count, [(uneven_rows(), Schedule(0.1))])[0] for count in (1, 8))
    assert_close(by_name(eight.moments), by_name(one.moments), 1e-4)
    matrices = [{name: change for name, change in changes(state).items() if "layers" in name} for state in (eight, one)]
    assert_close(*matrices, 1e-4)


def test_one_and_eight_devices_take_the_same_steps():
    steps = [(uneven_rows(seed), Schedule(0.1, 0.9, 0.2)) for seed in range(4)]
    (one, one_losses), (eight, eight_losses) = train(1, steps), train(8, steps)
    np.testing.assert_allclose(eight_losses, one_losses, atol=1e-5)
    assert all(change.any() for change in changes(one).values())
    # The tolerance of nanochat's recorded steps. Adam makes a full step of a gradient that is little but rounding.
    assert_close(changes(eight), changes(one), 1e-2)


def test_a_multiplier_of_zero_changes_nothing_in_the_same_program():
    first, second = (uneven_rows(), Schedule(1.0, 0.9, 0.2)), (uneven_rows(1), Schedule(0.0, 0.95, 0.1))
    once, twice = (by_name(train(1, steps)[0].params) for steps in ([first], [first, second]))
    assert all((once[name] != weight).any() for name, weight in CHECKPOINT.weights.items())
    assert_close(twice, once, 0)


def test_the_state_is_float32_sharded_and_donated():
    devices = support.cpu_devices(8, "bfloat16")
    old = common.make_state(CONFIG, devices, None)
    new, _ = compiled_step(8, "bfloat16")(old, common.make_batch(devices, uneven_rows(), SHAPE), Schedule(1.0))
    assert all(array.is_deleted() for array in jax.tree.leaves(old))
    for part in new:
        arrays = [array for array in jax.tree.leaves(part) if array.ndim]  # all but Adam's counts
        assert {array.dtype for array in arrays} == {jnp.dtype("float32")}
        on_one_device = sum(array.addressable_shards[0].data.size for array in arrays)
        assert on_one_device < 1.1 * sum(array.size for array in arrays) / 8


def test_no_device_talks_to_another_inside_the_accumulation_loop():
    program = compiled_step(8).func.as_text()
    computations = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))
    collective = re.compile(r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?\(")

    def with_callees(name):
        callees = set(re.findall(r"%[\w.-]+", computations[name])) & computations.keys()
        return computations[name] + "".join(map(with_callees, callees))

    loops = "".join(map(with_callees, re.findall(r" while\(.*body=(%[\w.-]+)", program)))
    assert " dot(" in loops and "tanh(" in loops  # the model and its loss do run in there
    assert collective.search(program)
    assert not collective.search(loops)


def test_bfloat16_training_tracks_float32():
    text = np.frombuffer(" ".join(support.generated_text(300)).encode(), np.uint8)
    batches = text[: 25 * 16 * 101].reshape(25, 16, 101)
    steps = [([[Example(row)] for row in rows], Schedule((at + 1) / 40)) for at, rows in enumerate(batches)]
    (_, wide), (_, narrow) = train(1, steps, None), train(8, steps, None, "bfloat16")
    assert wide[0] == pytest.approx(math.log(265), abs=0.01)
    assert wide[-1] < 0.7 * wide[0]
    assert narrow != wide
    np.testing.assert_allclose(narrow, wide, rtol=0.01)


def test_a_batch_that_does_not_divide_is_refused():
    for rows, microbatch in ((12, None), (16, 3)):
        with pytest.raises(common.UserError, match=f"--total-batch-size gives {rows} rows.* 8 device"):
            common.make_layout(support.cpu_devices(8), rows, 100, microbatch, "--total-batch-size")


def test_a_batch_that_does_not_divide_names_the_devices_and_a_batch_that_do():
    with pytest.raises(common.UserError, match="count of devices that divides 8. A new run can take .* 768 tokens"):
        common.make_layout(support.cpu_devices(6), 8, 64, None, "--total-batch-size")


# ---- Trading memory for time, and eight-bit matmuls

WIDER = support.random_checkpoint(depth=3, width=64, heads=2, kv_heads=2, context=64)
TOKENS = np.random.default_rng(0).integers(0, 265, (4, 65))


def gradients_with(**changes):
    """By name, and the compiled program."""
    devices = dataclasses.replace(support.cpu_devices(), **changes)
    params = common.make_state(WIDER.config, devices, WIDER).params
    batch = common.make_batch(devices, [[common.Example(row)] for row in TOKENS], (4, 64))
    lowered = jax.jit(common.loss_and_gradients, static_argnums=(0, 1, 2)).lower(
        WIDER.config, devices, 4, params, batch
    )
    return common.named(jax.device_get(lowered.compile()(params, batch)[1])), lowered.as_text()


def errors(found, expected):
    return {name: np.linalg.norm(found[name] - expected[name]) / np.linalg.norm(expected[name]) for name in expected}


@pytest.fixture(scope="module")
def plain():
    return gradients_with()


def test_remat_computes_the_layers_again_and_gives_the_same_gradients(plain):
    found, program = gradients_with(remat=True)
    assert max(errors(found, plain[0]).values()) < 1e-4
    assert program.count("dot_general") > plain[1].count("dot_general") + 3 * 5


@pytest.mark.parametrize("remat", [False, True])
def test_fp8_gradients_are_close_and_every_product_of_a_layers_matrix_is_eight_bit(plain, remat):
    found, program = gradients_with(matmul="fp8", remat=remat)
    matrices = [error for name, error in errors(found, plain[0]).items() if found[name].size > 1000]
    assert min(matrices) > 0.01 and max(matrices) < 0.25
    matmuls = [line for line in program.splitlines() if "dot_general" in line and line.count("xf8E") == 2]
    assert len(matmuls) == 3 * (3 * 6 + 5 * remat)


# ---- Sizes that follow from a device's memory


def accelerator(platform, gib, count=1, **fields):
    chip = types.SimpleNamespace(platform=platform, device_kind="made up")
    mesh = mock.Mock(size=count, devices=np.array([chip] * count))
    return common.Devices(mesh, "bfloat16", "cudnn", memory=int(gib * 2**30), **fields)


def config_of(depth):
    return common.Config(depth, 64 * depth, depth // 2, depth // 2, 2048, 32768, "SSSL")


def microbatch_for(devices, depth, given=None):
    return common.make_layout(devices, 512, 2048, given, "the batch", config_of(depth)).microbatch


def test_the_microbatch_follows_the_memory_and_the_model():
    assert microbatch_for(accelerator("gpu", 71, count=8), 24) == 16
    assert microbatch_for(accelerator("gpu", 71, count=8), 24, given=2) == 2
    assert microbatch_for(accelerator("gpu", 71, count=8), 12) == 32
    assert microbatch_for(accelerator("gpu", 6.8), 12) == microbatch_for(accelerator("gpu", 1), 12) == 1
    assert microbatch_for(accelerator("gpu", 21, remat=True), 20) > microbatch_for(accelerator("gpu", 21), 20)


def test_generation_sizes_its_cache_from_the_memory_that_is_free():
    for gib in (4, 8, 70):
        config, devices = config_of(24), accelerator("gpu", gib)
        size = common.prompts_that_fit(config, devices, common.cache_room(config, devices), 512)
        cache = size * 512 * 24 * 2 * 1536 * 2 / 2**30
        assert 2.6 + 2 * cache < gib  # the weights, and two caches while one is widened
        assert size == 64 or 2.6 + 6 * cache > gib


def test_a_users_own_xla_flags_win(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    options = accelerator("gpu", 8).compiler_options
    assert options and "xla_gpu_enable_triton_gemm" not in options
    assert not accelerator("gpu", 8, tuned=False).compiler_options and not support.cpu_devices().compiler_options


def test_jax_takes_more_of_a_gpu_unless_the_user_says_how_much():
    with mock.patch.dict(os.environ, JAX_COMPILATION_CACHE_DIR=""):
        os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
        common.start_jax()
        assert os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.9"
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = ".5"
        common.start_jax()
        assert os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] == ".5"


def test_running_out_of_memory_names_remat(capsys):
    def main():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room")

    with pytest.raises(SystemExit):
        common.run_script(main)
    assert "--remat" in capsys.readouterr().err
