"""diffusers' AutoencoderKL: the VAE of Stable Diffusion 1 to 3.5, SDXL and FLUX.1, and FLUX.2's variant."""

import dataclasses
import difflib
import json
from collections.abc import Mapping
from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.checkpoint.source import Source
from zoo.configs.fields import Fields
from zoo.configs.vae import VaeConfig
from zoo.errors import CheckpointError, ConfigError
from zoo.vae.autoencoder import Autoencoder, VaeDecoder, VaeEncoder
from zoo.vae.layers import ResidualBlock

CLASS_NAME, PACKED_CLASS_NAME = "AutoencoderKL", "AutoencoderKLFlux2"
STEM = "diffusion_pytorch_model"

_HALF_STEM = f"{STEM}.fp16"
_BLOCK_TYPES = {"down_block_types": "DownEncoderBlock2D", "up_block_types": "UpDecoderBlock2D"}
_ATTENTION = {"to_q": "qkv:query", "to_k": "qkv:key", "to_v": "qkv:value", "to_out.0": "out"}
_OLD_ATTENTION = {"query": "qkv:query", "key": "qkv:key", "value": "qkv:value", "proj_attn": "out"}


def read_config(fields: Fields) -> VaeConfig:
    packed = fields.choice("_class_name", (CLASS_NAME, PACKED_CLASS_NAME)) == PACKED_CLASS_NAME
    # What diffusers assumes for a missing key differs between the two classes.
    widths, blocks, channels = (VaeConfig.widths, 2, 32) if packed else ((64,), 1, 4)
    default_levels = len(widths)
    fields.choice("act_fn", ("silu", "swish"), "silu")
    fields.ignore("_diffusers_version", "_name_or_path", "sample_size")
    widths = fields.integers("block_out_channels", widths, minimum=1)
    for key, kind in _BLOCK_TYPES.items():
        if (found := fields.sequence(key, (kind,) * default_levels)) != (kind,) * len(widths):
            raise fields.error(
                key,
                f"is {list(found)}; only one {kind} for each of the {len(widths)} block_out_channels is implemented",
            )
    config = VaeConfig(
        widths=widths,
        blocks_per_level=fields.integer("layers_per_block", blocks),
        latent_channels=fields.integer("latent_channels", channels),
        in_channels=fields.integer("in_channels", 3),
        out_channels=fields.integer("out_channels", 3),
        norm_groups=fields.integer("norm_num_groups", 32),
        mid_attention=fields.flag("mid_block_add_attention", True),
        quant_conv=fields.flag("use_quant_conv", True),
        post_quant_conv=fields.flag("use_post_quant_conv", True),
        force_upcast=fields.flag("force_upcast", True),
    )
    return _with_packing(config, fields) if packed else _with_scaling(config, fields)


def check_overrides(overrides: Mapping[str, Any], read: Fields) -> None:
    """After `read_config`. A misspelt scale or shift would otherwise give wrong latents without a word."""
    if unknown := [key for key in overrides if key not in read.consulted]:
        close = difflib.get_close_matches(str(unknown[0]), read.consulted, n=1, cutoff=0.5)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise ConfigError(f"the override {unknown[0]} is no option of this VAE{hint}")


def _with_packing(config: VaeConfig, fields: Fields) -> VaeConfig:
    fields.ignore("batch_norm_momentum")
    fields.expect(scaling_factor=None, shift_factor=None, latents_mean=None, latents_std=None)
    patch, narrower = fields.integers("patch_size", (2, 2), minimum=1), "decoder_block_out_channels"
    if len(patch) != 2:
        raise fields.error("patch_size", f"must be two numbers, not {list(patch)}")
    return dataclasses.replace(
        config,
        scaling_factor=None,
        decoder_widths=fields.integers(narrower, minimum=1) if narrower in fields else None,
        patch=patch,
        patch_eps=fields.number("batch_norm_eps", VaeConfig.patch_eps),
    )


def _with_scaling(config: VaeConfig, fields: Fields) -> VaeConfig:
    return dataclasses.replace(
        config,
        scaling_factor=fields.number("scaling_factor", 0.18215),
        shift_factor=fields.number("shift_factor", 0.0, positive=False),
        latents_mean=fields.numbers("latents_mean") if "latents_mean" in fields else None,
        latents_std=fields.numbers("latents_std") if "latents_std" in fields else None,
    )


