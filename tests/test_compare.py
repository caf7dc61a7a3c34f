"""tools/compare.py and its statistics. Most tests train with a stand-in for pretrain.py, whose results are known."""

import argparse
import functools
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
import verdicts

import common
import tok

# ---- Statistics


def simulated(rng, effects, seeds, shared=0.02):
    """A base and its variants. `shared` is the noise that pairing removes."""
    return (
        2
        + np.array([0, *effects])[:, None]
        + rng.normal(0, shared, seeds)
        + rng.normal(0, 0.005, (len(effects) + 1, seeds))
    )


@pytest.mark.parametrize(("variants", "seeds", "shared"), [(1, 2, 0.02), (1, 4, 0), (5, 4, 0.02)])
def test_no_true_difference_seldom_gets_a_verdict(variants, seeds, shared):
    rng, false = np.random.default_rng(0), 0
    for _ in range(1000):
        base, *others = simulated(rng, [0] * variants, seeds, shared)
        false += any(verdicts.difference(base, other, variants).verdict != "inconclusive" for other in others)
    assert false <= 60


def test_a_sweep_gives_no_more_false_verdicts(monkeypatch):
    """Both sides have one true curve, and a single choice for all seeds would be called a quarter of the time."""
    rng, false = np.random.default_rng(0), 0

    @functools.cache
    def outcome(arm, seed):
        return compare._Outcome(2 + 0.03 * abs(arm[-1]) + rng.normal(0, 0.02))

    monkeypatch.setattr(compare, "_outcome", outcome)
    for trial in range(1000):
        sweeps = [[(trial, side, value) for value in (-1, 0, 1)] for side in range(2)]
        bpb = [[outcome(compare._choose(sweep, seed), seed).bpb for seed in range(8)] for sweep in sweeps]
        false += verdicts.difference(*np.array(bpb)).verdict != "inconclusive"
    assert false <= 60


def test_intervals_cover_a_true_difference():
    rng = np.random.default_rng(0)
    intervals = [verdicts.difference(*simulated(rng, [-0.01], 4)).interval for _ in range(1000)]
    assert 930 <= sum(low <= -0.01 <= high for low, high in intervals) <= 970


def test_the_seeds_asked_for_settle_it_four_times_in_five():
    rng, gaps = np.random.default_rng(0), np.array([-1, 0, 1]) * 0.005 * 2**0.5 - 0.005
    needed = verdicts.difference(np.zeros(3), gaps).seeds_needed
    found = [verdicts.difference(*simulated(rng, [-0.005], needed)).verdict for _ in range(500)]
    assert 0.74 < found.count("better") / 500 < 0.88


@pytest.mark.parametrize(
    ("base", "variant", "verdict"),
    [
        ([2, 2.1, 2.2], [1.9, 2.001, 2.1], "better"),
        ([2, 2.1, 2.2], [2.0005, 2.1005, 2.2005], "inconclusive"),  # rounding, however steady
        ([2], [1], "inconclusive"),
        ([2, 2.1, 2.2], [1.9, 2.001, np.nan], "inconclusive"),  # better only where it survived
        ([2, 2.1, 2.2], [2.1, 2.201, np.nan], "worse"),
        ([2, 2.1, np.nan], [2.1, 2.201, 2.3], "inconclusive"),
        ([2, 2.1, 2.2], [np.nan] * 3, "worse"),
        ([np.nan, np.nan], [np.nan, np.nan], "inconclusive"),
    ],
)
def test_verdicts(base, variant, verdict):
    assert verdicts.difference(np.array(base), np.array(variant)).verdict == verdict


FLOPS = np.array([1e12, 1e13, 1e14])


def law(flops, floor=0.8):
    return floor + (np.asarray(flops)[..., None] / 1e12) ** -0.15 * np.ones(4)


@pytest.mark.parametrize(("floor", "sizes"), [(0, 2), (0, 3), (0.8, 3)])
def test_the_multiplier_recovers_a_power_law_but_not_far_past_its_ends(floor, sizes):
    flops, top = FLOPS[:sizes], sizes - 1

    def found(at, gain, cost=1):
        return verdicts.multiplier(flops, law(flops, floor), at, cost * flops[at], law(gain * flops[at], floor))

    assert found(0, 5).value == pytest.approx(5, rel=1e-3)
    assert found(top, 1.5, cost=2).value == pytest.approx(0.75, rel=1e-3)
    holed = law(flops, floor)
    holed[top, 0] = np.nan
    assert verdicts.multiplier(flops, holed, 0, flops[0], law(5 * flops[0], floor)).value == pytest.approx(5, rel=1e-3)
    assert found(top, 5) is found(0, 0.2) is None
    assert verdicts.multiplier(flops, law(flops)[::-1], 0, flops[0], law(flops[0])) is None


