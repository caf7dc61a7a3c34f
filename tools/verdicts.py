"""What bits per byte, measured on a few paired seeds, let compare.py say: the statistics, and then its report.

Seeds are the last axis of every array, and a run that diverged is nan. `claims` is how many intervals a report makes
at once. They share its 5% chance of error (Bonferroni), so all of them together hold 95% of the time.
"""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import exp, isnan, log, nan, ndarray, polyfit, sqrt
from report import markdown_table, new_figure
from scipy import optimize, special

import common

MARGIN = 0.001  # bits per byte: rounding alone moves a small model's run by this much
MOST_SEEDS = 100  # that a report asks for
REACH = 3  # how many times the measured FLOPs a curve is trusted beyond them

Interval = tuple[float, float] | None
Estimate = tuple[float | None, Interval]


class Difference(NamedTuple):
    difference: float | None = None  # the variant's bits per byte less the base's
    interval: Interval = None
    verdict: str = "inconclusive"
    seeds_needed: int | None = None  # in all, to settle it four times in five if the difference is as measured


def critical(seeds: Any, claims: int) -> Any:
    return special.stdtrit(seeds - 1, 1 - 0.025 / claims)  # Student's t


def difference(base: ndarray, variant: ndarray, claims: int = 1, margin: float = MARGIN) -> Difference:
    """A paired t test. It stays valid if the sides' seeds have nothing in common, and only gets wider."""
    lost = isnan(variant) > isnan(base)
    won = isnan(variant) < isnan(base)
    if len(base) > 2 and (all(lost) or all(won)):
        return Difference(verdict="worse" if all(lost) else "better")
    gaps = variant - base
    gaps = gaps[~isnan(gaps)]
    pairs = len(gaps)
    if pairs < 2:
        return Difference(*gaps)
    mean = gaps.mean()
    spread = gaps.std(ddof=1)
    half = critical(pairs, claims) * spread / sqrt(pairs)
    interval = mean - half, mean + half
    excess = abs(mean) - margin
    # A side cannot win on the seeds that it happened to survive, and within the margin there is nothing to settle.
    if any(lost if mean < 0 else won) or excess <= -half:
        return Difference(mean, interval)
    if excess > half:
        return Difference(mean, interval, "better" if mean < 0 else "worse")
    seeds = np.arange(len(base) + 1, MOST_SEEDS)
    needed = (critical(seeds, claims) + special.stdtrit(seeds - 1, 0.8)) * spread / sqrt(seeds)
    return Difference(mean, interval, seeds_needed=int(seeds[needed < excess].min(initial=MOST_SEEDS)))


def jackknife(log_estimate: Callable, bpb: ndarray, claims: int, low: float, high: float) -> Estimate:
    """A quantity between `low` and `high` from the means over seeds, with an interval from leaving out each seed."""
    bpb = bpb[:, ~isnan(bpb).any(axis=0)]
    _, seeds = bpb.shape
    if not (seeds and low <= (value := exp(log_estimate(bpb.mean(axis=1)))) <= high):
        return None, None
    if seeds == 1:
        return value, None
    others = [log_estimate(np.delete(bpb, seed, axis=1).mean(axis=1)) for seed in range(seeds)]
    factor = exp(critical(seeds, claims) * np.std(others) * sqrt(seeds - 1))
    return value, (value / factor, value * factor) if factor < 1000 else None


def power_law(flops: ndarray, bpb: ndarray) -> tuple:
    """The floor and the exponent of bpb = floor + a x flops^-exponent. Two points cannot show a floor."""

    def fit(floor: float) -> tuple:
        slope, intercept = polyfit(log(flops), log(bpb - floor), 1)
        return -slope, math.dist(floor + exp(intercept) * flops**slope, bpb)

    floor = optimize.fminbound(lambda floor: fit(floor)[1], 0, 0.99 * min(bpb)) if len(flops) > 2 else 0
    return floor, fit(floor)[0]


def multiplier(flops: ndarray, base: ndarray, at: int, cost: float, variant: ndarray, claims: int) -> Estimate:
    """How many times the variant's FLOPs, `cost`, the base needs to match it, at size `at` of its (sizes, seeds).

    None if the base does not improve along the ladder, or would have to be followed far past its ends.
    """

    def log_multiplier(means: ndarray) -> float:
        curve = means[:-1]
        target = means[-1]
        floor, exponent = power_law(flops, curve)
        if max(np.diff(curve)) >= 0 or exponent <= 0 or target <= floor:
            return nan
        # From the base's own point, so that the curve's misfit is not taken for a gain.
        return log(flops[at] / cost) + log((curve[at] - floor) / (target - floor)) / exponent

    bounds = min(flops) / REACH / cost, max(flops) * REACH / cost
    return jackknife(log_multiplier, np.vstack([base, variant]), claims, *bounds)


def best_size(params: ndarray, bpb: ndarray, claims: int) -> Estimate:
    """The parameters at the bottom of a parabola through one budget's (sizes, seeds). None unless it is among them."""

    def log_size(means: ndarray) -> float:
        curvature, slope, _ = polyfit(log(params), means, 2)
        return -slope / 2 / curvature if curvature > 0 else nan

    return jackknife(log_size, bpb, claims, min(params), max(params)) if len(params) > 2 else (None, None)


