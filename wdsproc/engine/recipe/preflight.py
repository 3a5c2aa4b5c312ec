"""Check the recipe's fields in the first shard, before anything is changed or any model is loaded."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from wdsproc.engine.joining import OpenAddOns
from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.recipe.inputs import Input
from wdsproc.engine.recipe.recipe import Recipe
from wdsproc.engine.recipe.renaming import Renaming
from wdsproc.errors import ShardError, UsageError, is_disk_full, suggestion
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.shard import OpenShard
from wdsproc.format.samples.selectors import FieldFilter, Selector, group_fields
from wdsproc.format.tar.index import ShardIndex
from wdsproc.steps.builtin.filter import FilterStep
from wdsproc.terminal import warn

_FIRST_BYTES = 1 << 20
_MOST_UNREADABLE = 3


def check_fields(input: Input, steps: Sequence[ResolvedStep], recipe: Recipe, scratch: Path | None) -> None:
    unreadable = 0
    for location in input.shards:
        if not all(add_on.location for add_on in input.add_ons_of(location)):
            continue
        try:
            if _check_shard(location, input, steps, recipe, scratch):
                return
        except (ShardError, OSError) as error:  # The run itself fails that shard, by name.
            if is_disk_full(error):
                raise
            unreadable += 1
            if unreadable == _MOST_UNREADABLE:
                return


def is_cut(field: str, steps: Sequence[ResolvedStep]) -> bool:
    """Whether a step makes clips of such a field, which then lack it."""
    return any(step.step.cuts_samples and step.selectors[0].positions((field,)) for step in steps)


def kept_fields(
    layouts: Iterable[tuple[str, ...]], steps: Sequence[ResolvedStep], keep: FieldFilter, rename: Renaming
) -> dict[str, str]:
    """The input's fields that are carried over, by the name that each is written under, in lower case."""
    kept: dict[str, str] = {}
    for layout in layouts:
        fields = _without_cut(layout, steps)
        kept |= {rename.name_of(fields[position]).lower(): fields[position] for position in keep.positions(fields)}
    return kept


def field_exists_error(step: str, field: str, input_field: str, location: ShardLocation) -> UsageError:
    cure = "Rename the step" if field.startswith((f"{step}.", f"{step}_")) else "Change `rename`"
    return UsageError(
        f"step {step} would write {field}, which {location} already has. "
        f'{cure}, or leave the old field out with keep: ["*", "!{group_fields([input_field.lower()])[0]}"]'
    )


def _without_cut(fields: tuple[str, ...], steps: Sequence[ResolvedStep]) -> tuple[str, ...]:
    cut = [position for step in steps if step.step.cuts_samples for position in step.selectors[0].positions(fields)]
    return tuple(field for position, field in enumerate(fields) if position not in cut)


def _check_shard(
    location: ShardLocation, input: Input, steps: Sequence[ResolvedStep], recipe: Recipe, scratch: Path | None
) -> bool:
    """Gives whether the shard has samples. Only its beginning is read, unless a field or column may lie later."""
    has_filter = any(isinstance(step.step, FilterStep) for step in steps)
    with ExitStack() as files:
        shard = files.enter_context(OpenShard(location, scratch))
        add_ons = OpenAddOns(input.add_ons_of(location), scratch, files)
        index = shard.scan(stop_after=None if has_filter else _FIRST_BYTES)
        lacking = [*_unmet(steps, index.fields + add_ons.fields), *_unkept(recipe.keep, index.fields)]
        if not index.whole and (lacking or any(_not_renamed(recipe.rename, index.fields, steps))):
            index = shard.scan()
        if not len(index):
            return False
        _check_selectors(location, index.fields + add_ons.fields, steps)
        _check_output(location, index, steps, recipe)
        if has_filter:
            from wdsproc.engine.recipe.filter_check import check_filters  # It imports DuckDB and Arrow.

            check_filters(location, steps, lambda: filter(None, map(add_ons.joined, shard.samples(index))))
    return True


def _check_selectors(location: ShardLocation, fields: tuple[str, ...], steps: Sequence[ResolvedStep]) -> None:
    for step, selector in _unmet(steps, fields):
        if selector.positions(fields):
            cutter = next(other.name for other in steps if other.step.cuts_samples)
            raise UsageError(
                f"step {step.name} reads {selector.text}, which step {cutter} has cut by then. "
                f"Read the clip instead: {cutter}.flac for audio, {cutter}.mp4 for video, {cutter}.npy for an array"
            )
        if later := next((other for other in steps if other is not step and other.may_write_for(selector)), None):
            raise UsageError(f"step {step.name} reads {selector.text}, so it must come after step {later.name}")
        if isinstance(step.step, FilterStep):
            continue  # `check_filters` knows the columns, and so says it better.
        problem = f"step {step.name}: in {location}, {selector.missing(fields)}"
        if not selector.has_default:
            raise UsageError(problem)
        warn(f"warning: {problem.removesuffix('.')}\nAll of that shard's samples get the default.")


def _check_output(location: ShardLocation, index: ShardIndex, steps: Sequence[ResolvedStep], recipe: Recipe) -> None:
    kept, rename = kept_fields(index.layouts, steps, recipe.keep, recipe.rename), recipe.rename
    for step in steps:
        for field in (rename.name_of(step.name + suffix) for suffix in step.step.suffixes or []):
            if field.lower() in kept:
                raise field_exists_error(step.name, field, kept[field.lower()], location)
    for selector in _unkept(recipe.keep, index.fields):
        warn(f"warning: keep: in {location}, {selector.missing(index.fields)}")
    for selector in _not_renamed(rename, index.fields, steps):
        written = [step.name + suffix for step in steps for suffix in step.step.suffixes or [".npy"]]
        problem = f"rename: neither a step nor {location} has {selector.text}."
        problem += suggestion(selector.text, [*written, *group_fields(index.fields)])
        target = Selector(rename.rules[selector.text])
        if target.positions(index.fields) and not target.positions(tuple(kept)):
            raise UsageError(f"{problem} `keep` leaves out {target.text}, and nothing would take its place")
        warn(f"warning: {problem} Correct the rule, unless other shards have that field")


def _unmet(steps: Sequence[ResolvedStep], fields: tuple[str, ...]) -> Iterator[tuple[ResolvedStep, Selector]]:
    """The selectors that neither these fields nor an earlier step can satisfy."""
    for position, step in enumerate(steps):
        for selector in step.selectors:
            from_step = any(earlier.may_write_for(selector) for earlier in steps[:position])
            is_there = any(not is_cut(fields[at], steps[:position]) for at in selector.positions(fields))
            if not (selector.is_key or from_step or is_there):
                yield step, selector


def _not_renamed(rename: Renaming, fields: tuple[str, ...], steps: Sequence[ResolvedStep]) -> Iterator[Selector]:
    for selector in map(Selector, rename.rules):
        if not (selector.positions(fields) or any(step.may_write_for(selector) for step in steps)):
            yield selector


def _unkept(keep: FieldFilter, fields: tuple[str, ...]) -> Iterator[Selector]:
    """The patterns in `keep` that match none of these fields."""
    selectors = (Selector(pattern.removeprefix("!")) for pattern in keep.patterns)
    return (selector for selector in selectors if not selector.positions(fields))
