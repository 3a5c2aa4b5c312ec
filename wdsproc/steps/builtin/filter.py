"""Step `filter`: leave out the samples that do not meet a condition in SQL. It writes nothing."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, field_validator

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.samples.selectors import Selector
from wdsproc.models.transfer import Device
from wdsproc.steps.base import Specs, Step
from wdsproc.steps.encoder import Encoder, Filtered, Outcome, Result
from wdsproc.steps.pins import Pins

if TYPE_CHECKING:
    from wdsproc.format.columns.condition import Condition


class FilterStep(Step):
    read_as_text = ("where",)

    where: str
    sources: Specs = Field([], alias="from")
    precision: Literal["float32"] | None = None

    @field_validator("sources")
    @classmethod
    def _refuse_sources(cls, _: Specs) -> Specs:
        raise ValueError("a filter reads the columns that `where` names, so leave this key out")

    @field_validator("where")
    @classmethod
    def _check_condition(cls, where: str) -> str:
        try:
            _parsed(where)
        except UsageError as error:
            raise ValueError(str(error)) from None
        return where

    @property
    def condition(self) -> "Condition":
        return _parsed(self.where)

    @property
    def selectors(self) -> list[Selector]:
        from wdsproc.format.columns.selector import ColumnSelector

        return list(map(ColumnSelector, self.condition.paths))

    @property
    def suffixes(self) -> list[str]:
        return []

    def provenance(self, pins: Pins) -> dict[str, Any]:
        return {"use": self.use, "options": {"where": self.where}, "precision": None}

    def summarise(self, counts: Mapping[str, float]) -> dict[str, Any]:
        return {"filtered": 0, **counts}

    def judge(self, samples: Sequence[Sequence[Any]]) -> list[Outcome]:
        """Apply the condition to samples, each of which has a value for each selector.

        Missing values are counted by column, so that the run's summary reveals a misspelt name.
        """
        from wdsproc.format.columns.arrays import kind_of

        names = [f"without {selector.text}" for selector in self.selectors]
        outcomes: list[Outcome] = []
        for values, verdict in zip(samples, self.condition.judge(samples), strict=True):
            counts: dict[str, float] = {name: 1 for name, it in zip(names, values, strict=True) if not kind_of(it)}
            if isinstance(verdict, SampleError):
                outcomes.append(verdict)
            else:
                outcomes.append(Result({}, counts) if verdict else Filtered({"filtered": 1, **counts}, values))
        return outcomes

    def load(self, device: Device) -> Encoder:
        return _FilterEncoder(self)


class _FilterEncoder(Encoder):
    def __init__(self, step: FilterStep) -> None:
        super().__init__()
        self._step = step

    def prepare(self, samples: Sequence[Sequence[Any]]) -> list[Outcome]:
        return self._step.judge(samples)


@lru_cache(maxsize=64)
def _parsed(where: str) -> "Condition":
    from wdsproc.format.columns.condition import Condition  # DuckDB and Arrow take a while to import.

    return Condition(where)
