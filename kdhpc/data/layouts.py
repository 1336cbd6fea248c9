"""Recognises a row's layout, and gives its content in one of three forms."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kdhpc.data.content import read_content
from kdhpc.data.exchange import LAYOUTS, conversation_items, has_answer, layout_of
from kdhpc.data.formats import adapted_row
from kdhpc.data.messages import Message, canonical_messages, role_of
from kdhpc.data.rows import MAX_MESSAGES, BadRow, Dropped, Fields, as_flag, decoded, note_keys, shown, without
from kdhpc.data.tools import canonical_tools

MEDIA_COLUMNS = {"image", "images", "audio", "audios", "video", "videos"}
MEDIA_FILE = re.compile(r"^data:|\.(jpe?g|png|gif|webp|bmp|wav|mp3|flac|ogg|mp4|avi|webm)$", re.IGNORECASE)
IGNORED_LABEL = -100


class Conversation(NamedTuple):
    messages: list[Message]
    tools: str = ""  # the schemas as JSON text
    template_args: Mapping[str, Any] = {}  # the row's own, which override `data.template_args`

    @property
    def prompt(self) -> list[Message]:
        """The messages before the first answer to a user."""
        asked = False
        for index, message in enumerate(self.messages):
            if asked and message["role"] == "assistant":
                return self.messages[:index]
            asked |= message["role"] == "user"
        return self.messages


class Tokenised(NamedTuple):
    tokens: np.ndarray
    mask: np.ndarray


def read_layout(fields: Fields) -> Conversation | Tokenised | str:
    """A conversation, tokens with their mask, or plain text."""
    try:
        return _content(fields)
    except Dropped:  # the row is counted whole
        for name in fields.unread_columns():
            fields.mark_read(name)
        raise


def _content(fields: Fields) -> Conversation | Tokenised | str:
    if not any(map(fields.names.get, LAYOUTS)):
        fields.replace_row(adapted_row(fields.row, fields.remarks))
    for name in sorted(MEDIA_COLUMNS.intersection(fields.row)):
        if (value := fields.row[name]) and (not isinstance(value, str) or MEDIA_FILE.search(value)):
            raise BadRow(f"the row holds `{name}`, and kdhpc takes text alone")
    layout = layout_of(fields)
    fields.spare_field = "completion" if layout == "text" else "text"
    if layout == "input_ids":
        return _tokenised(fields)
    if layout == "text" and not has_answer(fields):
        if not isinstance(fields["text"], str):
            raise BadRow(f"`text` must be a string, and is {shown(fields['text'])}")
        return fields["text"]
    return _conversation(fields, layout)


def _conversation(fields: Fields, layout: str) -> Conversation:
    items = conversation_items(fields, layout)
    if not items:
        raise BadRow("the list of messages is empty")
    if len(items) > MAX_MESSAGES:
        raise BadRow(f"the row has more than {MAX_MESSAGES:,} messages")
    tools = _tools(fields, items)
    messages = canonical_messages(_with_system(fields, items), tools, fields.names, fields.remarks)
    if fields.find("label") and any(message["role"] == "assistant" for message in messages):
        _require_desirable(fields)
    if tools and _lists_tools(messages[0], tools):
        tools = ""
    for name in fields.unread_columns():  # such as a `prompt` that repeats the first message
        if isinstance(text := fields.row[name], str) and any(text == message["content"] for message in messages):
            fields.mark_read(name)
    return Conversation(messages, tools, _template_args(fields))


def _require_desirable(fields: Fields) -> None:
    """KTO's data has a label that is false for answers to avoid."""
    for name, value in fields.find("label").items():
        flag = as_flag(value)
        is_certain = "label" in fields.names or name == "kto_tag" or str(value).lower() in ("true", "false")
        if name in fields.selected or (flag is None and "label" not in fields.names):
            continue
        if flag is None:
            raise BadRow(f"`{name}` must be true or false, and is {shown(value)}")
        if not flag and not is_certain:
            raise BadRow(
                f"`{name}: 0` could mark an answer to avoid, or be a class. To drop such rows, set "
                f"`data.fields: {{label: {name}}}`; to keep them, `{{label: null}}`"
            )
        if not flag:
            raise Dropped(f"its `{name}` is false")
        fields.mark_read(name)


