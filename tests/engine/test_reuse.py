"""Results follow the sample. The steps log each sample that they really encode."""

import io
import json
import random
import shutil
import tarfile

import fsspec
import numpy as np
import pytest

from helpers import (
    ROOT,
    Job,
    as_first_release,
    counting,
    npy,
    numbered,
    picture,
    read_tar,
    snapshot,
    visible,
    write_tar,
)
from helpers import encoded as jpeg_of
from wdsproc import RunFailed, UsageError
from wdsproc.analysis.verify import verify
from wdsproc.convert.reshard import reshard
from wdsproc.convert.writer import ShardLimits
from wdsproc.engine.reuse.index import TableFile
from wdsproc.format.storage import remote

pytestmark = pytest.mark.usefixtures("worker_in_process")

# `latent` stands for a VAE on the picture `x`, and `text` for a text encoder.
STEPS = {
    "latent": counting("Scale", tag="latent"),
    "text": counting("Scale", "txt", tag="text"),
    "score": counting("Scale", "latent.npy", tag="score"),
}
EVERYTHING = {"latent": 12, "text": 12, "score": 12}


def write_shards(folder, groups, stem="s", changes=None):
    shutil.rmtree(folder, ignore_errors=True)
    for number, group in enumerate(groups):
        members = numbered(group)
        write_tar(folder / f"{stem}{number}.tar", {name: (changes or {}).get(name, members[name]) for name in members})


def shuffled(numbers, n_shards):
    order = random.Random(0).sample(list(numbers), len(numbers))
    return [order[start::n_shards] for start in range(n_shards)]


def encoded(job, **options):
    """What a run really encodes. It must say the same itself, foretell it, and equal a run from nothing."""
    job.calls()
    before = snapshot(job.out)
    foretold = job.run(dry_run=True, **options)
    assert snapshot(job.out) == before
    summary = job.run(**options)
    calls = job.calls()
    counts = {tag: count for tag, count in calls.items() if not tag.startswith("load")}
    assert {tag.removeprefix("load ") for tag in calls} == counts.keys()
    assert sum(count for name, count in summary.computed.items() if name != "good") == sum(counts.values())
    assert foretold.reused <= summary.reused and foretold.computed >= summary.computed
    shutil.rmtree(fresh := job.folder / "fresh", ignore_errors=True)
    job.run(output=fresh, force=True)
    assert job.shard_bytes() == {name: data for name, data in visible(fresh).items() if name.endswith(".tar")}
    assert (
        job.info()["steps"] == json.loads((fresh / "dataset_info.json").read_text())["steps"] and verify(job.out).is_ok
    )
    assert not job.run().workers
    stems = [path.stem for path in job.out.glob(".wdsproc/results/*")]
    assert len(stems) == len(set(stems)) and set(stems) <= {path.stem for path in job.raw.glob("*.tar")}
    assert not list(job.out.glob(".wdsproc/replaced")) and not list(job.out.glob(".wdsproc/borrowed"))
    return counts


GROUPS = [range(4), range(4, 7), range(7, 12)]
CAPTIONS = {f"{number:04d}.txt": b"a better caption" for number in range(12)}


@pytest.fixture
def done(job):
    write_shards(job.raw, GROUPS)
    assert job.write(STEPS).run().computed == EVERYTHING
    return job


@pytest.fixture(params=["with tables", "from the first release"])
def any_done(request, done):
    if request.param == "from the first release":
        as_first_release(done.out)
    return done


def test_new_captions_cost_only_the_text_step(any_done):
    write_shards(any_done.raw, GROUPS, changes=CAPTIONS)
    assert "  latent  12 reused, 0 to compute\n  text    0 reused, 12 to compute" in str(any_done.run(dry_run=True))
    assert encoded(any_done) == {"text": 12}


def test_one_mended_picture_costs_one_sample(any_done):
    write_shards(any_done.raw, GROUPS, changes={"0005.x.npy": npy(np.ones(3, np.float32))})
    assert encoded(any_done) == {"latent": 1, "score": 1}
    assert any_done.arrays("score.npy")["0005"].tolist() == [4, 4, 4]


