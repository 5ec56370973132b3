"""Where a row's images and videos are: beside the input file, in a bucket, or, if that is allowed, on the web."""

import contextlib
import dataclasses
import io
import os
import posixpath
from typing import Any

from zoo.errors import InputError
from zoo.inputs.clip import Clip
from zoo.inputs.messages import MediaPart
from zoo.inputs.processor import Processor, PromptOptions
from zoo.inputs.sources import source_name
from zoo.jobs.storage import explained, file_system, is_local, scheme_of

_BUCKET_SCHEMES = ("gs", "gcs", "s3", "az", "abfs", "abfss", "memory")
# A larger file is read in ranges, as a video's decoder asks for them.
_FETCHED_WHOLE_BYTES = 64 * 2**20


@dataclasses.dataclass(frozen=True)
class JobProcessor(Processor):
    """Relative paths start from `root`, a folder or a URL."""

    root: str = ""
    allow_urls: bool = False

    def load_clip(self, part: MediaPart, options: PromptOptions) -> Clip:
        with contextlib.ExitStack() as files:
            return super().load_clip(dataclasses.replace(part, source=self._locate(part.source, files)), options)

    def _locate(self, source: Any, files: contextlib.ExitStack) -> Any:
        if isinstance(source, list | tuple):
            return [self._locate(frame, files) for frame in source]
        if not isinstance(source, str | os.PathLike):
            return source
        location = self._from_root(os.fsdecode(source))
        scheme = scheme_of(location)
        if scheme in ("http", "https"):
            if not self.allow_urls:
                name = source_name(location, "file")
                raise InputError(f"{name} is a URL, which a job fetches only with allow_urls=True or --allow-urls")
        elif scheme in _BUCKET_SCHEMES or (not is_local(location) and scheme == scheme_of(self.root)):
            return files.enter_context(_open_stored(location))
        return location

    def _from_root(self, location: str) -> str:
        if scheme_of(location) or location[:5].lower() == "data:" or os.path.isabs(os.path.expanduser(location)):
            return location
        # A list made on Windows separates folders with backslashes.
        portable = location.replace("\\", "/")
        if scheme_of(self.root):
            scheme, _, folder = self.root.partition("://")
            return f"{scheme}://{posixpath.normpath(posixpath.join(folder, portable))}"
        exact = os.path.join(self.root, location)
        return exact if os.path.exists(exact) else os.path.join(self.root, portable)


def _open_stored(url: str) -> Any:
    store, path = file_system(url)
    with explained("read", url):
        small = store.size(path) <= _FETCHED_WHOLE_BYTES
        file: Any = _NamedBytes(store.cat_file(path)) if small else store.open(path, "rb")
    file.filename = source_name(url, "file")
    return file


class _NamedBytes(io.BytesIO):
    filename: str
