"""The decoder's tensor names in the Llama and Qwen families."""

import dataclasses
from typing import Literal

from flax import nnx

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.decoder import AttentionConfig, BlockConfig, DecoderConfig, DeltaNetConfig, MoeConfig
from zoo.configs.model import ModelConfig
from zoo.errors import CheckpointError
from zoo.language_model import LanguageModel
from zoo.layers.draft_head import DraftHead

# "fused" is [experts, out, in] and "transposed" is [experts, in, out], under the same names.
ExpertLayout = Literal["separate", "fused", "transposed"]

# The multi-token head, which has a table of its own, and the rotary frequencies that old checkpoints stored.
_UNUSED = r"(model\.)?mtp\.|.*\.rotary_(pos_)?emb\.inv_freq$"
_TEXT_ROOTS = ("model.language_model.", "language_model.model.", "language_model.", "model.", "")

GATED_MLP = {"gate_proj": "gate_up:gate", "up_proj": "gate_up:up", "down_proj": "down"}
BLOCK_NORMS = {"input_layernorm": "mixer_norm", "post_attention_layernorm": "feed_forward_norm"}
ATTENTION = {"q_proj": "qkv:query", "k_proj": "qkv:key", "v_proj": "qkv:value"}
_ATTENTION = ATTENTION | {"q_norm": "query_norm", "k_norm": "key_norm", "o_proj": "out"}
_DELTA_NET = {
    "in_proj_qkv": "inputs:qkv",
    "in_proj_z": "inputs:gate",
    "in_proj_b": "inputs:beta",
    "in_proj_a": "inputs:step",
    "norm": "norm",
    "out_proj": "out",
}
_DRAFT_HEAD = {
    "pre_fc_norm_embedding": "embedding_norm",
    "pre_fc_norm_hidden": "hidden_norm",
    "fc": "merge",
    "norm": "norm",
}


def find_root(listing: Listing, roots: tuple[str, ...], child: str, default: str) -> str:
    """The first of `roots` that the listing has `child` under."""
    return next((root for root in roots if any(name.startswith(root + child) for name in listing)), default)


def decoder_table(
    config: ModelConfig, listing: Listing, *, root: str = "model.", experts: ExpertLayout = "separate"
) -> NameTable:
    """A table with the decoder's entries. `root` and `experts` are the family's published spelling."""
    table, layers = start_table(config, listing, root=root)
    for stored, ours, block in layers:
        _add_block(table, listing, stored, ours, block, config.decoder.width, experts)
    return table


def draft_head_table(decoder: DecoderConfig, listing: Listing) -> tuple[BlockConfig, NameTable]:
    """The multi-token head's layer, which is like the decoder's last with full attention, and a table of its own."""
    root = next((name.removesuffix("fc.weight") for name in listing if name.endswith("mtp.fc.weight")), "mtp.")
    block = next((b for b in reversed(decoder.blocks) if isinstance(b.mixer, AttentionConfig)), None)
    if block is None:
        raise CheckpointError("a draft head is sized like the model's layers of full attention, and it has none")
    # Pruning leaves the head all its experts.
    if isinstance(moe := block.feed_forward, MoeConfig) and (router := listing.get(f"{root}layers.0.mlp.gate.weight")):
        block = dataclasses.replace(block, feed_forward=dataclasses.replace(moe, experts=router[0]))
    table = NameTable(nnx.Dict(decoder=nnx.Dict(draft_head=DraftHead(block, decoder.width, decoder.norm))))
    table.add_modules(root, "decoder.draft_head.", _DRAFT_HEAD)
    _add_block(table, listing, f"{root}layers.0.", "decoder.draft_head.block.", block, decoder.width, "fused")
    return block, table


