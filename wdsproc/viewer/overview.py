"""`wdsproc inspect`: what a dataset holds, how far it got, and what was left out of it."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from wdsproc import terminal
from wdsproc.format.dataset.dataset import Dataset, find_dataset
from wdsproc.format.dataset.duplicates import Duplicate
from wdsproc.format.dataset.info import Info, declared, is_unfinished
from wdsproc.format.dataset.output_folder import OutputFolder
from wdsproc.format.samples.selectors import group_fields
from wdsproc.format.storage.addresses import Addresses
from wdsproc.steps.contents import has_unpinned_model, model_named_by
from wdsproc.terminal import count
from wdsproc.viewer.left_out import how_it_matched, named_shards
from wdsproc.viewer.peek import SAMPLES_DECODED, Peek, peek
from wdsproc.viewer.recordings import in_words

Overview = dict[str, Any]


def as_dataset(shards: Addresses | Dataset) -> Dataset:
    return shards if isinstance(shards, Dataset) else find_dataset(shards)


def overview(shards: Addresses | Dataset, most_rejected: int | None = 20, most_removed: int | None = 20) -> Overview:
    """The result can be printed as JSON. `n_samples` is None when only reading every shard could tell."""
    dataset = as_dataset(shards)
    seen = peek(dataset.shards, count=not all(map(dataset.listing, dataset.shards)))
    folders = named_shards(dataset)
    unfinished = [folder for folder in folders if is_unfinished(folder.info)]
    progress = [found for folder in unfinished if (found := _progress(folder.store))]
    counts = Counter(n_filtered=0, n_rejected=0)
    for folder in folders:
        counts.update(folder.counts())
    for so_far in progress:
        counts.update(n_filtered=so_far["n_filtered"], n_rejected=so_far["n_rejected"])
    steps = declared(dataset.info, "steps")
    result: Overview = {
        "complete": not (unfinished or dataset.missing) if folders else None,
        "n_shards": len(dataset.shards),
        "size": sum(shard.size for shard in dataset.shards),
        "n_samples": _n_samples(dataset, seen.counts),
        **counts,
        "missing_shards": dataset.missing,
        "fields": describe_fields(seen, dataset.info),
        "n_described": seen.n_decoded,
        "steps": {name: {key: step[key] for key in step if key != "constants"} for name, step in steps.items()},
        "rejected": list(islice(chain.from_iterable(folder.rejected() for folder in folders), most_rejected)),
        "progress": progress,
    }
    if deduplicated := [folder for folder in folders if folder.is_from_dedup]:
        result["n_removed"] = sum(folder.counts()["n_filtered"] for folder in deduplicated)
        result["removed"] = list(islice(chain.from_iterable(it.removed() for it in deduplicated), most_removed))
    if any(folder.has_only_folder_counts() for folder in folders):
        result["note"] = "The counts of filtered and rejected samples, and those of the steps, are the whole folder's."
    elif any(folder.stems is not None for folder in folders) and any(step["counts"] for step in steps.values()):
        result["note"] = "The counts of the steps are the whole folder's."
    return result


def describe_fields(seen: Peek, info: Info) -> dict[str, dict[str, Any]]:
    """Each field's dtype, its shape, its share of the bytes that were seen, and the step that wrote it."""
    fields = seen.declarations(declared(info, "fields"))
    steps = declared(info, "steps")
    made_by = {field: {"step": name} for name, step in steps.items() for field in group_fields(step["fields"])}
    n_bytes = seen.sizes.total() or 1
    return {name: spec | {"share": seen.sizes[name] / n_bytes} | made_by.get(name, {}) for name, spec in fields.items()}


