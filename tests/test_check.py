"""The command for real hardware, on CPUs: it passes, it tunes, and each of its checks sees a planted fault."""

import dataclasses
import re

import check
import jax
import plan
import pytest
import support

import common

CONFIG = common.Config(2, 32, 2, 2, 32, 320, "SL")


def test_it_checks_sweeps_and_traces_and_pretraining_takes_the_best_flags(tmp_path):
    flags = ("--depth", 1, "--max-seq-len", 64, "--minutes", 0, "--trace", tmp_path, "--json", tmp_path / "speed.json")
    lines = support.run("tools/check", *flags, env={"JAX_NUM_CPU_DEVICES": 2}).stdout.splitlines()
    assert lines[0].startswith("jaxchat") and f"jax:    {jax.__version__}" in lines
    assert [sum(words in line for line in lines) for words in ("ok   ", "tokens/s", "not tried")] == [3, 1, 1]
    assert list(tmp_path.rglob("*.xplane.pb"))
    assert common.read_json(tmp_path / "speed.json")["flops_per_s"] > 0
    (advice,) = (line.split()[2:] for line in lines if "pretrain.py" in line)
    args = plan.parse_args(advice)
    assert args.device_batch_size == 16 and f"{args.tokens_per_s:,.0f} tokens/s" in "".join(lines)


def test_like_takes_the_kernels_flags_and_no_others(monkeypatch):
    checked = []
    monkeypatch.setattr(check, "check", lambda model, devices: checked.append((model.depth, devices)))
    like = "--depth 30 --attention-tile 64 --without x0 smear --attention-tile=128 --rem --dtype bfloat16 --matmul fp8"
    check.main(["--no-sweep", f"--like={like} --plain-xla --wandb 'my --project'"])
    check.main(["--no-sweep", "--like="])
    found = [(depth, x.tile, x.dtype, x.matmul, x.remat, x.tuned) for depth, x in checked]
    assert found == [(4, 128, "bfloat16", "fp8", True, False), (4, None, "float32", None, False, True)]
    with pytest.raises(common.UserError, match="--like"):
        check.main(["--like=--wandb 'unclosed"])


@pytest.mark.parametrize("failure", [jax.errors.JaxRuntimeError, ValueError])
def test_the_sweep_picks_the_fastest_setting_that_fits(failure, monkeypatch, capsys):
    def time_step(config, devices, layout):
        if layout.microbatch == 4:
            raise failure("RESOURCE_EXHAUSTED")
        return 100 / layout.microbatch + (devices.tile == 128)

    checked = []
    monkeypatch.setattr(check, "time_step", time_step)
    monkeypatch.setattr(check, "check", lambda model, devices: checked.append(devices.tile))
    check.sweep(dataclasses.replace(CONFIG, context=512), support.cpu_devices(), float("inf"), None)
    printed = capsys.readouterr().out
    assert re.search(r"--device-batch-size 4 +out of memory", printed)
    assert checked == [128]
    assert 'PRETRAIN_FLAGS="--device-batch-size 1 --attention-tile 128 --dtype float32"' in printed


def test_the_sweep_tries_plain_xla_where_it_applies_and_keeps_and_checks_fp8(monkeypatch, capsys):
    monkeypatch.setattr(common.Devices, "compiler_options", {"xla_allow_excess_precision": False})
    monkeypatch.setattr(check, "time_step", lambda config, devices, *_: 2 - devices.tuned)
    check.sweep(CONFIG, dataclasses.replace(support.cpu_devices(), matmul="fp8"), float("inf"), None)
    printed = capsys.readouterr().out
    assert "ok     accumulated fp8 against whole-batch gradients" in printed
    advice = re.search('PRETRAIN_FLAGS="(.*)"', printed)[1].split()
    args = plan.parse_args(["--dry-run", *advice])
    assert (args.matmul, args.plain_xla) == ("fp8", True)


@pytest.mark.parametrize("wins", [True, False])
def test_the_sweep_names_the_one_hot_gradient_only_if_it_wins(wins, monkeypatch, capsys):
    monkeypatch.setattr(check, "time_step", lambda config, devices, _: 1 + (devices.one_hot == wins))
    monkeypatch.setattr(check, "check", lambda model, devices: None)
    check.sweep(CONFIG, support.cpu_devices(), float("inf"), None)
    printed = capsys.readouterr().out
    assert re.search("--one-hot .*tokens/s", printed)
    args = plan.parse_args(re.search('PRETRAIN_FLAGS="(.*)"', printed)[1].split())
    assert common.training_devices(args, 16).one_hot == wins


def test_the_sweep_advises_only_what_the_whole_model_has_room_for(monkeypatch, capsys):
    monkeypatch.setattr(common.Devices, "platform", "gpu")
    monkeypatch.setattr(check, "time_step", lambda config, devices, layout: layout.microbatch)
    cards = dataclasses.replace(support.cpu_devices(8, "bfloat16"), attention="cudnn", memory=71 * 2**30)
    check.sweep(common.Config(24, 1536, 12, 12, 2048, 32768, "SSSL"), cards, float("inf"), None)
    assert 'PRETRAIN_FLAGS="--device-batch-size 16 --dtype bfloat16"' in capsys.readouterr().out


def test_falling_back_to_the_cpu_can_be_refused(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")  # JAX has read it already, so it still looks for nothing else
    monkeypatch.setattr(common, "start_jax", lambda args: None)
    with pytest.raises(common.UserError, match="no TPU or GPU"):
        check.main(["--no-cpu"])


def wider_window(attention):
    return lambda *inputs, window: attention(*inputs, window + 1)


def not_finite(attention):
    return lambda *inputs, window: attention(*inputs, window) * float("nan")


def one_device_only(_):
    return lambda total, axis, **_: total[: len(total) // 2] * 2


def no_previous_token(forward):
    def faulty(config, devices, params, tokens, past=None):
        return forward(config, devices, params, tokens, past and (past[0]._replace(tokens=past[0].tokens * 0), past[1]))

    return faulty


@pytest.mark.parametrize(
    ("check_one", "module", "name", "fault"),
    [
        (check.check_attention, common.Devices, "attend", wider_window),
        (check.check_attention, common.Devices, "attend", not_finite),
        (check.check_gradients, jax.lax, "psum_scatter", one_device_only),
        (check.check_cache, common, "forward", no_previous_token),
    ],
)
def test_a_planted_fault_fails_even_at_the_tolerance_of_bfloat16(check_one, module, name, fault, monkeypatch):
    monkeypatch.setattr(module, name, fault(getattr(module, name)))
    devices = dataclasses.replace(support.cpu_devices(2, "bfloat16"), tile=33)  # so no other test gets these programs
    with pytest.raises(common.UserError, match="give wrong results"):
        check_one(CONFIG, devices)


@pytest.mark.parametrize("kernel", ["blocked", "splash"])
def test_a_sound_kernel_passes(kernel, capsys):
    check.check_attention(CONFIG, dataclasses.replace(support.cpu_devices(dtype="bfloat16"), attention=kernel))
    assert capsys.readouterr().out.startswith(f"ok     {kernel} against plain attention")
