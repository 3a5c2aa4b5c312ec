"""A step's fingerprint covers all that decides its values, given the input's own fields."""

import json
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from wdsproc.errors import UsageError, redact
from wdsproc.format.dataset.info import steps_selected
from wdsproc.format.samples.selectors import Selector
from wdsproc.steps.base import Step, Upstream
from wdsproc.steps.pins import FILE_HASH, READS, Pins, digest_of_json

_HIDDEN_FILES, _EXACT_OPTIONS = "dot files", "exact options"
_CHANGE_NAMES = {
    READS: "a step that it reads",
    _HIDDEN_FILES: "a dot file in `depends`",
    _EXACT_OPTIONS: "an option with .inf, .nan or keys that are not text",
    "depends": "a file in `depends`",
    "values_version": "wdsproc's code",
}
_USUAL_EXTENSIONS = (".npy", ".txt", ".json")


@dataclass(frozen=True)
class ResolvedStep:
    """A recipe's step with all defaults filled in. `identity` is what its fingerprint is the hash of."""

    name: str
    step: Step
    reads: tuple[str, ...]  # The earlier steps whose fields it may select.
    identity: dict[str, Any]
    provenance: dict[str, Any]  # What `dataset_info.json` says about it.
    pins: dict[str, Any]
    additions: dict[str, str]  # Parts of the identity that the first release did not record.
    unverified: str = ""  # In words, the additions that this run assumes not to have changed.

    @cached_property
    def fingerprint(self) -> str:
        return digest_of_json(self.identity)

    @cached_property
    def own_fingerprint(self) -> str:
        return own_fingerprint(self.identity)

    @cached_property
    def public_identity(self) -> dict[str, Any]:
        return dict(_redacted(self.identity))

    @cached_property
    def selectors(self) -> list[Selector]:
        return self.step.selectors

    def __getstate__(self) -> dict[str, Any]:
        """A worker parses the selectors for itself."""
        return {name: value for name, value in vars(self).items() if name != "selectors"}

    def may_write_for(self, selector: Selector, extensions: Sequence[str] | None = None) -> bool:
        """A step that does not declare its fields may write any of these extensions, and by default any at all."""
        name = self.name.lower()
        if self.step.suffixes is not None:
            return bool(selector.positions(tuple(name + suffix for suffix in self.step.suffixes)))
        if extensions is None:
            may_be_any = selector.may_match(f"{name}.", "") or selector.may_match(f"{name}_", "")
            return may_be_any or self.may_write_for(selector, _USUAL_EXTENSIONS)
        return any(
            selector.positions((name + extension,)) or selector.may_match(f"{name}_", extension)
            for extension in extensions
        )

    def check_files_unchanged(self) -> None:
        """A model may be loaded days into a run. New code or weights must not be stored under the old fingerprint."""
        pins = Pins(self.pins)
        changes = describe_change(self.identity, self.identity | self.step.identity(pins))
        if changes := changes or describe_change(self.additions, _additions(self.step, pins)):
            raise UsageError(f"{changes} after the run began. Run again")


def resolve_steps(
    steps: dict[str, Step], pins: Pins, upstream: Upstream, of_first_release: Collection[str] = ()
) -> list[ResolvedStep]:
    """`of_first_release` has the fingerprints of results that no later release has seen yet."""
    resolved: list[ResolvedStep] = []
    for name, entry in steps.items():
        reads = [earlier for earlier in resolved if any(map(earlier.may_write_for, entry.selectors))]
        makers = [_makers(selector, reads, upstream) for selector in entry.selectors]
        try:
            step = entry.settled(pins).bound(replace(upstream, made_by_selector=makers))
            identity, additions = step.identity(pins), _additions(step, pins)
        except UsageError as error:
            raise UsageError(f"step {name}: {error}") from None
        identity |= _reads_part(identity, entry, reads, pins)
        names = tuple(earlier.name for earlier in reads)
        is_trusted = _add_to_identity(identity, additions, pins, of_first_release)
        unverified = " or ".join(_CHANGE_NAMES[part] for part in additions) if is_trusted else ""
        provenance = _redacted(step.provenance(pins))
        resolved.append(ResolvedStep(name, step, names, identity, provenance, pins.used, additions, unverified))
    return resolved


