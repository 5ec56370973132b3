"""Recordings: bursts of tones with pauses between them, as samples and as files."""

import io

import numpy as np

RATE = 16_000


def sound(seconds, rate=RATE, pauses=()):
    """float32 [n]. The same at any rate, since nothing in it is above 3 kHz. Each pause lasts 0.3 s from its time."""
    times = np.arange(round(seconds * rate)) / rate
    tones = sum(np.sin(2 * np.pi * (hertz * times + 3 * np.sin(times * hertz / 90))) for hertz in (220, 730, 2100))
    quiet = np.any([(start <= times) & (times < start + 0.3) for start in pauses], axis=0)
    return (0.2 * tones * (0.7 + 0.3 * np.sin(5 * times)) * np.logical_not(quiet)).astype(np.float32)


def recording(samples, rate=RATE, container="wav", codec="pcm_s16le", layout="mono"):
    """The bytes of a file of samples [n] or [n, channels]."""
    import av

    with av.open(file := io.BytesIO(), "w", container) as opened:
        stream = opened.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        opened.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()
