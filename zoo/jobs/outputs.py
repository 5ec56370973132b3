"""Where results are kept: one local file that grows, or a folder of parts that never change."""

import abc
import contextlib
import io
import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from zoo.data.folders import suffix_of
from zoo.data.storage import exists, explained, file_system, is_folder, is_local, scheme_of
from zoo.errors import JobError
from zoo.files import remove_leftovers, try_lock, write_whole
from zoo.jobs.manifest import Manifest
from zoo.jobs.resuming import Ledger, Span
from zoo.jobs.rows import Record

TABLES = (".csv", ".tsv", ".parquet")
_RESUMES = "; the rows saved so far are kept, and the same job resumes from them"
_LARGEST_PART = 8 * 2**20
_PARTS_AT_ONCE = 16


class Output(abc.ABC):
    @abc.abstractmethod
    def claim(self, manifest: Manifest) -> None:
        """Get ready to write, or refuse what another job made."""

    @abc.abstractmethod
    def inspect(self) -> None:
        """Get ready to read."""

    @abc.abstractmethod
    def lines(self) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def add(self, line: bytes) -> Span: ...

    @abc.abstractmethod
    def save(self) -> None:
        """Make what was added outlive the machine."""

    @abc.abstractmethod
    def finish(self, ledger: Ledger) -> None:
        """Called once every row has a result."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def records(self) -> Iterator[tuple[Record, Span]]:
        """A line that a kill or a power cut spoilt is passed over, so its row is simply done again."""
        start = 0
        for line in self.lines():
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if line.endswith(b"\n") and isinstance(record, dict) and record.keys() >= {"id", "row_hash"}:
                yield record, Span(start, len(line))
            start += len(line)


def records_of(output: str) -> str:
    """Where a job keeps its records. A table cannot grow or be resumed from, so they lie beside it."""
    # An output that holds records itself goes on doing so, whatever it is called.
    if suffix_of(output) in TABLES and not is_folder(output) and not exists(f"{output}.job.json"):
        return f"{output}.jsonl"
    return output


def output_at(location: str, *, shared: bool = False) -> Output:
    """`shared` means that several hosts write."""
    if shared or scheme_of(location) or location.endswith(("/", os.sep)) or os.path.isdir(location):
        return Parts(location)
    return GrowingFile(location)


class GrowingFile(Output):
    """Each result is appended as it comes. The manifest lies beside the file."""

    def __init__(self, path: str) -> None:
        self._name, self._path = path, os.path.realpath(os.path.expanduser(path))
        self._manifest = f"{self._path}.job.json"
        self._file: io.FileIO | None = None
        self._size = 0

    def claim(self, manifest: Manifest) -> None:
        with explained("write", self._name):
            if os.path.exists(self._path) and not os.path.isfile(self._path):
                raise JobError(f"{self._name} is not a regular file, so a job could not resume from it")
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            self._file = io.FileIO(self._path, "a")
            if not try_lock(self._file.fileno()):
                raise JobError(f"another job is writing {self._name}")
            remove_leftovers(os.path.dirname(self._path), shared=True)
            if not os.path.getsize(self._path):
                write_whole(self._manifest, [manifest.encode()])
                return
            if upgraded := manifest.resume(self._stored_manifest(), self._name):
                write_whole(self._manifest, [upgraded.encode()])
            self._size = sum(len(line) for line in self.lines() if line.endswith(b"\n"))
            self._file.truncate(self._size)

    def inspect(self) -> None:
        with explained("read", self._name):
            os.stat(self._path)
            self._stored_manifest()

    def lines(self) -> Iterator[bytes]:
        with explained("read", self._name), open(self._path, "rb") as file:
            yield from file

    def add(self, line: bytes) -> Span:
        assert self._file is not None
        with explained("write", self._name, _RESUMES):
            try:
                written = 0
                while written < len(line):
                    written += self._file.write(line[written:])
            except OSError:
                self._file.truncate(self._size)
                raise
        self._size += len(line)
        return Span(self._size - len(line), len(line))

    def save(self) -> None:
        assert self._file is not None
        with explained("write", self._name, _RESUMES):
            os.fsync(self._file.fileno())

    def finish(self, ledger: Ledger) -> None:
        """Puts the results in the order of the rows, so that the file does not depend on how the job went."""
        end = 0
        for span in ledger.spans():
            end = end + span.size if span.start == end else -1
        if end != self._size:
            with explained("sort", self._name, _RESUMES):
                write_whole(self._path, self._read(ledger.spans()))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _read(self, spans: Iterable[Span]) -> Iterator[bytes]:
        with open(self._path, "rb") as file:
            for span in spans:
                file.seek(span.start)
                yield file.read(span.size)

    def _stored_manifest(self) -> Manifest:
        if not os.path.exists(self._manifest):
            raise JobError(f"{self._name} exists, but no {self._name}.job.json says what made it; use a new output")
        with open(self._manifest, "rb") as file:
            return Manifest.decode(file.read(), f"{self._name}.job.json")


class Parts(Output):
    """`job.json` and `part-TIME-TAG-RANDOM.jsonl`, where TAG stands for the manifest. Hosts need no other contact."""

    manifest_name, suffix = "job.json", ".jsonl"

    def __init__(self, location: str) -> None:
        self._name = location
        self._store, self._folder = file_system(location)
        self._parts: list[str] = []
        self._unsaved = bytearray()
        self._sealed: dict[str, bytes] = {}
        self._tag = ""

    def claim(self, manifest: Manifest) -> None:
        with explained("write", self._name):
            if self._store.isfile(self._folder):
                raise JobError(f"{self._name} is a file, but in a bucket or with several hosts the output is a folder")
            if is_local(self._name):
                remove_leftovers(self._folder, shared=True)
            if not self._store.exists(f"{self._folder}/{self.manifest_name}") and not self._list():
                self._put(self.manifest_name, manifest.encode())
        if upgraded := manifest.resume(self._stored_manifest(), self._name):
            with explained("write", self._name):
                self._put(self.manifest_name, upgraded.encode())
        self.inspect()

    def inspect(self) -> None:
        self._tag = self._stored_manifest().tag
        with explained("read", self._name):
            self._parts = self._list()
        # Two jobs that start at one moment can each take the manifest for their own.
        if foreign := [name for name in self._parts if f"-{self._tag}-" not in name]:
            raise JobError(f"{foreign[0]} in {self._name} was made with another model or other settings; remove it")

    def lines(self) -> Iterator[bytes]:
        with explained("read", self._name), ThreadPoolExecutor(_PARTS_AT_ONCE) as threads:
            for start in range(0, len(self._parts), _PARTS_AT_ONCE):
                paths = [f"{self._folder}/{name}" for name in self._parts[start : start + _PARTS_AT_ONCE]]
                for content in threads.map(self._store.cat_file, paths):
                    yield from io.BytesIO(content)

    def add(self, line: bytes) -> Span:
        self._unsaved += line
        if len(self._unsaved) >= _LARGEST_PART:
            self.save()
        return Span(-1, len(line))

    def save(self) -> None:
        if self._unsaved:
            self._seal(bytes(self._unsaved))
            self._unsaved = bytearray()
        # An upload that failed may have arrived, so it is repeated under its own name, which doubles no row.
        for name in list(self._sealed):
            with explained("write", self._name, _RESUMES):
                self._put(name, self._sealed[name])
            del self._sealed[name]

    def finish(self, ledger: Ledger) -> None:
        """Parts stay as they are."""

    def close(self) -> None:
        """Nothing is held open."""

    def _seal(self, content: bytes) -> None:
        self._sealed[f"part-{time.time_ns():020d}-{self._tag}-{uuid.uuid4().hex[:12]}{self.suffix}"] = content

    def _list(self) -> list[str]:
        names = []
        with contextlib.suppress(FileNotFoundError):
            names = [path.rpartition("/")[2] for path in self._store.ls(self._folder, detail=False)]
        return sorted(name for name in names if name.startswith("part-") and name.endswith(self.suffix))

    def _put(self, name: str, content: bytes) -> None:
        # An object store shows an object only once it is whole. A disk has to be made to.
        if is_local(self._name):
            write_whole(f"{self._folder}/{name}", [content])
        else:
            self._store.pipe_file(f"{self._folder}/{name}", content)

    def _stored_manifest(self) -> Manifest:
        name = f"{self._name.rstrip('/')}/{self.manifest_name}"
        with explained("read", name):
            return Manifest.decode(self._store.cat_file(f"{self._folder}/{self.manifest_name}"), name)


def read_results(output: str | os.PathLike[str]) -> Iterator[Record]:
    """One record for each id in a job's output, which may be a file or parts, finished or not."""
    stored = output_at(records_of(os.fspath(output)))
    stored.inspect()
    with contextlib.closing(Ledger()) as ledger:
        for record, span in stored.records():
            ledger.note(record, span)
        for record, span in stored.records():
            if (kept := ledger.result(record["id"])) and kept.start == span.start:
                yield record