def test_samples_are_added_to_and_removed_from_a_shard(any_done):
    write_shards(any_done.raw, [[20, 0, 3, 21], *GROUPS[1:]])
    assert encoded(any_done) == {"latent": 2, "text": 2, "score": 2}


@pytest.mark.parametrize("stem", ["s", "other"])
def test_a_shuffled_reshard_encodes_nothing(any_done, stem):
    write_shards(any_done.raw, shuffled(range(12), 2), stem)
    with pytest.raises(UsageError, match=r"--prune\. That reuses what it can"):
        any_done.run()
    assert encoded(any_done, prune=True) == {}


def test_a_reshard_that_stops_half_way_loses_no_result(any_done):
    write_shards(any_done.raw, groups := shuffled(range(12), 3))
    any_done.calls()
    any_done.run(part="1/3")
    (any_done.raw / "s2.tar").write_bytes(b"junk")
    with pytest.raises(RunFailed):
        any_done.run()
    assert any_done.calls() == {} and len(list(any_done.out.glob(".wdsproc/replaced/*"))) == 2
    write_tar(any_done.raw / "s2.tar", numbered(groups[2]))
    assert encoded(any_done) == {}


def test_new_captions_need_neither_other_shards_tables_nor_a_second_copy_of_the_output(done, monkeypatch):
    read, read_table = [], TableFile.read
    monkeypatch.setattr(TableFile, "read", lambda file: read.append(file.name) or read_table(file))
    write_shards(done.raw, GROUPS, changes=CAPTIONS)
    summary = done.run(part="0/2")
    assert "  latent  9 reused, 0 computed\n  text    0 reused, 9 computed" in str(summary)
    assert len(read) == 2 and not list(done.out.glob(".wdsproc/replaced/*"))


def test_two_datasets_are_merged_from_their_outputs(any_done):
    first = any_done.out.rename(any_done.folder / "first")
    write_shards(any_done.raw, [range(20, 25)], "t")
    any_done.run(output=any_done.folder / "second")
    before = snapshot(first)
    write_shards(any_done.raw, shuffled([*range(12), *range(20, 26)], 4), "merged")
    assert encoded(any_done.write(STEPS, reuse=["first", "second"])) == {"latent": 1, "text": 1, "score": 1}
    assert snapshot(first) == before and any_done.info()["steps"]["latent"]["constants"] == {"factor": 2}


def test_a_renamed_step_and_its_dependant_are_not_even_loaded(any_done):
    steps = {"z": STEPS["latent"], "text": STEPS["text"], "score": STEPS["score"] | {"from": "z.npy"}}
    assert any_done.write(steps).run(dry_run=True).reasons[any_done.out] == {"z: stored results under a new name": 3}
    assert encoded(any_done) == {}
    assert any_done.info()["steps"]["score"]["constants"] == {"factor": 2}


def test_a_dependant_whose_input_comes_out_the_same_does_not_run(any_done):
    assert encoded(any_done.write(STEPS | {"latent": STEPS["latent"] | {"pause": 0.001}})) == {"latent": 12}


def test_equal_keys_with_other_content_never_match(any_done):
    any_done.out.rename(any_done.folder / "old")
    swapped = {"0001.x.npy": numbered([2])["0002.x.npy"], "0002.x.npy": numbered([1])["0001.x.npy"]}
    write_shards(any_done.raw, GROUPS, changes=swapped)
    assert encoded(any_done.write(STEPS, reuse="old")) == {"latent": 2, "score": 2}


def test_the_same_bytes_under_another_extension_are_other_input(job):
    write_tar(job.raw / "s.tar", {"k.txt": b"7"})
    job.own("def step(batch): return [type(value).__name__ for value in batch]", "txt;cls").run()
    write_tar(job.raw / "s.tar", {"k.cls": b"7"})
    job.touch(job.raw / "s.tar")
    assert job.run().encoded == {"new": 1} and job.members()["k.new.txt"] == b"int"


