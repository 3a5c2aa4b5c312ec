"""Models on the hub, through a mirror on this machine that answers errors with nothing but a status."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import numpy as np
import pytest

from helpers import cli, encoded, picture, write_tar
from small_diffusion import saved_vae, small_pipeline
from wdsproc import UsageError
from wdsproc.steps.files import file_in

COMMIT = "a" * 40


class _Mirror(BaseHTTPRequestHandler):
    """Serves the server's `folder` as every model, and notes which files were fetched."""

    def do_GET(self):
        name = self.path.partition(f"/resolve/{COMMIT}/")[2]
        if self.path.startswith("/api/models/") and "/tree/" not in self.path:
            self._send(json.dumps({"id": "owner/name", "sha": COMMIT, "siblings": []}).encode())
        elif (self.server.folder / name).is_file():
            self.server.fetched.add(name)
            self._send((self.server.folder / name).read_bytes())
        else:
            self.send_error(403 if name == "forbidden.json" else 404)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _send(self, data):
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", hashlib.sha1(data).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)


@pytest.fixture
def mirror(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Mirror) as server:
        server.folder, server.fetched = tmp_path / "published", set()
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_a_404_means_that_there_is_no_such_file(mirror, tmp_path, monkeypatch):
    template = mirror.address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    assert file_in("owner/name", COMMIT, "missing.json") is None
    with pytest.raises(UsageError, match="cannot get hf://owner/name"):
        file_in("owner/name", COMMIT, "forbidden.json")


@pytest.mark.slow
def test_of_a_pipeline_only_the_vae_and_the_text_encoders_are_downloaded(job, mirror):
    small_pipeline("sdxl", saved_vae("sdxl", mirror.folder / "vae")).save_pretrained(mirror.folder)
    write_tar(job.raw / "s.tar", {"0.png": encoded(picture(0, 32, 32), "PNG"), "0.txt": b"a fox"})
    steps = {}
    for place, model in (("hub", "owner/name"), ("folder", str(mirror.folder))):
        steps[f"{place}-vae"] = {"use": "vae", "from": "png", "model": model, "size": 32}
        steps[f"{place}-prompt"] = {"use": "prompt", "from": "txt", "model": model}
    hub = {"HF_ENDPOINT": mirror.address, "HF_HOME": str(job.folder / "home"), "HF_HUB_OFFLINE": "0"}
    hub["HF_HUB_CACHE"] = str(job.folder / "cache")
    printed = cli("run", job.write(steps).recipe, "--device", "cpu", env=os.environ | hub).stderr

    folders = {name.partition("/")[0] for name in mirror.fetched} - {"model_index.json"}
    assert folders == {"vae", "tokenizer", "tokenizer_2", "text_encoder", "text_encoder_2"}
    for field in ("vae.npy", "prompt.npy", "prompt_pooled.npy"):
        np.testing.assert_array_equal(job.arrays(f"hub-{field}")["0"], job.arrays(f"folder-{field}")["0"])
    assert job.info()["steps"]["hub-vae"]["revision"] == COMMIT and "Warning" not in printed
