"""Sound for the page. Whatever its format, it becomes a small mono MP3, which every browser plays."""

import base64
import io
from fractions import Fraction
from typing import Any

import numpy as np

from wdsproc.errors import SampleError
from wdsproc.format.samples.audio import PendingAudio
from wdsproc.format.samples.member import StoredMember
from wdsproc.format.samples.options import Options
from wdsproc.format.samples.sample import Sample
from wdsproc.viewer.recordings import has_sound, is_sound_only, recordings_in

_RATE, _BITS_PER_SECOND = 24_000, 32_000
_SHARED_SECONDS, _LONGEST_SHARE = 1500, 10


def seconds_for_each(n_samples: int) -> int:
    """The samples that are not shown in full share the page's sound. It is 0 if that leaves each under a second."""
    return min(_LONGEST_SHARE, _SHARED_SECONDS // max(1, n_samples))


def audible_members(sample: Sample) -> dict[str, StoredMember]:
    """By field: its audio files, and those of its videos that have sound."""
    recordings = recordings_in(sample).items()
    return {field: member for field, member in recordings if is_sound_only(field, member) or has_sound(member)}


def sound_of(field: str, member: StoredMember, most_seconds: int) -> dict[str, str]:
    """No more is decoded than is played, so a recording of hours costs as little as a short one."""
    blocks, n_samples, note = [], 0, field
    for block, rate in PendingAudio(field, member, Options()).blocks_with_rate():
        blocks.append(block)
        n_samples += len(block)
        if n_samples > most_seconds * rate:
            note = f"{field}: only the first {most_seconds} s"
            break
    if not blocks:
        raise SampleError(f"{field}: the recording is empty")
    data = _mp3(np.concatenate(blocks)[: most_seconds * rate], rate)
    return {"field": field, "address": f"data:audio/mpeg;base64,{base64.b64encode(data).decode()}", "note": note}


def _mp3(samples: np.ndarray, rate: int) -> bytes:
    import av

    frame = av.AudioFrame.from_ndarray(samples.clip(-1, 1)[None], "fltp", "mono")
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), 0
    file = io.BytesIO()
    with av.open(file, "w", "mp3") as container:
        stream: Any = container.add_stream("libmp3lame", _RATE, layout="mono", bit_rate=_BITS_PER_SECOND)
        container.mux(stream.encode(frame))
        container.mux(stream.encode())  # Without a frame, this flushes the encoder.
    return file.getvalue()
