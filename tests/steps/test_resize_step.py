"""The step `resize`, held against Pillow."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms

import wdsproc
from helpers import encoded, load_step, npy, picture, pillow_rgb, write_tar
from media import animation, as_pillow_shows, ffmpeg_frames, panning, video_file, with_orientation
from wdsproc.engine.recipe.recipe import load_recipe
from wdsproc.errors import SampleError, UsageError
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage import limits

pytestmark = pytest.mark.usefixtures("worker_in_process")
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def step_of(source, **options):
    steps = {"small": {"use": "resize", "from": source, **options}}
    return load_recipe({"input": "x", "output": "y", "steps": steps}).steps["small"]


def resized(data, selector=(), **options):
    """The file that the step makes of this one, and what it counts it as."""
    source = {"field": "img", **dict(selector)}
    value = step_of(source, **options).selectors[0].fetch(Sample.from_bytes("k", {"img": data}))
    result = load_step({"use": "resize", **options}).prepare_sample([value])
    (treatment,) = result.counts
    return result.outputs[""].data, treatment


def noise(height, width, channels=3):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8))


def assert_resized_as_by_pillow(data, pixels, width, height):
    expected = np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
    assert pillow_rgb(data).shape == expected.shape
    assert np.abs(pillow_rgb(data).astype(int) - expected).max() <= 2  # One level for each of the two passes.


@pytest.mark.parametrize(
    "data",
    [
        *(with_orientation(noise(60, 100), orientation) for orientation in range(1, 9)),
        *(with_orientation(noise(60, 100), 6, format) for format in ("PNG", "WEBP", "TIFF")),
        *(encoded(noise(60, 100).convert(mode)) for mode in ("L", "CMYK")),
        *(encoded(noise(60, 100, 4).convert(mode), "PNG") for mode in ("RGBA", "LA", "P", "1")),
        encoded(noise(60, 100), progressive=True),
    ],
    ids=lambda data: str(len(data)),
)
def test_a_picture_is_resized_as_a_viewer_shows_it(data):
    shown = as_pillow_shows(data)
    result, treatment = resized(data, size=25, format="png")
    assert_resized_as_by_pillow(result, shown, *((41, 25) if len(shown) == 60 else (25, 41)))
    assert treatment == "resized" and not Image.open(io.BytesIO(result)).getexif()


@pytest.mark.parametrize(
    ("shape", "size", "expected"),
    [((3, 3000), 2, (2, 2000)), ((900, 1), 8, (900, 1)), ((50, 50), 1, (1, 1)), ((10, 40), [30, 20], (30, 20))],
)
def test_extreme_shapes_and_a_fixed_size(shape, size, expected):
    for format in ("jpg", "webp", "png"):
        result, _ = resized(encoded(noise(*shape), "BMP"), size=size, format=format)
        assert pillow_rgb(result).shape[:2] == expected
    assert_resized_as_by_pillow(result, np.asarray(noise(*shape)), *expected[::-1])


@pytest.mark.parametrize(("format", "name"), [("JPEG", "JPEG"), ("webp", "WEBP")])
@pytest.mark.parametrize("quality", [30, 95])
def test_compression_is_pillows(format, name, quality):
    result, treatment = resized(encoded(picture(0, 50, 70), "PNG"), size=64, format=format, quality=quality)
    assert treatment == "converted" and Image.open(io.BytesIO(result)).format == name
    assert result == encoded(picture(0, 50, 70), name, quality=quality)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (encoded(picture(0), comment="mine"), {"size": 24, "quality": 10}),
        (encoded(picture(0).convert("L"), progressive=True), {"size": 100}),
        (with_orientation(picture(0), 1), {"size": [24, 32]}),
        (encoded(picture(0).convert("RGBA"), "PNG"), {"size": 24, "format": "png"}),
        (encoded(picture(0).convert("P"), "PNG"), {"size": 24, "format": "png"}),
        (encoded(picture(0), "WEBP"), {"size": 24, "format": "webp"}),
    ],
    ids=["jpeg", "grey", "exact size", "opaque", "palette", "webp"],
)
def test_a_small_picture_keeps_its_bytes_unless_it_is_damaged(data, options):
    assert resized(data, **options) == (data, "kept")
    with pytest.raises(SampleError, match="img: "):
        resized(data[:-60], **options)


def test_a_small_picture_that_readers_would_disagree_on_is_written_anew():
    def plainly_read(data, format="png", **selector):
        result, treatment = resized(data, selector, size=100, format=format)
        image = Image.open(io.BytesIO(result))
        assert treatment == "converted" and image.mode == "RGB" and not image.getexif()
        assert getattr(image, "n_frames", 1) == 1
        return np.asarray(image).astype(int)

    for format, name in (("jpg", "JPEG"), ("png", "PNG")):
        turned = with_orientation(picture(0), 6, name)
        assert np.abs(plainly_read(turned, format) - as_pillow_shows(turned)).mean() < 3
        assert np.abs(plainly_read(turned, format, orientation="stored") - pillow_rgb(turned)).mean() < 3
    cmyk = encoded(picture(0).convert("CMYK"))
    assert np.abs(plainly_read(cmyk, "jpg") - pillow_rgb(cmyk)).mean() < 3
    clear = encoded(noise(8, 8, 4), "PNG")
    for background in ("white", "black"):
        assert np.abs(plainly_read(clear, background=background) - as_pillow_shows(clear, background)).max() <= 1
    assert (plainly_read(clear, background="none") == pillow_rgb(clear)).all()
    assert (plainly_read(encoded(Image.fromarray(np.full((4, 4), 0x8000, np.uint16)), "PNG")) == 128).all()
    assert (plainly_read(animation("PNG")) == np.asarray(picture(0))).all()
    assert plainly_read(encoded(picture(0)), "jpg", size=12).shape == (12, 16, 3)


@pytest.mark.parametrize("format", ["jpg", "png", "webp"])
def test_a_colour_profile_is_carried_over_if_it_is_for_rgb(format):
    def profile_after(image, source_format, profile):
        result, _ = resized(encoded(image, source_format, icc_profile=profile), size=8, format=format)
        return Image.open(io.BytesIO(result)).info.get("icc_profile")

    long = SRGB + np.random.default_rng(0).bytes(150_000)  # A JPEG needs three segments for it.
    for source_format in ("JPEG", "PNG"):
        assert [profile_after(picture(0), source_format, it) for it in (SRGB, long, None)] == [SRGB, long, None]
    assert profile_after(picture(0).convert("CMYK"), "JPEG", SRGB[:16] + b"CMYK" + SRGB[20:]) is None


def test_fast_gives_the_same_size_and_nearly_the_same_pixels():
    data = with_orientation(picture(0, 401, 703), 6)
    exact, fast = (pillow_rgb(resized(data, {"fast": it}, size=24, format="png")[0]) for it in (False, True))
    assert exact.shape == fast.shape == (42, 24, 3) and 0 < np.abs(exact.astype(int) - fast).mean() < 2


def test_what_a_format_cannot_hold_and_wrong_options():
    with pytest.raises(SampleError, match=r"16400 x 2, and a \.webp file holds at most 16,383"):
        resized(encoded(noise(2, 16400), "PNG"), size=8, format="webp")
    with pytest.raises(SampleError, match=r"at most 65,500 pixels a side.*format: png"):
        resized(encoded(noise(65501, 1), "PNG"), size=8)
    for options, message in [
        ({}, "size: this key is missing"),
        ({"size": 0}, "size"),
        ({"size": [8, 70000]}, "at most 65,500"),
        ({"size": 8, "format": "gif"}, "'jpg', 'png' or 'webp'"),
        ({"size": 8, "quality": 101}, "quality"),
        ({"size": 8, "format": "png", "quality": 80}, "lossless"),
    ]:
        with pytest.raises(UsageError, match=message):
            step_of("jpg", **options)


def test_the_field_is_known_in_advance_only_for_one_picture():
    for source in ("jpg", "a.jpg;png", {"field": "gif", "as": "image"}):
        assert step_of(source, size=8, format="webp").suffixes == [".webp"]
    for source in ("f_*.jpg", "jpg;mp4", "x.npy", "photo", {"field": "webp", "as": "video"}):
        assert step_of(source, size=8).suffixes is None


def test_a_run_on_untidy_pictures(job):
    small, large = encoded(picture(1)), encoded(picture(2, 90, 60))
    members = {"a.jpg": small, "b.jpg": large, "c.jpg": encoded(picture(3), "PNG"), "d.jpg": small[:-60]}
    write_tar(job.raw / "s.tar", members | {"e.jpg": b"<html>", "f.png": encoded(picture(4, 60, 60), "PNG")})
    job.write({"small": {"use": "resize", "from": "jpg;png", "size": 30}}, max_rejects=2).run()
    written = job.members()
    assert written["a.small.jpg"] == small and written["b.jpg"] == large
    assert job.info()["steps"]["small"]["counts"] == {"kept": 1, "resized": 2, "converted": 1}
    assert "damaged JPEG" in job.rejected()["d"]["reason"] and "not an image" in job.rejected()["e"]["reason"]
    shapes = [tuple(sample["small.jpg"].shape) for sample in wdsproc.ShardDataset(job.out, "small.jpg")]
    assert shapes == [(3, 24, 32), (3, 45, 30), (3, 24, 32), (3, 30, 30)]
    job.run(output=job.folder / "again")
    assert (job.folder / "again/s.tar").read_bytes() == (job.out / "s.tar").read_bytes()


def test_frames_are_numbered_and_read_back_in_order(job):
    frames = panning(12)
    video = video_file(frames)
    members = {f"a.f_{number}.png": encoded(Image.fromarray(frame), "PNG") for number, frame in enumerate(frames)}
    write_tar(job.raw / "s.tar", members | {"b.mp4": video, "c.x.npy": npy(np.stack(frames)), "d.mp4": video[:-900]})
    job.write({"small": {"use": "resize", "from": "f_*.png;mp4;x.npy", "size": 16, "format": "png"}}).run()
    assert [name for name in job.members() if name.startswith("b.small")] == [f"b.small_{n:04d}.png" for n in range(12)]
    assert job.info()["steps"]["small"]["counts"] == {"resized": 36} and list(job.rejected()) == ["d"]
    loaded = wdsproc.ShardDataset(job.out, {"frames": "small_*.png"})
    for sample, originals in zip(loaded, [frames, ffmpeg_frames(video), frames], strict=True):
        expected = np.stack([Image.fromarray(frame).resize((24, 16)) for frame in originals])
        assert np.abs(sample["frames"].permute(0, 2, 3, 1).numpy().astype(int) - expected).max() <= 2


def test_a_result_too_large_for_memory_and_a_field_that_is_no_picture(monkeypatch):
    encoder = load_step({"use": "resize", "size": 16})
    monkeypatch.setattr(limits.SEQUENCE_BYTES, "value", 3000)
    long, text = encoder.prepare([[np.stack(panning(12))], ["a caption"]])
    assert "WDSPROC_MAX_SEQUENCE_BYTES" in str(long) and "not images" in str(text)


def test_the_same_recipe_can_read_the_results_and_store_them_under_the_originals_names(job):
    write_tar(job.raw / "s.tar", {f"a.f_{number}.jpg": encoded(picture(number)) for number in range(3)})
    job.code("def shape(batch): return [frames.shape for frames in batch]")
    steps = {
        "small": {"use": "resize", "from": "f_*.jpg", "size": 12},
        "new": {"use": "steps.py:shape", "from": "small_*.jpg"},
    }
    job.write(steps, keep=["*", "!f_*.jpg"], rename={"small_*.jpg": "f_*.jpg"}).run()
    assert job.arrays()["a"].tolist() == [3, 12, 16, 3]
    assert list(job.members()) == ["a.f_0000.jpg", "a.f_0001.jpg", "a.f_0002.jpg", "a.new.npy"]
