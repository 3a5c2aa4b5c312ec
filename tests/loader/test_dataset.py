"""`ShardDataset`: fields, lookups, other people's shards, joins and streams."""

import os
import pickle
import shutil

import numpy as np
import pytest
import torch
import webdataset
from torch.utils.data import DataLoader

from helpers import Job, counting, encoded, npy, numbered, picture, pillow_rgb, snapshot, write_numbered, write_tar
from wdsproc import Blend, SampleError, ShardDataset, ShardError, UsageError, make_loader
from wdsproc.format.storage.byte_sources import FileSource
from wdsproc.viewer.starter import starter_recipe


def numbers(samples):
    return [int(sample["__key__"]) for sample in samples]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """raw/ -> out/, and add-ons from each. Samples 0..9 are in shards of 4, 1 and 5."""
    job = Job(tmp_path_factory.mktemp("made"))
    write_numbered(job.raw, [4, 1, 5])
    write_tar(job.folder / "other/s0.tar", numbered([50, 51, 52, 53]))
    job.write({"a": counting("Scale", tag="a"), "ok": counting("sieve", tag="s", filtered=[9])}).run()
    job.write({"b": counting("Scale", tag="b", factor=3)}, keep=[])
    job.run(output=job.folder / "whole")
    job.run(input=job.folder / "other", output=job.folder / "foreign")
    job.write({"c": counting("sieve", tag="c", filtered=[1, 4], rejected=[7])}, keep=[]).run(output=job.folder / "gaps")
    job.run(input=job.out, output=job.folder / "gaps-of-out")
    job.write({"a": counting("Scale", tag="a", factor=7)}, keep=[]).run(output=job.folder / "rival")
    return job.folder


def test_every_field_by_default(tmp_path):
    frames = {f"k.frame_{n}.jpg": encoded(picture(n)) for n in (10, 2, 1)}
    others = {"k.Pic.PNG": encoded(picture(0), "PNG"), "k.t5.npy": npy(np.ones(2, ">f8")), "k.json": b'{"a": 1}'}
    sample = ShardDataset(write_tar(tmp_path / "s.tar", frames | others | {"k.pkl": b"raw"}))[0]
    assert list(sample) == ["__key__", "frame_*.jpg", "pic.png", "t5.npy", "json", "pkl"]
    expected = np.stack([pillow_rgb(frames[f"k.frame_{n}.jpg"]) for n in (1, 2, 10)]).transpose(0, 3, 1, 2)
    assert torch.equal(sample["frame_*.jpg"], torch.tensor(expected)) and sample["frame_*.jpg"].dtype == torch.uint8
    assert sample["frame_*.jpg"].is_contiguous() and sample["pic.png"].shape == (3, 24, 32)
    assert (sample["t5.npy"].tolist(), sample["json"], sample["pkl"]) == ([1, 1], {"a": 1}, b"raw")


def test_only_the_chosen_bytes_are_read(tmp_path, monkeypatch):
    members = {
        f"{n}.{field}": data for n in range(3) for field, data in (("jpg", bytes(99_999)), ("json", b'{"n": 5}'))
    }
    dataset = ShardDataset(write_tar(tmp_path / "s.tar", members), {"n": "json:n"})
    assert len(dataset) == 3
    sizes, read = [], FileSource.read
    monkeypatch.setattr(FileSource, "read", lambda self, offset, size: sizes.append(size) or read(self, offset, size))
    assert dataset[1] == {"__key__": "1", "n": 5} and sizes == [8]


def test_lookups(tmp_path):
    write_tar(tmp_path / "a.tar", numbered([0, 1]))
    write_tar(tmp_path / "b.tar", {})
    write_tar(tmp_path / "c.tar", numbered([2]) | {"0001.txt": b"again", "bad.x.npy": b"junk"})
    dataset = pickle.loads(pickle.dumps(ShardDataset(tmp_path)))
    assert numbers([dataset[0], dataset[np.int64(2)], dataset[-2], dataset["0002"]]) == [0, 2, 1, 2]
    assert (len(dataset), dataset["a", "0001"]["txt"], dataset["c", "0001"]["txt"]) == (5, "sample 1", "again")
    for wanted, error, message in (
        ("0001", UsageError, "in several shards: a, c"),
        ("none", KeyError, "none"),
        (5, IndexError, "no sample 5"),
        ("bad", SampleError, r"c\.tar: key bad: x\.npy: not a \.npy array"),
    ):
        with pytest.raises(error, match=message):
            dataset[wanted]


