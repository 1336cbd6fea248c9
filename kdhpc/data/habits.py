"""What a chat template does, found by rendering small conversations. No model family is known by name."""

import json
from collections.abc import Callable
from typing import Any

from kdhpc.data.encoder import Encoder, any_of, shared_length
from kdhpc.data.layouts import Conversation
from kdhpc.data.messages import REASONING_KEYS, Message, call_id
from kdhpc.data.rows import BadRow
from kdhpc.errors import KdhpcError

Tools = list[dict[str, Any]] | None

OFFER = "Set `data.chat_template: chatml-tools`, or name a template of your own"
SCHEMAS, CALLS, RESULTS = "tool schemas", "tool calls", "tool results"
PARALLEL_CALLS, LONE_RESULTS = "parallel tool calls", "tool results that follow no call"
REASONING, TEXT_BESIDE_CALLS = "reasoning", "text beside tool calls"
SYSTEM, LATE_SYSTEM = "system messages", "system messages after the first message"

# Each probe word is looked for in what the template writes.
STUB: Message = {"role": "user", "content": "QUESTION"}
ANSWER: Message = {"role": "assistant", "content": "ANSWER"}
INSTRUCTION: Message = {"role": "system", "content": "INSTRUCTION"}
RESULT: Message = {"role": "tool", "content": "OUTCOME", "tool_call_id": call_id(1), "name": "probe_1"}
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "probe_1", "description": "PURPOSE", "parameters": PARAMETERS}}]


