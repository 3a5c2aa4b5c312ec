"""Shards as people really bring them, through a whole run."""

import json
import tarfile

import fsspec
import pytest
import webdataset

import wdsproc
from helpers import Job, counting, npy, numbered, read_tar, snapshot, special, tar_bytes, write_numbered, write_tar
from wdsproc import RunFailed, UsageError
from wdsproc.format.dataset.dataset import open_dataset

LENGTH = "def step(batch): return [len(text) for text in batch]"


def keys(path):
    return [sample["__key__"] for sample in webdataset.WebDataset([str(path)], shardshuffle=False)]


def test_every_compression_and_header_format(job):
    members = [special("./d", tarfile.DIRTYPE), ("./d/é.txt", b"one"), ("d" * 120 + "/long.txt", b"three")]
    kinds = {
        "a.tar": "w",
        "b.tar.gz": "w:gz",
        "c.tgz": "w:gz",
        "d.tar.bz2": "w:bz2",
        "e.tar.xz": "w:xz",
        "f.tar": "w:gz",
    }
    for number, (name, mode) in enumerate(kinds.items()):
        write_tar(job.raw / name, members, mode, format=number % 3)
    assert job.own(LENGTH, "txt").run().n_out == 12
    for name in kinds:
        output = job.out / f"{name[0]}.tar"
        assert keys(output) == keys(job.raw / name) == ["./d/é", "d" * 120 + "/long"]
        assert read_tar(job.raw / name).items() <= read_tar(output).items()
        tarfile.open(output, "r:").close()


def test_names_links_and_litter(job):
    litter = ["d/._a.txt", ".DS_Store", "__MACOSX/d/._a.txt", "d/Thumbs.db", "__meta__/x.json"]
    members = [
        *[("some/22.0/1.1.TXT", b"dots"), ("d/a.1.txt", b"ab"), *[(name, b"litter") for name in litter]],
        *[("d/a.cls", b"1"), ("README", b""), special("link.1.txt", tarfile.LNKTYPE, "d/a.1.txt")],
        *[("001.jpg", b"j1"), ("002.jpg", b"j2"), ("001.1.txt", b"t"), ("002.1.txt", b"tt")],
    ]
    write_tar(job.raw / "s.tar", members)
    summary = job.own(LENGTH, "1.txt").run()
    assert list(job.members()) == [
        *["some/22.0/1.1.TXT", "some/22.0/1.new.npy", "d/a.1.txt", "d/a.cls", "d/a.new.npy"],
        *["link.1.txt", "link.new.npy", "001.jpg", "001.1.txt", "001.new.npy", "002.jpg", "002.1.txt", "002.new.npy"],
    ]
    assert job.arrays() == {"some/22.0/1": 4, "d/a": 2, "link": 2, "001": 1, "002": 2}
    assert job.members()["link.1.txt"] == b"ab"
    assert summary.outputs[0].skipped == {"hidden and system files": 5, "files without an extension": 1}


def test_a_repeated_field_rejects_its_sample_and_keeps_its_members(job):
    members = [("a.txt", b"first"), ("a.json", b"{}"), ("a.txt", b"second"), ("b.txt", b"b")]
    write_tar(job.raw / "s.tar", members)
    summary = job.own(LENGTH, "txt").run()
    assert (summary.n_in, summary.n_out, summary.n_rejected, list(job.arrays())) == (2, 1, 1, ["b"])
    assert "txt occurs twice" in job.rejected()["a"]["reason"]
    with tarfile.open(job.out / ".wdsproc/rejects/s.members") as kept:
        assert [(member.name, kept.extractfile(member).read()) for member in kept] == members[:3]


def test_repeated_keys_joined_tars_and_empty_shards(job):
    write_tar(job.raw / "0.tar", {})
    write_tar(job.raw / "1.tar", {"a.txt": b"x"})
    (job.raw / "2.tar").write_bytes(tar_bytes({"a.txt": b"xy"}) + tar_bytes({"b.txt": b"xyz"}))
    write_tar(job.raw / "3.tar", {"a.txt": b""})
    summary = job.own("def step(batch): return [len(text) or None for text in batch]", "txt").run()
    assert (summary.n_in, summary.n_out, summary.n_filtered, summary.outputs[0].n_empty) == (4, 3, 1, 2)
    assert {name: keys(job.out / name) for name in job.shard_bytes()} == {"1.tar": ["a"], "2.tar": ["a", "b"]}
    assert not job.run().workers


