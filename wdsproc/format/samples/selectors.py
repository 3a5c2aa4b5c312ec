"""Selectors name what to read from a sample: `jpg`, `jpg;png`, `frame_*.jpg`, `meta.json:label`, `__key__`."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import jmespath
import numpy as np

from wdsproc.errors import SampleError, UsageError, name_some, suggestion
from wdsproc.format.samples import codecs
from wdsproc.format.samples.images import EXTENSIONS, EncodedImage
from wdsproc.format.samples.pixels import PendingPixels
from wdsproc.format.samples.sample import Sample, numeric_order, repeated_field

KEY = "__key__"
_FRAME_NUMBER = re.compile(rf"(?<=[._-])[0-9]+(?=\.({'|'.join(EXTENSIONS)})$)", re.IGNORECASE)
_NUMBER = "\0"  # In a pattern, where `*` would also take in frame_0_mask.png. No field name holds it.
_WILDCARD = re.compile(r"[*?]|\[[^]]+\]")


class Selector:
    def __init__(self, text: str) -> None:
        self.text = text
        names, colon, expression = text.partition(":")
        self.patterns = tuple(name.strip().lower() for name in names.split(";"))
        if not all(self.patterns):
            raise UsageError(f"the selector '{text}' lacks a field name")
        try:
            self._expression = jmespath.compile(expression) if colon else None
        except jmespath.exceptions.JMESPathError as error:
            raise UsageError(f"the selector '{text}' has a bad JMESPath expression: {error}") from None

    @classmethod
    def of_field(cls, field: str) -> "Selector":
        """For a name that came from `group_fields`, in which `:` and `;` mean nothing and `*` is a number."""
        selector = cls("*")
        selector.text, selector.patterns = field, (field.lower().replace("*", _NUMBER),)
        return selector

    @property
    def is_key(self) -> bool:
        return self.text == KEY

    def positions(self, fields: tuple[str, ...]) -> tuple[int, ...]:
        """The members that this selects, in numeric order."""
        return _match(self.patterns, fields)[0]

    def may_match(self, prefix: str, suffix: str) -> bool:
        """Whether this could select some field with this beginning and end. It errs towards yes."""
        for pattern in self.patterns:
            head, *rest = _WILDCARD.split(pattern)
            tail = rest[-1] if rest else head
            begins = head.startswith(prefix) or (rest and prefix.startswith(head))
            if begins and (tail.endswith(suffix) or (rest and suffix.endswith(tail))):
                return True
        return False

    def read(self, sample: Sample) -> Any:
        """The decoded value."""
        value = self.fetch(sample)
        return value.decode() if isinstance(value, PendingPixels) else value

    def fetch(self, sample: Sample) -> Any:
        """The decoded value, except that images come as `PendingPixels`."""
        if self.is_key:
            return sample.key
        positions, is_sequence = _match(self.patterns, sample.fields)
        if not positions:
            raise SampleError(self.missing(sample.fields))
        fields = tuple([sample.fields[position] for position in positions])
        if repeated := repeated_field(fields):
            raise SampleError(f"the field {repeated} occurs twice")
        values = list(map(codecs.decode, fields, sample.read(positions)))
        if self._expression is not None:
            values = [self._search(field, value) for field, value in zip(fields, values, strict=True)]
        return _combine(fields, values, is_sequence)

    def missing(self, fields: Sequence[str]) -> str:
        """Why none of these fields is selected."""
        wanted = self.text.partition(":")[0]
        message = f"no field matches '{wanted}'. The fields are: {name_some(group_fields(fields), 20)}."
        for field in fields:
            if any(fnmatchcase(field.lower(), f"*.{pattern}") for pattern in self.patterns):
                return (
                    f"{message} A key ends at the first dot of a file's name, so all of '{field}' is the field. "
                    "Select it by that name, or, if the dot belongs to the key, rename the file without it"
                )
        return (message + suggestion(wanted, group_fields(fields))).removesuffix(".")

    def _search(self, field: str, value: Any) -> Any:
        assert self._expression is not None
        try:
            found = self._expression.search(value)
        except jmespath.exceptions.JMESPathError as error:
            raise SampleError(f"{field}: {error}") from None
        if found is None:
            known = f". Its keys are: {name_some(map(str, value))}" if isinstance(value, dict) else ""
            raise SampleError(f"{field} has no value at '{self._expression.expression}'{known}")
        return found


class FieldFilter:
    """A list of field names and globs. A pattern that starts with `!` leaves fields out again."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = tuple(pattern.strip().lower() for pattern in patterns)

    def positions(self, fields: tuple[str, ...]) -> tuple[int, ...]:
        return _filter(self.patterns, fields)

    def __contains__(self, field: str) -> bool:
        return bool(self.positions((field,)))


def group_fields(fields: Iterable[str]) -> list[str]:
    """The fields' names, with numbered frames as one glob: `frame_*.jpg` for `frame_0007.jpg`."""
    return list(dict.fromkeys(_FRAME_NUMBER.sub("*", field, count=1) for field in fields))


@lru_cache(maxsize=4096)
def _match(patterns: tuple[str, ...], fields: tuple[str, ...]) -> tuple[tuple[int, ...], bool]:
    """The positions that the first matching pattern selects, and whether it is a glob."""
    names = [field.lower() for field in fields]
    for pattern in patterns:
        if exact := tuple(position for position, name in enumerate(names) if name == pattern):
            return exact, False
        if matches := [position for position, name in enumerate(names) if _fits(name, pattern)]:
            return tuple(sorted(matches, key=lambda position: numeric_order(names[position]))), True
    return (), False


def _fits(name: str, pattern: str) -> bool:
    if _NUMBER not in pattern:
        return fnmatchcase(name, pattern)
    return re.fullmatch(r"(?:[0-9]+|\*)".join(map(re.escape, pattern.split(_NUMBER))), name) is not None


@lru_cache(maxsize=4096)
def _filter(patterns: tuple[str, ...], fields: tuple[str, ...]) -> tuple[int, ...]:
    kept = set(range(len(fields))) if patterns and patterns[0].startswith("!") else set()
    for pattern in patterns:
        matches = set(_match(tuple(pattern.removeprefix("!").split(";")), fields)[0])
        kept = kept - matches if pattern.startswith("!") else kept | matches
    return tuple(sorted(kept))


def _combine(fields: tuple[str, ...], values: list[Any], is_sequence: bool) -> Any:
    kinds = set(map(type, values))
    if kinds == {EncodedImage}:
        return PendingPixels(fields, values, is_sequence)
    if not is_sequence:
        return values[0]
    if EncodedImage in kinds:
        raise SampleError(f"the glob matches both images and other fields: {name_some(group_fields(fields))}")
    if kinds != {np.ndarray}:
        return values
    if len({value.shape for value in values}) > 1:
        shapes = (f"{field} {value.shape}" for field, value in zip(fields, values, strict=True))
        raise SampleError(f"arrays of different shapes cannot be stacked: {name_some(shapes)}")
    return np.stack(values)
