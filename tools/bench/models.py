"""Real models from shards to shards, against the bare model on ready tensors. Start-up is timed on neither side."""

from functools import partial
from pathlib import Path

import numpy as np

from bench.data import SEQUENCE_FRAMES, sequences, write_samples
from bench.harness import compare, core_counts, step_rate
from bench.motion import make_captions

_DINOV2, _T5 = "facebook/dinov2-small", "sentence-transformers/sentence-t5-base"
_N_SEQUENCES, _N_CAPTIONS = 4, 500


def main(folder: Path) -> None:
    shards = write_samples(folder / "frames", sequences()[:_N_SEQUENCES], _N_SEQUENCES)
    ours = partial(step_rate, shards, {"use": "frames", "from": "frame_*.jpg", "model": _DINOV2}, _N_SEQUENCES)
    compare("frames with DINOv2", core_counts()[-1], ours, bare_dinov2, 0.95)
    captions = make_captions(np.random.default_rng(0))[:_N_CAPTIONS]
    drawn = sequences() * (_N_CAPTIONS // len(sequences()) + 1)
    samples = (members | {"txt": caption.encode()} for members, caption in zip(drawn, captions, strict=False))
    ours = partial(
        step_rate,
        write_samples(folder / "text", samples, 1000),
        {"use": "text", "from": "txt", "model": _T5},
        _N_CAPTIONS,
    )
    compare("text with sentence-t5", core_counts()[-1], ours, partial(bare_t5, captions), 0.95)


def bare_dinov2() -> float:
    import torch

    from bench import bare

    return bare.dinov2(_DINOV2, "cpu", torch.float32, _N_SEQUENCES * SEQUENCE_FRAMES) / SEQUENCE_FRAMES


def bare_t5(captions: list[str]) -> float:
    import torch

    from bench import bare

    return bare.sentence_model(_T5, "cpu", torch.float32, captions)
