"""What a sample's audio and video files are: how long, and at which rate or size."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from wdsproc.errors import SampleError
from wdsproc.format.columns import headers
from wdsproc.format.samples import audio, audio_files, audio_headers, codecs, kinds, video, video_files
from wdsproc.format.samples.member import StoredMember
from wdsproc.format.samples.pending import as_sample_error
from wdsproc.format.samples.sample import Sample

Facts = dict[str, float]  # Any of `seconds`, `width`, `height`, `sample_rate` and `channels`.


def recordings_in(sample: Sample) -> dict[str, StoredMember]:
    """The audio and video files, by field, except gzipped ones. For an unknown extension, the first bytes decide."""
    found = {}
    for at, field in enumerate(sample.fields):
        may_be_recording = kinds.candidates(field, None, ("audio",)) == (kinds.KINDS["audio"],)
        if codecs.is_packed(field) or not may_be_recording:
            continue
        member = StoredMember(sample.sources[at], sample.offsets[at], sample.sizes[at])
        if codecs.extension(field) in audio.EXTENSIONS | video.EXTENSIONS or _begins_as_sound(member):
            found[field] = member
    return found


def has_sound(member: StoredMember) -> bool:
    with suppress(SampleError), audio_files.open_audio(member):
        return True
    return False


def is_sound_only(field: str, member: StoredMember) -> bool:
    """An MP4 or a WebM may hold only sound. A picture in an audio file is only its cover, and does not count."""
    if codecs.extension(field) not in video.EXTENSIONS:
        return True
    with suppress(SampleError), video_files.open_video(member.open()):
        return False
    return has_sound(member)


def facts_of(field: str, member: StoredMember) -> Facts:
    """They come from the headers, and from a video's first frame. Without PyAV it raises `UsageError`."""
    try:
        if is_sound_only(field, member):
            return _sound_facts(member)
        facts = _sound_facts(member) if has_sound(member) else {}
        facts |= headers.of_recording(field, member, ("width",))
        with suppress(SampleError):  # A recording that was streamed does not state its length.
            facts |= headers.of_recording(field, member, ("seconds",))
        return facts
    except Exception as error:
        if str(error).startswith(f"{field}: "):  # The decoder of a video's frames names the field itself.
            raise
        raise as_sample_error(field, error) from None


def in_words(facts: Mapping[str, Any]) -> str:
    """Each fact is a number, or a list of the lowest and the highest among several samples."""
    shown = {name: _span(value) for name, value in facts.items()}
    words = [f"{shown['seconds']} s"] if "seconds" in shown else []
    if "width" in shown:
        words.append(f"{shown['width']} x {shown['height']} pixels")
    if "channels" in shown:
        channels = "1 channel" if shown["channels"] == "1" else f"{shown['channels']} channels"
        words += [f"{shown['sample_rate']} Hz", channels]
    return ", ".join(words)


def _begins_as_sound(member: StoredMember) -> bool:
    """A bare MP3 frame is not recognised, because raw numbers often begin with the same byte, 0xFF."""
    head = member.head()
    return audio_headers.is_audio(head) and not head.startswith(b"\xff")


def _sound_facts(member: StoredMember) -> Facts:
    with audio_files.open_audio(member) as stream:
        microseconds = getattr(stream.container, "duration", None)
        length = {"seconds": microseconds / 1e6} if microseconds else {}
        return length | {"sample_rate": stream.sample_rate, "channels": stream.layout.nb_channels}


def _span(value: float | list[float]) -> str:
    """Such as "1.5", or "0.25-1.5" for a range whose ends differ."""
    low, high = (f"{round(end, 2):.10g}" for end in (value if isinstance(value, list) else [value, value]))
    return low if low == high else f"{low}-{high}"
