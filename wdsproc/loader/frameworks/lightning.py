"""The loader under Lightning, which is never imported here.

Lightning calls `iter()` before it says which epoch it is, and never runs a pass to its end. It restores a loader's
state for only some checkpoints, and it ends an epoch by its own count of batches. So a training pass begins only
with its first batch, and on resuming we make Lightning's counters and the loader's position agree.
"""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

from torch.utils.data import DataLoader

from wdsproc.errors import UsageError
from wdsproc.loader.frameworks.callers import caller, frames, module_of

if TYPE_CHECKING:
    from wdsproc.loader.epochs.loader import Loader
    from wdsproc.loader.epochs.position import Position
    from wdsproc.loader.epochs.sampler import Batches, EpochSampler

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LOOPS = tuple(f"{package}.loops." for package in _PACKAGES)
_FABRIC_WRAPPERS = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")


def data_parallel_place() -> tuple[int, int] | None:
    """The rank and world size for data. Processes that hold parts of one model have the same rank."""
    trainer = _running_trainer()
    if trainer is None:
        return None
    place = trainer.distributed_sampler_kwargs  # It is None for one device, even after a distributed `fit`.
    return (place["rank"], place["num_replicas"]) if place else (0, 1)


def handle_set_epoch(sampler: "EpochSampler") -> bool:
    """Act on a `set_epoch` whose number is not to be trusted, and say whether this was one."""
    callers = [module_of(frame) for frame in islice(frames(), 2)]
    if not callers or not callers[0].startswith("lightning"):
        return False
    if callers[-1].endswith(".loops.fit_loop"):
        fit_loop = _running_trainer().fit_loop
        for loader in fit_loop._combined_loader.flattened:
            if isinstance(loader, DataLoader) and loader.sampler is sampler:
                _start_epoch(fit_loop, cast("Loader", loader))
                return True
    return callers[-1] in _FABRIC_WRAPPERS  # Fabric counts passes from 0, also after a state was loaded.


def training_pass(loader: "Loader") -> Iterator[Any] | None:
    """The pass that `fit` is asking for, or None if the caller is anyone else."""
    trainer = _running_trainer() if module_of(caller()).endswith(".utilities.combined_loader") else None
    if trainer is None or not trainer.training or loader not in trainer.fit_loop._combined_loader.flattened:
        return None
    fit_loop = trainer.fit_loop
    if trainer.ckpt_path and not hasattr(fit_loop, "update_restart_stage"):
        raise UsageError("resuming with a wdsproc loader needs Lightning 2.5 or newer: pip install -U lightning")
    if fit_loop._data_fetcher.iterator is None:  # Lightning is setting up its loaders.
        if getattr(fit_loop, "_loaded_from_state_dict", False):
            _resume(fit_loop, loader)
        # A checkpoint is restored only later if the model reads `estimated_stepping_batches`.
        fit_loop.load_state_dict = partial(_restore_and_resume, fit_loop, loader)
    return _training_batches(fit_loop, loader)


def unwrap_to_predict(wrapper: Any) -> "Batches":
    """Return our batch sampler from inside Lightning's, set to give each sample exactly once, as Lightning's does."""
    batches: Batches = wrapper._batch_sampler
    wrapper.sampler = batches.sampler = batches.sampler.variant("exact", batches.sampler.given_place)
    return batches


def prediction_pass(loader: "Loader", batches: Iterator[Any]) -> Iterator[Any]:
    """Yield the batches, and replace each `BatchRequest` that Lightning noted with the samples' numbers.

    Prediction writers get those as `batch_indices`.
    """
    for index, batch in enumerate(batches):
        noted = loader.batch_sampler.seen_batch_indices  # type: ignore[union-attr]
        noted[index] = loader.dataset.numbers(noted[index].addresses)
        yield batch


def _running_trainer() -> Any:
    if not any(package in sys.modules for package in _PACKAGES):
        return None
    owners: Iterator[Any] = (frame.f_locals.get("self") for frame in frames() if module_of(frame).startswith(_LOOPS))
    return next((owner.trainer for owner in owners if hasattr(owner, "trainer")), None)


def _training_batches(fit_loop: Any, loader: "Loader") -> Iterator[Any]:
    if fit_loop.epoch_loop.batch_progress.is_last_batch:  # A resumed epoch is asked for a batch even if it is over.
        return
    sampler = loader.sampler
    if sampler.chosen:  # It is None when a short loader is repeated beside a longer one.
        sampler.move_to(sampler.chosen)
        sampler.chosen = None
    yield from loader._begin_pass()


