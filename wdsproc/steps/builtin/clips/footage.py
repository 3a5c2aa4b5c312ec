"""A video's frames, each with the exact time for which it is shown."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
from typing import NamedTuple

from av import VideoFrame
from av.stream import Disposition

from wdsproc.errors import SampleError
from wdsproc.format.samples import picture_files, video_files
from wdsproc.format.samples.video import TIME_SLACK, PendingVideo, open_frames
from wdsproc.format.storage import limits

_MILLISECOND = Fraction(1, 1000)
_USUAL_FPS = Fraction(30)
_FOR_SOUND = "To cut its sound, add `as: audio`"


class Shown(NamedTuple):
    """The times are in seconds from the video's first frame."""

    frame: VideoFrame
    number: int  # Among the source's frames.
    start: Fraction
    end: Fraction


class Footage:
    """It can be iterated once. With `fps`, it has the frame that is shown at each tick, as `as: video` does."""

    def __init__(self, video: PendingVideo, fps: Fraction | None) -> None:
        self.has_sound, self.pixel_aspect, self._fps = False, Fraction(1), fps
        self._is_avi, source_fps = False, None
        if not picture_files.is_picture(video.member.head()):
            with video_files.open_video(video.member.open(), _FOR_SOUND) as stream:
                if stream.disposition & Disposition.attached_pic:
                    raise SampleError(f"the file's only picture is its cover. {_FOR_SOUND}")
                self.has_sound = len(stream.container.streams.audio) > 0
                self._is_avi = stream.container.format.name == "avi"
                self.pixel_aspect, source_fps = stream.sample_aspect_ratio or Fraction(1), stream.guessed_rate
        source = open_frames(video.member)
        self._later = source.from_time(0.0)
        if (first := next(self._later, None)) is None:
            raise SampleError("the video has no frames")
        self.first, self.turn = first, source.turn(first, video.options.orientation)
        self._source_time_base = first.time_base or _MILLISECOND
        self.origin = self._timestamp(first) or Fraction(0)
        self._usual_gap = 1 / (source_fps or _USUAL_FPS)
        self.usual_fps = fps or 1 / self._usual_gap
        self.time_base = 1 / fps if fps else self._source_time_base
        # A time base that is much finer than a frame has rounded the frames' times.
        self.rounding = self.time_base if self.time_base <= _MILLISECOND and not fps else Fraction(0)

    def __iter__(self) -> Iterator[Shown]:
        return _at_ticks(self._every_frame(), self._fps) if self._fps else self._every_frame()

    def _every_frame(self) -> Iterator[Shown]:
        shown, start, gap = self.first, Fraction(0), self._usual_gap
        for number, frame in enumerate(chain(self._later, [None])):
            if frame is None or (timestamp := self._timestamp(frame)) is None:
                end = start + ((shown.duration or 0) * self._source_time_base or gap)
            elif (end := timestamp - self.origin) < start:
                raise SampleError(
                    f"the video's timestamps go back at {float(start):.2f} s, as where two files were joined. "
                    "Write it anew with FFmpeg"
                )
            limits.RECORDING_SECONDS.check(math.ceil(end), "the video")
            yield Shown(shown, number, start, end)
            shown, start, gap = frame or shown, end, (end - start) or gap

    def _timestamp(self, frame: VideoFrame) -> Fraction | None:
        """AVI stores only the order of decoding, so with B-frames the `pts` that FFmpeg guesses are shuffled."""
        ticks = frame.dts if self._is_avi else frame.pts
        return None if ticks is None else ticks * self._source_time_base


def _at_ticks(frames: Iterator[Shown], fps: Fraction) -> Iterator[Shown]:
    """The last tick ends with the video."""
    n_ticks, waiting = 0, None
    for shown in frames:
        while n_ticks < math.ceil((shown.end - TIME_SLACK) * fps):
            if waiting:
                yield waiting
            waiting = shown._replace(start=n_ticks / fps, end=(n_ticks + 1) / fps)
            n_ticks += 1
    if waiting:
        yield waiting._replace(end=min(waiting.end, shown.end))
