"""Decode the fields that one step reads, for one call of its encoder."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.worker.shard_work import Item, ShardWork
from wdsproc.errors import SampleError
from wdsproc.format.samples.pixels import PendingPixels, decode_together
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector


@dataclass
class Batch:
    items: list[Item] = field(default_factory=list)
    columns: list[list[Any]] = field(default_factory=list)  # For each selector, a value for each item.
    unreadable: list[tuple[Item, SampleError]] = field(default_factory=list)
    rest: Sequence[Item] = ()  # Those that did not fit.


def decode_batch(
    work: ShardWork, step: ResolvedStep, items: Sequence[Item], most_bytes: float, pool: Executor | None = None
) -> Batch:
    """Take items from the front until they come to `most_bytes`. The pool shares out their pixels."""
    batch = Batch()
    selectors = step.step.selectors
    with work.working("decode"):
        fetched: list[tuple[Item, list[Any]]] = []
        nbytes = 0
        for taken, item in enumerate(items, 1):
            sample = item.seen_by(step)
            try:
                values = [selector.fetch(sample) for selector in selectors]
            except SampleError as error:
                batch.unreadable.append((item, error))
                continue
            fetched.append((item, values))
            nbytes += sum(map(_decoded_size, values, selectors, [sample] * len(values)))
            if nbytes >= most_bytes:
                batch.rest = items[taken:]
                break
        columns = [decode_together(column, pool) for column in zip(*(values for _, values in fetched), strict=True)]
        batch.columns = [[] for _ in selectors]
        for (item, _), *values in zip(fetched, *columns, strict=True):
            if failure := next((value for value in values if isinstance(value, SampleError)), None):
                batch.unreadable.append((item, failure))
                continue
            batch.items.append(item)
            for column, value in zip(batch.columns, values, strict=True):
                column.append(value)
    return batch


def _decoded_size(value: Any, selector: Selector, sample: Sample) -> int:
    if isinstance(value, PendingPixels) or hasattr(value, "nbytes"):
        return int(value.nbytes)
    return sum(sample.sizes[position] for position in selector.positions(sample.fields))
