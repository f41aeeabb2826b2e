"""Asking workers, before any measuring, what each environment has and what each class accepts."""

import copy
import json
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from mlbench.core import protocol
from mlbench.core.config import Config, PrecisionConfig, environment_key, rank_count, select
from mlbench.core.device_kinds import KINDS
from mlbench.core.errors import UserError
from mlbench.core.point import Code, Point
from mlbench.core.protocol import ClassInfo, Command, Failure, Machine, ReplyT
from mlbench.engine import capacity
from mlbench.launch import host
from mlbench.launch.server import START_S, ForkServer, Worker
from mlbench.plan.signature import fitted_to_class
from mlbench.run import revisions


def describe_machine(server: ForkServer, config: Config) -> Machine:
    """As the workers of that config see it."""
    try:
        with server.for_config(config).start(START_S) as worker:
            return worker.ask(protocol.DescribeMachine())
    except Failure as failure:
        where = f" with env.python={python}" if (python := select(config, "env.python")) else ""
        raise UserError(
            f"torch does not start{where}: {failure}. Check its installation."
        ) from None


def best_device(machine: Machine) -> str:
    return next(kind for kind in KINDS if machine.device_counts[kind])


def why_unusable(kind: str, machine: Machine) -> str:
    """For a kind that is there and does not start: the cause and the fix."""
    error = machine.start_errors[kind].rstrip(".")
    fix = "Check the driver with nvidia-smi."
    if "driver" in error:
        fix = (
            f"This torch is built for CUDA {machine.versions['cuda']}. Update the driver, or "
            "install a build of torch that it can run, such as cu126 for a CUDA 12 driver."
        )
    return f"{kind.upper()} does not start: {error}. {fix}"


def require_device(kind: str, index: int, machine: Machine) -> None:
    count = machine.device_counts[kind]
    if kind in machine.start_errors:
        raise UserError(f"{why_unusable(kind, machine)} Until then, use device=cpu.")
    if not count:
        lacks = kind in machine.versions and machine.versions[kind] is None
        build = f" (this torch is built without {kind.upper()})" if lacks else ""
        raise UserError(f"No {kind} device is available{build}. Use device=cpu or device=auto.")
    if index >= count:
        raise UserError(f"device.index={index}, but there is {count} {kind} device. Count from 0.")


def too_few_devices(point: Point, machine: Machine) -> Failure | None:
    """Each rank needs a GPU of its own. On a CPU they share the cores."""
    kind, first, ranks = (
        point.device_kind,
        point.config["device"]["index"],
        rank_count(point.config),
    )
    found = machine.device_counts[kind.name]
    if kind.is_host or ranks == 1 or first + ranks <= found:
        return None
    counted = f" from device.index={first}" if first else ""
    return Failure(
        "skipped",
        f"{ranks} ranks need {ranks} {kind.name} devices{counted}, and this machine has {found}",
    )


class _Place(NamedTuple):
    """A class in one environment."""

    server: ForkServer
    target: str
    revision: str | None


