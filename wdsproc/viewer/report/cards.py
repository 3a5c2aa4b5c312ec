"""A sample's card: its pictures, sounds, curves and text, as JSON for the page's script to draw.

Whatever a card leaves out, it names in one of its notes.
"""

import base64
import io
import json
from dataclasses import dataclass
from typing import Any

from wdsproc.errors import SampleError, UsageError, name_some
from wdsproc.format.dataset.info import Info
from wdsproc.format.samples.sample import Sample
from wdsproc.steps.contents import ACTION_TOKENS, steps_that_wrote
from wdsproc.terminal import count
from wdsproc.viewer.film import Film
from wdsproc.viewer.pictures import PreviewRenderer
from wdsproc.viewer.report.curves import ActionCurves
from wdsproc.viewer.report.limits import Budget, shortened
from wdsproc.viewer.report.sounds import audible_members, seconds_for_each, sound_of
from wdsproc.viewer.report.summary import SampleSummary

CARDS_PER_PAGE = 12  # Those on the first page are made in full.
_MOVING_BYTES, _STILL_BYTES, _ACTION_BYTES = 8_000_000, 16_000_000, 4_000_000  # For all the cards together.
_TEXT_IN_ALL, _TEXT_IN_FULL = 5_000_000, 50_000  # Characters for all the cards together, and for a full one.
_LONGEST_PROBLEM, _MOST_PROBLEMS = 300, 3
_SHORTEST_CUT = 100  # No text is cut to fewer characters than this.

Card = dict[str, Any]


@dataclass(frozen=True)
class Detail:
    """How much of a sample its card holds."""

    most_frames: int
    side: int  # Of a picture, in pixels.
    most_films: int
    most_sounds: int
    sound_seconds: int
    most_characters: int


FULL = Detail(most_frames=48, side=200, most_films=8, most_sounds=3, sound_seconds=30, most_characters=_TEXT_IN_FULL)


def brief_detail(n_cards: int) -> Detail:
    """So many cards get stills, and share the page's sound and text."""
    most_characters = min(_TEXT_IN_FULL, _TEXT_IN_ALL // max(1, n_cards))
    return Detail(1, 160, FULL.most_films, 1, seconds_for_each(n_cards), most_characters)


class CardMaker:
    """Its cards share budgets of bytes. Once a budget is spent, later cards say what they lack."""

    def __init__(self, info: Info) -> None:
        self.renderer = PreviewRenderer(info)
        self._actions = [ActionCurves(name, entry) for name, entry in steps_that_wrote(info, ACTION_TOKENS).items()]
        self._moving_budget, self._still_budget = Budget(_MOVING_BYTES), Budget(_STILL_BYTES)
        self._action_budget = Budget(_ACTION_BYTES)

    def card(self, sample: Sample, summary: SampleSummary, detail: Detail) -> Card:
        """A member that cannot be decoded is added to the summary's problems."""
        card: Card = {"key": summary.key, "shard": summary.shard, "rewards": summary.rewards, "notes": []}
        self._add_films(card, sample, summary, detail)
        self._add_actions(card, sample, summary)
        _add_sounds(card, sample, summary, detail)
        _add_text(card, summary, detail.most_characters)
        card["problems"] = [shortened(problem, _LONGEST_PROBLEM) for problem in summary.problems[:_MOST_PROBLEMS]]
        if (n_more := len(summary.problems) - _MOST_PROBLEMS) > 0:
            card["problems"].append(f"It has {count(n_more, 'more problem')}.")
        return card

    def _add_films(self, card: Card, sample: Sample, summary: SampleSummary, detail: Detail) -> None:
        card["films"], left_out = [], []
        try:
            makers = self.renderer.film_makers(sample, detail.most_frames, detail.side)
        except UsageError as error:  # PyAV is not installed.
            summary.add_problem(error)
            return
        for field, draw in makers.items():
            if len(card["films"]) == detail.most_films:
                left_out.append(field)
                continue
            try:
                entry = self._within_budget(draw(), summary.key)
            except (SampleError, UsageError) as error:
                summary.add_problem(error)
                continue
            if entry:
                card["films"].append(entry)
            else:
                left_out.append(field)
        _note_left_out(card, "the pictures of", left_out)

    def _within_budget(self, film: Film, key: str) -> dict[str, Any] | None:
        """An animation that does not fit becomes a still. None means that a still does not fit either."""
        address, note = _data_address(film), film.note
        is_moving = len(film.frames) > 1
        if is_moving and not self._moving_budget.allows(len(address)):
            address = _data_address(Film(film.field, film.frames[:1], film.fps))
            is_moving, note = False, "only the first frame, to keep the page small"
        if not is_moving and not self._still_budget.allows(len(address)):
            return None
        width, height = film.frames[0].size
        alt = f"{film.field} of {key}"
        return {"field": film.field, "address": address, "note": note, "alt": alt, "width": width, "height": height}

    def _add_actions(self, card: Card, sample: Sample, summary: SampleSummary) -> None:
        card["actions"], left_out = [], []
        for step in self._actions:
            try:
                curves = step.of(sample)
            except (SampleError, UsageError) as error:
                summary.add_problem(error)
                continue
            if self._action_budget.allows(len(json.dumps(curves))):
                card["actions"].append(curves)
            else:
                left_out.append(curves["field"])
        _note_left_out(card, "the plot of", left_out)


def _add_sounds(card: Card, sample: Sample, summary: SampleSummary, detail: Detail) -> None:
    card["sounds"], left_out = [], []
    try:
        members = audible_members(sample)
    except UsageError as error:  # PyAV is not installed.
        summary.add_problem(error)
        return
    for field, member in members.items():
        if len(card["sounds"]) == detail.most_sounds or not detail.sound_seconds:
            left_out.append(field)
            continue
        try:
            card["sounds"].append(sound_of(field, member, detail.sound_seconds))
        except (SampleError, UsageError) as error:
            summary.add_problem(error)
    _note_left_out(card, "the sound of", left_out)


def _add_text(card: Card, summary: SampleSummary, most_characters: int) -> None:
    """The captions get up to half of the characters, and the values get the rest. No one text takes them all."""
    budget = Budget(most_characters // 2)
    longest = max(_SHORTEST_CUT, budget.left * 3 // 4 // max(1, len(summary.captions)))
    captions = [shortened(caption, longest) for caption in summary.captions]
    card["captions"] = [caption for caption in captions if budget.allows(len(caption))]

    budget.left += most_characters // 2
    longest = max(_SHORTEST_CUT, most_characters // 8)
    descriptions = list(summary.descriptions.items())
    card["descriptions"] = [(name, text) for name, text in descriptions if budget.allows(len(name) + len(text))]
    labels = [(name, shortened(it, longest)) for name, it in summary.labels.items() if it not in summary.captions]
    card["labels"] = [(name, text) for name, text in labels if budget.allows(len(name) + len(text))]

    n_captions = len(captions) - len(card["captions"])
    n_values = len(labels) + len(descriptions) - len(card["labels"]) - len(card["descriptions"])
    for number, noun in ((n_captions, "more caption"), (n_values, "more value")):
        if number:
            card["notes"].append(f"To stay small, this page leaves out {count(number, noun)}.")


def _note_left_out(card: Card, what: str, fields: list[str]) -> None:
    if fields:
        card["notes"].append(f"To stay small, this page leaves out {what} {name_some(fields)}.")


def _data_address(film: Film) -> str:
    file = io.BytesIO()
    film.save(file, "WEBP", quality=75, method=2)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
