"""Fit a stage to its machine: the compilation cache, several hosts and cores, memory and disk, and ways to be fast.

common.py uses this file if it is there. A stage trains the same model without it, on one host.
"""

import ctypes
import gc
import math
import multiprocessing
import os
import re
import shutil
import signal
import threading
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, combinations, islice
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather

import common
from common import Config, Devices, UserError

# ---- Starting


def add_host_flags(parser: common.Parser) -> None:
    flag, env = partial(parser.flag, recipe=False), os.environ.get
    flag("--coordinator", str, env("JAXCHAT_COORDINATOR"), "for several hosts: the first one's HOST:PORT")
    flag("--num-hosts", common.at_least(1), env("JAXCHAT_NUM_HOSTS"), "how many hosts there are")
    flag("--host-id", common.at_least(0), env("JAXCHAT_HOST_ID"), "which of them this is, from 0")


def set_up(args: Namespace | None) -> None:
    """Turn on the compilation cache and join the other hosts, if any."""
    env = os.environ
    keep_freed_memory()
    gc.freeze()  # what was imported is no garbage, and looking through it slows tracing and exiting
    if "XLA_CLIENT_MEM_FRACTION" not in env:  # a GPU's share is 0.75 by default, but CUDA and NCCL need under a tenth
        env.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    folder = Path(env.get("XDG_CACHE_HOME") or "~/.cache", "jaxchat/compiled").expanduser()
    with suppress(OSError):  # with a read-only home, compile every time
        if "JAX_COMPILATION_CACHE_DIR" not in env:
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
        for entry in Path(env.get("JAX_COMPILATION_CACHE_DIR", folder)).glob("jit_*-cache"):
            if not entry.stat().st_size:  # a full disk left it, and JAX would never write it again
                entry.unlink()
    seconds = float(env.get("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", 0.1))  # JAX's 1 leaves out a small model's
    jax.config.update("jax_persistent_cache_min_compile_time_secs", seconds)
    in_cluster = "," in env.get("TPU_WORKER_HOSTNAMES", "") or int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    if args and (in_cluster or args.coordinator or args.num_hosts or args.host_id is not None):
        join_hosts(args.coordinator, args.num_hosts, args.host_id)


def keep_freed_memory(large_too: bool = True) -> None:
    """On a CPU, each step frees its scratch space. glibc would hand that back, and then fault in every page again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-4, 0 if large_too else 65536)  # M_MMAP_MAX: with 0, large blocks come from the heap
        mallopt(-8, 1)  # M_ARENA_MAX: and so in every thread
        mallopt(-1, 2**30)  # M_TRIM_THRESHOLD: of which this much may lie unused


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
        raise UserError("several hosts need --coordinator HOST:PORT, --num-hosts N and a --host-id below N")
    if jax.default_backend() == "cpu":
        # Only the first CPU host would find its programs there, and in JAX 0.12.1 the hosts then hang.
        jax.config.update("jax_enable_compilation_cache", False)


def examine(devices: Devices, head_dim: int) -> Devices:
    """The same devices, in the order of their links, with their memory, and with cuDNN only if it works."""
    chips, mesh = devices.mesh.devices.tolist(), devices.mesh
    if devices.platform == "tpu":  # make_mesh refuses the GPUs of several nodes
        devices = replace(devices, mesh=jax.make_mesh([mesh.size], mesh.axis_names, mesh.axis_types, devices=chips))
    local = next((chip for chip in chips if chip.process_index == jax.process_index()), chips[0])
    if devices.attention == "cudnn" and not _has_cudnn(head_dim, local):
        devices = replace(devices, attention="blocked")
    if local in jax.local_devices() and (stats := local.memory_stats()):
        # Hosts must agree, as batches are sized by this. Whole MiB fit in the 32 bits that they exchange.
        devices = replace(devices, memory=2**20 * int(process_allgather(np.int32(stats["bytes_limit"] >> 20)).min()))
    return devices


def _has_cudnn(head_dim: int, gpu: Any) -> bool:
    """Compile the kernel, since support depends on the card, the cuDNN version and the head size."""
    x = jax.ShapeDtypeStruct((1, 2, 128, head_dim), jnp.bfloat16, sharding=jax.sharding.SingleDeviceSharding(gpu))
    try:
        jax.jit(jax.grad(lambda x: common.library_attention(x, x, x, 64, "cudnn").sum())).lower(x).compile()
    except (RuntimeError, ValueError) as error:
        common.log(f"cuDNN attention is not available, so attention will be slower: {str(error)[:200]}")
        return False
    return True


# ---- What fits


def state_bytes(config: Config) -> int:
    """Of the weights and the optimizer state, on all devices. Muon keeps one number for a weight, and AdamW two."""
    by_muon = common.count_params(config, "matrix") if config.optimizer == "muon" else 0
    return 4 * (3 * common.count_params(config) - by_muon)


def step_fits(config: Config, devices: Devices, rows: int, length: int) -> bool:
    """Whether a microbatch of `rows` fits in a device's memory, by a rule fitted to what the compilers report."""
    size = jnp.dtype(devices.dtype).itemsize
    # The state is split over the devices. The working copy and the gradients are whole on each.
    fixed = state_bytes(config) // devices.count + (size + 4) * common.count_params(config)
    head = (2 * size + 4) * config.vocab_size * min(rows * length, common.CHUNK_POSITIONS)
    layer = size * config.width * (12 + (4 if config.gated_mlp else 2) * config.mlp_ratio)  # for one token
    if not common.is_banded(config):  # plain and blocked attention store their scores
        layer += 8 * config.heads * length
    elif devices.attention == "blocked":
        layer += 8 * config.heads * np.minimum(np.add(config.windows, length / 8), 0.6 * length).mean()
    token = 3 * layer + 3 * size * config.width * config.depth if devices.remat else layer * config.depth
    return fixed + head + token * rows * length < 0.93 * (devices.memory or math.inf)