def overview_lines(found: Overview) -> Iterator[str]:
    yield from _count_lines(found)
    if found["fields"]:
        yield ""
        rows = (_field_row(name, spec, found["steps"]) for name, spec in found["fields"].items())
        yield from terminal.table([("field", "dtype", "shape", "bytes", "made by"), *rows])
        if found["n_described"] < min(SAMPLES_DECODED, found["n_samples"] or SAMPLES_DECODED):
            yield f"  Only the first {count(found['n_described'], 'sample')} could be read quickly. Others may differ."
    if counted := [(name, terminal.tally(step["counts"])) for name, step in found["steps"].items() if step["counts"]]:
        yield ""
        yield from terminal.table(counted)
    if "note" in found:
        yield f"  {found['note']}"
    if found["rejected"]:
        yield ""
        rows = ((note["shard"], note["key"], note["step"] or "", note["reason"]) for note in found["rejected"])
        yield from terminal.table([("rejected from", "key", "step", "reason"), *rows])
        if (more := found["n_rejected"] - len(found["rejected"])) > 0:
            yield f"  and {more:,} more; --all-rejected lists them"
    if found.get("removed"):
        yield ""
        yield from removed_table(found["removed"])
        if (more := found["n_removed"] - len(found["removed"])) > 0:
            yield f"  and {more:,} more; --all-removed lists them"


def removed_table(removed: list[Duplicate]) -> list[str]:
    rows = ((it["shard"], it["key"], it["repeats_key"], it["repeats_shard"], how_it_matched(it)) for it in removed)
    return terminal.table([("removed from", "key", "repeats", "in", "match"), *rows])


def maker_of(spec: dict[str, Any], steps: dict[str, Any]) -> str:
    """The step that made a field, and its model. It is empty for a field of the input."""
    if "step" not in spec:
        return ""
    step = steps[spec["step"]]
    details = [step["use"]]
    if model := model_named_by(step):
        is_path = model.startswith("/")
        details.append("/".join(model.split("/")[-2:]) if is_path else model)
    if step["options"].get("untrained") is True:
        details.append("untrained")
    if has_unpinned_model(step):
        details.append("not pinned")
    return f"{spec['step']} ({', '.join(details)})"


def shape_in_words(spec: dict[str, Any]) -> str:
    """An array's shape, or a recording's length and size."""
    return terminal.shape(spec["shape"]) + in_words(spec.get("recording", {}))


def _count_lines(found: Overview) -> Iterator[str]:
    state = {True: ", complete", False: ", UNFINISHED", None: ""}[found["complete"]]
    samples = "samples not counted" if found["n_samples"] is None else count(found["n_samples"], "sample")
    yield f"{count(found['n_shards'], 'shard')}, {terminal.size(found['size'])}, {samples}{state}"
    if found["complete"] is not None:
        line = f"{found['n_filtered']:,} filtered, {found['n_rejected']:,} rejected"
        if "n_clips" in found:
            line = f"{count(found['n_clips'], 'clip')} from {count(found['n_cut'], 'sample')}, {line}"
        yield line
    yield from (f"missing: {shard}" for shard in found["missing_shards"])
    for progress in found["progress"]:
        yield f"{progress['n_done']:,} of {count(progress['n_shards'], 'shard')} done. Run the recipe again to finish"
        yield from (f"failed: {stem}: {reason.splitlines()[0]}" for stem, reason in progress["failures"].items())


def _field_row(name: str, spec: dict[str, Any], steps: dict[str, Any]) -> tuple[str, ...]:
    shape = shape_in_words(spec) + (" in some samples" if spec.get("optional") else "")
    return name, spec["dtype"] or "mixed", shape.strip(), f"{spec['share']:6.1%}", maker_of(spec, steps)


def _n_samples(dataset: Dataset, counted: list[int]) -> int | None:
    if len(counted) == len(dataset.shards):
        return sum(counted)
    listings = [dataset.listing(shard) for shard in dataset.shards]
    return sum(listing["nsamples"] for listing in listings if listing) if all(listings) else None


def _progress(store: OutputFolder) -> dict[str, Any] | None:
    """How far an unfinished run got. A record from before that run does not count if the run has to replace it."""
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
