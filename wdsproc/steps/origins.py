"""Whether embeddings come from the same model, going by the steps' entries in `dataset_info.json`."""

from collections.abc import Sequence
from typing import Any

from wdsproc.errors import UsageError

Entry = dict[str, Any]


def require_same_model(theirs: Entry | None, ours: Sequence[Entry], what: str) -> None:
    """Embeddings that no step made can be compared only with others of that kind."""
    for entry in [*ours] if ours else (None,):
        if _model(entry) != _model(theirs):
            raise UsageError(
                f"{what} is from other weights or options than the embeddings here: "
                f"{_name(theirs)}, not {_name(entry)}. Make it again from these embeddings"
            )


def require_same_space(first: Entry, second: Entry, what: str) -> None:
    """Less strict than `require_same_model`: a cosine needs the same weights and layer, from whichever step."""
    if _space(first) != _space(second):
        raise UsageError(
            f"{what} are embeddings of two different spaces, so their cosine would mean nothing: "
            f"{_name(first)} and {_name(second)}. Make both with the same `model` and `revision`, and from the same "
            "layer. To compare a picture with a caption, use a CLIP or SigLIP model for `frames` and for `text`"
        )


def _space(entry: Entry) -> object:
    options = entry["options"]
    weights = [entry.get(name) for name in ("revision", "weights_xxh3_128", "xirl", "unpadded")]
    weights.append(options.get("untrained", False))
    # Patches and tokens come before the projection into the space that pictures and captions share.
    return weights, options.get("features") == "patches", options.get("output") == "tokens", options.get("layer")


def _model(entry: Entry | None) -> object:
    """Which frames were embedded, and how exactly they were stored, makes no other space."""
    if entry is None or entry["use"] != "frames":
        return entry and entry["key"]
    options = [entry["options"][name] for name in ("size", "features", "untrained")]
    options.append(entry["options"].get("normalize", False))  # Older outputs do not record it.
    return options, [entry.get(name) for name in ("revision", "weights_xxh3_128", "xirl")]


def _name(entry: Entry | None) -> str:
    if entry is None:
        return "no recorded step"
    model = entry["options"].get("checkpoint") or entry["options"].get("model") or entry["use"]
    return f"{model} (key {entry['key'][:8]})"
