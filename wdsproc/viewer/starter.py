"""`wdsproc init`: a recipe that runs as it is, for the fields that a dataset has."""

import os
from collections import Counter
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
from wdsproc.viewer.peek import Peek, peek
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
    steps = _proposed_steps(seen)
    rows = (
        (field, spec["dtype"] or "mixed", terminal.shape(spec["shape"]) + in_words(spec.get("recording", {})))
        for field, spec in seen.declarations({}).items()
    )
    return "\n".join(
        [
            f"# Fields in the first {terminal.count(seen.n_decoded, 'sample')}:",
            *(f"#{line}" for line in terminal.table(rows)),
            "# Paths are relative to this file. Try it with: wdsproc run RECIPE --try 8",
            _dump(recipe),
            _dump({"steps": steps}) if steps else "steps:",
            _OWN_STEP.format(terminal.printable(next(iter(seen.specs))).replace("\n", " ")),
        ]
    )


def _proposed_steps(seen: Peek) -> dict[str, dict[str, str]]:
    """Only a field that most samples have gets a step, since a step rejects the samples that lack its field."""
    taken = {field.lower().partition(".")[0] for field in seen.specs}
    steps, n_proposed = {}, Counter[str]()
    for use, selector, n_samples in _with_formats_joined(seen):
        if n_samples * 2 > seen.n_decoded and n_proposed[use] < _MOST_STEPS_OF_A_KIND:
            n_proposed[use] += 1
            name = _free_name(_STEP_NAMES[use], taken)
            taken.add(name)
            steps[name] = {"use": use, "from": selector, "model": _MODELS[use]}
    return steps


def _with_formats_joined(seen: Peek) -> list[tuple[str, str, int]]:
    """Each candidate step, with its selector and the number of samples that have its field.

    Where some samples have `wav` and the others `mp3`, one step reads `wav;mp3`.
    """
    found: list[tuple[str, str, int]] = []
    formats_at: dict[str, int] = {}  # By step, the position in `found` of the entry that gathers such formats.
    for field, value in seen.examples.items():
        # Beside frame_0_mask.png, frame_*.png would stack the masks among the frames.
        is_too_wide = any(fnmatchcase(other, field) for other in seen.specs if other != field)
        pattern, n_samples = field.replace("*", "*[0-9]") if is_too_wide else field, seen.specs[field].count
        for use, selector in _candidates(pattern, value, seen.recordings.get(field, [])):
            is_format = selector == field and "." not in field
            if is_format and use in formats_at and found[formats_at[use]][2] + n_samples <= seen.n_decoded:
                _, formats, n_earlier = found[formats_at[use]]
                names = dict.fromkeys([*formats.lower().split(";"), field.lower()])
                found[formats_at[use]] = use, ";".join(names), n_earlier + n_samples
                continue
            if is_format:
                formats_at.setdefault(use, len(found))
            found.append((use, selector, n_samples))
    return found


def _free_name(wanted: str, taken: set[str]) -> str:
    """Such as `dino`, or else `dino-2`."""
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}-{number}"
    return name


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