def write_config(config: VaeConfig) -> dict[str, Any]:
    values = {
        "_class_name": CLASS_NAME if config.patch is None else PACKED_CLASS_NAME,
        "act_fn": "silu",
        "block_out_channels": list(config.widths),
        **{key: [kind] * len(config.widths) for key, kind in _BLOCK_TYPES.items()},
        "layers_per_block": config.blocks_per_level,
        "latent_channels": config.latent_channels,
        "in_channels": config.in_channels,
        "out_channels": config.out_channels,
        "norm_num_groups": config.norm_groups,
        "mid_block_add_attention": config.mid_attention,
        "use_quant_conv": config.quant_conv,
        "use_post_quant_conv": config.post_quant_conv,
        "force_upcast": config.force_upcast,
    }
    if config.patch is not None:
        return values | {
            "decoder_block_out_channels": config.decoder_widths and list(config.decoder_widths),
            "patch_size": list(config.patch),
            "batch_norm_eps": config.patch_eps,
        }
    return values | {
        "scaling_factor": config.scaling_factor,
        "shift_factor": config.shift_factor,
        "latents_mean": config.latents_mean and list(config.latents_mean),
        "latents_std": config.latents_std and list(config.latents_std),
    }


def small_files(config_values: Mapping[str, Any]) -> dict[str, bytes]:
    return {"config.json": json.dumps(config_values, indent=2).encode() + b"\n"}


def weights_stem(source: Source) -> str:
    """The weights' file name before `.safetensors`: that of the fp16 variant only where there is no other."""
    if any((source.folder / f"{STEM}.safetensors{suffix}").is_file() for suffix in ("", ".index.json")):
        return STEM
    half_is_here = (source.folder / f"{_HALF_STEM}.safetensors").is_file()
    try:
        if source.remote_shapes(f"{STEM}.safetensors") is not None:
            return STEM
        half_only = half_is_here or source.remote_shapes(f"{_HALF_STEM}.safetensors") is not None
    except CheckpointError:
        # Offline, the cache decides. If it holds neither file, fetching reports the cause.
        half_only = half_is_here
    return _HALF_STEM if half_only else STEM


def name_table(config: VaeConfig, listing: Listing) -> NameTable:
    """The table for the spelling that `listing` uses; an empty listing gives today's."""
    module = Autoencoder(config)
    table = NameTable(module)
    _add_half(table, listing, module.encoder, "encoder", "down")
    _add_half(table, listing, module.decoder, "decoder", "up")
    if config.quant_conv:
        _add_conv(table, "quant_conv", "encoder.quant_conv")
    if config.post_quant_conv:
        _add_conv(table, "post_quant_conv", "decoder.post_quant_conv")
    if config.patch is not None:
        table.add("bn.running_mean", "latent_norm.mean")
        table.add("bn.running_var", "latent_norm.variance")
        table.skip(r"bn\.num_batches_tracked$")
    return table


def _add_half(table: NameTable, listing: Listing, half: VaeEncoder | VaeDecoder, root: str, direction: str) -> None:
    _add_conv(table, f"{root}.conv_in", f"{root}.stem")
    for index, level in enumerate(half.levels):
        stored, ours = f"{root}.{direction}_blocks.{index}", f"{root}.levels.{index}"
        for number, block in enumerate(level.blocks):
            _add_residual(table, block, f"{stored}.resnets.{number}", f"{ours}.blocks.{number}")
        if level.resample is not None:
            _add_conv(table, f"{stored}.{direction}samplers.0.conv", f"{ours}.resample.conv")
    _add_residual(table, half.mid.before, f"{root}.mid_block.resnets.0", f"{root}.mid.before")
    _add_residual(table, half.mid.after, f"{root}.mid_block.resnets.1", f"{root}.mid.after")
    if half.mid.attention is not None:
        stored = f"{root}.mid_block.attentions.0."
        projections = _OLD_ATTENTION if f"{stored}query.weight" in listing else _ATTENTION
        table.add_modules(stored, f"{root}.mid.attention.", {"group_norm": "norm", **projections})
    table.add_module(f"{root}.conv_norm_out", f"{root}.head.norm")
    _add_conv(table, f"{root}.conv_out", f"{root}.head.conv")


def _add_residual(table: NameTable, block: ResidualBlock, stored: str, ours: str) -> None:
    for number, part in enumerate(("first", "second"), start=1):
        table.add_module(f"{stored}.norm{number}", f"{ours}.{part}.norm")
        _add_conv(table, f"{stored}.conv{number}", f"{ours}.{part}.conv")
    if block.shortcut is not None:
        _add_conv(table, f"{stored}.conv_shortcut", f"{ours}.shortcut")


def _add_conv(table: NameTable, stored: str, ours: str) -> None:
    table.add(f"{stored}.weight", f"{ours}.weight", order=(0, 2, 3, 1))
    table.add(f"{stored}.bias", f"{ours}.bias")
