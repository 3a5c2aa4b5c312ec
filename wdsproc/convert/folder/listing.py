"""Group the files of some folders into samples, by their names."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from wdsproc.convert.files import extension_of, file_names, without_dots
from wdsproc.errors import UsageError
from wdsproc.format.dataset.info import INFO_NAME, Info, read_info
from wdsproc.format.samples.sample import repeated_field
from wdsproc.format.tar.grouping import skip_reason, split_name
from wdsproc.terminal import warn


@dataclass
class Listing:
    """A file's key is its path inside its source, up to the first dot of its name or else the last."""

    last_dot: bool
    members: dict[str, list[tuple[str, str]]] = field(default_factory=dict)  # By key: field and path.
    skipped: Counter[str] = field(default_factory=Counter)
    inherited: Info = field(default_factory=dict)

    @classmethod
    def of(cls, sources: Sequence[Path], output: Path, last_dot: bool) -> "Listing":
        listing = cls(last_dot)
        for source in sources:
            if not source.is_dir():
                raise UsageError(f"{source} is not a folder")
            listing.inherited |= read_info(source)
            for name in file_names(source, output):
                path = os.path.join(source, name)
                if reason := skip_reason(name) or (not os.path.isfile(path) and "broken links and special files"):
                    listing.skipped[reason] += 1
                elif name != INFO_NAME:
                    key, field = listing.split(name)
                    listing.members.setdefault(key, []).append((field, path))
        return listing

    def split(self, name: str) -> tuple[str, str]:
        """The key and the field."""
        if not self.last_dot:
            return split_name(name)
        extension = extension_of(name)
        return without_dots(name.removesuffix(f".{extension}")), extension

    def check_names(self) -> None:
        for key, found in self.members.items():
            if repeated := repeated_field(tuple(field for field, _ in found)):
                paths = " and ".join(path for field, path in found if field.lower() == repeated)
                raise UsageError(f"{paths} would both be {key}.{repeated}. Rename one, or pack the folder above them")
            stems = {os.path.basename(path).removesuffix(field): path for field, path in found}
            if len(stems) > 1:  # Only replacing dots can make two stems one key.
                raise UsageError(f"{' and '.join(stems.values())} would both have the key '{key}'. Rename one")
        odd = (
            (key, field, path)
            for key, found in self.members.items()
            for field, path in found
            if field != extension_of(path) and (field[0].isdigit() or " " in field)
        )
        if example := next(odd, None):
            key, field, path = example
            warn(
                f"warning: {path} has the key '{key}' and the field '{field}', because a key ends at the first dot. "
                "If the dot belongs to the name, pack again with --last-dot"
            )