def _start_epoch(fit_loop: Any, loader: "Loader") -> None:
    """Choose where the epoch's pass begins. Looking at a batch meanwhile does not change the choice."""
    vars(fit_loop).pop("load_state_dict", None)  # No checkpoint can come any more.
    sampler, progress = loader.sampler, fit_loop.epoch_loop.batch_progress
    if sampler.chosen and not progress.total.ready:  # The user has set an epoch or loaded a state before `fit`.
        sampler.first_epoch = sampler.chosen.order.epoch
    elif sampler.chosen and fit_loop.restarting and progress.current.ready and not progress.is_last_batch:
        sampler.chosen = _agree_on_batch(fit_loop, loader, sampler.chosen)
    else:
        sampler.chosen = sampler.position.at_start_of(sampler.first_epoch + fit_loop.trainer.current_epoch)
        if fit_loop.restarting and progress.is_last_batch:
            _count_as_done(fit_loop, fit_loop.max_batches)


def _restore_and_resume(fit_loop: Any, loader: "Loader", *arguments: Any) -> None:
    del fit_loop.load_state_dict
    fit_loop.load_state_dict(*arguments)
    _resume(fit_loop, loader)


def _resume(fit_loop: Any, loader: "Loader") -> None:
    """Finish restoring a checkpoint. Lightning has loaded its counters, but not always the loaders' states."""
    unloaded = [state.get("dataset") for state in fit_loop._combined_loader_states_to_load]
    if loader.sampler.chosen or loader.dataset.fingerprint in unloaded:
        _reopen_epoch(fit_loop)
    fit_loop._load_combined_loader_states()
    if loader.sampler.chosen and not loader._batches.n_left():
        loader.sampler.move_to_next_epoch()  # A callback that looks at a batch would get none.


def _reopen_epoch(fit_loop: Any) -> None:
    """Mend the counters with which Lightning would leave out an epoch, or the rest of one."""
    epochs, batches = fit_loop.epoch_progress, fit_loop.epoch_loop.batch_progress
    is_between_batches = batches.current.completed == batches.current.ready > 0
    is_closed = is_between_batches and epochs.current.processed >= epochs.current.started
    if epochs.current.ready > epochs.current.started:  # Saved as an epoch began, with the previous one's count.
        batches.reset_on_run()
    elif batches.current.ready > batches.current.processed:  # Saved before a batch was trained on.
        batches.is_last_batch = False
    elif is_closed and (fit_loop.restarting or not batches.is_last_batch):
        # Lightning closes an epoch that `max_steps` or `max_time` has cut short. With `max_steps` it also
        # resumes a finished epoch as if it were the next. Both are right as checkpoints from within the epoch.
        epoch = min(epochs.current.completed, epochs.current.started - 1)
        for counts in (epochs.current, epochs.total):
            counts.ready = counts.started = epoch + 1
            counts.processed = counts.completed = epoch
        fit_loop.restarting = True
        fit_loop.update_restart_stage()


def _agree_on_batch(fit_loop: Any, loader: "Loader", saved: "Position") -> "Position":
    """Return where to resume in mid-epoch, and set Lightning's count of batches to match.

    The count may be wrong, since the number of ranks or the batch size may have changed.
    """
    batches, counts = loader._batches, fit_loop.epoch_loop.batch_progress.current
    if counts.ready > counts.processed:
        saved = saved.advanced(-min(batches.batch_size, saved.shares.taken))
        counts.ready = counts.started = counts.processed
    loader.sampler.move_to(saved)
    n_done = counts.processed
    is_alone = len(fit_loop._combined_loader.flattened) == 1
    if is_alone and n_done and not (saved.shares.taken or saved.earlier):  # The loader had run out before the count.
        n_done = fit_loop.max_batches
        fit_loop.epoch_loop.batch_progress.is_last_batch = True
    elif is_alone and fit_loop.max_batches == len(loader):
        n_done = len(loader) - batches.n_left()
    _count_as_done(fit_loop, n_done)
    return saved


def _count_as_done(fit_loop: Any, n_batches: int) -> None:
    epoch_loop = fit_loop.epoch_loop
    counts = epoch_loop.batch_progress.current
    counts.ready = counts.started = counts.processed = n_batches
    counts.completed = n_batches - int(epoch_loop.restarted_on_train_batch_end)  # Lightning adds that one itself.
