"""The decode loop. It stays on the device for a burst of tokens, and only their ids come back to the host."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from zoo.configs.model import ModelConfig
from zoo.engine.drafts import ALLOWANCE, NO_DRAFT, Drafting, look_up
from zoo.engine.sampling import penalize, sample
from zoo.engine.settings import History, LogitsProcessor
from zoo.errors import InputError
from zoo.layers.kernels import mailbox
from zoo.layers.mesh import laid_out, mesh_of
from zoo.layers.weights import Params
from zoo.models.cache import Cache, kept_in_place, laid_out_cache
from zoo.models.computation import Computation, trace
from zoo.models.probe import Probe, Recorded
from zoo.steps.tokens import draft_step, probed_decode_step, tentative_step

# Starting a burst takes as long as several steps on a GPU. What a probe records of each step can be large.
_LONGEST_BURST, _LONGEST_PROBED_BURST = 256, 64


class Controls(NamedTuple):
    """Each row's settings, as data: [batch] unless said."""

    keys: Any  # [batch, 2]: key data
    budgets: Any  # new tokens allowed
    ending: Any  # [batch, n]: the tokens that end a row, or pause it until the host has looked, and then -1
    top_k: Any
    reals: Any  # [5, batch]: temperature, top-p, min-p, repetition penalty, presence penalty
    permitted: Any  # [1 + drafts, batch, vocab / 32]: a bit for each token that a grammar allows there, or None
    hook_arrays: list[jax.Array]
    credit: Any = None  # how many plain steps' time may yet be lost on drafts
    drafts: Any = None  # [batch, drafts]: those that `permitted` goes along
    mailbox: Any = None  # the address at which the host gives the next `permitted`, while the loop runs


class Variant(NamedTuple):
    """The settings that are part of the program."""

    logprobs: int | None
    hook: Computation | None
    drafting: Drafting | None = None


class Rows(NamedTuple):
    """The `latest` token of each row's history has been chosen, but is not yet in the cache."""

    history: History
    latest: jax.Array  # [batch]
    in_prompt: jax.Array  # [batch, vocab]
    in_reply: jax.Array  # [batch, vocab]
    active: jax.Array  # [batch]


class Tally(NamedTuple):
    """What drafting did for one token of each row: [batch]."""

    drafted: Any  # how many drafts the round had, if this is its first token
    accepted: Any  # whether the token is its draft
    credit: Any  # gained or lost


class Choice(NamedTuple):
    """One token for each row, all beginning [batch]. Log-probabilities are the model's, before any setting."""

    token_ids: jax.Array  # -1 for a row that had ended, or whose draft was wrong
    finite: jax.Array  # whether the model's logits were
    allowed: jax.Array  # whether the processor left the token a real score
    logprobs: jax.Array | None
    top_ids: jax.Array | None  # [batch, alternatives]
    top_logprobs: jax.Array | None
    recorded: Recorded | None = None  # [batch, 1, ...], of the token before
    tally: Tally | None = None


class _Progress(NamedTuple):
    step: jax.Array
    rows: Rows
    choices: Choice  # [longest burst, batch, ...]
    credit: Any
    drafts: Any
    permitted: Any

    def after(self, rows: Rows, choice: Choice) -> "_Progress":
        choices = jax.tree.map(lambda many, one: many.at[self.step].set(one), self.choices, choice)
        credit = choice.tally and self.credit + choice.tally.credit
        return _Progress(self.step + 1, rows, choices, credit, self.drafts, self.permitted)


def longest_burst(probe: Probe | None) -> int:
    return _LONGEST_PROBED_BURST if probe else _LONGEST_BURST


def trace_hook(
    processor: LogitsProcessor | None, history: History, vocab: int
) -> tuple[Computation | None, list[jax.Array]]:
    """A caller's logits processor for a history of this shape, and the arrays to call it with."""
    if processor is None:
        return None, []
    logits = jax.ShapeDtypeStruct((len(history.lengths), vocab), jnp.float32)

    def process(logits: jax.Array, history: History) -> jax.Array:
        result = processor(logits, history)
        if getattr(result, "shape", None) != logits.shape:
            raise InputError(f"logits_processor must return an array of shape {list(logits.shape)}")
        return jnp.asarray(result, jnp.float32)

    return trace("logits_processor", process, logits, history)


