"""Which device and how many cores each worker gets."""

import os
import platform
import re
from dataclasses import dataclass
from functools import cached_property

from wdsproc.errors import UsageError

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, ROCm, WSL.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
# glibc would hand each large buffer back to the system, and every batch would pay for fresh pages.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": 32 << 20, "MALLOC_TRIM_THRESHOLD_": 256 << 20}


@dataclass(frozen=True)
class Slot:
    """One worker's share of the machine."""

    label: str  # As the user knows the device: "cpu", "mps", "cuda:3".
    threads: int

    @property
    def device(self) -> str:
        """As the worker knows it. It sees one GPU, so that no step can stray onto another."""
        return "cuda:0" if self.label.startswith("cuda") else self.label

    def environment(self) -> dict[str, str]:
        variables = dict.fromkeys(_THREAD_VARIABLES, str(self.threads))
        variables |= {name: os.environ.get(name, str(value)) for name, value in _KEEP_FREED_MEMORY.items()}
        kind, _, number = self.label.partition(":")
        if kind != "cuda":
            return variables | {"CUDA_VISIBLE_DEVICES": ""}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return variables | {"CUDA_VISIBLE_DEVICES": visible.split(",")[int(number)].strip() if visible else number}


class Devices:
    """torch is asked only once there is work, and never on a machine that has no GPU driver."""

    def __init__(self, choice: str = "auto", workers: int | None = None, on_node: tuple[int, int] = (0, 1)) -> None:
        """`on_node` is this run's number and the count, where several runs share the machine."""
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+(,\d+)*)?", choice):
            raise UsageError(f"the device must be auto, cpu, mps, cuda or a list such as cuda:0,1, not '{choice}'")
        check_workers(workers)
        self._choice, self._workers, self._on_node = choice, workers, on_node

    @cached_property
    def labels(self) -> list[str]:
        kind, _, numbers = self._choice.partition(":")
        if kind in ("auto", "cuda") and (count := _gpu_count()):
            chosen = list(dict.fromkeys(map(int, numbers.split(",")))) if numbers else list(range(count))
            if max(chosen) >= count:
                raise UsageError(f"there is no GPU {max(chosen)}: torch sees {count}, numbered from 0")
            place, sharing = self._on_node
            return [f"cuda:{number}" for number in chosen[place % len(chosen) :: sharing]]
        if kind in ("auto", "mps") and _has_mps():
            return ["mps"]
        if kind not in ("auto", "cpu"):
            raise UsageError(f"torch finds no {kind} device on this machine. Use --device cpu")
        return ["cpu"]

    def has_bfloat16(self) -> bool:
        if not self.labels[0].startswith("cuda"):
            return False
        from wdsproc.models.device import has_bfloat16

        return all(has_bfloat16(int(label.partition(":")[2])) for label in self.labels)

    def slots(self, n_shards: int) -> list[Slot]:
        """By default a worker for each device. The cores are divided between them."""
        from joblib import cpu_count  # It knows of affinity masks and of containers' quotas.

        count = min(self._workers or len(self.labels), n_shards)
        share, spare = divmod(cpu_count() // self._on_node[1], count)
        return [Slot(self.labels[n % len(self.labels)], max(1, share + (n < spare))) for n in range(count)]


def check_workers(workers: int | None) -> None:
    if workers is not None and workers < 1:
        raise UsageError(f"there must be at least one worker, not {workers}")


def _gpu_count() -> int:
    if not any(map(os.path.exists, _GPU_DRIVERS)):
        return 0
    from wdsproc.models.device import gpu_count

    return gpu_count()


def _has_mps() -> bool:
    if platform.system() != "Darwin":
        return False
    from wdsproc.models.device import has_mps

    return has_mps()
