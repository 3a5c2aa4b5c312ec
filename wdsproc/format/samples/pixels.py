"""Images whose size is known before they are decoded, so that the caller can say when and where that happens."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from wdsproc.errors import SampleError
from wdsproc.format.samples import codecs
from wdsproc.format.samples.images import EncodedImage
from wdsproc.format.storage import limits


class PendingPixels:
    """An image (H, W, 3) or a sequence of them (T, H, W, 3), measured but not yet decoded."""

    __slots__ = ("_fields", "_images", "nbytes", "shape")

    def __init__(self, fields: Sequence[str], images: Sequence[EncodedImage], is_sequence: bool) -> None:
        self._fields, self._images = fields, images
        first = images[0].shape
        for field, image in zip(fields, images, strict=True):
            if image.shape != first:
                raise SampleError(
                    f"the frames differ in size: {fields[0]} is {first[1]} x {first[0]}, "
                    f"but {field} is {image.shape[1]} x {image.shape[0]}"
                )
        self.shape = (len(images), *first) if is_sequence else first
        self.nbytes = math.prod(self.shape)
        limits.SEQUENCE_BYTES.check(self.nbytes, "the decoded sequence")

    def decode(self, buffer: np.ndarray | None = None) -> np.ndarray:
        """The pixels, in `buffer` if one of `nbytes` is given."""
        pixels = np.empty(self.shape, np.uint8) if buffer is None else buffer.reshape(self.shape)
        frames = pixels.reshape(len(self._images), *self.shape[-3:])
        for number, frame in enumerate(frames):
            self._decode_frame(number, frame)
        return pixels

    def frames(self) -> Iterator[np.ndarray]:
        """Each image (H, W, 3), decoded only when it is asked for."""
        for number in range(len(self._images)):
            frame = np.empty(self.shape[-3:], np.uint8)
            self._decode_frame(number, frame)
            yield frame

    def decode_channels_first(self, buffer: np.ndarray | None = None) -> np.ndarray:
        """The pixels as (3, H, W) or (T, 3, H, W), in `buffer` if one of `nbytes` is given."""
        height, width, _ = self.shape[-3:]
        planes = (np.empty(self.nbytes, np.uint8) if buffer is None else buffer).reshape(-1, 3, height * width)
        scratch = np.empty(height * width * 4 + 2, np.uint8)
        frame = scratch[:-2].reshape(height, width, 4)
        # Each channel is the low byte of a word. Narrowing words is three times as quick as transposing bytes.
        words = np.ndarray((3, height * width), "<u4", scratch, strides=(1, 4))
        for number, target in enumerate(planes):
            self._decode_frame(number, frame)
            np.copyto(target, words, casting="unsafe")
        return planes.reshape(*self.shape[:-3], 3, height, width)

    def _decode_frame(self, number: int, frame: np.ndarray) -> None:
        try:
            self._images[number].decode_into(frame)
        except Exception as error:
            raise codecs.as_sample_error(self._fields[number], error) from None
