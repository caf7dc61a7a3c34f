"""tools/compare.py and its report. Most tests train with a stand-in for pretrain.py, whose results are known."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import compare
import numpy as np
import pytest
import support

import common
import tok

# ---- The command, with a stand-in

STAND_IN = """
import argparse, json, math, os, pathlib, random, sys, time
parser = argparse.ArgumentParser()
numbers = "depth=2 aspect-ratio=64 head-dim=128 max-seq-len=64 total-batch-size=1024 num-iterations=0 target-flops=0 "
numbers += "weight-decay=0.28 matrix-lr=0.02 seed=0 mlp-ratio=1 "
numbers += "gain=1 best-lr=0.02 diverge=-1 crash=-1 warn=-1"
for name, default in (pair.split("=") for pair in numbers.split()):
    parser.add_argument(f"--{name}", type=float, default=float(default))
for name in "data out packing eval-tokens eval-every sample-every".split():
    parser.add_argument(f"--{name}")
parser.add_argument("--dry-run", action="store_true")
parser.add_argument("--json", action="store_true")
a = parser.parse_args()
width, batch = int(math.ceil(a.depth * a.aspect_ratio / a.head_dim) * a.head_dim), int(a.total_batch_size)
params = int(12 * a.depth * width**2 * a.mlp_ratio)
steps = int(a.num_iterations or round(a.target_flops / (6 * params * batch)) or params // batch)
decay = a.weight_decay * math.sqrt(batch / 1024) * 393216 / params
if a.dry_run:
    plan = {"depth": int(a.depth), "width": width, "context": int(a.max_seq_len), "params": params, "steps": steps}
    plan |= {"flops_per_token": 6 * params, "total_batch_size": batch, "weight_decay": decay}
    sys.exit(print(json.dumps(plan)))
with open(os.environ["STARTED"], "a") as file:
    print(a.out, file=file)
while a.seed == 1 and os.path.exists(os.environ["STARTED"] + ".hold"):
    time.sleep(0.01)
if a.seed == a.diverge:
    sys.exit("error: the loss is nan at step 3; earlier checkpoints are kept.")
if a.seed == a.warn:
    print("warning: the optimizer does not read the decay", file=sys.stderr)
if a.seed == a.crash:
    sys.exit("error: out of memory")
bpb = 10 * (a.gain * params * steps * batch) ** -0.06 + 0.01 * (math.log(params / (steps * batch)) ** 2)
bpb += 0.1 * math.log(a.matrix_lr / a.best_lr) ** 2 + random.Random(a.seed).gauss(0, 0.02)
summary = {"tokens": steps * batch, "seconds": 2, "decay": decay, "last": {"val_bpb": bpb}}
summary |= {"devices": os.environ.get("CHIP", "cpu"), "jax": "1"}
pathlib.Path(a.out, "summary.json").write_text(json.dumps(summary))
"""


class Bench:
    def __init__(self, folder, tokens):
        self.out, self.code, self.tokens, self.log = folder / "out", folder / "my code", tokens, folder / "started"
        self.code.mkdir()
        self.log.touch()
        (self.code / "pretrain.py").write_text(STAND_IN)

    def flags(self, *flags, base="", **variants):
        sides = [f"--variant={name}={side}" for name, side in variants.items()]
        return ["--data", self.tokens, "--out", self.out, f"--base='{self.code}' {base}", "--seeds", 2, *sides, *flags]

    def __call__(self, *flags, **sides):
        """results.json, and how many runs were started."""
        before = self.started()
        compare.main(self.flags(*flags, **sides))
        return json.loads((self.out / "results.json").read_text(), parse_constant=pytest.fail), self.started() - before

    def started(self):
        return len(self.log.read_text().splitlines())


@pytest.fixture
def bench(tmp_path, tiny_tokens, monkeypatch):
    monkeypatch.setenv("STARTED", str(tmp_path / "started"))
    return Bench(tmp_path, tiny_tokens)


def summary(row):
    return common.read_json(Path(row["folder"], "seed_0", "summary.json"))


def test_verdicts_and_files_and_a_diverged_run_costs_no_other(bench, capsys):
    sides = {"good": "--gain 2", "bad": "--gain 0.5", "shaky": "--gain 2 --diverge 0", "idle": "--warn 1"}
    results, started = bench("--seeds", 3, **sides)
    found = {name: row["verdict"] for name, row in results["variants"].items()}
    assert found == {"good": "better", "bad": "worse", "shaky": "inconclusive", "idle": "inconclusive"}
    good, (table, progress) = results["variants"]["good"], capsys.readouterr()
    assert good["interval"][0] <= good["difference"] <= good["interval"][1] < 0
    assert started == 15 and progress.index("15 runs to train, with 1.39e+13 FLOPs") < progress.index("run 1/15")
    assert "shaky: it diverged on seed 0" in table and table.strip() in (bench.out / "report.md").read_text()
    assert "idle: it equals the base on every seed" in table and not results["variants"]["idle"]["seeds_needed"]
    assert "idle: warning: the optimizer does not read the decay" in table and table.count("warning") == 1
    assert (bench.out / "report.png").read_bytes().startswith(b"\x89PNG")
    assert bench("--seeds", 3, **sides) == (results, 0)


def test_only_what_is_new_is_trained(bench, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)  # it needs no plots
    edited = shutil.copytree(bench.code, tmp_path / "edited")
    (edited / "pretrain.py").write_text(STAND_IN + "idea = 1\n")
    assert bench(mine=edited)[1] == 4
    monkeypatch.setenv("CHIP", "gpu")
    results, started = bench("--seeds", 3, mine=edited)
    assert started == 2 and "not all made alike: cpu, JAX 1; gpu" in results["variants"]["mine"]["notes"][-1]
    (edited / "chat.py").write_text("# no part of pretraining")
    assert bench(mine=edited)[1] == 0
    (edited / "pretrain.py").write_text("import idea" + STAND_IN.replace("a.gain", "idea.GAIN"))
    for gain, verdict in ((2, "better"), (0.5, "worse")):
        (edited / "idea.py").write_text(f"GAIN = {gain}")
        results, started = bench(mine=edited)
        assert (results["variants"]["mine"]["verdict"], started) == (verdict, 2)
    bench.tokens = shutil.copytree(bench.tokens, tmp_path / "moved")
    assert bench(mine=edited)[1] == 0
    text = support.write_jsonl(tmp_path / "text.jsonl", support.generated_text(100, seed=1))
    tok.main(["--data", text, "--vocab-size", 270, "--out", bench.tokens, "--overwrite"])
    assert bench(mine=edited)[1] == 4


def test_a_git_revision_is_a_side(bench, monkeypatch):
    (bench.code / "common.py").touch()
    for words in ("init -q", "add .", "-c user.name=a -c user.email=a@example.org commit -qm first"):
        subprocess.run(["git", *words.split()], cwd=bench.code, check=True)
    (bench.code / "pretrain.py").write_text(STAND_IN.replace("gain=1", "gain=2"))
    monkeypatch.setattr(compare, "ROOT", bench.code)
    assert bench(old="HEAD")[0]["variants"]["old"]["verdict"] == "worse"


@pytest.mark.parametrize("same", ["tokens", "flops"])
def test_sides_get_the_same_length_and_decay(bench, same):
    results, _ = bench("--same", same, "--seeds", 1, wide="--mlp-ratio 2", batch="--total-batch-size 4096")
    base, (wide, batch) = results["base"], results["variants"].values()
    assert [row[same] for row in (wide, batch)] == pytest.approx([base[same]] * 2, rel=1e-9)
    assert summary(wide)["tokens"] == wide["tokens"] == base["tokens"] // (2 if same == "flops" else 1)
    assert [summary(row)["decay"] for row in (base, wide, batch)] == pytest.approx([0.28, 0.28, 0.56])
    assert "batch_size 4,096, against the base's 1,024" in batch["notes"][0]
    assert "takes 4 times the tokens" in batch["notes"][2]


def test_a_sweep_chooses_on_other_seeds_and_says_when_it_ends_at_an_edge(bench):
    results, started = bench("--sweep", "matrix-lr=0.02,0.04,0.01", hot="--best-lr 0.08")
    base, hot = results["base"], results["variants"]["hot"]
    assert (base["setting"], hot["setting"], started) == (["--matrix-lr=0.02"], ["--matrix-lr=0.04"], 2 * 2 * (3 + 1))
    assert "edge" not in str(base["notes"]) and "edge" in hot["notes"][0]
    assert hot["difference"] == pytest.approx(0.1 * np.log(2) ** 2)
    assert sorted(path.name for path in Path(base["folder"]).iterdir()) == [f"seed_{n}" for n in (0, 1, 1000, 1001)]


def test_a_ladder_gets_distinct_widths_and_a_multiplier(bench):
    results, _ = bench("--depths", 3, 4, good="--gain 1.5")
    assert [row["params"] for row in results["base"]["sizes"]] == [12 * 3 * 192**2, 12 * 4 * 256**2]
    assert [row["multiplier"] for row in results["variants"]["good"]["sizes"]] == pytest.approx([1.5] * 2, rel=0.01)


def test_iso_flop_curves_give_the_best_size_for_each_budget(bench, capsys):
    results, _ = bench("--depths", 2, 3, 4, "--flops", 6e12, 24e12, 6e14, "--seeds", 1)
    best = [fit["params"] for fit in results["iso_flops"]["base"]]
    assert best == [pytest.approx(1e6, rel=0.01), pytest.approx(2e6, rel=0.01), None]
    table = capsys.readouterr().out
    assert f"{best[0]:,.0f} (no interval)" in table and table.count("not between these depths") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--variant", "x=--no-such-flag"], "x cannot run, so nothing was trained.*--no-such-flag"),
        (["--sweep", "matrix-lr=0.1,fast"], "cannot run.*fast"),
        (["--variant", "x=--total-batch-size 262144"], "x's share is 1.50 steps"),
        (["--variant", "x=--see 3"], "x cannot set --seed"),
        (["--variant", "x=--packing crop"], "belongs in --base"),
        (["--variant", "x=--depth 3", "--depths", 2, 4], "x cannot set --depth"),
        (["--sweep", "num-iterations=5,9"], "--sweep cannot set --num-iterations"),
        (["--variant", "x=--matrix-lr 1", "--sweep", "matrix-lr=1,2"], "--sweep would replace it"),
        (["--variant", "x=no-such-place"], "neither a folder nor a git revision"),
        (["--variant", "x=--gain '2"], "--variant: invalid"),
        (["--variant", "good=--gain 3"], "good is taken"),
        (["--variant", "../x=--gain 3"], "NAME=VALUE"),
    ],
)
def test_mistakes_are_refused_before_any_run(bench, flags, message):
    with pytest.raises(common.UserError, match=message):
        bench(*flags, good="--gain 2")
    assert not bench.started()


def test_an_edit_that_pretraining_never_runs_is_refused(bench, tmp_path):
    folder = shutil.copytree(bench.code, tmp_path / "edited")
    (folder / "tok.py").write_text("MARKS_PATTERN = r'.+'")
    with pytest.raises(common.UserError, match="mine has .* no edit that pretrain.py uses"):
        bench(mine=folder)
    assert not bench.started()


def test_sides_that_would_draw_other_validation_tokens_must_take_them_all(bench, tmp_path):
    sampling = shutil.copytree(bench.code, tmp_path / "sampling")
    (sampling / "pretrain.py").write_text(STAND_IN + "# sample_rows")
    for side in ("--max-seq-len 128", sampling):
        with pytest.raises(common.UserError, match="validate on other tokens") as refusal:
            bench(base="--eval-tokens 256", mine=side)
        cure = str(refusal.value).partition("--base")[2]
        assert bench("--seeds", 1, base=cure, mine=side)[0]["variants"]["mine"]["difference"] == 0


def test_another_report_is_not_replaced(bench):
    bench.out.mkdir()
    (bench.out / "report.md").write_text("mine")
    with pytest.raises(common.UserError, match="not from a comparison"):
        bench(good="--gain 2")


def test_sides_that_both_diverge_are_not_called_equal(bench, capsys):
    results, _ = bench("--seeds", 1, base="--diverge 0", good="--gain 2")
    assert results["variants"]["good"]["bpb"] == [None]
    table = capsys.readouterr().out
    assert table.count("| diverged") == 2 and "equals the base" not in table


def test_a_failure_is_not_taken_for_divergence(bench):
    for _ in range(2):
        with pytest.raises(common.UserError, match=r"big, seed 1, .*out of memory\n.*log\.txt"):
            bench(big="--crash 1")
    assert bench.started() == 4 + 1


def test_killed_and_rerun_it_gives_the_same_table(bench, capsys):
    hold, command = bench.log.with_suffix(".hold"), support.command("tools/compare", *bench.flags(good="--gain 2"))
    hold.touch()
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        while bench.started() < 3 and process.poll() is None:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)
    hold.unlink()
    assert bench(good="--gain 2")[1] == 2
    resumed = capsys.readouterr().out
    shutil.rmtree(bench.out)
    assert bench(good="--gain 2")[1] == 4
    assert capsys.readouterr().out == resumed


# ---- With the real pretrain.py


def test_it_reads_pretrains_own_plan_and_results_and_shows_its_refusal(tiny_tokens, tmp_path):
    base = " ".join([*support.TINY, "--num-iterations 6"])
    flags = ["--data", tiny_tokens, "--out", tmp_path, f"--base={base}", "--seeds", 1]
    compare.main(flags)
    row = common.read_json(tmp_path / "results.json")["base"]
    run = summary(row)
    assert (row["bpb"], row["params"], row["tokens"]) == ([run["last"]["val_bpb"]], run["params"], 6 * 512)
    config = common.load_checkpoint(Path(row["folder"], "seed_0")).config
    assert row["flops"] == pytest.approx(6 * 512 * common.flops_per_token(config), rel=1e-9)

    mine, line = tmp_path / "mine", "    return jnp.square(jax.nn.relu(x))\n"
    mine.mkdir()
    source = (support.ROOT / "common.py").read_text()
    assert source.count(line) == 1
    (mine / "common.py").write_text(source.replace(line, "    return jnp.roll(x, -1, axis=1)\n"))
    with pytest.raises(common.UserError, match="mine.*this model sees the future"):
        compare.main([*flags, f"--variant=mine={mine}"])
    assert not common.read_json(tmp_path / "results.json")["variants"]
