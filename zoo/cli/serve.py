"""`zoo serve`: a model behind OpenAI's protocol."""

import argparse
import ipaddress
import os
import signal
import sys
import warnings
from typing import Any

from zoo.arguments import whole_number
from zoo.cli.options import (
    add_generation_arguments,
    add_model_arguments,
    check_files,
    generation_options,
    load_language_model,
)
from zoo.errors import InputError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "serve",
        help="answer OpenAI's clients",
        description="Answer OpenAI's clients. The options of generation stand wherever a request says nothing.",
    )
    add_model_arguments(parser)
    group = parser.add_argument_group("the server")
    group.add_argument("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    group.add_argument("--port", type=int, default=8000, metavar="N", help="0 takes any that is free (8000)")
    group.add_argument("--name", help="what clients call the model; by default MODEL")
    group.add_argument("--api-key", metavar="KEY", help="require this key; ZOO_API_KEY keeps it off the command line")
    group.add_argument("--slots", type=int, metavar="N", help="replies to decode at once (256, or 16 on a CPU)")
    group.add_argument("--queue", type=int, default=256, metavar="N", help="further replies that may wait (256)")
    group.add_argument("--max-body-mib", type=int, default=32, metavar="N", help="the largest request (32)")
    group.add_argument("--media-root", metavar="DIR", help="let requests name files in this folder")
    group.add_argument("--allow-urls", action="store_true", help="fetch the http(s) URLs that requests name")
    add_generation_arguments(parser, stats=False)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    try:
        from zoo.serving.app import create_app
        from zoo.serving.server import address_of, listen, server_for
        from zoo.serving.service import Service
    except ModuleNotFoundError as error:
        raise InputError(f"serving needs {error.name}: install the `serve` extra") from None

    # All of this comes before the model, which may take minutes to load.
    key = os.environ.get("ZOO_API_KEY") if args.api_key is None else args.api_key
    limit = whole_number("--max-body-mib", args.max_body_mib) * 2**20
    check_files([args.media_root] if args.media_root else [])
    with listen(args.host, args.port) as listener:
        if key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            warnings.warn("anyone who can reach this address can use the model; see --api-key", stacklevel=1)
        options = {name: getattr(args, name) for name in ("slots", "queue", "system", "media_root", "allow_urls")}
        service = Service(load_language_model(args), args.name or args.model, **options, **generation_options(args))
        server = server_for(create_app(service, api_key=key, max_body_bytes=limit))
        # uvicorn raises the signal again once it has finished, and an orderly end should have the status 0.
        signal.signal(signal.SIGTERM, server.handle_exit)
        print(f"Serving {service.name} at {address_of(listener)}", file=sys.stderr, flush=True)
        server.run([listener])
