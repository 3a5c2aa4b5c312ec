"""Video files, decoded a frame at a time with PyAV."""

from collections.abc import Generator
from typing import IO, TYPE_CHECKING

import numpy as np

from wdsproc.errors import SampleError, require_extra
from wdsproc.format import limits

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream

EXTENSIONS = frozenset(["mp4", "m4v", "mov", "webm", "mkv", "avi", "gif"])

# Left to itself FFmpeg takes a playlist for a video, and opens whatever that names.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,gif", "protocol_whitelist": "none"}
_LONGEST_LAST_FRAME = 1.0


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
                    end = frame.time or 0.0
                    yield frame
            if not start and _is_cut(stream, n_packets, end):
                raise SampleError(f"the video is cut: it ends after {n_packets:,} frames, before its stated end")
    except av.error.MemoryError:
        raise
    except av.FFmpegError as error:
        raise SampleError(f"not a video, or a damaged one ({error.strerror})") from None


def to_rgb(frame: "VideoFrame") -> np.ndarray:
    """uint8 (H, W, 3). As with images, a recorded rotation is not applied."""
    return frame.to_ndarray(format="rgb24")


def _is_cut(stream: "VideoStream", n_packets: int, last_time: float) -> bool:
    """MP4 states how many frames it has, and Matroska how long it lasts."""
    if stream.container.format.name.startswith("mov"):
        return n_packets < len(stream.index_entries)
    if not stream.container.format.name.startswith("matroska") or "DURATION" not in stream.metadata:
        return False
    hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
    return last_time + _LONGEST_LAST_FRAME < 3600 * hours + 60 * minutes + seconds
