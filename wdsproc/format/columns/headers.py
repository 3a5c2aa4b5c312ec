"""What the headers of arrays, pictures, videos and audio files say. `wanted` is the rest of the column's name."""

import math
from typing import Any

import numpy as np

from wdsproc.errors import SampleError, require_extra
from wdsproc.format.samples import arrays, audio, audio_files, codecs, images, jpeg, video, video_files
from wdsproc.format.samples.member import WHOLE_UP_TO, StoredMember
from wdsproc.format.samples.options import Options

_NPY_BYTES = arrays.NPY_HEADER_BYTES + 32  # With room for a single value.
_JPEG_BYTES = 128 << 10
_AS_SHOWN = Options()


class Header(dict[str, Any]):
    """Facts about a member, as opposed to its content."""


def bytes_needed(field: str, size: int) -> int:
    """How much of the member's beginning is worth fetching ahead."""
    if field.lower().rpartition(".")[2] == "npy":
        return min(size, _NPY_BYTES)
    is_recording = codecs.extension(field) in video.EXTENSIONS | audio.EXTENSIONS
    return 0 if is_recording and size > WHOLE_UP_TO else size


def of_array(field: str, member: StoredMember, wanted: tuple[str, ...]) -> Any:
    """Return an array's shape and length. An array of one number gives that number, unless one of those is wanted."""
    _, shape, _ = arrays.describe_npy(member.read_part(0, _NPY_BYTES))
    if math.prod(shape) == 1 and not wanted:
        number = arrays.decode_npy(member.read()).reshape(())[()]
        # A float32 of 0.7 is a little less than 0.7, but must meet `score >= 0.7`. So it is converted through text.
        return float(str(number)) if isinstance(number, np.floating) else number.item()
    return Header(shape=list(shape), length=shape[0] if shape else None)


def of_picture(field: str, member: StoredMember, wanted: tuple[str, ...]) -> Header:
    """Return a picture's width and height as a viewer shows it."""
    if header := jpeg.read_header(member.read_part(0, _JPEG_BYTES)):
        height, width = header.turn.size(header.height, header.width)
    else:
        if member.head()[4:11] == b"ftyphei":  # Without this, its size would be cached as unreadable.
            require_extra("heic", "pillow_heif")
        height, width, _ = images.EncodedImage(field, member.read(), _AS_SHOWN).shape
    return Header(width=width, height=height)


def of_recording(field: str, member: StoredMember, wanted: tuple[str, ...]) -> Header:
    if codecs.extension(field) in audio.EXTENSIONS:
        with audio_files.open_audio(member) as sound:
            return Header(seconds=_stated_seconds(sound.container))
    header = Header()
    if wanted in ((), ("seconds",)):
        with video_files.open_video(member.open()) as stream:
            header["seconds"] = video_files.stated_end(stream, 0.0) or _stated_seconds(stream.container)
    if wanted != ("seconds",):  # Only a frame says whether the video is turned.
        height, width, _ = next(video.PendingVideo(field, member, _AS_SHOWN).frames()).shape
        header.update(width=width, height=height)
    return header


def _stated_seconds(container: Any) -> float:
    if container.duration is None:
        raise SampleError("its header does not say how long it is")
    return float(container.duration) / 1e6
