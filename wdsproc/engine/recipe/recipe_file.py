"""Read a recipe's YAML, without the ways in which PyYAML silently changes what was written."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from wdsproc.errors import UsageError
from wdsproc.format.storage.atomic import read_text
from wdsproc.steps import BUILT_IN

_TEXT, _NULL = "tag:yaml.org,2002:str", "tag:yaml.org,2002:null"


class _Loader(yaml.SafeLoader):
    pass


# PyYAML takes 1e-3 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_recipe_file(path: Path) -> Any:
    text = read_text(path)
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            raise UsageError(f"{path} is empty. `wdsproc init SHARDS` prints a starter recipe")
        _refuse_repeated_keys(root, path, set())
        # The folder 001 is not the number 1, version 1.10 is not version 1.1, and dims 1:7 is not 67.
        _keep_as_text(root, ("input", "output", "splits", "join", "reuse"))
        for steps in _values(root, ("steps",)):
            for step in _values(steps):
                _keep_as_text(step, ("version", "revision"))
                for use in _values(step, ("use",)):
                    if isinstance(use.value, str) and use.value in BUILT_IN:
                        _keep_as_text(step, BUILT_IN[use.value].read_as_text)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ". Put quotes around a value that starts with * or !" if re.search("alias|tag", str(error)) else ""
        raise UsageError(f"{path}{line}: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not a YAML file in UTF-8: {str(error).splitlines()[0]}") from None


def _refuse_repeated_keys(node: yaml.Node, path: Path, visited: set[int]) -> None:
    if not isinstance(node, yaml.MappingNode) or id(node) in visited:
        return
    visited.add(id(node))
    lines: dict[str, int] = {}
    for key, value in node.value:
        name, line = str(key.value), key.start_mark.line + 1
        if name in lines:
            raise UsageError(f"{path}, line {line}: the key '{name}' is repeated; it is on line {lines[name]} too")
        lines[name] = line
        _refuse_repeated_keys(value, path, visited)


def _values(node: yaml.Node, keys: tuple[str, ...] | None = None) -> Iterator[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        yield from (value for key, value in node.value if keys is None or key.value in keys)


def _keep_as_text(node: yaml.Node, keys: tuple[str, ...]) -> None:
    """Have the values of these keys read as they were written, even if they look like numbers."""
    for value in _values(node, keys):
        for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
            if isinstance(item, yaml.ScalarNode) and item.tag != _NULL:
                item.tag = _TEXT
