"""A user's own step: a function or a class that turns a batch into a batch."""

import inspect
import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, Field, PrivateAttr, ValidationInfo, model_validator
from pydantic_core import PydanticSerializationError

from wdsproc.errors import UsageError, suggestion
from wdsproc.format.samples.options import Needs
from wdsproc.models.transfer import Device
from wdsproc.steps.base import Specs, Step, Texts, recipe_folder
from wdsproc.steps.encoder import Encoder
from wdsproc.steps.files import hidden_files_in
from wdsproc.steps.pins import Pins, files_in
from wdsproc.steps.user.code import code_files, import_object, running_user_code, source_file, under
from wdsproc.steps.user.encoder import UserEncoder


class UserStep(Step):
    model_config = ConfigDict(extra="allow", frozen=True)
    # `compile` and `revision` are not listed here, because on a user's step they are the user's own options.
    not_identifying: ClassVar[set[str]] = {"batch_size", "use", "depends"}
    not_recorded: ClassVar[set[str]] = {"use", "batch_size", "precision"}

    sources: Specs = Field(alias="from", min_length=1)
    depends: Texts = Field(default_factory=list)
    version: str | None = Field(None, coerce_numbers_to_str=True)
    _folder: Path = PrivateAttr()
    _root: Path | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _check(self, validation: ValidationInfo) -> Self:
        self._folder = recipe_folder(validation)
        try:
            self.model_dump(mode="json")
        except PydanticSerializationError as error:
            raise ValueError(f"options must be plain values, such as YAML can hold ({error})") from None
        return self

    @property
    def needs(self) -> Needs:
        return Needs()

    @property
    def suffixes(self) -> None:
        return None

    def identity(self, pins: Pins) -> dict[str, Any]:
        module, name = self._target()
        source = source_file(module, self._folder)
        files = {path: pins.digest(self._folder / Path(path).expanduser()) for path in self.depends}
        identity = super().identity(pins) | {"use": name, "depends": list(files.values())}
        for option, value in (self.model_extra or {}).items():
            if isinstance(value, str) and value in files:  # It names a file, which counts by its content.
                identity[option] = files[value]
            elif isinstance(value, dict | list):  # As text, because the step sees the order of a mapping's keys.
                identity[option] = json.dumps(identity[option])
        if self.version is None:
            return identity | {"step file": pins.digest(source)}
        # With a version the file is not hashed, so only its name tells it from another with the same function.
        return identity | {"use": self.use}

    def provenance(self, pins: Pins) -> dict[str, Any]:
        identity = self.identity(pins)
        hashes = {"source_xxh3_128": identity.get("step file"), "depends_xxh3_128": identity["depends"]}
        return super().provenance(pins) | {name: value for name, value in hashes.items() if value}

    def own_files(self) -> list[Path]:
        named = [Path(os.path.abspath(self._folder / path)) for path in self.depends if path[0] not in "/~"]
        read = [file for path in named for file in (files_in(path) if path.is_dir() else [path])]
        return [*code_files(self._target()[0], self._folder), *read, *hidden_files_in(named).values()]

    def hidden_files(self) -> dict[str, Path]:
        return hidden_files_in([self._folder / Path(path).expanduser() for path in self.depends])

    def copied_to(self, root: Path) -> Self:
        step = self.model_copy()
        step._folder, step._root = under(root, self._folder), root
        return step

    def default_batch_size(self, on_gpu: bool) -> int:
        return 128 if on_gpu else 32

    def load(self, device: Device) -> Encoder:
        module, name = self._target()
        target = import_object(module, name, self._folder)
        options = dict(self.model_extra or {})
        call: Any
        if inspect.isclass(target):
            self._check_call(target, [], {"device": device.name} | options)
            with running_user_code():
                call = target(**{"device": device.name} | options)
            self._check_call(call, self.sources, {})
        else:
            self._check_call(target, self.sources, options)
            call = partial(target, **options)
        return UserEncoder(call, self.use, str(self.precision), device)

    def _target(self) -> tuple[str, str]:
        """Split `use` into the module or file, and the name of the function or class."""
        module, _, name = self.use.rpartition(":")
        return str(under(self._root, Path(module).expanduser())) if module.startswith(("/", "~")) else module, name

    def _check_call(self, target: Any, arguments: Sequence[object], options: dict[str, Any]) -> None:
        """Check the step's signature once, so that a wrong option does not look like a fault of every sample."""
        if not callable(target):
            raise UsageError(f"{self.use} needs a method __call__(self, batch)")
        try:
            signature = inspect.signature(target)
        except ValueError:  # Compiled functions may not tell.
            return
        try:
            signature.bind(*arguments, **options)
        except TypeError as error:
            known = [*signature.parameters, *type(self).model_fields]
            hints = (suggestion(name, known) for name in options if name not in known)
            given = ", ".join(["batch"] * len(arguments) + [f"{name}=..." for name in options])
            raise UsageError(f"{self.use} takes {signature} and is given ({given}): {error}.{''.join(hints)}") from None
