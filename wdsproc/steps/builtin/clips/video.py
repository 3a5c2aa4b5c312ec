"""Clips of a video. It is decoded once, and each frame goes to the encoder of every clip that it belongs to."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from wdsproc.format.samples.options import Options
from wdsproc.format.samples.video import PendingVideo
from wdsproc.steps.builtin.clips.footage import Footage, Shown
from wdsproc.steps.builtin.clips.mp4 import Mp4Writer
from wdsproc.steps.builtin.clips.pictures import Converter
from wdsproc.steps.builtin.clips.soundtrack import open_soundtrack
from wdsproc.steps.builtin.clips.windows import Counts, Windows, count_tail, exact
from wdsproc.steps.encoder import Result
from wdsproc.steps.member import Member

_LONGEST_WAIT = Fraction(1)  # In seconds, for the next frame after a cut.
_END_SLACK = Fraction(2, 1000)  # Matroska rounds both the last frame's time and its duration to milliseconds.
_NOTICEABLE_SECONDS = 0.5


@dataclass
class _OpenClip:
    time: Fraction  # Where it begins by the options, before the cut has moved to a frame.
    writer: Mp4Writer
    frames: range  # The source's.


class VideoCutter:
    def __init__(self, video: PendingVideo, options: Options, windows: Windows, quality: float) -> None:
        self._windows, self._quality = windows, quality
        self._footage = Footage(video, exact(options.fps) if options.fps else None)
        self._convert = Converter(self._footage, options, video.notices)
        self._track = open_soundtrack(video.member, self._footage.origin) if self._footage.has_sound else None
        self._open: deque[_OpenClip] = deque()
        self._next_time = Fraction(0)  # Of the next clip to be opened.
        self._covered = Fraction(0)  # The end of the latest finished clip.

    def clips(self, counts: Counts) -> Iterator[Result]:
        end = Fraction(0)
        for shown in self._footage:
            end = shown.end
            yield from self._take(shown)
        if self._open and end > self._covered:
            last = self._open[0]
            if end + _END_SLACK >= last.time + self._windows.min_length:
                yield self._finish(last, end)
            else:
                count_tail(counts, "seconds", float(end - max(self._covered, last.writer.start)))
        if track := self._track:
            seconds_outside = max(-track.start / track.rate, track.finish() / track.rate - end)
            if seconds_outside > _NOTICEABLE_SECONDS:
                counts["videos_with_sound_beyond_the_picture"] = 1

    def _take(self, shown: Shown) -> Iterator[Result]:
        """Clips are finished before later ones are opened, since one long frame can span any number of them."""
        for clip in list(self._open):
            yield from self._extend(clip, shown)
        while (start := self._start_within(shown)) is not None:
            writer = Mp4Writer(start, self._footage, self._convert, self._track, self._quality)
            self._open.append(clip := _OpenClip(self._next_time, writer, range(shown.number, shown.number)))
            self._next_time += self._windows.stride
            yield from self._extend(clip, shown)

    def _start_within(self, shown: Shown) -> Fraction | None:
        """Where the next clip starts, if this is its first frame."""
        if self._has_come(self._next_time, shown.start):
            return shown.start
        return self._next_time if self._splits(self._next_time, shown) else None

    def _has_come(self, cut: Fraction, time: Fraction) -> bool:
        return time >= cut or time > cut - self._footage.rounding

    def _splits(self, cut: Fraction, shown: Shown) -> bool:
        """A cut moves to the next frame, unless that is far off, as on a still screen. Then both clips get this one."""
        return shown.end - cut >= min(_LONGEST_WAIT, self._windows.length)

    def _extend(self, clip: _OpenClip, shown: Shown) -> Iterator[Result]:
        """Give the clip this frame, and finish it if the frame is its last."""
        stop = clip.time + self._windows.length
        is_last = self._has_come(stop, shown.end)
        end = stop if is_last and self._splits(stop, shown) else shown.end
        clip.writer.add(self._convert(shown.frame), end)
        clip.frames = range(clip.frames.start, shown.number + 1)
        if is_last:
            yield self._finish(self._open.popleft(), end)

    def _finish(self, clip: _OpenClip, end: Fraction) -> Result:
        self._covered = end
        times = {"start": float(clip.writer.start), "end": float(end)}
        numbers = {"start_frame": clip.frames.start, "end_frame": clip.frames.stop}
        return Result({"": Member("mp4", clip.writer.finish(end)), "span": times | numbers})
