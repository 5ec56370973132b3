import json
import re

import pytest

import zoo
from tests.support.tiny import DENSE, HYBRID
from zoo.configs.fields import parse_json
from zoo.configs.presets import PRESETS
from zoo.families.registry import read_config, write_config


@pytest.mark.parametrize("name", PRESETS)
def test_presets_survive_config_json(name):
    assert read_config(json.loads(json.dumps(write_config(PRESETS[name])))) == PRESETS[name]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma9"}, "model_type is 'gemma9', which is not implemented; supported: "),
        ({"model_type": None}, "model_type is missing"),
        ({"model_type": "hunyuan_vl"}, "this is HunyuanOCR"),
        ({"model_type": None, "architecture": "voxcpm2"}, "this is VoxCPM"),
        (
            {"rope_scaling": {"rope_type": "longrope", "short_factor": [1], "long_factor": [1]}},
            "short_factor must be",
        ),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type is 'dynamic'"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "alpha": 9}}, "rope_scaling.alpha is not implemented"),
        ({"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"layer_types": ["full_attention"]}, "layer_types lists 1 layers"),
        ({"layer_types": ["full_attention", "mamba"]}, "layer_types has 'mamba'"),
        ({"hidden_size": "36"}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 10**9}, "above the limit"),
        ({"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ({"vocab_size": None}, "vocab_size is missing"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, message):
    with pytest.raises(zoo.ConfigError, match=re.escape(message)):
        read_config(write_config(DENSE) | changes)


def test_unknown_keys_warn_in_the_file_and_fail_as_overrides():
    with pytest.warns(UserWarning, match="does not use: novel_option"):
        assert read_config(write_config(DENSE) | {"novel_option": 3}) == DENSE
    with pytest.raises(zoo.ConfigError, match="override rope_scalng"):
        read_config(write_config(HYBRID), {"rope_scalng": {"factor": 2}})


@pytest.mark.parametrize("wrap", [dict, lambda keys: {"text_config": keys}])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_yarn_extends_the_context_and_keeps_the_other_rotary_keys(wrap, key):
    decoder = read_config(write_config(HYBRID), wrap({key: {"rope_type": "yarn", "factor": 4}})).decoder
    assert (decoder.context_length, decoder.rope.scaling.factor, decoder.rope.sections) == (32_768, 4, (2, 2, 2))


@pytest.mark.parametrize("key", ["rope_theta", "partial_rotary_factor"])
def test_an_override_wins_in_either_spelling(key):
    rope = read_config(write_config(HYBRID), {key: 1.0}).decoder.rope
    assert (rope.theta, rope.dim) == ((1.0, 12) if key == "rope_theta" else (1e3, 24))


def test_an_override_wins_over_the_other_spelling_of_scaling():
    values = write_config(DENSE) | {
        "rope_parameters": None,
        "rope_theta": 9,
        "rope_scaling": {"type": "linear", "factor": 2},
    }
    rope = read_config(values, {"rope_parameters": {"rope_type": "yarn", "factor": 3}}).decoder.rope
    assert (rope.theta, rope.scaling.factor, rope.scaling.original_context) == (9, 3, 8192)
    assert read_config(values, {"rope_scaling": None}).decoder.rope.scaling is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(encoding):
    text = json.dumps(write_config(DENSE) | {"hidden_size": 36.0}, indent=2).replace("\n", "\r\n")
    assert read_config(parse_json(text.encode(encoding), "config.json")) == DENSE
    with pytest.raises(zoo.ConfigError, match=r"config\.json is not valid JSON.*line"):
        parse_json(text[:-9].encode(encoding), "config.json")
