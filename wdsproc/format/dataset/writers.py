"""How writers share an output folder: their locks, and their folders for temporary files."""

import errno
import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from wdsproc.errors import WdsprocError
from wdsproc.format.storage import addresses
from wdsproc.format.storage.filesystem import Folder

_TEMPORARY, _LOCK, _PART_LOCKS = (f".wdsproc/{name}" for name in ("tmp", "lock", "locks"))
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def temporary_folder(part: str | None) -> str:
    return f"{_TEMPORARY}/{part}" if part else _TEMPORARY


@contextmanager
def lock(folder: Folder, part: str | None) -> Iterator[None]:
    """Keep other writers out, except other parts."""
    with ExitStack() as held:
        try:
            _flock(folder, _LOCK, fcntl.LOCK_SH if part else fcntl.LOCK_EX, held)
            if part:
                _flock(folder, f"{_PART_LOCKS}/{part}", fcntl.LOCK_EX, held)
        except BlockingIOError:
            raise WdsprocError(
                f"another run is writing to {Path(folder.address)}. Wait for it to end, or stop it"
            ) from None
        yield


def remove_abandoned_files(folder: Folder, part: str) -> None:
    """A part whose lock is free has ended. Where there are no locks, only a part of another count is taken to have."""
    entries = folder.entries(_TEMPORARY)
    folder.remove(f"{_TEMPORARY}/{name}" for name, stamp in entries.items() if stamp)
    for other in (name for name, stamp in entries.items() if name and name != part and not stamp):
        with ExitStack() as held, suppress(BlockingIOError):
            has_ended = _flock(folder, f"{_PART_LOCKS}/{other}", fcntl.LOCK_EX, held)
            if has_ended or _count_of(other) != _count_of(part):
                folder.remove_folder(temporary_folder(other))


def _count_of(part: str) -> str:
    return part.rpartition("-of-")[2]


def _flock(folder: Folder, name: str, kind: int, held: ExitStack) -> bool:
    """Whether this storage has locks. The system releases one when its process dies, however it dies."""
    if addresses.is_remote(folder.address):
        return False
    (path := Path(folder.address, name)).parent.mkdir(parents=True, exist_ok=True)
    file = held.enter_context(path.open("a+b"))
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _NO_LOCKS_HERE:  # Lustre is often mounted without locks.
            raise
        return False
    return True
