"""Load the model that a dataset records for a field, to embed something new or to decode the field."""

import os
from pathlib import Path

import numpy as np

from wdsproc.errors import UsageError
from wdsproc.format.storage.addresses import Address
from wdsproc.models.tokens import TOWERS
from wdsproc.models.transfer import Device
from wdsproc.steps import BUILT_IN
from wdsproc.steps.base import Step
from wdsproc.steps.encoder import Encoder, Result
from wdsproc.steps.origins import Entry, require_same_model
from wdsproc.steps.pins import Pins
from wdsproc.steps.pretrained import PretrainedStep


def load_recorded(entry: Entry, device: str = "cpu", model: Address | None = None) -> Encoder:
    return recorded_step(entry, device, model).load(Device.named(device))


def embed_text(entry: Entry, text: str) -> np.ndarray:
    """Embed a text with the field's text model, or with the text tower of the model that embedded its pictures."""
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


def recorded_step(entry: Entry, device: str = "cpu", model: Address | None = None) -> Step:
    """Rebuild a step from its entry in `dataset_info.json`, and check that its model still has the same weights.

    `model` replaces the recorded model's folder. On a CPU the step computes in float32, because bfloat16 is slow there.
    """
    precision = "float32" if device == "cpu" else entry["precision"]
    options = entry["options"] | {"use": entry["use"], "precision": precision, "revision": entry.get("revision")}
    if model is not None:
        options |= _options_after_move(entry, model)
    # An entry without `pictures` is from an output that reads pictures as stored, which an earlier step implies.
    pins = Pins({}, earlier_steps=[] if "pictures" in entry else [entry])
    try:
        step = BUILT_IN[entry["use"]].model_validate(options, context={"folder": Path.cwd()}).settled(pins)
    except ValueError:
        if model is None:
            raise UsageError(
                f"the model {options['model']} is no longer there. "
                "If it has moved, put a link at its old place or, in Python, give its new folder as model=..."
            ) from None
        raise UsageError(
            f"{options['model']} cannot stand for the recorded model {entry['options']['model']}. "
            "Use model=... only for a model whose folder has moved, and give that folder"
        ) from None
    found = step.provenance(pins) | {"key": entry["key"]}
    if found.get("weights_xxh3_128") != entry.get("weights_xxh3_128"):
        raise UsageError(
            f"{step.title} does not have the weights and config that made this field. "
            "Put the original model back there or, in Python, give its folder as model=..."
        )
    require_same_model(entry, [found], "the recorded field")
    return step


def _options_after_move(entry: Entry, model: Address) -> dict[str, str]:
    """Point the options at the model's new folder. An XIRL checkpoint that was inside the folder moved with it."""
    moved = {"model": os.fspath(model)}
    checkpoint = entry["options"].get("checkpoint")
    if checkpoint and Path(checkpoint).parents[1] == Path(entry["options"]["model"]):
        moved["checkpoint"] = Path(checkpoint).name
    return moved
