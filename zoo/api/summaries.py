"""What a notebook shows for a model or a VAE."""

import math
from collections import Counter
from typing import Any

import jax

from zoo.checkpoint.origin import layouts
from zoo.configs.decoder import DecoderConfig
from zoo.display import byte_size, card
from zoo.layers.mixers.mixer import mixer_class
from zoo.layers.quantized import bytes_of, formats_in
from zoo.layers.weights import leaves_of
from zoo.training.lora import has_adapter


def weight_totals(model: Any) -> tuple[int, str, int]:
    """The number of parameters, their types and their bytes, wherever they are held."""
    weights = list(model._layouts().values())
    count = sum(math.prod(leaf.shape) for _, leaf in leaves_of(layouts(model._savable_params())))
    types = " and ".join([model.dtype.name, *sorted(format.kind for format in formats_in(weights))])
    return count, types, bytes_of(weights)


def model_card(model: Any) -> str:
    count, types, size = weight_totals(model)
    facts = _decoder_facts(model.config.decoder) if "decoder" in model.params else {}
    facts["tower"] = f"depth {model.config.vision.depth}, for images and video" if "tower" in model.params else None
    facts["weights"] = f"{byte_size(size)} in {types}" + (", with a LoRA adapter" if has_adapter(model.params) else "")
    facts["devices"] = _devices_of(model)
    moved = {name: value for name, value in vars(model.offload).items() if value != getattr(type(model.offload), name)}
    facts["offload"] = ", ".join(f"{name}={value}" for name, value in moved.items())
    return card(f"{model.config.family} model, {count:,} parameters", facts)


def vae_card(vae: Any) -> str:
    rows, columns, channels = vae.config.latent_cell(False)
    weights = jax.tree.leaves(vae.params)
    facts = {
        "latents": f"{channels} channels for each {columns} x {rows} pixels",
        "weights": f"{byte_size(bytes_of(weights))} in {vae.dtype.name}",
        "devices": _devices_of(vae),
    }
    return card(f"VAE, {sum(leaf.size for leaf in weights):,} parameters", facts)


def _devices_of(model: Any) -> str:
    if model.mesh is not None:
        axes = ",".join(f"{axis}={size}" for axis, size in model.mesh.shape.items())
        return f"{model.mesh.size} x {model.mesh.devices.flat[0].device_kind}, as {axes}"
    held = (leaf for leaf in jax.tree.leaves(model.params) if isinstance(leaf, jax.Array))
    return ", ".join(sorted({device.device_kind for leaf in held for device in leaf.devices()}))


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
