"""`vae` on photos in 17 buckets: how full its batches are, and its rate against the bare model and a Pillow script."""

import io
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image, ImageOps

from bench.buckets import BUCKETS, SIDE, bucketed_photos, buckets_around, nearest_bucket, shuffled_photos
from bench.data import write_samples
from bench.harness import compare, core_counts, on_cores, rate, report, step_rate
from wdsproc.engine.launch.devices import Slot

_PHOTOS_PER_SHARD, _SHARDS, _PHOTOS_FOR_SCRIPT = 1000, 2, 200
_SHARE_OF_HOST = 0.7
_SMALL_SIDE = 128  # For SDXL's VAE, which takes a CPU about ten seconds for each picture of 512 px.


def main(folder: Path) -> None:
    smallest, sdxl = on_cores(1, partial(_save_models, folder))
    step, n_cores = {"use": "vae", "from": "jpg", "model": smallest, "buckets": SIDE}, core_counts()[-1]

    shards = write_samples(folder / "many", shuffled_photos(_SHARDS * _PHOTOS_PER_SHARD), _PHOTOS_PER_SHARD)
    as_in_worker = Slot("cpu", n_cores).environment()
    with patch.dict(os.environ, as_in_worker):
        batch_sizes, busy = on_cores(n_cores, partial(_simulate, shards, step, n_cores))
    fullness = np.mean(batch_sizes) / max(batch_sizes)
    figures = f"{fullness:.1%} full, in {len(batch_sizes)} batches of up to {max(batch_sizes)}"
    report(f"a GPU's batches, shards of {_PHOTOS_PER_SHARD} photos", figures, "80%", fullness >= 0.8)
    report(f"a stand-in device at {_SHARE_OF_HOST:.0%} of the host's rate", f"{busy:.1%} busy")

    shards = write_samples(folder / "one-each", bucketed_photos()[: len(BUCKETS)], len(BUCKETS))
    small = step | {"model": sdxl, "buckets": _SMALL_SIDE, "bucket_step": _SMALL_SIDE // 8}
    ours = partial(step_rate, shards, small, len(BUCKETS))
    # A worker's allocator settings speed up a VAE, so the bare model gets them too.
    with patch.dict(os.environ, {name: value for name, value in as_in_worker.items() if name.startswith("MALLOC")}):
        compare("SDXL's VAE, against the bare model", n_cores, ours, partial(_bare_rate, sdxl), 0.95)

    shards = write_samples(folder / "few", shuffled_photos(_PHOTOS_FOR_SCRIPT), _PHOTOS_FOR_SCRIPT)
    with patch.dict(os.environ, Slot("cpu", 1).environment()):
        ours, script = partial(_rate_without_vae, shards, step), partial(_script_rate, shards, None)
        compare("a VAE that costs nothing, against Pillow", 1, ours, script, 2)
    ours, script = partial(step_rate, shards, step, _PHOTOS_FOR_SCRIPT), partial(_script_rate, shards, smallest)
    compare("the smallest real VAE on both sides", 1, ours, script, None, n_rounds=1)


def _save_models(folder: Path) -> tuple[Path, Path]:
    """The first is the least that diffusers can build: one channel, and no blocks between its five convolutions."""
    import diffusers

    from bench.random_diffusion import SDXL_VAE, VAE_WIDTHS, kl_vae

    smallest = diffusers.AutoencoderTiny(encoder_block_out_channels=(1,) * 4, num_encoder_blocks=(0,) * 4)
    smallest.save_pretrained(folder / "smallest")
    kl_vae(VAE_WIDTHS, **SDXL_VAE).save_pretrained(folder / "sdxl")
    return folder / "smallest", folder / "sdxl"


def _simulate(shards: Path, step: dict, n_cores: int) -> tuple[list[int], float]:
    """The size of each batch that reached a stand-in for a GPU, and the share of the time that it was busy."""
    import wdsproc
    from bench.stand_in import StandInDevice, busy_share, running_on

    with running_on(StandInDevice(1 / (_SHARE_OF_HOST * _host_rate(n_cores)))) as device:
        wdsproc.run({"input": shards, "output": shards.with_name("out"), "steps": {"new": step}}, device="cpu")
    shutil.rmtree(shards)
    assert {shape[3:1:-1] for shape in device.uploads} == set(BUCKETS)
    return [batch.n_rows for batch in device.batches], busy_share(device.batches)


def _host_rate(n_cores: int) -> float:
    """Photos per second that all cores decode and resize from memory, with no reading, batching or writing."""
    import simplejpeg

    from wdsproc.models.diffusion.framing import Buckets
    from wdsproc.steps.builtin.vae.pixels import framed

    framing, files = Buckets(SIDE, 64, 256, 1024), [photo["jpg"] for photo in bucketed_photos()] * 6

    def prepare(data: bytes) -> int:
        return len(list(framed(simplejpeg.decode_jpeg(data), framing)))

    with ThreadPoolExecutor(n_cores) as pool:
        return rate(lambda: sum(pool.map(prepare, files)))


def _bare_rate(folder: Path) -> float:
    import torch

    from bench import bare_diffusion

    return bare_diffusion.vae(folder, "cpu", torch.float32, buckets_around(_SMALL_SIDE), batch_size=1)


def _rate_without_vae(shards: Path, step: dict) -> float:
    """The stand-in device computes nothing, and here takes no time either."""
    from bench.stand_in import StandInDevice, running_on

    with running_on(StandInDevice()):
        return step_rate(shards, step, _PHOTOS_FOR_SCRIPT)


def _script_rate(shards: Path, vae_folder: Path | None) -> float:
    """webdataset, Pillow's Lanczos and a TarWriter. Imports and loading are not timed."""
    import webdataset

    encode = _zero_latents if vae_folder is None else _encoder(vae_folder)
    samples = webdataset.WebDataset([str(min(shards.glob("*.tar")))], shardshuffle=False)

    def encode_all() -> int:
        with webdataset.TarWriter(str(shards.with_name("script.tar"))) as writer:
            for sample in samples:
                image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
                fitted = ImageOps.fit(image, nearest_bucket(*image.size), Image.Resampling.LANCZOS)
                writer.write(sample | {"new.npy": encode(np.array(fitted))})
        return _PHOTOS_FOR_SCRIPT

    return rate(encode_all)


def _zero_latents(pixels: np.ndarray) -> np.ndarray:
    return np.zeros((4, pixels.shape[0] // 8, pixels.shape[1] // 8), np.float32)


def _encoder(vae_folder: Path) -> Callable[[np.ndarray], np.ndarray]:
    import diffusers
    import torch

    model = diffusers.AutoencoderTiny.from_pretrained(vae_folder).eval()

    @torch.inference_mode()
    def encode(pixels: np.ndarray) -> np.ndarray:
        inputs = torch.from_numpy(pixels).permute(2, 0, 1)[None].float().div_(127.5).sub_(1)
        return model.encode(inputs).latents[0].numpy()

    return encode
