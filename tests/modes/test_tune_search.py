"""The search alone, on curves whose best and largest settings are known."""

import math
import random
from statistics import fmean

import pytest

from mlbench.modes.tune.search import Search, Setting, Trial

SIZES = range(1, 251)


def saturating(size, half=20):
    return size / (size + half)


def peaked(size, at=45):
    return size / (1 + (size / at) ** 2)


# Throughput by size and flag.
CURVES = {
    "rising": lambda size, flag: saturating(size) * (0.8 if flag else 1),
    "the slower flag wins by its larger batch": lambda s, flag: saturating(s, 200) * (1 - flag / 9),
    "flat": lambda size, flag: 1.0,
    "peaked": lambda size, flag: peaked(size) * (1.2 if flag else 1),
    "the flag moves the peak": lambda size, flag: (
        peaked(size, 90) / 4 if flag else peaked(size, 20)
    ),
    "cliff": lambda size, flag: saturating(size, 10) * (1 if size <= 48 else 0.6) * (1 + flag / 8),
    "tent": lambda size, flag: min(size / 37, 37 / size) ** 0.5 * (1 - flag / 5),
    "falling": lambda size, flag: (1 + flag / 10) / size**0.2,
}


def search_through(trial_of, shape=(2,), sizes=SIZES, **options):
    """As the tuner drives it. A race is four times as long, and so has half the noise."""
    trials = {}
    search = Search(sizes, shape, trials, **options)
    while True:
        if wave := search.next_settings():
            assert not trials.keys() & set(wave)
            trials |= {setting: trial_of(setting, 1) for setting in wave}
        elif wave := search.race():
            trials |= {setting: trial_of(setting, 0.5)._replace(has_raced=True) for setting in wave}
        else:
            return search


def planted(curve, limits, rng, noise=0.01, memory_shows=True):
    def trial_of(setting, noise_share):
        size, flag = SIZES[setting.position], setting.variant[0]
        if size > limits[flag]:
            return Trial("oom")
        memory = 0.2 + 0.8 * (size + rng.gauss(0, 0.2)) / (limits[flag] + 0.5)
        score = curve(size, flag) * math.exp(rng.gauss(0, noise * noise_share))
        return Trial("ok", score, memory if memory_shows else rng.gauss(0.01, 1e-4))

    return trial_of


@pytest.mark.parametrize("memory_shows", [True, False])
@pytest.mark.parametrize("name", CURVES)
def test_it_lands_near_the_best_with_the_exact_largest_in_25_trials(name, memory_shows):
    curve, rng, near = CURVES[name], random.Random(name), []
    for _ in range(30):
        limit = rng.randint(100, 200)
        limits = [limit, rng.choice([limit, limit + 40, 250])]
        search = search_through(planted(curve, limits, rng, memory_shows=memory_shows))
        (flag,), position = search.ranking()[0]
        best = max(curve(size, f) for f in (0, 1) for size in range(1, limits[f] + 1))
        near.append(curve(SIZES[position], flag) >= 0.97 * best and len(search.trials) <= 25)
        found = search.limit((flag,))
        assert found.is_exact and SIZES[found.fits] == limits[flag]
    assert fmean(near) >= 0.9


def test_a_clear_loser_gets_few_trials():
    trial_of = planted(lambda s, flag: peaked(s) / (1 + 9 * flag), [200, 200], random.Random(0))
    assert sum(s.variant == (1,) for s in search_through(trial_of).trials) <= 5


def test_nothing_fits_after_one_trial_of_each_variant():
    for shape in [(2,), (3, 4)]:
        search = search_through(lambda *_: Trial("oom"), shape)
        assert search.ranking() == []
        assert [setting.position for setting in search.trials] == [0] * math.prod(shape)


def test_a_batch_of_one_that_fails_does_not_end_the_search():
    trial_of = planted(lambda size, flag: saturating(size), [99], random.Random(0), noise=0)
    search = search_through(lambda s, n: trial_of(s, n) if s.position else Trial("failed"), (1,))
    assert SIZES[search.ranking()[0].position] == 99


def test_many_keys_are_changed_one_at_a_time():
    wanted = (1, 0, 2, 1, 37)

    def trial_of(setting, _):
        misses = sum(abs(a - b) ** 0.5 for a, b in zip(setting.variant, wanted, strict=True))
        return Trial("ok", peaked(SIZES[setting.position]) * 0.9**misses)

    search = search_through(trial_of, (2, 2, 3, 2, 100))
    best = search.ranking()[0]
    assert best.variant == wanted and peaked(SIZES[best.position]) > 0.97 * peaked(45)
    assert len(search.trials) < 200  # of 600,000


def test_the_fewest_steps_within_the_drift_limit_are_found():
    def trial_of(setting, _):
        steps = setting.position + 1
        return Trial("ok" if steps >= 7 else "drifts", 1 / steps)

    search = search_through(trial_of, (), range(1, 51), wants_largest=False)
    assert search.ranking()[0] == Setting((), 6)