@functools.partial(jax.jit, static_argnums=0)
def begin(vocab: int, history: History, active: jax.Array) -> Rows:
    """All of it follows from the tokens, so between bursts the device keeps nothing of a row but its cache."""
    each_row, columns = jnp.arange(len(active)), jnp.arange(history.token_ids.shape[1])

    def among(chosen: jax.Array) -> jax.Array:
        token_ids = jnp.where(chosen, history.token_ids, vocab)
        return jnp.zeros((len(active), vocab), bool).at[each_row[:, None], token_ids].set(True, mode="drop")

    is_prompt = columns < history.prompt_lengths[:, None]
    in_reply = among(~is_prompt & (columns < history.lengths[:, None]))
    return Rows(history, history.token_ids[each_row, history.lengths - 1], among(is_prompt), in_reply, active)


@functools.partial(jax.jit, static_argnums=0)
def choose(variant: Variant, controls: Controls, rows: Rows, raw: jax.Array, accepted: Any = 0) -> tuple[Rows, Choice]:
    """The next token of each active row, from the model's logits [batch, vocab] after so many `accepted` drafts."""
    history, each_row = rows.history, jnp.arange(len(raw))
    temperature, top_p, min_p, repetition, presence = controls.reals
    logits = penalize(raw, rows.in_prompt, rows.in_reply, repetition[:, None], presence[:, None])
    if variant.hook is not None:
        logits = variant.hook(controls.hook_arrays, logits, history)
    if controls.permitted is not None:
        bits = controls.permitted[accepted][:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
        logits = jnp.where(bits.reshape(len(raw), -1)[:, : raw.shape[-1]], logits, -jnp.inf)
    generated = history.lengths - history.prompt_lengths
    keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(controls.keys, impl="threefry2x32"), generated)
    tokens = sample(keys, logits, temperature, top_k=controls.top_k, top_p=top_p, min_p=min_p)
    finite = jnp.isfinite(raw).all(axis=-1)
    allowed = finite if variant.hook is None else jnp.isfinite(logits.max(axis=-1))

    choice = Choice(jnp.where(rows.active, tokens, -1), finite, allowed, None, None, None)
    if variant.logprobs is not None:
        logprobs = jax.nn.log_softmax(raw)
        top_logprobs, top_ids = lax.top_k(logprobs, min(variant.logprobs, raw.shape[-1]))
        choice = choice._replace(logprobs=logprobs[each_row, tokens], top_ids=top_ids, top_logprobs=top_logprobs)
    token_ids = history.token_ids.at[each_row, history.lengths].set(tokens * rows.active, mode="drop")
    ends = (controls.ending == tokens[:, None]).any(axis=1) | (generated + 1 >= controls.budgets)
    history = History(token_ids, history.lengths + rows.active, history.prompt_lengths)
    in_reply = rows.in_reply.at[each_row, tokens].max(rows.active)
    rows = Rows(
        history,
        jnp.where(rows.active, tokens, rows.latest),
        rows.in_prompt,
        in_reply,
        rows.active & finite & allowed & ~ends,
    )
    # Whole on every device, because each process reads them.
    return laid_out((rows, choice), mesh_of(raw))


