"""Measuring the use of experts, and removing some."""

import dataclasses
import json
import warnings

import jax
import numpy as np
import pytest

import zoo
from tests.research.support import IDS, LING_LIKE, drawn_on_host, with_blocks, without_experts
from tests.support.compare import assert_close, relative_error
from tests.support.fp8 import raw_tensors, write_fp8
from tests.support.tiny import token_ids
from tests.support.training import stirred
from zoo.configs.decoder import BlockConfig, KdaConfig, MlpConfig, MoeConfig

KEPT = {0: [6, 1, 3, 4], 2: [0, 2, 5, 6]}


def assert_same_weights(found, expected):
    assert found.config == expected.config
    assert jax.tree.structure(found.params) == jax.tree.structure(expected.params)
    assert all(map(np.array_equal, jax.tree.leaves(found.params), jax.tree.leaves(expected.params)))


def reopened(model, folder):
    with warnings.catch_warnings(action="error"):
        model.save(folder)
        return zoo.load(folder, dtype="float32")


def test_use_adds_up_over_data_and_skips_padding(linear):
    padded = zoo.Inputs.from_token_ids(IDS, np.arange(13)[None] >= 4)
    use, other = linear.expert_use(iter([IDS[0], padded])), linear.expert_use([IDS[0], IDS[0, 4:]])
    assert use.tokens == 22
    assert all(counts.sum() == 22 * 3 for counts in use.counts.values())
    assert_close([weights.sum() for weights in use.weights.values()], [22] * 2)
    assert_close((use.counts, use.weights), (other.counts, other.weights))


def test_choices():
    counts, weights = np.array([1, 9, 0, 6, 0, 4]), np.array([5.0, 1, 0, 2, 0, 2])
    use = zoo.ExpertUse(10, {3: counts}, {3: weights}, {3: MoeConfig(6, 2, 8)})
    assert (use.top(2), use.top(3, by="counts"), use.top(9)) == ({3: [0, 3]}, {3: [1, 3, 5]}, {3: [*range(6)]})
    assert [use.covering(share)[3] for share in (0.1, 0.85, 1)] == [[0, 3], [0, 3, 5], [0, 1, 3, 5]]
    grouped = zoo.ExpertUse(1, {}, {1: np.arange(12.0)}, {1: LING_LIKE.decoder.blocks[1].feed_forward})
    assert grouped.top(6) == grouped.covering(0.01) == {1: [2, 3, 6, 7, 10, 11]}


def test_a_rare_expert_with_a_huge_output_is_kept_by_outputs(linear):
    rarest = int(np.argmin(np.where((use := linear.expert_use([IDS[0]])).counts[1], use.weights[1], np.inf)))
    params = jax.tree.map(lambda leaf: leaf, linear.params)
    bank = params["decoder"]["blocks"][1]["feed_forward"]["experts"]
    bank["down"] = bank["down"].at[rarest].mul(1e4)
    use = dataclasses.replace(linear, params=params).expert_use([IDS[0]])
    assert rarest not in use.top(5)[1] and rarest in use.top(5, by="outputs")[1]
    assert len(use.covering(0.99, by="outputs")[1]) >= len(use.covering(0.99)[1])


def test_a_pruned_model_is_the_whole_one_with_experts_masked(hybrid, linear, tmp_path):
    pruned = hybrid.prune_experts(KEPT)
    logits = with_blocks(pruned, [0, 2]).logits(IDS)
    assert_close(logits, linear.probe(IDS, edit=without_experts({0: KEPT[0], 1: KEPT[2]}))["logits"])
    assert relative_error(logits, linear.logits(IDS)) > 0.01
    loaded = reopened(pruned, tmp_path / "once")
    assert_same_weights(loaded, pruned)
    assert loaded.tokenizer is not None
    assert json.loads((tmp_path / "once/config.json").read_text())["text_config"]["num_experts_per_layer"] == [4, 7, 4]
    twice = loaded.prune_experts({1: [0, 2, 5, 6]})
    assert_same_weights(reopened(twice, tmp_path / "twice"), twice)
    assert "num_experts_per_layer" not in (tmp_path / "twice/config.json").read_text()


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_quantised_banks(hybrid_folder, tmp_path, kind):
    if kind == "fp8":
        model = zoo.load(write_fp8(hybrid_folder, tmp_path, r"mlp\.experts\.")[0], dtype="float32")
    else:
        model = zoo.load(hybrid_folder, dtype="float32", quantize=kind)
    pruned = model.prune_experts(KEPT)
    whole, part = (one.params["decoder"]["blocks"][0]["feed_forward"]["experts"]["down"] for one in (model, pruned))
    assert part.format.kind == kind
    assert np.array_equal(part.values, np.asarray(whole.values)[KEPT[0]])
    assert np.array_equal(part.scales, np.asarray(whole.scales)[KEPT[0]])
    assert_same_weights(reopened(pruned, tmp_path / "pruned"), pruned)


