"""Recordings of synthetic voices, of mixed lengths, sample rates and formats."""

import io
import json
from itertools import cycle
from pathlib import Path

import numpy as np

from bench.sounds import as_wav, babble
from wdsproc.convert.writer import ShardLimits, describe_written, new_dataset
from wdsproc.format.dataset.info import read_info
from wdsproc.format.samples.sample import Sample

N_RECORDINGS = 12
_PITCHES = {"low": 95, "middle": 150, "high": 240}
_FORMATS = [("wav", 16000), ("mp3", 44100), ("flac", 24000), ("wav", 48000)]


def write_demo(shards: Path, n_recordings: int = N_RECORDINGS) -> None:
    packed, random = shards / "raw/recordings", np.random.default_rng(0)
    if read_info(packed).get("complete"):
        return
    with new_dataset(packed, ShardLimits(max_samples=6)) as writer:
        for number, voice, (extension, rate) in zip(range(n_recordings), cycle(_PITCHES), cycle(_FORMATS)):
            sound = babble(number, random.uniform(2, 14), rate, _PITCHES[voice])
            data = as_wav(sound, rate) if extension == "wav" else _compressed(sound, rate, extension)
            members = {extension: data, "json": json.dumps({"voice": voice}).encode()}
            writer.add(Sample.from_bytes(f"{number:06d}", members))
        print(describe_written(packed, writer.finish({"description": "Synthetic voices made by wdsproc's demo."})))


def _compressed(sound: np.ndarray, rate: int, extension: str) -> bytes:
    import av

    frame = av.AudioFrame.from_ndarray(sound[None], format="flt", layout="mono")
    frame.sample_rate = rate
    with av.open(buffer := io.BytesIO(), "w", format=extension) as container:
        stream = container.add_stream(extension, rate, layout="mono")
        container.mux(stream.encode(frame) + stream.encode(None))
    return buffer.getvalue()
