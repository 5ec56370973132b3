"""A request's tools, and the choice among them. A call that is required is written as JSON under a grammar."""

import dataclasses
from typing import Any, NamedTuple

from zoo.inputs.call_formats import BARE_JSON
from zoo.inputs.prompt import Prompt
from zoo.serving.body import Body


class ToolChoice(NamedTuple):
    """The model is shown `tools`. `schema` is what the answer is held to: the request's own, with calls added."""

    tools: list[Any] | None
    schema: Any
    parallel: bool

    @classmethod
    def of(cls, body: Body, schema: Any) -> "ToolChoice":
        tools, parallel = body.take("tools", list, default=[]), body.take("parallel_tool_calls", bool, default=True)
        functions = dict(_function(body, tool, f"tools[{index}]") for index, tool in enumerate(tools))
        if len(functions) < len(tools):
            raise body.error("tools", "has two functions of one name")
        choice = body.take("tool_choice", str, dict, default="auto")
        if isinstance(choice, dict):
            name, _ = _function(body, choice, "tool_choice")
            if name not in functions:
                raise body.error("tool_choice", f"names {name!r}, which is not among the tools")
            functions, choice = {name: functions[name]}, "required"
        if choice not in ("auto", "none", "required"):
            raise body.error("tool_choice", f"must be auto, none, required or a function, not {choice[:100]!r}")
        if choice == "required" and not tools:
            raise body.error("tool_choice", "requires a call, but there are no tools")
        if choice == "none" or not tools:
            return cls(None, schema, parallel)
        if choice == "auto" and schema is None:
            return cls(tools, None, parallel)
        return cls(tools, _calls_or(functions, schema if choice == "auto" else None), parallel)

    def applied(self, prompt: Prompt) -> Prompt:
        if prompt.toolbox is None:
            return prompt
        format = prompt.toolbox.format if self.schema is None else BARE_JSON
        return dataclasses.replace(prompt, toolbox=prompt.toolbox._replace(format=format, only_one=not self.parallel))


def _function(body: Body, tool: Any, where: str) -> tuple[str, Any]:
    """Its name and the schema of its arguments."""
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        raise body.error(where, 'must be an object of the type "function"')
    function = Body(tool, f"{where}.").section("function")
    parameters = function.take("parameters", dict) or {"properties": {}, "additionalProperties": False}
    return function.need("name", str), {"type": "object", **parameters}


def _calls_or(functions: dict[str, Any], answer: Any) -> dict[str, Any]:
    """A schema for one call of any of the functions, or for the answer if that has a schema."""
    parts = [*functions.values(), *([] if answer is None else [answer])]
    choices = [{"$ref": f"#/$defs/{index}"} for index in range(len(parts))]
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, "arguments": arguments},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for name, arguments in zip(functions, choices, strict=False)
    ]
    moved = {str(index): _moved(part, f"#/$defs/{index}") for index, part in enumerate(parts)}
    return {"anyOf": [*calls, *choices[len(calls) :]], "$defs": moved}


def _moved(schema: Any, place: str) -> Any:
    """With its references to itself following it there."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    is_local = isinstance(target := schema.get("$ref"), str) and target.partition("/")[0] == "#"
    return moved | ({"$ref": place + schema["$ref"][1:]} if is_local else {})
