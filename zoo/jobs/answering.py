"""From tasks to records, through the engine."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from zoo.engine.engine import Engine
from zoo.engine.request import Request
from zoo.engine.settings import Settings, check_setting
from zoo.errors import CapacityError, InputError
from zoo.inputs.buckets import capacity_bucket, power_of_two
from zoo.inputs.processor import PromptOptions
from zoo.inputs.prompt import build_prompt
from zoo.inputs.row_fields import options_with, with_system
from zoo.jobs.feed import Feed
from zoo.jobs.media import JobProcessor, MediaFiles
from zoo.jobs.rows import SETTING_FIELDS, Record, Task

TOO_LARGE = "do not fit the device's memory"


class Answer(NamedTuple):
    """`cached_tokens` depends on the other rows, so it stays out of the record."""

    task: Task
    record: Record
    cached_tokens: int = 0


@dataclasses.dataclass(frozen=True)
class Answerer:
    """`system` opens every conversation that has no system message of its own."""

    engine: Engine
    settings: Settings
    processor: JobProcessor
    rendering: PromptOptions
    system: str | None

    def __post_init__(self) -> None:
        # A mistake in the options is the job's, and would otherwise be written as every row's error.
        if (sight := self.processor.sight) is not None:
            sight.check_options("image", self.rendering.image_options)
            sight.check_options("video", self.rendering.video_options)
        Request(self.engine.runner, build_prompt([0], None), np.zeros(2, np.uint32), self.settings)
        if self.processor.tokenizer is not None and not self.rendering.continue_final_message:
            self._request(Task(0, "", {"prompt": "?"}))

    def __call__(
        self, tasks: Iterable[Task], prepare: Callable[[Task], Request] | None = None
    ) -> Generator[list[Answer], None, None]:
        """What has ended in each of the engine's steps. Several threads call `prepare`."""
        engine, scheduler, asked = self.engine, self.engine.scheduler, dict[Request, Task]()
        with contextlib.closing(Feed(engine.runner, tasks, prepare or self.prepare)) as feed:
            while asked or len(feed) or not feed.all_read:
                answers = []
                for task, outcome in feed.take(scheduler.waiting, needed=scheduler.has_vacancy, idle=not asked):
                    if isinstance(outcome, Exception):
                        answers.append(Answer(task, task.failed(outcome)))
                    else:
                        asked[engine.enqueue(outcome)] = task
                scheduler.expected = len(feed) if feed.all_read else engine.slots
                ended = engine.step()
                # It would be met again in the rows that follow, and stored as theirs.
                if scheduler.crash is not None:
                    raise scheduler.crash
                yield answers + [self._answer(asked.pop(request), request) for request in ended]
            if feed.error is not None:
                raise feed.error

    def prepare(self, task: Task, files: MediaFiles | None = None) -> Request:
        request = self._request(task, files)
        shape = 1, capacity_bucket(len(request.prompt) + request.budget)
        if self.engine.room.spare([shape], power_of_two(request.pixels)) < 0:
            raise CapacityError(
                f"{len(request.prompt)} tokens and a reply of up to {request.budget} {TOO_LARGE}; "
                "lower max_new_tokens or the pixel budgets, or set slots to overrule the memory plan"
            )
        # Pictures take a while to digest, and this is not the thread that feeds the device.
        assert len(request.contents)
        return request

    def _request(self, task: Task, files: MediaFiles | None = None) -> Request:
        prompt, fields = task.prompt(), task.fields
        check_setting("seed", seed := fields.get("seed", self.settings.seed or 0))
        settings = _settings_with(self.settings, fields)
        prepared = dataclasses.replace(self.processor, files=files or self.processor.files).prepare(
            with_system(prompt, fields.get("system"), self.system),
            options_with(self.rendering, fields),
            images=fields.get("images"),
            videos=fields.get("videos"),
        )
        return Request(self.engine.runner, prepared, task.random_key(int(seed)), settings)

    def _answer(self, task: Task, request: Request) -> Answer:
        if request.error is not None:
            return Answer(task, task.failed(request.error))
        reply, settings = request.reply, request.settings
        whole = "JSON" if settings.json_schema else "choice" if settings.choices else None
        record = task.answered(reply, with_token_ids=self.processor.tokenizer is None, whole=whole)
        return Answer(task, record, reply.cached_tokens)


def _settings_with(settings: Settings, fields: Mapping[str, Any]) -> Settings:
    """The job's settings, overruled by a row's own. Its schema or its choices take the place of either of the job's."""
    own = {name: fields[name] for name in ("max_new_tokens", *SETTING_FIELDS) if name in fields}
    if own.keys() & {"json_schema", "choices"}:
        own = {"json_schema": None, "choices": ()} | own
    try:
        return dataclasses.replace(settings, **own) if own else settings
    except InputError as error:
        hint = ". If a field is only data, name it in carry (--carry)" if own.keys() - {"max_new_tokens"} else ""
        raise InputError(f"{error}{hint}") from None
