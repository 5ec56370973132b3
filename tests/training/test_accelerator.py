"""What only an accelerator chooses, forced here: a step's kernels, and adapted experts side by side."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.support.compare import assert_close
from tests.support.tiny import token_ids
from zoo.configs.presets import PRESETS
from zoo.language_model import LanguageModel
from zoo.layers import experts
from zoo.layers.adapted import Adapted, LowRank
from zoo.layers.kernels import dispatch
from zoo.layers.router import Routing
from zoo.layers.weights import dtype_of, nest, shape_of, weights_of
from zoo.training import Batch, TrainState, lora, partition, train_step


def test_a_rematerialised_lora_step_lowers_with_the_hopper_kernels(monkeypatch):
    monkeypatch.setattr(
        dispatch, "target_device", lambda: types.SimpleNamespace(platform="gpu", compute_capability="9.0")
    )
    full = PRESETS["qwen3.5-35b-a3b"]
    config = dataclasses.replace(
        full, vision=None, decoder=dataclasses.replace(full.decoder, blocks=full.decoder.blocks[:1])
    )
    described = weights_of(LanguageModel(config)).items()
    shapes = nest({path: jax.ShapeDtypeStruct(shape_of(one), dtype_of(one, jnp.bfloat16)) for path, one in described})
    sites, optimizer = lora.sites_of(config, shapes), optax.adamw(1e-4)

    @jax.jit
    def step(params, batch):
        trainable, frozen = partition(lora.attach(params, sites, lora.new_updates(sites, "all-linear", 2, 4, 0)))
        return train_step(config, optimizer, TrainState.start(trainable, optimizer), frozen, batch)

    traced = step.trace(shapes, Batch.from_token_ids(token_ids(1, 2048)))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_adapted_experts_have_the_gradient_of_their_merged_weights(monkeypatch):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(rng.normal(0, 0.3, shape).astype(np.float32))

    x, banks = normal(20, 12), (normal(5, 14, 12), normal(5, 12, 7))
    routing = Routing(np.array([rng.permutation(5)[:2] for _ in x], np.int32), normal(20, 2))
    updates = [LowRank(normal(5, 3, bank.shape[2]), normal(5, bank.shape[1], 3), 0, 1.5) for bank in banks]

    def loss(join, updates):
        return jnp.sum(jnp.sin(experts.apply_experts(x, routing, *map(join, banks, updates))))

    def gradient(join):
        return jax.jit(jax.grad(functools.partial(loss, join)))(updates)

    expected = gradient(lambda bank, update: bank + 1.5 * update.b @ update.a)
    assert_close(gradient(lambda bank, update: Adapted(bank, (update,))), expected)
    monkeypatch.setattr(experts, "on_cpu", lambda: False)
    monkeypatch.setattr(experts, "_GATHERED_BYTES", 3000)
    assert_close(gradient(lambda bank, update: Adapted(bank, (update,))), expected)
