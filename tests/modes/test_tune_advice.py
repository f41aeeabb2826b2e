"""Which changes `tune` tries on a script, and which it keeps."""

import pytest

from mlbench.modes.tune.advice import Sight, Try, combined, next_changes, winners

PLAIN = {
    "precision": "fp32",
    "compile": False,
    "apply.optimizer": "plain",
    "apply.num_workers": 0,
    "apply.persistent_workers": False,
    "apply.pin_memory": False,
    "apply.detect_anomaly": False,
}
FUSED, BF16 = {"apply.optimizer": "fused"}, {"precision": "bf16"}


def sight(ran=None, device="cpu", hardware=(), **shares):
    return Sight(PLAIN | (ran or {}), shares, device, 2, hardware)


def workers(count):
    return {"apply.num_workers": count, "apply.persistent_workers": True}


def tried(change, ratio, number=0, width=0.02, **more):
    interval = ratio and (ratio, ratio - width, ratio + width)
    return Try(change=change, round=number, point="", ratio=interval, **more)


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        (sight(forward=1), []),
        (sight(data=0.75), [workers(4), workers(2)]),
        (sight({"apply.num_workers": 2}, data=0.5), [workers(5)]),
        (sight(optimizer=0.3), [FUSED]),
        (sight({"apply.detect_anomaly": True}), [{"apply.detect_anomaly": False}]),
        (sight({"apply.channels_last": False}), [{"apply.channels_last": True}]),
        (sight(hardware=["bf16"]), [BF16]),
        (sight({"precision": "bf16"}, hardware=["bf16"]), []),
        (sight(device="cuda"), [{"precision": "fp16"}]),
    ],
)
def test_it_tries_only_what_it_saw_a_use_for(seen, expected):
    assert next_changes(seen, [], [], 0) == expected


def test_a_key_that_the_user_set_is_left_alone():
    assert next_changes(sight(forward=1), [], [], 2) == [{"compile": True}]
    assert next_changes(sight(forward=1), [], ["compile"], 2) == []


@pytest.mark.parametrize(
    ("earlier", "expected"),
    [
        (tried(FUSED, 0.95, width=0.1), [FUSED]),
        (tried(FUSED, 1.2), []),
        (tried(FUSED, None, objection="skipped"), [{"apply.optimizer": "foreach"}]),
    ],
)
def test_a_later_round_goes_by_the_earlier(earlier, expected):
    assert next_changes(sight(optimizer=0.3), [earlier], [], 1) == expected


def test_it_keeps_the_best_of_each_key_that_is_shown_to_help():
    tries = [
        tried(workers(2), 0.7),
        tried(workers(4), 0.5),
        tried(BF16, 0.4, objection="it drifts"),
        tried(FUSED, 0.9, width=0.2),
        tried({"compile": True}, 0.8, number=1),
    ]
    assert winners([tried(FUSED, 0.97, width=0.05, phase_gain=0.06)])
    assert combined(winners(tries)) == workers(4) | {"compile": True}
