"""A script's drift, from the first steps of its runs."""

import pytest

from mlbench.core.protocol import FirstSteps
from mlbench.engine.script_drift import OTHER_BATCHES, drift


def run(outputs, batches=(1, 2)):
    return FirstSteps(list(outputs), list(batches), {}, [], [])


def test_it_stands_beside_the_scripts_own():
    found = drift(run([3, 5]), [run([3, 4]), run([3.5, 4], [1, 2, 3])], is_change=True)
    assert found.values == pytest.approx({"drift_max": 1, "drift_rel": 0.2, "drift_own": 0.1})
    assert drift(run([3]), [run([3])], is_change=True).values["drift_own"] is None


@pytest.mark.parametrize(
    ("own", "repeat", "why"),
    [
        (run([3, 4], [1, 9]), run([3, 4]), OTHER_BATCHES),
        (run([3, 4], [1, 9]), run([3, 4], [1, 8]), "differ between two runs"),
        (run([3, None]), run([3, 4]), "not finite"),
        (run([3]), run([3, 4]), "another number"),
    ],
)
def test_what_cannot_be_compared_has_a_reason(own, repeat, why):
    found = drift(own, [run([3, 4]), repeat], is_change=True)
    assert found.values["drift_rel"] is None and why in found.reasons["drift"]


def test_another_revision_may_draw_other_batches():
    assert drift(run([2], [9]), [run([1])], is_change=False).values["drift_rel"] == 1
