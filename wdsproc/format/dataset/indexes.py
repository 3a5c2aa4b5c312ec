"""Open a shard with its index: the one that was stored beside the shard, or else one made by scanning it."""

from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.shard import OpenShard, source_of
from wdsproc.format.storage.byte_sources import Source
from wdsproc.format.tar.index import ShardIndex


class ShardOpener:
    """Decides between a shard's stored index and a scan. The loader's subclass adds its caches to each step.

    `digest` is the checksum that was recorded when wdsproc wrote the shard, or None for any other shard. If the shard
    is open already, pass it as `opened`, so that it is not downloaded twice.
    """

    def __init__(self, location: ShardLocation, digest: str | None, opened: OpenShard | None = None) -> None:
        self._location, self._digest, self._opened = location, digest, opened

    def open(self) -> tuple[Source, ShardIndex]:
        """Return the tar's bytes and its index. With a stored index, only two of the tar's headers are read."""
        if self._digest and (index := self._stored_index(self._digest)):
            source = self._source()
            if index.describes(source):
                return source, index
        return self._scan()

    def _stored_index(self, digest: str) -> ShardIndex | None:
        return OutputFolder(self._location.folder).read_index(self._location.stem, digest)

    def _source(self) -> Source:
        return self._opened.source if self._opened else source_of(self._location)

    def _scan(self) -> tuple[Source, ShardIndex]:
        shard = self._opened or OpenShard(self._location)
        return shard.source, shard.scan()


def index_of(shard: OpenShard, digest: str | None) -> ShardIndex:
    """Return the index of a shard that is open already. `digest` is as for `ShardOpener`."""
    _, index = ShardOpener(shard.location, digest, shard).open()
    return index
