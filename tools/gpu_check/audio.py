"""`audio` with each family of model: its values against the CPU's, and its speed."""

import shutil

import numpy as np
import torch

from bench import bare_audio
from bench.data import write_samples
from bench.harness import run_seconds
from bench.random_audio import save_audio_model
from bench.sounds import as_wav, babble
from gpu_check import speed, values
from gpu_check.material import Material
from wdsproc.models.audio.families import CODECS, SPEECH_MODELS

_RATE = 24000
_COMPARED_SECONDS = (3.3, 0.4, 31.7, 7.05, 1.0)  # The longest takes two windows in Whisper, Mimi and DAC.
_FEATURES = 1e-4  # Of their scale.
_OTHER_CODES = 0.02  # Rounding can decide between two codes that are almost as near, and the later codebooks follow.
_TIMED = ("whisper", "wav2vec2", "mimi")
_SECONDS_OF_WORK, _N_DISTINCT, _MOST_TIMED, _BARE_BATCH = 8, 128, 2048, 16


def check_and_measure(material: Material) -> bool:
    folder, steps = material.folder, {}
    for family in (*SPEECH_MODELS, *CODECS):
        model = save_audio_model(family, folder / family, material.is_tiny)
        steps[family] = {"use": "audio", "from": "wav", "model": model}
    print("`audio` in float32, against the CPU's values")
    raw = write_samples(folder / "sounds", _samples(_COMPARED_SECONDS), len(_COMPARED_SECONDS))
    material.run(raw, "cpu", steps, device="cpu")
    steps = {family: step | {"compile": material.compile} for family, step in steps.items()}
    material.run(raw, "device", {family: step | {"batch_size": 8} for family, step in steps.items()})
    verdicts = [values.compare(folder / "device", f"{family}.npy", _FEATURES) for family in SPEECH_MODELS]
    verdicts += [values.compare_codes(folder / "device", f"{family}.npy", _OTHER_CODES) for family in CODECS]
    for family in _TIMED:
        _measure(material, family, steps[family])
    return all(verdicts)


def _measure(material: Material, family: str, step: dict) -> None:
    lengths = np.random.default_rng(0).uniform(2, 12, 4 if material.is_tiny else _N_DISTINCT).tolist()
    bare_rate = bare_audio.audio_model(step["model"], material.device, lengths, _BARE_BATCH)
    torch.cuda.empty_cache()
    n_repeats = 1 if material.is_tiny else max(1, int(min(bare_rate * _SECONDS_OF_WORK, _MOST_TIMED)) // len(lengths))
    samples = _samples(lengths) * n_repeats
    raw = write_samples(material.folder / "timed-raw", samples, 512)
    summary, _ = material.run(raw, "timed", {family: step})
    ours = len(samples) / run_seconds(summary, material.folder / "timed")
    shutil.rmtree(raw)
    print(f"  {family:<14}{ours:>11,.1f}/s = {speed.against_bare(material, ours, bare_rate)}", flush=True)


def _samples(lengths) -> list[dict[str, bytes]]:
    return [{"wav": as_wav(babble(seed, seconds, _RATE), _RATE)} for seed, seconds in enumerate(lengths)]
