"""The step `filter`. What it should keep is worked out in plain Python."""

import json
import random
import shutil

import numpy as np
import pytest

from helpers import Job, cli, counting, encoded, npy, picture, write_numbered, write_tar
from wdsproc import RunFailed, UsageError
from wdsproc.format.columns.column import ABSENT
from wdsproc.format.columns.condition import Condition

pytestmark = pytest.mark.usefixtures("worker_in_process")

SCORE = """
def step(batch, start=0, slope=0.5):
    with open("calls.log", "a") as log:
        log.write("score\\n" * len(batch))
    return [start + slope * float(value[0]) for value in batch]
"""


def where(condition):
    return {"use": "filter", "where": condition}


def numbers(job):
    return sorted({int(name[:4]) for name in job.members()})


def write_json(job, rows):
    members = {}
    for number, row in enumerate(rows):
        members[f"{number:04d}.json"] = row if isinstance(row, bytes) else json.dumps(row).encode()
        members[f"{number:04d}.x.npy"] = npy(np.full(3, number, np.float32))
    write_tar(job.raw / "s0.tar", members)


def scored(job, condition, first="x.length = 3", **options):
    job.code(SCORE)
    score, late = {"use": "steps.py:step", "from": "x.npy", **options}, counting("Scale", tag="late")
    return job.write({"first": where(first), "score": score, "good": where(condition), "late": late})


def test_a_filter_keeps_what_python_keeps_and_writes_nothing(job):
    choice = random.Random(0).choice
    rows = [
        {"a": choice([1, 7, 5.5, 4.9, None, float("nan")]), "tags": choice([[], ["x"], ["y", "x"]])} for _ in range(600)
    ]
    rows[3] = rows[300] = {"tags": ["x"]}
    write_json(job, rows)
    summary = job.write({"high": where("json.a > 5"), "tagged": where("list_contains(json.tags, 'x')")}).run()

    high = [number for number, row in enumerate(rows) if (row.get("a") or 0) > 5]
    kept = [number for number in high if "x" in rows[number]["tags"]]
    assert sorted(job.members()) == sorted(f"{number:04d}.{field}" for number in kept for field in ("json", "x.npy"))
    n_null = sum(not (row.get("a") or 0) > 0 for row in rows)
    counts = {
        "high": {"filtered": 600 - len(high), "without json.a": n_null},
        "tagged": {"filtered": len(high) - len(kept)},
    }
    assert summary.outputs[0].counts == counts
    assert f"filtered: {600 - len(high)}, without json.a: {n_null}" in str(summary)
    assert {name: step["counts"] for name, step in job.info()["steps"].items()} == counts
    assert "high" in cli("inspect", job.out).stdout
    assert not job.run().workers


def test_later_steps_never_decode_what_a_filter_drops(job):
    small, large = encoded(picture(0, 8, 8)), encoded(picture(1, 40, 48))
    write_tar(job.raw / "s0.tar", {"0000.jpg": small[:-20], "0001.jpg": large, "0002.jpg": small})
    job.code("def step(batch):\n    return [image.shape[0] for image in batch]")
    job.write({"big": where("jpg.width >= 32"), "new": {"use": "steps.py:step", "from": "jpg"}}, max_rejects=0)
    summary = job.run()
    assert (job.arrays(), summary.encoded["new"], summary.n_filtered) == ({"0001": 40}, 1, 2)


def test_another_threshold_encodes_only_the_samples_that_come_back(job, tmp_path):
    write_numbered(job.raw, [6, 14])
    scored(job, "score >= 5").run()
    assert job.calls() == {"score": 20, "load late": 1, "late": 10}
    scored(job, "score >= 7").run()
    assert (job.calls(), numbers(job)) == ({}, list(range(14, 20)))
    scored(job, "score >= 6 OR txt = 'sample 1'").run()
    assert (job.calls(), numbers(job)) == ({"score": 3, "load late": 1, "late": 3}, [1, *range(12, 20)])
    summary = scored(job, "score >= 6.5", first="txt NOT LIKE '%3'").run()
    assert (job.calls(), numbers(job)) == ({}, list(range(14, 20)))

    fresh = Job(tmp_path / "fresh")
    shutil.copytree(job.raw, fresh.raw)
    expected = scored(fresh, "score >= 6.5", first="txt NOT LIKE '%3'").run()
    assert job.shard_bytes() == fresh.shard_bytes()
    assert (
        summary.outputs[0].counts == expected.outputs[0].counts == {"first": {"filtered": 2}, "good": {"filtered": 12}}
    )


