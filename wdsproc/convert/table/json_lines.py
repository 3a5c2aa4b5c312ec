"""JSON Lines. Every value keeps the type that its line gives it."""

import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from wdsproc.convert.table.base import Row, Table, text_lines
from wdsproc.errors import UsageError


class JsonLines(Table):
    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__(paths)
        names: dict[Path, dict[str, None]] = {}
        for row in self.rows():
            names.setdefault(row.path, {}).update(dict.fromkeys(row.cells))
            self.n_rows += 1
        self.columns = {path: list(found) for path, found in names.items()}

    def rows(self, only: Collection[str] | None = None) -> Iterator[Row]:
        for path in self.paths:
            for number, line in enumerate(text_lines(path, newline="\n"), 1):
                if not line.strip():
                    continue
                try:
                    cells = json.loads(line)
                except json.JSONDecodeError as error:
                    raise UsageError(
                        f"{path}, line {number} is not valid JSON at character {error.pos + 1} ({error.msg}). "
                        "JSON Lines has one whole object on each line"
                    ) from None
                if not isinstance(cells, dict):
                    raise UsageError(f"{path}, line {number} is not a JSON object. JSON Lines has one on each line")
                yield Row(path, "line", number, cells)
