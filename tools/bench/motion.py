"""Motion and captions. Start-up and loading the model are timed on neither side."""

import json
from functools import partial
from pathlib import Path

import numpy as np

from bench.harness import compare, core_counts, rate, step_rate
from wdsproc.convert.writer import ShardLimits, new_dataset
from wdsproc.format.samples.arrays import encode_npy
from wdsproc.format.samples.sample import Sample

_N_CLIPS, _N_CAPTIONS = 300, 4000
_TEXT_MODEL = "sentence-transformers/sentence-t5-base"


def main(folder: Path) -> None:
    from demo.tae import initial_weights, save_checkpoint

    save_checkpoint(initial_weights(hidden=1024), folder / "untrained.pth")  # The full-size architecture.
    random = np.random.default_rng(0)
    np.save(folder / "Mean.npy", np.zeros(272))
    np.save(folder / "Std.npy", np.ones(272))
    (folder / "clips").mkdir()
    with new_dataset(folder / "motion", ShardLimits()) as writer:
        for number in range(_N_CLIPS):
            data = encode_npy(random.normal(size=(random.integers(40, 301), 272)))
            (folder / f"clips/{number}.npy").write_bytes(data)
            writer.add(Sample.from_bytes(str(number), {"motion.npy": data}))
        writer.finish({})
    files = {"checkpoint": folder / "untrained.pth", "mean": folder / "Mean.npy", "std": folder / "Std.npy"}
    ours = partial(step_rate, folder / "motion", {"use": "motion", "from": "motion.npy", **files}, _N_CLIPS)
    compare("clips, against one at a time", core_counts()[-1], ours, partial(one_clip_at_a_time, folder), 1.5)

    distinct = make_captions(random)
    captions = [*distinct, *random.choice(distinct, _N_CAPTIONS // 2).tolist()]
    random.shuffle(captions)
    with new_dataset(folder / "text", ShardLimits(max_samples=500)) as writer:
        for start in range(0, len(captions), 3):
            writer.add(Sample.from_bytes(str(start), {"json": json.dumps(captions[start : start + 3]).encode()}))
        writer.finish({})
    ours = partial(step_rate, folder / "text", {"use": "text", "from": "json", "model": _TEXT_MODEL}, _N_CAPTIONS)
    compare("captions, against one encode", core_counts()[-1], ours, partial(one_encode, distinct), 0.95, n_rounds=1)


def one_clip_at_a_time(folder: Path) -> float:
    import torch
    from torch.nn import functional

    weights = torch.load(folder / "untrained.pth")["net"]
    mean, std = np.load(folder / "Mean.npy"), np.load(folder / "Std.npy")

    def convolve(x, name, stride=1, dilation=1):
        weight, bias = weights[f"tae.encoder.model.{name}.weight"], weights[f"tae.encoder.model.{name}.bias"]
        padded = functional.pad(x, ((weight.shape[2] - 1) * dilation + 1 - stride, 0))
        return functional.conv1d(padded, weight, bias, stride, 0, dilation)

    @torch.inference_mode()
    def encode_all() -> int:
        for path in (folder / "clips").glob("*.npy"):
            x = convolve(torch.tensor((np.load(path) - mean) / std, dtype=torch.float32).T[None], "0.conv").relu()
            for stage in (2, 3):
                x = convolve(x, f"{stage}.0.conv", stride=2)
                for block, dilation in enumerate((9, 3, 1)):
                    inner = convolve(x.relu(), f"{stage}.1.model.{block}.conv1", dilation=dilation)
                    x = x + convolve(inner.relu(), f"{stage}.1.model.{block}.conv2")
            x = convolve(x, "4.conv")[0].T
            latents = functional.linear(x, weights["tae.encoder.proj.weight"], weights["tae.encoder.proj.bias"])
            np.save(folder / f"latent-{path.name}", latents[:, :16].numpy())
        return _N_CLIPS

    return rate(encode_all)


def one_encode(captions: list[str]) -> float:
    import torch
    from sentence_transformers import SentenceTransformer

    from wdsproc.models.pretrained import load_quietly

    load_quietly()
    model = SentenceTransformer(_TEXT_MODEL, device="cpu", model_kwargs={"dtype": torch.float32})
    return rate(lambda: len(model.encode(captions)))


def make_captions(random: np.random.Generator) -> list[str]:
    who = ["a person", "someone", "a man", "a woman", "the figure"]
    what = ["walks", "runs", "jumps", "turns", "waves", "kicks", "crawls", "dances", "bends down", "steps aside"]
    how = ["", "", " slowly", " quickly", " to the left", " to the right", " in a circle", " with both arms raised"]
    captions: dict[str, None] = {}
    while len(captions) < _N_CAPTIONS:
        parts = (random.choice(what) + random.choice(how) for _ in range(random.integers(1, 4)))
        captions[f"{random.choice(who)} {', then '.join(parts)}."] = None
    return list(captions)
