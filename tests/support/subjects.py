"""Workloads with known answers and known faults, written as a user would."""

import ctypes
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn

import mlbench


def spin(ms):
    end = time.perf_counter() + ms / 1000
    while time.perf_counter() < end:
        pass


def mib(size):
    return torch.ones(size * 2**18)


class Spin:
    def __init__(self, ms=2, samples=1):
        self.ms, self.counts = ms, {"samples": samples}

    def step(self):
        with mlbench.phase("first"):
            spin(self.ms / 4)
        with mlbench.phase("second"):
            spin(3 * self.ms / 4)


class Holds:
    def __init__(self, more=0, first=0, tag=None):
        self.held, self.more, self.first = mib(32), more, first

    def step(self):
        mib(self.more + self.first)
        self.first = 0


class HoldsWithOutput(Holds):
    def output(self):
        return mib(16)


class FusedAdamW:
    def __init__(self, clears):
        self.layer = nn.Linear(2048, 2048, bias=False)
        self.optimizer = torch.optim.AdamW(self.layer.parameters(), fused=True)
        self.row, self.clears = torch.randn(1, 2048), clears

    def step(self):
        if self.clears == "before":
            self.optimizer.zero_grad()
        self.layer(self.row).sum().backward()
        self.optimizer.step()
        if self.clears == "after":
            self.optimizer.zero_grad()


class Periodic:
    def __init__(self, every, offset=0):
        self.every, self.steps = every, offset

    def step(self):
        with mlbench.phase("main"):
            spin(4)
        if self.steps % self.every == 0:
            with mlbench.phase("rare", every=self.every):
                mib(8)
                spin(40)
        self.steps += 1


class Watched:
    """Says whether a profiler was on in any step of the worker that reports."""

    def __init__(self):
        self.profiled = []

    def step(self):
        self.profiled.append(torch.autograd._profiler_enabled() or sys.getprofile() is not None)

    def facts(self):
        return {"profiled": any(self.profiled), "worker": os.getpid()}


class Linear:
    task_keys = ("rows",)

    def __init__(self, device, precision, rows=4, offset=0.0):
        self.layer = precision.cast(nn.Linear(16, 8)).to(device)
        self.x = torch.randn(rows, 16, device=device)
        self.precision, self.offset = precision, offset

    def step(self):
        with mlbench.phase("forward"):
            self.output()
        with torch.no_grad():  # as training would, so that a late output() would show
            self.layer.weight += 0.01

    def output(self):
        with torch.no_grad(), self.precision.autocast():
            return self.layer(self.x).float() + self.offset


class IgnoresPrecision:
    def __init__(self, precision):
        pass

    def step(self):
        pass


class Compiled:
    def __init__(self, grows):
        self.function = torch.compile(lambda x: x + 1, backend=self.backend, dynamic=False)
        self.size, self.grows, self.compiled = 1, grows, 0

    def backend(self, graph, inputs):
        self.compiled += 1
        return graph

    def step(self):
        torch._dynamo.config.recompile_limit = 1000
        self.function(torch.ones(self.size))
        self.size += self.grows


class Caches:
    """Stands for a compiler: slow once, unless an earlier process left its cache."""

    def __init__(self):
        self.file = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "kernel")
        self.function = torch.compile(lambda x: x + 1, backend=self.backend)

    def backend(self, graph, inputs):
        if not self.file.exists():
            print("cache miss")
            spin(100)
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self.file.touch()
        return graph

    def step(self):
        self.function(torch.ones(1))


class Untidy:
    def __init__(self, fault):
        self.fault, self.kept = fault, []

    def step(self):
        with mlbench.phase("marked"):
            pass
        if self.fault == "gap":
            spin(2)
        if self.fault == "leak":
            self.kept.append(mib(1))


class Faulty:
    def __init__(self, fault, marker=None):
        self.fault, self.marker, self.steps = fault, marker, 0
        if fault == "constructor":
            raise KeyError("planted in the constructor")
        if fault == "skip":
            raise mlbench.Skip("not here")
        if fault == "chatty":
            print("noise on stdout")
            threading.Thread(target=time.sleep, args=[600]).start()
            loader = torch.utils.data.DataLoader(range(10**6), num_workers=1)
            self.batches = iter(loader)

    def step(self):
        self.steps += 1
        spin(1)
        timed = not torch.autograd._profiler_enabled() and self.steps > 2
        if self.fault == "raise":
            raise RuntimeError("planted in the step")
        if self.fault == "kill" or (self.fault == "mid_round" and timed):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "exit":
            sys.exit(7)
        if self.fault == "hang":
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            if self.marker:
                Path(self.marker).write_text(f"{os.getpid()} {child.pid}")
            time.sleep(600)
        if self.fault == "impossible":
            torch.empty(2**50, dtype=torch.uint8)
        if self.fault == "large":
            mib(600)
        if self.fault == "chatty":
            next(self.batches)
            print("noise on stderr", file=sys.stderr)


class Helped:
    """Hands work to a helper on each step, and logs the step."""

    def __init__(self, helper):
        self.helper, self.log = helper, []
        self.work = queue.Queue(maxsize=6 if helper == "bounded" else 0)
        if helper == "loader":
            self.batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=2))
        else:
            threading.Thread(target=self.serve, daemon=True).start()
            time.sleep(0.05)

    def serve(self):
        while True:
            time.sleep(self.work.get())
            self.work.task_done()

    def step(self):
        self.log.append(None)
        if self.helper == "loader":
            next(self.batches)
        elif self.helper != "idle":
            self.work.put(0.03 if self.helper == "unbounded" else 0.005)
        if self.helper == "awaited":
            self.work.join()
        time.sleep(0.001)


class AsksTheDriver:
    def step(self):
        pass

    def facts(self):
        return {"asks_nvml": torch.cuda._nvml_based_avail()}


class PicksItsDevice:
    def __init__(self, kind):
        self.matrix = torch.ones(64, 64, device=kind)

    def step(self):
        self.matrix @ self.matrix


class LatePeak:
    """It holds 1 MiB in a step, and `mib` in its hundredth."""

    def __init__(self, mib=40):
        self.mib, self.steps = mib, 0

    def step(self):
        self.steps += 1
        torch.ones((self.mib if self.steps == 100 else 1) * 2**18)


class Filling:
    """It keeps a tenth of a MiB from every step."""

    def __init__(self, ms):
        self.ms, self.kept = ms, []

    def step(self):
        time.sleep(self.ms / 1000)
        self.kept.append(torch.ones(2**18 // 10))


class Timed:
    """It computes for 150 ms by the clock, and then sleeps."""

    def __init__(self, sleep_ms):
        self.sleep_ms, self.continued = sleep_ms, []
        signal.signal(signal.SIGCONT, lambda *_: self.continued.append(None))

    def step(self):
        self.continued.clear()
        end = time.perf_counter() + 0.15
        while time.perf_counter() < end:
            pass
        self.interruptions = len(self.continued)
        time.sleep(self.sleep_ms / 1000)

    def facts(self):
        return {"interruptions": self.interruptions, "cores": len(os.sched_getaffinity(0))}


class SlowFirst:
    seconds = 0.3

    def step(self):
        time.sleep(self.seconds)
        self.seconds = 0
