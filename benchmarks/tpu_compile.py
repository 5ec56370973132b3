"""Compiles for TPUs that are not there, and prints each program's memory on one chip. Nothing runs.

The decoder's programs also get the compiler's count of operations or bytes, beside what the model needs. These are no
timings: the compiler counts a loop's body once, and a kernel as the kernel declares itself.

It needs `jax[tpu]`, best in an environment of its own, and an empty network namespace, because libtpu would
otherwise ask a cloud metadata server where it is:

unshare --net --map-root-user python -m benchmarks.tpu_compile
unshare --net --map-root-user python -m benchmarks.tpu_compile --slices v6e-8 --parts training
"""

import argparse
import functools
import os
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from benchmarks import harness
from zoo.encoders.grid import Tower
from zoo.inputs.buckets import default_chunk

# Topology, chips, and bytes of memory on each.
SLICES = {"v5e-8": ("v5e:2x4", 8, 15.75 * 2**30), "v6e-4": ("v6e:2x2", 4, 31.25 * 2**30)}
SLICES["v6e-8"] = "v6e:2x4", 8, 31.25 * 2**30
BATCH, LENGTH = 8, 4096
# Tunnel stubs that Linux can put in every new namespace.
_ALWAYS_THERE = "sit", "tunl", "gre", "erspan", "ip6", "ip_vti"


class Program(NamedTuple):
    """`needs` is for all chips together, by the names of the compiler's counts."""

    label: str
    function: Callable[..., Any]
    operands: tuple[Any, ...]
    donated: tuple[int, ...] = ()
    needs: Mapping[str, float] = {}


def described_params(module: Any, mesh: Any) -> Any:
    import jax.numpy as jnp

    from zoo.layers.quantized import layout
    from zoo.layers.weights import dtype_of, nest, shape_of, weights_of
    from zoo.models.placing import on_mesh, split_axis

    return nest(
        {
            path: on_mesh(
                mesh, split_axis(path, weight), layout(shape_of(weight), None, dtype_of(weight, jnp.bfloat16))
            )
            for path, weight in weights_of(module).items()
        }
    )


def whole(mesh: Any, tree: Any) -> Any:
    """Descriptions of these arrays, on every chip."""
    import jax

    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


def weights_used(config: Any, params: Any, tokens: int) -> float:
    """How many a pass over these tokens multiplies by in the layers, if no two choose the same expert."""
    import jax

    def used(index: int, path: Any) -> float:
        moe = config.routed_layers.get(index)
        return min(tokens * moe.top_k / moe.experts, 1) if "['experts']" in jax.tree_util.keystr(path) else 1

    blocks = params["decoder"]["blocks"]
    return sum(leaf.size * used(path[0].key, path) for path, leaf in jax.tree.leaves_with_path(blocks))


def decoder_programs(mesh: Any, layers: int | None) -> Iterator[Program]:
    """What `generate` runs for 8 prompts of 4,096 tokens, but with a whole prefill chunk as one program."""
    import jax.numpy as jnp
    import numpy as np

    from zoo.engine import loop
    from zoo.engine.settings import History
    from zoo.inputs.batch import Inputs
    from zoo.language_model import LanguageModel
    from zoo.layers.quantized import bytes_of
    from zoo.memory.footprint import cache_layout
    from zoo.steps import tokens as steps

    config = harness.preset("qwen3.5-35b-a3b", layers)
    params = described_params(LanguageModel(config), mesh)
    cache = cache_layout(config.decoder, BATCH, 2 * LENGTH, jnp.dtype("bfloat16"), mesh)

    def prefill(params: Any, cache: Any, token_ids: Any) -> Any:
        return steps.prefill(config, params, cache, Inputs.from_token_ids(token_ids))

    chunk = whole(mesh, np.zeros((BATCH, default_chunk(BATCH)), np.int32))
    head = config.decoder.vocab_size * config.decoder.width
    # Without the mixers' own arithmetic, which makes the ratio a little too high.
    needs = {"flops": 2 * (chunk.size * weights_used(config.decoder, params, 1) + BATCH * head)}
    yield Program(f"prefill, {BATCH} x {chunk.shape[1]} at a time", prefill, (params, cache, chunk), (1,), needs)

    counts, pairs = np.zeros(BATCH, np.int32), np.zeros((BATCH, 2), np.uint32)
    controls = loop.Controls(
        pairs, counts, np.zeros((BATCH, 16), np.int32), counts, np.zeros((5, BATCH), np.float32), None, []
    )
    history = History(np.zeros((BATCH, 2 * LENGTH + 1), np.int32), counts, counts)
    operands = whole(mesh, (controls, history, np.zeros(BATCH, bool), None, np.zeros(3, np.int32)))
    burst = functools.partial(loop.burst, config, loop.Variant(None, None))
    needs = {"bytes accessed": 2 * (weights_used(config.decoder, params, BATCH) + head) + bytes_of(cache)}
    yield Program(f"decode loop, {BATCH} rows", burst, (params, cache, *operands), (1,), needs)


