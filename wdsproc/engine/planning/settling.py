"""Resolve a recipe's steps with what earlier runs on its outputs have settled."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from wdsproc.engine.planning.other_outputs import EarlierOutput
from wdsproc.engine.recipe.fingerprints import ResolvedStep, resolve_steps
from wdsproc.engine.recipe.recipe import Recipe
from wdsproc.format.dataset.info import declared
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.dataset.records import RunState
from wdsproc.steps.base import Upstream
from wdsproc.steps.pins import PRECISION, REVISION, Pins
from wdsproc.terminal import warn


def settle(
    recipe: Recipe,
    earlier: Sequence[tuple[OutputFolder, RunState]],
    others: Sequence[EarlierOutput],
    upstream: Upstream,
    has_bfloat16: Callable[[], bool],
) -> tuple[list[ResolvedStep], dict[str, Any]]:
    """The steps, and the pins that they used. Where the splits disagree, the first one decides.

    A new output settles as the outputs in `reuse` did, or else none of their results would fit it.
    """
    is_new = not earlier
    earlier = earlier or [(other.store, other.state) for other in others]
    commits = {
        name: pin for other in reversed(others) for name, pin in other.state.pins.items() if name.startswith(REVISION)
    }
    recorded = {name: pin for _, state in reversed(earlier) for name, pin in state.pins.items()}
    identities = [identity for _, state in earlier for identity in state.identities.values()]
    of_first_release = {key for _, state in earlier if state.is_first_release for key in state.identities}

    def resolve(guesses: dict[str, Any]) -> tuple[list[ResolvedStep], dict[str, Any]]:
        pins = Pins(commits | guesses | recorded, has_bfloat16, identities)
        return resolve_steps(recipe.steps, pins, upstream, of_first_release), pins.used

    # The first release kept its pins in `run.json` alone. If that is lost, the stored fingerprints tell what they were.
    unpinned = [store for store, state in earlier if state.is_first_release and {} in state.identities.values()]
    steps, used = resolve({name: pin for store in unpinned for name, pin in _revisions(store, recipe).items()})
    if unpinned:
        names = [name for name in used if name.startswith(PRECISION) and name not in recorded]
        choices = product(("float32", "bfloat16"), repeat=len(names))
        candidates = [(steps, used), *(resolve(used | dict(zip(names, choice, strict=True))) for choice in choices)]
        steps, used = max(candidates, key=lambda pair: sum(step.fingerprint in of_first_release for step in pair[0]))
    if (
        is_new
        and others
        and any("pictures" not in step.provenance and any(it.rules for it in step.selectors) for step in steps)
    ):
        warn(
            "warning: an output in `reuse` read pictures as they are stored, without turning them upright or "
            "filling in transparency. So that its results can serve, this output does the same"
        )
    for step in steps:
        if step.unverified:
            warn(
                f"warning: {step.name}: the release that wrote this output did not record {step.unverified}. "
                "The stored results are kept. If that has changed since they were made, run with --force"
            )
    return steps, used


def _revisions(store: OutputFolder, recipe: Recipe) -> dict[str, str]:
    """The hub commits that `dataset_info.json` gives for the steps that name none themselves."""
    revisions = {}
    for name, entry in declared(store.read_last_info(), "steps").items():
        repository = entry["options"].get("model") or entry["options"].get("tokenizer")
        if entry.get("revision") and getattr(recipe.steps.get(name), "revision", None) is None:
            revisions[f"{REVISION}{repository}"] = entry["revision"]
    return revisions
