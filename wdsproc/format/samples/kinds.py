"""The kinds of member, and which of them reads a field. A new kind needs a file of its own and an entry here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from wdsproc.errors import SampleError, name_some
from wdsproc.format.samples import audio, audio_headers, codecs, images, picture_files, raw, tensors, text, video
from wdsproc.format.samples.member import StoredMember
from wdsproc.format.samples.options import Options
from wdsproc.format.samples.pending import Pending, PendingGlob, as_sample_error, stacked
from wdsproc.format.samples.sample import Sample


@dataclass(frozen=True)
class Kind:
    """How one kind of member is recognised and opened, and which selector options it takes."""

    # From a field's name, its content and the options to its value, which may be `Pending`.
    open: Callable[[str, Any, Options], Any]
    options: tuple[str, ...] = ()
    extensions: frozenset[str] = frozenset()  # The extensions that are read as this kind without `as`.
    usual_names: frozenset[str] = frozenset()  # These are read so only by a step that wants this kind.
    recognises: Callable[[bytes], bool] | None = None  # By a member's first bytes, for a step that takes several kinds.
    reads_parts: bool = False  # Its content is a `StoredMember`, not bytes.
    unpacks: bool = True  # A final `.gz` is unpacked first.
    can_be_searched: bool = False  # A selector may apply a JMESPath expression to its value.


_PICTURE_OPTIONS = ("orientation", "background", "size")
_CLIP_OPTIONS = ("fps", "frames", "start")

# What `as` can name.
KINDS = {
    "image": Kind(
        images.EncodedImage, (*_PICTURE_OPTIONS, "fast"), images.EXTENSIONS, recognises=picture_files.is_picture
    ),
    "raw": Kind(raw.open_raw, ("orientation", *_CLIP_OPTIONS), reads_parts=True),
    "video": Kind(
        video.PendingVideo, (*_PICTURE_OPTIONS, *_CLIP_OPTIONS), usual_names=video.EXTENSIONS, reads_parts=True
    ),
    "audio": Kind(
        audio.PendingAudio,
        ("sample_rate", "mono"),
        usual_names=audio.EXTENSIONS,
        recognises=audio_headers.is_audio,
        reads_parts=True,
    ),
    "text": Kind(lambda _, data, options: text.decode_text(data, options.encoding), ("encoding",), text.EXTENSIONS),
    "tensor": Kind(lambda _, data, options: tensors.decode_tensors(data), can_be_searched=True),
    "bytes": Kind(lambda _, data, options: data, unpacks=False),
}
_JSON = Kind(
    lambda _, data, options: codecs.decode_json(data, options.encoding),
    ("encoding",),
    codecs.JSON_EXTENSIONS,
    can_be_searched=True,
)
_OTHER_FORMAT = Kind(
    lambda field, data, options: codecs.DECODERS[codecs.extension(field)](data),
    extensions=frozenset(codecs.DECODERS),
    can_be_searched=True,
)
_UNKNOWN = Kind(lambda _, data, options: data)
_BY_EXTENSION = {name: kind for kind in (_OTHER_FORMAT, _JSON, *KINDS.values()) for name in kind.extensions}


@lru_cache(maxsize=1 << 16)
def candidates(field: str, named: str | None, wanted: tuple[str, ...]) -> tuple[Kind, ...]:
    """Return the kinds that may read a field. If there are several, the member's content decides later.

    The kind that `as` has `named` comes first, then the extension's, and then those that the step has `wanted`.
    """
    if named:
        return (KINDS[named],)
    extension, offered = codecs.extension(field), tuple(KINDS[name] for name in wanted)
    if extension in _BY_EXTENSION:
        return (_BY_EXTENSION[extension],)
    usual = tuple(kind for kind in offered if extension in kind.usual_names)
    return usual or offered or (_UNKNOWN,)


def any_candidates(named: str | None, wanted: tuple[str, ...]) -> set[Kind]:
    """Return the kinds that may read a field whose extension is not known yet."""
    return {kind for field in ("", *_BY_EXTENSION) for kind in candidates(field, named, wanted)}


def open_members(
    sample: Sample,
    positions: Sequence[int],
    fields: tuple[str, ...],
    named: str | None,
    wanted: tuple[str, ...],
    options: Options,
) -> list[Any]:
    """A value for each of these members, which have the names in `fields`."""
    if kind := _plain_kind(fields, named, wanted):
        contents = sample.read(positions)
        values = []
        for field, data in zip(fields, contents, strict=True):
            try:
                values.append(kind.open(field, data, options))
            except Exception as error:
                raise as_sample_error(field, error) from None
        return values
    members = (StoredMember(sample.sources[at], sample.offsets[at], sample.sizes[at]) for at in positions)
    return [
        _open(field, member, candidates(field, named, wanted), options)
        for field, member in zip(fields, members, strict=True)
    ]


def combine(fields: tuple[str, ...], values: list[Any], is_glob: bool) -> Any:
    """Combine the values of the members that a selector matches into the selector's one value."""
    types = set(map(type, values))
    if types == {images.EncodedImage}:
        return images.PendingPixels(values, is_glob)
    if not is_glob:
        return values[0]
    if images.EncodedImage in types:
        raise SampleError(
            f"the glob matches both images and other fields: {name_some(fields)}. End it with an extension"
        )
    if any(issubclass(found, Pending) for found in types):
        return PendingGlob(fields, values)
    return stacked(fields, values)


@lru_cache(maxsize=4096)
def _plain_kind(fields: tuple[str, ...], named: str | None, wanted: tuple[str, ...]) -> Kind | None:
    """The one kind that takes all these members' bytes as they are, so that they can be read together."""
    kind, *others = {kind for field in fields for kind in candidates(field, named, wanted)}
    return None if others or kind.reads_parts or any(map(codecs.is_packed, fields)) else kind


def _open(field: str, member: StoredMember, kinds: tuple[Kind, ...], options: Options) -> Any:
    try:
        if kinds[-1].unpacks and codecs.is_packed(field):
            member = StoredMember.of(codecs.gunzip(member.read()))
        kind = kinds[0] if len(kinds) == 1 else _by_content(kinds, member.head())
        return kind.open(field, member if kind.reads_parts else member.read(), options)
    except Exception as error:
        raise as_sample_error(field, error) from None


def _by_content(kinds: tuple[Kind, ...], head: bytes) -> Kind:
    """The kind that recognises these first bytes, or else one that cannot tell by them."""
    recognising = [kind for kind in kinds if kind.recognises and kind.recognises(head)]
    unable_to_tell = [kind for kind in kinds if not kind.recognises]
    return [*recognising, *unable_to_tell, *kinds][0]
