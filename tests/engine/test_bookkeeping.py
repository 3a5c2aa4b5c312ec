"""Damage under `.wdsproc/` is noticed and mended, and costs no more encoding than it must."""

import json
import os
import shutil

import pytest
from PIL import ExifTags, Image

from helpers import (
    ROOT,
    Job,
    as_first_release,
    counting,
    encoded,
    numbered,
    picture,
    read_tar,
    visible,
    write_numbered,
    write_tar,
)
from wdsproc import RunFailed, UsageError
from wdsproc.analysis.verify import mark_for_repair, verify
from wdsproc.engine.launch.devices import Devices
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.samples.options import AS_STORED
from wdsproc.steps import BUILT_IN
from wdsproc.steps.pins import Pins
from wdsproc.steps.user.encoder import UserEncoder

pytestmark = pytest.mark.usefixtures("worker_in_process")
STEPS = {"a": counting("Scale", tag="a"), "s": counting("sieve", tag="s", filtered=[1], rejected=[5])}


@pytest.fixture
def done(job):
    write_numbered(job.raw, [4, 3, 2])
    job.write(STEPS).run()
    job.calls()
    return job


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def lose(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def change_quietly(path, old, new):
    status, data = path.stat(), path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new, 1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def matching(job, pattern):
    return sorted((job.out / ".wdsproc").glob(pattern))


@pytest.mark.parametrize("is_first_release", [False, True])
@pytest.mark.parametrize(
    ("damage", "pattern", "named", "n_encoded"),
    [
        (lose, "notes", "notes/s0.jsonl", {"a": 2, "s": 2}),
        (cut, "notes/s0.jsonl", "notes/s0.jsonl", {"a": 1, "s": 1}),
        (lose, "constants", "constants/", {}),
        (cut, "constants/*", "constants/", {}),
        (lose, "run.json", "run.json", {}),
        (cut, "run.json", "run.json", {}),
        (lose, "rejects", "rejects/s1.members", {}),
        (lose, "manifest.jsonl", "manifest.jsonl", {"a": 2, "s": 2}),
        (cut, "manifest.jsonl", "manifest.jsonl", {"a": 1, "s": 1}),
    ],
)
def test_verify_names_a_loss_and_the_next_run_mends_it(done, damage, pattern, named, n_encoded, is_first_release):
    before = visible(done.out)
    if is_first_release:
        as_first_release(done.out)
        before["dataset_info.json"] = before["dataset_info.json"].replace(b'"as shown"', b'"as stored"')
    for path in matching(done, pattern):
        damage(path)
    verdict = verify(done.out)
    assert not verdict.is_ok and f".wdsproc/{named}" in str(verdict) and "OK" not in str(verdict)
    # In the first release, only the notes say why a sample was left out. Now the tables of results do too.
    assert done.run().encoded == (n_encoded if is_first_release else {})
    assert visible(done.out) == before and done.info()["steps"]["a"]["constants"] == {"factor": 2}
    assert list(done.rejected()) == ["0005"] and read_tar(done.out / ".wdsproc/rejects/s1.members") == numbered([5])
    assert verify(done.out).is_ok and not done.run().workers


@pytest.mark.parametrize("is_first_release", [False, True])
def test_a_changed_bit_in_the_notes_drops_no_good_sample(done, is_first_release):
    if is_first_release:
        as_first_release(done.out)
    change_quietly(done.out / ".wdsproc/notes/s0.jsonl", b'"0001"', b'"0003"')
    again = {"a": 1, "s": 1} if is_first_release else {}
    assert done.write(STEPS | {"b": counting("Scale", tag="b")}).run().encoded == again | {"b": 7}
    assert list(done.arrays("b.npy")) == ["0000", "0002", "0003", "0004", "0006", "0007", "0008"]


@pytest.mark.parametrize(
    ("pattern", "old", "new"),
    [
        ("notes/s1.jsonl", b"NaN", b"NaO"),
        ("rejects/s1.members", b"sample 5", b"sample 4"),
        ("constants/*", b'"factor":2', b'"factor":3'),
        ("manifest.jsonl", b'"n_samples":3', b'"n_samples":7'),
    ],
)
def test_damage_that_keeps_size_and_time_is_found_and_repaired(done, pattern, old, new):
    before = visible(done.out)
    (path,) = (path for path in matching(done, pattern) if old in path.read_bytes())
    change_quietly(path, old, new)
    assert path.name in str(verdict := verify(done.out))
    assert "Marked 1 file of bookkeeping" in mark_for_repair(verdict)
    assert done.run().encoded["a"] <= 1
    assert visible(done.out) == before and verify(done.out).is_ok and old in path.read_bytes()


@pytest.mark.parametrize("damage", [lose, cut])
def test_a_lost_table_of_results_is_made_again_without_encoding(done, damage):
    (path,) = matching(done, "results/s1.*")
    damage(path)
    assert f".wdsproc/results/{path.name}" in str(verify(done.out))
    assert done.run(dry_run=True).reasons[done.out] == {"table missing or damaged": 1}
    assert not done.run().computed and verify(done.out).is_ok


def test_lost_counts_are_made_again_by_their_step_alone(tmp_path):
    job = Job(shutil.copytree(ROOT / "tests/data/format-1", tmp_path / "job"))
    counts = job.info()["steps"]["fast"]["counts"]
    lose(job.out / ".wdsproc/notes/s0.jsonl")
    assert job.run().encoded == {"twice": 1, "fast": 3}
    assert job.info()["steps"]["fast"]["counts"] == pytest.approx(counts)


def test_a_random_step_that_is_run_again_for_its_counts_takes_its_readers_along(job):
    animation = encoded(picture(0), "WEBP", save_all=True, append_images=[picture(1)])
    write_tar(job.raw / "s.tar", {"k.webp": animation})
    job.code("""
        def view(batch): return [np.random.default_rng().random(4) for _ in batch]
        def copy(batch): return batch
    """)
    steps = {"a": {"use": "steps.py:view", "from": "webp"}, "b": {"use": "steps.py:copy", "from": "a.npy"}}
    assert job.write(steps).run().outputs[0].counts["a"]
    lose(job.out / ".wdsproc/notes")
    lose(job.out / ".wdsproc/results")
    assert job.run().encoded == {"a": 1, "b": 1} and job.members()["k.a.npy"] == job.members()["k.b.npy"]


@pytest.mark.parametrize("is_first_release", [False, True])
@pytest.mark.parametrize(
    ("is_finished", "lost"), [(True, ".wdsproc/run.json"), (False, ".wdsproc/run.json"), (True, ".wdsproc")]
)
def test_the_rules_for_pictures_outlive_run_json(job, monkeypatch, is_first_release, is_finished, lost):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo = encoded(picture(0, height=24, width=32), exif=exif)
    for stem in "ab":
        write_tar(job.raw / f"{stem}.tar", {f"{stem}.jpg": photo})
    job.own("def step(batch): return [pixels.shape[0] for pixels in batch]", "jpg")
    with monkeypatch.context() as patch:
        if is_first_release:
            patch.setattr(Pins, "picture_rules", lambda _: AS_STORED)
        job.run(part=None if is_finished else "0/2")
    if is_first_release:
        as_first_release(job.out)
    lose(job.out / lost)
    write_tar(job.raw / "c.tar", {"c.jpg": photo})
    assert job.run().encoded == {"new": 1 if is_finished else 2}
    assert job.arrays() == dict.fromkeys("abc", 24 if is_first_release else 32)


def test_keys_that_this_version_does_not_know_are_passed_over(done):
    for name in ("manifest.jsonl", "run.json"):
        path = done.out / ".wdsproc" / name
        lines = (json.loads(line) | {"later": [1]} for line in path.read_text().splitlines())
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert verify(done.out).is_ok and not done.run().workers


def test_names_that_are_not_utf8_are_read_back(job):
    write_tar(job.raw / "caf\udce9.tar", {name.replace("0", "\udce9"): data for name, data in numbered([1, 2]).items()})
    job.write(STEPS).run()
    assert not job.run().workers and verify(job.out).is_ok
    assert job.write(STEPS | {"b": counting("Scale", tag="b")}).run().encoded == {"b": 1}


def test_a_copy_without_its_bookkeeping_is_updated_also_in_two_runs(done):
    lose(done.out / ".wdsproc")
    assert verify(done.out).is_ok
    (done.raw / "s2.tar").rename(done.raw / "t2.tar")
    done.write(STEPS | {"b": counting("Scale", tag="b")})
    assert done.run(part="0/3").encoded == {"a": 1, "s": 1, "b": 3} and not done.info()["complete"]
    assert done.run().encoded == {"a": 1, "s": 1, "b": 4}
    done.run(output=done.folder / "fresh")
    assert visible(done.out) == visible(done.folder / "fresh")


def test_a_copy_without_its_bookkeeping_is_not_overwritten_from_another_input(done):
    lose(done.out / ".wdsproc")
    write_tar(done.raw / "s0.tar", numbered([50]))
    with pytest.raises(UsageError, match=r"s0: made from an unrecorded place.*--prune"):
        done.run()


def test_a_copy_that_cannot_be_updated_says_what_is_missing(done):
    cut(done.out / "dataset_info.json")
    lose(done.out / ".wdsproc")
    with pytest.raises(UsageError, match=r"no folder \.wdsproc/.*dataset_info.json is not valid JSON"):
        done.run()
    (done.out / "dataset_info.json").write_text('{"format_version": 1, "complete": false}')
    with pytest.raises(UsageError, match=r"unfinished dataset, but not the folder \.wdsproc/.*--force"):
        done.run()
    assert done.run(force=True).n_out == 7


def test_a_damaged_description_is_named_and_written_again(done):
    before = visible(done.out)
    change_quietly(done.out / "dataset_info.json", b"nsamples", b"nsamplew")
    with pytest.raises(UsageError, match=r"dataset_info.json is damaged at shardlist\.0\.nsamples"):
        verify(done.out)
    assert not done.run().workers and visible(done.out) == before


@pytest.mark.parametrize(
    ("is_first_release", "is_finished", "lost"),
    [
        (False, True, ".wdsproc/run.json"),
        (False, False, ".wdsproc/run.json"),
        (False, True, ".wdsproc"),
        (True, True, ".wdsproc/run.json"),
        (True, False, ".wdsproc/run.json"),
        (True, True, ".wdsproc"),
    ],
)
def test_what_was_pinned_outlives_run_json(job, monkeypatch, is_first_release, is_finished, lost):
    def load(step, device):
        made_with = f"{step.revision} {step.precision}"
        return UserEncoder(lambda batch: [made_with] * len(batch), "text", "float32", device)

    def on(day, has_bfloat16):
        monkeypatch.setattr("wdsproc.steps.pins._resolve_revision", lambda *_: day)
        monkeypatch.setattr(Devices, "has_bfloat16", lambda _: has_bfloat16)

    monkeypatch.setattr(BUILT_IN["text"], "load", load)
    write_numbered(job.raw, [1, 1])
    on("monday", True)
    job.write({"t": {"use": "text", "from": "txt", "model": "owner/model"}}).run(part=None if is_finished else "0/2")
    if is_first_release:
        as_first_release(job.out)
    lose(job.out / lost)
    # The first release wrote a commit nowhere else until the dataset was finished.
    on("monday" if is_first_release and not is_finished else "tuesday", False)
    write_tar(job.raw / "s2.tar", numbered([2]))
    assert job.run().encoded == {"t": 1 if is_finished else 2}
    assert [data for name, data in job.members().items() if name.endswith(".t.txt")] == [b"monday bfloat16"] * 3


def test_damaged_copies_and_claims_do_not_stop_parts(job):
    write_numbered(job.raw, [1, 1])
    job.write(STEPS).run(part="0/2")
    (journal,) = matching(job, "journal/*")
    change_quietly(journal, b'"n_samples":1', b'"n_samples":3')
    cut(job.out / ".wdsproc/parts.json")
    summary = job.run(part="1/2")
    assert summary.outputs[0].complete and (summary.n_in, summary.encoded["a"]) == (2, 1)


def test_a_killed_parts_files_go_when_another_count_finishes_but_a_live_parts_stay(job):
    write_numbered(job.raw, [1, 1])
    job.write(STEPS).run(part="0/2")
    left = [job.out / ".wdsproc/tmp" / name / ".1.tmp" for name in ("", "part-1-of-3", "part-0-of-2", "part-4-of-5")]
    for path in left:
        write_tar(path, {})
    with OutputFolder(job.out, "part-4-of-5").lock():
        assert job.run(part="1/2").outputs[0].complete
    assert [path.exists() for path in left] == [False, False, False, True]


def test_verify_says_that_a_key_is_in_two_shards(job):
    for stem, numbers in (("a", [1, 2]), ("b", [3]), ("c", [4, 2])):
        write_tar(job.raw / f"{stem}.tar", numbered(numbers))
    assert job.write({}).run().n_out == 5
    for folder in (job.raw, job.out):
        assert (verdict := verify(folder)).is_ok
        assert f"1 key is in more than one shard, such as '0002' in {folder}/a.tar, {folder}/c.tar" in str(verdict)
    assert "more than one" not in str(verify(f"{job.raw}/{{a,b}}.tar"))


FLAKY = """
    import os
    def step(batch):
        if os.path.exists("broken") and batch[0][0] in (2, 4):
            raise ValueError("the helper is broken")
        if os.path.exists("outage") and batch[0][0] == 4:
            raise OSError(5, "Input/output error")
        return [np.nan if x[0] == 6 else None if x[0] == 0 else x for x in batch]
"""


@pytest.fixture
def flaky(job):
    """Samples 2 and 4 were rejected for a cause that has gone. Sample 6 always is, and sample 0 is filtered."""
    write_numbered(job.raw, [4, 3, 2])
    (job.folder / "broken").touch()
    job.code(FLAKY)
    steps = {"a": STEPS["a"], "new": {"use": "steps.py:step", "from": "x.npy", "batch_size": 1}}
    assert job.write(steps, max_rejects=2).run().n_rejected == 3
    (job.folder / "broken").unlink()
    return job


def test_retry_rejected_takes_only_those_samples_through_the_steps(flaky):
    untouched = (flaky.out / "s2.tar").stat().st_mtime_ns
    assert not flaky.run().workers
    assert flaky.run(retry_rejected=True, dry_run=True).reasons[flaky.out] == {"rejected samples are tried again": 2}
    assert not flaky.run().workers
    flaky.calls()
    assert "9 in = 7 out + 1 filtered + 1 rejected" in flaky.cli("--retry-rejected").stdout
    assert flaky.calls() == {"load a": 1, "a": 3} and list(flaky.rejected()) == ["0006"]
    assert (flaky.out / "s2.tar").stat().st_mtime_ns == untouched and not flaky.run().workers
    flaky.run(output=flaky.folder / "fresh")
    assert visible(flaky.out) == visible(flaky.folder / "fresh")


def test_retry_rejected_in_parts(flaky):
    assert [flaky.run(part=f"{n}/3", retry_rejected=True).encoded["a"] for n in range(3)] == [1, 2, 0]
    assert flaky.info()["n_rejected"] == 1 and verify(flaky.out).is_ok


def test_a_retry_that_fails_is_finished_by_a_plain_run(flaky):
    (flaky.folder / "outage").touch()
    with pytest.raises(RunFailed):
        flaky.run(retry_rejected=True)
    assert not flaky.run(part="0/2").outputs[0].complete
    (flaky.folder / "outage").unlink()
    assert flaky.run().encoded["a"] == 2 and list(flaky.rejected()) == ["0006"]


def test_notes_and_rejects_do_not_outlive_a_shard_whose_record_is_lost(job):
    write_numbered(job.raw, [2, 1])
    job.write({"s": counting("sieve", tag="s", rejected=[2])}, max_rejects=1).run()
    (job.raw / "s1.tar").rename(job.raw / "s2.tar")
    (job.out / ".wdsproc/manifest.jsonl").unlink()
    job.run()
    for folder in ("notes", "rejects"):
        assert [path.stem for path in (job.out / ".wdsproc" / folder).iterdir()] == ["s2"]


def test_verify_misses_no_shard_for_want_of_dataset_info(done):
    before = done.shard_bytes()
    (done.out / "dataset_info.json").unlink()
    (done.out / "s1.tar").unlink()
    verdict = verify(done.out)
    assert not verdict.is_ok and "dataset_info.json: it is missing" in str(verdict)
    mark_for_repair(verdict)
    done.run()
    assert verify(done.out).is_ok and done.shard_bytes() == before
