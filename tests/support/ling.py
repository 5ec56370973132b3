"""A tiny Ling-3.0 in its published layout. transformers has no Ling-3.0 VL, so its reference is put together here."""

import copy
import json

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.ernie4_5_vl_moe.modeling_ernie4_5_vl_moe import Ernie4_5_VLMoeTextRotaryEmbedding

from tests.support import tokenizer
from tests.support.reference import randomize
from tests.support.tiny import VOCAB
from tests.support.tokenizer import IMAGE_PAD, VIDEO_PAD, VISION_END, VISION_START

VIDEO_START, VIDEO_END = tokenizer.VOCAB_SIZE, tokenizer.VOCAB_SIZE + 1
WIDTH = 44

TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 52,
    "num_hidden_layers": 4,
    "layer_group_size": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 10,
    "kv_lora_rank": 22,
    "q_lora_rank": None,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 16,
    "v_head_dim": 14,
    "short_conv_kernel_size": 4,
    "kda_safe_gate": True,
    "kda_lower_bound": -5.0,
    "num_experts": 15,
    "num_experts_per_tok": 4,
    "n_group": 5,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "moe_intermediate_size": 18,
    "expert_swiglu_limit_list": [0.1, 0.6, 0, 0.6],
    "share_expert_swiglu_limit_list": [0.1, 0.4, 0.9, 0.4],
    "rope_theta": 300.0,
    "rms_norm_eps": 1e-3,
    "max_position_embeddings": 4096,
    "pad_token_id": tokenizer.END_OF_TEXT,
    "eos_token_id": tokenizer.IM_END,
}
# What published configs have and transformers does not read.
PUBLISHED_TEXT = {
    "model_type": "bailing_hybrid",
    "kda_lower_bound": -5,
    "partial_rotary_factor": 0.5,
    "rotary_dim": 5,
    "use_qk_norm": True,
    "no_kda_lora": True,
    "gated_attention_proj_granularity_type": "head_wise",
    "score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_shared_expert_intermediate_size": 18,
    "num_nextn_predict_layers": 1,
    "num_kv_heads_for_linear_attn": 0,
    "router_dtype": "fp32",
    "linear_silu": True,
    "group_norm_size": 1,
    "image_patch_token": IMAGE_PAD,
    "video_start_token": VIDEO_START,
}
TOWER = {"depth": 2, "hidden_size": 36, "num_heads": 3, "intermediate_size": 50, "num_position_embeddings": 49}
PUBLISHED_SEEING = {
    "model_type": "bailing_moe_v3_vl",
    "norm_query_embeds": False,
    "image_token_id": IMAGE_PAD,
    "video_token_id": VIDEO_PAD,
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
    "mrope_section": [2, 3, 3],
    "text_config": TEXT | PUBLISHED_TEXT,
    "vision_config": TOWER
    | {"disable_merger_proj": True, "out_hidden_size": 4096, "deepstack_visual_indexes": [8, 16, 24]},
}
IMAGE_PROCESSOR = transformers.Qwen2VLImageProcessorPil(
    patch_size=16,
    size={"shortest_edge": 4096, "longest_edge": 4_194_304},
    image_mean=[0.48145466, 0.4578275, 0.40821073],
    image_std=[0.26862954, 0.26130258, 0.27577711],
)


def text_peer(**changes):
    peer = randomize(
        transformers.BailingHybridForCausalLM(transformers.BailingHybridConfig(**copy.deepcopy(TEXT | changes)))
    )
    peer.set_experts_implementation("eager")  # The default one needs sizes that are multiples of 4.
    generator = torch.Generator().manual_seed(1)
    for name, tensor in peer.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            # Mostly negative scores, which tell a mask of -inf from one of 0.
            tensor.copy_(0.2 * torch.randn(tensor.shape, generator=generator) - 0.8)
        elif name.endswith("dt_bias"):
            # From channels that remember across chunks to ones that forget at the bound.
            tensor.copy_(10 * torch.randn(tensor.shape, generator=generator) - 8)
    return peer


