"""Matrices times a few tokens each, on Hopper. Weights go from memory to the tensor cores without being stored.

A block takes some rows of one matrix, and its warps share out the columns. The order of a sum's terms is free, so
each lane feeds the tensor core whichever 16 neighbouring bytes it has read, with the same columns of a token.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zoo.configs.decoder import SWIGLU, Gating
from zoo.layers.gating import activated
from zoo.layers.kernels.threads import kernel
from zoo.layers.kernels.threads.kernel import MULTIPROCESSORS, WARP, Place, Thread, added
from zoo.layers.kernels.weight_runs import Row, place_in, readable, run_columns

# The tensor core takes 16 rows and 8 tokens, and four lanes share a row.
_ROWS, _TOKENS, _LANES = 16, 8, 4
_MOST_TOKENS = 32


class Groups(NamedTuple):
    """Expert e was picked by the first `counts[e]` choices in `members[e]`. Both are int32."""

    counts: Any
    members: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Product:
    """x [n, in] times the transpose of `matrix` [out, in] -> [n, out].

    With `picks`, the matrix is a bank [experts, out, in] and there is a result for each choice: that of choice c is
    from `x[c // top_k]`, or is left unwritten if the bank lacks its expert. `picks` is ids [choices], or their groups.
    `gated` applies SwiGLU to the two halves of a result.
    """

    x: Any
    matrix: Any
    picks: Any = None
    top_k: int = dataclasses.field(default=1, metadata={"static": True})
    gated: bool = dataclasses.field(default=False, metadata={"static": True})
    gating: Gating = dataclasses.field(default=SWIGLU, metadata={"static": True})
    out_dtype: Any = dataclasses.field(default=None, metadata={"static": True})


class _Share(NamedTuple):
    """How one product is shared among blocks."""

    tokens: int  # in one pass over the rows
    row_tiles: int
    outputs: int  # of a block, for each token
    row_blocks: int
    blocks: int


def supports(x: jax.Array, *matrices: Any) -> bool:
    return kernel.available(x, matrices) and all(
        readable(matrix) and matrix.dtype == x.dtype and matrix.shape[-1] % (_LANES * run_columns(matrix)) == 0
        for matrix in matrices
    )


def project(out_dtype: jnp.dtype, x: jax.Array, matrix: Any) -> jax.Array:
    return multiply(Product(x, matrix, out_dtype=out_dtype))[0]


@jax.jit
def multiply(*products: Product) -> list[jax.Array]:
    """All in one launch, since a launch costs as much as reading several megabytes."""
    shares = [_share(product) for product in products]
    starts = [0, *itertools.accumulate(share.blocks for share in shares)]
    steps = max(product.matrix.shape[-1] // (_LANES * run_columns(product.matrix)) for product in products)
    warps, registers = _block_size(products[0], shares[0], starts[-1], steps)

    def thin_products(thread: Thread, products: Any, _: Any, results: Any, sums: Any) -> None:
        for start, end, *job in zip(starts, starts[1:], shares, products, results, sums, strict=False):
            run = functools.partial(run_block, thread, thread.block - start, registers, *job)
            thread.when((thread.block >= start) & (thread.block < end), run)

    return kernel.launch(
        thin_products,
        blocks=starts[-1],
        warps=warps,
        inputs=products,
        outputs=[
            jax.ShapeDtypeStruct((len(one.x) * one.top_k, _out_width(one)), one.out_dtype or one.x.dtype)
            for one in products
        ],
        # Four spare floats in a row send a warp's stores to different banks.
        shared=[jax.ShapeDtypeStruct((warps, one.tokens, one.row_tiles * _ROWS + 4), jnp.float32) for one in shares],
    )[0]


def _block_size(product: Product, share: _Share, blocks: int, steps: int) -> tuple[int, int]:
    """Its warps, and the registers that a thread may hold of loads that it has started. As measured on an H200."""
    few_tokens = share.tokens <= _TOKENS
    if few_tokens and blocks > 2 * MULTIPROCESSORS:
        # Small enough that all of a layer's product is on the card at once, and no block runs alone at the end.
        return 4, 48
    if few_tokens and blocks <= MULTIPROCESSORS and steps > 8:
        return 16, 96
    return (8, 96) if steps > 4 and product.picks is None and share.row_tiles == 1 else (4, 96)


def _out_width(product: Product) -> int:
    return int(product.matrix.shape[-2]) // (2 if product.gated else 1)


def _share(product: Product) -> _Share:
    choices = len(product.x) * product.top_k
    if isinstance(product.picks, Groups):
        lots = product.matrix.shape[0]
        # Twice an expert's fair share, so that most need one pass.
        tokens = min(math.ceil(2 * choices / lots / _TOKENS) * _TOKENS, _MOST_TOKENS)
    else:
        tokens = min(choices, _MOST_TOKENS) if product.picks is None else 1
        lots = math.ceil(choices / tokens)
    # More rows read the tokens less often, as long as there are blocks enough to fill the card.
    tiles = lots * product.matrix.shape[-2] // _ROWS
    crowded = product.picks is None or tokens == _MOST_TOKENS
    row_tiles = 1 if tokens == 1 else 4 if tiles >= 4096 and crowded else 2 if tiles >= 1024 else 1
    outputs = row_tiles * _ROWS // (2 if product.gated else 1)
    row_blocks = math.ceil(_out_width(product) / outputs)
    return _Share(tokens, row_tiles, outputs, row_blocks, lots * row_blocks)


def run_block(
    thread: Thread, block: Any, registers: int, share: _Share, product: Product, results: Place, sums: Place
) -> None:
    lot, first_output = block // share.row_blocks, block % share.row_blocks * share.outputs
    picks = product.picks
    run = functools.partial(_run_pass, thread, registers, share, product, results, sums, first_output)
    if picks is None:
        run((), lot * share.tokens, results.shape[0], lambda member: member)
    elif isinstance(picks, Groups):
        count, members = picks.counts[lot].get(), picks.members[lot]

        def one_pass(index: Any, nothing: Any) -> Any:
            run((lot,), index * share.tokens, count, lambda member: members[member].get())
            thread.barrier()
            return nothing

        thread.loop((count + (share.tokens - 1)) // share.tokens, one_pass)
    else:
        expert = thread.most(picks[lot].get(), 0)
        thread.when(expert < product.matrix.shape[0], lambda: run((expert,), lot, lot + 1, lambda member: member))


def _row_index(thread: Thread, product: Product, first_output: Any, tile: Any, half: Any, row: Any) -> Any:
    """The matrix row for `row` of a tile's first or second eight. When gated, these are a gate and its partner."""
    width = _out_width(product)
    if product.gated:
        return thread.least(first_output + tile * 8 + row, width - 1) + half * width
    return thread.least(first_output + tile * _ROWS + half * 8 + row, width - 1)


