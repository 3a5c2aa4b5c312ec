"""What is released keeps working: names, arguments, flags, recipe keys, step keys and the stored format.

tests/data/interface.json and tests/data/format-1 are as they were released. Add to them; never change them.
"""

import inspect
import json
import shutil

import numpy as np
import pytest
import typer

import wdsproc
from helpers import ROOT, Job, cli, read_tar
from wdsproc.cli.main import app
from wdsproc.engine.recipe.fingerprints import resolve_steps
from wdsproc.engine.recipe.recipe import _Entries, load_recipe
from wdsproc.steps import BUILT_IN
from wdsproc.steps.base import Upstream
from wdsproc.steps.pins import Pins
from wdsproc.steps.user.step import UserStep

DATA = ROOT / "tests/data"


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [it.name + ("" if it.default is it.empty else f"={it.default!r}") for it in found]


def python_names():
    named = {name: getattr(wdsproc, name) for name in wdsproc.__all__}
    named |= {f"tlt12.{name}": getattr(wdsproc.tlt12, name) for name in ("TraversalWebDataset", "make_loader")}
    named["Loader"] = wdsproc.make_loader.__annotations__["return"]
    found = {name: parameters(value) for name, value in named.items() if name != "Loader"}
    for name, value in named.items():
        for member in dir(value) if inspect.isclass(value) else ():
            if not member.startswith("_"):
                method = getattr(value, member)
                found[f"{name}.{member}"] = (
                    parameters(method) if inspect.isfunction(method) or inspect.ismethod(method) else []
                )
    return found


def commands(command, name="wdsproc"):
    found = {name: [it.opts[0] for it in command.params]}
    for inner, subcommand in getattr(command, "commands", {}).items():
        found |= commands(subcommand, f"{name} {inner}")
    return found


def recipe_keys():
    models = {"recipe": _Entries, "your own": UserStep, **BUILT_IN}
    return {name: [field.alias or key for key, field in model.model_fields.items()] for name, model in models.items()}


def interface():
    return {"python": python_names(), "commands": commands(typer.main.get_command(app)), "recipes": recipe_keys()}


def test_released_names_are_still_there():
    now = interface()
    for kind, released in json.loads((DATA / "interface.json").read_text()).items():
        for name, parts in released.items():
            found = now[kind][name]
            if parts[-1:] == found[-1:] == ["options"]:  # It is `**options`, so new keywords come before it.
                parts = parts[:-1]
            assert found[: len(parts)] == parts if kind == "python" else set(parts) <= set(found), name


def test_step_keys_stay_the_same_so_that_nobody_encodes_again(tmp_path):
    (tmp_path / "config.yaml").write_text("model: {}")
    (tmp_path / "weights").write_text("any bytes")
    steps = {
        "text": {"model": "owner/text"},
        "frames": {"model": "owner/vision"},
        "xirl": {"use": "frames", "model": tmp_path, "checkpoint": tmp_path / "weights"},
        "motion": dict.fromkeys(("checkpoint", "mean", "std"), tmp_path / "weights"),
    }
    recipe = {
        "input": "a",
        "output": "b",
        "steps": {name: {"use": name, "from": "x"} | it for name, it in steps.items()},
    }
    pins = Pins({"revision of owner/text": "1", "revision of owner/vision": "2"})
    keys = {step.name: step.fingerprint for step in resolve_steps(load_recipe(recipe).steps, pins, Upstream())}
    assert keys == json.loads((DATA / "format-1/step_keys.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return Job(shutil.copytree(DATA / "format-1", tmp_path / "job"))


def test_format_1_loads_and_verifies(stored):
    assert "OK: 2 shards, 6 samples" in cli("verify", stored.out).stdout and list(stored.rejected()) == ["6"]
    dataset = wdsproc.ShardDataset(stored.out)
    assert [dataset[at]["__key__"] for at in range(6)] == list("012457")
    assert np.array_equal(dataset["4"]["twice.npy"], 2 * dataset["4"]["action.npy"])
    decoded = wdsproc.ActionCodec.from_dataset(stored.out).decode(dataset[0]["fast.npy"], dataset[0]["fast_mask.npy"])
    np.testing.assert_allclose(decoded, dataset[0]["action.npy"], atol=0.1)
    assert wdsproc.Goal.load(stored.folder / "goal").mean_trajectory.shape == (4, 2)

    checkpoint = json.loads((stored.folder / "loader.json").read_text())
    loader = wdsproc.make_loader(dataset, batch_size=2, num_workers=0)
    loader.load_state_dict(checkpoint["state"])
    assert [batch["__key__"] for batch in loader] == checkpoint["rest"]


def test_format_1_resumes_and_updates(stored):
    before = stored.shard_bytes()
    assert not stored.run().workers
    assert stored.run(output=stored.folder / "unfinished", part="1/2").encoded == {"twice": 4, "fast": 3, "reward": 3}
    for name in before:
        assert list(read_tar(stored.folder / "unfinished" / name)) == list(read_tar(stored.out / name))
    with stored.recipe.open("a") as recipe:
        recipe.write("  more: {use: 'steps.py:twice', from: twice.npy}\n")
    assert stored.run().encoded == {"more": 6} and cli("verify", stored.out)


def test_a_newer_format_is_refused(stored):
    for path in (stored.out / "dataset_info.json", stored.out / ".wdsproc/run.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    for command in (["run", stored.recipe], ["inspect", stored.out], ["verify", stored.out]):
        assert "has format version 2, and this wdsproc reads 1" in cli(*command, status=2).stderr
    with pytest.raises(wdsproc.UsageError, match="Upgrade"):
        wdsproc.ShardDataset(stored.out)
