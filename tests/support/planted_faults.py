"""The check's workloads, each of which first breaks a part of mlbench in its own worker."""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from mlbench.core.errors import Skip
from mlbench.worker import flops, instance, link
from mlbench.worker.devices import Cpu
from mlbench.worker.precision import Precision
from mlbench.worker.timing import Timer
from mlbench.workloads import known


class Queue:
    """A device that runs behind the host, on a made-up clock. A launch has a fixed cost."""

    now = done_at = 0.0

    def launch(self, left, right, out):
        self.now += 1e-4
        self.done_at = max(self.done_at, self.now) + 1e-5 * len(left)

    def wait(self):
        self.now = self.event()

    def event(self):
        return max(self.now, self.done_at)


class Queued(known.QueuedProducts):
    """No fault: the real timer, against the queue."""

    def __init__(self, device, size, rows):
        super().__init__(device, size, rows)
        queue = Queue()
        torch.mm = queue.launch
        instance.Timer = partial(Timer, clock=lambda: queue.now)
        Cpu.synchronize = lambda _: queue.wait()
        Cpu.mark = lambda _: queue.event()
        self.plant(queue)

    def plant(self, queue):
        pass


class NeverWaits(Queued):
    def plant(self, queue):
        Cpu.synchronize = lambda _: None
        Cpu.mark = lambda _: queue.now


class PhasesOnTheHost(Queued):
    def plant(self, queue):
        enter, leave = Timer.__enter__, Timer.__exit__

        def on_host(method):
            def marked(timer, *error):
                mark, timer._mark = timer._mark, lambda: queue.now
                method(timer, *error)
                timer._mark = mark

            return marked

        Timer.__enter__, Timer.__exit__ = on_host(enter), on_host(leave)


class PeakIsWhatIsLeft(known.TwoTensors):
    def __init__(self, device, held_mib, brief_mib):
        super().__init__(device, held_mib, brief_mib)
        watch = Cpu.watch_memory

        @contextmanager
        def watch_only_the_end(cpu):
            with watch(cpu) as usage:
                yield usage
            usage.peak = usage.live

        Cpu.watch_memory = watch_only_the_end


class MultiplyAddAsOne(known.OblongProduct):
    def __init__(self, device, rows, inner, columns):
        super().__init__(device, rows, inner, columns)
        flops._FORMULAS["mm"] = lambda result, left, right: result.numel() * len(right)


class OomUnrecognised(known.Allocation):
    def __init__(self, device, size):
        super().__init__(device, size)
        link.HOST_IS_FULL = ()


class NextPointBreaks(known.Allocation):
    def step(self):
        super().step()
        raise RuntimeError("the device is in a bad state")


class NoAutocast(known.TypedProduct):
    def step(self):
        torch.autocast = lambda *_, **__: nullcontext()
        super().step()


class NoCast(known.TypedProduct):
    def __init__(self, device, precision):
        Precision.cast = lambda self, module: self.called.add("cast") or module
        super().__init__(device, precision)


class RoundsFp32(known.TypedProduct):
    def step(self):
        self.rows = self.rows.half().float()  # TF32 has the mantissa of fp16
        super().step()


class LacksBf16(known.TypedProduct):
    def __init__(self, device, precision):
        if precision.autocast_dtype is torch.bfloat16:
            raise Skip("this device has no bf16")
        super().__init__(device, precision)
