"""Backward passes of a kernel's own. `jax.custom_vjp` would do, but it forbids forward mode."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from zoo.layers.kernels.dispatch import Result, in_place_of, with_gradient_of

# The map from operands and tangents to the results' tangents. It is `plain` for all purposes but being transposed.
_pushforward = Primitive("pushforward")
_pushforward.multiple_results = True


def with_backward(
    plain: Callable[..., Result], fast: Callable[..., Result], backward: Callable[..., Any], serves: Sequence[int]
) -> Callable[..., Result]:
    """As `with_gradient_of`, but `backward(cotangent, *operands)` gives the gradients of the arrays that it `serves`.

    If any other operand is differentiated too, all are left to `plain`.
    """
    function = jax.custom_jvp(with_gradient_of(plain, fast))

    def derivative(operands: Any, tangents: Any) -> tuple[Result, Any]:
        leaves, structure = jax.tree.flatten(operands)
        result, moving = function(*operands), _moving(tangents)
        if any(_moving(own) for index, own in enumerate(tangents) if index not in serves):
            return result, _tangent(with_gradient_of(plain, fast), operands, moving)
        # These are all that the functions below close over: a tracer must not outlive its trace.
        indices, shape = [index for index in serves if _moving(tangents[index])], jax.tree.structure(result)
        count, moved = len(leaves), list(moving)

        def push(*arrays: Any) -> list[Any]:
            own = dict(zip(moved, arrays[count:], strict=True))
            return jax.tree.leaves(_tangent(plain, jax.tree.unflatten(structure, arrays[:count]), own))

        def pull_plainly(cotangent: Any, *operands: Any) -> list[Any]:
            gradients = jax.vjp(plain, *operands)[1](cotangent)
            return [gradients[index] for index in indices]

        def pull_fast(*arrays: Any) -> list[Any]:
            gradients = dict(zip(serves, backward(*arrays), strict=True))
            return [gradients[index].astype(arrays[1 + index].dtype) for index in indices]

        def pull(cotangents: list[Any], arrays: Sequence[Any]) -> list[Any]:
            given = jax.tree.unflatten(shape, cotangents), *jax.tree.unflatten(structure, arrays)
            return in_place_of(pull_plainly, pull_fast)(*given)

        types = tuple(jax.typeof(leaf) for leaf in jax.tree.leaves(result))
        pushed = _pushforward.bind(*leaves, *moving.values(), push=push, pull=pull, operands=count, types=types)
        return result, jax.tree.unflatten(shape, pushed)

    function.defjvp(derivative, symbolic_zeros=True)
    return function


def _moving(tangents: Any) -> dict[int, Any]:
    return {index: one for index, one in enumerate(jax.tree.leaves(tangents)) if not isinstance(one, SymbolicZero)}


def _tangent(function: Callable[..., Any], operands: Any, moving: dict[int, Any]) -> Any:
    leaves, structure = jax.tree.flatten(operands)

    def of_moving(moved: dict[int, Any]) -> Any:
        return function(*jax.tree.unflatten(structure, [moved.get(index, leaf) for index, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))[1]


def _pushed(*arrays: Any, push: Callable[..., Any], **_: Any) -> Any:
    return push(*arrays)


def _transposed(cotangents: list[Any], *arrays: Any, pull: Callable[..., Any], operands: int, **_: Any) -> list[Any]:
    pulled = zip(arrays[operands:], pull(list(map(ad.instantiate_zeros, cotangents)), arrays[:operands]), strict=True)
    return [None] * operands + [gradient if ad.is_undefined_primal(tangent) else None for tangent, gradient in pulled]


def _batched(_: Any, arrays: Any, axes: Any, **params: Any) -> tuple[Any, list[int | None]]:
    if all(axis is None for axis in axes):
        return _pushforward.bind(*arrays, **params), [None] * len(params["types"])
    return jax.vmap(functools.partial(_pushed, **params), tuple(axes))(*arrays), [0] * len(params["types"])


def _differentiated(arrays: Any, tangents: Any, **params: Any) -> Any:
    return jax.jvp(functools.partial(_pushed, **params), tuple(arrays), tuple(map(ad.instantiate_zeros, tangents)))


_pushforward.def_impl(_pushed)
_pushforward.def_abstract_eval(lambda *_, types, **__: list(types))
mlir.register_lowering(_pushforward, mlir.lower_fun(_pushed, multiple_results=True))
ad.primitive_transposes[_pushforward] = _transposed
ad.primitive_jvps[_pushforward] = _differentiated
batching.fancy_primitive_batchers[_pushforward] = _batched
