"""`audio` on WAV files of mixed lengths at 44.1 kHz, against the bare model on ready tensors."""

import os
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from bench.data import write_samples
from bench.harness import compare, core_counts, step_rate
from bench.sounds import as_wav, babble
from wdsproc.engine.launch.devices import Slot

_N_SOUNDS = {"openai/whisper-tiny": 32, "facebook/wav2vec2-base-960h": 12, "kyutai/mimi": 12}
_RATE = 44100


def main(folder: Path) -> None:
    n_cores = core_counts()[-1]
    # A worker's allocator settings speed up convolutions, so the bare model gets them too.
    allocator = {name: it for name, it in Slot("cpu", n_cores).environment().items() if name.startswith("MALLOC")}
    for model, count in _N_SOUNDS.items():
        lengths = np.random.default_rng(0).uniform(2, 12, count).tolist()
        samples = ({"wav": as_wav(babble(seed, seconds, _RATE), _RATE)} for seed, seconds in enumerate(lengths))
        shards = write_samples(folder / Path(model).name, samples, count)
        ours = partial(step_rate, shards, {"use": "audio", "from": "wav", "model": model}, count)
        with patch.dict(os.environ, allocator):
            compare(model, n_cores, ours, partial(_bare_rate, model, lengths), 0.95)


def _bare_rate(model: str, lengths: list[float]) -> float:
    """One sound at a time, so that none of its work is padding."""
    from bench import bare_audio

    return bare_audio.audio_model(model, "cpu", lengths, batch_size=1)
