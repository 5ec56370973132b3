"""Tiny models of awkward sizes that need no reference library."""

import dataclasses
import json

import jax
import numpy as np

import zoo
from tests.support import tokenizer
from zoo.configs.audio import AudioConfig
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
from zoo.configs.rope import RopeConfig
from zoo.configs.vision import VisionConfig
from zoo.layers.quantized import Quantized, dense

VOCAB = 277
MEDIA_TOKENS = MediaTokens(tokenizer.IMAGE_PAD, tokenizer.VIDEO_PAD, tokenizer.VISION_START, tokenizer.VISION_END)

_EXPERTS = MoeConfig(7, 3, 12, shared=MlpConfig(20))
_LINEAR = BlockConfig(DeltaNetConfig(2, 6, 10, 14), _EXPERTS)
_FULL = BlockConfig(AttentionConfig(6, 2, 24, qk_norm=True, gated=True), _EXPERTS)
HYBRID = ModelConfig(
    "qwen3_5_moe",
    DecoderConfig(
        VOCAB, 40, (_LINEAR, _FULL, _LINEAR), RopeConfig(12, 1e3, sections=(2, 2, 2)), 8192, NormConfig(1e-6, True)
    ),
    VisionConfig(2, 24, 2, 36, 40, position_table=5),
    MEDIA_TOKENS,
)
DENSE = ModelConfig(
    "qwen3",
    DecoderConfig(
        VOCAB,
        36,
        tuple(BlockConfig(AttentionConfig(4, 2, 10, qk_norm=True, window=w), MlpConfig(52)) for w in (None, 9)),
        RopeConfig(10, 500.0),
        8192,
    ),
)
SPEECH = ModelConfig(
    "qwen3_asr",
    DENSE.decoder,
    AudioConfig(2, 24, 2, 30, 36, mels=20, channels=5),
    MediaTokens(None, audio=tokenizer.IMAGE_PAD),
)


def shaken(params, seed=0):
    """Default norm gains and biases would hide mistakes."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda w: jax.device_put(np.asarray(w) + rng.normal(0, 0.2, w.shape).astype(w.dtype)) if w.ndim == 1 else w,
        params,
    )


def write_checkpoint(config, folder):
    model = zoo.random(config, dtype="float32")
    dataclasses.replace(model, params=shaken(model.params)).save(folder)
    if config is SPEECH:
        return tokenizer.write_tokenizer(folder, template=tokenizer.SPEECH_TEMPLATE)
    if config.vision is not None:
        edit_json(folder / "preprocessor_config.json", size={"shortest_edge": 32**2, "longest_edge": 2**24})
    return tokenizer.write_tokenizer(folder)


def write_embedding_files(folder, width):
    """Those of sentence-transformers, with Qwen3-Embedding's choices."""
    (folder / "1_Pooling").mkdir()
    steps = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"name": kind, "path": at, "type": f"sentence_transformers.models.{kind}"} for kind, at in steps.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    modes = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    edit_json(folder / "1_Pooling/config.json", word_embedding_dimension=width, **modes)
    prompts = {"query": "Instruct: Find it\nQuery:", "document": ""}
    edit_json(folder / "config_sentence_transformers.json", prompts=prompts)


def replaced(holder, path, value):
    """`dataclasses.replace` at a dotted path."""
    name, _, rest = path.partition(".")
    return dataclasses.replace(holder, **{name: replaced(getattr(holder, name), rest, value) if rest else value})


def edit_json(path, **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(values | changes))


def token_ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.int32)


def picture(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def widened(model):
    """The float model that has a quantised one's rounded weights."""
    widen = jax.jit(lambda params: jax.tree.map(dense, params, is_leaf=lambda node: isinstance(node, Quantized)))
    return dataclasses.replace(model, params=widen(model.params))
