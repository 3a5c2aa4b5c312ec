"""Group the files of some folders into samples, by their names."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from wdsproc.convert.files import extension_of, file_names
from wdsproc.convert.keys import key_of_path, require_unique_keys
from wdsproc.errors import UsageError
from wdsproc.format.dataset.info import INFO_NAME, Info, read_info
from wdsproc.format.samples.sample import repeated_field
from wdsproc.format.tar.grouping import skip_reason, split_name
from wdsproc.terminal import warn


@dataclass
class Listing:
    """The files of some source folders, grouped by key.

    A file's key is its path inside its source, up to the first dot of its name, or up to the last with `last_dot`.
    """

    last_dot: bool
    members: dict[str, list[tuple[str, str]]] = field(default_factory=dict)  # Each key's fields and paths.
    skipped: Counter[str] = field(default_factory=Counter)
    inherited: Info = field(default_factory=dict)  # What the sources' own dataset_info.json files say.

    @classmethod
    def of(cls, sources: Sequence[Path], output: Path, last_dot: bool) -> "Listing":
        listing = cls(last_dot)
        for source in sources:
            if not source.is_dir():
                raise UsageError(f"{source} is not a folder. Name the folder that holds the files")
            listing.inherited |= read_info(source)
            for name in file_names(source, output):
                path = os.path.join(source, name)
                if reason := skip_reason(name):
                    listing.skipped[reason] += 1
                elif not os.path.isfile(path):
                    listing.skipped["broken links and special files"] += 1
                elif name != INFO_NAME:
                    key, field = listing.split(name)
                    listing.members.setdefault(key, []).append((field, path))
        return listing

    def split(self, name: str) -> tuple[str, str]:
        """Split a file's relative path into its key and its field."""
        if not self.last_dot:
            return split_name(name)
        extension = extension_of(name)
        return key_of_path(name.removesuffix(f".{extension}")), extension

    def check_names(self) -> None:
        """Refuse files that would overwrite each other or be merged into one sample by mistake."""
        for key, found in self.members.items():
            if repeated := repeated_field(tuple(field for field, _ in found)):
                paths = " and ".join(path for field, path in found if field.lower() == repeated)
                raise UsageError(f"{paths} would both be {key}.{repeated}. Rename one, or pack the folder above them")
        if self.last_dot:  # Only replacing dots can give two different stems the same key.
            require_unique_keys(self._keys_of_stems, "Rename one")
        self._warn_of_dots_in_stems()

    def _keys_of_stems(self) -> Iterator[tuple[str, str]]:
        """Yield the key of each distinct stem, with the path of one file that has the stem."""
        for key, found in self.members.items():
            path_of_stem = {os.path.basename(path).removesuffix(field): path for field, path in found}
            yield from ((key, path) for path in path_of_stem.values())

    def _warn_of_dots_in_stems(self) -> None:
        """A field such as `0.jpg` or `final copy.png` suggests that the first dot was a part of the file's name."""
        suspicious = (
            (key, field, path)
            for key, found in self.members.items()
            for field, path in found
            if field != extension_of(path) and (field[0].isdigit() or " " in field)
        )
        if example := next(suspicious, None):
            key, field, path = example
            warn(
                f"warning: {path} has the key '{key}' and the field '{field}', because a key ends at the first dot. "
                "If the dot belongs to the name, pack again with --last-dot"
            )
