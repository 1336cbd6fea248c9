"""Brings tool schemas, calls and results from the forms that APIs and data sets use into OpenAI's form.

Calls and results that stand in Hermes's tags are taken out of the text. Calls are then numbered afresh, and each result
finds its call by id, or else by the tool's name, or else by order. All of this takes one pass over the messages.
"""

import itertools
import json
import re
from collections import defaultdict
from functools import lru_cache
from typing import Any

from kdhpc.data.rows import (
    BadRow,
    Message,
    Notes,
    as_name,
    column,
    decoded,
    listed,
    parse_json,
    shown,
    without,
)

NO_CALL = "call00000"  # the id of a result that answers no call; calls are numbered from 1
NULL_IS_A_VALUE = ("default", "const")
SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
PYTHON_TYPES = {
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"},
    **dict.fromkeys(("list", "tuple", "set"), "array"),
}

CallWithId = tuple[str, Message]  # the id that the row gave a call, if any, and the call
CALL_BLOCK = re.compile(r"\n?<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
TAGGED_CALL_KEYS = {"name", "arguments", "id"}
NAMED_RESULT = re.compile(r"""\s*\{\s*["']name["']:\s*["']([\w.-]+)["'],\s*["']content["']""")  # as Hermes writes one


def canonical_tools(value: Any) -> str:
    """The schemas as JSON text in OpenAI's form; empty if there are none."""
    return _canonical_tools(value if isinstance(value, str) else json.dumps(value, default=str)) if value else ""


@lru_cache(64)
def _canonical_tools(text: str) -> str:
    tools = listed(text, "`tools`")
    if _is_padded(tools):
        tools = _without_nulls(tools)
    schemas = []
    for tool in (tool for entry in tools for tool in _declarations(entry)):
        function = _function(tool, "tool")
        stored = next((function[key] for key in SCHEMA_KEYS if key in function), None)
        parameters = _json_schema(decoded(stored, "a tool's `parameters`"))
        first = {"name": function["name"], "description": function.get("description"), "parameters": parameters}
        rest = without(function, *first, *SCHEMA_KEYS, "type", "cache_control")
        function = {key: value for key, value in (first | rest).items() if value is not None}
        schemas.append({"type": "function", "function": function})
    return json.dumps(schemas) if schemas else ""


def _declarations(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """The tools in one entry of a list of them, which Gemini and Bedrock nest."""
    if "name" in entry or "function" in entry:
        return [entry]
    for key in ("functionDeclarations", "function_declarations", "toolSpec", "tools"):
        if key in entry:
            return [tool for inner in listed(entry[key], f"`{key}`") for tool in _declarations(inner)]
    if entry.keys() & {"cachePoint", "functionCallingConfig", "function_calling_config"}:
        return []
    if entry and "type" not in entry and all(value == {} for value in entry.values()):  # Gemini's `googleSearch`
        return [{"name": name} for name in entry]
    is_hosted = entry.get("type", "function") != "function"  # such as OpenAI's `web_search`, which has no schema
    return [{"name": entry["type"]}] if is_hosted else [entry]


def _json_schema(parameters: Any) -> Any:
    if not isinstance(parameters, dict):
        return parameters
    if parameters.keys() == {"json"} and column(parameters, "json.type") == "object":  # Bedrock
        return decoded(parameters["json"], "a tool's `inputSchema`")
    if parameters.get("type") == "OBJECT":  # Gemini
        return _lower_case_types(parameters)
    if not parameters or not all(type(one) is dict and type(one.get("type")) is str for one in parameters.values()):
        return parameters
    # xLAM lists the parameters bare, with Python's types. Templates look for them under `properties`.
    properties, required = {}, []
    for name, one in parameters.items():
        kind = re.split(r"\W", one["type"].lower().removeprefix("optional["))[0]
        properties[name] = {"type": PYTHON_TYPES.get(kind, one["type"])} | without(one, "type", "required")
        if one.get("required", "optional" not in one["type"].lower()):
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def _lower_case_types(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {k: v.lower() if k == "type" and type(v) is str else _lower_case_types(v) for k, v in schema.items()}
    return list(map(_lower_case_types, schema)) if isinstance(schema, list) else schema


def canonical_call(call: dict[str, Any], tools: str) -> dict[str, Any]:
    """A call in OpenAI's form, with the arguments as an object."""
    function = _function(call, "tool call")
    name = function["name"]
    stored = next((function[key] for key in ("arguments", "input", "parameters", "args") if function.get(key)), None)
    arguments = decoded(stored, f"the `arguments` of a call to {name}") or {}
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of a call to {name} must be an object, and are {shown(arguments)}")
    known = _parameter_names(tools).get(name, arguments)
    if isinstance(stored, dict) and any(value is None and key not in known for key, value in arguments.items()):
        arguments = _without_nulls(arguments)  # Arrow has added the arguments of other calls
    id = call.get("id") or call.get("call_id")
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@lru_cache(64)
def _parameter_names(tools: str) -> dict[str, set[str]]:
    functions = [tool["function"] for tool in json.loads(tools or "[]")]
    properties = {f["name"]: f["parameters"].get("properties") for f in functions if type(f.get("parameters")) is dict}
    return {name: set(found) for name, found in properties.items() if isinstance(found, dict)}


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


# Calls and results in tags


def without_tool_tags(messages: list[Message], tools: str) -> list[Message]:
    """Reads Hermes's tags, which a template would write around them a second time."""
    result: list[Message] = []
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "assistant" and "<tool_call>" in text:
            _split_calls(message, tools)
        follows_call = bool(result) and ("tool_calls" in result[-1] or result[-1]["role"] == "tool")
        if (role == "tool" or (role == "user" and follows_call)) and text.lstrip().startswith("<tool_response>"):
            outputs = _tagged(text, "tool_response")[1]
            known = message if role == "tool" and len(outputs) == 1 else {}
            result += [_tagged_result(output, known) for output in outputs] or [message]
        else:
            result.append(message)
    return result


def _tagged(text: str, tag: str) -> tuple[str, list[str]]:
    """The text before a run of `<tag>` blocks that ends `text`, and what is in each. Otherwise `text` and nothing."""
    before, *blocks = text.split(f"<{tag}>")
    if not all(block.rstrip().endswith(f"</{tag}>") for block in blocks):
        return text, []
    return before, [block.rstrip().removesuffix(f"</{tag}>").removeprefix("\n").removesuffix("\n") for block in blocks]


def _tagged_result(output: str, known: Message) -> Message:
    named = NAMED_RESULT.match(output)
    name = known.get("name") or (named[1] if named else "")
    return {"role": "tool", "content": output, "tool_call_id": known.get("tool_call_id"), "name": name}


def _split_calls(message: Message, tools: str) -> None:
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    copies = CALL_BLOCK.findall(message["content"]) if names else []
    if names and len(copies) == len(names) and all(map(str.__contains__, copies, names)):  # a server has parsed them
        text = CALL_BLOCK.sub("", message["content"])
        message["content"] = text if text.strip() else ""
        return
    before, blocks = _tagged(message["content"], "tool_call")
    try:
        calls = [parse_json(block, "a call") for block in blocks]
        if not calls or not all(isinstance(call, dict) and call.keys() <= TAGGED_CALL_KEYS for call in calls):
            return
        calls = [canonical_call(call, tools) for call in calls]
    except BadRow:  # another syntax, which stays the text that it is
        return
    message.setdefault("tool_calls", []).extend(calls)
    message["content"] = before.removesuffix("\n") if before.strip() else ""


# Which call each result answers


def linked_results(messages: list[Message], notes: Notes) -> list[Message]:
    """Numbers the calls, since layouts omit or reuse ids. Results get their calls' ids, names and order."""
    linked: list[Message] = []
    calls: list[CallWithId] = []  # of the last turn
    unanswered: set[str] = set()  # the ids of earlier turns' calls that got no result
    numbers = itertools.count(1)
    for is_turn, group in itertools.groupby(messages, lambda message: message["role"] == "assistant"):
        run = list(group)
        if is_turn:
            calls = [(_id_text(call["id"]), call) for message in run for call in message.get("tool_calls", ())]
            for id, call in calls:
                call["id"] = call_id(next(numbers))
                unanswered.discard(id)
        elif results := [message for message in run if message["role"] == "tool"]:
            waiting = _pair(results, calls, unanswered, notes)
            unanswered.update(id for id, _ in waiting)
            run = _in_order_of_calls(run, waiting, notes) if len(run) > 1 or waiting else run
        else:
            unanswered.update(id for id, _ in calls)
        linked += run
    return linked


def call_id(number: int) -> str:
    """Nine letters and digits, which is the strictest form that a template asks for."""
    return f"call{number:05d}"


def _id_text(id: Any) -> str:
    return "" if id is None else as_name(id)


def _pair(results: list[Message], calls: list[CallWithId], unanswered: set[str], notes: Notes) -> list[CallWithId]:
    """Gives each result its call: by id, or else by the tool's name, or else in order. Returns the calls left over."""
    if len(results) == len(calls) == 1 and _id_text(results[0]["tool_call_id"]) not in unanswered:  # most turns
        results[0].update(tool_call_id=calls[0][1]["id"], name=calls[0][1]["function"]["name"])
        return []
    waiting = dict(enumerate(calls))
    own_ids = {id for id, _ in calls}
    unpaired = [(_id_text(result["tool_call_id"]), result) for result in results]
    for result in results:
        result["tool_call_id"] = NO_CALL
    for criterion in ("id", "name", "order"):
        places = defaultdict(list)
        for place, (id, call) in reversed(waiting.items()):
            places[{"id": id, "name": call["function"]["name"], "order": "any"}[criterion]].append(place)
        rest, used = [], set()
        for id, result in unpaired:
            if (key := {"id": id, "name": result["name"], "order": "any"}[criterion]) and places[key]:
                _, call = waiting.pop(places[key].pop())
                result.update(tool_call_id=call["id"], name=call["function"]["name"])
                used.add(key)
            elif not id or (id not in own_ids and id not in unanswered):  # or else it is known to answer another call
                rest.append((id, result))
        if any(places[key] for key in used):
            notes.add("a turn has fewer results than calls, and no id tells which is missing; they pair in order")
        if not (unpaired := rest):
            break
    if calls and any(result["tool_call_id"] == NO_CALL for result in results):
        notes.add("a result that answers no call of the turn before it follows those that do")
    return list(waiting.values())


def _in_order_of_calls(run: list[Message], waiting: list[CallWithId], notes: Notes) -> list[Message]:
    """The messages between two turns, with the results together. Most templates pair them by their order alone."""
    first = next(place for place, message in enumerate(run) if message["role"] == "tool")
    paired = [message for message in run if message.get("tool_call_id", NO_CALL) != NO_CALL]
    others = [message for message in run[first:] if message.get("tool_call_id", NO_CALL) == NO_CALL]
    last = max((result["tool_call_id"] for result in paired), default=NO_CALL)
    has_stray = any(message["role"] == "tool" for message in others)
    for _, call in waiting:
        if call["id"] < last or has_stray:
            notes.add("a call without a result gets an empty one, so that later results keep their places")
            paired.append({"role": "tool", "content": "", "tool_call_id": call["id"], "name": call["function"]["name"]})
    return run[:first] + sorted(paired, key=lambda result: result["tool_call_id"]) + others
