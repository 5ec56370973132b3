"""A VAE in one safetensors file with no config: alone or inside a whole checkpoint, with LDM's names or diffusers'."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.source import Source
from zoo.configs.fields import Fields, parse_json
from zoo.configs.overrides import apply_overrides
from zoo.configs.vae import VAE_PRESETS, VaeConfig
from zoo.errors import CheckpointError, ConfigError
from zoo.vae import checkpoint

Shapes = Mapping[str, tuple[int, ...]]

_PREFIXES = ("first_stage_model.", "vae.", "")
# Stand-alone files often keep what training needed: a discriminator, and moving averages.
_TRAINING_STATE = r"loss\.|model_ema\.|bn\.num_batches_tracked$"
# The other networks in a whole checkpoint say which model it is, and so how the latents are scaled.
_COMPANIONS = {
    "cond_stage_model.": "sd-vae",
    "conditioner.embedders.": "sdxl-vae",
    "model.diffusion_model.joint_blocks.": "sd3-vae",
    "model.diffusion_model.double_blocks.": "flux1-vae",
}
# Playground v2.5 looks like SDXL, but scales its latents in another way.
_OWN_SCALING = "edm_mean"
_LDM_SPELLING = {
    r"mid_block\.resnets\.0": "mid.block_1",
    r"mid_block\.resnets\.1": "mid.block_2",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"_blocks\.": ".",
    r"resnets": "block",
    r"samplers\.0": "sample",
    r"conv_shortcut": "nin_shortcut",
    r"conv_norm_out": "norm_out",
    r"group_norm": "norm",
    r"to_out\.0": "proj_out",
    r"\.to_": ".",
}
_LDM_PROJECTION = re.compile(r"\.attn_1\.(q|k|v|proj_out)\.weight$")


@dataclasses.dataclass(frozen=True)
class Description:
    """`listing` has the shapes that `table` expects: LDM's 1x1 convolutions in attention count as matrices."""

    config: VaeConfig
    table: NameTable
    listing: Shapes


def describe(shapes: Shapes, overrides: Mapping[str, Any] | None, file: Path) -> Description:
    """From the shapes of a file's tensors, and any keys of a diffusers config that the caller adds."""
    prefix = next((prefix for prefix in _PREFIXES if f"{prefix}decoder.conv_in.weight" in shapes), None)
    if prefix is None:
        raise CheckpointError(
            f"{file} is a file with no AutoencoderKL in it; for another model, give the folder that holds config.json"
        )
    own = {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}
    spell = _spelling(own)
    seen = _architecture(own, spell, file)
    # LDM always has 32 groups.
    values = checkpoint.write_config(seen) | {"norm_num_groups": 32} | _scaling(shapes, seen)
    fields = Fields(apply_overrides(_config_beside(file) or values, overrides or {}), "overrides")
    try:
        config = checkpoint.read_config(fields)
    except ConfigError as error:
        raise ConfigError(f"{file} has no config, and with what its tensors and `overrides` say, {error}") from None
    checkpoint.check_overrides(overrides or {}, fields)
    if "scaling_factor" not in fields:
        config = dataclasses.replace(config, scaling_factor=None)

    table = checkpoint.name_table(config, own)
    for root in ("encoder", "decoder", "latent_norm"):
        table.rename(root, lambda name: prefix + spell(name))
    table.skip(f"(?!{re.escape(prefix)})|{re.escape(prefix)}({_TRAINING_STATE})")
    listing = {
        name: shape[:2] if _LDM_PROJECTION.search(name) and shape[2:] == (1, 1) else shape
        for name, shape in shapes.items()
    }
    return Description(config, table, listing)


def _config_beside(file: Path) -> dict[str, Any]:
    """A config.json describes only the weights that diffusers saved with it, not any file in its folder."""
    content = Source(str(file.parent), file.parent).small_files(["config.json"]).get("config.json")
    if content is None or not file.name.startswith(checkpoint.STEM):
        return {}
    return checkpoint.write_config(checkpoint.read_config(Fields(parse_json(content, "config.json"))))


def _spelling(shapes: Shapes) -> Callable[[str], str]:
    """diffusers' name of a tensor -> its name in this file."""
    levels = len({name.split(".")[2] for name in shapes if name.startswith("decoder.up.")})
    if not levels:
        return lambda name: name

    def in_ldm(name: str) -> str:
        # LDM numbers the decoder's levels by resolution, not in the order in which they run.
        name = re.sub(r"(?<=up_blocks\.)\d+", lambda index: str(levels - 1 - int(index[0])), name)
        for pattern, replacement in _LDM_SPELLING.items():
            name = re.sub(pattern, replacement, name)
        # FLUX.2 keeps the quant convolutions inside their halves.
        nested = ("encoder." if name.startswith("quant_conv") else "decoder.") + name
        return nested if nested in shapes else name

    return in_ldm


def _architecture(shapes: Shapes, spell: Callable[[str], str], file: Path) -> VaeConfig:
    def has(module: str) -> bool:
        return spell(f"{module}.weight") in shapes

    def kernel(module: str) -> tuple[int, ...]:
        name = spell(f"{module}.weight")
        if len(shapes.get(name, ())) != 4:
            raise CheckpointError(f"{file} is no complete AutoencoderKL: it has no 2D convolution {name}")
        return shapes[name]

    def run_of(pattern: str) -> list[int]:
        """The output channels of convolutions 0, 1, ... of a numbered series."""
        rest = itertools.takewhile(has, map(pattern.format, itertools.count(1)))
        return [kernel(module)[0] for module in (pattern.format(0), *rest)]

    widths = tuple(run_of("encoder.down_blocks.{}.resnets.0.conv1"))
    decoder_widths = tuple(reversed(run_of("decoder.up_blocks.{}.resnets.0.conv1")))
    packed = "bn.running_mean" in shapes
    return VaeConfig(
        widths=widths,
        blocks_per_level=len(run_of("encoder.down_blocks.0.resnets.{}.conv1")),
        latent_channels=kernel("decoder.conv_in")[1],
        in_channels=kernel("encoder.conv_in")[1],
        out_channels=kernel("decoder.conv_out")[0],
        # A stand-in that fits any width: no tensor shows the groups.
        norm_groups=1,
        mid_attention=has("decoder.mid_block.attentions.0.group_norm"),
        quant_conv=has("quant_conv"),
        post_quant_conv=has("post_quant_conv"),
        scaling_factor=None,
        decoder_widths=decoder_widths if packed and decoder_widths != widths else None,
        patch=(2, 2) if packed else None,
    )


def _scaling(shapes: Shapes, config: VaeConfig) -> dict[str, Any]:
    """The config keys that the rest of a whole checkpoint implies."""
    if _OWN_SCALING in shapes or config.patch is not None:
        return {}
    for companion, name in _COMPANIONS.items():
        preset = VAE_PRESETS[name]
        if preset.latent_cell(True) == config.latent_cell(True) and any(key.startswith(companion) for key in shapes):
            return {"scaling_factor": preset.scaling_factor, "shift_factor": preset.shift_factor}
    return {}
