"""Qwen3-Reranker's way to judge a document. No file of the checkpoint holds it; its model card does."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from zoo.arguments import check_names
from zoo.configs.model import ModelConfig
from zoo.errors import InputError
from zoo.inputs.batch import Inputs
from zoo.inputs.tokenizer import Tokenizer
from zoo.layers.weights import Params
from zoo.models import decoder
from zoo.retrieval.batches import Frame, checked_text, checked_texts
from zoo.steps.tokens import forward, last_real

# The model was trained on exactly these strings.
_BEFORE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_AFTER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_LONGEST = 8192


@dataclasses.dataclass(frozen=True)
class Reranker:
    """`answers` are the head's rows for "yes" and "no"."""

    frame: Frame
    instruction: str
    answers: tuple[int, ...]

    @classmethod
    def of(cls, config: ModelConfig, tokenizer: Tokenizer | None, options: Mapping[str, Any]) -> "Reranker":
        check_names(options, ("instruction", "max_tokens"))
        ids: Any = [tokenizer and tokenizer.token_id(word) for word in ("yes", "no")]
        if config.family != "qwen3" or tokenizer is None or None in ids:
            raise InputError('rerank is for Qwen3-Reranker: a qwen3 model whose tokenizer has "yes" and "no"')
        rows = config.decoder.head_token_ids or range(config.decoder.vocab_size)
        if not all(token in rows for token in ids):
            raise InputError(f'rerank needs the head\'s rows for "yes" and "no", which are the tokens {ids}')
        around = (tokenizer.encode(text, control_tokens=True) for text in (_BEFORE, _AFTER))
        frame = Frame.of(tokenizer, around, _LONGEST, config.decoder.context_length, options.get("max_tokens"))
        instruction = _INSTRUCTION if options.get("instruction") is None else options["instruction"]
        return cls(frame, checked_text("instruction", instruction), tuple(map(rows.index, ids)))

    def token_rows(self, query: Any, documents: Any) -> list[list[int]]:
        start = f"<Instruct>: {self.instruction}\n<Query>: {checked_text('query', query)}\n<Document>: "
        if self.frame.row(start)[1]:
            raise InputError(f"the instruction and the query leave a document none of the {self.frame.most} tokens")
        return self.frame.rows(start + document for document in checked_texts("documents", documents))

    def margins(self, config: ModelConfig, params: Params, inputs: Inputs) -> jax.Array:
        """Float32 [batch]"""
        hidden = forward(config, params, inputs).hidden
        last = last_real(hidden, inputs.columns(0, hidden.shape[1])[1], None)
        logits = decoder.head(config.decoder, params["decoder"], last)
        return logits[:, self.answers[0]] - logits[:, self.answers[1]]
