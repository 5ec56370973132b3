"""Assembles a `tokenizers` pipeline from the several files that a checkpoint spreads it over."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from zoo.configs.fields import Fields, parse_json
from zoo.configs.words import QWEN3_5_WORDS, QWEN_WORDS
from zoo.errors import CheckpointError

_QWEN_CLASSES = ("Qwen2Tokenizer", "Qwen3_5Tokenizer")
# Older configs leave these to the tokenizer's class.
_IMPLIED_TOKENS = {
    "GPT2Tokenizer": {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"},
    "Qwen2Tokenizer": {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"},
    "Qwen3_5Tokenizer": {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}


def read_text(files: Mapping[str, bytes], name: str) -> str:
    try:
        return files[name].decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{name} is not UTF-8 text: {error}") from None


def read_fields(files: Mapping[str, bytes], name: str) -> Fields:
    return Fields(parse_json(files[name], name) if name in files else {}, name)


def read_settings(files: Mapping[str, bytes]) -> Fields:
    """tokenizer_config.json. One from before `added_tokens_decoder` existed yields to special_tokens_map.json."""
    config = read_fields(files, "tokenizer_config.json")
    values = {**_IMPLIED_TOKENS.get(_class_name(config), {}), **config.values}
    if "added_tokens_decoder" not in config:
        values.update(read_fields(files, "special_tokens_map.json").values)
    return Fields(values, config.source)


def named_tokens(settings: Fields) -> dict[str, str]:
    """The tokens that have a role, such as {"eos_token": "<|im_end|>"}."""
    extra = settings.get("extra_special_tokens", None)
    entries = {**settings.values, **(extra if isinstance(extra, Mapping) else {})}
    return {name: text for name, entry in entries.items() if name.endswith("_token") and (text := _token_text(entry))}


def read_pipeline(files: Mapping[str, bytes], settings: Fields) -> tokenizers.Tokenizer | None:
    if "tokenizer.json" in files:
        pipeline = _from_tokenizer_json(files, settings)
    elif "vocab.json" in files or "merges.txt" in files:
        pipeline = _from_vocabulary(files, settings)
    else:
        return None
    _add_listed_tokens(pipeline, files, settings)
    _mark_control_tokens(pipeline, settings)
    if "tokenizer.json" not in files:
        _set_framing(pipeline, settings)
    return pipeline


def _class_name(settings: Fields) -> str:
    return str(settings.get("tokenizer_class", "")).removesuffix("Fast")


def _token_text(entry: Any) -> str | None:
    text = entry.get("content") if isinstance(entry, Mapping) else entry
    return text if isinstance(text, str) else None


def _from_tokenizer_json(files: Mapping[str, bytes], settings: Fields) -> tokenizers.Tokenizer:
    text = read_text(files, "tokenizer.json")
    try:
        pipeline = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        hint = "; it is a Git LFS pointer, so run `git lfs pull`" if text.startswith("version https://git-lfs") else ""
        raise CheckpointError(f"tokenizer.json cannot be read: {error}{hint}") from None
    pipeline.no_truncation()
    pipeline.no_padding()
    _apply_class_rules(pipeline, files, settings)
    return pipeline


def _apply_class_rules(pipeline: tokenizers.Tokenizer, files: Mapping[str, bytes], settings: Fields) -> None:
    """For these classes transformers cuts text its own way, whatever tokenizer.json says, and our ids match its."""
    kind = _class_name(settings)
    if kind == "GPT2Tokenizer" and isinstance(pipeline.decoder, decoders.ByteLevel):
        # SmolLM2's file also isolates digits, which changes the ids of whitespace before a number.
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=settings.flag("add_prefix_space", False))
    elif kind == "LlamaTokenizer" and getattr(pipeline.model, "byte_fallback", False):
        # Llama 2 files put a space after every control token; transformers keeps that only when `legacy` is set.
        scheme = "always" if settings.flag("legacy", False) else "first"
        prefixed = settings.flag("add_prefix_space", True)
        pipeline.normalizer = normalizers.Sequence([])
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme if prefixed else "never", split=False)
    elif "pretokenize_regex" in settings or (kind in _QWEN_CLASSES and _is_qwen3_5(files, settings)):
        # Saving through Qwen2's class writes Qwen2's rule into the file, whichever rule the model has.
        _cut_as_qwen(pipeline, files, settings)


def _is_qwen3_5(files: Mapping[str, bytes], settings: Fields) -> bool:
    model_type = str(read_fields(files, "config.json").get("model_type", ""))
    return _class_name(settings) == "Qwen3_5Tokenizer" or model_type.startswith("qwen3_5")


def _cut_as_qwen(pipeline: tokenizers.Tokenizer, files: Mapping[str, bytes], settings: Fields) -> None:
    usual = QWEN3_5_WORDS if _is_qwen3_5(files, settings) else QWEN_WORDS
    try:
        words = tokenizers.Regex(settings.get("pretokenize_regex", usual))
    except Exception as error:
        raise settings.error("pretokenize_regex", f"is no regular expression: {error}") from None
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=settings.flag("add_prefix_space", False), use_regex=False)
    pipeline.normalizer = normalizers.NFC()
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(words, "isolated"), to_bytes])


def _from_vocabulary(files: Mapping[str, bytes], settings: Fields) -> tokenizers.Tokenizer:
    for name in ("vocab.json", "merges.txt"):
        if name not in files:
            raise CheckpointError(f"{name} is missing: a tokenizer needs tokenizer.json, or vocab.json and merges.txt")
    kind = _class_name(settings)
    if kind not in ("GPT2Tokenizer", *_QWEN_CLASSES):
        raise settings.error("tokenizer_class", f"is {kind or None!r}, which cannot be built without tokenizer.json")
    vocabulary = parse_json(files["vocab.json"], "vocab.json")
    lines = read_text(files, "merges.txt").split("\n")
    merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    try:
        pipeline = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    except Exception as error:
        raise CheckpointError(f"vocab.json and merges.txt do not make a tokenizer: {error}") from None
    if kind in _QWEN_CLASSES:
        _cut_as_qwen(pipeline, files, settings)
    else:
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=settings.flag("add_prefix_space", False))
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def _add_listed_tokens(pipeline: tokenizers.Tokenizer, files: Mapping[str, bytes], settings: Fields) -> None:
    """Add the tokens that only the side files know, in the order of their ids."""
    modern = "added_tokens_decoder" in settings
    source = "tokenizer_config.json: added_tokens_decoder" if modern else "added_tokens.json"
    listed = (settings.section("added_tokens_decoder") if modern else read_fields(files, source)).values
    try:
        if modern:
            tokens = {int(index): _added_token(entry) for index, entry in listed.items()}
        else:
            tokens = {int(index): AddedToken(text) for text, index in listed.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{source} has a malformed entry: {error!r}") from None
    known = {token.content: token.special for token in pipeline.get_added_tokens_decoder().values()}
    ordered = (tokens[index] for index in sorted(tokens))
    pipeline.add_tokens([token for token in ordered if token.content not in known or token.special])


def _added_token(entry: Mapping[str, Any]) -> AddedToken:
    flags = {
        name: entry[name] for name in ("single_word", "lstrip", "rstrip", "normalized", "special") if name in entry
    }
    return AddedToken(entry["content"], **flags)


def _mark_control_tokens(pipeline: tokenizers.Tokenizer, settings: Fields) -> None:
    texts = list(named_tokens(settings).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(entries := settings.get(key, None), list):
            texts += filter(None, map(_token_text, entries))
    marked = {token.content for token in pipeline.get_added_tokens_decoder().values() if token.special}
    pipeline.add_special_tokens([text for text in texts if text not in marked])


def _set_framing(pipeline: tokenizers.Tokenizer, settings: Fields) -> None:
    """Choose what `add_special_tokens` puts around a text, which tokenizer.json would otherwise say."""
    names = named_tokens(settings)
    frame = {
        name: names[name]
        for name in ("bos_token", "eos_token")
        if name in names and settings.flag(f"add_{name}", False)
    }
    pipeline.post_processor = processors.TemplateProcessing(
        single=[piece for piece in ("bos_token", "$A", "eos_token") if piece == "$A" or piece in frame],
        special_tokens=[(name, pipeline.token_to_id(text)) for name, text in frame.items()],
    )
