"""How a job knows that a stored record answers this very row. These digests are stored, so they must never change."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from zoo.errors import InputError
from zoo.inputs.audio import Audio, audio_in
from zoo.inputs.cells import file_in, from_cell, plain_data
from zoo.inputs.images import shown_image
from zoo.inputs.preprocessor import Clip
from zoo.inputs.video import Video
from zoo.jobs.media import MediaFiles
from zoo.jobs.rows import RESULT_KEYS, SEGMENTS, TOOL_CALLS, Record, Task
from zoo.models.fingerprint import digest

_MEDIA_KEYS = frozenset({"images", "videos", "image", "video", "image_url", "video_url", "url", "path"})
_MEDIA_KEYS |= {"audios", "audio", "audio_url"}
# A template writes these out, so the order of their keys counts. Their strings name no file of ours.
_WRITTEN_OUT = frozenset({"tools", "tool_calls", "function_call", "template_options", "json_schema"})


class RowHash(NamedTuple):
    """`content` covers what the media hold. `stamp` is quick to take, and differs whenever `content` may.

    Format 1 has only `request`, and a row without an answer has no `content`.
    """

    request: str
    content: str = ""
    stamp: str = ""

    @classmethod
    def parse(cls, text: Any) -> "RowHash":
        return cls(*str(text).split(":")[:3])

    def __str__(self) -> str:
        return ":".join(self)


class RowHasher:
    """Of one task, whose media it finds through `files`."""

    def __init__(self, task: Task, files: MediaFiles) -> None:
        self._task, self._files = task, files
        self._held: dict[int, tuple[Any, str]] = {}

    def stamp(self) -> str:
        return self._digest(self._stamp_of)

    def content(self) -> str:
        """Raises `ZooError` if one of the media cannot be read."""
        return self._digest(self._content_of)

    def waits_for_stores(self) -> bool:
        """Whether a stamp takes a request to a bucket."""
        sources: list[Any] = []
        self._digest(sources.append)
        return any(isinstance(source, str | os.PathLike) and self._files.in_store(source) for source in sources)

    def _digest(self, of_source: Callable[[Any], Any]) -> str:
        def described(value: Any, key: str = "", is_media: bool = False) -> Any:
            if key in _WRITTEN_OUT:
                return json.dumps(plain_data(value))
            is_media |= key in _MEDIA_KEYS
            value = file_in(from_cell(value)) if is_media else from_cell(value)
            with contextlib.suppress(InputError):  # Answering the row meets it again.
                value = audio_in(value) if is_media else value
            if isinstance(value, Audio):
                return [of_source(value.samples), value.rate]
            if isinstance(value, Video | Clip):
                return [described(value.frames, is_media=True), plain_data(value.timestamps), value.fps]
            if isinstance(value, Mapping):
                present = {str(name): described(item, name) for name, item in value.items()}
                return {name: item for name, item in present.items() if item not in (None, "null")}
            if isinstance(value, list | tuple):
                return [described(item, is_media=is_media) for item in value]
            if value is not None and (is_media or hasattr(value, "__array__")):
                return of_source(value)
            return plain_data(value)

        try:
            return digest(json.dumps(described(self._task.fields), sort_keys=True).encode())
        except (TypeError, RecursionError):  # Such a row gets an error record anyway.
            return digest()

    def _stamp_of(self, source: Any) -> Any:
        if isinstance(source, str | os.PathLike):
            return self._files.stamp(source)
        # Until it is decoded, such an image is what its file holds.
        if isinstance(source, Image.Image) and getattr(source, "tile", None) and getattr(source, "filename", None):
            return [self._files.stamp(os.path.abspath(source.filename)), source.tell(), source.size]  # type: ignore[attr-defined]
        try:
            return self._content_of(source)
        except (OSError, ValueError):  # `InputError` is one.
            return None

    def _content_of(self, source: Any) -> str:
        if isinstance(source, str | os.PathLike):
            return self._files.digest(source)
        if id(source) not in self._held:
            self._held[id(source)] = source, _digest_in_memory(source)
        return self._held[id(source)][1]


def request_hash(task: Task) -> str:
    """Of the fields that format 1 read, as they were written."""
    try:
        text = json.dumps(task.request, sort_keys=True, default=_in_format_1)
    except (TypeError, ValueError, RecursionError):  # Such a request gets an error record anyway.
        text = ""
    return digest(text.encode())


def carried_hash(record: Record) -> str:
    """Of the fields that a stored record copied from its row. A table's gaps, and its 1.0 for 1, make no difference."""
    carried = {name: value for name, value in record.items() if name not in RESULT_KEYS and value is not None}
    carried.pop(SEGMENTS, None)
    numbers = json.loads(json.dumps(carried), parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x)
    return digest(json.dumps(numbers, sort_keys=True).encode())


def carried_hashes(record: Record) -> str:
    """Its "tool_calls" may be the row's own or the reply's, so this has a digest for either reading."""
    own = carried_hash(record)
    return f"{own}:{carried_hash(record | {TOOL_CALLS: None}) if TOOL_CALLS in record else own}"


def _digest_in_memory(source: Any) -> str:
    if isinstance(source, Image.Image):
        source = shown_image(source, "an image", allow_urls=False)
    if hasattr(source, "__array__") or isinstance(source, Image.Image):
        array = np.asarray(source)
        return f"{array.dtype} {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
    if isinstance(source, bytes | bytearray | memoryview):
        return hashlib.sha256(source).hexdigest()
    if hasattr(source, "seekable") and source.seekable():
        source.seek(0)
        return hashlib.file_digest(source, "sha256").hexdigest()
    return type(source).__name__


def _in_format_1(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return hashlib.blake2b(value).hexdigest()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.ndim < 2 else [value.shape, value.tobytes()]
    return dict(value) if isinstance(value, Mapping) else type(value).__name__
