"""`rename` in a recipe, and steps that read a field which a user's step wrote as a `Member`."""

import shutil

import numpy as np
import pytest

from helpers import as_first_release, counting, numbered, read_tar, write_numbered, write_tar
from wdsproc import ShardDataset, UsageError
from wdsproc.analysis.verify import verify
from wdsproc.engine.recipe import fingerprints

pytestmark = pytest.mark.usefixtures("worker_in_process")
STEPS = {"a": counting("Scale", tag="a"), "b": counting("Scale", "a.npy", tag="b")}


def test_results_and_originals_are_written_under_their_new_names(job):
    write_numbered(job.raw, [2])
    job.write(STEPS, keep=["*", "!x.npy"], rename={"a.npy": "x.npy", "TXT": "caption.txt"}).run()
    assert list(read_tar(job.out / "s0.tar"))[3:] == ["0001.caption.txt", "0001.x.npy", "0001.b.npy"]
    assert job.members()["0001.caption.txt"] == b"sample 1"
    assert list(job.info()["fields"]) == ["x.npy", "b.npy"] and job.info()["steps"]["a"]["fields"] == ["x.npy"]
    assert ShardDataset(job.out, fields={"x": "x.npy"})[1]["x"].tolist() == [2, 2, 2] and verify(job.out).is_ok


@pytest.mark.parametrize("has_bookkeeping", [True, False])
def test_changing_the_names_encodes_nothing(job, has_bookkeeping):
    write_numbered(job.raw, [2])
    job.write(STEPS, rename={"a.npy": "b.npy", "b.npy": "a.npy"}).run()
    assert job.arrays("a.npy")["0001"].tolist() == [4, 4, 4]
    if not has_bookkeeping:
        shutil.rmtree(job.out / ".wdsproc")
    assert job.write(STEPS).run().reused == {"a": 2, "b": 2}
    assert job.arrays("a.npy")["0001"].tolist() == [2, 2, 2] and "wdsproc_rename" not in job.info()


def test_a_star_stands_for_the_same_text_on_both_sides(job):
    write_tar(job.raw / "s.tar", {"k.img_1.txt": b"1", "k.img_20.txt": b"20", "k.img.txt": b""})
    job.write({}, rename={"img_*.txt": "frame_*.txt"}).run()
    assert job.members() == {"k.frame_1.txt": b"1", "k.frame_20.txt": b"20", "k.img.txt": b""}


def test_no_field_is_overwritten(job):
    write_tar(
        job.raw / "s.tar", numbered([1]) | {"k.text": b"a", "k.txt": b"b", "k.x.npy": numbered([1])["0001.x.npy"]}
    )
    with pytest.raises(UsageError, match=r'step a would write x.npy.*keep: \["\*", "!x.npy"\]'):
        job.write(STEPS, rename={"a.npy": "x.npy"}).run()
    with pytest.raises(UsageError, match=r"the steps a and b both write c\.npy"):
        job.write(STEPS, rename={"a.npy": "c.npy", "b.npy": "c.npy"}).run()
    assert job.write(STEPS, rename={"text": "txt"}).run().n_out == 1
    assert job.rejected()["k"]["reason"] == "`rename` gives it the field txt twice"


@pytest.mark.parametrize("rule", [("a.npy", "../a.npy"), ("a.npy", ""), ("a.npy", ".npy"), ("*.npy", "x.npy")])
def test_a_name_that_is_no_field_is_refused(job, rule):
    with pytest.raises(UsageError, match="rename: cannot rename"):
        job.write(STEPS, rename=dict([rule])).run()


def test_a_rule_that_fits_nothing_is_pointed_out(job, capsys):
    write_numbered(job.raw, [1])
    job.write(STEPS, rename={"text": "caption.txt"}).run()
    assert "s0.tar has text. Did you mean 'txt'?" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"Did you mean 'a.npy'\? `keep` leaves out x.npy, and nothing would take"):
        job.write(STEPS, keep=["*", "!x.npy"], rename={"aa.npy": "x.npy"}).run()


WRITES_A_LABEL = """
    import wdsproc
    def label(batch): return [wdsproc.Member("cls", b"%d" % value[0]) for value in batch]
    def same(batch): return batch
"""


def test_a_later_step_reads_a_member_of_any_extension(job):
    write_numbered(job.raw, [3])
    job.code(WRITES_A_LABEL)
    job.write({"a": {"use": "steps.py:label", "from": "x.npy"}, "b": {"use": "steps.py:same", "from": "a.cls"}}).run()
    assert job.arrays("b.npy") == {"0000": 0, "0001": 1, "0002": 2}


def test_an_input_field_named_like_a_users_step_keeps_its_readers_fingerprint(job, monkeypatch):
    write_tar(job.raw / "s.tar", numbered([1]) | {"0001.a.cls": b"7"})
    job.code(WRITES_A_LABEL)
    job.write({"a": STEPS["a"], "b": {"use": "steps.py:same", "from": "a.cls"}})
    with monkeypatch.context() as patch:  # The first release knew only these extensions.
        may_write_for = fingerprints.ResolvedStep.may_write_for
        usual = (".npy", ".txt", ".json")
        patch.setattr(
            fingerprints.ResolvedStep, "may_write_for", lambda step, it, _=None: may_write_for(step, it, usual)
        )
        job.run()
    as_first_release(job.out)
    assert not job.run().workers and job.arrays("b.npy") == {"0001": np.array(7)}


def test_a_steps_entry_follows_its_fields_through_a_second_recipe(job):
    write_numbered(job.raw, [1])
    job.code("def step(batch): return {'': batch, 'more': batch}")
    job.write({"a": {"use": "steps.py:step", "from": "x.npy"}}, rename={"a_more.npy": "b.npy"}, output="first").run()
    job.write({}, input="first", keep=["b.npy"], rename={"b.npy": "c.npy"}).run()
    entry = job.info()["steps"]["a"]
    assert (entry["fields"], entry["fields_before_rename"]) == (["c.npy"], ["a_more.npy"])


def test_a_renamed_field_keeps_its_maker_when_a_later_step_takes_the_name(job):
    write_numbered(job.raw, [1])
    job.write({"a": STEPS["a"]}, rename={"a.npy": "twice.npy"}, output="first").run()
    job.write({"a": STEPS["a"] | {"factor": 3}}, input="first").run()
    steps = {name: (entry["fields"], entry["constants"]["factor"]) for name, entry in job.info()["steps"].items()}
    assert steps == {"a-earlier": (["twice.npy"], 2), "a": (["a.npy"], 3)}
