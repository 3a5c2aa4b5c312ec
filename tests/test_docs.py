"""The manual's recipes and Python examples run as they are written."""

import re
import subprocess
import sys

import numpy as np
import pytest
import yaml

import wdsproc
from demo.sequences import write_split
from helpers import ROOT, Job, counting
from wdsproc.engine.recipe import load_recipe

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """What `make shards` leaves, in small."""
    job = Job(tmp_path_factory.mktemp("docs"))
    for seed, split in enumerate(("train", "val")):
        write_split(job.raw / split, 5, seed, n_frames=2)
    stand_ins = {name: counting("Scale", "latents.npy", tag=name) for name in ("dino", "t5")}
    job.write(stand_ins, output="shards", splits=["train", "val"]).run()
    np.save(job.folder / "matrix.npy", np.ones((10, 4), np.float32))
    return job.folder


def test_python_examples(checkout):
    examples = [block for page in PAGES for block in blocks(page, "python") if not block.startswith("# my_")]
    assert len(examples) >= 5
    subprocess.run([sys.executable, "-c", "\n".join(examples)], cwd=checkout, check=True, capture_output=True)


def test_own_steps(checkout):
    page = ROOT / "docs/own-step.md"
    for code, recipe in zip(blocks(page, "python"), blocks(page, "yaml"), strict=True):
        (checkout / code.split()[1]).write_text(code)
        (checkout / "own.yaml").write_text(recipe)
        assert wdsproc.run(checkout / "own.yaml", device="cpu").n_out == 5


def test_every_recipe_is_valid():
    recipes = [yaml.safe_load(block) for page in PAGES for block in blocks(page, "yaml")]
    for recipe in [*recipes, *(ROOT / "shards").glob("*.yaml")]:
        assert load_recipe(recipe, input="in", output="out").steps


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []
