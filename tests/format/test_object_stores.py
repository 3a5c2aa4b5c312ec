"""Stand-ins for gcsfs and adlfs, which raise and cache as those do."""

from typing import ClassVar

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from helpers import numbered, write_numbered, write_tar
from loopback import record_pauses
from wdsproc import ShardDataset, ShardError
from wdsproc.format.storage import remote


class HttpError(Exception):
    """gcsfs raises this for most statuses."""

    def __init__(self, code):
        super().__init__(f"It went wrong, {code}")
        self.code = code


class LikeGcsfs(fsspec.AbstractFileSystem):
    protocol = "likegcs"
    errors: ClassVar = []

    def cat_file(self, path, **_):
        if self.errors:
            raise self.errors.pop(0)
        return b"content"


class LikeAdlfs(fsspec.AbstractFileSystem):
    """It answers `info` from the parent's cached listing, and invalidates only the very path that it is given."""

    protocol, root_marker = "likeaz", "/"
    disk = LocalFileSystem()

    def ls(self, path, detail=True, **_):
        if path not in self.dircache:
            self.dircache[path] = self.disk.ls(path, detail=True)
        return self.dircache[path]

    def info(self, path, **_):
        cached = [entry for entry in self._ls_from_cache(path) or [] if entry["name"] == path]
        return cached[0] if cached else self.disk.info(path)

    def cat_file(self, path, start=None, end=None, **_):
        return self.disk.cat_file(path, start, end)

    def invalidate_cache(self, path=None):
        if path is None:
            self.dircache.clear()
        else:
            self.dircache.pop(path, None)


for system in (LikeGcsfs, LikeAdlfs):
    fsspec.register_implementation(system.protocol, system)


@pytest.mark.parametrize("refusal", [OSError("Forbidden: b/data/o/a\nme does not have access"), HttpError(401)])
def test_a_refusal_from_gcsfs_is_not_retried(monkeypatch, refusal):
    pauses = record_pauses(monkeypatch)
    LikeGcsfs.errors[:] = [refusal]
    with pytest.raises(PermissionError, match=str(refusal)):
        remote.read("likegcs://data/a")
    assert not pauses


def test_gcsfs_other_faults_are_retried(monkeypatch):
    pauses = record_pauses(monkeypatch)
    LikeGcsfs.errors[:] = [OSError("Connection lost"), HttpError(503), HttpError(429)]
    assert remote.read("likegcs://data/a") == b"content" and len(pauses) == 3


def test_a_changed_shard_on_adlfs_is_noticed(job):
    write_numbered(job.raw, [2])
    dataset = ShardDataset(f"likeaz://{job.raw}")
    assert dataset[0]["txt"] == "sample 0"
    remote.list_folder(f"likeaz://{job.raw}")
    job.touch(write_tar(job.raw / "s0.tar", numbered([8, 9])))
    with pytest.raises(ShardError, match="has changed"):
        dataset[0]


def test_a_glob_on_adlfs_finds_a_new_shard(job):
    write_numbered(job.raw / "train", [2])
    assert len(ShardDataset(f"likeaz://{job.raw}/*/*.tar")) == 2
    write_numbered(job.raw / "train", [2, 3])
    assert len(ShardDataset(f"likeaz://{job.raw}/*/*.tar")) == 5
