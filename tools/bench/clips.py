"""Cutting clips. Memory is the sum of the peak resident sizes of the main process and its worker."""

import io
import shutil
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np

from bench import steps
from bench.data import photos, write_samples
from bench.harness import compare, core_counts, on_cores, rate, report, step_rate
from bench.sounds import babble

_RATE, _FPS, _VIDEO_SECONDS, _N_VIDEOS, _CLIP_SECONDS = 44100, 30, 12, 4, 2
_WIDTH, _HEIGHT = 640, 360


def main(folder: Path) -> None:
    short, long = (_write(folder / f"{minutes}", {"flac": _recording(minutes)}, 1) for minutes in (6, 60))
    for title, options in (("clips of 10 s", {}), ("overlapping by half", {"stride": 5})):
        step = {"use": "clips", "from": "flac", "length": 10, **options}
        low, high = (on_cores(2, partial(peak_megabytes, shards, step)) for shards in (short, long))
        figures = f"{low:.0f} MB to {high:.0f} MB = {high / low - 1:+.0%}"
        report(f"6 to 60 minutes of stereo, {title}", figures, "under +10%", high / low < 1.1)
    speed = on_cores(1, partial(step_rate, long, {"use": "clips", "from": "flac", "length": 10}, 3600))
    report("an hour of stereo FLAC, 1 core", f"{speed:,.0f} times real time")
    videos = _write(folder / "videos", {"mp4": _video()}, _N_VIDEOS)
    step = {"use": "clips", "from": "mp4", "length": _CLIP_SECONDS}
    ours = partial(step_rate, videos, step, _N_VIDEOS * _VIDEO_SECONDS * _FPS)
    for n_cores in core_counts():
        compare("360p frames, against a loop of PyAV", n_cores, ours, partial(pyav_loop, videos), None)


def peak_megabytes(shards: Path, step: dict) -> float:
    from wdsproc import run

    shutil.rmtree(output := shards.with_name("out"), ignore_errors=True)
    peak_file = output.with_suffix(".peak")
    probe = {"use": f"{steps.__file__}:WithPeakMemory", "from": "latents.npy", "path": str(peak_file)}
    summary = run({"input": shards, "output": output, "steps": {"clip": step, "probe": probe}}, device="cpu")
    assert summary.n_out and not summary.n_rejected
    return steps.peak_megabytes() + float(peak_file.read_text())


def pyav_loop(shards: Path) -> float:
    """It encodes as the step does, but with the codecs' own threads, and writes no shard."""
    import av
    import webdataset

    def cut_all() -> int:
        for sample in webdataset.WebDataset(list(map(str, shards.glob("*.tar"))), shardshuffle=False):
            with av.open(io.BytesIO(sample["mp4"])) as source:
                clips = {}
                for frame in source.decode(source.streams.video[0], source.streams.audio[0]):
                    if (number := int(frame.time // _CLIP_SECONDS)) not in clips:
                        clips[number] = _new_mp4(io.BytesIO(), {"crf": "18", "bf": "0"})
                    clip = clips[number]
                    frame.pts -= round(number * _CLIP_SECONDS / frame.time_base)
                    if isinstance(frame, av.VideoFrame):
                        frame.pict_type = 0
                    clip.mux(clip.streams[isinstance(frame, av.AudioFrame)].encode(frame))
                for clip in clips.values():
                    _finish(clip)
        return _N_VIDEOS * _VIDEO_SECONDS * _FPS

    return rate(cut_all)


def _write(folder: Path, members: dict[str, bytes], n_samples: int) -> Path:
    np.save(array := io.BytesIO(), np.zeros((1, 1), np.float32))
    return write_samples(folder, [members | {"latents.npy": array.getvalue()}] * n_samples, n_samples)


def _stereo(seconds: int):
    import av

    samples = np.stack([babble(seed, seconds, _RATE) for seed in (0, 1)])
    frame = av.AudioFrame.from_ndarray(samples, "fltp", "stereo")
    frame.sample_rate, frame.time_base, frame.pts = _RATE, Fraction(1, _RATE), 0
    return frame


def _recording(minutes: int) -> bytes:
    import av

    minute = _stereo(60)
    with av.open(file := io.BytesIO(), "w", "flac") as container:
        stream = container.add_stream("flac", _RATE, layout="stereo")
        for number in range(minutes):
            minute.pts = number * minute.samples
            container.mux(stream.encode(minute))
        container.mux(stream.encode())
    return file.getvalue()


def _video() -> bytes:
    """The camera pans over a photo."""
    import av
    from PIL import Image

    n_frames = _VIDEO_SECONDS * _FPS
    scene = np.asarray(Image.open(io.BytesIO(photos()[0]["jpg"])).resize((_WIDTH + n_frames, _HEIGHT)))
    container = _new_mp4(file := io.BytesIO(), {})
    for left in range(n_frames):
        pixels = np.ascontiguousarray(scene[:, left : left + _WIDTH])
        container.mux(container.streams[0].encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
    container.mux(container.streams[1].encode(_stereo(_VIDEO_SECONDS)))
    _finish(container)
    return file.getvalue()


def _new_mp4(file: io.BytesIO, options: dict[str, str]):
    import av

    container = av.open(file, "w", "mp4")
    container.add_stream("libx264", _FPS, {"preset": "veryfast", **options}, width=_WIDTH, height=_HEIGHT)
    container.add_stream("aac", _RATE, {"aac_coder": "fast"}, layout="stereo", bit_rate=4 * _RATE)
    return container


def _finish(container) -> None:
    for stream in container.streams:
        container.mux(stream.encode())
    container.close()
