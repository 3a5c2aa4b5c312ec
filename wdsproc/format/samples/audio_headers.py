"""What audio files declare about their own length, where FFmpeg does not pass it on."""

import re

from wdsproc.errors import SampleError
from wdsproc.format.samples.member import StoredMember

_MAGIC = re.compile(rb"(RIFF|RF64)....WAVE|FORM....AIF|fLaC|OggS|ID3|....ftypM4[AB]|\xff[\xe2-\xff]", re.DOTALL)
# Xing's count follows its flags if those are odd.
_MP3_FRAME_COUNT = re.compile(
    rb"(?:(?:Xing|Info)\x00{3}[\x01\x03\x05\x07\x09\x0b\x0d\x0f]|VBRI\x00\x01.{8})(.{4})", re.DOTALL
)
_MOST_CHUNKS = 256
_NEAR_THE_LARGEST_SIZE = 1 << 17
_OGG_HEADER_BYTES, _OGG_PAGE_BYTES = 27, 1 << 16
_ID3_HEADER_BYTES, _MP3_SEARCH_BYTES = 10, 4096


def is_audio(head: bytes) -> bool:
    return _MAGIC.match(head) is not None


def without_tags_before_wav(member: StoredMember) -> StoredMember:
    """FFmpeg passes over ID3 tags before other formats, but not before this one."""
    at = _after_id3_tags(member)
    if at and member.read_part(at, 4) == b"RIFF":
        return StoredMember(member.source, member.offset + at, member.size - at)
    return member


def check_wav(member: StoredMember) -> None:
    """A program that writes to a pipe cannot know the size, and declares 0, or about 2 or 4 GiB."""
    at, long_size = _after_id3_tags(member) + 12, 0
    for _ in range(_MOST_CHUNKS):
        chunk = member.read_part(at, 24)
        name, size = chunk[:4], int.from_bytes(chunk[4:8], "little")
        if name == b"ds64":
            long_size = int.from_bytes(chunk[16:24], "little")
        if name == b"data":
            is_streamed = min(abs(size - 2**31), 2**32 - size) <= _NEAR_THE_LARGEST_SIZE
            declared, found = long_size or (0 if is_streamed else size), member.size - at - 8
            if found < declared < 2**63 - 1:
                raise SampleError(f"the recording is cut: it declares {declared:,} bytes of sound, and has {found:,}")
            return
        at += 8 + size + size % 2


def check_ogg(member: StoredMember) -> None:
    """Ogg declares no length, but each of its pages does."""
    tail = member.read_part(max(0, member.size - _OGG_PAGE_BYTES), _OGG_PAGE_BYTES)
    if (at := tail.rfind(b"OggS\0")) < 0:
        return
    table = at + _OGG_HEADER_BYTES
    n_segments = tail[table - 1] if table <= len(tail) else 0
    if table + n_segments + sum(tail[table : table + n_segments]) > len(tail):
        raise SampleError("the recording is cut: it ends inside a page")


def check_mp3(member: StoredMember, n_frames: int) -> None:
    """Only a Xing, Info or VBRI header declares a length. Some encoders count that header as a frame."""
    beginning = member.read_part(_after_id3_tags(member), _MP3_SEARCH_BYTES)
    header = _MP3_FRAME_COUNT.search(beginning)
    if header and n_frames + 1 < (declared := int.from_bytes(header[1])):
        raise SampleError(f"the recording is cut: it declares {declared:,} MP3 frames, and has {n_frames:,}")


def gapless_samples(tag: str) -> int:
    """The length without an encoder's padding, from Apple's tag `iTunSMPB`. It is 0 if that says nothing."""
    found = re.match(r"\s*(?:[0-9A-Fa-f]{8} ){3}([0-9A-Fa-f]{16})", tag)
    return int(found[1], 16) if found else 0


def _after_id3_tags(member: StoredMember) -> int:
    at = 0
    while (header := member.read_part(at, _ID3_HEADER_BYTES)).startswith(b"ID3"):
        at += _ID3_HEADER_BYTES + sum(byte << 7 * place for place, byte in enumerate(reversed(header[6:])))
    return at
