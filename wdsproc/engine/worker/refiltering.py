"""A filtered sample's results are not stored, so its table keeps the few values of them that the filter read.

After a threshold has changed, those values show which samples stay out, and no model has to run on these again.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import xxhash

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.reuse.digests import checksum_of
from wdsproc.engine.worker.item import Item
from wdsproc.errors import SampleError
from wdsproc.format.samples.sample import Sample

if TYPE_CHECKING:
    from wdsproc.format.columns.selector import ColumnSelector

_JSON_TYPES = (bool, int, float, str, list, dict, type(None))


def values_to_keep(item: Item, step: ResolvedStep, values: Sequence[Any]) -> dict[str, dict[str, Any]]:
    """Of the values that a filter read, those of results, by the step that wrote them."""
    from wdsproc.format.columns.column import ABSENT

    kept: dict[str, dict[str, Any]] = {}
    seen = item.seen_by(step)
    for (name, fields), value in zip(_columns(item, step, seen, item.result_checksums), values, strict=True):
        writers = [writer for writer in step.reads if not set(fields).isdisjoint(item.results[writer].fields)]
        if writers and (value is ABSENT or isinstance(value, _JSON_TYPES)):
            kept.setdefault(writers[0], {})[name] = None if value is ABSENT else value
    return kept


def recalled_row(
    item: Item, step: ResolvedStep, seen: Sample, checksums: Mapping[str, bytes], kept: Mapping[str, Any]
) -> list[Any] | None:
    """The values that a filter would read, unless one of them is gone. `checksums` are those of all results."""
    row = []
    for selector, (name, fields) in zip(step.selectors, _columns(item, step, seen, checksums), strict=True):
        if name in kept:
            row.append(kept[name])
        elif any(field in checksums and field not in item.result_checksums for field in fields):
            return None
        else:
            try:
                row.append(selector.fetch(seen))
            except SampleError:  # The sample goes through the steps, and is rejected there.
                return None
    return row


def _columns(
    item: Item, step: ResolvedStep, seen: Sample, checksums: Mapping[str, bytes]
) -> Iterator[tuple[str, list[str]]]:
    """For each of a filter's columns, a name that stays the same as long as its value does, and its fields."""
    from wdsproc.format.columns.column import fields_of

    for selector in cast("list[ColumnSelector]", step.selectors):
        found, name = fields_of(selector.path, seen.fields), xxhash.xxh3_64()
        for position, rest in found:
            name.update(checksum_of(seen, position, checksums, item.original_checksums) + ascii(rest).encode())
        yield name.hexdigest(), [seen.fields[position] for position, _ in found]
