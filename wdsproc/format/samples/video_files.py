"""Video files, decoded a frame at a time with PyAV. Damage or truncation raises when decoding reaches it."""

import gc
import io
import os
import re
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from wdsproc.errors import SampleError, require_extra
from wdsproc.format.samples import picture_files
from wdsproc.format.samples.appearance import NO_TURN, Turn, over_background
from wdsproc.format.samples.options import Size
from wdsproc.format.storage import limits

if TYPE_CHECKING:
    from av import AudioStream, VideoFrame, VideoStream

# Left to itself FFmpeg takes a playlist for a video, and opens whatever that names.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,gif,mpegts,flv", "protocol_whitelist": "none"}
_DURATION_SLACK = 0.5
_GIF_HEADER_BYTES, _GIF_DESCRIPTOR_BYTES = 13, 10
_BT2020_CONSTANT_LUMINANCE = 10
_per_thread = threading.local()

# A forked loader worker has none of FFmpeg's threads. If it collected a decoder that its parent had left as garbage,
# it would wait for them for ever.
os.register_at_fork(after_in_child=gc.freeze)


@contextmanager
def open_video(file: IO[bytes], advice: str = "") -> Iterator["VideoStream"]:
    """Open the stream that FFmpeg finds best, which is not always the first.

    `advice` ends the error if there is none.
    """
    require_extra("video", "av")
    import av

    file.seek(0)
    is_gif = file.read(4) == b"GIF8"
    file.seek(0)
    if is_gif:
        file = io.BytesIO(_whole_gif(file.read()))
    try:
        with av.open(file, "r", container_options=_CONTAINERS, metadata_errors="ignore") as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise SampleError(f"the file has no video stream that FFmpeg can decode. {advice}".rstrip(". "))
            most_pixels = limits.IMAGE_PIXELS.value
            if stream.width * stream.height > most_pixels:
                raise limits.IMAGE_PIXELS.refusal(f"a frame ({stream.width} x {stream.height})")
            decoder = stream.codec_context
            decoder.options = {"max_pixels": str(min(most_pixels, 2**31 - 1))}
            if decoder.name == "h264":
                # `explode` would refuse a video that begins inside an open group of pictures. This decoder marks a
                # damaged frame instead, though it misses some when several threads share the frame.
                decoder.thread_count = 1
            else:
                decoder.options["err_detect"] = "explode"  # Without this, a decoder paints over damage.
            yield stream
    except av.error.MemoryError:
        raise
    except av.FFmpegError as error:
        raise SampleError(f"not a video, or a damaged one ({error.strerror})") from None


def video_frames(file: IO[bytes], start: float = 0.0) -> Generator["VideoFrame"]:
    """Yield the frames from a key frame near the timestamp `start`, which is mostly the one at or before it."""
    with open_video(file) as stream:
        import av

        container: Any = stream.container
        if start > 0 and stream.time_base:
            container.seek(int(start / stream.time_base), stream=stream)
        is_h264, is_broadcast = stream.codec_context.name == "h264", container.format.name == "mpegts"
        n_packets, end, has_begun = 0, 0.0, not is_broadcast
        for packet in container.demux(stream):
            # A transport stream is also called corrupt where two of its segments were joined.
            if packet.is_corrupt and not is_broadcast:
                raise SampleError("the video is cut or damaged")
            n_packets += packet.size > 0
            has_begun = has_begun or packet.is_keyframe
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                if has_begun:
                    raise
                continue  # A recording, or a seek in one, may begin between two key frames.
            for frame in frames:
                if is_h264 and frame.is_corrupt:
                    raise SampleError("the video is cut or damaged")
                end = (frame.time or 0.0) + seconds_shown(frame)
                yield frame
        if _is_cut(stream, None if start else n_packets, end):
            raise SampleError(f"the video is cut: it ends at {end:.2f} s, before its stated end")


def animation_frames(data: bytes) -> Generator["VideoFrame"]:
    """An animated WebP, PNG or AVIF, which Pillow reads better than FFmpeg does. A still picture is one frame."""
    require_extra("video", "av")
    import av

    image, milliseconds = picture_files.open_picture(data), 0
    for number in range(getattr(image, "n_frames", 1) if picture_files.is_animated(image) else 1):
        image.seek(number)
        picture_files.check_size(image.height, image.width)
        if image.mode.startswith(("I", "F")):
            raise SampleError("a picture of more than 8 bits is no video. Read it with `as: image` or `as: raw`")
        frame = av.VideoFrame.from_ndarray(picture_files.with_alpha(image), format="rgba")
        frame.time_base, frame.pts = Fraction(1, 1000), milliseconds
        frame.duration = round(image.info.get("duration") or 100)  # Browsers show a frame without one for 100 ms.
        milliseconds += frame.duration
        yield frame


