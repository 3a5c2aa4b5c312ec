"""The files of users' steps, for a node that does not share the recipe's folder.

Ray's `runtime_env` cannot do this. It uploads local files only when a job starts, so not into a connection that the
user's program has already made. It would also put them at other paths on the nodes that do share the folder.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wdsproc.engine.recipe.fingerprints import ResolvedStep
from wdsproc.steps.user.code import under

_MOST_BYTES = 256 << 20


@dataclass(frozen=True)
class Bundle:
    folder: Path
    files: dict[Path, bytes | None]  # None for one that is too large, and must be on shared storage.

    @classmethod
    def of(cls, folder: Path, steps: Sequence[ResolvedStep]) -> "Bundle":
        files: dict[Path, bytes | None] = {}
        room = _MOST_BYTES
        paths = {path for step in steps for path in step.step.own_files()}
        for path in sorted(paths, key=lambda path: path.stat().st_size):
            room -= path.stat().st_size
            files[path] = path.read_bytes() if room >= 0 else None
        return cls(folder, files)

    def is_here(self) -> bool:
        """Whether this node has the same files at the same paths, and so needs no copies."""
        small = ((path, data) for path, data in self.files.items() if data is not None)
        return self.folder.is_dir() and all(path.is_file() and path.read_bytes() == data for path, data in small)

    def unpack(self, root: Path) -> Path:
        """Each file keeps its whole path under the root, so relative paths still lead to it."""
        self.folder_under(root).mkdir(parents=True, exist_ok=True)
        for path, data in self.files.items():
            (copy := under(root, path)).parent.mkdir(parents=True, exist_ok=True)
            if data is None:
                copy.symlink_to(path)
            else:
                copy.write_bytes(data)
        return root

    def folder_under(self, root: Path | None) -> Path:
        return under(root, self.folder)
