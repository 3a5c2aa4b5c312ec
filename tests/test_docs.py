"""The manual's recipes are valid, its links hold, and no example escapes the integration tests, which run them."""

import re

import pytest
import typer
import yaml

from helpers import PAGES, ROOT, blocks
from manual import EXAMPLES, FENCED, ILLUSTRATIONS, NOT_RUN, OWN_TESTS, blocks_in
from wdsproc.cli.main import app
from wdsproc.engine.recipe.recipe import load_recipe
from wdsproc.steps import BUILT_IN

README = ROOT / "README.md"


def prose_of(page):
    return FENCED.sub("", page.read_text())


def anchors_of(page):
    """The link targets that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_recipe_is_valid():
    recipes = [yaml.safe_load(block) for page in PAGES for block in blocks(page, "yaml")]
    for recipe in [*recipes, *(ROOT / "shards").glob("*.yaml")]:
        assert load_recipe(recipe, input="in", output="out").steps


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)]+)\)", prose_of(page))]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{page.name}: {link}")
    assert links and broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_block_is_run_or_listed_with_its_reason(page):
    """The integration tests run each block in the languages of `EXAMPLES`, apart from the commands in `NOT_RUN`."""
    assert "```" not in prose_of(page), "a block is indented or has an unusual first line, so no test would find it"
    commands = [command for block in blocks_in(page) for command in block.commands if command not in NOT_RUN]
    for block in blocks_in(page):
        assert block.language in EXAMPLES | ILLUSTRATIONS, f"no test runs this block:\n{block.text}"
        if block.language in ILLUSTRATIONS:
            assert not re.search(r"^(\$|wdsproc|make|pip|python|import) ", block.text, re.MULTILINE), block.text
        if block.language == "yaml" and block.filename:
            assert any(f"run {block.filename}" in command for command in commands), f"nothing runs {block.filename}"


def test_the_lists_of_exceptions_are_up_to_date():
    commands = {command for page in PAGES for block in blocks_in(page) for command in block.commands}
    assert NOT_RUN.keys() - commands == set()
    for page, test in OWN_TESTS.items():
        assert page in (ROOT / "tests/integration" / test).read_text()


def test_the_readme_lists_every_step_and_every_page():
    text = README.read_text()
    assert set(re.findall(r"^\| \[`(\w+)`\]", text, re.MULTILINE)) == set(BUILT_IN)
    assert [page.name for page in PAGES if page != README and f"](docs/{page.name})" not in text] == []


def test_every_option_of_run_is_explained():
    parameters = typer.main.get_command(app).commands["run"].params
    options = {name for parameter in parameters for name in parameter.opts if name.startswith("--")}
    first_cells = re.findall(r"^\| (`--.*?) \|", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"--[\w-]+", " ".join(first_cells))) == options
