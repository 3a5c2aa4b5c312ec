"""Encodes a clip's sound, for FLAC and for MP4."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np

from wdsproc.steps.builtin.clips.track import Track

# PyAV puts a filter graph before each audio encoder. Only the garbage collector frees it, and until then it keeps
# its threads, and a buffer as large as the frames that it was given.
_FRAME_SAMPLES = 4096


def add_sound(container: Any, codec: str, format: str, track: Track, options: dict[str, str] | None = None) -> Any:
    """A new stream for a stretch of this track."""
    stream = container.add_stream(codec, track.rate, options, layout=track.layout, format=format)
    stream.codec_context.thread_count = 1
    return stream


def sound_packets(stream: Any, samples: np.ndarray) -> Iterator[Any]:
    """All of the stream's packets, from int16 or float32 (C, N)."""
    for start in range(0, samples.shape[1], _FRAME_SAMPLES):
        piece = samples[:, start : start + _FRAME_SAMPLES]
        values = piece if stream.format.is_planar else piece.T.reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(values), stream.format.name, stream.layout)
        frame.sample_rate, frame.time_base, frame.pts = stream.rate, Fraction(1, stream.rate), start
        yield from stream.encode(frame)
    yield from stream.encode()
