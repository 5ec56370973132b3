"""llama.cpp's keys and tensors of a language model, turned back into config.json and the published tensors."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from zoo.checkpoint.foreign import Foreign, computed, joined
from zoo.checkpoint.gguf.blocks import foreign, reshaped
from zoo.checkpoint.gguf.container import Stored
from zoo.configs.decoder import MAX_LAYERS
from zoo.configs.fields import Fields
from zoo.errors import CheckpointError

# Each architecture's model_type without a tower, and with one.
MODEL_TYPES = {
    "llama": ("llama", None),
    "granitemoe": ("granitemoe", None),
    "qwen2": ("qwen2", None),
    "qwen3": ("qwen3", None),
    "qwen3moe": ("qwen3_moe", None),
    "qwen2vl": ("qwen2", "qwen2_5_vl"),
    "qwen3vl": ("qwen3", "qwen3_vl"),
    "qwen3vlmoe": ("qwen3_moe", "qwen3_vl_moe"),
    "qwen35": ("qwen3_5_text", "qwen3_5"),
    "qwen35moe": ("qwen3_5_moe_text", "qwen3_5_moe"),
    "bailingmoe3": ("bailing_hybrid", "bailing_moe_v3_vl"),
}
_KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_GRANITE_KEYS = {
    "expert_count": "num_local_experts",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_QWEN3_5_KEYS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_LING_KEYS = {
    "attention.head_count_kv": None,
    "attention.key_length": None,
    "kda.head_dim": "head_dim",
    "kda.gate_lower_bound": "kda_lower_bound",
    "kda.safe_gate": "kda_safe_gate",
    "ssm.conv_kernel": "short_conv_kernel_size",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "rope.dimension_count": "qk_rope_head_dim",
    "leading_dense_block_count": "first_k_dense_replace",
    "swiglu_clamp_exp": "expert_swiglu_limit_list",
    "swiglu_clamp_shexp": "share_expert_swiglu_limit_list",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_shared_count": "num_shared_experts",
    "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
}
_YARN_KEYS = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}

_PROJECTIONS = ("gate", "up", "down")
_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _PROJECTIONS},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _PROJECTIONS},
}
_GRANITE_NAMES = {
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_up_exps.weight": "block_sparse_moe.input_linear.weight",
    "ffn_down_exps.weight": "block_sparse_moe.output_linear.weight",
}
_QWEN3_5_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_out": "linear_attn.out_proj",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
_DRAFT_HEAD_NAMES = {
    "nextn.eh_proj.weight": "mtp.fc.weight",
    "nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "mtp.norm.weight",
}
_LING_NAMES = {
    "attn_output": "attention.dense",
    "attn_q_a": "attention.q_a_proj",
    "attn_q_a_norm": "attention.q_a_layernorm",
    "attn_q_b": "attention.q_b_proj",
    "attn_kv_a_mqa": "attention.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "attention.kv_a_layernorm",
    "attn_kv_b": "attention.kv_b_proj",
    "attn_gate": "attention.g_proj",
    "ssm_f_a": "attention.f_proj",
    "ssm_g_a": "attention.g_proj",
    "ssm_beta": "attention.b_proj",
    "ssm_norm": "attention.o_norm",
    "ssm_a": "attention.A_log",
    "ssm_dt.bias": "attention.dt_bias",
    "exp_probs_b.bias": "mlp.gate.expert_bias",
    **{f"attn_{part}": f"attention.{part}_proj" for part in "qkv"},
    **{f"ssm_conv1d_{part}": f"attention.{part}_conv1d" for part in "qkv"},
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in _PROJECTIONS},
}

Layer = dict[str, Foreign]


class Decoder:
    """Llama's layout as the Qwen families have it. `keys` are those after the architecture's name."""

    key_names: Mapping[str, str | None] = _KEYS
    names = _NAMES
    embedding = "embed_tokens"

    def __init__(self, keys: Fields, stored: Mapping[str, Stored], *, sees: bool) -> None:
        self.keys, self.stored, self.sees = keys, dict(stored), sees
        self.blocks = keys.integer("block_count", maximum=MAX_LAYERS)
        self.layers = self.blocks - keys.integer("nextn_predict_layers", 0, minimum=0, maximum=self.blocks - 1)
        self.root = "model.language_model." if sees else "model."

    def config(self) -> dict[str, Any]:
        keys = self.keys
        if "token_embd.weight" not in self.stored:
            raise CheckpointError(f"{keys.source} has no tensor token_embd.weight")
        values = {ours: keys.get(key) for key, ours in self.key_names.items() if key in keys and ours}
        values |= {"num_hidden_layers": self.layers, "vocab_size": self.stored["token_embd.weight"].shape[0]}
        values |= {"tie_word_embeddings": "output.weight" not in self.stored, "rope_parameters": self.rope()}
        values |= self.implied()
        # The tensors' shapes say all that these do.
        keys.ignore("vocab_size", "attention.value_length", "n_deepstack_layers", "rope.scaling.finetuned")
        if unread := [keys.prefix + key for key in keys.values if keys.prefix + key not in keys.consulted]:
            warnings.warn(f"{keys.source} has keys that its model does not use: {', '.join(unread)}", stacklevel=2)
        return values

    def implied(self) -> dict[str, Any]:
        """The keys of config.json that no one key of the file gives."""
        self.keys.expect(**{"rope.dimension_count": self.head_dim, "attention.causal": True})
        if "expert_count" not in self.keys:
            return {}
        dense = [index for index in range(self.layers) if f"blk.{index}.ffn_up.weight" in self.stored]
        return {"norm_topk_prob": self.keys.flag("expert_weights_norm", True), "mlp_only_layers": dense}

    @property
    def head_dim(self) -> int:
        usual = self.keys.integer("embedding_length") // self.keys.integer("attention.head_count")
        return self.keys.integer("attention.key_length", usual)

    def rope(self) -> dict[str, Any]:
        keys, kind = self.keys, self.keys.choice("rope.scaling.type", ("none", "linear", "yarn"), "none")
        values = {ours: keys.get(f"rope.scaling.{key}", None) for key, ours in _YARN_KEYS.items()}
        values = {"rope_type": kind} | values if kind != "none" else {"rope_type": "default"}
        # The position axes all agree for text.
        if "rope.dimension_sections" in keys and self.sees:
            values["mrope_section"] = keys.integers("rope.dimension_sections")[:3]
        values["rope_theta"] = keys.number("rope.freq_base", 10_000.0)
        return {key: value for key, value in values.items() if value is not None}

    def tensors(self) -> Iterator[tuple[str, Foreign]]:
        outside = {"token_embd": self.root + self.embedding, "output_norm": f"{self.root}norm", "output": "lm_head"}
        layers: dict[str, Layer] = {str(index): {} for index in range(self.blocks)}
        for name, stored in self.stored.items():
            if (match := re.fullmatch(r"blk\.(\d+)\.(.+)", name)) and match[1] in layers:
                layers[match[1]][match[2]] = foreign(stored)
            else:
                yield renamed(name, outside, name), foreign(stored)
        for index, layer in enumerate(layers.values()):
            yield from self.layer(index, layer)

    def layer(self, index: int, layer: Layer) -> Iterator[tuple[str, Foreign]]:
        self.restore(layer)
        for name, tensor in layer.items():
            root = f"{self.root}layers.{index}." if index < self.layers else f"mtp.layers.{index - self.layers}."
            yield _DRAFT_HEAD_NAMES.get(name) or root + renamed(name, self.names, f"blk.{index}.{name}"), tensor

    def restore(self, layer: Layer) -> None:
        """Undoes what the converter did to a layer's tensors, under their GGUF names."""
        fuse(layer, "ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_gate_up_exps.weight")
        if "attn_output.weight" in layer:
            shared = self.keys.integer("attention.head_count_kv", self.keys.integer("attention.head_count"))
            for kind in ("weight", "bias"):
                parts = (f"attn_{part}.{kind}" for part in "qkv")
                _split(layer, f"attn_qkv.{kind}", [-2 * shared * self.head_dim, -shared * self.head_dim], *parts)


