"""Probing the tower. Its values belong to the positions of the tokens that the picture becomes."""

import functools

import jax
import jax.numpy as jnp

from zoo.configs.vision import VisionConfig
from zoo.layers.weights import Params, bind
from zoo.models.probe import Probe, Recorded, Visit, of_rows
from zoo.models.tower import Patches, Tower, token_places

TOWER_VALUES = ("tower_hidden", "tower_features", "deepstack_features")


def tower_part(probe: Probe) -> Probe:
    return {key: site for key, site in probe.items() if key[0] in TOWER_VALUES}


@functools.partial(jax.jit, static_argnums=0)
def encode_probed(
    config: VisionConfig, params: Params, patches: Patches, probe: Probe, starts: jax.Array, counts: jax.Array
) -> tuple[jax.Array, Recorded]:
    """As `tower.encode`, for a picture of `counts[b]` tokens from position `starts[b]`. Other rows count 0."""
    row, places = counts.argmax(), token_places(config, patches)
    visit = Visit(of_rows(probe, row[None]), starts[row, None], counts[row, None])

    def after_block(index: int, x: jax.Array) -> jax.Array:
        if ("tower_hidden", index) not in probe:
            return x
        tokens = x.reshape(len(places), config.patches_per_token, -1)
        in_order = visit("tower_hidden", jnp.zeros_like(tokens).at[places].set(tokens, mode="drop")[None], index)[0]
        return in_order.at[places].get(mode="fill", fill_value=0).reshape(x.shape)

    merged, *deep = bind(Tower, config, params=params)(patches, after_block)[:, None]
    streams = [visit("tower_features", merged), *(visit("deepstack_features", one, i) for i, one in enumerate(deep))]
    in_batch = jax.tree.map(lambda one: jnp.zeros_like(one, shape=(len(counts), *one.shape[1:])), visit.recorded)
    return jnp.concatenate(streams), jax.tree.map(lambda many, one: many.at[row].set(one[0]), in_batch, visit.recorded)
