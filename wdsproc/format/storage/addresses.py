"""Addresses, which are local paths or fsspec URLs. A URL may hold a secret, so store and compare only `public(url)`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, unquote

from wdsproc.errors import UsageError, redact

PIPE, CACHED = "pipe:", "simplecache::"

Address = str | os.PathLike[str]
Addresses = Address | Sequence[Address]

_URL = re.compile(r"[a-z][a-z0-9+]*(://|::)", re.IGNORECASE)
_HTTP = re.compile(r"(\w+::)*https?://", re.IGNORECASE)


def as_list(addresses: Addresses) -> list[str]:
    listed = []
    # Each is checked as it comes, because listing an open dataset would read all of its samples.
    for address in [addresses] if isinstance(addresses, str | os.PathLike) else addresses:
        if not isinstance(address, str | os.PathLike):
            given = redact(repr(addresses))  # Once it is cut short, a password may no longer look like one.
            raise UsageError(f"name the shards by a path or URL, or a list of them, not by {given:.100}")
        listed.append(os.fspath(address))
    if not listed:
        raise UsageError("the list of shards is empty. Name a folder, a glob or at least one shard")
    return listed


def is_remote(address: str) -> bool:
    return _URL.match(address) is not None and not address.startswith(("file://", PIPE))


def is_http(address: str) -> bool:
    return _HTTP.match(address) is not None


def is_hub(address: str) -> bool:
    return address.removeprefix(CACHED).startswith("hf://")


def local_path(address: Address, base: Path = Path()) -> Path:
    """Return the absolute path of an address that must be on this machine."""
    text = os.fspath(address)
    if text.startswith(PIPE) or is_remote(text):
        raise UsageError(f"a local path is needed here, not a {text.partition(':')[0]}: address")
    return (base / os.path.expanduser(text.removeprefix("file://"))).absolute()


def resolved(address: Address, base: Path = Path()) -> str:
    """Normalise an address, so that two ways of writing one folder or file compare equal."""
    text = os.fspath(address)
    if not is_remote(text):
        return os.path.realpath(local_path(text, base))
    path, query = _split_query(text)
    return path.rstrip("/") + query


def join(folder: str, name: str) -> str:
    """Append a name to a folder's address. A web address keeps its query, which may be a signature for the folder."""
    path, query = _split_query(folder)
    return f"{path.rstrip('/')}/{quote(name) if is_http(folder) else name}{query}"


def split(address: str) -> tuple[str, str]:
    """Split an address into its folder and its name."""
    path, query = _split_query(address)
    folder, _, name = path.rpartition("/")
    return (folder or "/") + query, os.path.basename(unquote(name)) if is_http(address) else name


def public(address: str) -> str:
    """Return the address without credentials and without `simplecache::`."""
    return redact(_split_query(address.removeprefix(CACHED))[0]) if is_remote(address) else address


def _split_query(address: str) -> tuple[str, str]:
    path, mark, query = address.partition("?") if is_http(address) else (address, "", "")
    return path, mark + query
