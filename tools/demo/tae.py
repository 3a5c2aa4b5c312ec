"""Train a tiny causal TAE for a few seconds, and save it in the published checkpoints' layout."""

from math import prod
from pathlib import Path

import numpy as np

from wdsproc.models.motion import WIDTH

_STEPS, _CLIPS_PER_STEP, _FRAMES = 300, 16, 56


def initial_weights(hidden: int, latent: int = 16, depth: int = 3) -> dict:
    """Untrained and seeded: a start for training, or something to time."""
    import torch

    square = (hidden, hidden, 3)
    shapes = {"encoder.model.0.conv": (hidden, WIDTH, 3), "encoder.model.4.conv": square}
    shapes |= {"encoder.proj": (2 * latent, hidden), "decode_proj": (hidden, latent)}
    shapes |= {
        "decoder.model.0.conv": square,
        "decoder.model.4.conv": square,
        "decoder.model.6.conv": (WIDTH, hidden, 3),
    }
    for stage in (2, 3):
        shapes |= {f"encoder.model.{stage}.0.conv": (hidden, hidden, 4), f"decoder.model.{stage}.2.conv": square}
        for stack in (f"encoder.model.{stage}.1", f"decoder.model.{stage}.0"):
            for block in range(depth):
                shapes |= {f"{stack}.model.{block}.conv1": square, f"{stack}.model.{block}.conv2": (hidden, hidden, 1)}
    random, weights = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = torch.randn(shape, generator=random) * 0.7 / prod(shape[1:]) ** 0.5
        weights[f"{name}.bias"] = torch.zeros(shape[0])
    return weights


def save_checkpoint(weights: dict, path: Path) -> None:
    import torch

    torch.save({"net": {f"tae.{name}": tensor.detach() for name, tensor in weights.items()}}, path)


def train_tiny_tae(clips: list[np.ndarray], path: Path) -> float:
    """From normalised clips. Gives the share of their variance that is left unexplained."""
    import torch

    from wdsproc.models.tae import TaeDecoder, TaeEncoder

    weights = initial_weights(hidden=48, depth=1)
    weights["encoder.proj.bias"][16:] = -6  # Little noise at first.
    optimizer = torch.optim.Adam([tensor.requires_grad_() for tensor in weights.values()])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=_STEPS)
    random, noise = np.random.default_rng(0), torch.Generator().manual_seed(0)
    for _ in range(_STEPS):
        chosen = (clips[number] for number in random.integers(len(clips), size=_CLIPS_PER_STEP))
        crops = [clip[random.integers(len(clip) - _FRAMES + 1) :][:_FRAMES] for clip in chosen]
        motion = torch.tensor(np.stack(crops, axis=1), dtype=torch.float32)
        mu, logvar = TaeEncoder(weights, 3)(motion)
        decoded = TaeDecoder(weights, 3)(mu + (logvar / 2).exp() * torch.randn(mu.shape, generator=noise))
        loss = (decoded - motion).square().mean() + 1e-4 * (mu.square() + logvar.exp() - logvar).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        schedule.step()
    save_checkpoint(weights, path)
    with torch.no_grad():
        motion = torch.tensor(np.stack([clip[:_FRAMES] for clip in clips], axis=1), dtype=torch.float32)
        decoded = TaeDecoder(weights, 3)(TaeEncoder(weights, 3)(motion)[0])
        return float((decoded - motion).square().mean() / motion.square().mean())