class Habits:
    def __init__(self, render: Callable[..., str], encoder: Encoder, declared_stops: list[str]) -> None:
        self._render, self._encoder = render, encoder
        try:
            self._asked, prompt = render([STUB], None), render([STUB], None, prompt=True)
            answered = render([STUB, ANSWER], None)
        except BadRow as error:
            raise KdhpcError(f"Of one question and its answer, {error}") from None
        if "QUESTION" not in answered or "ANSWER" not in answered:
            raise KdhpcError(f"The chat template leaves out the text of messages. {OFFER}.")
        self.generation_prompt = prompt.removeprefix(self._asked) if prompt.startswith(self._asked) else ""

        # Some templates print an object as Python does, or fail on one; most encode a string a second time.
        self._arguments_as_text = False
        called = self._try([STUB, self._calling(1)])
        self._arguments_as_text = "VALUE1" not in called or "{'key'" in called
        called = self._try([STUB, self._calling(1)])
        silent = self._try([STUB, ANSWER | {"content": ""}])
        self.call_opener = self._opener(called, silent)
        self.dropped = self._dropped(called)

        self.stops = list(declared_stops)
        ends = [self._learn_stop(answered.rpartition("ANSWER")[2])]
        if ends[0] and CALLS not in self.dropped:
            ends.append(self._learn_stop(called.rpartition("VALUE1")[2]))
        self.next_openers = {
            "user": self._next_opener(ANSWER, "ANSWER", STUB),
            "tool": self._next_opener(self._calling(1), "VALUE1", RESULT),
        }
        if not ends[0]:
            ends = [opener.strip() for opener in self.next_openers.values() if opener.strip() in encoder.controls]
        self.ends_turns = any(ends)
        self.ends = list(dict.fromkeys(filter(None, [*ends, *self.stops])))  # the likeliest first
        openers = encoder.control_pattern.findall(self.generation_prompt)[:1]
        framing = self._asked.partition("QUESTION")[0][-64:] + self._asked.partition("QUESTION")[2]
        self.frame = [*self.ends, *openers, *encoder.control_pattern.findall(framing)]  # opens and closes messages

    def shaped(self, call: Message) -> Message:
        """A canonical call, with its arguments in the form that the template takes."""
        if not self._arguments_as_text:
            return call
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def losses(self, conversation: Conversation) -> list[str]:
        """What the template leaves out of this conversation. Anything to do with tools is an error."""
        lost = [feature for feature in self.dropped if _has(conversation, feature)]
        if essential := [feature for feature in lost if feature in (SCHEMAS, CALLS, RESULTS)]:
            other = " To go without the schemas, set `data.fields: {tools: null}`." if essential == [SCHEMAS] else ""
            raise KdhpcError(f"the chat template drops the {' and '.join(essential)} in this data. {OFFER}.{other}")
        for feature in (PARALLEL_CALLS, LONE_RESULTS):
            if feature in lost:
                raise BadRow(f"the chat template cannot write {feature}. {OFFER}")
        return lost

    def _try(self, messages: list[Message], tools: Tools = None) -> str:
        try:
            return self._render(messages, tools)
        except BadRow:
            return ""

    def _calling(self, count: int) -> Message:
        functions = [{"name": f"probe_{n}", "arguments": {"key": f"VALUE{n}"}} for n in range(1, count + 1)]
        calls = [{"id": call_id(n), "type": "function", "function": f} for n, f in enumerate(functions, 1)]
        return {"role": "assistant", "content": "", "tool_calls": [self.shaped(call) for call in calls]}

    def _dropped(self, called: str) -> list[str]:
        call, thought = self._calling(1), dict.fromkeys(REASONING_KEYS, "THOUGHT")
        kept = {
            SCHEMAS: "PURPOSE" in self._try([INSTRUCTION, STUB, ANSWER], TOOLS) + self._try([STUB, ANSWER], TOOLS),
            CALLS: "VALUE1" in called and "probe_1" in called,
            RESULTS: "OUTCOME" in self._try([STUB, call, RESULT, ANSWER]),
            PARALLEL_CALLS: "VALUE2" in self._try([STUB, self._calling(2)]),
            LONE_RESULTS: "OUTCOME" in self._try([STUB, ANSWER, RESULT]),
            REASONING: "THOUGHT" in self._try([STUB, ANSWER | thought]),
            TEXT_BESIDE_CALLS: "ANSWER" in self._try([STUB, call | ANSWER]),
            SYSTEM: "INSTRUCTION" in self._try([INSTRUCTION, STUB]),
            LATE_SYSTEM: "INSTRUCTION" in self._try([STUB, ANSWER, INSTRUCTION, STUB]),
        }
        return [feature for feature in kept if not kept[feature]]

    def _opener(self, called: str, silent: str) -> str:
        """What a call has before the tool's name, and a turn without a call has not."""
        start = shared_length(called, silent)
        spans = [match.span() for text in (called, silent) for match in self._encoder.control_pattern.finditer(text)]
        start = min([start, *(first for first, last in spans if first < start < last)])  # not inside a token
        return called[start : max(called.rfind("probe_1"), 0)].lstrip()

    def _learn_stop(self, ending: str) -> str:
        """The stop token in a turn's `ending`. Base models do not declare the one that their template writes."""
        if declared := any_of(self.stops).search(ending):
            return declared.group()
        last = self._encoder.control_pattern.findall(ending)[-1:]
        if not last or not ending.rstrip().endswith(last[0]):
            return ""
        self.stops += last
        return last[0]

    def _next_opener(self, turn: Message, word: str, following: Message) -> str:
        """What the template writes after `turn`, through the first token of the next message."""
        ending = self._try([STUB, turn]).rpartition(word)[2]
        after = self._try([STUB, turn, following]).rpartition(word)[2].removeprefix(ending)
        return after[: self._encoder.first_token_end(after)]


def _has(conversation: Conversation, feature: str) -> bool:
    messages = conversation.messages
    if feature == SCHEMAS:
        return bool(conversation.tools)
    if feature == SYSTEM:
        return messages[0]["role"] == "system" and bool(messages[0]["content"])
    return any(map(_MESSAGE_HAS[feature], messages[1:] if feature == LATE_SYSTEM else messages))


_MESSAGE_HAS: dict[str, Callable[[Message], Any]] = {
    CALLS: lambda message: "tool_calls" in message,
    RESULTS: lambda message: message["role"] == "tool",
    PARALLEL_CALLS: lambda message: len(message.get("tool_calls", ())) > 1,
    LONE_RESULTS: lambda message: message.get("tool_call_id") == call_id(0),
    REASONING: lambda message: "reasoning_content" in message,
    TEXT_BESIDE_CALLS: lambda message: "tool_calls" in message and message["content"].strip(),
    LATE_SYSTEM: lambda message: message["role"] == "system",
}
