"""Kind `video`: uint8 (T, H, W, 3). A clip is found by seeking, and decoded a frame at a time."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from wdsproc.errors import SampleError
from wdsproc.format.samples import picture_files, video_files
from wdsproc.format.samples.appearance import NO_TURN, Turn
from wdsproc.format.samples.member import WHOLE_UP_TO, StoredMember
from wdsproc.format.samples.options import Options, Size
from wdsproc.format.samples.pending import PendingFrames, as_sample_error
from wdsproc.format.storage import limits

if TYPE_CHECKING:
    from av import VideoFrame

# The usual names of video files. Without `as: video`, only a step that reads videos decodes them.
EXTENSIONS = frozenset(["mp4", "m4v", "mov", "webm", "mkv", "avi", "gif"])

_DECODER_BYTES = 8 << 20  # A guess at what an open decoder holds.
TIME_SLACK = 0.00075  # Matroska rounds timestamps to milliseconds.


class PendingVideo(PendingFrames):
    """A video that has not been decoded yet. Its options count seconds from the first frame, whatever its timestamp."""

    def __init__(self, field: str, member: StoredMember, options: Options) -> None:
        super().__init__(min(member.size, WHOLE_UP_TO) + _DECODER_BYTES)
        self.field, self.member, self.options = field, member, options
        self._share, self._stride = 0.0, 1

    def thin(self, stride: int) -> None:
        self._stride = stride

    def place(self, share: float) -> None:
        self._share = share

    def decode(self) -> np.ndarray:
        return _stack(self.frames())

    def decode_channels_first(self) -> np.ndarray:
        return _stack(frame.transpose(2, 0, 1) for frame in self.frames())

    def frames(self, needed: Callable[[int, int], Size] | None = None) -> Iterator[np.ndarray]:
        """Yield the clip's frames. If the video changes size, they are scaled to the first one's, as FFmpeg does."""
        try:
            video = open_frames(self.member)
            chosen = islice(self._clip(video), 0, self.options.frames, self._stride)
            if (first := next(chosen, None)) is None:
                start = self.options.start
                raise SampleError(f"the video ends before `start: {start}`" if start else "the video has no frames")
            turn = video.turn(first, self.options.orientation)
            size = turn.size(*self.options.resized(*turn.size(first.height, first.width)))
            picture_files.check_size(*size)
            for frame in chain([first], chosen):
                yield turn.view(self._pixels(frame, size))
        except Exception as error:
            raise as_sample_error(self.field, error) from None

    def _pixels(self, frame: "VideoFrame", size: Size) -> np.ndarray:
        return video_files.to_rgb(frame, size, self.options.background, self.notices)

    def _clip(self, video: "_Video") -> Iterator["VideoFrame"]:
        options = self.options
        if not (options.start or options.fps):
            return video.from_time(0.0)
        origin = video.origin()
        start = self._random_start(video, origin) if options.start == "random" else origin + options.start
        frames = video.from_time(start if start > origin else 0.0)
        return _frames_at(_with_ends(frames), start, options.fps)

    def _random_start(self, video: "_Video", origin: float) -> float:
        """Pick evenly among the starts that leave a whole clip.

        A video that is too short is read from its beginning.
        """
        count, fps = self.options.frames or 1, self.options.fps
        times, end = video.timeline(origin, is_exact=not fps)
        n_starts = len(times) - count + 1
        if fps:
            n_starts = int(np.searchsorted(times, end - (count - 1) / fps - 2 * TIME_SLACK))
        return float(times[int(self._share * n_starts)]) if n_starts > 0 else origin


class _Video:
    """A video file that FFmpeg reads. Times are the file's own timestamps, in seconds."""

    def __init__(self, member: StoredMember) -> None:
        self._file: IO[bytes] = member.open()

    def turn(self, first: "VideoFrame", orientation: str) -> Turn:
        return video_files.turn_of(first) if orientation == "upright" else NO_TURN

    def origin(self) -> float:
        """The first frame's timestamp."""
        return next((frame.time or 0.0 for frame in self.from_time(0.0)), 0.0)

    def timeline(self, origin: float, is_exact: bool) -> tuple[np.ndarray, float]:
        """Return every frame's timestamp and the last frame's end, without decoding.

        Only the header is read if the frames are known to be evenly spaced, or if the times need not be exact.
        """
        with video_files.open_video(self._file) as stream:
            container: Any = stream.container
            rate, end = stream.average_rate, video_files.stated_end(stream, origin)
            is_even = rate == stream.base_rate and container.format.name.startswith("mov")  # Others only guess.
            if rate and end and (is_even or not is_exact):
                return origin + np.arange(round((end - origin) * rate)) / float(rate), end
            spans = [
                (packet.dts if packet.pts is None else packet.pts, packet.duration or 0)
                for packet in container.demux(stream)
                if packet.size and not packet.is_discard
            ]
            starts, lengths = np.array(spans, float).reshape(-1, 2).T * float(stream.time_base or 0)
        return np.sort(starts[starts > origin - TIME_SLACK]), float((starts + lengths).max(initial=origin))

    def from_time(self, time: float) -> Iterator["VideoFrame"]:
        """Return the frames from one at or before `time`. A seek that lands too late is repeated further back."""
        margin = 0.0
        while time - margin > 0:
            frames = video_files.video_frames(self._file, time - margin + TIME_SLACK)
            try:
                first = next(frames, None)
            except SampleError:  # If the file is to blame, reading it from its beginning will say so.
                first = None
            if first is not None and first.time is not None and first.time <= time + TIME_SLACK:
                return chain([first], frames)
            frames.close()
            margin = 4 * margin if margin else 1.0
        return video_files.video_frames(self._file)


