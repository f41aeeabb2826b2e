"""What a checkpoint does before and after its network, read from either layout."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlbench.core.errors import UserError
from mlbench.data.files import read_json
from mlbench.models.smolvla.config import ACTION, STATE, Config
from mlbench.models.smolvla.files import WEIGHTS, open_tensors, plain_key

EPS = 1e-8
STATISTICS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}
FILES = ("policy_preprocessor.json", "policy_postprocessor.json")


class Normalizer:
    """Between a feature's own units and the policy's, always in fp32.

    Not an nn.Module, so that converting the policy's weights cannot reach the statistics.
    """

    def __init__(
        self, mode: str, first: Tensor, second: Tensor, eps: float, old_layout: bool
    ) -> None:
        self._is_range = mode != "MEAN_STD"
        offset, scale = first.float(), second.float()
        if self._is_range:
            scale = scale - offset
        if self._is_range and not old_layout:
            scale = divisor = scale.where(scale != 0, eps)
        else:
            divisor = scale + eps
        self._terms = torch.stack([offset, scale, divisor])

    @property
    def width(self) -> int:
        return self._terms.shape[1]

    def cut(self, width: int) -> None:
        self._terms = self._terms[:, :width]

    def normalize(self, values: Tensor) -> Tensor:
        offset, _, divisor = self._terms_beside(values)
        unit = (values.float() - offset) / divisor
        return 2 * unit - 1 if self._is_range else unit

    def restore(self, values: Tensor) -> Tensor:
        offset, scale, _ = self._terms_beside(values)
        unit = (values.float() + 1) / 2 if self._is_range else values.float()
        return unit * scale + offset

    def _terms_beside(self, values: Tensor) -> Tensor:
        self._terms = self._terms.to(values.device)  # kept there, so that no later call copies
        return self._terms


def find_normalizer(
    feature: str,
    mode: str,
    statistics: Mapping[str, Tensor],
    origin: object,
    eps: float = EPS,
    old_layout: bool = False,
) -> Normalizer | None:
    """From one feature's statistics by name. None if it has none, and so passes unchanged."""
    if mode not in STATISTICS:
        raise UserError(
            f"The checkpoint normalises {feature} by {mode!r}, but only IDENTITY, "
            f"{', '.join(STATISTICS)} are supported."
        )
    never_set = old_layout and all(values.isinf().all() for values in statistics.values())
    if never_set or not statistics:
        return None
    for name in STATISTICS[mode]:
        if name not in statistics or not statistics[name].isfinite().all():
            raise UserError(
                f"{origin} has no finite {name} for {feature}, which {mode} needs. "
                "Save the checkpoint again with its dataset's statistics."
            )
    first, second = (torch.atleast_1d(statistics[name]) for name in STATISTICS[mode])
    if first.shape != second.shape:
        raise UserError(f"{origin} has statistics of unequal shapes for {feature}. Save it again.")
    return Normalizer(mode, first, second, eps, old_layout)


@dataclass
class Processors:
    tokenizer_name: str
    max_length: int
    padding: Any
    padding_side: str = "right"
    truncation: bool = False
    newline: bool = True
    rename_map: dict[str, str] = field(default_factory=dict)
    # By feature. None: it should be normalised but has no statistics. Absent: it should not.
    normalizers: dict[str, Normalizer | None] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)

    @classmethod
    def of(cls, config: Config) -> "Processors":
        return cls(config.vlm_model_name, config.tokenizer_max_length, config.pad_language_to)


