"""A run never redoes work and never loses any. The steps log each sample that they really encode."""

import json
import os
import shutil

import numpy as np
import pytest

from helpers import Job, cli, counting, numbered, read_tar, snapshot, write_numbered, write_tar
from wdsproc import RunFailed, UsageError
from wdsproc.engine.recipe.fingerprints import resolve_steps
from wdsproc.engine.recipe.recipe import load_recipe
from wdsproc.steps.base import Upstream
from wdsproc.steps.pins import Pins

A, C = counting("Scale", tag="a"), counting("Scale", tag="c", factor=5)
B = counting("Scale", "a.npy", tag="b")  # It depends on A.
ALL = {"a": A, "b": B, "c": C}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("finished"))
    write_numbered(job.raw, [4, 3, 5])
    job.write(ALL).run()
    assert job.calls() == encodes(a=12, b=12, c=12)
    return job.folder


@pytest.fixture
def done(finished, tmp_path):
    """A copy of a finished job, which must itself need no work."""
    job = Job(shutil.copytree(finished, tmp_path / "job"))
    assert not job.run().workers
    return job


def encodes(**counts):
    return counts | {f"load {tag}": 1 for tag in counts}


def update(job, **options):
    """Run, require the very result of a run from nothing, and give what was encoded."""
    job.run(**options)
    calls = job.calls()
    shutil.rmtree(fresh := job.folder / "fresh", ignore_errors=True)
    job.run(output=fresh)
    job.calls()
    visible = [{path.name: path.read_bytes() for path in folder.glob("[!.]*")} for folder in (job.out, fresh)]
    assert visible[0] == visible[1]
    assert not job.run().workers
    return calls


def why(job, **options):
    return job.run(dry_run=True, **options).reasons[job.out]


def test_a_rerun_touches_nothing(done):
    before = snapshot(done.out)
    assert "Nothing to do" in done.cli().stdout
    assert snapshot(done.out) == before and done.calls() == {}


def test_adding_a_step_runs_only_that_step(done):
    done.write({"d": counting("Scale", tag="d"), **ALL, "e": counting("Scale", "b.npy", tag="e")})
    assert why(done) == {"d: new step": 3, "e: new step": 3}
    assert update(done) == encodes(d=12, e=12)


def test_changing_a_step_reruns_it_and_its_dependants(done):
    done.write(ALL | {"a": A | {"factor": 3}})
    before = snapshot(done.out)
    assert done.cli("--dry-run").stdout.splitlines()[1:] == [
        "  a: factor changed, 3 of 3 shards",
        "  b: a step that it reads changed, 3 of 3 shards",
        "Results:",
        "  a  0 reused, 12 to compute",
        "  b  0 reused, 12 to compute",
        "  c  12 reused, 0 to compute",
    ]
    assert snapshot(done.out) == before
    assert update(done) == encodes(a=12, b=11)  # Three times zero is the same as twice zero.


def test_removing_renaming_and_reordering_steps_encodes_nothing(done):
    assert update(done.write({"c": C, "a": A})) == {}
    assert not any(name.endswith("b.npy") for name in done.members())
    assert update(done.write({"z": C, "a": A})) == {}
    assert done.arrays("z.npy")["0002"].tolist() == [10] * 3
    assert update(done.write({})) == {}
    assert done.members() == numbered(range(12))


def test_batch_size_device_and_paths_are_not_changes(done, tmp_path):
    shutil.copy(A["use"].partition(":")[0], tmp_path / "elsewhere.py")
    done.write(ALL | {"a": A | {"batch_size": 2, "use": f"{tmp_path}/elsewhere.py:Scale", "dtype": "float32"}})
    assert not done.run(workers=2).workers


@pytest.mark.slow
def test_the_content_of_weights_and_code_is_what_counts(job):
    write_numbered(job.raw, [3])
    np.save(job.folder / "w.npy", 2)
    assert update(job.write({"w": counting("Scale", tag="w", weights="w.npy", depends=["w.npy"])})) == encodes(w=3)
    (job.folder / "w.npy").rename(job.folder / "v.npy")
    assert update(job.write({"w": counting("Scale", tag="w", weights="v.npy", depends=["v.npy"])})) == {}
    np.save(job.folder / "v.npy", 3)
    assert update(job) == encodes(w=3)

    for value, options, expected in ((1, {}, 1), (2, {}, 2), (3, {"version": 1}, 3), (4, {"version": 1}, 3)):
        job.own(f"def step(batch): return [{value}] * len(batch)", options=options).run()
        assert job.arrays()["0000"] == expected