def _tools(fields: Fields, items: list[Message]) -> str:
    """The row's tools, or else those on its first message, from which they are taken."""
    tools = ""
    for name, value in fields.find("tools").items():
        found = canonical_tools(value)
        if not tools or found in ("", tools):
            tools = tools or found
            fields.mark_read(name)
    for key in ("tools", "functions"):
        if key in items[0]:
            found = "" if "tools" in fields.names else canonical_tools(items[0][key])
            if not tools or found in ("", tools):
                tools, items[0] = tools or found, without(items[0], key)
    return tools


def _with_system(fields: Fields, items: list[Message]) -> list[Message]:
    """A system message of the conversation's own overrides the column, unless `data.fields` names that."""
    for name, value in fields.find("system").items():
        if isinstance(value, dict) and "parts" in value:  # Gemini
            note_keys(fields.remarks, "a system instruction's key", value, value.keys() - {"role", "parts"})
            value = value["parts"]
        text = read_content(value, fields.remarks).text
        if text and role_of(items[0], fields.names) == "system":
            own = canonical_messages(items[:1], "", fields.names)[0]["content"]
            if text.strip() in own:
                text = ""
            elif "system" not in fields.names:
                continue
        fields.mark_read(name)
        if text:
            items = [{"role": "system", "content": text}, *items]
    return items


def _lists_tools(message: Message, tools: str) -> bool:
    """Whether a system message already has the schemas in Hermes's tags, so that a template must not add them."""
    if message["role"] != "system" or "<tools>" not in message["content"]:
        return False
    listing = message["content"].partition("<tools>")[2].rpartition("</tools>")[0]
    return all(tool["function"]["name"] in listing for tool in json.loads(tools))


def _template_args(fields: Fields) -> dict[str, Any]:
    if fields.names.get("template_args", "") is None:
        return {}
    given = decoded(fields["template_args"], "`chat_template_kwargs`") or {}
    if not isinstance(given, dict):
        raise BadRow(f"the row's template arguments must be an object, and are {shown(given)}")
    thinking, effort = fields["enable_thinking"], fields["reasoning_effort"]
    if not given and thinking is None and effort is None:
        return {}
    if thinking is not None and as_flag(thinking) is None:
        raise BadRow(f"`enable_thinking` must be true or false, and is {shown(thinking)}")
    columns = {"enable_thinking": as_flag(thinking), "reasoning_effort": effort}
    return {name: value for part in (columns, given) for name, value in part.items() if value is not None}


def _tokenised(fields: Fields) -> Tokenised:
    tokens = _integers(fields["input_ids"], "input_ids")
    mask = np.ones(len(tokens), bool)
    if fields["labels"] is not None:
        labels = _integers(fields["labels"], "labels", len(tokens))
        mask = labels != IGNORED_LABEL
        if (labels != tokens)[mask].any():
            raise BadRow(f"each of `labels` must be {IGNORED_LABEL} or the token in its place; they are not shifted")
    for name, value in fields.find("loss_mask").items():
        if isinstance(value, list) or str(value).startswith("[") or "mask" in name or "loss_mask" in fields.names:
            fields.mark_read(name)
            mask &= _flags(value, name, len(tokens))
    attention = fields["attention_mask"]
    real = slice(None) if attention is None else _flags(attention, "attention_mask", len(tokens))
    return Tokenised(tokens[real], mask[real])


def _flags(value: Any, field: str, length: int) -> np.ndarray:
    values = _integers(value, field, length)
    if ((values != 0) & (values != 1)).any():
        raise BadRow(f"`{field}` must hold 0 and 1 alone")
    return values == 1


def _integers(value: Any, field: str, length: int | None = None) -> np.ndarray:
    values = decoded(value, f"`{field}`")
    if not isinstance(values, list) or not set(map(type, values)) <= {int, bool, float}:
        raise BadRow(f"`{field}` must be a flat list of whole numbers, and is {shown(values)}")
    numbers = np.array(values)
    if not (np.abs(numbers) < 2**31).all() or (numbers % 1 != 0).any():
        raise BadRow(f"`{field}` must hold whole numbers below 2^31")
    if length is not None and len(numbers) != length:
        raise BadRow(f"`{field}` has {len(numbers):,} values, and `input_ids` has {length:,}")
    return numbers.astype(np.int32)
