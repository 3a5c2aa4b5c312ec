"""`--part I/N`: one of several runs that share an output, each on every Nth shard."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from wdsproc.errors import UsageError


@dataclass(frozen=True)
class Part:
    number: int
    count: int
    on_node: tuple[int, int] = (0, 1)  # Its number and the count among the parts that share this machine.

    def __str__(self) -> str:
        return f"part-{self.number}-of-{self.count}"

    @classmethod
    def parse(cls, text: str, environment: Mapping[str, str] = os.environ) -> "Part":
        if text == "auto":
            return _from_launcher({name: int(value) for name, value in environment.items() if value.isdecimal()})
        found = re.fullmatch(r"(\d+)/(\d+)", text)
        if not (found and int(found[1]) < int(found[2])):
            raise UsageError(f"--part takes auto, or I/N with I from 0 to N - 1, not '{text}'")
        return cls(int(found[1]), int(found[2]))


def _from_launcher(numbers: Mapping[str, int]) -> Part:
    """An array's task may itself be several processes."""
    ranks = None
    if "RANK" in numbers and "WORLD_SIZE" in numbers:
        ranks = numbers["RANK"], numbers["WORLD_SIZE"]
    elif "SLURM_PROCID" in numbers and "SLURM_STEP_NUM_TASKS" in numbers:  # Only srun sets the second.
        ranks = numbers["SLURM_PROCID"], numbers["SLURM_STEP_NUM_TASKS"]
    task, n_tasks = 0, 1
    if "SLURM_ARRAY_TASK_ID" in numbers:
        first, last, n_tasks = (numbers.get(f"SLURM_ARRAY_TASK_{name}", -1) for name in ("MIN", "MAX", "COUNT"))
        if n_tasks != last - first + 1:
            raise UsageError(
                "this Slurm array has gaps, so its size does not tell the number of parts. "
                "Use --part $SLURM_ARRAY_TASK_ID/N, with tasks numbered from 0"
            )
        task = numbers["SLURM_ARRAY_TASK_ID"] - first
    elif ranks is None:
        raise UsageError("--part auto needs a Slurm array, srun or torchrun. Elsewhere use --part I/N")
    rank, n_ranks = ranks or (0, 1)
    on_node = numbers.get("LOCAL_RANK", 0), numbers.get("LOCAL_WORLD_SIZE", 1)
    return Part(task * n_ranks + rank, n_tasks * n_ranks, on_node if on_node[0] < on_node[1] else (0, 1))
