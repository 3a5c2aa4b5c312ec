"""`frames` on photos, with a model that costs nothing, against the scripts that people write with Pillow and OpenCV."""

import io
import shutil
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from bench.data import large_photos, mixed_photos, write_samples
from bench.harness import on_cores, rate, report_ratio, step_rate, take_turns

_SHORT_SIDE, _CROP, _BATCH_SIZE = 256, 224, 32


def main(folder: Path) -> None:
    model = on_cores(1, partial(_save_model, folder / "model"))
    for title, photos, count, target in (("300 to 900 px", mixed_photos, 3000, 2.5), ("10 MP", large_photos, 120, 2.3)):
        shards = write_samples(folder / "raw", islice(cycle(photos()), count), count // 2)
        step = {"use": "frames", "from": "jpg", "model": model}
        ours = partial(step_rate, shards, step, count)
        sides = [(1, ours), (2, ours)]
        sides += [(1, partial(script_rate, shards, model, prepare)) for prepare in (with_pillow, with_opencv)]
        if photos is large_photos:
            sides.append((1, partial(step_rate, shards, step | {"from": {"field": "jpg", "fast": True}}, count)))
        one_core, two_cores, pillow, opencv, *fast = take_turns(sides)
        report_ratio(f"{title}, against Pillow, 1 core", one_core, pillow, target)
        report_ratio(f"{title}, against OpenCV, 1 core", one_core, opencv, 1)
        report_ratio(f"{title}, two cores against one", two_cores, one_core, 1.7)
        if fast:
            report_ratio(f"{title} with `fast`, against Pillow, 1 core", fast[0], pillow, 4.5)
        shutil.rmtree(shards)


def with_pillow(data: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(data)).convert("RGB")
    return _centre(np.asarray(image.resize(_resized(*image.size), Image.Resampling.BICUBIC)))


def with_opencv(data: bytes) -> np.ndarray:
    """INTER_AREA is OpenCV's way to shrink without aliasing."""
    import cv2

    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    return _centre(cv2.resize(pixels, _resized(pixels.shape[1], pixels.shape[0]), interpolation=cv2.INTER_AREA))


def script_rate(shards: Path, location: Path, prepare: Callable[[bytes], np.ndarray]) -> float:
    """webdataset, the same model and a TarWriter, on the first shard. Imports and loading are not timed."""
    import cv2  # noqa: F401
    import torch
    import transformers
    import webdataset

    model = transformers.AutoModel.from_pretrained(location).eval()
    samples = webdataset.WebDataset([str(min(shards.glob("*.tar")))], shardshuffle=False)

    @torch.inference_mode()
    def encode_all() -> int:
        done = 0
        with webdataset.TarWriter(str(shards.with_name("script.tar"))) as writer:
            for batch in samples.batched(_BATCH_SIZE, collation_fn=list):
                pixels = torch.from_numpy(np.stack([prepare(sample["jpg"]) for sample in batch])).permute(0, 3, 1, 2)
                embeddings = model(pixels.float().sub_(127.5).div_(127.5)).pooler_output.numpy()
                for sample, embedding in zip(batch, embeddings, strict=True):
                    writer.write(sample | {"new.npy": embedding})
                done += len(batch)
        return done

    return rate(encode_all)


def _save_model(folder: Path) -> Path:
    from bench.random_models import FREE_DINOV2, save_dinov2

    return save_dinov2(folder, FREE_DINOV2, _SHORT_SIDE, _CROP)


def _resized(width: int, height: int) -> tuple[int, int]:
    short = min(width, height)
    return _SHORT_SIDE * width // short, _SHORT_SIDE * height // short


def _centre(pixels: np.ndarray) -> np.ndarray:
    top, left = ((side - _CROP) // 2 for side in pixels.shape[:2])
    return pixels[top : top + _CROP, left : left + _CROP]
