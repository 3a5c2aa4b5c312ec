"""Which errors of a remote request are worth a retry, how long to wait before it, and what to tell the user."""

import errno
import os
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from wdsproc.errors import WdsprocError, redact
from wdsproc.format.storage import addresses, limits
from wdsproc.terminal import duration, warn

_Out = TypeVar("_Out")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_LONGEST_REQUESTED_PAUSE = 900.0  # The Hugging Face Hub asks for five minutes at most.
_SECONDS_BETWEEN_NOTICES = 10.0
_PERMANENT = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_PERMANENT_BY_NAME = re.compile(
    "Credential|Param|Invalid|Certificate|NotImplemented|TypeError|ValueError|UriError|OfflineMode"
)
_PYTHON_IS_EXITING = re.compile("cannot schedule new futures|Session is closed")
_TOO_MANY_REQUESTS = 429
_TRANSIENT_STATUSES = (408, 425, _TOO_MANY_REQUESTS)
_QUOTA_USED_UP = re.compile(r"\br=0\s*;\s*t=(\d+)")  # In a RateLimit header: no requests remain for t seconds.

_last_notices: dict[tuple[str, type, int | None], float] = {}


def with_retries(address: str, action: Callable[[], _Out]) -> _Out:
    """Call `action`, and retry it after each transient error, up to the limit. Any failure becomes an `OSError`."""
    attempt = 0
    while True:
        attempt += 1
        try:
            return action()
        except (WdsprocError, MemoryError):
            raise
        except Exception as raised:
            # For HTTP, fsspec reports any failure to look at a file as its absence.
            error = raised.__cause__ if addresses.is_http(address) and raised.__cause__ else raised
            requested = _requested_pause(error)
            if attempt > limits.RETRIES.value or not _is_transient(error) or requested > _LONGEST_REQUESTED_PAUSE:
                raise _as_os_error(error, address, attempt) from None
            backoff = min(_FIRST_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE)
            pause = requested + backoff * random.SystemRandom().uniform(0.75, 1.25)
            _warn_of_retry(address, error, pause)
        time.sleep(pause)


def _status(error: BaseException) -> int | None:
    """The HTTP status of an error response. Each client library keeps it in another place."""
    if type(error) is OSError and str(error).startswith("Forbidden"):  # This is all that gcsfs says of a 403.
        return 403
    if type(error).__name__ == "HttpError":  # Only gcsfs's `code` is the server's: aiohttp gives a cut body a 400.
        found = getattr(error, "code", None)
    else:
        found = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    return found if isinstance(found, int) and 400 <= found < 600 else None


def _is_transient(error: BaseException) -> bool:
    if status := _status(error):
        return status >= 500 or status in _TRANSIENT_STATUSES
    if _PYTHON_IS_EXITING.search(str(error)):  # Retrying a prefetch would only delay the exit.
        return False
    is_refusal = isinstance(error, _PERMANENT) or getattr(error, "errno", None) in (errno.EINVAL, errno.ENOSPC)
    return not (is_refusal or _PERMANENT_BY_NAME.search(type(error).__name__))


def _requested_pause(error: BaseException) -> float:
    """The seconds that the server asks us to wait, or 0."""
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    if used_up := _QUOTA_USED_UP.search(headers.get("RateLimit", "")):
        return float(used_up[1])
    retry_after = headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0.0)
    return 0.0


def _describe(error: BaseException) -> str:
    if _status(error) == _TOO_MANY_REQUESTS:
        requested = _requested_pause(error)
        until = f" for the next {duration(requested)}" if requested else ""
        return f"the server's rate limit is reached{until} (429 Too Many Requests)"
    if type(error).__name__ in ("SocketTimeoutError", "ReadTimeout"):  # From aiohttp and from the Hub's client.
        return f"the server sent nothing for {limits.READ_TIMEOUT.value} s ({limits.READ_TIMEOUT.variable})"
    return redact(f"{type(error).__name__}: {error}")


def _warn_of_retry(address: str, error: BaseException, pause: float) -> None:
    """Warn at most every few seconds for each folder and error, because concurrent requests tend to fail together."""
    shown, now = addresses.public(address), time.monotonic()
    fault = (addresses.split(shown)[0], type(error), _status(error))
    if fault not in _last_notices or now - _last_notices[fault] >= _SECONDS_BETWEEN_NOTICES:
        _last_notices[fault] = now
        warn(f"warning: {shown}: {_describe(error)}. Trying again in {duration(pause)}")


def _as_os_error(error: BaseException, address: str, attempts: int) -> OSError:
    """Build the error to raise. It leaves out the original exception, whose text and traceback may hold a secret."""
    by_kind: dict[type, int] = {
        FileNotFoundError: errno.ENOENT,
        FileExistsError: errno.EEXIST,
        PermissionError: errno.EACCES,
    }
    by_status = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST}
    number = by_kind.get(type(error)) or by_status.get(_status(error) or 0, errno.EIO)
    if "pre-conditions" in str(error) or "PreconditionFailed" in str(error.__cause__):
        number = errno.EEXIST
    text = os.strerror(number) if number == errno.ENOENT else _describe(error)
    if attempts > 1:
        text += f", after {attempts} attempts"
    return OSError(number, text, addresses.public(address))
