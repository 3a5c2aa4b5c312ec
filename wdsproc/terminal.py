"""Text for people: warnings and progress on stderr, sizes, durations and tables."""

import re
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from rich import filesize
from rich.cells import cell_len

from wdsproc.errors import name_some, redact

_SECONDS_BETWEEN_LINES, _SECONDS_WORTH_A_LINE = 10.0, 2.0
_MOST_TALLIED = 12  # A step may count hundreds of buckets.


def printable(text: object) -> str:
    """Keys, captions and paths come from data, so their control characters must not reach the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in str(text))


def warn(message: object) -> None:
    print(printable(redact(str(message))), file=sys.stderr, flush=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def tally(counts: Mapping[str, float | None]) -> str:
    """Such as "cut captions: 3, filtered: 1,200"."""
    numbers = {
        name: f"{it:.3g}" if isinstance(it, float) else f"{it:,}" for name, it in counts.items() if it is not None
    }
    return name_some((f"{name.replace('_', ' ')}: {number}" for name, number in numbers.items()), _MOST_TALLIED)


def size(nbytes: float) -> str:
    return filesize.decimal(round(nbytes))


def parse_size(given: int | float | str) -> int | None:
    """The bytes in a size such as "1.5GB", or None if it is not one."""
    from pydantic import ByteSize, TypeAdapter, ValidationError

    # pydantic ignores whatever follows the first number and word, and would read "1,5GB" as one byte.
    if isinstance(given, bool) or (isinstance(given, str) and not re.fullmatch(r"\s*\d*\.?\d+\s*\w*\s*", given)):
        return None
    try:
        return int(TypeAdapter(ByteSize).validate_python(given))
    except (ValidationError, OverflowError):
        return None


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 600 else str(timedelta(seconds=round(seconds)))


def shape(axes: Iterable[int | None] | None) -> str:
    return "" if axes is None else str(tuple(axes)).replace("None", "?")


def table(rows: Iterable[Sequence[object]]) -> list[str]:
    """Lines with aligned columns. Nothing is wrapped or cut, so that the text can be searched."""
    cells = [[printable(cell).replace("\n", r"\n") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return [
        "".join(f"  {cell}{' ' * (width - cell_len(cell))}" for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in cells
    ]


@dataclass
class PassedOver:
    """Samples that an analysis could not use."""

    count: int = 0
    first: str = ""

    def add(self, reason: str) -> None:
        self.count, self.first = self.count + 1, self.first or reason

    def __str__(self) -> str:
        return f"left out {count(self.count, 'sample')}. The first: {self.first}"


class Progress:
    """A bar with rate and time left on a terminal; elsewhere a plain line now and then."""

    def __init__(self, title: str, unit: str = "sample", is_long: bool = False) -> None:
        """Without a terminal, quick work prints no line at all, unless `is_long` asks for a last one."""
        self._is_long, self._opened = is_long, time.monotonic()
        self._title, self._unit = printable(title), unit
        self._started = self._last_line = time.monotonic()
        self._status = self._activity = ""
        self._bar = None
        if sys.stderr.isatty():
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(bar_width=20),
                progress.TextColumn("{task.fields[status]}", markup=False),
                console=console.Console(stderr=True),
                redirect_stdout=False,
            )
            self._task = self._bar.add_task(self._title, total=1.0, status="starting")

    def leave_out(self, seconds: float) -> None:
        """Keep time that will not recur, such as loading a model, out of the rate."""
        self._started += seconds

    def update(self, fraction: float, done: int, detail: str = "") -> None:
        now = time.monotonic()
        elapsed = max(now - self._started, 1e-3)
        parts = [f"{fraction:.0%}", detail, count(done, self._unit), f"{done / elapsed:,.1f}/s"]
        if 0 < fraction < 1:
            parts.append(f"{duration(elapsed * (1 - fraction) / fraction)} left")
        self._status = ", ".join(filter(None, parts))
        if self._bar:
            self._bar.update(self._task, completed=fraction, status=self._status)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._print_line()

    def waiting(self, activity: str, seconds: float) -> None:
        """Say what has held the work up for so long, in place of the rate."""
        status = f"{printable(activity)}, {seconds:.0f} s"
        if self._bar:
            self._bar.update(self._task, status=status)
            return
        is_due = activity != self._activity or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES
        if is_due and seconds >= _SECONDS_WORTH_A_LINE:
            self._activity, self._status = activity, status
            self._print_line()

    def _print_line(self) -> None:
        if self._status:
            warn(f"{self._title}: {self._status}")
        self._status, self._last_line = "", time.monotonic()

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        elif self._is_long or time.monotonic() - self._opened > _SECONDS_WORTH_A_LINE:
            self._print_line()
