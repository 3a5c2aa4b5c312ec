"""From a member's bytes to a value, by the field's extension. Nothing here can run code from the data."""

import gzip
import io
import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import cbor2
import msgpack

from wdsproc.errors import SampleError, WdsprocError
from wdsproc.format.samples import arrays, images
from wdsproc.format.storage import limits


def _text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SampleError("not UTF-8 text") from None


def _tenbin(data: bytes) -> Any:
    from webdataset import tenbin

    return [array.copy() for array in tenbin.decode_buffer(data)]


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("txt", "text", "transcript"), _text),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), lambda data: int(_text(data))),
    **dict.fromkeys(("json", "jsn"), lambda data: json.loads(_text(data))),
    **dict.fromkeys(("mp", "msg", "msgpack"), lambda data: msgpack.unpackb(data, strict_map_key=False)),
    **dict.fromkeys(("ten", "tb"), _tenbin),
    **dict.fromkeys(images.EXTENSIONS, images.EncodedImage),
    "npy": arrays.decode_npy,
    "npz": arrays.decode_npz,
    "cbor": cbor2.loads,
}


@lru_cache(maxsize=1 << 16)
def extension(field: str) -> str:
    """The part of a field's name that says how it is decoded."""
    return field.lower().removesuffix(".gz").rpartition(".")[2]


def needs_torch(field: str) -> bool:
    """Whether the codec is webdataset's, whose import takes seconds."""
    return _DECODERS.get(extension(field)) is _tenbin


def decode(field: str, data: bytes) -> Any:
    """The member's value: an `EncodedImage` for an image, and bytes for an extension that has no codec."""
    try:
        if field[-3:].lower() == ".gz":
            data = _gunzip(data)
        return _DECODERS.get(extension(field), bytes)(data)
    except Exception as error:
        raise as_sample_error(field, error) from None


def as_sample_error(field: str, error: Exception) -> Exception:
    """A decoder works on bytes in memory, so nearly all that it raises is the member's fault."""
    if isinstance(error, SampleError):
        return SampleError(f"{field}: {error}")
    if isinstance(error, MemoryError | ImportError | WdsprocError):
        return error
    return SampleError(f"{field}: cannot be decoded ({type(error).__name__}: {error})")


def _gunzip(data: bytes) -> bytes:
    with gzip.open(io.BytesIO(data)) as stream:
        inflated = stream.read(limits.INFLATED_BYTES.value + 1)
    limits.INFLATED_BYTES.check(len(inflated), "the unpacked member")
    return inflated
