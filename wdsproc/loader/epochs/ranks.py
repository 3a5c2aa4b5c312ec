"""This process's place in a distributed job."""

import os

from torch import distributed

from wdsproc.errors import UsageError
from wdsproc.loader.frameworks.lightning import data_parallel_place


def rank_and_world_size(
    rank: int | None = None, world_size: int | None = None, found: tuple[int, int] | None = None
) -> tuple[int, int]:
    """Return the rank and world size. What the user did not give comes from a framework, or else from torch."""
    found_rank, found_size = found or data_parallel_place() or _place_in_job()
    if rank is None and world_size not in (None, 1, found_size):
        raise UsageError(f"world_size is {world_size}, so say which rank this is, as in rank=0")
    world_size = found_size if world_size is None else world_size
    if rank is None:
        rank = 0 if world_size == 1 else found_rank
    if not 0 <= rank < world_size:
        raise UsageError(f"rank {rank} does not exist in a world of size {world_size}. Ranks count from 0")
    return int(rank), int(world_size)


def _place_in_job() -> tuple[int, int]:
    """Return the rank and world size from torch.distributed, or, before that is set up, from torchrun's variables."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1
