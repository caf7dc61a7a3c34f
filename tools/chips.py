"""What only some machines need: their peak speeds, eight-bit matmuls, and joining several hosts."""

import re
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# Dense bfloat16 TFLOP/s from the makers' data sheets. The first pattern found in the device's kind counts.
_PEAK_TFLOPS = {"TPU v6": 918, "TPU v5( lite|e)": 197, "TPU v5p?$": 459, "TPU v4$": 275}
_PEAK_TFLOPS |= {"H[12]00 NVL": 835, "H100 PCIe": 756, "H[12]00": 989}
_PEAK_TFLOPS |= {"GB200": 2500, "B200": 2250, r"A100\b": 312, "L40S": 362, "NVIDIA L4$": 121}
# GeForce cards sum in float32 at half the rate that they advertise. A laptop's card of the same number is another chip.
_PEAK_TFLOPS |= {"RTX 5090$": 209, "RTX 5080$": 112, "RTX 4090$": 165, "RTX 4080$": 97, "RTX 4070$": 58}
_PEAK_TFLOPS |= {"RTX 4060$": 30, "RTX 3090$": 71, "RTX 3080$": 59, "RTX 3070$": 40, "RTX 3060$": 25}


def peak_flops(kind: str) -> float:
    """Of one device, or 0 for a kind that is not in the table."""
    return next((peak * 1e12 for pattern, peak in _PEAK_TFLOPS.items() if re.search(pattern, kind)), 0)


def _scaled_einsum(axes: str, a: Array, b: Array, a_format: Any = jnp.float8_e4m3fn, precision: Any = None) -> Array:
    """Each factor is scaled as a whole, so that its largest value is the largest of its eight-bit format."""
    factors, scale = [], jnp.ones(())
    for x, dtype in ((a, a_format), (b, jnp.float8_e4m3fn)):
        unit = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-30) / float(jnp.finfo(dtype).max)
        factors.append((x / unit).astype(dtype))
        scale *= unit
    return (scale * jnp.einsum(axes, *factors, precision=precision, preferred_element_type=a.dtype)).astype(a.dtype)


def _gradients(axes: str, factors: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """They take the format with more range. At the default precision, cuBLAS would round their long sums as it goes."""
    einsum = partial(_scaled_einsum, a_format=jnp.float8_e5m2, precision="highest")
    x, w, y = re.split(",|->", axes)
    return einsum(f"{y},{w}->{x}", gradient, factors[1]), einsum(f"{y},{x}->{w}", gradient, factors[0])


fp8_matmul: Any = jax.custom_vjp(lambda axes, x, weight: _scaled_einsum(axes, x, weight), nondiff_argnums=(0,))
fp8_matmul.defvjp(lambda axes, *factors: (_scaled_einsum(axes, *factors), factors), _gradients)


def join_hosts(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Given nothing, or "auto", JAX finds the others by itself."""
    if jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM, which a run needs
    if coordinator == "auto" or (coordinator, count, index) == (None, None, None):
        jax.distributed.initialize()
    elif coordinator and count and index in range(count):
        jax.distributed.initialize(coordinator, count, index, cluster_detection_method="deactivate")
    else:
        raise ValueError("several hosts need --coordinator HOST:PORT, --num-hosts N and a --host-id below N")
    if jax.default_backend() == "cpu":
        # Only the first CPU host would find its programs there, and in JAX 0.12.1 the hosts then hang.
        jax.config.update("jax_enable_compilation_cache", False)
