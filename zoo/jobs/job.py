"""One run of a job: pass over the rows that have a result, answer this host's share of the rest, and save."""

import contextlib
import dataclasses
import time
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from zoo.errors import JobError
from zoo.generation.scheduler import TOO_LARGE
from zoo.jobs.answering import Answerer
from zoo.jobs.jsonl import encode_line
from zoo.jobs.ledger import Ledger
from zoo.jobs.manifest import Manifest
from zoo.jobs.outputs import Output
from zoo.jobs.rows import UNWRITABLE, Record, Task, key_of, read_tasks
from zoo.jobs.summary import Summary


def answer_rows(answerer: Answerer, rows: Iterable[Any]) -> Generator[Record, None, None]:
    """Records as their rows end. Nothing is stored."""
    with contextlib.closing(Ledger()) as ledger, contextlib.closing(answerer(_met(rows, ledger))) as bursts:
        for ended in bursts:
            yield from (record for _, record in ended)


@dataclasses.dataclass
class Job:
    """`bar` is a tqdm, which counts every row of the input."""

    answerer: Answerer
    output: Output
    bar: Any
    host_index: int
    host_count: int
    retry_errors: bool
    save_every: float
    summary: Summary = dataclasses.field(default_factory=Summary)

    def run(self, rows: Iterable[Any], manifest: Manifest) -> Summary:
        began = time.monotonic()
        with contextlib.closing(Ledger()) as ledger, contextlib.closing(self.output):
            self.output.claim(manifest)
            for record, span in self.output.records():
                ledger.note(record, span)
            try:
                self._answer(self._pending(rows, ledger), ledger)
            finally:
                self.output.save()
            self.output.finish(ledger)
        self.summary.seconds = time.monotonic() - began
        return self.summary

    def _pending(self, rows: Iterable[Any], ledger: Ledger) -> Iterator[Task]:
        for task in _met(rows, ledger):
            if task.host(self.host_count) == self.host_index:
                known = ledger.result(task.id)
                changed = known is not None and known.row_hash != task.row_hash
                # These errors can be cured without changing the request, and cost nothing to meet again.
                curable = known is not None and any(cause in (known.error or "") for cause in (TOO_LARGE, UNWRITABLE))
                if known is None or (known.error is not None and (changed or curable or self.retry_errors)):
                    yield task.storable()
                    continue
                if changed:
                    raise JobError(
                        f"{task.place} (id {key_of(task.id)}) is not the row that the output has an answer to; "
                        "give it a new id, or use a new output"
                    )
                self.summary.resumed += 1
                self.summary.count(task.id, known.error, known.cut_off)
            self.bar.update()

    def _answer(self, tasks: Iterator[Task], ledger: Ledger) -> None:
        summary, saved = self.summary, time.monotonic()
        with contextlib.closing(self.answerer(tasks)) as bursts:
            for ended in bursts:
                for task, record in ended:
                    ledger.note(stored := record | {"row_hash": task.row_hash}, self.output.add(encode_line(stored)))
                    summary.count(task.id, record.get("error"), record.get("finish_reason") == "length")
                    summary.prompt_tokens += record.get("prompt_tokens", 0)
                    summary.new_tokens += record.get("new_tokens", 0)
                self.bar.set_postfix_str(f"{summary.new_tokens:,} new tokens, {summary.failed:,} failed", refresh=False)
                self.bar.update(len(ended))
                if time.monotonic() - saved >= self.save_every:
                    self.output.save()
                    saved = time.monotonic()


def _met(rows: Iterable[Any], ledger: Ledger) -> Iterator[Task]:
    for task in read_tasks(rows):
        ledger.meet(task)
        yield task
