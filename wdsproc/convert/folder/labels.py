"""Classes from the names of folders, numbered as torchvision's `ImageFolder` numbers them."""

from dataclasses import dataclass

from wdsproc.convert.files import SPLIT_NAMES
from wdsproc.convert.folder.listing import Listing
from wdsproc.errors import UsageError


@dataclass
class Labels:
    """The classes and splits that `--labels` found in a folder."""

    classes: list[str]  # All splits share these, so a number means the same in each.
    splits: dict[str, dict[str, int]]  # Each key's class number, by split. Without splits, the split is "".
    outside: list[str]  # The files that lie in no class folder.


def find_labels(listing: Listing) -> Labels:
    """Find each sample's split and class in the layout `[<split>/]<class>/.../<file>`."""
    has_splits = _has_splits(listing)
    depth = 2 if has_splits else 1
    names: dict[str, tuple[str, str]] = {}  # The split and the class of each key.
    outside: list[str] = []
    for key, found in listing.members.items():
        *folders, _ = key.split("/")
        if any(field.lower() == "cls" for field, _ in found):
            raise UsageError(f"the sample '{key}' has a .cls file already. Pack it without --labels")
        if len(folders) >= depth:
            names[key] = (folders[0] if has_splits else "", folders[depth - 1])
        else:
            outside += (path for _, path in found)
    if not names:
        raise UsageError("--labels needs the files in a folder for each class, as in cat/1.jpg or train/cat/1.jpg")
    labels = Labels(sorted({name for _, name in names.values()}), {}, sorted(outside))
    numbers = {name: number for number, name in enumerate(labels.classes)}
    for key, (split, name) in names.items():
        labels.splits.setdefault(split, {})[key] = numbers[name]
    return labels


def _has_splits(listing: Listing) -> bool:
    """Tell whether the top folders are splits.

    A folder called `train` that holds only files is a class, as in CIFAR-100, unless all the others are splits too.
    """
    tops = {key.partition("/")[0] for key in listing.members if "/" in key}
    others = {top for top in tops if top.lower() not in SPLIT_NAMES}
    nested = {key.partition("/")[0] for key in listing.members if key.count("/") > 1}
    if others and nested - others:
        raise UsageError(
            f"--labels cannot tell whether the folders {min(nested - others)} and {min(others)} are splits or classes. "
            "Name the folder that holds the class folders"
        )
    return not others
