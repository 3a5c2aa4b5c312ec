"""Diffusion models' VAEs and text encoders, on diffusers. `framing` and `families` need no torch."""
