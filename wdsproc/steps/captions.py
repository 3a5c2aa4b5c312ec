"""What the steps that read captions share: which values they accept, and a cache for repeated captions."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

from cachetools import LRUCache

from wdsproc.errors import SampleError
from wdsproc.format.samples.options import Needs
from wdsproc.steps.base import describe_value
from wdsproc.steps.batching import Row
from wdsproc.steps.encoder import Encoder, Outcome, Prepared

CAPTIONS = Needs(kinds=("text",))


class CaptionEncoder(Encoder):
    """An encoder whose rows are captions.

    The cache holds rows and not results, so even a caption that is still being encoded is not encoded again. The
    context that `finish` gets is True if the sample has a single caption, and False if it has a list.
    """

    def __init__(self, source: str, cache_bytes: int) -> None:
        super().__init__()
        self._source = source
        self._cache: LRUCache[str, Row] = LRUCache(cache_bytes, lambda row: row.nbytes)
        self._lock = threading.Lock()  # For the cache and the tokenizer.

    def new_rows(self, captions: list[str]) -> Iterable[Row]:
        """Make a row for each of these captions. Only one thread at a time calls this."""
        raise NotImplementedError

    def prepare(self, samples: Sequence[Sequence[Any]]) -> list[Prepared | Outcome]:
        found = [self._captions(value) for (value,) in samples]
        rows = self.rows_of(caption for captions in found if isinstance(captions, list) for caption in captions)
        prepared: list[Prepared | Outcome] = []
        for (value,), captions in zip(samples, found, strict=True):
            if isinstance(captions, SampleError):
                prepared.append(captions)
            else:
                prepared.append(Prepared([rows[caption] for caption in captions], context=isinstance(value, str)))
        return prepared

    def rows_of(self, captions: Iterable[str]) -> dict[str, Row]:
        """Return the row of each distinct caption, from the cache where possible."""
        distinct = dict.fromkeys(captions)
        with self._lock:
            rows = {caption: self._cache[caption] for caption in distinct if caption in self._cache}
            new = [caption for caption in distinct if caption not in rows]
            for caption, row in zip(new, self.new_rows(new) if new else (), strict=True):
                rows[caption] = row
                if row.nbytes <= self._cache.maxsize:
                    self._cache[caption] = row
        return rows

    def _captions(self, value: Any) -> list[str] | SampleError:
        captions = [value] if isinstance(value, str) else value
        if not isinstance(captions, list) or not all(isinstance(caption, str) for caption in captions):
            return SampleError(f"{self._source} is {describe_value(value)}, not text or a list of texts")
        try:
            "".join(captions).encode()
        except UnicodeEncodeError:
            return SampleError(f"{self._source} holds half of a surrogate pair, which is not text")
        return [clean_caption(caption) for caption in captions]


def clean_caption(caption: str) -> str:
    """Remove what editors add to a text file: a byte-order mark, carriage returns and final newlines."""
    return caption.removeprefix("\ufeff").replace("\r\n", "\n").rstrip("\r\n")
