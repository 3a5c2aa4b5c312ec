"""`--part`: several runs on one output."""

from contextlib import ExitStack

import pytest

from helpers import Job, cli, counting, numbered, wait_until, write_numbered, write_tar
from wdsproc import UsageError, WdsprocError
from wdsproc.engine.planning.parts import NodeShare, Part

SIZES = [3, 1, 4, 1, 5, 2, 6]
DOUBLE = {"a": counting("Scale", tag="a")}


@pytest.fixture
def job(job):
    write_numbered(job.raw, SIZES)
    return job.write(DOUBLE)


def test_parts_at_once_give_one_runs_dataset(job, tmp_path_factory):
    alone = Job(tmp_path_factory.mktemp("alone")).write(DOUBLE, input=str(job.raw))
    alone.run()
    with ExitStack() as stack:
        parts = [stack.enter_context(job.start("--part", f"{number}/3")) for number in range(3)]
        assert [part.wait(60) for part in parts] == [0, 0, 0]
    assert job.calls() == {"a": sum(SIZES), "load a": 3}
    assert job.shard_bytes() == alone.shard_bytes() and job.info() == alone.info()
    assert not job.run(part="1/3").workers and job.info()["complete"]


def test_another_count_or_none_finishes_the_rest(job):
    assert not job.run(part="0/3").outputs[0].complete and list(job.shard_bytes()) == ["s0.tar", "s3.tar", "s6.tar"]
    assert "3 of 7 shards done" in cli("inspect", job.out).stdout
    assert job.run(part="1/2").encoded == {"a": 1 + 2} and not job.info()["complete"]
    assert not job.run(part="20/21").workers
    assert job.run().encoded == {"a": 4 + 5} and job.info()["n_samples"] == sum(SIZES)


def test_a_part_with_another_recipe_is_refused(job):
    job.run(part="0/2")
    before = job.shard_bytes()
    job.write({"a": counting("Scale", tag="a", factor=3)})
    with pytest.raises(UsageError, match=r"recipe differs .*: step a changed"):
        job.run(part="1/2")
    write_tar(job.raw / "s7.tar", numbered([99]))
    with pytest.raises(UsageError, match="the input changed"):
        job.write(DOUBLE).run(part="1/2")
    assert job.shard_bytes() == before
    assert [job.run(part=f"{n}/2", new_recipe=True).outputs[0].complete for n in (0, 1)] == [False, True]
    job.write(DOUBLE | {"b": counting("Scale", tag="b")})  # A finished dataset takes a new recipe.
    assert [set(job.run(part=f"{n}/2").encoded) for n in (0, 1)] == [{"b"}, {"b"}] and job.info()["complete"]


def test_a_late_part_of_the_old_recipe_does_not_call_an_update_finished(job):
    job.run()
    with job.write({"a": counting("Scale", tag="a", pause=60)}).start("--part", "0/2"):
        wait_until(lambda: not job.info()["complete"])
        with pytest.raises(UsageError, match="recipe differs"):
            job.write(DOUBLE).run(part="1/2")


def test_updates_by_parts(job):
    job.run()
    for shard in job.raw.iterdir():
        job.touch(shard)
    write_tar(job.raw / "s0.tar", numbered([50]))
    (job.raw / "s6.tar").unlink()
    assert [job.run(part=f"{n}/2", prune=True).encoded for n in (0, 1)] == [{"a": 1}, {}]
    assert job.info()["n_samples"] == 14 and len(job.shard_bytes()) == 6
    assert sum(job.run(part=f"{n}/2", force=True).encoded["a"] for n in (0, 1)) == 14
    assert not job.run().workers and cli("verify", job.out)


def test_a_part_leaves_the_others_files_and_locks_alone(job):
    job.write({"a": counting("Scale", tag="a", pause=60)})
    with job.start("--part", "0/2"):
        wait_until((job.folder / "calls.log").exists)
        (theirs := job.out / ".wdsproc/tmp/part-0-of-2/being-written").write_text("")
        for options in ({}, {"part": "0/2"}):
            with pytest.raises(WdsprocError, match="another run is writing"):
                job.run(**options)
        assert not job.run(part="8/9").workers and theirs.exists()


ARRAY = {
    "SLURM_ARRAY_TASK_ID": "3",
    "SLURM_ARRAY_TASK_MIN": "1",
    "SLURM_ARRAY_TASK_MAX": "4",
    "SLURM_ARRAY_TASK_COUNT": "4",
}
BATCH_SCRIPT = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}


def test_auto():
    assert Part.parse("auto", ARRAY | BATCH_SCRIPT) == Part(2, 4)
    assert Part.parse("auto", {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3"}) == Part(2, 3)
    assert Part.parse("auto", TORCHRUN) == Part(5, 8, NodeShare(1, 4))
    assert Part.parse("auto", ARRAY | TORCHRUN) == Part(21, 32, NodeShare(1, 4))
    for text, environment, message in (
        ("auto", ARRAY | {"SLURM_ARRAY_TASK_MAX": "9"}, "has gaps"),
        ("auto", BATCH_SCRIPT, "needs a Slurm array"),
        ("3/3", {}, "from 0 to N - 1"),
    ):
        with pytest.raises(UsageError, match=message):
            Part.parse(text, environment)
