"""Rebuild lost bookkeeping: `run.json` from the records, and both from `dataset_info.json`."""

from collections.abc import Iterable

from wdsproc.format.dataset.info import FORMAT_VERSION, PINS_KEY, RENAME_KEY, Info, declared, written_names
from wdsproc.format.dataset.records import UNKNOWN_SIZE, ClipCounts, FileIdentity, Record, RunState, StepRecord


def recovered_state(records: Iterable[Record], info: Info) -> RunState:
    """Rebuild the run's state. A record's pins override those of `info`, and a later record's an earlier one's."""
    state = RunState(FORMAT_VERSION, dict(info.get(PINS_KEY, {})), is_first_release=PINS_KEY not in info)
    state.identities = {entry["key"]: {} for entry in declared(info, "steps").values()}
    for record in sorted(records, key=lambda record: record.finished_at):
        state.identities |= {step.key: {} for step in record.steps}
        if record.pins is not None:
            state.pins |= record.pins
            state.is_first_release = False
    if not state.identities:
        state.is_first_release = False
    return state


def rebuilt_records(info: Info, inputs: Iterable[Info]) -> dict[str, Record]:
    """Rebuild the records, by stem, from a finished output's `dataset_info.json`.

    `inputs` are the input's own such files. Their steps are listed in `info` too, but did not run on this output.
    """
    inherited = {(name, entry["key"]) for other in inputs for name, entry in declared(other, "steps").items()}
    steps = [
        StepRecord(
            name, entry["key"], _suffixes(name, entry), 0, _counted(entry), ["unknown"] if "joined" in entry else []
        )
        for name, entry in declared(info, "steps").items()
        if (name, entry["key"]) not in inherited
        and all(field.startswith(name) for field in written_names(entry))
        and all(field in info["fields"] for field in entry["fields"])
    ]
    records = (
        Record(
            stem=entry["url"].removesuffix(".tar"),
            place="",
            source=FileIdentity(UNKNOWN_SIZE, "", entry["source_xxh3_128"]),
            output=FileIdentity(entry["filesize"], "", entry["xxh3_128"]),
            steps=steps,
            keep=[],
            limits=[],
            n_samples=entry["nsamples"],
            n_filtered=0,
            n_rejected=0,
            skipped={},
            fields={},
            finished_at=0.0,
            add_ons=["unknown"],
            rename=info.get(RENAME_KEY, {}),
            clips=ClipCounts() if "n_clips" in info else None,
        )
        for entry in info.get("shardlist", [])
    )
    return {record.stem: record for record in records}


def _suffixes(name: str, entry: Info) -> list[str]:
    return [field.removeprefix(name) for field in written_names(entry)]


def _counted(entry: Info) -> dict[str, int | float]:
    """Return the step's counts as zeros. The file has only totals, and a record needs only their names."""
    return dict.fromkeys(entry["counts"], 0)
