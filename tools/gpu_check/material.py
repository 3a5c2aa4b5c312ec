"""The models, with seeded random weights, and a recipe entry for each."""

import io
import json
import shutil
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np

import wdsproc
from bench import random_models
from demo.tae import initial_weights, save_checkpoint
from wdsproc.models.bpe import Bpe


class Material:
    def __init__(self, folder: Path, device: str, is_tiny: bool, compile: bool) -> None:
        self.folder, self.device, self.is_tiny, self.compile = folder, device, is_tiny, compile
        if is_tiny:
            random_models.save_dinov2(folder / "dinov2", random_models.TINY_DINOV2, short_side=32, crop=28)
        else:
            random_models.save_dinov2(folder / "dinov2", random_models.DINOV2_SMALL)
        random_models.save_sentence_t5(folder / "t5", random_models.TINY_T5 if is_tiny else random_models.T5_XL, device)
        save_checkpoint(initial_weights(hidden=16 if is_tiny else 1024), folder / "tae.pth")
        for name in ("mean", "std"):
            np.save(folder / f"{name}.npy", np.ones(272))
        for name, text in {
            "xirl/config.yaml": "model: {model_type: resnet18_linear}",
            "fast/tokenizer.json": Bpe.train(["a" * 64], 300).description,
            "fast/processor_config.json": json.dumps({"scale": 10, "min_token": -97}),
        }.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        tae = {"checkpoint": folder / "tae.pth", "mean": folder / "mean.npy", "std": folder / "std.npy"}
        self.steps = {
            "dinov2": {"use": "frames", "from": "frame_*.jpg", "model": folder / "dinov2", "compile": compile},
            "xirl": {
                "use": "frames",
                "from": "frame_*.jpg",
                "model": folder / "xirl",
                "untrained": True,
                "compile": compile,
            },
            "t5": {"use": "text", "from": "txt", "model": folder / "t5", "compile": compile},
            "tae": {"use": "motion", "from": "motion.npy", "latent": "sample", "compile": compile, **tae},
            "fast": {"use": "actions", "from": "action.npy", "tokenizer": folder / "fast", "normalize": "none"},
        }

    def run(self, input: Path, output: str, steps: dict, **options) -> tuple[wdsproc.RunSummary, str]:
        """With what it printed."""
        shutil.rmtree(self.folder / output, ignore_errors=True)
        recipe = {"input": input, "output": self.folder / output, "steps": steps, "max_rejects": 0}
        with redirect_stderr(messages := io.StringIO()):
            return wdsproc.run(recipe, **{"device": self.device} | options), messages.getvalue()


def clips(count: int) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.standard_normal((random.integers(40, 301), 272), np.float32) for _ in range(count)]
