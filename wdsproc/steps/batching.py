"""Batches of like length, so that little of the work is padding."""

from collections.abc import Iterator, Sequence


def batches_by_cost(lengths: Sequence[int], most_items: int, most_cost: int) -> Iterator[list[int]]:
    """Positions, longest first. A batch costs its count times its longest; one item may exceed the budget alone."""
    order = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    start = 0
    while start < len(order):
        count = max(1, min(most_items, most_cost // max(1, lengths[order[start]])))
        yield order[start : start + count]
        start += count
