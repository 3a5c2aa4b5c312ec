"""Rewards and actions over time, with few enough points for the page."""

import math
from typing import Any, TypedDict

import numpy as np

from wdsproc.format.dataset.info import written_name
from wdsproc.format.samples.options import Needs
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector

_MOST_DIMENSIONS = 20
_MOST_POINTS, _POINTS_IN_ALL = 200, 250_000  # For one curve, and for one field of all the samples together.


class Curve(TypedDict):
    length: int  # The time steps in the stored array.
    x: list[int] | None  # The time steps that are shown, or None for all of them.
    y: list[float | None]


def points_per_curve(n_samples: int) -> int:
    return min(_MOST_POINTS, _POINTS_IN_ALL // max(1, n_samples))


def outline(values: np.ndarray, most_points: int) -> Curve:
    """A long curve keeps its ends and the lowest and highest value of each stretch, so that no spike is lost."""
    if len(values) <= most_points:
        return Curve(length=len(values), x=None, y=_rounded(values))
    times = {0, len(values) - 1}
    for stretch in np.array_split(np.arange(len(values)), max(1, most_points // 2 - 1)):
        times |= {int(stretch[values[stretch].argmin()]), int(stretch[values[stretch].argmax()])}
    x = sorted(times)
    return Curve(length=len(values), x=x, y=_rounded(values[x]))


class ActionCurves:
    """It compares a sample's actions with what one step's tokens decode to."""

    def __init__(self, name: str, entry: dict[str, Any]) -> None:
        from wdsproc.inference.action_codec import ActionCodec

        self._codec, self._options = ActionCodec(entry), entry["options"]
        self._tokens = Selector.of_field(written_name(entry, f"{name}.npy"))
        self._mask = Selector.of_field(written_name(entry, f"{name}_mask.npy"))

    def of(self, sample: Sample) -> dict[str, Any]:
        """The original curves are empty if the output did not keep the actions."""
        options, mask = self._options, self._mask.read(sample)
        state = Selector(options["relative_to"]).read(sample) if options["relative_to"] else None
        dims = options["dims"] or list(range(self._codec.action_dim or 0))
        source = Selector(options["from"], Needs(arrays=True))
        original = source.read(sample)[:, dims] if source.positions(sample.fields) else np.empty((0, len(dims)))
        may_be_cut = options["overflow"] == "truncate"
        decoded = self._codec.decode(self._tokens.read(sample), mask, state, may_be_cut, len(original))
        return {
            "field": self._tokens.text,
            "dims": dims[:_MOST_DIMENSIONS],
            "n_dims": len(dims),
            "n_tokens": int(mask.sum()),
            "original": [outline(values, _MOST_POINTS) for values in original.T[:_MOST_DIMENSIONS]],
            "decoded": [outline(values, _MOST_POINTS) for values in decoded.T[:_MOST_DIMENSIONS]],
        }


def _rounded(values: np.ndarray) -> list[float | None]:
    """Five significant digits keep the page small at any scale. JSON has no NaN, so that becomes a gap."""
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in values.tolist()]
