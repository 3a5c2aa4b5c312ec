"""What is compared: for each sample either a hash of its bytes or its unit embedding."""

import json
from typing import IO

import numpy as np
import xxhash

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector
from wdsproc.format.storage.byte_sources import CHUNK, read_exactly


class Hashes:
    """A 128-bit hash for each sample that was added."""

    def __init__(self, selector: Selector) -> None:
        self._selector = selector
        self._is_value = selector.is_key or ":" in selector.text  # The selector picks a value, not whole members.
        self._digests = bytearray()

    def add(self, sample: Sample) -> None:
        self._digests += self._hash_of_value(sample) if self._is_value else self._hash_of_members(sample)

    def first_rows(self) -> np.ndarray:
        """Find for each row the first row with the same hash. That is the row itself unless it is a duplicate."""
        _, firsts, groups = np.unique(np.frombuffer(self._digests, "V16"), return_index=True, return_inverse=True)
        rows: np.ndarray = firsts[groups]
        return rows

    def _hash_of_members(self, sample: Sample) -> bytes:
        positions = self._selector.positions(sample.fields)
        if not positions:
            raise SampleError(self._selector.missing(sample.fields))
        digest = xxhash.xxh3_128()
        for position in positions:
            source, offset, size = sample.sources[position], sample.offsets[position], sample.sizes[position]
            digest.update(size.to_bytes(8))  # Without their sizes, the frames "ab", "c" would equal "a", "bc".
            for start in range(0, size, CHUNK):
                digest.update(read_exactly(source, offset + start, min(CHUNK, size - start)))
        return digest.digest()

    def _hash_of_value(self, sample: Sample) -> bytes:
        value = self._selector.read(sample)
        try:
            text = json.dumps(value, sort_keys=True, default=_as_plain_value)
        except TypeError as error:
            raise SampleError(f"{self._selector.text} cannot be compared ({error})") from None
        return xxhash.xxh3_128_digest(text.encode())


def _as_plain_value(value: object) -> object:
    """Describe a value that JSON cannot hold, such as an array inside an `.npz`, by its dtype, shape and hash."""
    if isinstance(value, bytes):
        value = np.frombuffer(value, np.uint8)
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"it holds a {type(value).__name__}")
    return [value.dtype.str, value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())]


class Embeddings:
    """A float32 unit vector for each sample that was added. They are kept in `file`, and not in memory.

    With `may_average`, a sample that has several vectors, such as a video's frames, counts as their mean.
    """

    def __init__(self, selector: Selector, may_average: bool, file: IO[bytes]) -> None:
        self._selector, self._may_average, self._file = selector, may_average, file
        self._width = 0

    def add(self, sample: Sample) -> None:
        vector = self._vector_of(sample)
        self._width = self._width or len(vector)
        if len(vector) != self._width:
            raise UsageError(
                f"{self._selector.text} is {len(vector)} wide, and the embeddings before it are {self._width} wide. "
                "Only embeddings from one model can be compared"
            )
        length = np.sqrt(np.square(vector).sum())
        if not 0 < length < np.inf:
            raise SampleError("its embedding is all zeros" if length == 0 else "its embedding holds NaN or infinity")
        self._file.write((vector / length).astype(np.float32).data)

    def matrix(self) -> np.ndarray:
        self._file.flush()
        return np.asarray(np.memmap(self._file, np.float32, "r")).reshape(-1, self._width)

    def _vector_of(self, sample: Sample) -> np.ndarray:
        value = self._selector.fetch(sample)  # A picture stays undecoded, and is refused below.
        if isinstance(value, list) and all(isinstance(item, int | float) for item in value):
            value = np.array(value, np.float64)
        if not (isinstance(value, np.ndarray) and value.dtype.kind in "iuf" and value.size):
            raise SampleError(f"{self._selector.text} is not an array of numbers, which --threshold needs")
        width = value.shape[-1] if value.ndim else 1
        is_vector = value.size == width
        if width == 1 or not (is_vector or self._may_average):
            raise UsageError(
                f"{self._selector.text} has the shape {value.shape}, and --threshold needs one vector for each sample. "
                "Give --from a field of embeddings"
            )
        if is_vector:
            return value.reshape(width).astype(np.float64)
        mean: np.ndarray = value.reshape(-1, width).mean(axis=0, dtype=np.float64)
        return mean
