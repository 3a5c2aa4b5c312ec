"""`wdsproc run`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from wdsproc.cli.common import show


def run(
    recipe: Annotated[Path, Argument(help="The recipe, a YAML file. `wdsproc init` prints one.")],
    input: Annotated[list[str] | None, Option(metavar="SHARDS", help="Read these, not the recipe's input.")] = None,
    output: Annotated[str | None, Option(metavar="FOLDER", help="Write here, not to the recipe's output.")] = None,
    device: Annotated[str, Option(help="auto (every GPU, else the CPU), cpu, mps, cuda or cuda:0,1.")] = "auto",
    workers: Annotated[int | None, Option(help="The number of workers. The default is one for each device.")] = None,
    scratch: Annotated[Path | None, Option(help="A folder for temporary files, such as unpacked shards.")] = None,
    try_samples: Annotated[
        int | None, Option("--try", metavar="N", help="Run the first N samples, write nothing, and project the cost.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would run and why, and what is reused.")] = False,
    force: Annotated[bool, Option("--force", help="Compute everything again.")] = False,
    prune: Annotated[
        bool, Option("--prune", help="Discard outputs whose input is gone, after reusing what fits.")
    ] = False,
    shard_timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Replace a worker that spends longer on one shard.")
    ] = None,
    part: Annotated[
        str | None, Option(metavar="I/N|auto", help="Do share I of N, counted from 0. Other runs do the rest.")
    ] = None,
    new_recipe: Annotated[
        bool, Option("--new-recipe", help="Let a part go on although earlier parts ran another recipe.")
    ] = False,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run the workers on this Ray cluster.")] = None,
    retry_rejected: Annotated[
        bool, Option("--retry-rejected", help="Take the rejected samples through the steps again.")
    ] = False,
    timings: Annotated[bool, Option("--timings", help="End with a table of the time that each stage took.")] = False,
) -> None:
    """Bring a recipe's output up to date."""
    from wdsproc.engine.run import run
    from wdsproc.engine.summary import RunFailed

    options: dict[str, Any] = {
        "input": input or None,
        "output": output,
        "device": device,
        "workers": workers,
        "scratch": scratch,
        "try_samples": try_samples,
        "dry_run": dry_run,
        "force": force,
        "prune": prune,
        "shard_timeout": shard_timeout,
        "part": part,
        "new_recipe": new_recipe,
        "ray": ray,
        "retry_rejected": retry_rejected,
    }
    try:
        _show(run(recipe, **options), timings)
    except RunFailed as failure:
        _show(failure.summary, timings)
        raise


def _show(result: object, with_timings: bool) -> None:
    from wdsproc.engine.summary import RunSummary

    show(result)
    if with_timings and isinstance(result, RunSummary) and result.stage_seconds:
        show(result.timings())
