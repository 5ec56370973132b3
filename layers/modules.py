"""From `params` to an ordinary Flax module and back, keeping whatever a user has changed in it."""

from collections.abc import Iterator
from typing import Any, cast

import jax
from flax import nnx
from jax.sharding import NamedSharding

from zoo.errors import InputError
from zoo.layers.weights import Params, Path, Replacement, nest, replacements_in

UNSAVABLE = "whose code a checkpoint cannot hold; save `nnx.state(module)` with Orbax, and build the module again"


def with_partition_specs(module: Any) -> Any:
    """Notes where each weight lies, for `nnx.get_partition_spec`."""
    for _, variable in nnx.to_flat_state(nnx.state(module)):
        if isinstance(sharding := getattr(variable.get_raw_value(), "sharding", None), NamedSharding):
            variable.set_metadata(out_sharding=tuple(sharding.spec))
    return module


def params_of(module: nnx.Module, usual: nnx.Module, containers: tuple[Path, ...] = ()) -> Params:
    """The module's arrays, and a `Replacement` for each outermost part that is built otherwise than in `usual`."""
    module = nnx.clone(module)
    module.eval()  # A pure step could not keep what a dropout or a batch norm changes.
    if shared := next(iter(nnx.find_duplicates(module)), None):
        places = " and ".join(map(_dotted, shared))
        raise InputError(f"{places} are one object, and `params` cannot tie them; use nnx.clone for a copy")
    leaves: dict[Any, Any] = {path: held.get_raw_value() for path, held in nnx.to_flat_state(nnx.state(module))}
    if described := [path for path, leaf in leaves.items() if isinstance(leaf, jax.ShapeDtypeStruct)]:
        raise InputError(f"{_dotted(described[0])} has no values; build its layer with rngs=")
    for path, part in _changed_parts(module, usual, ()):
        if path in containers:
            raise InputError(f"{_dotted(path) or 'the module'} itself was changed; a model keeps changes to its parts")
        graph, rest = nnx.graphdef(part), nnx.state(part, nnx.Not(nnx.Param))
        fixed = frozenset(cast(Path, pair[0]) for pair in nnx.to_flat_state(rest))
        leaves |= {(*path, Replacement.KEY): Replacement(graph, type(part).__name__, fixed)}
    return nest(leaves)


def _changed_parts(part: Any, usual: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if type(part) is not type(usual):
        yield path, part
        return
    (children, settings), (usual_children, usual_settings) = _contents(part), _contents(usual)
    is_changed = settings != usual_settings or children.keys() != usual_children.keys()
    inner = (
        []
        if is_changed
        else [c for key in children for c in _changed_parts(children[key], usual_children[key], (*path, key))]
    )
    # A list has numbers for keys, beside which JAX could not sort that of a replacement.
    is_in_list = any(isinstance(child, nnx.List) for _, child in inner)
    yield from [(path, part)] if is_changed or is_in_list else inner


def _contents(module: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Its submodules, and what else decides what it does: its settings, and the kinds of its variables."""
    items = dict(enumerate(module)) if isinstance(module, nnx.List) else vars(module)
    items = {key: item for key, item in items.items() if not str(key).startswith("_pytree_")}
    children = {key: item for key, item in items.items() if isinstance(item, nnx.Module)}
    rest = {key: item for key, item in items.items() if key not in children}
    return children, {key: isinstance(x, nnx.Param) if isinstance(x, nnx.Variable) else x for key, x in rest.items()}


def _dotted(path: Any) -> str:
    return ".".join(map(str, path))


def refuse_replacements(params: Params, reason: str) -> None:
    for path, replacement in replacements_in(params).items():
        raise InputError(f"{_dotted(path)} is a changed module ({replacement.name}), {reason}")
