"""The command for real hardware, on CPUs: it passes, it tunes, and each of its checks sees a planted fault."""

import dataclasses
import re

import check as hardware
import jax
import pytest
import support

import common
import pretrain

CONFIG = common.Config(2, 32, 2, 2, 32, 320, "SL")


def test_it_checks_sweeps_and_traces_and_pretraining_takes_the_best_flags(tmp_path):
    flags = ("--depth", 1, "--max-seq-len", 128, "--minutes", 0, "--trace", tmp_path)
    lines = support.run("tools/check", *flags, env={"JAX_NUM_CPU_DEVICES": 2}).stdout.splitlines()
    assert [line.split()[0] for line in lines[:7]] == ["jaxchat", "machine:", "devices:", "settings:", *["ok"] * 3]
    assert [sum(words in line for line in lines) for words in ("tokens/s", "not tried")] == [1, 3]
    assert list(tmp_path.rglob("*.xplane.pb"))
    (advice,) = (line.split()[2:] for line in lines if "pretrain.py" in line)
    args = pretrain._parse_args(advice)
    assert args.device_batch_size == 8 and f"{args.tokens_per_s:,.0f} tokens/s" in "".join(lines)


@pytest.mark.parametrize("failure", [jax.errors.JaxRuntimeError, ValueError])
def test_the_sweep_picks_the_fastest_setting_that_fits(failure, monkeypatch, capsys):
    def time_step(config, devices, layout, trace):
        if layout.at_once == 4:
            raise failure("RESOURCE_EXHAUSTED")
        return 100 / layout.at_once + (devices.tile == 128)

    monkeypatch.setattr(hardware, "time_step", time_step)
    hardware.sweep(dataclasses.replace(CONFIG, context=512), support.cpu_devices(), float("inf"), None)
    printed = capsys.readouterr().out
    assert re.search(r"--device-batch-size 4 +out of memory", printed)
    assert "ok     tiles of 128 against plain attention" in printed
    assert 'PRETRAIN_FLAGS="--device-batch-size 1 --attention-tile 128 --dtype float32"' in printed


def test_the_sweep_tries_plain_xla_and_fp8_where_they_apply_and_checks_fp8(monkeypatch, capsys):
    monkeypatch.setattr(common.Devices, "has_fp8", True)
    monkeypatch.setattr(common.Devices, "compiler_options", {"xla_allow_excess_precision": False})
    monkeypatch.setattr(hardware, "time_step", lambda config, devices, *_: 2 - devices.tuned + bool(devices.matmul))
    hardware.sweep(CONFIG, support.cpu_devices(), float("inf"), None)
    printed = capsys.readouterr().out
    assert "ok     fp8 against float32 gradients" in printed
    advice = re.search('PRETRAIN_FLAGS="(.*)"', printed)[1].split()
    args = pretrain._parse_args(["--dry-run", *advice])
    assert (args.matmul, args.plain_xla) == ("fp8", True)


def test_falling_back_to_the_cpu_can_be_refused(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")  # JAX has read it already, so it still looks for nothing else
    monkeypatch.setattr(common, "start_jax", lambda args: None)
    with pytest.raises(common.UserError, match="no TPU or GPU"):
        hardware.main(["--no-cpu"])


def wider_window(attention):
    return lambda devices, q, k, v, window: attention(devices, q, k, v, window + 1)


def one_device_only(_):
    return lambda total, axis, **_: total[: len(total) // 2] * 2


def no_previous_token(forward):
    def faulty(config, devices, params, tokens, past=None):
        return forward(config, devices, params, tokens, past and (past[0]._replace(tokens=past[0].tokens * 0), past[1]))

    return faulty


@pytest.mark.parametrize(
    ("check", "module", "name", "fault"),
    [
        (hardware.check_attention, common, "attend", wider_window),
        (hardware.check_gradients, jax.lax, "psum_scatter", one_device_only),
        (hardware.check_cache, common, "forward", no_previous_token),
    ],
)
def test_a_planted_fault_fails_even_at_the_tolerance_of_bfloat16(check, module, name, fault, monkeypatch):
    monkeypatch.setattr(module, name, fault(getattr(module, name)))
    devices = dataclasses.replace(support.cpu_devices(2, "bfloat16"), tile=33)  # so no other test gets these programs
    with pytest.raises(common.UserError, match="give wrong results .the check"):
        hardware.judge({"the check": check(CONFIG, devices)}, devices.dtype)
