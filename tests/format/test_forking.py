"""Remote storage in a process that forks."""

import gc

import fsspec

from helpers import write_numbered
from loopback import record_pauses, serving_files
from wdsproc import ShardDataset, make_loader
from wdsproc.format.storage import limits


def test_forked_workers_leave_the_trainers_connections_alive(tmp_path, monkeypatch):
    monkeypatch.setattr(limits.READ_TIMEOUT, "value", 5)
    pauses = record_pauses(monkeypatch)
    with serving_files(write_numbered(tmp_path, [2]), monkeypatch) as site:
        dataset = ShardDataset(address := f"{site.url}/s0.tar")
        fsspec.filesystem("http").cat_file(address)  # The trainer's own requests have another session.
        assert len(list(make_loader(dataset, 1, 1, worker_init_fn=lambda _: gc.collect()))) == 2
        assert dataset[1]["txt"] == "sample 1" and not pauses
        assert fsspec.filesystem("http").cat_file(address, timeout=5) == (tmp_path / "s0.tar").read_bytes()
