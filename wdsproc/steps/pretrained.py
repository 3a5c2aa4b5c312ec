"""Steps whose `model` is a hub name or a folder."""

import os
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import StrictBool, model_validator

from wdsproc.format.storage.atomic import parse_json_object
from wdsproc.steps.base import Step
from wdsproc.steps.files import FolderOrHubName, file_in
from wdsproc.steps.pins import Pins


class PretrainedStep(Step):
    not_identifying: ClassVar[set[str]] = Step.not_identifying | {"model", "revision"}

    model: FolderOrHubName
    revision: str | None = None
    compile: StrictBool = False

    @model_validator(mode="after")
    def _check_revision(self) -> Self:
        if self.is_folder and self.revision is not None:
            raise ValueError(f"`revision` is for hub models, and {self.model} is a folder. Leave it out")
        return self

    @property
    def title(self) -> str:
        return self.model

    @property
    def is_folder(self) -> bool:
        return os.path.isabs(self.model)

    def settled(self, pins: Pins) -> Self:
        revision = None if self.is_folder else pins.revision(self.model, self.revision)
        return super().settled(pins).model_copy(update={"revision": revision})

    def identity(self, pins: Pins) -> dict[str, Any]:
        return super().identity(pins) | {"model": self._weights(pins)}

    def provenance(self, pins: Pins) -> dict[str, Any]:
        return super().provenance(pins) | {"weights_xxh3_128" if self.is_folder else "revision": self._weights(pins)}

    def read_json(self, name: str) -> dict[str, Any] | None:
        """A file of a settled step's model, or None if it has no such file."""
        path = file_in(self.model, self.revision, name)
        return None if path is None else parse_json_object(path.read_bytes(), path)

    def _weights(self, pins: Pins) -> str | None:
        """Identify the weights: by the hash of a folder, or by the commit of a hub model."""
        return pins.digest(Path(self.model)) if self.is_folder else self.revision
