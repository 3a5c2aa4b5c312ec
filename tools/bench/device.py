"""A simulation: how busy the pipeline keeps a stand-in device that is set to 70% of the host's decoding rate."""

import io
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import simplejpeg

from bench.cases import CASES, Case
from bench.data import write_samples
from bench.harness import ROUNDS, core_counts, on_cores, rate, report
from wdsproc.engine.launch.devices import Slot

_SHARE_OF_HOST, _TARGET = 0.7, 0.95
_FRAMES, _FRAMES_TO_MEASURE_HOST, _SHARDS = 10_000, 2000, 5


def main(folder: Path) -> None:
    models = on_cores(1, partial(_save_models, folder))
    n_cores = core_counts()[-1]
    for name, case in CASES.items():
        count = _FRAMES // case.n_frames
        shards = write_samples(folder / "raw", case.samples(count), count // _SHARDS)
        with patch.dict(os.environ, Slot("cpu", n_cores).environment()):  # As a worker is started.
            rounds = sorted(on_cores(n_cores, partial(_simulate, case, shards, models, n_cores)) for _ in range(ROUNDS))
        busy, host_rate = rounds[len(rounds) // 2]
        figures = f"{busy:.1%} busy ({rounds[0][0]:.1%} to {rounds[-1][0]:.1%}); host {host_rate:,.0f} frames/s"
        report(f"{name}, {n_cores} cores", figures, f"{_TARGET:.0%}", busy >= _TARGET)
        shutil.rmtree(shards)


def _save_models(folder: Path) -> tuple[Path, Path]:
    """The vision model has DINOv2-small's outputs, but no layers and no position embeddings to interpolate.

    torch's meta kernels are slow Python, and would take far more of the CPU than launching real kernels does.
    """
    from bench import random_models as models

    vision = models.save_dinov2(folder / "vision", models.DINOV2_SMALL | {"num_hidden_layers": 0, "image_size": 224})
    return vision, models.save_sentence_t5(folder / "text", models.TINY_T5)


def _simulate(case: Case, shards: Path, models: tuple[Path, Path], n_cores: int) -> tuple[float, float]:
    """The device's busy share, and the rate that it was set from."""
    import wdsproc
    from bench.stand_in import StandInDevice, busy_share, running_on

    host_rate, steps = _host_rate(case, n_cores), case.steps(*models)
    output = shards.with_name("out")
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    with running_on(StandInDevice(1 / (_SHARE_OF_HOST * host_rate * len(steps)))) as device:
        wdsproc.run({"input": shards, "output": output, "steps": steps}, device="cpu")
    return busy_share(_after_loading(device.batches, case)), host_rate


def _after_loading(batches: list, case: Case) -> list:
    """`text` is loaded when its first sample arrives, and then embeds one empty caption."""
    if not case.has_text_step:
        return batches
    return batches[[batch.n_rows for batch in batches].index(1) + 1 :]


def _host_rate(case: Case, n_cores: int) -> float:
    """Frames per second that all cores decode and shrink from memory, with no reading, batching or writing."""
    import av

    from wdsproc.models.preprocess import Preprocessing

    shrink = Preprocessing(256, (224, 224), "bicubic", 1, (0,), (1,)).shrink

    def decode(data: bytes) -> int:
        if case.field == "jpg":
            shrink(simplejpeg.decode_jpeg(data))
            return 1
        with av.open(io.BytesIO(data)) as video:
            return len([shrink(frame.to_ndarray(format="rgb24", threads=1)) for frame in video.decode(video=0)])

    files = [members[case.field] for members in case.samples(_FRAMES_TO_MEASURE_HOST // case.n_frames)]
    with ThreadPoolExecutor(n_cores) as pool:
        return rate(lambda: sum(pool.map(lambda first: sum(map(decode, files[first::n_cores])), range(n_cores))))
