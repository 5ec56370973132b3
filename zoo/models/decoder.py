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
from zoo.layers.layer_inputs import LayerInputs
from zoo.layers.linear import Embedding, Linear, in_float32
from zoo.layers.mesh import by_rows, laid_out, mesh_of
from zoo.layers.mixers.mixer import Lending, State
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
        self.layer_inputs = _layer_inputs(config) if config.layer_inputs else None

    def __call__(self, token_ids: ArrayLike, valid: ArrayLike | None = None) -> jax.Array:
        """[batch, length], with a mask of the real tokens -> float32 logits [batch, length, head rows]."""
        token_ids = jnp.atleast_2d(jnp.asarray(token_ids))
        valid = jnp.ones(token_ids.shape, bool) if valid is None else jnp.atleast_2d(jnp.asarray(valid, bool))
        return self.logits(self.hidden(self.embed(token_ids), jnp.stack([valid.cumsum(axis=1) - 1] * 3), valid))

    def embed(self, token_ids: jax.Array) -> jax.Array:
        return _embedded(self.config, self.embedding, self.layer_inputs, token_ids)

    def hidden(
        self, embeddings: jax.Array, positions: jax.Array, valid: jax.Array, additions: Sequence[jax.Array] = ()
    ) -> jax.Array:
        """As `forward`, without a cache."""
        config = self.config
        (x, additions, rest), span, places, _ = _begin(config, (embeddings, tuple(additions)), positions, valid, None)
        spans = _Spans(config, span, self.layer_inputs(x, rest) if self.layer_inputs else ())
        for index, block in enumerate(self.blocks):
            x, state, _ = block(x, spans[index], None, NO_TAP)
            spans.own_state(index, state)
            x = x + additions[index] if index < len(additions) else x
        return _reorder(self.norm(x).astype(x.dtype), places)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return _logits(self.config, self.embedding if self.head is None else self.head, hidden)


class Forward(NamedTuple):
    """`hidden` [batch, length, width] is after the final norm. `recorded` has what a probe wanted."""

    hidden: jax.Array
    cache: Cache | None
    recorded: Recorded


class _Spans:
    """Each layer's span in one pass, with its own input and with what it borrows."""

    def __init__(self, config: DecoderConfig, span: Span, own_inputs: Sequence[Any]) -> None:
        self._mixers, self._span, self._own_inputs = config.mixers, span, own_inputs
        self._loans: dict[str | None, Any] = {}

    def __getitem__(self, index: int) -> Span:
        borrowed = self._loans.get(getattr(self._mixers[index], "borrows", None))
        return self._span._replace(own_input=self._own_inputs[index] if self._own_inputs else None, borrowed=borrowed)

    def own_state(self, index: int, state: Any) -> State:
        """Keeps what the layer lends."""
        if not isinstance(state, Lending):
            return state
        self._loans[self._mixers[index].lends] = state.loan  # type: ignore[attr-defined]
        return state.state


def embed(config: DecoderConfig, params: Params, token_ids: jax.Array) -> jax.Array:
    """[...] -> [..., embedding width]"""
    return _look_up(config, params["embedding"], params.get("layer_inputs"), token_ids)


def unembed(config: DecoderConfig, params: Params, hidden: jax.Array) -> jax.Array:
    """As `head`, for a layer's output: the final norm comes first."""
    return head(
        config, params, bind(RmsNorm, config.width, config.norm, params=params["norm"])(hidden).astype(hidden.dtype)
    )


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
    return placed(streams, moved, inside)


