"""Helpers for loading and running any transformers model."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import transformers
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from wdsproc.errors import UsageError, name_some


def load_quietly() -> None:
    """Silence transformers' loading bars and reports, which would bury the run's progress. Errors still show."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)


@contextmanager
def noting_missing_weights() -> Iterator[list[str]]:
    """Collect the names of the weights that transformers leaves random, in any model loaded within this block.

    It patches `from_pretrained`, because sentence-transformers calls that itself and does not pass the report on.
    """
    missing: list[str] = []
    from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__

    def noting(model_class: type, *arguments: Any, **options: Any) -> Any:
        model, report = from_pretrained(model_class, *arguments, **(options | {"output_loading_info": True}))
        missing.extend(name for name in report["missing_keys"] if not name.endswith("num_batches_tracked"))
        return (model, report) if options.get("output_loading_info") else model

    with patch.object(transformers.PreTrainedModel, "from_pretrained", classmethod(noting)):
        yield missing


def refuse_missing_weights(names: Iterable[str]) -> None:
    if names := sorted(names):
        raise UsageError(
            f"its checkpoint lacks weights, which would be left random: {name_some(names)}. "
            "A model that needs its own remote code looks like this; it can run in a step of your own"
        )


@contextmanager
def masks_unread() -> Iterator[None]:
    """Stop transformers from checking whether an attention mask can be left out, which would wait for the device."""
    originals = {name: ALL_MASK_ATTENTION_FUNCTIONS[name] for name in ("sdpa", "eager")}

    def without_reading(make_mask: Any) -> Any:
        never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return lambda *arguments, **options: make_mask(*arguments, **(options | never_skip))

    ALL_MASK_ATTENTION_FUNCTIONS.update({name: without_reading(function) for name, function in originals.items()})
    try:
        yield
    finally:
        ALL_MASK_ATTENTION_FUNCTIONS.update(originals)
