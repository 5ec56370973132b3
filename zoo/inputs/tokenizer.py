"""Text to token ids and back."""

import itertools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from zoo.checkpoint.source import TOKENIZER_FILES
from zoo.errors import CapacityError, InputError
from zoo.inputs.tokenizer_files import named_tokens, read_pipeline, read_settings

# What opens reasoning, what closes it, and the label that its text begins with.
_REASONING = (("<think>", "</think>", ""), ("<|channel>", "<channel|>", "thought\n"))
# A long text is counted in pieces of this many characters. A cut may add tokens, but never as many as the slack.
_PIECE, _SLACK = 2**16, 100


class Tokenizer:
    """A checkpoint's tokenizer. Nothing in it changes after it is built, so threads may share it.

    Control tokens are those that the checkpoint marks as special, such as `<|im_end|>`.
    """

    def __init__(
        self, pipeline: tokenizers.Tokenizer, eos_token: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> None:
        """Takes `pipeline` over and alters it. `files` are those that it was read from."""
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos_token}
        self.files: Mapping[str, bytes] = files or {
            "tokenizer.json": pipeline.to_str().encode(),
            "tokenizer_config.json": json.dumps(settings, indent=2).encode(),
        }
        added = pipeline.get_added_tokens_decoder()
        control = {index: token for index, token in added.items() if token.special}
        self.control_tokens: Mapping[str, int] = {token.content: index for index, token in control.items()}
        self.control_ids: frozenset[int] = frozenset(control)
        self.eos_token_id: int | None = pipeline.token_to_id(eos_token) if eos_token else None
        self.vocab_size: int = max(pipeline.get_vocab_size(), max(added, default=-1) + 1)

        spelling = next((one for one in _REASONING if pipeline.token_to_id(one[0]) is not None), _REASONING[0])
        self.reasoning_markers, self.reasoning_label = spelling[:2], spelling[2]

        # The pipeline always reads a control token's spelling as text. Where the token itself is meant, it is given
        # an alias that nobody can type. One pass then handles both, with the right spaces and merges around each.
        secret = secrets.token_hex(16)
        self._aliases = {token.content: f"\0{secret}:{index}\0" for index, token in control.items()}
        pipeline.add_tokens(
            [
                tokenizers.AddedToken(
                    self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for token in control.values()
            ]
        )
        pipeline.encode_special_tokens = True
        self._pipeline = pipeline
        self._alias_ids = {pipeline.token_to_id(self._aliases[text]): i for text, i in self.control_tokens.items()}
        longest_first = sorted((token.content for token in added.values()), key=len, reverse=True)
        self._added_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def __repr__(self) -> str:
        return f"Tokenizer(vocab_size={self.vocab_size}, eos_token_id={self.eos_token_id})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._pipeline.encode_special_tokens = True  # The library loses this when it is pickled or copied.

    @property
    def around_text(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What `add_special_tokens` puts before a text, and after it."""
        encoding = self._pipeline.encode("a")
        own = [place for place, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
        return tuple(encoding.ids[: own[0]]), tuple(encoding.ids[own[-1] + 1 :])

    def encode_start(self, text: str, count: int) -> list[int]:
        """The first `count` ids of `text`, of which little more than that is tokenised."""
        size = 8 * (count + _SLACK)
        while len(ids := self.encode(text[:size])) < count + _SLACK and size < len(text):
            size *= 2
        return ids[:count]

    def encode_starts(self, texts: Sequence[str], count: int) -> list[list[int]]:
        """As `encode_start` for each. The short ones are tokenised on all cores."""
        short = [_checked(text) if len(text) <= 8 * (count + _SLACK) else "" for text in texts]
        encodings = self._pipeline.encode_batch_fast(short, add_special_tokens=False)
        return [
            self._own_ids(encoding.ids[:count]) if whole else self.encode_start(text, count)
            for text, whole, encoding in zip(texts, short, encodings, strict=True)
        ]

    def encode(
        self, text: str, *, control_tokens: bool = False, add_special_tokens: bool = False, context: int | None = None
    ) -> list[int]:
        """The ids of `text`.

        A control token spelt in the text stays ordinary text unless `control_tokens` is set. `add_special_tokens`
        adds what the checkpoint puts around a plain prompt, such as Llama's beginning-of-text token. A text that is
        far longer than `context` tokens is refused unread, since tokenising takes a hundred times its memory.
        """
        if not isinstance(text, str):
            raise InputError(f"text to encode must be a string, not {type(text).__name__}")
        return self._encode(self._alias_control_tokens(text) if control_tokens else text, add_special_tokens, context)

    def encode_escaped(self, text: str, escape: str, *, context: int | None = None) -> list[int]:
        """The ids of `text` without `escape`. Its control tokens are real, except those that `escape` interrupts."""
        return self._encode(self._alias_control_tokens(text).replace(escape, ""), False, context)

    def decode(self, ids: Any, *, skip_special_tokens: bool = True) -> str:
        """The text of a list or one-axis array of ids.

        Models have more output rows than their tokenizers have tokens; the spare ids decode to nothing.
        """
        skipped = self.control_ids if skip_special_tokens else ()
        kept = [index for index in _as_id_list(ids) if index not in skipped and self.token(index) is not None]
        return self._pipeline.decode(kept, skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        """The id of a vocabulary entry, or None if there is no such entry."""
        return self._pipeline.token_to_id(token)

    def token(self, token_id: int) -> str | None:
        """The vocabulary entry of an id, or None if there is no such entry."""
        known = 0 <= token_id < 2**32 and token_id not in self._alias_ids
        return self._pipeline.id_to_token(token_id) if known else None

    def to_json(self) -> str:
        """The pipeline as a tokenizer.json, for other libraries."""
        values = json.loads(self._pipeline.to_str())
        values["added_tokens"] = [token for token in values["added_tokens"] if token["id"] not in self._alias_ids]
        return json.dumps(values)

    def _alias_control_tokens(self, text: str) -> str:
        return self._added_pattern.sub(lambda match: self._aliases.get(match[0], match[0]), text)

    def _encode(self, text: str, add_special_tokens: bool, context: int | None) -> list[int]:
        _checked(text)
        if context is not None and len(text) > max(context, _PIECE):
            starts = range(0, len(text), _PIECE)
            counts = (len(self._pipeline.encode(text[start : start + _PIECE])) - _SLACK for start in starts)
            if any(count > context for count in itertools.accumulate(counts)):
                raise CapacityError(
                    f"a text of {len(text):,} characters does not fit the model's context of {context} tokens"
                )
        return self._own_ids(self._pipeline.encode(text, add_special_tokens=add_special_tokens).ids)

    def _own_ids(self, ids: list[int]) -> list[int]:
        return [self._alias_ids.get(index, index) for index in ids]


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"text is not valid Unicode: it holds the lone surrogate {text[error.start]!r}") from None
    return text


def read_tokenizer(files: Mapping[str, bytes]) -> Tokenizer | None:
    """The tokenizer among a checkpoint's files: tokenizer.json, or else vocab.json with merges.txt.

    None if there is neither. A sentencepiece tokenizer.model is not read.
    """
    settings = read_settings(files)
    pipeline = read_pipeline(files, settings)
    own = {name: files[name] for name in TOKENIZER_FILES if name in files}
    return None if pipeline is None else Tokenizer(pipeline, named_tokens(settings).get("eos_token"), own)


def _as_id_list(ids: Any) -> list[int]:
    try:
        array = np.atleast_1d(np.asarray(ids))
    except ValueError:
        raise InputError("token ids must be one row of integers, not rows of unequal length") from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"token ids must be one row of integers, not {array.dtype} of shape {array.shape}")
    values = array.tolist()
    if min(values, default=0) < 0:
        raise InputError(f"token id {min(values)} is negative")
    return values
