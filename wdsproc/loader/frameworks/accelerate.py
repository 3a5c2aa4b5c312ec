"""The loader after `Accelerator.prepare`. This module is imported only when Accelerate calls.

Accelerate's own wrapper would divide a rank's batches again and hide the position. So `prepare` returns the loader
itself, which takes on the wrapper's duties: the device, the end of gradient accumulation, and gathering.
"""

import copy
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

from accelerate.data_loader import DataLoaderShard, prepare_data_loader
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from wdsproc.errors import UsageError
from wdsproc.loader.epochs.loader import Loader
from wdsproc.loader.epochs.ranks import rank_and_world_size
from wdsproc.loader.epochs.sampler import Batches
from wdsproc.loader.frameworks.callers import calling_trainer, is_evaluating, iterating_wrapper
from wdsproc.loader.frameworks.gathering import InTurn, PaddedLast, warn_of_padded_groups
from wdsproc.loader.frameworks.trainer import (
    check_batch_size,
    check_resumed_order,
    check_resumed_place,
    has_just_resumed,
    model_inputs,
    record_order,
)


class PreparedLoader(Loader, DataLoaderShard):  # type: ignore[misc]
    """A `Loader` that has been prepared. It is a `DataLoaderShard` so that `skip_first_batches` keeps its device."""

    __class__ = property(type)  # This undoes DataLoaderShard's own, which reports the class of a wrapped loader.
    __reduce__ = object.__reduce__
    use_stateful_dataloader = True  # It makes `save_state` and `load_state` include the position.
    rng_types = synchronized_generator = torch_device_mesh = None
    _rank_batch_size: int
    _evaluator: "PreparedLoader | None" = None
    _was_saved_at_end = False

    @classmethod
    def convert(cls, loader: Any, accelerator: Any, device_placement: bool | None) -> None:
        """Turn a `Loader` into this class in place, and take on the accelerator's settings."""
        if not isinstance(loader, cls):
            loader._given = loader.sampler.given_place, loader.sampler.remainder
            loader.__class__ = cls
        elif loader in accelerator._dataloaders:
            return
        loader._adopt_settings(accelerator, device_placement)

    def _adopt_settings(self, accelerator: Any, device_placement: bool | None) -> None:
        (rank, world_size), remainder = self._given
        self._place = rank_and_world_size(rank, world_size, found=_data_parallel_place(accelerator))
        n_parts = self._place[1] if accelerator.split_batches else 1
        self._rank_batch_size, n_spare = divmod(self._given_batch_size, n_parts)
        if n_spare:
            raise UsageError(
                f"with split_batches, batch_size is that of all {self._place[1]} processes together, "
                f"and {self._given_batch_size} cannot be divided between them"
            )
        self.gradient_state = accelerator.gradient_state
        places_batches = accelerator.device_placement if device_placement is None else device_placement
        self.device = accelerator.device if places_batches else None
        self._non_blocking, self._drop_last = accelerator.non_blocking, self._batches.drop_last
        self._evaluator = None
        self.sampler.remainder = "exact" if remainder == "pad" and not accelerator.even_batches else remainder
        # Choose batches that `gather_for_metrics` can trim. A grouped order is padded throughout, so none can be.
        if not self.sampler.position.order.has_one_short_step:
            self.sampler.given_place = self._place
            self._use(Batches(self.sampler, self._rank_batch_size, self._drop_last))
            warn_of_padded_groups(self.sampler, self._place[1])
        elif self.sampler.shuffle:
            self.sampler.given_place = self._place
            self._use(PaddedLast(self.sampler, self._rank_batch_size, self._drop_last))
        else:
            self.sampler.given_place = (0, 1)
            self._use(InTurn(self.sampler, self._rank_batch_size, self._drop_last, self._place))

    def _use(self, batches: Batches) -> None:
        self._batches, self._iterator = batches, None  # Persistent workers would hold on to the old batch sampler.
        object.__setattr__(self, "sampler", batches.sampler)

    @property
    def _index_sampler(self) -> Batches:
        return self._batches

    @property
    def batch_sampler(self) -> Any:  # type: ignore[override]
        """What `skip_first_batches` wraps in a new `DataLoaderShard`."""
        return _Skippable(self)

    @property
    def total_batch_size(self) -> int:
        return int(self._rank_batch_size * self._place[1])

    @property
    def epoch(self) -> int:
        """After a state from an epoch's last batch, it is the next epoch: loops around Accelerate expect that."""
        return super().epoch + int(self._was_saved_at_end)

    @property
    def iteration(self) -> int:
        """Accelerate's name for the epoch of the next pass."""
        return self.epoch + int(self.sampler.current_pass is not None)

    def set_epoch(self, epoch: int) -> None:
        self._was_saved_at_end = False
        super().set_epoch(epoch)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._was_saved_at_end = len(self) > 0 and self._batches.n_left() == 0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._prepare_for_trainer()
        trainer = calling_trainer()
        if trainer and is_evaluating():
            return self._for_evaluation(trainer)._run_pass(trainer)
        if trainer and has_just_resumed(trainer):
            check_resumed_place(trainer, self.iteration)
        if trainer:
            record_order(trainer, self._order_settings())
        return self._run_pass(trainer)

    def _run_pass(self, trainer: Any) -> Iterator[Any]:
        self.set_epoch(self.iteration)
        n_left, self.remainder = self._batches.n_left(), self._n_real_in_last_step()
        self.end_of_dataloader = False
        batches, this_pass = self._begin_pass(), self.sampler.current_pass
        self.gradient_state._add_dataloader(self)
        try:
            for index, batch in enumerate(batches):
                self.end_of_dataloader = index == n_left - 1
                batch = model_inputs(trainer, batch)
                yield send_to_device(batch, self.device, non_blocking=self._non_blocking) if self.device else batch
        finally:
            if self.sampler.current_pass in (this_pass, None):  # A later pass may have begun before this is freed.
                self.gradient_state._remove_dataloader(self)

    def _skipping_pass(self, wrapper: Any) -> Iterator[Any]:
        """The batches of the wrapper that `skip_first_batches` made. It counts from the start of the epoch."""
        n_skipped = wrapper.batch_sampler.skip_batches
        if self._was_saved_at_end and n_skipped >= len(self):
            return
        if trainer := calling_trainer():
            check_resumed_place(trainer, self.iteration + n_skipped / len(self))
            check_resumed_order(trainer, self._order_settings())
        self.set_epoch(self.iteration)
        sampler, step = self.sampler, self._batches.batch_size
        sampler.settle_rank()
        if not sampler.position.earlier:  # Under another world size, only the loaded state knows what is left.
            sampler.move_to(sampler.position.at_start_of(self.epoch).advanced(n_skipped * step))
        n_left, wrapper.remainder = self._batches.n_left(), self._n_real_in_last_step()
        for batch in islice(self._begin_pass(), n_left):
            # The wrapper holds each batch back until it has asked for the next.
            sampler.position = sampler.position.advanced(-step)
            yield model_inputs(trainer, batch)
            sampler.position = sampler.position.advanced(step)

    def _order_settings(self) -> dict[str, Any]:
        state = self.state_dict()
        settings = {name: state[name] for name in ("dataset", "seed", "shuffle", "mix")}
        world_size, remainder = self._place[1], self.sampler.remainder
        if batching := self.sampler.whole_epoch()[0].shares.batching:
            settings |= {"max_batch_length": batching.most_rows, "drop_last": batching.drop_last}
        return settings | {"batch_size": self._rank_batch_size, "world_size": world_size, "remainder": remainder}

    def _n_real_in_last_step(self) -> int:
        """Where `gather_for_metrics` cuts the last step off, or 0 if that step is full."""
        n_left, position = self._batches.n_left(), self.sampler.position
        if not position.order.has_one_short_step:
            return 0
        taken_before = position.shares.taken + (n_left - 1) * self._batches.batch_size
        n_real = position.n_divided - taken_before * position.shares.world_size
        return n_real if n_real < self.total_batch_size else 0

    def _for_evaluation(self, trainer: Any) -> "PreparedLoader":
        """The Trainer returns predictions without keys, so they must be in the dataset's order, and all there."""
        if not self.sampler.position.order.has_one_short_step:
            raise UsageError(
                "the Trainer evaluates in the dataset's order, so its loader cannot have same_shape or "
                "similar_length. Make that loader without them, with batch_size=1 if padding would do harm"
            )
        check_batch_size(trainer, self._rank_batch_size)
        if self._evaluator is None:
            self._evaluator = copy.copy(self)
            sampler = self.sampler.variant("pad", (0, 1), shuffle=False)
            self._evaluator._use(InTurn(sampler, self._rank_batch_size, False, self._place, fill=True))
        self._evaluator.set_epoch(0)
        return self._evaluator


