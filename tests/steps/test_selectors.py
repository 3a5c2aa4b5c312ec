"""Selectors in long form in a recipe, and the rules for pictures that an output keeps."""

import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from helpers import ROOT, Job, encoded, load_step, picture, pillow_rgb, read_tar, write_tar
from media import animation, as_pillow_shows, fetch, ffmpeg_frames, panning, video_file, with_orientation
from small_models import saved
from wdsproc import UsageError
from wdsproc.analysis.search import search
from wdsproc.engine.recipe.fingerprints import resolve_steps
from wdsproc.engine.recipe.recipe import load_recipe
from wdsproc.format.samples.selectors import Selector
from wdsproc.models.preprocess import Preprocessing
from wdsproc.steps.base import Upstream
from wdsproc.steps.pins import Pins

AS_SHOWN = {"orientation": "upright", "background": "white"}
SAME = "def step(batch):\n    return batch\n"


def corner(pixels):
    return [*pixels.shape[:2], *pixels[0, 0].tolist()]


def photos(job):
    """Those of the stored output, by key, and a further shard with the same ones under other keys."""
    members = read_tar(job.raw / "s0.tar")
    write_tar(job.raw / "s1.tar", {f"later-{name}": data for name, data in members.items()})
    return {name.partition(".")[0]: data for name, data in members.items()}


@pytest.fixture
def stored(tmp_path):
    """What the first release made of turned and transparent photos, with `frames` and with a user's step."""
    return Job(shutil.copytree(ROOT / "tests/data/photos-as-stored", tmp_path / "job"))


def test_an_upgrade_encodes_no_photo_again(stored):
    before = stored.shard_bytes()
    assert not stored.run().workers and stored.shard_bytes() == before
    spelled_out = "from: {field: jpg;png, orientation: stored, background: none}"
    stored.recipe.write_text(stored.recipe.read_text().replace("from: jpg;png", spelled_out))
    assert not stored.run().workers


@pytest.mark.slow
def test_later_shards_keep_the_old_rules_until_force(stored):
    files = photos(stored)
    assert stored.run().encoded == {"emb": 3, "corner": 3}
    old, corners = stored.arrays("emb.npy"), stored.arrays("corner.npy")
    for key, data in files.items():
        np.testing.assert_allclose(old[f"later-{key}"], old[key], atol=1e-4 * np.abs(old[key]).max())
        assert corners[f"later-{key}"].tolist() == corners[key].tolist() == corner(pillow_rgb(data))
    assert "pictures" not in stored.info()["steps"]["emb"]

    assert stored.run(force=True).encoded == {"emb": 6, "corner": 6}
    encoder = load_step({"use": "frames", "model": stored.folder / "model", "untrained": True})
    for key, data in files.items():
        expected = encoder([[as_pillow_shows(data)]], 1)[0].outputs[""]
        assert not np.allclose(expected, old[key], atol=1e-3)
        np.testing.assert_allclose(stored.arrays("emb.npy")[key], expected, atol=1e-4 * np.abs(expected).max())
        assert stored.arrays("corner.npy")[key].tolist() == corner(as_pillow_shows(data))
    assert stored.info()["steps"]["emb"]["pictures"] == AS_SHOWN and not stored.run().workers


def test_one_step_of_an_old_output_can_take_the_new_rules(stored):
    old, new = '"steps.py:corner", from: jpg;png', '"steps.py:corner", from: {field: jpg;png, orientation: upright}'
    stored.recipe.write_text(stored.recipe.read_text().replace(old, new))
    assert stored.run().encoded == {"corner": 3}
    assert stored.arrays("corner.npy")["six"].tolist() == corner(
        as_pillow_shows(read_tar(stored.raw / "s0.tar")["six.jpg"])
    )


def test_a_new_output_keeps_the_new_rules_for_a_step_that_comes_later(job):
    photo = with_orientation(picture(0), 6)
    write_tar(job.raw / "s.tar", {"a.jpg": photo, "a.cls": b"1"})
    job.own(SAME, "cls").run()
    assert "pictures" not in job.info()["steps"]["new"]
    job.own(SAME, "jpg").run()
    np.testing.assert_array_equal(job.arrays()["a"], as_pillow_shows(photo))
    assert job.info()["steps"]["new"]["pictures"] == AS_SHOWN


