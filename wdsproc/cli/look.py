"""Commands that look at a dataset."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from wdsproc.cli.common import From, Seed, Shards, selector, show
from wdsproc.errors import UsageError, require_extra
from wdsproc.terminal import table, warn

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def init(shards: Annotated[str, Argument(help="A folder, file, glob, brace pattern or pipe:COMMAND.")]) -> None:
    """Print a starter recipe for the fields found."""
    from wdsproc.viewer.starter import starter_recipe

    print(starter_recipe(shards))


def inspect(
    shards: Shards,
    key: Annotated[str | None, Option(help="Show this sample.")] = None,
    as_json: AsJson = False,
    all_rejected: Annotated[bool, Option("--all-rejected", help="List every rejected sample, not 20.")] = False,
    all_removed: Annotated[bool, Option("--all-removed", help="List every sample that dedup removed, not 20.")] = False,
    gif: Annotated[Path | None, Option(metavar="FILE", help="Draw the first sample, or the one of --key.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a report that needs no network.")] = None,
    samples: Annotated[int, Option(min=1, max=5000, help="How many the report draws.")] = 500,
    seed: Seed = 0,
) -> None:
    """Show a dataset's fields, counts, and rejected or removed samples."""
    from wdsproc.format.dataset.dataset import find_dataset
    from wdsproc.format.dataset.reading import find_sample, first_sample

    for path, suffixes in ((gif, (".gif",)), (html, (".html", ".htm"))):
        if path and path.suffix.lower() not in suffixes:  # This also keeps a shard from being overwritten.
            raise UsageError(f"the name of {path} must end in {suffixes[0]}")
    if html:
        require_extra("report", "jinja2", "plotly")
    sample = None
    if key is None:
        from wdsproc.viewer.overview import overview, overview_lines

        found = overview(shards, None if all_rejected else 20, None if all_removed else 20)
        lines = overview_lines(found)
    else:
        from wdsproc.viewer.one_sample import describe_sample, sample_lines

        sample, location = find_sample(find_dataset(shards), key)
        lines = sample_lines(found := describe_sample(sample, location))
    show(json.dumps(found, indent=2) if as_json else "\n".join(lines))
    if gif:
        from wdsproc.viewer.pictures import write_gif

        dataset = find_dataset(shards)
        warn(write_gif(gif, sample or first_sample(dataset), dataset.info))
    if html:
        from wdsproc.viewer.report.page import write_report

        warn(write_report(shards, html.absolute(), samples, seed))


def search(
    shards: Shards,
    field: From,
    text: Annotated[str | None, Option(help="Embed this with the field's own model.")] = None,
    key: Annotated[str | None, Option(help="Or start from this sample.")] = None,
    top: Annotated[int, Option(min=1, metavar="N")] = 10,
    as_json: AsJson = False,
) -> None:
    """Find the samples nearest to a text or to a sample, by cosine."""
    from wdsproc.analysis.search import search

    if (text is None) == (key is None):
        raise UsageError("give either --text or --key")
    matches = search(shards, selector(field), text, key, top)
    rows = ((f"{match.score:.4f}", match.key, match.shard, match.caption or "") for match in matches)
    lines = table([("score", "key", "shard", "caption"), *rows])
    show(json.dumps(list(map(vars, matches)), indent=2) if as_json else "\n".join(lines))


def verify(
    shards: Shards,
    repair: Annotated[bool, Option("--repair", help="Mark bad shards, so that the next run remakes them.")] = False,
) -> None:
    """Check checksums, counts, fields and values. Exits 1 if a shard is bad."""
    from wdsproc.analysis.verify import mark_for_repair, verify

    verdict = verify(shards)
    show(verdict)
    if repair and (verdict.repairable or verdict.bookkeeping):
        show(mark_for_repair(verdict))
    if not verdict.is_ok:
        raise Exit(1)
