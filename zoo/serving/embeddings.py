"""POST /v1/embeddings"""

import asyncio
import base64
import functools

import numpy as np
from starlette.responses import Response

from zoo.errors import CapacityError
from zoo.retrieval.embedding import Embedder
from zoo.serving.body import Body
from zoo.serving.responses import json_response
from zoo.serving.service import Service
from zoo.serving.stepper import Ticket

MOST_TEXTS = 2048
# Other requests have their turn between these.
_TEXTS_AT_ONCE = 256


async def embeddings(service: Service, ticket: Ticket, body: Body) -> Response:
    texts = [texts] if isinstance(texts := body.need("input", str, list), str) else texts
    if not all(isinstance(text, str) for text in texts):
        raise body.error("input", "must be text; the token ids that clients send are another tokenizer's")
    if not 1 <= len(texts) <= MOST_TEXTS:
        raise body.error("input", f"must have from 1 to {MOST_TEXTS} texts, not {len(texts)}")
    options = {"dimensions": body.take("dimensions", int), "prompt_name": body.take("prompt_name", str)}
    as_floats = body.choice("encoding_format", "float", "base64") == "float"
    body.finish()
    model = service.model
    embedder = Embedder.of(model.config, service.tokenizer, model.origin.files if model.origin else {}, options)
    tokens = await asyncio.to_thread(_token_count, embedder, texts)
    vectors: list[np.ndarray] = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        embed = functools.partial(model.embed, texts[start : start + _TEXTS_AT_ONCE], **options)
        vectors.extend(await service.stepper.run(embed))
    spelt = (one.tolist() if as_floats else base64.b64encode(one.astype("<f4").tobytes()).decode() for one in vectors)
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(spelt)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "data": data, "model": service.name, "usage": usage})


def _token_count(embedder: Embedder, texts: list[str]) -> int:
    """`embed` cuts a long text with a warning, which no client would see."""
    count = 0
    for index, text in enumerate(texts):
        row, is_cut = embedder.frame.row(embedder.prompt + text)
        if is_cut:
            raise CapacityError(f"input[{index}] has more than this model's {embedder.frame.most} tokens")
        count += len(row)
    return count
