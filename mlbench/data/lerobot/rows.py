"""Opens a dataset's files, and reads one episode's rows from the row groups that can hold them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mlbench.core.errors import UserError
from mlbench.data.files import why_unusable

UNFINISHED = (
    "The file is cut short or damaged: the recording ended without being finalised, "
    "or the download is incomplete. Copy it again or use another episode"
)
INDEX_COLUMNS = ("episode_index", "frame_index", "timestamp", "task_index")


@contextmanager
def reading(path: Path, advice: str = UNFINISHED) -> Iterator[None]:
    """Explains any failure to parse `path` inside the block."""
    if problem := why_unusable(path):
        raise UserError(problem)
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, pa.ArrowException, av.FFmpegError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise UserError(f"Cannot read {path} ({cause.split('. ')[0]}). {advice}") from error


@contextmanager
def parquet(path: Path) -> Iterator[pq.ParquetFile]:
    # Buffered reads stream a column of images in place of loading it whole.
    with reading(path), pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
        yield file


@dataclass(frozen=True)
class Rows:
    path: Path
    places: list[tuple[int, int]]  # each frame's row group, and its row in that group
    index: dict[str, np.ndarray]  # those of INDEX_COLUMNS that the file has, in frame order

    def __len__(self) -> int:
        return len(self.places)

    def cells(self, frame: int, columns: list[str]) -> dict[str, Any]:
        group, row = self.places[frame]
        with parquet(self.path) as file:
            for column in columns:
                if column not in file.schema_arrow.names:
                    raise UserError(f"{self.path} has no column {column}, which info.json declares")
            for batch in file.iter_batches(16, [group], columns, use_threads=False):
                if row < len(batch):
                    return batch.slice(row, 1).to_pylist()[0]
                row -= len(batch)
        raise UserError(f"{self.path} changed while it was being read")


def read_rows(path: Path, episode: int | None) -> Rows | None:
    """The rows of `episode`, or all rows for None. None if there are none."""
    places: list[tuple[int, int]] = []
    tables = []
    with parquet(path) as file:
        columns = [name for name in INDEX_COLUMNS if name in file.schema_arrow.names]
        if episode is not None and "episode_index" not in columns:
            raise UserError(f"{path} has no episode_index column to tell its episodes apart")
        for group in _groups(file, episode):
            table = file.read_row_group(group, columns, use_threads=False)
            rows = np.arange(file.metadata.row_group(group).num_rows)
            if episode is not None:
                rows = np.flatnonzero(_numbers(table["episode_index"]) == episode)
            places += [(group, row) for row in rows.tolist()]
            tables.append(table.take(rows) if columns else table)
        if not places:
            return None
        index = {name: _numbers(pa.concat_tables(tables)[name]) for name in columns}
    order = np.argsort(index.get("frame_index", np.arange(len(places))), kind="stable")
    return Rows(path, [places[i] for i in order], {k: v[order] for k, v in index.items()})


def _groups(file: pq.ParquetFile, episode: int | None) -> list[int]:
    groups = range(file.num_row_groups)
    leaves = [file.schema.column(i).path for i in range(len(file.schema))]
    if episode is None or "episode_index" not in leaves:
        return list(groups)
    column = leaves.index("episode_index")
    ranges = (file.metadata.row_group(group).column(column).statistics for group in groups)
    return [
        group
        for group, known in enumerate(ranges)
        if known is None or not known.has_min_max or known.min <= episode <= known.max
    ]


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    # Some writers store a feature of shape [1] as a list of one.
    return np.array(column.to_pylist(), dtype=np.float64).reshape(len(column))