def test_a_changed_score_is_never_judged_by_its_old_values(job):
    write_numbered(job.raw, [10])
    scored(job, "score >= 4").run()
    scored(job, "score >= 4.5", start=9, slope=-1).run()
    assert numbers(job) == [0, 1, 2, 3, 4]


def test_lost_notes_and_a_removed_filter_lose_no_sample(job):
    write_numbered(job.raw, [10])
    scored(job, "score >= 4").run()
    shutil.rmtree(job.out / ".wdsproc/notes")
    assert scored(job, "score >= 4").run().outputs[0].counts["good"] == {"filtered": 8}
    job.calls()
    job.write({"late": counting("Scale", tag="late")}).run()
    assert (job.calls(), numbers(job)) == ({"load late": 1, "late": 8}, list(range(10)))


def test_a_value_that_cannot_be_compared_rejects_its_sample_alone(job):
    write_json(job, [{"a": 6}, {"a": "n/a"}, {"a": 2.5}, b"{broken", {"a": "7"}, {}])
    job.write({"high": where("json.a > 5")}, max_rejects=3).run()
    assert (numbers(job), list(job.rejected())) == ([0], ["0001", "0003", "0004"])
    assert "json.a is 'n/a'" in job.rejected()["0001"]["reason"]
    job.write({"high": where("TRY_CAST(json.a AS DOUBLE) > 5")}, max_rejects=3).run()
    assert (numbers(job), list(job.rejected())) == ([0, 4], ["0003"])
    with pytest.raises(RunFailed, match="max_rejects"):
        job.write({"high": where("json.a > 5")}, max_rejects=0).run()


def test_a_verdict_does_not_depend_on_the_neighbours():
    assert Condition("CAST(json.v AS TEXT) = '5'").judge([[5], [0.5], ["n/a"], [None]]) == [True, False, False, False]


def test_lists_of_objects_may_be_empty_or_missing():
    condition = Condition("len(list_filter(json.boxes, lambda box: box.score > 0.5)) > 0")
    assert condition.paths == [("json", "boxes")]
    assert condition.judge([[[]], [[{"score": 0.9}]], [[{"score": 0}]]]) == [False, True, False]
    assert condition.judge([[[]]]) == condition.judge([[ABSENT]]) == [False]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("json.aesthetik > 5", "Did you mean json.aesthetic"),
        ("scor > 5", "Did you mean score"),
        ("late.length > 5", "must come after step late"),
        ("json.aesthetic >", "syntax error"),
        ("lenght(json.aesthetic) > 1", "lenght"),
        ("json.aesthetic > (SELECT avg(json.aesthetic) FROM samples)", "one sample at a time"),
        ("random() < 0.5", "hash"),
        ("__shard__ = 's0'", "`input`"),
        ("'json.aesthetic' > '5'", "names no column"),
    ],
)
def test_a_wrong_condition_is_refused_before_anything_is_written(job, condition, message):
    write_json(job, [{"aesthetic": 1}, {"aesthetic": 6}])
    with pytest.raises(UsageError, match=message):
        scored(job, condition).run()
    assert not job.out.exists()


def test_a_column_that_only_later_shards_have_needs_a_cast(job, capsys):
    write_json(job, [{}, {}])
    write_tar(job.raw / "s1.tar", {"0002.json": b'{"nsfw": true}', "0003.json": b'{"nsfw": false}'})
    job.write({"safe": where("TRY_CAST(json.nsfw AS BOOLEAN) IS NOT TRUE")}).run()
    assert numbers(job) == [0, 1, 3]
    assert "no sample has json.nsfw" in capsys.readouterr().err


def test_a_filter_is_no_field_to_keep(job):
    write_numbered(job.raw, [2])
    with pytest.raises(UsageError, match="nothing to write"):
        job.write({"only": where("txt <> ''")}, keep=[]).run()
    write_tar(job.raw / "s0.tar", {"0000.txt": b"a", "0000.cls": b"1", "0001.txt": b"b"})
    job.write({"only": where("txt <> ''")}, keep=["cls"], max_rejects=1).run()
    assert (numbers(job), list(job.rejected())) == ([0], ["0001"])
