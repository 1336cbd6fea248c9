"""Messages, from the forms that APIs and data sets use to one form.

A canonical message has `role` and a string `content`. An assistant's may add `reasoning_content`, `tool_calls` and
`weight: 0`; a tool's adds `tool_call_id` and `name`.
"""

import json
from collections.abc import Mapping
from typing import Any

from kdhpc.data.rows import BadRow, shown
from kdhpc.data.tools import canonical_call, listed

Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "ai", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text", "system_prompt", "refusal")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
KNOWN_KEYS = (*ROLE_KEYS, *CONTENT_KEYS, "name", "tool_call_id", "id", "type")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
MEDIA = ("image", "audio", "video")


def canonical_messages(items: list[Message], tools: str, fields: Mapping[Any, str | None]) -> list[Message]:
    role_keys = (fields["role"],) if fields.get("role") else ROLE_KEYS
    content_keys = (fields["content"],) if fields.get("content") else CONTENT_KEYS
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        try:
            _append(messages, item, _first(item, role_keys), _first(item, content_keys), tools)
        except BadRow as error:
            raise BadRow(f"message {number}: {error}") from None
    _link_results(messages)
    return messages


def call_id(number: int) -> str:
    """Nine letters and digits, which is the strictest form that a template asks for."""
    return f"call{number:05d}"


def _first(item: Message, keys: tuple[Any, ...]) -> Any:
    for key in keys:
        if (value := item.get(key)) is not None and value != "":
            return value
    return "" if item.get(keys[0]) == "" else None


def _append(messages: list[Message], item: Message, written_role: Any, content: Any, tools: str) -> None:
    role = ROLES.get(written_role.strip().lower()) if isinstance(written_role, str) else None
    if role is None:
        cause = f"the role {shown(written_role)} is unknown" if written_role else f"it has no role, only {list(item)}"
        raise BadRow(f"{cause}. Roles are system, user, assistant and tool, under `role` or `data.fields.role`")
    if medium := next((key for key in item if key.startswith(MEDIA) and item[key]), None):
        raise BadRow(f"it holds `{medium}`, and kdhpc takes text alone")
    calls = listed(item.get("tool_calls") or item.get("function_call"), "`tool_calls`")
    reasoning = _text(_first(item, REASONING_KEYS))
    if role == "call":
        calls, content = calls + listed(content, "the call"), ""
    if content is None and not calls and not reasoning:
        _require_no_other_text(item, written_role)
    if role == "tool":
        messages.append(_result(content, item.get("tool_call_id"), item.get("name")))
        return

    text, results = "", []
    for part in _parts(content):
        kind = part.get("type")
        if kind == "tool_use":
            calls.append(part)
        elif kind == "tool_result":
            results.append(_result(part.get("content"), part.get("tool_use_id"), None))
        elif kind in ("thinking", "reasoning"):
            reasoning += _text(_first(part, ("thinking", "text")))
        elif kind != "redacted_thinking":
            text += _part_text(part)
    if role in ("system", "user"):
        if calls:
            raise BadRow(f"a {role} message holds a tool call")
        messages += results if results and not text else [*results, {"role": role, "content": text}]
        return
    if results:
        raise BadRow("an assistant message holds a tool result")

    message: Message = {"role": "assistant", "content": text}
    if role == "call" and messages and messages[-1]["role"] == "assistant":
        message = messages.pop()  # ShareGPT writes a turn's text and each of its calls as messages of their own
    if reasoning:
        message["reasoning_content"] = reasoning
    for call in calls:
        function = canonical_call(call, tools)
        message.setdefault("tool_calls", []).append({"id": call.get("id"), "type": "function", "function": function})
    if item.get("weight") not in (None, 0, 1):
        raise BadRow(f"`weight` must be 0 or 1, and is {shown(item['weight'])}")
    messages.append(message | {"weight": 0} if item.get("weight") == 0 else message)


def _require_no_other_text(item: Message, role: str) -> None:
    for key, value in item.items():
        if key not in KNOWN_KEYS and value and isinstance(value, str | list) and value != role:
            raise BadRow(f"it has no `content`. If its text is under `{key}`, set `data.fields.content: {key}`")


def _parts(content: Any) -> list[Message]:
    parts = content if isinstance(content, list) else [content]
    return [part if isinstance(part, dict) else {"type": "text", "text": part} for part in parts]


def _part_text(part: Message) -> str:
    kind = part.get("type") or ("text" if "text" in part else None)
    if kind not in TEXT_PARTS:
        raise BadRow(f"it holds a part of the type {shown(kind or list(part))}, and kdhpc takes text alone")
    return _text(_first(part, ("text", "refusal", "content", "value")))


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int | float) and value == value:
        return json.dumps(value)
    raise BadRow(f"it holds {shown(value)} where text belongs")


def _result(content: Any, id: Any, name: Any) -> Message:
    if isinstance(content, list) and content and all(map(_is_part, content)):
        content = "".join(map(_part_text, content))
    elif isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {"role": "tool", "content": _text(content), "tool_call_id": id, "name": _text(name)}


def _is_part(value: Any) -> bool:
    """Tells an API's content parts from a tool's own JSON."""
    kind = value.get("type") if isinstance(value, dict) else None
    if kind in TEXT_PARTS:
        return "text" in value
    return isinstance(kind, str) and any(medium in kind for medium in MEDIA)


def _link_results(messages: list[Message]) -> None:
    """Numbers the calls, since layouts omit or reuse ids, and gives each result its call's id and name."""
    waiting: list[tuple[Any, Message]] = []
    count = 0
    for message in messages:
        if message["role"] == "assistant":
            waiting = [(call["id"], call) for call in message.get("tool_calls", ())]
            for _, call in waiting:
                count += 1
                call["id"] = call_id(count)
        elif message["role"] == "tool" and not waiting:
            message["tool_call_id"] = call_id(0)
        elif message["role"] == "tool":
            id, name = message["tool_call_id"], message["name"]
            by_id = (index for index, (old, _) in enumerate(waiting) if id is not None and old == id)
            by_name = (index for index, (_, call) in enumerate(waiting) if call["function"]["name"] == name)
            _, call = waiting.pop(next(by_id, next(by_name, 0)))
            message.update(tool_call_id=call["id"], name=call["function"]["name"])
