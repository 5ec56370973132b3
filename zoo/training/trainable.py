"""Splitting `params` into the weights that train and the rest."""

import dataclasses
import fnmatch
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from zoo.errors import InputError
from zoo.layers.adapted import Adapted
from zoo.layers.quantized import Quantized
from zoo.layers.weights import Params, leaves_of, replacements_in
from zoo.models.offloaded import offloaded_experts

Trainable = dict[str, jax.Array]
_MOST_JOINED = 2**20


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Placeholder:
    """Where the trainable weight `name` belongs, and in which type."""

    name: str
    dtype: jnp.dtype


def as_patterns(given: object, option: str) -> tuple[str, ...]:
    patterns = (given,) if isinstance(given, str) else given
    if not isinstance(patterns, list | tuple | set) or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"{option} must be a pattern or a list of them, not {given!r}")
    return tuple(sorted(patterns) if isinstance(patterns, set) else patterns)


def matching(names: Sequence[str], patterns: Sequence[str], what: str) -> set[str]:
    """The dotted names in which a pattern matches whole steps: "tower", "blocks.0.mixer", "*_norm"."""
    found: set[str] = set()
    for pattern in patterns:
        matched = {name for name in names if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matched:
            some = ", ".join(names[:: max(len(names) // 4, 1)])
            raise InputError(f"the pattern {pattern!r} matches no {what}; their names are like {some}")
        found |= matched
    return found


def partition(params: Params, *, freeze: str | Sequence[str] = ()) -> tuple[Trainable, Params]:
    """Float32 copies of the weights that train, by dotted name, and `params` with a `Placeholder` for each.

    A model with adapters trains those alone. Otherwise every weight trains, and none of those may be quantised.
    """
    if offloaded_experts(params.get("decoder", {})):
        raise InputError("offloaded experts have no gradient; load the model without them, and with quantize= instead")
    leaves, structure = jax.tree.flatten_with_path(params, is_leaf=lambda node: isinstance(node, Quantized))
    named = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    # The bias only sways a choice and the bounds were measured, and weight decay would wear both away.
    wanted = {name for name in named if not name.endswith((".choice_bias", ".bounds"))}
    wanted -= {".".join(map(str, path + own)) for path, new in replacements_in(params).items() for own in new.fixed}
    if any(isinstance(leaf, Adapted) for _, leaf in leaves_of(params)):
        wanted = {name for name in wanted if ".updates." in name}
    wanted -= matching(list(named), as_patterns(freeze, "freeze"), "weight")
    if not wanted:
        raise InputError(f"freezing {freeze!r} leaves nothing to train")
    if rounded := sorted(name for name in wanted if isinstance(named[name], Quantized)):
        raise InputError(
            f"{rounded[0]} is quantised, and cannot train; "
            "train a LoRA adapter over it (with_lora, --lora-rank), or load the model without quantising"
        )
    trainable = {name: jnp.array(leaf, jnp.float32, copy=True) for name, leaf in named.items() if name in wanted}
    rest = [Placeholder(name, leaf.dtype) if name in wanted else leaf for name, leaf in named.items()]
    return trainable, jax.tree.unflatten(structure, rest)


def combine(trainable: Trainable, frozen: Params) -> Params:
    """The inverse of `partition`."""

    def fill(node: Any) -> Any:
        return trainable[node.name].astype(node.dtype) if isinstance(node, Placeholder) else node

    return jax.tree.map(fill, frozen, is_leaf=lambda node: isinstance(node, Placeholder))


def global_norm(tree: Any) -> jax.Array:
    """Small arrays are joined first: an adapter has hundreds, and XLA would compile two kernels for each."""
    leaves = jax.tree.leaves(tree)
    small = [leaf.ravel() for leaf in leaves if leaf.size <= _MOST_JOINED]
    large = [leaf for leaf in leaves if leaf.size > _MOST_JOINED]
    return optax.tree.norm([*large, jnp.concatenate(small)] if small else large)
