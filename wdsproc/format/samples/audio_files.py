"""Audio files and the sound of videos, decoded a frame at a time with PyAV. A damaged or cut file raises."""

import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from wdsproc.errors import SampleError, require_extra
from wdsproc.format.samples import audio_headers
from wdsproc.format.samples.member import StoredMember
from wdsproc.format.samples.video_files import stated_end
from wdsproc.format.storage import limits

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, Packet

JITTER_SECONDS = 0.04  # A timestamp that is off by less is taken to be imprecise, and opens no gap.

# Left to itself FFmpeg takes a playlist for a recording, and opens whatever that names.
_CONTAINERS = {
    "format_whitelist": "wav,aiff,flac,mp3,ogg,aac,mov,matroska,avi,mpegts,flv",
    "protocol_whitelist": "none",
}
# These can be captured from a stream, and so may begin and end inside a frame.
_STREAMED_FORMATS = ("wav", "mp3", "aac", "mpegts", "avi")
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_MATROSKA_SLACK_SECONDS, _OGG_SLACK_SECONDS = 0.5, 0.1
_EDIT_LIST_ROUNDING = 0.002  # In seconds. MP4 mostly gives a track's length in thousandths or 600ths.
_MOST_PADDED_PACKETS = 3
_LOWEST_RATE = 100  # Below this a header is wrong.


class Sound(NamedTuple):
    """One decoded frame."""

    samples: np.ndarray  # Float32 (C, N).
    rate: int
    time: float  # Its timestamp, in seconds.

    @property
    def seconds(self) -> float:
        return int(self.samples.shape[1]) / self.rate


@contextmanager
def open_audio(member: StoredMember) -> Iterator["AudioStream"]:
    """FFmpeg's best stream, which is not always the first."""
    require_extra("audio", "av")
    import av

    file = audio_headers.without_tags_before_wav(member).open()
    try:
        with av.open(file, "r", container_options=_CONTAINERS, metadata_errors="ignore") as container:
            stream = container.streams.best("audio")
            if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
                raise SampleError("the file has no sound that FFmpeg can decode")
            yield stream
    except av.error.MemoryError:
        raise
    except av.FFmpegError as error:
        raise SampleError(f"not a recording of a known format, or a cut or damaged one ({error.strerror})") from None


def audio_frames(member: StoredMember) -> Generator[Sound]:
    with open_audio(member) as stream:
        container: Any = stream.container
        if container.format.name == "wav":
            audio_headers.check_wav(member)
        elif container.format.name == "ogg":
            audio_headers.check_ogg(member)
        decoder = _Decoder(stream)
        for packet in container.demux(stream):
            yield from decoder.decode(packet)
        if container.format.name == "mp3":
            audio_headers.check_mp3(member, decoder.n_packets)
        if decoder.is_cut():
            raise SampleError(f"the recording is cut or damaged: it has {decoder.seconds:.2f} s, less than it declares")


class _Decoder:
    """Decodes one stream's packets, and keeps the counts that tell whether the stream was whole."""

    def __init__(self, stream: "AudioStream") -> None:
        self._stream, self._format = stream, stream.container.format.name.partition(",")[0]
        stream.codec_context.thread_count = 1
        if stream.codec_context.name == "flac":
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        self.n_packets, self.seconds = 0, 0.0
        self._origin = self._end = 0.0  # The timestamps of the first sample, and of the end of what has been decoded.
        self._has_skipped = False

    def decode(self, packet: "Packet[Any]") -> Iterator[Sound]:
        for frame in self._frames(packet):
            if frame.sample_rate < _LOWEST_RATE:
                raise SampleError(f"the recording declares a sample rate of {frame.sample_rate} Hz")
            time = self._end if frame.time is None else frame.time
            if not self.seconds:
                self._origin = time
            sound = Sound(_as_float(frame)[:, : self._unpadded(frame, packet, time)], frame.sample_rate, time)
            self.seconds, self._end = self.seconds + sound.seconds, time + sound.seconds
            limits.RECORDING_SECONDS.check(math.ceil(self.seconds - 1e-6), "the recording")
            if sound.seconds:
                yield sound

    def is_cut(self) -> bool:
        """FFmpeg ends most cut files as if they were whole."""
        stream = self._stream
        if self._format == "mov":
            return self.n_packets < len(stream.index_entries)
        if self._format == "matroska":
            stated = stated_end(stream, 0.0)
            if stated is None and len(stream.container.streams) == 1:
                stated = (getattr(stream.container, "duration", 0) or 0) / 1e6
            return self._end + _MATROSKA_SLACK_SECONDS < (stated or 0)
        if self._format == "ogg":  # A page with a wrong checksum is left out without a word.
            return self.seconds + _OGG_SLACK_SECONDS < self._in_seconds(stream.duration)
        if self._format in ("flac", "aiff"):
            return self.seconds + 0.5 / stream.sample_rate < self._in_seconds(stream.duration)
        return False

    def _frames(self, packet: "Packet[Any]") -> list["AudioFrame"]:
        import av

        if packet.is_corrupt and self._format not in _STREAMED_FORMATS:
            raise SampleError("the recording is cut or damaged")
        self.n_packets += packet.size > 0
        try:
            frames: list[AudioFrame] = packet.decode()
        except av.InvalidDataError:
            if self._format not in _STREAMED_FORMATS:
                raise
            # This is damage only if sound comes both before and after it. Tags also stand where files were joined.
            self._has_skipped |= self.seconds > 0 and not bytes(packet).startswith(_TAGS)
            return []
        if frames and self._has_skipped:
            raise SampleError(f"the recording is damaged at {self.seconds:.2f} s")
        return frames

    def _unpadded(self, frame: "AudioFrame", packet: "Packet[Any]", time: float) -> int:
        """How many samples are real. An encoder fills its last frame with silence, and MP4 says where that begins."""
        stream = self._stream
        if self._format != "mov" or self.n_packets + _MOST_PADDED_PACKETS <= len(stream.index_entries):
            return frame.samples
        gapless = audio_headers.gapless_samples(stream.container.metadata.get("iTunSMPB", ""))
        if not (gapless or stream.duration) or stream.codec_context.name not in ("aac", "opus"):
            return frame.samples
        seconds_left = self._origin + self._in_seconds(gapless or stream.duration) - time
        packet_seconds = self._in_seconds(packet.duration)
        if not gapless and abs(seconds_left - packet_seconds) <= _EDIT_LIST_ROUNDING:
            seconds_left = packet_seconds
        return max(0, round(seconds_left * frame.sample_rate))

    def _in_seconds(self, ticks: int | None) -> float:
        return float((ticks or 0) * (self._stream.time_base or 0))


def _as_float(frame: "AudioFrame") -> np.ndarray:
    """Integers are scaled to [-1, 1). FFmpeg's own conversion would take longer than most decoders do."""
    stored = frame.to_ndarray()
    if not frame.format.is_planar:
        stored = stored.reshape(-1, frame.layout.nb_channels).T
    samples = stored.astype(np.float32, copy=False)
    if stored.dtype.kind == "f":
        return samples
    if stored.dtype.kind == "u":
        samples -= 128
    samples *= 2.0 ** (1 - 8 * stored.itemsize)
    return samples