def write_published(folder, peer, values, more_tensors=()):
    """transformers' own files stay in the subfolder "resaved"."""
    peer.save_pretrained(folder / "resaved")
    tensors = load_file(folder / "resaved" / "model.safetensors") | dict(more_tensors)
    for index, kind in enumerate(peer.config.layer_types):
        root = f"model.layers.{index}.attention."
        if kind == "linear_attention":
            tensors[f"{root}o_proj.weight"] = tensors.pop(f"{root}dense.weight")
    tensors[f"model.layers.{peer.config.num_hidden_layers}.eh_proj.weight"] = torch.ones(WIDTH, 2 * WIDTH)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(values))
    path = tokenizer.write_tokenizer(folder) / "tokenizer.json"
    pipeline = tokenizers.Tokenizer.from_file(str(path))
    pipeline.add_special_tokens(["<|video_start|>", "<|video_end|>"])
    pipeline.save(str(path))
    return folder


def centered_positions(token_ids, grids):
    """[3, length], walking the tokens with a cursor. `grids` has each picture's rows and columns of tokens."""
    positions, cursor, grids = [], 0, iter(grids)
    while len(positions) < len(token_ids):
        rows, columns = next(grids) if token_ids[len(positions)] in (IMAGE_PAD, VIDEO_PAD) else (1, 1)
        top, left = cursor - (rows - 1) // 2, cursor - (columns - 1) // 2
        positions += [(cursor, top + row, left + column) for row in range(rows) for column in range(columns)]
        cursor += 1
    return np.array(positions).T


class GivenRotation(torch.nn.Module):
    """Stands in for the decoder's rotary module. ERNIE's deals out channels as Ling does, but lists time last."""

    def __init__(self, positions):
        super().__init__()
        rope = {"rope_type": "default", "rope_theta": TEXT["rope_theta"], "mrope_section": [3, 3, 2]}
        config = transformers.Ernie4_5_VLMoeTextConfig(hidden_size=16, num_attention_heads=1, rope_parameters=rope)
        turns = Ernie4_5_VLMoeTextRotaryEmbedding(config)(torch.zeros(1), torch.tensor(positions)[:, None])
        self.turns = tuple(part[..., ::2].repeat(1, 1, 2) for part in turns)

    def forward(self, *_, **__):
        return self.turns


class SeeingPeer:
    def __init__(self):
        self.text = text_peer()
        config = transformers.Qwen3VLVisionConfig(**TOWER, out_hidden_size=8, deepstack_visual_indexes=[])
        self.tower = randomize(transformers.Qwen3VLVisionModel(config), seed=2)
        layers = torch.nn.Linear(4 * TOWER["hidden_size"], WIDTH), torch.nn.GELU(), torch.nn.Linear(WIDTH, WIDTH)
        self.projector = randomize(torch.nn.Sequential(*layers), seed=3)

    def write(self, folder):
        tower = self.tower.state_dict(prefix="model.visual.")
        tensors = {name: tensor for name, tensor in tower.items() if "merger.linear" not in name}
        tensors |= self.projector.state_dict(prefix="linear_proj.")
        return write_published(folder, self.text, PUBLISHED_SEEING, tensors)

    def features(self, pixels, grid):
        hidden = self.tower(pixels, grid).last_hidden_state
        return self.projector(self.tower.merger.norm(hidden).reshape(len(hidden) // 4, -1))

    def image_features(self, image):
        """The features, and the picture's grid of tokens in a list."""
        pixels, grid = IMAGE_PROCESSOR(images=[image], return_tensors="pt").values()
        return self.features(pixels, grid), [(grid[0, 1:] // 2).tolist()]

    def video_features(self, frames):
        """As `image_features`, for an even number of frames that need no resizing."""
        pixels, grids = IMAGE_PROCESSOR(images=list(frames), return_tensors="pt").values()
        pairs, (_, rows, columns) = len(frames) // 2, grids[0].tolist()
        stills = pixels.reshape(pairs, 2, rows * columns, 3, 2, 256)[..., 0, :]
        pixels = stills.permute(0, 2, 3, 1, 4).reshape(pairs * rows * columns, -1)
        return self.features(pixels, torch.tensor([[pairs, rows, columns]])), [[rows // 2, columns // 2]] * pairs

    def logits(self, token_ids, features, grids, generated=()):
        """[length, vocab]. `generated` tokens follow the prompt, and are text whatever their ids."""
        ids = torch.tensor([*token_ids, *generated])
        embeddings = self.text.model.embed_tokens(ids)
        embeddings[np.flatnonzero(np.isin(token_ids, (IMAGE_PAD, VIDEO_PAD)))] = features
        self.text.model.rotary_emb = GivenRotation(centered_positions([*token_ids, *[0] * len(generated)], grids))
        return self.text(inputs_embeds=embeddings[None], use_cache=False).logits[0].numpy()
