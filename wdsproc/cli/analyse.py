"""Commands that compute something from a whole dataset."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from wdsproc.cli.common import From, Seed, Shards, selector, show
from wdsproc.errors import UsageError

fit = Typer(
    help="Fit a tokenizer or statistics that a step needs to a dataset.", no_args_is_help=True, rich_markup_mode=None
)


@fit.command()
def actions(
    shards: Shards,
    output: Annotated[Path, Argument(metavar="OUT", help="The folder to write. It must be new or empty.")],
    field: From,
    normalize: Annotated[
        str, Option(help="How to normalise the actions: quantile, quantile_clipped, openpi, mean_std, min_max or none.")
    ] = "quantile",
    dims: Annotated[str | None, Option(help="Keep only these dimensions of the actions, such as 0:6,8.")] = None,
    relative_to: Annotated[
        str | None, Option(metavar="SELECTOR", help="Subtract this field, the robot's state, from the actions.")
    ] = None,
    relative_dims: Annotated[str | None, Option(help="Subtract the state from these dimensions only.")] = None,
    stats_only: Annotated[bool, Option("--stats-only", help="Write the statistics, and no tokenizer.")] = False,
    scale: Annotated[
        float,
        Option(min=1e-6, help="Multiply by this before rounding. A larger scale is more exact, and gives more tokens."),
    ] = 10,
    vocab_size: Annotated[
        int, Option(min=256, max=100_000, help="The tokenizer gets at most this many tokens.")
    ] = 1024,
    max_chunks: Annotated[
        int, Option(min=1, help="Fit the quantiles and the tokenizer on at most this many chunks, drawn at random.")
    ] = 20_000,
    seed: Seed = 0,
) -> None:
    """Fit statistics and a FAST tokenizer for the step `actions`."""
    from pydantic import ValidationError

    from wdsproc.analysis.fit_actions import FitLimits, fit_actions
    from wdsproc.steps.builtin.actions.options import ActionOptions

    given = {"normalize": normalize, "dims": dims, "relative_to": relative_to, "relative_dims": relative_dims}
    try:
        options = ActionOptions.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        if first["loc"]:  # The error is about one option, and not about how several go together.
            flag = str(first["loc"][0]).replace("_", "-")
            problem = f"--{flag}: {problem}"
        raise UsageError(problem) from None
    limits = FitLimits(scale, vocab_size, max_chunks, seed)
    show(fit_actions(shards, output.resolve(), field, options, limits, stats_only))


def goal(
    shards: Shards,
    output: Annotated[
        Path, Argument(metavar="OUT", help="The folder to write the goal to. It may be the XIRL experiment's folder.")
    ],
    field: From,
    classes: Annotated[
        list[str] | None,
        Option("--class", help="Use only this class's videos. Repeat the option for more classes, or give '' for all."),
    ] = None,
    max_per_class: Annotated[
        int | None, Option(help="Use only the first this many videos of each class. 0 uses all of them.")
    ] = None,
    class_from: Annotated[
        str, Option(metavar="SELECTOR", help="Read each video's class from this field.")
    ] = "meta.json:class",
    length: Annotated[
        int | None,
        Option(min=2, help="Give the mean trajectory this many rows. The default is the videos' median length."),
    ] = None,
    tau_stride: Annotated[
        int | None,
        Option(min=1, help="Compute Kendall's tau on every Nth row. The default is the XIRL experiment's, or else 3."),
    ] = None,
    distance: Annotated[
        Literal["sqeuclidean", "cosine"] | None,
        Option(help="Find the nearest rows for Kendall's tau with this distance."),
    ] = None,
    seed: Seed = 0,
) -> None:
    """Compute a goal from videos' embeddings.

    It reads a (T, D) field, and writes the goal embedding, the mean trajectory and Kendall's tau.
    """
    from wdsproc.analysis.goal import GoalOptions, make_goal

    options = GoalOptions(classes or None, max_per_class, length, tau_stride, distance, class_from, seed)
    show(make_goal(shards, output.absolute(), selector(field), options))


def dedup(
    shards: Shards,
    output: Annotated[
        str, Argument(metavar="OUT", help="The folder to write. It must be new, empty, or an earlier output of dedup.")
    ],
    field: From,
    threshold: Annotated[
        float | None,
        Option(
            help="Compare embeddings, and remove a sample whose cosine with an earlier one is at least this. "
            "Without this option, the field's bytes are compared."
        ),
    ] = None,
    against: Annotated[
        list[str] | None,
        Option(
            metavar="SHARDS", help="Also remove samples that repeat one in these shards. You can repeat this option."
        ),
    ] = None,
    method: Annotated[
        Literal["auto", "exact", "clusters"],
        Option(
            help="How to compare embeddings: exact tries every pair, and clusters only pairs in the same cluster. "
            "auto is exact for up to 100,000 samples."
        ),
    ] = "auto",
    scratch: Annotated[
        Path | None,
        Option(help="Keep the embeddings in this folder meanwhile. The default is the system's temporary folder."),
    ] = None,
) -> None:
    """Find duplicate samples.

    OUT becomes an add-on dataset that lists the samples to keep. Name it in `join`, in a recipe or in the loader, to
    leave the duplicates out.
    """
    from wdsproc.analysis.dedup.command import DedupOptions, dedup
    from wdsproc.format.storage.addresses import local_path

    show(dedup(shards, local_path(output), selector(field), DedupOptions(threshold, against or (), method, scratch)))
