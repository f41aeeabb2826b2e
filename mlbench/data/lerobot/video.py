"""Decodes single pictures, and finds which frame of a video belongs to which row.

Recorded times drift and are sometimes plainly wrong, while counts do not. So frames are found by
counting wherever the counts add up, with the times as a second witness.
"""

import io
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np

from mlbench.core.errors import UserError
from mlbench.data.lerobot.rows import UNFINISHED, Rows, reading

Note = Callable[[str], None]
ADVICE = "Repair meta/episodes or use another episode"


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


def find_clip(
    video: Video, clips: dict[int, tuple[int, float, float]], episode: int, fps: float, note: Note
) -> range:
    """An episode's frame numbers in a video that it shares with the other `clips`."""
    lengths, starts, ends = (np.array(column) for column in zip(*clips.values(), strict=True))
    own = list(clips).index(episode)
    start, end = starts[own], video.times[-1] + 1 / fps
    claim = f"meta/episodes puts episode {episode} at {start:.2f} s of {video.path}"

    # A converted episode can have more frames than rows: then only its duration gives the count.
    candidates = (lengths, np.rint((ends - starts) * fps).astype(int))
    counts = next((c for c in candidates if c.sum() == len(video.times) and c.min() > 0), None)
    if counts is not None:
        # From half an episode on, it may be the list of episodes that is wrong.
        tolerance = np.median(counts) / 2
        firsts = _firsts(counts, np.argsort(starts, kind="stable"))
        # Clips may be stored in any order, if every time says so. But a last episode at time 0 is
        # also what the next file's first episode looks like when the rollover was recorded late.
        fits = np.abs(starts - video.times[firsts]).max() * fps < tolerance
        if not fits or starts.argmin() == len(starts) - 1:
            firsts = _firsts(counts, np.arange(len(counts)))
        drift = abs(start - video.times[firsts[own]]) * fps
        if drift < tolerance:
            if drift >= 0.5:
                note(f"episode {episode}: video times have drifted, so frames were counted")
            return range(firsts[own], firsts[own] + counts[own])

    if start > end - 0.5 / fps:
        raise UserError(
            f"{claim}, past the video's end at {end:.2f} s: the video metadata is wrong, as "
            f"happens when datasets are merged. {ADVICE}"
        )
    if counts is not None:
        raise UserError(
            f"{claim}, which contradicts the lengths of the episodes there: the video metadata "
            f"is wrong, as happens when datasets are merged or converted. {ADVICE}"
        )
    overlaps = np.minimum(ends, ends[own]) - np.maximum(starts, start) > 0.5 / fps
    overlaps[own] = False
    if overlaps[-1] and starts[-1] == 0 and abs(ends[:-1].max() - end) < 0.5 / fps:
        overlaps[-1] = False  # a late rollover: the others fill this video without it
    if overlaps.any():
        raise UserError(
            f"{claim}, on top of episode {list(clips)[overlaps.argmax()]}: one of them names the "
            f"wrong file or time. {ADVICE}"
        )
    # Drift builds up gradually, so it shows in some earlier clip before it reaches a whole frame.
    if any(
        abs(video.times[video.nearest(time)] - time) > 0.25 / fps
        for time in starts[starts <= start]
    ):
        raise UserError(
            f"{claim}, but its times have drifted from the frames, and the episodes' "
            f"{lengths.sum()} rows cannot be counted off against {len(video.times)} frames. "
            f"{ADVICE}"
        )
    note(f"episode {episode}: video and episode list differ in length, so recorded times were used")
    return range(video.nearest(start), int(np.searchsorted(video.times, ends[own] - 0.5 / fps)))


def _firsts(counts: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Each clip's first frame number, if they are stored end to end in this order."""
    return (np.cumsum(counts[order]) - counts[order])[np.argsort(order)]


def find_frame(video: Video, clip: range, rows: Rows, frame: int, fps: float, note: Note) -> int:
    """The number in the video of the picture for row `frame`."""
    if len(clip) == len(rows):
        return clip[frame]
    mismatch = f"has {len(clip)} frames for the episode's {len(rows)} rows"
    time = (rows.index["frame_index"][frame] if "frame_index" in rows.index else frame) / fps
    if "timestamp" in rows.index and not abs(rows.index["timestamp"][frame] - time) < 0.5 / fps:
        raise UserError(
            f"{video.path} {mismatch}, and the timestamps disagree with the frame numbers, "
            "so they cannot be matched. Use another episode"
        )
    wanted = video.times[clip.start] + time
    number = video.nearest(wanted)
    if number not in clip or abs(video.times[number] - wanted) >= 0.5 / fps:
        raise UserError(
            f"{video.path} {mismatch}, and none for frame {frame}. Use another frame or episode"
        )
    note(f"a video {mismatch}, so they were matched by time")
    return number
