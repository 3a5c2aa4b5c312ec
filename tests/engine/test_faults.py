"""Real processes are interrupted, killed and starved."""

import random
import shutil
import signal
import subprocess
import time

import pytest

import wdsproc
from helpers import COMMAND, Job, cli, counting, is_running, wait_until, write_numbered, write_tar
from wdsproc import RunFailed, WdsprocError

# Stuck in C code that holds the interpreter's lock, with a child process of its own.
STUCK = """
    import ctypes, os, subprocess
    def step(batch):
        if os.path.exists("stick"):
            for pid in (subprocess.Popen(["sleep", "600"]).pid, os.getpid()):
                open(f"pid.{pid}", "w").close()
            ctypes.PyDLL(None).sleep(600)
        return batch
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_blocks_nobody(job, stop):
    write_numbered(job.raw, [2, 2, 2])
    (job.folder / "stick").touch()
    with job.own(STUCK).start("--workers", "2") as process:
        wait_until(lambda: len(job.pids()) == 4)
        with pytest.raises(WdsprocError, match="another run is writing"):
            job.run()
        process.send_signal(stop)
        _, stderr = process.communicate(timeout=20)
    assert process.returncode == (-stop if stop == signal.SIGKILL else 128 + stop) and "Traceback" not in stderr
    wait_until(lambda: not any(map(is_running, job.pids())), seconds=20)
    (job.folder / "stick").unlink()
    assert job.run().n_out == 6
    assert not list(job.out.rglob("*.tmp"))


def test_readers_refuse_an_unfinished_dataset_and_inspect_shows_how_far_it_got(job):
    write_numbered(job.raw, [2, 2])
    (job.raw / "s2.tar").write_bytes(b"junk")
    job.write({"s": counting("sieve", tag="s", rejected=[1])}).cli(status=1)
    for read in (
        lambda: wdsproc.ShardDataset(job.out),
        lambda: wdsproc.ShardDataset(job.out / "s0.tar"),
        lambda: wdsproc.ShardDataset(job.raw / "s0.tar", join=[job.out]),
        lambda: wdsproc.tlt12.TraversalWebDataset(f"{job.out}/*.tar"),
        lambda: job.run(input=job.out, output=job.folder / "next"),
    ):
        with pytest.raises(WdsprocError, match="is unfinished"):
            read()
    assert "is unfinished" in cli("verify", job.out, status=1).stderr
    assert "is unfinished" in cli("reshard", job.out, job.folder / "next", status=1).stderr
    shown = cli("inspect", job.out).stdout
    for words in ("UNFINISHED", "2 of 3 shards done", "failed: s2: this is not a tar", "0001", "holds NaN"):
        assert words in shown


def test_a_worker_that_dies_once_is_replaced(job):
    write_numbered(job.raw, [2, 2, 2])
    source = """
        import os
        def step(batch):
            if batch[0][0] == 2 and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), 9)
            return batch
    """
    assert job.own(source).run().n_out == 6 and (job.folder / "died").exists()


@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [("os.abort()", {}, r"died \(Abort"), ("time.sleep(600)", {"shard_timeout": 2.5}, "longer than --shard-timeout")],
)
def test_a_shard_that_always_kills_or_hangs_is_named_and_its_neighbours_finish(job, fault, options, message):
    write_numbered(job.raw, [2, 2, 2, 2])
    source = f"""
        import os, resource, time
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def step(batch):
            if batch[0][0] == 2:
                open(f"pid.{{os.getpid()}}", "w").close()
                {fault}
            return batch
    """
    with pytest.raises(RunFailed, match=rf"s1\.tar: .*{message}.* 3 attempts"):
        job.own(source).run(**options)
    assert list(job.shard_bytes()) == ["s0.tar", "s2.tar", "s3.tar"]
    assert len(job.pids()) == 3 and not any(map(is_running, job.pids()))


def test_out_of_memory_halves_the_batch_and_goes_on(job):
    write_numbered(job.raw, [20, 20])
    source = """
        import torch
        def step(batch):
            for x in batch:
                x += 1
            if len(batch) > 5:
                open("calls.log", "a").write(f"{len(batch)}\\n")
                raise torch.OutOfMemoryError("CUDA out of memory")
            return [[x[0], len(batch)] for x in batch]
    """
    job.own(source, options={"batch_size": 16}).run()
    assert [value.tolist() for value in job.arrays().values()] == [[n + 1, 4] for n in range(40)]
    assert job.calls() == {"16": 1, "8": 1}


def test_out_of_memory_on_a_single_sample_fails_the_shard(job):
    write_numbered(job.raw, [2])
    with pytest.raises(RunFailed, match="key 0000, step new: RuntimeError: CUDA out of memory"):
        job.own("def step(batch): raise RuntimeError('CUDA out of memory')", max_rejects="100%").run()


def test_an_input_that_changes_under_the_run_fails_its_shard(job):
    write_numbered(job.raw, [2])
    with pytest.raises(RunFailed, match="changed while it was being read"):
        job.own("def step(batch):\n    open('raw/s0.tar', 'ab').write(bytes(512))\n    return batch").run()


def test_a_full_disk_is_a_clear_error(job):
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=300k none out"
    job.out.mkdir()
    if not shutil.which("unshare") or subprocess.run([*small_disk, mount], cwd=job.folder).returncode:
        pytest.skip("cannot mount a small file system")
    for shard in range(2):
        write_tar(job.raw / f"s{shard}.tar", {"a.txt": b"x" * 200_000})
    job.own("def step(keys): return keys", "__key__")
    script = f'{mount}; "$@"; echo "status $?"; find out -name "*.tmp"; mount -o remount,size=2m out; "$@"'
    command = [*small_disk, script, "sh", *COMMAND, "run", "recipe.yaml"]
    result = subprocess.run(command, cwd=job.folder, capture_output=True, text=True)
    assert "the disk is full" in result.stderr and "Traceback" not in result.stderr
    assert "status 1" in result.stdout and ".tmp" not in result.stdout and "2 in = 2 out" in result.stdout


@pytest.mark.slow
def test_runs_killed_at_random_moments_end_with_the_same_bytes(tmp_path):
    """Each kill comes after a random number of changes to the output folder, so it lands in the work itself."""
    rng = random.Random(0)
    raw = write_numbered(tmp_path / "raw", [6, 3, 8, 5, 7, 4])
    a, b = counting("Scale", tag="a", batch_size=2, pause=0.004), counting("Scale", "a.npy", tag="b")
    recipes = [
        {"a": a, "s": counting("sieve", tag="s", filtered=[6, 7, 8], rejected=[12])},
        {"a": a, "s": counting("sieve", tag="s", filtered=[0], rejected=[20]), "b": b},
        {"a": a | {"factor": 3}, "b": b},
    ]
    unbroken = [Job(tmp_path / f"unbroken{n}").write(steps, input=str(raw)) for n, steps in enumerate(recipes)]
    whole = set()
    for job in unbroken:
        job.run()
        whole |= job.shard_bytes().items()

    def listing():
        try:
            return sorted(job.out.rglob("*"))
        except FileNotFoundError:
            return None

    kills = [0] * len(recipes)
    for attempt in range(40):
        if min(kills) >= 7:
            break
        job = Job(tmp_path / f"killed{attempt}")
        for number, steps in enumerate(recipes):
            job.write(steps, input=str(raw))
            for _ in range(2):
                with job.start("--workers", str(rng.choice([1, 2]))) as process:
                    changes, seen = rng.randrange(2, 30), listing()
                    while changes and process.poll() is None:
                        before, seen = seen, listing()
                        changes -= before != seen
                        time.sleep(0.0002)
                    process.kill()
                    process.communicate()
                assert job.shard_bytes().items() <= whole
                has_info = (job.out / "dataset_info.json").exists()
                if has_info and job.info()["complete"]:
                    assert (job.info(), job.shard_bytes()) in [(it.info(), it.shard_bytes()) for it in unbroken]
                else:
                    kills[number] += 1
            job.run()
            assert (job.shard_bytes(), job.info()) == (unbroken[number].shard_bytes(), unbroken[number].info())
            assert job.rejected() == unbroken[number].rejected()
    assert min(kills) >= 7
