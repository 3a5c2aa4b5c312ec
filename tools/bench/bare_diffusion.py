"""A VAE's and a pipeline's text encoders' own rates in samples per second, on tensors that are on the device."""

import json
from collections.abc import Sequence
from pathlib import Path

import diffusers
import torch
import transformers

from bench.bare import _rate
from wdsproc.models.pretrained import load_quietly


def vae(folder: Path, device: str, dtype: torch.dtype, sizes: Sequence[tuple[int, int]], batch_size: int) -> float:
    """On one full batch of each width and height."""
    diffusers.logging.set_verbosity_error()
    model = diffusers.AutoencoderKL.from_pretrained(folder).to(device, dtype).eval()
    batches = [torch.randn(batch_size, 3, height, width, device=device, dtype=dtype) for width, height in sizes]
    return _rate(model.encode, batches, device) * len(batches) * batch_size


def text_encoders(pipeline: Path, device: str, dtype: torch.dtype, lengths: Sequence[int], batch_size: int) -> float:
    """Each encoder reads its own number of tokens."""
    load_quietly()
    index = json.loads((pipeline / "model_index.json").read_text())
    seconds = 0.0
    for name, length in zip(("text_encoder", "text_encoder_2"), lengths, strict=True):
        model = getattr(transformers, index[name][1]).from_pretrained(pipeline / name, dtype=dtype).to(device).eval()
        batches = [torch.randint(model.config.vocab_size, (batch_size, length), device=device)] * 4
        seconds += 1 / (_rate(model, batches, device) * len(batches) * batch_size)
    return 1 / seconds
