"""The one decoder, and the core function that text, pictures, speech and training all go through.

Each kind of layer is its own jitted function. Called directly, `forward` therefore compiles two or three small
programs however deep the model is; under a caller's `jit` it becomes part of one.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from zoo.compiling import Wait, compile_ahead
from zoo.configs.decoder import BlockConfig, DecoderConfig, NormConfig, WithDraftHead
from zoo.errors import InputError
from zoo.layers.block import Block
from zoo.layers.experts import NO_EXPERT
from zoo.layers.linear import Embedding, Linear, in_float32
from zoo.layers.mesh import by_rows, laid_out, mesh_of
from zoo.layers.mixers.mixer import State
from zoo.layers.norms import RmsNorm
from zoo.layers.rope import text_rotation
from zoo.layers.rounding import rounded
from zoo.layers.router import Routing
from zoo.layers.span import Span, real_first
from zoo.layers.taps import NO_TAP
from zoo.layers.weights import Layer, Params, bind, held_dtype
from zoo.models.cache import Cache, laid_out_state, reversible_tokens
from zoo.models.draft_head import follow
from zoo.models.offloaded import BorrowedExperts, OffloadedExperts, experts_of, offloaded_experts, with_experts
from zoo.models.probe import TOWER_VALUES, Probe, ProbeTap, Recorded, part
from zoo.models.programs import SHARED_PROGRAMS, Programs

# Probing these leaves a layer's program as it is.
_BETWEEN_LAYERS = {"embeddings", "hidden", "final_hidden", *TOWER_VALUES}


class Decoder(Layer):
    """The functions below do the same from `params`, with a cache, and bind one layer at a time."""

    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        self.embedding = Embedding(config.vocab_size, config.width)
        self.blocks = nnx.List([Block(block, config.width, config.norm) for block in config.blocks])
        self.norm = RmsNorm(config.width, config.norm)
        self.head = None if config.tied_head else _head(config)

    def __call__(self, token_ids: ArrayLike, valid: ArrayLike | None = None) -> jax.Array:
        """[batch, length], with a mask of the real tokens -> float32 logits [batch, length, head rows]."""
        token_ids = jnp.atleast_2d(jnp.asarray(token_ids))
        valid = jnp.ones(token_ids.shape, bool) if valid is None else jnp.atleast_2d(jnp.asarray(valid, bool))
        return self.logits(self.hidden(self.embedding(token_ids), jnp.stack([valid.cumsum(axis=1) - 1] * 3), valid))

    def hidden(
        self, embeddings: jax.Array, positions: jax.Array, valid: jax.Array, additions: Sequence[jax.Array] = ()
    ) -> jax.Array:
        """As `forward`, without a cache."""
        config = self.config
        (x, additions), span, places, _ = _begin(config, (embeddings, tuple(additions)), positions, valid, None)
        for index, block in enumerate(self.blocks):
            x = block(x, span, None, NO_TAP)[0]
            x = x + additions[index] if index < len(additions) else x
        return _reorder(self.norm(x).astype(x.dtype), places)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return _logits(self.config, self.embedding if self.head is None else self.head, hidden)


class Forward(NamedTuple):
    """`hidden` [batch, length, width] is after the final norm. `recorded` has what a probe wanted."""

    hidden: jax.Array
    cache: Cache | None
    recorded: Recorded


def embed(config: DecoderConfig, params: Params, token_ids: jax.Array) -> jax.Array:
    """[...] -> [..., width]"""
    return _look_up(config, params["embedding"], token_ids)


def head(config: DecoderConfig, params: Params, hidden: jax.Array, *, whole: bool = True) -> jax.Array:
    """[..., width] -> float32 logits [..., head rows]. On a mesh, `whole` gives each device all of them."""
    return _apply_head(config, params["embedding" if config.tied_head else "head"], hidden, whole)


def dtype_of_decoder(params: Params) -> jnp.dtype:
    return held_dtype(params["embedding"])


@jax.jit
def with_features(streams: list[jax.Array], features: jax.Array, row: int, first: int, count: int) -> list[jax.Array]:
    """Write features [streams, tokens, width] into one row of each stream; missing streams start as zeros."""
    batch, length, _ = streams[0].shape
    token = jnp.arange(length) - first
    inside = (jnp.arange(batch) == row)[:, None] & (token >= 0) & (token < count)
    moved = jnp.take(features, token, axis=1, mode="clip").astype(streams[0].dtype)
    return [jnp.where(inside[..., None], new, streams[i] if i < len(streams) else 0) for i, new in enumerate(moved)]


def forward(
    config: DecoderConfig,
    params: Params,
    embeddings: jax.Array,
    positions: jax.Array,
    valid: jax.Array,
    cache: Cache | None = None,
    *,
    additions: Sequence[jax.Array] = (),
    probe: Probe | None = None,
    donate: bool = False,
    programs: Programs = SHARED_PROGRAMS,
) -> Forward:
    """Run embeddings [batch, length, width] at positions [3, batch, length], after whatever the cache holds.

    `valid` [batch, length] marks real tokens; padding may lie anywhere and touches no state. `additions[i]` is
    added to the output of layer i. Tokens past the cache's capacity are dropped, and set `cache.overflowed`.
    `probe` records and edits named values, and `programs` keeps whatever this compiles.
    """
    bookkeeping = None if cache is None else dataclasses.replace(cache, layers=())
    (x, additions), span, places, bookkeeping = programs.jit(_begin, static=(0,))(
        config, (embeddings, tuple(additions)), positions, valid, bookkeeping
    )
    donated = ("state",) if donate else ()
    states = []
    probe = probe or {}
    in_layers = {name for name, _ in probe} - _BETWEEN_LAYERS
    tap = ProbeTap(probe, span.starts, span.counts)
    x = first = tap("embeddings", x)
    run_block = programs.jit(_apply_block, static=(0, 1), donated=donated)
    for index, block in enumerate(config.blocks):
        state = None if cache is None else cache.layers[index]
        layer, inside = params["blocks"][index], part(probe, in_layers, index)
        if isinstance(experts := experts_of(layer), OffloadedExperts | BorrowedExperts):
            rest = with_experts(layer, {"gate_up": None, "down": None})
            route = programs.jit(_mix_and_route, static=(0, 1), donated=donated)
            x, state, early, normed, routing = route(block, config.norm, rest, x, span, state, inside)
            complete = programs.jit(_complete, static=(0, 1))
            x, recorded = complete(block, config.norm, rest, x, normed, span, experts(normed, routing), inside)
            recorded |= early
        else:
            with jax.named_scope(f"layer_{index}"):
                x, state, recorded = run_block(block, config.norm, layer, x, span, state, inside)
        if index < len(additions):
            x += additions[index]
        states.append(state)
        tap.take(recorded, index)
        x = tap("hidden", x, index)
    if isinstance(config, WithDraftHead) and cache is not None:
        run_head = programs.jit(_follow, static=(0,), donated=donated)
        states += run_head(
            config, {name: params[name] for name in ("norm", "draft_head")}, first, x, span, cache.layers[-2:]
        )
    last = part(probe, ["final_hidden"], 0)
    hidden, recorded = programs.jit(_finish, static=(0,))(config.norm, params["norm"], x, span, places, last)
    recorded |= tap.recorded
    return Forward(hidden, bookkeeping and dataclasses.replace(bookkeeping, layers=tuple(states)), recorded)


def taken_back(
    config: DecoderConfig,
    params: Params,
    streams: Sequence[jax.Array],
    positions: jax.Array,
    kept: jax.Array,
    before: Cache,
    after: Cache,
) -> Cache:
    """The cache of a pass that went from `before` to `after`, had only its leading `kept` [batch, length] been real.

    `streams` are each layer's input and the last one's output. A state that may forget is made again from them. In one
    program with the pass, the compiler shares the layer's projections and drops the rest of it.
    """
    _, span, _, cache = _begin(config, (streams[0], ()), positions, kept, before)
    assert cache is not None
    run_block, states = SHARED_PROGRAMS.jit(_apply_block, static=(0, 1)), list(after.layers)
    for index, (block, x) in enumerate(zip(config.blocks, streams[:-1], strict=True)):
        if reversible_tokens(block.mixer) <= before.capacity:
            states[index] = run_block(block, config.norm, params["blocks"][index], x, span, before.layers[index], {})[1]
    if isinstance(config, WithDraftHead):
        states[-1] = _follow(config, params, streams[0], streams[-1], span, before.layers[-2:])[-1]
    return dataclasses.replace(cache, layers=tuple(states))


def compile_forward(config: DecoderConfig, params: Params, cache: Cache, length: int, programs: Programs) -> list[Wait]:
    """Starts on the programs of a pass that donates its cache: one for each kind of layer, side by side."""
    if offloaded_experts(params):
        return []
    shape, spec = (cache.batch, length), jax.ShapeDtypeStruct
    tokens = (
        (spec((*shape, config.width), dtype_of_decoder(params)), ()),
        spec((3, *shape), jnp.int32),
        spec(shape, bool),
    )
    begin, operands = programs.jit(_begin, static=(0,)), (config, *tokens, dataclasses.replace(cache, layers=()))
    (x, _), span, *_ = begin.eval_shape(*operands)
    run_block = programs.jit(_apply_block, static=(0, 1), donated=("state",))
    kinds = {block: index for index, block in enumerate(config.blocks)}
    layers: Any = (
        (block, config.norm, params["blocks"][i], x, span, cache.layers[i], {}) for block, i in kinds.items()
    )
    return [*(compile_ahead(run_block, *layer) for layer in layers), compile_ahead(begin, *operands)]


def _head(config: DecoderConfig) -> Linear:
    return Linear(config.width, config.head_rows, ("vocab", "embed"))


@jax.named_scope("head")
def _logits(config: DecoderConfig, layer: Any, hidden: jax.Array) -> jax.Array:
    """`layer` is the head, or the embedding that it is tied to."""
    if config.headless:
        raise InputError("this checkpoint has no head, so it gives no logits; an embedding model is used with embed")
    logits = layer.attend(hidden).astype(jnp.float32) if hasattr(layer, "attend") else in_float32(layer, hidden)
    return logits if config.logit_divisor is None else logits / config.logit_divisor


@functools.partial(jax.jit, static_argnums=(0, 3))
def _apply_head(config: DecoderConfig, params: Params, hidden: jax.Array, whole: bool) -> jax.Array:
    build = (Embedding, config.vocab_size, config.width) if config.tied_head else (_head, config)
    return laid_out(_logits(config, bind(*build, params=params), hidden), mesh_of(params) if whole else None)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=0)
@jax.named_scope("embedding")
def _look_up(config: DecoderConfig, params: Params, token_ids: jax.Array) -> jax.Array:
    return by_rows(bind(Embedding, config.vocab_size, config.width, params=params)(token_ids), mesh_of(params))


def _reorder(tree: Any, order: jax.Array) -> Any:
    """Permutes axis 1 of leaves [batch, length, ...] by [batch, length]."""
    if order.shape[1] == 1:
        return tree
    return jax.tree.map(lambda leaf: leaf[jnp.arange(len(order))[:, None], order], tree)


def _begin(
    config: DecoderConfig, per_token: Any, positions: jax.Array, valid: jax.Array, cache: Cache | None
) -> tuple[Any, Span, jax.Array, Cache | None]:
    """Moves each row's real tokens to its front, so that layers need only know how many there are."""
    order, places = real_first(valid)
    counts = valid.sum(axis=1, dtype=jnp.int32)
    starts = jnp.zeros_like(counts)
    if cache is not None:
        starts, room = cache.lengths, cache.capacity - cache.lengths
        overflowed, counts = cache.overflowed | (counts > room), jnp.minimum(counts, room)
        # Whole on every device, because each process checks them.
        cache = laid_out(dataclasses.replace(cache, lengths=starts + counts, overflowed=overflowed), mesh_of(cache))
    if config.embedding_scale is not None:
        per_token = rounded(per_token[0] * config.embedding_scale), per_token[1]
    # Zeroed, because a masked weight of 0 times a NaN in the padding would still be NaN.
    per_token = jax.tree.map(lambda leaf: jnp.where(valid[..., None], leaf, 0), per_token)
    per_token, rotation = _reorder((per_token, text_rotation(config.rope, positions)), order)
    return per_token, Span(starts, counts, rotation), places, cache


