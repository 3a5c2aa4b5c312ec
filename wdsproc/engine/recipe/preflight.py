"""Hold the recipe against the first shard, before anything is changed or any model is loaded."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from wdsproc.engine.joining import OpenAddOns
from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.engine.recipe.inputs import Input
from wdsproc.errors import ShardError, UsageError, is_disk_full
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.shard import OpenShard
from wdsproc.format.samples.selectors import FieldFilter, Selector
from wdsproc.steps.builtin.filter import FilterStep
from wdsproc.terminal import warn

_FIRST_BYTES = 1 << 20
_MOST_UNREADABLE = 3


def check_fields(input: Input, steps: Sequence[ResolvedStep], keep: FieldFilter, scratch: Path | None) -> None:
    unreadable = 0
    for location in input.shards:
        if not all(add_on.location for add_on in input.add_ons_of(location)):
            continue
        try:
            if _check_shard(location, input, steps, keep, scratch):
                return
        except (ShardError, OSError) as error:  # The run itself fails that shard, by name.
            if is_disk_full(error):
                raise
            if (unreadable := unreadable + 1) == _MOST_UNREADABLE:
                return


def field_exists_error(step: str, field: str, location: ShardLocation) -> UsageError:
    return UsageError(
        f"step {step} would write {field}, which {location} already has. "
        f'Rename the step, or leave the old field out with keep: ["*", "!{field}"]'
    )


def _check_shard(
    location: ShardLocation, input: Input, steps: Sequence[ResolvedStep], keep: FieldFilter, scratch: Path | None
) -> bool:
    """Whether it has samples. Its beginning is enough if that has all the fields, but a column may be rare."""
    has_filter = any(isinstance(step.step, FilterStep) for step in steps)
    with ExitStack() as files:
        shard = files.enter_context(OpenShard(location, scratch))
        add_ons = OpenAddOns(input.add_ons_of(location), scratch, files)
        index = shard.scan(stop_after=None if has_filter else _FIRST_BYTES)
        if not index.whole and any([*_unmet(steps, index.fields + add_ons.fields), *_unkept(keep, index.fields)]):
            index = shard.scan()
        if not len(index):
            return False
        _check_selectors(location, index.fields + add_ons.fields, steps)
        _check_output(location, index.fields, steps, keep)
        if has_filter:
            from wdsproc.engine.recipe.filter_check import check_filters  # It imports DuckDB and Arrow.

            check_filters(location, steps, lambda: filter(None, map(add_ons.joined, shard.samples(index))))
    return True


def _check_selectors(location: ShardLocation, fields: tuple[str, ...], steps: Sequence[ResolvedStep]) -> None:
    for step, selector in _unmet(steps, fields):
        if later := next((other for other in steps if other is not step and other.may_write_for(selector)), None):
            raise UsageError(f"step {step.name} reads {selector.text}, so it must come after step {later.name}")
        if isinstance(step.step, FilterStep):
            continue  # `check_filters` knows the columns, and so says it better.
        problem = f"step {step.name}: in {location}, {selector.missing(fields)}"
        if not selector.has_default:
            raise UsageError(problem)
        warn(f"warning: {problem.removesuffix('.')}\nAll of that shard's samples get the default.")


def _check_output(
    location: ShardLocation, fields: tuple[str, ...], steps: Sequence[ResolvedStep], keep: FieldFilter
) -> None:
    names = {field.lower() for field in fields}
    for step in steps:
        for field in (step.name + suffix for suffix in step.step.suffixes or []):
            if field.lower() in names and field in keep:
                raise field_exists_error(step.name, field, location)
    for selector in _unkept(keep, fields):
        warn(f"warning: keep: in {location}, {selector.missing(fields)}")


def _unmet(steps: Sequence[ResolvedStep], fields: tuple[str, ...]) -> Iterator[tuple[ResolvedStep, Selector]]:
    for position, step in enumerate(steps):
        for selector in step.step.selectors:
            from_step = any(earlier.may_write_for(selector) for earlier in steps[:position])
            if not (selector.is_key or from_step or selector.positions(fields)):
                yield step, selector


def _unkept(keep: FieldFilter, fields: tuple[str, ...]) -> Iterator[Selector]:
    selectors = (Selector(pattern.removeprefix("!")) for pattern in keep.patterns)
    return (selector for selector in selectors if not selector.positions(fields))