def _run_pass(
    thread: Thread,
    registers: int,
    share: _Share,
    product: Product,
    results: Place,
    sums: Place,
    first_output: Any,
    expert: tuple[Any, ...],
    first: Any,
    end: Any,
    choice_of: Any,
) -> None:
    """The block's outputs for the choices `choice_of(first)`, `choice_of(first + 1)`, ..., which stop before `end`."""
    eighth, quarter = thread.lane // _LANES, thread.lane % _LANES
    rows = [
        Row(thread, product.matrix, (*expert, _row_index(thread, product, first_output, tile, half, eighth)))
        for tile in range(share.row_tiles)
        for half in range(2)
    ]
    tokens = [
        product.x[choice_of(thread.least(first + start + eighth, end - 1)) // product.top_k]
        for start in range(0, share.tokens, _TOKENS)
    ]
    scales = [row.common_scale() for row in rows]
    totals = _warp_totals(thread, product.matrix, rows, tokens, sums.shape[0], registers)
    for tile, group, half, odd in itertools.product(range(share.row_tiles), range(len(tokens)), range(2), range(2)):
        total, scale = totals[tile][group][2 * half + odd], scales[2 * tile + half]
        if (token := group * _TOKENS + odd) < share.tokens:
            place = sums[thread.warp, 2 * quarter, eighth] + (token * sums.shape[-1] + tile * _ROWS + half * 8)
            place.store([total if scale is None else total * scale], 2 * quarter + token < share.tokens)
    thread.barrier()

    warps = sums.shape[0]
    for start in range(0, share.tokens * share.outputs, warps * WARP):
        token, output = (thread.index + start) // share.outputs, (thread.index + start) % share.outputs
        own = sums[0, thread.least(token, share.tokens - 1), output + output // 8 * 8 if product.gated else output]
        value, *partner = (
            added((own + (warp * math.prod(sums.shape[1:]) + half * 8)).get() for warp in range(warps))
            for half in range(2 if product.gated else 1)
        )
        if product.gated:
            value = gated(thread, value, partner[0], product.gating)
        wanted = (token < share.tokens) & (first + token < end) & (first_output + output < results.shape[1])
        results[choice_of(thread.least(first + token, end - 1)), first_output + output].store([value], wanted)


def _warp_totals(thread: Thread, matrix: Any, rows: list[Row], tokens: list[Place], warps: int, registers: int) -> Any:
    """Over this warp's columns: the tensor core's four floats for each tile of rows and each group of tokens."""
    columns = run_columns(matrix)
    all_steps = matrix.shape[-1] // (_LANES * columns)
    steps = math.ceil(all_steps / warps)
    deepest = max(registers // (4 * len(rows) + len(tokens) * columns // 2), 1)
    depth = next(depth for depth in range(deepest, 0, -1) if steps % depth == 0 and all_steps % depth == 0)

    def several_steps(index: Any, totals: Any) -> Any:
        step = thread.warp * steps + index * depth
        run = thread.least(step, all_steps - depth) * _LANES + thread.lane % _LANES
        fetched = [[row.fetch(run, further * _LANES) for row in rows] for further in range(depth)]
        inputs = [[_pairs(matrix, token, run, further * _LANES) for token in tokens] for further in range(depth)]
        if all_steps % warps:
            inputs = jax.tree.map(lambda pair: thread.where(step < all_steps, pair, 0), inputs)
        totals = [list(of_tile) for of_tile in totals]
        for raw, groups in zip(fetched, inputs, strict=True):
            for tile, of_tile in enumerate(totals):
                upper, lower = (rows[row].widen(*raw[row]) for row in (2 * tile, 2 * tile + 1))
                for at, (group, pairs) in itertools.product(range(0, len(upper), 2), enumerate(groups)):
                    left = upper[at], lower[at], upper[at + 1], lower[at + 1]
                    of_tile[group] = thread.multiply(left, pairs[at : at + 2], of_tile[group], matrix.dtype)
        return totals

    return thread.loop(steps // depth, several_steps, [[[0.0] * 4] * len(tokens)] * (len(rows) // 2))


def _pairs(matrix: Any, token: Place, run: Any, further: int) -> list[Any]:
    """The token's numbers for run `run + further` of the matrix."""
    places = (place_in(token, matrix, run, further, eight) for eight in range(run_columns(matrix) // 8))
    return [word for place in places for word in place.words()]


def gated(thread: Thread, gate: Any, up: Any, gating: Gating) -> Any:
    gate = activated(gate, gating, thread.sigmoid)
    if (limit := gating.limit) is None:
        return gate * up
    return thread.least(gate, float(limit)) * thread.most(thread.least(up, float(limit)), -float(limit))
