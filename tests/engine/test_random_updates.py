"""Whatever happens to a job, its next run gives what a run from scratch gives. See random_updates.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT


@pytest.mark.parametrize(
    ("first_seed", "n_seeds", "n_rounds"), [(0, 2, 7), pytest.param(100, 30, 8, marks=pytest.mark.slow)]
)
def test_random_updates_equal_a_run_from_scratch(first_seed, n_seeds, n_rounds):
    script = Path(__file__).with_name("random_updates.py")
    command = [sys.executable, script, *map(str, (first_seed, n_seeds, n_rounds))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"{n_seeds} of {n_seeds} seeds passed\n"), (
        result.stdout + result.stderr
    )
