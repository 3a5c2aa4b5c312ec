"""Every request to remote storage. Each is tried again after a passing fault, and fails as an `OSError`."""

import errno
import os
import random
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from wdsproc.errors import UsageError, WdsprocError, redact, require_extra
from wdsproc.format.storage import addresses, limits
from wdsproc.format.storage.atomic import Stamp

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_REQUESTS_AT_ONCE = 32
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
# By preference. A listing and a request for one file must agree on the first that they have.
_VERSION_KEYS = ("ETag", "etag", "blob_id", "mtime", "Last-Modified", "LastModified", "last_modified", "modify")
_LASTING = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_LASTING_BY_NAME = re.compile("Credential|Param|Invalid|Certificate|NotImplemented|TypeError|ValueError")
_PASSING_STATUSES = (408, 425, 429)


class ShortRead(ConnectionError):
    pass


def together(function: Callable[[_In], _Out], items: Iterable[_In]) -> list[_Out]:
    """For functions that mostly wait for a request."""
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
    system, path = _file_system(address.removeprefix(addresses.CACHED))
    attempt = 0
    while True:
        try:
            system.invalidate_cache(path)
            return action(system, path)
        except (WdsprocError, MemoryError):
            raise
        except Exception as raised:
            # For HTTP, fsspec reports any failure to look at a file as its absence.
            error = raised.__cause__ if addresses.is_http(address) and raised.__cause__ else raised
            if (attempt := attempt + 1) > limits.RETRIES.value or not _may_pass(error):
                raise _as_os_error(error, address, attempt) from None
        time.sleep(min(_FIRST_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE) * random.SystemRandom().uniform(0.75, 1.25))


def stat(address: str) -> Stamp | None:
    """None unless there is such a file."""
    try:
        return stamp_of(request(address, details), address)
    except FileNotFoundError:
        return None


def details(system: Any, path: str) -> dict[str, Any]:
    # Asked plainly, the Hugging Face hub would list the whole folder.
    return dict(system.info(path, **{"expand_info": True} if system.protocol == "hf" else {}))


def stamp_of(details: dict[str, Any], address: str) -> Stamp | None:
    if details["type"] == "directory":
        return None
    if details["size"] is None:
        raise UsageError(f"the server does not say how large {address} is. Read it with pipe:curl -fsSL ...")
    return Stamp(details["size"], next((str(details[key]).strip('"') for key in _VERSION_KEYS if details.get(key)), ""))


def list_folder(address: str) -> dict[str, Stamp | None]:
    """By name, with None for a folder. Empty if there is no such folder."""

    def entries(system: Any, path: str) -> dict[str, Stamp | None]:
        inside = (it for it in system.ls(path, detail=True) if it["name"].strip("/") != path.strip("/"))
        return {it["name"].rstrip("/").rpartition("/")[2]: stamp_of(it, address) for it in inside}

    try:
        return request(address, entries)
    except FileNotFoundError:
        return {}


def glob(pattern: str) -> dict[str, Stamp | None]:
    """By address."""

    def matches(system: Any, path: str) -> dict[str, Stamp | None]:
        # fsspec gives paths without the scheme and host, so those come from the pattern.
        first_magic = re.search(r"[*?[]", path)
        root = path[: first_magic.start() if first_magic else None].rpartition("/")[0]
        start = pattern[: len(pattern) - len(path) + len(root)]
        return {start + name[len(root) :]: stamp_of(it, pattern) for name, it in system.glob(path, detail=True).items()}

    return request(pattern, matches)


def read(address: str) -> bytes | None:
    try:
        return bytes(request(address, lambda system, path: system.cat_file(path)))
    except FileNotFoundError:
        return None


def read_range(address: str, start: int, end: int, size: int) -> bytes:
    """Exactly this range of a file of this size; or all of it, from a server that knows no ranges."""

    def fetch(system: Any, path: str) -> bytes:
        options: dict[str, Any] = {} if system.async_impl else {"cache_type": "none"}
        data = system.cat_file(
            path, start=start, end=end, **options | ({"size": size} if system.protocol == "hf" else {})
        )
        if len(data) not in (end - start, size):
            raise ShortRead(f"got {len(data):,} of {end - start:,} bytes. Has the file changed?")
        return bytes(data)

    return request(address, fetch)


def _file_system(address: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    if address.startswith("s3://"):
        require_extra("s3", "s3fs")
    try:
        # A signed address must reach the server as it is.
        system, path = url_to_fs(address, **{"encoded": True} if addresses.is_http(address) and "?" in address else {})
    except (ImportError, ValueError) as error:
        raise UsageError(f"cannot reach {address}: {error}") from None
    return system, path


def _status(error: BaseException) -> int | None:
    found = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    return found if isinstance(found, int) else None


def _may_pass(error: BaseException) -> bool:
    if status := _status(error):
        return status >= 500 or status in _PASSING_STATUSES
    is_refusal = isinstance(error, _LASTING) or getattr(error, "errno", None) in (errno.EINVAL, errno.ENOSPC)
    return not (is_refusal or _LASTING_BY_NAME.search(type(error).__name__))


def _as_os_error(error: BaseException, address: str, attempts: int) -> OSError:
    """Without the original exception, whose text and traceback may hold a secret."""
    by_kind: dict[type, int] = {
        FileNotFoundError: errno.ENOENT,
        FileExistsError: errno.EEXIST,
        PermissionError: errno.EACCES,
    }
    by_status = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST}
    number = by_kind.get(type(error)) or by_status.get(_status(error) or 0, errno.EIO)
    if "pre-conditions" in str(error) or "PreconditionFailed" in str(error.__cause__):
        number = errno.EEXIST
    text = os.strerror(number) if number == errno.ENOENT else f"{type(error).__name__}: {error}"
    return OSError(number, redact(text) + f", after {attempts} attempts" * (attempts > 1), addresses.public(address))
