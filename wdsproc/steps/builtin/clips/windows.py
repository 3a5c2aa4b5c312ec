"""Where clips begin and end. Times are fractions, so that the thousandth cut is as exact as the first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import count

from wdsproc.errors import SampleError

Counts = dict[str, float]


def exact(number: float) -> Fraction:
    """The fraction that was meant: a tenth for 0.1, and a third for 0.3333333333333333."""
    return Fraction(number).limit_denominator(10**6)


def count_tail(counts: Counts, unit: str, amount: float) -> None:
    if amount > 0:
        counts.update({"dropped_tails": 1, f"dropped_{unit}": amount})


@dataclass(frozen=True)
class Windows:
    """In seconds, or in rows of an array.

    Only the last clip can be shorter than `length`, and it is kept only if it has something that no other clip has.
    """

    length: Fraction
    stride: Fraction
    min_length: Fraction

    def spans(self, rate: int, reach: Callable[[int, int], int], counts: Counts, unit: str) -> Iterator[range]:
        """For a source of `rate` items in each unit. `reach(start, stop)` is `stop`, or its end if that comes first."""
        if min(self.length, self.stride) * rate < 1:
            raise SampleError(f"`length` and `stride` must be at least one sample at {rate} Hz")
        covered = 0
        for number in count():
            time = number * self.stride
            start, least, stop = (round((time + after) * rate) for after in (0, self.min_length, self.length))
            end = reach(start, stop)
            n_new = end - max(start, covered)
            if end == stop or (n_new > 0 and end >= least):
                yield range(start, end)
            else:
                count_tail(counts, unit, n_new / rate if rate > 1 else n_new)
            if end < stop:
                return
            covered = stop
