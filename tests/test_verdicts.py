"""The statistics of tools/verdicts.py, on simulated runs whose truth is known."""

import functools
import types

import compare
import numpy as np
import pytest
import verdicts

NOTHING = None, None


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
    def run(arm, seed):
        return types.SimpleNamespace(bpb=2 + 0.03 * abs(arm[-1]) + rng.normal(0, 0.02))

    monkeypatch.setattr(compare, "Run", run)
    for trial in range(1000):
        sweeps = [[(trial, side, value) for value in (-1, 0, 1)] for side in range(2)]
        bpb = [[compare.choose(sweep, seed).bpb for seed in range(8)] for sweep in sweeps]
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
        return verdicts.multiplier(flops, law(flops, floor), at, cost * flops[at], law(gain * flops[at], floor), 1)

    assert found(0, 5)[0] == pytest.approx(5, rel=1e-3)
    assert found(top, 1.5, cost=2)[0] == pytest.approx(0.75, rel=1e-3)
    holed = law(flops, floor)
    holed[top, 0] = np.nan
    assert verdicts.multiplier(flops, holed, 0, flops[0], law(5 * flops[0], floor), 1)[0] == pytest.approx(5, rel=1e-3)
    assert found(top, 5) == found(0, 0.2) == NOTHING
    assert verdicts.multiplier(flops, law(flops)[::-1], 0, flops[0], law(flops[0]), 1) == NOTHING


def test_the_multipliers_interval_covers_it():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(100):
        bpb = law([*FLOPS, 1.5e13]) + rng.normal(0, 0.005, (4, 4))
        low, high = verdicts.multiplier(FLOPS, bpb[:3], 1, 1e13, bpb[3], 1)[1]
        covered += low <= 1.5 <= high and high / low < 1.5
    assert covered >= 88


def test_iso_flop_fits_recover_the_best_size_and_only_between_the_sizes():
    def bpb(params, flops):  # least at params = sqrt(flops / 6)
        return (1 + 40 * params**-0.3 + 40 * (flops / 6 / params) ** -0.3)[:, None] * np.ones(2)

    params, budgets = 1e6 * 2.0 ** np.arange(-2, 3), [6e12, 24e12]
    best = [verdicts.best_size(params, bpb(params, flops), 1)[0] for flops in budgets]
    assert best == pytest.approx([1e6, 2e6], rel=0.02)
    assert verdicts.best_size(params, bpb(params, 6e14), 1) == NOTHING
    assert verdicts.best_size(params[:2], bpb(params[:2], 6e12), 1) == NOTHING
