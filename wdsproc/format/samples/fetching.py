"""Fetch the remote members of many samples in few requests."""

from collections.abc import Sequence
from dataclasses import replace

from wdsproc.errors import ShardError
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage import remote
from wdsproc.format.storage.byte_sources import MemorySource
from wdsproc.format.storage.remote_sources import PIECE_BYTES, RemoteSource

_LARGEST_GAP = 64 << 10  # Reading across a gap this small is cheaper than another request.


def fetch_together(samples: Sequence[Sample]) -> list[Sample]:
    """The samples with their remote members in memory. Ranges that lie together are one request, and all go at once."""
    members = [
        (source.address, offset, size, number, position)
        for number, sample in enumerate(samples)
        for position, (source, offset, size) in enumerate(
            zip(sample.sources, sample.offsets, sample.sizes, strict=True)
        )
        if isinstance(source, RemoteSource)
    ]
    runs: list[list[tuple[str, int, int, int, int]]] = []
    end = 0
    for member in sorted(members):
        address, offset, size, *_ = member
        if (
            not runs
            or address != runs[-1][0][0]
            or offset - end > _LARGEST_GAP
            or offset - runs[-1][0][1] > PIECE_BYTES
        ):
            runs.append([])
        runs[-1].append(member)
        end = offset + size

    def fetch(run: list[tuple[str, int, int, int, int]]) -> bytes:
        _, start, _, number, position = run[0]
        try:
            return samples[number].sources[position].read(start, max(it[1] + it[2] for it in run) - start)
        except ShardError as error:
            raise ShardError(f"{run[0][0]}: {error}") from None

    sources, offsets = [list(sample.sources) for sample in samples], [list(sample.offsets) for sample in samples]
    for run, fetched in zip(runs, map(MemorySource, remote.together(fetch, runs)), strict=True):
        for _, offset, _, number, position in run:
            sources[number][position], offsets[number][position] = fetched, offset - run[0][1]
    return [
        replace(sample, sources=tuple(sources[number]), offsets=offsets[number], headers=[0] * len(sample.sizes))
        for number, sample in enumerate(samples)
    ]
