"""Download the shards that a rank is about to read, in the background of each process that loads for it."""

import os
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from cachetools import LRUCache

from wdsproc import terminal
from wdsproc.format.dataset.shard import error_context
from wdsproc.format.storage.disk_cache import CachedFile, DiskCache
from wdsproc.format.storage.remote_sources import PIECE_BYTES
from wdsproc.loader.access.join import JoinedShard
from wdsproc.loader.access.shards import Shard
from wdsproc.loader.epochs.upcoming import HORIZON, Upcoming

# A large shard comes in several pieces at once. Small ones must be many, to make up for the time of each request.
_LARGE_AT_ONCE, _SMALL_AT_ONCE = 4, 16
_SECONDS_BETWEEN_ATTEMPTS = 1.0
_SLOW_BATCHES_BEFORE_WARNING = 8  # A few are normal while the workers pass from one group of shards to the next.

_Tar = tuple[Shard, CachedFile]


class _Downloads:
    """The files that the cache lacked at one moment. The download threads take them from the queues."""

    def __init__(self, in_use: list[_Tar], following: list[_Tar]) -> None:
        self.in_use, self.in_use_queue, self.following_queue = in_use, deque(in_use), deque(following)


class Prefetcher:
    """Downloads ahead for one process. The processes of a node share the downloads through the cache's locks."""

    def __init__(self, shards: Sequence[JoinedShard], cache: DiskCache | None) -> None:
        self.pid = os.getpid()
        self._shards, self._cache = shards, cache
        self._plan = cache.new_plan() if cache else None
        self._upcoming: Upcoming | None = None
        self._known_tars: LRUCache[int, list[_Tar]] = LRUCache(4 * HORIZON)
        self._downloads = _Downloads([], [])
        self._threads: list[threading.Thread] = []
        self._failed: set[str] = set()
        self._next_attempt = 0.0
        self._n_slow_batches, self._has_warned = 0, False

    def follow(self, upcoming: Upcoming) -> None:
        """Update the cache plan, and start downloading the upcoming shards. Call this before each batch."""
        is_new, self._upcoming = upcoming != self._upcoming, upcoming
        if self._plan:
            if is_new:
                distances = upcoming.distances().items()
                self._plan.write(tar.needed_at(it) for shard, it in distances for _, tar in self._tars(shard))
            self._plan.renew()
        if is_new and self._cache:
            self._cache.next_attempts.clear()
        # Room may have come free since the last attempt, or the process that was downloading may have died.
        if is_new or (time.monotonic() > self._next_attempt and not any(it.is_alive() for it in self._threads)):
            self._next_attempt = time.monotonic() + _SECONDS_BETWEEN_ATTEMPTS
            self._start_downloads(upcoming)

    def wait_for(self, shards: Collection[int]) -> set[int]:
        """Wait until these shards are cached. Return those with a part that must be read by range instead."""
        missing = [(shard, part, tar) for shard in shards for part, tar in self._tars(shard) if not tar.exists()]
        if not missing:
            self._n_slow_batches = 0
            return set()
        if self._plan:
            self._plan.renew(until_further_notice=True)
        try:
            left_out = {shard for shard, part, tar in missing if not self._fetch_now(shard, part, tar)}
        finally:
            if self._plan:
                self._plan.renew()
        self._n_slow_batches = self._n_slow_batches + 1 if left_out else 0
        if self._n_slow_batches >= _SLOW_BATCHES_BEFORE_WARNING:
            self._warn_of_ranged_reads()
        return left_out

    def _fetch_now(self, shard: int, part: Shard, tar: CachedFile) -> bool:
        if part.can_be_read_by_range and self._upcoming and shard not in self._upcoming.in_use:
            return False  # One sample that pads the epoch is not worth a download.
        with error_context(part.location):
            return tar.fetch(is_required=not part.can_be_read_by_range)

    def _tars(self, shard: int) -> list[_Tar]:
        if (tars := self._known_tars.get(shard)) is None:
            tars = [(part, tar) for part in self._shards[shard].parts if (tar := part.cached_tar())]
            self._known_tars[shard] = tars
        return tars

    def _missing(self, shards: Sequence[int]) -> list[_Tar]:
        return [(part, tar) for shard in shards for part, tar in self._tars(shard) if not tar.exists()]

    def _start_downloads(self, upcoming: Upcoming) -> None:
        in_use, following = self._missing(upcoming.in_use), self._missing(upcoming.next)
        self._downloads = _Downloads(in_use, following)
        sizes = [tar.size or 0 for _, tar in in_use + following]
        at_once = _LARGE_AT_ONCE if max(sizes, default=0) > PIECE_BYTES else _SMALL_AT_ONCE
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        while len(self._threads) < min(at_once, max(len(in_use), len(following))):
            # A daemon, since a training that has ended should not wait for a download.
            self._threads.append(thread := threading.Thread(target=self._download, daemon=True))
            thread.start()

    def _download(self) -> None:
        """Run in a thread: fetch the shards in use, and only then the next ones, which would slow those down.

        The first round skips files that others are fetching, and the second waits for them. If `follow` has replaced
        the downloads meanwhile, the thread goes on with the new ones.
        """
        done = None
        while (downloads := self._downloads) is not done:
            self._fetch_ahead(downloads, _taken_from(downloads.in_use_queue), wait=False)
            self._fetch_ahead(downloads, downloads.in_use, wait=True)
            self._fetch_ahead(downloads, _taken_from(downloads.following_queue), wait=False)
            done = downloads

    def _fetch_ahead(self, downloads: _Downloads, tars: Iterable[_Tar], wait: bool) -> None:
        for part, tar in tars:
            if downloads is not self._downloads:
                return
            try:
                if tar.name not in self._failed and tar.fetch(wait=wait) and (index := part.cached_index()):
                    index.fetch(wait=False)
            except Exception:  # The batch that needs this shard tries again, and raises.
                self._failed.add(tar.name)

    def _warn_of_ranged_reads(self) -> None:
        if self._has_warned or not (self._cache and self._upcoming):
            return
        self._has_warned = True
        in_use = sum(tar.size or 0 for shard in self._upcoming.in_use for _, tar in self._tars(shard))
        limit = terminal.size(self._cache.size_limit or 0)
        terminal.warn(
            f"warning: some shards are read by range, which is slow, because the cache ({limit} in "
            f"{self._cache.folder}) has no room for them. This rank reads {terminal.size(in_use)} at a time, and the "
            "cache should hold twice that for each rank of the node. "
            "Raise cache_size, lower mix, or free some disk space"
        )


def _taken_from(queue: deque[_Tar]) -> Iterator[_Tar]:
    """Pop items until the queue is empty. Several threads may do so at once."""
    with suppress(IndexError):
        while True:
            yield queue.popleft()
