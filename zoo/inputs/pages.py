"""The pages of a PDF or a TIFF file, each as a picture."""

import contextlib
import importlib
import importlib.util
import math
import threading
from collections.abc import Iterator
from typing import IO, Any

from PIL import Image

from zoo.errors import InputError
from zoo.inputs.cells import file_in
from zoo.inputs.images import MAX_DOWNLOAD_BYTES, decoding, is_thumbnail, open_image, shown_image
from zoo.inputs.sizing import check_picture_size
from zoo.inputs.sources import is_file_source, open_source, source_name

# The options of an image that say which page it is, from 1, and how finely a PDF is drawn.
PAGE_OPTIONS = ("page", "dpi")
MAX_PAGES, DPI = 10_000, 200
_POINTS_AN_INCH = 72
# PDFium may not be called from two threads at once, even for two files.
_PDFIUM = threading.Lock()


def page_count(source: Any) -> int:
    with _document(source, name := source_name(file_in(source), "image")) as pages:
        if len(pages) > MAX_PAGES:
            raise InputError(f"{name} has more than the limit of {MAX_PAGES:,} pages")
        return len(pages)


def read_page(source: Any, page: int, dpi: int = DPI) -> Image.Image:
    """Any other picture has one page."""
    with _document(source, name := source_name(file_in(source), "image")) as pages:
        if page > len(pages):
            raise InputError(f"{name} has no page {page}; its last is {len(pages)}")
        image = pages.draw(page - 1, dpi, name := f"{name}, page {page}")
    image.filename = name
    return image


@contextlib.contextmanager
def _document(source: Any, name: str) -> Iterator[Any]:
    if not is_file_source(source := file_in(source)):
        yield _Scans(source)
        return
    with open_source(source, name, max_bytes=MAX_DOWNLOAD_BYTES, allow_urls=True) as file, decoding(name):
        is_pdf = file.read(1024).lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"%PDF")
        file.seek(0)
        if not is_pdf:
            yield _Scans(image, is_ours=True) if (image := open_image(file, name)).format == "TIFF" else _Scans(file)
            return
        with _PDFIUM, contextlib.closing(_Pdf(file, name)) as pages:
            yield pages


class _Scans:
    """A TIFF file that `is_ours` to turn the pages of, or else one picture."""

    def __init__(self, source: Any, *, is_ours: bool = False) -> None:
        self._source, self._is_ours = source, is_ours
        self._frames = [] if is_ours else [0]
        with contextlib.suppress(EOFError):
            for index in range(2 * MAX_PAGES + 1 if is_ours else 0):
                source.seek(index)
                self._frames += [] if index and is_thumbnail(source) else [index]

    def __len__(self) -> int:
        return len(self._frames)

    def draw(self, index: int, dpi: int, name: str) -> Image.Image:
        if not self._is_ours:
            return shown_image(self._source, name, allow_urls=False).copy()
        self._source.seek(self._frames[index])
        across, down = map(float, self._source.info.get("dpi", (1, 1)))
        image = shown_image(self._source, name, allow_urls=False)
        # A fax has half as many lines to the inch as dots.
        if down > 0 and 1.5 < across / down < 2.5 and image.size == self._source.size:
            check_picture_size(size := (image.width, round(image.height * across / down)), name)
            return image.resize(size, Image.Resampling.BICUBIC)
        return image.copy()


class _Pdf:
    def __init__(self, file: IO[bytes], name: str) -> None:
        if importlib.util.find_spec("pypdfium2") is None:
            raise InputError(f"reading {name} needs PDFium: install the `pdf` extra, or pip install pypdfium2")
        pdfium = importlib.import_module("pypdfium2")
        try:
            self._document = pdfium.PdfDocument(file if hasattr(file, "readinto") else file.read())
        except pdfium.PdfiumError as error:
            if "password" not in str(error):
                raise
            raise InputError(f"{name} needs a password; save a copy without one") from None
        # Otherwise what was typed into a form is not drawn.
        self._document.init_forms()

    def __len__(self) -> int:
        return len(self._document)

    def draw(self, index: int, dpi: int, name: str) -> Image.Image:
        with contextlib.closing(self._document[index]) as page:
            width, height = (math.ceil(points * dpi / _POINTS_AN_INCH) for points in page.get_size())
            check_picture_size((width, height), f"{name}, at {dpi} dpi,")
            with contextlib.closing(page.render(scale=dpi / _POINTS_AN_INCH)) as bitmap:
                return bitmap.to_pil().convert("RGB")

    def close(self) -> None:
        self._document.close()
