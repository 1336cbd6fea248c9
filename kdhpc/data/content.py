"""The content of a message, from a string or the parts of any API, to text, reasoning, calls and results.

One spelling for a conversation: tags become reasoning, calls and results, and each turn becomes one message.
"""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kdhpc.data.rows import BadRow, Dropped, Message, Notes, Row, column, note_keys, parse_json, shown, snake_case
from kdhpc.data.tools import canonical_call, linked_results, listed

TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
RESULT_PARTS = ("tool_result", "tool-result")
MEDIA = ("image", "audio", "video")
BOOKKEEPING = {"type", "thought", "caller", "encrypted_content", "format", "providerOptions"}


@dataclass
class Content:
    notes: Notes
    text: str = ""
    reasoning: str = ""
    calls: list[Row] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def read_content(value: Any, notes: Notes) -> Content:
    pieces = [_read_part(part, notes) for part in (value if isinstance(value, list) else [value])]
    return Content(
        notes,
        "".join(piece.text for piece in pieces),
        "".join(piece.reasoning for piece in pieces),
        [call for piece in pieces for call in piece.calls],
        [result for piece in pieces for result in piece.results],
    )


def _read_part(part: Any, notes: Notes) -> Content:
    if not isinstance(part, dict):
        return Content(notes, as_text(part))
    content = Content(notes)
    part = {key: item for key, item in part.items() if item is not None}
    if part.keys() <= {"thought", "thoughtSignature", "thought_signature"}:  # Gemini ends a stream with such a part
        return content
    kind = part.get("type") or next((key for key in part if snake_case(key) in PARTS), None)
    if not isinstance(kind, str) or snake_case(kind) not in PARTS:
        raise BadRow(f"it holds a part of the type {shown(kind or list(part))}, and kdhpc takes text alone")
    if "type" not in part and isinstance(part[kind], dict):  # Gemini and Bedrock nest a part under its type
        inner = part.pop(kind)
        part |= inner
    PARTS[snake_case(kind)](part, content)
    note_keys(notes, "a part's key", part, part.keys() - BOOKKEEPING)
    return content


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int | float) and value == value:
        return json.dumps(value)
    raise BadRow(f"it holds {shown(value)} where text belongs")


def tool_result(value: Any, id: Any, name: Any, notes: Notes) -> Message:
    if isinstance(value, list) and value and all(map(_is_part, value)):
        value = read_content(value, notes).text
    return {"role": "tool", "content": text_or_json(value), "tool_call_id": id, "name": as_text(name)}


