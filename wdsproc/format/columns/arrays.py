"""From the values that people's JSON has to Arrow arrays, and from the types of many shards to one.

NaN and an empty object are NULL. Integers beside floats are floats. Wherever other kinds meet, all become text.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any, Self

import pyarrow as pa

from wdsproc.format.columns.column import ABSENT

_KINDS = {bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}
_WIDE_INTEGER = pa.decimal128(38, 0)  # 64-bit hashes do not fit in int64.
_NUMBERS = [pa.int64(), _WIDE_INTEGER, pa.float64()]  # Each can stand in for those before it.
_MOST_KEYS = 1000  # An object with more is a mapping, such as from ids, and stays JSON text.


@dataclass(frozen=True)
class Values:
    """One column of one shard."""

    array: pa.Array
    is_present: bool  # Some sample has the name, if only with null.
    examples: dict[str, str]  # For each kind of value, the key of a sample that has it.

    @classmethod
    def of(cls, values: Sequence[Any], keys: Sequence[str]) -> Self:
        is_present = any(value is not ABSENT for value in values)
        cleaned = [None if value is ABSENT else _clean(value) for value in values]
        types = list(map(type, cleaned))
        found = [kind for kind in dict.fromkeys(types) if kind is not type(None)]
        examples = {_KINDS.get(kind, "text"): keys[types.index(kind)] for kind in found}
        return cls(_to_array(cleaned, _type_of(cleaned)), is_present, examples)


def kind_of(value: Any) -> str | None:
    """Name a value's type in words, for messages. The result is None for NULL."""
    cleaned = None if value is ABSENT else _clean(value)
    return None if cleaned is None else _KINDS.get(type(cleaned), "text")


def common_type(types: Iterable[pa.DataType]) -> pa.DataType:
    return reduce(_merged, dict.fromkeys(types), pa.null())


def conform(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Convert an array to a type that `common_type` gave."""
    if array.type == target:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), target)
    if target in _NUMBERS:
        return array.cast(target, safe=False)
    return _to_array(array.to_pylist(), target)


def _clean(value: Any) -> Any:
    """Reduce a value to what Arrow can hold: None, a number, a boolean, text, or lists and dicts of those."""
    kind = type(value)
    if kind is float:
        return None if math.isnan(value) else value
    if value is None or kind is int or kind is bool:
        return value
    if isinstance(value, dict):
        return {_clean(str(key)): _clean(item) for key, item in value.items()} or None
    if isinstance(value, list | tuple):
        return [_clean(item) for item in value]
    # A caption that was cut in the middle of an emoji has half a surrogate pair, which Arrow would refuse.
    return str(value).encode(errors="backslashreplace").decode()


def _type_of(values: Sequence[Any]) -> pa.DataType:
    kinds = set(map(type, values)) - {type(None)}
    present = [value for value in values if value is not None]
    if not kinds:
        return pa.null()
    if kinds == {int}:
        largest = max(max(present), -min(present))
        if largest < 2**63:
            return pa.int64()
        return _WIDE_INTEGER if largest < 10**38 else pa.float64()
    if kinds <= {int, float}:
        return pa.float64()
    if kinds == {bool}:
        return pa.bool_()
    if kinds == {list}:
        return pa.list_(_type_of(list(chain.from_iterable(present))))
    if kinds == {dict} and len(keys := dict.fromkeys(chain.from_iterable(present))) <= _MOST_KEYS:
        return pa.struct({key: _type_of([value.get(key) for value in present]) for key in keys})
    return pa.string()


def _merged(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if first in _NUMBERS and second in _NUMBERS:
        return max(first, second, key=_NUMBERS.index)
    if pa.types.is_list(first) and pa.types.is_list(second):
        return pa.list_(_merged(first.value_type, second.value_type))
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        fields = {field.name: field.type for field in first}
        for field in second:
            fields[field.name] = _merged(fields.get(field.name, pa.null()), field.type)
        return pa.struct(fields)
    return pa.string()


def _to_array(values: Sequence[Any], target: pa.DataType) -> pa.Array:
    if target == pa.string():
        values = list(map(_as_text, values))
    elif target == pa.float64():
        values = [it if it is None else float(it) for it in values]
    elif pa.types.is_list(target):
        offsets = [0]
        for value in values:
            offsets.append(offsets[-1] + len(value or ()))
        items = _to_array([item for value in values for item in value or ()], target.value_type)
        return pa.ListArray.from_arrays(offsets, items, type=target, mask=_null_mask(values))
    elif pa.types.is_struct(target):
        parts = [_to_array([it and it.get(field.name) for it in values], field.type) for field in target]
        return pa.StructArray.from_arrays(parts, fields=list(target), mask=_null_mask(values))
    return pa.array(values, target)


def _as_text(value: Any) -> str | None:
    """Write a value as JSON text. 3 and 3.0 give the same, since floats beside an integer may have converted it."""
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, default=int).removesuffix(".0")


def _null_mask(values: Sequence[Any]) -> pa.Array:
    return pa.array([value is None for value in values], pa.bool_())
