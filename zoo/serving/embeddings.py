"""POST /v1/embeddings"""

import asyncio
import base64
import json
from collections.abc import Iterator

import numpy as np
from starlette.responses import Response

from zoo.errors import CapacityError
from zoo.retrieval.batches import batches_of
from zoo.retrieval.embedding import Embedder
from zoo.serving.body import Body
from zoo.serving.service import Service
from zoo.serving.stepper import Ticket

MOST_TEXTS = 2048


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
    rows = await asyncio.to_thread(list, _token_rows(embedder, texts))
    vectors = np.empty((len(rows), embedder.dimensions), "<f4")
    for chosen, _ in batches_of(rows):
        vectors[chosen] = await service.between_steps(model._embed_rows, embedder, [rows[index] for index in chosen])
    tokens = sum(map(len, rows))
    frame = {"object": "list", "model": service.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    data = await asyncio.to_thread(", ".join, _entries(vectors, as_floats))
    return Response(f'{json.dumps(frame)[:-1]}, "data": [{data}]}}', media_type="application/json")


def _token_rows(embedder: Embedder, texts: list[str]) -> Iterator[list[int]]:
    """`embed` cuts a long text with a warning, which no client would see."""
    for index, text in enumerate(texts):
        row, is_cut = embedder.frame.row(embedder.prompt + text)
        if is_cut:
            raise CapacityError(f"input[{index}] has more than this model's {embedder.frame.most} tokens")
        yield row


def _entries(vectors: np.ndarray, as_floats: bool) -> Iterator[str]:
    """As JSON, one by one: a single call for millions of numbers would hold every thread up for seconds."""
    for index, one in enumerate(vectors):
        spelt = one.tolist() if as_floats else base64.b64encode(one.tobytes()).decode()
        yield json.dumps({"object": "embedding", "index": index, "embedding": spelt}, allow_nan=False)
