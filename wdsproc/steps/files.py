"""Options that name a file or a folder, on this machine or on the Hugging Face hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, ValidationInfo

from wdsproc.errors import SampleError, UsageError
from wdsproc.format.samples import codecs
from wdsproc.format.storage.addresses import is_remote
from wdsproc.steps.base import recipe_folder
from wdsproc.steps.pins import Pins, split_repository

_ON_HUB = re.compile(r"hf://(?P<repository>(?:datasets/)?[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<name>.+)")
# Files that version control, editors, file browsers and caches write. A change in them must not run a step again.
_IGNORED_NAMES = re.compile(
    r"\.(git.*|hg|svn|dvc|DS_Store|_.*|nfs[0-9a-f]+|#.*|.*\.sw[a-p]|idea|vscode|ipynb_checkpoints|venv|tox|wdsproc"
    r"|(.*_)?cache)|__pycache__"
)


def _absolute(address: Any, validation: ValidationInfo) -> Any:
    if not isinstance(address, str | os.PathLike):
        return address
    text = os.fspath(address)
    if is_remote(text) and not text.startswith("hf://"):
        raise ValueError("write a local path, or hf://owner/repo/file")
    if not text.startswith("hf://"):
        return os.path.abspath(recipe_folder(validation) / os.path.expanduser(text))
    if not _ON_HUB.fullmatch(text):
        raise ValueError("write hf://owner/repo/file, or hf://datasets/owner/repo/file")
    return text


def _folder_or_name(value: Any, validation: ValidationInfo) -> Any:
    if not isinstance(value, str | os.PathLike) or not value:
        return value
    name = os.fspath(value)
    path = recipe_folder(validation) / os.path.expanduser(name)
    if path.is_dir():
        return os.path.abspath(path)
    if path.exists() or name.startswith((".", "/", "~")):
        raise ValueError(f"{path} is not a folder. A model is one, as `save_pretrained` writes it")
    return name


def _dataset(address: Any, validation: ValidationInfo) -> Any:
    return address if isinstance(address, str) and is_remote(address) else _absolute(address, validation)


DatasetOption = Annotated[str, BeforeValidator(_dataset)]
FileOption = Annotated[str, BeforeValidator(_absolute)]  # A path, or hf://owner/repo/file.
FolderOrHubName = Annotated[str, Field(min_length=1), BeforeValidator(_folder_or_name)]  # A folder is made absolute.


def pinned(address: str, pins: Pins) -> str:
    """Put the commit into a hub address. A local path is returned as it is."""
    if parts := _ON_HUB.fullmatch(address):
        return f"hf://{parts['repository']}@{pins.revision(parts['repository'], parts['revision'])}/{parts['name']}"
    return address


def local_file(address: str) -> Path:
    """Return the file's path on this machine, after downloading it if it is on the hub."""
    parts = _ON_HUB.fullmatch(address)
    if parts is None:
        if not os.path.isfile(address):
            raise UsageError(f"there is no file {address}. Check the path")
        return Path(address)
    from huggingface_hub import errors, hf_hub_download

    kind, repository = split_repository(parts["repository"])
    try:
        return Path(hf_hub_download(repository, parts["name"], repo_type=kind, revision=parts["revision"]))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise UsageError(
            f"cannot get {address}: {reason}. Check the address and the connection. "
            "For a private file, run `hf auth login`"
        ) from None


def file_in(place: str, revision: str | None, name: str) -> Path | None:
    """Return a file of a folder or a hub model, or None if it has no such file.

    A lost connection is an error. In offline mode, a file that is not in the cache counts as missing.
    """
    if os.path.isabs(place):
        return Path(place, name) if Path(place, name).is_file() else None
    from huggingface_hub import _CACHED_NO_EXIST, is_offline_mode, try_to_load_from_cache

    if try_to_load_from_cache(place, name, revision=revision) is _CACHED_NO_EXIST:
        return None
    try:
        return local_file(f"hf://{place}@{revision}/{name}")
    except UsageError as error:
        if is_offline_mode() or _is_missing_on_hub(error.__context__):
            return None
        raise


def _is_missing_on_hub(error: BaseException | None) -> bool:
    """Tell whether an error means that the hub has no such file.

    A mirror's 404 may lack the hub's error code, and huggingface_hub then reports a failed connection.
    """
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):
        return type(error.__cause__) is errors.HfHubHTTPError and error.__cause__.response.status_code == 404
    return isinstance(error, errors.RemoteEntryNotFoundError)


def hidden_files_in(folders: Sequence[Path]) -> dict[str, Path]:
    """Find the files that `files_in` leaves out as hidden, by the name `<folder's position>/<relative path>`."""
    found = {}
    for position, folder in enumerate(folders):
        for parent, inner, names in os.walk(folder, followlinks=True):
            inner[:] = [name for name in inner if not _IGNORED_NAMES.fullmatch(name)]
            for path in (Path(parent, name) for name in names if not _IGNORED_NAMES.fullmatch(name)):
                name = f"{position}/{path.relative_to(folder).as_posix()}"
                if "/." in name and path.is_file():
                    found[name] = path
    return found


def read_array(address: str) -> np.ndarray:
    try:
        array: np.ndarray = codecs.decode("npy", local_file(address).read_bytes())
    except SampleError as error:
        raise UsageError(f"{address}: {str(error).removeprefix('npy: ')}") from None
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise UsageError(f"{address} must hold finite numbers")
    return array
