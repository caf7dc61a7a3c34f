"""Stand-ins for absent chips, which programs can be compiled for but not run on: `pretrain.py --dry-run --target`."""

import importlib.util
import os
import sys

import jax
from jax.experimental import topologies

from common import UserError

# How the chips of a slice lie, by the number in its name. For v5p that counts cores, two to a chip.
_FLAT = {"1": "1x1", "4": "2x2", "8": "2x4", "16": "4x4", "32": "4x8", "64": "8x8", "128": "8x16", "256": "16x16"}
_CUBIC = {"8": "2x2x1", "16": "2x2x2", "32": "2x2x4", "64": "2x4x4", "128": "4x4x4", "256": "4x4x8", "512": "4x8x8"}
# The compiler's name for each generation, a chip's GiB, and its slices.
_TPUS = {"v6e": ("v6e", 31.24, _FLAT), "v5e": ("v5litepod", 15.75, _FLAT), "v5p": ("v5p", 95, _CUBIC)}
# Name, compute capability, the GiB that CUDA can allocate, cores, a core's shared KiB and threads, and GB/s.
_CARDS = {
    "h100": ("NVIDIA H100 80GB HBM3", 9.0, 79.1, 132, 228, 2048, 3352),
    "a100": ("NVIDIA A100-SXM4-40GB", 8.0, 39.4, 108, 164, 2048, 1555),
    "rtx4090": ("NVIDIA GeForce RTX 4090", 8.9, 23.5, 128, 100, 1536, 1008),
    "t4": ("Tesla T4", 7.5, 14.5, 40, 64, 1024, 320),
    "rtx3060": ("NVIDIA GeForce RTX 3060", 8.6, 11.6, 28, 100, 1536, 360),
    "rtx4060": ("NVIDIA GeForce RTX 4060", 8.9, 7.6, 24, 100, 1536, 272),
}


def target_devices(target: str) -> tuple[list, int]:
    """The chips of a name such as v6e-8, and the bytes that each offers."""
    kind, _, count = target.lower().replace("v5litepod", "v5e").partition("-")
    if kind in _TPUS and count in _TPUS[kind][2]:
        stand_ins = _tpus
    elif kind in _CARDS and count in ("", "1", "2", "4", "8"):
        stand_ins = _gpus
    else:
        raise UserError(
            f"--target takes v6e-N, v5e-N (N = 1, 4, 8 ... 256), v5p-N (8 ... 512), {', '.join(_CARDS)}, "
            f"or 2, 4 or 8 cards as h100-8; not {target!r}"
        )
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # it cannot load a program for chips that are not here
    chips, gib = stand_ins(kind, count)
    return chips.devices, int(gib * 2**30)


def _tpus(kind: str, count: str) -> tuple:
    if not importlib.util.find_spec("libtpu"):
        raise UserError("--target needs the TPU compiler, which runs on any Linux machine: pip install 'jax[tpu]'")
    name, gib, slices = _TPUS[kind]
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",  # told nothing, libtpu would ask a cloud metadata server what machine this is
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_WORKER_ID="0",
        TPU_ACCELERATOR_TYPE=f"{name}-{count}",
    )
    shape = slices[count]
    per_host = {"1x1": (1, 1, 1), "2x4": (2, 4, 1)}.get(shape, (2, 2, 1))
    return topologies.get_topology_desc(f"{kind}:{shape}", "tpu", chips_per_host_bounds=per_host), gib


def _gpus(kind: str, count: str) -> tuple:
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise UserError("--target needs the GPU compiler, which runs on any Linux machine: pip install 'jax[cuda12]'")
    name, capability, gib, cores, shared_kib, threads, gb_per_s = _CARDS[kind]
    # JAX asks a live card for its versions before it compiles cuDNN's attention, and has no public way round that.
    cudnn = sys.modules.get("jax._src.cudnn.fused_attention_stablehlo")
    answers = {
        "check_cudnn_version": lambda: 91000,
        "check_compute_capability": lambda wanted: capability >= float(wanted),
        "is_cuda_compute_capability_equal": lambda wanted: capability == float(wanted),
    }
    if answers.keys() - dir(cudnn):
        raise UserError(f"JAX {jax.__version__} has moved what a GPU --target needs; use the JAX of requirements.txt")
    vars(cudnn).update(answers)
    major, minor = str(capability).split(".")
    shared = 1024 * shared_kib
    description = f"""
        platform_name: "CUDA" device_description_str: "{name}"
        dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 12 minor: 9 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }} device_memory_size: {int(gib * 2**30)}
            core_count: {cores} threads_per_core_limit: {threads} memory_bandwidth: {gb_per_s * 10**9}
            shared_memory_per_core: {shared} shared_memory_per_block_optin: {shared - 1024 * (capability >= 8)}
            shared_memory_per_block: 49152 threads_per_block_limit: 1024 threads_per_warp: 32 fpus_per_core: 128
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535 clock_rate_ghz: 1.98
            registers_per_core_limit: 65536 registers_per_block_limit: 65536 l2_cache_size: 52428800
        }}"""
    cards = topologies.get_topology_desc(platform="cuda", target_config=description, topology=f"1x1x{count or 1}")
    # JAX's share of a card, as chips.py sets it.
    share = os.getenv("XLA_CLIENT_MEM_FRACTION") or os.getenv("XLA_PYTHON_CLIENT_MEM_FRACTION") or 0.9
    return cards, float(share) * gib
