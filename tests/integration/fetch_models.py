"""Put the models of the demo and the tests into the cache, before the tests lose the network."""

from pathlib import Path

from wdsproc.models.transfer import Device
from wdsproc.steps import BUILT_IN
from wdsproc.steps.pins import Pins

SIGLIP = "google/siglip-base-patch16-224"
SDXL_VAE, SD_VAE = "stabilityai/sdxl-vae", "stabilityai/sd-vae-ft-mse"
STEPS = [
    {"use": "frames", "model": "facebook/dinov2-small"},
    {"use": "text", "model": "sentence-transformers/sentence-t5-base"},
    {"use": "frames", "model": SIGLIP},
    {"use": "text", "model": SIGLIP},
    {"use": "vae", "model": SDXL_VAE, "size": 64},
    {"use": "vae", "model": SD_VAE, "size": 64},
    {"use": "audio", "model": "openai/whisper-tiny"},
    {"use": "audio", "model": "kyutai/mimi"},
]

if __name__ == "__main__":
    for entry in STEPS:
        step = BUILT_IN[entry["use"]].model_validate(entry | {"from": "x"}, context={"folder": Path()})
        step.settled(Pins({})).load(Device("cpu"))
