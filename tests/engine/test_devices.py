"""Which GPUs, cores and variables each worker gets."""

import subprocess
import sys

import pytest

from helpers import write_numbered
from wdsproc import UsageError
from wdsproc.engine.launch import gpus
from wdsproc.engine.launch.devices import Devices, Slot
from wdsproc.engine.planning.parts import NodeShare, Part

SRUN = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "6", "SLURM_STEP_TASKS_PER_NODE": "1(x2),4"}
SRUN |= {"SLURM_NODEID": "2", "SLURM_LOCALID": "3", "SLURM_GPUS_ON_NODE": "4", "SLURM_CPUS_ON_NODE": "32"}


def machine(monkeypatch, bfloat16, cores):
    monkeypatch.setattr(gpus, "find_gpus", lambda: gpus.Gpus(bfloat16))
    monkeypatch.setattr("joblib.cpu_count", lambda: cores)


def test_gpus_and_cores_are_shared_out(monkeypatch):
    machine(monkeypatch, [True] * 4, cores=10)
    assert Devices().slots(99) == [Slot("cuda:0", 3), Slot("cuda:1", 3), Slot("cuda:2", 2), Slot("cuda:3", 2)]
    assert Devices().slots(1) == [Slot("cuda:0", 10)]
    assert [slot.label for slot in Devices("cuda:3,1", workers=3).slots(99)] == ["cuda:3", "cuda:1", "cuda:3"]
    assert Devices("cpu", workers=2).slots(99) == [Slot("cpu", 5)] * 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert Slot("cuda:1", 1).environment()["CUDA_VISIBLE_DEVICES"] == "6"
    for choice, message in (("cuda:4", "no GPU 4"), ("gpu", "must be auto")):
        with pytest.raises(UsageError, match=message):
            Devices(choice).slots(1)


def test_bfloat16_needs_every_chosen_gpu_to_have_it(monkeypatch):
    machine(monkeypatch, [True, False], cores=2)
    assert [Devices(choice).has_bfloat16() for choice in ("auto", "cuda:0", "cpu")] == [False, True, False]


def test_parts_on_one_node_share_out_its_gpus(monkeypatch):
    machine(monkeypatch, [True] * 4, cores=32)
    assert [Devices(share=NodeShare(n, 2)).labels for n in (0, 1)] == [["cuda:0", "cuda:2"], ["cuda:1", "cuda:3"]]
    assert Devices(share=NodeShare(5, 8)).labels == ["cuda:1"]
    assert Devices(share=Part.parse("auto", SRUN).on_node).slots(9) == [Slot("cuda:3", 8)]


def test_a_task_that_slurm_has_bound_keeps_all_that_it_sees(monkeypatch):
    machine(monkeypatch, [True] * 2, cores=8)
    share = Part.parse("auto", SRUN | {"SLURM_GPUS_ON_NODE": "8"}).on_node
    assert Devices(share=share).slots(9) == [Slot("cuda:0", 4), Slot("cuda:1", 4)]


def test_rocm_gpus_are_chosen_from_those_that_the_user_allows(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,5")
    assert Slot("cuda:1", 1).environment()["HIP_VISIBLE_DEVICES"] == "5"
    assert Slot("cpu", 1).environment()["HIP_VISIBLE_DEVICES"] == ""


def test_a_worker_keeps_the_users_thread_count_and_has_no_rank(job, monkeypatch):
    write_numbered(job.raw, [1])
    job.own(
        """
        import os
        def step(batch):
            names = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "LOCAL_RANK"
            return [" ".join(os.environ.get(name, "-") for name in names)]
        """
    )
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    monkeypatch.setenv("LOCAL_RANK", "3")
    job.run()
    assert job.members()["0000.new.txt"] == b"7 7 -"


def test_the_launcher_looks_for_gpus_without_loading_torch():
    program = """
import sys
from wdsproc.engine.launch import devices, gpus
gpus._GPU_DRIVERS = ["/dev/null"]
print(devices.Devices().labels[0].partition(":")[0] in ("cpu", "cuda", "mps"), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["True", "False"]
