"""A condition that judges each sample by its own values, for a run, which never has a whole column."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.columns.arrays import Values, common_type, conform, kind_of
from wdsproc.format.columns.column import SHARD, Path
from wdsproc.format.columns.sql import Query, spelled

Row = Sequence[Any]  # One sample's value for each path.


class Condition:
    def __init__(self, text: str) -> None:
        self.query = Query.of_condition(text)
        self.paths = self.query.paths
        self._nested_types: dict[Path, pa.DataType] = {}
        if self.query.needs_all_rows:
            raise self.query.error(
                "a filter sees one sample at a time. Work the threshold out with `wdsproc query`, and write the number"
            )
        if (SHARD,) in self.paths:
            raise self.query.error("a result must not depend on its shard's name. Choose the shards in `input`")
        if not self.paths:
            raise self.query.error("it names no column. A name goes without single quotes")

    def judge(self, rows: Sequence[Row]) -> list[bool | SampleError]:
        """Return for each row whether it meets the condition, or the error that kept it from being judged."""
        verdicts: dict[int, bool | SampleError] = {}
        for positions in _by_types(rows):
            by_path = zip(self.paths, zip(*(rows[position] for position in positions), strict=True), strict=True)
            columns = {path: self._array(path, values) for path, values in by_path}
            verdicts |= dict(zip(positions, self._judge_alike(columns, len(positions)), strict=True))
        return [verdicts[position] for position in range(len(rows))]

    def _judge_alike(self, columns: dict[Path, pa.Array], n_rows: int) -> list[bool | SampleError]:
        """Judge rows of the same types. One bad value fails a whole query, so they are halved until it is alone."""
        try:
            return list(self.query.matches(columns, n_rows, list).tolist())
        except UsageError as error:
            if n_rows == 1:
                values = ", ".join(f"{spelled(path)} is {array[0].as_py()!r:.60}" for path, array in columns.items())
                return [SampleError(f"{values}, and that does not fit {error}")]
        half = n_rows // 2
        first = self._judge_alike({path: array[:half] for path, array in columns.items()}, half)
        return first + self._judge_alike({path: array[half:] for path, array in columns.items()}, n_rows - half)

    def _array(self, path: Path, values: Sequence[Any]) -> pa.Array:
        """Convert one column's values to Arrow, keeping the nested types of earlier rows.

        Without them, DuckDB would not know `boxes[1].score` in a batch where every list is empty.
        """
        array = Values.of(values, [""] * len(values)).array
        merged = common_type([self._nested_types.get(path, pa.null()), array.type])
        if not pa.types.is_nested(merged):
            return array
        self._nested_types[path] = merged
        return conform(array, merged)


def _by_types(rows: Sequence[Row]) -> list[list[int]]:
    """Group the rows' positions so that no group mixes types in a column. A NULL goes with the column's first type.

    Otherwise one sample's text would turn its neighbours' numbers into text.
    """
    types = [[type(value) if kind_of(value) else None for value in row] for row in rows]
    usual = [next(filter(None, column), None) for column in zip(*types, strict=True)]
    groups: dict[tuple[type | None, ...], list[int]] = {}
    for position, own in enumerate(types):
        row_types = tuple(own_type or usual_type for own_type, usual_type in zip(own, usual, strict=True))
        groups.setdefault(row_types, []).append(position)
    return list(groups.values())
