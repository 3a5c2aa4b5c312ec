"""Clips of a recording, as 16-bit FLAC."""

import io
from collections.abc import Iterator
from itertools import chain

import av
import numpy as np

from wdsproc.format.samples.audio import PendingAudio
from wdsproc.steps.builtin.clips.packets import add_sound, sound_packets
from wdsproc.steps.builtin.clips.track import Track, in_a_row
from wdsproc.steps.builtin.clips.windows import Counts, Windows
from wdsproc.steps.encoder import Result
from wdsproc.steps.member import Member

_FULL_SCALE = 1 << 15
# Without these a file names FFmpeg's version, and has 8 kB of room for tags.
_MUXER = {"fflags": "+bitexact", "metadata_header_padding": "0"}


def audio_clips(audio: PendingAudio, windows: Windows, counts: Counts) -> Iterator[Result]:
    decoded = audio.blocks_with_rate()
    first, rate = next(decoded)
    blocks = in_a_row(map(np.atleast_2d, chain([first], (block for block, _ in decoded))))
    track = Track(next(blocks), blocks, rate)
    for span in windows.spans(rate, track.reach, counts, "seconds"):
        samples = track.read(span.start, span.stop)
        times = {"start": span.start / rate, "end": span.stop / rate}
        numbers = {"start_sample": span.start, "end_sample": span.stop, "sample_rate": rate}
        is_too_loud = max(samples.max(), -samples.min()) > 1
        yield Result(
            {"": Member("flac", _flac(samples, track)), "span": times | numbers},
            {"clips_limited_to_full_scale": 1} if is_too_loud else {},
        )


def _flac(samples: np.ndarray, track: Track) -> bytes:
    integers = np.rint(samples * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1).astype(np.int16)
    file = io.BytesIO()
    with av.open(file, "w", format="flac", container_options=_MUXER) as container:
        stream = add_sound(container, "flac", "s16", track)
        container.mux(list(sound_packets(stream, integers)))
    return file.getvalue()
