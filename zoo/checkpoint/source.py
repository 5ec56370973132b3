"""A checkpoint's files, from a folder or from the Hugging Face hub."""

import contextlib
import dataclasses
import glob
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from zoo.checkpoint import hub
from zoo.configs.fields import parse_json
from zoo.display import byte_size
from zoo.errors import CheckpointError

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)
TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja", "chat_template.json")
MEDIA_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
# Those of sentence-transformers.
EMBEDDING_FILES = (
    *("modules.json", "1_Pooling/config.json"),
    *("config_sentence_transformers.json", "sentence_bert_config.json"),
)
# What describes a model besides its weights. `save` writes these back.
SMALL_FILES = (
    *("config.json", "generation_config.json"),
    *(*TOKENIZER_FILES, *TEMPLATE_FILES, *MEDIA_FILES, *EMBEDDING_FILES),
)
# Older exports say how they are quantised in these alone.
MODELOPT_FILE = "hf_quant_config.json"
QUANTIZATION_FILES = (MODELOPT_FILE, "quantize_config.json")
_PROCESSOR_SECTIONS = ("image_processor", "video_processor")
_INDEXES = ("model.safetensors.index.json", "diffusion_pytorch_model.safetensors.index.json")
MAX_SMALL_FILE_BYTES = 64 * 2**20
# A checkpoint of the user's own with one of these names comes first.
_SHIPPED = {name: Path(__file__).parents[1] / "demo" / "checkpoints" / name for name in ("demo", "demo-vae")}
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_FILE = re.compile(rf"({HUB_ID.pattern})/(.+)")
_SAFE_SUFFIXES, _PICKLE_SUFFIXES = (".safetensors", ".sft"), (".ckpt", ".bin", ".pt", ".pth")


