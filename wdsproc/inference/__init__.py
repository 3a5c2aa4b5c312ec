"""Use a dataset's stored values after training: decode latents and tokens, and compute rewards."""
