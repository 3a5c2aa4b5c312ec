"""Fetch the remote members of many samples in few requests."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from wdsproc.errors import ShardError
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage import remote
from wdsproc.format.storage.byte_sources import MemorySource
from wdsproc.format.storage.remote_sources import PIECE_BYTES, RemoteSource

_LARGEST_GAP = 64 << 10  # Reading across a gap this small is cheaper than another request.


class _RemoteMember(NamedTuple):
    address: str
    offset: int
    size: int
    number: int  # The number of its sample.
    position: int  # Its place among that sample's members.


def fetch_together(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples with their remote members in memory. Nearby members share a request, and all go at once."""
    runs = _nearby_runs(
        _RemoteMember(source.address, sample.offsets[position], sample.sizes[position], number, position)
        for number, sample in enumerate(samples)
        for position, source in enumerate(sample.sources)
        if isinstance(source, RemoteSource)
    )

    def fetch(run: list[_RemoteMember]) -> MemorySource:
        first, end = run[0], max(member.offset + member.size for member in run)
        try:
            return MemorySource(samples[first.number].sources[first.position].read(first.offset, end - first.offset))
        except ShardError as error:
            raise ShardError(f"{first.address}: {error}") from None

    sources, offsets = [list(sample.sources) for sample in samples], [list(sample.offsets) for sample in samples]
    for run, fetched in zip(runs, remote.together(fetch, runs), strict=True):
        for member in run:
            sources[member.number][member.position] = fetched
            offsets[member.number][member.position] = member.offset - run[0].offset
    return [
        replace(sample, sources=tuple(sources[number]), offsets=offsets[number], headers=[0] * len(sample.sizes))
        for number, sample in enumerate(samples)
    ]


def _nearby_runs(members: Iterable[_RemoteMember]) -> list[list[_RemoteMember]]:
    """Sort the members, and group them into runs that are each worth one request."""
    runs: list[list[_RemoteMember]] = []
    for member in sorted(members):
        if runs and _continues(runs[-1], member):
            runs[-1].append(member)
        else:
            runs.append([member])
    return runs


def _continues(run: list[_RemoteMember], member: _RemoteMember) -> bool:
    first, last = run[0], run[-1]
    gap = member.offset - (last.offset + last.size)
    return member.address == first.address and gap <= _LARGEST_GAP and member.offset - first.offset <= PIECE_BYTES
