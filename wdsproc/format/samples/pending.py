"""Values that are costly to decode. The caller says when, and on which thread, that happens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from wdsproc.errors import SampleError, WdsprocError, name_some
from wdsproc.format.samples.options import Size
from wdsproc.format.storage import limits

# Findings of a decoder that are worth a warning but are no error, each with its advice.
NOTICES = {
    "dark_16_bit_pictures": "their values are all small, so at 8 bits they are nearly black. Read them with `as: raw`",
    "animations_read_as_pictures": "only the first frame was used. Read them with `as: video`",
    "jpegs_with_spare_bytes": "that is mostly harmless, but damage can cause it too. Look at some of them",
    "videos_with_rare_colour_matrix": "their colours may be off. Convert them to BT.709",
    "recordings_with_gaps": "their timestamps skip, so what follows a gap comes too early. Look at some of them",
}


class Pending(ABC):
    """A value whose member has been found, but not yet decoded."""

    __slots__ = ("nbytes", "notices")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes  # About how much memory decoding takes.
        self.notices: set[str] = set()  # Keys of `NOTICES`, which decoding adds.

    @abstractmethod
    def decode(self) -> Any: ...

    def decode_channels_first(self) -> Any:
        """Decode the value with its channels before height and width, as the loader gives pictures."""
        return self.decode()

    def thin(self, stride: int) -> None:  # noqa: B027
        """If this one member is a sequence of frames, keep only frames 0, s, 2s, ..."""

    def place(self, share: float) -> None:  # noqa: B027
        """Choose the start for `start: random`: a `share` of 0 is the earliest possible, and 1 the latest."""


class PendingFrames(Pending):
    """RGB pictures that can be decoded one at a time, so that a long sequence is never whole in memory."""

    __slots__ = ()

    @property
    def is_one_picture(self) -> bool:
        return False

    @abstractmethod
    def frames(self, needed: Callable[[int, int], Size] | None = None) -> Iterator[np.ndarray]:
        """Each is uint8 (H, W, 3), and all have one size. A turned frame is a view, not a copy.

        `needed` gives the size to which the caller will resize a frame, which is what `fast` goes by.
        """


class PendingGlob(Pending):
    """The members that a glob matches, where some are pending."""

    def __init__(self, fields: Sequence[str], values: Sequence[Any]) -> None:
        self._fields, self._values = fields, values
        self._pending = [value for value in values if isinstance(value, Pending)]
        super().__init__(sum(value.nbytes for value in self._pending))
        for value in self._pending:
            value.notices = self.notices

    def decode(self) -> Any:
        return self._gather(decoded)

    def decode_channels_first(self) -> Any:
        return self._gather(lambda value: value.decode_channels_first() if isinstance(value, Pending) else value)

    def place(self, share: float) -> None:
        for value in self._pending:
            value.place(share)

    def _gather(self, decode: Callable[[Any], Any]) -> Any:
        values, nbytes = [], 0
        for value in map(decode, self._values):
            values.append(value)
            nbytes += getattr(value, "nbytes", 0)
            limits.SEQUENCE_BYTES.check(nbytes, "the decoded sequence")
        return stacked(self._fields, values)


def decoded(value: Any) -> Any:
    return value.decode() if isinstance(value, Pending) else value


def stacked(fields: Sequence[str], values: list[Any]) -> Any:
    """Stack the values into one array if all are arrays. Otherwise return the list."""
    if set(map(type, values)) != {np.ndarray}:
        return values
    if len({value.shape for value in values}) > 1:
        shapes = (f"{field} {value.shape}" for field, value in zip(fields, values, strict=True))
        raise SampleError(f"arrays of different shapes cannot be stacked: {name_some(shapes)}")
    return np.stack(values)


def as_sample_error(field: str, error: Exception) -> Exception:
    """Turn a decoder's exception into a `SampleError`, unless it says nothing about the member, like a failed read."""
    if isinstance(error, SampleError):
        return SampleError(f"{field}: {error}")
    if isinstance(error, MemoryError | ImportError | WdsprocError):
        return error
    return SampleError(f"{field}: cannot be decoded ({type(error).__name__}: {error})")
