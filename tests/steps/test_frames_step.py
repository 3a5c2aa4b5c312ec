"""Step `frames`, against transformers' own models and Pillow-based processors."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from helpers import encoded, load_step, picture, pillow_rgb, write_tar
from small_models import SQUARE, VISION, saved
from wdsproc import SampleError, UsageError
from wdsproc.engine.launch.devices import Devices
from wdsproc.models.preprocess import Preprocessing

PICTURES = [np.array(picture(seed, *size)) for seed, size in enumerate([(40, 56), (40, 56), (75, 33), (20, 20)])]


def values(encoder, column, batch_size=3):
    return [outcome.outputs[""] for outcome in encoder([column], batch_size)]


def assert_near(found, expected):
    """Our resize is within one level of Pillow's, which moves an embedding by less than this share of its length.

    At equal lengths, that is a cosine of 0.9999.
    """
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    assert (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max() < 0.014


@pytest.mark.parametrize("kind", ["clip", "siglip", "vit", "registers", "resnet", "convnext"])
@torch.no_grad()
def test_every_family_on_pictures_of_mixed_sizes(kind, tmp_path):
    _, processor, embed = saved(kind, tmp_path)
    expected = embed(processor(images=PICTURES, return_tensors="pt")["pixel_values"])
    assert_near(values(load_step({"use": "frames", "model": tmp_path}), PICTURES), expected)
    patches = values(load_step({"use": "frames", "model": tmp_path, "features": "patches", "size": [32, 48]}), PICTURES)
    assert {rows.shape for rows in patches} == {(24, 16 if "n" in kind else 32)}


@torch.no_grad()
def test_size_patches_and_pool(tmp_path):
    model, processor, _ = saved("registers", tmp_path)
    clip = np.stack([np.asarray(picture(seed, 40, 56)) for seed in range(5)])
    by_their_code = {
        48: processor(images=list(clip), size={"shortest_edge": 48}, crop_size={"height": 48, "width": 48}),
        (16, 24): processor(images=list(clip), size={"height": 16, "width": 24}, do_center_crop=False),
    }
    for size, pixels in by_their_code.items():
        expected = model(torch.tensor(np.stack(pixels["pixel_values"]))).last_hidden_state[:, 5:]
        options = {"use": "frames", "model": tmp_path, "size": size, "features": "patches"}
        (found,) = values(load_step(options), [clip])
        assert_near(found, expected)
        np.testing.assert_allclose(values(load_step(options | {"pool": "mean"}), [clip])[0], found.mean(0), atol=1e-6)


@torch.no_grad()
def test_pictures_that_need_no_resize_have_the_references_values(tmp_path):
    _, processor, embed = saved("siglip", tmp_path)
    pictures = [np.array(picture(seed, 32, 32)) for seed in range(4)]
    expected = embed(processor(images=pictures, return_tensors="pt")["pixel_values"]).numpy()
    found = values(load_step({"use": "frames", "model": tmp_path}), pictures)
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max(), rtol=0)


@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
def test_a_photo_is_shrunk_to_within_one_level_of_pillow(resample):
    processor = hf.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size=SQUARE, resample=resample)
    preprocessing, random = Preprocessing.declared_by(processor), np.random.default_rng(0)
    for height, width in random.integers(37, 400, (20, 2)):
        photo = np.array(picture(height, height, width)) // 2 + random.integers(0, 128, (height, width, 3), np.uint8)
        (expected,) = processor(images=photo, do_rescale=False, do_normalize=False)["pixel_values"]
        assert np.abs(preprocessing.shrink(photo).transpose(2, 0, 1).astype(int) - expected).max() <= 1


def test_only_a_new_output_defaults_to_bfloat16(job, monkeypatch):
    write_tar(job.raw / "s.tar", {"a.jpg": encoded(picture(0))})
    saved("vit", job.folder / "model")
    step = {"use": "frames", "from": "jpg", "model": "model"}
    job.write({"new": step}).run()
    exact, state_file = job.arrays()["a"], job.out / ".wdsproc/run.json"
    # The released version always used float32, and so recorded no choice.
    state = json.loads(state_file.read_text())
    del state["pins"]["precision of frames"]
    state_file.write_text(json.dumps(state))

    monkeypatch.setattr(Devices, "has_bfloat16", lambda self: True)
    assert not job.run().encoded and job.info()["steps"]["new"]["precision"] == "float32"
    job.run(force=True)
    assert job.info()["steps"]["new"]["precision"] == "bfloat16"
    assert 1e-5 < np.abs(job.arrays()["a"] - exact).max() / np.abs(exact).max() < 5e-2
    monkeypatch.undo()
    assert not job.run().encoded


def test_a_sequence_has_the_same_values_in_any_batch_as_alone(tmp_path):
    saved("resnet", tmp_path)
    encoder = load_step({"use": "frames", "model": tmp_path})
    clips = [np.stack([np.asarray(picture(10 * n + t, 30 + n % 2, 40)) for t in range(n)]) for n in (1, 7, 2, 4)]
    alone = [values(encoder, [clip], 1)[0] for clip in clips]
    for batch_size in (3, 64):
        for found, expected in zip(values(encoder, clips, batch_size), alone, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max(), rtol=0)
    bad = encoder([["text", np.zeros((4, 4, 3)), np.zeros((1, 200_000, 3), np.uint8)]], 4)
    assert all(isinstance(outcome, SampleError) for outcome in bad)


def test_models_that_would_give_wrong_values_are_refused(tmp_path):
    model, processor, _ = saved("vit", tmp_path / "partial")
    model.config.num_hidden_layers = 2
    model.config.save_pretrained(tmp_path / "partial")
    saved("vit", tmp_path / "odd")
    hf.MobileViTImageProcessorPil(size={"shortest_edge": 36}, crop_size=SQUARE).save_pretrained(tmp_path / "odd")
    hf.ViTMAEModel(hf.ViTMAEConfig(**VISION)).save_pretrained(tmp_path / "mae")
    processor.save_pretrained(tmp_path / "mae")
    for name, message in (("partial", "lacks weights"), ("odd", "cannot reproduce"), ("mae", "a 'vit_mae' model")):
        with pytest.raises(UsageError, match=message):
            load_step({"use": "frames", "model": tmp_path / name})


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/resnet-50", "google/vit-base-patch16-224"])
@torch.no_grad()
def test_hub_models(name):
    noise = np.random.default_rng(0).integers(0, 256, (301, 260, 3), np.uint8)
    pictures = [PICTURES[0], noise]
    pixels = hf.AutoImageProcessor.from_pretrained(name, backend="pil")(images=pictures, return_tensors="pt")
    output = hf.AutoModel.from_pretrained(name)(**pixels)
    expected = output.pooler_output.flatten(1) if "resnet" in name else output.last_hidden_state[:, 0]
    assert_near(values(load_step({"use": "frames", "model": name}), pictures), expected)


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/resnet-50"])
def test_reference_vectors(reference, name):
    clip = np.stack([np.asarray(Image.open(reference / f"video/demos/train/disc/0/{n}.png")) for n in range(5)])
    expected = np.load(reference / "video/hub.npz")["dinov2_small/disc/0" if "dino" in name else "resnet50/disc/0"]
    assert_near(values(load_step({"use": "frames", "model": name}), [clip])[0], expected)


@torch.no_grad()
def test_a_run_notices_new_weights_in_a_model_folder(job):
    members = {
        f"{key}.frames.{t}.jpg": encoded(picture(t + length))
        for key, length in (("a", 12), ("b", 2))
        for t in range(length)
    }
    write_tar(job.raw / "s.tar", sorted(members.items()))
    model, processor, embed = saved("vit", job.folder / "model")
    job.write({"new": {"use": "frames", "from": "frames.*.jpg", "model": "model"}}).run()
    frames = [pillow_rgb(members[f"a.frames.{t}.jpg"]) for t in range(12)]
    assert_near(job.arrays()["a"], embed(processor(images=frames, return_tensors="pt")["pixel_values"]))
    assert job.info()["fields"]["new.npy"]["shape"] == [None, 32]

    (job.folder / "model").rename(job.folder / "moved")
    assert not job.write({"new": {"use": "frames", "from": "frames.*.jpg", "model": "moved"}}).run().workers
    model.vit.layernorm.bias += 1
    model.save_pretrained(job.folder / "moved")
    assert "new: model changed, 1 of 1 shard" in str(job.run(dry_run=True))
