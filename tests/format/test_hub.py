"""`hf://`, with the Hub's real client and a mock of the Hub that counts its API calls."""

import hashlib
import json
import re
import subprocess
from functools import cache
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec.config
import pytest

from helpers import counting, numbered, write_numbered, write_tar
from loopback import QuietHandler, record_pauses, serving
from wdsproc import ShardDataset, ShardError, UsageError
from wdsproc.format.storage import limits, remote

REPO = "hf://datasets/me/data"
USED_UP = {"RateLimit": '"api";r=0;t=240', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}


@cache
def git_blob_id(data):
    return subprocess.check_output(["git", "hash-object", "--stdin"], input=data).decode().strip()


class Hub(QuietHandler):
    """One private dataset. Its tars are large files, for which Git holds a pointer and another server the bytes."""

    def do_GET(self):
        hub, url = self.server, unquote(urlsplit(self.path).path)
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
        hub.requests.append(url)
        fault = hub.faults.pop(0) if hub.faults else None
        if fault == "stall":
            return hub.is_closing.wait()
        if fault:
            return self.reply(429, headers=fault)
        if url.startswith("/cdn/"):
            return self.send_file(hub.root / url.removeprefix("/cdn/"))
        route = re.fullmatch(r"(?:/api)?/datasets/me/data(?:/(tree|paths-info|resolve|revision)/main/?(.*))?", url)
        if not route or self.headers["Authorization"] != "Bearer hf_mock":
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        path = hub.root / (form["paths"][0] if form else route[2] or "")
        if route[1] == "paths-info":
            return self.send_json([self.entry(path)] if path.exists() else [])
        if route[1] == "tree" and path.is_dir():
            inside = path.rglob("*") if "recursive=true" in self.path.lower() else path.iterdir()
            return self.send_json(list(map(self.entry, inside)))
        if route[1] == "resolve" and path.is_file():
            return self.resolve(path)
        if route[1] in ("tree", "resolve"):
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        return self.send_json({"id": "me/data"})

    do_HEAD = do_POST = do_GET

    def entry(self, path):
        entry = {"path": str(path.relative_to(self.server.root))}
        if path.is_dir():
            return entry | {"type": "directory", "oid": "0" * 40}
        in_git = data = path.read_bytes()
        if path.suffix == ".tar":
            sha256 = hashlib.sha256(data).hexdigest()
            in_git = f"version {self.server.lfs_version}\noid sha256:{sha256}\nsize {len(data)}\n".encode()
            entry["lfs"] = {"oid": sha256, "size": len(data), "pointerSize": len(in_git)}
        return entry | {"type": "file", "size": len(data), "oid": git_blob_id(in_git)}

    def resolve(self, path):
        entry = self.entry(path)
        if "lfs" not in entry:
            return self.send_file(path, {"ETag": f'"{entry["oid"]}"'})
        linked = {"X-Linked-Etag": f'"{entry["lfs"]["oid"]}"', "X-Linked-Size": entry["size"]}
        return self.reply(302, headers=linked | {"Location": f"{self.server.cdn_url}/cdn/{entry['path']}"})

    def send_file(self, path, headers=None):
        data, span = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        self.reply(206 if span else 200, data[int(span[1]) : int(span[2]) + 1] if span else data, headers)

    def send_json(self, value):
        self.reply(200, json.dumps(value).encode())


def api_calls(hub):
    return [url for url in hub.requests if url.startswith("/api/")]


@pytest.fixture
def hub(job, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    state = {"root": job.folder, "requests": [], "faults": [], "lfs_version": "https://git-lfs.github.com/spec/v1"}
    with serving(Hub, **state) as cdn, serving(Hub, cdn_url=cdn.url, **state) as server:
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": "hf_mock"})
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # Else it asks the Hub more.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        yield server


@pytest.mark.parametrize("folder", ["raw", "out"])
def test_a_batch_takes_no_api_call_and_a_change_is_noticed(job, hub, folder):
    write_numbered(job.raw, [3, 3])
    write_tar(job.raw / "s2.tgz", numbered([6]), "w:gz")  # A small file, which Git holds itself.
    if folder == "out":
        job.write({"a": counting("Scale", tag="a")}).run()
    dataset = ShardDataset(f"{REPO}/{folder}", ["txt"])
    assert len(dataset) == 7 and len(api_calls(hub)) <= 3
    hub.requests.clear()
    batch = dataset.read([(0, 2), (1, 0), (2, 0), (0, 0)])
    assert [sample["txt"] for sample in batch] == ["sample 2", "sample 3", "sample 6", "sample 0"]
    assert hub.requests and not api_calls(hub)

    changed = job.folder / folder / "s0.tar"
    changed.write_bytes(changed.read_bytes().replace(b"sample 1", b"sample 9"))
    with pytest.raises(ShardError, match=r"s0\.tar: the shard has changed"):
        dataset[1]
    (job.folder / folder / "s1.tar").unlink()
    with pytest.raises(ShardError, match=r"s1\.tar: the shard has changed"):
        dataset[3]


def test_an_unusual_lfs_pointer_does_not_pass_for_a_change(job, hub):
    write_numbered(job.raw, [3])
    hub.lfs_version = "https://hawser.github.com/spec/v1"
    assert ShardDataset(f"{REPO}/raw")[1]["txt"] == "sample 1"


@pytest.mark.parametrize("pattern", ["raw", "raw/s0.tar", "r*/*.tar"])
def test_a_429_on_any_request_is_waited_out_and_named(job, hub, monkeypatch, capsys, caplog, pattern):
    write_numbered(job.raw, [3])
    for _ in range(2):  # The first time also indexes the shard.
        hub.requests.clear()
        ShardDataset(f"{REPO}/{pattern}")[1]
    for answered in range(len(hub.requests)):
        pauses = record_pauses(monkeypatch)
        hub.faults[:] = [None] * answered + [USED_UP]
        assert ShardDataset(f"{REPO}/{pattern}")[1]["txt"] == "sample 1"
        assert len(pauses) == 1 and 240 < pauses[0] <= 241
        is_named_by_us = "rate limit is reached for the next 240.0 s (429 Too Many Requests)" in capsys.readouterr().err
        assert is_named_by_us or "Rate limited. Waiting 241.0s" in caplog.text
        caplog.clear()


def test_a_lasting_429_is_not_taken_for_a_wrong_name(job, hub, monkeypatch):
    write_numbered(job.raw, [3])
    dataset, pauses = ShardDataset(f"{REPO}/raw"), record_pauses(monkeypatch)
    dataset[0]
    with pytest.raises(UsageError, match="no shard matches"):
        ShardDataset("hf://datasets/me/other/raw")
    assert not pauses
    hub.faults += [USED_UP] * 99
    for read in (lambda: dataset[0], lambda: ShardDataset(f"{REPO}/raw")):
        with pytest.raises(OSError, match=r"rate limit.*429 Too Many Requests\), after 7 attempts"):
            read()


def test_a_stalled_download_is_retried(job, hub, monkeypatch, capsys):
    write_numbered(job.raw, [1])
    monkeypatch.setattr(limits.READ_TIMEOUT, "value", 1)
    record_pauses(monkeypatch)
    hub.faults += [None, "stall"]
    assert remote.read(f"{REPO}/raw/s0.tar") == (job.raw / "s0.tar").read_bytes()
    assert "the server sent nothing for 1 s" in capsys.readouterr().err
