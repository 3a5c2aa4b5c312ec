"""The outputs that a recipe's `reuse` names."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wdsproc.engine.recipe.fingerprints import ResolvedStep, describe_change, own_identity
from wdsproc.engine.recipe.recipe import Recipe
from wdsproc.errors import UsageError
from wdsproc.format.dataset.info import declared, read_info
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.records import Record, RunState
from wdsproc.format.dataset.recovery import rebuilt_records
from wdsproc.format.storage.addresses import join, public
from wdsproc.format.storage.filesystem import Folder
from wdsproc.terminal import warn


@dataclass(frozen=True)
class EarlierOutput:
    store: OutputFolder
    state: RunState

    def records(self) -> list[Record]:
        """`dataset_info.json` stands in for those that are lost."""
        records = rebuilt_records(self.store.read_last_info(), ()) | self.store.ledger.read().by_stem
        return [record for record in records.values() if record]


@dataclass(frozen=True)
class OtherOutputs:
    found: list[EarlierOutput]
    missing: list[str]  # The addresses where there is none. That is no error while there is nothing to do.

    @classmethod
    def open(cls, recipe: Recipe, scratch: Path | None) -> "OtherOutputs":
        """Every split may serve every other, because samples may have been dealt out anew."""
        others = cls([], [])
        for address in recipe.reuse:
            outputs = _outputs_in([address], scratch)
            if not outputs:
                listed = (name for name, stamp in Folder.at(address).entries().items() if stamp is None)
                splits = {*recipe.split_names, *(name for name in listed if not name.startswith("."))}
                outputs = _outputs_in([join(address, split) for split in sorted(splits)], scratch)
            others.found.extend(outputs)
            if not outputs:
                others.missing.append(address)
        return others

    def check(self, steps: Sequence[ResolvedStep]) -> None:
        """Days of computing must not begin without a word because of a slip in `reuse` or in a step."""
        if self.missing:
            advice = "Name the folder that a run wrote, or take it out of `reuse`"
            if declared(read_info(self.missing[0]), "steps"):
                advice = (
                    "It has results, but `wdsproc reshard` does not copy what they were made from. "
                    "Name the output that it was resharded from, or make it the recipe's `input`"
                )
            raise UsageError(f"reuse: {public(self.missing[0])} is not an output of `wdsproc run`. {advice}")
        identities = {key: identity for other in self.found for key, identity in other.state.identities.items()}
        for step in steps:
            if not self.found or step.fingerprint in identities or step.step.suffixes == []:
                continue
            ours = own_identity(step.public_identity)
            alike = (own_identity(it) for it in identities.values() if it.get("use") == ours["use"])
            changes = [describe_change(theirs, ours) for theirs in alike]
            if all(changes):
                reason = min(changes, key=len, default="none of their recipes had a step with its options and weights")
                warn(f"note: {step.name} can take no results from the outputs in `reuse`: {reason}")


def _outputs_in(folders: Sequence[str], scratch: Path | None) -> list[EarlierOutput]:
    stores = (OutputFolder(folder, scratch=scratch) for folder in folders)
    return [EarlierOutput(store, state) for store in stores if (state := store.read_state())]
