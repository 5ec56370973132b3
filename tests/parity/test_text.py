"""Every family's decoder against transformers, through a folder that transformers saved."""

import copy
import json

import numpy as np
import pytest

import zoo
from tests.support import tokenizer
from tests.support.compare import assert_close, relative_error
from tests.support.engine import assert_drafts_change_nothing
from tests.support.tiny import token_ids
from zoo.families.registry import read_config, write_config

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
reference = pytest.importorskip("tests.support.reference")


@pytest.mark.parametrize("name", reference.MODELS)
def test_logits(saved, name):
    peer, _, model = saved(name)
    ids = token_ids(1, 150)
    assert_close(model.logits(ids), peer(input_ids=torch.tensor(ids).long()).logits.numpy())


@pytest.mark.parametrize("name", reference.TEXT_MODELS)
def test_greedy_tokens(saved, name):
    peer, _, model = saved(name)
    ids = token_ids(1, 150)
    expected = reference.greedy(peer, 20, input_ids=torch.tensor(ids).long())
    assert model.generate(ids[0], max_new_tokens=20, ignore_eos=True).token_ids == expected


@pytest.mark.optimized
@pytest.mark.parametrize("name", ["qwen3_5_moe", "lfm2_moe"])
def test_logits_and_greedy_tokens_as_compiled_for_users(saved, name):
    peer, _, model = saved(name)
    ids = token_ids(1, 70)
    assert_close(model.logits(ids), peer(input_ids=torch.tensor(ids).long()).logits.numpy())
    expected = reference.greedy(peer, 8, input_ids=torch.tensor(ids).long())
    assert model.generate(ids[0], max_new_tokens=8, ignore_eos=True).token_ids == expected


def test_wrong_drafts_are_taken_back_from_a_convolution(saved):
    assert_drafts_change_nothing(saved("lfm2_moe").model)


def test_repetition_penalty(saved):
    peer, _, model = saved("qwen2")
    ids = token_ids(1, 150)
    expected = reference.greedy(peer, 20, input_ids=torch.tensor(ids).long(), repetition_penalty=1.7)
    assert model.generate(ids[0], max_new_tokens=20, ignore_eos=True).token_ids != expected
    assert model.generate(ids[0], max_new_tokens=20, ignore_eos=True, repetition_penalty=1.7).token_ids == expected


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
        {"rope_type": "yarn", "factor": 3.0, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False, "beta_fast": 900},
        {"rope_type": "linear", "factor": 2.5},
    ],
)
@pytest.mark.parametrize("name", ["qwen2", "qwen3_5"])
def test_rope_overrides(saved, name, scaling):
    peer, folder, plain = saved(name)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.get_text_config().rope_parameters.update({"original_max_position_embeddings": 4096, **scaling})
    scaled = type(peer).from_pretrained(folder, config=config).requires_grad_(False)
    ids = token_ids(1, 150)
    expected = scaled(input_ids=torch.tensor(ids).long()).logits.numpy()
    assert_close(zoo.load(folder, overrides={"rope_scaling": scaling}).logits(ids), expected)
    assert relative_error(plain.logits(ids), expected) > 1e-3


def test_longrope_with_two_lists_keeps_to_the_short_context_unless_told(saved, tmp_path):
    long = [2.0, 3.0, 5.0, 30.0]
    options = reference.MODELS["mistral"][1] | {"rope_parameters": reference.LONGROPE | {"long_factor": long}}
    peer, ids = reference.save_model("mistral", tmp_path, options), token_ids(1, 150)
    with pytest.warns(UserWarning, match="the context is 64 tokens, not 4,096"):
        short = zoo.load(tmp_path)
    assert_close(short.logits(ids[:, :64]), peer(torch.tensor(ids[:, :64]).long()).logits.numpy())
    with pytest.raises(zoo.CapacityError):
        short.logits(ids)
    longer = zoo.load(tmp_path, overrides={"rope_scaling": {"short_factor": long}})
    assert_close(longer.logits(ids), peer(torch.tensor(ids).long()).logits.numpy())


def test_minicpm_is_granite_with_its_multipliers(tmp_path):
    shared = reference.TEXT | {"head_dim": 8, "rope_parameters": reference.LONGROPE, "tie_word_embeddings": False}
    multipliers = {"embedding_multiplier": 12, "residual_multiplier": 1.4 / 3**0.5, "logits_scaling": 60 / 16}
    config = transformers.GraniteConfig(**copy.deepcopy(shared), **multipliers, attention_multiplier=8**-0.5)
    (peer := reference.randomize(transformers.GraniteForCausalLM(config))).save_pretrained(tmp_path)
    own = {"model_type": "minicpm", "scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 16}
    (tmp_path / "config.json").write_text(json.dumps(shared | own))
    tokenizer.write_tokenizer(tmp_path)
    tokenizer.put_around(tmp_path, "<|endoftext|> $A")
    model, ids = zoo.load(tmp_path), token_ids(1, 150)
    assert_close(model.logits(ids), peer(torch.tensor(ids).long()).logits.numpy())
    assert read_config(write_config(model.config)) == model.config
    assert model.prepare("Hi").token_ids[0, :2].tolist() == [tokenizer.END_OF_TEXT, tokenizer.IM_START]


@pytest.mark.parametrize("name", reference.MODELS)
def test_transformers_opens_a_random_model_that_we_saved(saved, name, tmp_path):
    peer, _, model = saved(name)
    fresh = zoo.random(model.config, dtype="float32", seed=3)
    fresh.save(tmp_path / "fresh")
    opened, report = type(peer).from_pretrained(
        tmp_path / "fresh", experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    ids = token_ids(1, 150)
    assert_close(fresh.logits(ids), opened(input_ids=torch.tensor(ids).long()).logits.detach().numpy())


def test_sampling_filters_keep_the_same_tokens():
    from zoo.engine.sampling import filtered_logits

    logits = np.random.default_rng(0).normal(0, 3, (5, 1001)).astype(np.float32)
    for temperature, top_k, top_p, min_p in [(0.7, 20, 0.8, 0), (1.5, 0, 0.95, 0.01), (1, 1, 1, 0), (2, 5000, 0.01, 0)]:
        warpers = transformers.LogitsProcessorList(
            [
                transformers.TemperatureLogitsWarper(float(temperature)),
                transformers.TopKLogitsWarper(top_k or 1001),
                transformers.TopPLogitsWarper(top_p),
                transformers.MinPLogitsWarper(min_p),
            ]
        )
        expected = warpers(None, torch.tensor(logits)).softmax(-1).numpy()
        for row, wanted in zip(logits, expected, strict=True):
            shares = np.exp(filtered_logits(row, temperature, top_k, top_p, min_p))
            assert np.array_equal(shares > 0, wanted > 0)
            assert_close(shares / shares.sum(), wanted)
