"""From the `mesh` argument to the mesh that a model runs on."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from zoo.configs.decoder import DecoderConfig
from zoo.errors import InputError
from zoo.layers.mesh import AXES, EXPERT, TENSOR
from zoo.models.explicit import as_auto


def default_axis(config: DecoderConfig) -> str:
    return EXPERT if config.routed else TENSOR


def resolve_mesh(mesh: Mesh | str | None, axis: str) -> Mesh | None:
    """A mesh with Auto axes, or None for the default device. `axis` gets the devices by default."""
    if isinstance(mesh, Mesh):
        _check_names(mesh.axis_names)
        return as_auto(mesh)
    if mesh == "single" or (mesh is None and jax.config.jax_default_device is not None):  # type: ignore[attr-defined]
        return None
    if mesh is None or mesh == "local":
        devices = jax.devices() if mesh is None else jax.local_devices()
        return _arranged({axis: len(devices)}, devices)
    sizes = _parse(mesh)
    # A mesh as large as one host is that host's own, which gives each host a replica.
    for devices in (jax.devices(), jax.local_devices()):
        if math.prod(sizes.values()) == len(devices):
            return _arranged(sizes, devices)
    here = f" ({jax.local_device_count()} on this host)" if jax.process_count() > 1 else ""
    raise InputError(
        f'mesh="{mesh}" needs {math.prod(sizes.values())} devices, but JAX has {jax.device_count()}{here}; '
        "to use only some, pass a jax.sharding.Mesh of them"
    )


def _parse(text: Any) -> dict[str, int]:
    parts = [re.fullmatch(r"\s*(\w+)\s*=\s*([1-9]\d{0,8})\s*", part) for part in str(text).split(",")]
    if not isinstance(text, str) or not all(parts):
        raise InputError(f'mesh must be a jax.sharding.Mesh, "local", "single" or like "data=2,expert=4", not {text!r}')
    pairs = [(part[1], int(part[2])) for part in parts if part]
    _check_names([name for name, _ in pairs])
    return dict(pairs)


def _check_names(names: Sequence[str]) -> None:
    for name in names:
        if name not in AXES or names.count(name) > 1:
            raise InputError(f"the mesh's axes must be among {', '.join(AXES)}, each once, but it has {list(names)}")


def _arranged(sizes: dict[str, int], devices: Sequence[Any]) -> Mesh | None:
    if len(devices) == 1:
        return None
    return as_auto(jax.make_mesh(tuple(sizes.values()), tuple(sizes), devices=devices))
