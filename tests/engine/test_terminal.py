"""What a run says while it works, and when it ends."""

import os
import pty
import re
import subprocess

import pytest

import wdsproc
from helpers import COMMAND, cli, write_numbered
from wdsproc.engine.bottleneck import describe_bottleneck

SLOW = """
    import time

    class step:
        def __init__(self, device, loading=0, computing=0):
            time.sleep(loading)
            self.computing = computing

        def __call__(self, batch):
            time.sleep(self.computing)
            return batch
"""


def test_version():
    assert cli("--version").stdout == f"wdsproc {wdsproc.__version__}\n"


@pytest.mark.slow
def test_a_run_ends_with_one_sentence_and_gives_the_table_on_request(job):
    write_numbered(job.raw, [2])
    lines = job.own(SLOW, options={"computing": 6}).cli().stdout.splitlines()
    assert len(lines) == 7 and lines[-1].startswith("Computing the step new limited this run")
    with_table = job.own(SLOW).cli("--timings").stdout
    assert re.search(r"encode new +\d\.\d s +2 samples", with_table) and "decode" in with_table


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--try", "1"]])
def test_a_log_says_that_a_model_is_loading(job, flags):
    write_numbered(job.raw, [2])
    assert "loading steps.py:step for the step new, 2 s" in job.own(SLOW, options={"loading": 3.5}).cli(*flags).stderr


@pytest.mark.slow
def test_the_progress_bar_says_that_a_model_is_loading(job):
    write_numbered(job.raw, [2])
    job.own(SLOW, options={"loading": 2})
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    subprocess.run([*COMMAND, "run", job.recipe], stdout=subprocess.DEVNULL, stderr=theirs, env=environment, check=True)
    assert b"loading steps.py:step for the step new" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        ({"encode a": 60, "encode b": 130, "decode": 800}, "Computing the step b"),
        ({"encode a": 60, "decode": 1500}, "Decoding the samples"),
        ({"encode a": 60, "read": 190}, "Reading the input"),
        ({"encode a": 60, "publish": 190}, "Writing the output"),
        ({"reuse": 150, "write": 100}, "copying earlier results"),
        ({"load models": 150, "encode a": 40}, "loading the models"),
        ({"encode a": 2}, "starting up"),
    ],
)
def test_the_busiest_stage_is_named(seconds, words):
    assert words in describe_bottleneck(seconds, seconds=100, n_workers=2, n_threads=16)
