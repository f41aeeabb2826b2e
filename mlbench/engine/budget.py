"""How a time budget becomes sets, rounds and steps. Arithmetic only."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from mlbench.core.device_kinds import DeviceKind
from mlbench.core.protocol import Probe
from mlbench.results import stats

SETS = 8
_ENOUGH_SETS = 4  # for an interval that can show two steps to be the same
MOST_SETS = 16  # where they are nearly free
FEWEST_SETS_TO_STOP = 6
FEWEST_ROUNDS = 2
FEWEST_SLICES = 5  # that a point's budget is cut into
FIXED_ROUNDS = 5  # over which measure.steps is spread
MOST_STEPS = 2000  # in a slice
PROBE_SHARE = 0.1  # of the budget. A costlier probe overruns it, and takes no time from the rounds
TIMED_SHARE = 0.63  # of a sweep's wall time: further sets are started while this much stays timed
_SWEEP_S = 8  # about what a sweep spends on importing torch and on its report
# The first set runs long, so that work which a step does only now and then has time to show.
FIRST_SET_STEPS, FIRST_SET_SHARE = 1000, 0.45
# It takes more, up to this share, to get just past a number at which loops log, evaluate or save.
ROUND_STEP_COUNTS, LARGEST_FIRST_SHARE = (10, 20, 50, 100, 200), 0.75
UNEVEN_SET_SHARE = 0.85  # an uneven step needs one long run more than it needs many processes
LONE_SLICES = (
    4  # a point with no partner gains nothing from short turns, whose first steps are slow
)
IN_STEP_WITHIN = 4  # a point whose step is this near its baseline's runs the same step numbers
LONG_STEP_S = 0.1
LONG_SETTLED_WITHIN = 1.4  # long steps give few samples, so allow 40%
# A stopped loader finishes its reads and sleeps, so it begins each slice with a head start. In a
# slice this many times as long, that is worth at most 8%, and the lead-in takes up most of it.
DRAINING = 12


@dataclass
class Pace:
    """What one worker of a point is asked to do, and how long that is known to take."""

    step_s: float
    start_s: float  # the process, the build and the first step
    warmup: int
    slice_s: float
    helpers: int = 0
    first_batch_s: float = 0  # no batch of a loader took longer than this
    has_queue: bool = False  # its steps overlap on a GPU
    quickest_s: float | None = None  # of its rounds so far, which no neighbour can have lengthened

    @classmethod
    def from_probe(cls, probe: Probe, process_s: float, kind: DeviceKind) -> "Pace":
        times = probe.steps_ms
        level = stats.final_level(times[1:])
        warmup = max(1, _settled_after(times, level))
        step_s = max((fmean(times[1:]) if probe.helpers else level) / 1000, 1e-7)
        first_batch_s = probe.build_s + probe.first_step_ms / 1000
        # Later workers find the compiler's cache filled.
        start_s = process_s + first_batch_s - (probe.compile_s or 0) / 2
        has_queue = not kind.is_host and not probe.is_latency
        return cls(step_s, start_s, warmup, kind.slice_s, probe.helpers, first_batch_s, has_queue)

    @property
    def overhead_s(self) -> float:
        """The untimed seconds of one more worker."""
        return self.start_s + (self.warmup - 1) * self.step_s

    @property
    def floor_s(self) -> float:
        """The least that gives an interval, whatever the budget."""
        round_s = max(self.step_s, self.slice_s)
        return stats.FEWEST_SETS * (self.overhead_s + FEWEST_ROUNDS * round_s)

    @property
    def draining_s(self) -> float:
        """How long a slice must be for the helpers' head start not to matter."""
        return DRAINING * min(self.helpers * self.step_s, self.first_batch_s)

    def slice(self, most_s: float, stretch: float) -> tuple[int, int]:
        """The timed steps of a slice, and the untimed ones before them.

        `most_s` is the most that the budget allows a slice, and `stretch` a factor on its length.
        """
        if self.helpers and self.draining_s > self.slice_s:
            total = max(2, round(min(self.draining_s, most_s) / self.step_s))
            steps = max(1, total * 3 // 4)
            if steps > self.helpers:  # a loader's workers deliver in bursts of one batch each
                steps -= steps % self.helpers
            return steps, max(1, total - steps)
        steps = max(1, round(min(MOST_STEPS, self.slice_s / self.step_s) * stretch))
        if self.has_queue:  # which the lead-in must fill
            return max(2, steps), max(1, steps // 10)
        return steps, steps // 10  # the first after a switch are slower, as only short ones show

    def learn_warmup(self, times_ms: Sequence[float]) -> None:
        """Correct the probe's guess from a timed worker's steps, from its very first."""
        settled = _settled_after(times_ms, stats.final_level(times_ms))
        self.warmup = max(1, min(self.warmup, settled))


def _settled_after(times_ms: Sequence[float], level_ms: float) -> int:
    is_long = level_ms > 1000 * LONG_STEP_S
    within = LONG_SETTLED_WITHIN if is_long else stats.SETTLED_WITHIN
    return stats.settled_after(times_ms, level_ms, within)


def seconds_for_sets(budget_s: float, probing_s: float) -> tuple[float, float]:
    """The seconds that a group's sets get, and how many of them may go to starting workers."""
    sets_s = budget_s - min(probing_s, PROBE_SHARE * budget_s)
    untimed_s = probing_s + _SWEEP_S
    starting_s = (1 - TIMED_SHARE) * (untimed_s + sets_s) - untimed_s
    return sets_s, max(starting_s, min(budget_s / 4, 3))  # a brief sweep needs its sets too


def affordable_sets(
    done: int, left_s: float, allowance_s: float, overhead_s: float, round_s: float
) -> int:
    """How many more sets to start, each of which spends `overhead_s` before it times a step."""
    most = MOST_SETS if overhead_s < left_s / 100 or done >= SETS else SETS
    affordable = int(min(allowance_s, left_s / 2) / max(overhead_s, 1e-3))
    shortest_set_s = max((2 if done else 3) * overhead_s, overhead_s + 3 * round_s, 1e-3)
    at_a_pinch = int(left_s / shortest_set_s)
    affordable = max(affordable, min(at_a_pinch, _ENOUGH_SETS - done))
    return max(0, min(affordable, most - done))


def first_set_s(timed_s: float, sets: int, overhead_s: float, seconds_per_step: float) -> float:
    """The first set's part of `timed_s`. A step of its slowest worker adds `seconds_per_step`."""
    seconds = timed_s / sets
    if sets >= FEWEST_SETS_TO_STOP:
        seconds = max(seconds, min(FIRST_SET_SHARE * timed_s, FIRST_SET_STEPS * seconds_per_step))
    lengths_s = [(1.02 * steps - 1) * seconds_per_step for steps in ROUND_STEP_COUNTS]
    reached = [s for s in lengths_s if s <= LARGEST_FIRST_SHARE * timed_s]
    # The first of those numbers matters more than any set beyond the fewest.
    if lengths_s[0] <= LARGEST_FIRST_SHARE * (timed_s + (sets - stats.FEWEST_SETS) * overhead_s):
        reached.append(lengths_s[0])
    return max([seconds, *reached])


def spread(total: int, most_parts: int) -> list[int]:
    """As evenly as can be, with no empty part."""
    parts = min(total, most_parts)
    return [total // parts + (part < total % parts) for part in range(parts)]
