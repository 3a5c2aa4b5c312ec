"""A stand-in for a GPU, for the benchmarks and the tests. It computes nothing, and notes all that reaches it.

Models are loaded on torch's meta device, where tensors have shapes and no values. So the code that launches a batch
runs as it would on a GPU, and anything in it that would wait for a value raises.
"""

import gc
import math
import pickle
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from unittest.mock import patch

import numpy as np
import torch

from wdsproc.engine.worker.pipeline import process_shards
from wdsproc.models.transfer import Device, Download


@dataclass
class Batch:
    """One result, from when the device begins on it to when it arrives on the host."""

    n_rows: int
    start: float
    end: float
    launched_by: threading.Thread
    awaited_by: threading.Thread | None = None

    def synchronize(self) -> None:
        self.awaited_by = threading.current_thread()
        time.sleep(max(0, self.end - time.perf_counter()))


class StandInDevice(Device):
    """It works through its batches in order, and takes a set time for each row, without using the CPU."""

    def __init__(self, seconds_per_row: float = 0.0) -> None:
        super().__init__("meta")
        self.seconds_per_row = seconds_per_row
        self.uploads: list[tuple[int, ...]] = []  # The shape of each copy to the device.
        self.batches: list[Batch] = []
        self._host_memory = torch.empty(0, dtype=torch.uint8)

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """torch reuses pinned memory, so no batch pays for fresh pages. Nothing reads this, so one buffer will do."""
        n_bytes = math.prod(shape) * dtype.itemsize
        if n_bytes > len(memory := self._host_memory):
            memory = self._host_memory = torch.empty(n_bytes, dtype=torch.uint8)
        return memory[:n_bytes].view(dtype).view(shape)

    def upload(self, buffer: torch.Tensor) -> torch.Tensor:
        self.uploads.append(tuple(buffer.shape))
        return super().upload(buffer)

    def download(self, tensor: torch.Tensor) -> Download:
        start = max(time.perf_counter(), self.batches[-1].end if self.batches else 0)
        batch = Batch(len(tensor), start, start + len(tensor) * self.seconds_per_row, threading.current_thread())
        self.batches.append(batch)
        return Download(self._values_like(tensor), batch)

    def _values_like(self, tensor: torch.Tensor) -> np.ndarray:
        """Every row is the same memory, because a real device fills the host's buffer without the CPU."""
        row = torch.ones(tensor.shape[1:], dtype=tensor.dtype).numpy()
        return np.broadcast_to(row, tensor.shape)


def busy_share(batches: list[Batch]) -> float:
    """Of the time from the start of the first batch to the end of the last."""
    return sum(batch.end - batch.start for batch in batches) / (batches[-1].end - batches[0].start)


@contextmanager
def running_on(device: Device):
    """Within this, `wdsproc.run` has one worker, which is a thread of this process and has this device."""
    switch_interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    try:
        with patch("wdsproc.engine.run.LocalPool", lambda slots, n_steps, _: _ThreadPool(device, slots[0], n_steps)):
            yield device
    finally:
        sys.setswitchinterval(switch_interval)
        gc.set_threshold(*thresholds)


class _ThreadPool:
    """A launcher's `Pool`, and also its only `Worker`."""

    is_ready = True

    def __init__(self, device: Device, slot, n_steps: int) -> None:
        self.labels, self._tasks, self._events = [device.name], SimpleQueue(), SimpleQueue()
        self._received = []
        arguments = iter(self._tasks.get, None), n_steps, device, slot.threads, self._events.put
        self._thread = threading.Thread(target=process_shards, args=arguments, name="device", daemon=True)

    def start(self, position: int) -> "_ThreadPool":
        self._thread.start()
        return self

    def send(self, task) -> None:
        self._tasks.put(pickle.loads(pickle.dumps(task)))

    def wait(self, workers, seconds: float) -> None:
        self._received.append(self._events.get())

    def receive(self) -> list:
        events, self._received = self._received, []
        return events

    def end(self, patience: float = 0.0) -> None:
        self._thread.join(patience)
