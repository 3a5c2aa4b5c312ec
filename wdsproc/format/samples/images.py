"""Images as uint8 RGB. The size is read first, so that the caller can say where the pixels go.

Pixels come as they are stored: EXIF orientation is not applied, and alpha is dropped.
"""

import io
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import simplejpeg

from wdsproc.errors import SampleError
from wdsproc.format.storage import limits

if TYPE_CHECKING:
    from PIL.Image import Image

EXTENSIONS = frozenset(
    [
        "jpg",
        "jpeg",
        "jfif",
        "png",
        "webp",
        "bmp",
        "tif",
        "tiff",
        "ppm",
        "pgm",
        "pbm",
        "pnm",
        "avif",
        "jp2",
        "img",
        "image",
    ]
)
# Left to itself Pillow tries every format it knows, and for some of them it starts another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_HARMLESS_JPEG_WARNING = "Invalid SOS parameters"  # Some phones write these; the pixels are whole.
_ORIENTATION_TAG = 274
_START_OF_SCAN, _SMALL_JPEG_BYTES = b"\xff\xda", 32 << 10


class EncodedImage:
    __slots__ = ("_data", "_is_plain_jpeg", "shape")

    # Small frames mostly have the very header of the one before, and comparing it is far cheaper than parsing it.
    _last_plain_jpeg: ClassVar[tuple[bytes, tuple[int, int, int]]] = b"", (0, 0, 3)

    def __init__(self, data: bytes) -> None:
        self._data = data
        header, self.shape = EncodedImage._last_plain_jpeg
        if header and data.startswith(header) and self.shape[0] * self.shape[1] <= limits.IMAGE_PIXELS.value:
            self._is_plain_jpeg = True
            return
        try:
            height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
            self._is_plain_jpeg = colorspace not in ("CMYK", "YCCK")
        except (ValueError, KeyError):  # Another format, or a chroma layout that simplejpeg has no name for.
            self._is_plain_jpeg = False
            image = _open(data)
            width, height = image.size[:: -1 if _tiff_orientation(image) > 4 else 1]
        if height * width > limits.IMAGE_PIXELS.value:
            raise limits.IMAGE_PIXELS.refusal(f"the image ({width} x {height})")
        self.shape = (height, width, 3)
        if self._is_plain_jpeg and len(data) < _SMALL_JPEG_BYTES:
            EncodedImage._last_plain_jpeg = data[: data.rfind(_START_OF_SCAN)], self.shape

    def decode_into(self, pixels: np.ndarray) -> None:
        """Fill uint8 (H, W, 3), or the first three channels of (H, W, 4)."""
        if self._is_plain_jpeg:
            try:
                simplejpeg.decode_jpeg(self._data, "RGB" if pixels.shape[2] == 3 else "RGBX", buffer=pixels)
                return
            except ValueError as error:
                # Pillow would paint over damaged data without a word.
                if _HARMLESS_JPEG_WARNING not in str(error):
                    raise SampleError(f"damaged JPEG ({error})") from None
        pixels[..., :3] = _rgb(_open(self._data))


def _open(data: bytes) -> "Image":
    from PIL import Image, UnidentifiedImageError

    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.IMAGE_PIXELS.value)
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise SampleError(f"not an image, or a damaged one: it starts with {data[:16]!r}") from None
    except Image.DecompressionBombError:
        raise limits.IMAGE_PIXELS.refusal("the image") from None


def _tiff_orientation(image: "Image") -> int:
    """TIFF is the one format that Pillow turns upright unasked, which has to be undone."""
    return int(image.getexif().get(_ORIENTATION_TAG, 1)) if image.format == "TIFF" else 1


def _rgb(image: "Image") -> np.ndarray:
    from PIL.Image import Transpose

    undo = {
        2: Transpose.FLIP_LEFT_RIGHT,
        3: Transpose.ROTATE_180,
        4: Transpose.FLIP_TOP_BOTTOM,
        5: Transpose.TRANSPOSE,
        6: Transpose.ROTATE_90,
        7: Transpose.TRANSVERSE,
        8: Transpose.ROTATE_270,
    }.get(_tiff_orientation(image))
    if undo is not None:
        image = image.transpose(undo)
    if image.mode == "F":
        raise SampleError("a floating-point image has no fixed range. Store it as .npy")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16-bit grey at 255.
        return np.expand_dims(np.asarray(image).clip(0, 0xFFFF) >> 8, 2)
    image.info.pop("transparency", None)
    return np.asarray(image.convert("RGB"))
