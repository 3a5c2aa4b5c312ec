"""The keys that the pack commands make. They are released, so they must stay as they are."""

import pytest

from wdsproc.convert import keys
from wdsproc.errors import UsageError


def test_names_become_keys():
    assert keys.key_of_path("v1.2/cat.0") == "v1.2/cat-0"
    in_class = [keys.key_in_class(name, "a.b") for name in ("v1.2", "_x", "__x", "___x")]
    assert in_class == ["v1-2/a-b", "_x/a-b", "-x/a-b", "-_x/a-b"]
    in_source = [keys.key_in_source(name, "a.b") for name in ("v1.2", "_x", "___x")]
    assert in_source == ["v1-2-a-b", "-x-a-b", "-x-a-b"]


def test_a_made_up_key_gets_the_first_free_number():
    taken = {"a-3"}
    claimed = [keys.claim_unique_key(wanted, taken) for wanted in ("a", "a", "a", "a-2", "b")]
    assert claimed == ["a", "a-2", "a-4", "a-2-2", "b"]


def test_a_repeated_key_is_refused_with_both_origins():
    pairs = [("a", "line 1"), ("\ud800", "line 2"), ("b", "line 3"), ("a", "line 4")]
    keys.require_unique_keys(lambda: pairs[:3], "Rename one")
    with pytest.raises(UsageError, match=r"^line 1 and line 4 would both have the key 'a'\. Rename one$"):
        keys.require_unique_keys(lambda: pairs, "Rename one")


def test_equal_hashes_alone_are_no_repeat(monkeypatch):
    for module in ("wdsproc.convert.keys", "wdsproc.format.samples.key_hashes"):
        monkeypatch.setattr(f"{module}.key_hash", lambda key: 7)
    passes = []

    def read_keys():
        passes.append(None)
        return [("a", "line 1"), ("b", "line 2")]

    keys.require_unique_keys(read_keys, "Rename one")
    assert len(passes) == 2
