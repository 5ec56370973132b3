"""Images from any source, as a viewer shows them and at the size a model wants them."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from zoo.configs.media import ImageSettings
from zoo.errors import InputError
from zoo.inputs.cells import file_in
from zoo.inputs.colour import image_from_array, to_srgb
from zoo.inputs.preprocessor import Clip
from zoo.inputs.sizing import MAX_PICTURE_PIXELS, check_picture_size, image_size
from zoo.inputs.sources import is_file_source, open_source, source_name

MAX_DOWNLOAD_BYTES = 256 * 2**20

# What people take for a picture, by how it begins.
_OTHER_FORMATS = {
    rb"(?s)....ftyphe[iv]": "a HEIC photo; convert it to JPEG, or install pillow-heif and register its opener",
    rb"(?s)....ftyp(isom|mp4|qt)|\x1aE\xdf\xa3": "a video; give it as videos= (--video)",
    rb"%PDF": "a PDF; choose a page with the image option page, or give a job pages=True (--pages)",
    rb"(?is).*<html": "a web page; give the picture itself",
    rb"(?s).*<svg": "an SVG drawing; convert it to PNG",
}
_TURN_FOR_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(source: Any, *, allow_urls: bool = True) -> np.ndarray:
    """The picture as a viewer shows it: upright, in sRGB, with transparent parts on white.

    Args:
        source: A path, bytes, a binary file, a data, file or http(s) URL, a PIL image, or an array with
            its channels last.
        allow_urls: Whether http(s) URLs may be fetched.

    Returns:
        uint8 [h, w, 3].
    """
    return np.array(shown_image(source, source_name(source, "image"), allow_urls=allow_urls))


def load_image(source: Any, settings: ImageSettings) -> Clip:
    """The picture as one frame at the size the model sees."""
    name = source_name(source, "image")
    image = shown_image(source, name, allow_urls=True)
    resized = image.resize(image_size(image.size, settings, name), Image.Resampling.BICUBIC)
    return Clip(np.array(resized)[None], timestamps=None, fps=None, name=name, frame_count=1)


def shown_image(source: Any, name: str, *, allow_urls: bool) -> Image.Image:
    """What `read_image` returns, as an RGB image that may be the caller's own and so must not be changed."""
    if isinstance(source := file_in(source), Image.Image):
        with decoding(name):
            return _decode(source, name)
    if is_file_source(source):
        with open_source(source, name, max_bytes=MAX_DOWNLOAD_BYTES, allow_urls=allow_urls) as file, decoding(name):
            image = open_image(file, name)
            if image.format == "TIFF" and _has_second_page(image):
                warnings.warn(
                    f"only the first page of {name} is read; see the image option page, and a job's pages=True",
                    stacklevel=2,
                )
            if ImageFile.LOAD_TRUNCATED_IMAGES and image.format in ("JPEG", "MPO", "PNG", "GIF", "BMP", "TIFF", "PPM"):
                file.seek(0)
                image = Image.open(_WholeFile(file.read()))
            return _decode(image, name)
    if hasattr(source, "__array__"):
        return to_srgb(image_from_array(source, name), name)
    raise InputError(
        f"{name} is a {type(source).__name__}; an image is a path, URL, bytes, binary file, PIL image or array"
    )


def open_image(file: IO[bytes], name: str) -> Image.Image:
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        file.seek(0)
        opening = file.read(1024)
    kind = next((kind for pattern, kind in _OTHER_FORMATS.items() if re.match(pattern, opening)), None)
    raise InputError(f"{name} is {kind or 'not an image in a format that Pillow reads, or is cut off'}")


def is_thumbnail(tiff: Any) -> bool:
    """Whether its present frame is a smaller copy of a page."""
    return bool(tiff.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1)


def _has_second_page(tiff: Image.Image) -> bool:
    try:
        tiff.seek(1)
        return not is_thumbnail(tiff)
    except Exception:  # There is none, or it is damaged, which is no fault of the first.
        return False
    finally:
        tiff.seek(0)


def _decode(image: Image.Image, name: str) -> Image.Image:
    check_picture_size(image.size, name)
    if image.format == "EPS":
        raise InputError(f"{name} is PostScript, which only another program could draw; convert it to PNG")
    # Loading comes first: it turns a TIFF upright and removes the tag.
    image.load()
    turn = _upright_turn(image)
    shown = to_srgb(image, name)
    return shown if turn is None else shown.transpose(turn)


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURN_FOR_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # A viewer shows a picture whose metadata is damaged, whatever the damage.
        return None


@contextlib.contextmanager
def decoding(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"{name} is too large (the limit is {MAX_PICTURE_PIXELS:,} pixels): {error}") from None
    except Exception as error:  # Pillow's decoders report damage through a dozen exception types.
        raise InputError(f"{name} is damaged, cut off or closed: {error or type(error).__name__}") from None


class _WholeFile(io.BytesIO):
    """Fails when read past its end, which Pillow forgives once any library sets LOAD_TRUNCATED_IMAGES."""

    def read(self, size: int | None = -1, /) -> bytes:
        content = super().read(size)
        if size and not content:
            raise OSError("image file is truncated")
        return content
