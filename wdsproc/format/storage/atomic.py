"""Local files that appear whole or not at all, and text files that people edit."""

import io
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from wdsproc.errors import UsageError

_BUFFER_BYTES = 1 << 16


class Stamp(NamedTuple):
    """A file's size, with its modification time or ETag: a cheap check for changes."""

    size: int
    version: int | str  # It is "" if the server gives neither a time nor an ETag.

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns)


class PendingFile:
    """A file under a temporary name. Leaving its `with` block unpublished removes it."""

    def __init__(self, folder: Path, is_durable: bool = True) -> None:
        self._is_durable = is_durable
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f".{secrets.token_hex(8)}.tmp"
        self._file = io.BufferedWriter(io.FileIO(self.path, "x"), _BUFFER_BYTES)

    def write(self, data: bytes | memoryview) -> None:
        try:
            self._file.write(data)
        except OSError as error:
            error.filename = str(self.path.parent)
            raise

    def sync(self) -> None:
        """Put the content on disk and close the file."""
        if not self._file.closed:
            self._file.flush()
            if self._is_durable:
                os.fsync(self._file.fileno())
            self._file.close()

    def publish(self, target: Path) -> None:
        self.sync()
        target.parent.mkdir(parents=True, exist_ok=True)
        self.path.replace(target)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.raw.close()  # Closing the buffer would flush it, on a disk that may be full.
        self.path.unlink(missing_ok=True)


def write_whole(target: Path, data: bytes, temporary_folder: Path) -> None:
    """Replace `target` in one step. A file that already has this content is left untouched."""
    if target.is_file() and target.stat().st_size == len(data) and target.read_bytes() == data:
        return
    with PendingFile(temporary_folder) as file:
        file.write(data)
        file.publish(target)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a temporary folder to fill. If the block succeeds, it becomes `target`, which must be new or empty."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".wdsproc-") as temporary:
        (staged := Path(temporary, "staged")).mkdir()
        yield staged
        staged.replace(target)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def read_json_object(path: Path) -> dict[str, Any]:
    return parse_json_object(read_text(path), path)


def parse_json_object(data: str | bytes, where: object) -> dict[str, Any]:
    try:
        content = json.loads(data)
    except ValueError as error:
        raise UsageError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UsageError(f"{where} must hold a JSON object")
    return content


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "wdsproc"
    return Path(os.environ.get("WDSPROC_CACHE") or default).expanduser()
