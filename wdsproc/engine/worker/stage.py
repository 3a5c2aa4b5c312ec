"""One step as a stage of the pipeline: gather decoded rows into batches, and queue them for the device.

A sample is held until all of its rows have been queued, and then follows its last batch to the finishing thread.
The queue to that thread is short, so a slow device or disk holds up decoding, and nothing piles up.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from queue import Queue

from wdsproc.engine.messages import Report
from wdsproc.engine.worker.decoding import Decoder, StagedSample
from wdsproc.engine.worker.encoding import DeviceThread, Launch, LoadedStep
from wdsproc.engine.worker.item import Item
from wdsproc.engine.worker.shard_work import Chunk, ShardWork
from wdsproc.steps.batching import Gatherer, Row
from wdsproc.steps.encoder import Encoder

# When more than this is held behind a batch that is not full, that batch goes to the device as it is.
_HELD_SAMPLES, _CPU_HELD_BYTES, _GPU_HELD_BYTES = 8192, 64 << 20, 1 << 30
_CPU_WAITING_BYTES, _GPU_WAITING_BYTES = 256 << 20, 2 << 30  # The same, for the inputs of all unfilled batches.
_SAMPLES_WITHOUT_BATCH = 256  # Samples that need no batch are passed on so many at a time.


@dataclass(frozen=True)
class Threads:
    """What a worker's stages share."""

    device: DeviceThread
    decoding: Executor
    serialising: Executor
    count: int  # In each of the two pools.

    @property
    def queue_length(self) -> int:
        """A GPU gets more slack: one step must go on decoding while the device works through a burst of another's."""
        return 4 if self.device.is_gpu else 1


@dataclass(frozen=True)
class Queued:
    """A batch on its way through the device, if there is one, and the samples that are complete after it."""

    work: ShardWork
    loaded: LoadedStep | None
    launches: Future[list[Launch]] | None
    samples: deque[StagedSample]
    is_last: bool


class Stage:
    def __init__(self, position: int, threads: Threads, report: Report) -> None:
        self.position, self.threads, self._report = position, threads, report
        self.queued: Queue[Queued | None] = Queue(threads.queue_length)
        self._loaded: dict[str, LoadedStep] = {}  # By fingerprint.

    def feed(self, chunks: Iterator[Chunk]) -> None:
        """A batch never spans shards, so it does not matter which worker takes which shard."""
        feeder = None
        for chunk in chunks:
            feeder = feeder or _ShardFeeder(self, chunk.work)
            if chunk.items:
                for items in chunk.work.input.lookup.take(chunk.items, chunk.work.task.steps[self.position]):
                    feeder.add(items)
            if chunk.is_last:
                feeder.close()
                feeder = None
        self.queued.put(None)

    def load(self, work: ShardWork) -> LoadedStep:
        """An encoder is loaded once, when the first sample needs it."""
        step = work.task.steps[self.position]
        if step.fingerprint not in self._loaded:
            thread = self.threads.device
            loading = thread.submit(LoadedStep.load, work, step, thread.device, self._report)
            self._loaded[step.fingerprint] = loading.result()
        work.tally.constants[step.fingerprint] = self._loaded[step.fingerprint].constants
        return self._loaded[step.fingerprint]


