"""Pictures and videos as cameras and editors write them, and what Pillow and FFmpeg make of them."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image, ImageOps

from helpers import encoded, picture
from wdsproc.format.samples.sample import Sample
from wdsproc.format.samples.selectors import Selector

LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}


def fetch(data, field, **options):
    """The options are a selector's, with `kind` for `as`."""
    spec = {"field": field} | {"as" if name == "kind" else name: value for name, value in options.items()}
    return Selector(spec).fetch(Sample.from_bytes("k", {field: data}))


def decode(data, field="img", **options):
    return fetch(data, field, **options).decode()


def with_orientation(image, orientation, format="JPEG", **options):
    exif = Image.Exif()
    exif[271], exif[274] = "a camera", orientation
    return encoded(image, format, exif=exif, **options)


def as_pillow_shows(data, background="white"):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB"))


def panning(count, height=32, width=48):
    """Frames of a camera that moves, so that no two are alike and each is predicted from the last."""
    scene = np.random.default_rng(0).integers(0, 256, (height // 4, (width + count) // 4, 3), np.uint8)
    scene = np.asarray(Image.fromarray(scene).resize((width + count, height), Image.Resampling.BICUBIC))
    return [scene[:, at : at + width].copy() for at in range(count)]


def video_file(frames, format="mp4", codec="libx264", rate=30, options=None, source="rgb24", pix_fmt="yuv420p", **more):
    """`times` gives each frame's timestamp in frames, `prepare` may change the stream, and `muxer` has options."""
    file = io.BytesIO()
    with av.open(file, "w", format=format, options=more.get("muxer")) as container:
        stream = container.add_stream(codec, rate, options)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pix_fmt
        more.get("prepare", id)(stream)
        for time, pixels in zip(more.get("times", range(len(frames))), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format=source).reformat(format=pix_fmt)
            frame.pts, frame.colorspace = time, stream.codec_context.colorspace
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def ffmpeg_frames(data, stream=0):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=stream)])


def animation(format, count=5, **options):
    first, *others = (picture(seed) for seed in range(count))
    return encoded(first, format, save_all=True, append_images=others, duration=100, **options)


def tones(n_samples, rate=16000, channels=1):
    """Float32 (C, N). Each channel is a rising tone of its own, so that no two stretches are alike."""
    time = np.arange(n_samples) / rate
    pitches = 200 + 70 * np.arange(channels)[:, None]
    return (0.4 * np.sin(2 * np.pi * (pitches + 40 * time) * time)).astype(np.float32)


def sound_frame(samples, rate, start=0):
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", LAYOUTS[len(samples)])
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), start
    return frame


def audio_file(samples, format="wav", codec="pcm_s16le", rate=16000, options=None, muxer=None, metadata=()):
    file = io.BytesIO()
    with av.open(file, "w", format=format, options=muxer) as container:
        container.metadata.update(metadata)
        stream = container.add_stream(codec, rate, options, layout=LAYOUTS[len(samples)])
        container.mux(stream.encode(sound_frame(samples, rate)))
        container.mux(stream.encode())
    return file.getvalue()


def counting_frame(number, height=32, width=48):
    """Twelve black or white squares show the number in binary."""
    bits = (number >> np.arange(12) & 1).astype(np.uint8).reshape(3, 4) * 255
    return np.asarray(Image.fromarray(bits).resize((width, height), Image.Resampling.NEAREST).convert("RGB"))


def number_shown(pixels):
    rows, columns = (np.arange(3) + 0.5) * len(pixels) / 3, (np.arange(4) + 0.5) * pixels.shape[1] / 4
    bits = pixels[rows.astype(int)[:, None], columns.astype(int), 1].ravel() > 127
    return int(bits @ (1 << np.arange(12)))


def film(n_frames, sounds, format="mp4", codec="aac", rate=16000, first_frame=0, muxer=None):
    """A counting video of 10 frames a second. `sounds` maps timestamps in seconds to samples, and comes last."""
    file = io.BytesIO()
    with av.open(file, "w", format=format, options=muxer) as container:
        video = container.add_stream("libx264", 10, height=32, width=48)
        audio = container.add_stream(codec, rate, layout=LAYOUTS[len(next(iter(sounds.values())))])
        for number in range(n_frames):
            frame = av.VideoFrame.from_ndarray(counting_frame(number), "rgb24")
            frame.pts = first_frame + number
            container.mux(video.encode(frame))
        container.mux(video.encode())
        for time, samples in sounds.items():
            container.mux(audio.encode(sound_frame(samples, rate, round(time * rate))))
        container.mux(audio.encode())
    return file.getvalue()


def ffmpeg_sound(data):
    """(C, N), converted to float32 by FFmpeg, and its rate."""
    with av.open(io.BytesIO(data)) as container:
        converter = av.AudioResampler("fltp")
        frames = [out for frame in [*container.decode(audio=0), None] for out in converter.resample(frame)]
        return np.concatenate([frame.to_ndarray() for frame in frames], axis=1), frames[0].sample_rate


def with_cover(stereo, format, codec):
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        container.metadata["title"] = "Café"
        audio = container.add_stream(codec, 48000, layout="stereo")
        cover = container.add_stream("mjpeg", height=24, width=32, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic
        packet = av.Packet(encoded(picture(0)))
        packet.stream, packet.pts = cover, 0
        container.mux([packet, *audio.encode(sound_frame(stereo, 48000)), *audio.encode()])
    return file.getvalue()
