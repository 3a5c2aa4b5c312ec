"""Which device and how many cores each worker gets."""

import os
import re
from dataclasses import dataclass
from functools import cached_property

from wdsproc.engine.launch import gpus
from wdsproc.engine.planning.parts import NodeShare
from wdsproc.errors import UsageError

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
# glibc would hand each large buffer back to the system, and every batch would pay for fresh pages.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": 32 << 20, "MALLOC_TRIM_THRESHOLD_": 256 << 20}
# With these, a library in a user's step would wait for a process group, or pick a GPU that the worker cannot see.
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "SLURM_LOCALID")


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
        """The worker's variables. A setting for threads or the allocator that the user has given stands."""
        defaults = dict.fromkeys(_THREAD_VARIABLES, os.environ.get("OMP_NUM_THREADS") or str(self.threads))
        defaults |= {name: str(value) for name, value in _KEEP_FREED_MEMORY.items()}
        defaults["OMP_WAIT_POLICY"] = "PASSIVE"  # Between batches, torch's threads would spin on the decoders' cores.
        inherited = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
        settings = {name: os.environ.get(name) or value for name, value in defaults.items()}
        return inherited | settings | self._visible_gpus()

    def _visible_gpus(self) -> dict[str, str]:
        # On ROCm, the first of these takes the place of the second.
        names = [name for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") if os.environ.get(name)]
        kind, _, number = self.label.partition(":")
        if kind != "cuda":
            return dict.fromkeys([*names, "CUDA_VISIBLE_DEVICES"], "")
        chosen = {"CUDA_VISIBLE_DEVICES": number}
        for name in names:
            visible = os.environ[name].split(",")
            if int(number) < len(visible):
                chosen[name] = visible[int(number)].strip()
        return chosen


class Devices:
    """It looks for GPUs only when there is work, or when the default precision has to be chosen."""

    def __init__(self, choice: str = "auto", workers: int | None = None, share: NodeShare | None = None) -> None:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+(,\d+)*)?", choice):
            raise UsageError(f"the device must be auto, cpu, mps, cuda or a list such as cuda:0,1, not '{choice}'")
        check_workers(workers)
        self._choice, self._workers, self._share = choice, workers, share or NodeShare()

    @cached_property
    def labels(self) -> list[str]:
        kind, _, numbers = self._choice.partition(":")
        if kind in ("auto", "cuda") and (count := len(self._gpus.bfloat16)):
            chosen = list(dict.fromkeys(map(int, numbers.split(",")))) if numbers else list(range(count))
            if max(chosen) >= count:
                raise UsageError(
                    f"there is no GPU {max(chosen)}: torch sees {count}, numbered from 0. Correct --device"
                )
            return [f"cuda:{number}" for number in self._share.of_gpus(chosen, count)]
        if kind in ("auto", "mps") and self._gpus.has_mps:
            return ["mps"]
        if kind not in ("auto", "cpu"):
            raise UsageError(f"torch finds no {kind} device on this machine. Use --device cpu")
        return ["cpu"]

    def has_bfloat16(self) -> bool:
        if not self.labels[0].startswith("cuda"):
            return False
        return all(self._gpus.bfloat16[int(label.partition(":")[2])] for label in self.labels)

    def slots(self, n_shards: int) -> list[Slot]:
        """By default a worker for each device. The cores are divided between them."""
        from joblib import cpu_count  # It knows of affinity masks and of containers' quotas.

        count = min(self._workers or len(self.labels), n_shards)
        share, spare = divmod(self._share.of_cores(cpu_count()), count)
        threads = [share + 1] * spare + [max(1, share)] * (count - spare)
        return [Slot(self.labels[n % len(self.labels)], threads[n]) for n in range(count)]

    @cached_property
    def _gpus(self) -> gpus.Gpus:
        return gpus.find_gpus()


def check_workers(workers: int | None) -> None:
    if workers is not None and workers < 1:
        raise UsageError(f"there must be at least one worker, not {workers}")
