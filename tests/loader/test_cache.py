"""`cache_size`, against a web server that counts what it sends."""

import errno
import gzip
import multiprocessing
import os
import shutil
import threading
from contextlib import suppress
from itertools import islice

import fsspec.config
import pytest
import xxhash

from helpers import Job, counting, numbered, tar_bytes, wait_until, write_tar
from loopback import serving_files
from wdsproc import ShardDataset, ShardError, UsageError, make_loader
from wdsproc.format.storage import cache_plans, locks

N_SHARDS, N_EACH = 24, 6
SHARD_BYTES = 70_000  # One of out/, with its index and its add-on's.
FORK = multiprocessing.get_context("fork")


def members(shard):
    numbers = range(shard * N_EACH, (shard + 1) * N_EACH)
    return numbered(numbers) | {f"{number:04d}.bin": bytes([number]) * 7000 for number in numbers}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """raw/ and packed/ are other people's shards. out/ is ours, and extra/ is an add-on that lacks sample 7."""
    job = Job(tmp_path_factory.mktemp("made"))
    (job.folder / "packed").mkdir()
    for shard in range(N_SHARDS):
        tar = write_tar(job.raw / f"s{shard}.tar", dict(sorted(members(shard).items())))
        (job.folder / f"packed/s{shard}.tgz").write_bytes(gzip.compress(tar.read_bytes()))
    job.write({"a": counting("Scale", tag="a")}).run()
    job.write({"c": counting("sieve", tag="c", filtered=[7])}, keep=[]).run(output=job.folder / "extra")
    assert 0.9 * SHARD_BYTES < (job.out / "s0.tar").stat().st_size < 0.99 * SHARD_BYTES
    return job.folder


@pytest.fixture
def site(made, tmp_path, monkeypatch, private_cache):
    """`peak` is the most that the cache has held when a download began, counting the downloads under way."""
    with serving_files(shutil.copytree(made, tmp_path / "site"), monkeypatch) as site:
        site.peak = 0

        def measure(_):
            with cache_plans.lock_folder(private_cache / "limited"):
                site.peak = max(site.peak, bytes_in(private_cache / "limited"))

        site.on_download = measure
        yield site


def bytes_in(folder):
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() and path.suffix != ".json" else 0
    return total


def numbers(batches):
    """The samples' numbers, after a check that each came with its own bytes."""
    pairs = [(int(key), data) for batch in batches for key, data in zip(batch["__key__"], batch["bin"], strict=True)]
    assert all(data == bytes([number]) * 7000 for number, data in pairs)
    return [number for number, _ in pairs]


def loader(address, n_cached=None, join=None, **options):
    dataset = ShardDataset(address, join=join, cache_size=n_cached and n_cached * SHARD_BYTES)
    return make_loader(dataset, **{"batch_size": 5, "num_workers": 0, "mix": 4} | options)


def tar_downloads(site):
    return {name: times for name, times in site.downloads.items() if name.endswith((".tar", ".tgz"))}


def once(folder, shards=range(N_SHARDS), suffix="tar"):
    return {f"{folder}/s{shard}.{suffix}": 1 for shard in shards}


def ranged_reads(site):
    """Those of whole members, as opposed to downloads and looks at a header."""
    return [name for method, name, size in site.requests if method == "GET" and 7000 <= size < 60_000]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_each_shard_is_downloaded_once_and_the_cache_stays_within_its_size(site, made, num_workers):
    cached, local = loader(f"{site.url}/out", 12, num_workers=num_workers), loader(made / "out")
    assert numbers(cached) == numbers(local)
    assert tar_downloads(site) == once("out") and not ranged_reads(site)
    assert numbers(cached) == numbers(local)
    assert max(tar_downloads(site).values()) == 2 and 8 * SHARD_BYTES < site.peak <= 12 * SHARD_BYTES


