"""common.py on other machines: the TPU's programs as JAX lowers them, with no compiler, and a machine's leftovers."""

import dataclasses
import os
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import programs
import pytest
import support

import common

CONFIG = common.Config(2, 256, 2, 2, 1024, 1024, "SL")
COLLECTIVE = r"stablehlo\.(?:all_gather|all_reduce|reduce_scatter|all_to_all|collective_permute)"


class Tpus(common.Devices):
    """Eight CPU devices that take the TPU's path."""

    platform, kind = "tpu", "TPU v6 lite"


@pytest.fixture
def devices():
    return Tpus(support.cpu_devices(8).mesh, "bfloat16", "splash", memory=31 * 2**30)


def operations(traced):
    """Each operation of the lowered program, with those of the functions that it calls, and the loops around it."""
    module = traced.lower(lowering_platforms=("tpu",)).compiler_ir()
    functions = {function.name.value: function for function in module.body if hasattr(function, "entry_block")}

    def walk(outer, loops):
        for inner in (inner for region in outer.regions for block in region for inner in block):
            name = inner.operation.name
            kernel = str(inner.attributes["kernel_name"]) if "kernel_name" in inner.attributes else ""
            yield types.SimpleNamespace(
                name=name, kernel=kernel, loops=loops, types=[str(operand.type) for operand in inner.operands]
            )
            callee = functions[inner.attributes["callee"].value] if name == "func.call" else inner
            yield from walk(callee, (*loops, object()) if name == "stablehlo.while" else loops)

    return list(walk(functions["main"], ()))


def kernels(found):
    return [sum(f"splash_mha_{kind}" in one.kernel for one in found) for kind in ("fwd", "dq", "dkv")]


def assert_matmuls_are_bfloat16(found):
    matmuls = [one.types for one in found if one.name == "stablehlo.dot_general"]
    # Splash's backward pass takes each head's output times its gradient in float32. That is a sum, and no matmul.
    matmuls = [types for types in matmuls if not (types[0] == types[1] and types[0].endswith("x128xf32>"))]
    assert matmuls and [types for types in matmuls if not all(kind.endswith("bf16>") for kind in types)] == []


@pytest.mark.parametrize(("lengths", "one_hot"), [((), False), ((256, 1024), False), ((), True)])
def test_the_train_step_lowers_for_a_tpu(lengths, one_hot, devices, monkeypatch):
    devices = dataclasses.replace(devices, one_hot=one_hot)
    monkeypatch.setattr(common, "_compile_step", lambda step, *_: step)
    step = common.compile_train_step(CONFIG, devices, common.Rates(), common.Layout(32, 1024, 2), lengths=lengths)
    with jax.set_mesh(devices.mesh):
        arguments = common.state_shapes(CONFIG, devices), programs.batch_of(devices, 4, 1024), common.Schedule(1.0)
        found = operations(jax.jit(step.func).trace(*arguments, **step.keywords))
    accumulation = {one.loops[0] for one in found if one.kernel}
    inside = [one for one in found if one.loops and one.loops[0] in accumulation]
    assert kernels(inside) == [CONFIG.depth * (len(lengths) or 1)] * 3
    collectives = [sum(bool(re.match(COLLECTIVE, one.name)) for one in part) for part in (inside, found)]
    assert any(one.name == "stablehlo.scatter" and "1024x256xf32" in one.types[0] for one in inside) != one_hot
    assert collectives[0] == 0 < collectives[1]
    assert_matmuls_are_bfloat16(found)


def test_prefill_and_decode_lower_for_a_tpu(devices):
    def rows(*shape, dtype=jnp.int32):
        return programs.rows_of(devices, 2, *shape, dtype=dtype)

    params = jax.tree.map(
        lambda w: jax.ShapeDtypeStruct(w.shape, devices.dtype if w.ndim > 1 else w.dtype, sharding=devices.sharding()),
        common.param_shapes(CONFIG, devices),
    )
    prefill = operations(common.prefill.trace(CONFIG, devices, params, rows(256)))
    assert kernels(prefill) == [CONFIG.depth - 1, 0, 0]  # the cache needs no attention in the last layer
    layers = [dict.fromkeys("kv", rows(CONFIG.kv_heads, 512, 128, dtype=devices.dtype))] * CONFIG.depth
    burst = common.Burst(rows(), rows(), rows(), rows(16), rows(16, dtype="float32"), rows(3, dtype="float32"))
    decode = operations(common.decode.trace(CONFIG, devices, params, common.Cache(rows(512), layers), burst))
    for found in (prefill, decode):
        assert_matmuls_are_bfloat16(found)
        assert not any(re.match(COLLECTIVE, one.name) for one in found)


@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"])
def test_an_empty_entry_in_the_compilation_cache_is_cleared(variable, tmp_path):
    """A full disk leaves such entries."""
    program = "import common, jax; common.start_jax(); jax.jit(jax.numpy.sin)(1.0)"
    env = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}

    def run():
        options = {"env": env | {variable: str(tmp_path)}, "cwd": support.ROOT, "capture_output": True, "check": True}
        return subprocess.run([sys.executable, "-c", program], **options).stderr

    run()
    (entry,) = tmp_path.rglob("jit_sin-*-cache")
    entry.write_bytes(b"")
    (sound := entry.with_name("jit_other-cache")).write_bytes(b"kept")
    (unrelated := entry.with_name("notes.txt")).touch()
    assert b"compilation cache" not in run()
    assert entry.stat().st_size and sound.exists() and unrelated.exists()


def test_a_notebooks_backend_does_not_stop_the_plots(tiny_base, tmp_path):
    (tmp_path / "base").symlink_to(tiny_base)
    support.run("core_eval", "--report", tmp_path, env={"MPLBACKEND": "not_installed_here"})
    assert (tmp_path / "report.png").exists()
