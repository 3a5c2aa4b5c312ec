"""A sample on its way through a worker."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.reuse.digests import Checksums
from wdsproc.engine.reuse.old_shards import Entry
from wdsproc.format.dataset.records import Counts, Note
from wdsproc.format.samples.sample import Sample


@dataclass(slots=True)
class Foreseen:
    """An earlier run dropped the sample, for a reason that still holds. Steps go by their names."""

    verdict: Note  # It stands, unless a step in `needs` drops the sample first.
    passed: dict[str, tuple[bytes, Entry]]  # The steps before it that the sample is known to pass, with their digests.
    needs: set[str]


@dataclass(slots=True)
class Item:
    """A sample, and what the steps have made of it so far. Only one thread at a time changes it."""

    sample: Sample
    joined: Sample  # With the add-ons' fields.
    is_clip: bool = False
    may_have_moved: bool = False  # From another shard of this output.
    # These three go by step name, whether the result is reused or new.
    digests: dict[str, bytes] = field(default_factory=dict)  # Of what the step read.
    results: dict[str, Sample] = field(default_factory=dict)
    counts: dict[str, Counts] = field(default_factory=dict)
    result_checksums: Checksums = field(default_factory=dict)
    original_checksums: Checksums = field(default_factory=dict)  # Of the members that have been hashed so far.
    verdict: Note | None = None  # Why it is left out.
    values: dict[str, dict[str, Any]] | None = None  # By step, what the filter that dropped it read of that result.
    foreseen: Foreseen | None = None
    n_clips: int = 0  # It was cut into so many clips, which are written in its place.
    clips: Sequence["Item"] = ()  # Those clips, until they follow it to the next step.
    nbytes: int = 0  # Of its results that are in memory until it is written.

    def needs(self, step: ResolvedStep) -> bool:
        if self.verdict or self.n_clips or step.name in self.results:
            return False
        return self.foreseen is None or step.name in self.foreseen.needs

    def seen_by(self, step: ResolvedStep) -> Sample:
        """The input's fields and the earlier results. A result hides an input field of its name."""
        seen = self.joined
        for name in step.reads:
            seen = seen.overlaid(self.results[name])
        return seen

    def add_result(self, step: str, result: Sample, checksums: Sequence[bytes], counts: Counts) -> None:
        self.results[step] = result
        self.result_checksums.update(zip(result.fields, checksums, strict=True))
        if counts:
            self.counts[step] = counts
