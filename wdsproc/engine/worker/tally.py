"""What a worker's threads note about one shard. It is all that they share, besides their queues."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from wdsproc.engine.recipe.recipe import MaxRejects
from wdsproc.engine.worker.faults import describe_failure
from wdsproc.errors import ShardError, is_disk_full
from wdsproc.format.dataset.records import Note


class Tally:
    """Counts, times and the first error. Once `error` is set, no more of the shard's samples are read or written."""

    def __init__(self) -> None:
        self.began_at = time.time()
        self.error: str | None = None
        # These three count samples, by step name.
        self.reused, self.computed = Counter[str](), Counter[str]()
        self.unusable = Counter[str]()  # Those of `computed` that could not be decoded, or made the step raise.
        self.constants: dict[str, dict[str, Any]] = {}  # By fingerprint.
        self.seconds = defaultdict[str, float](float)
        self._rejected: list[Note] = []
        self._lock = threading.RLock()

    def fail(self, message: str) -> None:
        with self._lock:
            self.error = self.error or message

    def count_computed(self, step: str, count: int) -> None:
        with self._lock:
            self.computed[step] += count

    def count_unusable(self, step: str) -> None:
        with self._lock:
            self.unusable[step] += 1

    def count_reused(self, step: str, count: int = 1) -> None:
        with self._lock:
            self.reused[step] += count

    def count_rejection(self, note: Note, max_rejects: MaxRejects, n_samples: int) -> None:
        with self._lock:
            self._rejected.append(note)
            if len(self._rejected) > max_rejects.allowed(n_samples):
                self.fail(max_rejects.complaint(n_samples, "samples", self._rejected[0]))

    def add_time(self, activity: str, seconds: float) -> None:
        with self._lock:
            self.seconds[activity] += seconds

    @contextmanager
    def timed(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add_time(activity, time.perf_counter() - started)

    @contextmanager
    def working(self, activity: str) -> Iterator[None]:
        """Time a piece of work. An error in this shard's files is noted and not raised, so it fails no other shard."""
        try:
            with self.timed(activity):
                yield
        except (ShardError, OSError, MemoryError) as error:
            if is_disk_full(error):
                raise
            self.fail(describe_failure(error))
