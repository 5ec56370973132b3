"""Errors, in OpenAI's shape."""

import logging
from typing import Any

from starlette.exceptions import HTTPException

from zoo.errors import CapacityError, InputError, ZooError

log = logging.getLogger("zoo.serving")


class RequestError(HTTPException):
    """`param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(status, message, {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status))
        self.param, self.code = param, code


def described(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body. What is no fault of the request is logged, and only our own messages are passed on."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, InputError):
        status, message = 400, str(error)
    else:
        log.error("a request failed", exc_info=error)
        status, message = 500, str(error) if isinstance(error, ZooError) else "the server failed; see its log"
    kind = "server_error" if status == 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
    # Agents shorten their history when they meet this code.
    code = "context_length_exceeded" if isinstance(error, CapacityError) else code
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
