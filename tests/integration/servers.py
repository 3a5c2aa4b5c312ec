"""A real S3 server and a real Ray cluster, on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from helpers import wait_until

S3_PORT = 8333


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
        kill_family(self.process.pid)
        self.process.wait()


def kill_family(pid):
    """With all that it started, as when a machine is lost."""
    table = subprocess.check_output(["ps", "-e", "-o", "pid=,ppid="], text=True)
    family = [pid]
    for parent in family:
        family += (int(row.split()[0]) for row in table.splitlines() if int(row.split()[1]) == parent)
    for member in family:
        with suppress(ProcessLookupError):
            os.kill(member, signal.SIGKILL)


class S3(Server):
    def __init__(self, folder):
        sizes = ["-master.volumeSizeLimitMB=256", "-volume.max=64", "-volume.minFreeSpace=0"]
        flags = [f"-dir={folder}", "-ip=127.0.0.1", "-s3", f"-s3.port={S3_PORT}", "-master.telemetry=false"]
        super().__init__(["weed", "server", *flags, *sizes], folder)

    def start(self):
        super().start()
        wait_until(lambda: is_listening(S3_PORT), 120)


class Ray(Server):
    """Two nodes with a core each. `hiding` is a folder that they do not share with the tests."""

    def __init__(self, folder, hiding):
        hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hiding]
        super().__init__([*hide, sys.executable, Path(__file__).with_name("ray_nodes.py")], folder)
        wait_until(lambda: "ready" in self.log.read_text().split() or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.log.read_text()
        self.address, second_node = re.search(r"ready (\S+) (\d+)", self.log.read_text()).groups()
        self.second_node = int(second_node)
