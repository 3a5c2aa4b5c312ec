"""Step `vae`: a picture or a video to the latents that a diffusion model is trained on."""
