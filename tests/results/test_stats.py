import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from places import ROOT
from simulation import WORLDS, looks, shares

import mlbench
from mlbench.results import comparison, stats
from mlbench.results.schema import Round, TimedSet, Timing
from mlbench.results.stats import Estimate

TIMES = st.lists(st.lists(st.floats(1e-3, 1e4), min_size=2, max_size=6), min_size=3, max_size=8)
QUICK = settings(max_examples=60, derandomize=True, deadline=None)


def timing(sets, pairing="tight", stalled=lambda ms: False, load=1):
    def one(times):
        return [
            Round(
                at_s=0,
                first_step=index,
                steps=1,
                step_ms=ms,
                phases_ms={},
                load=load * stalled(ms),
                waited=0.75 * stalled(ms),
            )
            for index, ms in enumerate(times)
        ]

    return Timing(
        pairing=pairing, sets=[TimedSet(pid=0, warmup_ms=[], rounds=one(s)) for s in sets]
    )


def ratio(own, other, pairing="tight"):
    return comparison.ratio(timing(own, pairing), timing(other, pairing))


def interval(sets, **options):
    found = stats.estimate(1, [np.array(one, float) for one in sets], **options)
    return math.log(found.high / found.value)


T_2, T_3, T_9 = 4.302653, 3.182446, 2.262157  # Student's t at 95%, by degrees of freedom


def test_sets_that_agree_give_t_on_the_rounds_and_on_the_prior_offset():
    # 12 rounds in 3 sets: 9 degrees of freedom, and a variance of 12/9 × 0.01².
    expected = math.hypot(T_9 * 0.01 / 3, T_3 * 0.015 / 3)
    assert interval([[0.01, -0.01] * 2] * 3) == pytest.approx(expected)


def test_the_sets_own_offsets_are_pulled_towards_the_prior():
    moderated = (0.015**2 + 2 * 0.1**2) / 3
    sets = [[-0.1] * 2, [0] * 2, [0.1] * 2]
    assert interval(sets) == pytest.approx(T_3 * math.sqrt(moderated / 3))


def test_loose_pairing_trusts_the_sets_alone():
    sets = [[-0.1] * 2, [0] * 2, [0.1] * 2]
    assert interval(sets, paired=False) == pytest.approx(T_2 * 0.1 / 3**0.5)
    assert ratio([[2, 2]] * 2, [[1, 1]] * 2, "loose") == (pytest.approx(2), None, None)


def test_one_process_gives_no_interval():
    assert ratio([[2.0] * 100], [[1.0] * 100]) == (pytest.approx(2), None, None)


def test_the_ratio_is_of_the_means():
    assert ratio([[20, 20, 20, 100]] * 3, [[25] * 4] * 3).value == pytest.approx(1.6)


@pytest.mark.parametrize(("load", "expected"), [(1, 1), (0, 1.75)])
def test_a_wait_for_a_core_is_set_aside_only_if_a_neighbour_ran(load, expected):
    own = timing([[10, 10, 10, 40]] * 4, stalled=lambda ms: ms == 40, load=load)
    assert comparison.ratio(own, timing([[10] * 4] * 4)).value == pytest.approx(expected)


def test_a_machine_that_is_always_busy_still_gets_an_answer():
    own, other = (timing([[ms] * 4] * 3, stalled=lambda _: True) for ms in (30, 20))
    assert stats.verdict(comparison.ratio(own, other)) == "slower"


