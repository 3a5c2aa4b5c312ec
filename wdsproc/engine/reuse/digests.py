"""The one rule for reuse: a result is valid while its step, the sample's key and the members it read are the same."""

import json
from collections.abc import Mapping, Sequence

import xxhash

from wdsproc.format.dataset.result_table import DIGEST_BYTES
from wdsproc.format.samples.patterns import match
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector
from wdsproc.format.storage.byte_sources import CHUNK, read_exactly

Checksums = dict[str, bytes]  # By field.


class InputDigest:
    """Gives the digest of what one step reads of a sample. The first `n_sources` selectors are those in `from`."""

    def __init__(self, own_fingerprint: str, selectors: Sequence[Selector], n_sources: int) -> None:
        self._own_fingerprint, self.selectors, self._n_sources = own_fingerprint, selectors, n_sources
        self._by_layout: dict[tuple[str, ...], tuple[bytes, list[int]]] = {}

    def __call__(self, seen: Sample, of_results: Mapping[str, bytes], of_originals: Checksums) -> bytes:
        """`seen` has the earlier steps' results. `of_originals` is a cache, which this fills."""
        fields = seen.fields
        prefix, positions = self._by_layout.get(fields) or self._by_layout.setdefault(fields, self._describe(fields))
        parts = [prefix]
        for position in positions:
            parts.append(checksum_of(seen, position, of_results, of_originals))
        parts.append(seen.key.encode("utf-8", "surrogateescape"))
        return xxhash.xxh3_128_digest(b"".join(parts))[:DIGEST_BYTES]

    def _describe(self, fields: tuple[str, ...]) -> tuple[bytes, list[int]]:
        """A hash of all but the content that decides the step's values, and the members that it reads."""
        description: list[object] = [self._own_fingerprint]
        positions: list[int] = []
        for number, selector in enumerate(self.selectors):
            found = () if selector.is_key else selector.positions(fields)
            names = [fields[position].lower() for position in found]
            if number >= self._n_sources or selector.is_key:
                description.append(names)
            elif found:  # Of a name only the extension matters, so that the step which wrote it can be renamed.
                is_glob = match(selector.patterns, fields)[1]
                description.append(
                    [is_glob, *(name.split(".")[-2 if name.endswith(".gz") else -1 :] for name in names)]
                )
            else:
                description.append(selector.text)
            positions += found
        return xxhash.xxh3_128_digest(json.dumps(description).encode()), positions


def checksum_of(seen: Sample, position: int, of_results: Mapping[str, bytes], of_originals: Checksums) -> bytes:
    field = seen.fields[position]
    checksum = of_results.get(field) or of_originals.get(field)
    if checksum is None:
        checksum = of_originals[field] = hash_member(seen, position)
    return checksum


def hash_member(sample: Sample, position: int) -> bytes:
    source, start, size = sample.sources[position], sample.offsets[position], sample.sizes[position]
    if size <= CHUNK:
        return xxhash.xxh3_64_digest(read_exactly(source, start, size))
    checksum = xxhash.xxh3_64()
    for offset in range(0, size, CHUNK):
        checksum.update(read_exactly(source, start + offset, min(CHUNK, size - offset)))
    return checksum.digest()


def clip_digest(parent: bytes, number: int) -> bytes:
    return xxhash.xxh3_128_digest(b"%s clip %d" % (parent, number))[:DIGEST_BYTES]
