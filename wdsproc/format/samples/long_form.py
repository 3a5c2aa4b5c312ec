"""A selector's long form, such as `{field: mp4, as: video, fps: 8}`, taken apart and checked."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from wdsproc.errors import UsageError, suggestion
from wdsproc.format.samples.kinds import KINDS, Kind
from wdsproc.format.samples.options import AS_STORED, Options

Spec = str | Mapping[str, Any]  # A selector in either form.
_KEYS = ("field", "as", "default", *Options.model_fields)


@dataclass(frozen=True)
class LongForm:
    text: str
    kind: str | None
    options: Options
    written: Mapping[str, Any]

    @classmethod
    def parse(cls, spec: Spec, rules: Mapping[str, Any] | None) -> "LongForm":
        written = {"field": spec} if isinstance(spec, str) else spec
        if not (isinstance(written, Mapping) and isinstance(written.get("field"), str)):
            raise UsageError(
                f"a selector is text, or a mapping whose `field` is text, such as {{field: 'jpg;png', as: image}}, "
                f"not {spec!r:.80}"
            )
        text, kind = written["field"], written.get("as")
        for key in written:
            if key not in _KEYS:
                hint = f"{suggestion(str(key), _KEYS)} The keys are {', '.join(_KEYS)}"
                raise UsageError(f"the selector '{text}' has the unknown key '{key}'.{hint}")
        if kind is not None and kind not in list(KINDS):
            raise UsageError(f"the selector '{text}': `as` is one of {', '.join(KINDS)}, not {kind!r}")
        given = {key: value for key, value in written.items() if key in Options.model_fields}
        try:
            options = Options.model_validate({**(rules or {}), **given})
        except ValidationError as error:
            name = error.errors()[0]["loc"][0]
            problem = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if name == "size":
                problem = "should be the short side in pixels, or [height, width]"
            raise UsageError(f"the selector '{text}': {name}: {problem} (found {given[str(name)]!r:.80})") from None
        if options.start == "random" and options.frames is None:
            raise UsageError(f"the selector '{text}': `start: random` needs `frames`, the length of a clip")
        return cls(text, kind, options, written)

    def require_options_of(self, kinds: Collection[Kind]) -> None:
        """Refuse an option that none of these kinds takes, since it would be silently ignored."""
        for name in self.written:
            if name in Options.model_fields and not any(name in kind.options for kind in kinds):
                fitting = " or ".join(f"`as: {it}`" for it, kind in KINDS.items() if name in kind.options)
                raise UsageError(f"the selector '{self.text}': `{name}` needs {fitting}")

    def identity(self, rules: Collection[str]) -> Spec:
        """Return what a fingerprint must cover of this selector. `rules` names the picture options that apply to it.

        Options that have their default are left out. So are picture options with the values of `AS_STORED`, so that
        fingerprints from before those options existed stay valid.
        """
        options = self.options.model_dump(mode="json", exclude_defaults=True, exclude=set(AS_STORED))
        options |= {name: rule for name in rules if (rule := getattr(self.options, name)) != AS_STORED[name]}
        options |= {"as": self.kind} if self.kind else {}
        options |= {"default": self.written["default"]} if "default" in self.written else {}
        return {"field": self.text, **options} if options else self.text
