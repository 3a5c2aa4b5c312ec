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

pack = Typer(
    help="Pack files, tables, videos, motion clips or robot episodes into shards.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Output = Annotated[str, Argument(metavar="OUT", help="The folder to write. It must be new or empty.")]
SplitOutput = Annotated[
    str, Argument(metavar="OUT", help="The folder to write. If there are splits, each gets a new folder inside it.")
]
MaxSamples = Annotated[int, Option(min=1, help="Put at most this many samples in a shard.")]
MaxSize = Annotated[str, Option(metavar="SIZE", help="Make a shard at most this large, such as 500MB or 2GiB.")]


@pack.command()
def folder(
    sources: Annotated[list[Path], Argument(help="The folders that hold the files.")],
    output: Output,
    labels: Annotated[
        bool, Option("--labels", help="Take each sample's class from its top folder, and store its number as cls.")
    ] = False,
    last_dot: Annotated[
        bool,
        Option("--last-dot", help="End a file's stem at its last dot and not its first, for names like cat.0.jpg."),
    ] = False,
    max_samples: MaxSamples = 10_000,
    max_size: MaxSize = "1GB",
) -> None:
    """Pack a folder of files into shards.

    Files with the same stem, such as a.jpg and a.txt, become one sample.
    """
    from wdsproc.convert.folder.pack import pack_folder
    from wdsproc.format.storage.addresses import local_path

    for packed in pack_folder(sources, local_path(output), _limits(max_samples, max_size), labels, last_dot):
        show(packed)


@pack.command()
def table(
    sources: Annotated[list[str], Argument(help="The Parquet, CSV, TSV or JSON Lines files, or folders of them.")],
    output: SplitOutput,
    key: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Take the samples' keys from this column. The default is the row's number."),
    ] = None,
    files: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Pack the files whose paths are in this column. You can repeat this option."),
    ] = None,
    root: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="The paths of --files start at this folder, and must stay under it. "
            "The default is the table's folder.",
        ),
    ] = None,
    max_samples: MaxSamples = 10_000,
    max_size: MaxSize = "1GB",
) -> None:
    """Pack the rows of a table into shards.

    Each row becomes a sample. Its pictures, audio and files become fields, and its other columns go into the field
    json.
    """
    from wdsproc.convert.table.pack import TableOptions, pack_table
    from wdsproc.format.storage.addresses import local_path

    for source in sources:
        local_path(source)  # This refuses a URL, which `Path` would turn into a file that does not exist.
    options = TableOptions(key, files or (), root)
    for packed in pack_table(list(map(Path, sources)), local_path(output), _limits(max_samples, max_size), options):
        show(packed)


@pack.command()
def motion(
    sources: Annotated[list[Path], Argument(help="The folders of HumanML3D-272, BABEL-272 or BABEL-stream.")],
    output: SplitOutput,
    min_frames: Annotated[
        int | None,
        Option(min=1, help="Leave out clips with fewer frames. The default is 40 for HumanML3D, and otherwise 1."),
    ] = None,
    max_samples: MaxSamples = 2000,
    max_size: MaxSize = "1GB",
) -> None:
    """Pack motion clips and their captions into shards."""
    from wdsproc.convert.motion.pack import pack_motion
    from wdsproc.format.storage.addresses import local_path

    for packed in pack_motion(sources, local_path(output), _limits(max_samples, max_size), min_frames):
        show(packed)


@pack.command()
def videos(
    sources: Annotated[list[Path], Argument(help="The folders of videos, laid out as [<split>/][<class>/]<video>.")],
    output: SplitOutput,
    max_samples: MaxSamples = 1000,
    max_size: MaxSize = "1GB",
) -> None:
    """Pack videos into shards.

    A video is either a video file or a folder of numbered frames.
    """
    from wdsproc.convert.pack_videos import pack_videos
    from wdsproc.format.storage.addresses import local_path

    for packed in pack_videos(sources, local_path(output), _limits(max_samples, max_size)):
        show(packed)


@pack.command()
def lerobot(
    sources: Annotated[list[Path], Argument(help="The folders of LeRobot datasets, in format v2.0, v2.1 or v3.0.")],
    output: Output,
    unit: Annotated[
        Literal["frame", "episode"], Option(help="Make a sample of each frame, or of each episode.")
    ] = "frame",
    horizon: Annotated[
        int | None,
        Option(min=1, help="Put this many actions in a frame's chunk. The default is one second of actions."),
    ] = None,
    delta_timestamps: Annotated[
        list[str] | None,
        Option(
            metavar="FEATURE=S,S,...",
            help="Store a feature at these offsets from each frame, in seconds. "
            "Repeat the option for more features, or give a JSON object.",
        ),
    ] = None,
    episodes: Annotated[str | None, Option(help="Pack only these episodes, such as 0:40,45.")] = None,
    no_video: Annotated[bool, Option("--no-video", help="Leave the pictures out.")] = False,
    tolerance: Annotated[
        float, Option(min=0, help="Accept a video frame that is up to this many seconds from its timestamp.")
    ] = 1e-4,
    quality: Annotated[int, Option(min=1, max=100, help="Store the frames of videos as JPEGs of this quality.")] = 95,
    max_samples: MaxSamples = 10_000,
    max_size: MaxSize = "1GB",
) -> None:
    """Pack LeRobot episodes into shards.

    By default, each frame becomes a sample, together with the chunk of actions that begins there.
    """
    if not no_video:
        require_extra("lerobot", "av")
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
    shuffle: Annotated[int | None, Option(min=0, metavar="SEED", help="Shuffle all samples, with this seed.")] = None,
    scratch: Annotated[
        Path | None, Option(help="Keep temporary files, up to one copy of the data, in this folder and not inside OUT.")
    ] = None,
) -> None:
    """Copy a dataset into shards of another size.

    With --shuffle, the samples are also shuffled across all shards.
    """
    from wdsproc.convert.reshard import reshard
    from wdsproc.convert.writer import describe_written
    from wdsproc.format.storage.addresses import local_path

    folder = local_path(output)
    show(describe_written(folder, reshard(shards, folder, _limits(max_samples, max_size), shuffle, scratch)))


def _windows(text: str) -> dict[str, list[float]]:
    """Parse one --delta-timestamps into each feature's offsets in seconds."""
    from pydantic import FiniteFloat, TypeAdapter

    feature, _, seconds = text.partition("=")
    try:
        given = json.loads(text) if text.lstrip().startswith("{") else {feature: seconds.split(",")}
        windows = TypeAdapter(dict[str, list[FiniteFloat]]).validate_python(given)
        if all(windows.values()):
            return windows
    except ValueError:
        pass
    raise UsageError(f"--delta-timestamps takes observation.state=-0.1,0 or the same as a JSON object, not '{text}'")


def _limits(max_samples: int, max_size: str) -> "ShardLimits":
    from wdsproc.convert.writer import ShardLimits

    if (max_bytes := parse_size(max_size)) is None:
        raise UsageError(f"--max-size takes a size such as 500MB or 2GiB, not '{max_size}'")
    return ShardLimits(max_samples, max_bytes)
