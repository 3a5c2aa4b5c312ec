"""The `wdsproc` command."""

from typing import Annotated

import typer

from wdsproc.cli import analyse, convert, export, look, query, run
from wdsproc.cli.common import exit_on_error, show
from wdsproc.version import __version__

app = typer.Typer(
    help="`make` for training data: attach embeddings, latents and tokens to WebDataset shards.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run.run)
app.command()(look.init)
app.add_typer(convert.pack, name="pack")
app.command()(convert.reshard)
app.add_typer(analyse.fit, name="fit")
app.command()(analyse.goal)
app.command()(analyse.dedup)
app.add_typer(export.export, name="export")
app.command()(look.inspect)
app.command()(look.verify)
app.command()(look.search)
app.command()(query.query)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        show(f"wdsproc {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    with exit_on_error():
        app(prog_name="wdsproc")
