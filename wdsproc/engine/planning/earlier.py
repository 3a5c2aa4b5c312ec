"""Which tables of results each pending shard may look in: the output's own, and those of the outputs in `reuse`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from wdsproc.engine.messages import Earlier
from wdsproc.engine.planning.files import digests_of
from wdsproc.engine.planning.other_outputs import EarlierOutput
from wdsproc.engine.planning.plan import Plan
from wdsproc.engine.recipe.fingerprints import own_fingerprint
from wdsproc.engine.reuse.index import TableFile
from wdsproc.engine.reuse.rebuilding import Original, TableRebuilder
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.output_folder import BORROWED, TABLES, table_of
from wdsproc.format.dataset.result_table import label_of, list_tables, write_table
from wdsproc.format.dataset.shard import OpenShard, error_context
from wdsproc.format.storage.addresses import is_http
from wdsproc.format.storage.filesystem import Folder
from wdsproc.steps.pins import digest_of_json
from wdsproc.terminal import Progress

_HASHING_THREADS = 4


def find_earlier(plan: Plan, others: Sequence[EarlierOutput], writable: Folder) -> dict[str, Earlier]:
    """By stem. A table that has to be rebuilt first is written to `writable`, which for a real run is the output."""
    if plan.is_forced or not plan.todo:
        return {todo.location.stem: Earlier() for todo in plan.todo}
    if plan.outdated and any(todo.previous is None for todo in plan.todo):
        _rebuild_own_tables(plan, writable)
    # For a real run the two folders are one, and the fresh listing replaces the plan's.
    tables_in = {plan.store.folder: plan.tables, writable: list_tables(writable, TABLES)}
    own = [
        TableFile(folder.address, name, plan.store.folder.address)
        for folder, names in tables_in.items()
        for name in names
    ]
    by_stem = defaultdict[str, list[TableFile]](list)
    for file in own:
        by_stem[label_of(file.name)].append(file)
    outdated = tuple(file for file in own if file.name not in plan.tables_of_same_inputs)
    # What --force has begun is finished without `reuse`, whose results are as old as those that it replaces.
    of_others = tuple(file for other in others if not plan.state.forced for file in _tables_of(other, plan, writable))
    earlier = {}
    for todo in plan.todo:
        stems = dict.fromkeys([todo.location.stem, (todo.previous or todo.location).stem])
        found = Earlier(
            own=tuple(file for stem in stems for file in by_stem[stem]),
            outdated=() if todo.previous else outdated,
            others=of_others,
            record=todo.previous,
            identities=plan.state.identities,
            retry_rejected=plan.retry_rejected or bool(todo.previous and todo.previous.retry_rejected),
        )
        earlier[todo.location.stem] = Earlier() if todo.is_forced else found
    return earlier


def borrow_constants(plan: Plan, others: Sequence[EarlierOutput]) -> frozenset[str]:
    """A step whose results are all reused is never loaded, so its constants are copied too.

    This gives the names of the steps that still have none.
    """
    lacking = {step.name: step for step in plan.steps if plan.store.read_constants(step.fingerprint) is None}
    for other in () if plan.is_forced else [EarlierOutput(plan.store, plan.state), *others]:
        for key, identity in other.state.identities.items():
            own_key = own_fingerprint(identity) if digest_of_json(identity) == key else None
            for step in list(lacking.values()):
                is_alike = key == step.fingerprint or own_key == step.own_fingerprint
                if is_alike and plan.store.copy_constants(other.store, key, step.fingerprint):
                    del lacking[step.name]
    return frozenset(name for name, step in lacking.items() if step.step.suffixes != [])


def _rebuild_own_tables(plan: Plan, writable: Folder) -> None:
    """For the shards whose input has changed or gone. A worker does this for a shard whose input is the same."""
    stems = set(map(label_of, plan.store.folder.entries(TABLES)))
    jobs = []
    for record in plan.outdated:
        if record.stem in stems:
            continue
        if (rebuilder := TableRebuilder(plan.store, record, plan.state.identities, plan.steps)).is_of_use:
            jobs.append(partial(_write_rebuilt, rebuilder, None, writable, TABLES, record.stem))
    _run(jobs)


def _tables_of(other: EarlierOutput, plan: Plan, writable: Folder) -> list[TableFile]:
    folder, files, rebuilders = other.store.folder, [], []
    listed = set(list_tables(folder, TABLES))
    for record in other.records():
        if record.table and (table_of(record) in listed or is_http(folder.address)):  # A web server has no listing.
            files.append(TableFile(folder.address, table_of(record), folder.address))
        elif (rebuilder := TableRebuilder(other.store, record, other.state.identities, plan.steps)).is_of_use:
            rebuilders.append(rebuilder)
    inputs = _inputs_by_digest(plan, [rebuilder for rebuilder in rebuilders if rebuilder.would_use_input])
    stored, labels, jobs = set(map(label_of, writable.entries(BORROWED))), set(), []
    for rebuilder in rebuilders:
        record, keys = rebuilder.record, [step.own_fingerprint for step in plan.steps]
        input = inputs.get(record.source.digest)
        labels.add(label := digest_of_json([record.stem, record.output and record.output.digest, keys, bool(input)]))
        if label not in stored:
            jobs.append(partial(_write_rebuilt, rebuilder, input, writable, BORROWED, label))
    _run(jobs)
    names = (name for name in list_tables(writable, BORROWED) if label_of(name) in labels)
    return files + [TableFile(writable.address, name, folder.address) for name in names]


def _inputs_by_digest(plan: Plan, rebuilders: Sequence[TableRebuilder]) -> dict[str, ShardLocation]:
    """The pending input shards that these old shards may have been made from."""
    sources = {rebuilder.record.source.size: rebuilder.record.source for rebuilder in rebuilders}.values()
    shards = (todo.location for todo in plan.todo if not todo.location.is_pipe)
    suspects = [shard for shard in shards if any(source.may_have_size(shard.size) for source in sources)]
    return {digest: shard for shard, digest in digests_of(suspects)}


def _write_rebuilt(
    rebuilder: TableRebuilder, input: ShardLocation | None, folder: Folder, place: str, label: str
) -> None:
    if input is None:
        write_table(folder, place, label, rebuilder.rebuild(None))
        return
    with error_context(input), OpenShard(input, folder.scratch) as shard:
        index = shard.scan()

        def original(key: str) -> Original | None:
            return (
                Original(index.sample(index.position_of[key], shard.source), None) if key in index.position_of else None
            )

        is_same = shard.digest() == rebuilder.record.source.digest
        write_table(folder, place, label, rebuilder.rebuild(original if is_same else None))


def _run(jobs: Sequence[Callable[[], None]]) -> None:
    if jobs:
        with Progress("hashing older results", "shard") as progress, ThreadPoolExecutor(_HASHING_THREADS) as pool:
            for done, _ in enumerate(pool.map(lambda job: job(), jobs), 1):
                progress.update(done / len(jobs), done)