class Preflight:
    """The planner's `Resolver`. `classes` are those that `compare` was given, by target.

    Each class has a worker of its own, so that one's imports are not taken for another's.
    `machine` is the one that will measure, if that is known.
    """

    def __init__(
        self, server: ForkServer, classes: Mapping[str, Code], machine: Machine | None = None
    ) -> None:
        self._server, self._classes, self._machine = server, classes, machine
        self._described: dict[_Place, ClassInfo | Failure] = {}
        self._workers: dict[_Place, Worker] = {}
        self._commits: dict[tuple[str, str], str] = {}  # by hub name and revision
        self._chosen_devices: dict[str, tuple[str, int] | None] = {}
        self._pins = revisions.Pins()
        server.copies.forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self._workers.values():
            worker.end()

    def takes_device(self, config: Config) -> bool:
        described = self._describe(config)
        return isinstance(described, Failure) or "device" in described.named

    def chosen_device(self, config: Config) -> tuple[str, int] | None:
        key = json.dumps([config["workload"], config["sweep"], select(config, "env")])
        if self._machine and key not in self._chosen_devices:
            self._chosen_devices[key] = self._find_device(config)
        return self._chosen_devices.get(key)

    def _find_device(self, config: Config) -> tuple[str, int] | None:
        if isinstance(self._describe(config), Failure):
            return None
        self._ask(protocol.Preflight(config, None), config)  # refuses bad input before the run
        server = self._server.for_config(config)
        side = self._server.copies.side(self._pins.pinned(config))
        cache = self._server.scratch / "finding-the-device" / "compiled"
        with server.start(config["measure"]["timeout"], side=side) as worker:
            worker.cap = int(capacity.CAP_SHARE * host.memory().free)
            try:
                name = worker.ask(protocol.FindDevice(config, str(cache)))
            except Failure:  # measuring meets it again, and gives it a row and a log
                return None
        kind, _, index = name.partition(":")
        return (kind, int(index or 0)) if kind in KINDS else None

    def arguments(self, config: Config) -> Collection[str]:
        described = self._describe(config)
        return () if isinstance(described, Failure) else described.named

    def card_lacks(self, kind: str, index: int) -> Collection[str]:
        card = self._machine.card(kind, index) if self._machine else None
        return card.lacks if card else ()

    def resolve(self, point: Point, pinned: Collection[str]) -> Point:
        code = self._classes.get(point.target)
        point = replace(point, config=self._pins.pinned(point.config))
        if side := self._server.copies.side(point.config):
            notes = revisions.side_notes(side, code or Code(), point.target)
            point = replace(point, notes=[*point.notes, *notes])
        described = self._describe(point.config)
        if isinstance(described, Failure):
            return replace(point, code=code or Code(), failure=described)
        code = code or Code(format1_digest=described.file_digest)
        point = fitted_to_class(point, described, pinned)
        config, failure = copy.deepcopy(point.config), None
        lacks = self.card_lacks(config["device"]["type"], config["device"]["index"])
        if _is_tf32(config["precision"]) and "tf32" in lacks:
            failure = Failure("skipped", "this GPU has no TF32, so it would run as fp32")
        elif _is_tf32(config["precision"]) and not point.device_kind.has_tf32:
            failure = Failure("skipped", "TF32 exists on CUDA only")
        else:
            resolved = self._ask(protocol.Preflight(config, code.pickled), config)
            if isinstance(resolved, Failure):
                failure = resolved
            else:
                if commit := resolved.pop("model.commit", None):
                    point = replace(point, notes=[*point.notes, self._pin(config, commit)])
                config["sweep"] |= resolved
        imports = self._ask(protocol.ListImports(point.target), config)
        if not isinstance(imports, Failure):
            files = {m: file for m, file in imports.files.items() if m not in imports.just_written}
            code = replace(code, imports=files)
        return replace(point, config=config, code=code, failure=failure)

    def _pin(self, config: Config, commit: str) -> str:
        """Give the model the first commit found for it, as a branch can move. Returns a note."""
        model = config["model"]
        assert model is not None
        asked = model["name"], model.get("revision") or "main"
        model["commit"] = self._commits.setdefault(asked, commit)
        return f"{model['name']} is at commit {model['commit']}"

    def _place(self, config: Config) -> _Place:
        target, revision = config["workload"]["_target_"], select(config, "env.revision")
        return _Place(self._server.for_config(config), target, revision)

    def _describe(self, config: Config) -> ClassInfo | Failure:
        place = self._place(config)
        if place not in self._described:
            parts = [config["workload"], config["model"] or {}]
            place.server.preload(str(part.get("_target_")).rpartition(".")[0] for part in parts)
            pickled = self._classes.get(place.target, Code()).pickled
            self._described[place] = self._ask(protocol.DescribeClass(config, pickled), config)
        return self._described[place]

    def _ask(self, command: Command[ReplyT], config: Config) -> ReplyT | Failure:
        """The reply, or the failure that will be the point's row. Bad input is raised."""
        place = self._place(config)
        if place not in self._workers:
            side = self._server.copies.side(self._pins.pinned(config))
            self._workers[place] = place.server.start(config["measure"]["timeout"], side=side)
            self._workers[place].cap = int(capacity.CAP_SHARE * host.memory().free)
        try:
            return self._workers[place].ask(command)
        except Failure as failure:
            if failure.bad_input:
                where = f"At env.revision={place.revision}: " if place.revision else ""
                if python := select(config, "env.python"):
                    where = f"With env.python={python}: {where}"
                raise UserError(where + failure.reason) from None
            if failure.status != "skipped":
                self._workers.pop(place).end()
            if failure.status == "oom":
                return Failure("error", "out of memory while it was imported", failure.traceback)
            return failure


