"""CSV and TSV, as programs and spreadsheets save them.

Python's reader is used because it is strict. After an unclosed quote, Arrow's would merge all rows into one cell.
"""

import csv
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from wdsproc.convert.table.base import Row, Table, text_lines
from wdsproc.convert.table.cell_types import ColumnType
from wdsproc.errors import UsageError
from wdsproc.terminal import count

_SEPARATORS = ",;\t|"
_STATED_SEPARATOR = re.compile(r"sep=(.)\s*")  # A first line that Excel reads and some programs write.
_LOOKS_LIKE_VALUE = re.compile(r"^-?[0-9.,]+$|://|\.(?:jpe?g|png|webp|mp[34]|wav|flac)$", re.IGNORECASE)
_LINES_THAT_SHOW_SEPARATOR = 20
_MOST_CHARACTERS_IN_CELL = 1 << 26
_FIRST_COLUMN = "index"  # pandas and R write their row names without a heading.


class _QuotingError(UsageError):
    """A file's quotes are not those of CSV."""


@dataclass(frozen=True)
class _File:
    """One file, with the dialect in which it is read."""

    path: Path
    separator: str
    has_padding: bool  # A space follows each separator.
    has_quotes: bool = True
    doubtful_line: int = 0  # The quotes that open here may enclose one cell, or be plain characters in several rows.

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """The rows that are not blank, each with the number of its first line."""
        reader = csv.reader(
            _lines(self.path)[1],
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
            skipinitialspace=self.has_padding,
            strict=True,
        )
        number = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            raise _QuotingError(
                f"{self.path}, line {number} has a quote that does not end with its cell ({error}). In a cell that "
                'begins with ", write "" for each further one'
            ) from None

    def named_cells(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield each row after the header, as its line number and its cells by column."""
        records = self.records()
        if (first := next(records, None)) is None:
            return
        header_line, header = first
        names = self._names(header_line, header)
        n_needed = max(position for position, name in enumerate(names, 1) if name)
        has_gaps = not all(names)
        for number, cells in records:
            if cells == header and len(header) > 1:  # Files that were joined with `cat` repeat it.
                continue
            if cells[0] in header and sorted(cells) == sorted(header) and len(header) > 1:
                raise UsageError(
                    f"{self.path}, line {number} is the header in another order. Name the files one by one"
                )
            if len(cells) != len(names) or has_gaps:
                unnamed = (cell for position, cell in enumerate(cells) if position >= len(names) or not names[position])
                if len(cells) < n_needed or any(map(str.strip, unnamed)):
                    raise self._wrong_cell_count(number, cells, header_line, names)
            yield number, {name: cell for name, cell in zip(names, cells, strict=False) if name}

    def _names(self, number: int, header: list[str]) -> list[str]:
        names = [cell.strip() for cell in header]
        if not names[0] and all(names[1:]) and _FIRST_COLUMN not in names:
            names[0] = _FIRST_COLUMN
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise UsageError(
                f"{self.path}, line {number} must name the columns, and it has '{repeated[0]}' twice. Rename one"
            )
        return names

    def _wrong_cell_count(self, number: int, cells: list[str], header_line: int, names: list[str]) -> UsageError:
        named = [name for name in names if name]
        return UsageError(
            f"{self.path}, line {number} has {count(len(cells), 'cell')}, and line {header_line} names these columns: "
            f"{', '.join(named)[:200]}. The first row must name every column, with no title above it, "
            f"and a cell that holds {self.separator!r} or a line break needs quotes around it"
        )


class Delimited(Table):
    """CSV or TSV files. Opening them reads every cell once, to find the columns' types."""

    def __init__(self, paths: Sequence[Path], text_columns: Collection[str]) -> None:
        super().__init__(paths)
        csv.field_size_limit(max(csv.field_size_limit(), _MOST_CHARACTERS_IN_CELL))
        self._files = list(map(_detect_dialect, paths))
        types, merged = defaultdict[str, ColumnType](ColumnType), ""
        for file in self._files:
            for number, cells in file.named_cells():
                self.n_rows += 1
                if file.path not in self.columns:
                    self.columns[file.path] = list(cells)
                place = f"{file.path}, line {number}"
                for name, cell in cells.items():
                    types[name].see(cell, place, file.separator)
                    if "\n" in cell and not merged and _may_hold_rows(cell, file.separator, list(cells).index(name)):
                        merged = place
        # Semicolons and decimal commas come from the countries where 1.234 may be more than a thousand.
        if any(file.separator == ";" for file in self._files) or any(found.has_commas for found in types.values()):
            for found in types.values():
                found.trusts_points = False
        self._readers = {name: str if name in text_columns else found.reader() for name, found in types.items()}
        self.notes = [
            f"the column '{name}' stays text, because of {found.obstacle}. Write numbers as 1234.5, or leave them out"
            for name, found in types.items()
            if found.obstacle and name not in text_columns
        ]
        self.notes += (
            f"the first row of {path} is taken for its header, although '{value}' looks like a value. "
            "If that row is a sample, put the columns' names above it"
            for path, names in self.columns.items()
            if (value := next(filter(_LOOKS_LIKE_VALUE.search, names), None))
        )
        self.notes += (
            f"the quotes in {file.path}, line {file.doubtful_line} may enclose one cell or several rows. All quotes "
            "in that file are read as plain characters. If they enclose cells, save the table as CSV"
            for file in self._files
            if file.doubtful_line
        )
        if merged:
            self.notes.append(f"a quoted cell in {merged} goes on over lines that look like rows. Check its quotes")

    def rows(self, only: Collection[str] | None = None) -> Iterator[Row]:
        readers = self._readers
        for file in self._files:
            for number, cells in file.named_cells():
                values = {name: readers[name](cell) if cell.strip() else None for name, cell in cells.items()}
                yield Row(file.path, "line", number, values)


def _may_hold_rows(cell: str, separator: str, column: int) -> bool:
    """Tell whether a cell of several lines looks like rows that two stray quotes have merged.

    Two such quotes in one column are valid CSV. The cell's last line then holds the cells of the earlier columns.
    """
    return column > 0 and cell.rpartition("\n")[2].count(separator) == column


def _lines(path: Path) -> tuple[str, Iterator[str]]:
    """Return the separator that a first line `sep=;` states, or "", and the lines with that one blanked."""
    lines = text_lines(path, newline="")
    first = next(lines, "")
    if stated := _STATED_SEPARATOR.fullmatch(first):
        return stated[1], chain([""], lines)
    return "", chain([first], lines)


def _detect_dialect(path: Path) -> _File:
    """Find a file's separator and quoting. The separator is the commonest one in the header, whatever the extension."""
    stated, lines = _lines(path)
    head = "".join(islice(filter(str.strip, lines), _LINES_THAT_SHOW_SEPARATOR))
    header, *below = re.sub(r'"[^"]*"', "x", head).splitlines() or [""]
    usual = "," if ".csv" in path.name.lower() else "\t"
    # If the first line is a title without a separator, the rows below decide. Otherwise each would be a single cell.
    usual = next((it for it in "\t;" if sum(it in line for line in below) > max(1, len(below) / 2)), usual)
    separator = stated or ("\t" if "\t" in header else max(usual + _SEPARATORS, key=header.count))
    file = _File(path, separator, has_padding=f"{separator} " in header)
    return _with_likely_quoting(file) if separator == "\t" else file


def _with_likely_quoting(quoted: _File) -> _File:
    """Decide whether quotes in a TSV file enclose cells, as a spreadsheet writes them, or are plain characters."""
    plain, doubtful_line = replace(quoted, has_quotes=False), 0
    try:
        for number, cells in quoted.records():
            if not doubtful_line and any("\t" in cell and ("\n" in cell or "\r" in cell) for cell in cells):
                doubtful_line = number
    except _QuotingError:
        return plain
    # Where both readings fit the header, the plain one is safer, because it swallows no row.
    if doubtful_line and _fits_header(plain):
        return replace(plain, doubtful_line=doubtful_line)
    return quoted


def _fits_header(file: _File) -> bool:
    try:
        for _ in file.named_cells():
            pass
    except UsageError:
        return False
    return True
