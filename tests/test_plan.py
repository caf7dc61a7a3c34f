"""tools/plan.py, which `pretrain.py --dry-run` hands over to."""

import json
import re
import shutil

import plan
import pytest
import support

import common
import pretrain


def cost(*flags):
    args = plan.parse_args(flags)
    _, _, config, _, sizes = pretrain.set_up(args, args.vocab_size)
    return plan.describe_cost(args, config, support.cpu_devices(), sizes)


def test_the_manuals_estimates_are_the_dry_runs():
    rows = re.findall(r"(?m)^\| `(--depth.*)` \|(.*)\|$", (support.ROOT / "docs" / "cloud.md").read_text())
    assert len(rows) == 4
    for flags, cells in rows:
        hours, shards, _, tokens, checkpoints = re.findall(r"([\d.]+) (?:hours|shard|GB)", cost(*flags.split()))
        assert [cell.strip() for cell in cells.split("|")] == [shards, tokens, checkpoints, hours]


def test_a_dry_run_gives_the_hours_and_the_epochs(tiny_tokens):
    flags = ("--dry-run", "--data", tiny_tokens, *support.TINY, "--num-iterations", 3600, "--tokens-per-s", 256)
    said = support.run("pretrain", *flags).stdout
    assert "2.00 hours at 256 tokens/s" in said
    assert f"{3600 * 512 / common.Corpus(tiny_tokens, 'train').size:.2f} epochs" in said


def test_the_json_is_one_line_of_the_plan(capsys):
    pretrain.main(["--depth", 12, "--dry-run", "--json"])
    found = json.loads(capsys.readouterr().out)
    rows = common.read_json(support.ROOT / "tests" / "sizing.json")
    expected = next(row for row in rows if (row["depth"], row["target_param_data_ratio"]) == (12, 12))
    names = ("depth", "width", "params", "flops_per_token", "total_batch_size")
    assert [found[name] for name in (*names, "steps")] == [expected[name] for name in (*names, "num_iterations")]


def test_a_step_that_does_not_fit_is_refused_with_the_cure(monkeypatch, capsys):
    monkeypatch.setattr(
        plan.stand_ins, "target_devices", lambda _: (support.cpu_devices().mesh.devices.tolist(), 2**16)
    )
    with pytest.raises(common.UserError, match=r"does not fit.*--remat"):
        plan.main([*support.TINY, "--vocab-size", "320", "--target", "small"])
    assert "GiB per device" in capsys.readouterr().out


def test_no_chip_passes_its_peak():
    with pytest.raises(common.UserError, match="--mfu is at most 1"):
        plan.parse_args(["--mfu", "40"])


@pytest.mark.parametrize(
    ("done", "stages", "gigabytes"),
    [
        ([], 4, "97.35"),  # shards, tokens, two finished models, and three states of SFT
        ([], 0, "36.25"),
        (["tokens/tokens.json", "base/summary.json", "mid/summary.json"], 4, "41.67"),
        (["tokens/tokens.json", "base/summary.json", "mid/summary.json", "sft/summary.json"], 4, "27.78"),
    ],
)
def test_a_preset_is_refused_unless_the_disk_holds_all_that_is_left(done, stages, gigabytes, tmp_path, monkeypatch):
    def check(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 1e9 * free))
        plan.main(["--depth=24", f"--preset-in={tmp_path}/run", "--tok=--data climbmix:170", f"--stages={stages}"])

    monkeypatch.setenv("JAXCHAT_DATA", str(tmp_path / "data"))
    for name in done:
        (tmp_path / "run" / name).parent.mkdir(parents=True)
        (tmp_path / "run" / name).touch()
    with pytest.raises(common.UserError, match=f"the whole run needs {gigabytes} GB more"):
        check(float(gigabytes) - 0.01)
    check(float(gigabytes) + 0.01)