def test_other_peoples_shards_are_indexed_once_into_the_cache(tmp_path, private_cache, capsys):
    write_tar(tmp_path / "a.tar", numbered([0, 1]))
    write_tar(tmp_path / "b.tgz", numbered([2]), "w:gz")
    write_tar(tmp_path / "c.tar.xz", numbered([3, 4]), "w:xz")
    before = snapshot(tmp_path)
    assert numbers(ShardDataset(tmp_path)) == list(range(5)) and "indexing" in capsys.readouterr().err
    cached = snapshot(private_cache)
    assert numbers(ShardDataset(tmp_path)) == list(range(5)) and not capsys.readouterr().err
    assert snapshot(tmp_path) == before and snapshot(private_cache) == cached
    for pattern in ("*.index", "*.unpacked"):
        for path in private_cache.rglob(pattern):
            path.write_bytes(b"damaged") if pattern == "*.index" else path.unlink()
        assert numbers(ShardDataset(tmp_path)) == list(range(5))
    write_tar(tmp_path / "b.tgz", numbered([7, 8]), "w:gz")
    assert numbers(ShardDataset(tmp_path)) == [0, 1, 7, 8, 3, 4]
    (tmp_path / "a.tar").write_bytes(before[tmp_path / "a.tar"][1][:2048])
    with pytest.raises(ShardError, match=r"a\.tar: the tar is cut"):
        len(ShardDataset(tmp_path))


def test_our_shards_need_no_indexing_and_a_copy_needs_no_hidden_folder(made, tmp_path, private_cache):
    assert [sample["a.npy"][0] for sample in ShardDataset(made / "out")] == [2 * n for n in range(9)]
    assert not list(private_cache.iterdir())
    copy = shutil.copytree(made / "out", tmp_path / "copy", ignore=shutil.ignore_patterns(".wdsproc"))
    assert numbers(ShardDataset(copy)) == list(range(9))
    (copy / "s1.tar").unlink()
    with pytest.raises(UsageError, match=r"missing: \S*s1\.tar"):
        ShardDataset(copy)


def test_a_shard_that_changes_is_an_error(made, tmp_path):
    copy = shutil.copytree(made / "out", tmp_path / "copy")
    dataset = ShardDataset(copy)
    assert numbers([dataset[0]]) == [0]
    os.replace(shutil.copyfile(copy / "s2.tar", tmp_path / "new"), copy / "s0.tar")  # Of the same size.
    with pytest.raises(ShardError, match=r"s0\.tar: the shard has changed"):
        dataset[0]
    with pytest.raises(ShardError, match=r"s0\.tar: it is not the file that dataset_info\.json lists"):
        ShardDataset(copy)[0]


@pytest.mark.parametrize(
    ("base", "add_ons", "kept", "left_out"),
    [
        ("raw", ["whole"], range(10), 0),
        ("out", ["whole"], range(9), 0),
        ("raw", ["gaps"], [0, 2, 3, 5, 6, 8, 9], 3),
        ("out", ["gaps-of-out"], [0, 2, 3, 5, 6, 8], 3),
        ("out", ["whole", "gaps"], [0, 2, 3, 5, 6, 8], 3),
    ],
)
def test_join(made, base, add_ons, kept, left_out):
    dataset = ShardDataset(made / base, join=[made / name for name in add_ons])
    assert (len(dataset), dataset.n_left_out) == (len(kept), left_out)
    for samples in (list(dataset), list(dataset.stream(shuffle=0))):
        assert numbers(samples) == list(kept)
        for number, sample in zip(kept, samples, strict=True):
            assert sample["x.npy"][0] == number
            assert sample["b.npy"][0] == 3 * number if "whole" in add_ons else sample["c.npy"] == 1
    assert sorted(int(key) for batch in make_loader(dataset, 4, 0) for key in batch["__key__"]) == list(kept)


@pytest.mark.parametrize(
    ("base", "add_on", "message"),
    [
        ("out", "foreign", "made from other data"),
        ("raw", "foreign", "made from other data"),
        ("out", "raw", "not written by `wdsproc run`"),
        ("out", "rival", "different fields called a.npy"),
    ],
)
def test_a_wrong_add_on_is_refused(made, base, add_on, message):
    for use in (len, lambda dataset: next(iter(dataset.stream()))):
        with pytest.raises(UsageError, match=message):
            use(ShardDataset(made / base, join=made / add_on))


