"""Read results out of the shards that earlier runs wrote. Only bytes that pass their checksum are ever given."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from wdsproc.errors import ShardError
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.output_folder import replaced_name, shard_name
from wdsproc.format.dataset.result_table import Details, TableHeader, combined_checksum
from wdsproc.format.dataset.shard import OpenShard, source_of
from wdsproc.format.samples.fetching import fetch_together
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.addresses import is_remote
from wdsproc.format.storage.byte_sources import MemorySource, Source, open_one_of_many
from wdsproc.format.storage.filesystem import Folder
from wdsproc.format.storage.remote_sources import RemoteSource
from wdsproc.format.tar.header import padded, read_entry

_NO_FILE = MemorySource(b"")


class OldShard:
    """The shard that a table describes. At any moment another worker may move it aside, to put a new one there."""

    def __init__(self, folder: Folder, header: TableHeader, is_read_whole: bool) -> None:
        self.header, self._folder, self._is_read_whole = header, folder, is_read_whole
        self._location: ShardLocation | None = None
        self._source: Source | None = None
        self._lock = threading.Lock()

    @property
    def source(self) -> Source:
        return self._source or self.look_again()

    def look_again(self) -> Source:
        """This gives the same source as before, unless the file has been moved or replaced."""
        with self._lock:
            while (location := self._find()) != self._location or self._source is None:
                try:
                    self._source, self._location = self._open(location) if location else _NO_FILE, location
                    break
                except (OSError, ShardError):
                    if self._find() == location:
                        raise
            return self._source

    def _find(self) -> ShardLocation | None:
        for name in (replaced_name(self.header.output_digest), shard_name(self.header.stem)):
            if stamp := self._folder.stat(name):
                return ShardLocation.of(self._folder.address, name, stamp)
        return None

    def _open(self, location: ShardLocation) -> Source:
        if not is_remote(location.address):
            return open_one_of_many(location.address)
        if not self._is_read_whole:
            return source_of(location)
        shard = OpenShard(location, self._folder.scratch)
        shard.digest()  # This finishes the download, after which several threads can read it.
        return shard.source


class Entry(NamedTuple):
    """What a table says about one sample and step."""

    shard: OldShard
    checksum: bytes
    offset: int
    size: int
    details: Details


class Fetched(NamedTuple):
    source: Source
    offsets: list[int]
    sizes: list[int]
    checksums: list[bytes]

    def as_result(self, key: str, step: str, suffixes: Sequence[str]) -> Sample:
        fields = tuple([step + suffix for suffix in suffixes])
        return Sample(key, fields, (self.source,) * len(fields), self.offsets, self.sizes, [0] * len(fields))


def fetch(entries: Sequence[Entry]) -> list[Fetched | None]:
    """Each entry's members, in memory. None stands for a result that is lost or damaged."""
    while True:
        sources = [entry.shard.source if entry.size else _NO_FILE for entry in entries]
        failure: Exception | None = None
        try:
            results = list(map(_checked, entries, _read(entries, sources)))
        except (OSError, ShardError) as error:
            results, failure = [None] * len(entries), error
        suspects = {it.shard: source for it, source, ok in zip(entries, sources, results, strict=True) if not ok}
        moved = [shard for shard, source in suspects.items() if shard.look_again() is not source]
        if not moved and failure:  # An outage must not turn into days of computing.
            raise failure
        if not moved:
            return results


def _read(entries: Sequence[Entry], sources: Sequence[Source]) -> list[bytes]:
    pairs = zip(entries, sources, strict=True)
    if not any(isinstance(source, RemoteSource) for source in sources):
        return [source.read(entry.offset, entry.size) for entry, source in pairs]
    ranges = fetch_together([Sample("", ("",), (source,), [it.offset], [it.size], [0]) for it, source in pairs])
    return [it.sources[0].read(it.offsets[0], it.sizes[0]) for it in ranges]


def _checked(entry: Entry, data: bytes) -> Fetched | None:
    source, position = MemorySource(data), 0
    members = Fetched(source, [], [], [])
    for _ in entry.details.suffixes:
        try:
            member = read_entry(source, position)
        except ShardError:
            return None
        if member is None:
            return None
        members.offsets.append(member.offset)
        members.sizes.append(member.size)
        members.checksums.append(xxhash.xxh3_64_digest(memoryview(data)[member.offset : member.offset + member.size]))
        position = member.offset + padded(member.size)
    is_sound = not members.checksums or combined_checksum(members.checksums) == entry.checksum
    return members if is_sound else None
