"""The keys and tensor names of SigLIP's tower, which SmolVLM, LFM2-VL and PaddleOCR-VL each adapt."""

from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.configs.fields import Fields
from zoo.families.common.text_names import ATTENTION
from zoo.families.common.vision import TOWER_ACTIVATIONS

_KEYS = {
    "depth": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "patch_size": "patch_size",
}
_BLOCK = {f"self_attn.{name}": ours for name, ours in (ATTENTION | {"out_proj": "out"}).items()}
_BLOCK |= {"layer_norm1": "attention_norm", "layer_norm2": "mlp_norm", "mlp.fc1": "mlp.up", "mlp.fc2": "mlp.down"}


def read_sizes(vision: Fields, *defaults: int) -> dict[str, Any]:
    """`defaults` are transformers', for the depth, the width, the heads, the MLP's width and a patch's side."""
    vision.expect(num_channels=3, layer_norm_eps=1e-6)
    sizes = {ours: vision.integer(key, default) for (ours, key), default in zip(_KEYS.items(), defaults, strict=True)}
    return sizes | {
        "activation": TOWER_ACTIVATIONS[vision.choice("hidden_act", TOWER_ACTIVATIONS, "gelu_pytorch_tanh")]
    }


def write_sizes(tower: Any) -> dict[str, Any]:
    activation = next(name for name, kind in TOWER_ACTIVATIONS.items() if kind == tower.activation)
    return {key: getattr(tower, ours) for ours, key in _KEYS.items()} | {"hidden_act": activation}


def add_tower(table: NameTable, tower: Any, root: str, positions: str, *, convolves: bool = True) -> None:
    """`positions` is our path of the table. Unless it `convolves`, the patches' matrix is stored as we hold it."""
    stored: Any = {"shape": (tower.width, 3, tower.patch_size, tower.patch_size), "order": (0, 2, 3, 1)}
    table.add(f"{root}embeddings.patch_embedding.weight", "tower.patch_embedding.weight", **stored if convolves else {})
    table.add(f"{root}embeddings.patch_embedding.bias", "tower.patch_embedding.bias")
    table.add(f"{root}embeddings.position_embedding.weight", positions)
    for index in range(tower.depth):
        table.add_modules(f"{root}encoder.layers.{index}.", f"tower.blocks.{index}.", _BLOCK)
    table.add_module(f"{root}post_layernorm", "tower.norm")
