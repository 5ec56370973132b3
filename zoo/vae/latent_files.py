"""Files of latents, .npy or .safetensors, and the record in them of how they were made."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.lib.format import open_memmap
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from zoo.checkpoint.tensors import read_header
from zoo.errors import InputError

SUFFIXES = (".safetensors", ".npy")
LATENTS_KEY = "latents"
RECORD_KEY, RECORD_VERSION = "zoo_latents", 2
_NPY_MARK, _LONGEST_RECORD = f"{RECORD_KEY} ".encode(), 2**20


def read_latents(file: Path, *, channels_first: bool = False) -> np.ndarray:
    """Finite float32 [batch, h, w, c]."""
    stored = _read_array(file)
    if not jnp.issubdtype(stored.dtype, jnp.floating):
        raise InputError(f"{file} holds {stored.dtype} values; save the latents as float32")
    if stored.ndim not in (3, 4) or stored.size == 0:
        raise InputError(f"{file} has shape {list(stored.shape)}; latents are [h, w, c] or [batch, h, w, c]")
    with np.errstate(over="ignore"):
        latents = np.array(stored, np.float32, ndmin=4)
    if not np.isfinite(latents).all():
        raise InputError(f"{file} contains NaN or infinity; if float16 code made it, run that in bfloat16 or float32")
    return latents.transpose(0, 2, 3, 1) if channels_first else latents


def read_record(file: Path) -> dict[str, Any] | None:
    """What `serialize` recorded, or None for a file that has no record."""
    try:
        if (text := _record_text(file)) is None:
            return None
        record = json.loads(text)
        later = record["version"] > RECORD_VERSION
    except (OSError, SafetensorError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{file} is unreadable, or has a damaged record ({error!r})") from None
    if later:
        raise InputError(f"{file} was written by a later zoo; upgrade flax-zoo")
    return dict(record)


def same_normalization(recorded: Any, expected: Mapping[str, Any] | None) -> bool:
    """Of two results of `Vae.normalization`, with None for raw latents. Devices may round them differently."""
    if recorded is None or expected is None:
        return recorded is expected
    try:
        close = all(np.allclose(recorded[key], expected[key], rtol=1e-3, atol=1e-6) for key in ("offset", "scale"))
        return close and recorded["patch"] == expected["patch"]
    except (ValueError, TypeError, KeyError):
        return False


def serialize(suffix: str, tensors: Mapping[str, np.ndarray], record: Mapping[str, Any]) -> bytes:
    """The content of a file. A .npy has no other tensor than the latents."""
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    text = json.dumps({"version": RECORD_VERSION, **record})
    if suffix.lower() == ".safetensors":
        return save(contiguous, {RECORD_KEY: text})
    content = io.BytesIO()
    np.save(content, contiguous[LATENTS_KEY])
    # The header takes no key of ours, but NumPy allows a second array, and loads only the first from a path.
    np.save(content, np.array(_NPY_MARK + text.encode()))
    return content.getvalue()


def _record_text(file: Path) -> str | None:
    if file.suffix.lower() == ".safetensors":
        with safe_open(file, "np") as opened:
            return (opened.metadata() or {}).get(RECORD_KEY)
    latents = _map_npy(file)
    with file.open("rb") as rest:
        rest.seek(latents.offset + latents.nbytes)
        _, mark, text = rest.read(_LONGEST_RECORD).partition(_NPY_MARK)
    return text.decode() if mark else None


def _read_array(file: Path) -> np.ndarray:
    if file.suffix.lower() == ".safetensors":
        tensors = read_header(file)
        if len(tensors) != 1 and LATENTS_KEY not in tensors:
            raise InputError(f"{file} must hold one tensor, or one named {LATENTS_KEY!r}; it has {list(tensors)[:8]}")
        return tensors.get(LATENTS_KEY, next(iter(tensors.values()))).read()
    if file.suffix.lower() != ".npy":
        raise InputError(f"{file} is neither .npy nor .safetensors; save the latents with numpy.save")
    return _map_npy(file)


def _map_npy(file: Path) -> np.memmap:
    try:
        # Mapping never unpickles, and never allocates what a damaged header claims.
        return open_memmap(file, mode="r")
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except Exception as error:  # NumPy passes on the errors of Python's parser, among others.
        raise InputError(f"{file} is damaged or pickled, not a plain .npy array ({error})") from None
