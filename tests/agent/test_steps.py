from itertools import pairwise

import pytest

from mlbench.agent.steps import LONGEST, Cycle


def settled_lengths(turns, expected=""):
    """The numbers of turns in the steps after the cycle has settled."""
    cycle, ends = Cycle(), []
    cycle.expected |= set(expected)
    for index, actor in enumerate(turns):
        if cycle.ends_with(actor) and cycle.is_settled:
            ends.append(index)
    return {later - earlier for earlier, later in pairwise(ends)}


@pytest.mark.parametrize("cycle", ["A", "AB", "AABB", "A" * 20 + "B", "ABC", "AABCBC"])
def test_a_step_is_one_whole_cycle(cycle):
    assert settled_lengths(cycle * 200, expected=cycle) == {len(cycle)}


def test_an_actor_that_never_comes_or_came_once_is_not_waited_for():
    assert settled_lengths("A" * 3 * LONGEST, expected="AB") == {1}
    assert settled_lengths("B" + "A" * 3 * LONGEST) == {1}
