"""Commands that turn a field into other files."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from wdsproc.cli.common import From, Shards, selector, show
from wdsproc.errors import UsageError

export = Typer(help="Write a field as the files that other code reads.", no_args_is_help=True, rich_markup_mode=None)

File = Annotated[Path, Argument(metavar="OUT.npy")]


@export.command()
def latents(
    shards: Shards,
    output: Annotated[Path, Argument(metavar="OUT", help="A new or empty folder.")],
    field: From,
    source: Annotated[str | None, Option(help="Only the samples with this `source` in meta.json.")] = None,
) -> None:
    """A file <id>.npy for each sample, and the end latent beside their folder."""
    from wdsproc.convert.export import export_latents

    show(export_latents(shards, output.resolve(), selector(field), source))


@export.command()
def text_embeddings(
    shards: Shards,
    output: File,
    field: From,
    captions: Annotated[str | None, Option(metavar="SELECTOR", help="Default: what the step read.")] = None,
) -> None:
    """A pickled dict from each caption's SHA-256 to its embedding."""
    from wdsproc.convert.export import export_text_embeddings

    show(export_text_embeddings(shards, _npy_file(output), selector(field), captions))


@export.command()
def matrix(shards: Shards, output: File, field: From) -> None:
    """Any field as one array, with its keys in OUT.keys.txt."""
    from wdsproc.convert.export import export_matrix

    show(export_matrix(shards, _npy_file(output), selector(field)))


def _npy_file(path: Path) -> Path:
    """This also keeps a shard from being overwritten when OUT is forgotten."""
    if path.suffix != ".npy" or path.is_dir():
        raise UsageError(f"OUT must be a file whose name ends in .npy, not {path}")
    return path.absolute()
