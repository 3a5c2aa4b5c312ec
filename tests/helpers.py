"""Tars are written and read here with the standard library, so that they check wdsproc independently."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import textwrap
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

import wdsproc
from wdsproc.engine.recipe.recipe import load_recipe
from wdsproc.models.transfer import Device
from wdsproc.steps.base import Upstream
from wdsproc.steps.pins import Pins
from wdsproc.viewer.overview import overview

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND = [sys.executable, "-m", "wdsproc"]
COUNTING_STEPS = Path(__file__).with_name("counting_steps.py")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def tar_bytes(members, mode="w", **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, **options) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def write_tar(path, members, mode="w", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members, mode, **options))
    return path


def special(name, kind, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info, b""


def read_tar(path):
    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def load(data):
    return np.load(io.BytesIO(data))


def picture(seed, height=24, width=32):
    """Smooth enough to survive JPEG."""
    corners = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def pillow_rgb(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def numbered(numbers):
    """Members of samples whose key, array and text all tell their number."""
    return {
        f"{number:04d}.{field}": data
        for number in numbers
        for field, data in (("x.npy", npy(np.full(3, number, np.float32))), ("txt", f"sample {number}".encode()))
    }


def write_numbered(folder, sizes):
    starts = np.cumsum([0, *sizes]).tolist()
    for shard, size in enumerate(sizes):
        write_tar(folder / f"s{shard}.tar", numbered(range(starts[shard], starts[shard] + size)))
    return folder


def counting(function, source="x.npy", **options):
    return {"use": f"{COUNTING_STEPS}:{function}", "from": source, **options}


def load_step(entry, device=None):
    """A step's encoder in this process, for tests of values alone."""
    step = load_recipe({"input": "x", "output": "y", "steps": {"step": {"from": "x", **entry}}}).steps["step"]
    return step.settled(Pins({})).bound(Upstream()).load(device or Device("cpu"))


def cli(*arguments, status=0, **options):
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def as_first_release(output):
    """Take out of an output's bookkeeping all that the first release did not write."""
    later = {"checksum", "notes", "rejects", "pins", "retry_rejected", "is_first_release", "table", "rename", "clips"}
    hidden = output / ".wdsproc"
    for folder in ("journal", "results"):
        shutil.rmtree(hidden / folder, ignore_errors=True)
    for path in [*hidden.glob("manifest.jsonl"), *hidden.glob("records/*"), hidden / "run.json"]:
        dropped = later - {"pins"} if path.name == "run.json" else later
        lines = (json.loads(line) for line in path.read_text().splitlines())
        path.write_text("".join(json.dumps({k: v for k, v in it.items() if k not in dropped}) + "\n" for it in lines))
    state = json.loads((hidden / "run.json").read_text())
    state["pins"].pop("pictures", None)
    (hidden / "run.json").write_text(json.dumps(state))
    for path in [*hidden.glob("constants/*"), *hidden.glob("parts.json")]:
        path.write_text(json.dumps(json.loads(path.read_text())[0]))
    info = json.loads((output / "dataset_info.json").read_text())
    info.pop("wdsproc_pins", None)
    (output / "dataset_info.json").write_text(json.dumps(info))


class Job:
    """A folder with a recipe, its input in raw/ and its output in out/."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder, self.raw, self.out = folder, folder / "raw", folder / "out"
        self.recipe = folder / "recipe.yaml"

    def code(self, source, name="steps.py"):
        (self.folder / name).write_text("import numpy as np\n" + textwrap.dedent(source))

    def write(self, steps, **entries):
        recipe = {"input": "raw", "output": "out", "steps": steps, **entries}
        self.recipe.write_text(yaml.safe_dump(recipe, sort_keys=False))
        return self

    def own(self, source, selector="x.npy", options=None, **entries):
        """A recipe whose one step, `new`, is this source's `step`."""
        self.code(source)
        return self.write({"new": {"use": "steps.py:step", "from": selector, **(options or {})}}, **entries)

    def run(self, **options):
        return wdsproc.run(self.recipe, **{"device": "cpu"} | options)

    def cli(self, *arguments, status=0, **options):
        return cli("run", self.recipe, "--device", "cpu", *arguments, status=status, **options)

    @contextmanager
    def start(self, *arguments):
        command = [*COMMAND, "run", self.recipe, "--device", "cpu", *arguments]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def shard_bytes(self):
        return {path.name: path.read_bytes() for path in sorted(self.out.glob("*.tar"))}

    def members(self):
        return {name: data for path in sorted(self.out.glob("*.tar")) for name, data in read_tar(path).items()}

    def arrays(self, field="new.npy"):
        found = (
            (name.removesuffix(f".{field}"), data)
            for name, data in self.members().items()
            if name.endswith(f".{field}")
        )
        return {key: load(data) for key, data in found}

    def info(self):
        return json.loads((self.out / "dataset_info.json").read_text())

    def rejected(self):
        return {note["key"]: note for note in overview(self.out, None)["rejected"]}

    def calls(self):
        """What the counting steps did since the last look: samples encoded by tag, and loads."""
        log = self.folder / "calls.log"
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return dict(Counter(lines))

    def pids(self):
        return [int(path.suffix[1:]) for path in self.folder.glob("pid.*")]

    def touch(self, path):
        os.utime(path, ns=(0, path.stat().st_mtime_ns + 5_000_000_000))
