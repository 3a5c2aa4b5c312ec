"""A dataset's (T, D) field as videos in classes, chosen as XIRL chooses them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from wdsproc.errors import SampleError, UsageError, name_some
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.reading import read_samples
from wdsproc.format.dataset.shard import error_context
from wdsproc.format.samples.selectors import Selector

CLASS = "meta.json:class"


def embedded_videos(
    dataset: Dataset, selector: Selector, classes: Sequence[str], max_per_class: int | None, class_from: str = CLASS
) -> Iterator[tuple[str, str, str, Any]]:
    """Yield each video's place for messages, its key, its class and its value.

    Only the first `max_per_class` of each class are taken. If `classes` is empty, every class is.
    """
    label, seen = Selector(class_from), Counter[str]()
    is_class_required = bool(classes) or class_from != CLASS  # Most datasets have no classes.
    for sample, location in read_samples(dataset, f"read {selector.text}"):
        with error_context(where := f"{location}: key {sample.key}"):
            try:
                name = str(label.read(sample))
            except SampleError:
                if is_class_required:
                    raise
                name = ""
            seen[name] += 1
            if (classes and name not in classes) or (max_per_class and seen[name] > max_per_class):
                continue
            value = selector.read(sample)
        yield where, sample.key, name, value
    if unknown := [name for name in classes if name not in seen]:
        raise UsageError(f"no video has the class {name_some(unknown)}. The classes are {name_some(seen, 20)}")
    if not seen:
        raise UsageError("the dataset has no samples")
