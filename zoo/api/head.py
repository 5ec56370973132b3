"""Loading only some rows of the head."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo.configs.decoder import DecoderConfig
from zoo.configs.model import ModelConfig
from zoo.errors import InputError


def head_rows_of(config: DecoderConfig, token_ids: Any) -> list[int] | None:
    """The stored head's row for each of `lm_head_token_ids`, or None if that is the head as it is stored."""
    if token_ids is None:
        return None
    ids = np.asarray(token_ids, object).tolist()
    if not isinstance(ids, list) or not ids:
        raise InputError(f"lm_head_token_ids must be a list of at least one token id, not {token_ids!r}")
    stored = config.head_token_ids or range(config.vocab_size)
    rows = {token: row for row, token in enumerate(stored)}
    for token in ids:
        if not isinstance(token, int | np.integer) or isinstance(token, bool):
            raise InputError(f"lm_head_token_ids must hold whole numbers, not {token!r}")
        if not 0 <= token < config.vocab_size:
            raise InputError(f"lm_head_token_ids has {token}, outside the vocabulary, 0 to {config.vocab_size - 1}")
        if token not in rows:
            raise InputError(f"lm_head_token_ids has {token}, which is not among the stored head's {len(rows)} tokens")
    return None if ids == list(stored) else [rows[token] for token in ids]


def with_head_rows(config: ModelConfig, rows: Sequence[int] | None) -> ModelConfig:
    """The config of the model whose head is these rows of the stored one."""
    if rows is None:
        return config
    stored = config.decoder.head_token_ids or range(config.decoder.vocab_size)
    decoder = dataclasses.replace(config.decoder, tied_head=False, head_token_ids=tuple(stored[row] for row in rows))
    return dataclasses.replace(config, decoder=decoder)
