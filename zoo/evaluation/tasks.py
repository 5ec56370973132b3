"""lm-eval's tasks by name, pattern or file, with their data, before any model is loaded."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval.tasks import TaskManager

from zoo.errors import InputError

_GROUP = re.compile(rb"""^["']?group["']?\s*:""", re.MULTILINE)


class Tasks(NamedTuple):
    """`chosen` has the tasks and groups that are in no other group, and `leaves` every task by name."""

    manager: TaskManager
    chosen: list[Any]
    leaves: dict[str, Any]


def load_tasks(names: Sequence[str], folders: Sequence[str] = ()) -> Tasks:
    """`folders` have further tasks that may be named."""
    files = [name for name in names if name.endswith((".yaml", ".yml"))]
    for path in (*files, *folders):
        if not (Path(path).is_file() if path in files else Path(path).is_dir()):
            raise InputError(f"cannot read {path}: there is no such {'file' if path in files else 'folder'}")
    # Listing lm-eval's own tasks takes seconds, and only names and groups can refer to them.
    by_name = len(files) < len(names) or any(_GROUP.search(Path(file).read_bytes()) for file in files)
    manager = TaskManager(include_path=list(folders), include_defaults=by_name)
    found = [match for name in names for match in ([name] if name in files else _matches(manager, name))]
    try:
        loaded = manager.load(list(dict.fromkeys(found)))
    except Exception as error:  # A task's own code runs here, and so does its download.
        raise InputError(f"cannot load {', '.join(names)}: {type(error).__name__}: {error}") from error
    for name, task in loaded["tasks"].items():
        if getattr(task, "MULTIMODAL", False):
            raise InputError(f"the task {name} has pictures or sound, and only text tasks can be evaluated")
    inner = {name for members in loaded["group_map"].values() for name in members}
    chosen = [one for name, one in (loaded["groups"] | loaded["tasks"]).items() if name not in inner]
    return Tasks(manager, chosen, loaded["tasks"])


def _matches(manager: TaskManager, name: str) -> list[str]:
    if matches := manager.match_tasks([name]):
        return matches
    close = difflib.get_close_matches(name, manager.all_tasks, n=1)
    hint = f"did you mean {close[0]}?" if close else "`lm-eval ls tasks` lists them"
    raise InputError(f"there is no task {name}; {hint}")
