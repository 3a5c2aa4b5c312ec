"""The cases for Hugging Face's Trainer. `under_accelerate.py` runs them, which saves starting more processes."""

import gc
import weakref
from itertools import pairwise

import torch
import transformers
from shared import BATCH_SIZE, DATASET, FOLDER, N_EPOCHS, WORLD_SIZE, described, loader, refusal
from transformers import Trainer

import wdsproc

CHECKPOINTS = FOLDER / f"trainer-{WORLD_SIZE}"
transformers.logging.set_verbosity_error()


class Model(torch.nn.Module):
    """Its loss is the mean of the samples' numbers, and its predictions are the numbers."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def forward(self, x, noise, return_loss=True):
        if self.training:
            self.seen.append(described({"x": x, "noise": noise}))
        return {"loss": x.mean() + 0 * self.weight, "logits": x[:, 0]}


class Subclass(Trainer):
    """The other way to bring a loader, in which the model gets every field."""

    def get_train_dataloader(self):
        return loader()

    def get_eval_dataloader(self, eval_dataset=None):
        return loader()

    def compute_loss(self, model, inputs, *args, **options):
        del inputs["__key__"]
        return super().compute_loss(model, inputs, *args, **options)


class Stop(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def make_trainer(kind=Trainer, data=None, accepts=True, collator=None, **arguments):
    defaults = {"num_train_epochs": N_EPOCHS, "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    defaults |= {"use_cpu": True, "per_device_eval_batch_size": BATCH_SIZE if kind is Subclass else 8}
    settings = transformers.TrainingArguments(CHECKPOINTS, **defaults | arguments)
    loaders = {} if kind is Subclass else {"train_dataset": loader(**data or {}), "eval_dataset": loader()}
    trainer = kind(Model(), settings, data_collator=collator, **loaders)
    trainer.remove_callback(transformers.PrinterCallback)
    if accepts and kind is not Subclass:
        wdsproc.accept_loaders(trainer)
    return trainer


def train(checkpoint=None, stop_at=None, **setup):
    trainer = make_trainer(**setup)
    trainer.add_callback(Stop(stop_at))
    trainer.train(checkpoint and str(CHECKPOINTS / f"checkpoint-{checkpoint}"))
    trainer.accelerator.wait_for_everyone()
    return trainer.model.seen


def stopped_and_resumed(**setup):
    n_batches = -(-len(DATASET) // (BATCH_SIZE * WORLD_SIZE))
    n_steps = -(-n_batches // setup.get("gradient_accumulation_steps", 1))
    stops = (1, n_steps, n_steps + 1, n_steps + 2)
    legs = [train(start, stop, **setup) for start, stop in zip((None, *stops), (*stops, None), strict=True)]
    unbroken = train(save_strategy="epoch", **setup)
    return {
        "unbroken": unbroken,
        "in legs": [batch for leg in legs for batch in leg],
        "between epochs": unbroken[: 2 * n_batches] + train(2 * n_steps, **setup),
    }


def is_freed_at_once():
    """Left to the garbage collector, each of a loader's workers would take 5 s to stop."""
    train(stop_at=1)
    gc.disable()
    trainer = make_trainer()
    trainer.train(str(CHECKPOINTS / "checkpoint-1"))
    trainer.evaluate()
    loaders = [weakref.ref(trainer.train_dataset), weakref.ref(trainer.eval_dataset)]
    del trainer
    freed = [reference() is None for reference in loaders]
    gc.enable()
    return freed


def results():
    setups = {
        "plain": {},
        "subclass": {"kind": Subclass},
        "workers": {"data": {"num_workers": 1}},
        "accumulation": {"gradient_accumulation_steps": 2},
        "evaluation": {"eval_strategy": "steps", "eval_steps": 3},
        "split_batches": {"accelerator_config": {"split_batches": True}, "data": {"batch_size": 3 * WORLD_SIZE}},
    }
    found = {"setups": {name: stopped_and_resumed(**setup) for name, setup in setups.items()}}
    n_steps = len(loader(is_chosen=True))
    stops = pairwise((None, 2, n_steps, n_steps + 3, None))
    found["chosen"] = [batch for start, stop in stops for batch in train(start, stop, data={"is_chosen": True})]
    trainer = make_trainer()
    found["predictions"] = [
        trainer.predict(loader(**options)).predictions.tolist()
        for options in ({}, {"batch_size": 7, "num_workers": 1, "drop_last": True}, {"remainder": "exact"})
    ]
    found["losses"] = [it.evaluate()["eval_loss"] for it in (trainer, trainer, make_trainer(Subclass))]
    found["freed"] = is_freed_at_once()
    found["no line"] = refusal(lambda: train(accepts=False))
    found["collator"] = refusal(lambda: make_trainer(collator=lambda samples: samples))
    train(stop_at=2)
    found["changed"] = [
        refusal(lambda: train(2, data={"batch_size": 2})),
        refusal(lambda: train(2, data={"batch_size": 14 // WORLD_SIZE})),  # Two steps now look like a whole epoch.
    ]
    found["as many batches"] = refusal(lambda: train(2, data={"seed": 8}))
    train(stop_at=1, data={"batch_size": 7})
    found["as many batches"] += refusal(lambda: train(1, data={"batch_size": 8}))
    found["epoch again"] = train(2, data={"batch_size": 2}, ignore_data_skip=True)[: len(loader(2))]
    return found
