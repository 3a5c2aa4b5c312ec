"""A Ray cluster of two local nodes. They do not see the folder `private`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from servers import Ray, kill_family

from helpers import Job, cli, load, read_tar, wait_until, write_numbered

STEP = """
import os, time
from helper import OFFSET

class Shift:
    def __init__(self, device, weights, log, pause):
        self.weights, self.log, self.pause = np.load(weights), log, pause
        self.note("load")

    def note(self, what):
        with open(self.log, "a") as log:
            log.write(f"{what} {'copy' if 'wdsproc-steps-' in __file__ else 'shared'}\\n")

    def __call__(self, batch):
        self.note("call")
        time.sleep(self.pause)
        return np.stack(batch) @ self.weights + OFFSET
"""


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, private):
    cluster = Ray(tmp_path_factory.mktemp("ray"), hiding=private)
    yield cluster
    cluster.kill()


def write_job(folder, shared, pause):
    job = Job(folder)
    job.code(STEP)
    job.code("OFFSET = 7", "helper.py")
    np.save(folder / "weights.npy", np.random.default_rng(0).normal(size=(3, 5)))
    step = {"use": "steps.py:Shift", "from": "x.npy", "weights": "weights.npy", "depends": ["weights.npy"]}
    raw = write_numbered(shared / "raw", [5, 1, 7, 3] * 4)
    return job.write({"new": step | {"log": str(shared / "log"), "pause": pause}}, input=str(raw))


def assert_same(folder, expected):
    assert sorted(path.name for path in folder.glob("*.tar")) == sorted(path.name for path in expected.glob("*.tar"))
    for path in expected.glob("*.tar"):
        ours, theirs = read_tar(folder / path.name), read_tar(path)
        assert list(ours) == list(theirs)
        for name, data in theirs.items():
            assert (
                np.allclose(load(ours[name]), load(data), 0, 1e-5) if name.endswith("new.npy") else ours[name] == data
            )
    cli("verify", folder)


def test_every_launcher_gives_the_same_dataset(nodes, private, tmp_path):
    job = write_job(private / "same", tmp_path, pause=0.3)
    printed = job.cli("--ray", nodes.address, "--output", tmp_path / "ray")
    assert "2 workers on cpu under Ray" in printed.stdout and "16 of 16 shards" in printed.stderr
    lines = (tmp_path / "log").read_text().splitlines()
    assert sorted(line for line in lines if "load" in line) == ["load copy"] * 2

    job.run(output=tmp_path / "one")
    job.run(output=tmp_path / "two", workers=2)
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    command = ["-m", "wdsproc", "run", job.recipe, "--part", "auto", "--output", tmp_path / "parts"]
    subprocess.run([*torchrun, *command], check=True, capture_output=True, timeout=200)
    for name in ("two", "parts", "ray"):
        assert_same(tmp_path / name, tmp_path / "one")


def test_clips_are_cut_and_reused_on_the_nodes(nodes, tmp_path):
    job = Job(tmp_path / "job")
    write_numbered(job.raw, [2, 3])
    job.write({"clip": {"use": "clips", "from": "x.npy", "length": 1}})
    assert "15 cut = 15 out" in job.cli("--ray", nodes.address).stdout
    write_numbered(job.raw, [3, 2])
    assert "clip  5 reused, 0 computed" in job.cli("--ray", nodes.address).stdout
    job.run(output=tmp_path / "local")
    assert_same(job.out, tmp_path / "local")


def test_an_output_that_a_node_does_not_share_is_refused(nodes, private, tmp_path):
    job = write_job(private / "unshared", tmp_path, pause=1)
    assert "does not see" in job.cli("--ray", nodes.address, status=2).stderr


def test_a_node_is_killed_in_mid_run(nodes, tmp_path):
    job, log = write_job(tmp_path / "shared", tmp_path, pause=0.5), tmp_path / "log"
    with job.start("--ray", nodes.address, "--output", tmp_path / "ray") as run:
        wait_until(
            lambda: log.exists() and log.read_text().count("call shared") >= 4 and log.read_text().count("load") == 2
        )
        kill_family(nodes.second_node)
        messages = run.communicate(timeout=300)[1]
        assert run.returncode == 0 and "was lost" in messages, messages
    job.run(output=tmp_path / "one", workers=2)
    assert_same(tmp_path / "ray", tmp_path / "one")
