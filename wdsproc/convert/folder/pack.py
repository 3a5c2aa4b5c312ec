"""Pack loose files, with their metadata and their classes."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from wdsproc.convert.files import sample_of_files
from wdsproc.convert.folder.labels import find_labels
from wdsproc.convert.folder.listing import Listing
from wdsproc.convert.folder.tables import check_lone_tables, take_metadata
from wdsproc.convert.writer import PackReport, ShardLimits, new_dataset, require_writable
from wdsproc.errors import UsageError, name_some
from wdsproc.format.samples.sample import Sample, numeric_order
from wdsproc.terminal import Progress


def pack_folder(
    sources: Sequence[Path], output: Path, limits: ShardLimits, has_labels: bool = False, last_dot: bool = False
) -> Iterator[PackReport]:
    """Write a dataset and yield its report, or one for each split if the class folders lie in splits."""
    listing = Listing.of(sources, output, last_dot)
    metadata = take_metadata(listing)
    if not listing.members:
        raise UsageError(
            f"no files to pack in {name_some(map(str, sources))}. "
            "Hidden files and files without an extension do not count"
        )
    check_lone_tables(listing)
    listing.check_names()
    metadata_field = _free_field(listing) if metadata.is_found else ""
    labels = find_labels(listing) if has_labels else None
    splits: dict[str, Collection[str]] = dict(labels.splits) if labels else {"": listing.members}
    reports = {split: PackReport(output / split) for split in sorted(splits)}
    for report in reports.values():
        require_writable(report.folder)
    first = next(iter(reports.values()))
    first.skipped = dict(listing.skipped)
    if metadata.without_file:
        first.problems["rows of metadata whose file is missing"] = metadata.without_file
    if labels and labels.outside:
        first.problems["files left out, because they are in no class folder"] = labels.outside

    for split, report in reports.items():
        keys, layouts = sorted(splits[split], key=numeric_order), Counter[tuple[str, ...]]()
        with new_dataset(report.folder, limits) as writer, Progress(f"pack {split}".strip()) as progress:
            for done, key in enumerate(keys, 1):
                added = {"cls": b"%d" % labels.splits[split][key]} if labels else {}
                if key in metadata.rows:
                    added[metadata_field] = metadata.rows[key]
                elif metadata.is_found:
                    report.problems["samples without a row of metadata"].append(key)
                files = sorted(listing.members[key], key=lambda member: numeric_order(member[0]))
                sample = sample_of_files(key, files) + Sample.from_bytes(key, added)
                writer.add(sample)
                layouts[sample.fields] += 1
                progress.update(done / len(keys), done)
            info = listing.inherited | ({"classes": labels.classes} if labels else {})
            if report.problems:
                report.finish(writer, info)
            else:  # A source's own report, if it has one, is carried over with the rest.
                report.info = writer.finish(info)
        report.count_fields(layouts)
        yield report


def _free_field(listing: Listing) -> str:
    """Choose a field for the rows of metadata that none of the samples' own files has."""
    taken = {field.lower() for found in listing.members.values() for field, _ in found}
    if {"json", "metadata.json"} <= taken:
        raise UsageError(
            "the metadata needs the field json or metadata.json, and samples have files of both names. Rename one kind"
        )
    return "metadata.json" if "json" in taken else "json"
