import os
from pathlib import Path

import pytest

from helpers import Job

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
