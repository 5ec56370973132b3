"""Turning one file, or each file of a folder, into another. In a folder, one bad file does not stop the rest."""

import contextlib
import errno
import os
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from tqdm.auto import tqdm

from zoo.data.folders import files_in, other_kinds, suffix_of
from zoo.errors import InputError, ZooError
from zoo.files import remove_leftovers, write_whole

# These say that one name cannot be written. Any other failure is the disk's.
_BAD_NAME = (errno.ENAMETOOLONG, errno.EISDIR, errno.EINVAL, errno.EILSEQ)


class WriteError(InputError):
    """Ends a folder's job too, since a full or read-only disk would fail every later file."""


class FileJob:
    """`pairs` has each source with its target. A folder's layout is mirrored, with `suffix` on every target."""

    def __init__(self, source: Path, target: Path, wanted: Collection[str], suffix: str, *, overwrite: bool) -> None:
        self.is_folder, self.overwrite = source.is_dir(), overwrite
        self._counts: Counter[str] = Counter()
        self._owners: dict[Path, Path] = {}
        self._passed_over: list[str] = []
        self.pairs = [(source, target)]
        if self.is_folder:
            if target.exists() and not target.is_dir():
                raise InputError(f"{source} is a folder, so OUT must be one too, but {target} is a file")
            every = files_in(str(source))
            files = [source / file for file in every if suffix_of(file) in wanted]
            # Results may lie among their sources.
            self._passed_over = [file for file in every if suffix_of(file) not in (*wanted, suffix)]
            self.pairs = [(file, target / file.relative_to(source).with_suffix(suffix)) for file in files]
            if not files:
                raise InputError(f"{source} has no file that ends in {', '.join(wanted)}")
        elif not source.exists():
            raise InputError(f"cannot read {source}: there is no such file or folder")

    def claim(self, source: Path, target: Path) -> bool:
        """Whether `target` is still to be written. Only in a folder does an existing file count as done."""
        if (owner := self._owners.setdefault(target, source)) != source:
            raise InputError(f"{source} and {owner} would both become {target}; rename one")
        if not self.is_folder:
            self._check_free(target)
        return self.overwrite or not os.path.lexists(target)

    def write(self, target: Path, content: bytes) -> None:
        """The file appears whole or not at all."""
        # Again, because loading and computing take a while.
        self._check_free(target)
        try:
            write_whole(target, [content])
        except OSError as error:
            kind = InputError if error.errno in _BAD_NAME else WriteError
            raise kind(f"cannot write {target}: {error.strerror or error}") from None
        if not self.is_folder:
            print(target)

    @contextlib.contextmanager
    def running(self, description: str) -> Iterator[None]:
        """Shows a folder's progress, then its summary, which is an error if any file failed."""
        for folder in {target.parent for _, target in self.pairs}:
            remove_leftovers(folder, shared=True)
        hidden = None if self.is_folder else True
        with tqdm(desc=description, total=len(self.pairs), unit="file", leave=False, disable=hidden) as self._bar:
            yield
        summary = ", ".join(f"{self._counts[outcome]} {outcome}" for outcome in ("written", "already done", "failed"))
        if self._passed_over:
            summary += f"; {other_kinds(self._passed_over)}"
        if self._counts["failed"]:
            raise InputError(summary)
        if self.is_folder:
            print(summary)

    @contextlib.contextmanager
    def attempt(self, source: Path) -> Iterator[None]:
        """In a folder, an error in the block is reported and counted as this source's."""
        try:
            yield
        except ZooError as error:
            if not self.is_folder or isinstance(error, WriteError):
                raise
            tqdm.write(f"zoo: {error}" if str(source) in str(error) else f"zoo: {source}: {error}", file=sys.stderr)
            self._count("failed")

    def finish(self, *, written: bool) -> None:
        self._count("written" if written else "already done")

    def _count(self, outcome: str) -> None:
        self._counts[outcome] += 1
        self._bar.update()

    def _check_free(self, target: Path) -> None:
        if not self.overwrite and os.path.lexists(target):
            raise InputError(f"{target} exists; choose another name, or add --overwrite")
