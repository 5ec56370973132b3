"""The arguments that `load` and `inspect` share."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from zoo.arguments import check_names
from zoo.checkpoint.names import NameTable
from zoo.configs.model import ModelConfig
from zoo.configs.quantization import QUANTIZE_OPTIONS, Format
from zoo.errors import InputError
from zoo.families.prefixes import Prefixes
from zoo.layers.mesh import DATA
from zoo.memory.meshes import default_axis, resolve_mesh
from zoo.memory.offload.options import Offload
from zoo.memory.placement import Placement, head_rows_of
from zoo.memory.plan import MemoryPlan, WeightSizes, Workload
from zoo.models.dtypes import resolve_dtype

PARTS = {"text": "decoder", "vision": "tower"}
_PREFIXES, _OFFLOAD, _WORKLOAD = (
    tuple(field.name for field in dataclasses.fields(group)) for group in (Prefixes, Offload, Workload)
)


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """`options` are those for language models that were given."""

    dtype: jnp.dtype
    mesh: Mesh | str | None
    options: Mapping[str, Any]

    @classmethod
    def of(cls, dtype: DTypeLike | None, mesh: Mesh | str | None = None, **options: Any) -> "Request":
        """An option that is None keeps its default."""
        check_names(options, ("quantize", "only", "lm_head_token_ids", *_PREFIXES, *_OFFLOAD, *_WORKLOAD))
        given = {name: value for name, value in options.items() if value is not None}
        for name, choices in (("quantize", tuple(QUANTIZE_OPTIONS)), ("only", tuple(PARTS))):
            if name in given and given[name] not in choices:
                raise InputError(f"{name} must be {' or '.join(map(json.dumps, choices))}, not {given[name]!r}")
        if given.get("only") == "vision" and (found := given.keys() & {"quantize", "lm_head_token_ids", *_OFFLOAD}):
            raise InputError(f'{min(found)} applies to the decoder, which only="vision" leaves out')
        return cls(resolve_dtype(dtype), mesh, given)

    @property
    def only(self) -> str | None:
        return self.options.get("only")

    @property
    def quantize(self) -> Format | None:
        return QUANTIZE_OPTIONS.get(self.options.get("quantize", ""))

    @property
    def prefixes(self) -> Prefixes:
        return Prefixes(**self._among(_PREFIXES))

    @property
    def offload(self) -> Offload:
        return Offload(**self._among(_OFFLOAD))

    def mesh_for(self, config: ModelConfig) -> Mesh | None:
        offloads = self.offload != Offload()
        mesh = resolve_mesh("single" if offloads and self.mesh is None else self.mesh, default_axis(config.decoder))
        if offloads and mesh is not None:
            raise InputError("cpu_expert_layers and disk_experts serve one device, so they do not go with a mesh")
        return mesh

    @property
    def vae_mesh(self) -> Mesh | None:
        """Pictures go to and from the host, so by default each host keeps to its own devices."""
        return resolve_mesh("local" if self.mesh is None and jax.process_count() > 1 else self.mesh, DATA)

    def refuse_for_vae(self, source: str) -> None:
        for name, value in self.options.items():
            raise InputError(f"{name}={value!r} applies to language models, and {source} is a VAE")

    def check(self, config: ModelConfig, source: str) -> None:
        if self.only == "vision" and config.vision is None:
            raise InputError(f"{source} has no vision tower")
        self.offload.check(config.decoder)
        self.mesh_for(config)
        head_rows_of(config.decoder, self.options.get("lm_head_token_ids"))
        Workload.of(config, **self._among(_WORKLOAD))

    def placement(self, config: ModelConfig, table: NameTable) -> Placement:
        """Drops from `table` the part that `only` leaves out."""
        if self.only is not None:
            table.keep(PARTS[self.only])
        rows = head_rows_of(config.decoder, self.options.get("lm_head_token_ids"))
        return Placement(config.decoder, table, self.dtype, self.quantize, self.offload, rows, self.mesh_for(config))

    def plan(self, config: ModelConfig, placement: Placement) -> MemoryPlan:
        holding = WeightSizes.of(config, self.dtype, placement.layouts, self.offload)
        return MemoryPlan.make(holding, Workload.of(config, **self._among(_WORKLOAD)))

    def _among(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name in names}
