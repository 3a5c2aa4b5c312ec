"""Selectors name what to read from a sample: `jpg`, `jpg;png`, `frame_*.jpg`, `meta.json:label`, `__key__`.

In long form, a selector is a mapping that also says how to decode the field.
"""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from fnmatch import fnmatchcase
from typing import Any

import jmespath
import numpy as np

from wdsproc.errors import SampleError, UsageError, name_some, suggestion
from wdsproc.format.samples import codecs, kinds, tensors, video
from wdsproc.format.samples.long_form import LongForm, Spec
from wdsproc.format.samples.options import AS_STORED, Needs
from wdsproc.format.samples.patterns import NUMBER, WILDCARD, filtered, match
from wdsproc.format.samples.patterns import group_fields as group_fields
from wdsproc.format.samples.pending import Pending, decoded
from wdsproc.format.samples.sample import Sample, repeated_field

KEY = "__key__"
_NO_NEEDS = Needs()
_NULL = "\0null"  # This stands in for null, where JMESPath would not tell that from a missing key.


class Selector:
    """Finds members in a sample by name and decodes them to one value."""

    def __init__(self, spec: Spec, needs: Needs = _NO_NEEDS) -> None:
        self._form, self._needs = LongForm.parse(spec, needs.rules), needs
        self.text, self.options, self._kind = self._form.text, self._form.options, self._form.kind
        self.has_default = "default" in self._form.written
        if self.text.lstrip().startswith("{") and self.text.rstrip().endswith("}") and ": " in self.text:
            raise UsageError(f"the selector '{self.text}' is text. For the long form, give a mapping, without quotes")
        names, colon, expression = self.text.partition(":")
        self.patterns = tuple(name.strip().lower() for name in names.split(";"))
        if not all(self.patterns):
            raise UsageError(f"the selector '{self.text}' lacks a field name")
        try:
            self._expression = jmespath.compile(expression) if colon else None
        except jmespath.exceptions.JMESPathError as error:
            raise UsageError(f"the selector '{self.text}' has a bad JMESPath expression: {error}") from None
        if colon and self._kind == "text":  # Then `as: text` describes the expression's result, not the member.
            self._kind = None
        if colon and self._kind and not kinds.KINDS[self._kind].can_be_searched:
            raise UsageError(f"the selector '{self.text}': `as: {self._kind}` does not go with a JMESPath expression")
        if not isinstance(spec, str):
            self._form.require_options_of(self._possible_kinds())

    @classmethod
    def of_field(cls, field: str) -> "Selector":
        """Make a selector for a name from `group_fields`, in which `:` and `;` mean nothing and `*` is a number."""
        selector = cls("*")
        selector.text, selector.patterns = field, (field.lower().replace("*", NUMBER),)
        return selector

    @property
    def is_key(self) -> bool:
        return self.text == KEY

    @property
    def gives_clips(self) -> bool:
        """Whether the value is a video's frames or a sound's samples, whose number no header of the dataset tells."""
        is_video_file = any(codecs.extension(pattern) in video.EXTENSIONS for pattern in self.patterns)
        return self._kind in ("video", "audio") or (self._kind == "raw" and is_video_file)

    @property
    def has_time_last(self) -> bool:
        """Whether the value's length is its last axis, and not its first, as for a sound with channels."""
        return self._kind == "audio"

    @property
    def rules(self) -> dict[str, str]:
        """The selector's orientation and background, leaving out those that no kind which it may read takes."""
        taken = {name for kind in self._possible_kinds() for name in kind.options}
        return {name: getattr(self.options, name) for name in AS_STORED if name in taken}

    @property
    def identity(self) -> Spec:
        """What a step's fingerprint covers of this selector."""
        return self._form.identity(self.rules)

    def positions(self, fields: tuple[str, ...]) -> tuple[int, ...]:
        """The members that this selects, in numeric order."""
        return match(self.patterns, fields)[0]

    def may_match(self, prefix: str, suffix: str) -> bool:
        """Whether this could select some field with this beginning and end. It errs towards yes."""
        for pattern in self.patterns:
            literals = WILDCARD.split(pattern)
            head, tail, has_wildcard = literals[0], literals[-1], len(literals) > 1
            may_begin = head.startswith(prefix) or (has_wildcard and prefix.startswith(head))
            may_end = tail.endswith(suffix) or (has_wildcard and suffix.endswith(tail))
            if may_begin and may_end:
                return True
        return False

    def read(self, sample: Sample) -> Any:
        """The decoded value."""
        return decoded(self.fetch(sample))

    def fetch(self, sample: Sample) -> Any:
        """The value, which is `Pending` where decoding it is costly."""
        if self.is_key:
            return sample.key
        positions, is_glob = match(self.patterns, sample.fields)
        if not positions:
            if self.has_default:
                return self._default()
            raise SampleError(self.missing(sample.fields))
        positions = positions[:: self._needs.stride] if is_glob else positions
        fields = tuple([sample.fields[position] for position in positions])
        if repeated := repeated_field(fields):
            raise SampleError(f"the field {repeated} occurs twice")
        values = kinds.open_members(sample, positions, fields, self._kind, self._needs.kinds, self.options)
        if self._expression is not None:
            values = [self._search(field, value) for field, value in zip(fields, values, strict=True)]
        if self.has_default:
            values = [self._default() if value is None else value for value in values]
        if self._kind == "tensor" and self._needs.arrays:
            values = list(map(tensors.as_array, values))
        if self._needs.stride > 1 and not is_glob:
            return _thinned(kinds.combine(fields, values, is_glob), self._needs.stride)
        return kinds.combine(fields, values, is_glob)

    def missing(self, fields: Sequence[str]) -> str:
        """Return the error message for a sample that has these fields, none of which is selected."""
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
        if found is not None or self.has_default:
            return found
        path = self._expression.expression
        if isinstance(value, bytes):
            raise SampleError(f"{field} is read as bytes, which have no '{path}'. For tensors, add `as: tensor`")
        if _is_null(self._expression, value):
            raise SampleError(f"{field}: '{path}' is null. Give the selector a `default:` for such samples")
        known = f". Its keys are: {name_some(map(str, value))}" if isinstance(value, dict) else ""
        raise SampleError(f"{field} has no value at '{path}'{known}")

    def _default(self) -> Any:
        """Return a copy of the default, since a step may change it. For a `.npy` field, numbers become an array."""
        value = deepcopy(self._form.written["default"])
        is_for_array = self._expression is None and {codecs.extension(it) for it in self.patterns} == {"npy"}
        if not (is_for_array and isinstance(value, list | int | float)):
            return value
        array = np.asarray(value)
        return array.astype(np.float32) if array.dtype == np.float64 else array

    def _possible_kinds(self) -> set[kinds.Kind]:
        """Return the kinds that may read the field, as far as the patterns tell."""
        possible: set[kinds.Kind] = set()
        if self.is_key:
            return possible
        for pattern in self.patterns:
            *wildcards, tail = WILDCARD.split(pattern.removesuffix(".gz"))
            if wildcards and "." not in tail:
                possible |= kinds.any_candidates(self._kind, self._needs.kinds)
            else:
                possible.update(kinds.candidates(pattern, self._kind, self._needs.kinds))
        return {kind for kind in possible if kind.can_be_searched or self._expression is None}


class FieldFilter:
    """A list of field names and globs. A pattern that starts with `!` leaves fields out again."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = tuple(pattern.strip().lower() for pattern in patterns)

    def positions(self, fields: tuple[str, ...]) -> tuple[int, ...]:
        return filtered(self.patterns, fields)

    def __contains__(self, field: str) -> bool:
        return bool(self.positions((field,)))


def _thinned(value: Any, stride: int) -> Any:
    """Keep every `stride`th frame of a video or of a (T, H, W, C) array. Any other value stays whole."""
    if isinstance(value, Pending):
        value.thin(stride)
    return value[::stride] if getattr(value, "ndim", 0) == 4 else value


def _is_null(expression: Any, value: Any) -> bool:
    """Whether the expression finds a stored null. JMESPath gives None both for that and for a missing key."""

    def marked(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: marked(inner) for name, inner in item.items()}
        if isinstance(item, list):
            return list(map(marked, item))
        return _NULL if item is None else item

    try:
        return expression.search(marked(value)) is _NULL
    except (jmespath.exceptions.JMESPathError, TypeError):
        return False
