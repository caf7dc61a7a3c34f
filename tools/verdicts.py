"""The statistics of compare.py: what bits per byte, measured on a few paired seeds, let us say.

Seeds are the last axis of every array, and a run that diverged is nan. `claims` is how many intervals a report makes
at once. They share its 5% chance of error (Bonferroni), so all of them together hold 95% of the time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

MARGIN = 0.001  # bits per byte: rounding alone moves a small model's run by this much
MOST_SEEDS = 100  # that a report asks for
REACH = 3  # how many times the measured FLOPs a curve is trusted beyond them


class Difference(NamedTuple):
    difference: float | None = None  # the variant's bits per byte less the base's
    interval: tuple[float, float] | None = None
    verdict: str = "inconclusive"
    seeds_needed: int | None = None  # in all, to settle it four times in five if the difference is as measured


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None


def _critical(seeds: int | np.ndarray, claims: int) -> np.ndarray:
    return special.stdtrit(seeds - 1, 1 - 0.025 / claims)  # Student's t


def difference(base: np.ndarray, variant: np.ndarray, claims: int = 1, margin: float = MARGIN) -> Difference:
    """A paired t test. It stays valid if the sides' seeds have nothing in common, and only gets wider."""
    lost, won = np.isnan(variant) & ~np.isnan(base), np.isnan(base) & ~np.isnan(variant)
    if len(base) > 2 and (lost.all() or won.all()):
        return Difference(verdict="worse" if lost.all() else "better")
    gaps = (variant - base)[~np.isnan(variant - base)]
    if len(gaps) < 2:
        return Difference(float(gaps[0]) if len(gaps) else None)
    mean, spread = float(gaps.mean()), float(gaps.std(ddof=1))
    half = float(_critical(len(gaps), claims)) * spread / math.sqrt(len(gaps))
    found = Difference(mean, (mean - half, mean + half))
    if (lost if mean < 0 else won).any():  # a side cannot win on the seeds that it happened to survive
        return found
    if abs(mean) - half > margin:
        return found._replace(verdict="better" if mean < 0 else "worse")
    if abs(mean) + half <= margin:  # settled: there is no difference that matters
        return found
    seeds = np.arange(len(base) + 1, MOST_SEEDS + 1)
    needed = (_critical(seeds, claims) + special.stdtrit(seeds - 1, 0.8)) * spread / np.sqrt(seeds)
    return found._replace(seeds_needed=min(seeds[needed < abs(mean) - margin].tolist(), default=MOST_SEEDS))


def _whole_seeds(bpb: np.ndarray) -> np.ndarray:
    return bpb[:, ~np.isnan(bpb).any(axis=0)]


def _jackknife(log_estimate: Callable[[np.ndarray], float], bpb: np.ndarray, claims: int) -> Estimate | None:
    """A positive quantity from the means over seeds, with an interval from leaving out each seed in turn."""
    seeds = bpb.shape[-1]
    if not seeds or math.isnan(centre := log_estimate(bpb.mean(axis=-1))):
        return None
    others = [log_estimate(np.delete(bpb, seed, axis=-1).mean(axis=-1)) for seed in range(seeds) if seeds > 1]
    half = _critical(seeds, claims) * np.std(others) * math.sqrt(seeds - 1) if others else math.nan
    bounded = half < math.log(1000)
    return Estimate(math.exp(centre), (math.exp(centre - half), math.exp(centre + half)) if bounded else None)


def _power_law(flops: np.ndarray, bpb: np.ndarray) -> tuple[float, float]:
    """The floor and the exponent of bpb = floor + a x flops^-exponent. Two points cannot show a floor."""

    def fit(floor: float) -> tuple[float, float]:
        slope, intercept = np.polyfit(np.log(flops), np.log(bpb - floor), 1)
        return -slope, np.square(floor + np.exp(intercept) * flops**slope - bpb).sum()

    floor = 0.0
    if len(flops) > 2:
        floor = optimize.minimize_scalar(lambda floor: fit(floor)[1], bounds=(0, 0.99 * bpb.min())).x
    return floor, fit(floor)[0]


def multiplier(
    flops: np.ndarray, base: np.ndarray, at: int, variant_flops: float, variant: np.ndarray, claims: int = 1
) -> Estimate | None:
    """How many times the variant's FLOPs the base needs to match it, at size `at` of the base's ladder (sizes, seeds).

    None if the base does not improve along the ladder, or would have to be followed far past its ends.
    """

    def log_multiplier(means: np.ndarray) -> float:
        curve, target = means[:-1], means[-1]
        floor, exponent = _power_law(flops, curve)
        if (np.diff(curve) >= 0).any() or exponent <= 0 or target <= floor:
            return math.nan
        # From the base's own point, so that the curve's misfit is not taken for a gain.
        return math.log(flops[at] / variant_flops) + math.log((curve[at] - floor) / (target - floor)) / exponent

    bpb = _whole_seeds(np.vstack([base, variant]))
    reached = log_multiplier(bpb.mean(axis=-1)) + math.log(variant_flops) if bpb.size else math.nan
    if not math.log(flops.min() / REACH) <= reached <= math.log(flops.max() * REACH):
        return None
    return _jackknife(log_multiplier, bpb, claims)


def best_size(params: np.ndarray, bpb: np.ndarray, claims: int = 1) -> Estimate | None:
    """The parameters at the bottom of a parabola through one budget's (sizes, seeds). None unless it is among them."""

    def log_size(means: np.ndarray) -> float:
        curvature, slope, _ = np.polyfit(np.log(params), means, 2)
        bottom = -slope / (2 * curvature) if curvature > 0 else math.nan
        return bottom if math.log(params.min()) <= bottom <= math.log(params.max()) else math.nan

    return _jackknife(log_size, _whole_seeds(bpb), claims) if len(params) > 2 else None


def growth(flops: list[float], sizes: list[float]) -> float:
    """The exponent with which the best size follows the budget."""
    return float(np.polyfit(np.log(flops), np.log(sizes), 1)[0])