class Llama(Decoder):
    def implied(self) -> dict[str, Any]:
        biases = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_down.bias"}
        return super().implied() | {key: True for key, name in biases.items() if name in self.stored}

    def rope(self) -> dict[str, Any]:
        """A file has only the divisors that Llama 3's rule gives. All but the factor are the same in every release."""
        values, stored = super().rope(), self.stored.pop("rope_freqs.weight", None)
        if stored is None:
            return values
        if stored.shape == (self.head_dim // 2,) and stored.type.name == "F32" and values["rope_type"] == "default":
            divisors = np.frombuffer(stored.peek(), np.float32)
            turns = 8192 / (2 * np.pi * values["rope_theta"] ** np.linspace(0, 1, len(divisors), endpoint=False))
            kept, factor = np.clip((turns - 1) / 3, 0, 1), float(divisors[-1])
            if np.allclose(divisors * (kept * factor + 1 - kept), factor, rtol=1e-4):
                rule = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
                return values | {"rope_type": "llama3", "factor": factor, **rule}
        raise CheckpointError("tensor rope_freqs.weight follows another rule than Llama 3's, which is not implemented")

    def restore(self, layer: Layer) -> None:
        """llama.cpp turns neighbouring channels, where we turn channels half a head apart."""
        super().restore(layer)
        for name in [name for name in layer if name.startswith(("attn_q.", "attn_k."))]:
            heads = np.arange(_whole_number(layer[name].shape[0], self.head_dim, name) * self.head_dim)
            layer[name] = _taken(layer[name], heads.reshape(-1, self.head_dim // 2, 2).swapaxes(1, 2).ravel(), name)


class Granite(Llama):
    key_names, names = _KEYS | _GRANITE_KEYS, _NAMES | _GRANITE_NAMES

    def implied(self) -> dict[str, Any]:
        self.keys.expect(expert_shared_feed_forward_length=0)
        return super().implied() | {"norm_topk_prob": None, "mlp_only_layers": None}


class Qwen35(Decoder):
    key_names, names = _KEYS | _QWEN3_5_KEYS, _NAMES | _QWEN3_5_NAMES

    def implied(self) -> dict[str, Any]:
        self.keys.ignore("full_attention_interval", "attention.recurrent_layers")
        linear = [f"blk.{index}.ssm_out.weight" in self.stored for index in range(self.layers)]
        return {
            "layer_types": ["linear_attention" if is_linear else "full_attention" for is_linear in linear],
            "linear_value_head_dim": self.keys.integer("ssm.inner_size") // self.keys.integer("ssm.time_step_rank"),
        }

    def rope(self) -> dict[str, Any]:
        sections = self.keys.integers("rope.dimension_sections")[:3]
        fraction = self.keys.integer("rope.dimension_count") / self.head_dim
        return super().rope() | {"mrope_section": sections, "partial_rotary_factor": fraction}

    def tensors(self) -> Iterator[tuple[str, Foreign]]:
        """The file has 1 + w for a norm's w."""
        for name, tensor in super().tensors():
            is_centered = "norm" in name and "linear_attn" not in name
            yield name, _mapped(tensor, lambda stored: stored - 1) if is_centered else tensor

    def restore(self, layer: Layer) -> None:
        super().restore(layer)
        if (gate := layer.get(name := "ffn_gate_inp_shexp.weight")) is not None:
            layer[name] = reshaped(gate, (1, gate.shape[-1]), name)
        if (out := layer.get("ssm_out.weight")) is None:
            return
        heads, groups, inner = (
            self.keys.integer(f"ssm.{key}") for key in ("time_step_rank", "group_count", "inner_size")
        )
        if inner != out.shape[-1] or inner % heads or heads % groups:
            raise self.keys.error("ssm.inner_size", f"is {inner}, which does not suit ssm_out and the numbers of heads")
        _split(layer, "attn_qkv_gate.weight", [-inner], "attn_qkv.weight", "attn_gate.weight")
        _split(layer, "ssm_beta_alpha.weight", [heads], "ssm_beta.weight", "ssm_alpha.weight")
        # The file takes one value head from each key head in turn. They are the last rows of each of these.
        order = np.arange(heads).reshape(-1, groups).T.ravel()
        channels = np.arange(inner).reshape(heads, -1)[order].ravel()
        by_head = dict.fromkeys(("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"), order)
        for name, rows in (
            by_head | dict.fromkeys(("attn_qkv.weight", "attn_gate.weight", "ssm_conv1d.weight"), channels)
        ).items():
            if name in layer:
                before = max(layer[name].shape[0] - len(rows), 0)
                layer[name] = _taken(layer[name], np.concatenate([np.arange(before), before + rows]), name)
        layer["ssm_out.weight"] = out if heads == groups else out.columns(order)
        if "ssm_a" in layer:
            layer["ssm_a"] = _mapped(layer["ssm_a"], lambda stored: np.log(-stored))
        if (conv := layer.get(name := "ssm_conv1d.weight")) is not None:
            layer[name] = reshaped(conv, (conv.shape[0], 1, conv.shape[-1]), name)


class Ling(Decoder):
    key_names, names, embedding = {**_KEYS, **_LING_KEYS}, _NAMES | _LING_NAMES, "word_embeddings"

    def __init__(self, keys: Fields, stored: Mapping[str, Stored], *, sees: bool) -> None:
        super().__init__(keys, stored, sees=sees)
        self.root = "model."

    def implied(self) -> dict[str, Any]:
        keys = self.keys
        keys.expect(expert_gating_func=2)  # Sigmoid.
        kinds = [
            "full_attention" if heads else "linear_attention" for heads in keys.integers("attention.head_count_kv")
        ]
        plain_dim = keys.integer("attention.key_length_mla") - keys.integer("rope.dimension_count")
        return {"layer_types": kinds[: self.layers], "layer_group_size": 1, "qk_nope_head_dim": plain_dim}

    def layer(self, index: int, layer: Layer) -> Iterator[tuple[str, Foreign]]:
        """Multi-token layers have no use here. Experts are published one by one."""
        if index >= self.layers:
            return
        if (both := layer.get("ffn_gate_up_exps.weight")) is not None and len(both.shape) == 3:
            layer["ffn_gate_exps.weight"] = both.rows(lambda rows: rows[:, : rows.shape[1] // 2])
            layer["ffn_up_exps.weight"] = layer.pop("ffn_gate_up_exps.weight").rows(
                lambda rows: rows[:, rows.shape[1] // 2 :]
            )
        for part in _PROJECTIONS:
            if len(getattr(layer.get(name := f"ffn_{part}_exps.weight"), "shape", ())) == 3:
                bank = layer.pop(name)
                for expert in range(min(bank.shape[0], self.keys.integer("expert_count", maximum=2**12))):
                    yield f"model.layers.{index}.mlp.experts.{expert}.{part}_proj.weight", bank.item(expert)
        for name, tensor in super().layer(index, layer):
            yield name.replace("attention.dense", "attention.o_proj") if "ssm_a" in layer else name, tensor

    def restore(self, layer: Layer) -> None:
        for name, tensor in layer.items():
            if name.startswith("ssm_conv1d"):
                layer[name] = reshaped(tensor, (tensor.row_numbers.size, 1, tensor.shape[-1]), name)
            elif name == "ssm_a":
                layer[name] = _mapped(reshaped(tensor, (int(np.prod(tensor.shape)),), name), np.log)
        if layer.keys() >= {"attn_k_b.weight", "attn_v_b.weight"}:
            key, value = layer.pop("attn_k_b.weight"), layer.pop("attn_v_b.weight")
            if len(key.shape) != 3 or key.shape[:2] != value.shape[::2] or len(value.shape) != 3:
                raise CheckpointError(
                    f"attn_k_b is {list(key.shape)}, which does not suit attn_v_b, {list(value.shape)}"
                )
            # The keys' half is stored transposed, so its blocks run the other way.
            shape = key.shape[0] * (key.shape[2] + value.shape[1]), key.shape[1]
            layer["attn_kv_b.weight"] = computed(shape, lambda: np.hstack([key.whole().swapaxes(1, 2), value.whole()]))


DECODERS = dict.fromkeys(MODEL_TYPES, Decoder)
DECODERS |= {"llama": Llama, "granitemoe": Granite, "qwen35": Qwen35, "qwen35moe": Qwen35, "bailingmoe3": Ling}


def renamed(name: str, names: Mapping[str, str], stored_name: str) -> str:
    """`names` has whole names, or modules whose weight and bias follow them."""
    module, _, kind = name.rpartition(".")
    if name not in names and (module not in names or kind not in ("weight", "bias")):
        raise CheckpointError(f"the GGUF tensor {stored_name} has no place in this model")
    return names.get(name) or f"{names[module]}.{kind}"


def fuse(tensors: dict[str, Foreign], first: str, second: str, both: str) -> None:
    if first in tensors and second in tensors:
        if tensors[first].shape != tensors[second].shape or len(tensors[first].shape) < 2:
            raise CheckpointError(f"the tensors {first} and {second} are not matrices of one shape")
        tensors[both] = joined(tensors.pop(first), tensors.pop(second))


def _split(layer: Layer, name: str, cuts: list[int], *parts: str) -> None:
    if (tensor := layer.pop(name, None)) is not None:
        pieces = zip(parts, np.split(np.arange(tensor.shape[0]), cuts), strict=True)
        layer |= {part: _taken(tensor, rows, name) for part, rows in pieces}


def _taken(tensor: Foreign, indices: np.ndarray, name: str) -> Foreign:
    """`tensor[indices]`."""
    if indices.max(initial=0) >= tensor.shape[0]:
        raise CheckpointError(f"tensor {name} is {list(tensor.shape)}, which is too small for the file's keys")
    if len(tensor.shape) == 1:
        return computed(indices.shape, lambda: tensor.whole()[indices], tensor.dtype)
    return tensor.rows(lambda rows: rows[indices])


def _mapped(tensor: Foreign, change: Any) -> Foreign:
    return computed(tensor.shape, lambda: change(tensor.whole().astype(np.float32)))


def _whole_number(rows: int, head_dim: int, name: str) -> int:
    if rows % head_dim or head_dim % 2:
        raise CheckpointError(f"tensor {name} has {rows} rows, which are not pairs in heads of {head_dim}")
    return rows // head_dim
