"""`python -m gpu_check` exits 1 if a value is wrong or a fault is not survived. A missed speed is only reported."""

import argparse
import os
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers

from gpu_check import speed, values
from gpu_check.material import Material
from wdsproc.cli.common import exit_on_error
from wdsproc.engine.launch.devices import Devices

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
parser.add_argument("--tiny", action="store_true", help="small models and few samples, to test this script")
parser.add_argument("--compile", action="store_true", help="with `compile: true`, which takes minutes more")
parser.add_argument("--scratch", help="a folder with 20 GB free")
arguments = parser.parse_args()

with exit_on_error(), tempfile.TemporaryDirectory(prefix="wdsproc-check-", dir=arguments.scratch) as folder:
    started, device = time.monotonic(), Devices(arguments.device).labels[0]
    name = "the CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    versions = f"Python {sys.version.split()[0]}, torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"On {name} and {len(os.sched_getaffinity(0))} cores, with {versions}", flush=True)
    material = Material(Path(folder), device, arguments.tiny, arguments.compile)
    is_right = values.check(material)
    speed.measure(material)
    if find_spec("diffusers"):
        from gpu_check import diffusion

        is_right = diffusion.check_and_measure(material) and is_right
    else:
        print("NOT CHECKED: `vae` and `prompt`, which need diffusers. `make shards DEMO=diffusion` installs it")
    if find_spec("soxr"):
        from gpu_check import audio

        is_right = audio.check_and_measure(material) and is_right
    else:
        print("NOT CHECKED: `audio`, which needs soxr. `make shards` installs it")
    print(f"{'Passed' if is_right else 'FAILED'} in {time.monotonic() - started:.0f} s.")
sys.exit(not is_right)
