"""Web servers for tests, on loopback."""

import os
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from wdsproc.format.storage import retries


class QuietHandler(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class FileHandler(QuietHandler):
    """It keeps connections open, as real servers do, and counts the bytes that it sends of each file."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        site, name = self.server, self.path[1:]
        if not (path := site.root / name).is_file():
            return self.reply(404)
        data, headers = path.read_bytes(), {"ETag": f'"{path.stat().st_mtime_ns}"'}
        span = site.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        body = data[int(span[1]) : int(span[2]) + 1] if span else data
        site.requests.append((self.command, name, len(body)))
        if self.command == "GET" and len(body) == len(data):
            site.downloads[name] += 1
            site.on_download(name)
        with suppress(ConnectionError):  # The client was killed.
            self.reply(206 if span else 200, body, headers)
        return None

    do_HEAD = do_GET


@contextmanager
def serving_files(root, monkeypatch):
    """`downloads` counts the requests for a whole file, and each of them first calls `on_download`."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    state = {"requests": [], "downloads": Counter(), "on_download": lambda name: None}
    with serving(FileHandler, root=root, has_ranges=True, **state) as site:
        yield site


@contextmanager
def serving(handler, **state):
    """The handler finds `state` as attributes of its server, and can stall by waiting for `is_closing`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.socket.listen(256)
    vars(server).update(state, url=f"http://127.0.0.1:{server.server_port}", is_closing=threading.Event())
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.is_closing.set()
        server.shutdown()
        server.server_close()


def record_pauses(monkeypatch):
    """A list of the pauses before this process's retries, which then take no time."""
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, time=time.time, monotonic=time.monotonic)
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)  # The Hub's client retries a listing itself.
    monkeypatch.setattr(retries, "_last_notices", {})
    return pauses
