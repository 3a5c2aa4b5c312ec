"""What a competent user would write: webdataset in DataLoader workers, the model, and a TarWriter."""

import io
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
import webdataset
from PIL import Image
from sentence_transformers import SentenceTransformer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from bench.harness import rate
from wdsproc.models.tae import TaeEncoder, read_checkpoint


def dinov2(shards: Path, location, device: str) -> float:
    model = transformers.AutoModel.from_pretrained(location, dtype=torch.float32).to(device).eval()
    processor = AutoImageProcessor.from_pretrained(location, backend="pil")

    def prepare(sample: dict) -> torch.Tensor:
        images = [Image.open(io.BytesIO(sample[field])) for field in sorted(sample) if field.endswith(".jpg")]
        return processor(images=images, return_tensors="pt")["pixel_values"]

    def encode(sequences: list[torch.Tensor]):
        pixels = torch.cat([frames.to(device) for frames in sequences])
        return model(pixels).pooler_output.cpu().numpy().reshape(len(sequences), len(sequences[0]), -1)

    return _script(shards, prepare, encode, batch_size=8)


def sentence_model(shards: Path, location, device: str, dtype: torch.dtype) -> float:
    model = SentenceTransformer(str(location), device=device, model_kwargs={"dtype": dtype}).to(dtype)
    return _script(
        shards, lambda sample: sample["txt"].decode(), lambda texts: model.encode(texts, batch_size=256), 2048
    )


def tae(shards: Path, checkpoint, device: str) -> float:
    model = TaeEncoder(read_checkpoint(checkpoint, device), 3)

    def encode(clips: list[torch.Tensor]):
        mu = model(torch.nn.utils.rnn.pad_sequence(clips).to(device))[0].cpu().numpy()
        return [mu[: len(clip) // 4, column] for column, clip in enumerate(clips)]

    return _script(shards, lambda sample: torch.from_numpy(np.load(io.BytesIO(sample["motion.npy"])) - 1), encode, 64)


def _script(shards: Path, prepare: Callable, encode: Callable, batch_size: int) -> float:
    paths = sorted(map(str, shards.glob("*.tar")))
    samples = webdataset.WebDataset(paths, shardshuffle=False).map(lambda sample: (sample, prepare(sample)))
    workers = min(len(paths), len(os.sched_getaffinity(0)))
    torch.multiprocessing.set_sharing_strategy("file_system")
    warnings.simplefilter("ignore")

    @torch.inference_mode()
    def encode_all() -> int:
        done = 0
        with webdataset.TarWriter(str(shards.with_name("plain.tar"))) as writer:
            for batch in torch.utils.data.DataLoader(samples, batch_size, num_workers=workers, collate_fn=list):
                for (sample, _), value in zip(batch, encode([ready for _, ready in batch]), strict=True):
                    writer.write(sample | {"new.npy": value})
                done += len(batch)
        return done

    return rate(encode_all)
