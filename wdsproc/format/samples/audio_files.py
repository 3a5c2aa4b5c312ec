"""Audio files and the sound of videos, decoded a frame at a time with PyAV. A damaged or cut file raises."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsproc.errors import SampleError, require_extra
from wdsproc.format.samples import audio_headers
from wdsproc.format.samples.member import StoredMember
from wdsproc.format.samples.video_files import stated_end

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, Packet

# Left to itself FFmpeg takes a playlist for a recording, and opens whatever that names.
_CONTAINERS = {
    "format_whitelist": "wav,aiff,flac,mp3,ogg,aac,mov,matroska,avi,mpegts,flv",
    "protocol_whitelist": "none",
}
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_MATROSKA_SLACK_SECONDS, _OGG_SLACK_SECONDS = 0.5, 0.1
_MOST_AAC_PADDING = 4096


@contextmanager
def open_audio(member: StoredMember) -> Iterator["AudioStream"]:
    """FFmpeg's best stream, which is not always the first."""
    require_extra("audio", "av")
    import av

    try:
        with av.open(member.open(), "r", container_options=_CONTAINERS, metadata_errors="ignore") as container:
            stream = container.streams.best("audio")
            if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
                raise SampleError("the file has no sound that FFmpeg can decode")
            yield stream
    except av.error.MemoryError:
        raise
    except av.FFmpegError as error:
        raise SampleError(f"not a recording of a known format, or a cut or damaged one ({error.strerror})") from None


def audio_frames(member: StoredMember) -> Generator[tuple[np.ndarray, int]]:
    """Each is float32 (C, N), with its sample rate."""
    with open_audio(member) as stream:
        container: Any = stream.container
        if container.format.name == "wav":
            audio_headers.check_wav(member)
        elif container.format.name == "ogg":
            audio_headers.check_ogg(member)
        decoder = SoundDecoder(stream)
        for packet in container.demux(stream):
            for frame in decoder.decode(packet):
                yield decoder.samples(frame), frame.sample_rate
        if container.format.name == "mp3":
            audio_headers.check_mp3(member, decoder.n_packets)
        decoder.check_end()


class SoundDecoder:
    """Decodes one stream's packets, and keeps the counts that tell whether the stream was whole."""

    def __init__(self, stream: "AudioStream") -> None:
        self._stream, self._format = stream, stream.container.format.name.partition(",")[0]
        stream.codec_context.thread_count = 1
        if stream.codec_context.name == "flac":
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        self.n_packets = 0
        self._seconds = self._end = 0.0  # How much has been decoded, and the timestamp at which that ends.
        self._unpadded_seconds = self._find_unpadded_seconds()
        self._has_skipped = False

    def decode(self, packet: "Packet[Any]") -> list["AudioFrame"]:
        import av

        # The last packet of a streamed WAV is called corrupt, and so is the joint of two segments of a broadcast.
        if packet.is_corrupt and self._format not in ("wav", "mpegts", "mp3", "aac"):
            raise SampleError("the recording is cut or damaged")
        self.n_packets += packet.size > 0
        try:
            frames: list[AudioFrame] = packet.decode()
        except av.InvalidDataError:
            if self._format not in ("wav", "mpegts", "mp3", "aac"):
                raise
            # A capture may begin and end inside a frame, and tags follow the sound or stand where files were joined.
            self._has_skipped |= self._seconds > 0 and not bytes(packet).startswith(_TAGS)
            return []
        if frames and self._has_skipped:
            raise SampleError(f"the recording is damaged at {self._seconds:.2f} s")
        return frames

    def samples(self, frame: "AudioFrame") -> np.ndarray:
        """Float32 (C, N). Call this once for each frame, in order."""
        samples = _as_float(frame)
        if self._unpadded_seconds is not None:
            n_left = round((self._unpadded_seconds - self._seconds) * frame.sample_rate)
            if n_left < frame.samples and n_left > -_MOST_AAC_PADDING:
                samples = samples[:, : max(n_left, 0)]
        seconds = frame.samples / frame.sample_rate
        self._seconds += seconds
        self._end = (self._end if frame.time is None else frame.time) + seconds
        return samples

    def check_end(self) -> None:
        """FFmpeg ends most cut files as if they were whole."""
        if self._is_cut():
            raise SampleError(f"the recording is cut or damaged: it has {self._seconds:.2f} s, less than it declares")

    def _is_cut(self) -> bool:
        stream = self._stream
        if self._format == "mov":
            return self.n_packets < len(stream.index_entries)
        if self._format == "matroska":
            stated = stated_end(stream, 0.0)
            if stated is None and len(stream.container.streams) == 1:
                stated = (getattr(stream.container, "duration", 0) or 0) / 1e6
            return self._end + _MATROSKA_SLACK_SECONDS < (stated or 0)
        if self._format == "ogg":  # A page with a wrong checksum is left out without a word.
            return self._seconds + _OGG_SLACK_SECONDS < self._stated_seconds()
        return self._format in ("flac", "aiff") and self._seconds + 0.5 / stream.sample_rate < self._stated_seconds()

    def _stated_seconds(self) -> float:
        return float((self._stream.duration or 0) * (self._stream.time_base or 0))

    def _find_unpadded_seconds(self) -> float | None:
        """An AAC encoder fills its last frame with silence. MP4 says where the sound really ends."""
        stream = self._stream
        if self._format != "mov" or stream.codec_context.name != "aac":
            return None
        n_samples = audio_headers.gapless_samples(stream.container.metadata.get("iTunSMPB", ""))
        return float(n_samples * (stream.time_base or 0)) or self._stated_seconds() or None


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
