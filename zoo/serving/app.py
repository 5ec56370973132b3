"""The ASGI application: routes, the key, and a request's way from its first byte to its last."""

import asyncio
import dataclasses
import hmac
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from zoo.arguments import whole_number
from zoo.configs.fields import load_json
from zoo.errors import InputError
from zoo.serving.body import Body
from zoo.serving.chat import chat
from zoo.serving.completions import completions
from zoo.serving.embeddings import embeddings
from zoo.serving.errors import RequestError, described
from zoo.serving.responses import json_response
from zoo.serving.service import Service
from zoo.serving.stepper import Ticket
from zoo.serving.transcriptions import transcriptions

MAX_BODY_BYTES = 32 * 2**20
# A request has its place from its first byte, so one that stalls must give it up.
SILENCE_SECONDS = 30.0


def create_app(service: Service, *, api_key: str | None = None, max_body_bytes: int = MAX_BODY_BYTES) -> Starlette:
    if api_key == "":
        raise InputError("the API key is empty")
    limit = whole_number("max_body_bytes", max_body_bytes)
    card = {"id": service.name, "object": "model", "created": service.created, "owned_by": "zoo"}
    card["max_model_len"] = service.model.config.decoder.context_length

    async def models(request: Request) -> Response:
        service.check_name(name := request.path_params.get("name"))
        return json_response({"object": "list", "data": [card]} if name is None else card)

    async def health(request: Request) -> Response:
        return json_response({"replies": service.stepper.taken, "limit": service.stepper.places})

    posts = {
        "chat/completions": _Endpoint(service, limit, _json_fields, chat),
        "completions": _Endpoint(service, limit, _json_fields, completions),
        "embeddings": _Endpoint(service, limit, _json_fields, embeddings),
        "audio/transcriptions": _Endpoint(service, limit, _form_fields, transcriptions),
    }
    return Starlette(
        routes=[
            *(Route(f"/v1/{path}", endpoint, methods=["POST"]) for path, endpoint in posts.items()),
            Route("/v1/models", models),
            Route("/v1/models/{name:path}", models),
            Route("/health", health),
        ],
        middleware=[] if api_key is None else [Middleware(_with_key, api_key)],
        exception_handlers={HTTPException: lambda _, error: _error_response(error)},
        lifespan=lambda _: service.stepper.running(),
    )


def _with_key(app: ASGIApp, /, key: str) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health":
            scheme, _, offered = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(offered.strip().encode("latin-1"), key.encode()):
                error = RequestError("the API key is missing or wrong", status=401, code="invalid_api_key")
                return await _error_response(error)(scope, receive, send)
        await app(scope, receive, send)

    return guarded


@dataclasses.dataclass(frozen=True)
class _Endpoint:
    """An application of its own, so that the ticket lasts until a stream has been sent."""

    service: Service
    max_body_bytes: int
    read: Callable[[Request], Awaitable[dict[str, Any]]]
    answer: Callable[[Service, Ticket, Body], Coroutine[Any, Any, Response]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self.service.stepper.ticket() as ticket:
                body = Body(await self.read(Request(scope, self._limited(scope, receive))))
                self.service.check_name(body.take("model", str))
                body.allow("user")
                response = await _unless_client_leaves(self.answer(self.service, ticket, body), receive)
                await response(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await _error_response(error)(scope, receive, send)

    def _limited(self, scope: Scope, receive: Receive) -> Receive:
        """Starlette's own limit answers in plain text, which is not the shape that clients read."""
        stated, received = int(Headers(scope=scope).get("content-length", 0)), 0

        def check(size: int) -> None:
            if size > self.max_body_bytes:
                raise RequestError(f"the body is over the limit of {self.max_body_bytes:,} bytes", status=413)

        async def limited() -> Message:
            nonlocal received
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise RequestError(f"the body stalled for {SILENCE_SECONDS:g} seconds", status=408) from None
            check(received := received + len(message.get("body", b"")))
            return message

        check(stated)
        return limited


async def _json_fields(request: Request) -> dict[str, Any]:
    try:
        fields = await asyncio.to_thread(load_json, await request.body())
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    return fields


async def _form_fields(request: Request) -> dict[str, Any]:
    async with request.form(max_files=1, max_fields=32) as form:
        if repeated := next((name for name in form if len(form.getlist(name)) > 1), None):
            raise RequestError(f"{repeated} takes one value", repeated)
        return {name: value if isinstance(value, str) else await value.read() for name, value in form.items()}


async def _unless_client_leaves(answer: Coroutine[Any, Any, Response], receive: Receive) -> Response:
    """The body has been read, so the only message still to come is that the client has gone."""
    answering, leaving = asyncio.ensure_future(answer), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise ClientDisconnect
        return answering.result()
    finally:
        answering.cancel()
        leaving.cancel()


def _error_response(error: Exception) -> Response:
    status, content = described(error)
    return json_response(content, status, error.headers if isinstance(error, HTTPException) else None)
