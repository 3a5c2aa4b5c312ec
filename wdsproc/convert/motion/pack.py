"""`wdsproc pack motion`: clips and captions to shards, one output folder for each split."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from wdsproc.convert.files import sample_of_files
from wdsproc.convert.keys import claim_unique_key, key_in_source
from wdsproc.convert.motion.captions import Caption
from wdsproc.convert.motion.sources import SourceSplit, lines_of, read_source
from wdsproc.convert.writer import PackReport, ShardLimits, new_dataset, require_writable
from wdsproc.errors import SampleError, UsageError
from wdsproc.format.samples.arrays import NPY_HEADER_BYTES, describe_npy
from wdsproc.format.samples.sample import Sample
from wdsproc.models.motion import FPS, FRAMES_PER_LATENT, WIDTH, latent_rows, wrong_width
from wdsproc.terminal import Progress


@dataclass
class _Clip:
    id: str
    source: str
    path: Path
    captions: list[Caption]


@dataclass
class PackedSplit(PackReport):
    """The report of one split, with the clips that go into it."""

    clips: list[_Clip] = field(default_factory=list)


def pack_motion(
    sources: Sequence[Path], output: Path, limits: ShardLimits, min_frames: int | None = None
) -> Iterator[PackedSplit]:
    """Write a dataset for each split, and yield its report. Every source is checked before anything is written."""
    if len({source.resolve() for source in sources}) < len(sources):
        raise UsageError("a source is named twice. Name each one once")
    splits: dict[str, PackedSplit] = {}
    for part in chain.from_iterable(map(read_source, sources)):
        require_writable(output / part.split)
        _gather(part, min_frames or part.min_frames, splits.setdefault(part.split, PackedSplit(output / part.split)))
    for name, packed in splits.items():
        with new_dataset(packed.folder, limits) as writer, Progress(f"pack {name}") as progress:
            for done, (key, clip) in enumerate(zip(_keys(packed.clips), packed.clips, strict=True), 1):
                writer.add(_sample(key, clip))
                progress.update(done / len(packed.clips), done)
            packed.finish(writer, {"fps": FPS})
        yield packed


def _gather(part: SourceSplit, min_frames: int, packed: PackedSplit) -> None:
    """Add a source split's usable clips to `packed`, and record why the others are left out."""
    seen = set()
    for id in part.ids:
        name, path, texts = f"{part.source}/{id}", part.clips / f"{id}.npy", part.texts / f"{id}.txt"
        if id in seen:
            packed.problems["ids listed again"].append(name)
        elif "/" in id or not path.is_file():
            packed.problems["ids with no clip"].append(name)
        elif (frames := _count_frames(path)) is None:
            packed.problems["unreadable clips"].append(name)
        elif frames < min_frames:
            packed.problems["clips under --min-frames"].append(name)
        else:
            captions = list(_captions(part, texts, frames, name, packed)) if texts.is_file() else []
            if not captions:
                packed.problems["clips packed without a caption"].append(name)
            packed.clips.append(_Clip(id, part.source, path, captions))
        seen.add(id)


def _count_frames(path: Path) -> int | None:
    """Read a clip's length from its header. Return None if the file is damaged or truncated."""
    with path.open("rb") as file:
        beginning = file.read(NPY_HEADER_BYTES)
    try:
        dtype, shape, header_bytes = describe_npy(beginning)
    except (SampleError, ValueError, IndexError):
        return None
    if len(shape) != 2:
        raise UsageError(f"{path} has shape {shape}, and a clip is (T, {WIDTH}). Move it out of that folder")
    if shape[1] != WIDTH:
        raise UsageError(f"{path} {wrong_width(shape[1])}")
    return shape[0] if path.stat().st_size >= header_bytes + math.prod(shape) * np.dtype(dtype).itemsize else None


def _captions(part: SourceSplit, path: Path, frames: int, name: str, packed: PackedSplit) -> Iterator[Caption]:
    for line in lines_of(path):
        try:
            caption = part.parse(line)
        except SampleError as error:
            packed.problems["unusable caption lines"].append(f"{name}: {error}: {line}")
            continue
        if latent_rows(caption["start"], caption["end"], frames // FRAMES_PER_LATENT + 1):
            yield caption
        else:
            span = f"{caption['start']:g} to {caption['end']:g} s of {frames / FPS:.1f} s"
            packed.problems["unusable spans"].append(f"{name}: {span}: {caption['caption']}")


def _keys(clips: Sequence[_Clip]) -> Iterator[str]:
    """Yield each clip's key: its id, or `<source>-<id>` if an earlier clip has that id or it cannot be a key."""
    taken = {clip.id for clip in clips}  # A made-up key must not take the id of a later clip.
    earlier_ids = set()
    for clip in clips:
        if clip.id in earlier_ids or "." in clip.id or clip.id.startswith("__"):
            yield claim_unique_key(key_in_source(clip.source, clip.id), taken)
        else:
            yield clip.id
        earlier_ids.add(clip.id)


def _sample(key: str, clip: _Clip) -> Sample:
    described = {"captions.json": clip.captions, "meta.json": {"id": clip.id, "source": clip.source}}
    members = {name: json.dumps(value).encode() for name, value in described.items()}
    return Sample.from_bytes(key, members) + sample_of_files(key, [("motion.npy", str(clip.path))])
