"""Where in a template's text each assistant turn lies, in the context that it was generated in."""

from collections.abc import Iterator
from typing import NamedTuple

from kdhpc.data.encoder import shared_length
from kdhpc.data.habits import OFFER, STUB, Tools
from kdhpc.data.messages import Message
from kdhpc.data.rows import BadRow
from kdhpc.data.template import ChatTemplate


class Turn(NamedTuple):
    """`text[:start] + forced` is the context, and `text[start:end]` what the model generates."""

    start: int
    end: int
    call_start: int  # `end` if it calls no tool
    forced: str = ""  # the end of a generation prompt that the turn does not continue


class Transcript(NamedTuple):
    """Turns of which each is in the context of the next. A template that rewrites history makes several."""

    text: str
    turns: list[Turn]


def transcripts(template: ChatTemplate, messages: list[Message], tools: Tools) -> Iterator[Transcript]:
    """Of adapted messages. An opening turn has no context to be generated in, and is not supervised."""
    supervised = [i for i, m in enumerate(messages) if i and m["role"] == "assistant" and "weight" not in m]
    if len(supervised) > 2 and (whole := _rendered_once(template, messages[: supervised[-1] + 1], tools)):
        yield whole
        return
    last = Transcript("", [])
    for index in supervised:
        text, turn = _rendered_alone(template, messages, tools, index)
        continues = turn.start >= len(last.text) and text.startswith(last.text)
        if not continues:
            yield last
        last = Transcript(text, [*last.turns, turn] if continues else [turn])
    if last.turns:
        yield last


def _rendered_alone(template: ChatTemplate, messages: list[Message], tools: Tools, index: int) -> tuple[str, Turn]:
    """The definition of a turn. Its cost grows with the square of the number of turns."""
    history, message = messages[:index], messages[index]
    context, text = template.render(history, tools, prompt=True), template.render([*history, message], tools)
    start = len(context)
    if not text.startswith(context):
        stub_context, stub_text = template.render([STUB], tools, prompt=True), template.render([STUB, message], tools)
        shared = shared_length(stub_context, stub_text)
        start = shared_length(context, text)
        if shared == len(stub_context) or start < _end_of_history(template, history, tools, context):
            # Where the two renderings part within earlier messages, a branch there would supervise those.
            if not context.endswith(stub_context[shared:]) or shared < stub_context.rfind(STUB["content"]):
                raise BadRow(f"message {index + 1} has no place of its own in what the chat template writes. {OFFER}")
            start = len(context) - len(stub_context[shared:])
            text = context[:start] + stub_text[shared:]
    if end := _stop_after(template, text, start):
        text = text[:end]
    else:
        role = messages[index + 1]["role"] if index + 1 < len(messages) else "tool" if "tool_calls" in message else ""
        text += template.habits.next_openers["tool" if role == "tool" else "user"]
    return text, Turn(start, len(text), _call_start(template, message, text, start, len(text)), context[start:])


def _rendered_once(template: ChatTemplate, messages: list[Message], tools: Tools) -> Transcript | None:
    """The same from one rendering; None unless the template is seen to only append to this conversation.

    The first and last contexts are rendered in full. In between, each turn and the messages before it are rendered as
    the newest of a short conversation, which shows whether any of them reads differently once it is history.
    """
    prompt = template.habits.generation_prompt
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not prompt or indices[0] == 0:
        return None
    try:
        text = template.render(messages, tools)
        if text.count(prompt) != len(indices):
            return None
        turns, end, previous = [], 0, 0
        for index in indices:
            since, start = end, text.find(prompt, end) + len(prompt)
            end = _stop_after(template, text, start)
            if start <= since or not end or text.find(prompt, start, end) >= 0:
                return None
            if index in (indices[0], indices[-1]) and template.render(messages[:index], tools, True) != text[:start]:
                return None
            recent, expected = [STUB, *messages[previous or index : index]], since if previous else start - len(prompt)
            asked, answered = template.render(recent, None, True), template.render([*recent, messages[index]], None)
            if not asked.endswith(text[expected:start]) or not answered.startswith(asked + text[start:end]):
                return None
            if "weight" not in messages[index]:
                turns.append(Turn(start, end, _call_start(template, messages[index], text, start, end)))
            previous = index
    except BadRow:  # the definition decides whether the row is bad
        return None
    return Transcript(text[:end], turns)


def _end_of_history(template: ChatTemplate, history: list[Message], tools: Tools, context: str) -> int:
    longer = history[-1] | {"content": history[-1]["content"].rstrip() + "\ufffc"}
    return shared_length(context, template.render([*history[:-1], longer], tools, prompt=True))


def _stop_after(template: ChatTemplate, text: str, start: int) -> int:
    """The end of the first stop token that reaches past `start`; 0 if there is none."""
    return next(
        (stop.end() for stop in template.stop_pattern.finditer(text, max(0, start - 64)) if stop.end() > start), 0
    )


def _call_start(template: ChatTemplate, message: Message, text: str, start: int, end: int) -> int:
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    if not names:
        return end
    if any(text.count(name, start, end) < names.count(name) for name in set(names)):
        raise BadRow(f"the chat template drops a call to {' or '.join(names[:3])}. {OFFER}")
    opened = text.find(template.habits.call_opener + names[0], start, end)
    return opened if opened >= 0 else text.find(names[0], start, end) if message["content"] else start
