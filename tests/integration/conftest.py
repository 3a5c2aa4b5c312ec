import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub.constants
import pytest
import s3fs
from servers import S3, S3_PORT

from demo.sequences import write_split
from helpers import ROOT
from wdsproc.format.storage import remote


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs all that needs the demo, which is slow to make. The other has the servers and their ports."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.xdist_group("demo" if "checkout" in item.fixturenames else "servers"))


@pytest.fixture(scope="session", autouse=True)
def closed_network(request):
    if [name for _, name in socket.if_nameindex()] != ["lo"] and _has_route():
        pytest.exit("these tests need a network with nothing but loopback. Run `make test-integration`", 2)
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    request.addfinalizer((ray_folder := tempfile.TemporaryDirectory(ignore_cleanup_errors=True)).cleanup)
    os.environ.update(
        RAY_TMPDIR=ray_folder.name,
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy-secret-key",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{S3_PORT}",
        AWS_EC2_METADATA_DISABLED="true",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        HF_HUB_OFFLINE="1",
        PYTHONUNBUFFERED="1",
    )
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # It read the environment when the tests were collected.


def _has_route():
    """Some kernels put idle tunnel devices into every namespace."""
    with open("/proc/net/route") as routes:
        return len(routes.readlines()) > 1


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    server = S3(tmp_path_factory.mktemp("s3"))
    try:
        remote.request("s3://data", lambda system, path: system.mkdir(path))
        yield server
    finally:
        server.kill()


@pytest.fixture
def bucket(s3_server):
    """A new prefix, and a client that is not wdsproc's."""
    return f"s3://data/{secrets.token_hex(4)}", s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A folder in which `make shards` has run, on sequences of two frames to save time."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "shards", folder / "shards", ignore=lambda _, names: [n for n in names if ".yaml" not in n])
    (folder / "tools").symlink_to(ROOT / "tools")
    for seed, split in enumerate(("train", "val")):
        write_split(folder / "shards/raw" / split, 5, seed, n_frames=2)
    command = ["make", "-f", ROOT / "Makefile", "shards", "READY=", f"BIN={Path(sys.executable).parent}"]
    subprocess.run(command, cwd=folder, check=True, env=os.environ | {"MAKEFLAGS": ""})
    return folder
