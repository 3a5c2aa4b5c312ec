"""Turn the workers' events into a run's progress."""

import time
from collections.abc import Sequence

from wdsproc.engine.messages import Advanced, Event, Failed, Finished, Loading, Notice, Task, Tick
from wdsproc.steps.pretrained import PretrainedStep
from wdsproc.terminal import Progress, warn


class Tracker:
    """Sample counts are unknown until a shard is open, so each shard weighs as much as its file."""

    def __init__(self, tasks: Sequence[Task], progress: Progress) -> None:
        self._tasks, self._progress = tasks, progress
        sizes = [task.location.size for task in tasks]
        total = sum(sizes)
        self._weights = [size / total for size in sizes] if all(sizes) else [1 / len(tasks)] * len(tasks)
        self._under_way: dict[int, Advanced] = {}
        self._loading_since: dict[str, float] = {}  # By step, while its model loads.
        self._loaded: set[str] = set()
        self._shards, self._samples, self._fraction = 0, 0, 0.0

    def see(self, event: Event) -> None:
        if isinstance(event, Notice):
            warn(event.text)
        elif isinstance(event, Loading):
            self._see_loading(event)
        elif isinstance(event, Tick) and self._loading_since:
            self._show_loading()
        elif isinstance(event, Advanced):
            self._under_way[event.task] = event
            self._show()
        elif isinstance(event, Finished | Failed):
            self._under_way.pop(event.task, None)
            if self._shards + 1 == len(self._tasks):
                self._loading_since.clear()  # A worker may have died while it was loading.
            self._shards += 1
            self._fraction += self._weights[event.task]
            if isinstance(event, Finished):
                self._samples += event.record.n_in
            else:
                warn(f"failed: {self._tasks[event.task].location}: {event.message}")
            self._show()

    def _see_loading(self, event: Loading) -> None:
        """Workers load side by side, so only the first to start and the first to finish count."""
        if event.step in self._loaded:
            return
        if not event.is_done:
            self._loading_since.setdefault(event.step, time.monotonic())
        elif event.step in self._loading_since:
            self._loaded.add(event.step)
            self._progress.leave_out(time.monotonic() - self._loading_since.pop(event.step))
            self._show()

    def _show_loading(self) -> None:
        name, since = next(iter(self._loading_since.items()))
        step = next(it.step for it in self._tasks[0].steps if it.name == name)
        is_from_hub = isinstance(step, PretrainedStep) and not step.is_folder
        action = "downloading or loading" if is_from_hub else "loading"
        self._progress.waiting(f"{action} {step.title} for the step {name}", time.monotonic() - since)

    def _show(self) -> None:
        if self._loading_since:
            return
        under_way = self._under_way.values()
        fraction = self._fraction + sum(self._weights[at.task] * at.done / max(at.total, 1) for at in under_way)
        samples = self._samples + sum(at.done for at in under_way)
        shards = f"{self._shards:,} of {len(self._tasks):,} shards"
        self._progress.update(1.0 if self._shards == len(self._tasks) else fraction, samples, shards)
