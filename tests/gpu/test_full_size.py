"""Full-size models with random weights in bfloat16, layer by layer, with the routing held fixed.

What is compared is each part's own output, since the residual stream would hide an error in it.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.support.compare import relative_error
from tests.support.tiny import picture
from zoo.configs.presets import PRESETS
from zoo.layers.block import Block
from zoo.layers.rope import text_rotation
from zoo.layers.span import Span
from zoo.layers.weights import bind
from zoo.models import decoder

pytestmark = pytest.mark.gpu

# Long enough for 256 experts to run by tiles.
LENGTH = 1024
# Both sides are rounded to bfloat16 about ten times, at 0.2% each. A wrong result is off by tens of percent.
LAYER_ROUNDING = 2e-2
# A tower is compared whole, and 32 layers' roundings add up.
TOWER_ROUNDING = 5e-2


@functools.partial(jax.jit, static_argnums=(0, 1))
def mix(config, block_config, params, x, start, count, state):
    block = bind(Block, block_config, config.width, config.norm, params=params)
    positions = jnp.broadcast_to(start + jnp.arange(x.shape[1]), (3, 1, x.shape[1]))
    span = Span(jnp.array([start]), jnp.array([count]), text_rotation(config.rope, positions))
    return block.mixer(block.mixer_norm(x), span, state)


@functools.partial(jax.jit, static_argnums=(0, 1))
def feed(config, block_config, params, x, routing):
    block = bind(Block, block_config, config.width, config.norm, params=params)
    routing = block.route(block.feed_forward_norm(x)) if routing is None else routing
    return block.feed_forward(block.feed_forward_norm(x), *([] if routing is None else [routing])), routing


def layer_errors(config, block_config, params, x, empty):
    run_mixer, run_feed = (functools.partial(part, config, block_config, params) for part in (mix, feed))
    mixed, _ = run_mixer(x, 0, LENGTH, empty)
    _, before_last = run_mixer(x, 0, LENGTH - 1, empty)
    fed, routing = run_feed(x + mixed, None)
    last_routing = jax.tree.map(lambda part: part[:, -1:], routing)
    pairs = {
        "mixer, decode": (run_mixer(x[:, -1:], LENGTH - 1, 1, before_last)[0], mixed[:, -1:]),
        "feed-forward, decode": (run_feed((x + mixed)[:, -1:], last_routing)[0], fed[:, -1:]),
    }
    with zoo.use_kernels(False):
        pairs["mixer, plain"] = mixed, run_mixer(x, 0, LENGTH, empty)[0]
        pairs["feed-forward, plain"] = fed, run_feed(x + mixed, routing)[0]
    return x + mixed + fed, {label: relative_error(*pair) for label, pair in pairs.items()}


@pytest.mark.parametrize(
    ("preset", "layers"),
    [
        ("smollm2-135m", None),
        ("qwen2.5-vl-7b", None),
        ("qwen3-4b", None),
        ("qwen3-vl-30b-a3b", None),
        ("qwen3.5-0.8b", None),
        ("qwen3.5-35b-a3b", None),
        ("ling-3.0-tiny", None),
        ("ling-3.0-flash-vl", 6),
    ],
)
def test_prefill_decode_and_plain_paths_agree(preset, layers):
    config = dataclasses.replace(PRESETS[preset].decoder, blocks=PRESETS[preset].decoder.blocks[:layers])
    model = zoo.random(dataclasses.replace(PRESETS[preset], decoder=config), dtype="bfloat16")
    params, cache = model.params["decoder"], model.init_cache(1, LENGTH)
    x = decoder.embed(config, params, np.random.default_rng(0).integers(0, config.vocab_size, (1, LENGTH)))
    errors = []
    for index, block in enumerate(config.blocks):
        x, found = layer_errors(config, block, params["blocks"][index], x, cache.layers[index])
        errors.append(found)
    worst = {label: float(np.max([layer[label] for layer in errors])) for label in errors[0]}
    print(preset, worst)
    assert all(error < LAYER_ROUNDING for error in worst.values())
    logits = decoder.head(config, params, x[:, -1])
    with zoo.use_kernels(False):
        assert relative_error(logits, decoder.head(config, params, x[:, -1])) < LAYER_ROUNDING

    if model.config.vision is not None:
        image = picture(500, 330)
        features = model.encode_image(image)
        with zoo.use_kernels(False):
            error = relative_error(features, model.encode_image(image))
        print(preset, "tower", error)
        assert error < TOWER_ROUNDING