def test_a_file_edited_during_the_run_is_not_loaded_under_the_old_key(job):
    write_numbered(job.raw, [1])
    job.code("def step(batch):\n    open('second.py', 'a').write('# edited')\n    return batch", "first.py")
    job.code("def step(batch): return batch", "second.py")
    with pytest.raises(UsageError, match="step file changed after the run began"):
        job.write({name: {"use": f"{name}.py:step", "from": "x.npy"} for name in ("first", "second")}).run()


def test_only_a_new_or_changed_shard_is_processed(done):
    untouched = {name: (done.out / name).stat().st_mtime_ns for name in ("s0.tar", "s2.tar")}
    write_tar(done.raw / "s1.tar", numbered([20, 21, 22]))  # As large as before.
    write_tar(done.raw / "s3.tar", numbered([30, 31]))
    assert why(done) == {"input changed": 1, "new input": 1}
    assert update(done) == encodes(a=5, b=5, c=5)
    assert untouched == {name: (done.out / name).stat().st_mtime_ns for name in untouched}


def test_a_touched_moved_or_renamed_shard_is_not_encoded(done):
    done.touch(done.raw / "s1.tar")
    done.touch(done.out / "s2.tar")
    assert not done.run().workers
    moved = done.raw.rename(done.folder / "moved")
    assert not done.write(ALL, input="moved").run().workers
    (moved / "s1.tar").rename(moved / "t1.tar")
    assert update(done) == {}
    assert list(done.shard_bytes()) == ["s0.tar", "s2.tar", "t1.tar"]
    write_tar(moved / "s0.tar", numbered([40]))
    assert update(done) == encodes(a=1, b=1, c=1)


def test_a_missing_or_cut_output_is_rebuilt(done):
    (done.out / "s0.tar").unlink()
    (done.out / "s1.tar").write_bytes((done.out / "s1.tar").read_bytes()[:-2048])
    assert update(done) == encodes(a=4, b=4, c=5)  # The cut took only the last member of s1.
    (done.out / "dataset_info.json").unlink()
    shutil.rmtree(done.out / ".wdsproc/indexes")
    assert update(done) == {}
    assert update(done.write({"a": A})) == {}


def corrupt_quietly(path):
    """Change one stored value, and leave the size and time as they were."""
    status, data = path.stat(), path.read_bytes()
    at = data.rindex(b"NUMPY") + 128
    path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_damaged_result_is_not_carried_into_an_update(done):
    corrupt_quietly(done.out / "s1.tar")
    assert update(done.write({"a": A, "c": C})) == encodes(c=1)


def test_verify_finds_quiet_damage_and_repair_has_it_rebuilt(done):
    assert "OK: 3 shards, 12 samples" in cli("verify", done.out).stdout
    corrupt_quietly(done.out / "s1.tar")
    assert "s1.tar: its checksum is" in cli("verify", done.out, status=1).stdout
    assert not done.run().workers
    assert "Marked 1 shard" in cli("verify", done.out, "--repair", status=1).stdout
    assert "2 of 3 shards done" in cli("inspect", done.out).stdout
    assert update(done) == encodes(c=1)


@pytest.mark.slow
def test_dropped_samples_stay_out_until_the_step_that_dropped_them_changes(job):
    write_numbered(job.raw, [5, 1])
    sieve = counting("sieve", tag="s", filtered=[1, 5], rejected=[2])
    assert update(job.write({"a": A, "s": sieve, "c": C})) == encodes(a=6, c=3) | {"s": 6}
    assert update(job.write({"a": A, "s": sieve, "c": C, "b": B})) == encodes(b=3)
    assert (job.info()["n_filtered"], job.info()["n_rejected"], list(job.rejected())) == (2, 1, ["0002"])
    assert update(job.write({"a": A, "s": sieve | {"rejected": [], "filtered": [0]}, "c": C})) == encodes(a=3, c=3) | {
        "s": 6
    }
    assert list(job.arrays("c.npy")) == ["0001", "0002", "0003", "0004", "0005"]
    assert not list((job.out / ".wdsproc/rejects").iterdir())
    assert update(job.write({"a": A, "c": C})) == encodes(a=1, c=1)


