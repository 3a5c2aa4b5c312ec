"""What loading any transformers model has in common."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import transformers

from wdsproc.errors import UsageError, name_some


def load_quietly() -> None:
    """Reports on unused weights and loading bars would bury the run's own progress. Errors still show."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)


@contextmanager
def noting_missing_weights() -> Iterator[list[str]]:
    """The weights that transformers leaves random in the models loaded within this, also by another library."""
    missing: list[str] = []
    from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__

    def noting(model_class: type, *arguments: Any, **options: Any) -> Any:
        model, report = from_pretrained(model_class, *arguments, **options | {"output_loading_info": True})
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
