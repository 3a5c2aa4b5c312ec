"""The manual's way from a CSV file to a training batch, block by block, on SigLIP's published weights."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw

from helpers import ROOT, cli

SHAPES = {"red": "ellipse", "blue": "rectangle", "green": "ellipse"}
CAPTIONS = {"red": "a red circle", "blue": "a blue square", "green": "a green circle"}


def drawn(colour, side=256):
    image = Image.new("RGB", (side, side), "white")
    getattr(ImageDraw.Draw(image), SHAPES[colour])((side // 5, side // 5, side * 4 // 5, side * 4 // 5), fill=colour)
    return image


def test_from_a_csv_to_a_training_batch(tmp_path):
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

    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs/filtering.md").read_text(), re.S | re.M):
        if language == "yaml":
            (tmp_path / text.split()[1]).write_text(text)
        elif language:
            command = ["sh", "-ec", text] if language == "sh" else [sys.executable, "-c", text]
            printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert sorted(map(int, re.findall(r"'(\d{9})'", printed))) == [0, 1, 6]
    assert "[2, 3, 256, 256]) torch.Size([2, 768])" in printed
    steps = json.loads((tmp_path / "scored/dataset_info.json").read_text())["steps"]
    assert steps["large"]["counts"] == {"filtered": 2, "without json.caption": 1}
    assert steps["matching"]["counts"] == {"filtered": 1}
    assert "000000003" in cli("inspect", tmp_path / "unique").stdout
