"""Between pictures and the arrays of an autoencoder: float32 [batch, h, w, channels] in [-1, 1]."""

from typing import Any, Literal

import numpy as np
from PIL import Image

from zoo.arguments import is_count
from zoo.errors import InputError
from zoo.inputs.cells import from_cell
from zoo.inputs.images import shown_image
from zoo.inputs.sizing import Size, check_picture_size
from zoo.inputs.sources import source_name

Crop = int | Size | Literal["multiple"] | None
_MOST_CHANNELS = 4


def to_pixels(images: Any, multiple: Size, *, resize: int | None = None, crop: Crop = None) -> np.ndarray:
    """One image, or a list or stack of them -> [batch, h, w, 3]. Sizes are (width, height); see `Vae.to_pixels`."""
    check_framing(multiple, resize, crop)
    images = from_cell(images)
    sources = list(images) if isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4 else [images]
    if not sources:
        raise InputError("the list of images is empty")
    pictures = [_framed(source, multiple, resize, crop) for source in sources]
    if len(sizes := sorted({picture.size for picture in pictures})) > 1:
        listed = ", ".join(f"{width}x{height}" for width, height in sizes[:4])
        raise InputError(f"the images of a batch must have one size, not {listed}; pass resize= and crop=")
    return np.stack([np.asarray(picture, np.float32) for picture in pictures]) / 127.5 - 1


def to_images(pixels: Any) -> list[Image.Image]:
    """[batch, h, w, channels] -> 8-bit images. Values beyond [-1, 1] are clipped."""
    array = np.asarray(pixels)
    if array.dtype.kind in "iub":
        raise InputError(f"pixels must be floating-point numbers in [-1, 1], not {array.dtype}")
    if array.ndim != 4 or array.size == 0 or array.shape[-1] > _MOST_CHANNELS:
        raise InputError(f"images are made from [batch, height, width, 1 to 4 channels], not {list(array.shape)}")
    if not np.isfinite(array).all():
        raise InputError("the pixels contain NaN or infinity, which would show as black; decode in a wider dtype")
    levels = ((array.astype(np.float32).clip(-1, 1) + 1) * 127.5).round().astype(np.uint8)
    return [Image.fromarray(picture[..., 0] if picture.shape[-1] == 1 else picture) for picture in levels]


def check_framing(multiple: Size, resize: int | None, crop: Crop) -> None:
    if resize is not None and not is_count(resize):
        raise InputError(f"resize is the length of the shorter side in pixels, not {resize!r}")
    if crop is None or (isinstance(crop, str) and crop == "multiple"):
        return
    size = crop if isinstance(crop, tuple | list) else (crop, crop)
    if len(size) != 2 or not all(map(is_count, size)):
        raise InputError(f'crop must be a side, (width, height) or "multiple", not {crop!r}')
    if any(side % step for side, step in zip(size, multiple, strict=True)):  # type: ignore[operator]
        raise InputError(f"crop is {size[0]}x{size[1]}, but {size_rule(multiple)}")


def size_rule(multiple: Size) -> str:
    if multiple[0] == multiple[1]:
        return f"each side must be a multiple of {multiple[0]}"
    return f"the width must be a multiple of {multiple[0]}, and the height of {multiple[1]}"


def _framed(source: Any, multiple: Size, resize: int | None, crop: Crop) -> Image.Image:
    name = source_name(source, "image")
    image = shown_image(source, name, allow_urls=True)
    if resize is not None:
        width, height = (round(side * resize / min(image.size)) for side in image.size)
        check_picture_size((width, height), f"{name}, resized,")
        image = image.resize((width, height), Image.Resampling.LANCZOS)
    found = f"{name} is {image.width}x{image.height}{'' if resize is None else ' once resized'}"
    if crop is None or crop == "multiple":
        width, height = (max(side - side % step, step) for side, step in zip(image.size, multiple, strict=True))
    else:
        width, height = crop if isinstance(crop, tuple | list) else (crop, crop)
    if width > image.width or height > image.height:
        raise InputError(f"{found}, but at least {width}x{height} is needed; enlarge it with resize= (--resize)")
    if crop is None and (width, height) != image.size:
        raise InputError(f'{found}, but {size_rule(multiple)}; trim it with crop="multiple" (--crop multiple)')
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
