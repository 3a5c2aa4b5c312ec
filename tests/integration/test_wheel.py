"""The wheel, installed outside the checkout with no extras: the core works, and every other feature names its extra."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import transformers
from packaging.requirements import Requirement

from commands import write_files
from helpers import ROOT, Job, encoded, npy, picture, write_tar
from small_models import TOWER, saved_with_tokenizer

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# For each extra, the modules that only it brings. jinja2 is not among them, because torch depends on it.
MODULES_OF_EXTRA = {
    "video": ["av"],
    "audio": ["av", "soxr"],
    "heic": ["pillow_heif"],
    "lerobot": ["av"],
    "diffusion": ["diffusers"],
    "dedup": ["faiss"],
    "s3": ["s3fs"],
    "ray": ["ray"],
    "report": ["plotly"],
}
STEPS_THAT_NEED_AN_EXTRA = [
    ("video", {"use": "resize", "from": "mp4", "size": 16}),
    ("video", {"use": "clips", "from": "mp4", "length": 1}),
    ("audio", {"use": "audio", "from": "wav", "model": "./clip"}),
    ("heic", {"use": "frames", "from": "heic", "model": "./clip"}),
    ("diffusion", {"use": "vae", "from": "jpg", "model": "./clip", "size": 64}),
    ("diffusion", {"use": "prompt", "from": "txt", "model": "./clip"}),
]
COMMANDS_THAT_NEED_AN_EXTRA = [
    ("lerobot", "pack lerobot robot packed"),
    ("dedup", "dedup raw unique --from x.npy --threshold 0.9 --method clusters"),
    ("s3", "inspect s3://data/shards"),
    ("ray", "run core.yaml --ray auto"),
    ("report", "inspect raw --html report.html"),
]


def distributions_needed_by(requirements):
    """The installed distributions that pip would choose for these requirements, and for theirs in turn."""
    found, visited = {}, set()
    waiting = [(Requirement(text), "") for text in requirements]
    while waiting:
        requirement, extra_of_parent = waiting.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": extra_of_parent}):
            continue
        installed = distribution(requirement.name)
        assert requirement.specifier.contains(installed.version, prereleases=True), requirement
        found[installed.name] = installed
        for extra in ("", *requirement.extras):
            if (installed.name, extra) not in visited:
                visited.add((installed.name, extra))
                waiting += [(Requirement(text), extra) for text in installed.requires or ()]
    return found.values()


def link_into(site_packages, distributions):
    for installed in distributions:
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():  # Several distributions may share a namespace package.
                (site_packages / name).symlink_to(installed.locate_file(name))


def pip(*arguments):
    command = [sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", "--no-index", "--no-cache-dir"]
    subprocess.run(command, check=True)


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """The `bin` folder of a new environment, which holds only the wheel and what its `dependencies` need."""
    folder = tmp_path_factory.mktemp("wheel")
    source, environment = folder / "source", folder / "environment"
    shutil.copytree(ROOT / "wdsproc", source / "wdsproc", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip("wheel", source, "--no-build-isolation", "--wheel-dir", folder)
    shutil.rmtree(source)
    venv.create(environment, symlinks=True)
    pip("--python", environment / "bin/python", "install", "--no-compile", *folder.glob("wdsproc-*.whl"))
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    link_into(site_packages, distributions_needed_by(PROJECT["dependencies"]))
    return environment / "bin"


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """A folder with one shard, a small CLIP, a small BERT, and the recipe `core.yaml`, which uses both."""
    job = Job(tmp_path_factory.mktemp("workplace"))
    _, _, tokenizer = saved_with_tokenizer("clip", job.folder / "clip")
    transformers.BertModel(transformers.BertConfig(**TOWER, vocab_size=49408)).save_pretrained(job.folder / "bert")
    tokenizer.save_pretrained(job.folder / "bert")
    members = {}
    for number, caption in enumerate(["a red circle", "a green circle", "a photo"]):
        pillow_heif.from_pillow(picture(number)).save(job.folder / "picture.heic")
        members |= {
            f"{number}.jpg": encoded(picture(number)),
            f"{number}.txt": caption.encode(),
            f"{number}.x.npy": npy(np.eye(3)[number]),
            f"{number}.heic": (job.folder / "picture.heic").read_bytes(),
            # Nothing in that environment can decode these two, so their first bytes are enough.
            f"{number}.mp4": b"\0\0\0\x18ftypisom" + bytes(64),
            f"{number}.wav": b"RIFF\0\0\0\0WAVE" + bytes(64),
        }
    write_tar(job.raw / "shard.tar", members)
    write_files(job.folder, {"robot/meta/info.json": "{}"})
    steps = {
        "image": {"use": "frames", "from": "jpg", "model": "./clip"},
        "caption": {"use": "text", "from": "txt", "model": "./clip"},
        "sentence": {"use": "text", "from": "txt", "model": "./bert"},
        "score": {"use": "similarity", "from": ["image.npy", "caption.npy"]},
    }
    job.write(steps).recipe.rename(job.folder / "core.yaml")
    return job


@pytest.fixture
def run(scripts, workplace):
    """Run one of the new environment's programs in the workplace, and return all that it printed."""

    def run(program, *arguments, status=0):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(
            [scripts / program, *arguments], cwd=workplace.folder, env=variables, capture_output=True, text=True
        )
        assert result.returncode == status and "Traceback" not in result.stderr, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