def burst(
    config: ModelConfig,
    variant: Variant,
    params: Params,
    cache: Cache,
    controls: Controls,
    history: History,
    active: jax.Array,
    probe: Probe | None,
    limits: jax.Array,
) -> tuple[Cache, Choice]:
    """`limits` [3] are the steps to take, the fewest active rows to go on for, and the steps that drafts may reach.

    Choices are [longest burst, batch, ...], with -1 for unused ids.
    """
    State = tuple[Cache, _Progress]

    def unfinished(state: State) -> jax.Array:
        return (state[1].step < limits[0]) & (state[1].rows.active.sum() >= limits[1])

    def worth_a_round(state: State) -> jax.Array:
        _, (_, rows, _, credit, drafts, _) = state
        has_drafts = rows.active if drafts is None else rows.active & (drafts[:, 0] != NO_DRAFT)
        return jnp.any(has_drafts) & jnp.all(~rows.active | (credit > 0))

    def with_drafts(progress: _Progress) -> _Progress:
        """The head's are dear, and are made only once a round begins."""
        if variant.drafting is None or variant.drafting.by_head:
            return progress
        return progress._replace(drafts=look_up(progress.rows.history, variant.drafting.depth))

    def step(state: State) -> State:
        cache, progress = state
        latest, active = progress.rows.latest, progress.rows.active
        logits, cache, recorded = probed_decode_step(config, params, kept_in_place(cache), latest, active, probe)
        rows, choice = choose(variant, controls._replace(permitted=progress.permitted), progress.rows, logits)
        if controls.mailbox is not None:
            rows, progress = _with_next_masks(controls.mailbox, rows, choice.token_ids, progress)
        choice = choice._replace(recorded=recorded or None, tally=variant.drafting and Tally(0, False, ALLOWANCE))
        return kept_in_place(cache), with_drafts(progress.after(rows, choice))

    def drafted_round(state: State) -> State:
        cache, progress = _round(config, variant, params, kept_in_place(state[0]), controls, state[1], limits[2])
        return kept_in_place(cache), with_drafts(progress)

    def steps_and_rounds(state: State) -> State:
        # Loops, since a conditional would copy the cache.
        state = lax.while_loop(lambda state: unfinished(state) & ~worth_a_round(state), step, state)
        return lax.while_loop(lambda state: unfinished(state) & worth_a_round(state), drafted_round, state)

    rows = begin(config.decoder.vocab_size, history, active)
    _, one = choose.eval_shape(variant, controls, rows, jax.ShapeDtypeStruct(rows.in_reply.shape, jnp.float32))
    if any(site.wanted for site in (probe or {}).values()):
        one_step = functools.partial(probed_decode_step, config, params, cache, rows.latest, rows.active)
        one = one._replace(recorded=jax.eval_shape(one_step, probe)[2])
    one = one._replace(tally=variant.drafting and Tally(rows.latest, active, controls.credit))
    blank = jax.tree.map(lambda leaf: jnp.full((longest_burst(probe), *leaf.shape), -1).astype(leaf.dtype), one)
    progress = _Progress(jnp.int32(0), rows, blank, controls.credit, controls.drafts, controls.permitted)
    progress = with_drafts(progress) if controls.drafts is None else progress
    cache, progress = lax.while_loop(unfinished, steps_and_rounds if variant.drafting else step, (cache, progress))
    return laid_out_cache(config.decoder, cache, mesh_of(params)), laid_out(progress.choices, mesh_of(params))


def _with_next_masks(address: Any, rows: Rows, token_ids: jax.Array, progress: _Progress) -> tuple[Rows, _Progress]:
    """If the host is late, the rows pause, and go on in the next burst."""
    batch, masks = len(token_ids), progress.permitted
    answer, in_time = mailbox.ask(address, progress.step + 1, token_ids + 1, batch + masks.size)
    masks = lax.bitcast_convert_type(answer[batch:], masks.dtype).reshape(masks.shape)
    return rows._replace(active=rows.active & in_time & (answer[:batch] > 0)), progress._replace(permitted=masks)


def _round(
    config: ModelConfig,
    variant: Variant,
    params: Params,
    cache: Cache,
    controls: Controls,
    start: _Progress,
    last_step: jax.Array,
) -> tuple[Cache, _Progress]:
    """One pass over each row's latest token and its drafts, and then a step for each token that plain decoding takes.

    A row goes on while the token that it draws is its draft, so drafts never change what it draws.
    """
    assert variant.drafting is not None
    (count, cost, by_head), drafts = variant.drafting, start.drafts
    if by_head:
        drafts, cache = draft_step(config, params, cache, start.rows.latest, start.rows.active, count)
    checked = start.rows.active[:, None] & (drafts != NO_DRAFT) & (start.step + 1 + jnp.arange(count) < last_step)
    drafted, token_ids = checked.sum(axis=1, dtype=jnp.int32), jnp.where(checked, drafts, 0)
    token_ids = jnp.column_stack([start.rows.latest, token_ids])
    logits, commit = tentative_step(config, params, cache, token_ids, start.rows.active + drafted)

    def judge(state: tuple[_Progress, jax.Array]) -> tuple[_Progress, jax.Array]:
        progress, going = state
        column = progress.step - start.step
        rows, choice = choose(variant, controls, progress.rows._replace(active=going), logits[:, column], column)
        right = going & (column < drafted) & (choice.token_ids == jnp.take(drafts, column, 1, mode="clip"))
        rows = rows._replace(active=jnp.where(going, rows.active, progress.rows.active))
        tally = Tally(drafted * (column == 0), right, going * (1 - jnp.float32(cost) * (column == 0)))
        return progress.after(rows, choice._replace(tally=tally)), right & rows.active

    def undecided(state: tuple[_Progress, jax.Array]) -> jax.Array:
        # The bound is never reached. Without it, one row's loop has no kernel for its condition, and as a CUDA graph
        # gave wrong results with jax 0.11.2.
        return state[1].any() & (state[0].step <= start.step + count)

    progress, _ = lax.while_loop(undecided, judge, (start, start.rows.active))
    return commit(progress.rows.history.lengths - start.rows.history.lengths), progress
