"""Which media a request may name. By default it can only carry them."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from zoo.errors import InputError
from zoo.inputs.messages import MediaPart
from zoo.inputs.preprocessor import Clip
from zoo.inputs.processor import Processor, PromptOptions
from zoo.inputs.sources import local_path, source_name


@dataclasses.dataclass(frozen=True)
class GuardedProcessor(Processor):
    """`media_root` has no links in it."""

    media_root: Path | None = None
    allow_urls: bool = False

    def load_clip(self, part: MediaPart, options: PromptOptions) -> Clip:
        is_frames = part.kind == "video" and isinstance(part.source, list)
        source = list(map(self._permitted, part.source)) if is_frames else self._permitted(part.source)
        return super().load_clip(dataclasses.replace(part, source=source), options)

    def _permitted(self, source: Any) -> str | Path:
        if not isinstance(source, str):
            raise InputError(f"media must be given as a URL, not as {type(source).__name__}")
        if source[:5].lower() == "data:":
            return source
        name = source_name(source, "file")
        if (path := local_path(source)) is None:
            if self.allow_urls:
                return source
            raise InputError(f"{name} is a URL, which this server fetches only with --allow-urls; send a data URL")
        if self.media_root is None:
            raise InputError(f"{name} is a path, which this server reads only with --media-root; send a data URL")
        # One message for both, so that it tells nothing of what lies outside.
        found = None if "\0" in path else Path(os.path.realpath(self.media_root / path))
        if found is None or not found.is_relative_to(self.media_root) or not os.path.isfile(found):
            raise InputError(f"{name} is not a file in this server's media folder")
        return found
