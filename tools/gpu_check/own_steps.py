"""A user's step that really runs out of memory on more than four samples."""

import numpy as np
import torch


class Greedy:
    def __init__(self, device):
        self.device = device

    def __call__(self, batch):
        if len(batch) > 4:
            torch.empty(1 << 48, dtype=torch.uint8, device=self.device)
        return torch.from_numpy(np.stack(batch)).to(self.device).cumsum(dim=1)


class SmallCard:
    """Leaves the worker's other steps half a gigabyte."""

    def __init__(self, device):
        torch.cuda.set_per_process_memory_fraction((1 << 29) / torch.cuda.get_device_properties(device).total_memory)

    def __call__(self, batch):
        return [0] * len(batch)
