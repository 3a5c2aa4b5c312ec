"""A dataset together with how its samples are grouped into batches: `same_shape` and `similar_length`."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from wdsproc.errors import UsageError
from wdsproc.loader.epochs.buckets import Kinds
from wdsproc.loader.epochs.grouping import GroupedOrder
from wdsproc.loader.loadable import BatchRequest, Loadable

if TYPE_CHECKING:
    import pyarrow as pa


def grouped(
    dataset: Loadable,
    same_shape: str | Sequence[str] | None,
    similar_length: str | None,
    max_batch_length: int | None,
    is_batch_size_given: bool,
) -> Loadable:
    """Check the grouping options and wrap the dataset in `Grouped`. Without any, return the dataset itself."""
    if same_shape is None:
        same_shape = []
    shaped = list(same_shape) if isinstance(same_shape, list | tuple) else [same_shape]
    if not all(isinstance(name, str) for name in shaped) or not isinstance(similar_length, str | None):
        raise UsageError('same_shape and similar_length take the name of a field, as in same_shape="z"')
    if max_batch_length is not None:
        if not (isinstance(max_batch_length, Integral) and max_batch_length >= 1):
            raise UsageError(f"max_batch_length must be a whole number of at least 1, not {max_batch_length!r}")
        if similar_length is None:
            raise UsageError("max_batch_length needs similar_length, which names the field whose rows are counted")
    if not (shaped or similar_length is not None) or not len(dataset):
        return dataset
    most_rows = None if max_batch_length is None else int(max_batch_length)
    is_batch_size_a_limit = is_batch_size_given or most_rows is None
    return Grouped(dataset, list(map(str, shaped)), similar_length, most_rows, is_batch_size_a_limit)


class Grouped(Loadable):
    """A dataset whose epochs are grouped by shape or length.

    The grouping is part of the dataset, so that a framework that builds the loader again gets the same one.
    """

    def __init__(
        self,
        dataset: Loadable,
        shaped: Sequence[str],
        similar_length: str | None,
        most_rows: int | None,
        is_batch_size_a_limit: bool,
    ) -> None:
        self.ungrouped, self._similar_length = dataset, similar_length
        self._limits = most_rows, is_batch_size_a_limit
        self._kinds = _find_kinds(dataset, shaped, similar_length, most_rows)
        digest = xxhash.xxh3_64(dataset.fingerprint.encode())
        for numbers in vars(self._kinds).values():
            digest.update(numbers.astype(numbers.dtype.newbyteorder("<"), copy=False).data)
        self._fingerprint = digest.hexdigest()

    def order(self, seed: int, shuffle: bool, mix: int) -> GroupedOrder:
        ungrouped = self.ungrouped.order(seed, shuffle, mix)
        return GroupedOrder(self.counts, seed, 0, shuffle, mix, ungrouped, self._kinds, *self._limits)

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def varying_fields(self) -> set[str]:
        return self.ungrouped.varying_fields() | ({self._similar_length} if self._similar_length else set())

    def time_last_fields(self) -> set[str]:
        return self.ungrouped.time_last_fields()

    @property
    def counts(self) -> np.ndarray:
        return self.ungrouped.counts

    def fetch(self, request: BatchRequest) -> list[Any]:
        return self.ungrouped.fetch(request)

    def measure(self, name: str, is_length: bool) -> Iterator["pa.Array"]:
        return self.ungrouped.measure(name, is_length)

    def describe(self, shard: int, position: int) -> str:
        return self.ungrouped.describe(shard, position)

    def numbers(self, addresses: np.ndarray) -> list[int]:
        return self.ungrouped.numbers(addresses)

    def __len__(self) -> int:
        return len(self.ungrouped)

    def __getitem__(self, wanted: Any) -> Any:
        return self.ungrouped[wanted]

    def __getattr__(self, name: str) -> Any:
        """Forward other public attributes to the dataset, so that `loader.dataset.info` works."""
        if name.startswith("_") or name == "ungrouped":
            raise AttributeError(name)
        return getattr(self.ungrouped, name)


def _find_kinds(dataset: Loadable, shaped: Sequence[str], similar_length: str | None, most_rows: int | None) -> Kinds:
    """Give each sample the number of its kind, which is its combination of shapes and length.

    This goes shard by shard, so that the shapes of the whole dataset are never in memory as text.
    """
    columns = [_checked_measures(dataset, "same_shape", name, None) for name in shaped]
    if similar_length is not None:
        columns.append(_checked_measures(dataset, "similar_length", similar_length, most_rows))
    numbers: dict[tuple[Any, ...], int] = {}
    by_shard = []
    for arrays in zip(*columns, strict=True):
        # Combine the columns' codes into one number for each sample, so that Python sees only the distinct ones.
        encoded = [array.dictionary_encode() for array in arrays]
        values = [column.dictionary.to_pylist() for column in encoded]
        sizes = list(map(len, values))
        codes = np.ravel_multi_index([column.indices.to_numpy() for column in encoded], sizes)
        distinct, inverse = np.unique(codes, return_inverse=True)
        picked = [
            [column[code] for code in own_codes.tolist()]
            for column, own_codes in zip(values, np.unravel_index(distinct, sizes), strict=True)
        ]
        found = [numbers.setdefault(kind, len(numbers)) for kind in zip(*picked, strict=True)]
        by_shard.append(np.array(found, np.min_scalar_type(len(numbers)))[inverse])
    # So far the kinds are numbered as they were found. `Kinds` has them by shape, and then by falling length.
    kinds = [(kind[: len(shaped)], 1 if similar_length is None else kind[-1]) for kind in numbers]
    order = sorted(range(len(kinds)), key=lambda number: (kinds[number][0], -kinds[number][1]))
    shape_numbers: dict[tuple[str, ...], int] = {}
    shapes = [shape_numbers.setdefault(kinds[number][0], len(shape_numbers)) for number in order]
    renumbered = np.argsort(order).astype(np.min_scalar_type(len(order)))
    return Kinds(
        np.concatenate([renumbered[own] for own in by_shard]),
        np.array(shapes, np.min_scalar_type(len(shape_numbers))),
        np.array([kinds[number][1] for number in order], np.int64),
    )


def _checked_measures(dataset: Loadable, option: str, name: str, most_rows: int | None) -> Iterator["pa.Array"]:
    """Yield each shard's shapes or lengths, and refuse a sample that has none or is too long."""
    is_length = option == "similar_length"
    try:
        for shard, array in zip(np.flatnonzero(dataset.counts).tolist(), dataset.measure(name, is_length), strict=True):
            if array.null_count:
                sample = dataset.describe(shard, array.to_pylist().index(None))
                raise UsageError(
                    f"{sample} has no {'length' if is_length else 'shape'}, since the value is missing, null or "
                    "unreadable, or is of another kind. Leave such samples out with where()"
                )
            if is_length:
                _check_lengths(dataset, shard, array.to_numpy(), most_rows)
            yield array
    except UsageError as error:
        raise UsageError(f"{option}={name!r}: {error}") from None


def _check_lengths(dataset: Loadable, shard: int, lengths: np.ndarray, most_rows: int | None) -> None:
    if lengths.min() < 0:
        raise UsageError(f"{dataset.describe(shard, int(lengths.argmin()))} has a length of {lengths.min()}")
    if most_rows and lengths.max() > most_rows:
        raise UsageError(
            f"{dataset.describe(shard, int(lengths.argmax()))} has {lengths.max():,} rows, which is more than "
            f"max_batch_length. Raise that, or leave such samples out with where()"
        )
