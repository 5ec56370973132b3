"""Responses in JSON and as server-sent events, and the frame that chat completions and completions share."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from starlette.responses import Response, StreamingResponse

from zoo.engine.request import Request
from zoo.serving.body import Body
from zoo.serving.errors import described
from zoo.serving.logprobs import Scored
from zoo.serving.stepper import Ticket

Json = dict[str, Any]


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since a message may quote text that is not valid Unicode."""
    return Response(json.dumps(content, allow_nan=False), status, headers, "application/json")


def event_stream(batches: AsyncIterator[list[Json]]) -> Response:
    """Each batch of events is one write. An error comes as an event, since the status has been sent."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for events in batches:
                if events:
                    yield "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        except Exception as error:
            yield f"data: {json.dumps(described(error)[1])}\n\n"
        yield "data: [DONE]\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


class Delivery(NamedTuple):
    stream: bool
    with_usage: bool

    @classmethod
    def of(cls, body: Body) -> "Delivery":
        options = body.section("stream_options")
        options.allow("include_obfuscation")
        options.only(continuous_usage_stats=False)
        delivery = cls(body.take("stream", bool, default=False), options.take("include_usage", bool, default=False))
        options.finish()
        return delivery


class Choice(Protocol):
    """One of a response's choices, without its index."""

    request: Request

    def whole(self) -> Json: ...

    def news(self, ended: bool) -> list[Json]:
        """The chunks of what was written since the last call."""


async def respond(
    ticket: Ticket,
    delivery: Delivery,
    choices: Sequence[Choice],
    usage: "Usage",
    model: str,
    kinds: tuple[str, str, str],
) -> Response:
    """`kinds` are what OpenAI calls the id, the whole response, and a chunk of it."""
    requests = [choice.request for choice in choices]
    frame = {"id": f"{kinds[0]}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
    frame["object"] = kinds[1 + delivery.stream]
    if not delivery.stream:
        await ticket.complete(requests)
        whole = [{"index": index, **choice.whole()} for index, choice in enumerate(choices)]
        return json_response(frame | {"choices": whole, "usage": usage.of(requests)})

    async def chunks() -> AsyncIterator[list[Json]]:
        finished, no_usage = [False] * len(choices), {"usage": None} if delivery.with_usage else {}
        async for ended in ticket.progress(requests, streaming=True):
            yield [
                {**frame, "choices": [{"index": index, **chunk}], **no_usage}
                for index, choice in enumerate(choices)
                if not finished[index]
                for chunk in choice.news(ended[index])
            ]
            finished = ended
        if delivery.with_usage:
            yield [frame | {"choices": [], "usage": usage.of(requests)}]

    return event_stream(chunks())


class Usage(NamedTuple):
    """A prompt counts once for its `n` replies. Without `replies`, they were made only to be left out."""

    n: int
    replies: bool = True

    def of(self, requests: Sequence[Request]) -> Json:
        firsts = requests[:: self.n]
        given, cached = sum(len(one.prompt) for one in firsts), sum(one.cached_tokens or 0 for one in firsts)
        new = sum(len(request.token_ids) for request in requests) * self.replies
        counts = {"prompt_tokens": given, "completion_tokens": new, "total_tokens": given + new}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def scored_from(request: Request, start: int) -> list[Scored]:
    """OpenAI lists no token for the end of a reply."""
    return [scored for scored in request.logprobs_from(start) if scored[0] not in request.settings.ending_token_ids]
