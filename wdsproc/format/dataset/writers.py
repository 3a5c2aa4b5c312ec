"""How writers share an output folder: their locks, and their folders for temporary files."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from wdsproc.errors import WdsprocError
from wdsproc.format.storage import addresses
from wdsproc.format.storage.filesystem import Folder
from wdsproc.format.storage.locks import LockedFile

_TEMPORARY = ".wdsproc/tmp"
_LOCK = ".wdsproc/lock"
_PART_LOCKS = ".wdsproc/locks"
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def temporary_folder(part: str | None) -> str:
    return f"{_TEMPORARY}/{part}" if part else _TEMPORARY


@contextmanager
def lock(folder: Folder, part: str | None) -> Iterator[None]:
    """Keep other runs out of the folder. The parts of one run share it, but no part may run twice at once."""
    with ExitStack() as held:
        try:
            _take_lock(folder, _LOCK, held, is_shared=bool(part))
            if part:
                _take_lock(folder, f"{_PART_LOCKS}/{part}", held)
        except BlockingIOError:
            raise WdsprocError(
                f"another run is writing to {Path(folder.address)}. Wait for it to end, or stop it"
            ) from None
        yield


def remove_abandoned_files(folder: Folder, part: str) -> None:
    """Remove the temporary files of other writers that have ended.

    A part has ended if its lock is free. On storage without locks, only a part of a run that was divided differently,
    such as 1-of-4 beside our 1-of-8, is assumed to have ended.
    """
    entries = folder.entries(_TEMPORARY)
    folder.remove(f"{_TEMPORARY}/{name}" for name, stamp in entries.items() if stamp)
    for other in (name for name, stamp in entries.items() if name and name != part and not stamp):
        with ExitStack() as held, suppress(BlockingIOError):
            has_ended = _take_lock(folder, f"{_PART_LOCKS}/{other}", held)
            if has_ended or _number_of_parts(other) != _number_of_parts(part):
                folder.remove_folder(temporary_folder(other))


def _number_of_parts(part: str) -> str:
    return part.rpartition("-of-")[2]


def _take_lock(folder: Folder, name: str, held: ExitStack, is_shared: bool = False) -> bool:
    """Hold a lock until `held` closes, or raise `BlockingIOError`. Return False if this storage has no locks."""
    if addresses.is_remote(folder.address):
        return False
    file = held.enter_context(LockedFile(Path(folder.address, name), wait=False, is_shared=is_shared, is_kept=True))
    if file.lock_error and file.lock_error.errno not in _NO_LOCKS_HERE:
        raise file.lock_error
    return file.has_lock
