"""Size, decode and prefill of Qwen3.5-35B-A3B in the formats that people download, with random weights on one GPU.

python -m benchmarks.packed          and again with ZOO_KERNELS=0

No file is read. Each matrix is rounded to the format that the published files have in its place, and a file's size is
counted from that format's bits.
"""

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from benchmarks import harness
from benchmarks.decoder import LONG, SHORT, prefill_rate, random_model, rate_at
from benchmarks.harness import Figures

# A kind's group, and the bits of a weight in its file.
KINDS = {"q4_k": (256, 4.5), "q5_k": (256, 5.5), "q6_k": (256, 6.5625), "uint4": (128, 4 + 20 / 128)}
# From a weight's path and config: the kind of each run of its rows, and where the later ones start.
Mix = Callable[[tuple[Any, ...], Any], tuple[list[str], list[int]] | None]


def q4_k_m(path: tuple[Any, ...], config: Any) -> tuple[list[str], list[int]]:
    """llama.cpp gives the head six bits, and also values and down projections in half of the layers."""
    if "blocks" not in path:
        return ["q6_k" if "head" in path else "q4_k"], []
    index, eighth = path[2], len(config.blocks) // 8
    more = "q6_k" if not eighth <= index < 7 * eighth or (index - eighth) % 3 == 2 else "q4_k"
    mixer = config.blocks[index].mixer
    if "inputs" in path:
        return ["q5_k", "q4_k"], [mixer.conv_channels]
    if "qkv" in path and more != "q4_k":
        return ["q4_k", more], [-mixer.kv_heads * mixer.head_dim]
    return [more if "down" in path else "q4_k"], []


def awq(path: tuple[Any, ...], config: Any) -> tuple[list[str], list[int]] | None:
    """Its AWQ and GPTQ releases leave all but the routed experts in 16 bits."""
    return (["uint4"], []) if "experts" in path else None


def rounded_to(kind: str, matrix: Any) -> Any:
    import jax.numpy as jnp

    from zoo.configs.quantization import Format
    from zoo.layers.packed import Terms
    from zoo.layers.quantized import WEIGHT_FORMATS, Quantized

    packed: Any = WEIGHT_FORMATS[kind]
    (*rows, columns), group, middle = matrix.shape, KINDS[kind][0], 2 ** (packed.bits - 1)
    step = 2.5 * matrix.astype(jnp.float32).std() / middle
    codes = jnp.clip(jnp.round(matrix / step) + middle, 0, 2 * middle - 1)
    ones, runs = jnp.ones((*rows, columns // group)), jnp.ones((*rows, packed.runs(columns, group)[0]))
    terms = Terms(codes, step * ones, -step * middle * ones, runs, runs, middle * runs)
    return Quantized(*packed.pack(terms, group), Format(kind, group), columns, matrix.dtype)


def in_mix(mix: Mix, args: argparse.Namespace) -> tuple[Any, float]:
    """A model without its tower, and the bytes of its file."""
    import jax
    import jax.numpy as jnp

    from zoo.layers.quantized import Quantized, Stacked, dense
    from zoo.layers.weights import leaves_of, nest

    model, leaves, size = random_model(args, "int4"), {}, 0.0
    widened, rounded = jax.jit(dense), jax.jit(rounded_to, static_argnums=0)
    for path, leaf in leaves_of(model.params["decoder"], ("decoder",)):
        if not isinstance(leaf, Quantized) or (found := mix(path, model.config.decoder)) is None:
            leaves[path] = widened(leaf)
            size += leaves[path].nbytes
            continue
        kinds, starts = found
        parts = jnp.split(widened(leaf), [start % leaf.shape[-2] for start in starts], axis=-2)
        made = jax.block_until_ready(tuple(map(rounded, kinds, parts)))
        leaves[path] = Stacked(made) if starts else made[0]
        size += sum(math.prod(part.shape) * KINDS[part.format.kind][1] / 8 for part in made)
    return dataclasses.replace(model, params=nest(leaves)), size


def speed_figures(model: Any) -> Figures:
    return {"decode, tok/s": rate_at(model, SHORT, 256), f"prefill of {LONG}, tok/s": prefill_rate(model, 3)}


def own_side(quantize: str, args: argparse.Namespace) -> Figures:
    return harness.jax_setting() | speed_figures(random_model(args, quantize))


def mix_side(mix: Mix, args: argparse.Namespace) -> Figures:
    from zoo.layers.quantized import bytes_of

    model, size = in_mix(mix, args)
    return {"file, GB": size / 1e9, "held, in files": bytes_of(model.params) / size} | speed_figures(model)


SIDES = {
    "int8": functools.partial(own_side, "int8"),
    "int4": functools.partial(own_side, "int4"),
    "Q4_K_M": functools.partial(mix_side, q4_k_m),
    "AWQ": functools.partial(mix_side, awq),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, help="keep only the first layers, for tuning")
    parser.set_defaults(preset="qwen3.5-35b-a3b")
    harness.compare(parser, SIDES, {"mixed4": functools.partial(own_side, "mixed4")})