def _is_tf32(precision: PrecisionConfig) -> bool:
    return precision == {"weights": "fp32", "autocast": None, "tf32": True}


class Machines:
    """Asks each environment once, through `describe`."""

    def __init__(
        self, server: ForkServer, describe: Callable[[ForkServer, Config], Machine]
    ) -> None:
        self._server, self._describe = server, describe
        self._machines: dict[str, Machine] = {}
        self._packages: dict[str, dict[str, dict[str, str]]] = {}

    def of(self, config: Config) -> Machine:
        key = environment_key(config)
        if key not in self._machines:
            self._machines[key] = self._describe(self._server, config)
        return self._machines[key]

    def with_most_cards(self) -> Machine:
        """Of those asked so far. A build of torch for the CPU sees none."""
        return max(self._machines.values(), key=lambda one: sum(map(len, one.cards.values())))

    def survey(self, points: Sequence[Point]) -> None:
        """Ask all that the points' records will need, so that nothing starts while they run."""
        configs = [one.config for point in points for one in (point, point.baseline) if one]
        has_other_python = any(select(config, "env.python") for config in configs)
        for key, config in {environment_key(config): config for config in configs}.items():
            self.of(config)
            if has_other_python:  # or it is not worth the wait
                self._packages[key] = self._list_packages(config)

    def packages(self, config: Config, modules: Iterable[str]) -> dict[str, str]:
        """The version of each installed package that holds one of these top-level modules."""
        by_module = self._packages.get(environment_key(config), {})
        return dict(sorted(item for name in modules for item in by_module.get(name, {}).items()))

    def installed_modules(self, config: Config) -> Iterable[str]:
        return self._packages.get(environment_key(config), {}).keys()

    def require_device(self, config: Config, kind: str) -> None:
        machine = self.of(config)
        try:
            require_device(kind, config["device"]["index"], machine)
        except UserError as error:
            raise UserError(f"{_where(config)}{error}") from None

    def skipped_if_too_few(self, point: Point) -> Point:
        """The point and its baseline, each with a failure if it has more ranks than GPUs."""
        failure = point.failure or too_few_devices(point, self.of(point.config))
        baseline = point.baseline and self.skipped_if_too_few(point.baseline)
        if failure is point.failure and baseline is point.baseline:
            return point
        return replace(point, failure=failure, baseline=baseline)

    def refuse_foreign_bytecode(self, config: Config, code: Code | None) -> None:
        """A class that is sent by value is bytecode, which only its own Python can run."""
        if not (code and code.digest and select(config, "env.python")):
            return
        own = f"{sys.version_info.major}.{sys.version_info.minor}"
        theirs = str(self.of(config).versions["python"])
        if not theirs.startswith(f"{own}."):
            raise UserError(
                f"{_where(config)}{config['workload']['_target_']} is sent to the workers as code "
                f"of Python {own}, which Python {theirs} cannot run. Define it at the top level "
                "of a module, and import it or name it with workload._target_."
            )

    def _list_packages(self, config: Config) -> dict[str, dict[str, str]]:
        try:
            with self._server.for_config(config).start(START_S) as worker:
                return worker.ask(protocol.ListPackages())
        except Failure as failure:
            raise UserError(
                f"{_where(config)}The installed packages cannot be listed: {failure}. "
                "Check that `pip list` works there."
            ) from None


def _where(config: Config) -> str:
    python = select(config, "env.python")
    return f"With env.python={python}: " if python else ""
