"""Step `vae` on the published weights of Stable Diffusion's and SDXL's VAEs."""

import diffusers
import numpy as np
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from fetch_models import SD_VAE, SDXL_VAE

import wdsproc
from demo.pictures import draw_picture
from helpers import encoded, write_tar


@pytest.mark.parametrize(("model", "scaling_factor"), [(SD_VAE, 0.18215), (SDXL_VAE, 0.13025)])
@pytest.mark.usefixtures("worker_in_process")
@torch.no_grad()
def test_latents_and_their_decoding_are_those_of_diffusers(job, model, scaling_factor):
    random = np.random.default_rng(0)
    pictures = [draw_picture(random)[0].resize(size) for size in ((96, 96), (128, 64), (96, 96))]
    write_tar(job.raw / "s.tar", {f"{number}.png": encoded(it, "PNG") for number, it in enumerate(pictures)})
    # Both sides encode one picture at a time, because in diffusers too, a batch moves SDXL's latents by over 1e-4.
    step = {"use": "vae", "from": "png", "model": model, "buckets": 96, "bucket_step": 32, "batch_size": 1}
    job.write({"vae": step}).run()

    vae, latents = diffusers.AutoencoderKL.from_pretrained(model), job.arrays("vae.npy")
    for number, picture in enumerate(pictures):
        # With the channels last in memory, torch's CPU kernels stray six times as far from the result in float64.
        pixels = VaeImageProcessor().preprocess(picture).contiguous()
        expected = vae.encode(pixels).latent_dist.mean[0] * scaling_factor
        np.testing.assert_allclose(latents[str(number)], expected, atol=1e-4, rtol=0)
    decoded = wdsproc.LatentCodec.from_dataset(job.out).decode(latents["1"])
    shown = VaeImageProcessor().postprocess(vae.decode(torch.tensor(latents["1"])[None] / scaling_factor).sample)[0]
    assert np.abs(decoded.astype(int) - np.asarray(shown)).max() <= 1
