"""Which GPUs this machine has. A child process asks torch, so that the launcher never initialises CUDA.

A CUDA context takes memory on a GPU, and breaks every process that a user's program forks afterwards.
"""

import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass

from wdsproc.errors import WdsprocError

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, ROCm, WSL.
_PROBE = """
import json, torch
capabilities = [torch.cuda.get_device_capability(number) for number in range(torch.cuda.device_count())]
bfloat16 = [bool(torch.version.hip) or major >= 8 for major, _ in capabilities]
print(json.dumps({"bfloat16": bfloat16, "has_mps": torch.backends.mps.is_available()}))
"""


@dataclass(frozen=True)
class Gpus:
    bfloat16: list[bool]  # For each CUDA or ROCm GPU, whether its hardware computes in bfloat16.
    has_mps: bool = False


def find_gpus() -> Gpus:
    """torch is not asked on a machine that has no GPU driver."""
    if platform.system() != "Darwin" and not any(map(os.path.exists, _GPU_DRIVERS)):
        return Gpus([])
    environment = os.environ | {"PYTHONPATH": search_path()}
    probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], env=environment, capture_output=True, text=True)
    if probe.returncode:
        raise WdsprocError(f"torch cannot list this machine's GPUs. Mend that, or use --device cpu:\n{probe.stderr}")
    return Gpus(**json.loads(probe.stdout.splitlines()[-1]))


def search_path() -> str:
    """The PYTHONPATH with which a child process imports what this one does."""
    return os.pathsep.join(map(os.path.abspath, sys.path))
