"""This process's place in a distributed job."""

import os

from torch import distributed

from wdsproc.errors import UsageError


def rank_and_world_size(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """By default torch.distributed's, or, before it is set up, what torchrun has put in the environment."""
    if distributed.is_available() and distributed.is_initialized():
        found_rank, found_size = distributed.get_rank(), distributed.get_world_size()
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        found_rank, found_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    else:
        found_rank, found_size = 0, 1
    if rank is None and world_size not in (None, 1, found_size):
        raise UsageError(f"world_size is {world_size}, so say which rank this is")
    world_size = found_size if world_size is None else world_size
    if rank is None:
        rank = 0 if world_size == 1 else found_rank
    if not 0 <= rank < world_size:
        raise UsageError(f"rank {rank} does not exist in a world of size {world_size}")
    return rank, world_size
