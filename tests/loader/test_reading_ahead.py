"""What the loader and the stream keep open and fetch ahead, and a stream's seed."""

import os
import resource
import subprocess
import sys
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader

from helpers import is_running, wait_until, write_numbered
from loopback import serving_files
from wdsproc import ShardDataset, ShardError, make_loader
from wdsproc.format.tar.index import ShardIndex
from wdsproc.loader.epochs.order import RankShares
from wdsproc.loader.epochs.plain import EpochOrder


@pytest.fixture
def site(tmp_path, monkeypatch):
    with serving_files(write_numbered(tmp_path / "site", [10] * 4), monkeypatch) as site:
        yield site


def numbers(samples):
    return [int(sample["__key__"]) for sample in samples]


def test_a_large_mix_opens_each_shard_once_with_few_descriptors(tmp_path, monkeypatch):
    dataset = ShardDataset(write_numbered(tmp_path, [4] * 400), ["txt"])
    loader = make_loader(dataset, 7, 0, mix=200)
    parsed, parse = Counter(), ShardIndex.parse
    monkeypatch.setattr(ShardIndex, "parse", lambda data, digest: parsed.update([digest]) or parse(data, digest))
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, before[1]))
    try:
        texts = [text for batch in loader for text in batch["txt"]]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert sorted(texts) == sorted(f"sample {number}" for number in range(1600)) and set(parsed.values()) == {1}


def test_a_request_names_the_shards_of_its_batch_and_of_the_later_ones():
    random = np.random.default_rng(0)
    for seed in range(200):
        counts, batch_size = random.integers(0, 9, random.integers(1, 40)), int(random.integers(1, 12))
        order = EpochOrder(counts, seed, 0, bool(seed % 4), int(random.integers(1, 12)))
        earlier = [RankShares(2, "exact", int(random.integers(10)))] * (seed % 2)
        place = int(random.integers(3)), RankShares(3, "exact", int(random.integers(10))), earlier
        shards = [shard for block in order.addresses(*place) for shard in block[:, 0].tolist()]
        for start, upcoming in zip(range(0, len(shards), batch_size), order.upcoming(*place, batch_size), strict=False):
            assert set(shards[start : start + batch_size]) <= set(upcoming.in_use)
            assert set(shards[start:]) <= upcoming.distances().keys()
            assert set(upcoming.next) <= set(upcoming.later) <= set(shards[start + batch_size :])


def with_noise(sample, rng):
    return sample | {"noise": (rng.random(), np.random.random())}


@pytest.mark.parametrize(("num_workers", "is_persistent"), [(0, False), (2, False), (2, True)])
def test_a_seeded_stream_repeats_between_runs_and_not_between_passes(tmp_path, num_workers, is_persistent):
    dataset = ShardDataset(write_numbered(tmp_path, [10] * 6), ["txt"], transform=with_noise)

    def passes(seed, n_passes, epoch=None):
        stream = dataset.stream(20, seed=seed).map(lambda sample: (sample["__key__"], *sample["noise"]))
        loader = DataLoader(stream, None, num_workers=num_workers, persistent_workers=is_persistent)
        if epoch is not None:
            stream.set_epoch(epoch)
        return [list(loader) for _ in range(n_passes)]

    (first, second), (other,) = passes(7, 2), passes(8, 1)
    assert passes(7, 1) == [first] and passes(7, 1, epoch=1) == [second]
    orders = [[int(key) for key, *_ in samples] for samples in (first, second, other)]
    assert len(set(map(tuple, orders))) == 3 and all(sorted(order) == list(range(60)) for order in orders)
    assert len({value for samples in (first, second, other) for _, *noise in samples for value in noise}) == 360


def test_a_stream_shuffles_within_a_shard_when_shuffle_is_true(tmp_path):
    keys = [sample["__key__"] for sample in ShardDataset(write_numbered(tmp_path, [30])).stream(True, seed=0)]
    assert len(keys) == 30 and keys != sorted(keys)


def test_a_stream_fetches_one_shard_ahead_and_raises_in_turn(site):
    (site.root / "s2.tar").write_bytes((site.root / "s2.tar").read_bytes()[:2048])
    samples = iter(ShardDataset(f"{site.url}/s{{0..3}}.tar").stream(0))
    first = [next(samples)]
    wait_until(lambda: "s1.tar" in site.downloads)
    assert list(site.downloads) == ["s0.tar", "s1.tar"]
    assert numbers([*first, *islice(samples, 19)]) == list(range(20))
    with pytest.raises(ShardError, match=r"s2\.tar: the tar is cut"):
        next(samples)


def test_leaving_a_stream_ends_the_next_shards_command(site):
    endless = f"pipe:echo $$ > {site.root}/pid; while head -c 512 /dev/zero; do sleep 0.01; done"
    samples = iter(ShardDataset([site.root / "s0.tar", endless]).stream(0))
    next(samples)
    wait_until(lambda: (site.root / "pid").exists() and (site.root / "pid").read_text())
    samples.close()
    wait_until(lambda: not is_running(int((site.root / "pid").read_text())))


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["dataset.stream(0)", "wdsproc.make_loader(dataset, 2, 0, mix=1)"])
def test_a_program_ends_quietly_while_it_is_reading_ahead(site, reader):
    address = f"{site.url}/s{{0..3}}.tar"
    len(ShardDataset(address))
    site.downloads.clear()
    first = f"s{next(iter(make_loader(ShardDataset(address), 1, 0, mix=1)))['x.npy'][0, 0] // 10:.0f}.tar"
    site.on_download = lambda name: name in (first, "s0.tar") or site.is_closing.wait()
    program = f"import wdsproc; dataset = wdsproc.ShardDataset({address!r}, cache_size='1GB'); it = iter({reader})"
    ended = subprocess.run([sys.executable, "-c", f"{program}; next(it)"], capture_output=True, timeout=100)
    assert (ended.returncode, ended.stderr) == (0, b"")
