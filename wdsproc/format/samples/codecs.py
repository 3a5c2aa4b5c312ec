"""The formats that a field's extension names, other than pictures. Nothing here can run code from the data."""

import gzip
import io
import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import cbor2
import msgpack

from wdsproc.format.samples import arrays, text
from wdsproc.format.samples.pending import as_sample_error
from wdsproc.format.storage import limits

JSON_EXTENSIONS = frozenset(["json", "jsn"])


def decode_json(data: bytes, encoding: str | None = None) -> Any:
    try:
        return json.loads(text.decode_text(data, encoding) if encoding else data)
    except UnicodeDecodeError:
        raise text.wrong_encoding(None) from None


def _tenbin(data: bytes) -> Any:
    from webdataset import tenbin

    return [array.copy() for array in tenbin.decode_buffer(data)]


DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(text.EXTENSIONS, text.decode_text),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), lambda data: int(text.decode_text(data))),
    **dict.fromkeys(JSON_EXTENSIONS, decode_json),
    **dict.fromkeys(("mp", "msg", "msgpack"), lambda data: msgpack.unpackb(data, strict_map_key=False)),
    **dict.fromkeys(("ten", "tb"), _tenbin),
    "npy": arrays.decode_npy,
    "npz": arrays.decode_npz,
    "cbor": cbor2.loads,
}


@lru_cache(maxsize=1 << 16)
def extension(field: str) -> str:
    """The part of a field's name that says how it is decoded."""
    return field.lower().removesuffix(".gz").rpartition(".")[2]


def is_packed(field: str) -> bool:
    return field[-3:].lower() == ".gz"


def needs_torch(field: str) -> bool:
    """Whether the codec is webdataset's, whose import takes seconds."""
    return DECODERS.get(extension(field)) is _tenbin


def decode(field: str, data: bytes) -> Any:
    """Decode a file's bytes in the format that its name gives."""
    try:
        return DECODERS[extension(field)](gunzip(data) if is_packed(field) else data)
    except Exception as error:
        raise as_sample_error(field, error) from None


def gunzip(data: bytes) -> bytes:
    with gzip.open(io.BytesIO(data)) as stream:
        inflated = stream.read(limits.INFLATED_BYTES.value + 1)
    limits.INFLATED_BYTES.check(len(inflated), "the unpacked member")
    return inflated
