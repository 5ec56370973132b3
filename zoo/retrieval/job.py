"""A resumable job that embeds rows into a folder of Parquet files."""

import contextlib
import dataclasses
import io
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from zoo.data.jsonl import encode_line
from zoo.data.reader import Source
from zoo.data.storage import explained
from zoo.errors import InputError, JobError, ZooError
from zoo.inputs.cells import from_cell
from zoo.jobs.job import Summary
from zoo.jobs.manifest import Manifest
from zoo.jobs.outputs import Parts
from zoo.jobs.resuming import Ledger, Span
from zoo.jobs.rows import Record, Task, key_of, read_tasks
from zoo.models.fingerprint import digest
from zoo.retrieval.batches import checked_text
from zoo.retrieval.embedding import Embedder

# Rows are sorted by length within each window.
_WINDOW = 2048
_LARGEST_PART, _MOST_LISTED_ERRORS = 64 * 2**20, 100_000
_COLUMNS = pa.schema(
    {"id": pa.string(), "tokens": pa.int32(), "cut": pa.bool_(), "fields": pa.string(), "row_hash": pa.string()}
)


class ParquetParts(Parts):
    """Readers of Parquet pass over names that begin with an underscore, so they take the folder for one table."""

    manifest_name, suffix = "_job.json", ".parquet"

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._tables: list[Any] = []

    def records(self) -> Iterator[tuple[Record, Span]]:
        for name in self._parts:
            with explained("read", f"{self._name}/{name}"), self._store.open(f"{self._folder}/{name}") as file:
                table = parquet.read_table(file, columns=["id", "row_hash", "cut"])
            for record in table.to_pylist():
                yield record | ({"finish_reason": "length"} if record["cut"] else {}), Span(-1, 0)

    def add_vectors(self, records: list[Record], vectors: np.ndarray) -> None:
        column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        self._tables.append(pa.Table.from_pylist(records, _COLUMNS).add_column(1, "embedding", column))
        if sum(table.nbytes for table in self._tables) >= _LARGEST_PART:
            self.save()

    def save(self) -> None:
        if self._tables:
            parquet.write_table(pa.concat_tables(self._tables), content := io.BytesIO())
            self._seal(content.getvalue())
            self._tables = []
        super().save()

    def list_errors(self, host: int, lines: Sequence[bytes]) -> None:
        name = f"_errors-{host}.jsonl"
        with explained("write", self._name):
            if lines or self._store.exists(f"{self._folder}/{name}"):
                self._put(name, b"".join(lines))


@dataclasses.dataclass
class EmbeddingJob:
    """`embed` takes rows of tokens to their vectors. `bar` is a tqdm, which counts every row of the input."""

    embedder: Embedder
    embed: Callable[[Sequence[list[int]]], np.ndarray]
    source: Source
    location: str
    bar: Any
    host_index: int
    host_count: int
    save_every: float
    summary: Summary = dataclasses.field(default_factory=Summary)
    _errors: list[bytes] = dataclasses.field(default_factory=list)

    def run(self, model: Mapping[str, Any]) -> Summary:
        began = saved = time.monotonic()
        output, embedder = ParquetParts(self.location), self.embedder
        settings = {name: getattr(embedder, name) for name in ("prompt", "pooling", "dimensions", "normalize")}
        output.claim(Manifest(model, settings | {"max_tokens": embedder.frame.most} | self.source.columns.settings))
        with contextlib.closing(Ledger()) as ledger:
            for record, span in output.records():
                ledger.note(record, span)
            pending = self._pending(ledger)
            try:
                while window := list(itertools.islice(pending, _WINDOW)):
                    output.add_vectors([record for record, _ in window], self.embed([row for _, row in window]))
                    self.bar.update(len(window))
                    if time.monotonic() - saved >= self.save_every:
                        output.save()
                        saved = time.monotonic()
            finally:
                output.save()
            output.list_errors(self.host_index, self._errors)
            self.summary.left_over = ledger.count_left()
        self.summary.seconds = time.monotonic() - began
        return self.summary

    def _pending(self, ledger: Ledger) -> Iterator[tuple[Record, list[int]]]:
        """The record and the tokens of each of this host's rows that has no vector yet."""
        for read in read_tasks(self.source.rows, interpreted=False):
            # A column has one type.
            task = dataclasses.replace(read, id=str(read.id))
            ledger.meet(task)
            if task.host(self.host_count) == self.host_index and (found := self._prepared(task.storable(), ledger)):
                yield found
            else:
                self.bar.update()

    def _prepared(self, task: Task, ledger: Ledger) -> tuple[Record, list[int]] | None:
        summary, known = self.summary, ledger.result(task.id)
        try:
            text, fields = self._read(task)
            row_hash = digest(encode_line({"text": text, "fields": fields}))
            row, is_cut = ([], known.cut_off) if known else self.embedder.frame.row(text)
        except ZooError as error:
            summary.count(task.id, str(error), False)
            self._errors += [encode_line({"id": task.id, "error": str(error)})][
                : _MOST_LISTED_ERRORS - len(self._errors)
            ]
            return None
        summary.count(task.id, None, is_cut)
        if known is None:
            summary.prompt_tokens += len(row)
            return {"id": task.id, "tokens": len(row), "cut": is_cut, "fields": fields, "row_hash": row_hash}, row
        if known.row_hash.request != row_hash:
            raise JobError(
                f"{task.place} (id {key_of(task.id)}) is not the row that the output has a vector of; "
                "give it a new id, or use a new output"
            )
        summary.resumed += 1
        return None

    def _read(self, task: Task) -> tuple[str, str | None]:
        """The text after its prompt, and the row's other fields as JSON."""
        if task.error is not None:
            raise InputError(task.error)
        fields = {key: value for key, cell in task.extras.items() if (value := from_cell(cell)) is not None}
        carry = self.source.columns.only_data
        fields |= {key: from_cell(value) for key, value in task.request.items() if key in carry}
        for name in sorted({*task.request, *fields.keys() & {"image", "video", "audio", "audios"}} - carry):
            raise InputError(f'a row to embed has a "text", and its "{name}" is not read; name it in carry (--carry)')
        if "text" not in fields:
            raise InputError(f'a row to embed needs a "text", and this one has only {", ".join(fields) or "an id"}')
        text = self.embedder.prompt_named(fields.get("prompt_name")) + checked_text('"text"', fields.pop("text"))
        return text, encode_line(fields).decode().rstrip() if fields else None