def test_the_multipliers_interval_covers_it():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(100):
        bpb = law([*FLOPS, 1.5e13]) + rng.normal(0, 0.005, (4, 4))
        low, high = verdicts.multiplier(FLOPS, bpb[:3], 1, 1e13, bpb[3]).interval
        covered += low <= 1.5 <= high and high / low < 1.5
    assert covered >= 88


def test_iso_flop_fits_recover_the_best_size_and_only_between_the_sizes():
    def bpb(params, flops):  # least at params = sqrt(flops / 6)
        return (1 + 40 * params**-0.3 + 40 * (flops / 6 / params) ** -0.3)[:, None] * np.ones(2)

    params, budgets = 1e6 * 2.0 ** np.arange(-2, 3), [6e12, 24e12]
    best = [verdicts.best_size(params, bpb(params, flops)).value for flops in budgets]
    assert best == pytest.approx([1e6, 2e6], rel=0.02)
    assert verdicts.growth(budgets, best) == pytest.approx(0.5, abs=0.02)
    assert (
        verdicts.best_size(params, bpb(params, 6e14)) is verdicts.best_size(params[:2], bpb(params[:2], 6e12)) is None
    )


# ---- The command, with a stand-in

STAND_IN = """
import argparse, json, math, os, pathlib, random, sys, time
parser = argparse.ArgumentParser()
numbers = "depth=2 aspect-ratio=64 head-dim=128 max-seq-len=64 total-batch-size=1024 num-iterations=0 target-flops=0 "
numbers += "weight-decay=0.28 matrix-lr=0.02 seed=0 mlp-ratio=1 save-every=0 "
numbers += "gain=1 best-lr=0.02 diverge=-1 crash=-1"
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
    sides = {"good": "--gain 2", "bad": "--gain 0.5", "shaky": "--gain 2 --diverge 0", "idle": "--gain 1"}
    results, started = bench("--seeds", 3, **sides)
    found = {name: row["verdict"] for name, row in results["variants"].items()}
    assert found == {"good": "better", "bad": "worse", "shaky": "inconclusive", "idle": "inconclusive"}
    good, (table, progress) = results["variants"]["good"], capsys.readouterr()
    assert good["interval"][0] <= good["difference"] <= good["interval"][1] < 0
    assert started == 15 and progress.index("15 runs to train, with 1.39e+13 FLOPs") < progress.index("run 1/15")
    assert "shaky: it diverged on seed 0" in table and table.strip() in (bench.out / "report.md").read_text()
    assert "idle: it equals the base on every seed" in table and not results["variants"]["idle"]["seeds_needed"]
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
    assert bench(base="--save-every 5", mine=edited)[1] == 0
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
    monkeypatch.setattr(compare, "_ROOT", bench.code)
    assert bench(old="HEAD")[0]["variants"]["old"]["verdict"] == "worse"


@pytest.mark.parametrize("same", ["tokens", "flops"])
def test_sides_get_the_same_length_and_decay(bench, same):
    results, _ = bench("--same", same, "--seeds", 1, wide="--mlp-ratio 2", batch="--total-batch-size 4096")
    base, (wide, batch) = results["base"], results["variants"].values()
    assert [row[same] for row in (wide, batch)] == pytest.approx([base[same]] * 2, rel=1e-9)
    assert summary(wide)["tokens"] == wide["tokens"] == base["tokens"] // (2 if same == "flops" else 1)
    assert [summary(row)["decay"] for row in (base, wide, batch)] == pytest.approx([0.28, 0.28, 0.56])
    assert "batch (4,096 against 1,024)" in batch["notes"][0] and "takes 4 times the tokens" in batch["notes"][1]


def test_a_sweep_chooses_on_other_seeds_and_says_when_it_ends_at_an_edge(bench):
    results, started = bench("--sweep", "matrix-lr=0.01,0.02,0.04", hot="--best-lr 0.08")
    base, hot = results["base"], results["variants"]["hot"]
    assert (base["setting"], hot["setting"], started) == ("--matrix-lr 0.02", "--matrix-lr 0.04", 2 * 2 * (3 + 1))
    assert "edge" not in str(base["notes"]) and "edge" in hot["notes"][0]
    assert hot["difference"] == pytest.approx(0.1 * np.log(2) ** 2)
    assert base["sweep"]["0.02"] != pytest.approx(np.mean(base["bpb"]))


def test_a_ladder_gets_distinct_widths_and_a_multiplier(bench):
    results, _ = bench("--depths", 3, 4, good="--gain 1.5")
    assert [row["params"] for row in results["base"]["sizes"]] == [12 * 3 * 192**2, 12 * 4 * 256**2]
    assert [row["multiplier"] for row in results["variants"]["good"]["sizes"]] == pytest.approx([1.5] * 2, rel=0.01)


def test_iso_flop_curves_give_the_best_size_for_each_budget(bench):
    results, _ = bench("--depths", 2, 3, 4, "--flops", 6e12, 24e12, 6e14, "--seeds", 1)
    fits = results["iso_flops"]["base"]
    assert [fit["params"] for fit in fits["budgets"]] == [
        pytest.approx(1e6, rel=0.01),
        pytest.approx(2e6, rel=0.01),
        None,
    ]
    assert fits["exponent"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--variant", "x=--no-such-flag"], "x cannot run, so nothing was trained.*--no-such-flag"),
        (["--sweep", "matrix-lr=0.1,fast"], "cannot run.*fast"),
        (["--variant", "x=--total-batch-size 262144"], "x's share is 1.50 steps"),
        (["--variant", "x=--see 3"], "x cannot set --seed"),
        (["--variant", "x=--packing crop"], "belongs in --base"),
        (["--variant", "x=--max-seq-len 96"], "validate on other tokens"),
        (["--variant", "x=--matrix-lr 1", "--sweep", "matrix-lr=1,2"], "--sweep would replace it"),
        (["--variant", "x=no-such-place"], "neither a folder nor a git revision"),
        (["--variant", "x=--gain '2"], "cannot read the flags of x"),
        (["--variant", "good=--gain 3"], "good is taken"),
        (["--variant", "../x=--gain 3"], "NAME=VALUE"),
    ],
)
def test_mistakes_are_refused_before_any_run(bench, flags, message):
    with pytest.raises(common.UserError, match=message):
        bench(*flags, good="--gain 2")
    assert not bench.started()


def test_an_edit_that_pretraining_never_runs_is_refused(bench, tmp_path):
    pattern = "-SPLIT_PATTERN = _NANOCHAT_PATTERN  # for new tokenizers\n+SPLIT_PATTERN = r'.+'\n"
    for name, patch, message in [("common", pattern, "another split pattern"), ("tok", " import gc\n+gc\n", "tok.py")]:
        folder = support.copy_edited(tmp_path / name, name, patch)
        (folder / "pretrain.py").unlink()
        with pytest.raises(common.UserError, match=f"{message}, which cannot be compared"):
            bench(mine=folder)
    assert not bench.started()


def test_another_report_is_not_replaced(bench):
    bench.out.mkdir()
    (bench.out / "report.md").write_text("mine")
    with pytest.raises(common.UserError, match="not from a comparison"):
        bench(good="--gain 2")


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


def test_it_reads_pretrains_own_plan_and_results(tiny_tokens, tmp_path):
    base = " ".join([*support.TINY, "--num-iterations 6"])
    compare.main(["--data", tiny_tokens, "--out", tmp_path, f"--base={base}", "--depths", 1, "--seeds", 1])
    row = common.read_json(tmp_path / "results.json")["base"]
    run = summary(row)
    assert (row["bpb"], row["params"], row["tokens"]) == ([run["last"]["val_bpb"]], run["params"], 6 * 512)
    assert row["flops"] == pytest.approx(6 * 512 * common.flops_per_token(common.Config(**run["config"])), rel=1e-9)


def test_an_earlier_pretrain_py_gives_the_same_plan(tiny_tokens, tmp_path):
    earlier = support.copy_alone("pretrain", tmp_path / "earlier")
    (earlier / "pretrain.py").write_text((earlier / "pretrain.py").read_text().replace('"--json"', "'--json'"))
    args, plans = argparse.Namespace(data=tiny_tokens, fingerprint=""), []
    for source in (support.ROOT, earlier):
        side = compare._Side("a", compare._freeze(str(source), support.ROOT, tmp_path), [])
        plans.append(compare._dry_run(args, side, [*support.TINY, "--num-iterations", "6"]))
        assert (side.code / "tools" / "trackers.py").exists()
    assert plans[0] == plans[1] and plans[0].tokens == 6 * 512
