"""Small GGUF files, written by the `gguf` package, with random blocks for weights."""

import gguf
import numpy as np

from tests.support.tokenizer import CONTROL_TOKENS, TEMPLATE, byte_vocabulary

TYPES = gguf.GGMLQuantizationType
WIDTH, VOCAB, EXPERTS = 256, 277, 4
KEYS = {
    "block_count": 2,
    "embedding_length": WIDTH,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 64,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "expert_count": EXPERTS,
    "expert_used_count": 2,
    "expert_feed_forward_length": WIDTH,
}
# Types differ within a fused matrix and between layers, and one is rare.
LAYER = {
    "attn_q": ((WIDTH, WIDTH), "Q4_K", "Q5_K"),
    "attn_k": ((128, WIDTH), "Q4_K", "IQ2_XS"),
    "attn_v": ((128, WIDTH), "Q6_K", "Q8_0"),
    "attn_output": ((WIDTH, WIDTH), "IQ4_XS", "F16"),
    "ffn_gate_inp": ((EXPERTS, WIDTH), "F32", "Q8_0"),
    "ffn_gate_exps": ((EXPERTS, WIDTH, WIDTH), "IQ3_XXS", "Q4_0"),
    "ffn_up_exps": ((EXPERTS, WIDTH, WIDTH), "IQ3_XXS", "Q4_1"),
    "ffn_down_exps": ((EXPERTS, WIDTH, WIDTH), "Q3_K", "MXFP4"),
    **dict.fromkeys(("attn_norm", "ffn_norm"), ((WIDTH,), "F32", "F32")),
    **dict.fromkeys(("attn_q_norm", "attn_k_norm"), ((64,), "F32", "F32")),
}


def random_blocks(shape, name, seed=0):
    """Bytes whose values are about 0.05 in size. That makes many of the float16 scales subnormal."""
    rng, kind = np.random.default_rng(seed), TYPES[name]
    if name in ("F32", "F16", "BF16"):
        return gguf.quantize(rng.normal(len(shape) == 1, 0.05, shape).astype(np.float32), kind).view(np.uint8)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    count = np.prod(shape) // values
    blocks = rng.integers(0, 256, (count, size), np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = rng.integers(119, 123, count)
    else:
        first = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}.get(name, 0)
        floats = 2 if name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 1
        scales, drawn = blocks[:, first : first + 2 * floats], rng.normal(size=(count, floats))
        scales[:] = drawn.astype(np.float16).view(np.uint8)
        scales[:] = (drawn * 0.05 / gguf.dequantize(blocks, kind).std()).astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def model_tensors():
    """Name -> (bytes, type), of a Qwen3 MoE."""
    described = {"token_embd": ((VOCAB, WIDTH), "Q6_K"), "output": ((VOCAB, WIDTH), "Q2_K")}
    described["output_norm"] = (WIDTH,), "F32"
    described |= {f"blk.{i}.{name}": (shape, types[i]) for i in (0, 1) for name, (shape, *types) in LAYER.items()}
    return {
        f"{name}.weight": (random_blocks(shape, kind, seed), kind)
        for seed, (name, (shape, kind)) in enumerate(described.items())
    }


def model_keys():
    tokens = [*sorted(byte_vocabulary(), key=byte_vocabulary().get), *CONTROL_TOKENS, "at"]
    vocabulary = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": ["a t"], "eos_token_id": 258}
    vocabulary["token_type"] = [3 if token in CONTROL_TOKENS else 1 for token in tokens]
    keys = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()} | {"tokenizer.chat_template": TEMPLATE}
    return keys | {f"qwen3moe.{key}": value for key, value in KEYS.items()}


def widened(tensors):
    return {name: (gguf.dequantize(data, TYPES[kind]).view(np.uint8), "F32") for name, (data, kind) in tensors.items()}


def write(path, keys, tensors, architecture="qwen3moe", **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.ARRAY if isinstance(value, bytes) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=TYPES[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
