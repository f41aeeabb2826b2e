"""Reading a workload's optional members, which `contract.FullWorkload` lists."""

import inspect
import math
from collections.abc import KeysView, Mapping
from typing import Any

from torch import nn

from mlbench.core.contract import ColumnStyle, Workload
from mlbench.core.errors import UserError
from mlbench.core.protocol import Columns
from mlbench.worker.drift import default_drift, on_cpu


class Hooks:
    """Gives each member in the type that the protocol wants, or its default if it is absent.

    A class may use a hook's name for something else, such as a layer `output` or a tensor
    `counts`. A member that cannot be the hook is taken as absent.
    """

    def __init__(self, workload: Workload) -> None:
        self._workload: Any = workload

    def counts(self) -> dict[str, int | float]:
        counts = plain(self._read("counts", {}, kind=Mapping))
        if not isinstance(counts, dict) or not all(map(_is_positive, counts.values())):
            raise UserError(f"counts is {counts!r}. Give positive numbers, as in {{'samples': 8}}.")
        return counts

    def latency(self) -> bool:
        return self._switch("latency")

    def task_keys(self) -> list[str]:
        return self._texts("task_keys")

    def notes(self) -> list[str]:
        return self._texts("notes")

    def periodic_phases(self) -> dict[str, int]:
        phases = plain(self._read("periodic_phases", {}))
        if not isinstance(phases, dict) or not all(map(_is_step_count, phases.values())):
            raise UserError(
                f"periodic_phases is {phases!r}. Give each phase's `every` as a whole number "
                "from 1, as in {'evaluate': 100}."
            )
        return {name: every for name, every in phases.items() if every > 1}

    def facts(self) -> Columns:
        return _columns(self._read("facts", {}, kind=Mapping))

    def warnings(self) -> list[str]:
        found = self._texts("warnings")
        if type(counts := getattr(self._workload, "counts", None)) in (int, float):
            found.append(
                f"counts is {counts}, which names no unit, so there is no rate. "
                "For one, give a dict, as in {'samples': 8}."
            )
        return found

    def has_output(self) -> bool:
        return self._has_method("output")

    def output(self) -> Any:
        return on_cpu(self._workload.output())

    def drift(self, output: Any, reference: Any) -> Columns:
        """The drift columns. A `drift_reason` among them explains them all, under `drift`."""
        measure = self._workload.drift if self._has_method("drift", 2) else default_drift
        columns = _columns(measure(output, reference))
        if reason := columns.values.pop("drift_reason", None):
            columns.reasons["drift"] = text(reason)
        return columns

    def column_styles(self) -> dict[str, ColumnStyle]:
        return dict(self._read("column_styles", {}, kind=Mapping))

    def always_drift(self) -> bool:
        return self._switch("always_drift")

    def has_examine(self) -> bool:
        return self._has_method("examine")

    def examine(self) -> Columns:
        return _columns(self._workload.examine())

    def _has_method(self, name: str, arguments: int = 0) -> bool:
        member: Any = getattr(self._workload, name, None)
        if isinstance(member, nn.Module | type):
            return False
        try:
            inspect.signature(member).bind(*[None] * arguments)
        except (TypeError, ValueError):  # ValueError: one of torch's functions, with no signature
            return False
        return True

    def _read(self, name: str, default: Any, kind: Any = object) -> Any:
        """What a method of that name returns, or an attribute's value if it is of this kind."""
        value: Any = getattr(self._workload, name, None)
        if self._has_method(name):
            value = value()
        elif callable(value) or hasattr(value, "shape") or not isinstance(value, kind):
            value = None
        return default if value is None else value

    def _switch(self, name: str) -> bool:
        value = self._read(name, False)
        return isinstance(value, int) and value == 1

    def _texts(self, name: str) -> list[str]:
        value = self._read(name, [], kind=str | list | tuple | set | frozenset | KeysView)
        if not self._has_method(name) and not all(isinstance(item, str) for item in value):
            return []
        return [text(value)] if isinstance(value, str) else [text(item) for item in value]


def preflight(cls: Any, offered: Mapping[str, Any]) -> dict[str, Any]:
    """Call the class's static `preflight`, if it has one, with the arguments that it names."""
    if not isinstance(inspect.getattr_static(cls, "preflight", None), staticmethod | classmethod):
        return {}
    named = inspect.signature(cls.preflight).parameters
    resolved = cls.preflight(**{key: value for key, value in offered.items() if key in named})
    return plain(resolved or {})


def _columns(named: Any) -> Columns:
    if not isinstance(named, Mapping):
        raise UserError(
            f"facts() and drift() must return a dict of named values, not {type(named).__name__}."
        )
    values = plain(named)
    for name, value in named.items():
        if value is not None and values[text(name)] is None:  # NaN or infinite
            values[f"{text(name)}_reason"] = f"it was {float(value)}"
    return Columns.from_dict(values)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and value > 0


def _is_step_count(value: Any) -> bool:
    return type(value) is int and value >= 1


def plain(value: Any) -> Any:
    """Tensors and arrays become lists, NaN and infinity None, and unknown objects text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {text(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if value is None or type(value) in (int, bool) else text(value)


def text(value: object) -> str:
    """`str(value)`, with what UTF-8 cannot hold escaped, as in an undecodable file name."""
    return str(value).encode(errors="backslashreplace").decode()
