"""`--try N`: the real routine on the first samples, into a folder that is thrown away."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from wdsproc import terminal
from wdsproc.engine.launch.devices import Devices
from wdsproc.engine.launch.launcher import Launcher
from wdsproc.engine.launch.local_pool import LocalPool
from wdsproc.engine.messages import Failed, Finished, Task
from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.recipe.inputs import Input
from wdsproc.engine.recipe.recipe import Recipe
from wdsproc.engine.summary import sample_counts
from wdsproc.engine.tracker import Tracker
from wdsproc.errors import WdsprocError
from wdsproc.format.dataset.dataset import Dataset
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.info import FieldSpec, add_specs
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.records import ClipCounts
from wdsproc.format.tar.write import END_MARKER
from wdsproc.terminal import Progress, count


@dataclass
class Trial:
    n_in: int = 0
    n_out: int = 0
    n_filtered: int = 0
    rejected: list[str] = field(default_factory=list)
    fields: dict[str, FieldSpec] = field(default_factory=dict)
    projected_samples: int = 0
    projected_seconds: float = 0.0
    projected_bytes: int = 0
    clips: ClipCounts | None = None

    def __str__(self) -> str:
        rows = ((name, spec.dtype or "mixed", terminal.shape(spec.shape)) for name, spec in self.fields.items())
        sums = sample_counts(self.n_in, self.n_out, self.n_filtered, len(self.rejected), self.clips)
        counts = sums[0][1].partition(" = ")[2] + "".join(f". Of {name}, {text}" for name, text in sums[1:])
        return "\n".join(
            [
                f"Tried {count(self.n_in, 'sample')} = {counts}. Nothing was written.",
                *(f"  rejected: {reason}" for reason in self.rejected),
                "New fields:",
                *terminal.table(rows),
                f"Projected for about {count(self.projected_samples, 'sample')}: "
                f"time {terminal.duration(self.projected_seconds)}, size {terminal.size(self.projected_bytes)}.",
            ]
        )


def try_recipe(
    recipe: Recipe,
    inputs: Sequence[Input],
    steps: list[ResolvedStep],
    n_samples: int,
    devices: Devices,
    scratch: Path | None,
) -> Trial:
    shards = [shard for dataset in inputs for shard in dataset.shards]
    add_ons = [dataset.add_ons_of(shard) for dataset in inputs for shard in dataset.shards]
    slots = devices.slots(len(shards))
    trial, seconds, nbytes, sizes_seen = Trial(), Counter[str](), 0, []
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        Launcher(LocalPool(slots[:1], len(steps), recipe.folder)) as launcher,
    ):
        store = OutputFolder(folder, scratch=scratch)
        for number, shard in enumerate(shards):
            wanted = n_samples - trial.n_in
            if not wanted:
                break
            options = recipe.keep, recipe.max_rejects, add_ons[number], recipe.rename
            task = Task(0, shard, store, steps, *options, first=wanted)
            finished = _run_one(launcher, task)
            record = finished.record
            trial.n_in += record.n_in
            trial.clips = record.clips and record.clips + (trial.clips or ClipCounts())
            trial.n_out += record.n_samples
            trial.n_filtered += record.n_filtered
            trial.rejected += (str(note) for note in store.read_notes(record) or () if note.outcome == "rejected")
            add_specs(trial.fields, record.fields)
            seconds.update(finished.seconds)
            nbytes += record.output.size - len(END_MARKER) if record.output else 0
            sizes_seen.append(finished.n_in_shard)
    if trial.n_in:
        trial.projected_samples = _project_samples(inputs, shards, sizes_seen)
        scale = trial.projected_samples / trial.n_in
        trial.projected_bytes = round(nbytes * scale)
        # The stages overlap, so the slowest sets the pace. Reading covered whole shards, not only the tried samples.
        encoding = sum(spent for stage, spent in seconds.items() if stage.startswith("encode"))
        reading = seconds["read"] * trial.n_in / sum(sizes_seen)
        slowest = max(encoding, seconds["decode"] / slots[0].threads, reading, seconds["write"])
        sharing = len(slots) if slots[0].label == "cpu" else len({slot.label for slot in slots})
        trial.projected_seconds = seconds["load models"] + slowest * scale / sharing
    return trial


def _run_one(launcher: Launcher, task: Task) -> Finished:
    with Progress("trying") as progress:
        tracker = Tracker([task], progress)
        for event in launcher.run([task]):
            if isinstance(event, Failed):
                raise WdsprocError(f"{task.location}: {event.message}")
            if isinstance(event, Finished):
                finished = event
            else:
                tracker.see(event)
    return finished


def _project_samples(inputs: Sequence[Dataset], shards: Sequence[ShardLocation], counts_seen: Sequence[int]) -> int:
    listings = [dataset.listing(shard) for dataset in inputs for shard in dataset.shards]
    if all(listings):
        return sum(listing["nsamples"] for listing in listings if listing)
    sizes = [shard.size for shard in shards] if all(shard.size for shard in shards) else [1] * len(shards)
    return round(sum(counts_seen) * sum(sizes) / sum(sizes[: len(counts_seen)]))
