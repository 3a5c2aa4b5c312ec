"""Commands that compute something from a whole dataset."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from wdsproc.cli.common import From, Seed, Shards, selector, show
from wdsproc.errors import UsageError

fit = Typer(help="Fit what a step needs to a dataset.", no_args_is_help=True, rich_markup_mode=None)


@fit.command()
def actions(
    shards: Shards,
    output: Annotated[Path, Argument(metavar="OUT", help="A new or empty folder.")],
    field: From,
    normalize: Annotated[
        str, Option(help="quantile, quantile_clipped, openpi, mean_std, min_max or none.")
    ] = "quantile",
    dims: Annotated[str | None, Option(help="The dimensions to keep, such as 0:6,8.")] = None,
    relative_to: Annotated[str | None, Option(metavar="SELECTOR", help="A state to subtract.")] = None,
    relative_dims: Annotated[str | None, Option(help="Subtract it from these dimensions only.")] = None,
    stats_only: Annotated[bool, Option("--stats-only", help="Write the statistics, and no tokenizer.")] = False,
    scale: Annotated[float, Option(min=1e-6, help="A larger one is more exact, and gives more tokens.")] = 10,
    vocab_size: Annotated[int, Option(min=256, max=100_000)] = 1024,
    max_chunks: Annotated[int, Option(min=1, help="The size of the sample for quantiles and merges.")] = 20_000,
    seed: Seed = 0,
) -> None:
    """Statistics and a FAST tokenizer for the step `actions`."""
    from pydantic import ValidationError

    from wdsproc.analysis.fit_actions import FitLimits, fit_actions
    from wdsproc.steps.builtin.actions.options import ActionOptions

    given = {"normalize": normalize, "dims": dims, "relative_to": relative_to, "relative_dims": relative_dims}
    try:
        options = ActionOptions.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        flag = "".join(f"--{name}: ".replace("_", "-") for name in first["loc"][:1])
        raise UsageError(flag + first["msg"].removeprefix("Value error, ")) from None
    show(
        fit_actions(
            shards, output.resolve(), field, options, FitLimits(scale, vocab_size, max_chunks, seed), stats_only
        )
    )


def goal(
    shards: Shards,
    output: Annotated[Path, Argument(metavar="OUT", help="A folder for the goal, or the XIRL experiment's.")],
    field: From,
    classes: Annotated[list[str] | None, Option("--class", help="Only this class; repeat it. '' means all.")] = None,
    max_per_class: Annotated[int | None, Option(help="Only the first so many videos of each class; 0 for all.")] = None,
    class_from: Annotated[str, Option(metavar="SELECTOR", help="Where a video's class is.")] = "meta.json:class",
    length: Annotated[int | None, Option(min=2, help="Rows in the mean trajectory. Default: the median.")] = None,
    tau_stride: Annotated[int | None, Option(min=1, help="Kendall's tau takes every so many rows.")] = None,
    distance: Annotated[Literal["sqeuclidean", "cosine"] | None, Option(help="For Kendall's tau.")] = None,
    seed: Seed = 0,
) -> None:
    """The goal embedding, mean trajectory and Kendall's tau of a (T, D) field."""
    from wdsproc.analysis.goal import GoalOptions, make_goal

    options = GoalOptions(classes or None, max_per_class, length, tau_stride, distance, class_from, seed)
    show(make_goal(shards, output.absolute(), selector(field), options))


def dedup(
    shards: Shards,
    output: Annotated[str, Argument(metavar="OUT", help="A new or empty folder, or an earlier output of dedup.")],
    field: From,
    threshold: Annotated[
        float | None, Option(help="Compare embeddings, and remove from this cosine up. Default: compare bytes.")
    ] = None,
    against: Annotated[
        list[str] | None, Option(metavar="SHARDS", help="Also remove what repeats these shards. Repeat it for more.")
    ] = None,
    method: Annotated[
        Literal["auto", "exact", "clusters"], Option(help="For embeddings. auto is exact up to 100,000 samples.")
    ] = "auto",
    scratch: Annotated[
        Path | None, Option(help="Room for the embeddings. Default: the system's temporary folder.")
    ] = None,
) -> None:
    """Remove repeated samples. OUT is an add-on that holds the others, for `join`."""
    from wdsproc.analysis.dedup.command import DedupOptions, dedup
    from wdsproc.format.storage.addresses import local_path

    show(dedup(shards, local_path(output), selector(field), DedupOptions(threshold, against or (), method, scratch)))
