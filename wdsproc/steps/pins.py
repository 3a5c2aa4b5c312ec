"""Pins are the choices that a recipe leaves open, such as a model's commit.

The first run records them for later ones.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import xxhash

from wdsproc.errors import UsageError
from wdsproc.format.samples.options import AS_SHOWN, AS_STORED
from wdsproc.format.storage.byte_sources import digest_of_file

_ALWAYS_HASHED_BELOW = 1 << 20  # Two quick edits can leave a small file's size and time the same.
PRECISION, REVISION, FILE_HASH = "precision of ", "revision of ", "hash of "  # How the names of pins begin.
READS = "reads steps"  # In a step's identity, the fingerprints of the steps that it reads.


class Pins:
    """Looks each pin up among those `recorded`, or else settles it now. `used` collects the pins for the next run."""

    def __init__(
        self,
        recorded: dict[str, Any],
        has_bfloat16: Callable[[], bool] = lambda: False,
        earlier_steps: Sequence[dict[str, Any]] = (),
    ) -> None:
        """`earlier_steps` are the identities of the steps whose results the output already holds."""
        self._recorded, self._earlier_steps = recorded, earlier_steps
        self._has_bfloat16 = has_bfloat16
        self.used: dict[str, Any] = {}

    def fast_precision(self, use: str) -> str:
        """Choose bfloat16 if the first run's devices had it, unless the output has float32 results of this step."""

        def settle() -> str:
            earlier = {step.get("precision") for step in self._earlier_steps if step.get("use") == use}
            return "bfloat16" if "float32" not in earlier and self._has_bfloat16() else "float32"

        return self._pin(f"{PRECISION}{use}", settle)

    def picture_rules(self) -> dict[str, str]:
        """Choose how pictures decode: as a viewer shows them, or as stored in an output that predates this pin."""
        is_begun = bool(self._recorded or self._earlier_steps)
        rules = self._pin("pictures", lambda: "as stored" if is_begun else "as shown")
        return AS_STORED if rules == "as stored" else AS_SHOWN

    def has_results_of(self, identity: dict[str, Any]) -> bool:
        """Whether the output holds results of this step, whichever steps it read."""
        return any({**earlier, READS: None} == {**identity, READS: None} for earlier in self._earlier_steps)

    def was_run_as(self, identity: dict[str, Any]) -> bool:
        """Whether the output holds results of a step whose identity has all these parts, and reads the same steps."""
        return any(
            it.items() >= identity.items() and it.get(READS) == identity.get(READS) for it in self._earlier_steps
        )

    def revision(self, repository: str, named: str | None) -> str:
        """Return a hub model's commit. A branch or tag that the recipe names is looked up every time."""
        if named is not None:
            return _resolve_revision(repository, named)
        return self._pin(f"{REVISION}{repository}", lambda: _resolve_revision(repository, None))

    def digest(self, path: Path) -> str:
        """The hash of a file's content, or of the names and contents of a folder's files."""
        if path.is_dir():
            return digest_of_json({file.relative_to(path).as_posix(): self.digest(file) for file in files_in(path)})
        try:
            status = path.stat()
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        if status.st_size < _ALWAYS_HASHED_BELOW:
            return digest_of_file(path)
        # A link may be pointed at another file, and a copy may keep its original's size and modification time.
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return self._pin(f"{FILE_HASH}{path.resolve()} at {stamp}", lambda: digest_of_file(path))

    def recall(self, name: str) -> str | None:
        """Return a pin if an earlier run recorded it, and keep it for later runs. It is never settled here."""
        return self._pin(name, str) if name in self._recorded else None

    def _pin(self, name: str, settle: Callable[[], str]) -> str:
        if name not in self.used:
            self.used[name] = self._recorded.get(name) or settle()
        return str(self.used[name])


def digest_of_json(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def split_repository(repository: str) -> tuple[str, str]:
    """Split a hub repository's address into its kind, "model" or "dataset", and its name."""
    is_dataset = repository.startswith("datasets/") and repository.count("/") == 2
    return ("dataset", repository.removeprefix("datasets/")) if is_dataset else ("model", repository)


def files_in(folder: Path) -> Iterator[Path]:
    """Yield every file under a folder, except hidden files and Python's caches."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _resolve_revision(repository: str, revision: str | None) -> str:
    """Ask the hub for a revision's commit. `repository` is owner/name, or datasets/owner/name for a dataset."""
    from huggingface_hub import HfApi, errors

    kind, name = split_repository(repository)
    try:
        return str(HfApi().resolve_revision(name, repo_type=kind, revision=revision).resolved)
    except errors.RevisionResolutionError:
        raise UsageError(
            f"the {kind} '{name}' is not in the local cache, and the Hugging Face hub cannot be reached. "
            "Run once with a connection, or name a folder that holds it"
        ) from None
    except errors.RevisionNotFoundError:
        raise UsageError(
            f"the {kind} '{name}' has no revision '{revision}'. Name a branch, tag or commit that it has"
        ) from None
    except (errors.HfHubHTTPError, errors.HFValidationError):
        raise UsageError(
            f"the {kind} '{name}' is neither a folder nor a {kind} that the Hugging Face hub will give us. "
            "Check the name; for a private or gated one, run `hf auth login`"
        ) from None
