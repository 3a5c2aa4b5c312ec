"""Kind `image`: uint8 RGB. The size is read first, so that the caller can say where the pixels go."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from wdsproc.errors import SampleError
from wdsproc.format.samples import jpeg, picture_files
from wdsproc.format.samples.appearance import NO_TURN, copy_pixels, over_background
from wdsproc.format.samples.options import Options, Size
from wdsproc.format.samples.pending import PendingFrames, as_sample_error
from wdsproc.format.storage import limits

if TYPE_CHECKING:
    from PIL.Image import Image

EXTENSIONS = frozenset("jpg jpeg jfif png webp bmp tif tiff ppm pgm pbm pnm avif jp2 img image".split())  # noqa: SIM905
_DARK_BELOW = 1 << 14  # A 16-bit picture with no larger value is likely a sensor's 10, 12 or 14 bits.
_PLAIN_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


class EncodedImage:
    """One picture file, of which only the header has been read. `shape` is the shape that it will decode to."""

    __slots__ = ("_data", "_jpeg", "_options", "_size", "_turn", "field", "shape")

    def __init__(self, field: str, data: bytes, options: Options) -> None:
        self.field, self._data, self._options = field, data, options
        self._jpeg = jpeg.read_header(data)
        if self._jpeg:
            height, width, turn = self._jpeg
            picture_files.check_size(height, width)
            self._turn = turn if options.orientation == "upright" else NO_TURN
        else:
            image = picture_files.open_picture(data)
            width, height = image.size
            self._turn = picture_files.turn_for(image, data, options.orientation)
        self._size = size = self._turn.size(height, width)  # The size after turning, before resizing.
        if options.size:
            size = options.resized(*size)
            picture_files.check_size(*size)
        self.shape = (*size, 3)

    def decode(self, notices: set[str], needed: Size | None = None) -> np.ndarray:
        """Return uint8 (H, W, 3), perhaps as a turned view. With `fast`, it may be smaller than `shape`."""
        size, options, turn = self._size, self._options, self._turn
        if options.size:
            needed = self.shape[0], self.shape[1]
        if self._jpeg:
            height, width = jpeg.reduced_size(size, needed) if needed and options.fast else size
            pixels = np.empty((width, height, 3) if turn.transposes else (height, width, 3), np.uint8)
            jpeg.decode_into(self._data, pixels, notices)
        else:
            pixels = _rgb(picture_files.open_picture(self._data), options.background, notices)
        if turn is not NO_TURN:
            pixels = turn.view(pixels)
        return _resized(pixels, needed) if needed and options.size else pixels

    @property
    def can_be_reduced(self) -> bool:
        return self._options.fast and self._jpeg is not None

    def decode_into(self, pixels: np.ndarray, notices: set[str]) -> None:
        """Fill uint8 (H, W, 3), or the first three channels of (H, W, 4)."""
        if self._jpeg and self._turn is NO_TURN and not self._options.size:
            jpeg.decode_into(self._data, pixels, notices)
        else:
            copy_pixels(self.decode(notices), pixels[..., :3])

    def is_plain(self, format: str) -> bool:
        """Whether the file has this format, by Pillow's name, and gives any reader the pixels that `decode` gives.

        Readers differ in what they make of a turn, transparency, an animation, CMYK and 16-bit grey.
        """
        if self.shape[:2] != self._size:
            return False
        if self._jpeg:
            return format == "JPEG" and self._jpeg.turn is NO_TURN
        image = picture_files.open_picture(self._data)
        if image.format != format or image.mode not in _PLAIN_MODES or picture_files.is_animated(image):
            return False
        if picture_files.turn_for(image, self._data, "upright") is not NO_TURN:
            return False
        return not image.has_transparency_data or bool(picture_files.with_alpha(image)[..., 3].min() == 255)

    def checked_bytes(self, notices: set[str]) -> bytes:
        """Return the stored file, after decoding it to check that it is whole.

        A JPEG is checked at its smallest size.
        """
        if self._jpeg:
            height, width = jpeg.reduced_size((self._jpeg.height, self._jpeg.width), (1, 1))
            jpeg.decode_into(self._data, np.empty((height, width, 3), np.uint8), notices)
        else:
            self.decode(notices)
        return self._data

    def colour_profile(self) -> bytes:
        """Return the picture's ICC profile if it is for RGB. One for grey or CMYK does not fit the decoded pixels."""
        if self._jpeg:
            profile = jpeg.colour_profile(self._data)
        else:
            profile = picture_files.open_picture(self._data).info.get("icc_profile") or b""
        return profile if profile[16:20] == b"RGB " else b""


