"""The Jinja dialect of chat templates, and the process in which they run.

Templates come with checkpoints. Jinja's sandbox bounds what one can reach, but only a process of its own bounds its
time and memory. That process runs this file as a script, so the file imports nothing of the package.
"""

import atexit
import contextlib
import faulthandler
import functools
import json
import os
import pickle
import subprocess
import sys
import threading
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Each limit is for a short conversation, and grows with the size of a long one.
MAX_SECONDS, MAX_MEMORY_BYTES, MAX_CHARACTERS = 5, 512 * 2**20, 2**24
_SECONDS_PER_BYTE, _COPIES = 2**-18, 32


class TemplateError(Exception):
    """Its message completes the words "the chat template"."""


class LimitError(TemplateError):
    """The template went past its time, its memory or its length."""


def names_in(source: str) -> tuple[set[str], set[str]]:
    """The variables that a template takes from its caller, and every word that it might use as a key."""
    return _worker(os.getpid()).call("_names", source)


def render(source: str, context: dict[str, Any]) -> str:
    """`context` holds plain data only."""
    return _worker(os.getpid()).call("_render", source, context)


class _Worker:
    """Starts its process when first needed, and again after one has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None
        atexit.register(self._stop)

    def call(self, *request: Any) -> Any:
        message = pickle.dumps(request)
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                pickle.dump(message, self._process.stdin)
                self._process.stdin.flush()
                outcome, value = pickle.load(self._process.stdout)
            except (EOFError, pickle.UnpicklingError, BrokenPipeError):
                outcome, value = "limit", f"ran past its limit of {_seconds(len(message)):.0f} seconds, or was killed"
                self._stop()
            except BaseException:  # After Ctrl-C, the next call would get this one's answer.
                self._stop()
                raise
        if outcome != "done":
            raise (LimitError if outcome == "limit" else TemplateError)(value)
        return value

    def _start(self) -> None:
        self._stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.path.dirname(jinja2.__path__[0])},
            start_new_session=True,
        )
        if not self._process.stdout.read(1):
            raise TemplateError(f"needs a process of its own, and {sys.executable} could not run {__file__}")

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


@functools.cache
def _worker(process_id: int) -> _Worker:
    """A forked process must not share its parent's."""
    return _Worker()


def _seconds(size: int) -> float:
    return MAX_SECONDS + size * _SECONDS_PER_BYTE


def _serve() -> None:
    """Answers requests until the parent goes."""
    os.write(sys.stdout.fileno(), b".")
    requests: Any = sys.stdin.buffer
    while requests.peek():
        _limit_memory(None)
        message = pickle.load(requests)
        # Unlike a signal handler, this ends a long operation within the interpreter too.
        faulthandler.dump_traceback_later(_seconds(len(message)), exit=True)
        reply = _answer(message)
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _answer(message: bytes) -> tuple[str, Any]:
    memory, characters = (limit + _COPIES * len(message) for limit in (MAX_MEMORY_BYTES, MAX_CHARACTERS))
    try:
        _limit_memory(memory)
        name, *arguments = pickle.loads(message)
        value = _names(*arguments) if name == "_names" else _render(*arguments)
    except MemoryError:
        return "limit", f"needs more than its limit of {memory // 2**20:,} MiB of memory"
    except TemplateError as error:
        return "error", str(error)
    except Exception as error:  # A template is a program, and odd messages can make it fail in any way.
        return "error", f"cannot render these messages: {str(error)[:1000]}"
    return ("done", value) if len(value) <= characters else ("limit", f"writes more than {characters:,} characters")


def _limit_memory(size: int | None) -> None:
    """Only Linux enforces such a limit."""
    if sys.platform == "linux":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (size if size and not 0 <= most < size else most, most))


def _names(source: str) -> tuple[set[str], set[str]]:
    try:
        tree = _compiled(source).environment.parse(source)
        keys = {node.attr for node in tree.find_all(jinja2.nodes.Getattr)}
        keys |= {node.value for node in tree.find_all(jinja2.nodes.Const) if isinstance(node.value, str)}
        return jinja2.meta.find_undeclared_variables(tree), keys
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError(f"is not valid Jinja, line {error.lineno}: {error.message}") from None
    except (RecursionError, SyntaxError):  # Jinja compiles to Python, which has limits of its own.
        raise TemplateError("is nested too deeply") from None


def _render(source: str, context: dict[str, Any]) -> str:
    return _compiled(source).render(context)


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        extensions=[jinja2.ext.loopcontrols, _GenerationTag], trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(tojson=_to_json)
    environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
    return environment.from_string(source)


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


if __name__ == "__main__":
    _serve()
