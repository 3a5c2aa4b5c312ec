"""Steps that log each sample they really encode. Their values never depend on the batch."""

import time

import numpy as np


def _log(line, times=1):
    with open("calls.log", "a") as log:
        log.write(f"{line}\n" * times)


class Scale:
    def __init__(self, device, tag, factor=2, weights=None, pause=0.0):
        _log(f"load {tag}")
        self.tag, self.pause = tag, pause
        self.factor = factor if weights is None else np.load(weights)
        self.constants = {"factor": self.factor}

    def __call__(self, batch):
        _log(self.tag, len(batch))
        time.sleep(self.pause)
        return [value * self.factor for value in batch]


def sieve(batch, tag, filtered=(), rejected=()):
    _log(tag, len(batch))
    return [None if value[0] in filtered else np.nan if value[0] in rejected else 1.0 for value in batch]
