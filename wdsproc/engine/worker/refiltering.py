"""A filtered sample's results are not stored, so its note keeps the few values of them that the filter read.

After a threshold has changed, those values show which samples stay out, and no model has to run on these again.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.errors import SampleError
from wdsproc.format.dataset.records import Note
from wdsproc.format.samples.sample import Sample
from wdsproc.steps.builtin.filter import FilterStep
from wdsproc.steps.encoder import Filtered
from wdsproc.steps.pins import digest_of_json

_SAMPLES_AT_A_TIME = 1024
_JSON_TYPES = (bool, int, float, str, list, dict, type(None))


class FilterMemory:
    """For one filter and one shard. `add_ons` has the add-on shards that each step depends on."""

    def __init__(self, step: ResolvedStep, steps: Sequence[ResolvedStep], add_ons: Mapping[str, list[str]]) -> None:
        assert isinstance(step.step, FilterStep)
        self._step, self._filter, self._selectors = step, step.step, step.step.selectors
        # For each column that earlier steps write, a name that stays the same as long as its values do.
        self._names: list[str | None] = []
        for selector in self._selectors:
            writers = [other for other in steps if other.name in step.reads and other.may_write_for(selector)]
            made_by = digest_of_json([[(it.name, it.fingerprint) for it in writers], add_ons[step.name]])
            self._names.append(f"{selector.text} {made_by[:16]}" if writers else None)

    def note(self, key: str, outcome: Filtered) -> Note:
        from wdsproc.format.columns.column import ABSENT

        values = {
            name: None if value is ABSENT else value
            for name, value in zip(self._names, outcome.values, strict=True)
            if name and (value is ABSENT or isinstance(value, _JSON_TYPES))
        }
        return Note(key, "filtered", self._step.name, self._step.fingerprint, counts=outcome.counts, values=values)

    def still_filtered(self, notes: Collection[Note], sample_of: Callable[[str], Sample | None]) -> Iterator[Note]:
        """New notes for the samples that this filter drops too, as far as their old notes can tell."""
        needed = set(filter(None, self._names))
        rows = (self._row(note, sample_of(note.key)) for note in notes if needed and needed <= note.values.keys())
        while chunk := dict(islice(filter(None, rows), _SAMPLES_AT_A_TIME)):
            for key, outcome in zip(chunk, self._filter.judge(list(chunk.values())), strict=True):
                if isinstance(outcome, Filtered):
                    yield self.note(key, outcome)

    def _row(self, note: Note, sample: Sample | None) -> tuple[str, list[Any]] | None:
        if sample is None:
            return None
        columns = zip(self._names, self._selectors, strict=True)
        try:
            return note.key, [note.values[name] if name else selector.fetch(sample) for name, selector in columns]
        except SampleError:  # The sample goes through the steps, and is rejected there.
            return None


def filter_memories(steps: Sequence[ResolvedStep], add_ons: Mapping[str, list[str]]) -> dict[str, FilterMemory]:
    return {step.name: FilterMemory(step, steps, add_ons) for step in steps if isinstance(step.step, FilterStep)}
