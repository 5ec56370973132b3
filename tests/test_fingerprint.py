import dataclasses

import jax
import numpy as np
import pytest

import zoo
from zoo.layers.adapted import Adapted, LowRank
from zoo.models import fingerprint as fingerprints
from zoo.models.fingerprint import bit_sum_fingerprint, fingerprint

TYPES = ("float32", "bfloat16", "int8", "float8_e4m3fn")


def matrix(dtype):
    return np.random.default_rng(0).normal(0, 20, (512, 64)).astype(dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_changes_that_keep_the_sum_of_bits_are_noticed(dtype):
    w = matrix(dtype)
    one_bit = w.copy()
    one_bit.view("u1")[7, 3] ^= 1
    changed = [w, -w, w + w, w[::-1], w[:, ::-1], w.T, w.reshape(w.T.shape), one_bit]
    assert len({fingerprint({"w": one}) for one in changed}) == len(changed)
    assert bit_sum_fingerprint({"w": w}) == bit_sum_fingerprint({"w": w[::-1]})


def test_names_and_static_fields_count():
    w = matrix("float32")
    adapted = [Adapted(w, (LowRank(w, w, start, scale),)) for start, scale in ((0, 1.0), (0, 2.0), (1, 1.0))]
    trees = [{"a": w, "b": -w}, {"a": -w, "b": w}, {"a": w, "c": -w}, *adapted]
    assert len(set(map(fingerprint, trees))) == len(trees)


@pytest.mark.parametrize("dtype", TYPES)
def test_where_an_array_is_held_does_not_count(dtype, monkeypatch):
    w = matrix(dtype)
    monkeypatch.setattr(fingerprints, "_HOST_BYTES_AT_ONCE", 10_000)
    padded = np.concatenate([w, np.zeros_like(w)])
    for measure in (fingerprint, bit_sum_fingerprint):
        assert len({measure({"w": one}) for one in (w, jax.device_put(w), jax.device_put(padded))}) == 1


def test_offloading_experts_does_not_make_another_model(hybrid, hybrid_folder):
    offloaded = zoo.load(hybrid_folder, dtype="float32", disk_experts=True, cpu_expert_layers=1)
    for measure in (fingerprint, bit_sum_fingerprint):
        assert measure(offloaded.params) == measure(hybrid.params)


def test_a_class_may_gain_a_field_with_a_default():
    older = dataclasses.make_dataclass("Older", ["width"])
    newer = dataclasses.make_dataclass("Newer", ["width", ("scale", float, 1.0)])
    assert fingerprint(older(3)) == fingerprint(newer(3)) == fingerprint(newer(3.0, 1)) != fingerprint(newer(3, 2))


def test_stored_fingerprints_stay_as_they_are():
    assert fingerprint({"w": np.arange(24, dtype=np.float32).reshape(2, 3, 4), "n": 3}) == "f44a433a4d385872"
