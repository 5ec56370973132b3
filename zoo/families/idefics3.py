"""SmolVLM and Idefics3: Llama's decoder, and a tower that sees a picture tile by tile."""

from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.fields import Fields
from zoo.configs.model import MediaTokens, ModelConfig
from zoo.configs.vision import TiledVisionConfig
from zoo.families.common import text_config
from zoo.families.common.rope import read_rope
from zoo.families.common.text_names import ATTENTION, decoder_table
from zoo.families.common.vision import TOWER_ACTIVATIONS
from zoo.families.family import Family

# Each with transformers' key and default.
_SIZES = {
    "depth": ("num_hidden_layers", 12),
    "width": ("hidden_size", 1152),
    "heads": ("num_attention_heads", 16),
    "mlp_width": ("intermediate_size", 3072),
    "patch_size": ("patch_size", 32),
    "tile_size": ("image_size", 224),
}
_BLOCK = {f"self_attn.{name}": ours for name, ours in (ATTENTION | {"out_proj": "out"}).items()}
_BLOCK |= {"layer_norm1": "attention_norm", "layer_norm2": "mlp_norm", "mlp.fc1": "mlp.up", "mlp.fc2": "mlp.down"}


def read_config(fields: Fields) -> ModelConfig:
    text, vision = fields.section("text_config"), fields.section("vision_config")
    text.expect(model_type="llama", sliding_window=None, use_resampler=False, qk_layer_norms=False)
    vision.expect(num_channels=3, layer_norm_eps=1e-6)
    # The training code left these, and the processor's files repeat the sizes.
    text.ignore("perceiver_config", "pixel_shuffle_factor")
    vision.ignore("use_base_siglip", "max_image_size", "size")
    attention, mlp = text_config.read_attention(text), text_config.read_mlp(text, bias=text.flag("mlp_bias", False))
    layers, rope = [attention] * text_config.layer_count(text), read_rope(text, attention.head_dim)
    decoder = text_config.read_decoder(fields, layers, mlp, rope)
    sizes: dict[str, Any] = {ours: vision.integer(*theirs) for ours, theirs in _SIZES.items()}
    activation = TOWER_ACTIVATIONS[vision.choice("hidden_act", TOWER_ACTIVATIONS, "gelu_pytorch_tanh")]
    tower = TiledVisionConfig(
        **sizes, out_width=decoder.width, merge_size=fields.integer("scale_factor", 2), activation=activation
    )
    return ModelConfig("idefics3", decoder, tower, MediaTokens(fields.integer("image_token_id", 128_257, minimum=0)))


def write_config(config: ModelConfig) -> dict[str, Any]:
    tower = config.vision
    vision = {key: getattr(tower, ours) for ours, (key, _) in _SIZES.items()}
    vision["hidden_act"] = next(name for name, kind in TOWER_ACTIVATIONS.items() if kind == tower.activation)
    return {
        "model_type": "idefics3",
        "architectures": ["Idefics3ForConditionalGeneration"],
        "image_token_id": config.media_tokens and config.media_tokens.image,
        "scale_factor": tower.merge_size,
        "tie_word_embeddings": config.decoder.tied_head,
        "pad_token_id": None,
        "text_config": {"model_type": "llama", **text_config.write_decoder(config.decoder)},
        "vision_config": vision,
    }


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    table, root = decoder_table(config, listing, root="model.text_model."), "model.vision_model."
    tower = config.vision
    shape = tower.width, 3, tower.patch_size, tower.patch_size
    table.add(
        f"{root}embeddings.patch_embedding.weight", "tower.patch_embedding.weight", shape=shape, order=(0, 2, 3, 1)
    )
    table.add(f"{root}embeddings.patch_embedding.bias", "tower.patch_embedding.bias")
    table.add(f"{root}embeddings.position_embedding.weight", "tower.positions")
    for index in range(tower.depth):
        table.add_modules(f"{root}encoder.layers.{index}.", f"tower.blocks.{index}.", _BLOCK)
    table.add_module(f"{root}post_layernorm", "tower.norm")
    table.add_module("model.connector.modality_projection.proj", "tower.connector")
    return table


IDEFICS3 = Family(("idefics3",), read_config, write_config, name_table)
