"""The backbone of Fish Audio's Drama 3: a routed hybrid decoder, whose stored head may cover speech alone."""

import dataclasses
from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.decoder import DecoderConfig
from zoo.configs.fields import Fields
from zoo.configs.model import ModelConfig
from zoo.configs.presets import DRAMA3_SPEECH_TOKEN_IDS
from zoo.families.common import hybrid
from zoo.families.common.text_names import decoder_table
from zoo.families.family import Family

_NAME = "fish_omni"
_SPEECH_TOWER = r"audio_decoder(_mtp(_shared)?)?\."
_SPEECH_KEYS = ("eos_token_id", "semantic_start_token_id", "semantic_end_token_id")
_STATED = dict.fromkeys(
    ("layernorm_zero_centered_gamma", "attn_output_gate", "use_qk_norm", "shared_expert_gate"), True
)


def read_config(fields: Fields) -> ModelConfig:
    text = fields.section("text_config")
    fields.ignore("audio_decoder_config")
    text.expect(**_STATED)
    # transformers adds position axes to a config that it saves. They all agree for text and speech.
    has_axes = "mrope_section" in text.section("rope_parameters", {})
    decoder = hybrid.read_decoder(fields, routed=True, theta=1e7, sections=(11, 11, 10) if has_axes else None)
    layers = len(decoder.blocks)
    if text.sequence("mlp_layer_types", ["moe"] * layers) != ("moe",) * layers:
        raise text.error("mlp_layer_types", f'must be "moe" for each of the {layers} layers')
    return ModelConfig(_NAME, dataclasses.replace(decoder, head_token_ids=_read_speech_head(fields, decoder)))


def _read_speech_head(fields: Fields, decoder: DecoderConfig) -> tuple[int, ...] | None:
    """The tokens of a stored head that has only the end of speech and then each semantic code."""
    key = "semantic_head_rows"
    # An override of a key that the file lacks lands in text_config.
    rows = fields.integer(key, fields.section("text_config").integer(key, 0, minimum=0), minimum=0)
    if not rows:
        return None
    if decoder.tied_head:
        raise fields.error(key, "needs a head of its own, but tie_word_embeddings is set")
    end_of_speech, first, last = ids = [fields.integer(name, minimum=0) for name in _SPEECH_KEYS]
    for name, token in zip(_SPEECH_KEYS, ids, strict=True):
        if token >= decoder.vocab_size:
            raise fields.error(name, f"is {token}, outside the vocabulary of {decoder.vocab_size}")
    if rows != last - first + 2:
        raise fields.error(key, f"is {rows}, but the end token and ids {first} to {last} make {last - first + 2}")
    return (end_of_speech, *range(first, last + 1))


def write_config(config: ModelConfig) -> dict[str, Any]:
    decoder = config.decoder
    text = {"model_type": f"{_NAME}_text", **hybrid.write_decoder(decoder), **_STATED}
    text["mlp_layer_types"] = ["moe"] * len(decoder.blocks)
    values: dict[str, Any] = {"model_type": _NAME, "speech_template_version": "reference-bracket-v1"}
    end_of_speech, *codes = decoder.head_token_ids or DRAMA3_SPEECH_TOKEN_IDS
    if codes and codes[-1] < decoder.vocab_size:
        values |= dict(zip(_SPEECH_KEYS, (end_of_speech, codes[0], codes[-1]), strict=True))
    if decoder.head_token_ids is not None:
        values["semantic_head_rows"] = decoder.head_rows
    return values | {"text_config": text}


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    table = decoder_table(config, listing, root="model.language_model.")
    table.skip(_SPEECH_TOWER)
    return table


DRAMA3 = Family((_NAME,), read_config, write_config, name_table, in_transformers=False)
