"""Typed functions and classes as tools, and the built-in ones.

A tool's schema comes from its signature and docstring, through a pydantic model that also checks the arguments of each
call. The built-in look-ups read small fixed tables, whose weather and rates are made up. This module loads without
torch, since the tool server imports it.
"""

import ast
import inspect
import math
import operator
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, get_type_hints

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from kdhpc.errors import KdhpcError
from kdhpc.plugins import load_plugin

# The outcomes of a call. The failures' names are also those of their metrics.
DONE = "done"
MALFORMED, UNKNOWN_TOOL, BAD_ARGUMENTS = INVALID = ("malformed_calls", "unknown_tools", "bad_arguments")
ERROR, TIME_OUT = "tool_errors", "tool_timeouts"
FAILURES = (*INVALID, ERROR, TIME_OUT)

LIFECYCLE = ("reset", "close", "success")  # a class's other public methods are its tools
SECTION = re.compile(r"^(Args|Arguments|Returns|Raises):\s*$", re.MULTILINE)
ARGUMENT = re.compile(r"^([ \t]+)(\w+)(?: \(.*?\))?:(.*(?:\n\1[ \t]+\S.*)*)", re.MULTILINE)

MOST_CHARACTERS, MOST_DIGITS = 500, 300
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.UAdd: operator.pos, ast.USub: operator.neg,
}  # fmt: skip
# A unit's quantity, and its size in that quantity's base unit.
UNITS = {
    "mm": ("length", 0.001), "cm": ("length", 0.01), "m": ("length", 1.0), "km": ("length", 1000.0),
    "in": ("length", 0.0254), "ft": ("length", 0.3048), "yd": ("length", 0.9144), "mi": ("length", 1609.344),
    "g": ("mass", 0.001), "kg": ("mass", 1.0), "oz": ("mass", 0.028349523125), "lb": ("mass", 0.45359237),
    "ml": ("volume", 0.001), "l": ("volume", 1.0), "gal": ("volume", 3.785411784),
    "s": ("time", 1.0), "min": ("time", 60.0), "h": ("time", 3600.0), "day": ("time", 86400.0),
    "K": ("temperature", 1.0), "C": ("temperature", 1.0), "F": ("temperature", 5 / 9),
}  # fmt: skip
ABSOLUTE_ZERO = {"C": -273.15, "F": -459.67}
# Standard time, the sky, and degrees Celsius.
CITIES = {
    "Auckland": ("UTC+12", "windy", 16), "Berlin": ("UTC+1", "cloudy", 11), "Cairo": ("UTC+2", "sunny", 31),
    "Chicago": ("UTC-6", "windy", 8), "Dubai": ("UTC+4", "sunny", 38), "Lima": ("UTC-5", "foggy", 19),
    "London": ("UTC+0", "rainy", 12), "Nairobi": ("UTC+3", "cloudy", 24), "Oslo": ("UTC+1", "snowy", -3),
    "Paris": ("UTC+1", "rainy", 14), "Seattle": ("UTC-8", "rainy", 9), "Singapore": ("UTC+8", "stormy", 30),
    "Sydney": ("UTC+10", "sunny", 26), "Tokyo": ("UTC+9", "cloudy", 18), "Toronto": ("UTC-5", "snowy", -6),
}  # fmt: skip
PER_DOLLAR = {"USD": 1.0, "EUR": 0.92, "GBP": 0.79, "JPY": 150.0, "CHF": 0.88, "CAD": 1.36, "INR": 83.0, "MXN": 17.0}
LANGUAGES = {"French": 0, "German": 1, "Spanish": 2}
PHRASES = {
    "hello": ("bonjour", "hallo", "hola"),
    "goodbye": ("au revoir", "auf Wiedersehen", "adiós"),
    "thank you": ("merci", "danke", "gracias"),
    "please": ("s'il vous plaît", "bitte", "por favor"),
    "good night": ("bonne nuit", "gute Nacht", "buenas noches"),
    "excuse me": ("excusez-moi", "Entschuldigung", "disculpe"),
    "see you tomorrow": ("à demain", "bis morgen", "hasta mañana"),
}


class Reply(NamedTuple):
    outcome: str
    value: Any  # a call's text, or the reason for a failure


class BadArguments(Exception):
    """A call's arguments do not fit its tool's signature."""


