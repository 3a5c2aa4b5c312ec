"""A column in the place of a selector, so that a step can read it."""

from typing import Any

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.columns.column import NamedColumn, Path, fields_of
from wdsproc.format.columns.sql import spelled
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector


class ColumnSelector(Selector):
    """A selector that reads one column. It gives `ABSENT` for a sample that lacks the column."""

    def __init__(self, path: Path) -> None:
        super().__init__("*")
        self.path, self.text = path, spelled(path)

    def positions(self, fields: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(position for position, _ in fields_of(self.path, fields))

    def may_match(self, prefix: str, suffix: str) -> bool:
        return self.path[0].startswith(prefix)

    def fetch(self, sample: Sample) -> Any:
        try:
            return NamedColumn(self.path).read(sample)
        except UsageError as error:
            raise SampleError(str(error)) from None