def test_the_next_shards_come_ahead_of_need_and_no_others(site, made):
    shards = [number // N_EACH for number in numbers(loader(made / "out", mix=8))]
    batches = iter(loader(f"{site.url}/out", 99, mix=8))
    next(batches)
    wait_until(lambda: len(tar_downloads(site)) >= 16)
    assert tar_downloads(site) == once("out", shards[: 16 * N_EACH])


@pytest.mark.slow
def test_a_full_cache_asks_the_server_nothing(site, made):
    numbers(loader(f"{site.url}/out", 99))
    again = loader(f"{site.url}/out", 99, num_workers=2, seed=1)
    site.requests.clear()
    assert numbers(again) == numbers(loader(made / "out", seed=1)) and not site.requests


@pytest.mark.slow
def test_the_shards_that_are_needed_last_are_evicted_first(site):
    cached = loader(f"{site.url}/out", 22)
    for _ in range(3):
        site.downloads.clear()
        numbers(cached)
    assert len(tar_downloads(site)) <= 5  # Two are missing from the start, and little else must make way for them.


@pytest.mark.slow
def test_ranks_share_a_cache_with_their_add_ons(site, made):
    def train(rank):
        place = {"rank": rank, "world_size": 5, "mix": 3}
        expected = numbers(loader(made / "out", join=made / "extra", **place))
        assert numbers(loader(f"{site.url}/out", 99, f"{site.url}/extra", **place)) == expected

    ranks = [FORK.Process(target=train, args=(rank,)) for rank in range(5)]
    for step in (FORK.Process.start, FORK.Process.join):
        list(map(step, ranks))
    assert [rank.exitcode for rank in ranks] == [0] * 5
    assert tar_downloads(site) == once("out") | once("extra")


@pytest.mark.slow
def test_two_jobs_keep_each_others_shards_and_the_larger_size_counts(site, made):
    large = loader(f"{site.url}/out", 32, mix=12)
    expected, batches = numbers(loader(made / "out", mix=12)), iter(large)
    first = numbers([next(batches)])
    wait_until(lambda: len(tar_downloads(site)) == N_SHARDS)
    assert numbers(loader(f"{site.url}/raw/s{{0..23}}.tar", 2)) == numbers(loader(made / "raw"))
    assert not ranged_reads(site)
    assert first + numbers(batches) == expected and site.peak <= 32 * SHARD_BYTES
    assert {name: times for name, times in tar_downloads(site).items() if name.startswith("out")} == once("out")


@pytest.mark.slow
def test_an_idle_loaders_shards_make_way(site, made, monkeypatch, private_cache):
    validation = loader(f"{site.url}/raw/s{{0..7}}.tar", 8, mix=8)
    numbers(validation)
    for plan in private_cache.glob("limited/plans/*.json"):
        os.utime(plan, (0, 0))
    site.requests.clear()
    assert numbers(loader(f"{site.url}/out", 8)) == numbers(loader(made / "out")) and not ranged_reads(site)


def test_what_does_not_fit_is_read_by_range(site, made, capsys):
    assert numbers(loader(f"{site.url}/out", 3, mix=12)) == numbers(loader(made / "out", mix=12))
    assert set(tar_downloads(site).values()) == {1} and ranged_reads(site) and site.peak <= 3 * SHARD_BYTES
    assert capsys.readouterr().err.count("Raise cache_size, lower mix") == 1


def test_a_resumed_epoch_downloads_only_what_is_left(site, made):
    local = loader(made / "out")
    batches = iter(local)
    list(islice(batches, 17))
    resumed = loader(f"{site.url}/out", 12)
    resumed.load_state_dict(local.state_dict())
    rest = numbers(batches)
    assert numbers(resumed) == rest and tar_downloads(site) == once("out", {number // N_EACH for number in rest})


@pytest.mark.parametrize("is_remote", [True, False])
def test_compressed_shards_are_unpacked_within_the_size(site, made, private_cache, is_remote):
    packed = loader(f"{site.url if is_remote else site.root}/packed/s{{0..23}}.tgz", 12)
    site.downloads.clear()
    assert numbers(packed) == numbers(loader(made / "raw")) and set(tar_downloads(site).values()) <= {1}
    assert max(site.peak, bytes_in(private_cache / "limited")) <= 12 * SHARD_BYTES
    assert not list(private_cache.glob("shards/*.unpacked"))


@pytest.mark.slow
def test_shards_that_cannot_be_read_by_range_exceed_a_small_cache_with_a_warning(site, made, capsys):
    site.has_ranges = False
    for address in (f"{site.url}/packed/s{{0..23}}.tgz", f"simplecache::{site.url}/raw/s{{0..23}}.tar"):
        small = loader(address, 2)
        site.downloads.clear()
        assert numbers(small) == numbers(loader(made / "raw"))
        assert set(tar_downloads(site).values()) == {1} and "so they take more" in capsys.readouterr().err
    assert numbers(loader(f"{site.url}/out", 12)) == numbers(loader(made / "out"))


@pytest.mark.slow
def test_indexing_other_peoples_shards_fills_the_cache(site, made):
    assert numbers(loader(f"{site.url}/raw/s{{0..23}}.tar", 99)) == numbers(loader(made / "raw"))
    assert tar_downloads(site) == once("raw")


@pytest.mark.slow
def test_reading_in_no_known_order_does_not_churn(site):
    dataset = ShardDataset(f"{site.url}/out", cache_size=3 * SHARD_BYTES)
    wanted = [number * 31 % len(dataset) for number in range(40)]
    assert [dataset[number]["txt"] for number in wanted] == [f"sample {number}" for number in wanted]
    assert sum(tar_downloads(site).values()) == 3


def test_a_kill_in_mid_download_leaves_nothing_behind(site, made, private_cache):
    killed, measure = threading.Event(), site.on_download
    site.on_download = lambda name: name.endswith(".tar") and len(tar_downloads(site)) > 6 and killed.wait()
    job = FORK.Process(target=lambda: numbers(loader(f"{site.url}/out", 12)))
    job.start()
    wait_until(lambda: len(tar_downloads(site)) > 6)
    job.kill()
    job.join()
    killed.set()
    assert list(private_cache.rglob("*.part"))
    site.on_download = measure
    assert numbers(loader(f"{site.url}/out", 12, seed=1)) == numbers(loader(made / "out", seed=1))
    assert not list(private_cache.rglob("*.part")) and not ranged_reads(site) and site.peak <= 12 * SHARD_BYTES


@pytest.mark.slow
def test_a_copy_that_is_cut_or_removed_in_mid_epoch_is_fetched_again(site, made, private_cache):
    seen = []
    for turn, batch in enumerate(loader(f"{site.url}/out", 99)):
        seen += numbers([batch])
        for path in private_cache.glob("limited/*.*") if turn in (2, 11) else ():
            os.truncate(path, 100) if turn == 2 else path.unlink()
    assert seen == numbers(loader(made / "out"))


@pytest.mark.parametrize("new_size", [7000, 10])
def test_a_changed_shard_is_never_served(site, new_size):
    def change(name):
        site.on_download = lambda name: None
        changed = {name: b"x" * new_size if name.endswith("bin") else data for name, data in members(0).items()}
        Job(site.root).touch(write_tar(site.root / "raw/s0.tar", dict(sorted(changed.items()))))

    address = f"{site.url}/raw/s0.tar"
    site.on_download = change
    with pytest.raises(ShardError, match=r"s0\.tar: the file changed"):
        len(ShardDataset(address, cache_size="1GB"))
    cached, too_small = (ShardDataset(address, cache_size=size) for size in ("1GB", 1))
    assert cached[0]["bin"] == too_small[0]["bin"] == b"x" * new_size
    Job(site.root).touch(write_tar(site.root / "raw/s0.tar", numbered([99])))
    assert cached[1]["txt"] == "sample 1"  # It is the version that was opened.
    assert ShardDataset(address, cache_size="1GB")[0]["txt"] == "sample 99"


def test_a_change_is_noticed_when_reading_by_range(site):
    dataset = ShardDataset(f"{site.url}/out", cache_size=1)
    assert dataset[0]["txt"] == "sample 0"
    Job(site.root).touch(site.root / "out/s0.tar")
    with pytest.raises(ShardError, match=r"s0\.tar: the shard has changed"):
        dataset[0]


@pytest.mark.slow
def test_a_small_disk_limits_the_cache(site, made, monkeypatch, private_cache):
    usage = shutil.disk_usage(private_cache)._replace(total=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=12 * SHARD_BYTES - bytes_in(folder)))
    assert numbers(loader(f"{site.url}/out", 999)) == numbers(loader(made / "out"))
    assert len(tar_downloads(site)) > 20 and site.peak <= 12 * SHARD_BYTES


def test_a_full_disk_slows_reading_or_is_named(site, made, monkeypatch, private_cache):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(locks.LockedFile, "write", fail)
    assert numbers(islice(loader(f"{site.url}/out", 12), 3)) == numbers(islice(loader(made / "out"), 3))
    with pytest.raises(OSError, match=f"No space left on device: '{private_cache}/simplecache'"):
        ShardDataset(f"simplecache::{site.url}/out")[0]
    assert not list(private_cache.rglob("*.copy"))


@pytest.mark.slow
def test_a_stream_uses_the_cache(site):
    for n_cached, times in ((4, 2), (99, 1)):
        site.downloads.clear()
        dataset = ShardDataset(f"{site.url}/out", join=f"{site.url}/extra", cache_size=n_cached * SHARD_BYTES)
        for _ in range(2):
            assert [int(it["__key__"]) for it in dataset.stream(0)] == [n for n in range(N_SHARDS * N_EACH) if n != 7]
        assert max(tar_downloads(site).values()) == times and site.peak <= n_cached * SHARD_BYTES


def test_what_the_released_caches_hold_is_still_used(site, private_cache, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "simplecache", {"cache_storage": str(tmp_path / "storage")})
    address, tar = f"{site.url}/raw/s0.tar", site.root / "raw/s0.tar"
    stamp = f"Stamp(size={tar.stat().st_size}, version='{tar.stat().st_mtime_ns}')"
    (tmp_path / "storage").mkdir()
    name = ".".join(xxhash.xxh3_128_hexdigest(text.encode()) for text in (address, stamp))
    shutil.copyfile(tar, tmp_path / f"storage/{name}.copy")
    assert ShardDataset(f"simplecache::{address}")[1]["txt"] == "sample 1" and not tar_downloads(site)
    assert ShardDataset(f"simplecache::{address}", cache_size="1MB")[1]["txt"] == "sample 1"
    assert list(tmp_path.glob("storage/limited/*.copy"))

    packed = tmp_path / "s.tgz"
    packed.write_bytes(gzip.compress(tar_bytes(numbered([0]))))
    assert len(ShardDataset(packed)) == 1
    (unpacked,) = private_cache.glob("shards/*.unpacked")
    summary = unpacked.with_suffix(".json")
    summary.write_text(released := summary.read_text().rpartition(",")[0] + ", true]")
    assert ShardDataset(packed)[0]["txt"] == "sample 0" and summary.read_text() == released


@pytest.mark.parametrize("size", ["much", "", "1,5GB", "1,500kB", "1.2.3GB", "2 000 MB", 0, -1, True, float("inf")])
def test_a_wrong_size_is_refused(made, size):
    with pytest.raises(UsageError, match="cache_size must be a size such as '200GB'"):
        ShardDataset(made / "out", cache_size=size)
