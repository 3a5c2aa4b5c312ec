"""A video's sound, placed by its timestamps so that it stays in step with the picture."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import groupby
from operator import itemgetter

import av
import numpy as np

from wdsproc.format.samples import audio, audio_files
from wdsproc.format.samples.audio_files import Sound
from wdsproc.format.samples.member import StoredMember
from wdsproc.steps.builtin.clips.track import Block, Track, in_a_row

_USUAL_RATE = 48000


def open_soundtrack(member: StoredMember, origin: Fraction) -> Track | None:
    """Its sample 0 belongs to the timestamp `origin`. It is None if the stream is empty.

    It has a demuxer of its own, so that nothing piles up however the file interleaves picture and sound.
    """
    sounds = audio_files.audio_frames(member)
    if (first := next(sounds, None)) is None:
        return None
    rate = first.rate if first.rate in (av.Codec("aac", "w").audio_rates or ()) else _USUAL_RATE
    blocks = _placed(_with_runs(first, sounds), float(origin), rate)
    block = next(blocks, None)
    return block and Track(block, blocks, rate)


def _placed(runs: Iterator[tuple[tuple[float, int], np.ndarray]], origin: float, target: int) -> Iterator[Block]:
    for (time, rate), frames in groupby(runs, key=itemgetter(0)):
        blocks = audio.resampled((samples for _, samples in frames), rate, target)
        yield from in_a_row(blocks, round((time - origin) * target))


def _with_runs(first: Sound, later: Iterator[Sound]) -> Iterator[tuple[tuple[float, int], np.ndarray]]:
    """Each frame's samples, after the timestamp and the rate of the run without a gap that it belongs to."""
    n_channels, run = len(first.samples), (first.time, first.rate)
    expected = first.time + first.seconds
    yield run, first.samples
    for sound in later:
        if sound.rate != run[1] or abs(sound.time - expected) > audio_files.JITTER_SECONDS:
            run, expected = (sound.time, sound.rate), sound.time
        expected += sound.seconds
        if len(sound.samples) == n_channels:
            yield run, sound.samples
        else:
            yield run, sound.samples.mean(axis=0, keepdims=True).repeat(n_channels, axis=0)
