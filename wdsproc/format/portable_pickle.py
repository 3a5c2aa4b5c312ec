"""Pickles for other people's code. NumPy 2's own name modules that NumPy 1 lacks."""

import io
import pickle
from typing import Any

import numpy as np

from wdsproc.format.arrays import npy_header


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return NotImplemented
        if value.dtype.hasobject:
            return np.array, (value.item(), "O")
        return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))


def encode_object_npy(content: dict[str, Any]) -> bytes:
    """What `np.save` makes of a dict, for `np.load(path, allow_pickle=True).item()`."""
    stream = io.BytesIO()
    stream.write(npy_header(np.dtype(object), ()))
    _Pickler(stream, protocol=4).dump(np.array(content, object))
    return stream.getvalue()
