"""`ShardDataset`: any sample of a dataset, reading only the fields that are asked for."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from wdsproc.errors import UsageError, name_some
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.dataset.info import Info, declared
from wdsproc.format.samples.fetching import fetch_together
from wdsproc.format.storage.addresses import Addresses
from wdsproc.loader.access.cache import limited_cache
from wdsproc.loader.access.catalog import Catalog
from wdsproc.loader.access.join import join_shards
from wdsproc.loader.batches.fields import FieldChoice, Fields, SeedAndEpoch, Stored, Values
from wdsproc.loader.batches.seeding import Transform
from wdsproc.loader.loadable import BatchRequest
from wdsproc.loader.selection import Selectable
from wdsproc.terminal import warn

if TYPE_CHECKING:
    import pyarrow as pa

    from wdsproc.loader.stream import Pipeline, StoredSamples

_SAMPLES_COMPARED = 256


class ShardDataset(Selectable):
    """A sample is a dict of the names in `fields`, plus `__key__`. Images are uint8, channels first.

    `fields` maps names to selectors; by default every field comes under its own name. `join` names
    add-on datasets. `transform` maps one sample to another. With `cache_size`, such as "200GB", remote shards
    are downloaded ahead of need into a cache of that size, which the processes of a machine share.
    """

    def __init__(
        self,
        shards: Addresses,
        fields: FieldChoice = None,
        join: Sequence[Addresses] | str | os.PathLike[str] | None = None,
        transform: Callable[..., Any] | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        base = open_dataset(shards)
        add_ons = [open_dataset(one) for one in ([join] if isinstance(join, str | os.PathLike) else join or [])]
        locations = (location for part in (base, *add_ons) for location in part.shards)
        self._cache = None if cache_size is None else limited_cache(cache_size, locations)
        self._shards = join_shards(base, add_ons, self._cache)
        self._fields = Fields(fields)
        self._transform = None if transform is None else Transform(transform)
        self.info: Info = {key: value for key, value in base.info.items() if key != "shardlist"}
        for key in ("fields", "steps"):
            self.info[key] = {name: it for part in (base, *add_ons) for name, it in declared(part.info, key).items()}

    @cached_property
    def catalog(self) -> Catalog:
        """The shards' counts and readers. It is made on first use, since `stream()` has no need of it."""
        return Catalog(self._shards, self._cache)

    @property
    def known_names(self) -> frozenset[str] | None:
        return None if self._transform else self._fields.chosen_names

    @property
    def n_left_out(self) -> int:
        """The number of samples that are left out because an add-on lacks them."""
        return self.catalog.n_left_out

    @property
    def counts(self) -> np.ndarray:
        return self.catalog.counts

    @property
    def fingerprint(self) -> str:
        return self.catalog.fingerprint

    def __getitem__(self, wanted: int | str | tuple[str, str]) -> Any:
        """Return a sample by number, by key, or by shard stem and key."""
        (sample,) = self.read([self.catalog.locate(wanted)])
        return self._transform(sample) if self._transform else sample

    def fetch(self, request: BatchRequest) -> list[Any]:
        self.catalog.follow(request.upcoming)
        samples = self.read(request.addresses.tolist(), (request.seed, request.epoch))
        if not self._transform:
            return samples
        numbers = self.catalog.starts[request.addresses[:, 0]] + request.addresses[:, 1]
        return self._transform.seeded(samples, numbers.tolist(), request.seed, request.epoch)

    def stream(
        self, shuffle: int = 1000, rank: int | None = None, world_size: int | None = None, seed: int | None = None
    ) -> "Pipeline":
        """A webdataset pipeline, split by rank and worker. `shuffle` is a buffer size; 0 keeps the stored order.

        With a `seed`, each pass has an order of its own that is the same in every run.
        """
        from wdsproc.loader.stream import Pipeline, StoredSamples

        if lacking := [shard.base.location.stem for shard in self._shards if shard.lacks_add_on]:
            warn(f"join leaves out {len(lacking):,} shards that an add-on lacks, such as {lacking[0]}")
        if shuffle is True:  # As a size, this would be a buffer of one, which shuffles nothing.
            shuffle = 1000
        stored = StoredSamples(self._shards, self._fields.needed, shuffle > 0, rank, world_size, shuffle, seed)
        pipeline: Pipeline = Pipeline(stored).map(partial(self._decode_stored, stored))
        return pipeline

    def varying_fields(self) -> set[str]:
        """Names of the arrays whose length is declared to vary, or is seen to in the first samples."""
        shards = np.flatnonzero(self.catalog.counts)[:1].tolist()
        readers = map(self.catalog.reader, shards)
        samples = [reader.sample(at) for reader in readers for at in range(min(len(reader), _SAMPLES_COMPARED))]
        return self._fields.varying(samples, self.info["fields"])

    def time_last_fields(self) -> set[str]:
        return self._fields.time_last_names

    def sample_positions(self, shard: int) -> np.ndarray:
        return np.arange(self.counts[shard])

    def measure(self, name: str, is_length: bool) -> Iterator["pa.Array"]:
        from wdsproc.format.columns.column import ShapeColumn

        table = self.table()
        layouts = self.catalog.reader(table.shards[0]).layouts if table.shards else []
        selectors = {name: it for layout in layouts for name, it in self._fields.selectors(layout).items()}
        if name in selectors:
            return table.read(ShapeColumn(selectors[name], is_length))
        try:
            return iter(list(table.evaluate(name, "BIGINT" if is_length else "TEXT")))
        except UsageError as error:
            raise UsageError(f"it is none of the fields ({name_some(selectors)}), and as SQL, {error}") from None

    def read(self, addresses: Sequence[Sequence[int]], draw: SeedAndEpoch | None = None) -> list[Values]:
        """The samples at these pairs of shard and position, without the transform."""
        readers = self.catalog.readers({shard for shard, _ in addresses})
        try:
            samples = [readers[shard].sample(at) for shard, at in addresses]
            if any(reader.reads_by_range for reader in readers.values()):
                samples = fetch_together(list(map(self._fields.needed, samples)))
            stored = list(zip(samples, (self._shards[shard].base.location for shard, _ in addresses), strict=True))
            return self._fields.decode(stored, as_batch=len(stored) > 1 and not self._transform, draw=draw)
        finally:  # After the reading, so that a change is caught whenever it came, and explains any other error.
            self.catalog.check_unchanged(readers.values())

    def _decode_stored(self, stream: "StoredSamples", stored: Stored) -> Any:
        draw = None if stream.seed is None else (stream.seed, stream.epoch)
        (sample,) = self._fields.decode([stored], draw=draw)
        if not self._transform:
            return sample
        if stream.seed is None:
            return self._transform(sample)
        # A stream's samples have no numbers, so a hash of the shard's stem and the key seeds the transform.
        undecoded, location = stored
        number = xxhash.xxh3_64_intdigest(ascii((location.stem, undecoded.key)).encode())
        return self._transform.seeded([sample], [number], stream.seed, stream.epoch)[0]
