"""One run of a job: pass over the rows that have a result, answer this host's share of the rest, and save."""

import contextlib
import dataclasses
import itertools
import json
import time
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import jax

from zoo.data.jsonl import encode_line
from zoo.jobs import followers
from zoo.jobs.answering import Answer, Answerer
from zoo.jobs.feed import Asked
from zoo.jobs.manifest import Manifest
from zoo.jobs.outputs import Output
from zoo.jobs.resuming import Ledger, Resumer
from zoo.jobs.row_hash import RowHash, RowHasher, request_hash
from zoo.jobs.rows import Record, Task, key_of

_LISTED_ERRORS = 5


@dataclasses.dataclass(repr=False)
class Summary:
    """Of this host's rows. The counts of rows include the `resumed` ones; tokens and seconds are this run's.

    `cut_off` answers reached their token limit. `first_errors` holds a few (id, message). `left_over` answers in
    the output, of any host, are to rows that have left the input. `cached_tokens` of the prompts were shared
    with other rows, and not computed again.
    """

    answered: int = 0
    failed: int = 0
    resumed: int = 0
    cut_off: int = 0
    prompt_tokens: int = 0
    new_tokens: int = 0
    seconds: float = 0.0
    first_errors: list[tuple[Any, str]] = dataclasses.field(default_factory=list)
    left_over: int = 0
    cached_tokens: int = 0

    @property
    def rows(self) -> int:
        return self.answered + self.failed

    @property
    def tokens_per_second(self) -> float:
        return self.new_tokens / self.seconds if self.seconds else 0.0

    def count(self, row_id: Any, error: str | None, cut_off: bool) -> None:
        if error is None:
            self.answered += 1
            self.cut_off += cut_off
        else:
            self.failed += 1
            self.first_errors = [*self.first_errors, (row_id, error)][:_LISTED_ERRORS]

    def add(self, answer: Answer) -> None:
        record = answer.record
        self.count(answer.task.id, record.get("error"), record.get("finish_reason") == "length")
        self.prompt_tokens += record.get("prompt_tokens", 0)
        self.new_tokens += record.get("new_tokens", 0)
        self.cached_tokens += answer.cached_tokens

    def __repr__(self) -> str:
        shared = f" ({self.cached_tokens:,} shared)" if self.cached_tokens else ""
        lines = [
            f"{self.rows:,} rows: {self.answered:,} answered, {self.failed:,} failed"
            + (f", {self.cut_off:,} cut off at the token limit" if self.cut_off else "")
            + (f" ({self.resumed:,} from an earlier run)" if self.resumed else ""),
            f"{self.prompt_tokens:,} prompt tokens{shared} and {self.new_tokens:,} new ones in {self.seconds:,.1f} s, "
            f"{self.tokens_per_second:,.1f} new tok/s",
            *(f"  id {key_of(row_id)}: {error}" for row_id, error in self.first_errors),
        ]
        if unlisted := self.failed - len(self.first_errors):
            lines.append(f"  and {unlisted:,} more")
        if self.left_over:
            lines.append(f"The output also keeps {self.left_over:,} answers to rows that have left the input.")
        return "\n".join(lines)


def answer_rows(answerer: Answerer, tasks: Iterable[Task]) -> Generator[Record, None, None]:
    """Records as their rows end. Nothing is stored."""
    with contextlib.closing(Ledger()) as ledger, contextlib.closing(answerer(_met(tasks, ledger))) as bursts:
        for ended in bursts:
            yield from (answer.record for answer in ended)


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
    _hashes: dict[str, RowHash] = dataclasses.field(default_factory=dict)

    def run(self, tasks: Iterable[Task], manifest: Manifest) -> Summary:
        began, runner, summary = time.monotonic(), self.answerer.engine.runner, self.summary
        with followers.alike_on_every_host(runner):
            if runner.spans_processes and jax.process_index():
                for answer in itertools.chain.from_iterable(self.answerer(followers.follow(runner, tasks))):
                    summary.add(answer)
            else:
                self._keep_output(tasks, manifest)
            # Every host returns the first one's counts, and only once the output is whole.
            for name in ("answered", "failed", "resumed", "cut_off", "left_over"):
                setattr(summary, name, followers.announce(runner, getattr(summary, name)))
        summary.seconds = time.monotonic() - began
        return summary

    def _keep_output(self, tasks: Iterable[Task], manifest: Manifest) -> None:
        runner = self.answerer.engine.runner
        with contextlib.closing(Ledger()) as ledger, contextlib.closing(self.output):
            with followers.announcing_failure(runner):
                self.output.claim(manifest)
                for record, span in self.output.records():
                    ledger.note(record, span)
            try:
                self._answer(followers.lead(runner, self._pending(tasks, ledger)), ledger)
            finally:
                self.output.save()
            with followers.announcing_failure(runner):
                self.output.finish(ledger)
            self.summary.left_over = ledger.count_left()

    def _pending(self, tasks: Iterable[Task], ledger: Ledger) -> Iterator[tuple[int, Task]]:
        """With their numbers among all the rows."""
        files, has_tools = self.answerer.processor.files, bool(self.answerer.rendering.tools)
        with contextlib.closing(Resumer(files, self.retry_errors, has_tools)) as resumer:
            for number, task in enumerate(_met(tasks, ledger)):
                if task.host(self.host_count) == self.host_index:
                    task, known = task.storable(), ledger.result(task.id)
                    if known is None or not resumer.keeps(known, task):
                        yield number, task
                        continue
                    self.summary.resumed += 1
                    self.summary.count(task.id, known.error, known.cut_off)
                self.bar.update()
            resumer.finish()

    def _prepare(self, task: Task) -> Asked:
        files = dataclasses.replace(self.answerer.processor.files, fetched={})
        hasher = RowHasher(task, files)
        # The stamp comes first, so that a file which changes meanwhile is looked at again.
        row_hash = self._hashes[key_of(task.id)] = RowHash(request_hash(task), stamp=hasher.stamp())
        asked = self.answerer.prepare(task, files)
        self._hashes[key_of(task.id)] = row_hash._replace(content=hasher.content())
        return asked

    def _answer(self, tasks: Iterator[Task], ledger: Ledger) -> None:
        summary, saved = self.summary, time.monotonic()
        with contextlib.closing(self.answerer(tasks, self._prepare)) as bursts:
            for ended in bursts:
                for answer in ended:
                    task, record, _ = answer
                    row_hash = self._hashes.pop(key_of(task.id), None) or RowHash(request_hash(task))
                    row_hash = row_hash._replace(content="") if "error" in record else row_hash
                    line = encode_line(record | {"row_hash": str(row_hash)})
                    ledger.note(json.loads(line), self.output.add(line))
                    summary.add(answer)
                self.bar.set_postfix_str(f"{summary.new_tokens:,} new tokens, {summary.failed:,} failed", refresh=False)
                self.bar.update(len(ended))
                if time.monotonic() - saved >= self.save_every:
                    self.output.save()
                    saved = time.monotonic()


def _met(tasks: Iterable[Task], ledger: Ledger) -> Iterator[Task]:
    for task in tasks:
        ledger.meet(task)
        yield task
