"""The `meta` folder: features, path templates, episode lists and tasks."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from mlbench.core.errors import UserError
from mlbench.data.files import read_json
from mlbench.data.lerobot.rows import parquet, reading

VERSIONS = ("v2.0", "v2.1", "v3.0")

Record = dict[str, Any]


class _Info(msgspec.Struct):
    fps: Annotated[float, msgspec.Meta(gt=0)]
    features: dict[str, Record]
    data_path: str
    video_path: str | None = None
    chunks_size: float | None = None


class _Line(TypedDict, total=False):
    """What is used of a line of v2.x's episodes.jsonl or tasks.jsonl."""

    episode_index: int | float
    tasks: Any
    task_index: int | float
    task: Any


class Metadata:
    """Reads info.json at once, and the rest only when asked."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.info_file = root / "meta/info.json"
        if not root.is_dir():
            raise UserError(f"The dataset {root} is not a folder. Give the path of a local copy")
        if not self.info_file.exists():
            raise UserError(f"{root} has no meta/info.json. Give the folder that holds meta/")
        values = read_json(self.info_file)
        if (version := values.get("codebase_version")) not in VERSIONS:
            raise UserError(
                f"{self.info_file} has the codebase_version {version!r}. Convert the dataset to "
                f"LeRobot's format {' or '.join(VERSIONS)}"
            )
        try:
            self._info = msgspec.convert(values, _Info)
        except msgspec.ValidationError as error:
            raise UserError(f"{self.info_file}: {error}. Correct it, or copy it again") from None
        self.shares_files = version == "v3.0"
        self.fps, features = self._info.fps, self._info.features
        self.dtypes = {name: feature.get("dtype") for name, feature in features.items()}
        self.depth_maps = [name for name, feature in features.items() if _is_depth_map(feature)]
        self.tasks_file = root / "meta" / ("tasks.parquet" if self.shares_files else "tasks.jsonl")

    def _template(self, camera: str | None) -> str:
        template = self._info.video_path if camera else self._info.data_path
        if template is None:
            raise UserError(f"{self.info_file} has no video_path, which {camera} needs. Add it")
        return template

    def path(self, episode: int, camera: str | None = None) -> Path:
        """The file that the metadata names for an episode's rows, or for one of its cameras."""
        fields: Record = {"episode_index": episode, "video_key": camera}
        if self.shares_files:
            prefix = f"videos/{camera}" if camera else "data"
            for name in ("chunk_index", "file_index"):
                fields[name] = self._cell(self._record(episode), f"{prefix}/{name}")
        else:
            fields["episode_chunk"] = episode // (self._info.chunks_size or 1000)
        template = self._template(camera)
        try:
            # pandas turns whole numbers into floats when it merges episode lists.
            return self.root / template.format(
                **{k: int(v) if isinstance(v, float) else v for k, v in fields.items()}
            )
        except (LookupError, ValueError) as error:
            key = "video_path" if camera else "data_path"
            raise UserError(f"{self.info_file}: cannot fill in {key} ({error})") from None

    def existing(self, camera: str | None = None) -> Iterator[Path]:
        """The row files on disk, or one camera's videos, found lazily."""
        parts = re.split(r"\{(?!video_key\})[^}]*\}", self._template(camera))
        pattern = "*".join(re.sub(r"([*?[])", r"[\1]", p.format(video_key=camera)) for p in parts)
        return self.root.glob(pattern)

    @cached_property
    def episode_files(self) -> list[Path]:
        if not self.shares_files:
            return [self.root / "meta/episodes.jsonl"]
        files = sorted(self.root.glob("meta/episodes/*/[!.]*.parquet"))
        if not files:
            raise UserError(
                f"{self.root}/meta/episodes has no parquet files: the recording ended "
                "without being finalised, or the download is incomplete"
            )
        return files

    @cached_property
    def _episodes(self) -> pa.Table:
        """v3.0's episode list, without the statistics that make up nearly all of its size."""
        tables = []
        for path in self.episode_files:
            with parquet(path) as file:
                names = [n for n in file.schema_arrow.names if not n.startswith("stats/")]
                if "episode_index" not in names:
                    raise UserError(f"{path} has no episode_index column")
                tables.append(file.read(names, use_threads=False))
        return pa.concat_tables(tables, promote_options="permissive")

    def _record(self, episode: int) -> Record:
        table = self._episodes
        records = table.filter(pc.equal(table["episode_index"], episode)).to_pylist()
        if not records:
            raise self.no_such_episode(episode)
        if any(record != records[0] for record in records):
            raise UserError(f"{self.root}/meta/episodes lists episode {episode} more than once")
        return records[0]

    def _cell(self, record: Record, column: str) -> Any:
        if record.get(column) is None:
            raise UserError(
                f"{self.root}/meta/episodes has no {column} for episode {record['episode_index']}"
            )
        return record[column]

    def listed(self, episode: int) -> Mapping[str, Any] | None:
        """An episode's entry. v2.x can be read without one."""
        if self.shares_files:
            return self._record(episode)
        lines = _json_lines(self.episode_files[0])
        return next((line for line in lines if line.get("episode_index") == episode), None)

    def no_such_episode(self, episode: int) -> UserError:
        if self.shares_files:
            known = self._episodes["episode_index"].drop_null().to_pylist()
        else:
            lines = _json_lines(self.episode_files[0])
            known = [line["episode_index"] for line in lines if "episode_index" in line]
        has = f"{len(known)} episodes, {min(known)} to {max(known)}" if known else "no episodes"
        return UserError(f"{self.root} has no episode {episode}: it lists {has}")

    def clips(self, episode: int, camera: str) -> dict[int, tuple[int, float, float]]:
        """Length, start and end of every episode that is said to share this one's video."""
        table, record, prefix = self._episodes, self._record(episode), f"videos/{camera}"
        for column in (f"{prefix}/chunk_index", f"{prefix}/file_index"):
            table = table.filter(pc.equal(table[column], self._cell(record, column)))
        return {
            peer["episode_index"]: (
                int(self._cell(peer, "length")),
                self._cell(peer, f"{prefix}/from_timestamp"),
                self._cell(peer, f"{prefix}/to_timestamp"),
            )
            for peer in table.sort_by("episode_index").to_pylist()
        }

    def task(self, index: int) -> str | None:
        if not self.shares_files:
            lines = _json_lines(self.tasks_file)
            texts = [next((x.get("task") for x in lines if x.get("task_index") == index), None)]
        elif self.tasks_file.exists():
            with parquet(self.tasks_file) as file:
                table = file.read(use_threads=False)
            if "task_index" not in table.column_names:
                return None
            rows = table.filter(pc.equal(table["task_index"], index)).to_pylist()
            # Before LeRobot 0.5.0 the text was pandas' unnamed index.
            texts = [row.get(name) for row in rows for name in ("task", "__index_level_0__")]
        else:
            return None
        return next((text for text in texts if isinstance(text, str)), None)


def _is_depth_map(feature: Record) -> bool:
    """The flag's name and its place have both changed between LeRobot's versions."""
    return any(
        isinstance(place, dict) and place.get(flag)
        for place in (feature, feature.get("info"), feature.get("video_info"))
        for flag in ("is_depth_map", "video.is_depth_map")
    )


def _json_lines(path: Path) -> Iterator[_Line]:
    if not path.exists():
        return
    with reading(path, "It is not UTF-8 text"), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                yield msgspec.convert(json.loads(line), _Line)
            except (ValueError, RecursionError, msgspec.ValidationError) as error:
                raise UserError(
                    f"{path}, line {number}: {error}. Put one JSON object on each line"
                ) from None
