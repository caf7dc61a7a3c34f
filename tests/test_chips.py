"""tools/chips.py: peak speeds, eight-bit and one-hot matmuls, and the flags for several hosts."""

import dataclasses

import check
import chips
import jax
import numpy as np
import pytest
import support

import common

PEAKS = {"NVIDIA GB200": 2500, "NVIDIA B200": 2250, "NVIDIA A100-SXM4-40GB": 312, "NVIDIA RTX A1000": 0}
PEAKS |= {"TPU v5e": 197, "TPU v5 lite": 197, "TPU v5": 459, "TPU v5p": 459, "TPU v6e": 918, "TPU v4 lite": 0}


@pytest.mark.parametrize("kind", PEAKS)
def test_a_chip_gets_its_own_peak_or_none(kind):
    assert chips.peak_flops(kind) == PEAKS[kind] * 1e12


@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e15])
def test_an_fp8_matmul_and_its_gradients_scale_with_their_factors(size):
    rng = np.random.default_rng(0)
    x, weight, change = (rng.standard_normal(shape, np.float32) for shape in [(2, 40, 48), (56, 48), (2, 40, 56)])
    found, backward = jax.vjp(lambda x, w: chips.fp8_matmul("...i,oi->...o", x, w), size * x, weight)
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


@pytest.mark.parametrize(
    "flags", [("127.0.0.1:9", None, 0), ("127.0.0.1:9", 2, None), ("127.0.0.1:9", 2, 2), (None, 2, 0)]
)
def test_hosts_that_are_half_described_are_refused(flags, monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("it tried to join"))
    with pytest.raises(chips.UserError, match="--coordinator HOST:PORT, --num-hosts N and a --host-id below N"):
        chips.join_hosts(*flags)


@pytest.mark.parametrize(("dtype", "remat"), [("float32", False), ("bfloat16", True)])
def test_the_one_hot_matmul_gives_the_scatters_gradients(dtype, remat):
    """Half of the tokens are one, whose gradient would stall if it were summed in bfloat16."""
    config, plain = common.Config(1, 32, 2, 2, 256, 320, "L"), support.cpu_devices(2, dtype)
    program = jax.jit(common.loss_and_gradients, static_argnums=(0, 1, 2))
    inputs = check.random_params(config), check.random_batch(config, plain, 4)
    with jax.set_mesh(plain.mesh):
        found, expected = (
            program(config, dataclasses.replace(plain, one_hot=one_hot, remat=remat), 4, *inputs)[1]["tables"]
            for one_hot in (True, False)
        )
    assert found.keys() == {"wte", "value_0"}
    for name, table in expected.items():
        np.testing.assert_allclose(found[name], table, rtol=0, atol=1e-5 * np.abs(table).max())
