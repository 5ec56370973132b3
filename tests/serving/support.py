"""A server on a free port of the loopback interface, and OpenAI's client for it."""

import contextlib
import threading
import time

import pytest

openai = pytest.importorskip("openai")
pytest.importorskip("uvicorn")


@contextlib.contextmanager
def serving(model, *, limits=None, **options):
    """Yields the client, whose `service` is the server's."""
    from zoo.serving.app import create_app
    from zoo.serving.server import address_of, listen, server_for
    from zoo.serving.service import Service

    service = Service(model, "org/tiny", **options)
    server = server_for(create_app(service, api_key="secret", **limits or {}))
    with listen("127.0.0.1", 0) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with client_of(address_of(listener)) as client:
                client.service = service
                yield client
        finally:
            server.should_exit = True
            thread.join()


def client_of(address):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=address, api_key="secret", max_retries=0, timeout=120, http_client=direct)


def ask(client, content="Hello", **options):
    messages = options.pop("messages", [{"role": "user", "content": content}])
    return client.chat.completions.create(model="org/tiny", messages=messages, **options)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
