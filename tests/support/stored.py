"""Reading and rewriting the tensors of a saved checkpoint."""

import shutil

import numpy as np
from safetensors.numpy import load_file, save_file


def read_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def with_tensors(source, target, tensors):
    """A copy of a checkpoint with other tensors, in one file."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file({name: tensor.copy() for name, tensor in tensors.items()}, target / "model.safetensors")
    return target


def as_bits(tensors):
    return {name: (tensor.dtype, tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()}


def with_draft_head(source, target):
    """A copy of a Qwen3.5 checkpoint with a random multi-token head, whose layer is shaped like one of its own."""
    tensors, rng = read_tensors(source), np.random.default_rng(0)
    layer = min(name for name in tensors if "self_attn.q_proj" in name).partition("self_attn")[0]
    shapes = {name.replace(layer, "layers.0."): x.shape for name, x in tensors.items() if name.startswith(layer)}
    if downs := [shape for name, shape in shapes.items() if ".experts." in name and "down_proj.weight" in name]:
        # Fused, which is how they are published, and all that transformers reads in a head.
        shapes = {name: shape for name, shape in shapes.items() if ".experts." not in name}
        shapes["layers.0.mlp.experts.down_proj"] = len(downs), *downs[0]
        shapes["layers.0.mlp.experts.gate_up_proj"] = len(downs), 2 * downs[0][1], downs[0][0]
    (width,) = shapes["layers.0.input_layernorm.weight"]
    shapes |= {f"{name}.weight": (width,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    for name, shape in sorted((shapes | {"fc.weight": (width, 2 * width)}).items()):
        tensors[f"mtp.{name}"] = rng.normal(0, shape[-1] ** -0.5 if shape[1:] else 0.3, shape).astype(np.float32)
    return with_tensors(source, target, tensors)
