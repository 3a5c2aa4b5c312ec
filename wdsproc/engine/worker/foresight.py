"""Find the samples that stay dropped, before any step runs on them.

A dropped sample's results were not stored, but their checksums were. Those give the digests of the later steps,
and so lead to the step that dropped it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.reuse.digests import Checksums, InputDigest
from wdsproc.engine.reuse.old_shards import Entry
from wdsproc.engine.worker.item import Foreseen, Item
from wdsproc.engine.worker.refiltering import recalled_row
from wdsproc.format.dataset.records import Note
from wdsproc.format.dataset.result_table import Details
from wdsproc.format.samples.sample import Sample
from wdsproc.steps.builtin.filter import FilterStep
from wdsproc.steps.encoder import Filtered

Find = Callable[[Item, str, bytes], list[Entry]]  # Given a step's name and a digest.


@dataclass(slots=True)
class _Replay:
    """One sample's way through the steps, as far as the tables tell."""

    item: Item
    results: dict[str, Sample]  # Those that were not stored have no content.
    checksums: Checksums
    passed: dict[str, tuple[bytes, Entry]] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    was_dropped: bool = False
    is_over: bool = False

    def seen_by(self, step: ResolvedStep) -> Sample | None:
        seen = self.item.joined
        for name in step.reads:
            if name not in self.results:
                return None
            seen = seen.overlaid(self.results[name])
        return seen

    def go_past(self, step: ResolvedStep, digest: bytes, entry: Entry) -> None:
        details = entry.details
        if details.is_stored and (details.suffixes or details.n_clips):
            self.is_over = True  # No step dropped it then, so its results are there to be read.
            return
        members = dict.fromkeys((step.name + suffix for suffix in details.suffixes), b"")
        self.results[step.name] = Sample.from_bytes(self.item.sample.key, members)
        self.checksums.update(
            zip(members, map(bytes.fromhex, details.checksums or [entry.checksum.hex()]), strict=False)
        )
        self.passed[step.name] = digest, entry
        self.values |= details.values
        self.was_dropped |= not details.is_stored

    def stop(self, steps: Sequence[ResolvedStep], digest: bytes, details: Details) -> None:
        """The last of these steps drops the sample."""
        *earlier, last = steps
        verdict = note_of(self.item, last, details)
        passed = self.passed.keys() | self.item.results.keys()
        # A new filter must see a rejected sample, or that would go on counting towards `max_rejects`.
        needs = _never_met(earlier, passed) if verdict.outcome == "rejected" else set()
        self.item.foreseen = Foreseen(verdict, self.passed, needs | _new_filters(earlier, passed))
        self.item.digests[last.name] = digest
        self.is_over = True


def foresee(
    items: Sequence[Item], steps: Sequence[ResolvedStep], digests: Mapping[str, InputDigest], find: Find
) -> None:
    """Give each item that stays dropped its `foreseen`. For clips, the first step is the one that cut them."""
    replays = [_Replay(item, dict(item.results), dict(item.result_checksums)) for item in items if not item.verdict]
    for position, step in enumerate(steps):
        unjudged = []
        for replay in replays:
            item, seen = replay.item, replay.seen_by(step)
            if seen is None or step.name in item.results:
                continue
            digest = item.digests.get(step.name) or digests[step.name](seen, replay.checksums, item.original_checksums)
            if entries := find(item, step.name, digest):
                entry = min(entries, key=_preference)
                if entry.details.verdict:
                    replay.stop(steps[: position + 1], digest, entry.details)
                else:
                    replay.go_past(step, digest, entry)
            elif step.step.cuts_samples:
                replay.is_over = True
            elif replay.was_dropped and isinstance(step.step, FilterStep):
                row = recalled_row(item, step, seen, replay.checksums, replay.values)
                if row is not None:
                    unjudged.append((replay, digest, row))
        if unjudged and isinstance(step.step, FilterStep):
            outcomes = step.step.judge([row for _, _, row in unjudged])
            for (replay, digest, _), outcome in zip(unjudged, outcomes, strict=True):
                if isinstance(outcome, Filtered):
                    replay.stop(steps[: position + 1], digest, Details(counts=outcome.counts, verdict="filtered"))
        replays = [replay for replay in replays if not replay.is_over]


def note_of(item: Item, step: ResolvedStep, details: Details) -> Note:
    assert details.verdict
    key, fingerprint = item.sample.key, step.fingerprint
    return Note(key, details.verdict, step.name, fingerprint, details.reason, details.traceback, details.counts)


def _preference(entry: Entry) -> tuple[bool, bool]:
    """Where tables disagree, a rejection had a passing cause. A result that was not stored may lead to a verdict."""
    return entry.details.verdict is not None, entry.details.is_stored


def _never_met(steps: Sequence[ResolvedStep], passed: Collection[str]) -> set[str]:
    """The steps that are not among those that a sample passed, and the steps that they read."""
    names: set[str] = set()
    for step in reversed(steps):
        if step.name not in passed or step.name in names:
            names |= {step.name, *step.reads}
    return names


def _new_filters(steps: Sequence[ResolvedStep], passed: Collection[str]) -> set[str]:
    """Those that need no model see the dropped samples too, so that their counts are those of a first run."""
    return {step.name for step in steps if step.step.suffixes == [] and not step.reads and step.name not in passed}
