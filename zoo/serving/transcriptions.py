"""POST /v1/audio/transcriptions"""

import asyncio
import html
import itertools
from collections.abc import AsyncIterator, Sequence

from starlette.responses import PlainTextResponse, Response

from zoo.engine.request import Request
from zoo.engine.settings import split_options
from zoo.errors import CapacityError
from zoo.serving.body import Body
from zoo.serving.responses import Json, event_stream, json_response
from zoo.serving.service import Service, given
from zoo.serving.stepper import Ticket
from zoo.speech import Cut, Transcriber, Transcription


async def transcriptions(service: Service, ticket: Ticket, body: Body) -> Response:
    """The fields of a form are all text."""
    recording, transcriber = body.need("file", bytes), Transcriber(body.take("language", str) or None)
    system, stream = body.take("prompt", str) or service.system, body.choice("stream", "false", "true") == "true"
    form = body.choice("response_format", "json", "text", *(() if stream else ("verbose_json", "srt", "vtt")))
    try:
        temperature = float(text) if (text := body.take("temperature", str)) else None
    except ValueError:
        raise body.error("temperature", "must be a number") from None
    body.only(chunking_strategy="auto", **{"timestamp_granularities[]": "segment"})
    body.finish()
    rendering, settings = split_options(service.engine.defaults, service.options | given({"temperature": temperature}))
    cut = await asyncio.to_thread(transcriber.cut, service.model.processor, recording, system, rendering)
    requests = await asyncio.to_thread(service.requests_for, cut.prompts, settings)
    if stream:
        return event_stream(_events(ticket, cut, requests))
    await ticket.complete(requests)
    result = _joined(cut, requests)
    if form == "json":
        return json_response({"text": result.text, "usage": _usage(requests)})
    if form == "verbose_json":
        segments = [
            {"id": index, "start": one.start, "end": one.end, "text": one.text, "tokens": request.token_ids}
            for index, (one, request) in enumerate(zip(result.segments, requests, strict=True))
        ]
        facts = {"task": "transcribe", "language": (result.language or "").lower(), "duration": cut.times[-1][1]}
        return json_response(facts | {"text": result.text, "segments": segments})
    return PlainTextResponse(result.text + "\n" if form == "text" else _subtitles(result, form))


async def _events(ticket: Ticket, cut: Cut, requests: Sequence[Request]) -> AsyncIterator[list[Json]]:
    """A segment is sent once it and all before it have ended."""
    sent = ""
    async for ended in ticket.progress(requests, streaming=False):
        if (text := _joined(cut, list(itertools.compress(requests, itertools.takewhile(bool, ended)))).text) != sent:
            yield [{"type": "transcript.text.delta", "delta": text[len(sent) :]}]
        sent = text
    yield [{"type": "transcript.text.done", "text": sent, "usage": _usage(requests)}]


def _joined(cut: Cut, requests: Sequence[Request]) -> Transcription:
    """Of the first segments. OpenAI's shapes cannot say that one was cut off, so that is an error."""
    result = cut._replace(times=cut.times[: len(requests)]).joined([request.reply for request in requests])
    if short := next((one for one in result.segments if one.finish_reason == "length"), None):
        raise CapacityError(f"the text from {short.start:.2f} s on is longer than this server's --max-new-tokens")
    return result


def _usage(requests: Sequence[Request]) -> Json:
    heard, written = sum(len(one.prompt) for one in requests), sum(len(one.token_ids) for one in requests)
    return {"type": "tokens", "input_tokens": heard, "output_tokens": written, "total_tokens": heard + written}


def _subtitles(result: Transcription, form: str) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
        mark = "," if form == "srt" else "."
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{mark}{milliseconds % 1000:03}"

    cues = ["WEBVTT\n\n"] if form == "vtt" else []
    for number, one in enumerate((one for one in result.segments if one.text), 1):
        # A blank line would end the cue, and WebVTT reads tags.
        words = " ".join(one.text.split())
        words = html.escape(words, quote=False) if form == "vtt" else words
        cues.append(f"{number}\n{clock(one.start)} --> {clock(one.end)}\n{words}\n\n")
    return "".join(cues)
