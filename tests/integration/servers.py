"""A real S3 server and a real Ray cluster, on loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from helpers import wait_until

S3_PORT, RAY_ADDRESS = 8333, "127.0.0.1:6379"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    def __init__(self, command, folder):
        self.command, self.log = list(map(str, command)), folder / "log"
        folder.mkdir(exist_ok=True)
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, start_new_session=True, cwd="/")

    def kill(self):
        """With all that it started, as when a machine is lost."""
        table = subprocess.check_output(["ps", "-e", "-o", "pid=,ppid="], text=True)
        family = [self.process.pid]
        for parent in family:
            family += (int(row.split()[0]) for row in table.splitlines() if int(row.split()[1]) == parent)
        for pid in family:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


class S3(Server):
    def __init__(self, folder):
        sizes = ["-master.volumeSizeLimitMB=256", "-volume.max=64", "-volume.minFreeSpace=0"]
        flags = [f"-dir={folder}", "-ip=127.0.0.1", "-s3", f"-s3.port={S3_PORT}", "-master.telemetry=false"]
        super().__init__(["weed", "server", *flags, *sizes], folder)

    def start(self):
        super().start()
        wait_until(lambda: is_listening(S3_PORT), 120)


def ray_node(folder, is_head, hiding=None):
    """A node with one core. `hiding` is a folder that this node does not share."""
    role = ["--head", "--include-dashboard=false", "--disable-usage-stats"] if is_head else [f"--address={RAY_ADDRESS}"]
    sizes = ["--num-cpus=1", "--object-store-memory=100000000", "--node-ip-address=127.0.0.1"]
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hiding] if hiding else []
    node = Server([*hide, Path(sys.executable).with_name("ray"), "start", "--block", *role, *sizes], folder)
    wait_until(lambda: "Ray runtime started" in node.log.read_text() or node.process.poll() is not None, 120)
    assert node.process.poll() is None, node.log.read_text()
    return node
