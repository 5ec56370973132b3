"""An mmproj file's keys and tensors, turned back into those of the published tower."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from zoo.checkpoint.foreign import Foreign, computed
from zoo.checkpoint.gguf.blocks import foreign
from zoo.checkpoint.gguf.container import Stored
from zoo.checkpoint.gguf.decoder import renamed
from zoo.configs.decoder import MAX_LAYERS
from zoo.configs.fields import Fields
from zoo.errors import CheckpointError

# The projector that goes with each architecture.
PROJECTORS = {
    "qwen2vl": "qwen2.5vl_merger",
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), "qwen3vl_merger"),
    "bailingmoe3": "ling3vl",
}
MEDIA_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_KEYS = {
    "block_count": "depth",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_heads",
    "patch_size": "patch_size",
    "projection_dim": "out_hidden_size",
    "spatial_merge_size": "spatial_merge_size",
}
_BLOCK = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
_MLP = {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
_GATED_MLP = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
_DEEPSTACK = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
_ROOT = "model.visual."
_MERGERS = {
    "qwen2.5vl_merger": {"v.post_ln": "merger.ln_q", "mm.0": "merger.mlp.0", "mm.2": "merger.mlp.2"},
    "qwen3vl_merger": {"v.post_ln": "merger.norm", "mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"},
    "ling3vl": {"mm.input_norm": "merger.norm"},
}


class Tower:
    """`keys` are those after "clip.vision."."""

    def __init__(self, projector: str, keys: Fields, stored: Mapping[str, Stored]) -> None:
        self.projector, self.keys, self.stored = projector, keys, stored
        self.is_windowed = projector == PROJECTORS["qwen2vl"]
        self.deepstack = [index for index, flag in enumerate(keys.sequence("is_deepstack_layers", ())) if flag]

    def config(self) -> dict[str, Any]:
        keys = self.keys
        values = {ours: keys.get(key) for key, ours in _KEYS.items() if key in keys}
        # Old files have a wrong feed_forward_length.
        values["intermediate_size"] = self._shape(f"v.blk.0.ffn_{'gate' if self.is_windowed else 'up'}.weight")[0]
        if self.is_windowed:
            every, depth = keys.integer("n_wa_pattern"), keys.integer("block_count", maximum=MAX_LAYERS)
            full = {"fullatt_block_indexes": list(range(every - 1, depth, every))}
            # No file holds the pace of a video's positions, which is the same in every release.
            return values | full | {"window_size": keys.integer("window_size", 112), "tokens_per_second": 2}
        values["num_position_embeddings"] = self._shape("v.position_embd.weight")[0]
        return values | {"deepstack_visual_indexes": self.deepstack}

    def preprocessor(self) -> dict[str, Any]:
        limits = {f"{end}_pixels": self.keys.get(f"image_{end}_pixels", None) for end in ("min", "max")}
        colours = {key: self.keys.numbers(key) for key in ("image_mean", "image_std")}
        return colours | {key: limit for key, limit in limits.items() if limit}

    def tensors(self) -> Iterator[tuple[str, Foreign]]:
        tensors = {name: foreign(stored) for name, stored in self.stored.items()}
        _join(tensors, ["v.patch_embd.weight", "v.patch_embd.weight.1"], "v.patch_embd.weight", np.stack, 2)
        for name in [name for name in tensors if ".attn_q." in name]:
            parts = [name.replace("attn_q", f"attn_{part}") for part in "qkv"]
            _join(tensors, parts, name.replace("attn_q", "attn_qkv"), np.concatenate, 0)
        names = {"v.patch_embd": "patch_embed.proj", "v.position_embd": "pos_embed", **_MERGERS[self.projector]}
        block = _BLOCK | (_GATED_MLP if self.is_windowed else _MLP)
        if self.is_windowed and self._shape("v.blk.0.ffn_down.weight") == self._shape(
            "v.blk.0.ffn_gate.weight"
        ) != self._shape("v.blk.0.ffn_up.weight"):
            block |= {"ffn_up": block["ffn_down"], "ffn_down": block["ffn_up"]}  # As old files have them.
        for place, index in enumerate(self.deepstack):
            names |= {
                f"v.deepstack.{index}.{key}": f"deepstack_merger_list.{place}.{ours}"
                for key, ours in _DEEPSTACK.items()
            }
        names = {key: _ROOT + ours for key, ours in names.items()}
        names = {"mm.0": "linear_proj.0", "mm.2": "linear_proj.2"} | names
        for name, tensor in tensors.items():
            match = re.fullmatch(r"v\.blk\.(\d+)\.(.+)", name)
            yield (
                f"{_ROOT}blocks.{match[1]}.{renamed(match[2], block, name)}" if match else renamed(name, names, name),
                tensor,
            )

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.stored:
            raise CheckpointError(f"{self.keys.source} has no tensor {name}")
        return self.stored[name].shape


def _join(tensors: dict[str, Foreign], names: list[str], whole: str, join: Any, axis: int) -> None:
    parts = [tensors.pop(name) for name in names if name in tensors]
    if len(parts) != len(names) or len({part.shape for part in parts}) != 1 or len(parts[0].shape) <= axis:
        raise CheckpointError(f"the tower needs the tensors {', '.join(names)}, all of one shape")
    before, after = parts[0].shape[:axis], parts[0].shape[axis:]
    shape = (*before, len(parts), *after) if join is np.stack else (*before, len(parts) * after[0], *after[1:])
    tensors[whole] = computed(shape, lambda: join([part.whole().astype(np.float32) for part in parts], axis))
