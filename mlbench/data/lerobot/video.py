"""Decodes single pictures: a video's frame by its number, or an encoded image."""

import io
from pathlib import Path

import av
import numpy as np

from mlbench.core.errors import UserError
from mlbench.data.lerobot.files import UNFINISHED, reading


class Video:
    """A video file, and `times`: when each of its frames is shown, in seconds."""

    def __init__(self, path: Path, fps: float) -> None:
        self.path = path
        with reading(path), path.open("rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise UserError(f"{path} has no video stream. {UNFINISHED}")
            stream = container.streams.video[0]
            self._tick = float(stream.time_base or 0)
            seconds = (stream.duration or 0) * self._tick
            if stream.frames and abs(seconds - stream.frames / fps) < 0.01 / fps:
                # The header says that there are no gaps, so the file need not be scanned.
                self.times = (stream.start_time or 0) * self._tick + np.arange(stream.frames) / fps
            else:
                shown = [p.pts for p in container.demux(stream) if not p.is_discard]
                self.times = np.sort([pts for pts in shown if pts is not None]) * self._tick
        if not len(self.times):
            raise UserError(f"{path} has no frames. {UNFINISHED}")
        self._period = 1 / fps

    def nearest(self, time: float) -> int:
        return int(np.abs(self.times - time).argmin())

    def frame(self, number: int) -> np.ndarray:
        """Frame `number` as RGB bytes (height, width, 3)."""
        time = self.times[number]
        gaps = np.diff(self.times[max(number - 1, 0) : number + 2])
        if not gaps.all():
            raise UserError(f"{self.path} has two frames at {time:.3f} s. Encode it again")
        tolerance = gaps.min(initial=self._period) / 2
        with reading(self.path), self.path.open("rb") as file, av.open(file, "r") as container:
            stream = container.streams.video[0]
            # Seeking goes by decoding time, so with B-frames it can land just past the frame.
            for start in (time, time - 1, self.times[0] - 1):
                container.seek(round(start / self._tick), stream=stream)
                for frame in container.decode(stream):
                    if frame.time > time + tolerance:
                        break
                    if abs(frame.time - time) < tolerance and not frame.is_corrupt:
                        return frame.to_ndarray(format="rgb24")
        raise UserError(f"{self.path} has no readable frame at {time:.3f} s. {UNFINISHED}")


def decode_image(encoded: bytes, origin: str) -> np.ndarray:
    """A PNG or JPEG as RGB bytes (height, width, 3)."""
    try:
        with av.open(io.BytesIO(encoded), "r") as container:
            return next(container.decode(video=0)).to_ndarray(format="rgb24")
    except (av.FFmpegError, OSError, StopIteration, IndexError) as error:
        raise UserError(f"{origin} is not a readable image. Use another frame") from error
