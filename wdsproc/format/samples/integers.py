"""Keep 64-bit integers, such as hashes, exact. NumPy makes float64 of int64 and uint64 together, which rounds them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wdsproc.errors import SampleError

_EXACT_IN_FLOAT64 = 1 << 53
NO_EXACT_DTYPE = "integers that no single dtype keeps exact (large ones, beside negative ones or floats)"


def exact_dtype(arrays: Sequence[np.ndarray]) -> np.dtype | None:
    """A dtype for all of these arrays that rounds none of their integers, if there is one."""
    dtype = np.result_type(*{array.dtype for array in arrays})
    integers = [array for array in arrays if array.dtype.kind in "iu" and array.size]
    if dtype.kind not in "fc":
        return dtype
    lowest = min((int(array.min()) for array in integers), default=0)
    highest = max((int(array.max()) for array in integers), default=0)
    if any(array.dtype.kind in "fc" for array in arrays):
        return dtype if max(-lowest, highest) <= _EXACT_IN_FLOAT64 else None
    if lowest >= 0:
        return np.dtype(np.uint64)
    return np.dtype(np.int64) if highest <= np.iinfo(np.int64).max else None


def exact_array(value: Any) -> np.ndarray:
    """`np.asarray`, except that it raises `SampleError` where that would round an integer in a list."""
    array = np.asarray(value)
    if not (isinstance(value, list) and array.dtype.kind in "fc" and any(map(_is_integer, leaves(value)))):
        return array
    dtype = exact_dtype([np.asarray(leaf) for leaf in leaves(value)])
    if dtype is None:
        raise SampleError(f"the list holds {NO_EXACT_DTYPE}")
    return np.array(value, dtype)


def leaves(value: Any) -> Iterator[Any]:
    """Yield the items of nested lists, at any depth."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, list):
            yield from leaves(item)
        else:
            yield item


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) or (isinstance(value, np.ndarray) and value.dtype.kind in "iu")
