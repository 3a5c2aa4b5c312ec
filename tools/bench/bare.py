"""Each model's own rate in samples per second, on tensors that are ready on the device, in batches of like length."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from wdsproc.models.device import exact_inference
from wdsproc.models.pretrained import load_quietly
from wdsproc.models.tae import TaeEncoder, read_checkpoint


def dinov2(location, device: str, dtype: torch.dtype, n_frames: int) -> float:
    """In frames per second."""
    load_quietly()
    model = transformers.AutoModel.from_pretrained(location, dtype=dtype).to(device).eval()
    side = AutoImageProcessor.from_pretrained(location, backend="pil").crop_size["height"]
    size = 8 if device == "cpu" else 256
    batches = [torch.randn(size, 3, side, side, device=device, dtype=dtype)] * max(1, n_frames // size)
    return _rate(model, batches, device) * len(batches) * size


def sentence_model(location, device: str, dtype: torch.dtype, captions: list[str]) -> float:
    load_quietly()
    model = SentenceTransformer(str(location), device=device, model_kwargs={"dtype": dtype}).to(dtype).eval()
    lengths = dict(zip(captions, map(len, model.tokenizer(captions)["input_ids"]), strict=True))
    groups = _groups(sorted(captions, key=lengths.get), 64 if device == "cpu" else 512)
    features = [
        {name: it.to(device) if torch.is_tensor(it) else it for name, it in model.preprocess(group).items()}
        for group in groups
    ]
    return _rate(lambda ready: model(dict(ready)), features, device) * len(captions)


def tae(checkpoint, device: str, clips: list[np.ndarray]) -> float:
    groups = _groups(sorted(clips, key=len), 12 if device == "cpu" else 256)
    padded = [torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, group))).to(device) for group in groups]
    return _rate(TaeEncoder(read_checkpoint(checkpoint, device), 3), padded, device) * len(clips)


def _groups(items: Sequence, size: int) -> list:
    return [items[start : start + size] for start in range(0, len(items), size)]


@exact_inference()
def _rate(model: Callable, batches: list, device: str) -> float:
    """Passes per second, after one batch to warm up."""
    wait = (lambda: None) if device == "cpu" else torch.cuda.synchronize
    model(batches[0])
    wait()
    started = time.perf_counter()
    for batch in batches:
        model(batch)
    wait()
    return 1 / (time.perf_counter() - started)
