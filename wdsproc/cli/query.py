"""The command that asks a dataset questions in SQL."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from wdsproc.cli.common import Shards, show
from wdsproc.errors import UsageError
from wdsproc.terminal import count, warn


def query(
    shards: Shards,
    statement: Annotated[
        str, Argument(metavar="SQL", help="The SELECT statement, in DuckDB's SQL. The table is `samples`.")
    ],
    join: Annotated[
        list[str] | None,
        Option(metavar="SHARDS", help="Join this add-on dataset to the samples. You can repeat this option."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write the result to this .parquet or .csv file.")
    ] = None,
) -> None:
    """Run SQL on the samples' columns."""
    from wdsproc.analysis import query as queries

    if output and as_json:
        raise UsageError("give either --json or --output")
    if output:
        queries.check_output_name(output)
    result = queries.query(shards, statement, join or [])
    if output:
        queries.write(result, output.absolute())
        warn(f"wrote {count(len(result), 'row')} to {output}")
    else:
        show(queries.as_json(result) if as_json else "\n".join(queries.as_lines(result)))
        if not len(result):
            warn("the query selects nothing")
