"""Which of a sample's fields a name or a glob matches."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

from wdsproc.format.samples.images import EXTENSIONS
from wdsproc.format.samples.sample import numeric_order

# In a pattern, this matches a frame's number, where `*` would also match frame_0_mask.png. No field's name has it.
NUMBER = "\0"
WILDCARD = re.compile(r"[*?]|\[[^]]+\]")
_FRAME_NUMBER = re.compile(rf"(?<=[._-])[0-9]+(?=\.({'|'.join(EXTENSIONS)})$)", re.IGNORECASE)


def group_fields(fields: Iterable[str]) -> list[str]:
    """The fields' names, with numbered frames as one glob: `frame_*.jpg` for `frame_0007.jpg`."""
    return list(dict.fromkeys(_FRAME_NUMBER.sub("*", field, count=1) for field in fields))


@lru_cache(maxsize=4096)
def match(patterns: tuple[str, ...], fields: tuple[str, ...]) -> tuple[tuple[int, ...], bool]:
    """The positions that the first matching pattern selects, and whether it is a glob."""
    names = [field.lower() for field in fields]
    for pattern in patterns:
        if exact := tuple(position for position, name in enumerate(names) if name == pattern):
            return exact, False
        if matches := [position for position, name in enumerate(names) if _fits(name, pattern)]:
            return tuple(sorted(matches, key=lambda position: numeric_order(names[position]))), True
    return (), False


def _fits(name: str, pattern: str) -> bool:
    if NUMBER not in pattern:
        return fnmatchcase(name, pattern)
    return re.fullmatch(r"(?:[0-9]+|\*)".join(map(re.escape, pattern.split(NUMBER))), name) is not None


@lru_cache(maxsize=4096)
def filtered(patterns: tuple[str, ...], fields: tuple[str, ...]) -> tuple[int, ...]:
    """Return the positions that a list of patterns keeps. If the first starts with `!`, all are kept at first."""
    kept = set(range(len(fields))) if patterns and patterns[0].startswith("!") else set()
    for pattern in patterns:
        matches = set(match(tuple(pattern.removeprefix("!").split(";")), fields)[0])
        kept = kept - matches if pattern.startswith("!") else kept | matches
    return tuple(sorted(kept))
