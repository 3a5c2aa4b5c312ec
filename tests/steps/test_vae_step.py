"""Step `vae`, against Pillow's resizing, diffusers' own encoding, and what each pipeline does before it decodes."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import wdsproc
from helpers import encoded, load_step, npy, picture, write_tar
from small_diffusion import VAES, as_input, saved_vae, unscaled_by_pipeline
from wdsproc import SampleError, UsageError
from wdsproc.models.diffusion.framing import Buckets, BucketsWithoutUpscaling
from wdsproc.steps.builtin.vae.pixels import framed

VIDEO = {"wan": 4, "wan large": 4, "hunyuan": 4, "cogvideox": 4, "ltx": 8, "ltx with timestep": 8}


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def encode(folder, value, key="key", **options):
    (result,) = load_step({"use": "vae", "model": folder, **options})([[value], [key]], 4)
    return result


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flux")
    return saved_vae("flux", folder), folder


@torch.no_grad()
def flux_moments(vae, pixels):
    distribution = vae.encode(as_input(pixels[None])[:, :, 0]).latent_dist
    return ((distribution.mean[0] - 0.1159) * 0.3611).numpy(), (distribution.std[0] * 0.3611).numpy()


@pytest.mark.parametrize("family", [pytest.param(it, marks=() if it == "flux" else pytest.mark.slow) for it in VAES])
@pytest.mark.usefixtures("worker_in_process")
@torch.no_grad()
def test_each_family_gives_what_its_pipeline_decodes(job, family):
    vae, clip = saved_vae(family, job.folder / "vae"), noise(9 if family in VIDEO else 1, 32, 64)
    write_tar(job.raw / "s.tar", {"0.npy": npy(clip if family in VIDEO else clip[0])})
    step = {"use": "vae", "from": "npy", "model": "vae", "size": [32, 64]}
    job.write({"vae": step, "own": step | {"scaled": False}}).run()
    scaled, unscaled = job.arrays("vae.npy")["0"], job.arrays("own.npy")["0"]

    has_time = family in VIDEO or family == "qwen"
    (theirs,) = vae.encode(as_input(clip) if has_time else as_input(clip)[:, :, 0], return_dict=False)
    theirs = theirs if torch.is_tensor(theirs) else theirs.mode()
    tolerance = 1e-4 * min(1, float(theirs.abs().max()))
    np.testing.assert_allclose(unscaled, theirs[0, :, 0] if family == "qwen" else theirs[0], atol=tolerance, rtol=0)
    taken, shown = unscaled_by_pipeline(family, vae, torch.from_numpy(scaled)[None])
    np.testing.assert_allclose(taken, theirs, atol=tolerance, rtol=0)

    for name, latents in (("vae", scaled), ("own", unscaled)):
        decoded = wdsproc.LatentCodec.from_dataset(job.out, name).decode(latents)
        assert decoded.dtype == np.uint8 and decoded.shape == (clip if family in VIDEO else clip[0]).shape
        assert np.abs(decoded - shown.reshape(decoded.shape)).max() <= 0.6


def test_buckets_are_those_of_sd_scripts():
    small, large = Buckets(512, 64, 256, 1024), Buckets(1024, 64, 256, 2048)
    assert (len(small.sizes), small.fit(1080, 1920).target) == (17, (384, 640))
    assert (len(large.sizes), large.fit(1080, 1920).target) == (41, (768, 1344))
    assert small.fit(1080, 1920).conditioning == (1080, 1920, 0, 21, 384, 640)  # 682.67 wide, rounded up.
    assert all(small.fit(*size) == (size, size, size) for size in small.sizes)
    assert small.fit(10, 5000).target == (256, 1024)


def test_without_upscaling_a_small_picture_is_only_cropped():
    fit = BucketsWithoutUpscaling(512, 64).fit
    assert fit(300, 450) == ((300, 450), (300, 450), (256, 448))
    assert fit(1080, 1920) == ((1080, 1920), (384, 683), (384, 640))
    for height, width in np.random.default_rng(0).integers(200, 4000, (300, 2)).tolist():
        _, resized, target = fit(height, width)
        assert target[0] <= resized[0] <= height and target[1] <= resized[1] <= width
        assert target[0] % 64 == target[1] % 64 == 0
    with pytest.raises(SampleError, match="450 x 40 would have a side under `bucket_step: 64`"):
        fit(40, 450)


@pytest.mark.parametrize("size", [(301, 457), (90, 41), (40, 200)])
def test_resizing_is_pillows_lanczos_but_for_rounding(size):
    """Each of the two passes may round the other way, and in a few values in a million both do."""
    pixels = np.asarray(picture(0, *size)) // 2 + noise(*size) // 2
    ((ours, fit),) = framed(pixels, Buckets(128, 32, 64, 256))
    _, _, top, left, height, width = fit.conditioning
    theirs = np.asarray(Image.fromarray(pixels).resize(fit.resized[::-1], Image.Resampling.LANCZOS))
    levels = np.abs(ours.astype(int) - theirs[top : top + height, left : left + width])
    assert levels.max() <= 2 and (levels > 1).mean() < 1e-4 and (levels > 0).mean() < 0.02


@pytest.mark.usefixtures("worker_in_process")
def test_a_run_on_untidy_pictures(job, flux):
    vae, folder = flux
    sizes = [(64, 64), (48, 80), (80, 48), (32, 96)] * 3
    pictures = {f"{number:02d}": picture(number, *size) for number, size in enumerate(sizes)}
    members = {f"{key}.png": encoded(image, "PNG") for key, image in pictures.items()}
    turned = Image.Exif()
    turned[0x0112] = 6
    members["01.png"] = encoded(pictures["01"].transpose(Image.Transpose.ROTATE_90), "PNG", exif=turned)
    members |= {"12.png": b"not a picture", "13.png": encoded(picture(13, 1080, 1920))}
    write_tar(job.raw / "s.tar", members)
    step = {"use": "vae", "from": "png", "model": str(folder), "buckets": 64, "bucket_step": 16, "batch_size": 2}
    summary = job.write({"vae": step}, max_rejects=1).run()

    latents, conditioning = job.arrays("vae.npy"), job.arrays("vae_size.npy")
    assert list(latents) == [*pictures, "13"] and list(job.rejected()) == ["12"]
    for key, image in pictures.items():
        np.testing.assert_allclose(latents[key], flux_moments(vae, np.asarray(image))[0], atol=1e-5)
        assert conditioning[key].tolist() == [image.height, image.width, 0, 0, image.height, image.width]
    assert conditioning["13"].tolist() == [1080, 1920, 0, 2, 48, 80]
    entry = job.info()["steps"]["vae"]
    assert entry["counts"] == {"80x48": 4, "48x80": 3, "64x64": 3, "96x32": 3} and "80x48: 4" in str(summary)
    assert entry["constants"]["scale"] == pytest.approx([0.3611] * 16)
    assert not job.write({"vae": step | {"batch_size": 5, "seed": 3}}, max_rejects=1).run().encoded


def test_deviations_flips_and_samples(flux):
    (vae, folder), pixels = flux, noise(128, 128)
    outputs = encode(folder, pixels, size=128, std=True, flip=True).outputs
    mean, std = flux_moments(vae, pixels)
    for name, expected in zip(("", "std"), (mean, std), strict=True):
        np.testing.assert_allclose(outputs[name], expected, atol=1e-5)
    for name, expected in zip(("flipped", "flipped_std"), flux_moments(vae, pixels[:, ::-1].copy()), strict=True):
        np.testing.assert_allclose(outputs[name], expected, atol=1e-5)

    sampling = load_step({"use": "vae", "model": folder, "size": 128, "latent": "sample"})
    first, other, again = (it.outputs[""] for it in sampling([[pixels] * 3, ["a", "b", "a"]], 2))
    np.testing.assert_allclose(first, again, atol=1e-5)
    reseeded = encode(folder, pixels, "a", size=128, latent="sample", seed=1).outputs[""]
    deviates = np.stack([((it - mean) / std).ravel() for it in (first, other, reseeded)])
    np.testing.assert_allclose(np.cov(deviates), np.eye(3), atol=0.08)


def test_one_size_without_upscaling(flux):
    options = {"size": 64, "bucket_step": 16, "upscale": False}
    assert encode(flux[1], noise(40, 100), **options).outputs["size"].tolist() == [40, 100, 4, 18, 32, 64]
    assert encode(flux[1], noise(128, 256), **options).outputs["size"].tolist() == [128, 256, 0, 32, 64, 64]


@pytest.mark.usefixtures("worker_in_process")
def test_a_reduced_jpeg_records_its_true_size(job, flux):
    write_tar(job.raw / "s.tar", {"0.jpg": encoded(picture(0, 603, 811))})
    step = {"use": "vae", "from": "jpg", "model": str(flux[1]), "size": 32}
    job.write({"full": step, "fast": step | {"from": {"field": "jpg", "fast": True}}}).run()
    assert job.arrays("fast_size.npy")["0"].tolist() == [603, 811, 0, 5, 32, 32]
    np.testing.assert_allclose(job.arrays("fast.npy")["0"], job.arrays("full.npy")["0"], atol=0.05)


@pytest.mark.slow
@pytest.mark.usefixtures("worker_in_process")
@torch.no_grad()
def test_videos_are_cut_to_what_the_vae_takes(job):
    from demo.lerobot import write_video

    vae, members = saved_vae("wan", job.folder / "vae"), {}
    for length in (1, 4, 5, 11, 12):
        write_video(job.folder / "clip.mp4", [np.asarray(picture(time, 32, 48)) for time in range(length)], 8)
        members[f"{length}.mp4"] = (job.folder / "clip.mp4").read_bytes()
    write_tar(job.raw / "s.tar", members)
    job.write({"vae": {"use": "vae", "from": "mp4", "model": "vae", "size": [32, 48], "scaled": False}}).run()
    latents = job.arrays("vae.npy")
    assert {key: it.shape[1] for key, it in latents.items()} == {"1": 1, "4": 1, "5": 2, "11": 3, "12": 3}
    counts = {"48x32x1": 2, "48x32x5": 1, "48x32x9": 2, "cut_videos": 3, "cut_frames": 3 + 2 + 3}
    assert job.info()["steps"]["vae"]["counts"] == counts
    frames = wdsproc.ShardDataset(job.raw, {"clip": {"field": "mp4", "as": "video"}})["11"]["clip"]
    expected = vae.encode(as_input(frames[:9].permute(0, 2, 3, 1).numpy())).latent_dist.mean[0]
    np.testing.assert_allclose(latents["11"], expected, atol=1e-5)


def test_a_picture_vae_rejects_a_video(flux):
    assert "has several frames" in str(encode(flux[1], noise(2, 32, 32), size=32))


@torch.no_grad()
def test_tiling_is_diffusers_own_and_only_on_request(flux):
    (vae, folder), pixels = flux, noise(64, 64)
    whole, tiled = (encode(folder, pixels, size=64, tiling=tiling).outputs[""] for tiling in (False, True))
    expected = (vae.tiled_encode(as_input(pixels[None])[:, :, 0]).latent_dist.mean[0] - 0.1159) * 0.3611
    np.testing.assert_allclose(tiled, expected, atol=1e-5)
    assert np.abs(whole - tiled).max() > 1e-2


@pytest.mark.usefixtures("worker_in_process")
def test_force_upcast_keeps_a_vae_from_float16(job, capsys):
    write_tar(job.raw / "s.tar", {"0.npy": npy(noise(16, 16))})
    for name, force_upcast in (("upcast", True), ("safe", False)):
        saved_vae("sdxl", job.folder / name, force_upcast=force_upcast)
    step = {"use": "vae", "from": "npy", "size": 16, "precision": "float16"}
    job.write({name: step | {"model": name} for name in ("upcast", "safe")}).run()
    assert [entry["precision"] for entry in job.info()["steps"].values()] == ["float32", "float16"]
    assert "upcast overflows in float16" in capsys.readouterr().err
    assert 0 < np.abs(job.arrays("upcast.npy")["0"] - job.arrays("safe.npy")["0"]).max() < 1e-2


@pytest.mark.usefixtures("worker_in_process")
def test_of_a_pipelines_folder_only_the_vae_counts(job):
    write_tar(job.raw / "s.tar", {"0.npy": npy(noise(16, 16))})
    saved_vae("sd", job.folder / "pipeline/vae")
    job.write({"vae": {"use": "vae", "from": "npy", "model": "pipeline", "size": 16}}).run()
    (job.folder / "pipeline/unet.safetensors").write_text("trained further")
    assert not job.run().encoded

    (job.folder / "pipeline").rename(job.folder / "moved")
    with pytest.raises(UsageError, match=r"is no longer there\. .* give its new folder as model="):
        wdsproc.LatentCodec.from_dataset(job.out)
    with pytest.raises(UsageError, match=r"typo cannot stand for the recorded model .*pipeline\. Use model="):
        wdsproc.LatentCodec.from_dataset(job.out, model=job.folder / "typo")
    codec = wdsproc.LatentCodec.from_dataset(job.out, model=job.folder / "moved")
    assert codec.decode(torch.zeros(3, 4, 2, 5, dtype=torch.bfloat16)).shape == (3, 16, 40, 3)
    with pytest.raises(UsageError, match=r"takes latents \(4, h, w\) or a batch of them, not \(16, 2, 2\)"):
        codec.decode(np.zeros((16, 2, 2)))

    saved_vae("sdxl", job.folder / "pipeline/vae")
    with pytest.raises(UsageError, match="does not have the weights"):
        wdsproc.LatentCodec.from_dataset(job.out)
    assert job.run().encoded == Counter(vae=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give either `size`"),
        ({"size": 64, "buckets": 64}, "give either `size`"),
        ({"buckets": 17}, "the side of a square in pixels"),
        ({"buckets": 512, "min_side": 100}, "`min_side` must be a multiple"),
        ({"buckets": 512, "max_side": 256}, "must lie between"),
        ({"size": 512, "max_side": 1024}, "goes only with `buckets`"),
        ({"size": [64, 60]}, "`size` must be a multiple of 8"),
        ({"buckets": 64, "bucket_step": 4}, "`bucket_step` must be a multiple of 8"),
    ],
)
def test_sizes_that_make_no_sense_are_refused(flux, options, message):
    with pytest.raises(UsageError, match=message):
        load_step({"use": "vae", "model": flux[1], **options})


def test_models_that_would_give_wrong_latents_are_refused(tmp_path):
    step = {"use": "vae", "model": tmp_path, "size": 32}
    with pytest.raises(UsageError, match="neither a VAE nor a pipeline"):
        load_step(step)
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": "VQModel"}))
    with pytest.raises(UsageError, match="holds a VQModel, and the step `vae` knows AutoencoderKL, "):
        load_step(step)
    saved_vae("tiny", tmp_path)
    with pytest.raises(UsageError, match="an AutoencoderTiny gives no distribution"):
        load_step(step | {"latent": "sample"})
    weights = load_file(path := tmp_path / "diffusion_pytorch_model.safetensors")
    save_file({name: it.clone() for name, it in weights.items() if name != "encoder.layers.0.bias"}, path)
    with pytest.raises(UsageError, match=r"lacks weights.*encoder\.layers\.0\.bias"):
        load_step(step)
