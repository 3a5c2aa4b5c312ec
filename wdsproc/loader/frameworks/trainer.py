"""The loader under Hugging Face's Trainer, which drives it through Accelerate. Neither is imported here."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from wdsproc.errors import UsageError
from wdsproc.loader.epochs.loader import Loader
from wdsproc.terminal import warn

_DEFAULT_COLLATORS = ("default_data_collator", "DataCollatorWithPadding")
_ORDER_KEY = "wdsproc"  # Among the callbacks' states, which are the only open part of the Trainer's state.


def accept_loaders(trainer: Any) -> None:
    """Let a Hugging Face `Trainer` take the result of `make_loader` wherever it takes a dataset."""
    if isinstance(trainer.train_dataset, Loader):
        _check_collator(trainer, trainer.train_dataset)
        trainer.args.per_device_train_batch_size = _per_device(trainer, trainer.train_dataset)
        trainer._train_batch_size = trainer.args.train_batch_size  # The Trainer reports its speed from this.
    trainer._get_dataloader = partial(_get_dataloader, weakref.ref(trainer))  # A cycle would keep workers alive.
    trainer._accepts_wdsproc_loaders = True


def _get_dataloader(reference: Callable[[], Any], dataset: Any, *args: Any, **options: Any) -> Any:
    trainer = reference()
    if not isinstance(dataset, Loader):
        return type(trainer)._get_dataloader(trainer, dataset, *args, **options)
    _check_collator(trainer, dataset)
    if not options.get("is_training"):
        trainer.args.per_device_eval_batch_size = _per_device(trainer, dataset)
    return trainer.accelerator.prepare_data_loader(dataset)


def _per_device(trainer: Any, loader: Loader) -> int:
    """Return the batch size for each GPU. A single process divides each batch between all its GPUs."""
    n_devices: int = max(1, trainer.args.n_gpu)
    return -(-loader._given_batch_size // n_devices)


def _check_collator(trainer: Any, loader: Loader) -> None:
    collator = trainer.data_collator
    name = getattr(collator, "__name__", type(collator).__name__)
    if name not in _DEFAULT_COLLATORS and collator is not loader.collate_fn:
        raise UsageError(
            f"the Trainer's data_collator ({name}) would not be used, since a loader collates its own batches. "
            "Pass it as make_loader(..., collate_fn=collator)"
        )


def model_inputs(trainer: Any, batch: Any) -> Any:
    """After `accept_loaders`, fields that the model does not take are left out, as they are from any dataset."""
    is_filtered = getattr(trainer, "_accepts_wdsproc_loaders", False) and trainer.args.remove_unused_columns
    if not is_filtered or not isinstance(batch, dict):
        return batch
    trainer._set_signature_columns_if_needed()
    return {name: value for name, value in batch.items() if name in trainer._signature_columns}


def has_just_resumed(trainer: Any) -> bool:
    is_first_pass = 0 < trainer.state.global_step == getattr(trainer, "_initial_global_step", None)
    return is_first_pass and not trainer.args.ignore_data_skip


def check_resumed_place(trainer: Any, epoch: float) -> None:
    """Refuse to resume at another epoch than the checkpoint's. The Trainer works it out from the step number alone."""
    if abs(trainer.state.epoch - epoch) > 1e-9:
        raise UsageError(
            f"the checkpoint is from epoch {trainer.state.epoch:g}, but the Trainer would go on at "
            f"{epoch:g}, which would repeat or lose samples. The number of processes, the "
            "batch size, the accumulation or the dataset has changed. Restore it, or start that epoch again with "
            "TrainingArguments(ignore_data_skip=True)"
        )


def record_order(trainer: Any, settings: dict[str, Any]) -> None:
    """Have each checkpoint hold the settings that decide which samples a step has."""
    trainer.state.stateful_callbacks[_ORDER_KEY] = settings


def check_resumed_order(trainer: Any, settings: dict[str, Any]) -> None:
    """Refuse to resume in mid-epoch with other settings, under which the skipped batches would be other samples."""
    saved = trainer.state.stateful_callbacks.get(_ORDER_KEY, {})
    changes = [f"{name} from {it} to {settings.get(name)}" for name, it in saved.items() if it != settings.get(name)]
    if changes:
        raise UsageError(
            f"the checkpoint is from the middle of an epoch, and the loader has changed ({', '.join(changes)}), which "
            "would repeat or lose samples. Restore it, resume from the end of an epoch, or start that epoch again with "
            "TrainingArguments(ignore_data_skip=True)"
        )


def check_batch_size(trainer: Any, batch_size: int) -> None:
    if trainer.args.eval_batch_size != batch_size and not trainer.accelerator.split_batches:
        warn(
            f"eval_loss gives the last batch a wrong weight, since the loader's batches hold {batch_size} samples and "
            f"the Trainer expects {trainer.args.eval_batch_size}. Set per_device_eval_batch_size={batch_size}"
        )
