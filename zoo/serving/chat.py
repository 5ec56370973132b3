"""POST /v1/chat/completions"""

import asyncio
import dataclasses
from typing import Any

from starlette.responses import Response

from zoo.engine.request import Request
from zoo.engine.settings import split_options
from zoo.inputs.row_fields import options_with, with_system
from zoo.serving.body import Body
from zoo.serving.logprobs import MOST_ALTERNATIVES, Spelling
from zoo.serving.responses import Delivery, Json, Usage, respond, scored_from
from zoo.serving.service import MOST_REPLIES, Service, given, sampling_options
from zoo.serving.stepper import Ticket
from zoo.serving.tool_choice import ToolChoice

_KINDS = "chatcmpl", "chat.completion", "chat.completion.chunk"


async def chat(service: Service, ticket: Ticket, body: Body) -> Response:
    delivery, n = Delivery.of(body), body.count("n", 1, MOST_REPLIES) or 1
    ticket.reserve(n)
    choices = await asyncio.to_thread(_choices, service, body, n)
    return await respond(ticket, delivery, choices, Usage(n), service.name, _KINDS)


def _choices(service: Service, body: Body, n: int) -> list["_Choice"]:
    messages = body.need("messages", list)
    if not all(isinstance(message, dict) for message in messages):
        raise body.error("messages", "must be a list of objects, each with a role and content")
    budgets = {body.count(name, 1, 2**31) for name in ("max_completion_tokens", "max_tokens")} - {None}
    if len(budgets) > 1:
        raise body.error("max_tokens", "and max_completion_tokens differ; give one of them")
    tools, alternatives = ToolChoice.of(body, _answer_schema(body)), _alternatives(body)
    own = {"max_new_tokens": next(iter(budgets), None), "logprobs": alternatives, "tools": tools.tools}
    options = service.options | sampling_options(body) | given(own)
    options |= {} if tools.schema is None else {"json_schema": tools.schema, "choices": None}
    shaping = {
        "template_options": body.take("chat_template_kwargs", dict),
        "reasoning_effort": body.take("reasoning_effort", str),
        "continue_final_message": body.take("continue_final_message", bool),
    }
    body.only(store=False, modalities=["text"], service_tier=("auto", "default"), verbosity="medium")
    body.only(function_call=("none", "auto"), best_of=(1, n), echo=False)
    body.allow("metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention")
    body.finish()
    rendering, settings = split_options(service.engine.defaults, options)
    messages = with_system(messages, None, service.system)
    prompt = tools.applied(service.processor.prepare(messages, options_with(rendering, given(shaping))))
    return [_Choice(one, service.spelling, alternatives) for one in service.requests_for([prompt] * n, settings)]


def _answer_schema(body: Body) -> Any:
    wanted, schema = body.section("response_format"), None
    if (kind := wanted.choice("type", "text", "json_object", "json_schema")) == "json_schema":
        described = wanted.section("json_schema")
        schema = described.need("schema", dict)
        described.allow("name", "description", "strict")
        described.finish()
    wanted.finish()
    return {"type": "object"} if kind == "json_object" else schema


def _alternatives(body: Body) -> int | None:
    """None if no log-probabilities are wanted."""
    wanted, count = body.take("logprobs", bool), body.count("top_logprobs", 0, MOST_ALTERNATIVES)
    if count and not wanted:
        raise body.error("top_logprobs", "needs logprobs to be true")
    return count or 0 if wanted else None


@dataclasses.dataclass
class _Choice:
    request: Request
    spelling: Spelling
    alternatives: int | None
    # What has been sent.
    began: bool = False
    calls: int = 0
    tokens: int = 0

    def whole(self) -> Json:
        reply = self.request.reply
        content = reply.content or (None if reply.tool_calls else "")
        message = reply.message | {"content": content, "refusal": None}
        return {"message": message, "logprobs": self._logprobs(), "finish_reason": self._finish_reason()}

    def news(self, ended: bool) -> list[Json]:
        deltas: list[Json] = []
        for piece in self.request.pieces():
            key = "reasoning_content" if piece.reasoning else "content"
            if piece.tool_calls is not None:
                numbered = enumerate(piece.tool_calls, self.calls)
                deltas += [{"tool_calls": [{"index": index, **call}]} for index, call in numbered]
                self.calls += len(piece.tool_calls)
            elif deltas and key in deltas[-1]:
                deltas[-1][key] += piece.text
            else:
                deltas.append({key: piece.text})
        chunks: list[Json] = [{"delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas]
        chunks += [{"delta": {}, "logprobs": None, "finish_reason": self._finish_reason()}] if ended else []
        if chunks:
            chunks[0]["logprobs"] = self._logprobs()
        # Even with nothing to say yet, since OpenAI's client needs the choices to open in order.
        opening = [] if self.began else [{"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}]
        self.began = True
        return opening + chunks

    def _logprobs(self) -> Json | None:
        if self.alternatives is None:
            return None
        scored = scored_from(self.request, self.tokens)
        self.tokens += len(scored)
        return self.spelling.for_chat(scored, self.alternatives)

    def _finish_reason(self) -> str:
        reply = self.request.reply
        return "tool_calls" if reply.tool_calls and reply.finish_reason == "stop" else reply.finish_reason
