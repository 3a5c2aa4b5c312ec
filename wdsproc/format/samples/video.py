"""Video files, decoded a frame at a time with PyAV."""

import io
import re
from collections.abc import Generator, Iterator
from itertools import islice
from typing import IO, TYPE_CHECKING

import numpy as np

from wdsproc.errors import SampleError, require_extra
from wdsproc.format.storage import limits

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream

EXTENSIONS = frozenset(["mp4", "m4v", "mov", "webm", "mkv", "avi", "gif"])

# Left to itself FFmpeg takes a playlist for a video, and opens whatever that names.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,gif", "protocol_whitelist": "none"}
_DURATION_SLACK = 0.5
_DECODER_BYTES = 8 << 20  # A guess at what an open decoder holds.


def video_frames(file: IO[bytes], start: float = 0.0) -> Generator["VideoFrame"]:
    """In order, from the key frame at or before `start` seconds. A damaged or cut file raises where that shows."""
    require_extra("video", "av")
    import av

    try:
        with av.open(file, "r", container_options=_CONTAINERS, metadata_errors="ignore") as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise SampleError("the file has no video stream that FFmpeg can decode")
            stream = container.streams.video[0]
            most_pixels = limits.IMAGE_PIXELS.value
            if stream.width * stream.height > most_pixels:
                raise limits.IMAGE_PIXELS.refusal(f"a frame ({stream.width} x {stream.height})")
            # Without `explode`, a decoder paints over damage.
            stream.codec_context.options = {"err_detect": "explode", "max_pixels": str(min(most_pixels, 2**31 - 1))}
            if start > 0 and stream.time_base:
                container.seek(int(start / stream.time_base), stream=stream)
            n_packets, end = 0, 0.0
            for packet in container.demux(stream):
                if packet.is_corrupt:
                    raise SampleError("the video is cut or damaged")
                n_packets += packet.size > 0
                for frame in packet.decode():
                    end = (frame.time or 0.0) + float((frame.duration or 0) * (frame.time_base or 0))
                    yield frame
            if not start and _is_cut(file, stream, n_packets, end):
                raise SampleError(f"the video is cut: it ends after {n_packets:,} frames, before its stated end")
    except av.error.MemoryError:
        raise
    except av.FFmpegError as error:
        raise SampleError(f"not a video, or a damaged one ({error.strerror})") from None


class PendingVideo:
    """A video file in memory, of which frames 0, s, 2s, ... are wanted."""

    def __init__(self, data: bytes, stride: int = 1) -> None:
        self._data, self._stride = data, stride
        self.nbytes = len(data) + _DECODER_BYTES

    def frames(self) -> Iterator[np.ndarray]:
        """uint8 (H, W, 3), one at a time."""
        shape = None
        for frame in islice(video_frames(io.BytesIO(self._data)), 0, None, self._stride):
            pixels = to_rgb(frame)
            if pixels.shape != (shape := shape or pixels.shape):
                raise SampleError("the video's frames differ in size")
            yield pixels
        if shape is None:
            raise SampleError("the video has no frames")


def to_rgb(frame: "VideoFrame") -> np.ndarray:
    """uint8 (H, W, 3). As with images, a recorded rotation is not applied."""
    return frame.to_ndarray(format="rgb24", threads=1)


def _is_cut(file: IO[bytes], stream: "VideoStream", n_packets: int, end: float) -> bool:
    """FFmpeg ends a cut file as if it were whole. But MP4 lists its frames, Matroska has a duration, GIF a trailer."""
    container = stream.container
    if container.format.name == "gif":
        file.seek(max(0, file.seek(0, io.SEEK_END) - 1024))
        return not file.read().rstrip(b"\0\r\n ").endswith(b"\0;")
    if not container.format.name.startswith("matroska"):
        return container.format.name != "avi" and n_packets < len(stream.index_entries)
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return end + _DURATION_SLACK < 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
    # The whole file's duration may be that of its sound.
    return len(container.streams) == 1 and end + _DURATION_SLACK < (getattr(container, "duration", 0) or 0) / 1e6