def _apply_block(
    config: BlockConfig,
    norm: NormConfig,
    params: Params,
    x: jax.Array,
    span: Span,
    state: State | None,
    probe: Probe,
) -> tuple[jax.Array, State | None, Recorded]:
    tap = ProbeTap(probe, span.starts, span.counts)
    x, state, _ = bind(Block, config, x.shape[-1], norm, params=params)(x, span, state, tap)
    if unseen := sorted({name for name, _ in probe} - tap.seen):
        raise InputError(f"a module that was put into this layer does not show {unseen[0]} to its tap")
    mesh = mesh_of(params)
    return by_rows(x, mesh), laid_out_state(config.mixer, state, mesh), tap.recorded


def _mix_and_route(
    config: BlockConfig,
    norm: NormConfig,
    params: Params,
    x: jax.Array,
    span: Span,
    state: State | None,
    probe: Probe,
) -> tuple[jax.Array, State | None, Recorded, jax.Array, Routing]:
    """A layer up to its router. The last two results are the experts' input, in which padding asks for no expert."""
    block, tap = bind(Block, config, x.shape[-1], norm, params=params), ProbeTap(probe, span.starts, span.counts)
    x, normed, state = block.mix(x, span, state, tap)
    routing = block.route(normed, tap)
    assert routing is not None
    wanted = jnp.where(span.valid(x.shape[1])[..., None], routing.ids, NO_EXPERT)
    return x, state, tap.recorded, normed, routing._replace(ids=wanted)


def _complete(
    config: BlockConfig,
    norm: NormConfig,
    params: Params,
    x: jax.Array,
    normed: jax.Array,
    span: Span,
    routed: jax.Array,
    probe: Probe,
) -> tuple[jax.Array, Recorded]:
    tap = ProbeTap(probe, span.starts, span.counts)
    return bind(Block, config, x.shape[-1], norm, params=params).complete(x, normed, routed, tap), tap.recorded


def _follow(
    config: WithDraftHead, params: Params, embeddings: jax.Array, x: jax.Array, span: Span, state: Any
) -> tuple[State, State]:
    hidden = bind(RmsNorm, config.width, config.norm, params=params["norm"])(x).astype(x.dtype)
    return follow(config, params, embeddings, hidden, span, state)


def _finish(
    norm: NormConfig, params: Params, x: jax.Array, span: Span, places: jax.Array, probe: Probe
) -> tuple[jax.Array, Recorded]:
    tap = ProbeTap(probe, span.starts, span.counts)
    return _reorder(
        tap("final_hidden", bind(RmsNorm, x.shape[-1], norm, params=params)(x).astype(x.dtype)), places
    ), tap.recorded