def holds_results(value: Any) -> bool:
    """Whether a tool message's content is a list of result parts, and not one result."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    keys = ("functionResponse", "function_response", "toolResult")
    return value[0].get("type") in RESULT_PARTS or any(value[0].get(key) for key in keys)


def _is_part(value: Any) -> bool:
    """Tells an API's content parts from a tool's own JSON."""
    kind = value.get("type") if isinstance(value, dict) else None
    if kind in TEXT_PARTS:
        return "text" in value or value.keys() == {"type", "value"}
    return isinstance(kind, str) and any(medium in kind for medium in MEDIA)


def text_or_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else as_text(value)


def _take(part: Row, *keys: str) -> Any:
    return next((part.pop(key) for key in keys if part.get(key, "") != ""), None)


# Each of these takes what it reads out of the part, so that the rest can be named.


def _text(part: Row, content: Content) -> None:
    text = as_text(_take(part, "text", "refusal", "content", "value"))
    if part.get("thought") is True:
        content.reasoning = text
    else:
        content.text = text


def _reasoning(part: Row, content: Content) -> None:
    value = _take(part, "thinking", "reasoning", "text", "value", "reasoningText", "content", "summary")
    part.pop("redactedContent", None)
    blocks = value if isinstance(value, list) else [value]
    content.reasoning = "\n\n".join(_block_text(block, content.notes) for block in blocks)


def _block_text(block: Any, notes: Notes) -> str:
    if not isinstance(block, dict):
        return as_text(block)
    note_keys(notes, "a part's key", block, block.keys() - {"text"})
    return as_text(block.get("text"))


def _call(part: Row, content: Content) -> None:
    if "value" in part:  # LLaMA-Factory
        content.calls = listed(part.pop("value"), "a `tool_call` part")
        return
    call = {"id": _take(part, "call_id", "toolUseId", "toolCallId", "id"), "name": _take(part, "name", "toolName")}
    call |= {"arguments": _take(part, "input", "arguments", "args"), "function": _take(part, "function")}
    content.calls.append(call)


def _result(part: Row, content: Content) -> None:
    value = _take(part, "content", "output", "result", "value")
    if "toolUseId" in part and isinstance(value, list):  # Bedrock
        value = "".join(_bedrock_result(block, content.notes) for block in value)
    elif "toolCallId" in part and isinstance(value, dict) and value.keys() == {"type", "value"}:  # Vercel's AI SDK
        value = value["value"]
    id = _take(part, "tool_use_id", "toolUseId", "toolCallId", "tool_call_id")
    content.results.append(tool_result(value, id, _take(part, "name", "toolName"), content.notes))


def _bedrock_result(block: Any, notes: Notes) -> str:
    data = column(block, "json") if isinstance(block, dict) else None
    return read_content(block, notes).text if data is None else text_or_json(data)


def _gemini_result(part: Row, content: Content) -> None:
    value = _take(part, "response")
    if isinstance(value, dict) and value.keys() == {"output"}:  # the API's wrapper for a result that is no object
        value = value["output"]
    content.results.append(tool_result(value, part.get("id"), part.get("name"), content.notes))


def _nothing(part: Row, content: Content) -> None:
    part.pop("data", None)  # encrypted


# By a part's `type`, or by its key where it has none, in snake case.
PARTS: dict[str, Callable[[Row, Content], None]] = {
    **dict.fromkeys(TEXT_PARTS, _text),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_content", "reasoning.text", "reasoning.summary"), _reasoning),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), _call),
    "tool_result": _result,
    "function_response": _gemini_result,
    **dict.fromkeys(("redacted_thinking", "reasoning.encrypted", "cache_point"), _nothing),
}


EMPTY_ANSWER = "an empty answer is no target"
ONLY_REASONING = "reasoning that leads to no answer or call is no target"
# A server whose template opens the block leaves only its end in the answer. Code and prose about tags also hold one.
LONE_THINK_END = re.compile(r"""(?<![ `'"(#])(?<![*+]\?)</think>(?!`(?!``)|['"),])""")
CALL_BLOCK = re.compile(r"\n?<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
NAMED_RESULT = re.compile(r"""\s*\{\s*["']name["']:\s*["']([\w.-]+)["'],\s*["']content["']""")  # as Hermes writes one


def normalised(messages: list[Message], tools: str, notes: Notes) -> list[Message]:
    uses_tools, has_details, previous = bool(tools), False, None
    for message in messages:
        role = message["role"]
        if role == "assistant" and "think>" in message["content"]:
            _split_reasoning(message)
        uses_tools |= role == "tool" or message["content"].startswith("<tool_response>")
        has_details |= role == "assistant" and (previous == role or len(message) > 2)
        previous = role
    if uses_tools:
        messages = _without_tool_tags(messages, tools)
    if not (uses_tools or has_details):  # most rows, read faster
        return _without_empty_answers(messages, notes)
    return linked_results(_without_empty_answers(_merged(messages), notes), notes)


def _split_reasoning(message: Message) -> None:
    text = message["content"]
    if text.lstrip().startswith("<think>"):
        reasoning, _, answer = text.lstrip().removeprefix("<think>").partition("</think>")
    elif (end := LONE_THINK_END.search(text)) and _is_prose(text[: end.start()]):
        reasoning, answer = text[: end.start()], text[end.end() :]
    else:
        return
    reasoning = _after_tag(reasoning)
    reasoning = reasoning.rstrip("\r\n" if reasoning.endswith("\n") else " ")
    message["content"] = _after_tag(answer)
    if reasoning.strip() and reasoning.strip() != message.get("reasoning_content", "").strip():
        message["reasoning_content"] = _joined([message.get("reasoning_content", ""), reasoning])


def _is_prose(before: str) -> bool:
    """Whether the text before a closing tag has opened neither a block of its own nor one of code."""
    return "<think>" not in before and before.count("```") % 2 == 0


def _after_tag(text: str) -> str:
    """Without the line breaks, or else the spaces, that set it off from the tag before it."""
    return text.lstrip("\r\n" if text.startswith(("\r", "\n")) else " ")


def _tagged(text: str, tag: str) -> tuple[str, list[str]]:
    """The text before a run of `<tag>` blocks that ends `text`, and what is in each. Otherwise `text` and nothing."""
    before, *blocks = text.split(f"<{tag}>")
    if not all(block.rstrip().endswith(f"</{tag}>") for block in blocks):
        return text, []
    return before, [block.rstrip().removesuffix(f"</{tag}>").removeprefix("\n").removesuffix("\n") for block in blocks]


def _without_tool_tags(messages: list[Message], tools: str) -> list[Message]:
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
        if not calls or not all(
            isinstance(call, dict) and call.keys() <= {"name", "arguments", "id"} for call in calls
        ):
            return
        functions = [canonical_call(call, tools) for call in calls]
    except BadRow:  # another syntax, which stays the text that it is
        return
    known = message.setdefault("tool_calls", [])
    known += [{"id": c.get("id"), "type": "function", "function": f} for c, f in zip(calls, functions, strict=True)]
    message["content"] = before.removesuffix("\n") if before.strip() else ""


def _merged(messages: list[Message]) -> list[Message]:
    """Consecutive assistant messages as one turn. A turn has one mask, so those whose masks differ stay apart."""
    for following, message in itertools.pairwise(reversed(messages)):
        is_bare = message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
        if is_bare and "weight" in following:  # reasoning goes with the answer that it leads to
            message["weight"] = 0
    result: list[Message] = []
    for (role, is_context), group in itertools.groupby(messages, lambda m: (m["role"], "weight" in m)):
        if role != "assistant":
            result += group
            continue
        pieces = list(group)
        turn: Message = {"role": role, "content": _joined([piece["content"] for piece in pieces])}
        if reasoning := _joined([piece.get("reasoning_content", "") for piece in pieces]):
            turn["reasoning_content"] = reasoning
        if calls := [call for piece in pieces for call in piece.get("tool_calls", ())]:
            turn["tool_calls"] = calls
        result.append(turn | {"weight": 0} if is_context else turn)
    return result


def _joined(texts: list[str]) -> str:
    return texts[0] if len(texts) == 1 else "\n\n".join(text for text in texts if text.strip())


def _without_empty_answers(messages: list[Message], notes: Notes) -> list[Message]:
    """An empty answer would teach a student to stop at once. The last is removed, and others become context."""
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message["role"] == "assistant" and "tool_calls" not in message and not message["content"].strip():
            notes.add(ONLY_REASONING if "reasoning_content" in message else EMPTY_ANSWER)
            message["weight"] = 0
            if index == len(messages) - 1:
                messages.pop()
    if not messages:
        raise Dropped("empty")
    return messages