@pytest.mark.parametrize("damaged", ["old/s1.tar", "old/.wdsproc/results/s1.*"])
def test_a_value_is_taken_only_from_bytes_that_pass_their_checksum(done, damaged):
    done.out.rename(done.folder / "old")
    (path,) = done.folder.glob(damaged)
    data = bytearray(path.read_bytes())
    data[data.rindex(b"NUMPY") + 128 if path.suffix == ".tar" else -40] ^= 1
    path.write_bytes(data)
    expected = {"score": 1} if path.suffix == ".tar" else dict.fromkeys(STEPS, 3)
    assert encoded(done.write(STEPS, reuse="old")) == expected


def test_dropped_samples_stay_out_wherever_they_move_until_they_change(job):
    steps = STEPS | {
        "picky": counting("sieve", "score.npy", tag="picky", filtered=[4], rejected=[8]),
        "good": {"use": "filter", "where": "picky > 0 AND text NOT LIKE '%3'"},
    }
    write_shards(job.raw, GROUPS)
    assert job.write(steps).run().n_out == 9
    write_shards(job.raw, groups := shuffled(range(12), 2))
    assert encoded(job, prune=True) == {} and list(job.rejected()) == ["0002"]
    write_shards(job.raw, groups, changes={"0001.txt": b"new", "0003.txt": b"mended"})
    assert encoded(job) == dict.fromkeys([*STEPS, "picky"], 1)  # Sample 1 stays filtered, whatever its caption.
    write_shards(job.raw, groups, changes={"0003.txt": b"mended", "0002.x.npy": npy(np.full(3, 9, np.float32))})
    assert encoded(job) == dict.fromkeys([*STEPS, "picky"], 1) and not job.rejected()


def test_an_old_output_that_kept_no_originals_serves_only_its_own_input(job):
    write_shards(job.raw, GROUPS)
    job.write(STEPS, keep=[]).run()
    as_first_release(job.out)
    job.out.rename(job.folder / "old")
    write_shards(job.raw, [range(4), range(4, 7), range(7, 11)], "renamed")
    # `score` reads only a result, and that was kept.
    assert encoded(job.write(STEPS, reuse="old")) == {"latent": 4, "text": 4}


def test_an_old_output_is_not_trusted_for_a_member_that_it_left_out(job):
    write_tar(job.raw / "s.tar", {"k.first.txt": b"a", "k.second.txt": b"b"})
    steps = {"new": counting("Scale", "first.txt;second.txt", tag="new")}
    job.write(steps, keep=["second.txt"]).run()
    as_first_release(job.out)
    write_tar(job.raw / "s.tar", {"k.second.txt": b"b"})
    job.touch(job.raw / "s.tar")
    assert encoded(job) == {"new": 1} and job.members()["k.new.txt"] == b"bb"


@pytest.mark.parametrize("has_bookkeeping", [True, False])
def test_the_stored_output_of_the_first_release_serves_a_reshard(tmp_path, has_bookkeeping):
    job = Job(shutil.copytree(ROOT / "tests/data/format-1", tmp_path / "job"))
    before, old = job.members(), job.out.rename(job.folder / "old")
    if not has_bookkeeping:
        shutil.rmtree(old / ".wdsproc")
    members = {name: data for path in sorted(job.raw.glob("*.tar")) for name, data in read_tar(path).items()}
    shutil.rmtree(job.raw)
    write_tar(job.raw / "all.tar", members)
    job.recipe.write_text(job.recipe.read_text() + "reuse: old\n")
    summary = job.run()
    # The dropped samples left no members to hash. The counts of `fast` are in the notes.
    assert summary.reused["twice"] == summary.n_out and summary.computed["twice"] == summary.n_in - summary.n_out
    assert summary.computed["fast"] == (0 if has_bookkeeping else summary.n_out)
    assert job.members() == before


