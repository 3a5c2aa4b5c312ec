"""Sound for the page. Whatever its format, it becomes a small mono MP3, which every browser plays."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.samples.audio import PendingAudio
from wdsproc.format.samples.member import StoredMember
from wdsproc.format.samples.options import Options
from wdsproc.format.samples.sample import Sample
from wdsproc.viewer.recordings import has_sound, is_sound_only, recordings_in

_RATE, _BITS_PER_SECOND = 24_000, 32_000
_CARD_SECONDS = 30
_MAP_SECONDS, _LONGEST_ON_MAP = 1500, 10  # For all the samples together, and for one.

Sound = dict[str, Any]


def sounds_for_card(sample: Sample) -> Iterator[Sound]:
    """Its audio files, and the sound of those videos that have any."""
    for field, member in recordings_in(sample).items():
        if is_sound_only(field, member) or has_sound(member):
            yield _sound(field, member, _CARD_SECONDS)


def sounds_for_map(samples: Sequence[Sample]) -> list[Sound | None]:
    """Each sample's first audio file. They share a budget, and there are none if that leaves each under a second."""
    seconds = min(_LONGEST_ON_MAP, _MAP_SECONDS // len(samples))
    return [_first_sound(sample, seconds) if seconds else None for sample in samples]


def _first_sound(sample: Sample, seconds: int) -> Sound | None:
    with suppress(SampleError, UsageError):  # The sample's summary tells what is wrong.
        for field, member in recordings_in(sample).items():
            if is_sound_only(field, member):
                return _sound(field, member, seconds)
    return None


def _sound(field: str, member: StoredMember, most_seconds: int) -> Sound:
    """No more is decoded than is played, so a recording of hours costs as little as a short one."""
    blocks, n_samples, is_whole = [], 0, True
    for block, rate in PendingAudio(field, member, Options()).blocks_with_rate():
        blocks.append(block)
        if (n_samples := n_samples + len(block)) > most_seconds * rate:
            is_whole = False
            break
    data = _mp3(np.concatenate(blocks)[: most_seconds * rate], rate)
    return {
        "field": field,
        "address": f"data:audio/mpeg;base64,{base64.b64encode(data).decode()}",
        "note": field if is_whole else f"{field}: only the first {most_seconds} s",
    }


def _mp3(samples: np.ndarray, rate: int) -> bytes:
    import av

    frame = av.AudioFrame.from_ndarray(samples.clip(-1, 1)[None], "fltp", "mono")
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), 0
    with av.open(file := io.BytesIO(), "w", "mp3") as container:
        stream: Any = container.add_stream("libmp3lame", _RATE, layout="mono", bit_rate=_BITS_PER_SECOND)
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
