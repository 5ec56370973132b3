"""Qwen3-ASR: Qwen3 behind a speech encoder, in transformers' layout or in the publisher's, under "thinker"."""

import dataclasses
from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.audio import CONVOLUTIONS, AudioConfig, shortened
from zoo.configs.fields import Fields
from zoo.configs.model import MediaTokens, ModelConfig
from zoo.configs.overrides import THINKER
from zoo.families import qwen3
from zoo.families.common import text_config
from zoo.families.common.text_names import ATTENTION, decoder_table
from zoo.families.common.vision import TOWER_ACTIVATIONS
from zoo.families.family import Family

# Our name -> the key, and transformers' default.
_SIZES = {
    "depth": ("encoder_layers", 24),
    "width": ("d_model", 1024),
    "heads": ("encoder_attention_heads", 16),
    "mlp_width": ("encoder_ffn_dim", 4096),
    "out_width": ("output_dim", 3584),
    "mels": ("num_mel_bins", 128),
    "channels": ("downsample_hidden_size", 480),
}
_BLOCK = {f"self_attn.{name}": ours for name, ours in (ATTENTION | {"out_proj": "out"}).items()}
_BLOCK |= {"self_attn_layer_norm": "attention_norm", "final_layer_norm": "mlp_norm"}
_BLOCK |= {"fc1": "mlp.up", "fc2": "mlp.down"}


def read_config(fields: Fields) -> ModelConfig:
    fields.ignore("support_languages", "token_classification_bias")
    inner = fields.section(THINKER) if THINKER in fields else fields
    text, audio = inner.section("text_config"), inner.section("audio_config")
    # Sound has the positions of text, so the publisher's three axes are always equal.
    for key in ("rope_scaling", "rope_parameters"):
        text.section(key, {}).ignore("interleaved", "mrope_interleaved", "mrope_section")
    tied = (text if THINKER in fields else fields).flag("tie_word_embeddings", True)
    decoder = dataclasses.replace(qwen3.read_dense(text).decoder, tied_head=tied)

    chunk = 2 * audio.integer("n_window", 50)
    audio.expect(scale_embedding=False)
    encoder = AudioConfig(
        **{ours: audio.integer(*stored) for ours, stored in _SIZES.items()},
        chunk_frames=chunk,
        window_chunks=audio.integer("n_window_infer", 800) // chunk,
        activation=TOWER_ACTIVATIONS[audio.choice("activation_function", TOWER_ACTIVATIONS, "gelu")],
    )
    tokens = MediaTokens(None, audio=inner.integer("audio_token_id", 151_676, minimum=0))
    return ModelConfig("qwen3_asr", decoder, encoder, tokens)


def write_config(config: ModelConfig) -> dict[str, Any]:
    encoder = config.vision
    audio = {key: getattr(encoder, ours) for ours, (key, _) in _SIZES.items()} | {
        "model_type": "qwen3_asr_encoder",
        "n_window": encoder.chunk_frames // 2,
        "n_window_infer": encoder.window_frames,
        "max_position_embeddings": shortened(encoder.chunk_frames),
        "activation_function": next(name for name, kind in TOWER_ACTIVATIONS.items() if kind == encoder.activation),
    }
    return {
        "model_type": "qwen3_asr",
        "architectures": ["Qwen3ASRForConditionalGeneration"],
        "tie_word_embeddings": config.decoder.tied_head,
        "audio_token_id": config.media_tokens and config.media_tokens.audio,
        "text_config": {"model_type": "qwen3", **text_config.write_decoder(config.decoder)},
        "audio_config": audio,
    }


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    encoder, is_original = config.vision, any(name.startswith("thinker.") for name in listing)
    table = decoder_table(config, listing, root="thinker.model." if is_original else "model.language_model.")
    root = "thinker.audio_tower." if is_original else "model.audio_tower."
    for index in range(CONVOLUTIONS):
        stored, ours = f"{root}conv2d{index + 1}.", f"tower.convolutions.{index}."
        shape = (encoder.channels, encoder.channels if index else 1, 3, 3)
        table.add(f"{stored}weight", f"{ours}weight", shape=shape, order=(0, 2, 3, 1))
        table.add(f"{stored}bias", f"{ours}bias")
    table.add_modules(root, "tower.", {"conv_out": "embedding", "ln_post": "norm"})
    for index in range(encoder.depth):
        table.add_modules(f"{root}layers.{index}.", f"tower.blocks.{index}.", _BLOCK)
    projector = f"{root}proj" if is_original else "model.multi_modal_projector.linear_"
    table.add_modules(projector, "tower.projector.", {"1": "up", "2": "down"})
    return table


QWEN3_ASR = Family(("qwen3_asr",), read_config, write_config, name_table)