def start_table(
    config: ModelConfig, listing: Listing, *, root: str = "model.", norm: str = "norm"
) -> tuple[NameTable, list[tuple[str, str, BlockConfig]]]:
    """A table with the embedding, the last norm and the head; and each layer's stored prefix, our prefix and config."""
    root = find_root(listing, (root, *_TEXT_ROOTS), "layers.", root)
    head = find_root(listing, ("language_model.", "thinker.", ""), "lm_head.", "") + "lm_head.weight"
    embedding = f"{root}embed_tokens.weight"
    tied = config.decoder.tied_head
    table = NameTable(LanguageModel(config), _UNUSED + (f"|{head}$" if tied else ""))
    # Some tools keep the head, not the embedding, when they drop one of two tied tensors.
    table.add(head if tied and head in listing and embedding not in listing else embedding, "decoder.embedding.weight")
    if not tied:
        table.add(head, "decoder.head.weight")
    table.add_module(f"{root}{norm}", "decoder.norm")
    return table, [
        (f"{root}layers.{i}.", f"decoder.blocks.{i}.", block) for i, block in enumerate(config.decoder.blocks)
    ]


def add_norms_and_mixer(table: NameTable, stored: str, ours: str, block: BlockConfig) -> None:
    table.add_modules(stored, ours, BLOCK_NORMS)
    if isinstance(block.mixer, DeltaNetConfig):
        _add_delta_net(table, f"{stored}linear_attn.", f"{ours}mixer.", block.mixer)
    else:
        table.add_modules(f"{stored}self_attn.", f"{ours}mixer.", _ATTENTION)


def _add_block(
    table: NameTable, listing: Listing, stored: str, ours: str, block: BlockConfig, width: int, experts: ExpertLayout
) -> None:
    add_norms_and_mixer(table, stored, ours, block)
    stored, ours = f"{stored}mlp.", f"{ours}feed_forward."
    if isinstance(moe := block.feed_forward, MoeConfig):
        table.add_modules(stored, ours, {"gate": "router", "shared_expert_gate": "shared_gate"})
        table.add_modules(f"{stored}shared_expert.", f"{ours}shared.", GATED_MLP)
        layout = _expert_layout(listing, f"{stored}experts.", moe, width, experts)
        add_experts(table, f"{stored}experts.", f"{ours}experts.", moe, layout)
    else:
        table.add_modules(stored, ours, GATED_MLP)


def _add_delta_net(table: NameTable, stored: str, ours: str, config: DeltaNetConfig) -> None:
    table.add_modules(stored, ours, _DELTA_NET)
    shape = (config.conv_channels, 1, config.conv_kernel)
    table.add(f"{stored}conv1d.weight", f"{ours}conv.weight", shape=shape, order=(2, 1, 0))
    table.add(f"{stored}A_log", f"{ours}log_rate")
    table.add(f"{stored}dt_bias", f"{ours}step_bias")


def _expert_layout(listing: Listing, stored: str, moe: MoeConfig, width: int, published: ExpertLayout) -> ExpertLayout:
    if f"{stored}0.down_proj.weight" in listing:
        return "separate"
    if f"{stored}down_proj" not in listing:
        return published
    # One of the two tensors can be square, but never both.
    shapes = listing.get(f"{stored}gate_up_proj"), listing[f"{stored}down_proj"]
    transposed = (moe.experts, width, 2 * moe.width), (moe.experts, moe.width, width)
    return "transposed" if shapes == transposed else "fused"


def add_experts(
    table: NameTable, stored: str, ours: str, moe: MoeConfig, layout: ExpertLayout, names: dict[str, str] = GATED_MLP
) -> None:
    if layout != "separate":
        for name in ("gate_up", "down"):
            table.add(f"{stored}{name}_proj", f"{ours}{name}", order=(0, 2, 1) if layout == "transposed" else None)
        return
    for expert in range(moe.experts):
        for name, target in names.items():
            bank, _, segment = target.partition(":")
            table.add(f"{stored}{expert}.{name}.weight", f"{ours}{bank}", segment=segment or None, expert=expert)
