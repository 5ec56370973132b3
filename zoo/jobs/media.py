"""Where a row's media are: beside the input file, in a bucket, or, if that is allowed, on the web."""

import contextlib
import dataclasses
import hashlib
import io
import os
import posixpath
import stat
from typing import Any

from zoo.data.storage import explained, file_system, is_local, scheme_of
from zoo.errors import InputError, JobError
from zoo.inputs.cells import file_in, from_cell
from zoo.inputs.messages import MediaPart
from zoo.inputs.preprocessor import Clip
from zoo.inputs.processor import Processor, PromptOptions
from zoo.inputs.sources import local_path, source_name

_BUCKET_SCHEMES = ("gs", "gcs", "s3", "az", "abfs", "abfss", "memory")
# A larger file is read in ranges, as a video's decoder asks for them.
_FETCHED_WHOLE_BYTES = 64 * 2**20
# What the stores call that which changes with an object's content. Checksums come first, since copies keep them.
_VERSION_KEYS = ("crc32c", "md5Hash", "ETag", "etag", "generation", "mtime", "LastModified", "created")

Location = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class MediaFiles:
    """Relative paths start from `root`, a folder or a URL. `fetched`, if given, collects the digests of downloads."""

    root: str = ""
    allow_urls: bool = False
    fetched: dict[str, str] | None = None

    def open(self, source: Any, files: contextlib.ExitStack) -> Any:
        """What `load_clip` can read in the source's place."""
        if isinstance(source := file_in(from_cell(source)), list | tuple):
            return [self.open(frame, files) for frame in source]
        if not isinstance(source, str | os.PathLike):
            return source
        location = self._from_root(source)
        if scheme_of(location) in ("http", "https") and not self.allow_urls:
            name = source_name(location, "file")
            raise InputError(f"{name} is a URL, which a job fetches only with allow_urls=True or --allow-urls")
        return files.enter_context(self._open_stored(location)) if self.in_store(location) else location

    def stamp(self, source: Location) -> Any:
        """What changes whenever the file does, without reading it."""
        location = self._from_root(source)
        with contextlib.suppress(OSError, ValueError, JobError):
            if self.in_store(location):
                return [location, _version(location)]
            if (path := local_path(location)) is None:
                return location
            # Tools that copy a file can keep its time of modification, but not its time of change.
            status = os.stat(path)
            return [os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return "missing"

    def digest(self, source: Location) -> str:
        """Of the file's bytes. A web address stands for itself, and a large object has its store's checksum."""
        location = self._from_root(source)
        if self.fetched and location in self.fetched:
            return self.fetched[location]
        if self.in_store(location):
            with self._open_stored(location) as file:
                return _sha256(file) if isinstance(file, _NamedBytes) else _version(location)
        with explained("read", location):
            if (path := local_path(location)) is None or not stat.S_ISREG(os.stat(path).st_mode):
                return location
            with open(path, "rb") as file:
                return _sha256(file)

    def in_store(self, source: Location) -> bool:
        scheme = scheme_of(location := self._from_root(source))
        if is_local(location) or scheme in ("http", "https"):
            return False
        return scheme in (*_BUCKET_SCHEMES, scheme_of(self.root))

    def _from_root(self, source: Location) -> str:
        location = os.fsdecode(source)
        if scheme_of(location) or location[:5].lower() == "data:" or os.path.isabs(os.path.expanduser(location)):
            return location
        # A list made on Windows separates folders with backslashes.
        portable = location.replace("\\", "/")
        if scheme_of(self.root):
            scheme, _, folder = self.root.partition("://")
            return f"{scheme}://{posixpath.normpath(posixpath.join(folder, portable))}"
        exact = os.path.join(self.root, location)
        return exact if portable == location or os.path.exists(exact) else os.path.join(self.root, portable)

    def _open_stored(self, url: str) -> Any:
        store, path = file_system(url)
        with explained("read", url):
            small = store.size(path) <= _FETCHED_WHOLE_BYTES
            file: Any = _NamedBytes(store.cat_file(path)) if small else store.open(path, "rb")
        file.filename = source_name(url, "file")
        if small and self.fetched is not None:
            self.fetched[url] = _sha256(file)
        return file


@dataclasses.dataclass(frozen=True)
class JobProcessor(Processor):
    files: MediaFiles = dataclasses.field(default_factory=MediaFiles)

    def load_clip(self, part: MediaPart, options: PromptOptions) -> Clip:
        with contextlib.ExitStack() as opened:
            return super().load_clip(dataclasses.replace(part, source=self.files.open(part.source, opened)), options)


def _version(url: str) -> str:
    store, path = file_system(url)
    with explained("read", url):
        info = store.info(path)
    return f"{info['size']} {next((info[key] for key in _VERSION_KEYS if info.get(key)), None)}"


def _sha256(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()


class _NamedBytes(io.BytesIO):
    filename: str
