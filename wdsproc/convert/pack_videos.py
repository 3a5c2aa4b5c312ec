"""`wdsproc pack videos`: folders of frames, or video files, to shards. Each split gets its own output folder."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from wdsproc.convert.files import SPLIT_NAMES, file_names, folder_name, sample_of_files
from wdsproc.convert.keys import claim_unique_key, key_in_class
from wdsproc.convert.writer import PackReport, ShardLimits, new_dataset, require_writable
from wdsproc.errors import UsageError, name_some
from wdsproc.format.samples import images, video
from wdsproc.format.samples.sample import Sample, numeric_order, repeated_field
from wdsproc.format.tar.grouping import skip_reason
from wdsproc.terminal import Progress


@dataclass
class _Video:
    source: Path
    parts: tuple[str, ...]  # Its path in the source: an optional split, an optional class, and its name.
    members: list[tuple[str, str]]  # The field and the path of each file.


def pack_videos(sources: Sequence[Path], output: Path, limits: ShardLimits) -> Iterator[PackReport]:
    """Write a dataset for each split, and yield its report."""
    strays: list[str] = []
    splits = defaultdict[str, list[tuple[str, _Video]]](list)
    for source in sources:
        found = list(_videos(source, output, strays))
        for (split, name), one in zip(_splits_and_classes(source, found), found, strict=True):
            splits[split].append((name, one))
    if "" in splits and len(splits) > 1:
        raise UsageError("some sources have folders for splits and some have none. Pack them apart")
    for split in splits:
        require_writable(output / split)
    for split, videos in sorted(splits.items()):
        videos.sort(key=lambda pair: (pair[0], numeric_order(pair[1].parts[-1])))
        report, keys = PackReport(output / split), set[str]()
        if strays:
            report.problems["files that belong to no video"], strays = strays, []
        with new_dataset(report.folder, limits) as writer, Progress(f"pack {split}".strip()) as progress:
            for name, one in videos:
                key = claim_unique_key(key_in_class(name, one.parts[-1]), keys)
                meta = json.dumps({"class": name, "video": one.parts[-1]}).encode()
                writer.add(sample_of_files(key, one.members) + Sample.from_bytes(key, {"meta.json": meta}))
                progress.update(len(keys) / len(videos), len(keys))
            report.finish(writer, {"classes": sorted({name for name, _ in videos})})
        yield report


def _videos(source: Path, output: Path, strays: list[str]) -> Iterator[_Video]:
    """Yield the videos of one source, and append the files that belong to no video to `strays`."""
    if not source.is_dir():
        raise UsageError(f"{source} is not a folder. Name the folder that holds the videos")
    folders = defaultdict[Path, list[Path]](list)
    for name in sorted(file_names(source, output), key=numeric_order):
        if not skip_reason(name):
            folders[Path(name).parent].append(source / name)
    parents = {parent for folder in folders for parent in folder.parents}
    for folder, files in folders.items():
        stems = {file.stem for file in files if _extension(file) in video.EXTENSIONS}
        frames = [file for file in files if _extension(file) in images.EXTENSIONS]
        # A folder of frames may also hold one video of them, and a folder of videos may hold a poster for each.
        n_numbered = sum(bool(re.search(r"\d", frame.stem)) for frame in frames)
        is_series = len(stems) < 2 and n_numbered > 2 * len(stems)
        if is_series and folder not in parents:
            _require_one_series(frames)
            if all(re.fullmatch(r"\d+\.\d+", frame.stem) for frame in frames):
                # These names are times in seconds, so 0.25 comes before 0.5.
                frames.sort(key=lambda frame: float(frame.stem))
            members = [(f"frame_{number:04d}.{_extension(file)}", str(file)) for number, file in enumerate(frames)]
            members += ((file.name, str(file)) for file in sorted(set(files) - set(frames)))
            yield _checked(_Video(source, folder.parts or (folder_name(source),), members))
            continue
        by_stem = defaultdict[str, list[Path]](list)
        for file in files:
            by_stem[file.stem].append(file)
        for stem, together in by_stem.items():
            if stem in stems:
                yield _checked(
                    _Video(source, (*folder.parts, stem), [(_extension(file), str(file)) for file in together])
                )
            else:
                strays += map(str, together)


def _require_one_series(frames: Sequence[Path]) -> None:
    """Refuse images whose names differ in more than a number, so that no thumbnail, mask or copy becomes a frame."""
    patterns = {re.sub(r"\d+", "0", frame.name.lower()): frame for frame in frames}
    if len(patterns) > 1 or len({tuple(numeric_order(frame.name)[0]) for frame in frames}) < len(frames):
        names = name_some(frame.name for frame in (patterns.values() if len(patterns) > 1 else frames))
        raise UsageError(f"the images in {frames[0].parent} are not one numbered series: {names}. Move the others")


def _checked(one: _Video) -> _Video:
    """Refuse two files for one field. The video's own meta.json is renamed, because the sample gets ours."""
    one.members = [("source_meta.json" if field.lower() == "meta.json" else field, path) for field, path in one.members]
    if repeated := repeated_field(tuple(field for field, _ in one.members)):
        raise UsageError(f"two files of {one.source.joinpath(*one.parts)} would both be {repeated}. Rename one")
    return one


def _splits_and_classes(source: Path, videos: Sequence[_Video]) -> list[tuple[str, str]]:
    """Work out each video's split and class from the depth of its path. Without splits, the split is ""."""
    by_depth = {len(one.parts): "/".join(one.parts) for one in videos}
    if len(by_depth) != 1 or max(by_depth) > 3:
        found = f"it has {' and '.join(by_depth.values())}" if videos else "it has no frames or video files"
        raise UsageError(f"{source} must be laid out as [<split>/][<class>/]<video>, and {found}")
    has_splits = 3 in by_depth or (2 in by_depth and all(one.parts[0].lower() in SPLIT_NAMES for one in videos))
    depth_with_class = 3 if has_splits else 2
    return [
        (
            one.parts[0] if has_splits else "",
            one.parts[-2] if len(one.parts) == depth_with_class else folder_name(source),
        )
        for one in videos
    ]


def _extension(file: Path) -> str:
    return file.suffix[1:].lower()
