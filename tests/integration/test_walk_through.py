"""The manual's curation pages, followed block by block on a few drawn photos, with SigLIP's published weights."""

import csv
import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageDraw

import wdsproc
from helpers import ROOT, cli
from manual import examples_in, follow

SHAPES = {"red": "ellipse", "blue": "rectangle", "green": "ellipse"}
CAPTIONS = {"red": "a red circle", "blue": "a blue square", "green": "a green circle"}


def drawn(colour, side=256):
    image = Image.new("RGB", (side, side), "white")
    getattr(ImageDraw.Draw(image), SHAPES[colour])((side // 5, side // 5, side * 4 // 5, side * 4 // 5), fill=colour)
    return image


@pytest.fixture
def folder(tmp_path):
    """It holds `photos` and `captions.csv`. Only the rows 0, 1 and 6 are fit for training."""
    rows = [
        ("red.jpg", drawn("red"), CAPTIONS["red"]),
        ("blue.png", drawn("blue", 300), CAPTIONS["blue"]),
        ("small.jpg", drawn("green", 64), CAPTIONS["green"]),
        ("red again.jpg", drawn("red"), f"{CAPTIONS['red']}, on white"),
        ("mismatched.jpg", drawn("green"), "a photo of a dog that sleeps on a sofa"),
        ("no caption.jpg", drawn("green"), ""),
        ("green.jpg", drawn("green"), CAPTIONS["green"]),
    ]
    (tmp_path / "photos").mkdir()
    for name, image, _ in rows:
        image.save(tmp_path / "photos" / name, quality=80 if "again" in name else 95)
    with open(tmp_path / "captions.csv", "w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *((name, caption) for name, _, caption in rows)])
    return tmp_path


def test_from_a_csv_to_a_training_batch(folder):
    *first_time, again = examples_in(ROOT / "docs/filtering.md")
    printed = "".join(follow(block, folder) for block in first_time)

    batch = printed.splitlines()[-1]
    assert sorted(map(int, re.findall(r"'(\d{9})'", batch))) == [0, 1, 6]
    assert "[3, 3, 224, 224]) torch.Size([3, 768]) torch.Size([3])" in batch
    steps = json.loads((folder / "scored/dataset_info.json").read_text())["steps"]
    assert steps["large"]["counts"] == {"filtered": 2, "without json.caption": 1}
    assert steps["matching"]["counts"] == {"filtered": 1}
    assert "000000003" in cli("inspect", folder / "unique").stdout

    # A stricter filter drops the pictures of 256 px, and no model runs again.
    recipe = folder / "score.yaml"
    recipe.write_text(recipe.read_text().replace(">= 200", ">= 280"))
    printed = follow(again, folder)
    assert len(wdsproc.ShardDataset(folder / "encoded")) == 1
    for step in ("picture", "words", "t5"):
        assert re.search(rf"{step} +1 reused, 0 computed", printed)


def test_packing_tables_and_folders_and_removing_copies(folder):
    picture = (folder / "photos/red.jpg").read_bytes()
    (folder / "hub-dataset").mkdir()
    table = pa.Table.from_pylist([{"image": {"bytes": picture, "path": "red.jpg"}, "caption": CAPTIONS["red"]}])
    pq.write_table(table, folder / "hub-dataset/train-00000-of-00001.parquet")
    for animal in ("cat", "dog"):
        (folder / "animals" / animal).mkdir(parents=True)
        shutil.copy(folder / "photos/red.jpg", folder / "animals" / animal / "1.jpg")

    printed = "".join(follow(block, folder) for block in examples_in(ROOT / "docs/curation.md"))

    assert "5 samples remain, and 2 were left out" in printed  # Three of the green circles have the same bytes.
    for name in ("from-csv", "from-hub"):
        first = wdsproc.ShardDataset(folder / name, {"image": "image.jpg", "caption": "json:caption"})[0]
        assert first["caption"] == CAPTIONS["red"] and first["image"].shape == (3, 256, 256)
    assert len(wdsproc.ShardDataset(folder / "from-folder")) == 7
    animals = wdsproc.ShardDataset(folder / "from-classes", ["cls"])
    assert [animals[position]["cls"] for position in range(2)] == [0, 1]
