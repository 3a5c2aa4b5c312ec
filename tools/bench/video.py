"""XIRL's ResNet-18 on TLT12-shaped shards, from shards to shards. Loading the model is timed on neither side."""

import io
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from bench.data import write_shards
from bench.harness import compare, core_counts, rate, step_rate

_N_SAMPLES, _N_IN_LOOP = 120, 60


def main(folder: Path) -> None:
    write_shards(folder / "raw", 2, _N_SAMPLES // 2)
    short = write_shards(folder / "short", 1, _N_IN_LOOP)
    (folder / "experiment").mkdir()
    (folder / "experiment/config.yaml").write_text("model: {model_type: resnet18_linear}")
    step = {"use": "frames", "from": "frame_*.jpg", "model": folder / "experiment", "untrained": True}
    ours = partial(step_rate, folder / "raw", step, _N_SAMPLES)
    compare("sequences, against an eager loop", core_counts()[-1], ours, partial(eager_loop, short, folder), 1.5)


def eager_loop(shards: list[str], folder: Path) -> float:
    import torch
    import transformers
    import webdataset

    sizes = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2]}
    model, head = transformers.ResNetModel(transformers.ResNetConfig(**sizes)).eval(), torch.nn.Linear(512, 32)

    @torch.inference_mode()
    def embed_all() -> int:
        with webdataset.TarWriter(str(folder / "loop.tar")) as writer:
            for sample in webdataset.WebDataset(shards, shardshuffle=False):
                images = (Image.open(io.BytesIO(sample[field])) for field in sorted(sample) if field.endswith(".jpg"))
                frames = torch.stack([torch.from_numpy(np.array(image)).permute(2, 0, 1) for image in images])
                pixels = torch.nn.functional.interpolate(frames / 255, 112, mode="bilinear")
                writer.write(sample | {"new.npy": head(model(pixels).pooler_output.flatten(1)).numpy()})
        return _N_IN_LOOP

    return rate(embed_all)
