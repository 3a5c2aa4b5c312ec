"""A local worker process: `python -m wdsproc.engine.worker CONNECTION LIFELINE N_STEPS DEVICE THREADS`."""

import fcntl
import os
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import NoReturn

from wdsproc.engine.messages import Event, Task
from wdsproc.engine.worker.pipeline import process_shards
from wdsproc.models.transfer import Device


def main(connection_descriptor: str, lifeline: str, n_steps: str, device: str, threads: str) -> None:
    _die_with_launcher(int(lifeline))
    for stop in (signal.SIGTTIN, signal.SIGTTOU):  # A pipe that asks the terminal for a password must fail, not wait.
        signal.signal(stop, signal.SIG_IGN)
    connection = Connection(int(connection_descriptor))
    os.set_inheritable(connection.fileno(), False)
    sending = threading.Lock()

    def tasks() -> Iterator[Task]:
        try:
            while task := connection.recv():
                yield task
        except (EOFError, ConnectionError):
            _end_process_group()

    def report(event: Event) -> None:
        try:
            with sending:
                connection.send(event)
        except ConnectionError:
            _end_process_group()

    process_shards(tasks(), int(n_steps), Device.named(device), int(threads), report)


def _die_with_launcher(lifeline: int) -> None:
    """When the pipe's other end closes, Linux ends our process group with SIGIO, even in the middle of C code."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _end_process_group() -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
