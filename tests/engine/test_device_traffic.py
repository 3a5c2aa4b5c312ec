"""What reaches a device: its copies, waits and batch sizes. On the stand-in, a wait for a value would raise."""

import threading
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from audio_references import write_sounds
from bench import random_models
from bench.data import captions
from bench.random_audio import save_audio_model
from bench.stand_in import StandInDevice, running_on
from demo.lerobot import write_video
from demo.tae import initial_weights, save_checkpoint
from helpers import encoded, npy, picture, write_tar
from small_diffusion import saved_vae, small_pipeline
from small_models import saved, saved_with_tokenizer
from wdsproc.engine.worker import finishing, stage
from wdsproc.models.sentences import SentenceModel

PIXELS_OF_INPUT = 3 * 32 * 32


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    saved("registers", folder / "vision")
    return {"vision": folder / "vision", "text": random_models.save_sentence_t5(folder / "text", random_models.TINY_T5)}


def frames(models, source="jpg", **options):
    return {"use": "frames", "from": source, "model": str(models["vision"]), **options}


def run(job, steps, device=None):
    with running_on(device or StandInDevice()) as device:
        summary = job.write(steps).run()
    assert summary.n_out == summary.n_in
    return device


def sizes(device):
    return [batch.n_rows for batch in device.batches]


def photos(count, low=40, high=120):
    shapes = np.random.default_rng(0).integers(low, high, (count, 2))
    return {f"{number:04d}.jpg": encoded(picture(number, *shape)) for number, shape in enumerate(shapes)}


def test_photos_of_mixed_sizes_arrive_shrunk_in_full_batches_with_one_copy_each(job, models):
    write_tar(job.raw / "s.tar", photos(600))
    device = run(job, {"new": frames(models)})
    assert sizes(device) == [256, 256, 88]
    assert device.uploads == [(count * PIXELS_OF_INPUT,) for count in (256, 256, 88)]


def test_small_frames_are_copied_as_they_are_and_share_a_batch_with_large_ones(job, models):
    shapes = [(8, 10), (90, 70), (12, 12), (8, 10)]
    write_tar(job.raw / "s.tar", {f"{n}.jpg": encoded(picture(n, *shape)) for n, shape in enumerate(shapes)})
    device = run(job, {"new": frames(models)})
    assert (sizes(device), device.uploads) == ([4], [(3 * (80 + 144 + 80) + PIXELS_OF_INPUT,)])


def test_large_files_still_fill_a_batch(job, models):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8))
    png = encoded(noise, "PNG", compress_level=0)
    write_tar(job.raw / "s.tar", {f"{number}.png": png for number in range(260)})
    assert len(png) > 480_000 and sizes(run(job, {"new": frames(models, "png")})) == [256, 4]


def test_short_videos_share_batches(job, models, tmp_path):
    members = {}
    for number, (length, side) in enumerate([(9, 48), (5, 64), (11, 80)]):
        write_video(tmp_path / "clip.mp4", [np.asarray(picture(time, 48, side)) for time in range(length)], 8)
        members |= {f"{copy}-{number}.mp4": (tmp_path / "clip.mp4").read_bytes() for copy in range(4)}
    write_tar(job.raw / "s.tar", members)
    device = run(job, {"new": frames(models, "mp4", batch_size=32)})
    assert sizes(device) == [32, 32, 32, 4] and len(device.uploads) == 4
    assert Counter(len(rows) for rows in job.arrays().values()) == {9: 4, 5: 4, 11: 4}


def test_the_thread_that_launches_neither_waits_nor_serialises(job, models, monkeypatch):
    serialising, to_members = set(), finishing.to_members
    monkeypatch.setattr(
        finishing, "to_members", lambda *values: serialising.add(threading.current_thread()) or to_members(*values)
    )
    write_tar(job.raw / "s.tar", photos(40))
    device = run(job, {"new": frames(models, features="patches", batch_size=8, dtype="float16")})
    (launching,) = {batch.launched_by for batch in device.batches}
    assert all(batch.awaited_by not in (None, launching) for batch in device.batches)
    assert serialising and launching not in serialising


class Withholding(StandInDevice):
    """A result arrives only once the next batch has been launched, so a pipeline that drains would be stuck."""

    def __init__(self, n_withheld):
        super().__init__()
        self.n_withheld, self.drained_after = n_withheld, []
        self.launched = threading.Condition()

    def download(self, tensor):
        with self.launched:
            download, count = super().download(tensor), len(self.batches)
            self.launched.notify_all()

        def synchronize():
            with self.launched:
                if not self.launched.wait_for(lambda: len(self.batches) > count, timeout=10):
                    self.drained_after.append(count)

        if len(tensor) > 1 and count <= self.n_withheld:
            download.arrival.synchronize = synchronize
        return download


def test_the_next_batch_is_queued_across_shards_and_steps(job, models):
    texts = iter(captions(24))
    for shard in range(6):
        members = photos(4) | {f"{number:04d}.txt": next(texts).encode() for number in range(4)}
        write_tar(job.raw / f"s{shard}.tar", sorted(members.items()))
    steps = {"new": frames(models), "caption": {"use": "text", "from": "txt", "model": str(models["text"])}}
    device = run(job, steps, Withholding(10))  # At the very end, the second step has to wait for the first.
    assert Counter(sizes(device)) == {4: 12, 1: 1}  # The one is the empty caption, which is embedded on loading.
    assert not device.drained_after


