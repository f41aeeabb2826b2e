"""Opens a dataset's files, and turns whatever is wrong with one into a message."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import pyarrow as pa
import pyarrow.parquet as pq

from mlbench.core.errors import UserError
from mlbench.data.unusable_files import why_unusable

UNFINISHED = (
    "The file is cut short or damaged: the recording ended without being finalised, "
    "or the download is incomplete. Copy it again or use another episode"
)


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
