"""Writing local files so that a kill leaves nothing half done. No directory is renamed: a mounted bucket may refuse."""

import contextlib
import os
import re
import shutil
import signal
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

_STAGED = re.compile(r"\.saving-[0-9a-f]{32}")
# Another machine's locks may not be seen, so in a folder that others write to, only what has lain this long is removed.
_ABANDONED_SECONDS = 3600


def write_whole(path: str | os.PathLike[str], chunks: Iterable[bytes]) -> None:
    """Whenever the machine stops, the file is either as it was or complete."""
    target = Path(path).absolute()
    with staged(target.parent) as temporary:
        with temporary.open("wb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(target, temporary)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)


@contextlib.contextmanager
def staged(folder: Path, *, directory: bool = False) -> Iterator[Path]:
    """A hidden file or directory in `folder`, removed after the block, or after a kill by `remove_leftovers`."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".saving-{uuid.uuid4().hex}"
    try:
        path.mkdir() if directory else path.touch()
        with locked(path):
            yield path
    finally:
        with contextlib.suppress(OSError):
            remove(path)


def remove_leftovers(folder: str | os.PathLike[str], *, shared: bool = False) -> None:
    """Of writers that were killed. `shared` means that other machines may be writing to the folder."""
    for path in Path(folder).glob(".saving-*"):
        with contextlib.suppress(OSError), locked(path) as is_free:
            is_old = not shared or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS
            if is_free and is_old and _STAGED.fullmatch(path.name):
                remove(path)


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Gives False if another writer holds the file or directory. The system lets go when a process dies."""
    with contextlib.ExitStack() as held:
        is_free = True
        with contextlib.suppress(OSError):
            held.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            is_free = try_lock(descriptor)
        yield is_free


def try_lock(descriptor: int) -> bool:
    """False if another process holds the file. The lock lasts until the file is closed or the process dies."""
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        # Windows and some network disks have no such locks.
        pass
    return True


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C during the block takes effect at its end."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    pressed = []
    earlier = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)
        if pressed:
            signal.raise_signal(signal.SIGINT)
