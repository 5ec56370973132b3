"""The Hugging Face hub. Its client is imported only when it is needed."""

import concurrent.futures
import contextlib
import re
import threading
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from zoo.errors import CheckpointError

# After Ctrl-C, how long downloads get to remove their partial files.
_GRACE_SECONDS = 3.0
_COMMIT = re.compile("[0-9a-f]{40}")


def download(repository: str, revision: str | None, subfolder: str, patterns: Collection[str]) -> Path:
    """The cached snapshot of the revision, with the files that match in it."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    abandoned = threading.Event()

    class PassingBar(tqdm):
        """Shown on terminals and in notebooks only, and gone once it is done."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"leave": False, "disable": options.get("disable") or None})

        def update(self, n: float | None = 1) -> Any:
            if abandoned.is_set():
                raise KeyboardInterrupt
            return super().update(n)

    wanted = [str(PurePosixPath(subfolder, pattern)) for pattern in patterns]
    # Interrupted itself, the client would first finish every file that it has begun. So it gets a thread of its own,
    # and is stopped through its progress bars.
    thread = concurrent.futures.ThreadPoolExecutor(1, "zoo-download")
    snapshot = thread.submit(
        lambda: snapshot_download(repository, revision=revision, allow_patterns=wanted, tqdm_class=PassingBar)
    )
    thread.shutdown(wait=False)
    try:
        with _explained(repository, revision):
            return Path(snapshot.result())
    finally:
        abandoned.set()
        concurrent.futures.wait([snapshot], _GRACE_SECONDS)


def served_commit(repository: str, revision: str | None) -> str | None:
    """The commit that the revision's files come from. A mirror's index may name a later one, which it cannot list."""
    from huggingface_hub import file_exists, hf_hub_download

    # `download` meets any failure again, and explains it. Asking first fails at once where fetching would retry.
    with contextlib.suppress(Exception):
        if not _COMMIT.fullmatch(revision or "") and file_exists(repository, "config.json", revision=revision):
            return Path(hf_hub_download(repository, "config.json", revision=revision)).parent.name
    return revision


def cached_snapshot(repository: str, revision: str | None) -> Path | None:
    """Whatever it holds, and without asking the hub."""
    from huggingface_hub import errors, snapshot_download

    with contextlib.suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        return Path(snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True))
    return None


def list_files(repository: str, revision: str | None) -> tuple[Path, dict[str, int]]:
    """Where the revision's snapshot is cached, and the size of each of its files. None is fetched."""
    from huggingface_hub import RepoFile, list_repo_tree

    snapshot = download(repository, served_commit(repository, revision), "", [])
    with _explained(repository, revision):
        entries = list_repo_tree(repository, revision=snapshot.name, recursive=True)
        return snapshot, {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def remote_bytes(repository: str, revision: str | None, path: str, start: int, count: int) -> bytes:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    url = hf_hub_url(repository, path, revision=revision)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
    with _explained(repository, revision), get_session().stream("GET", url, headers=headers) as response:
        hf_raise_for_status(response)
        if response.status_code != 206:
            raise OSError("it does not serve parts of files")
        return response.read()


def remote_shapes(repository: str, revision: str | None, path: str) -> dict[str, tuple[int, ...]] | None:
    """The shapes in a safetensors file, from its header alone; None if there is no such file."""
    from huggingface_hub import errors, parse_safetensors_file_metadata

    with _explained(repository, revision):
        try:
            header = parse_safetensors_file_metadata(repository, path, revision=revision)
        except errors.EntryNotFoundError:
            return None
    return {name: tuple(tensor.shape) for name, tensor in header.tensors.items()}


@contextlib.contextmanager
def _explained(repository: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise CheckpointError(
            f"{repository} is gated: accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{repository} has no revision {revision!r}") from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(
            f"{repository} is neither a folder nor a hub repository that you can see; "
            "if it is private, run `hf auth login` or set HF_TOKEN"
        ) from None
    except Exception as error:  # The hub client passes on its HTTP library's errors, which differ by version.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise CheckpointError(f"cannot fetch {repository} from the hub: {cause}") from error
