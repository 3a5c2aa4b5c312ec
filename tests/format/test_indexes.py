"""Choosing between a shard's stored index and a scan."""

import pytest

from helpers import numbered, write_tar
from wdsproc.format.dataset.discovery import find_shards
from wdsproc.format.dataset.indexes import ShardOpener, index_of
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.shard import OpenShard


@pytest.mark.parametrize("fault", [None, "unlisted", "other digest", "damaged index", "overwritten shard"])
def test_a_stored_index_is_used_only_if_it_fits(tmp_path, monkeypatch, fault):
    (location,) = find_shards(str(write_tar(tmp_path / "s0.tar", numbered([0, 1]))))
    with OpenShard(location) as shard:
        index, digest = shard.scan(), shard.digest()
    OutputFolder(tmp_path).write_index("s0", index, digest)
    if fault == "damaged index":
        (tmp_path / ".wdsproc/indexes/s0.index").write_bytes(b"damaged")
    if fault == "overwritten shard":
        write_tar(tmp_path / "s0.tar", numbered([2, 3]))
    digest = {"unlisted": None, "other digest": "0" * 32}.get(fault, digest)
    scans, scan = [], OpenShard.scan
    monkeypatch.setattr(OpenShard, "scan", lambda shard: scans.append(shard) or scan(shard))

    _, found = ShardOpener(location, digest).open()
    with OpenShard(location) as shard:
        assert index_of(shard, digest).keys == found.keys
    assert list(map(int, found.keys)) == ([2, 3] if fault == "overwritten shard" else [0, 1])
    assert len(scans) == (2 if fault else 0)
