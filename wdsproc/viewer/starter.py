"""`wdsproc init`: a recipe that runs as it is, for the fields that a dataset has."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import yaml

from wdsproc import terminal
from wdsproc.errors import UsageError
from wdsproc.format.dataset.dataset import open_dataset
from wdsproc.format.dataset.discovery import shard_names, split_names
from wdsproc.format.samples import audio, codecs, picture_files, video
from wdsproc.format.samples.captions import caption_places
from wdsproc.format.samples.images import PendingPixels
from wdsproc.format.storage.addresses import PIPE, is_remote, local_path
from wdsproc.viewer.peek import peek
from wdsproc.viewer.recordings import Facts, in_words

_MODELS = {
    "frames": "facebook/dinov2-small",
    "text": "sentence-transformers/sentence-t5-base",
    "audio": "openai/whisper-tiny",
}
_STEP_NAMES = {"frames": "dino", "text": "t5", "audio": "whisper"}
_MOST_STEPS_OF_A_KIND = 3
_OWN_STEP = """\
  # mine:
  #   use: my_steps.py:embed    # def embed(batch): one result for each sample
  #   from: {}"""


def starter_recipe(address: str) -> str:
    recipe: dict[str, Any] = {"input": address, "output": "encoded"}
    if not (address.startswith(PIPE) or is_remote(address)):
        path = local_path(address)
        recipe["input"] = os.path.abspath(path)  # We cannot know where the recipe will be saved.
        if path.is_dir() and not shard_names(path) and (splits := split_names(path)):
            recipe["splits"], address = splits, str(path / splits[0])
    seen = peek(open_dataset(address).shards)
    if not seen.specs:
        raise UsageError(f"there are no samples in {address}")
    taken = {field.lower().partition(".")[0] for field in seen.specs}
    steps: dict[str, dict[str, str]] = {}
    for field, value in seen.examples.items():
        if seen.specs[field].count * 2 > seen.n_decoded:
            # Beside frame_0_mask.png, frame_*.png would stack the masks among the frames.
            is_too_wide = any(fnmatchcase(other, field) for other in seen.specs if other != field)
            pattern = field.replace("*", "*[0-9]") if is_too_wide else field
            for use, selector in _candidates(pattern, value, seen.recordings.get(field, [])):
                if sum(step["use"] == use for step in steps.values()) == _MOST_STEPS_OF_A_KIND:
                    break
                names = (f"{_STEP_NAMES[use]}{f'-{number}' if number > 1 else ''}" for number in range(1, 1000))
                name = next(name for name in names if name not in taken and name not in steps)
                steps[name] = {"use": use, "from": selector, "model": _MODELS[use]}
    rows = (
        (field, spec["dtype"] or "mixed", terminal.shape(spec["shape"]) + in_words(spec.get("recording", {})))
        for field, spec in seen.declarations({}).items()
    )
    return "\n".join(
        [
            "# Fields in the first samples:",
            *(f"#{line}" for line in terminal.table(rows)),
            "# Paths are relative to this file. Try it with: wdsproc run RECIPE --try 8",
            _dump(recipe),
            _dump({"steps": steps}) if steps else "steps:",
            _OWN_STEP.format(terminal.printable(next(iter(seen.specs))).replace("\n", " ")),
        ]
    )


def _candidates(field: str, value: Any, recordings: list[Facts]) -> Iterator[tuple[str, str]]:
    """Pairs of a built-in step and a selector that suits it. A video's sound gets none, since many have no sound."""
    is_picture = isinstance(value, PendingPixels) or (isinstance(value, bytes) and picture_files.is_picture(value))
    is_sound = bool(recordings) and not any("width" in facts for facts in recordings)
    if is_sound or codecs.extension(field) in audio.EXTENSIONS:
        yield "audio", field
    elif is_picture or codecs.extension(field) in video.EXTENSIONS:
        yield "frames", field
    else:
        yield from (("text", field + place) for place, _ in caption_places(value))


def _dump(value: dict[str, Any]) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=10_000).rstrip()
