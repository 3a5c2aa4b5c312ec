"""What a fingerprint tells apart, and what steps with one fingerprint share."""

import math
import os
import shutil

import pytest

from helpers import as_first_release, write_numbered
from wdsproc.engine.recipe import fingerprints

pytestmark = pytest.mark.usefixtures("worker_in_process")
SHOW = "def step(batch, value): return [repr(value)] * len(batch)"
READ = "def step(batch, path): return [open(path).read(1)] * len(batch)"


@pytest.fixture
def job(job):
    write_numbered(job.raw, [1])
    return job


def stored(job):
    return job.members()["0000.new.txt"].decode()


def run_as_first_release(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fingerprints, "_additions", lambda *_: {})
        job.run()
    as_first_release(job.out)


def test_options_that_json_cannot_tell_apart(job):
    values = [math.inf, -math.inf, math.nan, None, [0, math.inf], [0, None], {1: "a"}, {"1": "a"}]
    for value in [*values, {"k": {True: 1}}, {"k": {"true": 1}}]:
        assert job.own(SHOW, options={"value": value}).run().encoded == {"new": 1} and stored(job) == repr(value)
        assert not job.run().workers


def test_an_upgrade_keeps_results_of_such_an_option_until_it_changes(job, monkeypatch, capsys):
    run_as_first_release(job.own(SHOW, options={"value": math.inf}), monkeypatch)
    assert not job.run().workers and "did not record an option with .inf" in capsys.readouterr().err
    (job.out / ".wdsproc/run.json").unlink()
    assert not job.run().workers and "did not record" not in capsys.readouterr().err
    for value in (None, -math.inf, math.inf):
        job.own(SHOW, options={"value": value}).run()
        assert stored(job) == repr(value)


def test_a_link_that_is_pointed_at_a_file_of_the_same_size_and_time(job):
    for name in "ab":
        (job.folder / name).write_text(name * (2 << 20))
        os.utime(job.folder / name, (1, 1))
    job.own(READ, options={"path": "weights", "depends": ["weights"]})
    for name in "ab":
        (job.folder / "weights").unlink(missing_ok=True)
        (job.folder / "weights").symlink_to(name)
        job.run()
        assert stored(job) == name
    shutil.copy2(job.folder / "a", job.folder / "copy").replace(job.folder / "b")
    job.run()
    assert stored(job) == "a"


@pytest.mark.parametrize("is_first_release", [False, True])
@pytest.mark.parametrize("name", [".env", ".config/settings"])
def test_a_dot_file_in_a_depends_folder_counts_but_litter_does_not(job, monkeypatch, name, is_first_release):
    def write(name, text):
        (path := job.folder / "assets" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    write(name, "1")
    job.own(READ, options={"path": f"assets/{name}", "depends": ["assets"]})
    run_as_first_release(job, monkeypatch) if is_first_release else job.run()
    for litter in (".git/FETCH_HEAD", ".DS_Store", ".ipynb_checkpoints/a.py", ".env.swp", ".cache/huggingface/a.lock"):
        assert not job.run().workers
        write(litter, "")
    assert not job.run().workers
    write(name, "2")
    assert job.run(dry_run=True).reasons[job.out] == {"new: a dot file in `depends` changed": 1}
    job.run()
    assert stored(job) == "2"


def test_steps_with_equal_options_keep_their_own_random_results(job):
    job.code("""
        def view(batch): return [np.random.default_rng().random(4) for _ in batch]
        def copy(batch): return batch
    """)
    view, copy = {"use": "steps.py:view", "from": "x.npy"}, {"use": "steps.py:copy", "from": "b.npy"}

    def update(steps):
        encoded = job.write(steps).run().encoded
        return set(encoded), {name: job.members()[f"0000.{name}.npy"] for name in steps}

    _, first = update({"a": view, "b": view})
    a, b = first["a"], first["b"]
    assert a != b
    assert update({"b": view, "a": view, "c": copy}) == ({"c"}, {"a": a, "b": b, "c": b})
    encoded, found = update({"third": view, "a": view, "b": view})
    assert encoded == {"third"} and (found["a"], found["b"]) == (a, b) and found["third"] not in (a, b)
    assert update({"a": view, "b": view}) == (set(), first)
    assert update({"left": view, "right": view}) == (set(), {"left": a, "right": b})
    assert update({"right": view}) == (set(), {"right": b})
