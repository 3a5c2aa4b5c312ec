"""The layouts of HumanML3D-272, BABEL-272 and BABEL-stream folders."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from wdsproc.convert.files import folder_name
from wdsproc.convert.motion.captions import Caption, parse_clip_line, parse_stream_line
from wdsproc.errors import UsageError
from wdsproc.format.samples.sample import numeric_order
from wdsproc.format.storage.atomic import read_text

_HUMANML3D_MIN_FRAMES = 40


@dataclass
class SourceSplit:
    """One split of one source folder: the ids that it lists, where their files are, and how to read them."""

    source: str
    split: str
    ids: list[str]
    clips: Path
    texts: Path
    parse: Callable[[str], Caption]
    min_frames: int


def read_source(folder: Path) -> list[SourceSplit]:
    name = folder_name(folder)
    if (folder / "motion_data").is_dir() and (lists := sorted(folder.glob("split/[!.]*.txt"))):
        is_babel = (folder / "t2m_babel_mean_std").exists() or name.lower().startswith("babel")
        least = 1 if is_babel else _HUMANML3D_MIN_FRAMES
        return [
            SourceSplit(
                name, path.stem, lines_of(path), folder / "motion_data", folder / "texts", parse_clip_line, least
            )
            for path in lists
        ]
    if streams := sorted(folder.glob("[!.]*_stream/")):
        return [_stream_split(name, clips) for clips in streams]
    raise UsageError(
        f"{folder} is not a motion dataset: it has neither motion_data/ with split/*.txt, nor train_stream/. "
        "If it holds zip files, unpack them first"
    )


def lines_of(path: Path) -> list[str]:
    return [stripped for line in read_text(path).split("\n") if (stripped := line.strip())]


def _stream_split(source: str, clips: Path) -> SourceSplit:
    texts = clips.with_name(f"{clips.name}_text")
    ids = {path.stem for path in (*clips.glob("[!.]*.npy"), *texts.glob("[!.]*.txt"))}
    split = clips.name.removesuffix("_stream")
    return SourceSplit(source, split, sorted(ids, key=numeric_order), clips, texts, parse_stream_line, 1)
