"""A step's fingerprint covers all that decides its values. While it stays the same, results are reused."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from wdsproc.errors import UsageError, redact
from wdsproc.format.dataset.info import steps_selected
from wdsproc.format.samples.selectors import Selector
from wdsproc.steps.base import Step, Upstream
from wdsproc.steps.pins import Pins, digest_of_json

_READS = "reads steps"
_CHANGE_NAMES = {_READS: "a step that it reads", "depends": "a file in `depends`", "values_version": "wdsproc's code"}
_USER_EXTENSIONS = (".npy", ".txt", ".json")


@dataclass(frozen=True)
class ResolvedStep:
    name: str
    step: Step  # Settled.
    reads: tuple[str, ...]  # The earlier steps whose fields it may select.
    identity: dict[str, Any]
    provenance: dict[str, Any]
    pins: dict[str, Any]

    @cached_property
    def fingerprint(self) -> str:
        return digest_of_json(self.identity)

    @cached_property
    def public_identity(self) -> dict[str, Any]:
        return dict(_redacted(self.identity))

    def may_write_for(self, selector: Selector) -> bool:
        name = self.name.lower()
        if self.step.suffixes is not None:
            return bool(selector.positions(tuple(name + suffix for suffix in self.step.suffixes)))
        return any(
            selector.positions((name + extension,)) or selector.may_match(f"{name}_", extension)
            for extension in _USER_EXTENSIONS
        )

    def check_files_unchanged(self) -> None:
        """A model may be loaded days into a run. New code or weights must not be stored under the old fingerprint."""
        if changes := describe_change(self.identity, self.identity | self.step.identity(Pins(self.pins))):
            raise UsageError(f"{changes} after the run began. Run again")


def resolve_steps(steps: dict[str, Step], pins: Pins, upstream: Upstream) -> list[ResolvedStep]:
    resolved: list[ResolvedStep] = []
    for name, entry in steps.items():
        reads = [earlier for earlier in resolved if any(map(earlier.may_write_for, entry.selectors))]
        made_by = [{"key": earlier.fingerprint, **earlier.provenance} for earlier in reads]
        made_by = made_by or [step for info in upstream.infos for step in steps_selected(info, entry.selectors[0])]
        try:
            step = entry.settled(pins).bound(replace(upstream, made_by=made_by))
            identity = step.identity(pins)
        except UsageError as error:
            raise UsageError(f"step {name}: {error}") from None
        if reads:
            identity[_READS] = {earlier.name: earlier.fingerprint for earlier in reads}
        names = tuple(earlier.name for earlier in reads)
        resolved.append(ResolvedStep(name, step, names, identity, _redacted(step.provenance(pins)), pins.used))
    return resolved


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _redacted(item) for name, item in value.items()}
    return (
        list(map(_redacted, value)) if isinstance(value, list) else redact(value) if isinstance(value, str) else value
    )


def describe_change(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Such as "model changed"; empty if nothing did."""
    changed = [_CHANGE_NAMES.get(part, part) for part in new | old if old.get(part) != new.get(part)]
    return f"{' and '.join(changed)} changed" if changed else ""