def read_processors(folder: Path, config: Config, ignore_steps: Collection[str]) -> Processors:
    processors = Processors.of(config)
    if not any((folder / name).exists() for name in FILES):
        _read_old_statistics(processors, folder / WEIGHTS, config)
        return processors
    processors.newline = False  # until its step is met
    unknown = []
    for path in (folder / name for name in FILES):
        processors.files.append(path)
        try:
            for step in read_json(path)["steps"]:
                name = step.get("registry_name") or step["class"].rpartition(".")[2]
                if name in _STEPS:
                    state = folder / step["state_file"] if step.get("state_file") else None
                    _STEPS[name](processors, step.get("config") or {}, state)
                elif name in ignore_steps:
                    processors.ignored.append(name)
                else:
                    unknown.append(name)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{path} is not a list of steps as LeRobot saves it ({error!r}). Copy it again."
            ) from error
    if unknown:
        names = ",".join(dict.fromkeys([*processors.ignored, *unknown]))
        raise UserError(
            f"{folder} has an unknown processor step, which may change what the numbers mean: "
            f"{', '.join(dict.fromkeys(unknown))}. To run without it, add "
            f"'model.ignore_steps=[{names}]'."
        )
    if needed := [name for name in ignore_steps if name in _STEPS]:
        raise UserError(f"model.ignore_steps is for unknown steps only. Remove {needed[0]}.")
    return processors


def _rename(processors: Processors, settings: dict[str, Any], _: Path | None) -> None:
    processors.rename_map |= (settings.get("rename_map") or {}).items()


def _newline(processors: Processors, *_: object) -> None:
    processors.newline = True


def _tokenize(processors: Processors, settings: dict[str, Any], _: Path | None) -> None:
    processors.truncation = True
    for name in ("tokenizer_name", "max_length", "padding", "padding_side", "truncation"):
        if settings.get(name) is not None:
            setattr(processors, name, settings[name])
    if type(processors.max_length) is not int or processors.max_length < 1:
        raise TypeError(f"max_length is {processors.max_length!r}")


def _normalize(processors: Processors, settings: dict[str, Any], state: Path | None) -> None:
    only = settings.get("normalize_observation_keys")
    kinds = {
        name: feature["type"]
        for name, feature in settings["features"].items()
        if feature["type"] != "ACTION" and (only is None or name in only)
    }
    _read_statistics(processors, kinds, settings, state)


def _unnormalize(processors: Processors, settings: dict[str, Any], state: Path | None) -> None:
    _read_statistics(processors, {ACTION: "ACTION"}, settings, state)


def _read_statistics(
    processors: Processors, kinds: Mapping[str, str], settings: dict[str, Any], path: Path | None
) -> None:
    tensors = {}
    if path is not None:
        processors.files.append(path)
        tensors = _read_tensors(path, "")
    for feature, kind in kinds.items():
        if (mode := settings["norm_map"].get(kind, "IDENTITY")) != "IDENTITY":
            own, eps = _statistics_of(feature, tensors), float(settings.get("eps", EPS))
            processors.normalizers[feature] = find_normalizer(feature, mode, own, path, eps)


def _read_old_statistics(processors: Processors, path: Path, config: Config) -> None:
    kinds = dict.fromkeys(config.cameras, "VISUAL") | {STATE: "STATE", ACTION: "ACTION"}
    for feature, kind in kinds.items():
        if (mode := config.normalization_mapping.get(kind, "IDENTITY")) != "IDENTITY":
            module = "unnormalize_outputs" if feature == ACTION else "normalize_inputs"
            buffer = f"{module}.buffer_{feature.replace('.', '_')}"
            own = _statistics_of(buffer, _read_tensors(path, buffer))
            processors.normalizers[feature] = find_normalizer(feature, mode, own, path, EPS, True)


def _read_tensors(path: Path, prefix: str) -> dict[str, Tensor]:
    with open_tensors(path) as file:
        keys = {plain_key(key): key for key in file.keys()}  # noqa: SIM118
        return {name: file.get_tensor(key) for name, key in keys.items() if name.startswith(prefix)}


def _statistics_of(owner: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    parts = ((key.rpartition("."), tensor) for key, tensor in tensors.items())
    return {name: tensor for (start, _, name), tensor in parts if start == owner}


_STEPS: dict[str, Callable[[Processors, dict[str, Any], Path | None], None]] = {
    "rename_observations_processor": _rename,
    "to_batch_processor": lambda *_: None,
    "smolvla_new_line_processor": _newline,
    "tokenizer_processor": _tokenize,
    "device_processor": lambda *_: None,
    "normalizer_processor": _normalize,
    "unnormalizer_processor": _unnormalize,
}
