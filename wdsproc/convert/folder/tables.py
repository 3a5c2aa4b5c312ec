"""Tables among loose files. A metadata file's rows go to their samples, and other tables get a warning."""

import os
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path

from wdsproc.convert.files import extension_of
from wdsproc.convert.folder.listing import Listing
from wdsproc.convert.table.base import Table, json_of
from wdsproc.convert.table.sources import format_of, open_table
from wdsproc.errors import UsageError
from wdsproc.format.tar.grouping import skip_reason
from wdsproc.terminal import warn

_FILE_COLUMN = "file_name"  # As in Hugging Face's image and audio folders.
_HEAD_BYTES = 1 << 16
_HUB_NAME = re.compile(r"-[0-9]{5}-of-[0-9]{5}[^/]*\.parquet$")


@dataclass
class Metadata:
    """The rows of all metadata files, and those rows whose file was not found."""

    rows: dict[str, bytes] = field(default_factory=dict)  # As JSON, by key.
    without_file: list[str] = field(default_factory=list)
    is_found: bool = False


def take_metadata(listing: Listing) -> Metadata:
    """Read the metadata files, and take them out of the listing."""
    tables: list[tuple[str, Table]] = []
    for key in [key for key in listing.members if posixpath.basename(key).lower() == "metadata"]:
        for name, path in list(listing.members[key]):
            if format_of(path) and name == extension_of(path) and (table := _metadata_table(Path(path))):
                tables.append((posixpath.dirname(key), table))
                listing.members[key].remove((name, path))
        if not listing.members[key]:
            del listing.members[key]
    metadata = Metadata(is_found=bool(tables))
    for folder, table in tables:
        _read_rows(table, folder, listing, metadata)
    return metadata


def _metadata_table(path: Path) -> Table | None:
    """Open a table called `metadata`. Return None if it has no column `file_name`: it is then packed like any file."""
    try:
        table = open_table([path], text_columns=[_FILE_COLUMN])
    except UsageError as error:
        with path.open("rb") as file:
            if _FILE_COLUMN.encode() in file.read(_HEAD_BYTES):
                raise
        warn(f"warning: passing over the metadata, which is packed like any other file: {error}")
        return None
    if _FILE_COLUMN not in table.columns.get(path, []):
        return None
    if table.embedded:
        raise UsageError(
            f"{path} holds files in the column '{next(iter(table.embedded))}'. "
            f"Use: wdsproc pack table {path} OUT --files {_FILE_COLUMN}"
        )
    return table


def _read_rows(table: Table, folder: str, listing: Listing, metadata: Metadata) -> None:
    for note in table.notes:
        warn(f"warning: {note}")
    for row in table.rows():
        written = row.cells.get(_FILE_COLUMN)
        key = _key_of_file(folder, written, listing) if isinstance(written, str) else None
        if key is None:
            metadata.without_file.append(f"{written or 'nothing'} in {row}")
        elif key in metadata.rows:
            advice = "" if listing.last_dot else "If a dot belongs to its name, give --last-dot. "
            raise UsageError(
                f"{row} names {written}, whose sample '{key}' already has a row. {advice}For a sample from "
                f"each row, use: wdsproc pack table {row.path} OUT --files {_FILE_COLUMN}"
            )
        else:
            metadata.rows[key] = json_of(row.cells)


def _key_of_file(folder: str, written: str, listing: Listing) -> str | None:
    """Return the key of the file that a row names, or None if there is no such file."""
    name = posixpath.normpath(posixpath.join(folder, written.strip().replace("\\", "/")))
    if skip_reason(name):
        return None
    key, wanted = listing.split(name)
    return key if any(found == wanted for found, _ in listing.members.get(key, [])) else None


def check_lone_tables(listing: Listing) -> None:
    """Warn of a table that would be a sample by itself, because its rows are probably the samples."""
    tables = [paths[0][1] for paths in listing.members.values() if all(format_of(path) for _, path in paths)]
    if not tables:
        return
    if part := next(filter(_HUB_NAME.search, tables), None):
        raise UsageError(
            f"{part} is a part of a Hugging Face dataset, whose samples are its rows. Use `wdsproc pack table`"
        )
    hint = f", or give it a column {_FILE_COLUMN}" if os.path.basename(tables[0]).startswith("metadata.") else ""
    warn(f"warning: {tables[0]} is packed as one sample. For a sample from each row, use `wdsproc pack table`{hint}")
