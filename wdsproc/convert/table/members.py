"""Turn a row into a sample. Its files become members, and its other cells become the member `json`."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from wdsproc.convert.files import extension_of
from wdsproc.convert.table.base import Row, json_of
from wdsproc.errors import UsageError
from wdsproc.format.samples.sample import Sample, repeated_field
from wdsproc.format.storage.byte_sources import MemorySource, PathSource, Source

# How a file of each kind begins. The first that fits is taken.
_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG",
    "webp": rb"RIFF....WEBP",
    "gif": rb"GIF8[79]a",
    "tif": rb"II[*+]\0|MM\0[*+]",
    "bmp": rb"BM....\0\0\0\0",
    "jp2": rb"....jP  ",
    "avif": rb"....ftypavi[fs]",
    "heic": rb"....ftyp(?:hei[cxms]|mif1)",
    "wav": rb"(?:RIFF|RF64)....WAVE",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "mp3": rb"ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "m4a": rb"....ftypM4A",
    "mp4": rb"....ftyp",
    "webm": rb"\x1a\x45\xdf\xa3.{0,40}webm",
    "mkv": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "pdf": rb"%PDF-",
    "npy": rb"\x93NUMPY",
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%b>%b)" % (name.encode(), it) for name, it in _SIGNATURES.items()), re.DOTALL)
_SPELLINGS = {"jpeg": "jpg", "tiff": "tif"}
_HEAD_BYTES = 64
_SHORTEST_FILE = 33  # Shorter bytes are a hash or an id, which may begin like a file by chance.


class MissingFileError(Exception):
    """A row names a file that is not there. Its argument is the path as the row has it."""


class RowPacker:
    """Turns the rows of one table into samples.

    `embedded` names the columns that hold bytes, and `files` those that hold paths. Paths are relative to `root`, or
    else to their table's folder.
    """

    def __init__(self, embedded: Sequence[str], files: Sequence[str], root: Path | None) -> None:
        self._columns = {column: column not in embedded for column in (*embedded, *files)}  # Whether text is a path.
        self._root = root
        self._real_roots: dict[Path, str] = {}  # By table.
        self._members: list[tuple[str, Source, int]] = []  # The current row's fields, sources and sizes.

    def sample(self, key: str, row: Row) -> Sample:
        self._members, cells = [], dict(row.cells)
        for column, is_path in self._columns.items():
            rest = self._take(_field_name(column), cells.get(column), is_path, row)
            if rest is None:
                cells.pop(column, None)
            else:
                cells[column] = rest
        self._add("json", json_of(cells))
        fields, sources, sizes = zip(*self._members, strict=True)
        if repeated := repeated_field(fields):
            raise UsageError(f"{row}: two columns would both become the field {repeated}. Rename one")
        return Sample.of_sources(key, fields, sources, list(sizes))

    def _take(self, name: str, value: Any, is_path: bool, row: Row) -> Any:
        """Make members of the files in a cell. Returns what is left of it for `json`, such as their paths."""
        if isinstance(value, bytes):
            self._add(f"{name}.{_extension_of_content(value) or 'bin'}", value)
            return None
        if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # A Hugging Face image, audio or video.
            data, path = value["bytes"], value["path"]
            if data is not None:
                self._add(f"{name}.{_extension_of_content(data) or _named_extension(path or '') or 'bin'}", data)
            elif path:
                self._add_file(name, path, row)
            return path
        if isinstance(value, list | tuple):
            items = [self._take(f"{name}_{number:04d}", item, is_path, row) for number, item in enumerate(value)]
            held_only_files = _is_blank(items) and not _is_blank(value)
            return None if held_only_files else items
        if not is_path and isinstance(value, dict):
            return {inner: self._take(f"{name}_{_field_name(inner)}", it, False, row) for inner, it in value.items()}
        if is_path and isinstance(value, str):
            if value.strip():
                self._add_file(name, value, row)
        elif is_path and value is not None:
            raise UsageError(f"{row}: --files needs paths in '{name}', and it has {value!r:.80}")
        return value

    def _add(self, field: str, data: bytes) -> None:
        self._members.append((field, MemorySource(data), len(data)))

    def _add_file(self, name: str, written: str, row: Row) -> None:
        # A path may have been typed with a space after it, or on Windows.
        for spelling in (written, written.strip().replace("\\", "/")):
            if "\0" not in spelling and os.path.isfile(path := self._under_root(spelling, row)):
                source = PathSource(path)
                extension = _named_extension(spelling) or _extension_of_content(source.read(0, _HEAD_BYTES)) or "bin"
                self._members.append((f"{name}.{extension}", source, os.path.getsize(path)))
                return
        raise MissingFileError(written)

    def _under_root(self, written: str, row: Row) -> str:
        """Resolve a row's path.

        It must stay under the root, or a stranger's table could pull private files into shards.
        """
        if row.path not in self._real_roots:
            self._real_roots[row.path] = os.path.join(os.path.realpath(self._root or row.path.parent), "")
        root = self._real_roots[row.path]
        path = os.path.realpath(os.path.join(root, written))
        if not f"{path}/".startswith(root):
            raise UsageError(
                f"{row}: '{written}' leads to {path}, outside {root}. "
                "Paths start at --root and must stay under it, also where they follow a link"
            )
        return path


def _is_blank(items: Sequence[object]) -> bool:
    return all(item is None for item in items)


@lru_cache(maxsize=1024)
def _field_name(column: str) -> str:
    """Replace the characters that would change a member's key, such as a slash, or have a meaning in a selector."""
    return re.sub(r"[^\w.-]", "_", column)


def _extension_of_content(data: bytes) -> str | None:
    found = _SIGNATURE.match(data) if len(data) >= _SHORTEST_FILE else None
    return found.lastgroup if found else None


def _named_extension(path: str) -> str | None:
    """Return a path's extension in its usual spelling, or None if it does not look like one."""
    extension = extension_of(path).lower()
    if not re.fullmatch(r"(?![0-9]+$)[a-z0-9.]{1,10}", extension):
        return None
    return _SPELLINGS.get(extension, extension)