# ---- The report. A row is a side at one size, as results.json holds it.

Row = common.Fields
Rows = list[Row]


def column(rows: Rows, key: str) -> ndarray:
    return np.array([row[key] for row in rows])


def fit_budget(rows: Rows, budget: float, claims: int) -> Row:
    """A side's best size for one budget, which the table gives in the row of the best depth that was tried."""
    curve = [row for row in rows if row["budget"] == budget and not isnan(row["mean"])]
    params, interval = best_size(column(curve, "params"), column(curve, "bpb"), claims)
    if len(curve) > 1:
        min(curve, key=lambda row: row["mean"])["best"] = show(params, interval, ",.0f") or "not between these depths"
    return {"flops": budget, "params": params, "interval": interval}


def show(value: Any, interval: Interval, form: str) -> str:
    if value in (None, ""):
        return ""
    ends = f"{interval[0]:{form}} to {interval[1]:{form}}" if interval else "no interval"
    return f"{value:{form}} ({ends})"


def cells(row: Row) -> Row:
    row = defaultdict(str, row)  # what was not judged is blank
    verdict = row["verdict"]
    if seeds := row["seeds_needed"]:
        verdict += f"; {'about' if seeds < MOST_SEEDS else 'at least'} {seeds} seeds"
    return {
        "Size": row["size"],
        "Side": row["side"],
        "Best setting": " ".join(row["setting"]),
        "Bits per byte": f"{row['mean']:.4f}".replace("nan", "diverged"),
        "Difference (95%)": show(row["difference"], row["interval"], "+.4f"),
        "Verdict": verdict,
        "Compute multiplier": show(row["multiplier"], row["multiplier_interval"], ".2f"),
        "Best parameters (95%)": row["best"],
        "Parameters": f"{row['params']:,}",
        "Tokens": f"{row['tokens']:,}",
        "FLOPs": f"{row['flops']:.3g}",
    }


def plot(sides: dict, path: Path) -> str:
    if not (figure := new_figure()):
        return "For a plot, run `pip install matplotlib` and then the same command."
    axes = figure.add_subplot(xlabel="bits per byte, less the base's: each seed, and the interval")
    axes.axvline(0, color="black")
    for name, rows in sides.items():
        for row, base in zip(rows, sides["base"], strict=True):
            gaps = np.subtract(row["bpb"], base["bpb"])
            label = f"{name} {row['size']}"
            axes.plot(gaps, [label] * len(gaps), "k|")
            if interval := row.get("interval"):
                axes.plot(interval, [label, label], lw=6, alpha=0.5)
    figure.savefig(path)
    return f"![Differences from the base]({path.name})"


def report(args: argparse.Namespace, rows: Rows, arguments: str) -> None:
    sides = defaultdict(list)
    for row in rows:
        sides[row["side"]].append(row)
    base, *variants = sides.values()
    curve = column(base, "bpb")
    claims = len(rows) - len(base)
    for variant in variants:  # add to its rows how they compare with the base's, size by size
        for at, row in enumerate(variant):
            row |= difference(curve[at], row["bpb"], claims, args.margin)._asdict()
            if all(curve[at] == row["bpb"]):
                row["notes"].append("it equals the base on every seed, so pretraining does not use the change")
            if len(machines := {*row["machines"], *base[at]["machines"]}) > 1:
                row["notes"].append(f"its runs and the base's were not all made alike: {'; '.join(sorted(machines))}")
            if len(variant) > 1 and not row["budget"]:
                gain = multiplier(column(base, "flops"), curve, at, row["flops"], row["bpb"], claims)
                row["multiplier"], row["multiplier_interval"] = gain
    claims = len(sides) * len(args.flops)
    fits = {name: [fit_budget(side, budget, claims) for budget in args.flops] for name, side in sides.items()}

    notes = "".join(
        f"- {row['side']}{row['size'] and ' at '}{row['size']}: {note}\n" for row in rows for note in row["notes"]
    )
    legend = f"Seeds: {args.seeds}. A negative difference is better, and their intervals hold together at 95%."
    text = f"{markdown_table([cells(row) for row in rows])}\n\n{legend}\n{notes}"
    print(text)
    last = {name: rows[-1] | {"sizes": rows} for name, rows in sides.items()}  # the largest size speaks for a side
    results = {"seeds": args.seeds, "base": last.pop("base"), "variants": last, "iso_flops": fits}
    without_nan = json.loads(json.dumps(results, default=str), parse_constant=lambda _: None)
    common.write_json(args.out / "results.json", without_nan)
    picture = plot(sides, args.out / "report.png") if variants else ""
    page = f"# Comparison\n\n```sh\n./run.sh compare {arguments}\n```\n\n{text}\n{picture}\n"
    (args.out / "report.md").write_text(page, errors="replace")
    common.log(f"report.md and results.json are in {args.out}")