def placed(streams: list[jax.Array], features: jax.Array, inside: jax.Array) -> list[jax.Array]:
    """Features [streams, ..., width] where `inside` [batch, length]. An embedding keeps any channels past those."""
    width = features.shape[-1]
    first, *others = (
        jnp.where(inside[..., None], new, streams[i][..., :width] if i < len(streams) else 0)
        for i, new in enumerate(features)
    )
    return [jnp.concatenate([first, streams[0][..., width:]], axis=-1), *others]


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
    firsts: jax.Array | None = None,
) -> Forward:
    """Run embeddings [batch, length, embedding width] at positions [3, batch, length], after what the cache holds.

    `valid` [batch, length] marks real tokens; padding may lie anywhere and touches no state. `additions[i]` is
    added to the output of layer i. Tokens past the cache's capacity are dropped, and set `cache.overflowed`.
    `probe` records and edits named values, and `programs` keeps whatever this compiles. Rows that are padded on
    the right and have no cache may pack several texts, which `firsts` marks as in `Span`.
    """
    bookkeeping = None if cache is None else dataclasses.replace(cache, layers=())
    (x, additions, rest), span, places, bookkeeping = programs.jit(_begin, static=(0,))(
        config, (embeddings, tuple(additions)), positions, valid, bookkeeping
    )
    donated = ("state",) if donate else ()
    states = []
    probe = probe or {}
    in_layers = {name for name, _ in probe} - _BETWEEN_LAYERS
    tap = ProbeTap(probe, span.starts, span.counts)
    x = first = tap("embeddings", x)
    run_block = programs.jit(_apply_block, static=(0, 1), donated=donated)
    own_inputs = config.layer_inputs and programs.jit(_own_inputs, static=(0,))(config, params["layer_inputs"], x, rest)
    spans = _Spans(config, span._replace(firsts=firsts), own_inputs or ())
    for index, block in enumerate(config.blocks):
        state = None if cache is None else cache.layers[index]
        layer, inside = params["blocks"][index], part(probe, in_layers, index)
        if isinstance(experts := experts_of(layer), OffloadedExperts | BorrowedExperts):
            others = with_experts(layer, {"gate_up": None, "down": None})
            route = programs.jit(_mix_and_route, static=(0, 1), donated=donated)
            x, state, early, normed, request = route(block, config.norm, others, x, spans[index], state, inside)
            complete = programs.jit(_complete, static=(0, 1))
            x, recorded = complete(block, config.norm, others, x, normed, spans[index], experts(*request), inside)
            recorded |= early
        else:
            with jax.named_scope(f"layer_{index}"):
                x, state, recorded = run_block(block, config.norm, layer, x, spans[index], state, inside)
        if index < len(additions):
            x += additions[index]
        states.append(spans.own_state(index, state))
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
    # A layer's own input comes after its mixer, and so leaves its state alone.
    own_inputs = [jnp.zeros((*kept.shape, block.input_width or 0), streams[0].dtype) for block in config.blocks]
    spans = _Spans(config, span, own_inputs)
    for index, (block, x) in enumerate(zip(config.blocks, streams[:-1], strict=True)):
        if reversible_tokens(block.mixer) <= before.capacity:
            state = run_block(block, config.norm, params["blocks"][index], x, spans[index], before.layers[index], {})[1]
            states[index] = spans.own_state(index, state)
    if isinstance(config, WithDraftHead):
        states[-1] = _follow(config, params, streams[0], streams[-1], span, before.layers[-2:])[-1]
    return dataclasses.replace(cache, layers=tuple(states))


def compile_forward(config: DecoderConfig, params: Params, cache: Cache, length: int, programs: Programs) -> list[Wait]:
    """Starts on the programs of a pass that donates its cache: one for each kind of layer, side by side."""
    if offloaded_experts(params):
        return []
    shape, spec = (cache.batch, length), jax.ShapeDtypeStruct
    tokens = (
        (spec((*shape, config.embedding_width), dtype_of_decoder(params)), ()),
        spec((3, *shape), jnp.int32),
        spec(shape, bool),
    )
    begin, operands = programs.jit(_begin, static=(0,)), (config, *tokens, dataclasses.replace(cache, layers=()))
    (x, *_), span, *_ = begin.eval_shape(*operands)
    run_block = programs.jit(_apply_block, static=(0, 1), donated=("state",))
    own_inputs = [block.input_width and spec((*shape, block.input_width), x.dtype) for block in config.blocks]
    spans, waits = _Spans(config, span, own_inputs), []
    for block in dict.fromkeys(config.blocks):
        index = config.blocks.index(block)
        layer: Any = block, config.norm, params["blocks"][index], x, spans[index], cache.layers[index], {}
        waits.append(compile_ahead(run_block, *layer))
        if getattr(block.mixer, "lends", None):
            spans.own_state(index, run_block.eval_shape(*layer)[1])
    return [*waits, compile_ahead(begin, *operands)]


def _layer_inputs(config: DecoderConfig) -> LayerInputs:
    assert config.layer_inputs is not None
    return LayerInputs(config.layer_inputs, len(config.blocks), config.width, config.norm)


def _own_inputs(config: DecoderConfig, params: Params, x: jax.Array, looked_up: jax.Array) -> list[jax.Array]:
    return [by_rows(one, mesh_of(params)) for one in bind(_layer_inputs, config, params=params)(x, looked_up)]


def _head(config: DecoderConfig) -> Linear:
    return Linear(config.width, config.head_rows, ("vocab", "embed"))


@jax.named_scope("head")
def _logits(config: DecoderConfig, layer: Any, hidden: jax.Array) -> jax.Array:
    """`layer` is the head, or the embedding that it is tied to."""
    if config.headless:
        raise InputError("this checkpoint has no head, so it gives no logits; an embedding model is used with embed")
    logits = layer.attend(hidden).astype(jnp.float32) if hasattr(layer, "attend") else in_float32(layer, hidden)
    logits = logits if config.logit_divisor is None else logits / config.logit_divisor
    return logits if config.logit_cap is None else jnp.tanh(logits / config.logit_cap) * config.logit_cap


