"""The arithmetic of timing, on a fake clock and fake devices."""

import pytest
from fake_queue import Queue

import mlbench


def two_phases(device):
    def step():
        with mlbench.phase("forward"):
            device.work(3)
        with mlbench.phase("backward"):
            device.work(7)

    return step


@pytest.mark.parametrize("marks_wait", [False, True], ids=["events", "waits"])
def test_each_phase_gets_its_own_queued_work(marks_wait):
    device = Queue(marks_wait)
    device.work(500)  # left over from the build
    timed = device.timer(two_phases(device)).time(4)
    assert timed.step_ms == pytest.approx(10)
    assert timed.phases_ms == pytest.approx({"forward": 3, "backward": 7})


@pytest.mark.parametrize("marks_wait", [False, True], ids=["events", "waits"])
def test_the_phase_split_does_not_slow_the_headline(marks_wait):
    device = Queue(marks_wait, toll=0.001)
    timer = device.timer(two_phases(device))
    plain, split = (timer.time(10, split=flag).step_ms for flag in (False, True))
    assert plain == split == pytest.approx(10.1 if marks_wait else 10)


@pytest.mark.parametrize("steps", [1, 2, 7])
@pytest.mark.parametrize("latency", [False, True])
def test_the_block_size_does_not_change_the_step(steps, latency):
    device = Queue(False)
    timed = device.timer(two_phases(device), latency).time(steps, lead_in=1)
    assert timed.step_ms == pytest.approx(10)
    assert timed.calls_ms == (pytest.approx([10] * steps) if latency else None)


def test_training_waits_at_the_ends_of_a_block_and_latency_on_every_call():
    for latency, waits in ((False, 2), (True, 8)):
        device = Queue(False)
        device.timer(two_phases(device), latency).time(7)
        assert device.waits == waits


def test_nested_phases_are_exclusive_and_periodic_work_is_kept_apart():
    device, steps = Queue(False), iter(range(99))

    def step():
        with mlbench.phase("outer"):
            device.work(1)
            with mlbench.phase("inner"):
                device.work(2)
        if next(steps) % 4 == 0:
            with mlbench.phase("rare", every=4), mlbench.phase("inner"):
                device.work(20)

    timed = device.timer(step).time(8)
    assert timed.step_ms == pytest.approx(3)
    assert timed.phases_ms == pytest.approx({"outer": 1, "inner": 2})
    assert timed.periodic_ms == {"rare": pytest.approx([20, 20])}


def test_a_phase_does_nothing_outside_a_measurement():
    device = Queue(marks_wait=True)

    def step():
        raise KeyError

    timer = device.timer(step)
    with pytest.raises(KeyError):  # even a measurement that ends badly stops listening
        timer.time(1)
    waits = device.waits
    with mlbench.phase("anything", every=3):
        device.work(5)
    assert (device.waits, device.queued, timer.every) == (waits, 0.005, {})


class Overlapping(Queue):
    """The device works through its queue while the host goes on."""

    done_at = 0.0

    def work(self, ms):
        self.done_at = self.mark() + ms / 1000

    def synchronize(self):
        self.now = self.mark()

    def mark(self):
        return max(self.now, self.done_at)


@pytest.mark.parametrize(("host_ms", "device_ms"), [(60, 100), (100, 60)])
@pytest.mark.parametrize("steps", [1, 3])
def test_the_hosts_work_overlaps_the_devices_as_in_a_long_run(host_ms, device_ms, steps):
    device = Overlapping(False)

    def step():
        device.now += host_ms / 1000
        device.work(device_ms)

    assert device.timer(step).time(steps, lead_in=1).step_ms == pytest.approx(100)


def test_work_on_another_stream_is_not_missed():
    device = Queue(False)
    device.mark = lambda: device.now
    assert device.timer(lambda: device.work(10)).time(4, lead_in=1).step_ms == pytest.approx(10)
