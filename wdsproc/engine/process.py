"""Start and stop one local worker.

It is a fresh interpreter, not a `multiprocessing` child, so it can be given its own GPU and thread
counts before anything is imported, and never runs the user's main script again.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path

from wdsproc.engine.devices import Slot
from wdsproc.engine.messages import Task

_STDERR = 2


class WorkerProcess:
    def __init__(self, slot: Slot, n_steps: int, folder: Path) -> None:
        self.connection, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        arguments = map(str, (theirs.fileno(), lifeline, n_steps, slot.device, slot.threads))
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "wdsproc.engine.worker", *arguments],
            cwd=folder,
            env=os.environ | slot.environment() | {"PYTHONPATH": search_path},
            pass_fds=(theirs.fileno(), lifeline),
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,  # What a step prints is no part of the run's result.
            start_new_session=True,  # Ctrl-C reaches only the launcher, which ends each worker with its children.
        )
        theirs.close()
        os.close(lifeline)

    def send(self, task: Task | None) -> None:
        """None asks the worker to exit. A worker that has died is noticed when it is next read from."""
        with suppress(ConnectionError):
            self.connection.send(task)

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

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