def test_a_fingerprint_covers_what_changes_values_and_no_more(job):
    job.code(SAME)

    def fingerprint(spec, is_old=False):
        steps = load_recipe(job.write({"new": {"use": "steps.py:step", "from": spec}}).recipe).steps
        return resolve_steps(steps, Pins({}, earlier_steps=[{}] if is_old else []), Upstream())[0].fingerprint

    for spec in ("x.npy", "json:a", "mp4", "__key__", "part_*.txt"):
        assert fingerprint(spec) == fingerprint(spec, is_old=True) == fingerprint({"field": spec})
    for spec in ("jpg", "txt;PNG.gz", "frame_*", "*.jpg", {"field": "mp4", "as": "video"}):
        assert fingerprint(spec) != fingerprint(spec, is_old=True)
    assert fingerprint("jpg") == fingerprint({"field": "jpg", "fast": False, **AS_SHOWN}, is_old=True)
    options = [{}, {"fast": True}, {"background": "black"}, {"size": 8}, {"as": "raw"}, {"default": None}]
    options += [{"default": float("inf")}, {"as": "video"}, {"as": "video", "fps": 2}, {"as": "video", "start": 2}]
    assert len({fingerprint({"field": "jpg", **it}) for it in options}) == len(options)
    for spec, message in (
        ({"field": "mp4", "as": "video", "start": "random", "frames": 2}, "is for the loader"),
        ({"field": "jpg", "fps": 2}, r"steps\.new\.from: .*`fps` needs"),
        (7, "a selector is text"),
    ):
        with pytest.raises(UsageError, match=message):
            fingerprint(spec)


def test_a_users_step_gets_each_kind(job, capfd):
    video, depth = video_file(panning(12)), np.arange(48, dtype=np.uint16).reshape(6, 8) + 500
    members = {"a.mp4": video, "a.png": encoded(Image.fromarray(depth), "PNG"), "a.json": b'{"caption": null}'}
    write_tar(job.raw / "s.tar", members)
    source = "def step(*columns):\n    return dict(zip(['clip', 'depth', 'caption', 'label'], columns))\n"
    selectors = [
        {"field": "mp4", "as": "video", "fps": 10, "start": 0.1, "frames": 2},
        {"field": "png", "as": "raw"},
        {"field": "json:caption", "default": "none"},
        {"field": "cls", "default": -1},
    ]
    job.own(source, selectors).run()
    np.testing.assert_array_equal(job.arrays("new_clip.npy")["a"], ffmpeg_frames(video)[[3, 6]])
    np.testing.assert_array_equal(job.arrays("new_depth.npy")["a"], depth)
    assert job.members()["a.new_caption.txt"] == b"none" and job.arrays("new_label.npy")["a"] == -1
    assert "no field matches 'cls'" in capfd.readouterr().err


def test_dark_and_animated_pictures_are_counted_with_their_cure(job):
    ramp = np.arange(256, dtype=np.uint16).reshape(16, 16)
    members = {f"{step}.png": encoded(Image.fromarray(ramp * step), "PNG") for step in (1, 16, 257)}
    write_tar(
        job.raw / "s.tar", members | {"moving.webp": animation("WEBP"), "still.webp": encoded(picture(0), "WEBP")}
    )
    counts = {"dark_16_bit_pictures": 2, "animations_read_as_pictures": 1}
    for summary in (job.own(SAME, "png;webp").run(), job.run()):
        assert summary.outputs[0].counts == {"new": counts}
        assert (
            "dark 16 bit pictures: 2" in str(summary) and "`as: raw`" in str(summary) and "`as: video`" in str(summary)
        )
    np.testing.assert_array_equal(job.arrays()["16"][..., 0], ramp >> 4)
    np.testing.assert_array_equal(job.arrays()["moving"], pillow_rgb(animation("WEBP")))


