"""The JSON under `.wdsproc/`. It is written with a checksum, and read through pydantic.

A reader gives None for what is damaged, and passes over keys that it does not know.
Files from before there were checksums are read as they are.
"""

import json
from functools import cache
from typing import Any, TypeVar

import xxhash
from pydantic import TypeAdapter

_Value = TypeVar("_Value")
_CHECKSUM_KEY = b',"checksum":'


def _as_dict(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


_JSON = json.JSONEncoder(default=_as_dict, separators=(",", ":"), check_circular=False)


def json_line(value: Any) -> bytes:
    return _JSON.encode(value).encode() + b"\n"


def checked_line(value: Any) -> bytes:
    """A dataclass as a JSON object, whose last key is the checksum of the text before it."""
    text = _unclosed(value)
    return b'%s%s"%s"}\n' % (text, _CHECKSUM_KEY, _checksum(text).encode())


def parse_line(kind: type[_Value], line: bytes) -> _Value | None:
    try:
        stored = json.loads(line)  # pydantic's own parser refuses the surrogates of a name that is not UTF-8.
        value = validated(kind, stored)
    except ValueError:
        return None
    if "checksum" not in stored or stored["checksum"] == _checksum(line.rpartition(_CHECKSUM_KEY)[0]):
        return value
    # Another program may have added a key or reformatted the line, and left the values as they were.
    return value if stored["checksum"] == _checksum(_unclosed(value)) else None


def checked_mapping(mapping: dict[str, Any]) -> bytes:
    """A mapping may have any key, so its checksum stands beside it, in a list."""
    return json_line([mapping, _checksum(json_line(mapping))])


def parse_mapping(data: bytes) -> dict[str, Any] | None:
    try:
        stored = json.loads(data)
        if isinstance(stored, dict):
            return stored
        mapping, checksum = validated(tuple[dict[str, Any], str], stored)
    except ValueError:
        return None
    return mapping if checksum == _checksum(json_line(mapping)) else None


def validated(kind: type[_Value], stored: Any) -> _Value:
    """Raises pydantic's `ValidationError`, which is a `ValueError`."""
    value: _Value = _adapter(kind).validate_python(stored)  # type: ignore[arg-type]
    return value


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _unclosed(value: Any) -> bytes:
    return json_line(value).removesuffix(b"}\n")


def _checksum(text: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(text)
