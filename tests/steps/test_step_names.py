"""Code outside `steps/` asks a step what its field is, through `contents`, and never tests the step's name."""

import ast
import re

import pytest

from helpers import ROOT
from wdsproc.steps import BUILT_IN

PACKAGE = ROOT / "wdsproc"


def is_step_name(node):
    """Whether the expression is `use`, `step.use`, `entry["use"]` or `entry.get("use")`."""
    match node:
        case ast.Name(id="use") | ast.Attribute(attr="use") | ast.Subscript(slice=ast.Constant("use")):
            return True
        case ast.Call(func=ast.Attribute(attr="get"), args=[ast.Constant("use"), *_]):
            return True
    return False


def name_tests(source):
    """The numbers of the lines that compare a step's name with that of a built-in step."""
    tree = ast.parse(source)
    constants = {
        node.targets[0].id: node.value
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
    }

    def names_built_in(node):
        value = constants.get(node.id, node) if isinstance(node, ast.Name) else node
        return any(isinstance(part, ast.Constant) and part.value in BUILT_IN for part in ast.walk(value))

    lines = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.Match):
            operands = [node.subject, *(case.pattern for case in node.cases)]
        else:
            continue
        if any(map(is_step_name, operands)) and any(map(names_built_in, operands)):
            lines.append(node.lineno)
    return lines


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("step.use == 'text'", [1]),
        ("'vae' != entry['use']", [1]),
        ("entry.get('use') in ('frames', 'text')", [1]),
        ("ENCODERS = {'frames'}\nuse in ENCODERS", [2]),
        ("match entry['use']:\n    case 'filter': pass", [1]),
        ("ours['use'] == theirs['use']", []),
        ("contents.of == 'text'", []),
    ],
)
def test_the_check_finds_each_way_to_test_a_name(source, lines):
    assert name_tests(source) == lines


def test_no_code_outside_steps_tests_a_steps_name():
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py") if not path.is_relative_to(PACKAGE / "steps")}
    assert len(sources) > 100
    # Parsing only the files that mention `use` keeps this test quick.
    suspects = {path: source for path, source in sources.items() if re.search(r"\buse\b", source)}
    found = [f"{path.relative_to(ROOT)}:{line}" for path, source in suspects.items() for line in name_tests(source)]
    assert found == []