@pytest.mark.parametrize("filter", ["bicubic", "bilinear", "nearest-exact"])
def test_turning_after_shrinking_gives_the_same_values(filter):
    preprocessing, random = Preprocessing(36, (32, 32), filter, 1, (0,) * 3, (1,) * 3), np.random.default_rng(0)
    for orientation in range(1, 9):
        noise = Image.fromarray(random.integers(0, 256, (*random.integers(40, 200, 2), 3), np.uint8))
        data = with_orientation(noise, orientation)
        (frame,) = fetch(data, "jpg").frames()
        np.testing.assert_array_equal(preprocessing.shrink(frame), preprocessing.shrink(as_pillow_shows(data)))


@pytest.mark.slow
@torch.no_grad()
def test_frames_with_fast_photos_clips_and_any_extension(job):
    _, processor, embed = saved("clip", job.folder / "model")
    photo, video = with_orientation(picture(0, 400, 600), 8), video_file(panning(30))
    members = {"photo.jpg": photo, "renamed.rgb": photo, "video.mp4": video, "sticker.anim": animation("WEBP")}
    write_tar(job.raw / "s.tar", members)
    spec = {"field": "jpg;rgb;mp4;anim", "fast": True, "fps": 10, "start": 0.2, "frames": 5}
    summary = job.write({"new": {"use": "frames", "model": "model", "from": spec, "stride": 2}}).run()
    assert summary.outputs[0].counts == {"new": {"animations_read_as_pictures": 1}}

    def expected(frames):
        return embed(processor(images=list(frames), return_tensors="pt")["pixel_values"]).numpy()

    reduced = Image.open(io.BytesIO(photo))
    reduced.draft("RGB", (108, 72))
    found = job.arrays()
    np.testing.assert_allclose(found["photo"], expected([ImageOps.exif_transpose(reduced)])[0], atol=5e-3)
    np.testing.assert_allclose(found["renamed"], found["photo"], atol=1e-5)
    np.testing.assert_allclose(found["video"], expected(ffmpeg_frames(video)[[6, 12, 18]]), atol=5e-3)


@pytest.mark.slow
def test_captions_under_any_extension_and_in_a_named_encoding(job):
    from sentence_transformers import SentenceTransformer

    model, caption = "sentence-transformers/all-MiniLM-L6-v2", "the chef\u2019s café"
    members = {"a.caption": b"a cup", "a.txt": caption.encode("cp1252"), "b.cap": b"a hat", "b.txt": b"a hat"}
    write_tar(job.raw / "s.tar", members)
    sources = {"new": "caption;cap", "windows": {"field": "txt", "encoding": "cp1252"}}
    job.write({name: {"use": "text", "model": model, "from": spec} for name, spec in sources.items()}).run()
    found = [*job.arrays().values(), job.arrays("windows.npy")["a"]]
    expected = SentenceTransformer(model, device="cpu").encode(["a cup", "a hat", caption])
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert search(job.out, Selector("windows.npy"), None, "b")[0].caption == caption
    assert search(job.out, Selector("new.npy"), None, "b")[0].caption == "a cup"


@pytest.mark.slow
def test_a_video_is_read_in_parts_from_plain_and_compressed_shards(job, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (60, 256, 256, 3), np.uint8)
    video = video_file(noise, "matroska", "ffv1", 10, pix_fmt="bgr0")
    monkeypatch.setenv("WDSPROC_MAX_MEMBER_BYTES", str(len(video) // 2))
    write_tar(job.raw / "plain.tar", {"a.txt": b"", "a.mkv": video, "cut.mkv": video[:-2_000_000]})
    write_tar(job.raw / "packed.tar.gz", {"b.mkv": video}, "w:gz", compresslevel=0)
    job.own(SAME, {"field": "mkv", "as": "video", "start": 5.5}, keep=[], max_rejects=1).run()
    assert list(job.rejected()) == ["cut"] and set(job.arrays()) == {"a", "b"}
    for clip in job.arrays().values():
        np.testing.assert_array_equal(clip, noise[55:])
