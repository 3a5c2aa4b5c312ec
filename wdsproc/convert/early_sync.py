"""Put a file on disk while it is still being written, so that its last fsync has little to wait for."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

_BYTES_BETWEEN_SYNCS = 16 << 20


class EarlySync:
    """Calls fsync on a growing file from a background thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1)
        self._latest: Future[None] | None = None
        self._next_size = _BYTES_BETWEEN_SYNCS

    def note_size(self, size: int) -> None:
        """Start another sync if the file has grown enough since the last. This never waits for the disk."""
        if size >= self._next_size and (self._latest is None or self._latest.done()):
            self.wait()
            self._latest = self._thread.submit(self._sync)
            self._next_size = size + _BYTES_BETWEEN_SYNCS

    def wait(self) -> None:
        """Wait for the latest sync and raise its error, because the system may report a write error only once."""
        if self._latest:
            self._latest.result()

    def _sync(self) -> None:
        with self._path.open("ab") as file:
            os.fsync(file.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