def test_an_adapter_is_pruned_with_its_experts(hybrid, tmp_path):
    adapted = stirred(hybrid.with_lora(2, targets=["experts.down_proj", "k_proj"]))
    pruned = adapted.prune_experts(KEPT)
    assert_close(*(m.params["decoder"]["blocks"] for m in (pruned.merged(), adapted.merged().prune_experts(KEPT))))
    pruned.save_adapter(tmp_path)
    assert_same_weights(hybrid.prune_experts(KEPT).with_adapter(tmp_path), pruned)


def test_an_adapter_for_more_experts_is_not_read_as_one_of_higher_rank(hybrid, tmp_path):
    hybrid.with_lora(4, targets="layers.0.mlp.experts").save_adapter(tmp_path)
    with pytest.raises(zoo.CheckpointError, match="28 factors, and not 4 for each of this model's 4 experts"):
        hybrid.prune_experts(KEPT).with_adapter(tmp_path)


def test_offloaded_experts_are_probed_and_come_to_the_device(hybrid, hybrid_folder):
    model = zoo.load(hybrid_folder, dtype="float32", cpu_expert_layers=1, disk_experts=True, expert_cache_size=4)
    assert_same_weights(model.prune_experts(KEPT), hybrid.prune_experts(KEPT))
    use, expected = with_blocks(model, [0, 0]).expert_use([IDS[0]]), with_blocks(hybrid, [0, 0]).expert_use([IDS[0]])
    assert_close((use.counts, use.weights), (expected.counts, expected.weights))


def test_ling_needs_equal_counts_and_equal_groups(tmp_path):
    _, latent = LING_LIKE.decoder.blocks
    moe = dataclasses.replace(latent.feed_forward, shared=MlpConfig(8), shared_gated=False)
    blocks = BlockConfig(KdaConfig(3, 6), moe), BlockConfig(latent.mixer, moe)
    decoder = dataclasses.replace(LING_LIKE.decoder, blocks=blocks)
    whole = drawn_on_host(dataclasses.replace(LING_LIKE, family="bailing_hybrid", decoder=decoder))
    model, ids = reopened(whole, tmp_path / "whole"), [0, 3, 5, 4, 9, 11]
    with pytest.raises(zoo.ConfigError, match=r"bailing_hybrid model has one count.*cannot describe \[6, 12\]"):
        model.prune_experts({0: ids})
    with pytest.raises(zoo.InputError, match="3 groups, so it must keep equally many of each"):
        model.prune_experts({0: range(6)})
    pruned = model.prune_experts({0: ids, 1: ids})
    assert_same_weights(reopened(pruned, tmp_path / "pruned"), pruned)
    assert sum("experts." in name and "down_proj" in name for name in raw_tensors(tmp_path / "pruned")) == 2 * (6 + 1)


@pytest.mark.parametrize(
    ("kept", "message"),
    [
        (4, "takes {layer: expert ids}"),
        ({3: [0, 1, 2]}, "layer 3 has no routed experts"),
        ({0: 4}, "needs a list"),
        ({0: [[0], [1, 2]]}, "needs a list"),
        ({0: [0, 1, 7]}, "experts 0 to 6, not 7"),
        ({0: [0, 1, 1]}, "expert 1 of layer 0 is kept twice"),
        ({0: [0, 1]}, "layer 0 keeps too few experts: cannot choose 3"),
    ],
)
def test_bad_choices(hybrid, kept, message):
    with pytest.raises(zoo.InputError, match=message):
        hybrid.prune_experts(kept)


def test_bad_data(hybrid, dense):
    for data, message in [("Hello", "a list of prompts"), ([], "no tokens"), ([token_ids(2, 3)], "item 0")]:
        with pytest.raises(zoo.InputError, match=message):
            hybrid.expert_use(data)
    with pytest.raises(zoo.InputError, match="qwen3 model has no routed experts"):
        dense.expert_use(["Hello"])
