"""`join` in a recipe."""

import shutil

import numpy as np
import pytest

import wdsproc
from helpers import cli, counting, numbered, snapshot, write_numbered, write_tar
from wdsproc import RunFailed, UsageError
from wdsproc.analysis.dedup.command import DedupOptions, dedup
from wdsproc.format.samples.selectors import Selector

pytestmark = pytest.mark.usefixtures("worker_in_process")


def add_on(job, name, step, source="raw"):
    recipe = {"input": job.folder / source, "output": job.folder / name, "keep": [], "steps": {name: step}}
    job.code(
        "def weigh(batch, by=1, without=()):\n    return [None if it[0] in without else by * it[0] for it in batch]"
    )
    wdsproc.run(recipe, device="cpu")


def weights(job, **options):
    return {"use": f"{job.folder}/steps.py:weigh", "from": "x.npy", **options}


def test_samples_that_an_add_on_lacks_are_filtered_and_only_their_shard_is_rebuilt(job):
    write_numbered(job.raw, [4, 4, 4])
    add_on(job, "unique", weights(job, without=[1, 5, 6]))
    summary = job.write({"new": counting("Scale", tag="new")}, join=["unique"]).run()
    assert list(map(int, job.arrays())) == [0, 2, 3, 4, 7, 8, 9, 10, 11]
    assert (job.calls()["new"], summary.n_filtered, summary.outputs[0].n_not_joined) == (9, 3, 3)
    assert not any("unique" in name for name in job.members())
    cli("verify", job.out)
    assert not job.run().workers

    before = snapshot(job.out)
    add_on(job, "unique", weights(job, without=[1, 5, 7]))
    assert "an add-on in `join` changed, 1 of 3" in str(job.run(dry_run=True))
    assert job.run().outputs[0].n_processed == 1
    assert (list(map(int, job.arrays())), job.calls()["new"]) == ([0, 2, 3, 4, 6, 8, 9, 10, 11], 1)
    assert all(snapshot(job.out)[job.out / name] == before[job.out / name] for name in ("s0.tar", "s2.tar"))

    job.write({"new": counting("Scale", tag="new")}).run()
    assert (len(job.arrays()), job.calls()["new"]) == (12, 3)


def test_only_the_steps_that_read_a_changed_add_on_run_again(job):
    write_numbered(job.raw, [6])
    add_on(job, "weight", weights(job))
    steps = {
        "own": counting("Scale", tag="own"),
        "twice": counting("Scale", "weight.npy", tag="twice"),
        "again": counting("Scale", "twice.npy", tag="again"),
        "heavy": {"use": "filter", "where": "again >= 8 AND weight < 5"},
    }
    assert job.write(steps, join="weight").run(try_samples=6).n_out == 3
    job.run()
    assert job.arrays("again.npy") == {"0002": 8, "0003": 12, "0004": 16}
    job.calls()
    add_on(job, "weight", weights(job, by=2))
    job.run()
    assert job.arrays("again.npy") == {"0001": 8, "0002": 16}
    calls = job.calls()
    assert (calls["own"], calls["twice"], calls["again"]) == (2, 5, 5)  # The weight of sample 0 is still 0.


def test_each_split_joins_its_own_folder_and_a_lacking_shard_is_named(job, capsys):
    for split in ("train", "val"):
        write_numbered(job.raw / split, [2, 2])
    job.write({"unique": counting("sieve", tag="sieve", filtered=[2, 3])}, splits=["train", "val"], keep=[])
    job.run(output=job.folder / "unique")
    summary = job.write({}, splits=["train", "val"], join=["unique"]).run()
    assert (summary.n_out, summary.n_filtered) == (4, 4)
    assert "lacks 1 shard, whose samples are all filtered: s1" in capsys.readouterr().err


def test_an_add_on_of_other_data_is_refused(job):
    write_numbered(job.raw, [3, 3])
    add_on(job, "weight", weights(job))
    job.write({}).run(output=job.folder / "copy")
    job.write({"new": counting("Scale", "weight.npy", tag="new")}, join=["weight"])
    job.run(input=job.folder / "copy")
    np.testing.assert_array_equal(list(job.arrays().values()), 2 * np.arange(6))
    shutil.rmtree(job.out)

    write_tar(job.raw / "s1.tar", numbered([5, 4, 3]))
    with pytest.raises(RunFailed, match=r"s1\.tar was made from other data"):
        job.run()
    job.write({}).run(output=job.folder / "copy")
    with pytest.raises(UsageError, match=r"s1\.tar was made from other data"):
        job.write({}, join=["weight"]).run(input=job.folder / "copy")
    with pytest.raises(UsageError, match="not written by"):
        job.write({}, join=["raw"]).run()
    with pytest.raises(UsageError, match="is an add-on"):
        job.write({}, join=["weight"], output="weight").run()


def test_a_damaged_add_on_fails_its_shard(job):
    write_numbered(job.raw, [3])
    add_on(job, "weight", weights(job))
    shard = job.folder / "weight/s0.tar"
    shard.write_bytes(shard.read_bytes().replace(np.float32(2).tobytes(), np.float32(9).tobytes()))
    with pytest.raises(RunFailed, match="not the file that"):
        job.write({}, join=["weight"]).run()


def test_a_run_skips_duplicates_and_refuses_shards_that_dedup_has_not_seen(job, capsys):
    write_tar(job.raw / "s0.tar", numbered([0, 1]) | {"0002.x.npy": numbered([1])["0001.x.npy"]})
    write_tar(job.raw / "s1.tar", numbered([0]))
    add_on(job, "weight", weights(job))
    dedup(job.folder / "weight", job.folder / "unique", Selector("weight.npy"), DedupOptions())
    job.write({"new": counting("Scale", "weight.npy", tag="new")}, join=["weight", "unique"]).run()
    assert job.arrays() == {"0000": 0, "0001": 2}
    assert len(wdsproc.ShardDataset(job.raw, join=[job.folder / "weight", job.folder / "unique"])) == 2

    dedup(job.raw, job.folder / "unique", Selector("x.npy"), DedupOptions())
    assert len(wdsproc.ShardDataset(job.raw / "s1.tar", join=[job.folder / "unique"])) == 0
    assert "shards that are not read here: s0" in capsys.readouterr().err
    write_tar(job.raw / "s1.tar", numbered([7]))
    with pytest.raises(RunFailed, match="made from other data"):
        job.write({}, join=["unique"]).run()
    with pytest.raises(UsageError, match="made from other data"):
        len(wdsproc.ShardDataset(job.raw, join=[job.folder / "unique"]))
    write_tar(job.raw / "s2.tar", numbered([8]))
    for opening in (job.run, lambda: wdsproc.ShardDataset(job.raw, join=[job.folder / "unique"])):
        with pytest.raises(UsageError, match="made without the shards s2"):
            opening()
