"""What transformers alone gives for one sound, with none of wdsproc's code."""

from functools import cache

import numpy as np
import torch
import transformers as hf

from bench.sounds import as_wav, babble
from helpers import write_tar


def write_sounds(job, lengths, rate):
    """A sample for each length in seconds. Gives the sounds by key."""
    sounds = {f"{number:02d}": babble(number, seconds, rate) for number, seconds in enumerate(lengths)}
    write_tar(job.raw / "s.tar", {f"{key}.wav": as_wav(sound, rate) for key, sound in sounds.items()})
    return sounds


@cache
def network(location):
    return hf.AutoModel.from_pretrained(location).eval()


@torch.no_grad()
def features(location, sound, layer=None):
    model, inputs = network(location), hf.AutoFeatureExtractor.from_pretrained(location)(sound, sampling_rate=16000)
    is_whisper = model.config.model_type == "whisper"
    values = torch.tensor(np.array(inputs["input_features" if is_whisper else "input_values"]))
    output = (model.encoder if is_whisper else model)(values, output_hidden_states=True)
    states = (output.last_hidden_state if layer is None else output.hidden_states[layer])[0].numpy()
    return states[: -(-len(sound) // 320)] if is_whisper else states


@torch.no_grad()
def codes(location, sound, fills_last_frame=True):
    """With all codebooks, (T, Q)."""
    model = network(location)
    config = model.config
    if config.model_type == "encodec":
        output = model.encode(torch.tensor(sound)[None, None], bandwidth=config.target_bandwidths[-1])
        return output.audio_codes[0, 0].T.numpy()
    if fills_last_frame:
        sound = np.pad(sound, (0, -len(sound) % (1920 if config.model_type == "mimi" else config.hop_length)))
    return model.encode(torch.tensor(sound)[None, None]).audio_codes[0].T.numpy()


@torch.no_grad()
def decoded(location, frames):
    model, rows = network(location), torch.tensor(frames).long().T[None]
    if model.config.model_type == "encodec":
        return model.decode(rows[None], [None]).audio_values.flatten().numpy()
    return model.decode(audio_codes=rows).audio_values.flatten().numpy()


def assert_close(found, expected, tolerance=1e-4):
    """The tolerance is a share of the scale."""
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()
