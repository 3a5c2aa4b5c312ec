"""Hand shards to workers as they become free, and replace those that die, hang or meet a device error.

A `Pool` starts the workers, locally or on Ray.
"""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from wdsproc.engine.messages import (
    DeviceFailed,
    Event,
    Failed,
    Fatal,
    Finished,
    Gone,
    Loading,
    Notice,
    Task,
    Tick,
    WantsTask,
)
from wdsproc.errors import WdsprocError

ATTEMPTS = 3
_TICK = 0.25
_SECONDS_TO_EXIT = 5.0
_SECONDS_OF_PATIENCE = 30.0


class Worker(Protocol):
    @property
    def is_ready(self) -> bool:
        """Whether it has started. On Ray, it may first have to wait for a node with room."""

    def send(self, task: Task | None) -> None:
        """None asks it to exit."""

    def receive(self) -> list[Event]:
        """What it has reported, without waiting. `Gone` comes last."""

    def end(self, patience: float = 0.0) -> object: ...


class Pool(Protocol):
    @property
    def labels(self) -> list[str]:
        """Each worker's device."""

    def start(self, position: int) -> Worker: ...

    def wait(self, workers: Sequence[Any], seconds: float) -> None:
        """Wait until one of them has something to report, or for so long at most."""


@dataclass
class _Busy:
    """A worker, and the shards that it has been given."""

    worker: Worker
    tasks: dict[int, Task] = field(default_factory=dict)
    wants_task: bool = False
    since: float | None = None  # When it began its oldest task, for the timeout. None while it loads a model.


class Launcher:
    def __init__(self, pool: Pool, shard_timeout: float | None = None) -> None:
        self._pool, self._timeout = pool, shard_timeout
        self._workers: dict[int, _Busy] = {}  # By position in the pool.
        self._queue: deque[Task] = deque()
        self._crashes, self._false_starts = Counter[int](), Counter[int]()  # By task, and by position.

    def run(self, tasks: Iterable[Task]) -> Iterator[Event]:
        """Events as they happen, until every task has finished or failed."""
        self._queue.extend(tasks)
        last_at_work = time.monotonic()
        while self._queue or self._is_at_work:
            self._hand_out()
            if self._is_at_work:
                last_at_work = time.monotonic()
            elif time.monotonic() - last_at_work > _SECONDS_OF_PATIENCE:
                last_at_work = float("inf")
                yield Notice("waiting for the cluster to have room for a worker. `ray status` shows what is in use")
            self._pool.wait([busy.worker for busy in self._workers.values()], _TICK)
            yield Tick()
            for position, busy in list(self._workers.items()):
                for event in busy.worker.receive():
                    if isinstance(event, Gone):
                        yield from self._retry(position, f"its worker {event.how}")
                        break
                    if isinstance(event, DeviceFailed):
                        yield from self._retry(position, event.message, event.task)
                        break
                    self._see(busy, event)
                    yield event
                if position in self._workers and self._is_overdue(busy):
                    yield from self._retry(position, f"it took longer than --shard-timeout ({self._timeout:g} s)")

    @property
    def _is_at_work(self) -> bool:
        return any(busy.tasks for busy in self._workers.values())

    def _hand_out(self) -> None:
        for position in range(len(self._pool.labels)):
            if not self._queue:
                return
            if position not in self._workers:
                self._workers[position] = _Busy(self._pool.start(position))
            busy = self._workers[position]
            # A worker holds several shards when it crashes. Each is retried alone, so only the guilty one fails.
            is_retry = any(self._crashes[number] for number in (self._queue[0].number, *busy.tasks))
            if busy.worker.is_ready and (not busy.tasks or (busy.wants_task and not is_retry)):
                if not busy.tasks:
                    busy.since = time.monotonic()
                task = self._queue.popleft()
                busy.tasks[task.number], busy.wants_task = task, False
                busy.worker.send(task)

    def _see(self, busy: _Busy, event: Event) -> None:
        if isinstance(event, Fatal):
            raise event.error
        if isinstance(event, WantsTask):
            busy.wants_task = True
        elif isinstance(event, Loading):
            busy.since = time.monotonic() if event.is_done else None
        elif isinstance(event, Finished | Failed):
            del busy.tasks[event.task]
            if busy.since is not None:
                busy.since = time.monotonic()

    def _is_overdue(self, busy: _Busy) -> bool:
        if self._timeout is None or busy.since is None or not busy.tasks:
            return False
        return time.monotonic() - busy.since > self._timeout

    def _retry(self, position: int, reason: str, culprit: int | None = None) -> Iterator[Event]:
        """End a failed worker, and queue its shards again. Messages name the `culprit`, or else its oldest shard."""
        busy = self._workers.pop(position)
        busy.worker.end()
        if not busy.worker.is_ready:
            self._false_starts[position] += 1
            if self._false_starts[position] == ATTEMPTS:
                raise WdsprocError(f"the work cannot start: {reason}")
        tasks = list(busy.tasks.values())
        first_line, newline, details = reason.partition("\n")
        self._crashes.update(task.number for task in tasks)
        if tasks and self._crashes[tasks[0].number] >= ATTEMPTS:
            yield Failed(tasks[0].number, f"{first_line}, on the last of {ATTEMPTS} attempts{newline}{details}")
        elif tasks:
            self._queue.extendleft(reversed(tasks))
            named = next((task for task in tasks if task.number == culprit), tasks[0])
            yield Notice(f"{named.location}: {first_line}. Trying again with a new worker")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        workers = [busy.worker for busy in self._workers.values()]
        try:
            if error_type is None and not self._is_at_work:
                for worker in workers:  # An orderly exit lets a user's step flush and clean up.
                    worker.send(None)
                for worker in workers:
                    worker.end(_SECONDS_TO_EXIT)
        finally:
            for worker in workers:
                worker.end()
