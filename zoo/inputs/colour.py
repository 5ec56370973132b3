"""Pixels of any mode, depth and colour profile as the 8-bit sRGB that a viewer shows on a white page."""

import functools
import io
import itertools
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from zoo.errors import InputError
from zoo.inputs.sizing import check_picture_size

# Resampling and decoders overshoot 0..1 a little; values further out are on some other scale.
_FLOAT_OVERSHOOT = 0.25


def to_srgb(image: Image.Image, name: str) -> Image.Image:
    """An opaque RGB image, which is `image` itself where nothing needs changing."""
    profile = image.info.get("icc_profile")
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _narrow_greyscale(image, name)
    elif image.mode in ("La", "RGBa"):
        image = image.convert(image.mode.upper())

    alpha = None
    colour_mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode != colour_mode:
        image = image.convert(colour_mode)

    transform = _transform_to_srgb(profile, colour_mode) if isinstance(profile, bytes) else None
    if transform is not None:
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def image_from_array(source: Any, name: str) -> Image.Image:
    """An image from [h, w] or [h, w, 1 to 4] values: 0..1 if float, 0..65535 if uint16, otherwise 0..255."""
    try:
        array = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array: {error}") from None
    if array.ndim != 2 and not (array.ndim == 3 and 1 <= array.shape[2] <= 4):
        raise InputError(
            f"{name} has shape {array.shape}; an image array is [height, width] or "
            "[height, width, channels], with 1 to 4 channels last"
        )
    check_picture_size((array.shape[1], array.shape[0]), name)
    return Image.fromarray(_to_uint8(array[..., 0] if array.shape[2:] == (1,) else array, name))


def _to_uint8(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.itemsize == 2:
        return ((array.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if array.dtype.kind in "iu":
        if array.min() < 0 or array.max() > 255:
            raise InputError(f"{name} holds integers from {array.min()} to {array.max()}; they must lie in 0..255")
        return array.astype(np.uint8)
    if not np.can_cast(array.dtype, np.float64):
        raise InputError(f"{name} has dtype {array.dtype}; pixels must be integers or floats")
    array = array.astype(np.float32)
    if not -_FLOAT_OVERSHOOT <= array.min() <= array.max() <= 1 + _FLOAT_OVERSHOOT:
        raise InputError(
            f"{name} holds floats from {array.min():g} to {array.max():g}; they must lie in 0..1 (or pass uint8)"
        )
    return np.rint(array.clip(0, 1) * 255).astype(np.uint8)


def _narrow_greyscale(image: Image.Image, name: str) -> Image.Image:
    """Pillow's own conversion clips wide values at 255, which turns a 16-bit photograph white."""
    values = stored = np.asarray(image)
    # Modes I and F state no scale: files use them for 16 bits and for 0..1, and `Image.convert` for 0..255.
    if image.mode == "I" and values.min() >= 0 and values.max() < 2**16:
        values = values.astype(np.uint16 if image.format == "PPM" or values.max() > 255 else np.uint8)
    elif image.mode == "F" and 1 + _FLOAT_OVERSHOOT < values.max() <= 255:
        values = values / 255
    narrow = Image.fromarray(_to_uint8(values, name))
    if "transparency" in image.info:
        narrow.putalpha(Image.fromarray(stored != image.info["transparency"]))
    return narrow


@functools.lru_cache(maxsize=16)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB in effect, or that is damaged or made for another mode, which viewers ignore."""
    try:
        # Without its one-pixel cache, a transform can be shared by threads.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
    # The many sRGB profiles go by many names, and differ from each other only by rounding.
    colours = np.array(list(itertools.product(range(0, 256, 51), repeat=len(mode))), np.uint8)
    probe = Image.frombytes(mode, (len(colours), 1), colours.tobytes())
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None
