"""`wdsproc search`: the exact nearest samples by cosine, a block of samples at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.dataset.info import steps_selected
from wdsproc.format.dataset.reading import find_sample, read_shards
from wdsproc.format.dataset.shard import error_context
from wdsproc.format.samples.captions import captions_of
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector
from wdsproc.format.storage.addresses import Addresses
from wdsproc.steps.contents import captions_read_by, contents_of
from wdsproc.steps.origins import Entry, require_same_model
from wdsproc.steps.recorded import embed_text
from wdsproc.steps.vectors import embedding_rows, unit_length
from wdsproc.terminal import PassedOver, warn

_NUMBERS_PER_BLOCK = 1 << 20


@dataclass(frozen=True)
class Match:
    """One sample that a search found. Its score is its cosine with the query."""

    key: str
    shard: str
    score: float
    caption: str | None


def search(shards: Addresses, selector: Selector, text: str | None, key: str | None, top: int = 10) -> list[Match]:
    """Return the `top` samples that are nearest to a text, or to the sample with this key.

    A sample with several captions scores as its best one. A sequence counts as its mean.
    """
    dataset = open_dataset(shards)
    makers = [step for info in dataset.infos.values() for step in steps_selected(info, selector)]
    step = makers[0] if makers else None
    require_same_model(step, makers, "the first folder's field")
    if contents_of(step).kind == "tokens":
        warn(f"warning: {selector.text} holds tokens, whose cosines mean nothing. Search a field of embeddings instead")
    own = None
    if key is not None:
        sample, location = find_sample(dataset, key)
        with error_context(f"{location}: key {key}"):
            query, own = embedding_rows(selector.read(sample), contents_of(step)), (location, key)
    elif step is None:
        raise UsageError(f"the dataset records no model for {selector.text}, so search it by --key")
    else:
        query = np.atleast_2d(embed_text(step, text or ""))
    if not query.any():
        raise UsageError("the query's embedding is empty or all zeros, so it has no cosine. Try another query")
    direction = unit_length(query.mean(axis=0, dtype=np.float64))
    best: list[Match] = []
    unusable = PassedOver()
    for samples, location in read_shards(dataset, "search"):
        others = (sample for sample in samples if (location, sample.key) != own)
        for block in _blocks(others, selector, step, len(direction), unusable):
            scores = unit_length(np.concatenate([rows for _, rows in block], dtype=np.float64)) @ direction
            starts = np.cumsum([0, *(len(rows) for _, rows in block)])
            each = np.maximum.reduceat(scores, starts[:-1])
            floor = best[-1].score if len(best) == top else -np.inf
            for place in np.argsort(-each, kind="stable")[:top].tolist():
                if each[place] > floor:
                    sample, row = block[place][0], int(scores[starts[place] : starts[place + 1]].argmax())
                    best.append(Match(sample.key, location.stem, float(each[place]), _caption(sample, step, row)))
            best = sorted(best, key=lambda match: -match.score)[:top]
    if unusable.count:
        warn(f"warning: {unusable}")
    return best


def _blocks(
    samples: Iterable[Sample], selector: Selector, step: Entry | None, width: int, unusable: PassedOver
) -> Iterator[list[tuple[Sample, np.ndarray]]]:
    """Yield the samples with their embeddings, in blocks of a bounded size. Unusable ones are noted and skipped."""
    block, size, contents = [], 0, contents_of(step)
    for sample in samples:
        try:
            if (rows := embedding_rows(selector.read(sample), contents)).shape[1] != width:
                raise SampleError(f"it is {rows.shape[1]} wide, and the query is {width}")
        except SampleError as error:
            unusable.add(f"key {sample.key}: {error}")
            continue
        block.append((sample, rows))
        size += max(rows.size, 256)  # A sample takes memory even if its embedding is tiny.
        if size >= _NUMBERS_PER_BLOCK:
            yield block
            block, size = [], 0
    if block:
        yield block


def _caption(sample: Sample, step: Entry | None, row: int) -> str | None:
    """Return the caption to show: the one whose embedding is this row, or else the sample's first."""
    source = captions_read_by(step) if step and contents_of(step).of == "text" else None
    if source and source.positions(sample.fields):
        texts = source.read(sample)
        return str(texts[row] if isinstance(texts, list) else texts).strip()
    return next(iter(captions_of(sample)), None)
