"""Clips of an array, along its first axis. Their values are never converted."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from wdsproc.errors import SampleError
from wdsproc.format.samples import arrays
from wdsproc.format.samples.member import WHOLE_UP_TO, StoredMember
from wdsproc.format.samples.pending import Pending, as_sample_error
from wdsproc.format.storage import limits
from wdsproc.steps.builtin.clips.windows import Counts, Windows
from wdsproc.steps.encoder import Result
from wdsproc.steps.member import Member


class PendingRows(Pending):
    """An `.npy` member, of which only the header has been read."""

    def __init__(self, field: str, member: StoredMember) -> None:
        super().__init__(min(member.size, WHOLE_UP_TO))
        self._member = member
        try:
            self.shape, self.is_fortran, self._dtype, self._offset = arrays.read_npy_header(member)
        except Exception as error:
            raise as_sample_error(field, error) from None

    def decode(self) -> np.ndarray:
        return arrays.decode_npy(self._member.read()).astype(self._dtype, copy=False)

    def npy_of(self, rows: range) -> bytes:
        row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize
        limits.MEMBER_BYTES.check(len(rows) * row_bytes, "a clip")
        data = self._member.read_part(self._offset + rows.start * row_bytes, len(rows) * row_bytes)
        return arrays.npy_header(self._dtype, (len(rows), *self.shape[1:])) + data


def array_clips(value: PendingRows | np.ndarray, windows: Windows, counts: Counts) -> Iterator[Result]:
    if not value.shape or not math.prod(value.shape[1:]):
        raise SampleError(f"an array of shape {value.shape} has no rows to cut")
    if any(number.denominator > 1 for number in vars(windows).values()):
        raise SampleError("for an array, `length`, `stride` and `min_length` count rows, and must be whole numbers")
    npy_of = _reader(value)
    for rows in windows.spans(1, lambda _, stop: min(stop, value.shape[0]), counts, "rows"):
        yield Result({"": Member("npy", npy_of(rows)), "span": {"start": rows.start, "end": rows.stop}})


def _reader(value: PendingRows | np.ndarray) -> Callable[[range], bytes]:
    """In Fortran order a row is spread over the whole file, so such an array is read at once."""
    if isinstance(value, PendingRows) and not value.is_fortran:
        return value.npy_of
    array = value.decode() if isinstance(value, PendingRows) else value
    return lambda rows: arrays.encode_npy(array[rows.start : rows.stop])
