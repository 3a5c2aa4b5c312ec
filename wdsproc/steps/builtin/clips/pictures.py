"""From a decoded frame to one that H.264 can hold: 8-bit YUV, upright, and of the clips' size."""

from fractions import Fraction

import numpy as np
from av import VideoFrame
from av.video.reformatter import VideoReformatter

from wdsproc.format.samples import picture_files, video_files
from wdsproc.format.samples.appearance import NO_TURN
from wdsproc.format.samples.options import Options
from wdsproc.steps.builtin.clips.footage import Footage

# FFmpeg's numbers for colour matrices and ranges.
_BT601, _LIMITED_RANGE, _FULL_RANGE = 6, 1, 2
_COMMON_MATRICES = (1, 2, 4, 5, 6, 7, 9)  # BT.709, unspecified, FCC, two of BT.601, SMPTE 240M and BT.2020.


class Converter:
    """YUV keeps the matrix and the range of the first frame, so most frames go to the encoder as they are."""

    def __init__(self, footage: Footage, options: Options, notices: set[str]) -> None:
        first, self._turn = footage.first, footage.turn
        self._background, self._notices = options.background, notices
        self.height, self.width = _clip_size(options, *self._turn.size(first.height, first.width))
        picture_files.check_size(self.height, self.width)
        # With colour at half the resolution, H.264 holds only even sizes.
        self.format = "yuv444p" if self.height % 2 or self.width % 2 else "yuv420p"
        self.matrix = first.colorspace if _is_common_yuv(first) else _BT601
        is_full_range = _is_common_yuv(first) and first.color_range == _FULL_RANGE
        self.range = _FULL_RANGE if is_full_range else _LIMITED_RANGE
        self.primaries, self.transfer = first.color_primaries, first.color_trc
        self.pixel_aspect = 1 / footage.pixel_aspect if self._turn.transposes else footage.pixel_aspect
        if isinstance(options.size, tuple):
            self.pixel_aspect = Fraction(1)
        self._reformatter = VideoReformatter()
        self._latest: tuple[VideoFrame, VideoFrame] | None = None

    def __call__(self, frame: VideoFrame) -> VideoFrame:
        if self._latest is None or self._latest[0] is not frame:
            self._latest = frame, self._converted(frame)
        return self._latest[1]

    def _converted(self, frame: VideoFrame) -> VideoFrame:
        if not (_is_common_yuv(frame) and frame.colorspace == self.matrix):
            pixels = video_files.to_rgb(frame, None, self._background, self._notices)
            frame = VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.colorspace, frame.color_range = self.matrix, _FULL_RANGE
        height, width = self._turn.size(self.height, self.width)
        frame = self._reformatter.reformat(
            frame, width, height, self.format, interpolation="BICUBIC", dst_color_range=self.range, threads=1
        )
        if self._turn == NO_TURN:
            return frame
        turned = VideoFrame(self.width, self.height, self.format)
        for source, target in zip(_planes(frame), _planes(turned), strict=True):
            target[...] = self._turn.view(source)
        return turned


def _clip_size(options: Options, height: int, width: int) -> tuple[int, int]:
    """The long side that goes with a short one is made even, which every player can show."""
    height, width = options.resized(height, width)
    if not isinstance(options.size, int) or options.size % 2:
        return height, width
    return height + height % 2, width + width % 2


def _is_common_yuv(frame: VideoFrame) -> bool:
    name = frame.format.name
    return name.startswith("yuv") and not name.startswith("yuva") and frame.colorspace in _COMMON_MATRICES


def _planes(frame: VideoFrame) -> list[np.ndarray]:
    return [
        np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)[:, : plane.width] for plane in frame.planes
    ]
