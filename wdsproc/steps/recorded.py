"""Load the very model that a dataset records for a field, to embed something new beside it."""

from pathlib import Path
from typing import Any

from wdsproc.errors import UsageError
from wdsproc.steps import BUILT_IN
from wdsproc.steps.base import Encoder
from wdsproc.steps.origins import Entry, require_same_model
from wdsproc.steps.pins import Pins


def load_recorded(entry: Entry, device: str = "cpu", **moved: Any) -> Encoder:
    """`moved` replaces options that name files. bfloat16 is slow on a CPU, so there it is float32."""
    precision = "float32" if device == "cpu" else entry["precision"]
    options = (
        entry["options"] | moved | {"use": entry["use"], "precision": precision, "revision": entry.get("revision")}
    )
    pins = Pins({})
    try:
        step = BUILT_IN[entry["use"]].model_validate(options, context={"folder": Path.cwd()}).settled(pins)
    except ValueError:
        raise UsageError(f"the model {options['model']} is not there. Say where it is now") from None
    found = step.provenance(pins) | {"key": entry["key"]}
    if found.get("weights_xxh3_128") != entry.get("weights_xxh3_128"):
        raise UsageError(f"{step.title} no longer has the weights that made these embeddings")
    require_same_model(entry, [found], "the recorded field")
    return step.load(device)