@functools.partial(jax.jit, static_argnums=(0, 3))
def _apply_head(config: DecoderConfig, params: Params, hidden: jax.Array, whole: bool) -> jax.Array:
    build = (Embedding, config.vocab_size, config.width) if config.tied_head else (_head, config)
    return laid_out(_logits(config, bind(*build, params=params), hidden), mesh_of(params) if whole else None)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=0)
@jax.named_scope("embedding")
def _look_up(config: DecoderConfig, params: Params, of_layers: Params | None, token_ids: jax.Array) -> jax.Array:
    table = bind(Embedding, config.vocab_size, config.width, params=params)
    layer_inputs = of_layers and bind(_layer_inputs, config, params=of_layers)
    return by_rows(_embedded(config, table, layer_inputs, token_ids), mesh_of(params))


def _embedded(config: DecoderConfig, table: Any, layer_inputs: Any, token_ids: jax.Array) -> jax.Array:
    x = table(token_ids) if config.token_scale is None else rounded(table(token_ids) * config.token_scale)
    return x if layer_inputs is None else jnp.concatenate([x, layer_inputs.look_up(token_ids)], axis=-1)


def _reorder(tree: Any, order: jax.Array) -> Any:
    """Permutes axis 1 of leaves [batch, length, ...] by [batch, length]."""
    if order.shape[1] == 1:
        return tree
    return jax.tree.map(lambda leaf: leaf[jnp.arange(len(order))[:, None], order], tree)


def _begin(
    config: DecoderConfig, per_token: Any, positions: jax.Array, valid: jax.Array, cache: Cache | None
) -> tuple[Any, Span, jax.Array, Cache | None]:
    """Moves each row's real tokens to its front, so that layers need only know how many there are.

    `per_token` has the embeddings and the additions. It comes back with the embeddings' further channels apart.
    """
    order, places = real_first(valid)
    counts = valid.sum(axis=1, dtype=jnp.int32)
    starts = jnp.zeros_like(counts)
    if cache is not None:
        starts, room = cache.lengths, cache.capacity - cache.lengths
        overflowed, counts = cache.overflowed | (counts > room), jnp.minimum(counts, room)
        # Whole on every device, because each process checks them.
        cache = laid_out(dataclasses.replace(cache, lengths=starts + counts, overflowed=overflowed), mesh_of(cache))
    (x, rest), additions = jnp.split(per_token[0], [config.width], axis=-1), per_token[1]
    x = x if config.embedding_scale is None else rounded(x * config.embedding_scale)
    per_token = x, additions, rest if config.layer_inputs else None
    # Zeroed, because a masked weight of 0 times a NaN in the padding would still be NaN.
    per_token = jax.tree.map(lambda leaf: jnp.where(valid[..., None], leaf, 0), per_token)
    per_token, rotation = _reorder((per_token, text_rotation(config.rope, positions)), order)
    is_needed = config.looks_ahead or any(getattr(mixer, "rope", None) for mixer in config.mixers)
    own_positions = jnp.stack(_reorder(tuple(positions), order)) if is_needed else None
    return per_token, Span(starts, counts, rotation, own_positions), places, cache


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
    if isinstance(state, Lending):
        return by_rows(x, mesh), state._replace(state=laid_out_state(config.mixer, state.state, mesh)), tap.recorded
    return by_rows(x, mesh), laid_out_state(config.mixer, state, mesh), tap.recorded


# What a layer is called in a trace of `forward`, and of its gradient.
LAYER_PROGRAM = _apply_block.__name__


def _mix_and_route(
    config: BlockConfig,
    norm: NormConfig,
    params: Params,
    x: jax.Array,
    span: Span,
    state: State | None,
    probe: Probe,
) -> tuple[jax.Array, State | None, Recorded, jax.Array, tuple[jax.Array, Routing]]:
    """A layer up to its router. Last come the feed-forward's input and the experts', where padding asks for none."""
    block, tap = bind(Block, config, x.shape[-1], norm, params=params), ProbeTap(probe, span.starts, span.counts)
    if tap.watches("expert_neurons"):
        raise InputError("offloaded experts do not show expert_neurons; load the model without offloading")
    x, normed, state = block.mix(x, span, state, tap)
    routing = block.route(normed, tap)
    assert routing is not None
    wanted = jnp.where(span.valid(x.shape[1])[..., None], routing.ids, NO_EXPERT)
    return x, state, tap.recorded, normed, (block.feed_forward.experts_input(normed), routing._replace(ids=wanted))  # type: ignore[union-attr]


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
    return bind(Block, config, x.shape[-1], norm, params=params).complete(x, normed, routed, tap, span), tap.recorded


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
