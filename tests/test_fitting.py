"""Trading memory for time, eight-bit matmuls, and sizes that follow from a device's memory."""

import dataclasses
import types
from unittest import mock

import check
import jax
import numpy as np
import pytest
import support

import common
import pretrain

CHECKPOINT = support.random_checkpoint(depth=3, width=64, heads=2, kv_heads=2, context=64)
TOKENS = np.random.default_rng(0).integers(0, 265, (4, 65))


def gradients(**changes):
    """By name, and the compiled program."""
    devices = dataclasses.replace(support.cpu_devices(), **changes)
    params = common.make_state(CHECKPOINT.config, devices, CHECKPOINT).params
    batch = common.make_batch(devices, [[common.Example(row)] for row in TOKENS], (4, 64))
    lowered = jax.jit(common.loss_and_gradients, static_argnums=(0, 1, 2)).lower(
        CHECKPOINT.config, devices, 4, params, batch
    )
    return common._named(jax.device_get(lowered.compile()(params, batch)[1])), lowered.as_text()


def errors(found, expected):
    return {name: np.linalg.norm(found[name] - expected[name]) / np.linalg.norm(expected[name]) for name in expected}


@pytest.fixture(scope="module")
def plain():
    return gradients()


def test_remat_computes_the_layers_again_and_gives_the_same_gradients(plain):
    found, program = gradients(remat=True)
    assert max(errors(found, plain[0]).values()) < 1e-4
    assert program.count("dot_general") > plain[1].count("dot_general") + 3 * 5


@pytest.mark.parametrize("remat", [False, True])
def test_fp8_gradients_are_close_and_every_product_of_a_layers_matrix_is_eight_bit(plain, remat):
    found, program = gradients(matmul="fp8", remat=remat)
    matrices = [error for name, error in errors(found, plain[0]).items() if found[name].size > 1000]
    assert min(matrices) > 0.01 and max(matrices) < 0.25
    matmuls = [line for line in program.splitlines() if "dot_general" in line and line.count("xf8E") == 2]
    assert len(matmuls) == 3 * (3 * 6 + 5 * remat)


@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e15])
def test_an_fp8_matmul_and_its_gradients_scale_with_their_factors(size):
    rng = np.random.default_rng(0)
    x, weight, change = (rng.standard_normal(shape, np.float32) for shape in [(2, 40, 48), (56, 48), (2, 40, 56)])
    found, backward = jax.vjp(lambda x, w: common._fp8_matmul("...i,oi->...o", x, w), size * x, weight)
    d_x, d_weight = backward(change)
    pairs = (
        (found, size, x @ weight.T),
        (d_x, 1, change @ weight),
        (d_weight, size, np.einsum("bto,bti->oi", change, x)),
    )
    for array, scale, expected in pairs:
        # Rounding to two bits of mantissa errs by about 5% of a value, and to three by half of that.
        assert np.linalg.norm(np.float64(array) - scale * np.float64(expected)) <= 0.08 * scale * np.linalg.norm(
            expected
        )


def accelerator(platform, gib, count=1, **fields):
    chip = types.SimpleNamespace(platform=platform, device_kind="made up")
    mesh = mock.Mock(size=count, devices=np.array([chip] * count))
    return common.Devices(mesh, "bfloat16", "cudnn", memory=int(gib * 2**30), **fields)


def config_of(depth):
    return pretrain._make_config(depth, 64, 128, None, 2048, 32768, "SSSL")


def microbatch(devices, depth, given=None):
    return common.make_layout(devices, 512, 2048, given, "the batch", config_of(depth)).microbatch


def test_the_microbatch_follows_the_memory_and_the_model():
    assert microbatch(accelerator("gpu", 71, count=8), 24) == 16
    assert microbatch(accelerator("gpu", 71, count=8), 24, given=2) == 2
    assert microbatch(accelerator("gpu", 71, count=8), 12) == 32
    assert microbatch(accelerator("gpu", 6.8), 12) == microbatch(accelerator("gpu", 1), 12) == 1
    assert microbatch(accelerator("gpu", 21, remat=True), 20) > microbatch(accelerator("gpu", 21), 20)


def test_the_sweep_advises_only_what_the_whole_model_has_room_for(monkeypatch, capsys):
    monkeypatch.setattr(check, "time_step", lambda config, devices, layout, trace: layout.microbatch)
    check.sweep(config_of(24), accelerator("gpu", 71, count=8), float("inf"), None)
    assert 'PRETRAIN_FLAGS="--device-batch-size 16 --dtype bfloat16"' in capsys.readouterr().out


def test_generation_sizes_its_cache_from_the_memory_that_is_free(monkeypatch):
    sizes = []

    def stream(model, prompts, *_, **__):
        sizes.append(len(prompts))
        yield [None] * len(prompts)

    monkeypatch.setattr(common, "stream", stream)
    for gib in (4, 8, 70):
        sizes.clear()
        common.generate(
            common.Model(config_of(24), None, accelerator("gpu", gib), {}), [[1] * 256] * 64, common.Sampling()
        )
        cache = max(sizes) * 512 * 24 * 2 * 1536 * 2 / 2**30
        assert sum(sizes) == 64 and 2.6 + 2 * cache < gib  # the weights, and two caches while one is widened
        assert max(sizes) == 64 or 2.6 + 6 * cache > gib


def test_a_users_own_xla_flags_win(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    options = accelerator("gpu", 8).compiler_options
    assert options and "xla_gpu_enable_triton_gemm" not in options
    assert not accelerator("gpu", 8, tuned=False).compiler_options and not support.cpu_devices().compiler_options


def test_jax_takes_more_of_a_gpu_unless_the_user_says_how_much(monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "")
    common.start_jax()
    assert common.os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.9"
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".5")
    common.start_jax()
    assert common.gpu_share() == 0.5


def test_running_out_of_memory_names_remat(capsys):
    def main():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room")

    with pytest.raises(SystemExit):
        common.run_script(main)
    assert "--remat" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["h100-3", "v6e", "v5p-1", "gtx"])
def test_an_unknown_target_is_refused_with_the_known_ones(target):
    with pytest.raises(common.UserError, match="rtx4090"):
        common.load_tool("stand_ins", "a test").target_devices(target)
