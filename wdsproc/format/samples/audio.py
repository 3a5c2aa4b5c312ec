"""Kind `audio`: float32 (N,) or (C, N). A recording is decoded at its own rate, mixed down, and resampled by soxr."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter

import numpy as np

from wdsproc.errors import SampleError, require_extra
from wdsproc.format.samples import audio_files
from wdsproc.format.samples.member import WHOLE_UP_TO, StoredMember
from wdsproc.format.samples.options import Options
from wdsproc.format.samples.pending import Pending, as_sample_error
from wdsproc.format.storage import limits

# The usual names of audio files. Without `as: audio`, only a step that reads audio decodes them.
EXTENSIONS = frozenset(["wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac"])

_BLOCK_SAMPLES = 1 << 16
_USUAL_INFLATION = 8  # A guess at the bytes of samples that a byte of a file gives.


class PendingAudio(Pending):
    def __init__(self, field: str, member: StoredMember, options: Options) -> None:
        super().__init__(min(member.size, WHOLE_UP_TO) * _USUAL_INFLATION)
        self._field, self._member, self.options = field, member, options

    def own_rate(self) -> int:
        """The file's sample rate, whatever the selector asks for. It is the first frame's, since headers can err."""
        try:
            with closing(self._frames()) as frames:
                return next(frames)[1]
        except Exception as error:
            raise as_sample_error(self._field, error) from None

    def decode(self) -> np.ndarray:
        blocks, nbytes = [], 0
        for block in self.blocks():
            blocks.append(block)
            nbytes += block.nbytes
            limits.SEQUENCE_BYTES.check(nbytes, f"{self._field}: the decoded sound, which the step `clips` would cut,")
        return np.concatenate(blocks, axis=-1)

    def blocks(self, sample_rate: int | None = None) -> Iterator[np.ndarray]:
        """The samples of `decode`, a few seconds at a time. `sample_rate` takes the place of the selector's.

        That a file is cut may show only after its last block.
        """
        return map(itemgetter(0), self.blocks_with_rate(sample_rate))

    def blocks_with_rate(self, sample_rate: int | None = None) -> Iterator[tuple[np.ndarray, int]]:
        """A recording that changes its rate is resampled to that of its beginning, unless a rate is asked for."""
        target, is_empty = sample_rate or self.options.sample_rate, True
        try:
            for rate, frames in groupby(self._frames(), key=itemgetter(1)):
                target = target or rate
                for block in resampled((samples for samples, _ in frames), rate, target):
                    is_empty = False
                    yield (block[0] if self.options.mono else block), target
            if is_empty:
                raise SampleError(f"the recording is shorter than one sample at {target} Hz")
        except Exception as error:
            raise as_sample_error(self._field, error) from None

    def _frames(self) -> Generator[tuple[np.ndarray, int]]:
        """At least one. All are (C, N) with the same C, which is 1 for mono."""
        seconds, n_channels, end = 0.0, 0, math.inf
        for samples, rate, time in audio_files.audio_frames(self._member):
            if time > end + audio_files.JITTER_SECONDS:
                self.notices.add("recordings_with_gaps")
            end = time + samples.shape[1] / rate
            if self.options.mono and len(samples) > 1:
                samples = samples.mean(axis=0, keepdims=True)
            if n_channels not in (0, len(samples)):
                raise SampleError(
                    f"the recording changes from {n_channels} to {len(samples)} channels at {seconds:.2f} s. "
                    "Read it with `mono: true`"
                )
            seconds, n_channels = seconds + samples.shape[1] / rate, len(samples)
            yield samples, rate
        if not seconds:
            raise SampleError("the recording has no samples")


def resampled(frames: Iterable[np.ndarray], rate: int, target: int) -> Iterator[np.ndarray]:
    """Blocks of (C, N), none of them empty. Joined, they are what `soxr.resample` makes of the whole."""
    blocks = _gathered(frames, _BLOCK_SAMPLES * min(rate, target) // target)
    if rate == target:
        yield from blocks
        return
    require_extra("audio", "soxr")
    import soxr

    stream = None
    for block in blocks:
        stream = stream or soxr.ResampleStream(rate, target, len(block), quality="HQ")
        if len(output := stream.resample_chunk(np.ascontiguousarray(block.T))):
            yield np.ascontiguousarray(output.T)
    if stream and len(output := stream.resample_chunk(np.zeros((0, len(block)), np.float32), last=True)):
        yield np.ascontiguousarray(output.T)


def _gathered(frames: Iterable[np.ndarray], block_samples: int) -> Iterator[np.ndarray]:
    """A codec's frames are so short that working on each would cost more than decoding it."""
    waiting, n_samples = [], 0
    for samples in frames:
        waiting.append(samples)
        n_samples += samples.shape[1]
        if n_samples >= block_samples:
            yield _joined(waiting)
            waiting, n_samples = [], 0
    if n_samples:
        yield _joined(waiting)


def _joined(frames: list[np.ndarray]) -> np.ndarray:
    block = np.ascontiguousarray(np.concatenate(frames, axis=1))
    if not np.isfinite(block).all():
        raise SampleError("the recording has samples that are NaN or infinite")
    return block
