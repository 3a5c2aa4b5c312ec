"""Commands that write a new dataset."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from wdsproc.cli.common import Shards, show
from wdsproc.errors import UsageError, require_extra
from wdsproc.ranges import parse_ranges
from wdsproc.terminal import parse_size

if TYPE_CHECKING:
    from wdsproc.convert.writer import ShardLimits

pack = Typer(help="Turn another layout into shards.", no_args_is_help=True, rich_markup_mode=None)

Output = Annotated[str, Argument(metavar="OUT", help="A new or empty folder.")]
MaxSamples = Annotated[int, Option(min=1, help="Samples in a shard, at most.")]
MaxSize = Annotated[str, Option(metavar="SIZE", help="Size of a shard, at most, such as 500MB or 2GiB.")]


@pack.command()
def folder(
    sources: Annotated[list[Path], Argument(help="Folders of loose files.")],
    output: Output,
    labels: Annotated[bool, Option("--labels", help="Number each file's class after its top folder, as cls.")] = False,
    last_dot: Annotated[bool, Option("--last-dot", help="A stem ends at the last dot, as in cat.0.jpg.")] = False,
    max_samples: MaxSamples = 10_000,
    max_size: MaxSize = "1GB",
) -> None:
    """Pack loose files. Those with one stem, such as a.jpg and a.txt, are one sample."""
    from wdsproc.convert.folder.pack import pack_folder
    from wdsproc.format.storage.addresses import local_path

    for packed in pack_folder(sources, local_path(output), _limits(max_samples, max_size), labels, last_dot):
        show(packed)


@pack.command()
def table(
    sources: Annotated[list[str], Argument(help="Parquet, CSV, TSV or JSON Lines files, or folders of them.")],
    output: Annotated[str, Argument(metavar="OUT", help="A new folder; with splits, it gets one for each.")],
    key: Annotated[str | None, Option(metavar="COLUMN", help="The samples' keys. Default: the row's number.")] = None,
    files: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Paths of files to pack. Repeat it for more columns.")
    ] = None,
    root: Annotated[
        Path | None,
        Option(metavar="DIR", help="Paths start here, and must stay under it. Default: the table's folder."),
    ] = None,
    max_samples: MaxSamples = 10_000,
    max_size: MaxSize = "1GB",
) -> None:
    """Pack the rows of a table. Pictures, audio and files become fields, and the other columns go to json."""
    from wdsproc.convert.table.pack import TableOptions, pack_table
    from wdsproc.format.storage.addresses import local_path

    for source in sources:
        local_path(source)  # This refuses a URL, which `Path` would turn into a file that does not exist.
    options = TableOptions(key, files or (), root)
    for packed in pack_table(list(map(Path, sources)), local_path(output), _limits(max_samples, max_size), options):
        show(packed)


@pack.command()
def motion(
    sources: Annotated[list[Path], Argument(help="HumanML3D-272, BABEL-272 or BABEL-stream folders.")],
    output: Annotated[str, Argument(metavar="OUT", help="Gets a new folder for each split.")],
    min_frames: Annotated[
        int | None, Option(min=1, help="Leave out shorter clips. Default: 40 for HumanML3D, else 1.")
    ] = None,
    max_samples: MaxSamples = 2000,
    max_size: MaxSize = "1GB",
) -> None:
    """Pack motion clips with their captions."""
    from wdsproc.convert.motion.pack import pack_motion
    from wdsproc.format.storage.addresses import local_path

    for packed in pack_motion(sources, local_path(output), _limits(max_samples, max_size), min_frames):
        show(packed)


@pack.command()
def videos(
    sources: Annotated[list[Path], Argument(help="Folders laid out as [<split>/][<class>/]<video>.")],
    output: Annotated[str, Argument(metavar="OUT", help="A new folder; with splits, it gets one for each.")],
    max_samples: MaxSamples = 1000,
    max_size: MaxSize = "1GB",
) -> None:
    """Pack videos: each a folder of numbered frames, or a file."""
    from wdsproc.convert.pack_videos import pack_videos
    from wdsproc.format.storage.addresses import local_path

    for packed in pack_videos(sources, local_path(output), _limits(max_samples, max_size)):
        show(packed)


@pack.command()
def lerobot(
    sources: Annotated[list[Path], Argument(help="LeRobot datasets: v2.0, v2.1 or v3.0.")],
    output: Output,
    unit: Annotated[Literal["frame", "episode"], Option(help="What a sample is.")] = "frame",
    horizon: Annotated[int | None, Option(min=1, help="Actions in a chunk. Default: one second's.")] = None,
    delta_timestamps: Annotated[
        list[str] | None, Option(metavar="FEATURE=S,S,...", help="A window, in seconds. Repeat it, or give JSON.")
    ] = None,
    episodes: Annotated[str | None, Option(help="Only these, such as 0:40,45.")] = None,
    no_video: Annotated[bool, Option("--no-video", help="Leave the pictures out.")] = False,
    tolerance: Annotated[float, Option(min=0, help="Seconds that a picture may be off its timestamp.")] = 1e-4,
    quality: Annotated[int, Option(min=1, max=100, help="Of the JPEGs that are taken from videos.")] = 95,
    max_samples: MaxSamples = 10_000,
    max_size: MaxSize = "1GB",
) -> None:
    """Pack robot episodes, with a chunk of actions for each frame."""
    require_extra("lerobot", "pyarrow", *["av"] * (not no_video))
    from wdsproc.convert.lerobot.pack import LeRobotOptions, pack_lerobot
    from wdsproc.format.storage.addresses import local_path

    try:
        chosen = None if episodes is None else parse_ranges(episodes)
    except ValueError as error:
        raise UsageError(f"--episodes: {error}") from None
    windows = {feature: seconds for text in delta_timestamps or [] for feature, seconds in _windows(text).items()}
    options = LeRobotOptions(unit == "episode", horizon, windows, chosen, not no_video, tolerance, quality)
    show(pack_lerobot(sources, local_path(output), _limits(max_samples, max_size), options))


def reshard(
    shards: Shards,
    output: Output,
    max_samples: MaxSamples = 10_000,
    max_size: MaxSize = "1GB",
    shuffle: Annotated[int | None, Option(min=0, metavar="SEED", help="Shuffle all samples.")] = None,
    scratch: Annotated[Path | None, Option(help="Room for one copy of the data. Default: inside OUT.")] = None,
) -> None:
    """Cut a dataset into shards of another size, and perhaps shuffle it."""
    from wdsproc.convert.reshard import reshard
    from wdsproc.convert.writer import describe_written
    from wdsproc.format.storage.addresses import local_path

    folder = local_path(output)
    show(describe_written(folder, reshard(shards, folder, _limits(max_samples, max_size), shuffle, scratch)))


def _windows(text: str) -> dict[str, list[float]]:
    from pydantic import FiniteFloat, TypeAdapter

    feature, _, seconds = text.partition("=")
    try:
        given = json.loads(text) if text.lstrip().startswith("{") else {feature: seconds.split(",")}
        if all((windows := TypeAdapter(dict[str, list[FiniteFloat]]).validate_python(given)).values()):
            return windows
    except ValueError:
        pass
    raise UsageError(f"--delta-timestamps takes observation.state=-0.1,0 or the same as a JSON object, not '{text}'")


def _limits(max_samples: int, max_size: str) -> "ShardLimits":
    from wdsproc.convert.writer import ShardLimits

    if (max_bytes := parse_size(max_size)) is None:
        raise UsageError(f"--max-size takes a size such as 500MB or 2GiB, not '{max_size}'")
    return ShardLimits(max_samples, max_bytes)