def _reads_part(identity: dict[str, Any], step: Step, reads: Sequence[ResolvedStep], pins: Pins) -> dict[str, Any]:
    """In the first release a user's step had only the usual extensions. Its outputs keep their fingerprints."""
    usual = [it for it in reads if any(it.may_write_for(selector, _USUAL_EXTENSIONS) for selector in step.selectors)]
    before, now = ({READS: {it.name: it.fingerprint for it in steps}} if steps else {} for steps in (usual, reads))
    return before if before != now and pins.was_run_as(identity | before) else now


def own_identity(identity: dict[str, Any]) -> dict[str, Any]:
    """Without the steps that it reads, and without their names. The content that it reads of them counts instead."""
    own = {part: value for part, value in identity.items() if part != READS}
    if READS in identity:
        names = "|".join(map(re.escape, sorted(identity[READS], key=len, reverse=True)))
        step_name = re.compile(rf"(^|;)\s*({names})(?=[._*])", re.IGNORECASE)

        def without_names(text: str) -> str:
            fields, colon, expression = text.partition(":")
            return step_name.sub(r"\1", fields) + colon + expression

        own["from"] = [
            without_names(spec) if isinstance(spec, str) else spec | {"field": without_names(spec["field"])}
            for spec in identity["from"]
        ]
    return own


def own_fingerprint(identity: dict[str, Any]) -> str:
    return digest_of_json(own_identity(identity))


def _makers(selector: Selector, earlier: Sequence[ResolvedStep], upstream: Upstream) -> list[dict[str, Any]]:
    """The steps that wrote what a selector reads: earlier ones of this recipe, or else those of the input."""
    own = [{"key": step.fingerprint, **step.provenance} for step in earlier if step.may_write_for(selector)]
    infos = [*upstream.add_on_infos, *upstream.infos]
    return own or [step for info in infos for step in steps_selected(info, selector)]


def _additions(step: Step, pins: Pins) -> dict[str, str]:
    additions = {}
    if files := step.hidden_files():
        additions[_HIDDEN_FILES] = digest_of_json({name: pins.digest(path) for name, path in files.items()})
    options = step.model_dump(exclude_defaults=True, exclude=step.not_identifying)
    if lost := {name: found for name, value in options.items() if (found := list(_lost_in_json(value, "")))}:
        additions[_EXACT_OPTIONS] = digest_of_json(lost)
    return additions


def _lost_in_json(value: Any, place: str) -> Iterator[str]:
    """Describe what pydantic's JSON loses: it writes null for a number that is not finite, and text for any key."""
    if isinstance(value, float) and not math.isfinite(value):
        yield f"{place} is {value}"
    elif isinstance(value, dict):
        for position, (key, item) in enumerate(value.items()):
            if not isinstance(key, str):
                yield f"{place}/{position} has the key {key!r}"
            yield from _lost_in_json(item, f"{place}/{position}")
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from _lost_in_json(item, f"{place}/{position}")


def _add_to_identity(
    identity: dict[str, Any], additions: dict[str, str], pins: Pins, of_first_release: Collection[str]
) -> bool:
    """Put the additions into the identity, except for results of the first release. Gives whether they are trusted.

    An upgrade must recompute nothing. So the first run after one pins the additions as it finds them, and trusts
    that the old results were made with those. The old fingerprint then stays until they change.
    """
    fingerprint = digest_of_json(identity)
    name = f"additions to {fingerprint}"
    if pinned := pins.recall(name):
        if json.loads(pinned) != additions:
            identity |= dict.fromkeys(json.loads(pinned), "none") | additions
        return False
    if additions and fingerprint in of_first_release:
        pins.used[name] = json.dumps(additions)
        return True
    identity |= additions
    return False


def settled_choices(steps: Sequence[ResolvedStep]) -> dict[str, Any]:
    """The pins without the cached hashes of large files, which can always be worked out again."""
    pins = steps[-1].pins if steps else {}
    return {name: pins[name] for name in sorted(pins) if not name.startswith(FILE_HASH)}


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _redacted(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_redacted, value))
    return redact(value) if isinstance(value, str) else value


def describe_change(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Such as "model changed"; empty if nothing did."""
    changed = [_CHANGE_NAMES.get(part, part) for part in new | old if old.get(part) != new.get(part)]
    return f"{' and '.join(changed)} changed" if changed else ""
