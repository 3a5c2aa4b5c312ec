"""A device that fails or runs out of memory, and the memory that results take."""

import subprocess
import sys
from pathlib import Path

import pytest

from helpers import write_numbered
from wdsproc import RunFailed

# As with a real one, every later call in that process fails too.
STICKY = """
    import os
    is_broken = False
    def step(batch):
        global is_broken
        open(f"pid.{os.getpid()}", "w").close()
        if batch[0][0] == 6 and not os.path.exists("mended"):
            is_broken = True
            open("MARK", "w").close()
        if is_broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return batch
"""


def test_after_a_sticky_error_a_new_worker_does_the_shard_again(job):
    write_numbered(job.raw, [2] * 20)
    stderr = job.own(STICKY.replace("MARK", "mended")).cli().stderr
    assert "s3.tar: key 0006 and the 1 after it, step new: RuntimeError: CUDA error" in stderr
    assert [value[0] for _, value in sorted(job.arrays().items())] == list(range(40)) and len(job.pids()) == 2


def test_a_shard_that_always_breaks_the_device_fails_alone(job):
    write_numbered(job.raw, [2] * 8)
    with pytest.raises(RunFailed, match=r"s3\.tar: .*CUDA error.* 3 attempts") as raised:
        job.own(STICKY, max_rejects="100%").run()
    assert len(raised.value.summary.failures) == 1 and len(job.shard_bytes()) == 7


@pytest.mark.parametrize("message", ["CUDA out of memory", "GET was unable to find an engine to execute this"])
def test_the_batch_size_comes_back_after_one_large_sample(job, message):
    write_numbered(job.raw, [64])
    source = f"""
        def step(batch):
            if len(batch) > 1 and any(x[0] == 1 for x in batch):
                raise RuntimeError("{message}")
            return [len(batch)] * len(batch)
    """
    job.own(source, options={"batch_size": 8}).run()
    sizes = [int(size) for size in job.arrays().values()]
    assert len(sizes) == 64 and sizes[:8] == [1] * 8 and sizes[-32:].count(8) >= 24


def test_large_results_do_not_pile_up(job):
    write_numbered(job.raw, [40])
    source = """
        import atexit
        from bench.steps import peak_megabytes
        before = peak_megabytes()
        atexit.register(lambda: open("growth", "w").write(str(peak_megabytes() - before)))
        def step(batch):
            return [np.ones(25_000_000, np.uint8)]
    """
    assert job.own(source, options={"batch_size": 1}).run().n_out == 40
    assert float((job.folder / "growth").read_text()) < 12 * 25
    (job.out / "s0.tar").unlink()  # It takes a gigabyte.


def test_a_step_may_use_one_buffer_for_every_call(job):
    write_numbered(job.raw, [200])
    source = """
        buffer = np.zeros((2, 3))
        def step(batch):
            buffer[:] = batch
            return buffer
    """
    job.own(source, options={"batch_size": 2}).run()
    assert [value[0] for value in job.arrays().values()] == list(range(200))


@pytest.mark.slow
def test_a_failed_shard_does_not_end_the_other_parts_under_torchrun(job):
    write_numbered(job.raw, [2] * 6)
    (job.raw / "s5.tar").write_bytes(b"junk")
    source = """
        import os, time
        def step(batch):
            if os.environ["ROLE_RANK"] == "0":
                time.sleep(4)
            return batch
    """
    job.own(source)
    torchrun = [
        Path(sys.executable).with_name("torchrun"),
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = [*torchrun, "-m", "wdsproc", "run", job.recipe, "--part", "auto", "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 1 and "It waits for the other parts" in result.stderr, result.stderr
    assert list(job.shard_bytes()) == [f"s{number}.tar" for number in range(5)]
