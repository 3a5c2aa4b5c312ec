"""`[torchrun] under_accelerate.py FOLDER WORLD_SIZE`: Accelerate by itself, and then under the Trainer."""

import gc

import torch
import under_trainer
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import gather_object
from shared import BATCH_SIZE, DATASET, FOLDER, N_EPOCHS, WORLD_SIZE, described, loader, refusal, save
from torch.utils.data import DataLoader

CHECKPOINT = FOLDER / f"accelerate-{WORLD_SIZE}"
N_BATCHES = -(-len(DATASET) // (BATCH_SIZE * WORLD_SIZE))


class Run:
    def __init__(self, config=None, **options):
        config = DataLoaderConfiguration(**config or {})
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=config)
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        self.model, self.optimizer, self.loader = self.accelerator.prepare(model, optimizer, loader(**options))
        self.seen, self.synced = [], []

    def train(self, passes, stop_at=None, between_epochs=False):
        """Stops and saves after `stop_at` batches, within the epoch's loop or after it."""
        for batches in passes:
            for batch in batches:
                with self.accelerator.accumulate(self.model):
                    self.accelerator.backward(self.model(batch["x"]).mean())
                    self.optimizer.step()
                self.seen.append(described(batch))
                self.synced.append(self.accelerator.sync_gradients)
                if len(self.seen) == stop_at and not between_epochs:
                    return self.save()
            if len(self.seen) == stop_at:
                return self.save()
        return self.seen

    def save(self):
        self.accelerator.wait_for_everyone()
        self.accelerator.save_state(CHECKPOINT)
        self.accelerator.wait_for_everyone()
        return self.seen


# The ways in which people write the loop that goes on after `n_done` batches.
def by_the_loaders_epoch(prepared, n_done):
    return [prepared] * (N_EPOCHS - prepared.epoch)


def by_steps(prepared, n_done):
    return [prepared] * (N_EPOCHS - n_done // N_BATCHES)


def with_set_epoch(prepared, n_done):
    for epoch in range(max(0, n_done - 1) // N_BATCHES, N_EPOCHS):
        prepared.set_epoch(epoch)
        yield prepared


def skipping_by_steps(prepared, n_done):
    epoch, n_skipped = divmod(n_done, N_BATCHES)
    return [skip_first_batches(prepared, n_skipped)] + [prepared] * (N_EPOCHS - epoch - 1)


def skipping_in_the_saved_epoch(prepared, n_done):
    epoch = max(0, n_done - 1) // N_BATCHES
    return [skip_first_batches(prepared, n_done - epoch * N_BATCHES)] + [prepared] * (N_EPOCHS - epoch - 1)


def in_legs(loop, stops, between_epochs=False, **options):
    """A run that is stopped at each of these numbers of batches, and resumed by new objects."""
    seen = []
    for stop in (*stops, None):
        run = Run(**options)
        if seen:
            run.accelerator.load_state(CHECKPOINT)
        seen = seen + run.train(loop(run.loader, len(seen)), stop and stop - len(seen), between_epochs)
    return seen


def resumed_runs():
    stops = (1, 3, N_BATCHES, N_BATCHES + 2, 2 * N_BATCHES)
    loops = (by_the_loaders_epoch, by_steps, with_set_epoch, skipping_by_steps, skipping_in_the_saved_epoch)
    runs = {loop.__name__: in_legs(loop, stops) for loop in loops}
    for loop in loops[:2] + loops[3:4]:
        runs[f"{loop.__name__} between epochs"] = in_legs(loop, (N_BATCHES, 2 * N_BATCHES), between_epochs=True)
    runs["workers"] = in_legs(skipping_by_steps, stops, num_workers=1, prefetch_factor=4)
    runs["dispatch_batches"] = in_legs(by_steps, stops, config={"dispatch_batches": True})
    whole = BATCH_SIZE * WORLD_SIZE
    runs["split_batches"] = in_legs(skipping_by_steps, stops, config={"split_batches": True}, batch_size=whole)
    return runs


def gathered(n_skipped=0, **options):
    run = Run(**options)
    batches = skip_first_batches(run.loader, n_skipped) if n_skipped else run.loader
    gather = run.accelerator.gather_for_metrics
    steps = [(gather(batch["x"])[:, 0].int().tolist(), gather(batch["__key__"])) for batch in batches]
    assert all(numbers == list(map(int, keys)) for numbers, keys in steps)
    return [number for numbers, _ in steps for number in numbers]


def streamed(dispatch_batches, **options):
    """The numbers that any rank saw in one pass over a stream."""
    accelerator = Run({"dispatch_batches": dispatch_batches}).accelerator
    stream = DATASET.stream(**options)
    batches = DataLoader(stream, BATCH_SIZE, collate_fn=lambda samples: torch.stack([it["x"] for it in samples]))
    seen = [int(x[0]) for batch in accelerator.prepare(batches) for x in batch]
    return sorted(set(gather_object(seen)))


def devices():
    """The meta device stands in for a GPU."""
    run = Run()
    state = run.accelerator.state
    state.device, real = torch.device("meta"), state.device
    placed, unplaced = run.accelerator.prepare(loader(), loader(), device_placement=[True, False])
    state.device = real
    return [next(iter(batches))["x"].device.type for batches in (placed, skip_first_batches(placed, 1), unplaced)]


def from_one_process(loop):
    run, single = Run(), loader(rank=0, world_size=1)
    batches = iter(single)
    before = [described(next(batches)) for _ in range(2)]
    run.loader.load_state_dict(single.state_dict())
    return {"before": before, "after": run.train([loop(run.loader)])}


gc.freeze()  # The Trainer collects garbage for each run, which is slow after such large imports.
unbroken = Run()
results = {
    "unbroken": unbroken.train([unbroken.loader] * N_EPOCHS),
    "length": len(unbroken.loader),
    "synced": unbroken.synced,
    "resumed": resumed_runs(),
    "chosen": [
        in_legs(loop, stops, is_chosen=True) for loop, stops in ((by_steps, ()), (by_the_loaders_epoch, (2, 13)))
    ],
    "gathered": {"shuffled": gathered(), "in order": gathered(shuffle=False), "skipped": gathered(1, shuffle=False)},
    "uneven": [described(batch) for batch in Run({"even_batches": False}).loader],
    "devices": devices(),
    "from one process": [from_one_process(lambda it: it), from_one_process(lambda it: skip_first_batches(it, 2))],
    "unprepared": refusal(lambda: list(skip_first_batches(loader(), 1))),
    "wrapped": refusal(lambda: list(prepare_data_loader(loader()))),
    "streams": {
        "whole": [
            streamed(True, world_size=1),
            streamed(True, world_size=1, seed=0),
            streamed(False, world_size=1, seed=0),
        ],
        "refusals": [
            refusal(lambda: streamed(True, seed=0)),
            refusal(lambda: streamed(False, seed=0)),
            refusal(lambda: streamed(False, world_size=1)),
        ],
    },
    "indivisible": refusal(lambda: Run({"split_batches": True})),
}
rank = unbroken.accelerator.process_index
save("accelerate", rank, results)
save("trainer", rank, under_trainer.results())