def test_a_shard_that_becomes_empty_is_removed(done):
    assert update(done.write(ALL | {"s": counting("sieve", tag="s", filtered=[4, 5, 6])})) == {"s": 12}
    assert list(done.shard_bytes()) == ["s0.tar", "s2.tar"]


@pytest.mark.slow
def test_a_lower_max_rejects_and_a_higher_limit_are_noticed(job):
    write_tar(job.raw / "s.tar", {"a.txt": b"a", "b.txt": b"b" * 50})
    job.write({"a": counting("Scale", "txt", tag="a")})
    limited = {"env": os.environ | {"WDSPROC_MAX_MEMBER_BYTES": "10"}}
    assert "1 out + 0 filtered + 1 rejected" in job.cli(**limited).stdout
    job.write({"a": counting("Scale", "txt", tag="a")}, max_rejects=0)
    assert "set WDSPROC_MAX_MEMBER_BYTES to raise it" in job.cli(status=1, **limited).stderr
    job.calls()
    assert update(job) == encodes(a=1)


def test_force_redoes_everything(done):
    assert update(done, force=True) == encodes(a=12, b=12, c=12)


def test_keep_changes_without_encoding(done):
    assert update(done.write(ALL, keep=["txt"])) == {}
    assert list(read_tar(done.out / "s0.tar"))[:4] == ["0000.txt", "0000.a.npy", "0000.b.npy", "0000.c.npy"]
    assert update(done.write(ALL, keep=[])) == {}
    assert {name[5:] for name in done.members()} == {"a.npy", "b.npy", "c.npy"}
    assert update(done.write(ALL)) == {}


def test_a_sample_that_keep_leaves_empty_is_counted(job, capsys):
    write_tar(job.raw / "s.tar", {"a.txt": b"", "b.jpg": b""})
    assert job.write({}, keep=["txt", "jpeg"]).run().n_rejected == 1
    assert "no field matches 'jpeg'" in capsys.readouterr().err


def test_the_inputs_steps_are_passed_on_with_their_fields(done):
    second = Job(done.folder / "second")
    second.write({"d": counting("Scale", "b.npy", tag="d")}, input=str(done.out), keep=["a.npy"]).run()
    assert list(second.info()["fields"]) == ["a.npy", "d.npy"]
    assert second.info()["steps"].keys() == {"a", "d"} and second.info()["steps"]["a"] == done.info()["steps"]["a"]


@pytest.mark.parametrize("sizes", [[4, 3], [4, 3, 5]])
def test_pointing_the_recipe_at_val_does_not_destroy_train(done, sizes):
    for shard, size in enumerate(sizes):  # With the sizes and times of the shards in raw/.
        path = write_tar(done.folder / f"val/s{shard}.tar", numbered(range(100 * shard + 50, 100 * shard + 50 + size)))
        shutil.copystat(done.raw / path.name, path)
    before = snapshot(done.out)
    for flags in ([], ["--force"]):
        assert "s0, s1" in done.cli("--input", done.folder / "val", *flags, status=2).stderr
    assert "would discard s0, s1, s2" in str(done.write(ALL, input="val").run(dry_run=True, prune=True))
    assert snapshot(done.out) == before
    assert update(done, prune=True) == encodes(a=sum(sizes), b=sum(sizes), c=sum(sizes))


def test_a_vanished_shard_needs_prune(done):
    (done.raw / "s1.tar").unlink()
    with pytest.raises(UsageError, match=r"s1: no longer in the input.*--prune"):
        done.run()
    assert update(done, prune=True) == {}
    assert done.info()["n_samples"] == 9


