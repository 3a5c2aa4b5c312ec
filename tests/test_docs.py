"""The manual's recipes are valid and its links hold. The integration tests run its examples."""

import re

import yaml

from helpers import PAGES, ROOT, blocks
from wdsproc.engine.recipe.recipe import load_recipe


def test_every_recipe_is_valid():
    recipes = [yaml.safe_load(block) for page in PAGES for block in blocks(page, "yaml")]
    for recipe in [*recipes, *(ROOT / "shards").glob("*.yaml")]:
        assert load_recipe(recipe, input="in", output="out").steps


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []
