"""Decoded video frames as a player puts them on an sRGB screen. Importing this module imports PyAV."""

import functools
from fractions import Fraction

import av
import av.filter
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from zoo.inputs.colour import to_srgb

_PQ, _HLG = 16, 18  # FFmpeg's numbers for the transfer curves of high dynamic range.
_CAN_TONE_MAP = av.library_versions["libswscale"] >= (9,)


class Screen:
    """Shows the frames of the stream that starts with `first`. `size` is theirs once upright with square pixels."""

    def __init__(self, first: av.VideoFrame, pixel_aspect: Fraction | int, name: str) -> None:
        self._first, self._name = first, name
        self._reformatter = VideoReformatter()
        self._transposed, self._row_step, self._column_step = _orientation(first)
        width = round(first.width * pixel_aspect)
        self.size = (first.height, width) if self._transposed else (width, first.height)

    def show(self, frame: av.VideoFrame) -> np.ndarray:
        """uint8 [h, w, 3], upright. Pixels are left in their stored shape, so that a frame is resized only once."""
        pixels = self._rgb(frame)
        return (pixels.swapaxes(0, 1) if self._transposed else pixels)[:: self._row_step, :: self._column_step]

    def _rgb(self, frame: av.VideoFrame) -> np.ndarray:
        if _CAN_TONE_MAP and getattr(frame, "color_trc", None) in (_PQ, _HLG):
            self._tone_mapper.vpush(frame)
            return self._tone_mapper.vpull().to_ndarray()
        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        pixels = self._reformatter.reformat(
            frame, format="rgba" if has_alpha else "rgb24", src_color_range=frame.color_range
        ).to_ndarray()
        return np.asarray(to_srgb(Image.fromarray(pixels), self._name)) if has_alpha else pixels

    @functools.cached_property
    def _tone_mapper(self) -> av.filter.Graph:
        first, graph = self._first, av.filter.Graph()
        layout = f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}:time_base=1/1000"
        graph.link_nodes(
            graph.add("buffer", f"{layout}:colorspace={first.colorspace}:range={first.color_range}"),
            graph.add("scale", "out_primaries=bt709:out_transfer=iec61966-2-1:intent=perceptual"),
            graph.add("format", "rgb24"),
            graph.add("buffersink"),
        ).configure()
        return graph


def _orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """Whether to swap rows and columns, and then the step (1 or -1) in which to take each."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    (x_from_x, y_from_x), (x_from_y, y_from_y) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
    transposed = abs(y_from_x) > abs(x_from_x)
    down, across = (y_from_x, x_from_y) if transposed else (y_from_y, x_from_x)
    return transposed, -1 if down < 0 else 1, -1 if across < 0 else 1
