"""What a run did, or would do."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wdsproc import terminal
from wdsproc.engine.bottleneck import describe_bottleneck
from wdsproc.engine.messages import Finished
from wdsproc.engine.planning.plan import Plan
from wdsproc.errors import WdsprocError, name_some
from wdsproc.format.dataset.records import ClipCounts
from wdsproc.format.samples.pending import NOTICES
from wdsproc.terminal import count

_STAGE_ORDER = ("load", "read", "reuse", "decode", "encode", "write", "publish", "wait")


@dataclass
class OutputSummary:
    """One output folder. The counts cover all its finished shards, whichever run made them."""

    path: Path | str
    complete: bool
    n_shards: int
    n_processed: int
    n_up_to_date: int
    n_empty: int
    n_out: int
    n_filtered: int
    n_rejected: int
    skipped: dict[str, int]
    counts: dict[str, dict[str, Any]]  # By step.
    n_not_joined: int | None = None  # The filtered samples that an add-on lacks, if the recipe has `join`.
    clips: ClipCounts | None = None  # If the recipe cuts samples into clips.

    @classmethod
    def of(cls, plan: Plan) -> "OutputSummary":
        records = plan.current.values()
        skipped = Counter[str]()
        for record in records:
            skipped.update(record.skipped)
        n_processed = sum(todo.location.stem in plan.current for todo in plan.todo)
        return cls(
            path=plan.store.path,
            complete=plan.is_done,
            n_shards=len(plan.input.shards),
            n_processed=n_processed,
            n_up_to_date=len(records) - n_processed,
            n_empty=sum(record.output is None for record in records),
            n_out=sum(record.n_samples for record in records),
            n_filtered=sum(record.n_filtered for record in records),
            n_rejected=sum(record.n_rejected for record in records),
            skipped=dict(skipped),
            counts={step.name: found for at, step in enumerate(plan.steps) if (found := plan.step_counts(at))},
            n_not_joined=sum(record.n_not_joined for record in records) if plan.input.add_ons else None,
            clips=plan.clip_counts(),
        )

    @property
    def n_in(self) -> int:
        n_gained = self.clips.n_clips - self.clips.n_cut if self.clips else 0
        return self.n_out + self.n_filtered + self.n_rejected - n_gained

    def lines(self) -> list[str]:
        n_left = self.n_shards - self.n_processed - self.n_up_to_date
        shards = f"{self.n_processed:,} processed, {self.n_up_to_date:,} up to date"
        shards += f", {n_left:,} not done" if n_left else ""
        shards += f"; {self.n_empty:,} empty, and so not written" if self.n_empty else ""
        rows = [("shards", shards), *sample_counts(self.n_in, self.n_out, self.n_filtered, self.n_rejected, self.clips)]
        if self.n_rejected:
            rows[-1] = rows[-1][0], f"{rows[-1][1]} (`wdsproc inspect` says why)"
        if self.n_in and not self.n_out:
            rows.append(("warning", "no sample is left, so there is no shard. Check the counts below, and the filters"))
        if self.skipped:
            rows.append(("skipped", terminal.tally(self.skipped)))
        if self.n_not_joined is not None:
            rows.append(("join", terminal.tally({"filtered": self.n_not_joined})))
        rows += ((name, terminal.tally(counts)) for name, counts in self.counts.items())
        noticed = [name for name in NOTICES if any(name in counts for counts in self.counts.values())]
        rows += (("warning", f"{name.replace('_', ' ')}: {NOTICES[name]}") for name in noticed)
        return [f"{self.path}: {'complete' if self.complete else 'unfinished'}", *terminal.table(rows)]


def sample_counts(
    n_in: int, n_out: int, n_filtered: int, n_rejected: int, clips: ClipCounts | None
) -> list[tuple[str, str]]:
    """A sum for the samples, and one for their clips."""
    if clips is None:
        return [("samples", f"{n_in:,} in = {n_out:,} out + {n_filtered:,} filtered + {n_rejected:,} rejected")]
    dropped = f"{n_filtered - clips.n_filtered:,} filtered + {n_rejected - clips.n_rejected:,} rejected"
    dropped_clips = f"{clips.n_filtered:,} filtered + {clips.n_rejected:,} rejected"
    return [
        ("samples", f"{n_in:,} in = {clips.n_cut:,} cut into clips + {dropped}"),
        ("clips", f"{clips.n_clips:,} cut = {n_out:,} out + {dropped_clips}"),
    ]


@dataclass
class RunSummary:
    """The counts and timings of a run. `n_in` is `n_out + n_filtered + n_rejected`.

    With the step `clips`, `n_cut` of the samples gave `n_clips` clips, and that sum is `n_in - n_cut + n_clips`.
    """

    outputs: list[OutputSummary] = field(default_factory=list)
    encoded: Counter[str] = field(default_factory=Counter)  # Samples that each step computed in this run.
    stage_seconds: dict[str, float] = field(default_factory=dict)  # Summed over workers and threads.
    failures: dict[str, str] = field(default_factory=dict)  # By shard.
    workers: list[str] = field(default_factory=list)  # Each one's device.
    seconds: float = 0.0
    work_began_at: float = 0.0  # When the first worker was up, by `time.time()`.
    reused: Counter[str] = field(default_factory=Counter)  # Samples for which each step's result was already there.
    computed: Counter[str] = field(default_factory=Counter)  # `encoded`, with the samples that it could not use.
    step_names: list[str] = field(default_factory=list)
    threads_per_worker: int = 1

    def add(self, finished: Finished) -> None:
        self.work_began_at = min(self.work_began_at or finished.began_at, finished.began_at)
        self.encoded.update(finished.encoded)
        self.threads_per_worker = finished.n_threads
        self.reused.update(finished.reused)
        self.computed.update(finished.computed)
        for stage, seconds in finished.seconds.items():
            self.stage_seconds[stage] = self.stage_seconds.get(stage, 0.0) + seconds

    @property
    def n_in(self) -> int:
        return sum(output.n_in for output in self.outputs)

    @property
    def n_out(self) -> int:
        return sum(output.n_out for output in self.outputs)

    @property
    def n_filtered(self) -> int:
        return sum(output.n_filtered for output in self.outputs)

    @property
    def n_rejected(self) -> int:
        return sum(output.n_rejected for output in self.outputs)

    @property
    def n_cut(self) -> int:
        return sum(output.clips.n_cut for output in self.outputs if output.clips)

    @property
    def n_clips(self) -> int:
        return sum(output.clips.n_clips for output in self.outputs if output.clips)

    def __str__(self) -> str:
        lines = [line for output in self.outputs for line in output.lines()]
        if not self.workers:
            return "\n".join([*lines, "Nothing to do."])
        if self.step_names:
            rows = ((it, f"{self.reused[it]:,} reused, {self.computed[it]:,} computed") for it in self.step_names)
            lines += ["Results in this run:", *terminal.table(rows)]
        devices = ", ".join(dict.fromkeys(self.workers))
        lines.append(f"Took {terminal.duration(self.seconds)} with {count(len(self.workers), 'worker')} on {devices}.")
        if self.stage_seconds:
            n_threads = self.threads_per_worker * len(self.workers)
            lines.append(describe_bottleneck(self.stage_seconds, self.seconds, len(self.workers), n_threads))
        return "\n".join(lines)

    def timings(self) -> str:
        """The table that `--timings` prints."""
        stages = sorted(self.stage_seconds, key=lambda stage: _STAGE_ORDER.index(stage.split()[0]))
        encoded = {f"encode {name}": count(number, "sample") for name, number in self.encoded.items()}
        rows = ((stage, terminal.duration(self.stage_seconds[stage]), encoded.get(stage, "")) for stage in stages)
        title = "Time in each stage, summed over workers and threads. The stages overlap, and the steps do the waiting:"
        return "\n".join([title, *terminal.table(rows)])


class RunFailed(WdsprocError):
    """Some shards failed. The others' work is kept, and `summary` has the counts and each reason."""

    def __init__(self, summary: RunSummary, stopped_early: bool) -> None:
        shard, reason = next(iter(summary.failures.items()))
        stopped = ", and three in a row stopped the run" if stopped_early else ""
        super().__init__(
            f"{count(len(summary.failures), 'shard')} failed{stopped}: {name_some(summary.failures)}. "
            f"Mend the cause and run again; finished shards are kept.\n{shard}: {reason.splitlines()[0]}"
        )
        self.summary = summary
