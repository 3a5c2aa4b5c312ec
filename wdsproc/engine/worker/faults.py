"""Whose fault an exception is: the sample's, or the machine's."""

import re
import traceback
from pathlib import Path

from wdsproc.errors import WdsprocError, explain, is_system_error
from wdsproc.steps.encoder import StepCodeError

# cuDNN finds no engine or algorithm when none has room for its workspace.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|_ALLOC_FAILED|RESOURCE_EXHAUSTED"
    r"|unable to find an engine|unable to find a valid cuDNN algorithm",
    re.IGNORECASE,
)
_DEVICE_ERROR = re.compile(r"CUDA (driver )?error|HIP error|cuDNN error|CUBLAS_STATUS|CUDNN_STATUS|NCCL|MPS backend")


class DeviceError(Exception):
    """The device has failed. Such errors often stick to the process, so the worker must be replaced."""

    def __init__(self, task: int, message: str) -> None:
        super().__init__(message)
        self.task, self.message = task, message


def is_device_out_of_memory(error: BaseException) -> bool:
    named = type(error).__name__ == "OutOfMemoryError"
    return named or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None)


def is_device_error(error: BaseException) -> bool:
    is_from_device = type(error).__name__ == "AcceleratorError" or _DEVICE_ERROR.search(str(error)) is not None
    return is_from_device and not is_device_out_of_memory(error)


def is_machine_fault(error: BaseException) -> bool:
    """Such an error says nothing about the sample, so it must never reject one."""
    is_from_host = is_system_error(error) or isinstance(error, MemoryError | ImportError)
    return is_from_host or is_device_error(error) or is_device_out_of_memory(error)


def root_cause(error: BaseException) -> BaseException:
    return (error.__cause__ or error) if isinstance(error, StepCodeError) else error


def user_traceback(error: BaseException) -> str:
    """The traceback, from the first frame that is not ours."""
    report = traceback.TracebackException.from_exception(error)
    ours = (f"{Path(__file__).parents[2]}/", "<frozen importlib")
    while report.stack and (report.stack[0].filename.startswith(ours) or "contextlib" in report.stack[0].filename):
        del report.stack[0]
    return "".join(report.format()).rstrip()


def describe_failure(error: BaseException) -> str:
    """A message for what we expect, the user's traceback for their code, and all of it for a bug of ours."""
    if isinstance(error, StepCodeError):
        return f"{explain(root_cause(error))}\n{user_traceback(root_cause(error))}"
    if isinstance(error, WdsprocError | OSError) or is_machine_fault(error):
        return explain(error)
    return "".join(traceback.format_exception(error)).rstrip()
