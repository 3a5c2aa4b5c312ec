"""Commands that turn a field into other files."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from wdsproc.cli.common import From, Shards, selector, show
from wdsproc.errors import UsageError

export = Typer(help="Write a field as the files that other code reads.", no_args_is_help=True, rich_markup_mode=None)

File = Annotated[Path, Argument(metavar="OUT.npy", help="The file to write.")]


@export.command()
def latents(
    shards: Shards,
    output: Annotated[Path, Argument(metavar="OUT", help="The folder to write. It must be new or empty.")],
    field: From,
    source: Annotated[str | None, Option(help="Export only the samples whose meta.json has this `source`.")] = None,
) -> None:
    """Write a file <id>.npy for each sample.

    If the step recorded an end latent, that goes into a file beside OUT.
    """
    from wdsproc.convert.export import export_latents

    show(export_latents(shards, output.resolve(), selector(field), source))


@export.command()
def text_embeddings(
    shards: Shards,
    output: File,
    field: From,
    captions: Annotated[
        str | None,
        Option(
            metavar="SELECTOR", help="Read the captions from this field. The default is the one that the step read."
        ),
    ] = None,
) -> None:
    """Write a pickled dict of the captions' embeddings.

    Its keys are the SHA-256 hashes of the captions.
    """
    from wdsproc.convert.export import export_text_embeddings

    show(export_text_embeddings(shards, _npy_file(output), selector(field), captions))


@export.command()
def matrix(shards: Shards, output: File, field: From) -> None:
    """Write a field of all samples as one array.

    The key of each row goes into OUT.keys.txt.
    """
    from wdsproc.convert.export import export_matrix

    show(export_matrix(shards, _npy_file(output), selector(field)))


def _npy_file(path: Path) -> Path:
    """Require a name that ends in .npy, which also keeps a shard from being overwritten when OUT is forgotten."""
    if path.suffix != ".npy" or path.is_dir():
        raise UsageError(f"OUT must be a file whose name ends in .npy, not {path}")
    return path.absolute()
