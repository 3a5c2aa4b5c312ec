"""Inputs and outputs on a real S3 server."""

import gc
import json
import re
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import fsspec.asyn
import numpy as np
import pytest

from helpers import cli, counting, numbered, wait_until, write_numbered, write_tar
from wdsproc import ShardDataset, UsageError, make_loader
from wdsproc.format.storage import remote

DOUBLE = {"a": counting("Scale", tag="a")}


def shard_bytes(s3, folder):
    return {name.rpartition("/")[2]: s3.cat_file(name) for name in s3.glob(f"{folder}/*.tar")}


def test_run_update_inspect_verify_and_load(job, bucket):
    prefix, s3 = bucket
    write_numbered(job.raw, [3] * 11)
    write_tar(
        job.raw / "s11.tar", numbered([33]) | {"0033.bin": np.random.default_rng(0).bytes(110 << 20)}
    )  # Multipart.
    s3.put(str(job.raw), f"{prefix}/raw", recursive=True)
    places = {"input": f"{prefix}/raw", "output": f"{prefix}/out"}
    job.write(DOUBLE, **places).run()
    steps = DOUBLE | {"b": counting("Scale", "a.npy", tag="b")}
    assert job.write(steps, **places).run(workers=2).encoded == {"b": 34}
    for pattern in ("s{0..11}.tar", "s*.tar"):
        assert not job.run(input=f"{prefix}/raw/{pattern}").workers
    job.write(steps).run()
    assert shard_bytes(s3, places["output"]) == job.shard_bytes()
    assert json.loads(s3.cat_file(f"{prefix}/out/dataset_info.json")) == job.info()
    assert not any(
        b"dummy-secret" in data for data in s3.cat(f"{prefix}/out/.wdsproc", recursive=True, on_error="omit").values()
    )

    assert "OK: 12 shards, 34 samples" in cli("verify", places["output"]).stdout
    assert "34 samples, complete" in cli("inspect", places["output"]).stdout
    for address in (places["output"], f"simplecache::{places['output']}"):
        loader = make_loader(ShardDataset(address, ["b.npy"]), batch_size=8, num_workers=2)
        assert sorted(value for batch in loader for value in batch["b.npy"][:, 0].tolist()) == list(range(0, 136, 4))
    with pytest.raises(UsageError, match="already holds other files"):
        job.run(output=f"{prefix}/raw")
    with pytest.raises(UsageError, match="these folders: out, raw"):
        ShardDataset(prefix)


def test_a_reshard_and_another_output_take_their_results_from_the_store(job, bucket):
    prefix, s3 = bucket
    write_numbered(job.raw, [3, 3, 3])
    job.write(DOUBLE, output=f"{prefix}/out").run()
    for stem, numbers in {"s0": [8, 0, 4], "s1": [1, 6, 3], "s2": [5, 2, 7]}.items():
        job.touch(write_tar(job.raw / f"{stem}.tar", numbered(numbers)))
    assert job.run(part="0/2").reused == {"a": 6} and len(s3.glob(f"{prefix}/out/.wdsproc/replaced/*")) == 2
    assert job.run().reused == {"a": 3} and not s3.glob(f"{prefix}/out/.wdsproc/replaced/*")
    assert job.write(DOUBLE, reuse=f"{prefix}/out").run().reused == {"a": 9}
    assert job.arrays("a.npy")["0008"].tolist() == [16] * 3 and shard_bytes(s3, f"{prefix}/out") == job.shard_bytes()


def test_a_cache_and_the_trainers_connections(job, bucket, private_cache):
    prefix, s3 = bucket
    write_numbered(job.raw, [3] * 12)
    job.write(DOUBLE).run()
    s3.put(str(job.out), prefix, recursive=True)
    cache_size = 6 * s3.size(f"{prefix}/s0.tar")
    for options in ({}, {"cache_size": cache_size}):
        dataset = ShardDataset(prefix, ["a.npy"], **options)
        loader = make_loader(dataset, batch_size=4, num_workers=2, mix=2, worker_init_fn=lambda _: gc.collect())
        assert sorted(value for batch in loader for value in batch["a.npy"][:, 0].tolist()) == list(range(0, 72, 2))
        assert not deaf_sockets() and dataset[35]["a.npy"][0] == 70
    assert 0 < sum(path.stat().st_size for path in private_cache.glob("limited/*.*")) <= cache_size


def deaf_sockets():
    """Those that fsspec's event loop listens to in vain. The S3 client would hide them behind a late retry."""
    selector = fsspec.asyn.get_loop()._selector
    in_kernel = re.findall(r"tfd:\s*(\d+)", Path(f"/proc/self/fdinfo/{selector.fileno()}").read_text())
    return set(selector.get_map()) - set(map(int, in_kernel))


def test_parts_on_one_prefix(job, bucket, monkeypatch):
    prefix, s3 = bucket
    write_numbered(job.raw, [2] * 60)
    job.write(DOUBLE, output=prefix).run(part="0/3")
    requests, request = Counter(), remote.request
    with monkeypatch.context() as patch:
        patch.setattr(remote, "request", lambda address, action: requests.update([address]) or request(address, action))
        assert job.run(dry_run=True).n_pending == {prefix: 40} and requests.total() < 10
    with pytest.raises(UsageError, match="recipe differs"):
        job.write({"a": counting("Scale", tag="a", factor=3)}, output=prefix).run(part="1/3")
    job.write(DOUBLE, output=prefix)
    with ExitStack() as stack:
        parts = [stack.enter_context(job.start("--part", f"{number}/3")) for number in range(3)]
        assert [part.wait(200) for part in parts] == [0, 0, 0]
    assert job.calls()["a"] == 120 and "OK: 60 shards" in cli("verify", prefix).stdout
    assert not s3.find(f"{prefix}/.wdsproc/records")


def test_the_server_stops_and_restarts_in_mid_run(job, bucket, s3_server):
    prefix, s3 = bucket
    s3.put(str(write_numbered(job.raw, [4] * 16)), f"{prefix}/raw", recursive=True)
    steps = {"a": counting("Scale", tag="a", pause=0.3)}
    with job.write(steps, input=f"{prefix}/raw", output=f"{prefix}/out").start() as run:
        wait_until(lambda: len(s3.glob(f"{prefix}/out/*.tar")) >= 3)
        s3_server.kill()
        assert run.poll() is None
        s3_server.start()
        if run.wait(400):
            job.cli()
    assert "OK: 16 shards, 64 samples" in cli("verify", f"{prefix}/out").stdout
    job.write(steps).run()
    assert shard_bytes(s3, f"{prefix}/out") == job.shard_bytes()
