"""The finish phase: wait for one batch at a time, then cast, check and serialise the results that it completes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import xxhash

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.worker.clips import Cut
from wdsproc.engine.worker.decoding import StagedSample
from wdsproc.engine.worker.encoding import LoadedStep, RowFailure
from wdsproc.engine.worker.item import Item
from wdsproc.engine.worker.refiltering import values_to_keep
from wdsproc.engine.worker.shard_work import Chunk, ShardWork
from wdsproc.engine.worker.stage import Queued, Stage
from wdsproc.engine.worker.values import to_members
from wdsproc.errors import SampleError
from wdsproc.format.dataset.records import Counts, Note
from wdsproc.format.samples.sample import Sample
from wdsproc.steps.encoder import Filtered, Outcome, Result

_CHUNK_SAMPLES, _CHUNK_BYTES = 256, 8 << 20
_PARALLEL_FROM_BYTES = 128 << 10  # A smaller result takes less time to serialise than to hand to a thread.


class Finisher:
    """Passes one stage's samples on in their order, and None after the last shard."""

    def __init__(self, stage: Stage, pass_on: Callable[[Chunk | None], None]) -> None:
        self._stage, self._pass_on = stage, pass_on
        self._result_bytes = _CHUNK_BYTES  # The largest among the samples that were finished last.

    def run(self) -> None:
        idle_since = None
        while queued := self._stage.queued.get():
            if idle_since and self._stage.position == 0:
                queued.work.tally.add_time("wait for input", time.perf_counter() - idle_since)
            if queued.loaded and queued.launches:
                queued.loaded.collect(queued.work, queued.launches.result())
            while queued.samples:
                self._pass_on(self._finish_some(queued))
            if queued.is_last:
                self._pass_on(Chunk(queued.work, [], is_last=True))
            del queued  # It holds the batch's outputs, and the next one may be long in coming.
            idle_since = time.perf_counter()
        self._pass_on(None)

    def _finish_some(self, queued: Queued) -> Chunk:
        """Finish a few megabytes of samples. A result may be far larger than the rows that it is made from."""
        work, threads = queued.work, self._stage.threads
        is_parallel = self._result_bytes >= _PARALLEL_FROM_BYTES and threads.count > 1
        count = max(min(_CHUNK_BYTES // self._result_bytes, _CHUNK_SAMPLES), threads.count if is_parallel else 1)
        samples: list[StagedSample] = []
        needed: list[StagedSample] = []
        reused_bytes = 0
        while queued.samples and len(needed) < count and len(samples) < _CHUNK_SAMPLES and reused_bytes < _CHUNK_BYTES:
            samples.append(sample := queued.samples.popleft())
            if sample.is_needed:
                needed.append(sample)
            else:
                reused_bytes += sample.item.nbytes
        if needed and not work.tally.error:
            step = work.task.steps[self._stage.position]
            finish = partial(_finish, work, step, queued.loaded)
            with work.tally.working("write"):
                sizes = threads.serialising.map(finish, needed) if is_parallel else map(finish, needed)
                self._result_bytes = max(sizes) or self._result_bytes
            work.tally.count_computed(step.name, len(needed))
        items = []
        for sample in samples:
            items += [sample.item, *sample.item.clips]
            sample.item.clips = ()
        return Chunk(work, items)


def _finish(work: ShardWork, step: ResolvedStep, loaded: LoadedStep | None, sample: StagedSample) -> int:
    """Give the sample a result, clips or a verdict, and return the result's size."""
    item, outcome = sample.item, _outcome(sample, loaded)
    if isinstance(outcome, RowFailure) and outcome.fails_shard:
        work.tally.fail(outcome.reason)
        return 0
    if isinstance(outcome, RowFailure | SampleError):
        work.tally.count_unusable(step.name)
        reason = (outcome.reason, outcome.traceback) if isinstance(outcome, RowFailure) else (str(outcome), "")
        work.reject(item, step, *reason)
        return 0
    notices = {name: 1 for found in sample.notices for name in sorted(found)}
    if isinstance(outcome, Result):
        return _store(work, step, item, outcome.outputs, outcome.counts | notices)
    if isinstance(outcome, Cut) and outcome.clips:
        item.clips, item.n_clips, item.counts[step.name] = outcome.clips, len(outcome.clips), outcome.counts | notices
        work.input.lookup.foresee(outcome.clips, work.task.steps[work.task.steps.index(step) :])
        return 0
    counts: Counts = {"too_short": 1} if isinstance(outcome, Cut) else {}
    if isinstance(outcome, Filtered):
        counts, item.values = outcome.counts, values_to_keep(item, step, outcome.values)
    work.drop(item, Note(item.sample.key, "filtered", step.name, step.fingerprint, counts=counts))
    return 0


def _store(work: ShardWork, step: ResolvedStep, item: Item, outputs: dict[str, Any], counts: Counts) -> int:
    try:
        members = to_members(step.name, outputs, step.step.dtype)
    except SampleError as error:
        work.reject(item, step, error)
        return 0
    result = Sample.from_bytes(item.sample.key, members)
    item.add_result(step.name, result, list(map(xxhash.xxh3_64_digest, members.values())), counts)
    item.nbytes += (size := result.size)
    return size


def _outcome(sample: StagedSample, loaded: LoadedStep | None) -> Outcome | Cut | RowFailure:
    if not (sample.is_prepared and loaded):
        return sample.outcome
    outputs, sample.rows = [row.output for row in sample.rows], []
    for output in outputs:
        if isinstance(output, RowFailure):
            return output
    return loaded.encoder.finish(outputs, sample.context)
