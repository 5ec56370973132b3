"""The TPU's kernels in Pallas's interpreter, in bfloat16 against the plain versions in float32."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu

from tests.gpu.test_kernels import ROUNDING, expert_operands, normal, widened
from tests.support.compare import assert_close
from zoo.configs.decoder import Gating
from zoo.layers.attend import attend
from zoo.layers.experts import apply_by_tiles, apply_per_token
from zoo.layers.kernels.dispatch import tracing_for


class Tpu(NamedTuple):
    platform: str = "tpu"


def interpreted(function, *arrays):
    with tracing_for(Tpu()), pltpu.force_tpu_interpret_mode(True):
        traced = jax.jit(function).trace(*arrays)
        assert "pallas_call" in str(traced.jaxpr)
        return traced.lower().compile()(*arrays)


def test_experts_with_empty_overfull_and_foreign_choices():
    x, ids, *rest = expert_operands(70, 5)
    operands = x, ids.at[::3, 1].set(24), *rest
    expected = jax.jit(functools.partial(apply_per_token, gating=Gating(limit=0.9)))(*widened(operands))
    assert_close(
        interpreted(functools.partial(apply_by_tiles, gating=Gating(limit=0.9)), *operands), expected, ROUNDING
    )


@pytest.mark.parametrize(("dim", "causal", "window"), [(72, False, None), (256, True, 50)])
def test_attention(dim, causal, window):
    operands = [normal(0, 2, 128, 4, dim), normal(1, 2, 384, 2, dim), normal(2, 2, 384, 2, dim), jnp.array([128, 331])]
    operands += [jnp.array([0, 203])] if causal else []
    function = functools.partial(attend, window=window)
    assert_close(interpreted(function, *operands), jax.jit(function)(*widened(operands)), ROUNDING)
