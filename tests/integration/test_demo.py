"""What a new user does after `make shards`: the manual's examples, the example loader, and a search."""

import json
import subprocess
import sys

import numpy as np
import pytest
import yaml
from PIL import Image

import wdsproc
from bench.data import photos, short_videos
from helpers import PAGES, blocks, cli, write_tar


def test_python_examples(checkout):
    (checkout / "recipe.yaml").write_text("{input: shards/raw/val, output: copied}")
    examples = [block for page in PAGES for block in blocks(page, "python") if not block.startswith("# my_")]
    assert len(examples) >= 8
    subprocess.run([sys.executable, "-c", "\n".join(examples)], cwd=checkout, check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")], ids=lambda page: page.stem)
def test_recipes(checkout, page):
    shards = checkout / "shards"
    np.save(shards / "matrix.npy", np.ones((10, 4), np.float32))
    post = photos()[0] | short_videos()[-1] | {"json": b"{}"}
    write_tar(shards / "posts/0.tar", {f"0.{field}": data for field, data in post.items()})
    for code in (block for block in blocks(page, "python") if block.startswith("# my_")):
        (shards / code.split()[1]).write_text(code)
    for number, text in enumerate(blocks(page, "yaml")):
        (shards / "manual.yaml").write_text(text)
        is_unsplit = yaml.safe_load(text)["input"] == "raw" and "splits" not in text
        places = {"input": shards / "raw/val" if is_unsplit else None, "output": shards / f"{page.stem}-{number}"}
        summary = wdsproc.run(shards / "manual.yaml", **places)
        assert summary.n_out == summary.n_in > 0


@pytest.mark.parametrize(
    ("name", "field"), [("train", "dino"), ("motion", "tae"), ("robot", "fast"), ("demos", "reward")]
)
def test_example_load(checkout, name, field):
    command = [sys.executable, "tools/example_load.py", "--shards", f"shards/{name}", "--gif", f"{name}.gif"]
    assert f"  {field}" in subprocess.check_output(command, cwd=checkout, text=True)
    gif = Image.open(checkout / f"{name}.gif")
    assert (gif.n_frames > 1) == (name != "robot") and (gif.width == 2 * gif.height) == (name == "motion")


def test_a_paraphrase_finds_its_clip(checkout):
    query = ("--from", "t5.npy", "--text", "a man leaps into the air repeatedly", "--top", 3, "--json")
    found = json.loads(cli("search", checkout / "shards/motion", *query).stdout)
    assert len(found) == 3 and {match["caption"] for match in found} == {"a person jumps up and down"}
