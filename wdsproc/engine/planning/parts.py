"""`--part I/N`: one of several runs that share an output, each on every Nth shard."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from wdsproc.errors import UsageError


@dataclass(frozen=True)
class NodeShare:
    """A part's place among the parts that run on one machine."""

    number: int = 0
    count: int = 1
    # Slurm may have bound each task to its own GPUs or cores already. A task then sees fewer than these totals.
    node_gpus: int = 0
    node_cores: int = 0

    def of_gpus(self, chosen: list[int], n_visible: int) -> list[int]:
        """This part's GPUs. With fewer GPUs than parts, several parts share one."""
        if n_visible < self.node_gpus:
            return chosen
        return chosen[self.number % len(chosen) :: self.count]

    def of_cores(self, n_visible: int) -> int:
        return min(n_visible, max(n_visible, self.node_cores) // self.count)


@dataclass(frozen=True)
class Part:
    number: int
    count: int
    on_node: NodeShare = NodeShare()

    def __str__(self) -> str:
        return f"part-{self.number}-of-{self.count}"

    @classmethod
    def parse(cls, text: str, environment: Mapping[str, str] = os.environ) -> "Part":
        if text == "auto":
            return _from_launcher(environment)
        found = re.fullmatch(r"(\d+)/(\d+)", text)
        if not (found and int(found[1]) < int(found[2])):
            raise UsageError(f"--part takes auto, or I/N with I from 0 to N - 1, not '{text}'")
        return cls(int(found[1]), int(found[2]))


def _from_launcher(environment: Mapping[str, str]) -> Part:
    """Read the part from Slurm's or torchrun's variables. A task of a Slurm array may itself have several ranks."""
    numbers = {name: int(value) for name, value in environment.items() if value.isdecimal()}
    ranks, on_node = None, NodeShare()
    if "RANK" in numbers and "WORLD_SIZE" in numbers:
        ranks = numbers["RANK"], numbers["WORLD_SIZE"]
        on_node = NodeShare(numbers.get("LOCAL_RANK", 0), numbers.get("LOCAL_WORLD_SIZE", 1))
    elif "SLURM_PROCID" in numbers and "SLURM_STEP_NUM_TASKS" in numbers:  # Only srun sets the second.
        ranks = numbers["SLURM_PROCID"], numbers["SLURM_STEP_NUM_TASKS"]
        on_node = _slurm_share(numbers, environment)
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
    is_known = on_node.number < on_node.count
    return Part(task * n_ranks + rank, n_tasks * n_ranks, on_node if is_known else NodeShare())


def _slurm_share(numbers: Mapping[str, int], environment: Mapping[str, str]) -> NodeShare:
    """Slurm lists the tasks on each node in a short form: "4(x2),1" stands for 4, 4 and 1."""
    tasks_on_nodes: list[int] = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "")):
        tasks_on_nodes += [int(count)] * int(repeats or 1)
    node = numbers.get("SLURM_NODEID", 0)
    if node >= len(tasks_on_nodes):
        return NodeShare()
    gpus, cores = numbers.get("SLURM_GPUS_ON_NODE", 0), numbers.get("SLURM_CPUS_ON_NODE", 0)
    return NodeShare(numbers.get("SLURM_LOCALID", 0), tasks_on_nodes[node], gpus, cores)