def seconds_shown(frame: "VideoFrame") -> float:
    """Return how long a frame is shown, or 0 if the file does not say."""
    return float((frame.duration or 0) * (frame.time_base or 0))


def turn_of(frame: "VideoFrame") -> Turn:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return NO_TURN if matrix is None else Turn.of_display_matrix(bytes(matrix))


def to_rgb(
    frame: "VideoFrame", size: Size | None = None, background: str = "none", notices: set[str] | None = None
) -> np.ndarray:
    """Convert a frame to uint8 (H, W, 3), without turning it. With `size`, it is resized bicubically."""
    import av

    has_alpha = background != "none" and any(part.is_alpha for part in frame.format.components)
    options: dict[str, Any] = {"format": "rgba" if has_alpha else "rgb24", "threads": 1}
    if size and size != (frame.height, frame.width):
        options |= {"height": size[0], "width": size[1], "interpolation": "BICUBIC"}
    # PyAV's own converter may have threads from the user's calls, for which a forked worker would wait for ever.
    if not hasattr(_per_thread, "converter"):
        _per_thread.converter = av.video.reformatter.VideoReformatter()
    try:
        converted = _per_thread.converter.reformat(frame, **options)
    except av.error.OSError:  # FFmpeg converts only the common matrices, so the nearest of those stands in.
        nearest = "BT2020" if frame.colorspace >= _BT2020_CONSTANT_LUMINANCE else "ITU601"
        converted = _per_thread.converter.reformat(frame, **options, src_colorspace=nearest, dst_colorspace=nearest)
        if notices is not None:
            notices.add("videos_with_rare_colour_matrix")
    pixels: np.ndarray = converted.to_ndarray()
    return over_background(pixels, background) if has_alpha else pixels


def to_grey(frame: "VideoFrame") -> np.ndarray:
    """(H, W) with the stored values: uint8, uint16 for 9 to 16 bits, or float32."""
    if not frame.format.name.startswith("gray"):
        raise SampleError(f"`as: raw` reads only grey videos, and this one is {frame.format.name}. Use `as: video`")
    return frame.to_ndarray()


def stated_end(stream: "VideoStream | AudioStream", origin: float) -> float | None:
    """The timestamp at which a stream ends, if the header says so. `origin` is that of its first frame."""
    if stream.container.format.name.startswith("mov") and stream.duration and stream.time_base:
        return origin + float(stream.duration * stream.time_base)
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
    return None


def _is_cut(stream: "VideoStream", n_packets: int | None, end: float) -> bool:
    """Whether the file is truncated. FFmpeg does not say, but MP4 lists its frames, and Matroska has a duration.

    `n_packets` is None if the file was not read from its beginning. `end` is where the last frame ended.
    """
    container = stream.container
    if container.format.name.startswith("mov"):
        entries = stream.index_entries
        if n_packets is not None:
            return n_packets < len(entries)
        return len(entries) > 0 and entries[-1].pos + entries[-1].size > getattr(container, "size", 0) > 0
    if not container.format.name.startswith("matroska") or (n_packets is None and not end):
        return False
    if (stated := stated_end(stream, 0.0)) is not None:
        return end + _DURATION_SLACK < stated
    # The whole file's duration may be that of its sound.
    return len(container.streams) == 1 and end + _DURATION_SLACK < (getattr(container, "duration", 0) or 0) / 1e6


def _whole_gif(data: bytes) -> bytes:
    """Return a GIF up to its trailer, after which some web hosts add text. Raise if it has none."""

    def palette_bytes(flags: int) -> int:
        return 3 << ((flags & 7) + 1) if flags & 0x80 else 0

    try:
        # A block begins with "!" for an extension, "," for an image, or ";" for the trailer. The first two end in
        # pieces of data, each after a byte with its length, up to a length of 0.
        at = _GIF_HEADER_BYTES + palette_bytes(data[10])
        while (block := chr(data[at])) != ";":
            if block not in "!,":
                at += 1
                continue
            at += 2 if block == "!" else _GIF_DESCRIPTOR_BYTES + palette_bytes(data[at + 9]) + 1
            while length := data[at]:
                at += length + 1
            at += 1
    except IndexError:
        raise SampleError("the video is cut: the GIF has no trailer") from None
    return data[: at + 1]
