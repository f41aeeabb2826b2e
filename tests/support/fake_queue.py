"""A device whose work runs behind the host, on a made-up clock."""

from stepping import Timer

from mlbench.worker.devices import Cpu


class Queue(Cpu):
    """Work is only queued, and the clock sees it when the device is waited for."""

    def __init__(self, marks_wait, toll=0.0):
        super().__init__()
        self.marks_wait, self.toll = marks_wait, toll
        self.now = self.queued = 0.0
        self.waits = 0

    def work(self, ms):
        self.queued += ms / 1000

    def synchronize(self):
        self.now, self.queued, self.waits = self.now + self.queued + self.toll, 0.0, self.waits + 1

    def mark(self):
        if self.marks_wait:
            self.synchronize()
        return self.now + self.queued  # an event's time is that at which the queue reaches it

    def timer(self, step, latency=False):
        return Timer(step, self, latency, clock=lambda: self.now)
