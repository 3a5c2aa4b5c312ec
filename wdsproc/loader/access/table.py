"""A dataset as the table `samples`. Most conditions are worked out a million rows at a time, to bound the memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from wdsproc.format.columns.arrays import common_type, conform
from wdsproc.format.columns.column import SHARD, Column, NamedColumn, Path, column_name, paths_in
from wdsproc.format.columns.sql import Query, spelled
from wdsproc.format.samples.selectors import KEY, group_fields
from wdsproc.loader.access.catalog import Catalog
from wdsproc.loader.access.columns import cache_columns, load_column
from wdsproc.terminal import count, warn

_ROWS_AT_A_TIME = 1 << 20
_KEPT_BYTES = 256 << 20  # This much of a column stays in memory. The rest is read from the cache again.
_SHARDS_LOOKED_AT, _SAMPLES_LOOKED_AT = 4, 8  # For the names that an error lists.


@dataclass
class _Survey:
    """What all the shards together say about a column."""

    type: pa.DataType
    is_present: bool = False
    examples: dict[str, str] = field(default_factory=dict)
    kept: dict[int, pa.Array] = field(default_factory=dict)  # By shard.


class SampleTable:
    """Runs SQL on a catalog. Except for `select`, its methods give an array for each shard in `shards`."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.shards: list[int] = np.flatnonzero(catalog.counts).tolist()

    def select(self, statement: str) -> pa.Table:
        query = Query(statement)
        (columns, counts), *_ = self._chunks(query, is_whole=True)
        return query.run(columns, int(counts.sum()), self._known_paths)

    def matches(self, condition: str) -> Iterator[np.ndarray]:
        query = Query.of_condition(condition)
        for columns, counts in self._chunks(query, query.needs_all_rows):
            matches = query.matches(columns, int(counts.sum()), self._known_paths)
            yield from np.split(matches, counts.cumsum())[:-1]

    def evaluate(self, expression: str, sql_type: str) -> Iterator[pa.Array]:
        query = Query.of_expression(expression, sql_type)
        for columns, counts in self._chunks(query, query.needs_all_rows):
            values = query.run(columns, int(counts.sum()), self._known_paths).column(0).combine_chunks()
            if len(values) != counts.sum():
                raise query.error("it must give one value for each sample")
            yield from map(values.slice, (counts.cumsum() - counts).tolist(), counts.tolist())

    def read(self, column: Column) -> Iterator[pa.Array]:
        """Yield a column's cached arrays without SQL. The column must have the same type in every shard."""
        cache_columns([self._catalog.shards[shard] for shard in self.shards], [column])
        return (load_column(self._catalog.shards[shard], column).values.array for shard in self.shards)

    def _chunks(self, query: Query, is_whole: bool) -> Iterator[tuple[dict[Path, pa.Array], np.ndarray]]:
        """Yield the query's columns for a run of shards at a time, or all if `is_whole`, with those shards' counts."""
        paths = list(dict.fromkeys((self._every_column() if query.names_all else []) + query.paths))
        columns = {path: NamedColumn(path) for path in paths if path != (SHARD,)}
        cache_columns([self._catalog.shards[shard] for shard in self.shards], list(columns.values()))
        surveys = {path: self._survey(column, spelled(path)) for path, column in columns.items()}
        for path, survey in surveys.items():
            query.refuse_mixed(path, survey.examples)
        for shards in [self.shards] if is_whole else self._runs_of_shards():
            chunk: dict[Path, pa.Array] = {}
            for path in paths:
                if path == (SHARD,):
                    chunk[path] = self._stems(shards)
                elif surveys[path].is_present or not shards:
                    arrays = [self._array(shard, columns[path], surveys[path]) for shard in shards]
                    chunk[path] = pa.chunked_array(arrays, surveys[path].type)
            yield chunk, self._catalog.counts[shards]

    def _runs_of_shards(self) -> list[list[int]]:
        run_numbers = self._catalog.starts[self.shards] // _ROWS_AT_A_TIME
        runs = np.split(np.array(self.shards, int), np.flatnonzero(np.diff(run_numbers)) + 1)
        return [run.tolist() for run in runs]

    def _survey(self, column: Column, name: str) -> _Survey:
        """Find a column's type over all shards, and warn of the values that could not be read."""
        survey, n_unreadable, first_unreadable, kept_bytes = _Survey(pa.null()), 0, "", 0
        for shard in self.shards:
            joined = self._catalog.shards[shard]
            stored, location = load_column(joined, column), joined.base.location
            values = stored.values
            survey.type = common_type([survey.type, values.array.type])
            survey.is_present |= values.is_present
            for kind, key in values.examples.items():
                survey.examples.setdefault(kind, f"the sample {key} of {location.stem}")
            if stored.n_unreadable and not n_unreadable:
                first_unreadable = f"{location}: {stored.first_unreadable}"
            n_unreadable += stored.n_unreadable
            if (kept_bytes := kept_bytes + values.array.nbytes) < _KEPT_BYTES:
                survey.kept[shard] = values.array
        if n_unreadable:
            warn(
                f"warning: {name} is NULL for {count(n_unreadable, 'sample')} in which it cannot be read. "
                f"The first: {first_unreadable}"
            )
        return survey

    def _array(self, shard: int, column: Column, survey: _Survey) -> pa.Array:
        array = survey.kept.pop(shard, None)
        if array is None:
            array = load_column(self._catalog.shards[shard], column).values.array
        return conform(array, survey.type)

    def _stems(self, shards: Sequence[int]) -> pa.ChunkedArray:
        stems = (self._catalog.shards[shard].base.location.stem for shard in shards)
        texts = (stem.encode(errors="backslashreplace").decode() for stem in stems)
        return pa.chunked_array(map(pa.repeat, texts, self._catalog.counts[shards].tolist()), pa.string())

    def _every_column(self) -> list[Path]:
        """Return the columns of `SELECT *`.

        Numbered frames are left out. Fields that would share a column's name come under their full names.
        """
        layouts = {layout for shard in self.shards for layout in self._catalog.reader(shard).layouts}
        names = set()
        for layout in layouts:
            fields = [field.lower() for field in group_fields(layout) if field in layout]
            short = list(map(column_name, fields))
            names |= {name if short.count(name) == 1 else field for name, field in zip(short, fields, strict=True)}
        return [(KEY,), (SHARD,), *((name,) for name in sorted(names))]

    def _known_paths(self) -> list[Path]:
        """Return the columns of a few samples from a few shards, for an error message to list."""
        paths: list[Path] = []
        step = max(1, math.ceil(len(self.shards) / _SHARDS_LOOKED_AT))
        for shard in self.shards[::step]:
            reader = self._catalog.reader(shard)
            for position in range(min(len(reader), _SAMPLES_LOOKED_AT)):
                paths += paths_in(reader.sample(position))
            paths += ((name,) for name in {column_name(it) for layout in reader.layouts for it in layout})
        inner = {path[:1] for path in paths if len(path) > 1}
        return [path for path in dict.fromkeys([*paths, (KEY,), (SHARD,)]) if path not in inner]
