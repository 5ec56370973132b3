"""The config.json and the tensor names of a checkpoint from which experts were removed."""

import dataclasses
import json
from typing import Any

from zoo.checkpoint.origin import Origin
from zoo.configs.decoder import MoeConfig
from zoo.configs.fields import Fields, parse_json
from zoo.configs.model import ModelConfig
from zoo.errors import ConfigError
from zoo.families.common.text_config import text_section
from zoo.families.custom import CUSTOM
from zoo.families.registry import family_of
from zoo.models.weights import LanguageModel

_PER_LAYER = "num_experts_per_layer"


def pruned_origin(origin: Origin, config: ModelConfig) -> Origin:
    """`config` is that of the origin's model, with fewer experts. Every other key and name stays as it was stored."""
    values = _with_counts(parse_json(origin.files["config.json"], "config.json"), config)
    files = {**origin.files, "config.json": json.dumps(values, indent=2).encode()}
    table = origin.table.shortened(LanguageModel(config))
    # Saving copies the stored tensors that no weight uses, and these must not be among them.
    removed = origin.table.stored_shapes().keys() - table.stored_shapes().keys()
    tensors = {name: tensor for name, tensor in origin.tensors.items() if name not in removed}
    return dataclasses.replace(origin, files=files, table=table, tensors=tensors, config=config)


def _with_counts(values: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    family = family_of(config)
    if family is CUSTOM:
        return values | family.write_config(config)
    counts = [b.feed_forward.experts if isinstance(b.feed_forward, MoeConfig) else 0 for b in config.decoder.blocks]
    text = {key: value for key, value in text_section(Fields(values)).values.items() if key != _PER_LAYER}
    text |= {key: max(counts) for key in ("num_experts", "num_local_experts") if key in text}
    # Equal counts need no key of ours, so other engines open the checkpoint too.
    text |= {_PER_LAYER: counts} if len(set(counts) - {0}) > 1 else {}
    values = values | {"text_config": text} if values.get("text_config") else text
    if family.read_config(Fields(values)).decoder.blocks != config.decoder.blocks:
        raise ConfigError(
            f"the config.json of a {config.family} model has one count of experts for all layers, and cannot "
            f"describe {[count for count in counts if count]}; keep equally many in each, as ExpertUse.top does"
        )
    return values
