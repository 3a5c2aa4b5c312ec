"""The samples that the page shows in full."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.dataset.info import Info, written_name
from wdsproc.format.samples.fetching import fetch_together
from wdsproc.format.samples.options import Needs
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector
from wdsproc.steps.contents import ACTION_TOKENS, steps_that_wrote
from wdsproc.viewer.pictures import PreviewRenderer
from wdsproc.viewer.report.sampling import data_address
from wdsproc.viewer.report.sounds import sounds_for_card

_CARDS, _FILMS_PER_CARD, _MOST_FRAMES, _SIDE = 12, 2, 48, 200
_SOUNDS_PER_CARD = 3
_MOST_DIMENSIONS, _CURVE_POINTS = 8, 200


def cards(samples: Sequence[Sample], info: Info, renderer: PreviewRenderer) -> Iterator[dict[str, Any]]:
    """Each names its sample's number, and has its films, its sounds and its actions."""
    actions = next((_Actions(name, entry) for name, entry in steps_that_wrote(info, ACTION_TOKENS).items()), None)
    for number in np.linspace(0, len(samples) - 1, min(_CARDS, len(samples))).round().astype(int).tolist():
        (sample,) = fetch_together([samples[number]])
        card: dict[str, Any] = {"sample": number, "films": [], "sounds": [], "actions": None, "problem": None}
        try:
            films = islice(renderer.films(sample, _MOST_FRAMES, _SIDE), _FILMS_PER_CARD)
            card["films"] = [
                {
                    "field": film.field,
                    "address": data_address(film),
                    "is_wide": film.frames[0].width > 1.5 * film.frames[0].height,
                }
                for film in films
            ]
            card["actions"] = actions and actions.curves(sample)
        except (SampleError, UsageError) as error:
            card["problem"] = str(error)
        try:
            for sound in islice(sounds_for_card(sample), _SOUNDS_PER_CARD):
                card["sounds"].append(sound)
        except (SampleError, UsageError) as error:
            card["problem"] = card["problem"] or str(error)
        yield card


class _Actions:
    def __init__(self, name: str, entry: dict[str, Any]) -> None:
        from wdsproc.inference.action_codec import ActionCodec

        self._codec, self._options = ActionCodec(entry), entry["options"]
        self._stored = [Selector.of_field(written_name(entry, name + suffix)) for suffix in (".npy", "_mask.npy")]

    def curves(self, sample: Sample) -> dict[str, Any]:
        """For each dimension, the actions and what their tokens decode to."""
        tokens, mask = (selector.read(sample) for selector in self._stored)
        state = Selector(self._options["relative_to"]).read(sample) if self._options["relative_to"] else None
        dims = self._options["dims"] or list(range(self._codec.action_dim or 0))
        source = Selector(self._options["from"], Needs(arrays=True))
        original = source.read(sample)[:, dims] if source.positions(sample.fields) else np.empty((0, len(dims)))
        decoded = self._codec.decode(tokens, mask, state, self._options["overflow"] == "truncate", len(original))
        stride = -(-len(decoded) // _CURVE_POINTS)
        shown = {"original": original, "decoded": decoded}
        curves = {
            name: rows[::stride, :_MOST_DIMENSIONS].T.astype(float).round(5).tolist() for name, rows in shown.items()
        }
        return curves | {"dims": dims[:_MOST_DIMENSIONS], "n_dims": len(dims), "n_tokens": int(mask.sum())}
