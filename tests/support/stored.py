"""Reading and rewriting the tensors of a saved checkpoint."""

import shutil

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
