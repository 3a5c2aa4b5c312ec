"""The options that the step `actions` and `wdsproc fit actions` share, and the statistics that go with them."""

import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, model_validator

from wdsproc.errors import UsageError, name_some
from wdsproc.models.actions import STATISTICS_OF, Normalize, Selection
from wdsproc.ranges import parse_ranges

STATS_NAME = "stats.json"
FIT_KEY = "wdsproc_fit"  # In that file, beside the feature's statistics: what they were made with.

Dims = Annotated[list[int], BeforeValidator(parse_ranges)]


class ActionOptions(BaseModel):
    normalize: Normalize = "quantile"
    dims: Dims | None = None
    relative_to: str | None = None
    relative_dims: Dims | None = None

    @model_validator(mode="after")
    def _check_relative_dims(self) -> Self:
        if self.relative_dims and not self.relative_to:
            raise ValueError("`relative_dims` needs `relative_to`")
        if self.dims and not set(self.relative_dims or []) <= set(self.dims):
            raise ValueError("`relative_dims` must be among `dims`")
        return self

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ActionOptions.model_fields}

    def selection(self, width: int | None = None) -> Selection:
        return Selection(self.dims, self.relative_to is not None, self.relative_dims, width)

    def require_fitted_alike(self, fit: Mapping[str, Any], where: str) -> None:
        """Refuse a fit that was made with other options. `normalize` matters only if the fit has a tokenizer."""
        for name, value in self.settings.items():
            if fit.get(name) != value and (name != "normalize" or fit.get("has_tokenizer")):
                raise UsageError(
                    f"{where} was fitted with `{name}: {fit.get(name) or 'null'}`, and the step has "
                    f"`{name}: {value or 'null'}`. Give the step the same, or fit again"
                )

    def statistics_in(self, content: Any, source: str, where: str) -> dict[str, Any]:
        """Return the statistics that `normalize` needs for the chosen dimensions, and the stored chunks' `width`.

        `content` is a stats.json of ours or LeRobot's, or openpi's norm_stats.json.
        """
        features = content.get("norm_stats", content)
        if fit := features.get(FIT_KEY):
            self.require_fitted_alike(fit, where)
        name = fit["feature"] if fit else feature_name(source)
        found = next((features[key] for key in (name, f"{name}s") if key in features), features)
        needed = STATISTICS_OF[self.normalize]
        if not (isinstance(found, dict) and all(found.get(statistic) is not None for statistic in needed)):
            has = name_some(found) if isinstance(found, dict) and found else "nothing"
            raise self.lacking(f"{where} has no {' and '.join(needed)} for {name} (it has {has})", source)
        try:
            values = np.array([found[statistic] for statistic in needed], np.float64).reshape(2, -1)
        except (ValueError, TypeError):
            raise UsageError(f"in {where}, {' and '.join(needed)} must be lists of numbers, equally long") from None
        width = fit["width"] if fit else values.shape[1]
        if self.dims and not fit:
            if max(self.dims) >= width:
                raise UsageError(f"{where} is of {width} dimensions, so there is no dimension {max(self.dims)}")
            values = values[:, self.dims]
        if not np.isfinite(values).all() or (values[1] < (0 if self.normalize == "mean_std" else values[0])).any():
            raise self.lacking(f"{' and '.join(needed)} in {where} are not finite, or not in order", source)
        return dict(zip(needed, values.tolist(), strict=True)) | {"width": width}

    def lacking(self, problem: str, source: str) -> UsageError:
        """Make the error for missing statistics, with the command that would compute them."""
        flags = ["--from", source]
        for name, value in self.settings.items():
            if value and name != "normalize":
                flags += f"--{name.replace('_', '-')}", value if isinstance(value, str) else ",".join(map(str, value))
        return UsageError(
            f"{problem}. `normalize: {self.normalize}` needs statistics: make them with "
            f"`wdsproc fit actions SHARDS OUT --stats-only {shlex.join(flags)}`, and give the step `stats: OUT`"
        )


def feature_name(source: str) -> str:
    return source.removesuffix(".npy")
