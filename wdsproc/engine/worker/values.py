"""From what a step returned for one sample to the bytes of its members."""

import io
import json
from functools import lru_cache
from typing import Any

import numpy as np

from wdsproc.errors import SampleError
from wdsproc.format.samples.arrays import NPY_HEADER_BYTES, describe_npy, encode_npy
from wdsproc.format.samples.integers import exact_array, leaves
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector
from wdsproc.steps.member import Member

_FEW_NUMBERS = 4096
_selector_of = lru_cache(maxsize=4096)(Selector.of_field)


def to_members(name: str, outputs: dict[str, Any], dtype: str) -> dict[str, bytes]:
    """By field: `<name>.npy` for the main output, `<name>_<output>.npy` for the others; `.txt` and `.json` likewise."""
    members = {}
    for output, value in outputs.items():
        extension, data = _encode(value, dtype)
        field = f"{name}_{output}.{extension}" if output else f"{name}.{extension}"
        if isinstance(value, Member):
            _check_readable(field, data)
        members[field] = data
    return members


def to_json(value: Any) -> str:
    return json.dumps(value, default=_plain, allow_nan=False, ensure_ascii=False)


def _encode(value: Any, dtype: str) -> tuple[str, bytes]:
    try:
        if isinstance(value, Member):
            return value.extension, value.data
        if isinstance(value, str):
            return "txt", value.encode()
        if isinstance(value, list) and not value:
            raise SampleError("an empty list could be .npy or .json. Return an empty array, or a dict around the list")
        if isinstance(value, dict) or (isinstance(value, list) and not _holds_only_numbers(value)):
            return "json", to_json(value).encode()
        return "npy", encode_npy(_storable(value, dtype))
    except (TypeError, ValueError) as error:
        raise SampleError(f"the result cannot be stored: {error}") from None


def _check_readable(field: str, data: bytes) -> None:
    """Readers go by the extension. Of a picture, only the header is read."""
    try:
        value = _selector_of(field).fetch(Sample.from_bytes("", {field: data}))
        if field.endswith(".npy"):
            describe_npy(data[:NPY_HEADER_BYTES])  # The output's record will need this.
    except (SampleError, ValueError) as error:
        raise SampleError(f"the Member is not what its extension says: {error}") from None
    if isinstance(value, np.ndarray) and value.dtype.kind in "fc":
        _finite(value)


def _holds_only_numbers(value: list[Any]) -> bool:
    return not any(leaf is None or isinstance(leaf, str | dict) for leaf in leaves(value))


def _storable(value: Any, dtype: str) -> np.ndarray:
    if any(isinstance(leaf, np.ma.MaskedArray) and np.any(leaf.mask) for leaf in leaves(value)):
        raise SampleError(
            "the result is a masked array, and .npy has no mask. "
            "Return its .filled(value), and np.ma.getmaskarray of it as another output"
        )
    array = exact_array(value)
    if array.dtype.kind in "OS":
        for leaf in leaves(value):
            _refuse_file(leaf)
    if array.dtype.kind == "O" and all(isinstance(leaf, int) for leaf in leaves(value)):
        raise SampleError("the result holds an integer of more than 64 bits. Return it as a string, or in a dict")
    if array.dtype.kind in "biu":
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    # JAX's bfloat16 and float8 are not among NumPy's own kinds.
    if array.dtype.kind not in "fc" and "float" not in array.dtype.name:
        raise SampleError(f"the result is {value!r:.60}. Return an array, a number, a string or a dict")
    if array.dtype.kind == "c":
        return _finite(array)
    if array.dtype.kind == "f" and array.dtype.itemsize > 2 and array.size > _FEW_NUMBERS:
        # The extremes show any NaN, infinity or overflow, in a tenth of the time that testing float16 takes.
        _finite(np.array([array.min(), array.max()]), dtype)
        return array.astype(dtype, copy=False)
    return _finite(array, dtype)


def _finite(array: np.ndarray, dtype: str | None = None) -> np.ndarray:
    """The array in this dtype, if all of its values are finite there."""
    stored = array
    if dtype and array.dtype != dtype:
        with np.errstate(over="ignore"):
            stored = array.astype(dtype)
    if not np.isfinite(stored).all():
        if np.isfinite(array).all():
            raise SampleError(f"the result reaches {np.abs(array).max():.3g}, which overflows dtype {dtype}")
        raise SampleError("the result holds NaN or infinity")
    return stored


def _refuse_file(value: Any) -> None:
    if isinstance(value, Member):
        raise SampleError("a Member is a file of its own, so it cannot be in a dict or a list. Make it a named output")
    if isinstance(value, bytes | io.BytesIO):
        raise SampleError(
            f"the result holds {type(value).__name__}, of no known format. "
            "To store a file, return wdsproc.Member(extension, data), as in Member('jpg', file.getvalue())"
        )


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    _refuse_file(value)
    raise TypeError(f"a {type(value).__name__} does not fit in JSON")
