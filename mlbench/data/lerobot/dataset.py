"""Puts an observation together from a dataset's metadata, rows and videos."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlbench.core.errors import UserError
from mlbench.data.lerobot.metadata import Metadata
from mlbench.data.lerobot.rows import Rows, read_rows, reading
from mlbench.data.lerobot.video import Video, decode_image, find_clip, find_frame

STATE = "observation.state"
VALIDITY_LABEL = "valid"  # GR00T's writer lists this annotation among the tasks


class Dataset:
    """A LeRobot dataset in a local folder, which is only ever read.

    `cameras` has the full names of the colour cameras that have files, in info.json's order.
    `depth_maps` has those of the depth cameras, which are never read.
    `notes` gains a line for each oddity that reading had to work around.
    """

    def __init__(self, path: str | Path) -> None:
        self.notes: list[str] = []
        self._meta = Metadata(Path(path).expanduser().absolute())
        self._episodes: dict[int, Rows] = {}
        self._videos: dict[Path, Video] = {}
        self._state = self._find_state()
        self.depth_maps = self._meta.depth_maps
        self.cameras = self._find_cameras()

    def length(self, episode: int) -> int:
        """The number of frames, counted from the rows."""
        return len(self._rows(episode))

    def files(self, episode: int, cameras: Sequence[str] | None = None) -> list[Path]:
        """The files that an episode's observations come from, metadata included."""
        meta, rows = self._meta, self._rows(episode)
        paths = [meta.info_file, meta.tasks_file, *meta.episode_files]
        paths += [meta.path(episode), rows.path]
        for camera in self._chosen(cameras):
            if meta.dtypes[camera] == "video":
                paths.append(meta.path(episode, camera))
            elif self._image_file(rows.cells(0, [camera])[camera]):
                cells = (rows.cells(frame, [camera])[camera] for frame in range(len(rows)))
                paths += filter(None, map(self._image_file, cells))
        return [path for path in dict.fromkeys(paths) if path.is_file()]

    def observation(
        self,
        episode: int,
        frame: int,
        task: str | None = None,
        cameras: Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """A batch of one: images (1, 3, h, w) in [0, 1], the state (1, width) and `task`.

        A given `task` replaces the dataset's text, which then need not be readable. With
        `cameras`, the files of the others are not opened.
        """
        cameras = self._chosen(cameras)
        rows = self._rows(episode)
        if not _is_index(frame) or frame >= len(rows):
            raise UserError(
                f"Episode {episode} has no frame {frame!r}: its {len(rows)} frames are "
                f"0 to {len(rows) - 1}"
            )
        images = [camera for camera in cameras if self._meta.dtypes[camera] == "image"]
        cells = rows.cells(frame, [self._state, *images])
        place = f"episode {episode}, frame {frame} in {rows.path}"
        observation: dict[str, Any] = {}
        for camera in cameras:
            if camera in images:
                pixels = self._image(cells[camera], f"{camera} of {place}")
            else:
                pixels = self._video_frame(camera, episode, frame)
            channels_first = np.ascontiguousarray(pixels.transpose(2, 0, 1), dtype=np.float32)
            observation[camera] = torch.from_numpy(channels_first[None] / np.float32(255))
        state = np.array(cells[self._state], dtype=np.float32).reshape(1, -1)
        if not state.size or not np.isfinite(state).all():
            raise UserError(f"The state of {place} is missing or not finite. Use another frame")
        observation[STATE] = torch.from_numpy(state)
        observation["task"] = [self._task(episode, frame) if task is None else task]
        return observation

    def _chosen(self, cameras: Sequence[str] | None) -> Sequence[str]:
        if cameras is None:
            return self.cameras
        if any(camera not in self.cameras for camera in cameras):
            raise UserError(
                f"cameras is {cameras!r}. Give a list of the dataset's colour cameras, which are "
                f"{', '.join(self.cameras) or 'none'}"
            )
        return cameras

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _find_state(self) -> str:
        for name in (STATE, "state"):
            if name in self._meta.dtypes:
                return name
        raise UserError(
            f"{self._meta.info_file} declares no feature {STATE} or state, only "
            f"{', '.join(self._meta.dtypes)}"
        )

    def _find_cameras(self) -> list[str]:
        meta = self._meta
        declared = []
        for name, dtype in meta.dtypes.items():
            if name in self.depth_maps:
                self._note(f"{name} is a depth map, not a colour camera, and is left out")
            elif dtype in ("video", "image"):
                declared.append(name)
            elif name.startswith(("observation.image", "image")):
                self._note(f"{name} has dtype {dtype!r}, not video or image, and is left out")
        absent = [c for c in declared if meta.dtypes[c] == "video" and not any(meta.existing(c))]
        if absent and absent == declared:
            raise UserError(
                f"{meta.root} has no video files for {', '.join(absent)}. "
                "Copy or download the whole dataset"
            )
        for camera in absent:
            self._note(f"camera {camera} is declared but has no files, and is left out")
        return [camera for camera in declared if camera not in absent]

    def _rows(self, episode: int) -> Rows:
        if not _is_index(episode):
            raise UserError(f"The episode must be a whole number from 0, not {episode!r}")
        if episode not in self._episodes:
            rows = self._shared_rows(episode) if self._meta.shares_files else self._own(episode)
            numbers = rows.index.get("frame_index")
            if numbers is not None and len(np.unique(numbers)) < len(rows):
                raise UserError(
                    f"{rows.path} repeats frame numbers in episode {episode}, as if it had been "
                    "recorded twice. Use another episode"
                )
            self._episodes[episode] = rows
        return self._episodes[episode]

    def _own(self, episode: int) -> Rows:
        """v2.x: the episode is the whole of its file."""
        path = self._meta.path(episode)
        if not path.exists() and self._meta.listed(episode) is None:
            raise self._meta.no_such_episode(episode)
        rows = read_rows(path, None)
        if rows is None:
            raise UserError(f"{path} has no rows. Use another episode")
        labels = np.unique(rows.index.get("episode_index", episode))
        if len(labels) > 1:
            raise UserError(f"{path} mixes the rows of {len(labels)} episodes, but must hold one")
        if labels[0] != episode:
            self._note(f"episode {episode}: the rows in its file are labelled {labels[0]:.0f}")
        return rows

    def _shared_rows(self, episode: int) -> Rows:
        """v3.0: rows are chosen by episode_index, as the recorded offsets can be scrambled."""
        named = self._meta.path(episode)
        problem = None
        for path in self._files_from(named):
            try:
                rows = read_rows(path, episode)
            except UserError as error:
                problem = problem or error
                continue
            if rows is not None:
                if path != named:
                    self._note(f"episode {episode} is in {path.name}, not the file listed for it")
                return rows
        raise problem or UserError(
            f"Episode {episode} is not in {named}, which meta/episodes names, nor in any other "
            "data file. Use another episode"
        )

    def _files_from(self, named: Path) -> Iterator[Path]:
        yield named
        # LeRobot 0.4.0's converter named the previous file at each rollover: try the next first.
        others = (path for path in self._meta.existing() if path != named)
        yield from sorted(others, key=lambda path: (path < named, path))

    def _video_frame(self, camera: str, episode: int, frame: int) -> np.ndarray:
        meta, path = self._meta, self._meta.path(episode, camera)
        if path not in self._videos:
            self._videos[path] = Video(path, meta.fps)
        video = self._videos[path]
        clip = range(len(video.times))
        if meta.shares_files:
            clip = find_clip(video, meta.clips(episode, camera), episode, meta.fps, self._note)
        rows = self._rows(episode)
        return video.frame(find_frame(video, clip, rows, frame, meta.fps, self._note))

    def _image_file(self, cell: Any) -> Path | None:
        """Where an image is stored, if not in its row."""
        if isinstance(cell, dict) and not cell.get("bytes") and cell.get("path"):
            return self._meta.root / cell["path"]
        return None

    def _image(self, cell: Any, origin: str) -> np.ndarray:
        if path := self._image_file(cell):
            with reading(path):
                return decode_image(path.read_bytes(), str(path))
        encoded = cell.get("bytes") if isinstance(cell, dict) else cell
        if not isinstance(encoded, bytes):
            raise UserError(f"{origin} holds no encoded image. Use another frame")
        return decode_image(encoded, origin)

    def _task(self, episode: int, frame: int) -> str:
        meta, indices = self._meta, self._rows(episode).index.get("task_index")
        known = indices is not None and np.isfinite(indices[frame])
        text = meta.task(int(indices[frame])) if indices is not None and known else None
        listed = (meta.listed(episode) or {}).get("tasks")
        listed = listed if isinstance(listed, list) else [listed]
        listed = [task for task in listed if isinstance(task, str) and task != VALIDITY_LABEL]
        if text is not None and text != VALIDITY_LABEL:
            if listed and text not in listed:
                self._note(
                    f"episode {episode}: {meta.tasks_file.name} gives the task {text!r}, which is "
                    f"used, but the episode list has {listed[0]!r}"
                )
            return text
        if len(set(listed)) != 1:
            raise UserError(
                f"{meta.tasks_file} has no task for episode {episode}, frame {frame}, and the "
                f"episode list has {len(listed)} in place of one. Set workload.task"
            )
        self._note(
            f"episode {episode}: no task in {meta.tasks_file.name}, so the listed one is used"
        )
        return listed[0]


def _is_index(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