GOOD = tar_bytes(numbered(range(3)))
DAMAGED = {
    "in data": GOOD[:600],
    "in a header": GOOD[:1100],
    "at a boundary": GOOD[:2048],
    "compressed": tar_bytes(numbered(range(3)), "w:gz")[:-6],
    "checksum": GOOD[:1024] + b"9" + GOOD[1025:],
    "html": b"<!DOCTYPE html>" + b"<p>Not found</p>" * 99,
    "no bytes": b"",
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_shard_fails_by_name_and_the_others_finish(job, damage):
    write_numbered(job.raw, [2, 2, 2])
    (job.raw / "s0.tar").write_bytes(DAMAGED[damage])
    with pytest.raises(RunFailed, match=r"1 shard failed: .*s0\.tar") as failure:
        job.own(LENGTH, "txt").run()
    assert failure.value.summary.n_out == 4
    assert (list(job.shard_bytes()), job.info()["complete"]) == (["s1.tar", "s2.tar"], False)
    (job.raw / "s0.tar").write_bytes(GOOD)
    assert job.run().encoded == {"new": 3}


@pytest.mark.parametrize("bad", ["head -c 2048 raw/s1.tar; exit 1", "cat raw/s1.tar; exec >&-; sleep 0.2; exit 1"])
def test_pipes(job, bad):
    write_numbered(job.raw, [2, 2, 2])
    job.own(LENGTH, "txt", input=["pipe:cat raw/s{0,2}.tar | gzip # secret", f"pipe:{bad}"])
    result = job.cli(status=1)
    assert "s1 (from a pipe): its command exited with status 1" in result.stderr and "Traceback" not in result.stderr
    assert list(job.shard_bytes()) == ["s0.tar", "s2.tar"]
    assert not any(b"secret" in content for _, content in snapshot(job.out).values())


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"input": ["raw", "other"]}, "would both become s0.tar"),
        ({"input": "twice"}, "would both become 0.tar"),
        ({"input": "raw/*.tgz"}, "no shard matches"),
        ({"input": "raw/s{0..2}.tar"}, r"no shard matches \S*raw/s2.tar$"),
        ({"input": "."}, "These folders in it have some: alias, dots, other, raw, twice"),
        ({"input": "nonesuch://bucket/shards"}, "Protocol not known"),
        ({"output": "raw"}, "is the input folder"),
        ({"output": "alias"}, "is the input folder"),
        ({"output": "other"}, "already holds other files: s0.tar"),
        ({"output": "steps.py"}, "is a file"),
        ({"input": "dots"}, r"The fields are: 0 \(Clean\).txt. A key ends at the first dot"),
    ],
)
def test_refusals_before_any_work(job, entries, message):
    write_numbered(job.raw, [1, 1])
    write_numbered(job.folder / "other", [1])
    write_tar(job.folder / "twice/0.tar", numbered([0]))
    write_tar(job.folder / "twice/0.tar.gz", numbered([1]), "w:gz")
    write_tar(job.folder / "dots/0.tar", {"Track 2.0 (Clean).txt": b"text"})
    (job.folder / "alias").symlink_to("raw")
    before = snapshot(job.own(LENGTH, "txt", **entries).folder)
    with pytest.raises(UsageError, match=message):
        job.run()
    assert snapshot(job.folder) == before and not job.out.exists()


def test_a_missing_field_is_found_before_the_step_loads(job):
    write_tar(job.raw / "0.tar", {})
    write_tar(job.raw / "1.tar", numbered([0]))
    result = job.own("raise SystemExit('loaded')", "caption.txt").cli(status=2)
    assert "no field matches 'caption.txt'. The fields are: x.npy, txt" in result.stderr


def test_a_field_that_only_a_late_sample_has_passes_the_check(job):
    write_tar(job.raw / "0.tar", {"a.bin": bytes(3 << 20), "b.bin": b"", "c.txt": b"late"})
    assert job.own(LENGTH, "txt", max_rejects=2).run().n_out == 1


def test_a_field_that_the_input_has_is_not_overwritten(job):
    write_tar(job.raw / "0.tar", {"a.txt": b"abc", "a.NEW.npy": npy(0)})
    with pytest.raises(UsageError, match=r'Rename the step, or .* keep: \["\*", "!new.npy"\]'):
        job.own(LENGTH, "txt").run()
    assert not job.shard_bytes()
    job.own(LENGTH, "txt", keep=["*", "!new.npy"]).run()
    assert (list(job.members()), job.arrays()) == (["a.txt", "a.new.npy"], {"a": 3})


@pytest.mark.parametrize("pattern", ["", "/*.tar", "/s{0..1}.tar"])
def test_odd_folder_names(tmp_path, pattern):
    job = Job(tmp_path / "my [v2] {a,b} données $HOME")
    write_numbered(job.folder / "in [1] {x,y}", [1, 2])
    assert job.own(LENGTH, "txt", input="in [1] {x,y}" + pattern).run().n_out == 3


def test_the_inputs_info_is_kept_and_made_true(job):
    write_numbered(job.raw, [4])
    (job.raw / "dataset_info.json").write_text("\ufeff" + json.dumps({"n_sequences": 99, "about": {"é": [1]}}))
    job.own("def step(batch): return [x if x[0] else None for x in batch]").run()
    assert {"n_sequences": 3, "about": {"é": [1]}, "n_samples": 3, "n_filtered": 1}.items() <= job.info().items()
    (job.raw / "dataset_info.json").write_text("{")
    with pytest.raises(UsageError, match=r"dataset_info\.json is not valid JSON"):
        job.run()


@pytest.mark.parametrize("name", ["tlt12", "shards"])
def test_real_shards_keep_every_byte(job, reference, name):
    job.own("def step(keys): return [len(key) for key in keys]", "__key__", input=str(reference / name)).run()
    originals = [path for path in (reference / name).iterdir() if ".t" in path.name]
    assert len(originals) == len(job.shard_bytes()) >= 3
    for original in originals:
        output = job.out / f"{original.name.partition('.')[0]}.tar"
        carried = [member for member in read_tar(output).items() if not member[0].endswith(".new.npy")]
        assert carried == list(read_tar(original).items())
        assert keys(output) == keys(original)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_folder_of_splits_is_refused_with_advice(tmp_path, is_remote):
    raw = f"memory://{tmp_path.name}/raw" if is_remote else str(tmp_path / "raw")
    for split in ("train", "val"):
        with fsspec.open(f"{raw}/{split}/s0.tar", "wb") as file:
            file.write(tar_bytes(numbered([0])))
    recipe = {"input": raw, "output": str(tmp_path / "out"), "steps": {"new": counting("sieve")}}
    for read in (lambda: wdsproc.run(recipe), lambda: open_dataset(raw)):
        with pytest.raises(UsageError) as refusal:
            read()
        assert "add `splits: [train, val]`" in str(refusal.value) and f"such as {raw}/train." in str(refusal.value)
    assert not (tmp_path / "out").exists()
    assert [shard.stem for shard in open_dataset(f"{raw}/train").shards] == ["s0"]
