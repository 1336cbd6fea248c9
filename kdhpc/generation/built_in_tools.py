"""The built-in tools. The look-ups read small fixed tables, whose weather and rates are made up."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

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


def _key(table: Mapping[str, T], asked: str, what: str) -> str:
    for key in table:
        if key.casefold() == asked.strip().casefold():
            return key
    raise ValueError(f"unknown {what} '{asked}'. Known: {', '.join(table)}")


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


def calculator(expression: str) -> str:
    """Computes an arithmetic expression, such as 2 * (3 + 4)."""
    if len(expression) > MOST_CHARACTERS:
        raise ValueError(f"the expression has more than {MOST_CHARACTERS} characters")
    try:
        value = _value(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    except (SyntaxError, RecursionError):
        raise ValueError("this is not an arithmetic expression") from None
    return str(value) if isinstance(value, int) else f"{value:.15g}"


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
