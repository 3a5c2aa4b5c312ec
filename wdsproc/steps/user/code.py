"""Find and import `file.py:name` or `package.module:name`."""

import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wdsproc.errors import UsageError, suggestion
from wdsproc.steps.encoder import StepCodeError

_step_folders: set[Path] = set()


def source_file(module: str, folder: Path) -> Path:
    """Find a step's source file without importing it, because importing could take seconds and load torch."""
    if module.endswith(".py"):
        path = Path(os.path.abspath(folder / Path(module).expanduser()))
        if not path.is_file():
            raise UsageError(f"the step file {path} does not exist. Its path starts at the recipe's folder")
        return path
    top, *inner = module.split(".")
    finder = importlib.machinery.PathFinder
    spec = finder.find_spec(top, [str(folder)]) if top else None
    if top and (spec is None or spec.origin is None):  # A bare folder of that name yields to an installed package.
        spec = importlib.util.find_spec(top) or spec
    for name in inner:
        spec = spec and finder.find_spec(name, list(spec.submodule_search_locations or []))
    if spec is None or spec.origin is None or not spec.has_location:
        raise UsageError(
            f"there is no module '{module}' beside the recipe or on Python's path. Install it, or check `use`"
        )
    return Path(spec.origin)


def code_files(module: str, folder: Path) -> list[Path]:
    """List the step's file, and the modules and packages beside it that it could import.

    The list is empty for a step from an installed package.
    """
    source = source_file(module, folder)
    home = source.parent if module.endswith(".py") else folder
    is_installed = source.parent != home and not source.is_relative_to(home / module.partition(".")[0])
    if is_installed:
        return []
    packages = {path.parent for path in home.glob("*/__init__.py")} | ({source.parent} - {home})
    return [source, *home.glob("[!.]*.py"), *(path for package in packages for path in package.rglob("[!.]*.py"))]


def under(root: Path | None, path: Path) -> Path:
    """Return where a path lies after it has been copied under `root`. Without a root, it has not been copied."""
    return root / os.path.abspath(path).lstrip("/") if root else path


def import_object(module: str, name: str, folder: Path) -> Any:
    # Python trusts cached bytecode whose source has the same size and second, and would run an old edit.
    sys.dont_write_bytecode = True
    path = source_file(module, folder)
    _add_to_path(path.parent if module.endswith(".py") else folder, path)
    with running_user_code():
        loaded = _import_file(path) if module.endswith(".py") else importlib.import_module(module)
    if not callable(getattr(loaded, name, None)):
        raise UsageError(f"{path} has no function or class '{name}'.{suggestion(name, dir(loaded))}")
    return getattr(loaded, name)


@contextmanager
def running_user_code() -> Iterator[None]:
    """Mark any exception in this block as coming from the user's code."""
    try:
        yield
    except Exception as error:
        raise StepCodeError from error


def _add_to_path(folder: Path, step_file: Path) -> None:
    """Put a step's folder on `sys.path`, unless an earlier step has imported a module that would hide one in it.

    Python has one module of each name, so a second step's `import utils` would silently get the first step's.
    """
    for name, module in list(sys.modules.items()):
        loaded = Path(vars(module).get("__file__") or "/") if inspect.ismodule(module) else Path("/")
        home = loaded.parents[1] if loaded.name == "__init__.py" else loaded.parent
        if home in _step_folders and home != folder and "." not in name:
            rival = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
            if rival and rival.origin and Path(rival.origin) != step_file:
                raise UsageError(
                    f"an earlier step imported {loaded}, which would stand in for {rival.origin}. "
                    "Rename one of them, or give each step its own recipe"
                )
    _step_folders.add(folder)
    sys.path.insert(0, str(folder))


def _import_file(path: Path) -> Any:
    # The module gets its file's name, so that its objects can be pickled, unless another module has that name.
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
