"""What each environment has, whether a point can run in it, and who else uses its devices."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mlbench.core import protocol
from mlbench.core.config import (
    Config,
    environment_key,
    select,
    variables,
)
from mlbench.core.device_kinds import KINDS
from mlbench.core.errors import UserError
from mlbench.core.point import Code, Point
from mlbench.core.protocol import Failure, Machine
from mlbench.launch.launcher import Launcher
from mlbench.launch.scratch import has_elsewhere
from mlbench.run.progress import Progress


def describe_machine(launcher: Launcher, config: Config) -> Machine:
    """As the workers of that config see it."""
    try:
        with launcher.start(launcher.environment_of(config)) as worker:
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
    if (card := machine.card(kind, index)) and "kernels" in card.lacks:
        raise UserError(
            f"torch {machine.versions['torch']} has no kernels for the {card.name}. Install a "
            "build that supports this card, such as cu126 for a V100, or use device=cpu."
        )


def too_few_devices(point: Point, machine: Machine) -> Failure | None:
    """Each rank needs a GPU of its own. On a CPU they share the cores."""
    placement = point.placement
    kind, first, ranks = placement.kind, placement.index, placement.ranks
    found = machine.device_counts[kind.name]
    if kind.is_host or ranks == 1 or first + ranks <= found:
        return None
    counted = f" from device.index={first}" if first else ""
    return Failure(
        "skipped",
        f"{ranks} ranks need {ranks} {kind.name} devices{counted}, and this machine has {found}",
    )


class Machines:
    """Asks each environment once."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._machines: dict[str, Machine] = {}
        self._packages: dict[str, dict[str, dict[str, str]]] = {}

    def of(self, config: Config) -> Machine:
        key = environment_key(config)
        if key not in self._machines:
            self._machines[key] = describe_machine(self._launcher, config)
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
            with self._launcher.start(self._launcher.environment_of(config)) as worker:
                return worker.ask(protocol.ListPackages())
        except Failure as failure:
            raise UserError(
                f"{_where(config)}The installed packages cannot be listed: {failure}. "
                "Check that `pip list` works there."
            ) from None


def _where(config: Config) -> str:
    python = select(config, "env.python")
    return f"With env.python={python}: " if python else ""


@contextlib.contextmanager
def using_devices(points: Sequence[Point], scratch: Path, progress: Progress) -> Iterator[None]:
    """Notice this user's other sweeps on the same device. The second one says so, and goes on."""
    used = [one for point in points if not point.failure for one in (point, point.baseline) if one]
    marks = {name: scratch / f"uses-{name}" for one in used for name in _device_names(one)}
    for name, mark in sorted(marks.items()):
        if has_elsewhere(mark.name):
            progress.say(
                f"warning: Another mlbench sweep of yours is running on {name}, and the two "
                "will disturb each other. For clean times, stop this one and resume it later."
            )
        mark.touch()
    try:
        yield
    finally:
        for mark in marks.values():
            mark.unlink(missing_ok=True)


def _device_names(point: Point) -> list[str]:
    """Names that are the same for one card, whichever cards a process can see."""
    kind = point.device_kind
    if kind.visible_variable is None:
        return [kind.name]
    environment = {**os.environ, **variables(point.config)}
    cards = point.placement.card_names(environment)
    return [f"{kind.name}:{card.replace('/', '-')}" for card in cards]