def rows_that_fit(config: Config, devices: Devices, length: int) -> int:
    """The microbatch to train in. A TPU wants a layer's activations in its vector memory, and a GPU large matmuls."""
    tokens = 4096 * max(1, 1536 // config.width) if devices.platform == "tpu" else 65536
    return next((rows for rows in range(tokens // length, 1, -1) if step_fits(config, devices, rows, length)), 1)


def cache_room(config: Config, devices: Devices) -> int:
    """A third of what the weights leave, as growing a cache holds two for a moment.

    It is not the memory that happens to be free, since every host and every resumed run must make the same batches.
    """
    return (devices.memory - jnp.dtype(devices.dtype).itemsize * common.count_params(config)) // 3


def checkpoint_space(args: Namespace, stage: str, config: Config, steps: int) -> int:
    """The most bytes at one time: the checkpoint being written, the one before, any best one, and the snapshots."""
    whole = state_bytes(config)
    last = whole if stage == "pretrain" else 4 * common.count_params(config)  # a chat stage's has only the weights
    spare = 1 + (args.eval_every > 0 and stage != "rl")
    snapshots = (steps - 1) // (args.snapshot_every or steps)
    return snapshots * whole + min(spare, steps - 1) * whole + (whole if steps - 1 > spare else last)


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def check_disk(what: str, needs: list[tuple[Path, int]], more: str = "") -> None:
    """Refuse unless each disk has room for all the bytes that will go to its paths, which need not exist yet."""
    totals: Counter[int] = Counter()
    folders = {}
    for path, size in needs:
        folder = next(filter(Path.exists, [path, *path.absolute().parents]))
        folders[disk := folder.stat().st_dev] = folder
        totals[disk] += size
    for disk, needed in totals.items():
        if (free := shutil.disk_usage(folders[disk]).free) < needed:
            raise UserError(
                f"{what} needs {needed / 1e9:.2f} GB more on the disk of {folders[disk]}; only {free / 1e9:.2f} GB are "
                f"free. Make room, or use another disk{more}"
            )


def prepare(args: Namespace, stage: str, model: tuple, devices: Devices, layout: common.Layout, steps: int) -> Devices:
    """Before a stage trains. Returns the devices to evaluate on, which lack the memory that its state takes."""
    config, tokenizer, _ = model
    needed = checkpoint_space(args, stage, config, steps) - sum(map(bytes_in, args.out.glob("step_*")))
    check_disk(stage, [(args.out, needed)])
    if devices.memory:
        devices = replace(devices, memory=max(1, devices.memory - state_bytes(config) // devices.count))
    if devices.on_cpu and state_bytes(config) > 2**30:  # it would gain no speed, and leave gaps of gigabytes
        keep_freed_memory(large_too=False)
    if not devices.on_cpu:  # whose cores have enough to do
        common.in_background(compile_ahead, config, devices, layout, tokenizer.special.pauses)
    return devices


# ---- Speed

_GPU_OPTIONS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,  # overlap collectives with other work
    "xla_gpu_enable_triton_gemm": False,  # cuBLAS for the matmuls
    "xla_gpu_all_gather_combine_threshold_bytes": 2**28,  # a few large collectives, and not one for each weight
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**28,
    "xla_allow_excess_precision": False,  # or XLA stores the residual stream in float32
}


def choose_lengths(config: Config, devices: Devices, full: int, typical: Sequence[int], rows: float) -> list[int]:
    """Each is compiled on its own, so one is added only if it saves more tokens than could be trained on meanwhile."""
    # A CPU compiles a layer in the time of about 3e11 FLOPs, and part-filled microbatches lose half of the saving.
    worth = 6e11 * config.depth / common.flops_per_token(config) if devices.on_cpu else 2**22 * devices.count
    buckets = Counter(min(common.bucket(length), full) for length in typical)

    def cost(lengths: list[int]) -> float:
        padded = sum(count * min(fit for fit in lengths if fit >= needed) for needed, count in buckets.items())
        return padded * rows / len(typical) + worth * len(lengths)

    choices = ([full, *more] for count in range(4) for more in combinations(sorted(buckets), count))
    return min(choices, key=cost)


def compile_ahead(config: Config, devices: Devices, layout: common.Layout, pauses: Sequence[int]) -> None:
    """Compile validation and the samples, so that the chips need not wait for that. Nothing runs, or takes memory."""

    def rows(*shape: int, dtype: str = "int32", count: int = 1) -> Any:
        return jax.ShapeDtypeStruct((count * devices.count, *shape), dtype, sharding=devices.sharding(common.AXIS))

    def compiled(program: Any, *arguments: Any, **constants: Any) -> Any:
        """The shapes of its results."""
        return program.lower(*arguments, **constants).compile().out_info

    copy = jax.jit(common.working_copy, static_argnums=0)
    model = config, devices, compiled(copy, devices, common.param_shapes(config, devices))
    batch = (rows(layout.length, dtype=kind, count=layout.microbatch) for kind in ("int32", "int32", "float32"))
    compiled(common.row_log_probs, *model, common.Batch(*batch))
    cache = compiled(common.prefill, *model, rows(devices.bucket(1)))
    noise, settings = (rows(size, dtype="float32") for size in (common.BURST, 3))
    burst = common.Burst(rows(), rows(), rows(), rows(common.BURST), noise, settings)
    compiled(common.decode, *model, cache, burst, None, pauses=pauses)


class _Shards:
    """A float32 array's shards, on the host. `np.asarray` joins them, in any thread."""

    dtype = np.float32

    def __init__(self, array: Array):
        shards = [shard for shard in array.addressable_shards if not shard.replica_id]
        self._shape, self._places = array.shape, [shard.index for shard in shards]
        self._pieces = jax.device_get([shard.data for shard in shards])

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        whole = np.empty(self._shape, self.dtype)
        for place, piece in zip(self._places, self._pieces, strict=True):
            whole[place] = piece
        return whole


def copy_out(array: Array) -> Any:
    """`common.to_host` for a save, during which training waits for only one copy."""
    if array.dtype != np.float32 or not array.is_fully_addressable:
        return common.to_host(array)
    # A CPU's pieces are no copies, and the next step writes over them.
    return np.asarray(_Shards(array)) if next(iter(array.devices())).platform == "cpu" else _Shards(array)


def in_processes(function: Callable, items: Iterable) -> Iterator:
    """`common.parallel_map` for work that holds the GIL. The processes are forked, so `function` may be any closure."""
    items = iter(items)
    first = list(islice(items, 8))
    if len(first) < 8:  # not worth forking for
        yield from common.parallel_map(function, first)
        return
    workers = min(os.cpu_count() or 1, 32)  # one process could feed no more
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,)) as pool:
        try:
            yield from common.parallel_map(lambda item: pool.submit(_work, item).result(), chain(first, items))
        except BrokenExecutor:
            raise UserError("a worker was killed, perhaps for lack of memory; the same command carries on") from None


def _start_worker(function: Callable) -> None:
    def end_with_parent() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)  # or it would hold the folder's lock for ever

    globals()["_function"] = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    threading.Thread(target=end_with_parent, daemon=True).start()


def _work(item: Any) -> Any:
    return globals()["_function"](item)


def xla_options(devices: Devices) -> dict[str, Any]:
    """For the train step. One that XLA_FLAGS names is left to the user."""
    options = _GPU_OPTIONS if devices.platform == "gpu" and devices.tuned else {}
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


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


def utilization(flops_per_s: float, devices: Devices) -> dict[str, float]:
    """For a line of metrics: the share of the devices' peak that is used, if that is known."""
    peak = devices.count * peak_flops(devices.kind)
    return {"mfu": flops_per_s / peak} if peak else {}


# ---- The tables' gradient as a matmul


def _gather(table: Array, ids: Array, dtype: Any) -> Array:
    return table.astype(dtype)[ids]


def _sum_by_one_hot(dtype: Any, inputs: tuple[Array, Array], gradient: Array) -> tuple:
    table, ids = inputs
    one_hot = jax.nn.one_hot(ids, len(table), dtype=dtype)
    return jnp.tensordot(one_hot, gradient, [[*range(ids.ndim)]] * 2, preferred_element_type=table.dtype), None


one_hot_look_up: Any = jax.custom_vjp(_gather, nondiff_argnums=(2,))
one_hot_look_up.defvjp(lambda table, ids, dtype: (_gather(table, ids, dtype), (table, ids)), _sum_by_one_hot)

# ---- Eight-bit matmuls


def check_fp8(devices: Devices) -> None:
    """A CPU imitates them, to show what they cost in quality."""
    if not (common.capability(devices.mesh.devices.flat[0]) >= 8.9 or devices.on_cpu):
        raise UserError(f"a {devices.kind} has no fp8 matmuls, so they would be slower; leave out --matmul")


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
