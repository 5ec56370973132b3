"""The application on a socket."""

import socket

import uvicorn
from starlette.types import ASGIApp

from zoo.errors import InputError

# Longer than clients keep an idle connection, so that none sends into one that is being closed.
_KEEP_ALIVE_SECONDS = 120


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect before the server runs wait for it."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}") from None
    # Connections inherit this. Without it, a small chunk can wait 40 ms for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def server_for(app: ASGIApp) -> uvicorn.Server:
    """Its `run([listener])` returns after SIGTERM or `should_exit`, once the replies that it took on have ended."""
    config = uvicorn.Config(app, lifespan="on", ws="none", log_level="warning", timeout_keep_alive=_KEEP_ALIVE_SECONDS)
    return uvicorn.Server(config)
