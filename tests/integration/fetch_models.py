"""Put the demo's models into the cache, before the tests lose the network."""

from pathlib import Path

from wdsproc.models.transfer import Device
from wdsproc.steps import BUILT_IN
from wdsproc.steps.pins import Pins

if __name__ == "__main__":
    for use, model in (("frames", "facebook/dinov2-small"), ("text", "sentence-transformers/sentence-t5-base")):
        step = BUILT_IN[use].model_validate({"use": use, "from": "x", "model": model}, context={"folder": Path()})
        step.settled(Pins({})).load(Device("cpu"))