def test_a_remote_output_serves_in_few_requests(done, monkeypatch):
    system, address = fsspec.filesystem("memory"), f"memory://{done.folder.name}"
    try:
        done.run(output=f"{address}/old")
        shutil.rmtree(done.out)
        write_shards(done.raw, shuffled(range(12), 2))
        ranges, read_range = [], remote.read_range
        monkeypatch.setattr(remote, "read_range", lambda *given: ranges.append(given) or read_range(*given))
        assert done.write(STEPS, reuse=f"{address}/old").run().reused == EVERYTHING
        assert len(ranges) <= 2 * 3 * 3  # For each new shard, step and old shard.
        assert done.write(STEPS).run(output=f"{address}/old", prune=True).reused == EVERYTHING
        assert read_tar_at(system, f"{address}/old/s1.tar") == read_tar(done.out / "s1.tar")
        assert not system.glob(f"{address}/old/.wdsproc/replaced/*")
    finally:
        system.rm(address, recursive=True)


def read_tar_at(system, address):
    with tarfile.open(fileobj=io.BytesIO(system.cat_file(address))) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def test_samples_that_change_splits_are_found_in_any_of_them(job):
    for split, numbers in (("train", range(8)), ("val", range(8, 12))):
        write_shards(job.raw / split, [numbers])
    job.write(STEPS, splits=["train", "val"], output="old").run()
    for split, numbers in zip(("train", "val"), shuffled(range(12), 2), strict=True):
        write_shards(job.raw / split, [numbers])
    assert job.write(STEPS, splits=["train", "val"], reuse="old").run().reused == EVERYTHING
    assert job.write(STEPS, input=["raw/train"], output="flat", reuse="old").run().computed == {}


def test_force_takes_nothing_from_anywhere(done):
    shutil.copytree(done.out, done.folder / "old")
    write_shards(done.raw, shuffled(range(12), 2))
    assert done.write(STEPS, reuse="old").run(force=True, prune=True).computed == EVERYTHING


def test_a_slip_in_reuse_is_named_before_any_work(done, capsys):
    assert not done.write(STEPS, reuse="nowhere").run().workers
    with pytest.raises(UsageError, match="names the output itself"):
        done.write(STEPS, reuse="out").run()
    done.out.rename(done.folder / "old")
    for address in ("nowhere", "raw"):
        with pytest.raises(UsageError, match=f"{address} is not an output of `wdsproc run`"):
            done.write(STEPS, reuse=address).run()
    assert not done.out.exists()
    done.write(STEPS | {"text": STEPS["text"] | {"dtype": "float16"}}, reuse="old").run(dry_run=True)
    assert "text can take no results from the outputs in `reuse`: dtype changed" in capsys.readouterr().err


def test_reuse_warns_only_of_an_output_that_read_pictures_as_stored(job, capsys):
    write_tar(job.raw / "s.tar", {"k.jpg": jpeg_of(picture(0))})
    steps = {"new": counting("Scale", "jpg", tag="new"), "good": {"use": "filter", "where": "jpg.width > 0"}}
    job.write(steps, output="old").run()
    assert not job.write(steps, reuse="old").run().computed and "upright" not in capsys.readouterr().err
    as_first_release(job.folder / "old")
    job.run(output=job.folder / "other", dry_run=True)
    assert "without turning them upright" in capsys.readouterr().err


def test_a_resharded_output_is_refused_with_the_reason(done):
    reshard(done.out, done.folder / "mixed", ShardLimits())
    with pytest.raises(UsageError, match="`wdsproc reshard` does not copy what they were made from"):
        done.write(STEPS, reuse="mixed", output="new").run()


def test_the_bookkeeping_of_a_result_takes_32_bytes(job):
    write_shards(job.raw, [range(1000)])
    job.write(STEPS).run()
    (table,) = job.out.glob(".wdsproc/results/*")
    assert 32 <= table.stat().st_size / 3000 < 33
