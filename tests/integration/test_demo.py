"""What a new user does after `make shards`: the manual's examples, the example loader, and a search."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image, ImageOps

import wdsproc
from bench.data import photos, short_videos
from commands import write_files
from demo import speech
from helpers import PAGES, ROOT, cli, write_tar
from manual import OWN_TESTS, examples_in, follow

ON_THE_DEMO = [page for page in PAGES if page.name not in OWN_TESTS and examples_in(page)]


@pytest.fixture(scope="module")
def checkout(checkout):
    """The demos `diffusion` and `speech` have run there too, the second on fewer recordings to save time."""
    speech.write_demo(checkout / "shards", n_recordings=2)
    installed = ["READY=", "READY_FOR_DIFFUSION=", f"BIN={Path(sys.executable).parent}"]
    for demo in ("diffusion", "speech"):
        command = ["make", "-f", ROOT / "Makefile", "shards", f"DEMO={demo}", *installed]
        subprocess.run(command, cwd=checkout, check=True, env=os.environ | {"MAKEFLAGS": ""})
    return checkout


@pytest.fixture
def reader_folder(checkout, tmp_path):
    """A copy of the checkout for one page, with stand-ins for the files that the manual expects its reader to have."""
    shards = shutil.copytree(checkout / "shards", tmp_path / "shards")
    for name in ("Makefile", "tools"):
        (tmp_path / name).symlink_to(ROOT / name)
    np.save(shards / "matrix.npy", np.ones((10, 4), np.float32))
    post = photos()[0] | short_videos()[-1] | {"json": b"{}"}
    write_tar(shards / "posts/0.tar", {f"0.{field}": data for field, data in post.items()})
    write_files(tmp_path / "photos", {"cat.jpg": post["jpg"], "cat.txt": "a cat"})
    return tmp_path


def run_unnamed_recipe(text, shards, output):
    """A recipe that the page does not tell the reader to save has paths that are relative to shards/."""
    (shards / "manual.yaml").write_text(text)
    is_unsplit = yaml.safe_load(text)["input"] == "raw" and "splits" not in text
    summary = wdsproc.run(shards / "manual.yaml", input=shards / "raw/val" if is_unsplit else None, output=output)
    assert summary.n_out == summary.n_in - summary.n_cut + summary.n_clips > 0


@pytest.mark.parametrize("page", ON_THE_DEMO, ids=lambda page: page.stem)
def test_every_example_runs(reader_folder, page):
    shards = reader_folder / "shards"
    for number, block in enumerate(examples_in(page)):
        if block.language == "yaml" and not block.filename:
            run_unnamed_recipe(block.text, shards, shards / f"output-{number}")
        elif block.language == "python" and block.filename:
            follow(block, shards)  # A step's file goes beside its recipe.
        else:
            printed = follow(block, reader_folder)
            assert not re.search(r"[1-9]\d* rejected", printed), printed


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


def test_the_demos_latents_decode_to_its_pictures(checkout):
    shards = checkout / "shards/diffusion"
    dataset = wdsproc.ShardDataset(shards, {"z": "vae.npy", "jpg": {"field": "jpg", "as": "bytes"}})
    codec, errors, shapes = wdsproc.LatentCodec.from_dataset(shards), [], set()
    for position in range(32):
        decoded = codec.decode(dataset[position]["z"])
        original = ImageOps.fit(Image.open(io.BytesIO(dataset[position]["jpg"])), decoded.shape[1::-1])
        errors.append(np.abs(decoded.astype(int) - np.asarray(original)).mean())
        shapes.add(decoded.shape)
    assert np.mean(errors) < 20 and len(shapes) >= 4


def test_the_demos_clips_have_features_and_codes_that_decode_to_their_sound(checkout):
    shards, sound = checkout / "shards/speech", {"field": "clip.flac", "as": "audio", "sample_rate": 24000}
    clips = wdsproc.ShardDataset(shards, {"sound": sound, "features": "whisper.npy", "codes": "codes.npy"})
    assert len(clips) > 2
    for position in range(len(clips)):
        clip = clips[position]
        seconds = len(clip["sound"]) / 24000
        assert abs(len(clip["features"]) - 50 * seconds) < 1.01 and abs(len(clip["codes"]) - 12.5 * seconds) < 1.01
    decoded = wdsproc.AudioCodec.from_dataset(shards).decode(clip["codes"])
    assert np.corrcoef(decoded[: len(clip["sound"])], clip["sound"])[0, 1] > 0.7


def test_the_example_denoiser_learns(checkout):
    command = [sys.executable, "tools/train_denoiser.py", "--steps", "30", "--caption-dropout", "0.5"]
    printed = subprocess.check_output(command, cwd=checkout, text=True)
    n_chosen, n_all = map(int, re.search(r"on (\d+) of (\d+) pictures", printed).groups())
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert 0 < n_chosen < n_all and losses[-1] < losses[0] / 2 and re.search(r"[1-8] without caption", printed)
