"""Tiny transformers models of the families that take one medium, each with its processor."""

import copy
from typing import NamedTuple

import transformers

from tests.support import tokenizer
from tests.support.reference import LFM2, TEXT, randomize
from tests.support.tiny import VOCAB

IMAGE, START, END = tokenizer.IMAGE_PAD, tokenizer.VISION_START, tokenizer.VISION_END
NAMED = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
STATISTICS = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
TOWER = {"num_hidden_layers": 2, "hidden_size": 36, "num_attention_heads": 3, "intermediate_size": 50, "patch_size": 4}
ROPE = {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [2, 3, 3]}}
BARE = tokenizer.TEMPLATE.replace("<|vision_start|>", "").replace("<|vision_end|>", "")
TILES = ["<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
TILES += [f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)]


class Tiny(NamedTuple):
    """`processor` takes a tokenizer that has the `named` and `added` tokens."""

    model_type: str
    config: dict
    processor: object
    template: str = tokenizer.TEMPLATE
    named: dict = NAMED
    added: tuple = ()
    medium: str = "image"


def gemma(text, **tower):
    text = TEXT | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 21, "final_logit_softcapping": 3.0} | text
    text |= {
        "num_hidden_layers": 5,
        "layer_types": [f"{kind}_attention" for kind in ["sliding", "full", "sliding", "sliding", "full"]],
    }
    tower |= TOWER | {"num_key_value_heads": 3, "head_dim": 12, "position_embedding_size": 300, "rms_norm_eps": 1e-3}
    ids = {"image_token_id": IMAGE, "boi_token_id": START, "eoi_token_id": END, "video_token_id": tokenizer.VIDEO_PAD}
    named = {"image_token": "<|image_pad|>", "boi_token": "<|vision_start|>", "eoi_token": "<|vision_end|>"}
    named |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}

    def processor(words):
        images = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
        sound, videos = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
        return transformers.Gemma4Processor(sound, images, words, videos)

    return Tiny("gemma4", {"text_config": text, "vision_config": tower, **ids}, processor, BARE, named)


def glm_processor(words):
    size = {"shortest_edge": 24 * 24, "longest_edge": 2 * 60 * 60}
    images = transformers.Glm46VImageProcessorPil(size=size, patch_size=4, **STATISTICS)
    return transformers.Glm46VProcessor(images, words, transformers.Glm46VVideoProcessor())


def paddle_processor(words):
    images = transformers.PaddleOCRVLImageProcessorPil(min_pixels=24**2, max_pixels=60**2, patch_size=4, **STATISTICS)
    return transformers.PaddleOCRVLProcessor(images, words)


def lfm2_processor(words):
    sizes = {"encoder_patch_size": 4, "tile_size": 32, "min_image_tokens": 4, "max_image_tokens": 20, "max_tiles": 4}
    return transformers.Lfm2VlProcessor(transformers.Lfm2VlImageProcessor(**sizes, **STATISTICS), words)


def asr_processor(words):
    return transformers.Qwen3ASRProcessor(transformers.Qwen3ASRFeatureExtractor(feature_size=20), words)


EARS = {"num_mel_bins": 20, "encoder_layers": 2, "encoder_attention_heads": 3, "encoder_ffn_dim": 50, "d_model": 36}
EARS |= {"output_dim": 60, "downsample_hidden_size": 5}
SHARING = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
SHARING |= {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": VOCAB, "pad_token_id": 3}
ROUTED = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 18}
ROUTED |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
GLM_TOWER = {"depth": 2, "hidden_size": 36, "num_heads": 3, "intermediate_size": 50, "patch_size": 4}
FAMILIES = {
    "gemma4_e": gemma(SHARING, use_clipped_linears=True),
    "gemma4_moe": gemma(ROUTED | {"hidden_size_per_layer_input": 0}, standardize=True),
    "glm_ocr": Tiny(
        "glm_ocr",
        {"text_config": TEXT | ROPE, "vision_config": GLM_TOWER | {"out_hidden_size": 60, "rms_norm_eps": 1e-3}}
        | {"image_token_id": IMAGE, "image_start_token_id": START, "image_end_token_id": END},
        glm_processor,
    ),
    "paddleocr_vl": Tiny(
        "paddleocr_vl",
        {"text_config": TEXT | ROPE | {"tie_word_embeddings": False}, "vision_config": TOWER | {"image_size": 38}}
        | {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}
        | {"tie_word_embeddings": False},
        paddle_processor,
    ),
    "lfm2_vl": Tiny(
        "lfm2_vl",
        {"text_config": LFM2 | {"vocab_size": VOCAB + 20, "block_auto_adjust_ff_dim": False}, "image_token_id": IMAGE}
        | {"vision_config": TOWER | {"num_patches": 49, "vision_use_head": False}, "projector_hidden_size": 34},
        lfm2_processor,
        BARE,
        added=tuple(TILES),
    ),
    "qwen3_asr": Tiny(
        "qwen3_asr",
        {"text_config": TEXT | {"model_type": "qwen3", "head_dim": 16}, "audio_config": EARS, "audio_token_id": IMAGE}
        | {"pad_token_id": tokenizer.END_OF_TEXT, "eos_token_id": [tokenizer.IM_END]},
        asr_processor,
        tokenizer.TEMPLATE.replace("('image', 'video')", "['audio']").replace("' ~ part.type ~ '", "image"),
        {"audio_token": "<|image_pad|>", "audio_bos_token": "<|vision_start|>", "audio_eos_token": "<|vision_end|>"},
        ("<asr_text>",),
        "audio",
    ),
}


def save(name, folder):
    """transformers' model and processor."""
    tiny = FAMILIES[name]
    config = transformers.AutoConfig.for_model(tiny.model_type, **copy.deepcopy(tiny.config))
    peer = randomize(transformers.AutoModelForMultimodalLM.from_config(config, experts_implementation="eager"))
    peer.save_pretrained(folder)
    tokenizer.write_tokenizer(folder, template=tiny.template)
    words = transformers.TokenizersBackend.from_pretrained(folder, extra_special_tokens=dict(tiny.named))
    words.add_tokens(list(tiny.added), special_tokens=True)
    processor = tiny.processor(words)
    processor.chat_template = tiny.template
    processor.save_pretrained(folder)
    return peer, processor
