"""What a notebook shows for a model or a VAE."""

import math
from collections import Counter
from typing import Any

from zoo.api.saving import savable_params, weight_layouts
from zoo.checkpoint.origin import layouts
from zoo.configs.decoder import DecoderConfig
from zoo.display import byte_size, card
from zoo.layers.mixers.mixer import mixer_class
from zoo.layers.quantized import bytes_of, formats_in
from zoo.layers.weights import leaves_of
from zoo.models.placing import describe_devices
from zoo.training.lora import has_adapter


def weight_totals(model: Any) -> tuple[int, str, int]:
    """The number of parameters, their types and their bytes, wherever they are held."""
    weights = list(weight_layouts(model).values())
    count = sum(math.prod(leaf.shape) for _, leaf in leaves_of(layouts(savable_params(model))))
    types = " and ".join([model.dtype.name, *sorted({format.kind for format in formats_in(weights)})])
    return count, types, bytes_of(weights)


def model_card(model: Any) -> str:
    count, types, size = weight_totals(model)
    facts = _decoder_facts(model.config.decoder) if "decoder" in model.params else {}
    facts["tower"] = _tower_fact(model.config) if "tower" in model.params else None
    facts["weights"] = f"{byte_size(size)} in {types}" + (", with a LoRA adapter" if has_adapter(model.params) else "")
    facts["devices"] = describe_devices(model)
    moved = {name: value for name, value in vars(model.offload).items() if value != getattr(type(model.offload), name)}
    facts["offload"] = ", ".join(f"{name}={value}" for name, value in moved.items())
    return card(f"{model.config.family} model, {count:,} parameters", facts)


def _decoder_facts(config: DecoderConfig) -> dict[str, str | None]:
    mixers = Counter(mixer_class(block.mixer).__name__ for block in config.blocks)
    facts: dict[str, str | None] = {
        "layers": f"{' and '.join(f'{count} {name}' for name, count in mixers.items())}, of width {config.width:,}"
    }
    if routed := config.routed:
        fewest, most = min(moe.experts for moe in routed), max(moe.experts for moe in routed)
        among = most if fewest == most else f"{fewest} to {most}"
        facts["experts"] = f"{routed[0].top_k} of {among} for each token, in {len(routed)} layers"
    return facts | {"context": f"{config.context_length:,} tokens"}


def _tower_fact(config: Any) -> str:
    depth = f"depth {config.vision.depth}, " if hasattr(config.vision, "depth") else ""
    kinds = ("images" if kind == "image" else kind for kind in config.media_tokens.placeholders)
    return f"{depth}for {' and '.join(kinds)}"
