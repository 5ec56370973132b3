"""Tiny transformers models of every family, with awkward sizes and every weight randomised."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from tests.support import tokenizer
from tests.support.tiny import VOCAB

torch.set_num_threads(1)


class Saved(NamedTuple):
    peer: Any
    folder: Path
    model: Any


TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 60,
    "intermediate_size": 44,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-3,
    "eos_token_id": tokenizer.END_OF_TEXT,
    "bos_token_id": None,
}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 18}
WINDOW = {"use_sliding_window": True, "sliding_window": 11}
HYBRID = TEXT | {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
    "rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
HYBRID_MOE = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 22}
QWEN3_VL_TEXT = TEXT | {"head_dim": 16, "rope_parameters": {"rope_theta": 300.0, "mrope_section": [4, 2, 2]}}
TOWER = {"depth": 3, "hidden_size": 36, "num_heads": 3, "intermediate_size": 50, "out_hidden_size": 60}
QWEN3_TOWER = TOWER | {"num_position_embeddings": 49}
GRANITE = {"attention_multiplier": 0.2, "residual_multiplier": 0.6, "embedding_multiplier": 5.0, "logits_scaling": 3.0}
LFM2 = {key: value for key, value in TEXT.items() if key != "rms_norm_eps"}
LFM2 |= {"norm_eps": 1e-3, "layer_types": ["conv", "full_attention", "conv"]}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 300.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 96,
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 300.0, "original_max_position_embeddings": 64}
LONGROPE |= {"short_factor": [0.9, 1.5, 2.5, 7.0], "long_factor": [0.9, 1.5, 2.5, 7.0]}


def seeing(text, tower, **others):
    return {
        "text_config": text,
        "vision_config": tower,
        "image_token_id": tokenizer.IMAGE_PAD,
        "video_token_id": tokenizer.VIDEO_PAD,
        "vision_start_token_id": tokenizer.VISION_START,
        "vision_end_token_id": tokenizer.VISION_END,
        **others,
    }


TEXT_MODELS = {
    "llama": ("llama", TEXT | {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3}),
    "mistral": ("mistral", TEXT | {"sliding_window": 11, "head_dim": 8, "rope_parameters": LONGROPE}),
    "qwen2": ("qwen2", TEXT | WINDOW | {"max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", TEXT | {"head_dim": 16, "rope_parameters": YARN}),
    "qwen3_moe": ("qwen3_moe", TEXT | EXPERTS | WINDOW | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", HYBRID_MOE),
    "granitemoe": ("granitemoe", TEXT | GRANITE | {"num_local_experts": 7, "num_experts_per_tok": 3}),
    "lfm2": (
        "lfm2",
        LFM2 | {"conv_bias": True, "block_ff_dim": 70, "block_multiple_of": 8, "block_ffn_dim_multiplier": 1.3},
    ),
    "lfm2_moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.7, "conv_L_cache": 4}),
}
VISION_MODELS = {
    "qwen3_5": ("qwen3_5", seeing(HYBRID, QWEN3_TOWER, tie_word_embeddings=True)),
    "qwen3_5_moe": ("qwen3_5_moe", seeing(HYBRID_MOE, QWEN3_TOWER)),
    "qwen3_vl": ("qwen3_vl", seeing(QWEN3_VL_TEXT, QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]})),
    "qwen3_vl_moe": ("qwen3_vl_moe", seeing(QWEN3_VL_TEXT | EXPERTS, QWEN3_TOWER | {"deepstack_visual_indexes": [1]})),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        seeing(
            TEXT
            | WINDOW
            | {"max_window_layers": 2, "rope_parameters": {"rope_theta": 300.0, "mrope_section": [1, 2, 2]}},
            TOWER | {"fullatt_block_indexes": [1], "window_size": 84, "tokens_per_second": 3},
        ),
    ),
}
MODELS = TEXT_MODELS | VISION_MODELS


def randomize(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        stored = [(name, buffer) for name, buffer in module.named_buffers() if name in module.state_dict()]
        for name, weight in [*module.named_parameters(), *stored]:
            noise = torch.randn(weight.shape, generator=generator)
            if name.endswith(("A_log", "dt_bias")):
                weight.copy_(noise - 1)  # Slow enough that the state is remembered across chunks.
            elif weight.ndim == 0:
                weight.copy_((1.5 + 0.2 * noise) * (-1 if name.endswith("min") else 1))  # Tight enough to clip.
            elif name.endswith(("std_bias", "std_scale")):
                weight.copy_(1 + 0.3 * noise)
            elif weight.ndim == 1:
                weight.add_(0.3 * noise)
            else:
                weight.copy_(noise * (weight.shape[-1] if "experts" in name else weight[0].numel()) ** -0.5)
    return module.eval().requires_grad_(False)


def save_model(name, folder, options=None):
    model_type, options = MODELS[name][0], options or MODELS[name][1]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(options))
    auto = transformers.AutoModelForImageTextToText if name in VISION_MODELS else transformers.AutoModelForCausalLM
    peer = randomize(auto.from_config(config, experts_implementation="eager"))
    peer.save_pretrained(folder, max_shard_size="150kB")
    tokenizer.write_tokenizer(folder)
    if name in VISION_MODELS:
        make_processor(name, folder).save_pretrained(folder)
    return peer


def make_processor(name, folder):
    """With small pixel budgets, and Pillow's resizing for images."""
    size = {"shortest_edge": 56 * 56, "longest_edge": 200 * 200}
    if name == "qwen2_5_vl":
        kind, options = transformers.Qwen2_5_VLProcessor, {}
        videos = transformers.Qwen2VLVideoProcessor(size=size, do_sample_frames=True, fps=2)
    else:
        kind = transformers.Qwen3VLProcessor
        options = {"patch_size": 16, "image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
        videos = transformers.Qwen3VLVideoProcessor(size={**size, "longest_edge": 8 * 96 * 96}, **options)
    return kind(
        image_processor=transformers.Qwen2VLImageProcessorPil(size=size, **options),
        video_processor=videos,
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder),
        chat_template=tokenizer.TEMPLATE,
    )


def greedy(peer, count, **inputs):
    inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    output = peer.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=[], pad_token_id=0)
    return output[0, inputs["input_ids"].shape[1] :].tolist()
