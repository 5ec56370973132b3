"""Log-probabilities: of a prompt's own tokens, and in the two shapes that OpenAI gives them."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.api.model import Model
from zoo.inputs.batch import Inputs
from zoo.inputs.tokenizer import Tokenizer
from zoo.steps.tokens import forward

MOST_ALTERNATIVES = 20
# A token, its log-probability, and those of the likeliest tokens in its place, best first.
Scored = tuple[int, float, dict[int, float]]

# JSON has no infinity, and this is OpenAI's stand-in.
_IMPOSSIBLE = -9999.0
_POSITIONS_AT_ONCE = 128
# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._before = tokenizer, tokenizer.encode("a")
        self.bytes_of = functools.cache(self._bytes_of)

    def text_of(self, token: int) -> str:
        """A part of a character is spelt as OpenAI spells it, so that no two tokens look alike."""
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))

    def for_chat(self, scored: Sequence[Scored], alternatives: int) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            spelt = {"token": self.text_of(token), "bytes": list(self.bytes_of(token))}
            return spelt | {"logprob": max(logprob, _IMPOSSIBLE)}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in list(top.items())[:alternatives]]}
            for token, logprob, top in scored
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, scored: Sequence[Scored], alternatives: int, offset: int) -> tuple[dict[str, Any], int]:
        """And the offset after them. A prompt's first token has NaN, since nothing predicts it."""
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in scored:
            listed = (*list(top.items())[:alternatives], (token, logprob))
            others = {self.text_of(other): max(value, _IMPOSSIBLE) for other, value in listed}
            scores = (None, None) if np.isnan(logprob) else (max(logprob, _IMPOSSIBLE), others)
            for column, value in zip(columns.values(), (self.text_of(token), *scores, offset), strict=True):
                column.append(value)
            # A character counts at its first byte.
            if token not in self._tokenizer.control_ids:
                offset += sum(byte >> 6 != 0b10 for byte in self.bytes_of(token))
        return columns, offset

    def _bytes_of(self, token: int) -> bytes:
        # Behind another token, since some decoders drop the space that begins a text.
        decode = functools.partial(self._tokenizer.decode, skip_special_tokens=False)
        text, entry = decode([*self._before, token])[len(decode(self._before)) :], self._tokenizer.token(token) or ""
        if byte := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", entry):
            return bytes.fromhex(byte[1])
        is_broken = "\ufffd" in text and set(entry) <= _BYTE_OF.keys()
        return bytes(_BYTE_OF[character] for character in entry) if is_broken else text.encode()


def prompt_scores(model: Model, token_ids: Sequence[int]) -> list[Scored]:
    """From one pass. The logits are made for a few positions at a time."""
    hidden = forward(model.config, model.params, Inputs.from_token_ids(np.array([token_ids]))).hidden[0]
    scored: list[Scored] = [(token_ids[0], np.nan, {})]
    for start in range(0, len(token_ids) - 1, _POSITIONS_AT_ONCE):
        places = np.minimum(start + np.arange(_POSITIONS_AT_ONCE), len(token_ids) - 2)
        following = np.array(token_ids)[places + 1]
        results = jax.device_get(_scores(model.lm_head(model.params, hidden[places]), following))
        for token, own, values, others in zip(following.tolist(), *(one.tolist() for one in results), strict=True):
            scored.append((token, own, dict(zip(others, values, strict=True))))
    return scored[: len(token_ids)]


@jax.jit
def _scores(logits: jax.Array, following: jax.Array) -> tuple[jax.Array, ...]:
    logprobs = jax.nn.log_softmax(logits)
    return logprobs[jnp.arange(len(following)), following], *jax.lax.top_k(logprobs, MOST_ALTERNATIVES)
