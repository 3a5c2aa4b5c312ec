"""Files that belong to one process, and that others can tell to be abandoned once that process has died."""

import fcntl
import io
import os
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Self

_open_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def _close_inherited_files() -> None:
    """A forked child would keep the parent's locks, and the disk space of its files."""
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_close_inherited_files)


class LockedFile:
    """An open file with an exclusive lock, which also keeps out other threads. Closing it removes it.

    Without `wait`, a file that someone else has locked raises `BlockingIOError`.
    """

    def __init__(self, path: Path, wait: bool = True) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            self.file = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+")
            _open_files.add(self.file)
            self.has_lock = self._lock(wait)
            with suppress(FileNotFoundError):  # The last holder may have removed the file while we waited.
                if os.path.samestat(os.stat(path), os.fstat(self.file.fileno())):
                    return
            self.file.close()

    def _lock(self, wait: bool) -> bool:
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.file.close()
            raise
        except OSError:  # Lustre is often mounted without locks.
            return False
        return True

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self.file.write(rest) :]

    def close(self) -> None:
        if not self.file.closed:
            with self.file:
                self.path.unlink(missing_ok=True)
                if self.has_lock:  # Closing is not enough while a child that is being forked has the file open too.
                    fcntl.flock(self.file, fcntl.LOCK_UN)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def remove_if_abandoned(path: Path) -> bool:
    """Remove a `LockedFile` whose process has died, and say whether it was one."""
    try:
        LockedFile(path, wait=False).close()
    except BlockingIOError:
        return False
    return True
