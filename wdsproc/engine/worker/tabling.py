"""Enter each sample's outcomes in the new shard's table, where later runs will find them."""

from collections.abc import Sequence

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.worker.item import Item
from wdsproc.format.dataset.result_table import Details, TableBuilder, TableStep, combined_checksum


class ShardTable(TableBuilder):
    def __init__(self, steps: Sequence[ResolvedStep]) -> None:
        super().__init__([TableStep(step.name, step.fingerprint, step.own_fingerprint) for step in steps])
        self._suffixes: dict[tuple[str, ...], tuple[str, ...]] = {}  # By a result's fields.

    def add_written(self, item: Item, ends: Sequence[int]) -> None:
        """`ends` has the offset at which the sample begins in the shard, and that at which each member ends."""
        last = len(ends) - 1
        for name, result in reversed(item.results.items()):
            fields = result.fields
            checksum = combined_checksum([item.result_checksums[field] for field in fields])
            start, counts = ends[last - len(fields)], item.counts.get(name, {})
            self.add_stored(
                name, item.digests[name], checksum, start, ends[last], self._suffixes_of(name, fields), counts
            )
            last -= len(fields)

    def add_unwritten(self, item: Item) -> None:
        """For a sample that was dropped, or cut into clips."""
        for name, result in item.results.items():
            checksums = [item.result_checksums[field] for field in result.fields]
            if result.fields:
                values = item.values.get(name, {}) if item.values else {}
                details = Details.of_unstored(self._suffixes_of(name, result.fields), checksums, values)
            else:
                details = Details(counts=item.counts.get(name, {}))
            self.add(name, item.digests[name], details, combined_checksum(checksums))
        for name, (digest, entry) in item.foreseen.passed.items() if item.foreseen else ():
            if name not in item.results:
                self.add(name, digest, entry.details, entry.checksum)
        if item.verdict and item.verdict.step:
            self.add(item.verdict.step, item.digests[item.verdict.step], Details.of_verdict(item.verdict))

    def _suffixes_of(self, step: str, fields: tuple[str, ...]) -> tuple[str, ...]:
        if fields not in self._suffixes:
            self._suffixes[fields] = tuple(field.removeprefix(step) for field in fields)
        return self._suffixes[fields]