def test_captions_are_tokenised_once_and_off_the_launching_thread(job, models, monkeypatch):
    tokenised, preprocess = [], SentenceModel._preprocess

    def noting(self, texts):
        tokenised.extend((text, threading.current_thread()) for text in texts)
        return preprocess(self, texts)

    monkeypatch.setattr(SentenceModel, "_preprocess", noting)
    texts = captions(700)
    write_tar(job.raw / "s.tar", {f"{number}.txt": text.encode() for number, text in enumerate(texts + texts[:50])})
    device = run(job, {"new": {"use": "text", "from": "txt", "model": str(models["text"])}})
    assert sizes(device) == [1, 512, 188] and len(device.uploads) == 3
    elsewhere = [text for text, thread in tokenised if thread is not device.batches[0].launched_by]
    assert sorted(elsewhere) == sorted(texts) and len(tokenised) == len(texts) + 3  # Loading tries three captions.


def test_motion_clips_of_mixed_lengths_are_one_copy(job):
    save_checkpoint(initial_weights(hidden=16), job.folder / "tae.pth")
    np.save(job.folder / "ones.npy", np.ones(272))
    write_tar(job.raw / "s.tar", {f"{n}.npy": npy(np.zeros((20 + 3 * n, 272), np.float32)) for n in range(30)})
    step = {"use": "motion", "from": "npy", "checkpoint": "tae.pth", "mean": "ones.npy", "std": "ones.npy"}
    device = run(job, {"new": step})
    assert device.uploads == [(107, 30, 272)]
    assert [len(rows) for rows in job.arrays().values()] == [(20 + 3 * n) // 4 + 1 for n in range(30)]


def vae_on_shapes(job, shapes, family="flux", **options):
    """Each picture is already of a bucket's size."""
    saved_vae(family, job.folder / "vae")
    write_tar(job.raw / "s.tar", {f"{n:03d}.jpg": encoded(picture(n, *shape)) for n, shape in enumerate(shapes)})
    step = {"use": "vae", "from": "jpg", "model": "vae", "buckets": 64, "bucket_step": 32, **options}
    device = run(job, {"new": step})
    assert list(job.arrays()) == [f"{n:03d}" for n in range(len(shapes))]
    assert [tuple(size[-2:]) for size in job.arrays("new_size.npy").values()] == shapes
    return device


def test_pictures_of_a_bucket_are_gathered_from_across_the_shard(job):
    device = vae_on_shapes(job, [(128, 32)] + [(64, 64), (32, 96), (96, 32)] * 20, batch_size=8)
    assert sizes(device) == [8] * 6 + [1, 4, 4, 4] and len(device.uploads) == 10


@pytest.mark.slow
def test_pictures_that_wait_for_their_buckets_are_limited_in_bytes(job, monkeypatch):
    monkeypatch.setattr(stage, "_GPU_WAITING_BYTES", 100_000)
    monkeypatch.setattr("wdsproc.engine.worker.decoding._TASK_SAMPLES", 1)
    device = vae_on_shapes(job, [(64, 64), (32, 96), (96, 32)] * 40, batch_size=32)
    assert sum(sizes(device)) == 120 and max(sizes(device)) < 20


@pytest.mark.slow
@pytest.mark.parametrize("family", ["flux2", "dc", "tiny", "qwen", "wan", "hunyuan", "cogvideox", "ltx"])
def test_no_other_vae_waits_for_the_device(job, family):
    assert sizes(vae_on_shapes(job, [(64, 64)] * 3, family, flip=True)) == [3]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3", "flux", "wan", "ltx", "cogvideox"])
def test_a_pipeline_encodes_prompts_without_waiting_for_the_device(job, family):
    small_pipeline(family, saved_vae(family, job.folder / "pipeline/vae")).save_pretrained(job.folder / "pipeline")
    write_tar(job.raw / "s.tar", {f"{number}.txt": text.encode() for number, text in enumerate(captions(5))})
    device = run(job, {"new": {"use": "prompt", "from": "txt", "model": "pipeline", "batch_size": 3}})
    assert list(dict.fromkeys(sizes(device))) == [1, 3, 2] and device.uploads


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_text_tower_takes_one_copy_for_each_batch(job, kind):
    saved_with_tokenizer(kind, job.folder / "model")
    write_tar(job.raw / "s.tar", {f"{number}.txt": text.encode() for number, text in enumerate(captions(5))})
    device = run(job, {"new": {"use": "text", "from": "txt", "model": "model"}})
    assert sizes(device) == [1, 5] and len(device.uploads) == 2


@pytest.mark.parametrize(
    ("family", "rate", "frames_per_second"),
    [
        ("whisper", 16000, 50),
        ("wav2vec2", 16000, 50),
        ("mimi", 24000, 12.5),
        pytest.param("hubert", 16000, 50, marks=pytest.mark.slow),
        pytest.param("encodec", 24000, 75, marks=pytest.mark.slow),
        pytest.param("dac", 16000, 31.25, marks=pytest.mark.slow),
    ],
)
def test_sounds_of_mixed_lengths_are_one_copy_without_padding(job, family, rate, frames_per_second):
    save_audio_model(family, job.folder / "model")
    lengths = [0.16, 0.8, 0.32]
    write_sounds(job, lengths, rate)
    device = run(job, {"new": {"use": "audio", "from": "wav", "model": "model"}})
    assert device.uploads == [(round(sum(lengths) * rate),)] and len(device.batches) == 1
    n_lost = family in ("wav2vec2", "hubert")  # Their frames overlap, so the last does not fit.
    assert [len(rows) + n_lost for rows in job.arrays().values()] == [it * frames_per_second for it in lengths]


def test_mimi_streams_a_long_sound_without_waiting_for_the_device(job):
    save_audio_model("mimi", job.folder / "model")
    write_sounds(job, [64, 2], 24000)
    device = run(job, {"new": {"use": "audio", "from": "wav", "model": "model"}})
    assert device.uploads == [(66 * 24000,)] and [len(rows) for rows in job.arrays().values()] == [800, 25]