def picture_programs(mesh: Any, layers: int | None) -> Iterator[Program]:
    import dataclasses

    import jax.numpy as jnp
    import numpy as np

    from zoo.configs.vae import VAE_PRESETS
    from zoo.encoders.encoder import encode
    from zoo.families.registry import read_sight
    from zoo.inputs.messages import MediaPart
    from zoo.inputs.processor import Processor, PromptOptions
    from zoo.vae.autoencoder import Autoencoder
    from zoo.vae.model import Vae

    for name, side in (("qwen3.5-35b-a3b", 1024), ("qwen2.5-vl-7b", 1008)):
        config = harness.preset(name, 0)
        processor, image = Processor(config, sight=read_sight(config, {})), np.zeros((side, side, 3), np.uint8)
        patches = processor.sight.cut(config, processor.load_clip(MediaPart("image", image, {}), PromptOptions()))[0]
        vision = config.vision
        if layers is not None:
            vision = dataclasses.replace(vision, depth=2, full_attention_blocks=(1,) if vision.window else ())
        operands = described_params(Tower(vision), mesh), whole(mesh, patches)
        yield Program(f"{name}'s tower, {side} px", functools.partial(encode, vision), operands)

    config, side = VAE_PRESETS["sdxl-vae"], 1024 if layers is None else 128
    params = described_params(Autoencoder(config), mesh)
    vae = Vae(config, params, jnp.dtype("bfloat16"), None)  # type: ignore[arg-type]
    latents, pixels = np.zeros((1, side // 8, side // 8, 4), np.float32), np.zeros((1, side, side, 3), np.float32)
    yield Program(f"VAE decode, {side} px", vae.decode_fn, (params, whole(mesh, latents)))
    if layers is None:
        yield Program(f"VAE encode, {side} px", vae.encode_fn, (params, whole(mesh, pixels)))


def training_programs(mesh: Any, layers: int | None) -> Iterator[Program]:
    """A step of AdamW on a row of 2,048 tokens for each chip."""
    import dataclasses

    import jax
    import numpy as np

    from zoo.language_model import LanguageModel
    from zoo.training import Batch, TrainState, lora, partition, train_step
    from zoo.training.recipe import Recipe

    def program(name: str, rank: int | None) -> Program:
        config = dataclasses.replace(harness.preset(name, layers), vision=None, media_tokens=None)
        params, optimizer = described_params(LanguageModel(config), mesh), Recipe().optimizer(1000, lora=bool(rank))
        sites, dotted = (
            lora.sites_of(config, params),
            functools.partial(jax.tree_util.keystr, simple=True, separator="."),
        )
        split = {dotted(path): leaf.sharding for path, leaf in jax.tree.leaves_with_path(params)}

        def start(params: Any) -> Any:
            updates = lora.new_updates(sites, "all-linear", rank, 2 * rank, 0) if rank else {}
            trainable, frozen = partition(lora.attach(params, sites, updates))
            return TrainState.start(trainable, optimizer), frozen

        def placed(path: Any, leaf: Any) -> Any:
            found = [
                split[name] for name in (dotted(path[-1:]), dotted(path[1:]).removesuffix(".base")) if name in split
            ]
            return leaf.update(sharding=found[0]) if found else whole(mesh, leaf)

        state, frozen = jax.tree.map_with_path(placed, jax.eval_shape(start, params))
        batch = whole(mesh, Batch.from_token_ids(np.zeros((mesh.size, 2048), np.int32)))
        step = functools.partial(train_step, config, optimizer, balance_weight=0.001)
        label = f"{name}, {f'LoRA of rank {rank}' if rank else 'all weights'}"
        return Program(label, step, (state, frozen, batch), (0,))

    yield program("qwen3.5-9b", None)
    yield program("qwen3.5-35b-a3b", 16)


def fits(name: str, program: Program) -> bool:
    import jax

    label, function, operands, donated, needs = program
    compiled = jax.jit(function, donate_argnums=donated, keep_unused=True).lower(*operands).compile()
    memory, limit = compiled.memory_analysis(), SLICES[name][2]
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    total, kernels = held + memory.temp_size_in_bytes, compiled.as_text().count('"tpu_custom_call"')
    print(
        f"{name}  {label:<42}{total / 1e9:6.2f} of {limit / 1e9:.1f} GB "
        f"({memory.temp_size_in_bytes / 1e9:.2f} temporary), {kernels} kernels",
        flush=True,
    )
    for kind, needed in needs.items():
        counted, share = compiled.cost_analysis()[kind], needed / SLICES[name][1]
        print(f"{name}    {kind}: {counted:.3g} counted, {share:.3g} needed, {counted / share:.2f} times", flush=True)
    return total <= limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slices", nargs="+", choices=SLICES, default=list(SLICES))
    parser.add_argument(
        "--parts", nargs="+", choices=("decoder", "pictures", "training"), default=["decoder", "pictures"]
    )
    parser.add_argument("--layers", type=int, help="a cut-down check: this many layers, and small towers and pictures")
    args = parser.parse_args()
    if any(name != "lo" and not name.startswith(_ALWAYS_THERE) for _, name in socket.if_nameindex()):
        sys.exit("this needs an empty network namespace; see --help")
    os.environ.update(
        JAX_PLATFORMS="cpu",
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5litepod-8",
        TPU_WORKER_HOSTNAMES="localhost",
    )
    import jax
    from jax.experimental import topologies

    from zoo.layers.kernels.dispatch import tracing_for

    results = []
    for name in args.slices:
        devices = topologies.get_topology_desc(SLICES[name][0], "tpu").devices
        parts = {"decoder": (decoder_programs, devices), "pictures": (picture_programs, devices[:1])}
        parts["training"] = training_programs, devices
        for programs, chips in map(parts.__getitem__, args.parts):
            axis = "fsdp" if programs is training_programs else "expert"
            mesh = jax.sharding.Mesh(chips, (axis,), axis_types=(jax.sharding.AxisType.Auto,))
            with tracing_for(devices[0]):
                results += [fits(name, program) for program in programs(mesh, args.layers)]
    sys.exit(0 if all(results) else "a program does not fit")


if __name__ == "__main__":
    main()
