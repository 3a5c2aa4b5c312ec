"""What loading any transformers model has in common."""

import logging

import transformers


def load_quietly() -> None:
    """Reports on unused weights and loading bars would bury the run's own progress. Errors still show."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
