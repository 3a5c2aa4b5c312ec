"""File locks, for both output folders and caches. The system releases a lock when its process dies."""

import fcntl
import io
import os
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Self

_open_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def _close_inherited_files() -> None:
    """Keep a forked child from holding on to its parent's locks, and to the disk space of those files."""
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_close_inherited_files)


class LockedFile:
    """An open file that is locked against other processes and other threads.

    Without `wait`, a lock that someone else holds raises `BlockingIOError`. Closing removes the file, unless it
    `is_kept`. A file that `is_shared` with other holders is always kept, because they still rely on it.

    Some file systems have no locks: Lustre is often mounted without them. The file is then merely open, and the caller
    decides from `has_lock` and `lock_error` whether to go on.
    """

    def __init__(self, path: Path, wait: bool = True, *, is_shared: bool = False, is_kept: bool = False) -> None:
        self.path, self._is_kept = path, is_kept or is_shared
        operation = fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX
        if not wait:
            operation |= fcntl.LOCK_NB
        path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            self.file = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+")
            _open_files.add(self.file)
            self.lock_error = self._lock(operation)
            if self._is_kept or self._is_still_at_path():
                return
            self.file.close()

    @property
    def has_lock(self) -> bool:
        return self.lock_error is None

    def _lock(self, operation: int) -> OSError | None:
        """Take the lock, or return the error with which the file system refused it."""
        try:
            fcntl.flock(self.file, operation)
        except BlockingIOError:
            self.file.close()
            raise
        except OSError as error:
            return error.with_traceback(None)  # The traceback would keep this object, and its file, in a cycle.
        return None

    def _is_still_at_path(self) -> bool:
        """The last holder may have removed the file while we waited. A lock on a removed file keeps nobody out."""
        with suppress(FileNotFoundError):
            return os.path.samestat(os.stat(self.path), os.fstat(self.file.fileno()))
        return False

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self.file.write(rest) :]

    def close(self) -> None:
        if not self.file.closed:
            with self.file:
                if not self._is_kept:
                    self.path.unlink(missing_ok=True)
                if self.has_lock:  # Closing is not enough while a child that is being forked has the file open too.
                    fcntl.flock(self.file, fcntl.LOCK_UN)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def remove_if_abandoned(path: Path) -> bool:
    """Remove the file of a `LockedFile` if no process holds its lock any more. Return whether it was removed."""
    try:
        LockedFile(path, wait=False).close()
    except BlockingIOError:
        return False
    return True
