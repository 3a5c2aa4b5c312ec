"""`python under_lightning.py FOLDER WORLD_SIZE`. Lightning's own launcher starts the second process."""

import logging
from contextlib import suppress

import lightning
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from shared import BATCH_SIZE, DATASET, FOLDER, N_EPOCHS, WORLD_SIZE, described, loader, save

for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
    logging.getLogger(name).setLevel(logging.ERROR)
CHECKPOINTS = FOLDER / f"lightning-{WORLD_SIZE}"


class Crash(Exception):
    pass


class Model(lightning.LightningModule):
    def __init__(self, estimates_steps=False, peeks=False, crash_at=None, stop_at=None):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
        self.estimates_steps, self.peeks, self.crash_at, self.stop_at = estimates_steps, peeks, crash_at, stop_at
        self.seen, self.validated = [], []

    def configure_optimizers(self):
        if self.estimates_steps:
            assert self.trainer.estimated_stepping_batches > 0
        return torch.optim.SGD(self.parameters(), lr=1e-4)

    def on_train_start(self):
        if self.peeks and self.global_rank == 0:
            next(iter(self.trainer.train_dataloader))

    def training_step(self, batch, index):
        if len(self.seen) == self.crash_at:
            raise Crash
        batches = batch if isinstance(batch, list) else [batch]
        self.seen.append([self.current_epoch, index, [item for batch in batches for item in described(batch)]])
        self.trainer.should_stop = len(self.seen) == self.stop_at
        return self.layer(batches[0]["x"]).mean()

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch, _):
        self.validated[-1].append(described(batch))

    test_step = validation_step
    on_test_start = on_validation_start

    def predict_step(self, batch, _):
        return described(batch)


class Saver(lightning.Callback):
    """Saves in each hook where people do, around one epoch, and notes how many batches came before."""

    def __init__(self, epoch=1):
        self.epoch, self.saved = epoch, {}

    def save(self, trainer, name):
        if trainer.current_epoch == self.epoch or name == "last batch":
            name = f"{name} of epoch {trainer.current_epoch}"
            trainer.save_checkpoint(CHECKPOINTS / name)
            self.saved[name] = len(trainer.lightning_module.seen)

    def on_train_epoch_start(self, trainer, _):
        self.save(trainer, "start")

    def on_train_batch_end(self, trainer, _, outputs, batch, index):
        if index == 1 or trainer.is_last_batch:
            self.save(trainer, "last batch" if trainer.is_last_batch else "second batch")

    def on_validation_end(self, trainer, _):
        self.save(trainer, "last validation" if trainer.is_last_batch else "a validation")

    def on_train_epoch_end(self, trainer, _):
        self.save(trainer, "end")


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return loader()

    def predict_dataloader(self):
        return loader(shuffle=False, drop_last=True)


class Indices(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, model, predictions, batch_indices):
        self.indices = batch_indices[0]


def make_trainer(*callbacks, **options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    defaults = {"max_epochs": N_EPOCHS, "devices": WORLD_SIZE, "limit_val_batches": 0, **quiet}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options = defaults | options
    return lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=saves, **options)


def fit(*callbacks, data=loader, model=None, checkpoint=None, **options):
    module, trainer = Model(**model or {}), make_trainer(*callbacks, **options)
    with suppress(Crash):
        validation = {"val_dataloaders": loader()} if options.get("limit_val_batches") else {}
        trainer.fit(module, data(), ckpt_path=checkpoint and CHECKPOINTS / checkpoint, **validation)
    return module


def from_every_checkpoint(**setup):
    saver = Saver()
    unbroken = fit(saver, **setup)
    resumed = {name: unbroken.seen[:n] + fit(checkpoint=name, **setup).seen for name, n in saver.saved.items()}
    return {"unbroken": unbroken.seen, "validated": unbroken.validated, "resumed": resumed}


def stopped_and_resumed(n_batches):
    """Really stopped after so many batches, in each way, with Lightning's own checkpoints."""

    def last(**options):
        options = {"filename": "stopped", "enable_version_counter": False, **options}
        return ModelCheckpoint(CHECKPOINTS, **options)

    def go_on(stopped, **options):
        stopped.trainer.strategy.barrier()
        return stopped.seen + fit(checkpoint="stopped.ckpt", **options).seen

    runs = {
        "max_steps": go_on(fit(last(), max_steps=n_batches)),
        "max_steps twice": go_on(fit(last(), max_steps=n_batches), max_steps=N_EPOCHS * N_BATCHES),
        "should_stop": go_on(fit(last(), model={"stop_at": n_batches}), model={"estimates_steps": True}),
        "a crash": go_on(fit(last(every_n_train_steps=1), model={"crash_at": n_batches})),
    }
    for name, options in (("saved after fit", {}), ("saved after fit, max_steps", {"max_steps": 99})):
        stopped = fit(max_steps=n_batches)
        stopped.trainer.save_checkpoint(CHECKPOINTS / "stopped.ckpt")
        runs[name] = go_on(stopped, **options)
    if WORLD_SIZE == 1:  # Lightning ends the other processes after an exception.
        crashed = fit(last(save_on_exception=True), model={"crash_at": n_batches})
        runs["saved on an exception"] = go_on(crashed)
    return runs


