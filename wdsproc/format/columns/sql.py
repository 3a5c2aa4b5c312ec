"""DuckDB's SQL over the table `samples`. DuckDB can reach no file and no network, and loads no extension."""

import difflib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import duckdb
import numpy as np
import pyarrow as pa

from wdsproc.errors import UsageError, name_some
from wdsproc.format.columns.column import Path

_ROW = "__row__"
_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
}
_UNREPEATABLE_FUNCTIONS = re.compile(
    r"random|(gen_random_)?uuid(v\d)?|now|today|(get_)?current_\w+|transaction_timestamp"
)
_HINTS = {  # By what DuckDB's message holds.
    r"STRUCT\(": "An array, a picture or an object has parts to name, as in z.length, jpg.width or json.score",
    "Table with name": "The table is called samples",
    "Cannot compare values|Conversion Error": "TRY_CAST(... AS DOUBLE) gives NULL for whatever is no number",
}
_PLAIN_NAME = re.compile(r"[A-Za-z_]\w*")


class Query:
    """A parsed statement, which knows the columns that it names.

    `text` is the part that the user wrote, for messages. A query that `is_repeatable` must give the same rows on every
    rank and in every run.
    """

    def __init__(self, statement: str, text: str | None = None, is_repeatable: bool = False) -> None:
        self._statement, self.text, self._is_repeatable = statement, text or statement, is_repeatable
        # With one thread, sums and limits come out the same on every rank.
        self._database = duckdb.connect(config=_SETTINGS | ({"threads": 1} if is_repeatable else {}))
        with self._connection() as connection:
            ((serialised,),) = connection.execute("SELECT json_serialize_sql(?)", [statement]).fetchall()
        tree = json.loads(serialised)
        if tree["error"] and tree["error_type"] == "parser":
            raise self.error(
                f"{tree['error_message']}. Text goes in single quotes, and an unusual name in double quotes"
            )
        if tree["error"] or len(tree["statements"]) != 1:
            raise self.error("it must be one SELECT statement")
        nodes = list(_nodes(tree))
        tables = [node for node in nodes if node.get("type") == "BASE_TABLE" and node["table_name"] == "samples"]
        self._table_names = {"samples", *(table.get("alias", "").lower() for table in tables)}
        cast = {id(node["child"]) for node in nodes if node.get("class") == "CAST"}
        parameters = {id(use) for node in nodes if node.get("class") == "LAMBDA" for use in self._parameters_in(node)}
        named = [(self._path_of(node), id(node) in cast) for node in nodes if id(node) not in parameters]
        named = [(path, is_cast) for path, is_cast in named if path]
        # Aliases are among these. No sample has them, so DuckDB is left to find them.
        self.paths = list(dict.fromkeys(path for path, _ in named))
        self.used_without_cast = {path for path, is_cast in named if not is_cast}
        self.names_all = any(node.get("class") == "STAR" for node in nodes)
        self.needs_all_rows = len(tables) > 1 or any(node.get("class") == "WINDOW" for node in nodes)
        if any(map(_takes_item_zero, nodes)):
            raise self.error("SQL counts a list's items from 1, so [0] is always NULL")
        if is_repeatable:
            self._refuse_unrepeatable(nodes)

    @classmethod
    def of_condition(cls, condition: str) -> Self:
        return cls(f"SELECT {_ROW} FROM samples WHERE (\n{_require_text(condition)}\n)", condition, is_repeatable=True)

    @classmethod
    def of_expression(cls, expression: str, sql_type: str) -> Self:
        statement = f"SELECT CAST((\n{_require_text(expression)}\n) AS {sql_type}) FROM samples ORDER BY {_ROW}"
        return cls(statement, expression, is_repeatable=True)

    def run(self, columns: Mapping[Path, pa.Array], n_rows: int, known: Callable[[], Iterable[Path]]) -> pa.Table:
        """Run the query.

        `columns` has the paths that some sample has, and `known` gives names to suggest for others.
        """
        arrays = _nested(columns)
        if self._is_repeatable or not arrays:
            arrays[_ROW] = pa.array(np.arange(n_rows))
        with self._connection() as connection:
            try:
                connection.register("samples", pa.table(arrays))
                return connection.sql(self._statement).to_arrow_table()
            except duckdb.Error as error:
                message = str(error).partition("\n")[0]
        # The query failed. If DuckDB's message quotes a name that no sample has, that is the likely cause.
        quoted = {part.lower() for name in re.findall(r'"([^"]+)"', message) for part in (name, *name.split("."))}
        for path in self.paths:
            if path not in columns and not quoted.isdisjoint(part.lower() for part in path):
                raise self.error(self.unknown_column(path, known()))
        hint = next((hint for sign, hint in _HINTS.items() if re.search(sign, message)), None)
        raise self.error(f"{message.rstrip('.!')}. {hint}" if hint else message)

    def matches(self, columns: Mapping[Path, pa.Array], n_rows: int, known: Callable[[], Iterable[Path]]) -> np.ndarray:
        """For a condition, whether each row meets it."""
        matches = np.zeros(n_rows, bool)
        matches[self.run(columns, n_rows, known).column(0).to_numpy()] = True
        return matches

    def refuse_mixed(self, path: Path, examples: Mapping[str, str]) -> None:
        """Refuse a column of several types, unless the query casts it. `examples` says where each type was found."""
        if len(examples) > 1 and path in self.used_without_cast:
            name, kinds = spelled(path), " and ".join(f"{kind} in {place}" for kind, place in examples.items())
            raise self.error(
                f"{name} is {kinds}. Say which you mean, as in TRY_CAST({name} AS DOUBLE) or CAST({name} AS TEXT)"
            )

    def unknown_column(self, path: Path, known: Iterable[Path]) -> str:
        known = list(known)
        names, wanted = {spelled(it).lower(): spelled(it) for it in known}, spelled(path).lower()
        # Without its quotes, json."clip-score" is taken for a subtraction.
        unquoted = [spelled(it).lower() for it in known if '"' in spelled(it) and ".".join(it) in self.text]
        inner = [name for name in names if name.endswith(f".{wanted}")]
        nearest = unquoted or inner or difflib.get_close_matches(wanted, names)
        hint = f" Did you mean {names[nearest[0]]}?" if nearest else ""
        if len(path) == 1 and f'"{path[0]}"' in self.text.lower():
            hint += " Text goes in single quotes."
        return f"no sample has {spelled(path)}.{hint} The columns are {name_some(names.values(), 20)}"

    def error(self, problem: str) -> UsageError:
        return UsageError(f"`{' '.join(self.text.split())}`: {problem}")

    @contextmanager
    def _connection(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """A cursor has tables of its own, so several threads may run the query at once."""
        with self._database.cursor() as connection:
            connection.execute("SET enable_progress_bar = false").fetchall()
            yield connection

    def _path_of(self, node: dict[str, Any]) -> Path:
        """Return the column that a node of the syntax tree names, or () if it names none."""
        parts = []
        if node.get("class") == "COLUMN_REF":
            parts = node["column_names"]
        elif node.get("class") == "FUNCTION":  # As in txt.lower().
            parts = [part for part in (node.get("catalog"), node.get("schema")) if part and part != "main"]
        if len(parts) > 1 and parts[0].lower() in self._table_names:
            parts = parts[1:]
        return (parts[0].lower(), *parts[1:]) if parts and parts != [_ROW] else ()

    def _parameters_in(self, function: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the nodes that name a lambda's parameters, which are not columns.

        JSON's operator `->` is parsed as a lambda too, but its right side never names its left.
        """
        names = {self._path_of(node) for node in _nodes(function["lhs"])} - {()}
        uses = [node for node in _nodes(function["expr"]) if self._path_of(node)[:1] in names]
        return [*_nodes(function["lhs"]), *uses] if uses else []

    def _refuse_unrepeatable(self, nodes: list[dict[str, Any]]) -> None:
        for node in nodes:
            if node.get("sample") or _UNREPEATABLE_FUNCTIONS.fullmatch(node.get("function_name", "").lower()):
                raise self.error(
                    "it would choose other samples on each rank and in each run. "
                    "For a random share, use hash(__key__) % 100 < 10, or the dataset's split()"
                )


def spelled(path: Path) -> str:
    """Write a column's name as SQL, with quotes where it needs them."""
    return ".".join(part if _PLAIN_NAME.fullmatch(part) else '"' + part.replace('"', '""') + '"' for part in path)


def _require_text(text: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise UsageError(f'expected SQL as text, such as "json.score > 5", not {text!r}')
    return text


def _takes_item_zero(node: dict[str, Any]) -> bool:
    if node.get("type") != "ARRAY_EXTRACT":
        return False
    items, index = node["children"]
    return bool(items["class"] == "COLUMN_REF" and index.get("literal") == {"kind": "INTEGER", "text": "0"})


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    """Yield every dict in DuckDB's syntax tree."""
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for child in tree:
            yield from _nodes(child)


def _nested(columns: Mapping[Path, pa.Array]) -> dict[str, pa.Array]:
    """Build the table's columns. Paths with one beginning become a struct, unless that whole object is among them."""
    arrays: dict[str, pa.Array] = {}
    for name in dict.fromkeys(path[0] for path in columns):
        if twin := next((other for other in arrays if other.lower() == name.lower()), None):
            raise UsageError(f"SQL cannot tell the keys {twin} and {name} apart, so a query can name only one of them")
        if (name,) in columns:
            arrays[name] = columns[name,]
        else:
            parts = _nested({path[1:]: array for path, array in columns.items() if path[0] == name})
            arrays[name] = pa.table(parts).to_struct_array()
    return arrays
