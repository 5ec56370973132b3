"""A weight format that is defined here, and nowhere in the package, works everywhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.gpu.operands import lowered_for_hopper
from tests.support.compare import assert_close, relative_error
from tests.support.devices import on_devices
from tests.support.tiny import token_ids, widened
from tests.support.training import stirred
from zoo.configs.quantization import QUANTIZE_OPTIONS
from zoo.layers.kernels.threads import call
from zoo.layers.linear import project
from zoo.layers.quantized import in_groups, quantize
from zoo.training import combine, partition

IDS, OPTIONS = token_ids(2, 12), {"max_new_tokens": 4, "ignore_eos": True, "logprobs": True}


class Ranged(zoo.WeightFormat, kind="ranged", group=8):
    """32 levels from each group's least value to its largest, so a group has an offset as well as a scale."""

    def row_layout(self, columns, group):
        groups = -(-columns // group)
        return jax.ShapeDtypeStruct((groups * group,), jnp.uint8), jax.ShapeDtypeStruct((groups, 2), jnp.float32)

    def quantize(self, rows, group):
        groups = in_groups(rows, group)
        least, step = groups.min(-1, keepdims=True), jnp.ptp(groups, -1, keepdims=True) / 31 + 1e-12
        levels = jnp.round((groups - least) / step).astype(jnp.uint8)
        return levels.reshape(*rows.shape[:-1], -1), jnp.concatenate([least, step], axis=-1)

    def widen(self, matrix):
        levels = in_groups(matrix.values, matrix.format.group)
        return (matrix.scales[..., :1] + levels * matrix.scales[..., 1:]).reshape(matrix.values.shape)


@pytest.fixture(scope="module")
def model(hybrid_folder):
    return zoo.load(hybrid_folder, dtype="float32", quantize="ranged")


def test_it_computes_with_its_rounded_weights(model, hybrid):
    assert "int8 and ranged" in repr(model) and 1e-3 < relative_error(model.logits(IDS), hybrid.logits(IDS)) < 0.5
    plain = widened(model)
    assert_close(model.probe(IDS, "hidden"), plain.probe(IDS, "hidden"))
    expected = [plain.generate(ids, **OPTIONS).logprobs for ids in (IDS[0], IDS[1, :5])]
    assert_close(model.generate(IDS[0], **OPTIONS).logprobs, expected[0])
    records = sorted(
        model.generate_rows([{"prompt": IDS[0]}, {"prompt": IDS[1, :5]}], **OPTIONS), key=lambda r: r["id"]
    )
    assert_close([record["logprobs"] for record in records], expected)


def test_gradients_reach_an_adapter_over_it(model):
    def gradients(base):
        adapted = stirred(base.with_lora(2, targets=["q_proj", "experts"]))
        trainable, frozen = partition(adapted.params)
        return jax.grad(lambda own: adapted.logits_fn(combine(own, frozen), IDS).var())(trainable)

    assert_close(gradients(model), gradients(widened(model)))


def test_it_is_planned_for_saved_loaded_and_offloaded(model, hybrid_folder, tmp_path, monkeypatch):
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(model.params))
    assert zoo.inspect(hybrid_folder, dtype="float32", quantize="ranged").weight_bytes == model.plan().weights == held
    model.save(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, zoo.load(tmp_path, dtype="float32").params, model.params)
    assert_close(
        zoo.load(tmp_path, dtype="float32", disk_experts=True, expert_cache_size=4).logits(IDS), model.logits(IDS)
    )
    monkeypatch.delitem(QUANTIZE_OPTIONS, "ranged")
    with pytest.raises(zoo.ConfigError, match="'ranged', which no weight format has; import the code"):
        zoo.load(tmp_path)


def test_no_kernel_takes_it_for_a_format_of_its_own():
    x, matrix = jnp.ones((1, 512), jnp.bfloat16), jnp.ones((64, 512))
    for kind, has_kernel in (("int8", True), ("ranged", False)):
        rounded = quantize(matrix, QUANTIZE_OPTIONS[kind], jnp.bfloat16)
        assert (call.TARGET in lowered_for_hopper(project, x, rounded)) == has_kernel


def test_a_mesh(hybrid_folder):
    on_devices(2, check_a_mesh, str(hybrid_folder))


def check_a_mesh(folder):
    assert_close(*(zoo.load(folder, quantize="ranged", mesh=mesh).logits(IDS) for mesh in ("expert=2", "single")))
