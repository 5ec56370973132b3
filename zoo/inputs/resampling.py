"""The filters of torchvision and OpenCV, for the families whose references resize with those. Pillow's differ."""

import functools

import numpy as np

from zoo.inputs.sizing import Size

# A resize along one axis is a banded matrix. Dense blocks of this many rows let BLAS skip most of its zeros.
_BLOCK_ROWS = 16

_Blocks = tuple[tuple[slice, np.ndarray], ...]


def resize_frame(frame: np.ndarray, size: Size, *, antialias: bool = True, linear: bool = False) -> np.ndarray:
    """uint8 [h, w, 3] at another size: torchvision's bicubic or `linear` filter, bit for bit.

    Without `antialias`, it is OpenCV's cubic.
    """
    if frame.shape[1::-1] == size:
        return frame
    for length in size:
        # Each pass swaps the axes and resizes the one now in front: the width first, as the references do.
        frame = _resize_first_axis(_swap_axes(frame), length, antialias, linear)
    return frame if antialias else _round_to_uint8(frame)


def _swap_axes(frame: np.ndarray) -> np.ndarray:
    """Moves whole pixels, which is several times quicker than moving their channels one by one."""
    pixels = np.ascontiguousarray(frame).view(f"V{3 * frame.itemsize}")
    return np.ascontiguousarray(pixels.swapaxes(0, 1)).view(frame.dtype)


def _resize_first_axis(frame: np.ndarray, length: int, antialias: bool, linear: bool) -> np.ndarray:
    if len(frame) == length:
        return frame
    rows = frame.reshape(len(frame), -1)
    spans = _blocks(len(frame), length, antialias, linear)
    blocks = (weights @ rows[span].astype(np.float64) for span, weights in spans)
    # torchvision rounds between the two passes, and OpenCV does not.
    resized = [_round_to_uint8(block) if antialias else block.astype(np.float32) for block in blocks]
    return np.concatenate(resized).reshape(length, -1, 3)


def _round_to_uint8(values: np.ndarray) -> np.ndarray:
    return (values + 0.5).clip(0, 255).astype(np.uint8)


@functools.lru_cache(maxsize=8)
def _blocks(source_length: int, length: int, antialias: bool, linear: bool) -> _Blocks:
    """For each block of outputs, the span of inputs that it reads and its weights [outputs, span]."""
    scale = source_length / length
    stretch = max(scale, 1.0) if antialias else 1.0
    centres = (np.arange(length)[:, None] + 0.5) * scale
    taps = np.floor(centres - 2 * stretch + 0.5).astype(int) + np.arange(int(4 * stretch) + 2)
    distances = (taps + 0.5 - centres) / stretch
    weights = np.maximum(1 - np.abs(distances), 0) if linear else _cubic(distances, slope=-0.5 if antialias else -0.75)
    if antialias:
        weights *= (taps >= 0) & (taps < source_length)
        weights = _to_fixed_point(weights / weights.sum(axis=1, keepdims=True))
    taps = taps.clip(0, source_length - 1)

    blocks = []
    for first in range(0, length, _BLOCK_ROWS):
        block_taps = taps[first : first + _BLOCK_ROWS]
        span = slice(block_taps.min(), block_taps.max() + 1)
        dense = np.zeros((len(block_taps), span.stop - span.start))
        np.add.at(dense, (np.arange(len(dense))[:, None], block_taps - span.start), weights[first : first + len(dense)])
        blocks.append((span, dense))
    return tuple(blocks)


def _cubic(distance: np.ndarray, slope: float) -> np.ndarray:
    """Keys' kernel, with this slope at distance 1."""
    x = np.abs(distance)
    return np.where(x < 1, (x - 1) * ((slope + 2) * x**2 - x - 1), slope * (x - 1) * (x - 2) ** 2 * (x < 2))


def _to_fixed_point(weights: np.ndarray) -> np.ndarray:
    """torchvision holds weights as int16, with as many fraction bits as fit. Their sums are exact in float64."""
    unit = max(2**bits for bits in range(23) if weights.max() * 2**bits + 0.5 < 2**15)
    return np.trunc(weights * unit + np.copysign(0.5, weights)) / unit
