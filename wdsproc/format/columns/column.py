"""Which columns a field gives, and how one sample's value is read. Only headers are read where they suffice."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.columns import headers
from wdsproc.format.samples import audio, codecs, images, text, video
from wdsproc.format.samples.member import StoredMember
from wdsproc.format.samples.pending import PendingFrames, as_sample_error, decoded
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import KEY, Selector

SHARD = "__shard__"
ABSENT = object()  # The sample has no such name. A JSON null is None instead.
Path = tuple[str, ...]  # A name as SQL splits it, such as ("json", "aesthetic").

_HEADER_READERS: dict[str, Callable[[str, StoredMember, Path], Any]] = {
    "npy": headers.of_array,
    **dict.fromkeys(images.EXTENSIONS, headers.of_picture),
    **dict.fromkeys(video.EXTENSIONS | audio.EXTENSIONS, headers.of_recording),
}
_PLAIN_VALUES = codecs.DECODERS.keys() - {"npy", "npz", "ten", "tb"}


class Column(Protocol):
    """One value for each sample, which can be read and cached."""

    @property
    def identity(self) -> str:
        """A text that covers everything that decides the values. It is part of the cache key."""

    def needed(self, sample: Sample) -> Sample:
        """Cut the sample down to the bytes that `read` is likely to want, so that remote ones can be prefetched."""

    def read(self, sample: Sample) -> Any: ...


@dataclass(frozen=True)
class NamedColumn:
    """A column that SQL names."""

    path: Path

    @property
    def identity(self) -> str:
        return json.dumps(self.path)

    def needed(self, sample: Sample) -> Sample:
        picked = sample.pick([position for position, _ in fields_of(self.path, sample.fields)])
        sizes = list(map(headers.bytes_needed, picked.fields, picked.sizes))
        return Sample(picked.key, picked.fields, picked.sources, picked.offsets, sizes, picked.headers)

    def read(self, sample: Sample) -> Any:
        """Return the sample's value, or `ABSENT`.

        Several fields may have the column's name. A value wins over a null, and content wins over a header. Any other
        tie is an error.
        """
        if self.path == (KEY,):
            return sample.key
        found, found_in = ABSENT, None
        for position, rest in fields_of(self.path, sample.fields):
            value = _field_value(sample, position, rest)
            for key in rest:
                value = value.get(key, ABSENT) if isinstance(value, dict) else ABSENT
            if value is ABSENT or (value is None and found is not ABSENT):
                continue
            field = sample.fields[position]
            if found_in and isinstance(found, headers.Header) == isinstance(value, headers.Header):
                raise UsageError(
                    f"{'.'.join(self.path)} could be from {found_in} or from {field}, and the sample {sample.key} "
                    f'has both. Name the whole field, in double quotes, as in "{field}"'
                )
            # Beside `caption.npy`, the name `caption` means the text in `caption.txt`.
            if not (found_in and isinstance(value, headers.Header)):
                found = value
                found_in = None if value is None else field
        return found


@dataclass(frozen=True)
class ShapeColumn:
    """The shape of what a selector gives the loader, as text, or else its length."""

    selector: Selector
    is_length: bool

    @property
    def identity(self) -> str:
        return json.dumps([self.is_length, self.selector.patterns, self.selector.identity], default=repr)

    def needed(self, sample: Sample) -> Sample:
        picked = sample.pick(self.selector.positions(sample.fields))
        if self._is_one_array(picked.fields):
            return NamedColumn((picked.fields[0].lower(),)).needed(picked)
        return picked

    def read(self, sample: Sample) -> Any:
        shape = self._shape(sample)
        if self.is_length and not shape:
            raise SampleError("it is a single value, which has no length")
        return shape[-1 if self.selector.has_time_last else 0] if self.is_length else str(shape)

    def _is_one_array(self, fields: tuple[str, ...]) -> bool:
        is_named = len(fields) == 1 and fields[0].lower() in self.selector.patterns
        return is_named and codecs.extension(fields[0]) == "npy"

    def _shape(self, sample: Sample) -> tuple[int, ...]:
        positions = self.selector.positions(sample.fields)
        if len(positions) == 1 and self._is_one_array((sample.fields[positions[0]],)):
            return tuple(_field_value(sample, positions[0], ("shape",))["shape"])
        value = self.selector.fetch(sample)
        if isinstance(value, images.PendingPixels):
            *frames, height, width, channels = value.shape
            return (*frames, channels, height, width)
        if isinstance(value, PendingFrames):  # No header says exactly how many frames a clip will have.
            shapes = [frame.shape for frame in value.frames()]
            return (len(shapes), *shapes[0][2:], *shapes[0][:2])
        if isinstance(value, audio.PendingAudio):
            shapes = [block.shape for block in value.blocks()]
            return (*shapes[0][:-1], sum(shape[-1] for shape in shapes))
        value = decoded(value)
        if hasattr(value, "shape"):
            return tuple(value.shape)
        return (len(value),) if isinstance(value, str | bytes | list) else ()


def column_name(field: str) -> str:
    """The field's name without its extension, or the extension if that is the whole name."""
    stem, _, extension = field.lower().removesuffix(".gz").rpartition(".")
    return stem or extension


@lru_cache(maxsize=4096)
def fields_of(path: Path, fields: tuple[str, ...]) -> tuple[tuple[int, Path], ...]:
    """The positions of the fields that this name leads into, each with the rest of the name."""
    found = []
    for position, field in enumerate(fields):
        name = column_name(field)
        if path[0] == field.lower():
            found.append((position, path[1:]))
            continue
        for depth in range(1, len(path) + 1):
            if ".".join(path[:depth]).lower() == name:
                found.append((position, path[depth:]))
    return tuple(found)


def paths_in(sample: Sample) -> Iterator[Path]:
    """The names that this sample has values for. It is for messages, so a damaged member is passed over."""

    def inside(value: Any, path: Path) -> Iterator[Path]:
        if not (isinstance(value, dict) and value):
            yield path
            return
        for key, item in value.items():
            yield from inside(item, (*path, str(key)))

    for position, field in enumerate(sample.fields):
        try:
            yield from inside(_field_value(sample, position, ()), (column_name(field),))
        except (SampleError, UsageError):
            yield (column_name(field),)


def _field_value(sample: Sample, position: int, wanted: Path) -> Any:
    """Return a member's decoded content if it is text or JSON-like, and otherwise what its header says."""
    field = sample.fields[position]
    extension = codecs.extension(field)
    if extension in _PLAIN_VALUES:
        value = codecs.decode(field, sample.read((position,))[0])
        return value.rstrip("\r\n") if extension in text.EXTENSIONS else value
    member = StoredMember(sample.sources[position], sample.offsets[position], sample.sizes[position])
    if extension not in _HEADER_READERS:
        return headers.Header(bytes=member.size)
    try:
        if codecs.is_packed(field):
            member = StoredMember.of(codecs.gunzip(member.read()))
        return _HEADER_READERS[extension](field, member, wanted)
    except Exception as error:
        raise as_sample_error(field, error) from None
