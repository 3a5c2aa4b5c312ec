"""`MotionDataset`: what MotionStreamer's trainer consumes."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import xxhash

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.dataset.info import step_of_field
from wdsproc.format.dataset.shard import error_context
from wdsproc.format.samples.selectors import KEY
from wdsproc.format.storage.addresses import Addresses
from wdsproc.loader.access.catalog import Catalog
from wdsproc.loader.batches.fields import Values
from wdsproc.loader.dataset import ShardDataset
from wdsproc.loader.loadable import BatchRequest
from wdsproc.loader.selection import Selectable, take_by_shard
from wdsproc.models.motion import FRAMES_PER_LATENT, latent_rows
from wdsproc.terminal import warn

if TYPE_CHECKING:
    import pyarrow as pa

_SAMPLES_PER_READ = 64


class Entry(NamedTuple):
    """A clip or a sub-clip."""

    shard: int
    position: int
    rows: range
    history: int  # The number of rows that are history.
    captions: tuple[int, ...]  # Places in captions.json.


class MotionDataset(Selectable):
    """An item for each captioned clip and each sub-clip. Those over `max_rows` are left out and counted.

    An item has `latents`, padded with zeros to `max_rows`; `length` and `history_length`, in rows; and
    `text`, the embedding of one `caption` chosen at random, which is "" with probability `caption_dropout`.
    """

    def __init__(
        self,
        shards: Addresses,
        latents: str = "tae.npy",
        text: str = "t5.npy",
        caption_dropout: float = 0.1,
        max_rows: int | None = 78,
        captions: str = "captions.json",
        join: Sequence[Addresses] | str | os.PathLike[str] | None = None,
    ) -> None:
        if not 0 <= caption_dropout <= 1:
            raise UsageError(f"caption_dropout is a probability, and {caption_dropout} is not")
        self.samples = ShardDataset(shards, {"latents": latents, "text": text, "captions": captions}, join)
        self.info = self.samples.info
        self.caption_dropout, self.max_rows = caption_dropout, max_rows
        self._empty_text = self._empty_embedding(text) if caption_dropout else None
        self.left_out = Counter[str]()
        self.entries = list(self._find_entries())
        if self.left_out:
            reasons = ", ".join(f"{why}: {n:,}" for why, n in self.left_out.items())
            warn(f"MotionDataset leaves out {reasons}")
        self._counts = np.bincount([entry.shard for entry in self.entries], minlength=len(self.samples.counts))
        self._starts = self._counts.cumsum() - self._counts

    @property
    def counts(self) -> np.ndarray:
        return self._counts

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(f"{self.samples.fingerprint} {self.max_rows} {len(self)}".encode())

    @property
    def catalog(self) -> Catalog:
        return self.samples.catalog

    def varying_fields(self) -> set[str]:
        return set()

    def sample_positions(self, shard: int) -> np.ndarray:
        return np.array([entry.position for entry in self._entries_in(shard)], np.int64)

    def measure(self, name: str, is_length: bool) -> Iterator["pa.Array"]:
        """`latents` and `length` are a clip's or sub-clip's own rows. Anything else is the whole sample's."""
        import pyarrow as pa

        if name not in ("latents", "length"):
            yield from take_by_shard(self.samples.measure(name, is_length), self.samples.counts, self.sample_positions)
            return
        for shard in np.flatnonzero(self.counts).tolist():
            lengths = pa.array([len(entry.rows) for entry in self._entries_in(shard)])
            yield lengths if is_length else lengths.cast(pa.string())

    def _entries_in(self, shard: int) -> list[Entry]:
        return self.entries[self._starts[shard] : self._starts[shard] + self._counts[shard]]

    def __getitem__(self, number: int) -> Values:
        # From torch's generator, which any DataLoader seeds for its workers.
        return self._items([number], [np.random.default_rng(int(torch.randint(1 << 62, ())))])[0]

    def fetch(self, request: BatchRequest) -> list[Values]:
        self.samples.catalog.follow(request.upcoming)
        numbers = (self._starts[request.addresses[:, 0]] + request.addresses[:, 1]).tolist()
        seeds = (np.random.SeedSequence(request.seed, spawn_key=(request.epoch, number)) for number in numbers)
        return self._items(numbers, list(map(np.random.default_rng, seeds)))

    def _items(self, numbers: Sequence[int], randoms: Sequence[np.random.Generator]) -> list[Values]:
        entries = [self.entries[number] for number in numbers]
        samples = self.samples.read([(entry.shard, entry.position) for entry in entries])
        return list(map(self._item, entries, samples, randoms))

    def _item(self, entry: Entry, sample: Values, random: np.random.Generator) -> Values:
        rows = sample["latents"][entry.rows.start : entry.rows.stop].float()
        chosen = entry.captions[random.integers(len(entry.captions))]
        caption, text = sample["captions"][chosen]["caption"], sample["text"][chosen].float()
        if self._empty_text is not None and random.random() < self.caption_dropout:
            caption, text = "", self._empty_text.clone()
        n_padding = self.max_rows - len(rows) if self.max_rows else 0
        return {
            KEY: sample[KEY],
            "latents": torch.nn.functional.pad(rows, (0, 0, 0, n_padding)),
            "length": len(rows),
            "history_length": entry.history,
            "text": text,
            "caption": caption,
        }

    def _empty_embedding(self, field: str) -> torch.Tensor:
        constants = (step_of_field(self.samples.info, field) or {}).get("constants", {})
        if "empty_embedding" not in constants:
            raise UsageError(
                f"caption dropout needs the empty caption's embedding, and no `text` step wrote {field}. "
                f"Steps wrote: {', '.join(self.samples.info['fields']) or 'nothing'}. "
                "Name such a field as `text`, or set caption_dropout=0"
            )
        return torch.tensor(constants["empty_embedding"], dtype=torch.float32)

    def _find_entries(self) -> Iterator[Entry]:
        for shard, count in enumerate(self.samples.counts.tolist()):
            for first in range(0, count, _SAMPLES_PER_READ):
                addresses = [(shard, position) for position in range(first, min(count, first + _SAMPLES_PER_READ))]
                for (_, position), sample in zip(addresses, self.samples.read(addresses), strict=True):
                    with error_context(f"{self.samples.catalog.shards[shard].base.location}: key {sample[KEY]}"):
                        yield from self._entries_of(shard, position, sample)

    def _entries_of(self, shard: int, position: int, sample: Values) -> Iterator[Entry]:
        captions, text = sample["captions"], sample["text"]
        if text.ndim != 2 or len(text) != len(captions):
            raise SampleError(
                f"it has {len(captions)} captions, and text embeddings of shape {tuple(text.shape)}. "
                "They must be pooled, and made from captions.json:[].caption"
            )
        if not captions:
            self.left_out["clips without a caption"] += 1
        for (start, end, history_frames), places in self._spans(captions).items():
            rows = latent_rows(start, end, len(sample["latents"]))
            if not rows:
                self.left_out["spans without rows"] += 1
            elif self.max_rows is not None and len(rows) > self.max_rows:
                self.left_out["clips over max_rows"] += 1
            else:
                yield Entry(shard, position, rows, history_frames // FRAMES_PER_LATENT, tuple(places))

    def _spans(self, captions: list[dict[str, Any]]) -> dict[tuple[float, float, int], list[int]]:
        """Group the captions' places by their start, end and history."""
        spans: dict[tuple[float, float, int], list[int]] = {}
        for place, caption in enumerate(captions):
            start, end = caption.get("start", 0), caption.get("end", 0)
            places = spans.setdefault((start, end, caption.get("history_frames", 0)), [])
            if places and (start or end):  # As in MotionStreamer, a sub-clip has only the last caption of its span.
                self.left_out["earlier captions of a repeated span"] += 1
                places.clear()
            places.append(place)
        return spans
