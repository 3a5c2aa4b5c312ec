"""The one routine that processes shards. Every launcher calls it.

    open and scan -> decode -> encode -> write -> publish

Encoders run on the calling thread. The other stages run beside it, over bounded queues.
"""

import gc
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, Queue

from wdsproc.engine.messages import Advanced, Failed, Fatal, Finished, Report, Task, WantsTask
from wdsproc.engine.worker.encoding import Encoders
from wdsproc.engine.worker.faults import describe_failure
from wdsproc.engine.worker.output import ShardOutput
from wdsproc.engine.worker.shard_work import Chunk, ShardWork
from wdsproc.engine.worker.stage import Chunks, Stage
from wdsproc.errors import WdsprocError

_CHUNK_SAMPLES = 32
_GPU_SWITCH_SECONDS = 0.0005  # The thread that launches kernels must not wait 5 ms for its turn at each one.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000  # At Python's default, a tenth of a light work goes on looking for cycles.
_SECONDS_BETWEEN_REPORTS = 0.2


def process_shards(tasks: Iterable[Task], n_steps: int, device: str, threads: int, report: Report) -> None:
    """Each task ends in a `Finished` or a `Failed`. After a `Fatal`, the launcher must end the process."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    if device != "cpu":
        sys.setswitchinterval(_GPU_SWITCH_SECONDS)
    pipeline = _Pipeline(report)
    helpers = [
        threading.Thread(target=pipeline.guard, args=(work,), daemon=True)
        for work in (lambda: pipeline.open(tasks), pipeline.write, pipeline.publish)
    ]
    for helper in helpers:
        helper.start()
    pipeline.guard(lambda: pipeline.encode(n_steps, device, threads))
    for helper in helpers:
        helper.join()


class _Pipeline:
    """None in a queue means that no more will come."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._opened: Queue[ShardWork | None] = Queue(1)
        self._encoded: Queue[Chunk | None] = Queue(2)
        self._written: Queue[ShardOutput | None] = Queue(1)

    def guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._report(Fatal(error if isinstance(error, WdsprocError) else WdsprocError(describe_failure(error))))

    def open(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            work = ShardWork(task)
            work.open()
            self._opened.put(work)
        self._opened.put(None)

    def encode(self, n_steps: int, device: str, n_decoders: int) -> None:
        encoders = Encoders(device, self._report)
        with ThreadPoolExecutor(min(n_decoders, 2)) as reader, ThreadPoolExecutor(n_decoders) as decoders:
            chunks = self._samples()
            for position in range(n_steps):
                chunks = Stage(position, encoders, reader, decoders if n_decoders > 1 else None).run(chunks)
            for chunk in filter(None, chunks):
                with chunk.work.timed("wait for output"):
                    self._encoded.put(chunk)
        self._encoded.put(None)

    def _samples(self) -> Chunks:
        while True:
            waited = 0.0
            try:
                work = self._opened.get_nowait()
            except Empty:
                yield None
                started = time.perf_counter()
                work = self._opened.get()
                waited = time.perf_counter() - started
            if work is None:
                return
            work.seconds["wait for input"] += waited
            self._report(WantsTask())
            start = 0
            while not work.error and start + _CHUNK_SAMPLES < work.n_samples:
                yield Chunk(work, [work.item(position) for position in range(start, start + _CHUNK_SAMPLES)], False)
                start += _CHUNK_SAMPLES
            yield Chunk(work, [] if work.error else [work.item(at) for at in range(start, work.n_samples)], True)

    def write(self) -> None:
        output, reported = None, 0.0
        while chunk := self._encoded.get():
            work = chunk.work
            output = output or ShardOutput(work)
            if not work.error:
                with work.working("write"):
                    for item in chunk.items:
                        output.add(item)
                if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                    self._report(Advanced(work.task.number, output.n_done, work.n_samples))
                    reported = time.monotonic()
            if chunk.is_last:
                self._written.put(output)
                output = None
        self._written.put(None)

    def publish(self) -> None:
        while output := self._written.get():
            self._report(_publish(output))
            del output  # It holds the shard's indexes, and the next one may be long in coming.


def _publish(output: ShardOutput) -> Finished | Failed:
    work = output.work
    if not work.error:
        with work.working("publish"):
            record, stamp = output.publish()
    output.close()
    work.close()
    if work.error:
        return Failed(work.task.number, work.error)
    return Finished(
        work.task.number, record, stamp, len(work.index), dict(work.encoded), dict(work.seconds), work.began_at
    )
