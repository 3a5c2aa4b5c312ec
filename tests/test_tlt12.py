"""The TLT12 interface, the demo data and example_load."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

from demo.scene import draw
from demo.sequences import RANGES, SYNSETS, write_split
from helpers import ROOT, Job, counting, pillow_rgb
from wdsproc import tlt12


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("demo"))
    write_split(job.raw, 7, seed=0, n_frames=3)
    job.write({"extra": counting("Scale", "latents.npy", tag="a")}).run()
    return job.out


def by_webdataset(folder):
    urls = sorted(map(str, folder.glob("*.tar*")))
    return {sample["__key__"]: sample for sample in webdataset.WebDataset(urls, shardshuffle=False).decode("torchrgb")}


def check_batches(batches, folder):
    expected, seen = by_webdataset(folder), []
    for batch in batches:
        for row, key in enumerate(batch["__key__"]):
            sample = expected[key]
            seen.append(key)
            frames = torch.stack([sample[field] for field in sorted(sample) if field.startswith("frame_")])
            torch.testing.assert_close(batch["frames"][row], frames, atol=1e-7, rtol=0)
            for name, field in (("latents",) * 2, ("base_latent",) * 2, ("traversal_velocities", "velocities")):
                assert torch.equal(batch[name][row], torch.tensor(sample[f"{field}.npy"]))
            for name in ("synset_id", "obj_id", "traversal_factors"):
                assert type(batch[name]) is list and batch[name][row] == sample["meta.json"][name]
    assert sorted(seen) == sorted(expected)


def test_every_kind_of_source_gives_webdatasets_values(split):
    dataset = tlt12.TraversalWebDataset(f"{split}/shard-0000{{0..1}}.tar")
    check_batches(tlt12.make_loader(dataset, 2, num_workers=2), split)
    check_batches(tlt12.make_loader(f"{split}/*.tar", 3, num_workers=0, shuffle=0), split)
    check_batches(tlt12.make_loader(dataset.dataset(batch_size=4), num_workers=1), split)
    batch = next(iter(dataset.dataset(2)))
    assert torch.equal(batch["extra"], 2 * batch["latents"]) and batch["caption"][0].startswith("A drawn")


def test_attributes_filters_and_transform(split, tmp_path):
    dataset = tlt12.TraversalWebDataset(split, transform=lambda frame: frame[:, :4, :5] * 0 + 2, shuffle=0)
    assert (dataset.n_sequences, dataset.n_frames, dataset.image_size) == (7, 3, 128)
    assert dataset.latent_ranges.shape == (10, 2) and dataset.factor_name(2) == "rot_z"
    metas = {key: sample["meta.json"] for key, sample in by_webdataset(split).items()}
    for pipeline, wanted in (
        (dataset.filter_by_factor("floor_hue"), lambda meta: 3 in meta["traversal_factors"]),
        (dataset.filter_by_factor(5), lambda meta: 5 in meta["traversal_factors"]),
        (dataset.filter_by_synset("00000002"), lambda meta: meta["synset_id"] == "00000002"),
    ):
        found = sorted(sample["__key__"] for sample in pipeline)
        assert found and found == [key for key, meta in metas.items() if wanted(meta)]
    assert torch.equal(next(iter(tlt12.make_loader(dataset, 2, 0)))["frames"], torch.full((2, 3, 3, 4, 5), 2.0))
    with pytest.raises(ValueError, match="Did you mean 'rot_x'"):
        dataset.filter_by_factor("rotx")
    bare = tlt12.TraversalWebDataset(split, info_dir=tmp_path)
    assert (bare.n_sequences, bare.image_size, bare.latent_names) == (None, None, [])


def test_labels_come_from_the_users_file_or_sorted_ids(tmp_path):
    names, indices = tlt12.read_labels(tmp_path / "train")
    assert (names["03001627"], indices["02691156"], indices["04530566"]) == ("chair", 0, 11)
    (tmp_path / "synset_labels.json").write_text(
        json.dumps({"synsets": {"03001627": {"name": "seat", "class_index": 9}}})
    )
    assert tlt12.read_labels(tmp_path / "train") == ({"03001627": "seat"}, {"03001627": 9})


def test_the_demos_frames_follow_their_factors(split):
    middle = np.mean(RANGES, axis=1)
    for factor, (low, high) in enumerate(RANGES):
        moved = middle + (high - low) * 0.2 * (np.arange(10) == factor)
        assert np.abs(np.int16(draw("cube", moved, 64)) - np.int16(draw("cube", middle, 64))).max() > 15
    for sample in webdataset.WebDataset([str(split / "shard-00000.tar")], shardshuffle=False):
        latents, meta = np.load(io.BytesIO(sample["latents.npy"])), json.loads(sample["meta.json"])
        assert np.flatnonzero(np.ptp(latents, axis=0)).tolist() == meta["traversal_factors"]
        drawn = np.int16(draw(SYNSETS[meta["synset_id"]], latents[2], 128))
        assert np.abs(pillow_rgb(sample["frame_0002.jpg"]) - drawn).mean() < 2


def example_load(*arguments):
    command = [sys.executable, ROOT / "tools/example_load.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_example_load(split, tmp_path):
    shown = example_load("--shards", split, "--batch-size", "2", "--gif", tmp_path / "a.gif").stdout
    for words in ("Sequences:  7", "(2, 3, 3, 128, 128)  torch.float32 in [", "extra ", "varying: ", "Class labels: ["):
        assert words in shown
    with Image.open(tmp_path / "a.gif") as gif:
        delays = [gif.seek(n) or gif.info["duration"] for n in range(gif.n_frames)]
        assert (len(delays), sum(delays), gif.info["loop"]) == (3, 250, 0)
    failed = example_load("--shards", tmp_path)
    assert failed.returncode == 2 and failed.stderr.count("\n") == 1 and "no shards" in failed.stderr


def test_the_real_shards(reference):
    check_batches(tlt12.make_loader(reference / "tlt12", 3, num_workers=2), reference / "tlt12")
    assert tlt12.TraversalWebDataset(reference / "tlt12").class_indices["02958343"] == 2
