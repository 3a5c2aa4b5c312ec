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
_PIECE_BYTES = 64 << 20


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


def video_pieces(file: IO[bytes], stride: int, most_frames: int) -> Iterator[np.ndarray]:
    """Frames 0, s, 2s, ... as uint8 (N, H, W, 3), a few at a time."""
    piece: list[np.ndarray] = []
    shape = None
    for pixels in map(to_rgb, islice(video_frames(file), 0, None, stride)):
        if pixels.shape != (shape := shape or pixels.shape):
            raise SampleError("the video's frames differ in size")
        piece.append(pixels)
        if len(piece) == most_frames or (len(piece) + 1) * pixels.nbytes > _PIECE_BYTES:
            yield np.stack(piece)
            piece = []
    if shape is None:
        raise SampleError("the video has no frames")
    if piece:
        yield np.stack(piece)


def to_rgb(frame: "VideoFrame") -> np.ndarray:
    """uint8 (H, W, 3). As with images, a recorded rotation is not applied."""
    return frame.to_ndarray(format="rgb24")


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
