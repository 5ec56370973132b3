"""From tasks to records, through the scheduler."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable, Mapping

from zoo.generation.row import Row, RowMaker
from zoo.generation.scheduler import Scheduler
from zoo.generation.settings import check_setting
from zoo.inputs.processor import Processor, PromptOptions
from zoo.jobs.rows import Record, Task


@dataclasses.dataclass(frozen=True)
class Answerer:
    """`system` opens every conversation that has no system message of its own."""

    maker: RowMaker
    processor: Processor
    rendering: PromptOptions
    system: str | None
    rows_that_fit: Callable[[int, int], int]
    slots: int | None

    def __post_init__(self) -> None:
        # A mistake in the options is the job's, and would otherwise be written as every row's error.
        if (sight := self.processor.sight) is not None:
            sight.images.with_options(**self.rendering.image_options)
            sight.videos.with_options(**self.rendering.video_options)
        if self.processor.tokenizer is not None and not self.rendering.continue_final_message:
            self._prepare(Task(0, "", {"prompt": "?"}))

    def __call__(self, tasks: Iterable[Task]) -> Generator[list[tuple[Task, Record]], None, None]:
        """What has ended since the last list, about once a second or sooner."""
        scheduler = Scheduler(self.maker, tasks, self._prepare, self.rows_that_fit, self.slots)
        with contextlib.closing(iter(scheduler)) as bursts:
            for ended in bursts:
                yield [(task, self._record(task, outcome)) for task, outcome in ended]

    def _prepare(self, task: Task) -> Row:
        prompt, request = task.prompt(), task.request
        if "max_new_tokens" in request:
            check_setting("max_new_tokens", request["max_new_tokens"])
        if self.system is not None:
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            opening = turns[0] if isinstance(turns, list | tuple) and turns else None
            if isinstance(opening, Mapping) and opening.get("role") not in ("system", "developer"):
                prompt = [{"role": "system", "content": self.system}, *turns]
        media = {name: request.get(name) for name in ("images", "videos")}
        key = task.random_key(int(self.maker.settings.seed or 0))
        return self.maker(self.processor.prepare(prompt, self.rendering, **media), key, request.get("max_new_tokens"))

    def _record(self, task: Task, outcome: Row | Exception) -> Record:
        if isinstance(outcome, Exception):
            return task.failed(outcome)
        return task.answered(
            outcome.reply(), with_token_ids=self.processor.tokenizer is None, as_json=self.maker.grammar is not None
        )