class PendingPixels(PendingFrames):
    """An image (H, W, 3) or a sequence of them (T, H, W, 3), measured but not yet decoded."""

    __slots__ = ("images", "shape")

    def __init__(self, images: Sequence[EncodedImage], is_sequence: bool) -> None:
        self.images, first = images, images[0].shape
        for image in images:
            if image.shape != first:
                raise SampleError(
                    f"the frames differ in size: {images[0].field} is {first[1]} x {first[0]}, "
                    f"but {image.field} is {image.shape[1]} x {image.shape[0]}. "
                    "To stretch them to one size, give the selector `size: [height, width]`"
                )
        self.shape = (len(images), *first) if is_sequence else first
        super().__init__(math.prod(self.shape))
        limits.SEQUENCE_BYTES.check(self.nbytes, "the decoded sequence")

    @property
    def is_one_picture(self) -> bool:
        return len(self.shape) == 3

    def decode(self) -> np.ndarray:
        pixels = np.empty(self.shape, np.uint8)
        for image, frame in zip(self.images, pixels.reshape(-1, *self.shape[-3:]), strict=True):
            self._decode_into(image, frame)
        return pixels

    def frames(self, needed: Callable[[int, int], Size] | None = None) -> Iterator[np.ndarray]:
        can_reduce = all(image.can_be_reduced for image in self.images)  # Or else they would differ in size.
        needed_size = needed(self.shape[-3], self.shape[-2]) if needed and can_reduce else None
        for image in self.images:
            try:
                frame = image.decode(self.notices, needed_size)
            except Exception as error:
                raise as_sample_error(image.field, error) from None
            yield frame

    def decode_channels_first(self, buffer: np.ndarray | None = None) -> np.ndarray:
        """The pixels as (3, H, W) or (T, 3, H, W), in `buffer` if one of `nbytes` is given."""
        height, width, _ = self.shape[-3:]
        planes = (np.empty(self.nbytes, np.uint8) if buffer is None else buffer).reshape(-1, 3, height * width)
        scratch = np.empty(height * width * 4 + 2, np.uint8)
        frame = scratch[:-2].reshape(height, width, 4)
        # A frame is decoded with 4 bytes a pixel. Row c of `words` reads those bytes as 32-bit words that begin at
        # byte c, so each word's low byte is channel c, and the last words reach 2 bytes past the frame. Casting the
        # words to uint8 is three times as quick as transposing bytes.
        words = np.ndarray((3, height * width), "<u4", scratch, strides=(1, 4))
        for image, target in zip(self.images, planes, strict=True):
            self._decode_into(image, frame)
            np.copyto(target, words, casting="unsafe")
        return planes.reshape(*self.shape[:-3], 3, height, width)

    def _decode_into(self, image: EncodedImage, frame: np.ndarray) -> None:
        try:
            image.decode_into(frame, self.notices)
        except Exception as error:
            raise as_sample_error(image.field, error) from None


def _rgb(image: "Image", background: str, notices: set[str]) -> np.ndarray:
    if picture_files.is_animated(image):
        notices.add("animations_read_as_pictures")
    if image.mode == "F":
        raise SampleError("a floating-point image has no fixed range. Read it with `as: raw`")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16-bit grey at 255.
        values = np.asarray(image)
        if 0 < values.max() < _DARK_BELOW:
            notices.add("dark_16_bit_pictures")
        grey = (values.clip(0, 0xFFFF) >> 8).astype(np.uint8)
        if background != "none" and "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255 if background == "white" else 0
        return np.dstack([grey] * 3)
    if background != "none" and image.has_transparency_data:
        return over_background(picture_files.with_alpha(image), background)
    image.info.pop("transparency", None)
    return np.asarray(image.convert("RGB"))


def _resized(pixels: np.ndarray, size: Size) -> np.ndarray:
    from PIL import Image

    if not pixels.flags.c_contiguous:
        turned, pixels = pixels, np.empty(pixels.shape, np.uint8)
        copy_pixels(turned, pixels)
    return np.asarray(Image.fromarray(pixels).resize((size[1], size[0]), Image.Resampling.BICUBIC))
