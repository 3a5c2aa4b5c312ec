"""Shuffle more samples than fit in memory: scatter them over random files on disk, then shuffle each file."""

import json
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.byte_sources import CHUNK, FileSource, read_exactly

_PILES = 128
_LENGTH_BYTES = 8


def shuffled(samples: Iterable[Sample], seed: int, scratch: Path) -> Iterator[Sample]:
    random = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory(dir=scratch, prefix=".shuffle-") as folder:
        piles = [Path(folder, str(number)) for number in range(_PILES)]
        with ExitStack() as stack:
            files = [stack.enter_context(pile.open("wb")) for pile in piles]
            for sample in samples:
                files[random.integers(_PILES)].writelines(_serialised(sample))
        for pile in piles:
            source = FileSource(pile)
            pile.unlink()  # The open file stays readable, and its space is freed after its last sample.
            for start in random.permutation(_starts(source)).tolist():
                yield _sample_at(source, start)[0]


def _serialised(sample: Sample) -> Iterator[bytes]:
    """Yield a sample's bytes in a pile: the length of a JSON header, that header, and the members."""
    description = json.dumps([sample.key, sample.fields, sample.sizes]).encode()
    yield len(description).to_bytes(_LENGTH_BYTES) + description
    for source, offset, size in zip(sample.sources, sample.offsets, sample.sizes, strict=True):
        for start in range(0, size, CHUNK):
            yield read_exactly(source, offset + start, min(CHUNK, size - start))


def _sample_at(source: FileSource, start: int) -> tuple[Sample, int]:
    """Read the sample at this offset, and return it with the offset of the next one."""
    length = int.from_bytes(read_exactly(source, start, _LENGTH_BYTES))
    key, fields, sizes = json.loads(read_exactly(source, start + _LENGTH_BYTES, length))
    *offsets, end = np.cumsum([start + _LENGTH_BYTES + length, *sizes]).tolist()
    return Sample(key, tuple(fields), (source,) * len(fields), offsets, sizes, [0] * len(sizes)), end


def _starts(source: FileSource) -> np.ndarray:
    starts, start, size = array("q"), 0, source.stamp()[0]
    while start < size:
        starts.append(start)
        start = _sample_at(source, start)[1]
    return np.array(starts, np.int64)
