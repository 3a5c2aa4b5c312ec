"""Find the tables that a user names, and open them."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from wdsproc.convert.files import SPLIT_NAMES, extension_of, file_names
from wdsproc.convert.table.base import Table
from wdsproc.convert.table.delimited import Delimited
from wdsproc.convert.table.json_lines import JsonLines
from wdsproc.errors import UsageError, name_some
from wdsproc.format.samples.sample import numeric_order
from wdsproc.format.tar.grouping import skip_reason
from wdsproc.terminal import warn

_TEXT_FORMATS = {"csv": "CSV", "tsv": "CSV", "jsonl": "JSON Lines", "ndjson": "JSON Lines"}
_FORMATS = {"parquet": "Parquet", **_TEXT_FORMATS, **{f"{name}.gz": kind for name, kind in _TEXT_FORMATS.items()}}


def format_of(name: str) -> str | None:
    return _FORMATS.get(extension_of(name).lower())


def open_table(paths: Sequence[Path], text_columns: Collection[str] = ()) -> Table:
    """Open files of one format as a table. In a CSV file, `text_columns` stay text whatever they look like."""
    examples = {format_of(path.name): path for path in paths}
    if len(examples) > 1:
        names = " and ".join(map(str, examples.values()))
        raise UsageError(f"{names} are of different formats. Name the files of one format")
    if "Parquet" in examples:
        from wdsproc.convert.table.parquet import Parquet  # Importing pyarrow takes a while.

        return Parquet(paths)
    return Delimited(paths, text_columns) if "CSV" in examples else JsonLines(paths)


def tables_by_split(sources: Sequence[Path], output: Path) -> dict[str, list[Path]]:
    """Group the tables by split. The only split is "", unless a folder's tables are named after several."""
    split_of: dict[Path, str] = {}
    for source in sources:
        for path, split in _tables_at(source, output).items():
            if path in split_of:
                raise UsageError(f"{path} is named twice. Name each table once")
            split_of[path] = split
    if len(set(split_of.values())) == 1:
        if len(merged := sorted({_split_of(path.name) for path in split_of} - {""})) > 1:
            warn(f"warning: packing {name_some(merged)} as one dataset. Name their folder to keep the splits apart")
        return {"": list(split_of)}
    splits = defaultdict[str, list[Path]](list)
    for path, split in split_of.items():
        splits[split].append(path)
    if "" in splits:
        named = next(path for path, split in split_of.items() if split)
        raise UsageError(
            f"{named} is named after a split, and {name_some(map(str, splits['']), 3)} not. "
            "Name the files that belong together, instead of their folder"
        )
    return dict(splits)


def _tables_at(source: Path, output: Path) -> dict[Path, str]:
    if not source.exists():
        raise UsageError(f"there is no file or folder {source}. Check the path")
    if source.is_dir():
        names = sorted(file_names(source, output), key=numeric_order)
        found = {source / name: _split_of(name) for name in names if format_of(name) and not skip_reason(name)}
    else:
        found = {source: ""} if format_of(source.name) else {}
    if not found:
        raise UsageError(
            f"found no table at {source}. A table's name ends in .parquet, .csv, .tsv or .jsonl. "
            "Rename a tab-separated .txt, and write a dataset from `save_to_disk` with `to_parquet`"
        )
    return found


def _split_of(name: str) -> str:
    """Find the split in a table's path, or return "".

    The Hub names files like `<split>-00000-of-00002.parquet`. Elsewhere, a word of the path such as `train` decides.
    """
    if numbered := re.search(r"(\w+)-[0-9]{5}-of-[0-9]{5}[^/]*$", name):
        folders = name.lower().split("/")[:-1]
        return next((folder for folder in folders if folder in SPLIT_NAMES), numbered[1])
    return next((word for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES), "")