@pytest.mark.parametrize(("outliers", "expected"), [(2, 1), (12, 1.03)])
def test_stray_outliers_stay_in_the_interval_and_many_on_one_side_count(outliers, expected):
    slow = 20 + 0.03 * 20 * 60 / outliers  # 3% of the mean
    found = ratio([[slow] * (outliers // 2) + [20] * (30 - outliers // 2)] * 2, [[20] * 30] * 2)
    assert found.value == pytest.approx(expected, abs=0.001) and found.low < 1.03 < found.high


def test_two_wild_rounds_do_not_weigh_as_much_as_eighty():
    found = ratio([[20] * 80, [20, 40]], [[20] * 80, [20, 20]])  # equal weights would give 1.25
    assert found.low < 1 < found.value < 1.05 and found.high < 1.1


@pytest.mark.parametrize("name", ["reads-0.07", "reads-0.73"])
def test_saved_sweeps_of_equal_steps_beside_a_neighbour(name):
    _, row = mlbench.load(ROOT / "tests/fixtures/stalls" / name).itertuples()
    assert row.ratio == pytest.approx(1, abs=0.03) and row.ratio_low < 1 < row.ratio_high
    assert 15 < row.step_ms < 26


def test_coverage_on_replayed_timings(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from calibration import replay

    assert replay.coverage(sorted((ROOT / "tests/fixtures/stalls").iterdir()), 300) >= 0.93


@pytest.mark.parametrize("is_seen", [True, False], ids=["a neighbour's", "a hypervisor's"])
def test_stalls_on_both_sides_do_not_let_a_slower_mean_pass(is_seen):
    rng, passes = np.random.default_rng(0), 0
    for _ in range(200):
        # One step in 20 takes 2.5 times as long: a mean of 1.075. A stall is marked by its size.
        sides = [1 + 1.5 * (rng.random((4, 60)) < share) for share in (0.05, 0)]
        sides = [side * rng.normal(1, 0.02, (4, 60)) for side in sides]
        sides = [side + 3 * (rng.random((4, 60)) < 0.1) for side in sides]
        own, other = (timing(s.tolist(), stalled=lambda ms: is_seen and ms > 3) for s in sides)
        passes += comparison.ratio(own, other).high <= 1.05
    assert passes < 0.05 * 200


@pytest.mark.parametrize(
    ("found", "verdict"),
    [
        ((0.920, 0.870, 0.972), "faster"),
        ((1.02, 1.011, 1.029), "slower"),
        ((1.0, 0.972, 1.029), "same"),
        ((1.008, 1.002, 1.014), "same"),
        ((0.98, 0.955, 1.005), "unclear"),
        ((2, None, None), "unclear"),
    ],
)
def test_verdict(found, verdict):
    assert stats.verdict(Estimate(*found)) == verdict


@pytest.mark.parametrize("sets", [2, 3, 4, 8])
@pytest.mark.parametrize("offset", [0.003, 0.01, 0.02])
def test_coverage_with_per_process_offsets(sets, offset):
    rng, found = np.random.default_rng(0), []
    for _ in range(1500):
        deviations = rng.normal(0, offset * 2**0.5, (sets, 1)) + rng.normal(0, 0.02, (sets, 6))
        found.append(stats.estimate(1, list(deviations)))
    assert shares(found)[0] >= 0.93


def test_stopping_early_and_adding_three_times_keep_coverage(tmp_path):
    rng = random.Random(0)
    worlds = [WORLDS[name]._replace(seconds=6) for name in ("0.5 s, 1% noise", "1.5 s, 5% noise")]
    worlds = [world._replace(offset=offset) for world in worlds for offset in (0.005, 0.02)]
    runs = [looks(world, rng, 3, tmp_path) for world in worlds for _ in range(60)]
    assert max(map(len, runs)) == 4
    for estimates in ([run[0] for run in runs], [run[-1] for run in runs]):
        assert shares(estimates)[0] >= 0.93


def test_stopping_looks_at_the_width_alone():
    assert not stats.narrow_enough([Estimate(3, 2.5, 3.6)], 0.01)
    assert not stats.narrow_enough([Estimate(1, 1, 1), Estimate(1, None, None)], 0.01)
    assert stats.narrow_enough([Estimate(1, 0.996, 1.004)], 0.01)


@QUICK
@given(TIMES, st.floats(0.01, 100))
def test_a_planted_factor_is_recovered_whatever_the_load(times, factor):
    scaled = [[factor * time for time in rounds] for rounds in times]
    assert ratio(scaled, times).value == pytest.approx(factor)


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
