"""The local launcher: hands shards to worker processes, and replaces those that die or hang."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Self

from wdsproc.engine.devices import Slot
from wdsproc.engine.messages import Event, Failed, Fatal, Finished, Loading, Notice, Task, WantsTask
from wdsproc.engine.process import WorkerProcess

ATTEMPTS = 3
_TICK = 0.25
_SECONDS_TO_EXIT = 5.0


@dataclass
class _Worker:
    process: WorkerProcess
    tasks: dict[int, Task] = field(default_factory=dict)
    wants_task: bool = False
    busy_since: float | None = None  # On its oldest task. None while it loads a model.


class LocalLauncher:
    def __init__(self, slots: Sequence[Slot], n_steps: int, folder: Path, shard_timeout: float | None = None) -> None:
        self._slots, self._n_steps, self._folder, self._timeout = slots, n_steps, folder, shard_timeout
        self._workers: dict[int, _Worker] = {}  # By position in `slots`.
        self._queue: deque[Task] = deque()
        self._crashes = Counter[int]()

    def run(self, tasks: Iterable[Task]) -> Iterator[Event]:
        """Events as they happen, until every task has finished or failed."""
        self._queue.extend(tasks)
        while self._queue or any(worker.tasks for worker in self._workers.values()):
            self._hand_out()
            wait([worker.process.connection for worker in self._workers.values()], _TICK)
            for position, worker in list(self._workers.items()):
                is_gone = worker.process.has_exited
                try:
                    yield from self._receive(worker)
                except (EOFError, ConnectionError):
                    is_gone = True
                if is_gone:
                    yield from self._retry(position, f"its worker {worker.process.end(patience=1.0)}")
                elif self._is_overdue(worker):
                    worker.process.end()
                    yield from self._retry(position, f"it took longer than --shard-timeout ({self._timeout:g} s)")

    def _hand_out(self) -> None:
        for position, slot in enumerate(self._slots):
            if not self._queue:
                return
            if position not in self._workers:
                self._workers[position] = _Worker(WorkerProcess(slot, self._n_steps, self._folder))
            worker = self._workers[position]
            # A worker holds several shards when it crashes. Each is retried alone, so only the guilty one fails.
            is_retry = any(self._crashes[number] for number in (self._queue[0].number, *worker.tasks))
            if not worker.tasks or (worker.wants_task and not is_retry):
                if not worker.tasks:
                    worker.busy_since = time.monotonic()
                task = self._queue.popleft()
                worker.tasks[task.number], worker.wants_task = task, False
                worker.process.send(task)

    def _receive(self, worker: _Worker) -> Iterator[Event]:
        while worker.process.connection.poll():
            event: Event = worker.process.connection.recv()
            if isinstance(event, Fatal):
                raise event.error
            if isinstance(event, WantsTask):
                worker.wants_task = True
            elif isinstance(event, Loading):
                worker.busy_since = time.monotonic() if event.is_done else None
            elif isinstance(event, Finished | Failed):
                del worker.tasks[event.task]
                worker.busy_since = worker.busy_since and time.monotonic()
            yield event

    def _is_overdue(self, worker: _Worker) -> bool:
        if self._timeout is None or worker.busy_since is None or not worker.tasks:
            return False
        return time.monotonic() - worker.busy_since > self._timeout

    def _retry(self, position: int, reason: str) -> Iterator[Event]:
        tasks = list(self._workers.pop(position).tasks.values())
        self._crashes.update(task.number for task in tasks)
        if tasks and self._crashes[tasks[0].number] >= ATTEMPTS:
            yield Failed(tasks[0].number, f"{reason}, on the last of {ATTEMPTS} attempts")
        elif tasks:
            self._queue.extendleft(reversed(tasks))
            yield Notice(f"{tasks[0].location}: {reason}. Trying again with a new worker")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        processes = [worker.process for worker in self._workers.values()]
        try:
            if error_type is None and not any(worker.tasks for worker in self._workers.values()):
                for process in processes:  # An orderly exit lets a user's step flush and clean up.
                    process.send(None)
                for process in processes:
                    process.end(_SECONDS_TO_EXIT)
        finally:
            for process in processes:
                process.end()
