"""Turning a row that names a document into one row for each of its pages."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

from zoo.errors import ZooError
from zoo.inputs.messages import as_sources
from zoo.inputs.pages import page_count
from zoo.inputs.processor import PromptOptions
from zoo.inputs.row_fields import options_with
from zoo.jobs.media import MediaFiles
from zoo.jobs.rows import Task


def by_page(tasks: Iterable[Task], files: MediaFiles) -> Iterator[Task]:
    """A row with one image and no page of its own becomes the rows "id#1", "id#2", ... Other rows stay as they are."""
    for task in tasks:
        try:
            sources = as_sources(task.fields.get("images"), "image")
            options = options_with(PromptOptions(), task.fields).image_options
        except ZooError:  # Answering the row meets it again.
            sources, options = [], {}
        if len(sources) != 1 or "page" in options:
            yield task
            continue
        source, count = sources[0], 1
        # A file that cannot be read fails as its first page, whose record a later run replaces.
        with contextlib.suppress(ZooError, ValueError), contextlib.ExitStack() as opened:
            # Several threads will read it.
            if hasattr(source, "read"):
                if hasattr(source, "seekable") and source.seekable():
                    source.seek(0)
                source = source.read()
            count = max(page_count(files.open(source, opened)), 1)
        copied = {f"input_{key}" if key in ("document", "page") else key: cell for key, cell in task.extras.items()}
        for page in range(1, count + 1):
            fields = {**task.fields, "images": [source], "image_options": {**options, "page": page}}
            extras = {"document": task.id, "page": page} | copied
            yield dataclasses.replace(task, id=f"{task.id}#{page}", fields=fields, extras=extras)
