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
from zoo.inputs.messages import as_sources
from zoo.inputs.processor import PromptOptions
from zoo.inputs.prompt import build_prompt
from zoo.inputs.row_fields import options_with, with_system
from zoo.jobs.feed import Asked, Feed
from zoo.jobs.media import JobProcessor, MediaFiles
from zoo.jobs.rows import SETTING_FIELDS, Record, Task
from zoo.speech import Cut, Transcriber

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
    transcriber: Transcriber

    def __post_init__(self) -> None:
        # A mistake in the options is the job's, and would otherwise be written as every row's error.
        self.processor.check_options(self.rendering)
        if self.transcriber != Transcriber():
            Transcriber.check(self.processor)
        Request(self.engine.runner, build_prompt([0], None), np.zeros(2, np.uint32), self.settings)
        if self.processor.tokenizer is not None and not self.rendering.continue_final_message:
            self._ask(Task(0, "", {"prompt": "" if self.processor.takes("audio") else "?"}))

    def __call__(
        self, tasks: Iterable[Task], prepare: Callable[[Task], Asked] | None = None
    ) -> Generator[list[Answer], None, None]:
        """What has ended in each of the engine's steps. Several threads call `prepare`."""
        engine, scheduler, asked = self.engine, self.engine.scheduler, dict[Request, tuple[Task, Asked]]()
        with contextlib.closing(Feed(engine.runner, tasks, prepare or self.prepare)) as feed:
            while asked or len(feed) or not feed.all_read:
                answers = []
                for task, outcome in feed.take(scheduler.waiting, needed=scheduler.has_vacancy, idle=not asked):
                    if isinstance(outcome, Exception):
                        answers.append(Answer(task, task.failed(outcome)))
                    else:
                        asked |= dict.fromkeys(map(engine.enqueue, outcome.requests), (task, outcome))
                scheduler.expected = len(feed) if feed.all_read else engine.slots
                ended = engine.step()
                # It would be met again in the rows that follow, and stored as theirs.
                if scheduler.crash is not None:
                    raise scheduler.crash
                for task, outcome in map(asked.pop, ended):
                    if not any(request in asked for request in outcome.requests):
                        answers.append(self._answer(task, outcome))
                yield answers
            if feed.error is not None:
                raise feed.error

    def prepare(self, task: Task, files: MediaFiles | None = None) -> Asked:
        asked = self._ask(task, files)
        for request in asked.requests:
            if not self.engine.room.holds(len(request.prompt) + request.budget, request.pixels):
                raise CapacityError(
                    f"{len(request.prompt)} tokens and a reply of up to {request.budget} {TOO_LARGE}; "
                    "lower max_new_tokens or the pixel budgets, or set slots to overrule the memory plan"
                )
            # Pictures take a while to digest, and this is not the thread that feeds the device.
            assert len(request.contents)
        return asked

    def _ask(self, task: Task, files: MediaFiles | None = None) -> Asked:
        fields = task.fields
        is_recording = "audios" in fields and not (task.error or fields.keys() & {"prompt", "messages"})
        prompt = None if is_recording else task.prompt()
        check_setting("seed", seed := fields.get("seed", self.settings.seed or 0))
        settings, options = _settings_with(self.settings, fields), options_with(self.rendering, fields)
        processor = dataclasses.replace(self.processor, files=files or self.processor.files)
        if cut := self._cut(processor, fields, options) if is_recording else None:
            prompts = cut.prompts
        elif "language" in fields and processor.takes("audio"):
            raise InputError('a row\'s "language" is read only without a prompt. If it is only data, name it in carry')
        else:
            media = {name: fields.get(name) for name in ("images", "videos", "audios")}
            prompts = [processor.prepare(with_system(prompt, fields.get("system"), self.system), options, **media)]
        key = task.random_key(int(seed))
        return Asked([Request(self.engine.runner, one, key, settings) for one in prompts], cut)

    def _cut(self, processor: JobProcessor, fields: Mapping[str, Any], options: PromptOptions) -> Cut:
        sources = as_sources(fields["audios"], "audio")
        if len(sources) != 1 or fields.keys() & {"images", "videos"}:
            raise InputError("a row without a prompt is transcribed, and so takes one recording and nothing else")
        transcriber = dataclasses.replace(self.transcriber, language=fields.get("language", self.transcriber.language))
        with contextlib.ExitStack() as opened:
            source = processor.files.open(sources[0], opened)
            return transcriber.cut(processor, source, fields.get("system", self.system), options)

    def _answer(self, task: Task, asked: Asked) -> Answer:
        if error := next((request.error for request in asked.requests if request.error is not None), None):
            return Answer(task, task.failed(error))
        replies, settings = [request.reply for request in asked.requests], asked.requests[0].settings
        if asked.cut is not None:
            record = task.transcribed(asked.cut.joined(replies), replies)
        else:
            whole = "JSON" if settings.json_schema else "choice" if settings.choices else None
            with_ids, with_calls = self.processor.tokenizer is None, asked.requests[0].prompt.toolbox is not None
            record = task.answered(replies[0], with_token_ids=with_ids, whole=whole, with_calls=with_calls)
        return Answer(task, record, sum(reply.cached_tokens for reply in replies))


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
