"""Load the very model that a dataset records for a field, to embed something new beside it."""

from pathlib import Path
from typing import Any

import numpy as np

from wdsproc.errors import UsageError
from wdsproc.models.tokens import TOWERS
from wdsproc.models.transfer import Device
from wdsproc.steps import BUILT_IN
from wdsproc.steps.base import Step
from wdsproc.steps.encoder import Encoder, Result
from wdsproc.steps.origins import Entry, require_same_model
from wdsproc.steps.pins import Pins
from wdsproc.steps.pretrained import PretrainedStep


def load_recorded(entry: Entry, device: str = "cpu", **moved: Any) -> Encoder:
    return recorded_step(entry, device, **moved).load(Device.named(device))


def embed_text(entry: Entry, text: str) -> np.ndarray:
    """With a text model, or with the text tower of the model that embedded some pictures."""
    if entry["use"] == "text":
        (outcome,) = load_recorded(entry)([[text]], 1)
        if not isinstance(outcome, Result):
            raise UsageError(f"the text cannot be embedded: {outcome}")
        return np.asarray(outcome.outputs[""])
    if entry["use"] != "frames" or "xirl" in entry or entry["options"]["features"] != "global":
        raise UsageError("this field's model takes no text, so search it by --key")
    step = recorded_step(entry)
    assert isinstance(step, PretrainedStep)
    if (step.read_json("config.json") or {}).get("model_type") not in TOWERS:
        raise UsageError(f"{step.model} takes no text, so search this field by --key")
    from wdsproc.models.text_towers import embed_with_text_tower

    return embed_with_text_tower(step.model, step.revision, text)


def recorded_step(entry: Entry, device: str = "cpu", **moved: Any) -> Step:
    """`moved` replaces options that name files. bfloat16 is slow on a CPU, so there it is float32."""
    precision = "float32" if device == "cpu" else entry["precision"]
    options = (
        entry["options"] | moved | {"use": entry["use"], "precision": precision, "revision": entry.get("revision")}
    )
    pins = Pins({}, earlier_steps=[] if "pictures" in entry else [entry])
    try:
        step = BUILT_IN[entry["use"]].model_validate(options, context={"folder": Path.cwd()}).settled(pins)
    except ValueError:
        raise UsageError(f"the model {options['model']} is no longer there") from None
    found = step.provenance(pins) | {"key": entry["key"]}
    if found.get("weights_xxh3_128") != entry.get("weights_xxh3_128"):
        raise UsageError(f"{step.title} does not have the weights and config that made this field")
    require_same_model(entry, [found], "the recorded field")
    return step
