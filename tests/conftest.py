import gc
import os
import sys
from pathlib import Path

import pytest

from helpers import Job
from quick_runs import ThreadPool

# Tests run two at a time, and idle threads that spin would starve the other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("WDSPROC_CACHE", str(folder))
    return folder


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="session")
def reference():
    """Third-party files that are not part of the project."""
    if not os.environ.get("WDSPROC_REFERENCE"):
        pytest.skip("WDSPROC_REFERENCE is not set")
    return Path(os.environ["WDSPROC_REFERENCE"]).resolve()


@pytest.fixture
def worker_in_process(monkeypatch, tmp_path):
    """A run's worker is a thread, which saves a second for each run. What it changes in this process is undone."""
    monkeypatch.setattr("wdsproc.engine.run.LocalPool", ThreadPool)
    monkeypatch.setattr("wdsproc.steps.user.code._step_folders", set())
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    monkeypatch.chdir(tmp_path)
    thresholds, modules = gc.get_threshold(), set(sys.modules)
    yield
    gc.set_threshold(*thresholds)
    for name in set(sys.modules) - modules:
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
