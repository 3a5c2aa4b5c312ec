"""Write pickles that NumPy 1 can load too. NumPy 2's own pickles name modules that NumPy 1 lacks."""

import io
import pickle
from typing import Any

import numpy as np

from wdsproc.format.samples.arrays import npy_header


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return NotImplemented
        if value.dtype.hasobject:
            return np.array, (value.item(), "O")
        return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))


def encode_pickle(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol=4).dump(value)
    return stream.getvalue()


def encode_object_npy(content: dict[str, Any]) -> bytes:
    """What `np.save` makes of a dict, for `np.load(path, allow_pickle=True).item()`."""
    return npy_header(np.dtype(object), ()) + encode_pickle(np.array(content, object))
