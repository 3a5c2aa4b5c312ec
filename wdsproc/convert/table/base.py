"""What every kind of table offers, and how a row becomes JSON."""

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
    """For what JSON cannot hold. Older versions of pyarrow give a float16 as NumPy's type."""
    return _finite(float(value)) if isinstance(value, np.floating) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_as_plain_value)


class Row(NamedTuple):
    path: Path
    unit: str  # "line" or "row".
    number: int  # From 1, as an editor counts.
    cells: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"


class Table(ABC):
    """Files of one format, read as one table. Opening it checks the files, and no more than a few rows are held."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self.n_rows = 0
        self.columns: dict[Path, list[str]] = {}
        self.embedded: dict[str, None] = {}  # The columns that hold bytes, in their order.
        self.class_names: dict[str, list[str]] = {}  # By column.
        self.notes: list[str] = []  # Whatever was read otherwise than its owner may expect.

    @abstractmethod
    def rows(self, only: Collection[str] | None = None) -> Iterator[Row]:
        """`only` names the columns that are needed. Others may come along."""


def text_lines(path: Path, newline: str) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8", newline=newline) as file:
            for line in file:
                yield line.removeprefix("\ufeff")  # Files that were joined with `cat` have several byte-order marks.
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8, which a spreadsheet calls CSV UTF-8") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{path} is cut or damaged ({error})") from None


def json_of(cells: dict[str, Any]) -> bytes:
    """Valid JSON, which has no NaN or infinity, so those become null. Dates, decimals and the like become text."""
    try:
        text = _ENCODER.encode(cells)
    except ValueError:
        text = _ENCODER.encode(_finite(cells))
    return text.encode(errors="backslashreplace")  # For half of a surrogate pair, that is JSON's own escape.


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
