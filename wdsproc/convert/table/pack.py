"""Pack tables, with a sample for each row."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from wdsproc.convert.table.base import Table
from wdsproc.convert.table.keys import check_keys, key_of
from wdsproc.convert.table.members import MissingFileError, RowPacker
from wdsproc.convert.table.sources import open_table, tables_by_split
from wdsproc.convert.writer import PackReport, ShardLimits, new_dataset, require_writable
from wdsproc.errors import UsageError, name_some, suggestion
from wdsproc.terminal import Progress, warn

_MISSING = "rows left out, because their file is missing"
_NO_PATH = "rows packed without a file, because they name none"
_ROWS_BETWEEN_UPDATES = 256


@dataclass(frozen=True)
class TableOptions:
    key: str | None = None  # Without this column, rows are numbered.
    files: Sequence[str] = ()
    root: Path | None = None


def pack_table(
    sources: Sequence[Path], output: Path, limits: ShardLimits, options: TableOptions
) -> Iterator[PackReport]:
    """Write a dataset for each split, and yield its report. All tables are checked before anything is written."""
    if options.root and not options.root.is_dir():
        raise UsageError(f"--root {options.root} is not a folder. Name the folder at which the paths start")
    splits = tables_by_split(sources, output)
    for split in splits:
        require_writable(output / split)
    tables = {split: _checked_table(paths, options) for split, paths in splits.items()}
    for split, table in tables.items():
        yield _pack(table, output / split, limits, options)


def _checked_table(paths: Sequence[Path], options: TableOptions) -> Table:
    needed = [*options.files] if options.key is None else [options.key, *options.files]
    table = open_table(paths, text_columns=needed)
    if not table.n_rows:
        raise UsageError(f"there are no rows in {name_some(map(str, paths))}")
    for path, columns in table.columns.items():
        if lacking := [column for column in needed if column not in columns]:
            raise UsageError(
                f"{path} has no column '{lacking[0]}'.{suggestion(lacking[0], columns)} "
                f"Its columns are: {name_some(columns, 20)}"
            )
    if options.key is not None:
        check_keys(table, options.key)
    for note in table.notes:
        warn(f"warning: {note}")
    _warn_of_unlike_files(table)
    return table


def _warn_of_unlike_files(table: Table) -> None:
    """Warn if the files' columns differ, as those of a Hugging Face dataset's configurations may."""
    (first, columns), *others = table.columns.items()
    for path, found in others:
        if unshared := sorted(set(columns) ^ set(found)):
            warn(
                f"warning: only one of {first} and {path} has the column '{unshared[0]}'. "
                "Their rows are packed one after the other, and not joined. If they are unrelated, pack each by itself"
            )
            return


def _pack(table: Table, folder: Path, limits: ShardLimits, options: TableOptions) -> PackReport:
    report, layouts = PackReport(folder), Counter[tuple[str, ...]]()
    packer = RowPacker(list(table.embedded), options.files, options.root)
    with new_dataset(folder, limits) as writer, Progress("pack") as progress:
        for number, row in enumerate(table.rows()):
            if number % _ROWS_BETWEEN_UPDATES == 0:
                progress.update(number / table.n_rows, number)
            key = f"{number:09d}" if options.key is None else key_of(row, options.key)
            try:
                sample = packer.sample(key, row)
            except MissingFileError as missing:
                report.problems[_MISSING].append(f"{missing} in {row}")
                continue
            for column in options.files:
                if row.cells.get(column) in (None, "", []):
                    report.problems[_NO_PATH].append(f"'{column}' in {row}")
            writer.add(sample)
            layouts[sample.fields] += 1
        if report.problems.get(_MISSING) and set(layouts) <= {("json",)}:
            raise UsageError(
                f"every file that the rows name is missing, such as {report.problems[_MISSING][0]}. "
                f"Paths start at {(options.root or table.paths[0].parent).absolute()}; --root names another folder"
            )
        progress.update(1, table.n_rows)
        report.finish(writer, {"class_names": table.class_names} if table.class_names else {})
    report.count_fields(layouts)
    return report
