"""What a run does with a step that cuts samples: keys, counts, rejections and updates. The clips here are arrays."""

import numpy as np
import pytest

from helpers import cli, counting, load, npy, read_tar, write_tar
from wdsproc import RunFailed, ShardDataset, UsageError
from wdsproc.analysis.verify import verify
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.dataset.reading import find_sample

pytestmark = pytest.mark.usefixtures("worker_in_process")
CLIPS = {"use": "clips", "from": "long.npy", "length": 2}
STEPS = {"clip": CLIPS, "new": counting("Scale", "clip.npy", tag="new")}


def write_recordings(job, lengths, caption=b"first"):
    members = {}
    for key, length in lengths.items():
        members[f"{key}.long.npy"] = b"junk" if length is None else npy(np.arange(length, dtype=np.float32))
        members[f"{key}.txt"] = caption
    job.touch(write_tar(job.raw / "s.tar", members))


def test_each_clip_is_a_sample_and_the_counts_add_up(job):
    write_recordings(job, {"a": 6, "short": 1, "bad": None, "b": 2})
    steps = STEPS | {"picky": counting("sieve", "clip.npy", tag="picky", filtered=[2], rejected=[4])}
    summary = job.write(steps).run()
    assert list(read_tar(job.out / "s.tar"))[:5] == [
        f"a-0000.{field}" for field in ("txt", "clip.npy", "clip_span.json", "new.npy", "picky.npy")
    ]
    assert {key: value.tolist() for key, value in job.arrays().items()} == {"a-0000": [0, 2], "b-0000": [0, 2]}
    assert (summary.n_in, summary.n_cut, summary.n_clips) == (4, 2, 4)
    assert "samples  4 in = 2 cut into clips + 1 filtered + 1 rejected" in str(summary)
    assert "clips    4 cut = 2 out + 1 filtered + 1 rejected" in str(summary) and "too short: 1" in str(summary)
    info = job.info()
    assert [info[key] for key in ("n_cut", "n_clips", "n_samples", "n_filtered", "n_rejected")] == [2, 4, 2, 2, 2]
    rejects = read_tar(job.out / ".wdsproc/rejects/s.members")
    assert load(rejects["a-0002.clip.npy"]).tolist() == [4, 5] and rejects["bad.long.npy"] == b"junk"
    assert verify(job.out).is_ok and "4 clips from 2 samples" in cli("inspect", job.out).stdout
    assert not job.run().workers
    with pytest.raises(UsageError, match="It was cut into clips, of which the first has the key 'b-0000'"):
        find_sample(open_dataset(job.out), "b")


def test_an_update_cuts_again_only_where_a_dropped_clip_comes_back(job):
    write_recordings(job, {"a": 6, "b": 2})
    picky = counting("sieve", "clip.npy", tag="picky", filtered=[2])
    job.write(STEPS | {"picky": picky}).run()
    write_recordings(job, {"b": 2, "a": 6}, caption=b"second")
    assert not job.run().encoded and job.members()["a-0002.txt"] == b"second"
    assert job.write(STEPS).run(dry_run=True).computed == {"clip": 1}
    assert job.run().encoded == {"clip": 1, "new": 1} and job.arrays()["a-0001"].tolist() == [4, 6]
    write_recordings(job, {"b": 2, "a": 8})
    assert job.run().encoded == {"clip": 1, "new": 1}


def test_max_rejects_holds_for_the_clips_too(job):
    write_recordings(job, {"a": 8})
    steps = STEPS | {"picky": counting("sieve", "clip.npy", tag="picky", rejected=[0, 2])}
    assert job.write(steps, max_rejects="50%").run().n_out == 2
    with pytest.raises(RunFailed, match=r"more than 1 of its 4 clips were rejected.*key a-0000"):
        job.write(steps, max_rejects="25%").run()


def test_a_filter_may_come_first_but_no_step_that_writes(job):
    write_recordings(job, {"a": 4, "b": 2})
    summary = job.write({"long_enough": {"use": "filter", "where": "long.length > 2"}, **STEPS}).run()
    assert list(job.arrays()) == ["a-0000", "a-0001"] and summary.encoded["clip"] == 1
    with pytest.raises(UsageError, match="must be the first step that writes, and early comes before it"):
        job.write({"early": counting("Scale", "txt", tag="early"), **STEPS}).run()
    with pytest.raises(UsageError, match=r"reads long.npy, which step clip has cut by then. Read the clip instead"):
        job.write({"clip": CLIPS, "new": counting("Scale", "long.npy", tag="new")}).run()


def test_a_clip_can_take_the_name_of_the_member_that_it_was_cut_from(job):
    write_recordings(job, {"a": 4})
    job.write({"clip": CLIPS}, rename={"clip.npy": "long.npy"}).run()
    assert job.arrays("long.npy")["a-0001"].tolist() == [2, 3]


def test_clips_of_other_lengths_are_not_joined_by_their_keys(job):
    write_recordings(job, {"a": 6})
    job.write({"clip": CLIPS}).run()
    job.write({"piece": CLIPS | {"length": 3}}, keep=[]).run(output="longer")
    with pytest.raises(UsageError, match="the dataset does not have the same clips"):
        ShardDataset(job.out, join=job.folder / "longer")
    job.write(STEPS, keep=[]).run(output="same")
    assert ShardDataset(job.out, {"new": "new.npy"}, join=job.folder / "same")[1]["new"].tolist() == [4, 6]
