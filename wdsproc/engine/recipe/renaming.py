"""The recipe's `rename`: the names under which fields are written. Steps and `keep` go by the old names."""

import re
from collections.abc import Mapping

from wdsproc.errors import UsageError
from wdsproc.format.samples.sample import Sample

_NAME = re.compile(r"[^./*\0][^/*\0]*|([^./*\0][^/*\0]*)?\*[^/*\0]*")


class Renaming:
    """A `*` in the new name stands for what the `*` in the old name matched. The first rule that fits applies."""

    def __init__(self, rules: Mapping[str, str]) -> None:
        self.rules = dict(rules)
        self._by_layout: dict[tuple[str, ...], tuple[str, ...]] = {}
        for old, new in rules.items():
            if not (_NAME.fullmatch(old) and _NAME.fullmatch(new)) or old.count("*") != new.count("*"):
                raise UsageError(
                    f"rename: cannot rename '{old}' to '{new}'. Give two field names, such as small.jpg and jpg, "
                    "without a slash or a leading dot. Both may have one *, as in small_*.jpg and frame_*.jpg"
                )

    def name_of(self, field: str) -> str:
        for old, new in self.rules.items():
            if found := _match(old, field):
                return new.replace("*", found[1]) if "*" in new else new
        return field

    def names_of(self, fields: tuple[str, ...]) -> tuple[str, ...]:
        if fields not in self._by_layout:
            self._by_layout[fields] = tuple(map(self.name_of, fields))
        return self._by_layout[fields]

    def may_give(self, field: str) -> bool:
        """Whether a written field may have had another name."""
        return any(_match(new, field) for new in self.rules.values())

    def apply(self, sample: Sample) -> Sample:
        """A member that keeps its name keeps its tar header too."""
        names = self.names_of(sample.fields)
        kept = zip(sample.fields, names, sample.headers, strict=True)
        headers = [header if old == new else 0 for old, new, header in kept]
        return Sample(sample.key, names, sample.sources, sample.offsets, sample.sizes, headers)


def _match(pattern: str, field: str) -> re.Match[str] | None:
    return re.fullmatch("(.+)".join(map(re.escape, pattern.split("*"))), field, re.IGNORECASE | re.DOTALL)
