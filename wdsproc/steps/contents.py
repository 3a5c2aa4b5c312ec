"""Questions about the steps that a dataset records, so that other packages never need to test a step's name."""

import re

from wdsproc.errors import UsageError
from wdsproc.format.dataset.info import Info, declared
from wdsproc.format.samples.selectors import Selector
from wdsproc.steps import BUILT_IN
from wdsproc.steps.base import Contents
from wdsproc.steps.captions import CAPTIONS
from wdsproc.steps.origins import Entry

MOTION_LATENTS, ACTION_TOKENS = Contents("latent", "motion"), Contents("tokens", "actions")
PICTURE_LATENTS, PROMPT_STATES = Contents("latent", "pictures"), Contents("states", "text")
AUDIO_CODES = Contents("tokens", "audio")
_NOUNS = {PICTURE_LATENTS: "vae", PROMPT_STATES: "prompt", AUDIO_CODES: "audio codec"}


def contents_of(entry: Entry | None) -> Contents:
    """Say what a recorded step's field is. Nothing is known of one that a user's step wrote, or that no step did."""
    if entry is None or entry["use"] not in BUILT_IN:
        return Contents()
    return BUILT_IN[entry["use"]].contents(entry["options"])


def has_unpinned_model(entry: Entry) -> bool:
    """Tell whether a user's step names a model whose weights neither `depends` nor a commit in `revision` fixes."""
    options = entry["options"]
    if entry["use"] in BUILT_IN or not (model := model_named_by(entry)):
        return False
    return model not in options.get("depends", ()) and not re.fullmatch("[0-9a-f]{40}", str(options.get("revision")))


def model_named_by(entry: Entry) -> str:
    options = entry["options"]
    return next((str(options[name]) for name in ("checkpoint", "model", "tokenizer") if options.get(name)), "")


def captions_read_by(entry: Entry, instead: str | None = None) -> Selector:
    """Return the selector with which a text step read its captions, or `instead`, decoded in the same way."""
    return Selector(instead or entry["options"]["from"], CAPTIONS)


def steps_that_wrote(info: Info, contents: Contents) -> dict[str, Entry]:
    return {name: entry for name, entry in declared(info, "steps").items() if contents_of(entry) == contents}


def step_named(info: Info, name: str, contents: Contents) -> Entry:
    """Return the entry of the step with this name, which must have written these contents."""
    steps = steps_that_wrote(info, contents)
    if name not in steps:
        noun = _NOUNS.get(contents, contents.of)
        raise UsageError(
            f"the dataset has no {noun} step '{name}'. It has: {', '.join(steps) or 'none'}. "
            "Give such a step's name as `step`. If you named several folders, it must have run alike in all of them"
        )
    return dict(steps[name])