def test_a_pipe_is_identified_by_its_text(job):
    write_numbered(job.raw, [2])
    assert update(job.write({"a": A}, input="pipe:cat raw/s0.tar")) == encodes(a=2)
    assert update(job.write({"a": A, "c": C}, input="pipe:cat raw/s0.tar")) == encodes(c=2)
    with pytest.raises(UsageError, match="made from another pipe"):
        job.write({"a": A}, input="pipe:cat ./raw/s0.tar").run()


def test_someone_elses_shard_in_the_output_is_refused(done):
    write_tar(done.out / "theirs.tar", numbered([0]))
    with pytest.raises(UsageError, match=r"did not write: theirs\.tar"):
        done.run(prune=True)


def test_three_failures_in_a_row_stop_the_run_but_not_the_next(job):
    write_numbered(job.raw, [1] * 12)
    for shard in range(3):
        (job.raw / f"s{shard}.tar").write_bytes(b"junk")
    with pytest.raises(RunFailed, match="three in a row stopped the run"):
        job.write({"a": A | {"pause": 0.1}}).run()
    assert len(job.shard_bytes()) < 9
    with pytest.raises(RunFailed, match="3 shards failed"):
        job.run()
    assert len(job.shard_bytes()) == 9


def test_the_first_runs_precision_and_revision_are_reused(job, monkeypatch):
    steps = load_recipe(job.write({"t": {"use": "text", "from": "txt", "model": "owner/model"}}).recipe).steps
    monkeypatch.setattr("wdsproc.steps.pins._resolve_revision", lambda *_: "monday")
    (first,) = resolve_steps(steps, on_gpu := Pins({}, lambda: True), Upstream())
    monkeypatch.setattr("wdsproc.steps.pins._resolve_revision", lambda *_: "tuesday")
    (resumed,) = resolve_steps(steps, Pins(json.loads(json.dumps(on_gpu.used)), lambda: False), Upstream())
    (unpinned,) = resolve_steps(steps, Pins({}, lambda: False), Upstream())
    assert (resumed.fingerprint, resumed.step.precision, resumed.step.revision) == (
        first.fingerprint,
        "bfloat16",
        "monday",
    )
    assert (unpinned.step.precision, unpinned.step.revision) == (
        "float32",
        "tuesday",
    ) and unpinned.fingerprint != first.fingerprint


@pytest.mark.parametrize("loses_state", [False, True])
def test_a_forced_run_that_fails_is_finished_by_a_plain_one(job, loses_state):
    write_numbered(job.raw, [1, 1])
    source = """
        def step(batch):
            value = int(open("value").read())
            if value < 0 and batch[0][0]:
                raise OSError(5, "the disk hiccups")
            return [abs(value)]
    """
    (job.folder / "value").write_text("1")
    job.own(source).run()
    (job.folder / "value").write_text("-2")
    with pytest.raises(RunFailed):
        job.run(force=True)
    if loses_state:
        (job.out / ".wdsproc/run.json").unlink()
    (job.folder / "value").write_text("2")
    assert job.run().encoded == {"new": 1} and job.arrays() == {"0000": 2, "0001": 2}
    assert not job.run().workers


def test_a_new_filter_comes_before_an_old_rejection(job):
    write_numbered(job.raw, [4])
    picky = counting("sieve", tag="p", rejected=[0, 1])
    job.write({"a": A, "p": picky}, max_rejects=2).run()
    job.calls()
    steps = {"a": A, "f": counting("sieve", tag="f", filtered=[0]), "p": picky}
    assert update(job.write(steps, max_rejects=1)) == {"f": 4}
    assert (job.info()["n_filtered"], list(job.rejected())) == (1, ["0001"])
    assert update(job.write({"a": A, "b": B} | steps, max_rejects=1)) == encodes(a=1, b=3)


def test_versioned_files_and_reordered_mappings_are_told_apart(job):
    write_numbered(job.raw, [1])
    for name in "ab":
        job.code(f"def step(batch, names): return ['{name}' + ''.join(names)]", f"{name}.py")
    for name, names, expected in (("a", "xy", b"axy"), ("b", "xy", b"bxy"), ("b", "yx", b"byx")):
        job.write({"new": {"use": f"{name}.py:step", "from": "txt", "version": 1, "names": dict.fromkeys(names)}}).run()
        assert job.members()["0000.new.txt"] == expected
