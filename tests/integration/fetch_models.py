"""Put the models of the demo and the tests into the cache, before the tests lose the network."""

from pathlib import Path

from wdsproc.models.transfer import Device
from wdsproc.steps import BUILT_IN
from wdsproc.steps.pins import Pins

SIGLIP = "google/siglip-base-patch16-224"
MODELS = [
    ("frames", "facebook/dinov2-small"),
    ("text", "sentence-transformers/sentence-t5-base"),
    ("frames", SIGLIP),
    ("text", SIGLIP),
]

if __name__ == "__main__":
    for use, model in MODELS:
        step = BUILT_IN[use].model_validate({"use": use, "from": "x", "model": model}, context={"folder": Path()})
        step.settled(Pins({})).load(Device("cpu"))
