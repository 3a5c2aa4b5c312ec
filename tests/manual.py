"""The manual's code blocks, and how the integration tests run them as a reader would."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)

# Blocks in these languages are run. Those in the others only show data or what a command prints.
EXAMPLES, ILLUSTRATIONS = {"sh", "python", "yaml"}, {"", "text", "csv"}

# The commands that `follow` leaves out, each with its reason. Every other command in the manual is run.
NOT_RUN = {
    "pip install .": "It needs the installer. test_wheel.py installs the wheel.",
    "pip install '.[report]'": "It needs the installer. test_wheel.py installs the wheel.",
    "make test": "It would run the tests from inside a test. CI runs it.",
    "make shards": "The fixture `checkout` has already run it.",
    "make shards DEMO=speech": "The fixture `checkout` in test_demo.py has already run it.",
    "make gpu-check": "It needs a GPU. CI runs it on the CPU, at a tiny size.",
    "sbatch shards/array.sbatch job.yaml": "It needs a Slurm cluster.",
    "torchrun --nproc-per-node 8 -m wdsproc run job.yaml --part auto": "It needs 8 GPUs. test_ray.py runs 3 CPU ranks.",
    "wdsproc run job.yaml --ray auto": "It needs a Ray cluster. test_ray.py starts one and names its address.",
}

# The pages that need special input, with the file in tests/integration that runs each. test_demo.py runs all others.
OWN_TESTS = {
    "first-job.md": "test_first_job.py",
    "filtering.md": "test_walk_through.py",
    "curation.md": "test_walk_through.py",
    "storage.md": "test_storage_page.py",
}


@dataclass(frozen=True)
class Block:
    language: str
    text: str

    @property
    def filename(self):
        """A first line such as `# job.yaml` tells the reader to save the block under that name."""
        match = re.match(r"# (\S+\.(?:py|yaml))\n", self.text)
        return match[1] if match else None

    @property
    def commands(self):
        """The lines of an `sh` block, without their comments."""
        if self.language != "sh":
            return []
        return [re.sub(r"\s+# .*", "", line) for line in self.text.replace("\\\n", " ").splitlines()]


def blocks_in(page):
    return [Block(language, text) for language, text in FENCED.findall(page.read_text())]


def examples_in(page):
    return [block for block in blocks_in(page) if block.language in EXAMPLES]


def follow(block, folder):
    """Save the block in the folder if it has a file name, and otherwise run it there. Return what it printed."""
    if block.filename:
        (folder / block.filename).write_text(block.text)
        return ""
    if block.language == "python":
        command = [sys.executable, "-c", block.text]
    else:
        assert block.language == "sh", f"this block has no file name in its first line:\n{block.text}"
        command = ["sh", "-ec", "\n".join(line for line in block.commands if line not in NOT_RUN)]
    programs = Path(sys.executable).parent
    # With these variables, `make` uses the tests' own Python and installs nothing.
    settings = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "MAKEFLAGS": f"READY= BIN={programs}"}
    result = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, f"{block.text}\n{result.stdout}\n{result.stderr}"
    return result.stdout