class _Skippable:
    """The batch sampler that `skip_first_batches` builds a new wrapper around. It is never iterated itself.

    The wrapper calls `sampler.set_epoch` as it begins a pass, and `_enter_wrapper` then redirects it to the prepared
    loader, which keeps the position.
    """

    def __init__(self, loader: PreparedLoader) -> None:
        self._loader = loader
        self.batch_size = loader._rank_batch_size
        self.num_processes = loader._place[1]
        self.sampler = SimpleNamespace(set_epoch=partial(_enter_wrapper, loader))

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        raise UsageError(
            "this wrapper of a prepared loader would lose the position. Call skip_first_batches once, on the "
            "prepared loader itself. If you did, this Accelerate is too old: pip install -U accelerate"
        )


def _enter_wrapper(loader: PreparedLoader, epoch: int) -> None:
    wrapper = iterating_wrapper()
    if wrapper is None:  # The user or the Trainer has chosen the epoch. A wrapper would only count its own passes.
        loader.set_epoch(epoch)
    elif not isinstance(wrapper.base_dataloader, _Redirected):
        # The reference is weak, since torch takes 5 s to stop each worker of a loader that was left in a cycle.
        begin_pass = partial(loader._skipping_pass, weakref.proxy(wrapper))
        wrapper.base_dataloader = _Redirected(wrapper.base_dataloader, begin_pass)


class _Redirected(DataLoader[Any]):
    """A copy of a DataLoader whose batches come from elsewhere."""

    def __init__(self, original: DataLoader[Any], begin_pass: Any) -> None:
        vars(self).update(vars(original), _begin_pass=begin_pass)

    def __iter__(self) -> Any:
        return vars(self)["_begin_pass"]()


def _data_parallel_place(accelerator: Any) -> tuple[int, int]:
    """Return the rank and world size by which Accelerate would divide any other loader.

    Processes that hold parts of one model have the same rank.
    """
    mesh = accelerator._prepare_device_mesh() if hasattr(accelerator, "_prepare_device_mesh") else None
    options = {} if mesh is None else {"torch_device_mesh": mesh}
    probe = prepare_data_loader(
        DataLoader([0]),  # type: ignore[arg-type]
        num_processes=accelerator.num_processes,
        process_index=accelerator.process_index,
        **options,
    )
    return getattr(probe.batch_sampler, "process_index", 0), getattr(probe.batch_sampler, "num_processes", 1)
