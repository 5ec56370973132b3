"""A GGUF file against the model that it was made from, against transformers, and against llama.cpp on the PATH.

python -m benchmarks.gguf_file FILE.gguf HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import re
import resource
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import zoo
from benchmarks.perplexity import perplexity, prose
from zoo.layers.quantized import bytes_of

LENGTH = 512
GRANITE_NAMES = {f"attn_{name}": f"self_attn.{name[0]}_proj.weight" for name in ("q", "k", "v", "output")} | {
    "attn_norm": "input_layernorm.weight",
    "ffn_norm": "post_attention_layernorm.weight",
    "ffn_gate_inp": "block_sparse_moe.router.weight",
    "gate_up": "block_sparse_moe.experts.gate_up_proj",
    "ffn_down_exps": "block_sparse_moe.experts.down_proj",
}


def perplexities(model: Any, file: Path, count: int) -> tuple[float, float]:
    """Ours and llama.cpp's, which scores the second half of each of the text's first `count` pieces."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        print(prose(), file=text, flush=True)
        options = ["--ctx-size", str(LENGTH), "--chunks", str(count), "--no-escape"]
        result = subprocess.run(
            ["llama-perplexity", "--model", file, "--file", text.name, *options], capture_output=True, check=True
        )
    theirs = float(re.findall(rb"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)[0])
    rows = np.reshape(model.tokenizer.encode(prose())[: count * LENGTH], (count, LENGTH))
    return perplexity(model, rows, LENGTH // 2), theirs


def granite_weights(file: Path, config: Any) -> dict[str, np.ndarray]:
    """Under transformers' names, since it does not open Granite's GGUF files itself."""
    import gguf

    stored = {one.name: gguf.dequantize(one.data, one.tensor_type) for one in gguf.GGUFReader(file).tensors}
    weights = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), stored["token_embd.weight"])
    weights["model.norm.weight"] = stored["output_norm.weight"]
    for index in range(config.num_hidden_layers):
        own = {name.split(".")[2]: array for name, array in stored.items() if name.startswith(f"blk.{index}.")}
        own["gate_up"] = np.concatenate([own["ffn_gate_exps"], own["ffn_up_exps"]], axis=1)
        for name, heads in (("attn_q", config.num_attention_heads), ("attn_k", config.num_key_value_heads)):
            # llama.cpp turns neighbouring channels, and transformers the two halves of a head.
            own[name] = own[name].reshape(heads, -1, 2, config.hidden_size).swapaxes(1, 2).reshape(own[name].shape)
        weights |= {f"model.layers.{index}.{theirs}": own[name] for name, theirs in GRANITE_NAMES.items()}
    return weights


def their_logits(file: Path, original: str, ids: np.ndarray) -> np.ndarray:
    import torch
    import transformers

    config, build = transformers.AutoConfig.from_pretrained(original), transformers.AutoModelForCausalLM
    if config.model_type == "granitemoe":
        peer = build.from_pretrained(original, dtype=torch.float32)
        peer.load_state_dict({name: torch.tensor(array) for name, array in granite_weights(file, config).items()})
    else:
        peer = build.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    with torch.no_grad():
        return peer(torch.tensor(ids)).logits.numpy()


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("original")
    parser.add_argument("--pieces", type=int, default=16, help=f"of {LENGTH} tokens each, for the perplexity")
    args = parser.parse_args()
    jax.block_until_ready(jax.numpy.zeros(1))
    before, start = peak_bytes(), time.perf_counter()
    model = zoo.load(args.file, dtype="float32")
    held, seconds = bytes_of(jax.block_until_ready(model.params)), time.perf_counter() - start
    print(f"{held / 1e6:.0f} MB held, {held / args.file.stat().st_size:.3f} times the file; loaded in {seconds:.1f} s")
    print(f"the process's peak grew by {(peak_bytes() - before) / 1e6:.0f} MB, which on a CPU includes the weights")
    ids = model.tokenizer.encode(prose())
    print(f"{len(ids)} tokens, the original's: {ids == zoo.load(args.original).tokenizer.encode(prose())}")
    ours, theirs = perplexities(model, args.file, args.pieces)
    print(f"perplexity {ours:.3f}; llama.cpp's {theirs:.3f} ({ours / theirs - 1:+.2%})", flush=True)
    logits = their_logits(args.file, args.original, row := np.array([ids[:64]]))
    print(
        f"logits differ from transformers' by {np.linalg.norm(model.logits(row) - logits) / np.linalg.norm(logits):.1e}"
    )
