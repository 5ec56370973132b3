"""A traced function run as several programs, so that each kind of layer compiles once.

Under one `jit`, XLA optimises every layer apart, forwards and backwards, which takes minutes for a deep model.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun

from zoo.compiling import compile_all
from zoo.models.decoder import LAYER_PROGRAM


class _Stage(NamedTuple):
    """A layer, or all that lies between two. Stages that do the same share their `function`."""

    function: Callable[..., Any]
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    # The variables that no later stage reads.
    spent: set[Any]


class Staged:
    """As `jax.jit(function)` on one device, for calls from the host. `options` go to the compiler."""

    def __init__(self, function: Callable[..., Any], device: Any, **options: Any) -> None:
        self._function, self.device, self._options = function, device, options
        self._plans: dict[Any, _Plan] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        if (key := (_context(), structure, *map(jax.typeof, leaves))) not in self._plans:
            traced = jax.make_jaxpr(self._function, return_shape=True)(*arguments)
            self._plans[key] = _Plan(*traced, jax.sharding.SingleDeviceSharding(self.device), self._options)
        return self._plans[key].run(leaves)


def _context() -> object:
    """Differs wherever `jit` would trace again, as under `use_kernels`."""
    return _nothing.trace().jaxpr


_nothing = jax.jit(lambda: None)


class _Plan:
    def __init__(self, closed: Any, results: Any, sharding: Any, options: dict[str, Any]) -> None:
        def placed(like: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding, weak_type=like.weak_type)

        self._structure, self._jaxpr = jax.tree.structure(results), closed.jaxpr
        self._constants = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
        self._stages = _stages_of(closed.jaxpr)
        kinds = {stage.function: stage.inputs for stage in self._stages}
        jit = functools.partial(jax.jit, out_shardings=sharding, compiler_options=options or None)
        lowered = (jit(function).lower(*(placed(one.aval) for one in inputs)) for function, inputs in kinds.items())
        self._programs = dict(zip(kinds, compile_all(lowered), strict=True))

    def run(self, leaves: list[Any]) -> Any:
        values = self._constants | dict(zip(self._jaxpr.invars, leaves, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [_value_of(one) if isinstance(one, Literal) else values[one] for one in atoms]

        for stage in self._stages:
            values.update(zip(stage.outputs, self._programs[stage.function]()(*read(stage.inputs)), strict=True))
            for variable in stage.spent:
                del values[variable]
        return jax.tree.unflatten(self._structure, read(self._jaxpr.outvars))


def _stages_of(jaxpr: Any) -> list[_Stage]:
    """From the last to the first, so that each stage returns only what a later one reads."""
    stages, wanted, of_layers = [], set(_variables(jaxpr.outvars)), dict[int, Callable[..., Any]]()
    for equations in reversed(list(_runs(jaxpr.eqns))):
        first, made = equations[0], [one for equation in equations for one in equation.outvars]
        if not (outputs := [one for one in made if one in wanted]) and not any(one.effects for one in equations):
            continue
        if _is_layer(first):
            inner, inputs, outputs = first.params["jaxpr"], first.invars, made
            function = of_layers.setdefault(id(inner), _named("layer", jaxpr_as_fun(inner)))
        else:
            function, inputs = _between_layers(jaxpr, equations, outputs)
        stages.append(_Stage(function, inputs, outputs, {*_variables(inputs), *outputs} - wanted))
        wanted.update(_variables(inputs))
    return stages[::-1]


def _between_layers(jaxpr: Any, equations: list[JaxprEqn], outputs: list[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """These equations as a function, and its inputs."""
    own = {one for equation in equations for one in equation.outvars}
    inputs = list(dict.fromkeys(one for each in equations for one in _variables(each.invars) if one not in own))
    names = jaxpr.debug_info.with_unknown_names()
    part = jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=equations, debug_info=names)
    return _named("between_layers", functools.partial(jax.core.eval_jaxpr, part, ())), inputs


def _runs(equations: Sequence[JaxprEqn]) -> Iterator[list[JaxprEqn]]:
    """Each layer alone. Other equations wait until a layer needs one of them, which leaves few runs of them."""
    waiting: list[JaxprEqn] = []
    made: set[Any] = set()
    for equation in equations:
        if not _is_layer(equation):
            waiting.append(equation)
            made.update(equation.outvars)
            continue
        if not made.isdisjoint(_variables(equation.invars)):
            yield waiting
            waiting, made = [], set()
        yield [equation]
    if waiting:
        yield waiting


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """For profiles and logs."""

    def run(*arrays: Any) -> Any:
        return function(*arrays)

    run.__name__ = name
    return run


def _is_layer(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == LAYER_PROGRAM


def _value_of(literal: Any) -> np.ndarray:
    return np.asarray(literal.val, literal.aval.dtype)


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [one for one in atoms if not isinstance(one, Literal)]