def test_stream_is_a_webdataset_pipeline_that_needs_no_index(tmp_path, private_cache):
    write_numbered(tmp_path, [30, 30])
    dataset = ShardDataset(f"pipe:cat '{tmp_path}'/s{{0..1}}.tar", {"x": "x.npy"}, transform=lambda s: s | {"y": 1})
    stream = dataset.stream(shuffle=0)
    assert isinstance(stream, webdataset.DataPipeline) and numbers(stream) == list(range(60))
    batches = stream.select(lambda s: s["x"][0] < 5).map(lambda s: (s["x"] + s["y"],)).batched(3)
    assert [batch[0][:, 0].tolist() for batch in batches] == [[1, 2, 3], [4, 5]]
    first, second = (numbers(dataset.stream(shuffle=20)) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(60)) and first != second
    assert not list(private_cache.iterdir())
    with pytest.raises(UsageError, match=r"use this dataset's stream\(\)"):
        len(dataset)
    with pytest.raises(ShardError, match="exited with status 3"):
        list(ShardDataset(f"pipe:cat '{tmp_path}/s0.tar'; exit 3").stream())


@pytest.mark.parametrize("sizes", [[7], [5, 2, 3], [2] * 7])
def test_stream_splits_by_rank_and_worker_however_few_the_shards(tmp_path, sizes):
    dataset = ShardDataset(write_numbered(tmp_path, sizes))
    for world, workers in ((2, 2), (5, 0)):
        streams = (dataset.stream(rank=rank, world_size=world) for rank in range(world))
        shares = [numbers(DataLoader(stream, batch_size=None, num_workers=workers)) for stream in streams]
        assert sorted(number for share in shares for number in share) == list(range(sum(sizes))) and all(shares)


def test_masks_are_not_taken_for_frames(tmp_path):
    names = ["frame_0.png", "frame_0_mask.png", "frame_1.png", "frame_1.depth.png"]
    sample = ShardDataset(write_tar(tmp_path / "s.tar", {f"k.{name}": encoded(picture(0), "PNG") for name in names}))[0]
    assert {name: value.shape[0] for name, value in list(sample.items())[1:]} == {
        "frame_*.png": 2,
        names[1]: 3,
        names[3]: 3,
    }
    assert "from: frame_*[0-9].png" in starter_recipe(str(tmp_path))


def test_folders_with_different_models_under_one_name_get_a_warning(made, capsys):
    ShardDataset([made / "out", made / "rival"])
    assert "made a.npy with different models or options" in capsys.readouterr().err


def test_a_stray_copy_of_a_shard_is_named(made, tmp_path, capsys):
    out = shutil.copytree(made / "out", tmp_path / "out")
    ShardDataset(out)
    assert not capsys.readouterr().err
    shutil.copy(out / "s0.tar", out / "s0 (copy).tar")
    ShardDataset(out)
    assert f"does not list: {out}/s0 (copy).tar" in capsys.readouterr().err


def test_a_damaged_shard_that_is_restored_with_its_time_is_read(made, tmp_path):
    out = shutil.copytree(made / "out", tmp_path / "out", ignore=shutil.ignore_patterns(".wdsproc"))
    (out / "s0.tar").write_bytes((out / "s0.tar").read_bytes().replace(b"sample 0", b"sample X"))
    shutil.copystat(made / "out/s0.tar", out / "s0.tar")
    with pytest.raises(ShardError, match="not the file that"):
        ShardDataset(out)[0]
    shutil.copy2(made / "out/s0.tar", out / "s0.tar")
    assert ShardDataset(out)[0]["txt"] == "sample 0"


def test_an_open_dataset_in_place_of_an_address_is_refused_before_it_is_read(tmp_path):
    write_tar(tmp_path / "s.tar", {"a.json": b"{}", "b.json": b"damaged, so that reading it would raise"})
    with pytest.raises(UsageError, match=r"by a path or URL, or a list of them, not by .*ShardDataset"):
        ShardDataset(ShardDataset(tmp_path))


def test_a_refused_list_of_addresses_shows_no_password():
    with pytest.raises(UsageError, match=r"not by \[None, 'https://example\.invalid/a\.tar'\]"):
        ShardDataset([None, f"https://user:{'secret' * 20}@example.invalid/a.tar"])


def test_a_blend_warns_of_a_field_that_was_made_in_two_ways(made, capsys):
    Blend([ShardDataset(made / "whole"), ShardDataset(made / "foreign")])
    assert "different models" not in capsys.readouterr().err
    Blend([ShardDataset(made / "out").where("__key__ <> ''"), ShardDataset(made / "raw", join=[made / "rival"])])
    assert "blend made a.npy with different models or options" in capsys.readouterr().err
