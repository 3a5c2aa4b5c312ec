"""A step's constant that is too large for `dataset_info.json` is a `.npy` file, to which `{"file": NAME}` refers.

The name is the content's checksum, so workers that write at once never mix up each other's files.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import xxhash

from wdsproc.format.storage.filesystem import Folder
from wdsproc.terminal import warn

_FOLDER = ".wdsproc/arrays"
_NAME = re.compile(rf"{re.escape(_FOLDER)}/[0-9a-f]{{32}}\.npy")


def write_constant_file(folder: Folder, data: bytes) -> dict[str, str]:
    folder.update(_name_of(data), data)
    return {"file": _name_of(data)}


def read_constant_file(folder: Folder, name: str) -> bytes | None:
    """Return the file's content, or None if it is lost or damaged."""
    data = folder.read(name)
    return data if data is not None and _name_of(data) == name else None


def file_of(constant: Any) -> str | None:
    """Return the file that a constant refers to, or None. Only names in the folder of constants are accepted."""
    name = constant.get("file") if isinstance(constant, dict) else None
    return name if isinstance(name, str) and _NAME.fullmatch(name) else None


def files_of_steps(steps: Mapping[str, Any]) -> set[str]:
    """Return the files that these entries of `steps` in `dataset_info.json` refer to."""
    return {name for step in steps.values() for name in map(file_of, step["constants"].values()) if name}


def keep_constant_files(folder: Folder, steps: Mapping[str, Any], sources: Collection[str]) -> None:
    """Leave the folder with just the files of these steps. Those of inherited steps come from the `sources` folders."""
    wanted = files_of_steps(steps)
    folder.remove({f"{_FOLDER}/{name}" for name in folder.entries(_FOLDER)} - wanted)
    for name in sorted(wanted):
        if read_constant_file(folder, name) is None:
            copies = (read_constant_file(Folder.at(source), name) for source in sources)
            if data := next(filter(None, copies), None):
                folder.write(name, data)
            else:
                warn(
                    f"warning: the input lacks {name}, a constant of one of its steps, so the output lacks it too. "
                    "Copy the input together with its .wdsproc folder"
                )


def _name_of(data: bytes) -> str:
    return f"{_FOLDER}/{xxhash.xxh3_128_hexdigest(data)}.npy"
