"""Tools and calls to them, from the forms in which records hold them."""

import contextlib
import json
from typing import Any

from tokcore.encoders.chat.refusals import malformed, quoted

_DEEPEST = 64


def parsed(value: Any, what: str, cure: str) -> Any:
    """A copy of a JSON value, which may be given as a string of JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise malformed(f"{what} is text that holds no JSON: {quoted(value)}. {cure}") from None
    return _copied(value, 0)


def _copied(value: Any, depth: int) -> Any:
    if depth > _DEEPEST:
        raise malformed(f"The conversation is nested over {_DEEPEST} levels deep. Flatten it.")
    if isinstance(value, dict):
        return {key: _copied(each, depth + 1) for key, each in value.items()}
    return [_copied(each, depth + 1) for each in value] if isinstance(value, list) else value


def read_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    cure = 'Give each call as {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}.'
    calls = parsed(calls or None, f"{where} has a tool call that", cure)
    found = []
    for call in calls if isinstance(calls, list) else [calls] if calls else []:
        call = parsed(call, f"{where} has a tool call that", cure) if isinstance(call, str) else call
        if isinstance(call, dict) and not call.get("function"):  # Most templates need the outer object.
            outer = {key: call.pop(key) for key in ("id", "type") if key in call}
            call = {"type": "function"} | outer | {"function": call}
        function = call["function"] if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise malformed(f"{where} has a tool call with no name. {cure}")
        function["arguments"] = _arguments_of(function)
        found.append(call)
    return found


def _arguments_of(function: dict[str, Any]) -> Any:
    """A string that holds no JSON, such as a program for an interpreter, stays as it is."""
    name = next((name for name in ("arguments", "parameters", "args", "input") if name in function), "arguments")
    arguments = function.get(name) if name == "arguments" else function.pop(name)
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = _copied(json.loads(arguments), 0)
    return {} if arguments in (None, "") else arguments


def read_tools(tools: Any) -> list[dict[str, Any]]:
    cure = "Give a list of JSON schemas, one for each tool. If the field is something else, give it to --ignore-field."
    tools = parsed(tools or None, "The list of tools", cure)
    if not isinstance(tools, list):
        tools = [tools] if tools else []
    tools = [parsed(tool, "A tool", cure) if isinstance(tool, str) else tool for tool in tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise malformed(f"A tool is no object. {cure}")
    return tools


def as_tool(schema: dict[str, Any]) -> dict[str, Any]:
    """A function's bare schema, inside the object that most templates expect."""
    return schema if "function" in schema else {"type": "function", "function": schema}
