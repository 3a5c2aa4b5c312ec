"""The `.npy` and `.npz` codecs. Parsing a header costs more than a small array does, so headers are cached."""

import io
import math
import zipfile
from functools import lru_cache

import numpy as np
from numpy.lib import format as npy_format

from wdsproc.errors import SampleError
from wdsproc.format.samples.member import StoredMember
from wdsproc.format.storage import limits

NPY_HEADER_BYTES = 1024


def decode_npy(data: bytes) -> np.ndarray:
    """A writable array in native byte order and C order."""
    start = _header_length(data)
    shape, fortran_order, dtype = _parse_header(data[:start])
    _require_whole(shape, dtype, len(data) - start)
    array = np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape, order="F" if fortran_order else "C")
    return array.astype(dtype.newbyteorder("="), order="C")


def decode_npz(data: bytes) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        limits.INFLATED_BYTES.check(sum(member.file_size for member in members) - len(data), "the unpacked .npz")
        return {
            member.filename.removesuffix(".npy"): decode_npy(archive.open(member).read(member.file_size))
            for member in members
        }


def describe_npy(beginning: bytes) -> tuple[str, tuple[int, ...], int]:
    """The dtype, the shape and the header's length, from the array's first `NPY_HEADER_BYTES`."""
    length = _header_length(beginning)
    shape, _, dtype = _parse_header(beginning[:length])
    return _dtype_name(dtype), shape, length


def read_npy_header(member: StoredMember) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """Return the shape, whether the order is Fortran's, the dtype and the header's length. Raise if truncated."""
    length = _header_length(member.head())
    limits.HEADER_BYTES.check(length, "the array's header")
    shape, fortran_order, dtype = _parse_header(member.read_part(0, length))
    _require_whole(shape, dtype, member.size - length)
    return shape, fortran_order, dtype, length


def encode_npy(array: np.ndarray) -> bytes:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data  # `tobytes` would make one more copy.
    return b"".join([npy_header(array.dtype, array.shape), data])


def _require_whole(shape: tuple[int, ...], dtype: np.dtype, n_bytes: int) -> None:
    if math.prod(shape) * dtype.itemsize > n_bytes:
        raise SampleError(f"the array is cut: its header says {dtype} {shape}, but {n_bytes:,} bytes follow")


def _header_length(data: bytes) -> int:
    if not data.startswith(npy_format.MAGIC_PREFIX):
        raise SampleError("not a .npy array")
    length_end = 10 if data[6] == 1 else 12
    return length_end + int.from_bytes(data[8:length_end], "little")


@lru_cache(maxsize=64)
def _dtype_name(dtype: np.dtype) -> str:
    return dtype.name


@lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    stream = io.BytesIO(header)
    major, _ = npy_format.read_magic(stream)
    read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    shape, fortran_order, dtype = read(stream)
    if dtype.hasobject:
        raise SampleError("the array holds pickled objects, which wdsproc never unpickles")
    if min(shape, default=0) < 0:
        raise SampleError(f"the array's header gives the shape {shape}")
    return shape, fortran_order, dtype


@lru_cache(maxsize=4096)
def npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    stream = io.BytesIO()
    header = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(stream, header)
    return stream.getvalue()
