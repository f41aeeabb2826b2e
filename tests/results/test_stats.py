import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import WORLDS, looks, shares

from mlbench.results import comparison, stats
from mlbench.results.schema import Round, TimedSet, Timing
from mlbench.results.stats import Estimate

TIMES = st.lists(st.lists(st.floats(1e-3, 1e4), min_size=2, max_size=6), min_size=3, max_size=8)
QUICK = settings(max_examples=60, derandomize=True, deadline=None)


def timing(sets, pairing="tight", waited=None):
    def one(times):
        return [
            Round(
                at_s=0,
                first_step=0,
                steps=1,
                step_ms=ms,
                phases_ms={},
                load=0,
                waited=waited and waited(ms),
            )
            for ms in times
        ]

    return Timing(
        pairing=pairing, sets=[TimedSet(pid=0, warmup_ms=[], rounds=one(s)) for s in sets]
    )


def ratio(own, other, pairing="tight"):
    return comparison.ratio(timing(own, pairing), timing(other, pairing))


def interval(sets, **options):
    sizes = [len(one) for one in sets]
    owners = np.repeat(np.arange(len(sets)), sizes)
    found = stats.estimate(
        1, stats.Rounds(np.concatenate(sets), np.ones(sum(sizes)), owners), **options
    )
    return math.log(found.high / found.value)


def test_sets_that_agree_give_students_t_on_the_rounds():
    # 12 rounds in 3 sets: 9 degrees of freedom, and a variance of 12/9 × 0.01².
    assert interval([[0.01, -0.01] * 2] * 3) == pytest.approx(2.262157 * 0.01 / 3)


def test_sets_that_differ_a_little_give_students_t_on_the_sets():
    t = 0.9625 * (2 / (1 - 0.9625**2)) ** 0.5  # at 96.25%, in the closed form for 2 degrees
    assert interval([[-0.01] * 2, [0] * 2, [0.01] * 2]) == pytest.approx(t * 0.01 / 3**0.5)


def test_two_sets_allow_for_the_assumed_offset_or_for_their_own():
    assert interval([[0.0, 0.0]] * 2) == pytest.approx(1.959964 * 0.03 / 2**0.5)
    assert interval([[-0.1] * 2, [0.1] * 2]) == pytest.approx(3 * 0.1)


def test_loose_pairing_trusts_the_sets_alone():
    sets = [[-0.1] * 2, [0] * 2, [0.1] * 2]
    assert interval(sets, paired=False) == pytest.approx(4.302653 * 0.1 / 3**0.5)
    assert ratio([[2, 2]] * 2, [[1, 1]] * 2, "loose") == (pytest.approx(2), None, None)


def test_one_process_gives_no_interval():
    assert ratio([[2.0] * 100], [[1.0] * 100]) == (pytest.approx(2), None, None)


def test_the_ratio_is_of_the_means():
    assert ratio([[20, 20, 20, 100]] * 3, [[25] * 4] * 3).value == pytest.approx(1.6)


def test_rounds_that_waited_for_a_core_count_for_less():
    own = timing([[10, 10, 10, 40]] * 4, waited=lambda ms: 0.75 * (ms == 40))
    assert comparison.ratio(own, timing([[10] * 4] * 4)).value == pytest.approx(1, abs=0.03)
    own.helpers = 1  # whose cores it may have waited for, which is its own cost
    assert comparison.ratio(own, timing([[10] * 4] * 4)).value == pytest.approx(1.75)


@pytest.mark.parametrize(
    ("value", "half_width", "verdict"),
    [
        (0.98, 0.009, "faster"),
        (1.02, 0.009, "slower"),
        (1.0, 0.029, "same"),
        (1.012, 0.008, "same"),
        (0.98, 0.02, "unclear"),
        (1.13, 0.1, "unclear"),  # the interval starts at 1.027, which is too near for its width
        (1.16, 0.1, "slower"),
    ],
)
def test_verdict(value, half_width, verdict):
    found = Estimate(value, value / (1 + half_width), value * (1 + half_width))
    assert stats.verdict(found) == verdict
    assert stats.verdict(Estimate(value, None, None)) == "unclear"


@pytest.mark.parametrize("sets", [2, 3, 4, 8])
@pytest.mark.parametrize("offset", [0.003, 0.01, 0.02])
def test_coverage_with_per_process_offsets(sets, offset):
    rng, owners = np.random.default_rng(0), np.repeat(np.arange(sets), 6)
    found = []
    for _ in range(1500):
        deviations = rng.normal(0, offset * 2**0.5, sets)[owners] + rng.normal(0, 0.02, 6 * sets)
        found.append(stats.estimate(1, stats.Rounds(deviations, np.ones(6 * sets), owners)))
    covered, different = shares(found)
    assert covered >= 0.93 and different <= 0.02


def test_stopping_early_and_adding_three_times_keep_coverage(tmp_path):
    rng = random.Random(0)
    worlds = [WORLDS[name]._replace(seconds=6) for name in ("0.5 s, 1% noise", "1.5 s, 5% noise")]
    worlds = [world._replace(offset=offset) for world in worlds for offset in (0.005, 0.02)]
    runs = [looks(world, rng, 3, tmp_path) for world in worlds for _ in range(60)]
    assert max(map(len, runs)) == 4
    for estimates in ([run[0] for run in runs], [run[-1] for run in runs]):
        covered, different = shares(estimates)
        assert covered >= 0.93 and different <= 0.02


def test_stopping_looks_at_the_width_alone():
    assert not stats.narrow_enough([Estimate(3, 2.5, 3.6)], 0.01)
    assert not stats.narrow_enough([Estimate(1, 1, 1), Estimate(1, None, None)], 0.01)
    assert stats.narrow_enough([Estimate(1, 0.996, 1.004)], 0.01)


@QUICK
@given(TIMES, st.floats(0.01, 100))
def test_a_planted_factor_is_recovered_whatever_the_load(times, factor):
    scaled = [[factor * time for time in rounds] for rounds in times]
    assert ratio(scaled, times) == pytest.approx((factor,) * 3)


@QUICK
@given(TIMES, st.randoms(use_true_random=False))
def test_swapping_the_sides_inverts_the_estimate(times, rng):
    other = [[rng.uniform(1, 9) for _ in rounds] for rounds in times]
    estimate = ratio(times, other)
    assert estimate.low <= estimate.value <= estimate.high
    assert ratio(other, times) == pytest.approx(estimate.inverse())


def test_settling():
    assert stats.settled_after([9, 9, 9, 4, 4, 4, 4], level=4) == 3
    assert stats.settled_after([9, 4, 9, 9, 4, 4], level=4) == 4  # one lucky step is not enough