class _ShardFeeder:
    """Takes one shard's samples through one stage, and holds each until all of its rows have been queued."""

    def __init__(self, stage: Stage, work: ShardWork) -> None:
        self._stage, self._work, threads = stage, work, stage.threads
        self._decoder = Decoder(work, work.task.steps[stage.position], self._encoder, threads.decoding, threads.count)
        self._most_held_bytes = _GPU_HELD_BYTES if threads.device.is_gpu else _CPU_HELD_BYTES
        self._most_waiting_bytes = _GPU_WAITING_BYTES if threads.device.is_gpu else _CPU_WAITING_BYTES
        self._loaded: LoadedStep | None = None
        self._gatherer: Gatherer | None = None
        self._held: deque[StagedSample] = deque()
        self._n_held_rows, self._earlier_result_bytes = 0, 0

    def add(self, items: list[Item]) -> None:
        unread = iter(items)
        while not self._work.tally.error and (samples := self._decoder.add(unread)):
            self._held += samples
            self._earlier_result_bytes += sum(sample.item.nbytes for sample in samples)
            while self._decoder.is_far_enough:
                self._gather()
            while self._holds_too_much() and not self._work.tally.error:
                self._move_oldest_on()
            if len(self._held) >= _SAMPLES_WITHOUT_BATCH and _is_complete(self._held[0]):
                self._queue(None)

    def close(self) -> None:
        """This does not wait for the device, so the next shard is decoded while the last batches are computed."""
        while not self._decoder.is_idle:
            self._gather()
        task, name = self._work.task, self._work.task.steps[self._stage.position].name
        if name in task.load or (name in task.load_if_reused and self._work.tally.reused[name]):
            self._encoder()
        batches = self._gatherer.take_all() if self._gatherer else []
        for rows in batches[:-1]:
            self._queue(rows)
        self._queue(batches[-1] if batches else None, is_last=True)

    def _encoder(self) -> Encoder:
        if self._loaded is None:
            self._loaded = self._stage.load(self._work)
            self._gatherer = Gatherer(self._loaded.batch_size)
        return self._loaded.encoder

    def _gather(self) -> None:
        for sample, rows in self._decoder.next_pieces():
            assert self._gatherer
            batches = []
            for row in rows:
                if not row.is_taken:
                    row.owner = sample.item
                    sample.n_own_rows += 1
                    self._n_held_rows += 1
                    batches += self._gatherer.add(row)
            for batch in batches:
                self._queue(batch)
        if self._held and not self._n_held_rows and _is_complete(self._held[0]):
            self._queue(None)  # A step that needs no device may have made large results, which must not wait.

    def _queue(self, rows: list[Row] | None, is_last: bool = False) -> None:
        loaded, launches = self._loaded, None
        if rows and loaded:
            with self._work.tally.timed("decode"):
                batch = loaded.encoder.collate(rows)
            launches = self._stage.threads.device.submit(loaded.launch, self._work, rows, batch)
            del batch  # The queue below may be full for a long time.
            for row in rows:
                row.is_waiting = False
        complete: deque[StagedSample] = deque()
        while self._held and (is_last or _is_complete(self._held[0])):
            complete.append(sample := self._held.popleft())
            self._n_held_rows -= sample.n_own_rows
            self._earlier_result_bytes -= sample.item.nbytes
        self._stage.queued.put(Queued(self._work, loaded, launches, complete, is_last))

    def _holds_too_much(self) -> bool:
        """Whether the oldest sample must go on now, even in a batch that is not full.

        Samples leave in order, so a rare shape or a long video keeps the results of all later ones in memory.
        """
        nbytes, most_samples = self._earlier_result_bytes, _HELD_SAMPLES
        if self._loaded and self._gatherer and self._held:
            if self._gatherer.spare_bytes > self._most_waiting_bytes:
                return True
            if self._loaded.batch_size.is_exact:  # The user has asked for full batches, whatever they take.
                nbytes, most_samples = 0, most_samples + self._loaded.batch_size.full
            n_computed = self._n_held_rows - self._gatherer.n_waiting - self._held[0].n_own_rows
            nbytes += max(0, n_computed) * self._loaded.row_output_bytes
        return len(self._held) > most_samples or nbytes > self._most_held_bytes

    def _move_oldest_on(self) -> None:
        if not self._held[0].is_decoded:
            self._gather()
        elif _is_complete(self._held[0]):
            self._queue(None)
        elif self._gatherer:
            for rows in self._gatherer.take_oldest():
                self._queue(rows)


def _is_complete(sample: StagedSample) -> bool:
    return sample.is_decoded and not any(row.is_waiting for row in reversed(sample.rows))
