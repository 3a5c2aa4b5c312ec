"""Find a sample's captions when no selector names them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from wdsproc.errors import SampleError
from wdsproc.format.samples import codecs
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector

_CAPTION_KEY = re.compile(r"captions?|texts?|description|prompt|task", re.IGNORECASE)
_TEXT_EXTENSIONS = ("txt", "text", "transcript", "json", "jsn")


def caption_places(value: Any) -> Iterator[tuple[str, list[str]]]:
    """Yield the captions in a field's value. Each list comes with the end of its selector, such as `:caption`."""
    if texts := _texts(value):
        yield "", texts
        return
    entries = [entry for entry in (value if isinstance(value, list) else [value]) if isinstance(entry, dict)]
    if not entries:
        return
    path = ":[]." if isinstance(value, list) else ":"
    for key in entries[0]:
        texts = [text for entry in entries for text in _texts(entry.get(key))]
        if texts and _CAPTION_KEY.fullmatch(str(key)):
            yield f"{path}{key}", texts


def captions_of(sample: Sample) -> list[str]:
    found = []
    for field in sample.fields:
        if codecs.extension(field) in _TEXT_EXTENSIONS:
            with suppress(SampleError):
                for _, texts in caption_places(Selector.of_field(field).read(sample)):
                    found += [text.strip() for text in texts]
    return found


def _texts(value: Any) -> list[str]:
    if isinstance(value, list):
        return value if all(isinstance(item, str) for item in value) else []
    return [value] if isinstance(value, str) else []
