"""Run a transform with randomness that follows from seed, epoch and sample, and from nothing else."""

import inspect
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from wdsproc.loader.batches.fields import Values


class Transform:
    """A function of a sample. If it has a parameter `rng`, it also gets a NumPy generator."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        target = function.forward if isinstance(function, torch.nn.Module) else function
        try:
            self._takes_rng = "rng" in inspect.signature(target).parameters
        except ValueError:  # Compiled functions may not tell.
            self._takes_rng = False

    def __call__(self, sample: Values, seed: int | None = None) -> Any:
        return self._function(sample, rng=np.random.default_rng(seed)) if self._takes_rng else self._function(sample)

    def seeded(self, samples: Sequence[Values], numbers: Sequence[int], seed: int, epoch: int) -> list[Any]:
        """Transform each sample with the global generators seeded for it.

        The trainer's states are restored afterwards.
        """
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        try:
            results = []
            for sample, number in zip(samples, numbers, strict=True):
                # Each generator gets its own seed, or Python and NumPy, which share an algorithm, would draw alike.
                seeds = np.random.SeedSequence(seed, spawn_key=(epoch, number)).generate_state(4, np.uint64).tolist()
                random.seed(seeds[0])
                np.random.seed(divmod(seeds[1], 1 << 32))
                torch.default_generator.manual_seed(seeds[2])
                results.append(self(sample, seeds[3]))
            return results
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])
