"""Typed functions and classes as tools: their schemas, and the checking of arguments against them."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from kdhpc.errors import KdhpcError
from kdhpc.plugins import load_plugin

BUILT_IN_MODULE = "kdhpc.tasks.on_policy.tools.built_in"
LIFECYCLE = ("reset", "close", "success")  # a class's other public methods are its tools
SECTION = re.compile(r"^(Args|Arguments|Returns|Raises):\s*$", re.MULTILINE)
ARGUMENT = re.compile(r"^([ \t]+)(\w+)(?: \(.*?\))?:(.*(?:\n\1[ \t]+\S.*)*)", re.MULTILINE)


class BadArguments(Exception):
    pass


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value


class Tool:
    def __init__(self, name: str, function: Callable[..., Any], is_method: bool) -> None:
        self.name, self.function, self.is_method = name, function, is_method
        summary, *sections = SECTION.split(inspect.getdoc(function) or "")
        listed = sections[1] if sections and sections[0].startswith("Arg") else ""
        described = {name: " ".join(text.split()) for _, name, text in ARGUMENT.findall(listed)}
        hints = get_type_hints(function, include_extras=True)
        parameters = list(inspect.signature(function).parameters.values())[is_method:]
        fields: dict[str, Any] = {}
        for parameter in parameters:
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"'{parameter}' cannot be passed by name")
            if parameter.name not in hints:
                raise TypeError(f"its parameter '{parameter.name}' has no type")
            default = ... if parameter.default is parameter.empty else parameter.default
            told: dict[str, Any] = {"description": described[parameter.name]} if parameter.name in described else {}
            # By alias, so that a parameter may have the name of one of pydantic's own attributes.
            fields[f"p_{parameter.name}"] = hints[parameter.name], pydantic.Field(default, alias=parameter.name, **told)
        self._arguments = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        schema = self._arguments.model_json_schema(schema_generator=_Untitled)
        shape = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
        description = " ".join(summary.split())
        self.schema = {"type": "function", "function": {"name": name, "description": description, "parameters": shape}}

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return {name.removeprefix("p_"): value for name, value in self._arguments.model_validate(arguments)}
        except pydantic.ValidationError as error:
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
            raise BadArguments(f"bad arguments for {self.name}: {'; '.join(faults)}") from None


class Definitions:
    """All that an arm names: its tools by name, the class that holds an episode's state, and its own check."""

    def __init__(self, references: Sequence[str], check: str | None) -> None:
        self.tools: dict[str, Tool] = {}
        self.state: Any = None
        self.check = load_plugin(check) if check else None
        for reference in references:
            found = load_plugin(reference if ":" in reference else f"{BUILT_IN_MODULE}:{reference}")
            if inspect.isclass(found):
                self._add_class(reference, found)
            else:
                self._add(reference, reference.rpartition(":")[2], found, False)

    def _add_class(self, reference: str, state: type) -> None:
        if self.state is not None:
            raise KdhpcError(f"on_policy.tools: '{reference}' is a second class, and an episode has one state.")
        if not callable(getattr(state, "reset", None)):
            raise KdhpcError(f"on_policy.tools: the class '{reference}' needs a method reset(self, row).")
        self.state = state
        for name, method in inspect.getmembers(state, inspect.isfunction):
            if not name.startswith("_") and name not in LIFECYCLE:
                is_static = isinstance(inspect.getattr_static(state, name), staticmethod)
                self._add(f"{reference}.{name}", name, method, not is_static)

    def _add(self, reference: str, name: str, function: Any, is_method: bool) -> None:
        if name in self.tools:
            raise KdhpcError(f"on_policy.tools: two tools are named '{name}'.")
        try:
            self.tools[name] = Tool(name, function, is_method)
        except (TypeError, NameError, ValueError, pydantic.PydanticUserError) as error:
            raise KdhpcError(f"on_policy.tools: '{reference}' has no schema: {str(error).splitlines()[0]}") from None
