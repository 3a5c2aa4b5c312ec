"""An audio model's own rate in sounds per second, on inputs that are ready on the device."""

from collections.abc import Sequence

import torch
import transformers

from bench.bare import _groups, _rate
from wdsproc.models.pretrained import load_quietly


def audio_model(location, device: str, lengths: Sequence[float], batch_size: int) -> float:
    """In float32, for sounds of so many seconds, in batches of like length. Whisper is given its spectrograms."""
    load_quietly()
    model = transformers.AutoModel.from_pretrained(location, dtype=torch.float32).to(device).eval()
    config, groups = model.config, _groups(sorted(lengths), batch_size)
    if config.model_type == "whisper":
        forward, shapes = model.encoder, [(len(group), config.num_mel_bins, 3000) for group in groups]
    elif config.model_type in ("wav2vec2", "hubert"):
        forward, shapes = model, [(len(group), round(group[-1] * 16000)) for group in groups]
    else:
        forward, shapes = model.encode, [(len(group), 1, round(group[-1] * config.sampling_rate)) for group in groups]
    return _rate(forward, [torch.randn(shape, device=device) / 10 for shape in shapes], device) * len(lengths)
