"""A hybrid whose widths a mesh divides, but for its second layer's experts and its two key/value heads."""

import dataclasses

from tests.support.tiny import HYBRID
from zoo.configs.decoder import AttentionConfig, BlockConfig, DeltaNetConfig, MlpConfig, MoeConfig

EXPERTS = 16, 10
_MIXERS = DeltaNetConfig(4, 8, 6, 10), AttentionConfig(4, 2, 24, qk_norm=True, gated=True)
_BLOCKS = tuple(
    BlockConfig(mixer, MoeConfig(count, 3, 19, shared=MlpConfig(20)))
    for mixer, count in zip(_MIXERS, EXPERTS, strict=True)
)
CONFIG = dataclasses.replace(
    HYBRID,
    decoder=dataclasses.replace(HYBRID.decoder, vocab_size=280, width=48, blocks=_BLOCKS),
    vision=dataclasses.replace(HYBRID.vision, depth=1, out_width=48),
)
