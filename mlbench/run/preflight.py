"""Asking workers, before any measuring, what each class accepts."""

import copy
import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple, Self

from mlbench.core import protocol
from mlbench.core.config import Config, PrecisionConfig, environment_key, has_own_setup, select
from mlbench.core.errors import UserError
from mlbench.core.point import Code, Point
from mlbench.core.protocol import ClassInfo, Command, Failure, Machine, ReplyT
from mlbench.launch.launcher import Launcher
from mlbench.launch.server import Worker
from mlbench.plan.mistakes import fitted_to_class
from mlbench.run import revisions


class _Place(NamedTuple):
    """A class in one environment."""

    environment: str
    target: str
    revision: str | None


class Preflight:
    """The planner's `Resolver`. `classes` are those that `compare` was given, by target.

    Each class has a worker of its own, so that one's imports are not taken for another's.
    `machine` is the one that will measure, if that is known.
    """

    def __init__(
        self, launcher: Launcher, classes: Mapping[str, Code], machine: Machine | None = None
    ) -> None:
        self._launcher, self._classes, self._machine = launcher, classes, machine
        self._described: dict[_Place, ClassInfo | Failure] = {}
        self._workers: dict[_Place, Worker] = {}
        self._commits: dict[tuple[str, str], str] = {}  # by hub name and revision
        self._chosen_devices: dict[str, tuple[str, int] | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self._workers.values():
            worker.end()

    def takes_device(self, config: Config) -> bool:
        described = self._describe(config)
        return isinstance(described, Failure) or "device" in described.named

    def chosen_device(self, config: Config) -> tuple[str, int] | None:
        key = json.dumps([config.get(part) for part in ("workload", "sweep", "env", "config")])
        if self._machine and key not in self._chosen_devices:
            self._chosen_devices[key] = self._find_device(config)
        return self._chosen_devices.get(key)

    def _find_device(self, config: Config) -> tuple[str, int] | None:
        assert self._machine is not None
        cache = str(self._launcher.scratch / "finding-the-device")
        with self._launcher.start(self._launcher.launch_of(config)) as worker:
            try:
                worker.ask(protocol.Configure(config, None, cache))
                kind, _, uuid = worker.ask(protocol.FindDevice()).partition(":")
            except Failure:  # measuring meets it again, and gives it a row and a log
                return None
        uuids = [card.uuid for card in self._machine.cards.get(kind, [])]
        return kind, uuids.index(uuid) if uuid in uuids else 0

    def arguments(self, config: Config) -> Collection[str]:
        described = self._describe(config)
        return () if isinstance(described, Failure) else described.named

    def card_lacks(self, kind: str, index: int) -> Collection[str]:
        card = self._machine.card(kind, index) if self._machine else None
        return card.lacks if card else ()

    def resolve(self, point: Point, pinned: Collection[str]) -> Point:
        code = self._classes.get(point.target)
        point = replace(point, config=self._launcher.revisions.pinned(point.config))
        if side := self._launcher.launch_of(point.config).side:
            notes = revisions.side_notes(side, code or Code(), point.target)
            point = replace(point, notes=[*point.notes, *notes])
        described = self._describe(point.config)
        if isinstance(described, Failure):
            return replace(point, code=code or Code(), failure=described)
        code = code or Code()
        point = fitted_to_class(point, described, pinned)
        config, failure = copy.deepcopy(point.config), None
        lacks = self.card_lacks(config["device"]["type"], config["device"]["index"])
        if _is_tf32(config["precision"]) and "tf32" in lacks:
            failure = Failure("skipped", "this GPU has no TF32, so it would run as fp32")
        elif _is_tf32(config["precision"]) and not point.device_kind.has_tf32:
            failure = Failure("skipped", "TF32 exists on CUDA only")
        elif not has_own_setup(config):
            resolved = self._ask(protocol.Preflight(config, code.pickled), config)
            if isinstance(resolved, Failure):
                failure = resolved
            else:
                if commit := resolved.pop("model.commit", None):
                    point = replace(point, notes=[*point.notes, self._pin(config, commit)])
                config["sweep"] |= resolved
        if has_own_setup(config):
            return replace(point, failure=failure or _weights_failure(config))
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
        return _Place(environment_key(config), target, revision)

    def _describe(self, config: Config) -> ClassInfo | Failure:
        if has_own_setup(config):  # a command takes every sweep key, and runs on any device
            return ClassInfo(["device"], [], takes_any=True)
        place = self._place(config)
        if place not in self._described:
            parts = [config["workload"], config["model"] or {}]
            modules = [str(part.get("_target_")).rpartition(".")[0] for part in parts]
            self._launcher.preload(self._launcher.environment_of(config), modules)
            pickled = self._classes.get(place.target, Code()).pickled
            self._described[place] = self._ask(protocol.DescribeClass(config, pickled), config)
        return self._described[place]

    def _ask(self, command: Command[ReplyT], config: Config) -> ReplyT | Failure:
        """The reply, or the failure that will be the point's row. Bad input is raised."""
        place = self._place(config)
        if place not in self._workers:
            self._workers[place] = self._launcher.start_alone(self._launcher.launch_of(config))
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


def _weights_failure(config: Config) -> Failure | None:
    if (weights := config["precision"]["weights"]) in (None, "fp32"):
        return None
    return Failure(
        "skipped", f"mlbench does not convert a script's weights. Use precision={weights}"
    )


def _is_tf32(precision: PrecisionConfig) -> bool:
    return precision == {"weights": "fp32", "autocast": None, "tf32": True}
