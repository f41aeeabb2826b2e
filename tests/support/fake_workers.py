"""Workers that answer the protocol from a formula, and move a fake clock as they do."""

import json
from itertools import count
from pathlib import Path

from mlbench.core import protocol
from mlbench.core.protocol import Columns, Failure
from mlbench.launch import host
from mlbench.launch.launcher import Launcher

MIB, GIB = 2**20, 2**30


class FakeServer(Launcher):
    """Starts no process. A test replaces `step_ms` or `before` to plant what it needs."""

    scratch = None

    def __init__(self, scratch):
        super().__init__()
        self.scratch = scratch
        self.now = self.busy_s = 0.0
        self.memory = host.Memory(8 * GIB, 8 * GIB)
        self.neighbour_cores = 0
        self.build_s = 0.05
        self.helpers = self.backlog = 0
        self.imports = {}
        self.cards, self.torch = [], "2.13.0"
        self.workers, self.log = [], []
        self._pids = count(100)

    def step_ms(self, worker):
        """How long the worker's next step takes."""
        return worker.sweep.get("ms", 10)

    def counts(self, sweep):
        return {}

    def prediction(self, sweep):
        """`mib` in all, of which one is weights and the rest activations."""
        peak = int(sweep.get("mib", 8) * MIB)
        parts = dict.fromkeys(["gradients", "optimizer_state", "other"], 0)
        parts |= {"weights": MIB, "activations": peak - MIB}
        startup = int(sweep.get("startup_mib", 0) * MIB) or peak
        parameters = protocol.Parameters(MIB // 4, MIB // 4, ["float32"])
        return protocol.Prediction(peak, parts, startup, parameters, protocol.Flops(2e9))

    def before(self, worker, command):
        """Called with each command. It may raise."""

    def start_alone(self, launch, log=None):
        self.workers.append(FakeWorker(self, next(self._pids)))
        return self.workers[-1]

    def _server(self, launch):
        pass

    def preload(self, launch, modules):
        pass

    def pass_time(self, seconds):
        self.now += seconds
        self.busy_s += seconds * self.neighbour_cores

    def alive(self):
        return [worker for worker in self.workers if not worker.ended]

    def fail_when(self, condition, status="error"):
        def before(worker, command):
            if condition(worker, command):
                raise Failure(status, "planted", on_host=status == "oom")

        self.before = before

    def heal(self):
        self.before = lambda worker, command: None


class FakeWorker:
    has_short_turns = False

    def __init__(self, server, pid):
        self.server, self.pid, self.pids = server, pid, [pid]
        self.cap, self.peak_bytes, self.ended, self.has_failed = None, 0, False, False
        self.sweep, self.steps, self.waited = {}, 0, 0.0
        self.rank, self._message = None, None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.end()

    def end(self):
        self.ended = True

    def pause(self):
        pass

    def resume(self):
        pass

    def police(self, poll_s):
        pass

    def send(self, command):
        """As a rank, whose group reads the reply from the wire."""
        try:
            self._message = json.loads(protocol.encode(protocol.DONE, self.ask(command)))
        except Failure as failure:
            self._message = json.loads(protocol.encode(protocol.FAILED, failure))

    def receive_if_any(self):
        message, self._message = self._message, None
        return message

    def set_startup_aside(self):
        self.startup_bytes = 0

    def look_at_memory(self):
        return self.peak_bytes

    def find_children(self):
        pass

    def children_cpu_seconds(self):
        return 0.0

    def ask(self, command, poll_s=0, extra_s=0):
        assert not self.ended
        self.server.log.append((self, command))
        self.server.before(self, command)
        match command:
            case protocol.DescribeMachine():
                counts = {"cuda": len(self.server.cards), "mps": 0, "cpu": 1}
                cards = {"cuda": self.server.cards} if self.server.cards else {}
                return protocol.Machine({"torch": self.server.torch}, counts, cards, {})
            case protocol.DescribeClass():
                return protocol.ClassInfo(["device"], [], True)
            case protocol.Preflight():
                return {}
            case protocol.ListModules():
                return []
            case protocol.ListImports():
                return protocol.Imports(dict(self.server.imports), [])
            case protocol.Configure(config):
                self.sweep, self.rank = config["sweep"], command.rank
                return None
            case protocol.Predict(config):
                return self.server.prediction(config["sweep"])
            case protocol.Build():
                return self._build()
            case protocol.RunProbe(seconds):
                return self._probe(seconds)
            case protocol.WarmUp(steps):
                return protocol.Warmup(self._run(steps), 0, 0.0, self.steps)
            case protocol.TimeSlice(steps, lead_in):
                lead_in_ms, first = self._run(lead_in), self.steps
                times = self._run(steps)
                kept = {"calls_ms" if self.sweep.get("latency") else "steps_ms": times}
                kept |= {"lead_in_ms": lead_in_ms, "first_step": first, "waited": self.waited}
                kept["counts"] = {u: steps * n for u, n in self.server.counts(self.sweep).items()}
                return protocol.Slice(steps, sum(times) / steps, {}, {}, **kept)
            case protocol.TimePeriodic():
                return protocol.Periodic({}, {})
            case protocol.ReadFacts():
                return protocol.Facts(Columns(), [], 0, self.server.backlog)
            case protocol.CountFlops(steps):
                self._run(steps)
                return protocol.Flops(None, "not counted")
            case protocol.Trace(path=path):
                Path(path).write_text("{}")
                return []
            case protocol.CheckPrecision():
                return []
        raise AssertionError(command)

    def _build(self):
        self.server.pass_time(self.server.build_s)
        self.peak_bytes = self.sweep.get("mib", 8) * MIB
        if self.cap is not None and self.peak_bytes > self.cap:
            raise Failure("oom", "", on_host=True)

    def _run(self, steps):
        times = []
        for _ in range(steps):
            self.steps += 1
            times.append(self.server.step_ms(self))
            self.server.pass_time(times[-1] / 1000)
        return times

    def _probe(self, seconds):
        self._build()
        times = self._run(2)
        if times[-1] < 250:
            while len(times) < 33 and sum(times[2:]) + times[-1] < 1000 * seconds:
                times += self._run(1)
            times += self._run(2)
        return protocol.Probe(
            **{"build_s": self.server.build_s, "first_step_ms": times[0], "steps_ms": times},
            **dict.fromkeys(["startup_peak_bytes", "peak_bytes"], self.peak_bytes),
            **dict.fromkeys(["has_output", "has_examine", "always_drift"], False),
            **{"compile_s": None, "device_memory": None, "growth_bytes": 0, "threads": 1},
            **{"every": {}, "tf32": {}, "counts": {}, "column_styles": {}},
            **{"notes": [], "task_keys": [], "memory_method": "planted"},
            helpers=self.server.helpers,
            is_latency=bool(self.sweep.get("latency")),
            parameters=protocol.Parameters(),
        )
