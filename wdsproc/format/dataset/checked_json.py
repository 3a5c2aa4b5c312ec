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
    """Encode a dataclass as a JSON object, whose last key is the checksum of the text before it."""
    text = _without_closing_brace(value)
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
    return value if stored["checksum"] == _checksum(_without_closing_brace(value)) else None


def checked_mapping(mapping: dict[str, Any]) -> bytes:
    """Encode a mapping as the list `[mapping, checksum]`, since any key for the checksum might be taken."""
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
    """Convert parsed JSON to `kind`, or raise pydantic's `ValidationError`, which is a `ValueError`."""
    value: _Value = _adapter(kind).validate_python(stored)  # type: ignore[arg-type]
    return value


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _without_closing_brace(value: Any) -> bytes:
    return json_line(value).removesuffix(b"}\n")


def _checksum(text: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(text)
