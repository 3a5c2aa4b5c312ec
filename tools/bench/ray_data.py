"""Ray Data's read_webdataset, map_batches and write_webdataset: `python -m bench.ray_data JOB OUT WARM_UP SHARD...`.

It prints passes per second, without starting Ray or its workers. Run it only in a network with nothing but loopback.
"""

import io
import logging
import os
import shutil
import sys
from functools import partial

import numpy as np
import ray

from bench import steps
from bench.harness import rate
from bench.run import decode_for


def attach(job: str, batch: dict) -> dict:
    rows = [{field: column[row] for field, column in batch.items()} for row in range(len(batch["__key__"]))]
    encoded = []
    for value in getattr(steps, job)([decode_for(job, row) for row in rows]):
        np.save(buffer := io.BytesIO(), value)
        encoded.append(buffer.getvalue())
    return batch | {"new.npy": np.array(encoded, object)}


def process(job: str, output: str, shards: list[str]) -> int:
    shutil.rmtree(output, ignore_errors=True)
    dataset = ray.data.read_webdataset(shards, decoder=None).map_batches(partial(attach, job), batch_size=64)
    dataset.write_webdataset(output, encoder=None)
    return 1


if __name__ == "__main__":
    job, output, warm_up, *shards = sys.argv[1:]
    ray.init("local", num_cpus=len(os.sched_getaffinity(0)), include_dashboard=False, logging_level=logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    process(job, output, [warm_up] * len(shards))
    print("passes per second:", rate(partial(process, job, output, shards)))
