"""Resolve a recipe's steps with the choices that earlier runs have pinned, such as a model's commit."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from wdsproc.engine.planning.other_outputs import EarlierOutput
from wdsproc.engine.recipe.fingerprints import ResolvedStep, resolve_steps
from wdsproc.engine.recipe.recipe import Recipe
from wdsproc.format.dataset.info import declared
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.steps.base import Upstream
from wdsproc.steps.pins import PRECISION, REVISION, Pins
from wdsproc.terminal import warn

Settled = tuple[list[ResolvedStep], dict[str, Any]]  # The steps, and the pins that they used.


def settle(
    recipe: Recipe,
    own: Sequence[EarlierOutput],
    others: Sequence[EarlierOutput],
    upstream: Upstream,
    has_bfloat16: Callable[[], bool],
) -> Settled:
    """`own` are the recipe's outputs that exist already. Where the splits disagree, the first one decides.

    A new output takes the pins of the outputs in `reuse`, or else none of their results would fit it.
    An existing one takes from them only the commits of models that it has not used yet.
    """
    earlier = own or others
    recorded = {name: pin for output in reversed(earlier) for name, pin in output.state.pins.items()}
    identities = [identity for output in earlier for identity in output.state.identities.values()]
    first_release = [output for output in earlier if output.state.is_first_release]
    old_fingerprints = {key for output in first_release for key in output.state.identities}

    def resolve(guesses: dict[str, Any]) -> Settled:
        pins = Pins(guesses | recorded, has_bfloat16, identities)
        return resolve_steps(recipe.steps, pins, upstream, old_fingerprints), pins.used

    guesses: dict[str, Any] = {}
    for output in reversed(others):
        guesses |= {name: pin for name, pin in output.state.pins.items() if name.startswith(REVISION)}
    # The first release kept its pins in `run.json` alone. If that is lost, the identities are empty.
    without_pins = [output for output in first_release if {} in output.state.identities.values()]
    for output in without_pins:
        guesses |= _revisions(output.store, recipe)
    steps, used = resolve(guesses)
    if without_pins:
        # Every combination of precisions is tried. The right one gives the fingerprints that are stored.
        names = [name for name in used if name.startswith(PRECISION) and name not in recorded]
        candidates = [(steps, used)]
        for precisions in product(("float32", "bfloat16"), repeat=len(names)):
            candidates.append(resolve(used | dict(zip(names, precisions, strict=True))))
        steps, used = max(candidates, key=lambda it: sum(step.fingerprint in old_fingerprints for step in it[0]))
    _warn_of_old_rules(steps, is_from_reuse=bool(others and not own))
    return steps, used


def _warn_of_old_rules(steps: Sequence[ResolvedStep], is_from_reuse: bool) -> None:
    picture_steps = [step for step in steps if step.step.sources and any(it.rules for it in step.selectors)]
    if is_from_reuse and any("pictures" not in step.provenance for step in picture_steps):
        warn(
            "warning: an output in `reuse` read pictures as they are stored, without turning them upright or "
            "filling in transparency. So that its results can serve, this output does the same. "
            "To read them as a viewer shows them, leave that output out of `reuse`"
        )
    for step in steps:
        if step.unverified:
            warn(
                f"warning: {step.name}: the release that wrote this output did not record {step.unverified}. "
                "The stored results are kept. If that has changed since they were made, run with --force"
            )


def _revisions(store: OutputFolder, recipe: Recipe) -> dict[str, str]:
    """The hub commits that `dataset_info.json` gives for the steps that name none themselves."""
    revisions = {}
    for name, entry in declared(store.read_last_info(), "steps").items():
        repository = entry["options"].get("model") or entry["options"].get("tokenizer")
        if entry.get("revision") and getattr(recipe.steps.get(name), "revision", None) is None:
            revisions[f"{REVISION}{repository}"] = entry["revision"]
    return revisions
