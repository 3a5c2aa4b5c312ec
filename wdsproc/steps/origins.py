"""Whether embeddings come from the same model, going by the steps' entries in `dataset_info.json`."""

from collections.abc import Sequence
from typing import Any

from wdsproc.errors import UsageError

Entry = dict[str, Any]


def require_same_model(theirs: Entry | None, ours: Sequence[Entry], what: str) -> None:
    """Refuse to compare embeddings of different models. Those of no recorded step go only with others like them."""
    entries: list[Entry | None] = list(ours) if ours else [None]
    for entry in entries:
        if _model(entry) != _model(theirs):
            raise UsageError(
                f"{what} is from other weights or options than the embeddings here: "
                f"{_name(theirs)}, not {_name(entry)}. Make it again from these embeddings"
            )


def require_same_space(first: Entry, second: Entry, what: str) -> None:
    """Refuse embeddings of different weights or layers. Unlike `require_same_model`, it allows different steps."""
    if _space(first) != _space(second):
        raise UsageError(
            f"{what} are embeddings of two different spaces, so their cosine would mean nothing: "
            f"{_name(first)} and {_name(second)}. Make both with the same `model` and `revision`, and from the same "
            "layer. To compare a picture with a caption, use a CLIP or SigLIP model for `frames` and for `text`"
        )


def _space(entry: Entry) -> object:
    """Return a value that is equal for two steps whose embeddings lie in the same space."""
    options = entry["options"]
    weights = [entry.get(name) for name in ("revision", "weights_xxh3_128", "xirl", "unpadded")]
    weights.append(options.get("untrained", False))
    # Patches and tokens come before the projection into the space that pictures and captions share.
    return weights, options.get("features") == "patches", options.get("output") == "tokens", options.get("layer")


def _model(entry: Entry | None) -> object:
    """Return a value that is equal for steps with the same model. For `frames`, stride and dtype do not count."""
    if entry is None:
        return None
    if entry["use"] != "frames":
        return entry["key"]
    options = [entry["options"][name] for name in ("size", "features", "untrained")]
    options.append(entry["options"].get("normalize", False))  # Older outputs do not record it.
    return options, [entry.get(name) for name in ("revision", "weights_xxh3_128", "xirl")]


def _name(entry: Entry | None) -> str:
    if entry is None:
        return "no recorded step"
    model = entry["options"].get("checkpoint") or entry["options"].get("model") or entry["use"]
    return f"{model} (key {entry['key'][:8]})"
