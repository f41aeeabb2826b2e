"""One reply from those of a group's ranks. What is not merged here is the first rank's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mlbench.core.protocol import DeviceMemory, Facts, Imports, Periodic, Probe, Slice, Warmup


def merged(replies: Sequence[Any]) -> Any:
    match replies[0]:
        case Slice():
            return _slice(replies)
        case Probe():
            return _probe(replies)
        case Warmup():
            graphs, cpu_s = max(r.graphs for r in replies), sum(r.cpu_s for r in replies)
            return Warmup(max((r.steps_ms for r in replies), key=sum), graphs, cpu_s)
        case Periodic():
            return _periodic(replies)
        case Facts(columns):
            warnings = list(dict.fromkeys(text for r in replies for text in r.warnings))
            graphs, backlog = max(r.graphs for r in replies), max(r.backlog for r in replies)
            return Facts(columns, warnings, graphs, backlog)
        case Imports():
            files = {module: file for r in replies for module, file in r.files.items()}
            return Imports(files, sorted({module for r in replies for module in r.just_written}))
        case DeviceMemory():
            return _device_memory(replies)
    return replies[0]


def _slice(slices: Sequence[Slice]) -> Slice:
    """The slowest rank's, whole. Each step's own maximum would count a wait on both its sides."""
    periodic_ms = [sum(map(sum, one.periodic_ms.values())) for one in slices]
    # Where only some ranks do periodic work, the others' ordinary steps hold the wait for it.
    busy = [one for one, ms in zip(slices, periodic_ms, strict=True) if 2 * ms >= max(periodic_ms)]
    slowest = max(busy, key=lambda one: one.step_ms)
    # A wait for a core may be a wait for another rank, which is the group's own cost.
    waited = slowest.waited if len(slices) == 1 else None
    return replace(slowest, waited=waited, cpu_s=sum(one.cpu_s for one in slices))


def _probe(probes: Sequence[Probe]) -> Probe:
    worst: dict[str, Any] = {
        name: max(getattr(probe, name) for probe in probes)
        for name in (
            *("build_s", "first_step_ms", "helpers"),
            *("startup_peak_bytes", "peak_bytes", "growth_bytes", "overhead_bytes"),
        )
    }
    memories = [probe.device_memory for probe in probes if probe.device_memory]
    return replace(
        probes[0],
        **worst,
        compile_s=max((p.compile_s for p in probes if p.compile_s is not None), default=None),
        steps_ms=max((probe.steps_ms for probe in probes), key=sum),
        every={name: every for probe in probes for name, every in probe.every.items()},
        device_memory=_device_memory(memories) if memories else None,
    )


def _periodic(replies: Sequence[Periodic]) -> Periodic:
    every = {name: every for reply in replies for name, every in reply.every.items()}
    names = dict.fromkeys(name for reply in replies for name in reply.periodic_ms)
    slowest = {name: max((r.periodic_ms.get(name, []) for r in replies), key=sum) for name in names}
    return Periodic(every, slowest)


def _device_memory(memories: Sequence[DeviceMemory]) -> DeviceMemory:
    fullest = min(memories, key=lambda memory: memory.free)
    return replace(fullest, reserved=max(memory.reserved for memory in memories))
