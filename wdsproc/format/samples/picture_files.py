"""Open a picture with Pillow, whichever format it has."""

import importlib.util
import io
import re
from typing import TYPE_CHECKING

import numpy as np

from wdsproc.errors import SampleError
from wdsproc.format.samples.appearance import NO_TURN, ORIENTATION_TAG, Turn
from wdsproc.format.storage import limits

if TYPE_CHECKING:
    from PIL.Image import Image

# Left to itself Pillow tries every format it knows, and for some of them it starts another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM|II[*+]\0|MM\0[*+]|P[1-6f]\s|....jP  |\xff\x4f\xff\x51"
    rb"|....ftyp(avif|hei[cxms]|mif1)",
    re.DOTALL,
)
_HEIF = re.compile(rb"....ftyp(hei[cxms]|mif1)", re.DOTALL)


def is_picture(head: bytes) -> bool:
    """Whether these first bytes are a picture's. A GIF and an AVIF sequence count as videos."""
    return _SIGNATURES.match(head) is not None


def open_picture(data: bytes) -> "Image":
    """Open a picture and check its size, reading only the header."""
    from PIL import Image, PngImagePlugin, UnidentifiedImageError

    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.IMAGE_PIXELS.value)
    # Pillow's own limits refuse an ordinary colour profile or editing history.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = limits.INFLATED_BYTES.value
    try:
        is_heic = _HEIF.match(data) and b"avif" not in data[: int.from_bytes(data[:4], "big")]
        image = _open_heic(data) if is_heic else Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        hint = ". It looks like a video, which needs `as: video`" if data[4:8] == b"ftyp" else ""
        raise SampleError(f"not an image, or a damaged one: it starts with {data[:16]!r}{hint}") from None
    except Image.DecompressionBombError:
        raise limits.IMAGE_PIXELS.refusal("the image") from None
    except ValueError as error:
        if "MAX_TEXT" in str(error):
            raise limits.INFLATED_BYTES.refusal("the PNG's profile or text") from None
        raise
    check_size(image.height, image.width)
    return image


def check_size(height: int, width: int) -> None:
    if height * width > limits.IMAGE_PIXELS.value:
        raise limits.IMAGE_PIXELS.refusal(f"the image ({width} x {height})")


def turn_for(image: "Image", data: bytes, orientation: str) -> Turn:
    """Return the turn that gives Pillow's pixels this orientation. Pillow itself turns only a TIFF upright."""
    is_tiff = image.format == "TIFF"
    pillows_orientation = "upright" if is_tiff else "stored"
    if orientation == pillows_orientation:
        return NO_TURN
    from PIL.Image import Image

    # A PNG's EXIF may follow its pixels, so Pillow decodes them first. That is avoided where there is none.
    may_follow = image.format == "PNG" and (b"eXIf" in data or b"Raw profile type exif" in data)
    try:
        exif = image.getexif() if may_follow else Image.getexif(image)  # The base class's method never decodes.
        turn = Turn.of_exif(exif.get(ORIENTATION_TAG))
    except MemoryError:
        raise
    except Exception:  # Broken EXIF raises errors of many types, and the pixels are none the worse for it.
        return NO_TURN
    return turn.inverse if is_tiff else turn


def is_animated(image: "Image") -> bool:
    """Whether the picture has several frames. In a camera's JPEG or HEIC, the others are previews and depth maps."""
    return image.format not in ("MPO", "HEIF") and bool(getattr(image, "is_animated", False))


def with_alpha(image: "Image") -> np.ndarray:
    """Return uint8 (H, W, 4), whether the transparency comes from a channel, a palette or one colour."""
    return np.asarray(image.convert("RGBA"))


def _open_heic(data: bytes) -> "Image":
    """libheif puts the tiles together, and always turns the picture upright."""
    if importlib.util.find_spec("pillow_heif") is None:
        raise SampleError("a HEIC photo needs wdsproc's extra 'heic'. In wdsproc's folder, run: pip install '.[heic]'")
    from pillow_heif import HeifImageFile

    return HeifImageFile(io.BytesIO(data))  # type: ignore[no-untyped-call]
