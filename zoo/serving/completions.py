"""POST /v1/completions"""

import asyncio
import dataclasses
from typing import Any

from starlette.responses import Response

from zoo.engine.request import Request
from zoo.engine.settings import split_options
from zoo.inputs.processor import PromptOptions
from zoo.serving.body import Body
from zoo.serving.logprobs import MOST_ALTERNATIVES, Scored, Spelling, prompt_scores
from zoo.serving.responses import Delivery, Json, Usage, respond, scored_from
from zoo.serving.service import MOST_REPLIES, Service, given, sampling_options
from zoo.serving.stepper import Ticket

# A prompt is scored in one pass, which the memory plan does not cover.
LONGEST_SCORED_PROMPT = 8192
_KINDS = "cmpl", "text_completion", "text_completion"


async def completions(service: Service, ticket: Ticket, body: Body) -> Response:
    delivery, n, texts = Delivery.of(body), body.count("n", 1, MOST_REPLIES) or 1, _prompts(body)
    ticket.reserve(n * len(texts))
    body.drop(logprobs=False)
    echo, alternatives = body.take("echo", bool), body.count("logprobs", 0, MOST_ALTERNATIVES)
    budget = body.count("max_tokens", 0 if echo else 1, 2**31)
    own = {"max_new_tokens": 1 if budget == 0 else budget, "logprobs": alternatives}
    _, settings = split_options(service.engine.defaults, service.options | sampling_options(body) | given(own))
    rendering = PromptOptions(raw=True, control_tokens=body.take("control_tokens", bool, default=False))
    body.only(best_of=(1, n), suffix="")
    body.finish()

    def prepare() -> list[Request]:
        prompts = [service.processor.prepare(text, rendering) for text in texts]
        if echo and alternatives is not None and (longest := max(map(len, prompts))) > LONGEST_SCORED_PROMPT:
            raise body.error("echo", f"with logprobs takes at most {LONGEST_SCORED_PROMPT} tokens, not {longest}")
        return service.requests_for([prompt for prompt in prompts for _ in range(n)], settings)

    requests, choices = await asyncio.to_thread(prepare), []
    for index, text in enumerate(texts):
        replies, opening, scored = requests[index * n : (index + 1) * n], "", list[Scored]()
        if echo:
            opening = text if isinstance(text, str) else service.tokenizer.decode(text)
        if echo and alternatives is not None:
            scored = await service.between_steps(prompt_scores, service.model, replies[0].prompt.token_ids.tolist())
        choices += [_Choice(one, service.spelling, alternatives, budget != 0, opening, scored) for one in replies]
    return await respond(ticket, delivery, choices, Usage(n, replies=budget != 0), service.name, _KINDS)


def _prompts(body: Body) -> list[Any]:
    def is_one(prompt: Any) -> bool:
        return isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) == {int})

    prompts = [prompt] if is_one(prompt := body.need("prompt", str, list)) else prompt
    if not prompts or not all(map(is_one, prompts)):
        raise body.error("prompt", "must be a string, a list of token ids, or a list of either")
    return prompts


@dataclasses.dataclass
class _Choice:
    """`opening` and its `scores` are the prompt, if that is echoed and not yet sent."""

    request: Request
    spelling: Spelling
    alternatives: int | None
    with_reply: bool
    opening: str
    scores: list[Scored]
    tokens: int = 0
    offset: int = 0

    def whole(self) -> Json:
        return self.news(True)[0]

    def news(self, ended: bool) -> list[Json]:
        text = self.opening + "".join(piece.text for piece in self.request.pieces() if self.with_reply)
        if not text and not ended:
            return []
        logprobs, reason = None, self.request.reply.finish_reason if ended else None
        if self.alternatives is not None:
            own = scored_from(self.request, self.tokens) if self.with_reply else []
            logprobs, self.offset = self.spelling.for_completion([*self.scores, *own], self.alternatives, self.offset)
            self.tokens += len(own)
        self.opening, self.scores = "", []
        return [
            {"text": text, "logprobs": logprobs, "finish_reason": reason and (reason if self.with_reply else "length")}
        ]
