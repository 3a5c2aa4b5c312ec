"""A `Film` that spans a whole video, however long that is."""

from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from wdsproc.errors import SampleError
from wdsproc.format.dataset.shard import error_context
from wdsproc.format.samples import video_files
from wdsproc.format.samples.member import StoredMember
from wdsproc.viewer.film import DEFAULT_FPS, Film, shrunk
from wdsproc.viewer.recordings import facts_of

if TYPE_CHECKING:
    from av import VideoFrame

_SEEK_ABOVE_SECONDS = 60  # Decoding all of a longer video would be slow, so its key frames stand for it.
_MOST_DECODED = 4000  # This bounds the work on a video whose header does not say how long it is.
_SLOWEST_FPS = 2


def video_film(field: str, member: StoredMember, most_frames: int, side: int) -> Film:
    seconds = facts_of(field, member).get("seconds")
    with error_context(field):
        return _film(field, member, seconds, most_frames, side)


def _film(field: str, member: StoredMember, seconds: float | None, most_frames: int, side: int) -> Film:
    if most_frames == 1:
        length = f" of {seconds:,.1f} s" if seconds else ""
        return Film(field, [_picture(_frame_near(member, 0), side)], DEFAULT_FPS, f"only the first frame{length}")
    if seconds and seconds > _SEEK_ABOVE_SECONDS:
        pictures, note = _key_frames(member, seconds, most_frames, side)
    else:
        pictures, note = _evenly_spaced_frames(member, most_frames, side)
    span = pictures[-1][0] - pictures[0][0]
    fps = (len(pictures) - 1) / span if span > 0 else DEFAULT_FPS
    if fps < _SLOWEST_FPS and note:
        fps, note = _SLOWEST_FPS, f"{note}, played faster"
    return Film.of_pictures(field, (picture for _, picture in pictures), fps, note)


TimedPictures = list[tuple[float, Image.Image]]  # Each has its time in seconds.


def _key_frames(member: StoredMember, seconds: float, most: int, side: int) -> tuple[TimedPictures, str]:
    by_time = {}
    for wanted in np.linspace(0, seconds, most, endpoint=False).tolist():
        frame = _frame_near(member, wanted)
        by_time[frame.time or 0.0] = _picture(frame, side)
    note = f"only key frames: {len(by_time):,}, from {min(by_time):,.0f} to {max(by_time):,.0f} s of {seconds:,.0f} s"
    return list(by_time.items()), note


def _evenly_spaced_frames(member: StoredMember, most: int, side: int) -> tuple[TimedPictures, str]:
    """The number of frames is known only at the end, so the stride doubles whenever too many have been kept."""
    kept: TimedPictures = []
    stride, n_frames = 1, 0
    with closing(video_files.video_frames(member.open())) as frames:
        for frame in frames:
            if n_frames == _MOST_DECODED:
                return (
                    kept,
                    f"{len(kept):,} of the first {n_frames:,} frames, and nothing after {frame.time or 0:,.0f} s",
                )
            if n_frames % stride == 0:
                kept.append((frame.time or 0.0, _picture(frame, side)))
            if len(kept) > most:
                kept, stride = kept[::2], stride * 2
            n_frames += 1
    if not kept:
        raise SampleError("the video has no frames")
    return kept, "" if stride == 1 else f"{len(kept):,} of {n_frames:,} frames, evenly spaced"


def _frame_near(member: StoredMember, seconds: float) -> "VideoFrame":
    with closing(video_files.video_frames(member.open(), seconds)) as frames:
        for frame in frames:
            return frame
    raise SampleError(f"the video has no frame at {seconds:,.0f} s")


def _picture(frame: "VideoFrame", side: int) -> Image.Image:
    """Upright and over white, as a player shows it."""
    return shrunk(video_files.turn_of(frame).view(video_files.to_rgb(frame, background="white")), side)
