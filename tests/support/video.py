"""Small video files, and frames that show their own number."""

from fractions import Fraction

import av
import numpy as np

_BITS = 12


def numbered_frames(count, width=96, height=64):
    """uint8 [count, height, width, 3]: each frame's number in binary, as stripes that survive lossy coding."""
    bits = np.arange(count)[:, None] >> (np.arange(width) * _BITS // width) & 1
    return np.broadcast_to((bits * 255).astype(np.uint8)[:, None, :, None], (count, height, width, 3))


def frame_numbers(frames):
    """Reads `numbered_frames` back, at any size."""
    _, height, width, _ = frames.shape
    columns = ((np.arange(_BITS) + 0.5) * width / _BITS).astype(int)
    return ((frames[:, height // 2, columns, 1] > 127) @ (1 << np.arange(_BITS))).tolist()


def write_video(
    path,
    frames,
    *,
    fps=30,
    times=None,
    codec="libx264",
    pixel_format="yuv420p",
    options=None,
    container_options=None,
    configure=None,
):
    """Encodes uint8 frames [n, h, w, 3 or 4] into the container that `path`'s suffix names, and returns `path`.

    `times` gives each frame's second in place of a constant `fps`. `configure` is called with the stream before
    encoding. `codec="libx264rgb", pixel_format="rgb24", options={"qp": "0"}` is lossless.
    """
    rate = Fraction(fps).limit_denominator(1001)
    time_base = 1 / rate if times is None else Fraction(1, 3000)
    with av.open(str(path), "w", options=container_options or {}) as container:
        stream = container.add_stream(codec, rate=rate, options=options or {})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pixel_format
        stream.codec_context.time_base = time_base
        if configure:
            configure(stream)
        encoder = stream.codec_context
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.array(pixels), "rgba" if pixels.shape[2] == 4 else "rgb24")
            if encoder.color_range:
                matrix = "ITU709" if encoder.colorspace == 1 else "ITU601"
                frame = frame.reformat(format=pixel_format, dst_colorspace=matrix, dst_color_range=encoder.color_range)
            frame.pts = index if times is None else round(times[index] / time_base)
            frame.time_base = time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
