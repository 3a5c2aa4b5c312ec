"""A tiny pipeline in SDXL's layout. Its VAE is trained for some seconds, and its text encoders keep random weights."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from bench.random_diffusion import TINY_CLIP, clip, kl_vae, save_without_denoiser, text_components

_STEPS, _PICTURES_PER_STEP, _SIDE = 400, 6, 32


def save_tiny_sdxl(pictures: list[Image.Image], folder: Path) -> float:
    """Gives the share of the pictures' variance that the VAE leaves unexplained."""
    torch.set_num_threads(1)  # So small a model gains nothing from more, and crawls if they compete for a core.
    squares = np.stack([ImageOps.fit(picture, (_SIDE, _SIDE)) for picture in pictures])
    pixels = torch.from_numpy(squares).permute(0, 3, 1, 2) / 127.5 - 1
    vae = _trained_vae(pixels)
    with torch.no_grad():
        latents = vae.encode(pixels).latent_dist.mean
        error = (vae.decode(latents).sample - pixels).square().mean() / pixels.var()
    vae.register_to_config(scaling_factor=1 / float(latents.std()))  # The denoiser then gets a deviation of 1.
    text = text_components(clip(TINY_CLIP), clip(TINY_CLIP, has_projection=True, pad_token="!"))
    save_without_denoiser(folder, "StableDiffusionXLPipeline", text | {"vae": vae})
    return float(error)


def _trained_vae(pixels: torch.Tensor):
    vae = kl_vae((16, 16, 16), layers_per_block=1, mid_block_add_attention=False, use_quant_conv=False)
    torch.nn.init.constant_(vae.encoder.conv_out.bias[vae.config.latent_channels :], -8)  # Little noise at first.
    optimizer = torch.optim.Adam(vae.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=_STEPS)
    for _ in range(_STEPS):
        batch = pixels[torch.randint(len(pixels), (_PICTURES_PER_STEP,))]
        latents = vae.encode(batch).latent_dist
        loss = (vae.decode(latents.sample()).sample - batch).square().mean() + 1e-7 * latents.kl().mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return vae
