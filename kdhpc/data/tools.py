"""Tool schemas and tool calls, from the forms that APIs and data sets use to one form."""

import json
from functools import lru_cache
from typing import Any

from kdhpc.data.rows import BadRow, decoded, shown

NULL_IS_A_VALUE = ("default", "const")


def listed(value: Any, what: str) -> list[dict[str, Any]]:
    """A list of objects, from a list or a lone object, with or without JSON strings at either level."""
    value = decoded(value, what)
    items = [decoded(item, what) for item in (value if isinstance(value, list) else [value] if value else [])]
    for item in items:
        if not isinstance(item, dict):
            raise BadRow(f"{what} must hold objects, and holds {shown(item)}")
    return items


def canonical_tools(value: Any) -> str:
    """The schemas as JSON text in OpenAI's form; empty if there are none."""
    return _canonical_tools(value if isinstance(value, str) else json.dumps(value, default=str)) if value else ""


@lru_cache(64)
def _canonical_tools(text: str) -> str:
    tools = listed(text, "`tools`")
    if _is_padded(tools):
        tools = _without_nulls(tools)
    schemas = []
    for tool in tools:
        function = _function(tool, "tool")
        parameters = decoded(function.get("parameters", function.get("input_schema")), "a tool's `parameters`")
        first = {"name": function["name"], "description": function.get("description"), "parameters": parameters}
        rest = {key: function[key] for key in function if key not in (*first, "type", "input_schema", "cache_control")}
        function = {key: value for key, value in (first | rest).items() if value is not None}
        schemas.append({"type": "function", "function": function})
    return json.dumps(schemas) if schemas else ""


@lru_cache(64)
def _parameter_names(tools: str) -> dict[str, set[str]]:
    functions = [tool["function"] for tool in json.loads(tools or "[]")]
    properties = {f["name"]: f["parameters"].get("properties") for f in functions if type(f.get("parameters")) is dict}
    return {name: set(found) for name, found in properties.items() if isinstance(found, dict)}


def canonical_call(call: dict[str, Any], tools: str) -> dict[str, Any]:
    """`{name, arguments}`, with the arguments as an object."""
    function = _function(call, "tool call")
    name = function["name"]
    stored = next((function[key] for key in ("arguments", "input", "parameters", "args") if function.get(key)), None)
    arguments = decoded(stored, f"the `arguments` of a call to {name}") or {}
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of a call to {name} must be an object, and are {shown(arguments)}")
    known = _parameter_names(tools).get(name, arguments)
    if isinstance(stored, dict) and any(value is None and key not in known for key, value in arguments.items()):
        arguments = _without_nulls(arguments)  # Arrow has added the arguments of other calls
    return {"name": name, "arguments": arguments}


def _function(item: dict[str, Any], what: str) -> dict[str, Any]:
    function = decoded(item["function"], f"a {what}'s `function`") if item.get("function") else item
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRow(f"a {what} has no name: {shown(item)}")
    return function


def _is_padded(value: Any) -> bool:
    if isinstance(value, dict):
        return any(key not in NULL_IS_A_VALUE if item is None else _is_padded(item) for key, item in value.items())
    return isinstance(value, list) and any(map(_is_padded, value))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
