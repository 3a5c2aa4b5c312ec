"""`wdsproc inspect`: what a dataset holds, how far it got, and what was rejected."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from wdsproc import terminal
from wdsproc.format.dataset.dataset import Dataset, find_dataset
from wdsproc.format.dataset.duplicates import Duplicate, read_duplicates
from wdsproc.format.dataset.info import DEDUP_KEY, declared, is_ours, is_unfinished
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.samples.selectors import group_fields
from wdsproc.format.storage.addresses import Addresses
from wdsproc.steps.contents import has_unpinned_model, model_named_by
from wdsproc.terminal import count
from wdsproc.viewer.peek import peek
from wdsproc.viewer.recordings import in_words

Overview = dict[str, Any]


def overview(addresses: Addresses, most_rejected: int | None = 20, most_removed: int | None = 20) -> Overview:
    """Plain JSON values. `n_samples` is null when only reading every shard could tell."""
    dataset = find_dataset(addresses)
    seen = peek(dataset.shards, count=not all(map(dataset.listing, dataset.shards)))
    fields = seen.declarations(declared(dataset.info, "fields"))
    ours = {folder: info for folder, info in dataset.infos.items() if is_ours(info)}
    steps = declared(dataset.info, "steps")
    made_by = {field: {"step": name} for name, step in steps.items() for field in group_fields(step["fields"])}
    unfinished = [folder for folder, info in ours.items() if is_unfinished(info)]
    with_rejects = [OutputFolder(folder) for folder, info in ours.items() if info.get("n_rejected", 1)]
    result: Overview = {
        "complete": not (unfinished or dataset.missing) if ours else None,
        "n_shards": len(dataset.shards),
        "size": sum(shard.size for shard in dataset.shards),
        "n_samples": _n_samples(dataset, seen.counts),
        "n_filtered": sum(info.get("n_filtered", 0) for info in ours.values()),
        "n_rejected": sum(info.get("n_rejected", 0) for info in ours.values()),
        "missing_shards": dataset.missing,
        "fields": {
            name: spec | {"share": seen.sizes[name] / (seen.sizes.total() or 1)} | made_by.get(name, {})
            for name, spec in fields.items()
        },
        "steps": {name: {key: step[key] for key in step if key != "constants"} for name, step in steps.items()},
        "rejected": list(islice((note for store in with_rejects for note in _rejected(store)), most_rejected)),
        "progress": [progress for folder in unfinished if (progress := _progress(OutputFolder(folder)))],
    }
    if with_clips := [info for info in ours.values() if "n_clips" in info]:
        result |= {key: sum(info[key] for info in with_clips) for key in ("n_cut", "n_clips")}
    for progress in result["progress"]:
        for key in ("n_filtered", "n_rejected"):
            result[key] += progress[key]
    if deduplicated := {folder: info for folder, info in ours.items() if DEDUP_KEY in info and info["complete"]}:
        lists = (read_duplicates(OutputFolder(folder), info) for folder, info in deduplicated.items())
        result["n_removed"] = sum(info["n_filtered"] for info in deduplicated.values())
        result["removed"] = list(islice(chain.from_iterable(lists), most_removed))
    return result


def overview_lines(found: Overview) -> Iterator[str]:
    state = {True: ", complete", False: ", UNFINISHED", None: ""}[found["complete"]]
    samples = "samples not counted" if found["n_samples"] is None else count(found["n_samples"], "sample")
    yield f"{count(found['n_shards'], 'shard')}, {terminal.size(found['size'])}, {samples}{state}"
    if found["complete"] is not None:
        clips = (
            f"{count(found['n_clips'], 'clip')} from {count(found['n_cut'], 'sample')}, " if "n_clips" in found else ""
        )
        yield f"{clips}{found['n_filtered']:,} filtered, {found['n_rejected']:,} rejected"
    yield from (f"missing: {shard}" for shard in found["missing_shards"])
    for progress in found["progress"]:
        yield f"{progress['n_done']:,} of {count(progress['n_shards'], 'shard')} done. Run the recipe again to finish"
        yield from (f"failed: {stem}: {reason.splitlines()[0]}" for stem, reason in progress["failures"].items())
    if found["fields"]:
        yield ""
        rows = (_field_row(name, spec, found["steps"]) for name, spec in found["fields"].items())
        yield from terminal.table([("field", "dtype", "shape", "bytes", "made by"), *rows])
    counted = [(name, terminal.tally(step["counts"])) for name, step in found["steps"].items() if step["counts"]]
    yield from ["", *terminal.table(counted)] if counted else []
    if found["rejected"]:
        yield ""
        rows = ((note["shard"], note["key"], note["step"] or "", note["reason"]) for note in found["rejected"])
        yield from terminal.table([("rejected from", "key", "step", "reason"), *rows])
        if (more := found["n_rejected"] - len(found["rejected"])) > 0:
            yield f"  and {more:,} more; --all-rejected lists them"
    if found.get("removed"):
        yield ""
        header = ("removed from", "key", "repeats", "in", "match")
        yield from terminal.table([header, *map(_removed_row, found["removed"])])
        if (more := found["n_removed"] - len(found["removed"])) > 0:
            yield f"  and {more:,} more; --all-removed lists them"


def maker_of(spec: dict[str, Any], steps: dict[str, Any]) -> str:
    """The step that made a field, and its model."""
    if (step := steps.get(spec.get("step", ""))) is None:
        return ""
    options, model = step["options"], model_named_by(step)
    model = "/".join(model.split("/")[-2:]) if model.startswith("/") else model
    details = [step["use"], model, "untrained" * (options.get("untrained") is True)]
    if has_unpinned_model(step):
        details.append("not pinned")
    return f"{spec['step']} ({', '.join(filter(None, details))})"


def _field_row(name: str, spec: dict[str, Any], steps: dict[str, Any]) -> tuple[str, ...]:
    shape = terminal.shape(spec["shape"]) + in_words(spec.get("recording", {}))
    shape += " in some samples" if spec.get("optional") else ""
    return name, spec["dtype"] or "mixed", shape.strip(), f"{spec['share']:6.1%}", maker_of(spec, steps)


def _removed_row(duplicate: Duplicate) -> tuple[str, ...]:
    match = "same bytes" if duplicate["cosine"] is None else f"cosine {duplicate['cosine']:.4f}"
    return duplicate["shard"], duplicate["key"], duplicate["repeats_key"], duplicate["repeats_shard"], match


def _n_samples(dataset: Dataset, counted: list[int]) -> int | None:
    if len(counted) == len(dataset.shards):
        return sum(counted)
    listings = [dataset.listing(shard) for shard in dataset.shards]
    return sum(listing["nsamples"] for listing in listings if listing) if all(listings) else None


def _rejected(store: OutputFolder) -> Iterator[dict[str, Any]]:
    for stem, record in sorted(store.ledger.read().by_stem.items()):
        if record and record.n_rejected:
            for note in store.read_notes(record) or ():
                if note.outcome == "rejected":
                    details = {"reason": note.reason, "traceback": note.traceback}
                    yield {"shard": stem, "key": note.key, "step": note.step, **details}


def _progress(store: OutputFolder) -> dict[str, Any] | None:
    state = store.read_state_file()
    if state is None:
        return None
    pending = set(state.pending)
    done = {
        stem: record
        for stem, record in store.ledger.read().by_stem.items()
        if record and (stem not in pending or record.finished_at >= state.started_at)
    }
    return {
        "folder": str(store.path),
        "n_shards": state.n_shards,
        "n_done": state.n_shards - len(pending - set(done)),
        "n_filtered": sum(record.n_filtered for record in done.values()),
        "n_rejected": sum(record.n_rejected for record in done.values()),
        "failures": {stem: store.read_failure(stem) for stem in sorted(store.failed_stems()) if stem not in done},
    }
