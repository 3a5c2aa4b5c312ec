"""The interface that every table format implements, and how a row becomes JSON."""

import gzip
import json
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wdsproc.errors import UsageError


def _as_plain_value(value: object) -> object:
    """Convert a value that JSON cannot hold. Older versions of pyarrow give a float16 as NumPy's type."""
    return _finite(float(value)) if isinstance(value, np.floating) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_as_plain_value)


class Row(NamedTuple):
    """One row of a table, with its place in its file."""

    path: Path
    unit: str  # "line" or "row".
    number: int  # The first is 1, as in an editor.
    cells: dict[str, Any]

    def __str__(self) -> str:
        """Say where the row is, for messages."""
        return f"{self.path}, {self.unit} {self.number}"


class Table(ABC):
    """One or more files of the same format, read as one table.

    Opening a table checks its files. Only a few rows are in memory at any time.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self.n_rows = 0
        self.columns: dict[Path, list[str]] = {}
        self.embedded: dict[str, None] = {}  # The columns that hold bytes, in their order.
        self.class_names: dict[str, list[str]] = {}  # By column.
        self.notes: list[str] = []  # Warnings about cells that may have been read in an unexpected way.

    @abstractmethod
    def rows(self, only: Collection[str] | None = None) -> Iterator[Row]:
        """Yield every row. If `only` names some columns, the rows may lack the others."""


def text_lines(path: Path, newline: str) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8", newline=newline) as file:
            for line in file:
                yield line.removeprefix("\ufeff")  # Files that were joined with `cat` have several byte-order marks.
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8, which a spreadsheet calls CSV UTF-8") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{path} is cut or damaged ({error}). Download or copy it again") from None


def json_of(cells: dict[str, Any]) -> bytes:
    """Encode a row as valid JSON. NaN and infinity become null, and dates, decimals and the like become text."""
    try:
        text = _ENCODER.encode(cells)
    except ValueError:
        text = _ENCODER.encode(_finite(cells))
    return text.encode(errors="backslashreplace")  # For half of a surrogate pair, that is JSON's own escape.


def _finite(value: Any) -> Any:
    """Replace NaN and infinity with None, at any depth."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