def with_state(epoch=1):
    """A state that the user has loaded, with no checkpoint of Lightning's."""
    resumed = loader()
    resumed.set_epoch(epoch)
    next(iter(resumed))
    resumed.load_state_dict(resumed.state_dict())
    return resumed


def after_lr_find():
    model, trainer, batches = Model(), make_trainer(), loader()
    Tuner(trainer).lr_find(model, batches, num_training=3, update_attr=False)
    model.seen.clear()
    trainer.fit(model, batches)
    return model.seen


def evaluations():
    model, trainer = Model(), make_trainer(writer := Indices("epoch"), limit_val_batches=1.0)
    trainer.validate(model, loader(num_workers=1), verbose=False)
    trainer.test(model, loader(remainder="exact"), verbose=False)
    predictions = {"made before": trainer.predict(model, loader(num_workers=1, shuffle=False))}
    predictions["made in a hook"] = trainer.predict(model, datamodule=Data())
    make_trainer(devices=1).test(model, loader(), verbose=False)
    return dict(zip(("validate", "test", "test on one device"), model.validated, strict=True)) | {
        "predictions": predictions,
        "indices": writer.indices,
    }


def under_fabric():
    fabric = lightning.Fabric(accelerator="cpu", devices=WORLD_SIZE)
    fabric.launch()
    wrapped = fabric.setup_dataloaders(with_state())
    return [described(batch) for _ in range(2) for batch in wrapped]


N_BATCHES = -(-len(DATASET) // (BATCH_SIZE * WORLD_SIZE))
SETUPS = {
    "plain": {},
    "own sampler": {"use_distributed_sampler": False},
    "workers": {"data": lambda: loader(num_workers=1, prefetch_factor=4)},
    "validation": {"limit_val_batches": 1.0},
    "frequent validation": {"limit_val_batches": 2, "val_check_interval": 3},
    "accumulation": {"accumulate_grad_batches": 2},
    "limit": {"limit_train_batches": 3},
    "max_steps": {"max_steps": N_EPOCHS * N_BATCHES, "max_epochs": -1},
    "max_steps and validation": {"max_steps": N_EPOCHS * N_BATCHES, "limit_val_batches": 1.0},
    "estimated steps": {"model": {"estimates_steps": True}},
    "a look at a batch": {"model": {"peeks": True}},
    "reloading": {"data": Data, "reload_dataloaders_every_n_epochs": 1},
    "two loaders": {"data": lambda: [loader(), loader(batch_size=9)]},
}

results = {"setups": {name: from_every_checkpoint(**setup) for name, setup in SETUPS.items()}}
results["stops"] = {n: stopped_and_resumed(n) for n in (2, N_BATCHES, 2 * N_BATCHES - 1, 2 * N_BATCHES + 2)}
results["chosen"] = from_every_checkpoint(data=lambda: loader(is_chosen=True))
results["own state"] = fit(data=with_state, max_epochs=2).seen
fit(Saver(epoch=0), data=lambda: with_state(epoch=0), max_epochs=1)
results["after a short epoch"] = fit(checkpoint="end of epoch 0").seen
results["overfit"] = fit(overfit_batches=2, limit_val_batches=0).seen
results["after lr_find"] = after_lr_find()
results["evaluations"] = evaluations()
results["fabric"] = under_fabric()

# A run is saved under one number of processes or one batch size, and goes on under another.
saver = Saver()
first = fit(saver)
results["changed"] = {
    f"{change}, {name}": {"before": first.seen[:n], "after": fit(checkpoint=name, **setup).seen}
    for name, n in saver.saved.items()
    for change, setup in {
        "smaller batches": {"data": lambda: loader(batch_size=1)},
        "larger batches": {"data": lambda: loader(batch_size=7), "model": {"estimates_steps": True}},
        "one process": {"devices": 1},
    }.items()
}
if WORLD_SIZE == 2:
    results["from one process"] = fit(checkpoint=FOLDER / "lightning-1/second batch of epoch 1").seen
save("lightning", first.global_rank, results)
