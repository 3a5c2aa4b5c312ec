"""Open shards one after another for reading from front to back, each while the one before it is being read."""

import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing

from wdsproc.errors import ShardError
from wdsproc.format.dataset.shard import OpenShard, error_context
from wdsproc.format.storage.addresses import is_remote
from wdsproc.format.storage.byte_sources import Source
from wdsproc.format.storage.disk_cache import CachedFile
from wdsproc.format.tar.index import ShardIndex
from wdsproc.loader.access.cache import open_copy, stored_copy
from wdsproc.loader.access.join import JoinedShard, ShardReader
from wdsproc.loader.access.shards import NOT_AS_LISTED, Shard
from wdsproc.loader.epochs.upcoming import HORIZON


class WholeShard:
    """A shard and its add-ons, downloaded and scanned. If nobody closes it, its files close once it is freed."""

    def __init__(self, shard: JoinedShard, cancel: threading.Event) -> None:
        self._cancel = cancel
        with ExitStack() as files:
            base = shard.base
            if not base.location.is_pipe:
                base.check_unchanged()
            with error_context(base.location):
                self._opened = files.enter_context(self._open(base))
                index = self._opened.scan()
                self._opened.check_unchanged()  # A download must be of one version, also for a reader who stops early.
                if shard.add_ons:
                    shard.check_origin(base.digest or self._opened.digest())
            self.n_samples_before_join = len(index)
            add_ons = [self._open_add_on(add_on, files) for add_on in shard.add_ons]
            self.reader = ShardReader(shard.parts, [(self._opened.source, index), *add_ons])
            self.close = files.pop_all().close

    def check_unchanged(self) -> None:
        self._opened.check_unchanged()

    def _open(self, part: Shard) -> OpenShard:
        return OpenShard(part.location, copy=open_copy(part.location, part.cache), cancel=self._cancel)

    def _open_add_on(self, add_on: Shard, files: ExitStack) -> tuple[Source, ShardIndex]:
        if not is_remote(add_on.location.address):
            return add_on.open()
        with error_context(add_on.location):  # One download is much faster than a request for each sample.
            opened = files.enter_context(self._open(add_on))
            index = opened.scan()
            opened.check_unchanged()
            if opened.digest() != add_on.digest:
                raise ShardError(NOT_AS_LISTED)
        return opened.source, index


def open_in_turn(shards: Sequence[JoinedShard]) -> Generator[WholeShard]:
    """Yield each shard, closing it when the next is asked for. A shard's error is raised only when its turn comes."""
    if not shards:
        return
    cache, cancel = shards[0].base.cache, threading.Event()
    plan = cache.new_plan() if cache else None
    copies = [_copies(shard) for shard in shards] if plan else []
    following = None
    try:
        for turn, shard in enumerate(shards):
            if plan:
                upcoming = enumerate(copies[turn : turn + HORIZON])
                plan.write(copy.needed_at(distance) for distance, of_shard in upcoming for copy in of_shard)
                plan.renew(until_further_notice=True)
            current = following.result() if following else WholeShard(shard, cancel)
            following = _open_in_background(shards[turn + 1], cancel) if turn + 1 < len(shards) else None
            with closing(current):
                yield current
    finally:
        cancel.set()
        if plan:
            plan.close()


def _copies(shard: JoinedShard) -> list[CachedFile]:
    return [copy for part in shard.parts if (copy := stored_copy(part.location, part.cache))]


def _open_in_background(shard: JoinedShard, cancel: threading.Event) -> Future[WholeShard]:
    future: Future[WholeShard] = Future()

    def run() -> None:
        try:
            future.set_result(WholeShard(shard, cancel))
        except BaseException as error:
            future.set_exception(error)

    # An executor's thread would make the process wait for the whole download before it exits.
    threading.Thread(target=run, daemon=True).start()
    return future
