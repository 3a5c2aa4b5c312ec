"""Files on a local disk that can be made again: copies of remote shards, and compressed shards unpacked.

Any number of processes share a folder. One of them makes a file, under a temporary name, while the others wait for it.
A file's name holds the version of its source, so it is never stale. Readers do not keep files open, so a file may be
evicted at any moment, and its space is free at once.
"""

import math
import os
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from wdsproc import terminal
from wdsproc.errors import ShardError, UsageError, is_disk_full
from wdsproc.format.storage.byte_sources import CHANGED_WHILE_READ, FileSource
from wdsproc.format.storage.cache_plans import Need, Plan, lock_folder, read_plans
from wdsproc.format.storage.locks import LockedFile, remove_if_abandoned

_AN_HOUR = 3600.0
_SPARE_BYTES = 10**9  # This much of the disk is left to others, or a twentieth if that is less.
_SECONDS_WITHOUT_ROOM, _SECONDS_WITH_FULL_DISK = 1.0, 60.0  # Before the next attempt at the same file.

_Files = dict[str, os.stat_result]  # By name.


class DiskCache:
    """A cache folder. Without a size limit, nothing is ever evicted."""

    def __init__(self, folder: Path, size_limit: int | None = None) -> None:
        self.folder, self.size_limit = folder.absolute(), size_limit
        self.next_attempts: dict[str, float] = {}  # By name, for the files that found no room.
        self._has_warned = False

    def new_plan(self) -> Plan | None:
        """A cache without a limit evicts nothing, and needs no plans."""
        return None if self.size_limit is None else Plan(self.folder, self.size_limit)

    def lock(self, name: str, wait: bool = True) -> LockedFile:
        """Take the lock for making this file. On a file system without locks, the work is merely repeated."""
        return LockedFile(self.folder / "incoming" / f"{name}.lock", wait)

    def reserve(self, name: str, size: int, is_required: bool) -> LockedFile | None:
        """Make room, and return a temporary file of this size. Return None if an optional file does not fit."""
        with lock_folder(self.folder) as lock:
            if self.size_limit is not None and not lock.has_lock:
                raise UsageError(
                    f"cache_size needs file locks, and {self.folder} has none. Set WDSPROC_CACHE elsewhere"
                )
            incoming = self._remove_abandoned_files()
            if self.size_limit is not None and not self._make_room(name, size, is_required, self.size_limit, incoming):
                if not is_required:
                    return None
                self._warn_of_excess(self.size_limit)
            temporary = LockedFile(self.folder / "incoming" / f"{stem_of(name)}.{secrets.token_hex(8)}.part")
            temporary.file.truncate(size)
            return temporary

    def _remove_abandoned_files(self) -> _Files:
        """Remove what killed processes were writing, and return the files that are under way."""
        under_way = {}
        for path in (self.folder / "incoming").glob("*.part"):
            with suppress(FileNotFoundError):
                status = path.stat()
                # A cache without a limit may lie on a file system whose locks do not reach other machines.
                is_suspect = self.size_limit is not None or time.time() - status.st_mtime > _AN_HOUR
                if not (is_suspect and remove_if_abandoned(path)):
                    under_way[path.stem] = status
        return under_way

    def _make_room(self, name: str, size: int, is_required: bool, limit: int, incoming: _Files) -> bool:
        """Evict files that are needed later than this one, the latest first. Return whether it fits now."""
        with os.scandir(self.folder) as entries:
            files = {entry.name: entry.stat() for entry in entries if entry.is_file()}
        largest_limit, needs = read_plans(self.folder)

        def distance_of(file: str) -> float:
            need = needs.get(stem_of(file))
            return need.distance if need else math.inf

        distance = 0 if is_required else distance_of(name)
        taken = Counter[str]()
        for file, status in (files | incoming).items():
            taken[stem_of(file)] += status.st_size
        # The files that are needed sooner keep their room, also if their downloads have yet to begin.
        promised = sum(max(0, need.size - taken[stem]) for stem, need in needs.items() if need.distance < distance)
        excess = size + taken.total() + promised - min(max(limit, largest_limit), self._disk_limit(files | incoming))

        if distance == math.inf:
            # Reading in no known order would replace a whole shard for each sample, so only old files yield to it.
            old = (file for file, status in files.items() if time.time() - status.st_mtime > _AN_HOUR)
            evictable = [file for file in old if distance_of(file) == math.inf]
        else:
            evictable = [file for file in files if distance_of(file) > distance]
        if excess > sum(files[file].st_size for file in evictable) and not is_required:
            return False
        for file in sorted(evictable, key=lambda file: (-distance_of(file), files[file].st_mtime)):
            if excess <= 0:
                break
            (self.folder / file).unlink(missing_ok=True)
            excess -= files[file].st_size
        return excess <= 0

    def _disk_limit(self, files: _Files) -> int:
        """Return the size to which the disk lets the cache grow. An unfinished file takes only its written blocks."""
        disk = shutil.disk_usage(self.folder)
        written = sum(min(status.st_size, status.st_blocks * 512) for status in files.values())
        return written + disk.free - min(_SPARE_BYTES, disk.total // 20)

    def _warn_of_excess(self, limit: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            terminal.warn(
                f"warning: the shards in use do not fit into the cache ({terminal.size(limit)} in {self.folder}), and "
                "cannot be read by range, so they take more. Raise cache_size, or lower mix"
            )


class CachedFile:
    """A file that the cache may hold. `size` is None for a small file whose size is not known beforehand."""

    def __init__(self, cache: DiskCache, name: str, size: int | None, content: Callable[[], Iterable[bytes]]) -> None:
        self.cache, self.name, self.size, self._content = cache, name, size, content
        self.path = os.path.join(cache.folder, name)

    def needed_at(self, distance: int) -> Need:
        return Need(stem_of(self.name), distance, self.size or 0)

    def exists(self) -> bool:
        """Whether the file is in the cache. One that has been truncated does not count."""
        try:
            found = os.stat(self.path).st_size
        except FileNotFoundError:
            return False
        return self.size in (None, found)

    def fetch(self, is_required: bool = False, wait: bool = True) -> bool:
        """Make the file unless it exists, and return whether it exists now.

        The answer is no if there is no room for it, or, without `wait`, if another thread or process is making it.
        """
        if self.exists():
            return True
        is_required = is_required or self.cache.size_limit is None
        if not is_required and time.monotonic() < self.cache.next_attempts.get(self.name, 0.0):
            return False
        try:
            with self.cache.lock(self.name, wait):
                if self.exists() or self._make(is_required):
                    return True
            pause = _SECONDS_WITHOUT_ROOM
        except BlockingIOError:
            return False
        except OSError as error:
            if not is_disk_full(error):
                raise
            if is_required:
                raise OSError(error.errno, error.strerror, str(self.cache.folder)) from None
            pause = _SECONDS_WITH_FULL_DISK
        self.cache.next_attempts[self.name] = time.monotonic() + pause
        return False

    def open(self, is_required: bool = False) -> FileSource | None:
        """Fetch and open the file, or return None if there is no room. An open file stays readable after eviction."""
        while self.fetch(is_required):
            with suppress(FileNotFoundError):
                return FileSource(self.path)
        return None

    def require(self) -> FileSource:
        """Fetch and open the file, even if the cache must exceed its limit for it."""
        source = self.open(is_required=True)
        assert source is not None
        return source

    def _make(self, is_required: bool) -> bool:
        chunks, size = self._content(), self.size
        if size is None:
            chunks = list(chunks)
            size = sum(map(len, chunks))
        if (temporary := self.cache.reserve(self.name, size, is_required)) is None:
            return False
        with temporary:
            for chunk in chunks:
                temporary.write(chunk)
            if temporary.file.tell() != size:
                raise ShardError(CHANGED_WHILE_READ)
            os.fsync(temporary.file.fileno())  # Otherwise a power cut could leave the right size and no content.
            with lock_folder(self.cache.folder):  # Whoever is adding up the sizes must not miss this file.
                os.replace(temporary.path, self.path)
        return True


def stem_of(name: str) -> str:
    """Return a name without its extension. A shard's cached files share this stem, and are needed together."""
    return name.rpartition(".")[0]
