"""Workers on this machine.

Each is a fresh interpreter, not a `multiprocessing` child, so it can be given its own GPU and thread
counts before anything is imported, and never runs the user's main script again.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Pipe, wait
from pathlib import Path

from wdsproc.engine.launch.devices import Slot
from wdsproc.engine.launch.gpus import search_path
from wdsproc.engine.messages import Event, Gone, Task

_STDERR = 2


@dataclass(frozen=True)
class LocalPool:
    slots: Sequence[Slot]
    n_steps: int
    folder: Path

    @property
    def labels(self) -> list[str]:
        return [slot.label for slot in self.slots]

    def start(self, position: int) -> "WorkerProcess":
        return WorkerProcess(self.slots[position], self.n_steps, self.folder)

    def wait(self, workers: Sequence["WorkerProcess"], seconds: float) -> None:
        wait([worker.connection for worker in workers], seconds)


class WorkerProcess:
    is_ready = True

    def __init__(self, slot: Slot, n_steps: int, folder: Path) -> None:
        self.connection, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        arguments = map(str, (theirs.fileno(), lifeline, n_steps, slot.device, slot.threads))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "wdsproc.engine.worker", *arguments],
            cwd=folder,
            env=slot.environment() | {"PYTHONPATH": search_path()},
            pass_fds=(theirs.fileno(), lifeline),
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,  # What a step prints is no part of the run's result.
            process_group=0,  # Ctrl-C reaches only the launcher, which ends each worker with its children.
        )
        theirs.close()
        os.close(lifeline)

    def send(self, task: Task | None) -> None:
        """None asks the worker to exit. A worker that has died is noticed when it is next read from."""
        with suppress(OSError):
            self.connection.send(task)

    def receive(self) -> list[Event]:
        events: list[Event] = []
        is_gone = self._process.poll() is not None
        try:
            while self.connection.poll():
                events.append(self.connection.recv())
        except (EOFError, OSError):
            is_gone = True
        return [*events, Gone(self.end(patience=1.0))] if is_gone else events

    def end(self, patience: float = 0.0) -> str:
        """Give the worker this long to exit, kill what is left of it, and say how it ended."""
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
        finally:
            if not self.connection.closed:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self.connection.close()
                os.close(self._lifeline)
        status = self._process.wait()
        if status == -signal.SIGKILL:
            return "was killed (SIGKILL), as happens when the machine runs out of memory"
        return f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
