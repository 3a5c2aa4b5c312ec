"""Web servers for tests, on loopback."""

import threading
import time
from contextlib import contextmanager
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


@contextmanager
def serving(handler, **state):
    """The handler finds `state` as attributes of its server, and can stall by waiting for `is_closing`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.socket.listen(64)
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
