"""Tools and tool calls, from the ways in which API clients and tables write them to the way that templates read.

An Arrow table gives each object in a column every key that any of them has, with null for those that it lacked.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from zoo.configs.fields import TOO_DEEP, is_too_deep, load_json
from zoo.errors import InputError
from zoo.inputs.cells import from_cell, plain_data

# The keywords of a JSON schema that hold values of the user's, where a null may be meant.
_VALUE_KEYWORDS = ("default", "const", "enum", "examples")


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    """JSON schemas without a table's nulls. The list, or each tool, may be JSON text."""
    if (tools := _parsed(from_cell(tools), "tools")) is None:
        return None
    if not isinstance(tools, list | tuple):
        raise InputError(f"tools must be a list of JSON-schema dicts, not {type(tools).__name__}")
    if is_too_deep(tools):
        raise InputError(f"the tools are {TOO_DEEP}")
    schemas = [_object(tool, f"tools[{index}]", "a JSON-schema dict") for index, tool in enumerate(tools)]
    padded = any(key not in _VALUE_KEYWORDS for key in _null_keys(schemas))
    return _without_padding(schemas) if padded else schemas


def read_tool_calls(calls: Any, where: str, *, padded: bool) -> list[dict[str, Any]]:
    """Calls whose arguments are dicts. `padded` says that they come from a table, whose nulls are no arguments."""
    calls = _parsed(from_cell(calls), where) or []
    if not isinstance(calls, list | tuple):
        raise InputError(f"{where} must be a list of calls, not {type(calls).__name__}")
    if is_too_deep(calls):
        raise InputError(f"the messages are {TOO_DEEP}")
    read = []
    for index, given in enumerate(calls):
        call = _without_nulls(_object(given, f"{where}[{index}]", "a dict with a function"), levels=1)
        if isinstance(call.get("function"), dict):
            call["function"] = _without_nulls(call["function"], levels=1)
        function = function_of(call)
        if not isinstance(function.get("name"), str):
            raise InputError(f"{where}[{index}] names no function")
        arguments = function.setdefault("arguments", function.get("parameters", {}))
        if isinstance(arguments, str):
            function["arguments"] = _arguments_in(arguments)
        elif padded:
            function["arguments"] = _without_nulls(arguments)
        read.append(call)
    return read


def function_of(entry: dict[str, Any]) -> dict[str, Any]:
    """The part of a tool or a call that has its name. OpenAI's form wraps it, and others do not."""
    return entry["function"] if isinstance(entry.get("function"), dict) else entry


def drop_foreign_arguments(turns: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]]) -> None:
    """A null argument that its tool does not have is another tool's, which a table added."""
    declared = {str(tool.get("name")): tool.get("parameters") for tool in map(function_of, tools)}
    for call in (function_of(call) for turn in turns for call in turn.get("tool_calls", ()) if isinstance(call, dict)):
        schema, arguments = declared.get(str(call.get("name"))), call.get("arguments")
        if isinstance(schema, dict) and isinstance(arguments, dict) and not schema.get("additionalProperties"):
            own = schema.get("properties", ())
            call["arguments"] = {key: value for key, value in arguments.items() if value is not None or key in own}


def _arguments_in(text: str) -> Any:
    """A model may have written something else than a JSON object, and some templates can show that as it is."""
    try:
        arguments = load_json(text.strip() or "{}", strict=False)
    except ValueError:
        return text
    return arguments if isinstance(arguments, dict) else text


def _parsed(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return load_json(value, strict=False) if value.strip() else None
    except ValueError as error:
        raise InputError(f"{name} is text, but not JSON: {error}") from None


def _object(value: Any, name: str, expected: str) -> dict[str, Any]:
    if not isinstance(plain := plain_data(_parsed(value, name)), dict):
        raise InputError(f"{name} must be {expected}, not {type(value).__name__}")
    return plain


def _without_nulls(value: Any, levels: int = -1) -> Any:
    if isinstance(value, list) and levels:
        return [_without_nulls(item, levels - 1) for item in value]
    if isinstance(value, dict) and levels:
        return {key: _without_nulls(item, levels - 1) for key, item in value.items() if item is not None}
    return value


def _null_keys(value: Any) -> Iterator[str]:
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if item is None and isinstance(key, str):
            yield key
        elif isinstance(item, dict | list | tuple) and key not in _VALUE_KEYWORDS:
            yield from _null_keys(item)


def _without_padding(schema: Any) -> Any:
    """A default of null stays where the schema allows null, as pydantic writes an optional field."""
    if isinstance(schema, list | tuple):
        return [_without_padding(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = ("default",) if _allows_null(schema) else ()
    return {key: _without_padding(item) for key, item in schema.items() if item is not None or key in kept}


def _allows_null(schema: dict[str, Any]) -> bool:
    choices = schema.get("anyOf")
    parts = [schema, *(choices if isinstance(choices, list) else ())]
    types = [part.get("type") for part in parts if isinstance(part, dict)]
    return any(kind == "null" or (isinstance(kind, list) and "null" in kind) for kind in types)
