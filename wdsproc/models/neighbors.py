"""Each row's nearest row in each of many videos, block by block on the device."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from wdsproc.models.device import exact_dtype, exact_inference

_DISTANCES_AT_A_TIME = 1 << 23


class NearestRows:
    """Holds reference videos on a device, and finds a row's nearest row in each of them.

    Each of `groups` lists the numbers of videos of similar length, which become one padded block.
    """

    def __init__(self, videos: Sequence[np.ndarray], groups: Iterable[list[int]], device: str) -> None:
        self._device, self._n_videos = device, len(videos)
        # Consecutive frames differ by little. In float32 the winner would depend on the batch.
        self._dtype = exact_dtype(device)
        self._blocks = []
        for numbers in groups:
            lengths = np.array([len(videos[number]) for number in numbers])
            padded = np.zeros((len(numbers), lengths.max(), videos[0].shape[1]), np.float32)
            for place, number in enumerate(numbers):
                padded[place, : lengths[place]] = videos[number]
            rows = torch.from_numpy(padded).to(device)
            is_padding = torch.from_numpy(np.arange(lengths.max()) >= lengths[:, None]).to(device)
            norms = rows.to(self._dtype).square().sum(dim=2).masked_fill_(is_padding, torch.inf)
            self._blocks.append((torch.tensor(numbers, device=device), rows, norms))

    @exact_inference()
    def __call__(self, queries: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For rows (N, D), return the mean of each row's neighbours (N, D), and their positions (N, videos)."""
        rows = queries.to(self._dtype)
        total = torch.zeros_like(rows)
        positions = torch.empty((len(rows), self._n_videos), dtype=torch.int64, device=self._device)
        # Equal rows can differ by rounding, and the first of them must win.
        slack = 16 * torch.finfo(self._dtype).eps * rows.square().sum(dim=1)
        for numbers, stored, norms in self._blocks:
            block = stored.to(self._dtype).flatten(0, 1)
            starts = torch.arange(0, len(block), stored.shape[1], device=self._device)
            step = max(1, _DISTANCES_AT_A_TIME // len(block))
            for part in (slice(start, start + step) for start in range(0, len(rows), step)):
                # These are squared distances without the query's own norm, which does not change the nearest row.
                distances = torch.addmm(norms.flatten(), rows[part], block.T, alpha=-2).view(-1, *norms.shape)
                is_nearest = distances <= distances.amin(dim=2, keepdim=True) + slack[part, None, None]
                nearest = is_nearest.view(torch.uint8).argmax(dim=2)
                positions[part, numbers] = nearest
                total[part] += torch.nn.functional.embedding_bag(nearest + starts, block, mode="sum")
        return total / self._n_videos, positions
