"""The observations that `vla_infer` runs on: a dataset's frames, or generated ones."""

from pathlib import Path
from typing import Any

import torch

from mlbench.core.errors import UserError
from mlbench.data.lerobot import Dataset
from mlbench.models.smolvla.config import STATE
from mlbench.models.smolvla.files import Snapshot
from mlbench.models.smolvla.network import Inputs
from mlbench.models.smolvla.source import Source

GENERATED_TASK = "Pick up the cube and put it in the box."


class Observations:
    """Reads a frame only when it is asked for, so that a build stays cheap."""

    def __init__(
        self,
        source: Source,
        dataset: str | None,
        episode: int,
        frames: Any,
        task: Any,
        cameras: Any,
    ) -> None:
        if task is not None and not isinstance(task, str):
            raise UserError(f"workload.task is {task!r}. Give text: \"workload.task='Open it'\".")
        self._source, self._episode, self._task = source, episode, task
        self._seed = torch.initial_seed()
        self._dataset = None if dataset is None else Dataset(str(dataset))
        files: list[Path] = []
        if self._dataset is None:
            if episode != 0:
                raise UserError("workload.episode has no effect without workload.dataset. Set it.")
            self.frames = _choose_frames(frames, None)
            own = source.config.cameras
            self._cameras = {name: name for name in _named(cameras, own, "policy") or own}
        else:
            self.frames = _choose_frames(frames, self._dataset.length(episode))
            self._cameras = _match_cameras(source, self._dataset, cameras)
            files = self._dataset.files(episode, list(self._cameras.values()))
        self.snapshot = Snapshot(files)

    def inputs(self, frame: int) -> Inputs:
        if self._dataset is None:
            seen = self._generate(frame)
        else:
            used = list(self._cameras.values())
            seen = self._dataset.observation(self._episode, frame, self._task, used)
        images = {slot: seen[name] for slot, name in self._cameras.items()}
        return self._source.preparation.inputs(images | {STATE: seen[STATE], "task": seen["task"]})

    @property
    def notes(self) -> list[str]:
        used = [
            _short(name) if name == slot else f"{_short(name)} as {_short(slot)}"
            for slot, name in self._cameras.items()
        ]
        cameras = f"cameras: {', '.join(used)}"
        if absent := [name for name in self._source.config.cameras if name not in self._cameras]:
            cameras += f"; the policy runs without {_listed(absent)}"
        if self._dataset is None:
            return ["the observations are generated noise: set workload.dataset", cameras]
        frames = f"episode {self._episode}, frames {', '.join(map(str, self.frames))}"
        return [frames, cameras, *self._dataset.notes]

    def _generate(self, frame: int) -> dict[str, Any]:
        generator = torch.Generator().manual_seed((self._seed + frame + 1) % 2**63)
        seen: dict[str, Any] = {STATE: self._source.preparation.plausible_state(generator)}
        for name in self._cameras:
            shape = self._source.config.input_features[name]["shape"]
            size = shape[:2] if shape[-1] == 3 else shape[-2:]  # old configs put the channels last
            seen[name] = torch.rand(1, 3, *size, generator=generator)
        return seen | {"task": [GENERATED_TASK if self._task is None else self._task]}


def _choose_frames(frames: Any, length: int | None) -> list[int]:
    """A list is taken as it is. A count is spread from the first frame to the last."""
    if type(frames) is int and frames > 0:
        count = min(frames, length or frames)
        last = (length or count) - 1
        return [round(i * last / max(count - 1, 1)) for i in range(count)]
    if not (isinstance(frames, list) and frames and all(type(f) is int and f >= 0 for f in frames)):
        raise UserError(
            f"workload.frames is {frames!r}. Give how many, from 1, or a list of frame numbers "
            "such as 'workload.frames=[0,160]'."
        )
    if length is not None and max(frames) >= length:
        raise UserError(
            f"workload.frames has {max(frames)}, past the end of the episode, whose {length} "
            f"frames are 0 to {length - 1}."
        )
    return list(dict.fromkeys(frames))


def _match_cameras(source: Source, dataset: Dataset, cameras: Any) -> dict[str, str]:
    """The dataset's camera for each of the policy's that has one."""
    slots, recorded, depth_maps = source.config.cameras, dataset.cameras, dataset.depth_maps
    depth = f" Depth maps ({_listed(depth_maps)}) are not read as colour." if depth_maps else ""
    if not recorded:
        raise UserError(
            f"The dataset has no camera, and SmolVLA needs one.{depth} Use another dataset."
        )
    if chosen := _named(cameras, recorded, "dataset", depth):
        if len(chosen) > len(slots):
            raise UserError(
                f"workload.cameras lists {len(chosen)} cameras, but the policy has only "
                f"{len(slots)}: {_listed(slots)}. List fewer."
            )
        return dict(zip(slots, chosen, strict=False))
    if source.weights is None:  # random weights prefer no camera to another
        return dict(zip(slots, recorded, strict=False))
    renamed = {source.rename_map.get(name, name): name for name in recorded}
    matched = {slot: renamed[slot] for slot in slots if slot in renamed}
    # A fine-tune declares all of its base model's cameras, but was trained on the mapped ones.
    trained = [slot for slot in slots if slot in source.rename_map.values()] or slots
    if not matched or (len(matched) < len(recorded) and not matched.keys() >= set(trained)):
        origins = {slot: name for name, slot in source.rename_map.items()}
        expected = [origins.get(slot, slot) for slot in trained]
        example = ",".join(map(_short, recorded[: len(slots)]))
        raise UserError(
            f"The cameras do not match: the policy expects {', '.join(expected)}, and the dataset "
            f"has {', '.join(recorded)}.{depth} List the dataset's in the policy's order, as in "
            f"'workload.cameras=[{example}]'."
        )
    return matched


def _named(cameras: Any, available: list[str], owner: str, remark: str = "") -> list[str]:
    """The full names of `workload.cameras`."""
    if cameras is None:
        return []
    chosen = []
    for name in map(str, cameras if isinstance(cameras, list) and cameras else [cameras]):
        matches = [name] if name in available else [c for c in available if c.endswith(f".{name}")]
        if len(matches) != 1:
            raise UserError(
                f"workload.cameras has {name}, but the {owner}'s cameras are "
                f"{', '.join(available)}.{remark} Name one of them, in full or by its last word."
            )
        if matches[0] in chosen:
            raise UserError(f"workload.cameras has {name} twice. List each camera once.")
        chosen += matches
    return chosen


def _short(name: str) -> str:
    return name.removeprefix("observation.images.")


def _listed(names: list[str]) -> str:
    return ", ".join(map(_short, names))
