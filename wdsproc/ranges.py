"""Parse lists of numbers and ranges: `0:6,8` is 0 to 5, and 8."""

import re
from typing import Any

_MOST = 10_000_000


def parse_ranges(value: Any) -> list[int]:
    """Return the numbers that `value` names. It is a text such as `0:6,8`, a number, or a list of those."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)
    numbers: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"(\d+)(?::(\d+))?", part.strip())
        span = range(0)
        if found:
            start = int(found[1])
            span = range(start, int(found[2]) if found[2] else start + 1)
        if not span or span.stop > _MOST:
            raise ValueError(f"write numbers and ranges such as 0:6,8, where a range's end is left out; not '{text}'")
        numbers += span
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"'{text}' names a number twice")
    return numbers
