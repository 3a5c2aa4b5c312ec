"""Every request to remote storage. Each is retried after a transient error, and fails as an `OSError`."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from wdsproc.errors import UsageError, require_extra
from wdsproc.format.storage import addresses, hub, limits
from wdsproc.format.storage.atomic import Stamp
from wdsproc.format.storage.retries import with_retries

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_REQUESTS_AT_ONCE = 32
# Where file systems report a file's version, best first. A listing and a `stat` must lead to the same one.
_VERSION_KEYS = ("ETag", "etag", "blob_id", "mtime", "Last-Modified", "LastModified", "last_modified", "modify")

_kept_for_children: dict[int, Any] = {}


def _keep_connections() -> None:
    """Keep a forked child from freeing the file systems that it inherits, which fsspec drops from its cache there.

    Freeing one takes its sockets out of the event loop's epoll set. The parent has the very same set, and would
    never hear the answer to its next request.
    """
    if fsspec := sys.modules.get("fsspec"):
        for kind in list(fsspec.registry.values()):
            if getattr(kind, "async_impl", False):
                _kept_for_children.update((id(system), system) for system in list(kind._cache.values()))


os.register_at_fork(before=_keep_connections)


class ShortRead(ConnectionError):
    pass


def together(function: Callable[[_In], _Out], items: Iterable[_In]) -> list[_Out]:
    """Map a function over the items on many threads, keeping their order. It suits functions that wait for requests."""
    listed = list(items)
    if len(listed) < 2:
        return list(map(function, listed))
    results: list[_Out] = []
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        for start in range(0, len(listed), 4096):  # A future for each of a million would take gigabytes.
            results += pool.map(function, listed[start : start + 4096])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return results


def request(address: str, action: Callable[[Any, str], _Out]) -> _Out:
    """Call `action` with the address's file system and its path there. Listings are never taken from a cache."""

    def afresh(system: Any, path: str) -> _Out:
        forget_listings(system, path)
        return action(system, path)

    return _request(address, afresh)


def forget_listings(system: Any, path: str) -> None:
    # Given a path, adlfs keeps the parent's listing. Given none, the Hub's client looks up the repository again.
    system.invalidate_cache(path if system.protocol == "hf" else None)


def stat(address: str) -> Stamp | None:
    """Return the file's stamp, or None if there is no such file."""
    try:
        return stamp_of(request(address, details), address)
    except FileNotFoundError:
        return None


def has_stamp(address: str, stamp: Stamp) -> bool:
    """Whether the file is still the one that was listed. On the Hub, a yes costs no API call."""
    if addresses.is_hub(address):
        with suppress(FileNotFoundError):
            if _request(address, partial(hub.confirms, stamp=stamp)):
                return True
    return stat(address) == stamp


def details(system: Any, path: str) -> dict[str, Any]:
    """Return what fsspec knows about one file."""
    # Without `expand_info`, the Hugging Face Hub would list the whole folder.
    options = {"expand_info": True} if system.protocol == "hf" else {}
    return dict(system.info(path, **options))


def stamp_of(details: dict[str, Any], address: str) -> Stamp | None:
    if details["type"] == "directory":
        return None
    if details["size"] is None:
        raise UsageError(f"the server does not say how large {address} is. Read it with pipe:curl -fsSL ...")
    versions = (str(details[key]).strip('"') for key in _VERSION_KEYS if details.get(key))
    return Stamp(details["size"], next(versions, ""))


def list_folder(address: str) -> dict[str, Stamp | None]:
    """Return the stamp of each file by name, and None for each subfolder. A missing folder has no entries."""

    def entries(system: Any, path: str) -> dict[str, Stamp | None]:
        inside = (it for it in system.ls(path, detail=True) if it["name"].strip("/") != path.strip("/"))
        return {it["name"].rstrip("/").rpartition("/")[2]: stamp_of(it, address) for it in inside}

    try:
        return request(address, entries)
    except FileNotFoundError:
        return {}


def glob(pattern: str) -> dict[str, Stamp | None]:
    """Return the stamp of each match by address, and None for a folder."""

    def matches(system: Any, path: str) -> dict[str, Stamp | None]:
        # fsspec gives paths without the scheme and host, so those come from the pattern.
        first_magic = re.search(r"[*?[]", path)
        root = path[: first_magic.start() if first_magic else None].rpartition("/")[0]
        start = pattern[: len(pattern) - len(path) + len(root)]
        return {start + name[len(root) :]: stamp_of(it, pattern) for name, it in system.glob(path, detail=True).items()}

    return request(pattern, matches)


def read(address: str) -> bytes | None:
    try:
        if addresses.is_hub(address):
            return _request(address, hub.read)
        return bytes(request(address, lambda system, path: system.cat_file(path)))
    except FileNotFoundError:
        return None


def read_range(address: str, start: int, end: int, size: int) -> bytes:
    """Read exactly this range of a file of `size` bytes.

    A server that does not support ranges returns the whole file.
    """

    def fetch(system: Any, path: str) -> bytes:
        if addresses.is_hub(address):
            data = hub.read(system, path, (start, end))
        else:
            forget_listings(system, path)
            options = {} if system.async_impl else {"cache_type": "none"}  # A synchronous file would read ahead.
            data = system.cat_file(path, start=start, end=end, **options)
        if len(data) not in (end - start, size):
            raise ShortRead(f"got {len(data):,} of {end - start:,} bytes, so the file may have changed")
        return bytes(data)

    return _request(address, fetch)


def _request(address: str, action: Callable[[Any, str], _Out]) -> _Out:
    system, path = _file_system(address.removeprefix(addresses.CACHED))
    return with_retries(address, lambda: action(system, path))


def _file_system(address: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    if address.startswith("s3://"):
        require_extra("s3", "s3fs")
    try:
        options = _web_options(address) if addresses.is_http(address) else {}
        system, path = url_to_fs(address, **options)
    except (ImportError, ValueError) as error:
        raise UsageError(f"cannot reach {address}: {error}") from None
    return system, path


def _web_options(address: str) -> dict[str, Any]:
    options: dict[str, Any] = {"get_client": partial(_web_client, limits.read_timeout())}
    if "?" in address:  # A signed address must reach the server as it is.
        options["encoded"] = True
    scheme = address.partition("://")[0].rpartition("::")[2]
    return {scheme: options}


async def _web_client(read_timeout: int | None, **configured: Any) -> Any:
    """Make an aiohttp session that obeys the proxy variables, and times out on silence, not on a long download."""
    import aiohttp

    timeout = aiohttp.ClientTimeout(total=None, sock_connect=read_timeout, sock_read=read_timeout)
    defaults: dict[str, Any] = {"trust_env": True, "timeout": timeout}
    return aiohttp.ClientSession(**defaults | configured)
