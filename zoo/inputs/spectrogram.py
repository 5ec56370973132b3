"""Whisper's log-mel spectrogram, which most speech models have taken over."""

import functools

import numpy as np

from zoo.inputs.audio import RATE

FRAME, HOP = 400, 160
_FRAMES_AT_ONCE = 4096
# Slaney's scale is linear up to this frequency, which is 15 mels, and logarithmic above.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


def log_mel(samples: np.ndarray, mels: int) -> np.ndarray:
    """[n] at 16 kHz -> float32 [n // HOP, mels], with a floor 80 dB under the loudest value."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, FRAME // 2, "reflect"), FRAME)[::HOP][:-1]
    levels, taper = np.empty((len(frames), mels), np.float32), np.hanning(FRAME + 1)[:-1]
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        part = slice(start, start + _FRAMES_AT_ONCE)
        power = np.abs(np.fft.rfft(frames[part] * taper)) ** 2
        levels[part] = np.log10(np.maximum(power @ _filters(mels), 1e-10))
    return np.maximum(levels, levels.max() - 8) / 4 + 1


@functools.cache
def _filters(mels: int) -> np.ndarray:
    """[frequencies, mels]: triangles of equal area."""
    scale = np.linspace(0, _KNEE_MELS + np.log(RATE / 2 / _KNEE_HERTZ) / _LOG_STEP, mels + 2)
    edges = _KNEE_HERTZ * np.where(scale < _KNEE_MELS, scale / _KNEE_MELS, np.exp((scale - _KNEE_MELS) * _LOG_STEP))
    hertz, triangles = np.fft.rfftfreq(FRAME, 1 / RATE), np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(hertz, three, [0, 2 / (three[2] - three[0]), 0]) for three in triangles], axis=1)
