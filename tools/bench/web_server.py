"""A web server on loopback that answers each request late, as object storage does, and notes what it sends."""

import json
import multiprocessing
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LATENCY = 0.05


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if self.path == "/sent":
            return self._report()
        time.sleep(LATENCY)
        if not (path := self.server.root / self.path[1:]).is_file():
            return self._begin(404, 0)
        status = path.stat()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        start, stop = (int(span[1]), min(int(span[2]) + 1, status.st_size)) if span else (0, status.st_size)
        self._begin(206 if span else 200, stop - start, ETag=f'"{status.st_mtime_ns}"')
        if self.command == "GET":
            with self.server.lock:
                self.server.sent[self.path[1:]].append([start, stop])
            with path.open("rb") as file, suppress(ConnectionError):
                self.connection.sendfile(file, start, stop - start)
        return None

    do_HEAD = do_GET

    def _report(self) -> None:
        """The ranges sent of each file since the last report."""
        with self.server.lock:
            body, self.server.sent = json.dumps(self.server.sent).encode(), defaultdict(list)
        self._begin(200, len(body))
        self.wfile.write(body)

    def _begin(self, status: int, size: int, **headers: str) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(size), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *_: object) -> None:
        """Workers end with their connections open."""


@contextmanager
def serving(root: Path) -> Iterator[str]:
    """The server's URL. It runs in a process of its own."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        vars(server).update(root=root, sent=defaultdict(list), lock=threading.Lock())
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            process.kill()
            process.join()
