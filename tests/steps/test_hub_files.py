"""Whether a hub model has a file, asked of a mirror that answers with nothing but a status."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub.constants
import pytest

from wdsproc import UsageError
from wdsproc.steps.files import file_in


class _Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(404 if self.path.endswith("missing.json") else 403)

    def log_message(self, *_):
        pass


def test_only_a_404_means_that_there_is_no_such_file(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), _Mirror) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        try:
            assert file_in("owner/name", "a" * 40, "missing.json") is None
            with pytest.raises(UsageError, match="cannot get hf://owner/name"):
                file_in("owner/name", "a" * 40, "forbidden.json")
        finally:
            server.shutdown()
