"""The demo's two models before training: their configs, and the language model's tokenizer and template."""

import dataclasses
import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import zoo
from zoo.configs.decoder import (
    AttentionConfig,
    BlockConfig,
    DecoderConfig,
    DeltaNetConfig,
    MlpConfig,
    MoeConfig,
    NormConfig,
)
from zoo.configs.model import MediaTokens, ModelConfig
from zoo.configs.processor_files import settings_files
from zoo.configs.rope import RopeConfig
from zoo.configs.vae import VaeConfig
from zoo.configs.vision import VisionConfig
from zoo.demo.scenes import PLACES, SIDE, random_scene, scene_stream

_VOCAB = 384
_CONTROL_TOKENS = [
    "<|image_pad|>",
    "<|video_pad|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|end|>",
    "<|user|>",
    "<|assistant|>",
]
_END = _CONTROL_TOKENS.index("<|end|>")
# Three tokens around a question and its answer, so that five of them fit in 64 tokens.
_TEMPLATE = """\
{%- for message in messages %}
    {{- '<|assistant|>' if message.role == 'assistant' else '<|user|>' }}
    {%- if message.content is string %}
        {{- message.content }}
    {%- else %}
        {%- for part in message.content %}
            {{- part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|end|>' if message.role == 'assistant' else '' }}
{%- endfor %}
{{- '<|assistant|>' if add_generation_prompt else '' }}"""

_EXPERTS = MoeConfig(experts=8, top_k=2, width=32, shared=MlpConfig(64))
_LINEAR = BlockConfig(DeltaNetConfig(2, 2, 32, 32), _EXPERTS)
_FULL = BlockConfig(AttentionConfig(4, 4, 32, qk_norm=True, gated=True), _EXPERTS)
MODEL = ModelConfig(
    "qwen3_5_moe",
    DecoderConfig(
        _VOCAB,
        64,
        (_LINEAR, _FULL),
        RopeConfig(8, 1e3, sections=(2, 1, 1)),
        2048,
        NormConfig(1e-6, zero_centered=True),
    ),
    VisionConfig(1, 48, 2, 96, 64, patch_size=8, temporal_patch_size=1, position_table=4),
    MediaTokens(*range(4)),
)
VAE = VaeConfig(widths=(16, 16, 32), blocks_per_level=1, norm_groups=4, scaling_factor=1.0, force_upcast=False)


def write_blank_model(folder: Path) -> None:
    """A whole checkpoint with random weights. It sees every picture at about the size of a scene."""
    model = zoo.random(MODEL, dtype="float32")
    model.save(folder)
    sight = model.processor.sight
    images = dataclasses.replace(sight.images, min_pixels=SIDE**2, max_pixels=SIDE**2)
    for name, content in settings_files(images, sight.videos).items():
        (folder / name).write_bytes(content)
    _tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    settings = {
        "tokenizer_config.json": {
            "tokenizer_class": "TokenizersBackend",
            "eos_token": "<|end|>",
            "pad_token": "<|end|>",
        },
        "generation_config.json": {"eos_token_id": _END, "pad_token_id": _END, "max_new_tokens": 16},
    }
    for name, values in settings.items():
        (folder / name).write_text(json.dumps(values, indent=2))


def _tokenizer() -> Tokenizer:
    """Byte-level, so that any text can be typed, with one token for each word or place that scenes use."""
    rng = scene_stream("training", 0)
    texts = [text for _ in range(300) for question in random_scene(rng).questions(rng) for text in question]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCAB - len(PLACES), special_tokens=_CONTROL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens([f" {place}" for place in PLACES])
    return tokenizer
