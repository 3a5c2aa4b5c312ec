"""A reshard loses no result, whichever change to the output folder it is killed before."""

import os
import subprocess
import sys

import pytest

from helpers import ROOT

# Forks need a process without threads, which pytest's is not.
SCRIPT = """
import itertools, shutil, sys
from pathlib import Path
from helpers import Job, as_first_release, counting, numbered, visible, write_tar
from quick_runs import start

job = Job(Path(sys.argv[1]))
job.write({"a": counting("Scale", tag="a"), "b": counting("Scale", "a.npy", tag="b")})
for stem, numbers in {"s0": [0, 1, 2], "s1": [3, 4, 5], "s2": [6, 7]}.items():
    write_tar(job.raw / f"{stem}.tar", numbered(numbers))
start(job.run)()
if sys.argv[2] == "True":
    as_first_release(job.out)
shutil.copytree(job.out, before := job.folder / "before")
shutil.rmtree(job.raw)
for stem, numbers in {"s0": [7, 3, 0], "s1": [1, 6, 4], "t": [5, 2]}.items():
    job.touch(write_tar(job.raw / f"{stem}.tar", numbered(numbers)))
start(job.run, output=job.folder / "fresh")()
job.calls()
for moment in itertools.count():
    shutil.rmtree(job.out)
    shutil.copytree(before, job.out)
    if start(job.run, prune=True, killed_at=moment)():
        break
    assert start(job.run, prune=True)().outputs[0].complete
    assert job.calls() == {}, moment
    assert job.shard_bytes() == {name: data for name, data in visible(job.folder / "fresh").items() if ".tar" in name}
print(moment)
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_first_release", [False, True])
def test_a_kill_at_any_moment_of_a_reshard_loses_no_result(tmp_path, is_first_release):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    command = [sys.executable, "-c", SCRIPT, tmp_path, str(is_first_release)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 30
