"""Synthetic sounds that resemble speech: syllables of a buzzing voice, shaped by the resonances of vowels."""

import io
import wave

import numpy as np

_VOWELS = [(800, 1200), (400, 2100), (280, 2300), (450, 800), (320, 750)]  # Their two resonances, in Hz.


def babble(seed: int, seconds: float, rate: int, pitch: float = 140) -> np.ndarray:
    """Float32 (N,). Each value is one that 16 bits hold exactly."""
    random, n_samples = np.random.default_rng(seed), round(seconds * rate)
    sound, start = random.normal(0, 0.002, n_samples), 0
    while start < n_samples:
        syllable = _syllable(random, rate, pitch)[: n_samples - start]
        sound[start : start + len(syllable)] += syllable
        start += len(syllable) + int(random.choice([0, 0, 0.05, 0.3]) * rate)
    return (np.round(sound * 2**15) / 2**15).astype(np.float32)


def as_wav(sound: np.ndarray, rate: int) -> bytes:
    """From (N,) or (N, C), in 16 bits."""
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((sound.shape[1] if sound.ndim == 2 else 1, 2, rate, len(sound), "NONE", ""))
        file.writeframes(np.round(sound * 2**15).astype("<i2").tobytes())
    return buffer.getvalue()


def _syllable(random: np.random.Generator, rate: int, pitch: float) -> np.ndarray:
    n_samples = int(random.uniform(0.12, 0.35) * rate)
    melody = np.linspace(*pitch * random.uniform(0.85, 1.15, 2), n_samples)
    buzz = np.cumsum(melody) / rate % 1 - 0.5
    frequencies = np.fft.rfftfreq(n_samples, 1 / rate)
    gains = sum(1 / (1 + ((frequencies - centre) / 90) ** 2) for centre in _VOWELS[random.integers(len(_VOWELS))])
    vowel = np.fft.irfft(np.fft.rfft(buzz) * gains, n_samples)
    return vowel / np.abs(vowel).max() * np.hanning(n_samples) * random.uniform(0.2, 0.5)
