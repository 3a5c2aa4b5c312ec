"""Pictures beside their reconstructions, the report's buckets, and models that are not pinned."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

import wdsproc
from demo.lerobot import write_video
from helpers import counting, encoded, picture, write_numbered, write_tar
from small_diffusion import saved_vae
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.dataset.reading import first_sample
from wdsproc.viewer.overview import overview, overview_lines
from wdsproc.viewer.pictures import PreviewRenderer, write_gif
from wdsproc.viewer.report.page import write_report

pytestmark = pytest.mark.usefixtures("worker_in_process")
STEP = {"use": "vae", "from": "png", "model": "vae", "buckets": 96, "bucket_step": 32}


def write_pictures(job, shapes):
    saved_vae("flux", job.folder / "vae")
    write_tar(job.raw / "s.tar", {f"{n}.png": encoded(picture(n, *shape), "PNG") for n, shape in enumerate(shapes)})


def first_films(job):
    dataset = open_dataset(job.out)
    return list(PreviewRenderer(dataset.info).films(first_sample(dataset), most_frames=48, side=512))


def test_a_picture_stands_beside_its_reconstruction(job, capsys):
    write_pictures(job, [(64, 140)])
    job.write({"vae": STEP}).run()
    decoded = wdsproc.LatentCodec.from_dataset(job.out).decode(job.arrays("vae.npy")["0"])
    cropped = np.asarray(picture(0, 64, 140))[:, 6:134]
    (film,) = first_films(job)
    np.testing.assert_array_equal(np.asarray(film.frames[0])[-64:], np.hstack([cropped, decoded]))

    job.write({"vae": STEP}, keep=[]).run()
    np.testing.assert_array_equal(np.asarray(first_films(job)[0].frames[0])[-64:], decoded)

    job.write({"vae": STEP}).run()
    shutil.rmtree(job.folder / "vae")
    assert [film.field for film in first_films(job)] == ["png"]
    assert "there is no reconstruction from vae.npy" in capsys.readouterr().err


@pytest.mark.slow
def test_a_video_plays_beside_its_reconstruction(job):
    saved_vae("wan", job.folder / "vae")
    write_video(job.folder / "clip.mp4", [np.asarray(picture(time, 64, 128)) for time in range(11)], 8)
    write_tar(job.raw / "s.tar", {"0.mp4": (job.folder / "clip.mp4").read_bytes()})
    job.write({"vae": STEP | {"from": "mp4"}}).run()
    dataset = open_dataset(job.out)
    write_gif(job.folder / "clip.gif", first_sample(dataset), dataset.info)
    gif = Image.open(job.folder / "clip.gif")
    assert (gif.n_frames, gif.width) == (9, 2 * 128)


def test_the_report_counts_every_samples_bucket(job):
    write_pictures(job, [(64, 128), (96, 96), (96, 96), (100, 100), (130, 60), (64, 128)])
    job.write({"vae": STEP}).run()
    write_report(job.out, job.folder / "report.html", most_samples=2)
    page = (job.folder / "report.html").read_text()
    assert re.findall(r"<td>(\d+x\d+)</td>\s*<td>(\d+)</td>", page) == [
        ("96x96", "3"),
        ("128x64", "2"),
        ("64x128", "1"),
    ]


def test_a_summary_names_only_the_fullest_buckets(job):
    write_pictures(job, [(8, 8 * width) for width in (*range(1, 16), 15)])
    summary = job.write({"vae": STEP | {"bucket_step": 8, "upscale": False}}).run()
    assert re.search(r"vae +120x8: 2, .* and 3 more", str(summary)) and len(job.info()["steps"]["vae"]["counts"]) == 15


def test_a_model_that_a_users_step_names_is_not_shown_as_pinned(job):
    write_numbered(job.raw, [1])
    job.code("def step(batch, **options):\n    return batch")
    step = {"use": "steps.py:step", "from": "x.npy", "model": "owner/name"}
    steps = {"loose": step, "branch": step | {"revision": "main"}, "commit": step | {"revision": "a" * 40}}
    (job.folder / "weights").write_text("any bytes")
    steps |= {"file": step | {"model": "weights", "depends": ["weights"]}, "none": counting("sieve", tag="s")}
    job.write(steps).run()
    lines = [line.split()[0] for line in overview_lines(overview(job.out, None)) if "not pinned" in line]
    assert lines == ["loose.npy", "branch.npy"]
