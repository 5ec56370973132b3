"""From tasks to records, through the scheduler."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable

from zoo.generation.row import Row, RowMaker
from zoo.generation.scheduler import Scheduler
from zoo.generation.settings import check_setting
from zoo.inputs.processor import PromptOptions
from zoo.inputs.row_fields import options_with, with_system
from zoo.jobs.media import JobProcessor, MediaFiles
from zoo.jobs.rows import Record, Task


@dataclasses.dataclass(frozen=True)
class Answerer:
    """`system` opens every conversation that has no system message of its own."""

    maker: RowMaker
    processor: JobProcessor
    rendering: PromptOptions
    system: str | None
    rows_that_fit: Callable[[int, int], int]
    slots: int | None

    def __post_init__(self) -> None:
        # A mistake in the options is the job's, and would otherwise be written as every row's error.
        if (sight := self.processor.sight) is not None:
            sight.check_options("image", self.rendering.image_options)
            sight.check_options("video", self.rendering.video_options)
        if self.processor.tokenizer is not None and not self.rendering.continue_final_message:
            self.prepare(Task(0, "", {"prompt": "?"}))

    def __call__(
        self, tasks: Iterable[Task], prepare: Callable[[Task], Row] | None = None
    ) -> Generator[list[tuple[Task, Record]], None, None]:
        """What has ended since the last list, about once a second or sooner. Several threads call `prepare`."""
        scheduler = Scheduler(self.maker, tasks, prepare or self.prepare, self.rows_that_fit, self.slots)
        with contextlib.closing(iter(scheduler)) as bursts:
            for ended in bursts:
                yield [(task, self._record(task, outcome)) for task, outcome in ended]

    def prepare(self, task: Task, files: MediaFiles | None = None) -> Row:
        prompt, fields = task.prompt(), task.fields
        for name in fields.keys() & {"max_new_tokens", "seed"}:
            check_setting(name, fields[name])
        processor = dataclasses.replace(self.processor, files=files or self.processor.files)
        prepared = processor.prepare(
            with_system(prompt, fields.get("system"), self.system),
            options_with(self.rendering, fields),
            images=fields.get("images"),
            videos=fields.get("videos"),
        )
        key = task.random_key(int(fields.get("seed", self.maker.settings.seed or 0)))
        return self.maker(prepared, key, fields.get("max_new_tokens"))

    def _record(self, task: Task, outcome: Row | Exception) -> Record:
        if isinstance(outcome, Exception):
            return task.failed(outcome)
        return task.answered(
            outcome.reply(), with_token_ids=self.processor.tokenizer is None, as_json=self.maker.grammar is not None
        )
