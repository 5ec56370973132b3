"""A model with its draft head, whose weights are read only when somebody speculates with it."""

import dataclasses
from typing import Any

import jax

from zoo.checkpoint.formats import as_unquantized
from zoo.checkpoint.names import NameTable
from zoo.configs.decoder import BlockConfig, WithDraftHead
from zoo.configs.fields import Fields, parse_json
from zoo.configs.model import ModelConfig
from zoo.configs.quantization import read_fp8_format
from zoo.errors import CheckpointError, InputError
from zoo.families.registry import family_of
from zoo.layers.draft_head import DraftHead
from zoo.layers.weights import Params, draw_weights, nest
from zoo.memory.offload.options import Offload
from zoo.memory.placement import Placement
from zoo.models.offloaded import offloaded_experts
from zoo.models.placing import distribute, split_axis

_ROOT = "decoder", "draft_head"
_INSTEAD = 'speculate="ngram" serves any model'


def with_draft_head(model: Any) -> tuple[ModelConfig, Params]:
    """The config and `params` for an engine to run. A random model gets a random head."""
    if (describe := family_of(model.config).draft_head) is None:
        raise InputError(f'speculate="mtp" needs a draft head, which {model.config.family} models lack; {_INSTEAD}')
    if offloaded_experts(model.params["decoder"]):
        raise InputError("drafts would fetch offloaded experts for nothing, so such a model cannot speculate")
    if model.origin is None:
        block, table = describe(model.config.decoder, {})
        head = _random(model, block, table)
    else:
        tensors = {name: tensor for name, tensor in model.origin.find_again().items() if "mtp." in name}
        if not tensors:
            raise CheckpointError(
                'speculate="mtp" needs the tensors under "mtp.", and they are not in the files of this checkpoint; '
                f"transformers leaves them out when it saves. {_INSTEAD}"
            )
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        fp8 = read_fp8_format(Fields(parse_json(model.origin.files["config.json"], "config.json")))
        listing, formats = as_unquantized(shapes, fp8)
        block, table = describe(model.config.decoder, listing)
        table.set_formats(formats)
        table.check(shapes, "the draft head")
        head = Placement(model.config.decoder, table, model.dtype, None, Offload(), None, model.mesh).read(
            tensors, None
        )
    decoder = WithDraftHead(**vars(model.config.decoder), draft_block=block)
    params = model.params | {"decoder": model.params["decoder"] | head["decoder"]}
    return dataclasses.replace(model.config, decoder=decoder), params


def _random(model: Any, block: BlockConfig, table: NameTable) -> Params:
    module = DraftHead(block, model.config.decoder.width, model.config.decoder.norm)
    drawn = {(*_ROOT, *path): leaf for path, leaf in draw_weights(module, jax.random.key(0), model.dtype)}
    if model.mesh is not None:
        drawn = {path: distribute(model.mesh, split_axis(path, table.weights[path]), x) for path, x in drawn.items()}
    return nest(drawn)
