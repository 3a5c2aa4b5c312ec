"""What a competent user would write: webdataset in DataLoader workers, the model, and a TarWriter."""

import io
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
import torch
import transformers
import webdataset
from PIL import Image
from sentence_transformers import SentenceTransformer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from bench.cases import Case
from bench.harness import rate
from wdsproc.models.tae import TaeEncoder, read_checkpoint


def dinov2(shards: Path, location, device: str, dtype: torch.dtype, case: Case, text_location=None) -> float:
    model = transformers.AutoModel.from_pretrained(location, dtype=dtype).to(device).eval()
    processor = AutoImageProcessor.from_pretrained(location, backend="pil")
    text_model = _sentence_transformer(text_location, device, dtype) if case.has_text_step else None

    def prepare(sample: dict) -> tuple[torch.Tensor, str]:
        if case.field == "mp4":
            with av.open(io.BytesIO(sample["mp4"])) as video:
                images = [frame.to_image() for frame in video.decode(video=0)]
        else:
            images = [Image.open(io.BytesIO(sample[field])) for field in sorted(sample) if field.endswith("jpg")]
        return processor(images=images, return_tensors="pt")["pixel_values"], sample["txt"].decode()

    def encode(prepared: list[tuple[torch.Tensor, str]]):
        sequences, texts = zip(*prepared, strict=True)
        output = model(torch.cat(sequences).to(device, dtype))
        features = output.last_hidden_state[:, 1:] if case.features == "patches" else output.pooler_output
        values = [rows.numpy() for rows in features.float().cpu().split([len(frames) for frames in sequences])]
        return (
            [np.append(*pair) for pair in zip(values, text_model.encode(texts), strict=True)] if text_model else values
        )

    return _script(shards, prepare, encode, batch_size=256 // case.n_frames)


def sentence_model(shards: Path, location, device: str, dtype: torch.dtype) -> float:
    model = _sentence_transformer(location, device, dtype)
    return _script(
        shards, lambda sample: sample["txt"].decode(), lambda texts: model.encode(texts, batch_size=256), 2048
    )


def tae(shards: Path, checkpoint, device: str) -> float:
    model = TaeEncoder(read_checkpoint(checkpoint, device), 3)

    def encode(clips: list[torch.Tensor]):
        mu = model(torch.nn.utils.rnn.pad_sequence(clips).to(device))[0].cpu().numpy()
        return [mu[: len(clip) // 4, column] for column, clip in enumerate(clips)]

    return _script(shards, lambda sample: torch.from_numpy(np.load(io.BytesIO(sample["motion.npy"])) - 1), encode, 64)


def _sentence_transformer(location, device: str, dtype: torch.dtype) -> SentenceTransformer:
    return SentenceTransformer(str(location), device=device, model_kwargs={"dtype": dtype}).to(dtype)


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
