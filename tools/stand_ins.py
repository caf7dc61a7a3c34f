"""Stand-ins for absent chips, which programs can be compiled for but not run on. `pretrain.py --target` loads this."""

import importlib.util
import math
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

import common
from common import UserError

# For each generation: the compiler's name, the cores that a chip counts as in names such as v5p-16, and its GiB.
_TPUS = {"v6e": ("v6e", 1, 31.24), "v5e": ("v5litepod", 1, 15.75), "v5p": ("v5p", 2, 95.0)}


class _Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    gib: float  # that CUDA can allocate
    cores: int
    shared_kib: int  # on each core
    threads: int  # on each core
    gb_per_s: int


_CARDS = {
    "h100": _Card("NVIDIA H100 80GB HBM3", (9, 0), 79.1, 132, 228, 2048, 3352),
    "a100": _Card("NVIDIA A100-SXM4-40GB", (8, 0), 39.4, 108, 164, 2048, 1555),
    "rtx4090": _Card("NVIDIA GeForce RTX 4090", (8, 9), 23.5, 128, 100, 1536, 1008),
    "t4": _Card("Tesla T4", (7, 5), 14.5, 40, 64, 1024, 320),
    "rtx3060": _Card("NVIDIA GeForce RTX 3060", (8, 6), 11.6, 28, 100, 1536, 360),
    "rtx4060": _Card("NVIDIA GeForce RTX 4060", (8, 9), 7.6, 24, 100, 1536, 272),
}
_TARGETS = f"v6e-N, v5e-N (N = 1, 4, 8 ... 256), v5p-N (8 ... 512), {', '.join(_CARDS)}, or 2, 4 or 8 cards as h100-8"


def target_devices(target: str) -> tuple[Sequence[Any], int]:
    """The chips of a name such as v6e-8, and the bytes that each offers."""
    kind, _, count = target.lower().replace("v5litepod", "v5e").partition("-")
    sizes = {name: [str(cores * 2**power) for power in range(2, 9)] for name, (_, cores, _) in _TPUS.items()}
    is_tpu = count in sizes.get(kind, ()) or (kind in ("v6e", "v5e") and count == "1")
    if not is_tpu and not (kind in _CARDS and count in ("", "1", "2", "4", "8")):
        raise UserError(f"--target takes {_TARGETS}; not {target!r}")
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # it cannot load a program for chips that are not here
    return _tpu_stand_ins(kind, int(count)) if is_tpu else _gpu_stand_ins(_CARDS[kind], int(count or 1))


def _tpu_stand_ins(generation: str, cores: int) -> tuple[Sequence[Any], int]:
    if not importlib.util.find_spec("libtpu"):
        raise UserError("--target needs the TPU compiler, which runs on any Linux machine: pip install 'jax[tpu]'")
    name, cores_per_chip, gib = _TPUS[generation]
    sides = [2, 2, 1] if generation == "v5p" else [1, 1] if cores == 1 else [2, 2]
    while math.prod(sides) < cores // cores_per_chip:
        sides[max(at for at, side in enumerate(sides) if side == min(sides))] *= 2
    # Told nothing, libtpu would ask a cloud metadata server what machine this is.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")
    os.environ["TPU_ACCELERATOR_TYPE"] = f"{name}-{cores}"
    per_host = (*sides, 1) if sides in ([1, 1], [2, 4]) else (2, 2, 1)
    shape = f"{generation}:{'x'.join(map(str, sides))}"
    chips = topologies.get_topology_desc(platform="tpu", topology_name=shape, chips_per_host_bounds=per_host).devices
    return chips, int(gib * 2**30)


def _gpu_stand_ins(card: _Card, count: int) -> tuple[Sequence[Any], int]:
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise UserError("--target needs the GPU compiler, which runs on any Linux machine: pip install 'jax[cuda12]'")
    # JAX asks a live card for its versions before it compiles cuDNN's attention, and has no public way round that.
    cudnn = sys.modules.get("jax._src.cudnn.fused_attention_stablehlo")
    answers = {
        "check_cudnn_version": lambda: 91000,
        "check_compute_capability": lambda wanted: card.capability >= tuple(map(int, wanted.split("."))),
        "is_cuda_compute_capability_equal": lambda wanted: card.capability == tuple(map(int, wanted.split("."))),
    }
    if not all(hasattr(cudnn, name) for name in answers):
        raise UserError(f"JAX {jax.__version__} has moved what a GPU --target needs; use the JAX of requirements.txt")
    vars(cudnn).update(answers)
    (major, minor), shared = card.capability, 1024 * card.shared_kib
    description = f"""
        platform_name: "CUDA" device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 12 minor: 9 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }} device_memory_size: {int(card.gib * 2**30)}
            core_count: {card.cores} threads_per_core_limit: {card.threads} memory_bandwidth: {card.gb_per_s * 10**9}
            shared_memory_per_core: {shared} shared_memory_per_block_optin: {shared - 1024 * (major > 7)}
            shared_memory_per_block: 49152 threads_per_block_limit: 1024 threads_per_warp: 32 fpus_per_core: 128
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535 clock_rate_ghz: 1.98
            registers_per_core_limit: 65536 registers_per_block_limit: 65536 l2_cache_size: 52428800
        }}"""
    cards = topologies.get_topology_desc(platform="cuda", target_config=description, topology=f"1x1x{count}").devices
    return cards, int(common.gpu_share() * card.gib * 2**30)
