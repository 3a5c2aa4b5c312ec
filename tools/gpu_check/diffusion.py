"""`vae` and `prompt` at the sizes of SDXL and Flux: their values against the CPU's, and their speed together."""

from dataclasses import dataclass
from pathlib import Path

import torch

import wdsproc
from bench import bare_diffusion
from bench import random_diffusion as models
from bench.buckets import buckets_around, shuffled_photos
from bench.data import write_samples
from bench.harness import run_seconds
from bench.random_models import TINY_T5
from gpu_check import speed, values
from gpu_check.material import Material

_N_COMPARED = 2  # A CPU takes many seconds for each of these samples.
_SECONDS_OF_WORK, _FEWEST_TIMED, _MOST_TIMED = 20, 64, 512
_BARE_PICTURES, _BARE_CAPTIONS = 4, 32  # In a batch.


@dataclass(frozen=True)
class _Pipeline:
    name: str
    folder: Path
    lengths: tuple[int, int]  # How many tokens each of its text encoders reads.
    side: int  # Of the square bucket.

    def steps(self, **options) -> dict[str, dict]:
        vae = {"use": "vae", "from": "jpg", "model": self.folder, "buckets": self.side, "bucket_step": self.side // 8}
        prompt = {"use": "prompt", "from": "txt", "model": self.folder}
        return {f"{self.name}_vae": vae | options, f"{self.name}_prompt": prompt | options}


def check_and_measure(material: Material) -> bool:
    pipelines = [_save(material, "sdxl"), _save(material, "flux")]
    torch.cuda.empty_cache()
    print("`vae` and `prompt` at the sizes of SDXL and Flux, against the CPU's values")
    is_right = _check_float32(material, pipelines)
    return all([is_right, *(_check_and_time_bfloat16(material, pipeline) for pipeline in pipelines)])


def _save(material: Material, name: str) -> _Pipeline:
    """The device draws the text encoders' weights, which would take a CPU minutes."""
    is_tiny = material.is_tiny
    widths = models.TINY_VAE_WIDTHS if is_tiny else models.VAE_WIDTHS
    vae = models.kl_vae(widths, **models.SDXL_VAE if name == "sdxl" else models.FLUX_VAE)
    with torch.device(material.device):
        first = models.clip(models.TINY_CLIP if is_tiny else models.CLIP_L)
        if name == "sdxl":
            second = models.clip(models.TINY_CLIP if is_tiny else models.CLIP_G, has_projection=True, pad_token="!")
        else:
            second = models.t5(TINY_T5 if is_tiny else models.T5_XXL)
    second[1].bfloat16()  # As published, and half as large on the disk.
    class_name, lengths = ("StableDiffusionXLPipeline", (77, 77)) if name == "sdxl" else ("FluxPipeline", (77, 512))
    components = models.text_components(first, second) | {"vae": vae}
    folder = models.save_without_denoiser(material.folder / name, class_name, components)
    return _Pipeline(name, folder, lengths, side=64 if is_tiny else 1024)


def _check_float32(material: Material, pipelines: list[_Pipeline]) -> bool:
    raw = write_samples(material.folder / "pictures", shuffled_photos(_N_COMPARED), _N_COMPARED)
    steps = {name: step for pipeline in pipelines for name, step in pipeline.steps(precision="float32").items()}
    material.run(raw, "cpu", steps, device="cpu")
    verdicts = []
    # Flux's T5 alone takes 19 GB in float32, so at the real sizes each step has the device to itself.
    for together in [steps] if material.is_tiny else [{name: step} for name, step in steps.items()]:
        material.run(raw, "device", together)
        verdicts += _compare_fields(material.folder / "device", values.FLOAT32)
    return all(verdicts)


def _check_and_time_bfloat16(material: Material, pipeline: _Pipeline) -> bool:
    """The timed shards begin with the samples that the CPU has encoded."""
    device, sizes = material.device, buckets_around(pipeline.side)
    picture_rate = bare_diffusion.vae(pipeline.folder / "vae", device, torch.bfloat16, sizes, _BARE_PICTURES)
    caption_rate = bare_diffusion.text_encoders(
        pipeline.folder, device, torch.bfloat16, pipeline.lengths, _BARE_CAPTIONS
    )
    torch.cuda.empty_cache()
    bare_rate = 1 / (1 / picture_rate + 1 / caption_rate)
    count = 4 if material.is_tiny else int(min(max(bare_rate * _SECONDS_OF_WORK, _FEWEST_TIMED), _MOST_TIMED))
    raw = write_samples(material.folder / f"{pipeline.name}-raw", shuffled_photos(count), count)
    steps = pipeline.steps(precision="bfloat16", dtype="float16")
    steps[f"{pipeline.name}_vae"]["compile"] = material.compile
    summary, _ = material.run(raw, "bfloat16", steps)
    verdicts = _compare_fields(material.folder / "bfloat16", values.BFLOAT16)
    ours = count / run_seconds(summary, material.folder / "bfloat16")
    print(f"  {pipeline.name}, both steps: {ours:,.1f}/s = {speed.against_bare(material, ours, bare_rate)}", flush=True)
    return all(verdicts)


def _compare_fields(output: Path, tolerance: float) -> list[bool]:
    return [values.compare(output, field, tolerance) for field in wdsproc.ShardDataset(output).info["fields"]]
