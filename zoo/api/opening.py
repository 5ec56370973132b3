"""A language model's checkpoint, checked and on the disk, up to the point where its weights are read."""

import dataclasses
import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from zoo.api.model import Model
from zoo.api.request import PARTS, Request
from zoo.checkpoint.formats import as_unquantized
from zoo.checkpoint.names import NameTable
from zoo.checkpoint.origin import Origin
from zoo.checkpoint.reader import Reader, Tensor
from zoo.configs.fields import Fields, parse_json
from zoo.configs.model import ModelConfig
from zoo.configs.overrides import apply_overrides
from zoo.configs.quantization import read_fp8_format
from zoo.engine.settings import Settings, read_defaults
from zoo.families.prefixes import Prefixes
from zoo.families.registry import family_of, read_config, read_sight
from zoo.inputs.chat import read_chat_template
from zoo.inputs.processor import Processor
from zoo.inputs.tokenizer import read_tokenizer
from zoo.layers.weights import Params
from zoo.memory.placement import Placement, with_head_rows
from zoo.memory.remedies import check_fit


@dataclasses.dataclass(frozen=True, eq=False)
class Opened:
    """All of a `Model` but its `params`, which `placement` reads from the tensors of `origin`."""

    config: ModelConfig
    processor: Processor
    defaults: Settings
    origin: Origin
    placement: Placement

    def model(self, params: Params) -> Model:
        dtype, offload = self.placement.dtype, self.placement.offload
        return Model(self.config, params, dtype, self.processor, self.defaults, self.origin, offload=offload)


def open_checkpoint(
    name: str,
    reader: Reader,
    files: Mapping[str, bytes],
    overrides: Mapping[str, Any] | None,
    request: Request,
    *,
    check_memory: bool,
) -> Opened:
    """`files` are the reader's small files. All of them are checked before any weight is fetched."""
    values = parse_json(files["config.json"], "config.json")
    config, fp8 = read_config(values, overrides), read_fp8_format(Fields(values))
    request.check(config, name)
    if overrides:
        files = {**files, "config.json": json.dumps(apply_overrides(values, overrides), indent=2).encode()}
    tokenizer = read_tokenizer(files)
    defaults = read_defaults(files, tokenizer.eos_token_id if tokenizer else None)
    sight = None if request.only == "text" else read_sight(config, files)
    start = tokenizer.around_text[0] if tokenizer and family_of(config).chats_start_as_texts else ()
    processor = Processor(config, tokenizer, read_chat_template(files), sight, start)

    config = request.prefixes.for_listing(config, listing := reader.listing(will_read=True))
    table = request.prefixes.name_table(config, listing, fp8)
    wanted = _wanted_tensors(table, request.only)
    placement = request.placement(config, table)
    if check_memory:
        check_fit(name, placement, request.plan(config, placement))

    tensors = {key: tensor for key, tensor in reader.tensors(wanted).items() if wanted(key)}
    settled, twins = _settle_tied_head(config, request.prefixes, tensors)
    listing = {key: tensor.shape for key, tensor in tensors.items()}
    # An index has no shapes, and those tell the two orders of fused experts apart.
    if settled != config or table.problems(listing):
        placement = request.placement(settled, request.prefixes.name_table(settled, listing, fp8))
        placement.table.check(listing, name)
    config = with_head_rows(settled, placement.head_rows)
    origin = Origin(files, placement.table, tensors, "model", twins, placement.head_rows is not None, config)
    return Opened(config, processor, defaults, origin, placement)


def _wanted_tensors(table: NameTable, only: str | None) -> Callable[[str], bool]:
    if only is None:
        return lambda name: True
    entries = (entry for path, group in table.entries.items() if path[0] != PARTS[only] for entry in group)
    others = {name for entry in entries for name in entry.stored_shapes()}
    return lambda name: name not in others and (only == "text" or not table.skipped.match(name))


def _settle_tied_head(
    config: ModelConfig, prefixes: Prefixes, tensors: Mapping[str, Tensor]
) -> tuple[ModelConfig, dict[str, str]]:
    """The config, and `Origin.twins`, for a tied model that may store a head too.

    Fine-tunes often train their own head but leave `tie_word_embeddings` set. As in transformers, it is used.
    """
    names, quantized = as_unquantized(dict.fromkeys(tensors), None)
    if not config.decoder.tied_head or not any(name.endswith(prefixes.head_name) for name in names):
        return config, {}
    untied = dataclasses.replace(config, decoder=dataclasses.replace(config.decoder, tied_head=False))
    entries = prefixes.name_table(untied, names).entries
    embedding, head = (entries["decoder", part, "weight"][0].name for part in ("embedding", "head"))
    if embedding not in names or head not in names:
        return config, {}
    # `save` writes a quantised head only if it is the model's own.
    if not quantized.keys() & {embedding, head} and np.array_equal(tensors[embedding].read(), tensors[head].read()):
        return config, {embedding: head}
    warnings.warn(f"tie_word_embeddings is set, but {head} differs from the embedding; using both", stacklevel=4)
    return untied, {}