class ToolSet:
    """The tools by name, the class that holds an episode's state, and the user's own check."""

    def __init__(self, references: Sequence[str], check: str | None) -> None:
        self.tools: dict[str, Tool] = {}
        self.state: Any = None
        self.check = load_plugin(check) if check else None
        for reference in references:
            found = load_plugin(reference if ":" in reference else f"{__name__}:{reference}")
            if inspect.isclass(found):
                self._add_class(reference, found)
            else:
                self._add(reference, reference.rpartition(":")[2], found, False)

    def _add_class(self, reference: str, state: type) -> None:
        if self.state is not None:
            raise KdhpcError(f"'{reference}' is a second class, and an episode has one state.")
        if not callable(getattr(state, "reset", None)):
            raise KdhpcError(f"the class '{reference}' needs a method reset(self, row).")
        self.state = state
        for name, method in inspect.getmembers(state, inspect.isfunction):
            if not name.startswith("_") and name not in LIFECYCLE:
                is_static = isinstance(inspect.getattr_static(state, name), staticmethod)
                self._add(f"{reference}.{name}", name, method, not is_static)

    def _add(self, reference: str, name: str, function: Any, is_method: bool) -> None:
        if name in self.tools:
            raise KdhpcError(f"two tools are named '{name}'.")
        try:
            self.tools[name] = Tool(name, function, is_method)
        except (TypeError, NameError, ValueError, pydantic.PydanticUserError) as error:
            raise KdhpcError(f"'{reference}' has no schema: {str(error).splitlines()[0]}") from None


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
            extra: dict[str, Any] = {"description": described[parameter.name]} if parameter.name in described else {}
            # By alias, so that a parameter may have the name of one of pydantic's own attributes.
            fields[f"p_{parameter.name}"] = (
                hints[parameter.name],
                pydantic.Field(default, alias=parameter.name, **extra),
            )
        self._arguments = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        schema = self._arguments.model_json_schema(schema_generator=_Untitled)
        shape = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
        description = " ".join(summary.split())
        self.schema = {"type": "function", "function": {"name": name, "description": description, "parameters": shape}}

    def validated(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return {name.removeprefix("p_"): value for name, value in self._arguments.model_validate(arguments)}
        except pydantic.ValidationError as error:
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
            raise BadArguments(f"bad arguments for {self.name}: {'; '.join(faults)}") from None


class _Untitled(GenerateJsonSchema):
    """Writes no titles, and keeps the parameters in their order."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value


def calculator(expression: str) -> str:
    """Computes an arithmetic expression, such as 2 * (3 + 4)."""
    if len(expression) > MOST_CHARACTERS:
        raise ValueError(f"the expression has more than {MOST_CHARACTERS} characters")
    try:
        value = _value(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    except (SyntaxError, RecursionError):
        raise ValueError("this is not an arithmetic expression") from None
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _value(node: ast.expr) -> int | float:
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        value: Any = node.value
    elif isinstance(node, ast.UnaryOp) and type(node.op) in OPERATORS:
        value = OPERATORS[type(node.op)](_value(node.operand))
    elif isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        left, right = _value(node.left), _value(node.right)
        if isinstance(node.op, ast.Pow) and left and right * math.log10(abs(left)) > MOST_DIGITS:
            raise ValueError("the power is too large")
        value = OPERATORS[type(node.op)](left, right)
    else:
        raise ValueError("only numbers, brackets and + - * / // % ** are allowed")
    if isinstance(value, complex):
        raise ValueError("the result is not a real number")
    if not abs(value) <= 10**MOST_DIGITS:
        raise ValueError("the result is too large")
    return value


def convert_unit(value: float, from_unit: str, to_unit: str) -> str:
    """Converts between units, such as km, mi, kg, lb, C and F."""
    source, target = _key(UNITS, from_unit, "unit"), _key(UNITS, to_unit, "unit")
    if UNITS[source][0] != UNITS[target][0]:
        raise ValueError(f"{source} is a {UNITS[source][0]}, and {target} is a {UNITS[target][0]}")
    result = (value - ABSOLUTE_ZERO.get(source, 0)) * UNITS[source][1] / UNITS[target][1] + ABSOLUTE_ZERO.get(target, 0)
    if not math.isfinite(result):
        raise ValueError("the result is not a finite number")
    return f"{round(result, 10) + 0.0:.6g} {target}"


def time_zone(city: str) -> str:
    """Gives a city's time zone."""
    return CITIES[_key(CITIES, city, "city")][0]


def weather(city: str) -> str:
    """Gives the weather in a city."""
    _, sky, degrees = CITIES[_key(CITIES, city, "city")]
    return f"{sky}, {degrees} C"


def exchange_rate(from_currency: str, to_currency: str) -> str:
    """Gives the rate between two currencies, such as USD and EUR."""
    source, target = (PER_DOLLAR[_key(PER_DOLLAR, code, "currency")] for code in (from_currency, to_currency))
    return f"{target / source:.4g}"


def translate(phrase: str, language: str) -> str:
    """Translates a short English phrase."""
    return PHRASES[_key(PHRASES, phrase, "phrase")][LANGUAGES[_key(LANGUAGES, language, "language")]]


def _key(table: Collection[str], asked: str, what: str) -> str:
    for key in table:
        if key.casefold() == asked.strip().casefold():
            return key
    raise ValueError(f"unknown {what} '{asked}'. Known: {', '.join(table)}")
