"""What the steps that a dataset records have written."""

from wdsproc.errors import UsageError
from wdsproc.format.dataset.info import Info, declared
from wdsproc.format.samples.selectors import Selector
from wdsproc.steps import BUILT_IN
from wdsproc.steps.base import Contents
from wdsproc.steps.builtin.text import CAPTIONS
from wdsproc.steps.origins import Entry

MOTION_LATENTS, ACTION_TOKENS = Contents("latent", "motion"), Contents("tokens", "actions")


def contents_of(entry: Entry | None) -> Contents:
    """Nothing is known of a field that a user's step wrote, or that no step did."""
    if entry is None or entry["use"] not in BUILT_IN:
        return Contents()
    return BUILT_IN[entry["use"]].contents(entry["options"])


def captions_read_by(entry: Entry, instead: str | None = None) -> Selector:
    """The selector of a step that embedded text, or another that is read in the same way."""
    return Selector(instead or entry["options"]["from"], CAPTIONS)


def steps_that_wrote(info: Info, contents: Contents) -> dict[str, Entry]:
    return {name: entry for name, entry in declared(info, "steps").items() if contents_of(entry) == contents}


def step_named(info: Info, name: str, contents: Contents) -> Entry:
    steps = steps_that_wrote(info, contents)
    if name not in steps:
        raise UsageError(f"the dataset has no {contents.of} step '{name}'. It has: {', '.join(steps) or 'none'}")
    return dict(steps[name])
