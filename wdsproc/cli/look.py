"""Commands that look at a dataset."""

import json
from typing import Annotated

from typer import Argument, Exit, Option

from wdsproc.cli.common import Shards, show
from wdsproc.terminal import count


def init(shards: Annotated[str, Argument(help="A folder, file, glob, brace pattern or pipe:COMMAND.")]) -> None:
    """Print a starter recipe for the fields found."""
    from wdsproc.viewer.starter import starter_recipe

    print(starter_recipe(shards))


def inspect(
    shards: Shards,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    all_rejected: Annotated[bool, Option("--all-rejected", help="List every rejected sample, not 20.")] = False,
) -> None:
    """Show a dataset's fields, counts and rejected samples."""
    from wdsproc.viewer.overview import overview, overview_lines

    found = overview(shards, None) if all_rejected else overview(shards)
    show(json.dumps(found, indent=2) if as_json else "\n".join(overview_lines(found)))


def verify(
    shards: Shards,
    repair: Annotated[bool, Option("--repair", help="Mark bad shards, so that the next run remakes them.")] = False,
) -> None:
    """Check checksums, counts, fields and values. Exits 1 if a shard is bad."""
    from wdsproc.analysis.verify import mark_for_repair, verify

    verdict = verify(shards)
    show(verdict)
    if repair and verdict.repairable:
        mark_for_repair(verdict.repairable)
        show(f"Marked {count(len(verdict.repairable), 'shard')} for repair. Run the recipe again.")
    if verdict.problems:
        raise Exit(1)
