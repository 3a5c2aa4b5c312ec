"""Workers on a Ray cluster. An actor holds the resources, and runs the same worker process as a local run does."""

import logging
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from wdsproc.engine.launch.bundle import Bundle
from wdsproc.engine.launch.devices import Slot, check_workers
from wdsproc.engine.launch.gpus import find_gpus
from wdsproc.engine.launch.local_pool import WorkerProcess
from wdsproc.engine.messages import Event, Fatal, Gone, Task
from wdsproc.engine.planning.plan import Plan
from wdsproc.errors import UsageError, WdsprocError, explain, require_extra
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.version import __version__

_SECONDS_PER_POLL = 1.0


class RayCluster:
    """It connects to Ray only when there is work, or when the default precision has to be chosen."""

    def __init__(self, address: str, device: str, workers: int | None, held: ExitStack) -> None:
        require_extra("ray", "ray")
        if device not in ("auto", "cpu", "cuda"):
            raise UsageError(f"Ray assigns the GPUs, so with --ray the device is auto, cpu or cuda, not '{device}'")
        check_workers(workers)
        self._address, self._device, self._workers, self._held = address, device, workers, held

    def has_bfloat16(self) -> bool:
        import ray

        return self._kind == "GPU" and bool(ray.get(ray.remote(num_gpus=0.01, num_cpus=0)(_has_bfloat16).remote()))

    def pool(self, plans: Sequence[Plan]) -> "RayPool":
        """By default a worker for each GPU, or for each node. A node's cores are divided between its workers."""
        nodes = [node for node in self._nodes if node.get(self._kind)] or [{"CPU": 1}]
        n_places = int(sum(node.get("GPU", 0) for node in nodes)) if self._kind == "GPU" else len(nodes)
        count = self._workers or max(n_places, 1)
        # A place is a GPU, or a node without one. So many workers share each place.
        sharing = math.ceil(count / n_places) if n_places else 1
        cores_of_places = [node.get("CPU", 0) / (node.get("GPU", 1) if self._kind == "GPU" else 1) for node in nodes]
        cores = min(cores_of_places) / sharing
        # Rounded down, since shares that add up to a little more than all would leave a worker waiting.
        resources = {"num_cpus": int(cores) or math.floor(cores * 100) / 100}
        resources["num_gpus"] = math.floor(100 / sharing) / 100 if self._kind == "GPU" else 0
        slot = Slot("cuda:0" if self._kind == "GPU" else "cpu", max(1, int(cores)))
        return RayPool(min(count, sum(len(plan.todo) for plan in plans)), slot, resources, plans)

    @cached_property
    def _kind(self) -> str:
        """The Ray resource that the workers compute on: "GPU" or "CPU"."""
        has_gpus = any(node.get("GPU") for node in self._nodes)
        if self._device == "cuda" and not has_gpus and not self._workers:
            raise UsageError("the Ray cluster has no GPU. If it scales up on demand, say how many with --workers")
        return "GPU" if self._device == "cuda" or (self._device == "auto" and has_gpus) else "CPU"

    @cached_property
    def _nodes(self) -> list[dict[str, float]]:
        import ray

        if not ray.is_initialized():
            self._held.enter_context(_connection(self._address))
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]


class RayPool:
    def __init__(self, count: int, slot: Slot, resources: dict[str, float], plans: Sequence[Plan]) -> None:
        import ray

        self.labels = [f"{slot.label.partition(':')[0]} under Ray"] * count
        self._actor = ray.remote(max_concurrency=2, scheduling_strategy="SPREAD", **resources)(_Actor)
        limits = {name: value for name, value in os.environ.items() if name.startswith("WDSPROC_MAX_")}
        bundle = ray.put(Bundle.of(plans[0].recipe.folder, plans[0].steps))
        self._arguments = __version__, slot, len(plans[0].steps), bundle, [plan.store for plan in plans], limits

    def start(self, position: int) -> "_RayWorker":
        return _RayWorker(self._actor.remote(), self._arguments)

    def wait(self, workers: Sequence["_RayWorker"], seconds: float) -> None:
        import ray

        ray.wait([worker.answer for worker in workers], timeout=seconds)


class _RayWorker:
    def __init__(self, actor: Any, arguments: tuple[Any, ...]) -> None:
        self._actor, self.is_ready = actor, False
        self._sent: list[Any] = []
        self.answer = actor.begin.remote(*arguments)

    def send(self, task: Task | None) -> None:
        self._sent.append(self._actor.send.remote(task))

    def receive(self) -> list[Event]:
        import ray

        if not ray.wait([self.answer], timeout=0)[0]:
            return []
        try:
            events: list[Event] = ray.get(self.answer)
            if self._sent:  # A task that never arrived would otherwise be waited for without end.
                arrived, self._sent = ray.wait(self._sent, num_returns=len(self._sent), timeout=0)
                ray.get(arrived)
        except ray.exceptions.RayError as error:
            hint = "" if self.is_ready else f": {_last_line(error)}. Each node needs the same wdsproc as this machine"
            return [Gone(f"was lost ({type(error).__name__}){hint}")]
        self.is_ready, self.answer = True, self._actor.receive.remote()
        return events

    def end(self, patience: float = 0.0) -> None:
        import ray

        if patience and self.is_ready:
            ray.wait([self._actor.end.remote(patience)], timeout=patience + _SECONDS_PER_POLL)
        ray.kill(self._actor)


class _Actor:
    """Runs on a node, and passes messages to and from a worker process, which ends when the actor does."""

    def begin(
        self, version: str, slot: Slot, n_steps: int, bundle: Bundle, stores: list[OutputFolder], limits: dict[str, str]
    ) -> list[Event]:
        try:
            if version != __version__:
                raise UsageError(f"the node {os.uname().nodename} has wdsproc {__version__}. Install {version} there")
            # A node that cannot see the output would write to a folder of that name on its own disk.
            for store in stores:
                if store.folder.scratch:
                    store.folder.scratch.mkdir(parents=True, exist_ok=True)
                if store.read_state() is None:
                    raise UsageError(
                        f"the node {os.uname().nodename} does not see {store.path}. "
                        "With --ray, the input and output must be on shared or object storage"
                    )
            self._copies = tempfile.TemporaryDirectory(prefix="wdsproc-steps-")
            self._root = None if bundle.is_here() else bundle.unpack(Path(self._copies.name))
            os.environ.update(limits)
            self._process = WorkerProcess(slot, n_steps, bundle.folder_under(self._root))
        except (WdsprocError, OSError) as error:
            return [Fatal(error if isinstance(error, WdsprocError) else WdsprocError(explain(error)))]
        self._is_ending = False
        return []

    def send(self, task: Task | None) -> None:
        self._is_ending = task is None
        if task and self._root:
            task = replace(task, steps=[replace(it, step=it.step.copied_to(self._root)) for it in task.steps])
        self._process.send(task)

    def receive(self) -> list[Event]:
        wait([self._process.connection], _SECONDS_PER_POLL)
        return [] if self._is_ending else self._process.receive()

    def end(self, patience: float) -> None:
        self._process.end(patience)
        self._copies.cleanup()


@contextmanager
def _connection(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise WdsprocError(f"cannot connect to Ray at {address}: {error}. Check `ray status`") from None
    try:
        yield
    finally:
        ray.shutdown()


def _has_bfloat16() -> bool:
    return any(find_gpus().bfloat16)


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]
