"""Options that name a file: a path, or `hf://owner/repo/file` on the Hugging Face hub."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, ValidationInfo

from wdsproc.errors import SampleError, UsageError
from wdsproc.format import codecs
from wdsproc.steps.base import recipe_folder
from wdsproc.steps.pins import Pins, split_repository

_ON_HUB = re.compile(r"hf://(?P<repository>(?:datasets/)?[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<name>.+)")


def _absolute(address: Any, validation: ValidationInfo) -> Any:
    if not isinstance(address, str | os.PathLike):
        return address
    text = os.fspath(address)
    if not text.startswith("hf://"):
        return os.path.abspath(recipe_folder(validation) / os.path.expanduser(text))
    if not _ON_HUB.fullmatch(text):
        raise ValueError("write hf://owner/repo/file, or hf://datasets/owner/repo/file")
    return text


FileOption = Annotated[str, BeforeValidator(_absolute)]


def pinned(address: str, pins: Pins) -> str:
    """A hub address with its commit in it; a path as it is."""
    if parts := _ON_HUB.fullmatch(address):
        return f"hf://{parts['repository']}@{pins.revision(parts['repository'], parts['revision'])}/{parts['name']}"
    return address


def local_file(address: str) -> Path:
    """The file on this machine, downloaded first if need be."""
    parts = _ON_HUB.fullmatch(address)
    if parts is None:
        if not os.path.isfile(address):
            raise UsageError(f"there is no file {address}")
        return Path(address)
    from huggingface_hub import errors, hf_hub_download

    kind, repository = split_repository(parts["repository"])
    try:
        return Path(hf_hub_download(repository, parts["name"], repo_type=kind, revision=parts["revision"]))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise UsageError(f"cannot get {address}: {str(error).splitlines()[0]}") from None


def read_array(address: str) -> np.ndarray:
    try:
        array: np.ndarray = codecs.decode("npy", local_file(address).read_bytes())
    except SampleError as error:
        raise UsageError(f"{address}: {str(error).removeprefix('npy: ')}") from None
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise UsageError(f"{address} must hold finite numbers")
    return array
