"""The one kind of lock, as output folders and caches use it."""

import errno
import fcntl

import pytest

from wdsproc import WdsprocError
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.storage.locks import LockedFile, remove_if_abandoned


def test_parts_share_an_output_and_keep_everyone_else_out(tmp_path):
    with OutputFolder(tmp_path, "0-of-2").lock():
        with OutputFolder(tmp_path, "1-of-2").lock():
            pass
        for rival in (None, "0-of-2"):  # The part that has ended must not have taken the shared lock with it.
            with pytest.raises(WdsprocError, match="another run is writing"), OutputFolder(tmp_path, rival).lock():
                pass
    with OutputFolder(tmp_path).lock():
        for rival in (None, "0-of-2"):
            with pytest.raises(WdsprocError, match="another run is writing"), OutputFolder(tmp_path, rival).lock():
                pass


def test_a_file_is_abandoned_only_once_nobody_holds_it(tmp_path):
    path = tmp_path / "file"
    with LockedFile(path, is_kept=True):
        assert not remove_if_abandoned(path)
    assert path.exists() and remove_if_abandoned(path) and not path.exists()


def test_an_output_may_lack_locks_but_not_fail_to_take_one(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(number, "refused")

    monkeypatch.setattr(fcntl, "flock", refuse)
    number = errno.ENOSYS
    with OutputFolder(tmp_path).lock(), LockedFile(tmp_path / "file") as file:
        assert not file.has_lock
    number = errno.EIO
    with pytest.raises(OSError, match="refused"), OutputFolder(tmp_path).lock():
        pass
