"""`wdsproc verify`: check what a finished run left under `.wdsproc/`."""

from collections.abc import Iterator

from wdsproc.errors import name_some
from wdsproc.format.dataset.constant_files import files_of_steps, read_constant_file
from wdsproc.format.dataset.discovery import ShardLocation
from wdsproc.format.dataset.info import INFO_NAME, Info, declared, is_from_run
from wdsproc.format.dataset.ledger import MANIFEST
from wdsproc.format.dataset.output_folder import STATE, OutputFolder, constants_name, notes_name, rejects_name, table_of
from wdsproc.format.dataset.records import Record
from wdsproc.format.dataset.result_table import read_table
from wdsproc.format.dataset.shard import digest_of_shard
from wdsproc.format.storage.remote import together

_DAMAGED = "it is missing or damaged"


def damaged_bookkeeping(store: OutputFolder, info: Info) -> dict[str, str]:
    """Return what is wrong with each of the folder's bookkeeping files, by its name.

    A copy of a dataset may lack all of them, except the files that hold its steps' large constants.
    """
    if not info and store.has_bookkeeping():
        return {INFO_NAME: "it is missing, so nothing tells whether all shards are there"}
    constants = sorted(files_of_steps(declared(info, "steps")))
    damaged = {name: _DAMAGED for name in constants if read_constant_file(store.folder, name) is None}
    if not (is_from_run(info) and store.has_bookkeeping()):
        return damaged
    if not store.read_state_file():
        damaged[STATE] = _DAMAGED
    records = {stem: record for stem, record in store.ledger.read().by_stem.items() if record}
    if unrecorded := [it["url"] for it in info["shardlist"] if it["url"].removesuffix(".tar") not in records]:
        damaged[MANIFEST] = f"it has no sound record of {name_some(unrecorded)}"
    for names in together(lambda record: list(_damaged_files(store, record)), records.values()):
        damaged |= dict.fromkeys(names, _DAMAGED)
    for fingerprint in sorted({step.key for record in records.values() for step in record.steps if step.suffixes}):
        if store.read_constants(fingerprint) is None:
            damaged[constants_name(fingerprint)] = _DAMAGED
    return damaged


def _damaged_files(store: OutputFolder, record: Record) -> Iterator[str]:
    if store.read_notes(record) is None:
        yield notes_name(record.stem)
    if record.table and read_table(store.folder, table_of(record)) is None:
        yield table_of(record)
    if record.n_rejected:
        name = rejects_name(record.stem)
        if (stamp := store.folder.stat(name)) is None:
            yield name
        elif record.rejects:
            digest = digest_of_shard(ShardLocation.of(store.folder.address, name, stamp))
            if digest != record.rejects.digest:
                yield name
