"""Decide whether a column of a CSV file holds numbers, booleans or text. All of its cells decide together."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# A leading zero, a plus sign or more digits than 64 bits hold make an id, which must stay text.
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,18})(?P<fraction>[.,][0-9]+)?(?P<exponent>[eE][-+][0-9]+)?")
_MAY_BE_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")
_LOOKS_LIKE_NUMBER = re.compile(r"[-+(\u2212]?[$€£]?(?!0[0-9])[0-9.,'\u2019\s]*[0-9](?:[eE][0-9]+)?\s?[%$€£)-]?")
_BOOLEANS = {"true": True, "false": False}
_NOT_FINITE = frozenset(["nan", "inf", "-inf", "infinity", "-infinity"])


@dataclass
class ColumnType:
    """What the cells of one column have shown so far about its type."""

    n_cells: int = 0  # Those that are not blank.
    n_booleans: int = 0
    n_numbers: int = 0
    n_like_numbers: int = 0  # Such as 1,234.50 or 12%.
    has_fractions: bool = False
    marks: set[str] = field(default_factory=set)  # The decimal marks that occur: point, comma or both.
    has_sure_mark: bool = False  # Some mark cannot be a thousands separator.
    has_commas: bool = False  # Some cell looks like a number with a decimal comma, whether or not it is read as one.
    trusts_points: bool = True  # The point in 1.234 is a decimal mark. The table decides this after all cells.
    first_marked: str = ""  # The first number with a decimal mark and its place, for messages.
    first_text: str = ""  # The same for the first cell that is not a number.

    def see(self, cell: str, place: str, separator: str) -> None:
        """Take one more cell into account. `place` says where it is, for messages."""
        if not (cell := cell.strip()):
            return
        self.n_cells += 1
        number = _NUMBER.fullmatch(cell)
        has_comma = number is not None and "," in cell
        self.has_commas |= has_comma and not _MAY_BE_THOUSANDS.fullmatch(cell)
        # Without semicolons, 3,7 may as well be a list of two labels.
        if number and (separator == ";" or not has_comma) and _fits(cell, number):
            self.n_numbers += 1
            self.has_fractions |= number.lastgroup is not None
            if number["fraction"]:
                self.marks.add(number["fraction"][0])
                self.first_marked = self.first_marked or f"'{cell}' in {place}"
                self.has_sure_mark = self.has_sure_mark or not _MAY_BE_THOUSANDS.fullmatch(cell)
        elif cell.lower() not in _NOT_FINITE:
            self.n_booleans += cell.lower() in _BOOLEANS
            self.n_like_numbers += _LOOKS_LIKE_NUMBER.fullmatch(cell) is not None
            self.first_text = self.first_text or f"'{cell[:40]}' in {place}"

    @property
    def is_numeric(self) -> bool:
        is_sure = self.has_sure_mark or (self.trusts_points and "." in self.marks)
        are_marks_decimal = not self.marks or (len(self.marks) == 1 and is_sure)
        return self.n_numbers > 0 and not self.first_text and are_marks_decimal

    @property
    def obstacle(self) -> str:
        """The cell that keeps a column as text although most of its cells look like numbers, if there is one."""
        if self.is_numeric or 2 * (self.n_numbers + self.n_like_numbers) <= self.n_cells:
            return ""
        return self.first_text or self.first_marked

    def reader(self) -> Callable[[str], Any]:
        """Return the function that converts a cell of this column, unless it is blank, to its value."""
        if self.is_numeric:
            return _as_number if self.has_fractions else _as_integer
        if self.n_booleans == self.n_cells:
            return lambda cell: _BOOLEANS[cell.strip().lower()]
        return str


def _fits(cell: str, number: re.Match[str]) -> bool:
    """Tell whether a number fits in a float64 or, if it has no fraction or exponent, in an int64."""
    return math.isfinite(_as_float(cell)) if number.lastgroup else abs(int(cell)) < 1 << 63


def _as_integer(cell: str) -> int | None:
    """Read an integer. `nan` becomes null, because a column of floats would round its long integers."""
    return None if cell.strip().lower() in _NOT_FINITE else int(cell)


def _as_number(cell: str) -> int | float:
    """Read a float, unless the cell is an integer that a float would round."""
    number = _as_float(cell)
    return int(cell) if cell.strip(" -").isdecimal() and number != int(cell) else number


def _as_float(cell: str) -> float:
    return float(cell.replace(",", "."))
