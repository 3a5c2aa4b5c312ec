"""JPEG through libjpeg-turbo. Unlike Pillow, this refuses a file in which pixel data is missing."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import simplejpeg

from wdsproc.errors import SampleError
from wdsproc.format.samples.appearance import Turn, exif_orientation, xmp_orientation
from wdsproc.format.samples.options import Size

_APP1, _APP2, _START_OF_SCAN, _END = 0xE1, 0xE2, 0xDA, 0xD9
_END_MARKER, _SEQUENTIAL_SCAN = b"\xff\xd9", bytes([0, 63, 0])
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_PROFILE = b"ICC_PROFILE\0"
_SEGMENT = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_RESTART_OR_END = re.compile(rb"(\xff[\xd0-\xd7\xd9])")
_SMALL_BYTES = 32 << 10
_ZEROS_IN_DATA = 4  # A longer run of zeros before a marker is padding.


class Header(NamedTuple):
    height: int
    width: int
    turn: Turn


# The last small file's header, as bytes and parsed. The next frame mostly has the same, and comparing is far cheaper.
_last: tuple[bytes, Header] | None = None


def read_header(data: bytes) -> Header | None:
    """Return a JPEG's size and turn. The result is None for other formats, and for CMYK, which is left to Pillow."""
    global _last
    if (last := _last) and data.startswith(last[0]):
        return last[1]
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # The second is for a chroma layout that simplejpeg has no name for.
        return None
    if colorspace in ("CMYK", "YCCK"):
        return None
    by_exif, by_xmp, at = None, None, 2
    # The decoder has just checked these segments, so they can be walked without the search that `_segments` does.
    while (marker := data[at + 1]) != _START_OF_SCAN:
        if marker == 0xFF or 0xD0 <= marker <= 0xD7 or marker == 1:  # A fill byte, or a marker without parameters.
            at += 1 if marker == 0xFF else 2
            continue
        start, at = at + 4, at + 2 + max(2, data[at + 2] << 8 | data[at + 3])
        if marker == _APP1 and by_exif is None and data.startswith(_EXIF, start):
            by_exif = exif_orientation(data[start + len(_EXIF) : at])
        elif marker == _APP1 and data.startswith(_XMP, start):
            by_xmp = xmp_orientation(data[start:at])
    header = Header(height, width, Turn.of_exif(by_xmp if by_exif is None else by_exif))
    if len(data) < _SMALL_BYTES:
        _last = data[: at + 2], header
    return header


def reduced_size(size: Size, needed: Size) -> Size:
    """Return a half, a quarter or an eighth of `size`, if that is still twice `needed`. Other scales decode slowly."""
    for factor in (8, 4, 2):
        if all(side >= 2 * factor * least for side, least in zip(size, needed, strict=True)):
            return -(-size[0] // factor), -(-size[1] // factor)
    return size


def decode_into(data: bytes, pixels: np.ndarray, notices: set[str]) -> None:
    """Fill uint8 (H, W, 3), or the first three channels of (H, W, 4), which has the whole size or a reduced one."""
    height, width, channels = pixels.shape
    colorspace = "RGB" if channels == 3 else "RGBX"
    try:
        simplejpeg.decode_jpeg(data, colorspace, buffer=pixels, min_height=height, min_width=width)
        return
    except ValueError as error:  # This is the decoder's first warning, which hides any later one.
        warning = str(error)
    if mended := _mended(data, warning):
        decode_into(mended, pixels, notices)
        return
    with suppress(ValueError):
        if "extraneous bytes" in warning and not _lacks_data(data):
            simplejpeg.decode_jpeg(data, colorspace, buffer=pixels, strict=False, min_height=height, min_width=width)
            notices.add("jpegs_with_spare_bytes")
            return
    raise SampleError(f"damaged JPEG ({warning})")


def colour_profile(data: bytes) -> bytes:
    """Join the ICC profile from its segments, each of which has its number and their count. Empty if one is lost."""
    parts = []
    for marker, start, end in _segments(data):
        if marker == _START_OF_SCAN:
            break
        if marker == _APP2 and data.startswith(_PROFILE, start):
            parts.append(data[start + len(_PROFILE) : end])
    if any(int.from_bytes(part[1:2]) != len(parts) for part in parts):
        return b""
    return b"".join(part[2:] for part in sorted(parts))


def _mended(data: bytes, warning: str) -> bytes | None:
    """Repair a fault that harms no pixel, so that the decoder can go on to report any other. Return None otherwise."""
    mended = bytearray(data)
    if "Invalid SOS parameters" in warning:  # Some phones write zeros for those that a sequential scan does not use.
        for marker, _, end in _segments(data):
            if marker == _START_OF_SCAN:
                mended[end - 3 : end] = _SEQUENTIAL_SCAN
    elif "Premature end of JPEG file" in warning and not data.endswith(_END_MARKER) and _has_every_scan(data):
        mended = mended.removesuffix(b"\xff") + _END_MARKER
    return None if mended == data else bytes(mended)


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield each marker up to the end marker, with the start and the end of its parameters."""
    end = 0
    while found := _SEGMENT.search(data, end):
        marker, at = data[found.end() - 1], found.end()
        end = at + int.from_bytes(data[at : at + 2], "big")
        yield marker, at + 2, end
        if marker == _END:
            return


def _has_every_scan(data: bytes) -> bool:
    """Whether the scans give all 64 coefficients of every component in full.

    A progressive file that is truncated between two scans decodes without a warning, but blurred.
    """
    is_progressive, n_components, finished = False, 0, set[tuple[int, int]]()
    for marker, start, end in _segments(data):
        if end > len(data):
            return False
        if marker in (0xC0, 0xC1, 0xC2, 0xC9, 0xCA):
            is_progressive, n_components = marker in (0xC2, 0xCA), data[start + 5]
        elif marker == _START_OF_SCAN:
            first, last, bits = data[end - 3 : end] if is_progressive else _SEQUENTIAL_SCAN
            if bits & 0x0F == 0:  # The scan holds the lowest bit of these coefficients.
                finished |= {(part, at) for part in data[start + 1 : end - 3 : 2] for at in range(first, last + 1)}
    return len(finished) == 64 * n_components


def _lacks_data(data: bytes) -> bool:
    """Whether pixel data is missing from a file that the decoder says has extraneous bytes.

    The file is decoded twice, once with filler before each restart marker and the end marker. If the data is complete,
    the decoder never reads that filler, and both results are equal.
    """
    scan = next(end for marker, _, end in _segments(data) if marker == _START_OF_SCAN)
    parts = _RESTART_OR_END.split(data[scan:].partition(_END_MARKER)[0] + _END_MARKER)
    coded = [part[: len(part.rstrip(b"\0")) + _ZEROS_IN_DATA] for part in parts[:-1:2]]

    def decode_with(filler: bytes) -> np.ndarray:
        varied = b"".join(part + filler + marker for part, marker in zip(coded, parts[1::2], strict=True))
        return np.asarray(simplejpeg.decode_jpeg(data[:scan] + varied, strict=False))

    return not (_has_every_scan(data) and np.array_equal(decode_with(b""), decode_with(b"\xb5\x6d" * 16)))
