"""Remote shards, on a web server of our own that misbehaves on demand. `local://` stands for a writable store."""

import base64
import json
import os
import re
import time
from collections import Counter
from email.utils import formatdate
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest

from helpers import Job, cli, counting, npy, numbered, write_numbered, write_tar
from loopback import QuietHandler, record_pauses, serving
from wdsproc import RunFailed, ShardDataset, ShardError, UsageError, make_loader
from wdsproc.errors import redact
from wdsproc.format.storage import limits, remote

DOUBLE = {"a": counting("Scale", tag="a")}
SECRET = "Signature=s3cr%2Ft"


class Handler(QuietHandler):
    def do_GET(self):
        site, (name, _, query) = self.server, self.path.partition("?")
        path, is_get = site.root / unquote(name[1:]), self.command == "GET"
        site.requests.append((self.command, name, self.headers["Range"]))
        fault = site.faults.pop(0) if site.faults and is_get and name.endswith(".tar") else None
        if isinstance(fault, dict):
            return self.reply(429, headers=fault)
        if query != site.query or not path.is_file() or isinstance(fault, int):
            return self.send_error(fault or (403 if query != site.query else 404))
        data, span = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        self.send_response(206 if span and site.has_ranges else 200)
        data = data[int(span[1]) : int(span[2]) + 1] if span and site.has_ranges else data
        self.send_header("Content-Length", str(len(data) // 2 if fault == "short" else len(data)))
        self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()
        if fault == "slow":
            for piece in np.array_split(np.frombuffer(data, np.uint8), 30):
                self.wfile.write(piece.tobytes())
                time.sleep(0.05)
            return None
        self.wfile.write(data[: len(data) // 2] if fault else data * is_get)
        return site.is_closing.wait() if fault == "stall" else None

    do_HEAD = do_GET


class Proxy(Handler):
    """It answers with the site's files itself, and notes what it was asked for."""

    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Proxy-Authorization"]))
        self.path = urlsplit(self.path).path
        super().do_GET()

    do_HEAD = do_GET

    def do_CONNECT(self):
        self.server.asked.append((self.path, self.headers["Proxy-Authorization"]))
        self.reply(407)


@pytest.fixture
def site(job, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with serving(Handler, root=job.folder, requests=[], faults=[], query="", has_ranges=True) as server:
        yield server


def test_a_signed_input_with_passing_faults(job, site, tmp_path_factory):
    write_numbered(job.raw, [3, 4])
    write_tar(job.raw / "s2.tar", numbered([7]) | {"0007.bin": bytes(5 << 20)})
    (job.raw / "dataset_info.json").write_text('{"name": "theirs"}')
    local = Job(tmp_path_factory.mktemp("local")).write(DOUBLE, input=str(job.raw))
    local.run()
    site.query, site.faults = SECRET, [None, 503, None, "cut", None, "short"]
    printed = job.write(DOUBLE, input=f"{site.url}/raw/s{{0..2}}.tar?{SECRET}").cli()
    assert not site.faults and job.shard_bytes() == local.shard_bytes() and job.info() == local.info()
    assert not any(b"s3cr" in path.read_bytes() for path in job.out.rglob("*") if path.is_file())

    site.query, site.requests[:] = "Signature=renewed", []
    assert not job.write(DOUBLE, input=f"{site.url}/raw/s{{0..2}}.tar?{site.query}").run().workers
    assert {method for method, name, _ in site.requests if name.endswith(".tar")} == {"HEAD"}
    write_tar(job.raw / "s1.tar", numbered([9, 10, 11, 12]))
    assert job.run().encoded == {"a": 4}
    refused = cli("inspect", f"{site.url}/raw/s0.tar?{SECRET}", status=1)
    assert "403" in refused.stderr and "s3cr" not in printed.stdout + printed.stderr + refused.stderr


def test_a_download_that_stays_short_fails_its_shard(job, site, monkeypatch):
    write_numbered(job.raw, [3])
    monkeypatch.setattr(limits.RETRIES, "value", 1)  # This process would keep the variable's value for later tests.
    monkeypatch.setenv("WDSPROC_RETRIES", "1")
    site.query, site.faults = SECRET, [None] + ["short"] * 9
    with pytest.raises(RunFailed, match=r"got [\d,]+ of [\d,]+ bytes.*after 2 attempts") as failure:
        job.write(DOUBLE, input=f"{site.url}/raw/s0.tar?{SECRET}").run()
    shown = cli("inspect", job.out).stdout
    assert not job.shard_bytes() and "failed: s0" in shown and "s3cr" not in f"{failure.value}{shown}"
    site.faults = []
    with pytest.raises(UsageError, match=r"no shard matches .*s1\.tar"):
        job.write(DOUBLE, input=f"{site.url}/raw/s{{0..1}}.tar?{SECRET}").run()


def test_the_proxy_variables(job, site, monkeypatch):
    write_numbered(job.raw, [3])
    address = f"{site.url}/raw/s0.tar"
    with serving(Proxy, root=job.folder, requests=[], faults=[], query="", has_ranges=True, asked=[]) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("://", "://me:s3cret@"))
        assert job.write(DOUBLE, input=address).run().n_out == 3
        login = "Basic " + base64.b64encode(b"me:s3cret").decode()
        assert (address, login) in proxy.asked and not site.requests

        proxy.asked.clear()
        monkeypatch.setenv("HTTPS_PROXY", os.environ["http_proxy"])
        with pytest.raises(OSError, match="407") as refusal:
            remote.read(address.replace("http:", "https:"))
        assert proxy.asked == [(f"127.0.0.1:{site.server_port}", login)] and "s3cret" not in str(refusal.value)

        proxy.asked.clear()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert ShardDataset(address)[2]["txt"] == "sample 2"
        assert site.requests and not proxy.asked


def test_a_stall_is_named_and_retried_before_any_worker_starts(job, site, monkeypatch, capsys):
    write_numbered(job.raw, [3])
    monkeypatch.setattr(limits.READ_TIMEOUT, "value", 1)
    record_pauses(monkeypatch)
    site.faults = ["stall"]
    assert job.write(DOUBLE, input=f"{site.url}/raw/s0.tar").run(dry_run=True).n_pending == {job.out: 1}
    assert "s0.tar: the server sent nothing for 1 s (WDSPROC_READ_TIMEOUT). Trying again" in capsys.readouterr().err


def test_a_slow_download_may_take_longer_than_the_read_timeout(job, site, monkeypatch):
    write_numbered(job.raw, [3])
    monkeypatch.setattr(limits.READ_TIMEOUT, "value", 1)
    site.faults = ["slow"]
    assert remote.read(f"{site.url}/raw/s0.tar") == (job.raw / "s0.tar").read_bytes()
    assert len(site.requests) == 1


def test_retry_after_is_respected(job, site, monkeypatch, capsys):
    write_numbered(job.raw, [3])
    pauses, address = record_pauses(monkeypatch), f"{site.url}/raw/s0.tar"
    site.faults = [{"Retry-After": it} for it in ("120", formatdate(time.time() + 600, usegmt=True), "soon")]
    assert remote.read(address) == (job.raw / "s0.tar").read_bytes()
    assert 120 < pauses[0] < 121 and 500 < pauses[1] < 602 and pauses[2] < 3
    assert "rate limit is reached for the next 120.0 s (429 Too Many Requests)" in capsys.readouterr().err
    site.faults = [{"Retry-After": "7200"}]
    with pytest.raises(OSError, match="rate limit is reached for the next 2:00:00"):
        remote.read(address)
    assert len(pauses) == 3


def test_the_loader_reads_merged_ranges(job, site):
    for shard in range(2):
        members = {f"{shard}{n}.{f}": data for n in range(8) for f, data in (("bin", bytes(99_000)), ("x.npy", npy(n)))}
        write_tar(job.raw / f"é {shard}.tar", members)
    job.write(DOUBLE).run()
    dataset = ShardDataset(f"{site.url}/out", ["x.npy", "a.npy"])
    batches = list(make_loader(dataset, batch_size=8, num_workers=2))
    assert sorted(key for batch in batches for key in batch["__key__"]) == [f"{s}{n}" for s in (0, 1) for n in range(8)]
    assert all(np.array_equal(batch["a.npy"], 2 * batch["x.npy"]) for batch in batches)

    dataset.read([(0, 0), (1, 0)])
    site.requests.clear()
    dataset.read([(0, 1), (1, 5), (0, 2)])
    spans = [list(map(int, re.findall(r"\d+", span))) for method, _, span in site.requests if method == "GET"]
    assert len(spans) == 3 and sum(end - start for start, end in spans) < 5000
    assert "OK: 2 shards, 16 samples" in cli("verify", f"{site.url}/out").stdout
    job.touch(job.out / "é 0.tar")
    with pytest.raises(ShardError, match="has changed"):
        dataset[0]


def test_other_peoples_shards_and_a_local_cache(job, site):
    write_numbered(job.raw, [3, 4])
    address = f"{site.url}/raw/s{{0..1}}.tar"
    assert ShardDataset(address)["0005"]["txt"] == "sample 5"
    site.has_ranges = False
    assert len(list(ShardDataset(address).stream())) == 7
    with pytest.raises(ShardError, match="Put simplecache:: before"):
        ShardDataset(address)[0]
    site.requests.clear()
    for _ in range(2):
        assert sum(len(batch["txt"]) for batch in make_loader(ShardDataset(f"simplecache::{address}"), 2, 2)) == 7
    assert sum(method == "GET" and name.endswith(".tar") for method, name, _ in site.requests) == 2
    write_tar(job.raw / "s0.tar", numbered([7, 8, 9]))
    assert ShardDataset(f"simplecache::{address}")[0]["txt"] == "sample 7"


def test_a_remote_output_resumes_without_a_request_for_each_shard(job, monkeypatch):
    write_numbered(job.raw, [1] * 40)
    output, requests, request = f"local://{job.out}", Counter(), remote.request
    job.write(DOUBLE, input=f"local://{job.raw}/s{{0..39}}.tar", output=output).run(part="0/2")
    monkeypatch.setattr(
        remote, "request", lambda address, action: requests.update([address]) or request(address, action)
    )
    assert job.run(dry_run=True).n_pending == {output: 20} and requests.total() < 16

    (job.out / ".wdsproc/records/s0.json").write_text("null\n")  # The journal's copy no longer counts.
    summary = job.run()
    assert (summary.encoded, summary.reused) == ({"a": 20}, {"a": 1})  # s0 is written again, from its stored result.
    steps = DOUBLE | {"sieve": counting("sieve", tag="sieve", rejected=[3])}
    assert job.write(steps, input=f"local://{job.raw}/s*.tar", output=output).run().encoded == {"sieve": 40}
    shown = json.loads(cli("inspect", output, "--json").stdout)
    assert (shown["n_samples"], shown["rejected"][0]["key"]) == (39, "0003")
    assert not job.write(steps, input=f"local://{job.raw}", output=output).run().workers

    (job.out / "s5.tar").write_bytes(b"")
    cli("verify", output, "--repair", status=1)
    assert job.run().encoded == {"a": 1, "sieve": 1} and cli("verify", job.out)


@pytest.mark.parametrize("scheme", ["", "local://"])
def test_globs_and_braces_neither_repeat_nor_lose_a_shard(job, scheme):
    for split in ("train", "val", ".trash"):
        write_numbered(job.raw / split, [2, 1])
    assert [len(ShardDataset(f"{scheme}{job.raw}/{pattern}")) for pattern in ("**", "**/*.tar")] == [6, 6]
    job.write({}, splits=["train", "val"]).run()
    (job.out / "val/s1.tar").unlink()
    with pytest.raises(UsageError, match=r"missing: .*val/s1\.tar"):
        ShardDataset(f"{scheme}{job.out}/{{train,val}}")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:pw@host/a.tar?X-Amz-Signature=1&b=2: it failed", "https://host/a.tar: it failed"),
        (
            "sftp://me:p@ss@host/a and https://h/b?TOKEN and https://h/c?s=a'b&t=1",
            "sftp://host/a and https://h/b and https://h/c",
        ),
        ("url='https://token@host/a?sig=a:b'", "url='https://host/a'"),
        (
            "sftp://me:pw@host/a, s3://b/s-?.tar, hf://datasets/a/b@main/c",
            "sftp://host/a, s3://b/s-?.tar, hf://datasets/a/b@main/c",
        ),
    ],
)
def test_redaction(text, shown):
    assert redact(text) == shown
