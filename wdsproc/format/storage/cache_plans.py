"""How the processes that share a cache tell each other which files they need, and how soon.

Each keeps a plan in the cache's folder. A plan gives each file a distance: 0 if it is in use, and more the later it is
needed. The plan of a process that has died does not count.
"""

import json
import os
import secrets
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from wdsproc.format.storage.locks import LockedFile, remove_if_abandoned

# Nothing tells a worker that its loader was left, as after a validation. Its files then yield to those of busy loaders.
_IDLE_AFTER_SECONDS, _IDLE_DISTANCE = 30.0, 2
_A_YEAR = 365 * 86400.0


class Need(NamedTuple):
    """A process needs the files with this stem, which take `size` bytes, after `distance` other groups of files."""

    stem: str
    distance: int
    size: int


def lock_folder(folder: Path) -> LockedFile:
    """Take the cache's lock, which guards reading a plan, writing one, and evicting files."""
    return LockedFile(folder / "plans" / "lock")


class Plan:
    """One process's list of needs, in a file that stays locked as long as the process lives."""

    def __init__(self, folder: Path, size_limit: int) -> None:
        self._folder, self._size_limit = folder, size_limit
        self._stored: LockedFile | None = None

    def write(self, needs: Iterable[Need]) -> None:
        content = json.dumps([self._size_limit, list(needs)]).encode()
        with suppress(OSError), lock_folder(self._folder):  # On a full disk, reading goes on without a plan.
            if self._stored is None or not self._stored.path.exists():  # Someone may have emptied the cache.
                self._stored = LockedFile(self._folder / "plans" / f"{secrets.token_hex(8)}.json")
                weakref.finalize(self, self._stored.close)
            self._stored.file.seek(0)
            self._stored.write(content)
            self._stored.file.truncate()

    def renew(self, until_further_notice: bool = False) -> None:
        """Show that the process is not idle. Before a long wait, `until_further_notice` dates the plan ahead."""
        if self._stored:
            now = time.time()
            os.utime(self._stored.file.fileno(), (now, now + _A_YEAR if until_further_notice else now))

    def close(self) -> None:
        if self._stored:
            self._stored.close()
            self._stored = None


def read_plans(folder: Path) -> tuple[int, dict[str, Need]]:
    """Merge the plans of all live processes.

    Return their largest size limit, and the most urgent need for each stem.
    """
    plans = set()  # The workers of one rank mostly have equal plans, which are parsed only once.
    for path in (folder / "plans").glob("*.json"):
        if not remove_if_abandoned(path):
            with suppress(FileNotFoundError):  # It was closed just now.
                plans.add((path.read_bytes(), time.time() - path.stat().st_mtime > _IDLE_AFTER_SECONDS))
    largest_limit = 0
    nearest: dict[str, Need] = {}
    for content, is_idle in plans:
        with suppress(ValueError):  # A full disk has truncated the plan.
            size_limit, needs = json.loads(content)
            largest_limit = max(largest_limit, size_limit)
            for stem, distance, size in needs:
                need = Need(stem, distance + _IDLE_DISTANCE if is_idle else distance, size)
                nearest[stem] = min(need, nearest.get(stem, need))
    return largest_limit, nearest
