"""`wdsproc inspect --key`: each field of one sample."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from wdsproc import terminal
from wdsproc.errors import SampleError, UsageError
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.samples.images import PendingPixels
from wdsproc.format.samples.member import StoredMember
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector, group_fields
from wdsproc.viewer.peek import spec_of
from wdsproc.viewer.recordings import facts_of, in_words, recordings_in

_FIRST_VALUES, _WIDEST = 6, 400


def describe_sample(sample: Sample, location: ShardLocation) -> dict[str, Any]:
    """The result can be printed as JSON. An array is described by its first values and its range."""
    fields, recordings = {}, recordings_in(sample)
    for name in group_fields(sample.fields):
        selector = Selector.of_field(name)
        size = sum(sample.sizes[position] for position in selector.positions(sample.fields))
        if name in recordings:
            fields[name] = {"dtype": "bytes", "shape": None, "size": size} | _recording(name, recordings[name])
            continue
        try:
            value = selector.fetch(sample)
        except SampleError as error:
            fields[name] = {"dtype": "unreadable", "shape": None, "size": size, "error": str(error)}
        else:
            fields[name] = spec_of(name, value).declaration(1) | {"size": size} | _content(value)
    return {"key": sample.key, "shard": str(location), "fields": fields}


def sample_lines(found: dict[str, Any]) -> Iterator[str]:
    yield f"{found['key']} in {found['shard']}"
    rows = [
        (name, field["dtype"], terminal.shape(field["shape"]), terminal.size(field["size"]), _summary(field))
        for name, field in found["fields"].items()
    ]
    yield from terminal.table([("field", "dtype", "shape", "size", "value"), *rows])


def _recording(field: str, member: StoredMember) -> dict[str, Any]:
    try:
        return {"recording": facts_of(field, member)}
    except (SampleError, UsageError) as error:  # A `UsageError` means that PyAV is not installed.
        return {"error": str(error)}


def _content(value: Any) -> dict[str, Any]:
    if isinstance(value, PendingPixels | bytes):
        return {}
    if not (isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size):
        return {"value": _plain(value)}
    numbers = {"first": value.ravel()[:_FIRST_VALUES], "min": value.min(), "max": value.max()}
    return {name: _plain(number.tolist()) for name, number in numbers.items()}


def _plain(value: Any) -> Any:
    """A round trip through JSON, which turns NaN and any type that JSON lacks into text."""
    text = json.dumps(value, skipkeys=True, default=lambda other: " ".join(repr(other).split())[:_WIDEST])
    return json.loads(text, parse_constant=str)


def _summary(field: dict[str, Any]) -> str:
    if "recording" in field:
        return in_words(field["recording"])
    if "first" in field:
        first = " ".join(map(_number, field["first"]))
        if np.prod(field["shape"]) <= _FIRST_VALUES:
            return first
        return f"{first} ... (from {_number(field['min'])} to {_number(field['max'])})"
    value = field.get("value", field.get("error", ""))
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _WIDEST else f"{text[:_WIDEST]} ... (--json has all of it)"


def _number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
