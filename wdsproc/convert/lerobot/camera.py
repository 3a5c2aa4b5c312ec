"""One camera's pictures at given times. A file that holds many episodes is decoded once, front to back."""

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import simplejpeg

from wdsproc.convert.lerobot.depth import is_deep_grey, lossless_png
from wdsproc.convert.lerobot.layout import VideoSpan
from wdsproc.convert.lerobot.samples import Pictures
from wdsproc.errors import SampleError
from wdsproc.format.samples.video_files import to_rgb, video_frames

if TYPE_CHECKING:
    from av import VideoFrame


class Camera:
    """Reads one camera's frames. It keeps its file open, so that the next episode goes on where this one ended."""

    def __init__(self, tolerance: float, quality: int, is_depth: bool) -> None:
        self._tolerance, self._quality, self._is_depth = tolerance, quality, is_depth
        self._path: Path | None = None
        self._frames: Generator[VideoFrame] | None = None
        self._around: list[VideoFrame] = []  # The frames before and after the time that was asked for last.
        self._time, self._damage = 0.0, ""

    def pictures(self, span: VideoSpan, timestamps: np.ndarray) -> tuple[Pictures, str]:
        """Return an encoded picture for each timestamp, and the reason for the first missing one, or "".

        A picture is None where the video has no frame at its time.
        """
        pictures: list[bytes | None] = [None] * len(timestamps)
        extension = "jpg"
        if not span.path.is_file():
            return Pictures(extension, pictures), f"{span.path} is missing"
        if self._damage:  # Open the file again, because this episode may begin after the damaged part.
            self._path = None
        problem = ""
        # Late in an episode, a float32 timestamp is itself coarser than the tolerance.
        tolerances = self._tolerance + np.spacing(timestamps).astype(np.float64) / 2
        for row in np.argsort(timestamps, kind="stable").tolist():
            time = span.start + float(timestamps[row])
            frame = self._nearest(span, time) if np.isfinite(time) else None
            if frame is None or not span.start - tolerances[row] <= frame.time < span.end - self._tolerance:
                problem = problem or self._damage or f"its part of {span.path} has no frame at {time:.4f} s"
            elif (gap := abs(frame.time - time)) > tolerances[row]:
                hint = "the video is short" if len(self._around) == 1 else "see --tolerance"
                problem = problem or self._damage or f"{time:.4f} s is {gap:.4f} s from a frame of {span.path}: {hint}"
            elif self._is_depth or is_deep_grey(frame):
                extension, pictures[row] = "png", lossless_png(frame)
            else:
                pixels = np.ascontiguousarray(to_rgb(frame))
                pictures[row] = simplejpeg.encode_jpeg(pixels, self._quality, colorsubsampling="444")
        return Pictures(extension, pictures), problem

    def close(self) -> None:
        if self._frames:
            self._frames.close()

    def _nearest(self, span: VideoSpan, time: float) -> "VideoFrame | None":
        if span.path != self._path or time < self._time:
            self.close()
            self._path, self._around, self._damage = span.path, [], ""
            self._frames = self._decode(span.path, time)
        assert self._frames is not None
        self._time = time
        while not self._around or self._around[-1].time < time:
            if (frame := next(self._frames, None)) is None:
                self._around = self._around[-1:]
                break
            self._around = [*self._around[-1:], frame]
        return min(self._around, key=lambda frame: abs(frame.time - time), default=None)

    def _decode(self, path: Path, start: float) -> Generator["VideoFrame"]:
        try:
            with path.open("rb") as file:
                # Seek a second early, because a file's index goes by decoding time and not by display time.
                yield from (frame for frame in video_frames(file, max(0.0, start - 1)) if frame.time is not None)
        except SampleError as error:
            self._damage = f"{path}: {error}"
