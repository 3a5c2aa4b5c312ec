"""Decode the images of a whole batch into one buffer, so that nobody has to stack them afterwards."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from itertools import accumulate
from typing import Any

import numpy as np

from wdsproc.errors import SampleError
from wdsproc.format.samples import codecs
from wdsproc.format.samples.images import EncodedImage
from wdsproc.format.storage import limits

_BYTES_PER_SHARE = 2 << 20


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


def decode_together(values: Sequence[Any], pool: Executor | None = None) -> list[Any]:
    """The values, with pending pixels decoded back to back. One that fails becomes its `SampleError`."""
    decoded = list(values)
    places = [place for place, value in enumerate(values) if isinstance(value, PendingPixels)]
    ends = list(accumulate(values[place].nbytes for place in places))
    buffer = np.empty(ends[-1] if ends else 0, np.uint8)

    def decode(share: Sequence[tuple[int, int]]) -> None:
        for place, end in share:
            try:
                decoded[place] = values[place].decode(buffer[end - values[place].nbytes : end])
            except SampleError as error:
                decoded[place] = error

    work = list(zip(places, ends, strict=True))
    step = max(1, len(work) * _BYTES_PER_SHARE // max(1, len(buffer)))
    list((pool.map if pool else map)(decode, (work[start : start + step] for start in range(0, len(work), step))))
    return decoded


def concatenate(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, without the copy when the arrays already lie back to back in one buffer."""
    first, buffer = arrays[0], arrays[0].base
    if not (isinstance(buffer, np.ndarray) and buffer.flags.c_contiguous):
        return np.concatenate(arrays)
    start = end = first.ctypes.data
    for array in arrays:
        alike = array.dtype == first.dtype and array.shape[1:] == first.shape[1:] and array.flags.c_contiguous
        if not alike or array.base is not buffer or array.ctypes.data != end:
            return np.concatenate(arrays)
        end += array.nbytes
    shape = (sum(map(len, arrays)), *first.shape[1:])
    return np.ndarray(shape, first.dtype, buffer, start - buffer.ctypes.data)
