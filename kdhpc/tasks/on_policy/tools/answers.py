"""Whether a final answer says what a row expects."""

import re
from decimal import Decimal
from typing import Any

# A minus sign right after a digit is a subtraction or a range.
NUMBER = re.compile(r"(?:(?<![\d)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")
FINAL_MARK = "####"  # in GSM8K, what follows it is the answer


def _plain(text: str) -> str:
    return " ".join(text.casefold().replace("$", "").replace("\u2212", "-").split())


def is_right(answer: str, expected: Any) -> bool:
    """A number must be the answer's last, and other text must stand in it as whole words. A list gives choices."""
    if isinstance(expected, list):
        return any(is_right(answer, choice) for choice in expected)
    written = f"{Decimal(repr(expected)):f}" if isinstance(expected, float) else str(expected)
    wanted, said = _plain(written.rpartition(FINAL_MARK)[2]), _plain(answer)
    if NUMBER.fullmatch(wanted):
        last = NUMBER.findall(said)[-1:]
        return [Decimal(number.replace(",", "")) for number in last] == [Decimal(wanted.replace(",", ""))]
    return bool(wanted and re.search(rf"(?<!\w){re.escape(wanted)}(?!\w)", said))
