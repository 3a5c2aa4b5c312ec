"""The one routine that processes shards. Every launcher calls it. This file only connects its threads:

    open and scan -> a stage for each step -> write -> publish

A stage first looks for each sample's result in what earlier runs have stored (lookup.py). For the other samples,
a batch passes through four files:

    decoding.py    the decoding threads turn samples into rows
    stage.py       the stage's feeding thread gathers rows into a batch, and queues it
    encoding.py    the device's thread, which all stages share, launches it
    finishing.py   the stage's finishing thread waits for it, and serialises the results
"""

import gc
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import Queue

from wdsproc.engine.messages import Advanced, DeviceFailed, Failed, Fatal, Finished, Report, Task, WantsTask
from wdsproc.engine.worker.encoding import DeviceThread
from wdsproc.engine.worker.faults import DeviceError, describe_failure
from wdsproc.engine.worker.finishing import Finisher
from wdsproc.engine.worker.lookup import SharedIndex
from wdsproc.engine.worker.output import ShardOutput
from wdsproc.engine.worker.shard_work import Chunk, ShardWork
from wdsproc.engine.worker.stage import Stage, Threads
from wdsproc.errors import WdsprocError
from wdsproc.models.transfer import Device

_GPU_SWITCH_SECONDS = 0.0005  # By default, the thread that launches kernels would wait 5 ms for the GIL.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000  # At Python's default, garbage collection takes a tenth of a light job.
_SECONDS_BETWEEN_REPORTS = 0.2


def process_shards(tasks: Iterable[Task], n_steps: int, device: Device, n_threads: int, report: Report) -> None:
    """Each task ends in a `Finished` or a `Failed`. After a `Fatal` or a `DeviceFailed`, the process must end."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    if device.is_gpu:
        sys.setswitchinterval(_GPU_SWITCH_SECONDS)
    with ThreadPoolExecutor(n_threads) as decoding, ThreadPoolExecutor(n_threads) as serialising:
        threads = Threads(DeviceThread(device), decoding, serialising, n_threads)
        _Pipeline(threads, report).start(tasks, n_steps)
        threads.device.serve()


class _Pipeline:
    """The threads, and the queues between them. None in a queue means that no more will come."""

    def __init__(self, threads: Threads, report: Report) -> None:
        self._threads, self._report = threads, report
        self._opened: Queue[ShardWork | None] = Queue(1)
        self._written: Queue[ShardOutput | None] = Queue(1)

    def start(self, tasks: Iterable[Task], n_steps: int) -> None:
        self._start_thread(partial(self._open, tasks))
        chunks = self._read()
        for position in range(n_steps):
            stage = Stage(position, self._threads, self._report)
            finished: Queue[Chunk | None] = Queue(self._threads.queue_length)
            pass_on = partial(_pass_to_writer, finished) if position == n_steps - 1 else finished.put
            self._start_thread(partial(stage.feed, chunks))
            self._start_thread(Finisher(stage, pass_on).run)
            chunks = iter(finished.get, None)
        self._start_thread(partial(self._write, chunks))
        self._start_thread(self._publish)

    def _start_thread(self, function: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                function()
            except DeviceError as error:
                self._report(DeviceFailed(error.task, error.message))
            except Exception as error:
                self._report(Fatal(error if isinstance(error, WdsprocError) else WdsprocError(describe_failure(error))))
            else:
                return
            self._threads.device.stop()

        threading.Thread(target=guarded, daemon=True).start()

    def _open(self, tasks: Iterable[Task]) -> None:
        shared = SharedIndex()
        for task in tasks:
            self._opened.put(ShardWork.open(task, shared))
        self._opened.put(None)

    def _read(self) -> Iterator[Chunk]:
        while work := self._opened.get():
            self._report(WantsTask())
            yield from work.chunks()

    def _write(self, chunks: Iterator[Chunk]) -> None:
        output, reported = None, 0.0
        for chunk in chunks:
            work = chunk.work
            output = output or ShardOutput(work)
            if not work.tally.error:
                with work.tally.working("write"):
                    for item in chunk.items:
                        output.add(item)
                        item.results.clear()  # The first stage may still hold the chunk that it came in.
                if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                    self._report(Advanced(work.task.number, output.n_done, work.n_samples))
                    reported = time.monotonic()
            if chunk.is_last:
                self._written.put(output)
                output = None
        self._written.put(None)

    def _publish(self) -> None:
        while output := self._written.get():
            self._report(_published(output, self._threads.count))
            del output  # It holds the shard's indexes, and the next one may be long in coming.
        self._threads.device.stop()


def _pass_to_writer(finished: Queue[Chunk | None], chunk: Chunk | None) -> None:
    if chunk is None:
        finished.put(None)
        return
    with chunk.work.tally.timed("wait for output"):
        finished.put(chunk)


def _published(output: ShardOutput, n_threads: int) -> Finished | Failed:
    work, tally = output.work, output.work.tally
    if not tally.error:
        with tally.working("publish"):
            record, stamp = output.publish()
    output.close()
    if work.opened:
        work.opened.close()
    if tally.error:
        return Failed(work.task.number, tally.error)
    return Finished(
        task=work.task.number,
        record=record,
        record_stamp=stamp,
        n_in_shard=len(work.input.index),
        encoded=dict(tally.computed - tally.unusable),
        computed=dict(tally.computed),
        reused={step: count for step, count in tally.reused.items() if count},
        seconds=dict(tally.seconds),
        began_at=tally.began_at,
        n_threads=n_threads,
    )