class _Animation(_Video):
    """An animated picture that Pillow reads. Each frame is drawn over the one before, so there is no seeking."""

    def __init__(self, member: StoredMember) -> None:
        self._data = member.read()

    def turn(self, first: "VideoFrame", orientation: str) -> Turn:
        return picture_files.turn_for(picture_files.open_picture(self._data), self._data, orientation)

    def timeline(self, origin: float, is_exact: bool) -> tuple[np.ndarray, float]:
        spans = [(frame.time, end) for frame, end in _with_ends(self.from_time(0.0))]
        return np.array([start for start, _ in spans]), spans[-1][1]

    def from_time(self, time: float) -> Iterator["VideoFrame"]:
        return video_files.animation_frames(self._data)


def open_frames(member: StoredMember) -> _Video:
    return _Animation(member) if picture_files.is_picture(member.head()) else _Video(member)


def _with_ends(frames: Iterator["VideoFrame"]) -> Iterator[tuple["VideoFrame", float]]:
    """Each frame with the timestamp at which it is no longer shown."""
    shown, gap = None, 0.0
    for frame in frames:
        if frame.time is None or (shown is not None and frame.time < shown.time):
            raise SampleError("the video's timestamps are missing or out of order, and `fps` and `start` need them")
        if shown is not None:
            gap = frame.time - shown.time
            yield shown, frame.time
        shown = frame
    if shown is not None:
        yield shown, shown.time + (video_files.seconds_shown(shown) or gap or 2 * TIME_SLACK)


def _frames_at(frames: Iterator[tuple["VideoFrame", float]], start: float, fps: float | None) -> Iterator["VideoFrame"]:
    """The frame that is shown at `start`, and then every frame, or the one that is shown at each tick of `fps`."""
    n_ticks = 0
    for frame, end in frames:
        seconds = end - start - TIME_SLACK
        if not fps:
            if seconds > 0:
                yield frame
            continue
        while n_ticks < math.ceil(seconds * fps):
            n_ticks += 1
            yield frame


def _stack(frames: Iterator[np.ndarray]) -> np.ndarray:
    copies = []
    for frame in frames:
        copies.append(np.ascontiguousarray(frame))
        limits.SEQUENCE_BYTES.check(len(copies) * frame.nbytes, "the clip, which `frames`, `fps` or `size` would cut,")
    return np.stack(copies)
