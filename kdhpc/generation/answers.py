"""Whether an answer says what was expected: as a number, as text, or as mathematics.

Plain numbers and text are compared here. math-verify decides where either side is written as mathematics. The tool
server imports this module, which therefore loads nothing heavy until it is needed.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

# A minus sign right after a digit is a subtraction or a range.
NUMBER = re.compile(r"(?:(?<![\d)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")
FINAL_MARK = "####"  # in GSM8K, what follows it is the answer
BOXED = re.compile(r"\\(boxed|fbox)\b")
LATEX = re.compile(
    r"\\(boxed|[dt]?frac|sqrt|pi|infty|text\w*|left|begin|cdot|times|pm|log|ln|sin|cos|tan)(?![a-z])|\w\^"
)
# Such as 1/2, 2x + 1 or (3, 4): an operator or a bracket, and no word. A date, a range or a phone number is text.
FORMULA = re.compile(
    r"(?!.*[a-z]{2}|\d+(-\d+)+$|\d+/\d+/\d+$)(?=.*[a-z\d])(?=.*[-+*/^=<>(\[{])[-+*/^=<>()\[\]{}\\., a-z\d]+"
)
# What stands before a number that is a denominator, an exponent or under a root.
INSIDE_FORMULA = re.compile(r"(\d/|\}\{|\^\{?|\\sqrt\{?)$")
DELIMITED = re.compile(r"\$.+\$|\\\(.+\\\)|\\\[.+\\\]", re.DOTALL)


def are_equivalent(answer: str, expected: str) -> bool:
    """By math-verify, whose time limits work only in a process's main thread."""
    from math_verify import parse, verify

    is_marked = BOXED.search(expected) or DELIMITED.search(expected)
    return verify(parse(expected if is_marked else f"${expected}$"), parse(answer))


def matches_expected(answer: str, expected: Any, equivalent: Callable[[str, str], bool] = are_equivalent) -> bool:
    """A number must be the answer's last, text must stand in it as whole words, and mathematics must be `equivalent`.

    A list gives choices.
    """
    if isinstance(expected, list):
        return any(matches_expected(answer, choice, equivalent) for choice in expected)
    written = f"{Decimal(repr(expected)):f}" if isinstance(expected, float) else str(expected)
    written = written.rpartition(FINAL_MARK)[2].strip()
    wanted, said = _plain(written), _plain(answer)
    if not (wanted and said):
        return False
    if NUMBER.fullmatch(wanted):
        last = [*NUMBER.finditer(said)][-1:]
        if BOXED.search(said) or (last and INSIDE_FORMULA.search(said[: last[0].start()][-8:])):
            return equivalent(answer, wanted.replace(",", ""))
        return [Decimal(number[0].replace(",", "")) for number in last] == [Decimal(wanted.replace(",", ""))]
    is_formula = FORMULA.fullmatch(wanted) is not None
    if wanted != said and (LATEX.search(wanted) or (is_formula and BOXED.search(said))):
        return equivalent(answer, written) or equivalent(f"${answer}$", written)
    has_words = re.search(rf"(?<!\w){re.escape(wanted)}(?!\w)", said) is not None
    return has_words or (is_formula and equivalent(answer, written))


def _plain(text: str) -> str:
    return " ".join(text.casefold().replace("$", "").replace("\u2212", "-").split())
