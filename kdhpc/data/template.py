"""A tokenizer with its chat template: canonical messages in, text and tokens out."""

import json
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from transformers.utils.chat_template_utils import _compile_jinja_template

from kdhpc.data.corpus import Corpus
from kdhpc.data.encoder import BREAK, Encoder, Escaper, any_of, load_tokenizer
from kdhpc.data.habits import Habits, Tools
from kdhpc.data.layouts import Conversation
from kdhpc.data.messages import REASONING_KEYS, Message
from kdhpc.data.rows import BadRow
from kdhpc.data.sources import BUILT_IN_TEMPLATES, template_file
from kdhpc.data.vocabulary import optional_json
from kdhpc.errors import KdhpcError

DATE = datetime(2025, 1, 1)  # what templates print as today, so that a corpus can be made again
ASCII_BREAK = json.dumps(BREAK).strip('"')
OWN_ARGUMENTS = ("messages", "tools", "add_generation_prompt")


def template_text(tokenizer: Any, name: str | None) -> str | None:
    """The template that `data.chat_template` names, or else the tokenizer's."""
    if name is None:
        return tokenizer.chat_template and _one_template(tokenizer.chat_template)
    try:
        text = template_file(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise KdhpcError(f"data.chat_template: {name} cannot be read: {error}") from None
    if name in BUILT_IN_TEMPLATES:  # these serve any tokenizer, with its own first and last token
        if "<|im_end|>" not in tokenizer.get_added_vocab() and tokenizer.eos_token:
            text = text.replace("<|im_end|>", tokenizer.eos_token)
        if tokenizer.encode("a")[0] == tokenizer.bos_token_id:
            text = "{{- bos_token -}}\n" + text
    return text


def _one_template(templates: str | dict[str, str]) -> str:
    """Joins named templates by the rule with which `transformers` picks one."""
    if isinstance(templates, str):
        return templates
    if "default" not in templates:
        raise KdhpcError(f"The tokenizer has the chat templates {', '.join(templates)}. Set `data.chat_template`.")
    if "tool_use" not in templates:
        return templates["default"]
    with_tools, without = (templates[name].removesuffix("\n") for name in ("tool_use", "default"))
    return "{% if tools %}\n" + with_tools + "{%+ else %}\n" + without + "{%+ endif %}"


def declared_stop_tokens(tokenizer: Any, folder: Path) -> list[int]:
    ids = [tokenizer.eos_token_id]
    declared = optional_json(folder / "generation_config.json") or optional_json(folder / "config.json")
    ids += np.ravel(declared.get("eos_token_id", [])).tolist()
    return [id for id in dict.fromkeys(ids) if id in tokenizer.added_tokens_decoder]


class ChatTemplate:
    def __init__(self, tokenizer: Any, text: str, arguments: dict[str, Any], stop_tokens: list[int]) -> None:
        if taken := [name for name in OWN_ARGUMENTS if name in arguments]:
            raise KdhpcError(f"data.template_args: kdhpc sets '{taken[0]}' itself.")
        try:
            self._compiled = _compile_jinja_template(text)
        except jinja2.TemplateSyntaxError as error:
            raise KdhpcError(f"Line {error.lineno} of the chat template is not valid Jinja: {error.message}") from None
        self._variables = {**tokenizer.special_tokens_map, "documents": None, "strftime_now": DATE.strftime} | arguments
        declared = tokenizer.convert_ids_to_tokens(stop_tokens)
        self.tokenizer = tokenizer
        self.encoder = Encoder(tokenizer, " ".join([text, *declared]))
        self.habits = Habits(self.render, self.encoder, declared)
        self.stop_pattern = any_of(self.habits.stops)
        self.stop_tokens: list[int] = tokenizer.convert_tokens_to_ids(self.habits.ends)
        self._escape_all = Escaper([*self.encoder.controls, *self.habits.stops])
        self._escape_frame = Escaper(self.habits.frame)
        self._tools = lru_cache(64)(lambda text: self._escape_all(json.loads(text)) if text else None)

    @classmethod
    def of_corpus(cls, corpus: Corpus, trust_remote_code: bool = False) -> "ChatTemplate":
        tokenizer, facts = load_tokenizer(corpus.folder / "tokenizer", trust_remote_code), corpus.manifest
        if not facts["template"]:
            raise KdhpcError("The corpus has no chat template. Set `data.chat_template`.")
        return cls(tokenizer, facts["template"], facts["template_args"], facts["stop_tokens"])

    def adapt(self, conversation: Conversation) -> tuple[list[Message], Tools]:
        """The messages and tools as `render` takes them: in this template's form, and with their text escaped."""
        return [self._adapt(message) for message in conversation.messages], self._tools(conversation.tools)

    def _adapt(self, message: Message) -> Message:
        # Models and system prompts use tags such as <think> on purpose. Only what would end their message is text.
        escape = self._escape_all if message["role"] in ("user", "tool") else self._escape_frame
        content = message["content"]
        if message["role"] == "assistant":
            content = next((content[: -len(stop)] for stop in self.habits.stops if content.endswith(stop)), content)
        adapted = message | {"content": escape(content)}
        if "name" in message:
            adapted["name"] = self._escape_all(message["name"])
        if "reasoning_content" in message:
            adapted |= dict.fromkeys(REASONING_KEYS, escape(message["reasoning_content"]))
        if "tool_calls" in message:
            calls = [call | {"function": self._escape_all(call["function"])} for call in message["tool_calls"]]
            adapted["tool_calls"] = [self.habits.shaped(call) for call in calls]
        return adapted

    def render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        """The text of adapted messages; with `prompt`, up to where the model would start to generate."""
        try:
            text = self._compiled.render(self._variables, messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow(f"the chat template refuses it: {error}") from None
        return text.replace(ASCII_BREAK, BREAK)

    def prompt_tokens(self, conversation: Conversation) -> np.ndarray:
        """What a model reads before it generates the next turn."""
        return np.frombuffer(self.encoder.encode(self.render(*self.adapt(conversation), prompt=True)), np.int32)
