"""Read one entry of a ustar, GNU or PAX tar, with all its extension headers.

Unlike `tarfile`, this reads on through tars that were concatenated, and refuses a tar that is truncated anywhere.
"""

from typing import NamedTuple
from zlib import adler32

from wdsproc.errors import ShardError
from wdsproc.format.storage import limits
from wdsproc.format.storage.byte_sources import CHUNK, Source

BLOCK = 512
FILE, HARD_LINK, FOLDER, PAX, LONG_NAME = b"0", b"1", b"5", b"x", b"L"

_PAX_GLOBAL, _LONG_LINK, _SPARSE = b"g", b"K", b"S"
_EXTENSIONS = (PAX, b"X", _PAX_GLOBAL, LONG_NAME, _LONG_LINK)
_WITHOUT_DATA = (HARD_LINK, b"2", b"3", b"4", FOLDER, b"6")
_LARGEST_SIZE = 1 << 56


class Entry(NamedTuple):
    name: bytes
    kind: bytes
    link: bytes
    offset: int  # Where the data begins.
    size: int
    header: int  # Bytes of header before the data, extension headers included.


def padded(size: int) -> int:
    """Round a size up to whole blocks."""
    return (size + BLOCK - 1) & -BLOCK


def read_entry(source: Source, position: int) -> Entry | None:
    """Return the entry whose headers begin at `position`, or None at the end of the last tar."""
    start = position
    extended: dict[bytes, bytes] = {}
    while True:
        block = _read(source, position, BLOCK)
        if not any(block):
            following = _skip_end_marker(source, position)
            if following is None:
                return None
            start = position = following
            continue
        size, kind = _number(block[124:136]), block[156:157]
        if not (0 <= size < _LARGEST_SIZE and has_right_checksum(block)):
            raise damaged_header(source, position)
        position += BLOCK
        if kind not in _EXTENSIONS:
            break
        limits.HEADER_BYTES.check(size, "an extended tar header", ShardError)
        payload = _read(source, position, size)
        position += padded(size)
        if kind == _PAX_GLOBAL:
            start = position
        elif kind in (LONG_NAME, _LONG_LINK):
            extended[b"path" if kind == LONG_NAME else b"linkpath"] = _text(payload)
        else:
            extended.update(_pax_records(payload, position))

    prefix = _text(block[345:500]) if block[257:263] == b"ustar\0" else b""
    name = _text(block[:100])
    if prefix:
        name = prefix + b"/" + name
    name = extended.get(b"path") or name
    if kind == _SPARSE or any(keyword.startswith(b"GNU.sparse.") for keyword in extended):
        raise _sparse_member(extended.get(b"GNU.sparse.name", name))
    if kind in (b"\0", b"7"):  # These are old codes for a regular file.
        kind = FOLDER if name.endswith(b"/") else FILE
    size = 0 if kind in _WITHOUT_DATA else int(extended.get(b"size", size))
    return Entry(name, kind, extended.get(b"linkpath") or _text(block[157:257]), position, size, position - start)


def has_right_checksum(block: bytes) -> bool:
    summed = block[:148] + b" " * 8 + block[156:]
    # The low half of an Adler-32 is 1 plus the sum of the bytes, as long as that stays under 65521.
    total = (adler32(summed[:256]) & 0xFFFF) + (adler32(summed[256:]) & 0xFFFF) - 2
    stated = _number(block[148:156])
    return stated == total or stated == sum(memoryview(summed).cast("b"))  # Old tars added signed bytes.


def damaged_header(source: Source, position: int) -> ShardError:
    if position:
        return ShardError(f"the tar header at byte {position:,} is damaged. Copy or download the file again")
    if beginning := source.read(0, 24):
        return ShardError(f"this is not a tar file, or its first header is damaged: it starts with {beginning!r}")
    return ShardError("the file is empty (0 bytes). Copy or download it again")


def _sparse_member(name: bytes) -> ShardError:
    """A sparse file is not one range of the tar. GNU tar writes such members on request, and bsdtar by default."""
    return ShardError(
        f"{name.decode(errors='replace')} is stored as a sparse file. Unpack the shard, and pack it again with "
        "`tar --format=ustar`, which fits both GNU tar and bsdtar (the tar of macOS). If a name is too long or a file "
        "too large for ustar, give bsdtar --no-read-sparse, or leave out GNU tar's --sparse"
    )


def _read(source: Source, position: int, size: int) -> bytes:
    data = source.read(position, size)
    if len(data) == size:
        return data
    if position == 0:
        raise damaged_header(source, 0)
    raise ShardError("the tar is cut: it stops without an end marker. Copy or download it again")


def _skip_end_marker(source: Source, marker: int) -> int | None:
    """Return where the next tar begins after these zeros, or None if the file ends with them."""
    position = marker
    while chunk := source.read(position, CHUNK):
        if rest := chunk.lstrip(b"\0"):
            following = (position + len(chunk) - len(rest)) & -BLOCK
            if following - marker < 2 * BLOCK:  # A marker is two blocks. One alone is a header that was wiped.
                raise damaged_header(source, marker)
            return following
        position += len(chunk)
    return None


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    """Parse a numeric field, in octal or in GNU's base 256. The result is negative if it is neither."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    try:
        return int(_text(field).strip() or b"0", 8)
    except ValueError:
        return -1


def _pax_records(payload: bytes, end: int) -> dict[bytes, bytes]:
    """Parse the records of a PAX header. Each is `LENGTH KEYWORD=VALUE` and a newline."""
    records = {}
    while payload.strip(b"\0"):
        digits = payload[:20].partition(b" ")[0]
        length = int(digits) if digits.isdigit() else 0
        keyword, equals, value = payload[len(digits) + 1 : max(length - 1, 0)].partition(b"=")
        bad_size = keyword == b"size" and not (value.isdigit() and len(value) < 17)
        if not equals or payload[length - 1 : length] != b"\n" or bad_size:
            raise ShardError(f"the PAX header before byte {end:,} is damaged. Copy or download the file again")
        records[keyword] = _text(value)
        payload = payload[length:]
    return records
