"""Which frame of a video belongs to which row.

Recorded times drift and are sometimes plainly wrong, while counts do not. So frames are found by
counting wherever the counts add up, with the times as a second witness.
"""

from collections.abc import Callable

import numpy as np

from mlbench.core.errors import UserError
from mlbench.data.lerobot.rows import Rows
from mlbench.data.lerobot.video import Video

Note = Callable[[str], None]
ADVICE = "Repair meta/episodes or use another episode"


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
