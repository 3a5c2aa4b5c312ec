"""`make_loader`: torch's DataLoader, with exact epochs, even ranks and a position that can be saved."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn, get_args

import torch
from torch.utils.data import DataLoader

from wdsproc.errors import UsageError, check_at_least
from wdsproc.loader.batches.collate import Collate, ForTransfer
from wdsproc.loader.epochs.order import Remainder
from wdsproc.loader.epochs.position import Position
from wdsproc.loader.epochs.sampler import Batches, EpochSampler
from wdsproc.loader.frameworks import lightning
from wdsproc.loader.frameworks.callers import calling_accelerator, calling_trainer
from wdsproc.loader.grouped import grouped
from wdsproc.loader.loadable import Loadable

_TORCH_OPTIONS = set(inspect.signature(DataLoader.__init__).parameters)


class _NotGiven(int):
    """A default that can be told from the same number when the user gives it."""


_DEFAULT_BATCH_SIZE = _NotGiven(16)


class Loader(DataLoader[Any]):
    """Each pass is the next epoch, unless `set_epoch` or `load_state_dict` says otherwise."""

    dataset: Loadable
    sampler: EpochSampler

    def __init__(self, dataset: Loadable, batch_sampler: Any, **options: Any) -> None:
        # To predict, Lightning builds the loader again around its own wrapper of our batch sampler.
        self._is_predicting = not isinstance(batch_sampler, Batches)
        self._batches: Batches = lightning.unwrap_to_predict(batch_sampler) if self._is_predicting else batch_sampler
        self._fingerprint, self._given_batch_size = dataset.fingerprint, self._batches.batch_size
        # With a generator of its own, starting an epoch draws nothing from the trainer's.
        options.setdefault("generator", torch.Generator())
        super().__init__(dataset, batch_sampler=batch_sampler, **options)
        # Frameworks look for the sampler here. torch takes none beside a batch sampler, and forbids assigning one.
        object.__setattr__(self, "sampler", self._batches.sampler)

    @property
    def epoch(self) -> int:
        return self.sampler.position.order.epoch

    def set_epoch(self, epoch: int) -> None:
        """The next pass is this epoch from its start, or, if a state from this epoch was just loaded, its rest."""
        self.sampler.choose_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """A few JSON values. They count the batches that were received, and any rank's state serves for all."""
        return self.sampler.position.state(self._fingerprint)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on where the state was taken, with the state's seed."""
        self.sampler.move_to(Position.from_state(state, self._fingerprint, self.sampler.position.order))
        self.sampler.chosen = self.sampler.position

    def __len__(self) -> int:
        self._prepare_for_trainer()
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._prepare_for_trainer():
            return iter(self)  # It is a PreparedLoader now.
        if self._is_predicting:
            return lightning.prediction_pass(self, self._begin_pass())
        return lightning.training_pass(self) or self._begin_pass()

    def _begin_pass(self) -> Iterator[Any]:
        if self.sampler.current_pass is not None:
            self.sampler.move_to_next_epoch()
        self.sampler.settle_rank()
        return _Pass(super().__iter__(), self._batches)

    def _prepare_for_trainer(self) -> bool:
        """If Hugging Face's Trainer is calling, have it prepare this loader, and return True.

        The Trainer expects a prepared loader, but does not prepare one that a subclass returns.
        """
        if trainer := calling_trainer():
            trainer.accelerator.prepare_data_loader(self)
        return trainer is not None

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`Accelerator.prepare` reads this, and the loader takes that moment to become a `PreparedLoader`.

        Accelerate would otherwise wrap it, divide the batches again, and lose the position.
        """
        if call := calling_accelerator():
            from wdsproc.loader.frameworks.accelerate import PreparedLoader

            PreparedLoader.convert(self, *call)
        return call is not None

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """Accelerate sets it afterwards, but each new `Accelerator` has to ask again."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts workers of its own. A generator goes as its seed, or a spawned process could not load it."""
        seed = None if self.generator is None else self.generator.initial_seed()
        return vars(self) | {"_iterator": None, "generator": seed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        seed = state["generator"]
        vars(self).update(state, generator=None if seed is None else torch.Generator().manual_seed(seed))

    def __getitems__(self, _: Any) -> NoReturn:
        raise UsageError(
            "a loader was given in place of a dataset. For Hugging Face's Trainer to take it, "
            "add this line after making the trainer: wdsproc.accept_loaders(trainer)"
        )


class _Pass(Iterator[Any]):
    """One pass over a loader, which counts what the trainer receives."""

    def __init__(self, loaded: Iterator[Any], batches: Batches) -> None:
        self._loaded, self._sampler, self._batch_size = loaded, batches.sampler, batches.batch_size
        self._token = self._sampler.current_pass = object()
        self._n_failed, self._has_ended = 0, False

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        if self._sampler.current_pass is not self._token:  # Persistent workers are serving the new pass by now.
            raise UsageError(
                "this pass over the loader is over: iter(), set_epoch() or load_state_dict() was called during it. "
                "To look at a batch meanwhile, make a second loader"
            )
        try:
            batch = next(self._loaded)
        except StopIteration:
            self._has_ended = True
            self._sampler.move_to_next_epoch()
            raise
        except Exception:
            self._n_failed += 1  # It counts as taken only if the trainer chooses to go on past it.
            raise
        self._sampler.position = self._sampler.position.advanced((1 + self._n_failed) * self._batch_size)
        self._n_failed = 0
        return batch


def make_loader(
    dataset: Loadable,
    batch_size: int = _DEFAULT_BATCH_SIZE,
    num_workers: int = 4,
    shuffle: bool = True,
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    remainder: Remainder = "pad",
    *,
    drop_last: bool = False,
    mix: int = 16,
    varying: Collection[str] = (),
    collate_fn: Callable[[list[Any]], Any] | None = None,
    same_shape: str | Sequence[str] | None = None,
    similar_length: str | None = None,
    max_batch_length: int | None = None,
    **options: Any,
) -> Loader:
    """A loader that gives each sample once an epoch over all ranks. Other options go to torch's DataLoader.

    `remainder` says what happens when the ranks cannot have equal shares: "pad" repeats a sample on the
    short ones, "drop" leaves the spare ones out, and "exact" leaves the shares uneven. `drop_last` also
    leaves out a last, short batch. A rank reads from `mix` shards at a time. Arrays named in `varying`
    always get `<name>_length`.

    Each batch has one shape of the fields in `same_shape`, and similar lengths of the field `similar_length`. With
    `max_batch_length`, a batch holds at most so many of its rows, with padding; `batch_size` then limits it only if
    it is given. `remainder` and `drop_last` apply to each shape.
    """
    if not isinstance(dataset, Loadable):
        raise UsageError(
            f"make_loader takes a ShardDataset, a MotionDataset or a Blend, not a {type(dataset).__name__}"
        )
    if remainder not in get_args(Remainder):
        raise UsageError(f"remainder must be 'pad', 'drop' or 'exact', not {remainder!r}")
    check_at_least(1, batch_size=batch_size, mix=mix)
    check_at_least(0, seed=seed)
    if not options.get("in_order", True):
        raise UsageError(
            "in_order=False would make the order depend on the workers, and a saved state wrong. Leave it out"
        )
    for name in ("sampler", "batch_sampler"):
        if options.pop(name, None) is not None:
            raise UsageError(
                f"make_loader chooses the samples itself, so it takes no {name}. "
                f"For an order of your own, use torch.utils.data.DataLoader(dataset, {name}=...)"
            )
    if unknown := sorted(options.keys() - _TORCH_OPTIONS):
        raise UsageError(f"neither make_loader nor torch's DataLoader takes {', '.join(unknown)}")
    dataset = grouped(dataset, same_shape, similar_length, max_batch_length, not isinstance(batch_size, _NotGiven))
    order = dataset.order(int(seed), bool(shuffle), int(mix))
    batches = Batches(EpochSampler(dataset, order, remainder, (rank, world_size)), int(batch_size), drop_last)
    collate_fn = collate_fn or ForTransfer(Collate(dataset.varying_fields() | set(varying), dataset.time_last_fields()))
    options.setdefault("persistent_workers", num_workers > 0)
    return Loader(dataset, batch_sampler=batches, num_workers=num_workers, collate_fn=collate_fn, **options)
