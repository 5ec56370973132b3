"""A GGUF file's tokenizer, chat template and sampling settings, as the files that transformers would have."""

import json
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from zoo.configs.fields import Fields
from zoo.configs.words import QWEN3_5_WORDS, QWEN_WORDS
from zoo.errors import CheckpointError

_UNKNOWN, _CONTROL, _ADDED, _FILLER = 2, 3, 4, 5
_WORDS = {
    "qwen2": QWEN_WORDS,
    "qwen35": QWEN3_5_WORDS,
    "llama-bpe": QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
    "bailingmoe2": QWEN_WORDS.replace(r"\s*[\r\n]+", r"\s*[\r\n]"),
}
_DIGITS_APART = ("smollm", "refact", "starcoder")
_SAME_AS = {"deepseek-r1-qwen": "qwen2", "llama3": "llama-bpe", "llama-v3": "llama-bpe", "bailingmoe": "bailingmoe2"}
_LONGEST_PIECE = 256
_ROLES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
# A file has one end token, where the model's own files list these too.
_ENDS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|role_end|>")
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def tokenizer_files(keys: Fields) -> dict[str, bytes]:
    """`keys` are all of the file's. One with no vocabulary gives no files."""
    if keys.get("tokenizer.ggml.model", "none") in ("none", "no_vocab"):
        return {}
    tokens, types = _texts(keys, "tokenizer.ggml.tokens"), _numbers(keys, "tokenizer.ggml.token_type")
    ids = {role: _token_id(keys, name, tokens) for role, name in _ROLES.items()}
    roles = {role: tokens[index] for role, index in ids.items() if index is not None}
    pipeline = _pipeline(keys, tokens, types)
    usually_begun = keys.get("tokenizer.ggml.model") == "llama" or _rule(keys) == "llama-bpe"
    frame = [
        role
        for role, default in (("bos_token", usually_begun), ("eos_token", False))
        if role in roles and keys.flag(f"tokenizer.ggml.add_{role}", default)
    ]
    pipeline.post_processor = processors.TemplateProcessing(
        single=[piece for piece in ("bos_token", "$A", "eos_token") if piece in ("$A", *frame)],
        special_tokens=[{"id": role, "ids": [ids[role]], "tokens": [roles[role]]} for role in frame],
    )
    ends = [_token_id(keys, name, tokens) for name in ("eos", "eot", "eom")] + list(map(pipeline.token_to_id, _ENDS))
    generation = {ours: keys.get(f"general.sampling.{key}", None) for key, ours in _SAMPLING.items()}
    generation = {key: value for key, value in generation.items() if value is not None}
    generation |= {"do_sample": True} if generation.get("temperature") else {}
    generation["eos_token_id"] = list(dict.fromkeys(end for end in ends if end is not None))
    files = {
        "tokenizer.json": pipeline.to_str(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **roles}),
        "generation_config.json": json.dumps(generation),
        "chat_template.jinja": str(keys.get("tokenizer.chat_template", "")),
        "additional_chat_templates/tool_use.jinja": str(keys.get("tokenizer.chat_template.tool_use", "")),
    }
    return {name: text.encode() for name, text in files.items() if text}


def _pipeline(keys: Fields, tokens: list[str], types: np.ndarray) -> tokenizers.Tokenizer:
    if len(types) != len(tokens):
        raise keys.error("tokenizer.ggml.token_type", f"has {len(types)} entries for {len(tokens)} tokens")
    count = int(np.flatnonzero(types != _FILLER).max(initial=-1)) + 1
    vocabulary = {token: index for index, token in reversed(list(enumerate(tokens[:count])))}
    is_bytes = keys.choice("tokenizer.ggml.model", ("gpt2", "llama")) == "gpt2"
    pipeline = (_byte_level if is_bytes else _sentence_piece)(keys, vocabulary)
    added = np.flatnonzero(np.isin(types, (_UNKNOWN, _CONTROL, _ADDED)))
    pipeline.add_tokens([AddedToken(tokens[i], special=bool(types[i] != _ADDED), normalized=False) for i in added])
    return pipeline


def _byte_level(keys: Fields, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    rule, merges = _rule(keys), [merge.partition(" ")[::2] for merge in _texts(keys, "tokenizer.ggml.merges")]
    pipeline = _bpe(vocabulary, merges, ignore_merges=rule == "llama-bpe")
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if rule in _DIGITS_APART else []
    steps += [pre_tokenizers.Split(tokenizers.Regex(_WORDS[rule]), "isolated")] if rule in _WORDS else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule not in _WORDS)
    pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.Sequence([*steps, to_bytes]), decoders.ByteLevel()
    if rule in _WORDS and rule != "llama-bpe":
        pipeline.normalizer = normalizers.NFC()
    return pipeline


def _sentence_piece(keys: Fields, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    """Any two neighbours that spell a token merge, the best-scored token first."""
    scores = _numbers(keys, "tokenizer.ggml.scores")
    if len(scores) < max(vocabulary.values(), default=0) + 1:
        raise keys.error("tokenizer.ggml.scores", "has fewer entries than there are tokens")
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: (-scores[vocabulary[token]], vocabulary[token]))
        for cut in range(1, min(len(token), _LONGEST_PIECE))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    pipeline = _bpe(vocabulary, merges, byte_fallback=True)
    prefixed = keys.flag("tokenizer.ggml.add_space_prefix", True)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(left=int(prefixed))
    pipeline.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * prefixed, normalizers.Replace(" ", "▁")])
    pipeline.decoder = decoders.Sequence(list(steps))
    return pipeline


def _bpe(vocabulary: dict[str, int], merges: list[Any], **options: bool) -> tokenizers.Tokenizer:
    if stray := next((pair for pair in merges if not vocabulary.keys() >= {*pair, "".join(pair)}), None):
        raise CheckpointError(f"the GGUF file merges {stray}, which its vocabulary cannot")
    return tokenizers.Tokenizer(models.BPE(vocabulary, merges, **options))


def _rule(keys: Fields) -> str:
    """A file only names its rule for cutting text, and a guess would give other tokens without an error."""
    rule = keys.choice("tokenizer.ggml.pre", (*_WORDS, *_DIGITS_APART, *_SAME_AS, "gpt-2"))
    return _SAME_AS.get(rule, rule)


def _token_id(keys: Fields, name: str, tokens: list[str]) -> int | None:
    key = f"tokenizer.ggml.{name}_token_id"
    return keys.integer(key, minimum=0, maximum=len(tokens) - 1) if key in keys else None


def _texts(keys: Fields, key: str) -> list[str]:
    if not isinstance(texts := keys.get(key), list):
        raise keys.error(key, "must be a list of texts")
    return texts


def _numbers(keys: Fields, key: str) -> np.ndarray:
    if not isinstance(numbers := keys.get(key), np.ndarray):
        raise keys.error(key, "must be a list of numbers")
    return numbers