@dataclasses.dataclass(frozen=True)
class Source:
    """`folder` is local. For a hub repository it is the cached snapshot of one commit, filled by `fetch`."""

    name: str
    folder: Path
    repository: str | None = None
    commit: str | None = None
    subfolder: str = ""

    def fetch(self, names: Collection[str]) -> None:
        """Make these files available in `folder`, if they exist. An index names them, so none is a pattern."""
        if self.repository is not None and names:
            hub.download(self.repository, self.commit, self.subfolder, [glob.escape(name) for name in names])

    def small_files(self, names: Collection[str] = SMALL_FILES) -> dict[str, bytes]:
        try:
            return {name: _read_small(self.folder / name) for name in names if (self.folder / name).is_file()}
        except OSError as error:
            raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from None

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a small file that is known to be there."""
        return parse_json(self.small_files([name])[name], name)

    def gguf_hint(self) -> str:
        """For an error about a repository that may hold GGUF files, though its name does not say so."""
        with contextlib.suppress(CheckpointError):
            sizes = hub.list_files(self.repository, self.commit)[1] if self.repository else {}
            if files := sorted((size, name) for name, size in sizes.items() if name.lower().endswith(".gguf")):
                lines = (f"{self.repository}/{name}  {byte_size(size)}" for size, name in files)
                return "\n  ".join(["; give one of its GGUF files:", *lines])
        return ""

    def remote_shapes(self, file: str) -> dict[str, tuple[int, ...]] | None:
        """The shapes in a safetensors file on the hub, from its header alone; None if there is no such file."""
        if self.repository is None:
            return None
        return hub.remote_shapes(self.repository, self.commit, str(PurePosixPath(self.subfolder, file)))


def open_source(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    files: Collection[str] = SMALL_FILES,
    marker: str = "config.json",
    text_only: bool = False,
) -> Source:
    """Find a checkpoint, which must have `marker`, and fetch its `files` and its tensor index but no weights."""
    if not isinstance(model, str | os.PathLike):
        raise CheckpointError(f"a model is a hub id or a folder, not {model!r}")
    name, subfolder = os.fspath(model), (subfolder or "").strip("/")
    local = Path(name).expanduser()
    if isinstance(model, str) and name in _SHIPPED and not (local / subfolder / marker).is_file():
        local = _SHIPPED[name]
    if local.is_dir():
        if revision is not None:
            raise CheckpointError(f"revision={revision!r} applies to hub repositories, but {name} is a local folder")
        source = Source(name, local.absolute() / subfolder)
    elif local.exists():
        raise CheckpointError(f"{name} is a file; give the folder that holds config.json and the safetensors weights")
    elif isinstance(model, str) and HUB_ID.fullmatch(name):
        snapshot = _snapshot(name, hub.served_commit(name, revision), subfolder, files, text_only)
        source = Source(name, snapshot / subfolder, name, snapshot.name, subfolder)
    else:
        raise CheckpointError(f"{name} is neither a folder nor a hub id such as Qwen/Qwen3.5-0.8B")
    if not (source.folder / marker).is_file():
        if (source.folder / "run.json").is_file():
            raise CheckpointError(f"{name} is a fine-tuning run; once it ends, its result is in model/ or adapter/")
        if marker != "config.json":
            raise CheckpointError(f"{PurePosixPath(name, subfolder)} has no {marker}")
        if (source.folder / "adapter_config.json").is_file():
            raise CheckpointError(f"{name} is an adapter; load its base model, and use with_adapter or --adapter")
        if (source.folder / "model_index.json").is_file():
            # Of a diffusers pipeline, the VAE is the only part that we run.
            return open_source(model, revision=revision, subfolder=str(PurePosixPath(subfolder, "vae")), files=files)
        bare = next(source.folder.glob("*.safetensors"), None)
        hint = f"; if {bare.name} is a VAE, give that file" if bare else source.gguf_hint()
        raise CheckpointError(f"{PurePosixPath(name, subfolder)} has no config.json{hint}")
    return source


def unread_files(files: Mapping[str, bytes]) -> set[str]:
    """Those of `SMALL_FILES` that would make no difference beside these. They are kept for other tools."""
    unread = {"tokenizer.model", *(("vocab.json", "merges.txt") if "tokenizer.json" in files else ())}
    if "added_tokens_decoder" in parse_json(files.get("tokenizer_config.json", b"{}"), "tokenizer_config.json"):
        unread |= {"special_tokens_map.json", "added_tokens.json"}
    if "chat_template.json" in files:
        unread |= set(TEMPLATE_FILES) - {"chat_template.json"}
    processor = parse_json(files.get("processor_config.json", b"{}"), "processor_config.json")
    return unread | {file for file, key in zip(MEDIA_FILES, _PROCESSOR_SECTIONS, strict=False) if key in processor}


def _snapshot(repository: str, revision: str | None, subfolder: str, files: Collection[str], text_only: bool) -> Path:
    try:
        others = "*.safetensors.index.json", "model_index.json", *QUANTIZATION_FILES
        return hub.download(repository, revision, subfolder, [*files, *others])
    except CheckpointError:
        # Offline, the cache may have been filled by a tool that takes fewer files than we would keep.
        if (snapshot := hub.cached_snapshot(repository, revision)) is None:
            raise
    present = Source(repository, snapshot / subfolder).small_files(files)
    sees = not text_only and "vision_config" in parse_json(present.get("config.json", b"{}"), "config.json")
    needed = set(files) - unread_files(present) - set(EMBEDDING_FILES) - set(() if sees else MEDIA_FILES)
    return hub.download(repository, revision, subfolder, [*needed, *_INDEXES])


def open_file(model: object, *, revision: str | None = None, subfolder: str | None = None) -> Path | None:
    """The file, if `model` names one file of weights: a path, or owner/repository/path on the hub."""
    if not isinstance(model, str | os.PathLike):
        return None
    name = os.fspath(model)
    local = Path(name).expanduser()
    if local.suffix.lower() not in (*_SAFE_SUFFIXES, *_PICKLE_SUFFIXES) or local.is_dir():
        return None
    remote = isinstance(model, str) and not Path(local.parts[0]).exists()
    if remote and HUB_ID.fullmatch(name):
        # A repository may have a name such as owner/model.sft.
        return None
    on_hub = HUB_FILE.fullmatch(name) if remote else None
    if not on_hub and not local.exists():
        raise CheckpointError(f"{name} does not exist")
    if local.suffix.lower() in _PICKLE_SUFFIXES:
        raise CheckpointError(f"{name} is a pickled PyTorch file, which could run code; convert it to safetensors")
    if subfolder or (revision is not None and not on_hub):
        raise CheckpointError(f"{'subfolder' if subfolder else 'revision'} does not apply to the file {name}")
    if not on_hub:
        return local.absolute()
    beside = str(PurePosixPath(on_hub[2]).with_name("config.json"))
    commit = hub.served_commit(on_hub[1], revision)
    file = hub.download(on_hub[1], commit, "", [glob.escape(on_hub[2]), beside]) / on_hub[2]
    if not file.is_file():
        raise CheckpointError(f"{on_hub[1]} has no file {on_hub[2]}")
    return file


def _read_small(file: Path) -> bytes:
    if (size := file.stat().st_size) > MAX_SMALL_FILE_BYTES:
        raise CheckpointError(f"{file} has {size:,} bytes, more than the limit of {MAX_SMALL_FILE_BYTES:,}")
    return file.read_bytes()
