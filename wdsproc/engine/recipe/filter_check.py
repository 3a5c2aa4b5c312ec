"""Try the filters on the first shard. A misspelt column would be NULL, and so drop every sample."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.errors import SampleError, UsageError
from wdsproc.format.columns.column import ABSENT, Path, column_name, paths_in
from wdsproc.format.columns.condition import Condition
from wdsproc.format.columns.selector import ColumnSelector
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import KEY
from wdsproc.steps.builtin.filter import FilterStep
from wdsproc.terminal import warn

_SAMPLES_TRIED = 32
Samples = Callable[[], Iterator[Sample]]


def check_filters(location: ShardLocation, steps: Sequence[ResolvedStep], samples: Samples) -> None:
    first = list(islice(samples(), _SAMPLES_TRIED))
    for position, step in enumerate(steps):
        if not (first and isinstance(step.step, FilterStep)):
            continue
        condition, earlier, place = step.step.condition, steps[:position], f"step {step.name}: in {location}"
        for column in map(ColumnSelector, condition.paths):
            if any(other.may_write_for(column) for other in earlier) or _has_column(samples(), column):
                continue
            problem = f"{place}, {condition.query.unknown_column(column.path, _known_paths(first, earlier))}"
            if column.path in condition.query.used_without_cast:
                raise UsageError(f"{problem}. If only other shards have it, write TRY_CAST({column.text} AS <type>)")
            warn(f"warning: {problem}")
        if not step.reads:
            _try_condition(condition, first, place)


def _has_column(samples: Iterator[Sample], column: ColumnSelector) -> bool:
    for sample in samples:
        with suppress(SampleError):
            if column.fetch(sample) is not ABSENT:
                return True
    return False


def _known_paths(samples: Sequence[Sample], earlier: Sequence[ResolvedStep]) -> list[Path]:
    written = []
    for step in earlier:
        suffixes = step.step.suffixes
        written += [step.name + suffix for suffix in ([".npy"] if suffixes is None else suffixes)]
    paths = [path for sample in samples for path in paths_in(sample)]
    return list(dict.fromkeys([*((column_name(field),) for field in written), *paths, (KEY,)]))


def _try_condition(condition: Condition, samples: Sequence[Sample], place: str) -> None:
    """If it fails on every sample that has values, the fault is the condition's."""
    columns, rows = list(map(ColumnSelector, condition.paths)), []
    for sample in samples:
        with suppress(SampleError):
            rows.append([column.fetch(sample) for column in columns])
    verdicts = condition.judge([row for row in rows if all(it is not None and it is not ABSENT for it in row)])
    if len(verdicts) > 1 and all(isinstance(verdict, SampleError) for verdict in verdicts):
        raise UsageError(f"{place}, {verdicts[0]}")
