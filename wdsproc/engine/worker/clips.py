"""A sample that a step cuts becomes several. Its clips wait on disk, so a long recording needs little memory."""

from collections import Counter
from dataclasses import dataclass, replace

import xxhash

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.reuse.digests import clip_digest
from wdsproc.engine.worker.item import Item
from wdsproc.engine.worker.values import to_members
from wdsproc.format.dataset.records import Counts
from wdsproc.format.samples.sample import Sample
from wdsproc.format.storage.byte_sources import Spool
from wdsproc.steps.encoder import Clips


@dataclass(frozen=True)
class Cut:
    """All of a sample's clips, and what they count together."""

    clips: list[Item]
    counts: Counts


def cut(parent: Item, step: ResolvedStep, outcome: Clips, spool: Spool) -> Cut:
    """No clip goes on before the last is made, because damage at a recording's end rejects all of it."""
    clips: list[Item] = []
    counts, new_clip = Counter[str](), ClipMaker(parent, step)
    for result in outcome.results:
        clips.append(clip := new_clip(len(clips)))
        members = to_members(step.name, result.outputs, step.step.dtype)
        checksums = list(map(xxhash.xxh3_64_digest, members.values()))
        clip.add_result(step.name, spooled(Sample.from_bytes(clip.sample.key, members), spool), checksums, {})
        counts.update(result.counts)
    return Cut(clips, {"clips": len(clips), **counts})


def spooled(result: Sample, spool: Spool) -> Sample:
    members = zip(result.sources, result.offsets, result.sizes, strict=True)
    offsets = [spool.append(source.read(offset, size)) for source, offset, size in members]
    return replace(result, sources=(spool,) * len(offsets), offsets=offsets)


class ClipMaker:
    """Gives a sample's clips by their numbers, with its other fields and as yet without a result."""

    def __init__(self, parent: Item, step: ResolvedStep) -> None:
        self._parent, self._step = parent, step.name
        long_members = {
            parent.joined.fields[at].lower() for at in step.step.selectors[0].positions(parent.joined.fields)
        }
        self._sample, self._joined = (
            sample.pick([at for at, field in enumerate(sample.fields) if field.lower() not in long_members])
            for sample in (parent.sample, parent.joined)
        )

    def __call__(self, number: int) -> Item:
        key = f"{self._sample.key}-{number:04d}"
        clip = Item(_with_key(self._sample, key), _with_key(self._joined, key), is_clip=True)
        clip.digests[self._step] = clip_digest(self._parent.digests[self._step], number)
        clip.original_checksums = self._parent.original_checksums  # So that each member is hashed once for all clips.
        clip.may_have_moved = self._parent.may_have_moved
        return clip


def _with_key(sample: Sample, key: str) -> Sample:
    """Without the tar headers, which have the old key."""
    return replace(sample, key=key, headers=[0] * len(sample.fields))