def test_the_environment_has_the_whole_package_and_no_extra(run, scripts):
    modules = sorted({module for modules in MODULES_OF_EXTRA.values() for module in modules})
    code = f"from importlib.util import find_spec; print([name for name in {modules} if find_spec(name)])"
    assert run("python", "-c", code).strip() == "[]"

    package = Path(run("python", "-c", "import wdsproc; print(wdsproc.__file__)").strip()).parent
    assert package.is_relative_to(scripts.parent)
    assert files_under(package) == files_under(ROOT / "wdsproc")


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}


def test_the_core_recipe_runs_and_its_output_loads(run, workplace):
    run("wdsproc", "run", "core.yaml", "--device", "cpu")
    shapes = {name: workplace.arrays(f"{name}.npy")["2"].shape for name in ("image", "caption", "sentence", "score")}
    assert shapes == {"image": (12,), "caption": (12,), "sentence": (32,), "score": ()}

    assert "OK: 1 shard, 3 samples" in run("wdsproc", "verify", "out")
    assert "sentence.npy" in run("wdsproc", "inspect", "out")
    assert "a photo" in run("wdsproc", "query", "out", "SELECT txt FROM samples WHERE score <= 1 AND jpg.width = 32")
    assert "3 kept" in run("wdsproc", "dedup", "out", "kept", "--from", "x.npy", "--threshold", "0.9")
    code = """
import wdsproc
dataset = wdsproc.ShardDataset("out", fields={"pixels": "jpg", "z": "image.npy"})
(batch,) = wdsproc.make_loader(dataset, batch_size=3, num_workers=0)
print(tuple(batch["pixels"].shape), tuple(batch["z"].shape))
for name in wdsproc.__all__:
    getattr(wdsproc, name)
"""
    assert "(3, 3, 24, 32) (3, 12)" in run("python", "-c", code)


def test_every_extra_is_tried():
    tried = {extra for extra, _ in STEPS_THAT_NEED_AN_EXTRA + COMMANDS_THAT_NEED_AN_EXTRA}
    assert tried == set(MODULES_OF_EXTRA) == set(PROJECT["optional-dependencies"]) - {"dev"}


def assert_names_extra(printed, extra):
    assert f"extra '{extra}'" in printed and f"[{extra}]" in printed, printed


@pytest.mark.parametrize(("extra", "step"), STEPS_THAT_NEED_AN_EXTRA)
def test_a_step_names_its_extra(run, workplace, tmp_path, extra, step):
    workplace.write({"new": step}, output=str(tmp_path / "out"))
    # A stray HEIC photo must not stop a whole job, so those samples are rejected and only their shard fails.
    status = 1 if extra == "heic" else 2
    assert_names_extra(run("wdsproc", "run", "recipe.yaml", "--device", "cpu", status=status), extra)


@pytest.mark.parametrize(("extra", "command"), COMMANDS_THAT_NEED_AN_EXTRA)
def test_a_command_names_its_extra(run, extra, command):
    assert_names_extra(run("wdsproc", *command.split(), status=2), extra)
