"""Read datasets once, and remember each sample's shard and key in little memory."""

from array import array
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.reading import open_shards
from wdsproc.format.dataset.shard import error_context
from wdsproc.format.samples.sample import Sample
from wdsproc.terminal import PassedOver


@dataclass(frozen=True)
class ReadShard:
    """A shard that has been read, with its checksum."""

    location: ShardLocation
    digest: str
    numbers: range  # The numbers of its samples in the catalog.


class SampleCatalog:
    """The shard and the key of every sample that was read.

    A sample's *number* is its position in the order of reading. A sample that can be compared also has a *row* among
    the hashes or embeddings, and `number_of_row` leads from that back to its number.
    """

    def __init__(self, scratch: Path | None) -> None:
        self.shards: list[ReadShard] = []
        self.number_of_row = array("q")
        self._scratch = scratch
        self._keys, self._key_bounds = bytearray(), array("q", [0])

    def __len__(self) -> int:
        return len(self._key_bounds) - 1

    def read(self, dataset: Dataset, title: str, add_row: Callable[[Sample], None]) -> PassedOver:
        """Add a dataset's samples, calling `add_row` for each. Return those for which that raised a `SampleError`."""
        unusable, n_rows = PassedOver(), len(self.number_of_row)
        for shard, index in open_shards(dataset, title, self._scratch):
            location, start = shard.location, len(self)
            with error_context(location):
                for number, sample in enumerate(shard.samples(index), start):
                    self._keys += sample.key.encode(errors="surrogateescape")
                    self._key_bounds.append(len(self._keys))
                    try:
                        add_row(sample)
                        self.number_of_row.append(number)
                    except SampleError as error:
                        unusable.add(f"{location.stem}, key {sample.key}: {error}")
                    except UsageError as error:
                        raise UsageError(f"{location}: key {sample.key}: {error}") from None
                listing = dataset.listing(location)
                digest = listing["xxh3_128"] if listing and listing["filesize"] == location.size else shard.digest()
            self.shards.append(ReadShard(location, digest, range(start, len(self))))
        if len(self.number_of_row) == n_rows:
            reason = f"The first: {unusable.first}" if unusable.count else "It has no samples"
            raise UsageError(f"nothing in {title} can be compared. {reason}. `wdsproc inspect` lists its fields")
        return unusable

    def key(self, number: int) -> str:
        return self._keys[self._key_bounds[number] : self._key_bounds[number + 1]].decode(errors="surrogateescape")

    def location(self, number: int) -> ShardLocation:
        return self.shards[bisect_right(self.shards, number, key=lambda shard: shard.numbers.stop)].location
