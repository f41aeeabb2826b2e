"""Memory: each worker's cap, which points fit together, and what to say when one does not."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from mlbench.core.errors import SHARED_MEMORY_IS_FULL
from mlbench.core.point import Point
from mlbench.core.protocol import DeviceMemory, Failure, Machine, OutOfMemory
from mlbench.engine.measurement import Measurement
from mlbench.engine.nvml import Gpu
from mlbench.launch import host

GIB = 2**30
GROUP_SHARE = 0.8  # leaves room for other users
KEPT_SHARE = 0.4  # for probes' workers that wait for their set, beside the next probe
_HOST = "host"
_RAN_OUT, _OVER_CAP = "out of memory on", "needs more than measure.memory_gib"
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": GIB}


class Capacity:
    """How much is free in each memory: the host's, and each card's."""

    def __init__(self, machine: Machine) -> None:
        self._gpus = {
            f"{kind}:{index}": Gpu(card.uuid)
            for kind, cards in machine.cards.items()
            for index, card in enumerate(cards)
        }
        # For where NVML is silent: what a worker saw free while it was our only one there.
        self._free_when_alone: dict[str, int] = {}
        self._workers: Counter[str] = Counter()

    def gpus(self, point: Point) -> list[Gpu]:
        """The card of each of its ranks, or none."""
        return [self._gpus[name] for name in _memory_names(point) if name in self._gpus]

    def memory_of(self, point: Point) -> DeviceMemory | None:
        """Of its first card, as NVML has it. A command opens its card only as it runs."""
        return next((gpu.memory() for gpu in self.gpus(point)), None)

    @contextmanager
    def occupied(self, point: Point, memory: DeviceMemory | None) -> Iterator[None]:
        """The life of one of the point's workers, which saw `memory` as it started."""
        names = _memory_names(point)
        for name in names:
            if memory and not self._workers[name]:
                self._free_when_alone[name] = memory.free
        self._workers.update(names)
        try:
            yield
        finally:
            self._workers.subtract(names)

    def fit_together(
        self,
        group: Sequence[Measurement],
        alive: Collection[Measurement] = (),
        share: float = GROUP_SHARE,
    ) -> bool:
        """Whether their workers fit in `share` of what is free or held by the `alive` ones."""
        needed: Counter[str] = Counter()
        for measurement in group:
            needed.update(measurement.probed.footprint)
        users = Counter(name for measurement in group for name in _memory_names(measurement.point))
        most_users = 0 if alive else 1  # a worker that is kept would shut out the next probe
        for name, gpu in self._gpus.items():
            if users[name] > most_users and gpu.allows_one_process():
                return False
        return all(size <= share * self._room(name, group, alive) for name, size in needed.items())

    def _room(self, name: str, group: Sequence[Measurement], alive: Collection[Measurement]) -> int:
        """The bytes of one memory that the group could have, with those that it has already."""
        held = {measurement: measurement.probed.footprint.get(name, 0) for measurement in alive}
        if name == _HOST:
            free = host.memory().free
        elif name in self._gpus and (reported := self._gpus[name].free_bytes()) is not None:
            free = reported
        else:
            free = self._free_when_alone.get(name, 0) - sum(held.values())
        return free + sum(held.get(measurement, 0) for measurement in group)


def host_cap(point: Point, memory: host.Memory) -> int:
    cap = int(host.CAP_SHARE * memory.free)
    asked = asked_cap(point)
    return min(cap, asked) if asked and point.device_kind.is_host else cap


def tensor_cap(point: Point, on_host: int | None) -> int | None:
    """The most that its tensors may reach. `on_host` is its worker's `host_cap`."""
    caps = [asked_cap(point), on_host if point.device_kind.shares_host_memory else None]
    return min((cap for cap in caps if cap is not None), default=None)


def asked_cap(point: Point) -> int | None:
    gib = point.measure["memory_gib"]
    return None if gib is None else int(gib * GIB)


def footprint(
    point: Point, device: DeviceMemory | None, process_bytes: int, ranks: int = 1
) -> dict[str, int]:
    """The bytes that one worker takes, by each memory's name. Each rank counts as the worst."""
    on_device = (device.reserved if device else 0) + point.device_kind.context_bytes
    if point.device_kind.own_memory:
        return {_HOST: ranks * process_bytes} | dict.fromkeys(_memory_names(point), on_device)
    return {_HOST: ranks * (process_bytes + on_device)}


def explain_oom(
    failure: Failure, point: Point, memory: host.Memory, device: DeviceMemory | None
) -> Failure:
    """The failure with its reason. `memory` and `device` are from when the worker started."""
    if device is None and point.device_kind.own_memory and not failure.on_host:
        return _too_full_to_open(failure, point)
    on_host = device is None or failure.on_host
    free, total = memory if device is None or on_host else (device.free, device.total)
    cap = asked_cap(point) if device is None or not on_host else None
    request = re.search(r"[Tt]ried to allocate ([\d.]+) (bytes|[KMG]iB)", failure.reason)
    wanted = float(request[1]) * _UNITS[request[2]] if request else 0
    others = max(0, total - free - GIB)  # about 1 GiB is the system's, the context's and ours
    capped = cap is not None and cap <= host.CAP_SHARE * free
    retry = not capped and wanted < total and others > max(GIB, total / 10)
    where = "the host" if on_host else point.device_kind.name
    reason = f"{_RAN_OUT} {where}, with {free / GIB:.1f} of {total / GIB:.1f} GiB free"
    if any(sign in failure.reason for sign in SHARED_MEMORY_IS_FULL):
        capped, retry = False, True
        reason = (
            f"{_RAN_OUT} /dev/shm, where a DataLoader's workers put their batches. Use fewer "
            "workers, or give it more room, as with docker run --shm-size=8g"
        )
    elif capped:
        reason = f"{_OVER_CAP}={point.measure['memory_gib']:g}"
        reason += f" ({free / GIB:.1f} GiB were free)"
    elif retry:
        reason += (
            f". Other processes held {others / GIB:.1f} GiB, enough to have caused it, so "
            "resuming tries it again"
        )
    details = OutOfMemory(free, total, others, retry, capped)
    return Failure("oom", reason, failure.traceback, on_host=on_host, oom=details)


def blames_memory(reason: str) -> bool:
    """Whether the text holds the reason of an `oom`."""
    return _RAN_OUT in reason or _OVER_CAP in reason


def _too_full_to_open(failure: Failure, point: Point) -> Failure:
    reason = (
        f"{_RAN_OUT} {point.device_kind.name} before anything was built. Other processes "
        "had filled it, so resuming tries it again"
    )
    details = OutOfMemory(None, None, None, retry=True, capped=False)
    return Failure("oom", reason, failure.traceback, oom=details)


def _memory_names(point: Point) -> list[str]:
    kind, cards = point.device_kind, point.placement.cards
    return [f"{kind.name}:{index}" for index in cards] if kind.own_memory else [_HOST]
