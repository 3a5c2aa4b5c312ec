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
    key: Annotated[str | None, Option(help="Show this sample. In a report, it comes first.")] = None,
    as_json: AsJson = False,
    all_rejected: Annotated[bool, Option("--all-rejected", help="List every rejected sample, not 20.")] = False,
    all_removed: Annotated[bool, Option("--all-removed", help="List every sample that dedup removed, not 20.")] = False,
    gif: Annotated[Path | None, Option(metavar="FILE", help="Draw the first sample, or the one of --key.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a report that needs no network.")] = None,
    samples: Annotated[int, Option(min=1, max=5000, help="How many samples the report draws at random.")] = 500,
    seed: Seed = 0,
    where: Annotated[
        str | None, Option(metavar="CONDITION", help="Report only on the samples that meet this SQL condition.")
    ] = None,
    dedup: Annotated[
        str | None, Option(metavar="OUT", help="The output of dedup on these shards. The report shows what it removed.")
    ] = None,
    against: Annotated[
        list[str] | None, Option(metavar="SHARDS", help="The shards that dedup was given as --against.")
    ] = None,
) -> None:
    """Show a dataset's fields, counts, and rejected or removed samples."""
    from wdsproc.format.dataset.dataset import find_dataset
    from wdsproc.format.dataset.reading import find_sample, first_sample
    from wdsproc.viewer.left_out import removals_of
    from wdsproc.viewer.one_sample import describe_sample, sample_lines
    from wdsproc.viewer.overview import overview, overview_lines, removed_table

    for path, suffixes in ((gif, (".gif",)), (html, (".html", ".htm"))):
        if path and path.suffix.lower() not in suffixes:  # This also keeps a shard from being overwritten.
            raise UsageError(f"the name of {path} must end in {suffixes[0]}")
    if html:
        require_extra("report", "jinja2", "plotly")
    elif where is not None:
        raise UsageError("--where chooses the samples of a report. Add --html FILE, or count them with `wdsproc query`")
    elif dedup is not None:
        raise UsageError("--dedup is for a report. Add --html FILE, or run `wdsproc inspect` on that folder itself")
    if against and dedup is None:
        raise UsageError("--against finds the samples that dedup compared with. Add --dedup and that command's OUT")

    dataset, found_sample = find_dataset(shards), None
    if key is None:
        found = overview(dataset, None if all_rejected else 20, None if all_removed else 20)
        lines = list(overview_lines(found))
    elif not (gif or html) and (removals := removals_of(dataset, key)):
        found, lines = {"key": key, "removed": removals}, [f"{key} was removed by dedup", *removed_table(removals)]
    else:
        found_sample = find_sample(dataset, key)
        found = describe_sample(*found_sample)
        lines = list(sample_lines(found))
    show(json.dumps(found, indent=2) if as_json else "\n".join(lines))
    if gif:
        from wdsproc.viewer.pictures import write_gif

        warn(write_gif(gif, found_sample[0] if found_sample else first_sample(dataset), dataset.info))
    if html:
        from wdsproc.viewer.report.page import write_report

        path = html.absolute()
        warn(write_report(dataset, path, samples, seed, first=found_sample, where=where, dedup=dedup, against=against))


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
